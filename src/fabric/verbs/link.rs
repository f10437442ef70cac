//! One end of a connection.

mod setup;

pub use setup::Client;

use super::allowance::Allowance;
use super::cm::Id;
use super::completions::{self, Completions};
use super::domain::{Buffer, Domain};
use super::group::{Member, Received};
use super::leases::Leases;
use super::memory::LinkMemory;
use super::outcome::{Completion, End};
use super::pieces::{self, Direction};
use super::queue_pair::QueuePair;
use super::receives::{RECEIVE, Receives};
use super::sends::Sends;
use super::work::Work;
use crate::config::Transport;
use crate::fabric::{Access, Lease, Link, Memory, Owner, Serial, write_plain};
use crate::message::Message;
use crate::pool::Span;
use crate::sys::{self, Burst, interest};
use crate::wire::rpc::Xid;
use crate::wire::rpcrdma::{Header, Segment};
use rdma_sys::ibv_wc;
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

/// A wait for the local device polls, and then naps for a fifth of a second in all. A NIC answers
/// within the polls; a software device needs the processor.
const POLLS: usize = 256;
const NAPS: usize = 1000;
const NAP: Duration = Duration::from_micros(200);

enum Side {
    Connecting(Completions),
    Accepting(Arc<Member>, Allowance),
}

pub struct VerbsLink {
    // In the order of destruction: a pair cannot be destroyed while windows are bound through it,
    // and the device lets go of memory before it is released.
    leases: Leases,
    /// `None` once the link has ended.
    pair: Option<QueuePair>,
    sends: Sends,
    /// Empty if it shares its group's.
    receives: Receives,
    id: Id,
    side: Side,
    domain: Arc<Domain>,
    /// The receives that it has, the most that it can have, and the length of each.
    credits: usize,
    most_credits: usize,
    receive_len: usize,
    longest_transfer: usize,
    /// The messages that were waiting when it last looked.
    arrivals: usize,
    /// Whether the peer takes Send With Invalidate, and the device makes it.
    invalidates_remotely: bool,
    /// Whether there has been a completion since the last call of `probe`.
    was_active: bool,
    /// The calls of `probe` in a row that have found the peer silent.
    silences: u32,
    failure: Option<io::Error>,
}

impl VerbsLink {
    fn member(&self) -> Option<&Arc<Member>> {
        if let Side::Accepting(member, _) = &self.side { Some(member) } else { None }
    }

    #[inline(always)]
    fn shares_receives(&self) -> bool {
        self.member().is_some_and(|member| member.shares_receives)
    }

    #[inline(always)]
    fn pair(&self) -> io::Result<&QueuePair> {
        self.pair.as_ref().ok_or_else(|| self.error())
    }

    #[cold]
    fn error(&self) -> io::Error {
        let copy = |error: &io::Error| io::Error::new(error.kind(), error.to_string());
        self.failure.as_ref().map_or_else(|| End::Closed.error(false), copy)
    }

    /// Runs `action` on a live link, and ends the link if it fails.
    #[inline(always)]
    fn attempt<T>(&mut self, action: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        self.pair()?;
        action(self).map_err(|error| self.fail(error))
    }

    #[cold]
    fn fail(&mut self, error: io::Error) -> io::Error {
        self.end(error);
        self.error()
    }

    /// Posts what waits, and what is held for a batch.
    #[inline(never)]
    fn post(&mut self) -> io::Result<Serial> {
        self.attempt(|link| link.sends.post(0)).map(|()| self.sends.last())
    }

    /// Notes what has been `polled`, and all else that has completed. Returns the first failure, and a
    /// message from the shared receives if it is to `take` one.
    #[inline(always)]
    fn collect(&mut self, polled: &[ibv_wc], take: bool) -> (Option<Message>, Option<End>) {
        let Self { leases, sends, receives, was_active, domain, .. } = self;
        let mut failure = None;
        let mut note = |completion: Completion| {
            *was_active |= completion.id != 0;
            if !completion.succeeded() {
                failure.get_or_insert(End::Transfer(completion.status));
            }
            if completion.id & RECEIVE != 0 {
                receives.complete(completion.id, completion.received());
                if let Some(key) = completion.invalidated(domain.device.is_software) {
                    leases.note_invalidated(key);
                }
            } else if completion.succeeded() {
                sends.complete(completion.id);
            }
        };
        let (message, more, end) = match &self.side {
            Side::Connecting(queue) => {
                polled.iter().map(Completion::of).for_each(&mut note);
                (None, 0, queue.drain(|found| note(Completion::of(found))).err())
            }
            Side::Accepting(member, _) => member.collect(take, note),
        };
        self.arrivals = more + self.receives.arrivals();
        (message, failure.or(end))
    }

    /// [`collect`](Self::collect), and what follows from that. A failure is kept.
    #[inline(always)]
    fn advance(&mut self, polled: &[ibv_wc], take: bool) -> Option<Message> {
        let (message, end) = self.collect(polled, take);
        if let Some(end) = end {
            self.end(end.error(self.domain.device.iwarp));
        } else if self.sends.is_backlogged() || self.sends.awaits_first_send {
            self.sends.awaits_first_send &= self.arrivals == 0;
            let _ = self.post();
        }
        message
    }

    /// The next message, however things stand. Some completions may have been `polled` already.
    #[inline(never)]
    fn receive_after(&mut self, polled: &[ibv_wc]) -> io::Result<Option<Message>> {
        if self.sends.batch.is_holding() && self.arrivals == 0 {
            let _ = self.post();
        }
        let shares = self.shares_receives();
        // After its last message a member is not named again for what the group has already filed.
        let must_look = self.arrivals == 0 || self.arrivals == 1 && self.member().is_some();
        // A failure is kept, and reported after the messages that came before it.
        if shares || must_look && self.pair.is_some() {
            match self.advance(polled, shares) {
                Some(message) => return Ok(Some(message)),
                None if self.arrivals == 0 => return self.pair().map(|_| None),
                // They were found as the link ended.
                None if shares => return self.receive(),
                None => {}
            }
        }
        let taken = self.receives.take(self.pair.as_ref());
        self.arrivals = self.receives.arrivals();
        self.announce_arrivals();
        match taken {
            Ok(None) => self.pair().map(|_| None),
            Err(error) if self.pair.is_some() => {
                self.end(error);
                self.receive()
            }
            taken => taken,
        }
    }

    /// The same for the rest of a `burst`.
    #[inline(never)]
    fn go_on_receiving(
        &mut self,
        polled: &[ibv_wc],
        mut burst: Burst,
    ) -> io::Result<Option<Message>> {
        let mut received = self.receive_after(polled);
        while matches!(received, Ok(None)) && burst.pause() {
            received = self.receive();
        }
        received
    }

    #[inline(never)]
    fn send_behind_header(
        &mut self,
        xid: Xid,
        credits: u32,
        message: &[u8],
        prompt: bool,
    ) -> io::Result<Serial> {
        self.send(&[Header::plain(xid, credits).as_flattened(), message], prompt)
    }

    /// For a caller that is not about to receive.
    #[inline(never)]
    fn progress(&mut self) -> io::Result<()> {
        self.pair()?;
        self.advance(&[], false);
        self.announce_arrivals();
        self.pair().map(drop)
    }

    /// The group knows only of those in its own receives.
    #[inline(always)]
    fn announce_arrivals(&self) {
        if let Some(member) = self.member().filter(|_| self.receives.arrivals() > 0) {
            member.list();
        }
    }

    /// Repeats `step` until it returns true, for a short while.
    fn await_device(&mut self, mut step: impl FnMut(&mut Self) -> bool) {
        for turn in 0..POLLS + NAPS {
            if step(self) {
                return;
            }
            if turn >= POLLS {
                sys::sleep(NAP);
            }
        }
    }

    #[cold]
    fn end(&mut self, cause: io::Error) {
        let Some(pair) = self.pair.take() else { return };
        self.failure = Some(cause);
        self.sends.batch.discard();
        self.id.disconnect();
        // The flushed receives wake a sleeper, and come after every message that has arrived. So
        // does the last WQE event, and until then the pair may be using a shared receive.
        if pair.flush() {
            self.await_device(|link| {
                let has_failed = link.domain.device.take_events().is_err();
                let awaits_event =
                    link.member().is_some_and(|it| it.shares_receives && !it.has_last_wqe());
                link.collect(&[], false);
                let has_queue_error = match &link.side {
                    Side::Connecting(queue) => queue.error.has_occurred(),
                    Side::Accepting(member, _) => member.group.has_queue_error(),
                };
                has_queue_error || !link.receives.any_posted() && (has_failed || !awaits_event)
            });
        }
        self.leases = Leases::default();
        if let Some(member) = self.member() {
            member.forget(&pair);
            member.list();
            member.wake();
        }
        drop(pair);
        self.sends.clear();
    }

    /// Queues a transfer, in as many work requests as the device needs.
    fn transfer(&mut self, direction: Direction, local: &Span, remote: Segment) -> io::Result<()> {
        let standing = self.leases.standing.as_ref().filter(|_| local.is_shared());
        let keys = standing.and_then(|standing| standing.keys(local));
        for start in (0..local.len()).step_by(self.longest_transfer) {
            let len = self.longest_transfer.min(local.len() - start);
            let (span, remote) = (local.slice(start..start + len), remote.slice(start, len));
            let work = match (keys.map(|keys| keys.local), direction) {
                (Some(lkey), Direction::Write) => Work::Write(Buffer { span, lkey }, remote),
                (Some(lkey), Direction::Read) => {
                    Work::Read { _open: None, into: Buffer { span, lkey }, from: remote }
                }
                // It must not lock the memory that the work before it waits for.
                _ if self.sends.ends_with_pieces() => pieces::in_pieces(direction, span, remote),
                _ => pieces::work(&self.domain, direction, span, remote)?,
            };
            self.sends.push(work, false);
        }
        Ok(())
    }

    /// Posts receives until there are `wanted`, or there can be no more.
    fn add_receives(&mut self, wanted: usize) -> io::Result<()> {
        while self.credits < wanted.min(self.most_credits) {
            let Some(pair) = &self.pair else { break };
            match self.member().filter(|member| member.shares_receives) {
                Some(member) => member.add_receive()?,
                None => self.receives.add(self.receive_len, &self.domain, pair)?,
            }
            self.credits += 1;
            self.sends.batch.set_credits(self.credits);
        }
        Ok(())
    }

    fn take_events(&mut self) -> io::Result<()> {
        while let Some(event) = self.id.next_event()? {
            if let Some(end) = End::of_event(event.kind) {
                self.end(end.error(false));
            }
        }
        Ok(())
    }
}

impl Link for VerbsLink {
    fn transport(&self) -> Transport {
        Transport::Rdma
    }

    fn memory(&self) -> Arc<dyn Memory> {
        let (domain, standing) = (self.domain.clone(), self.leases.standing.clone());
        Arc::new(LinkMemory::new(domain, standing, self.member().is_none()))
    }

    fn ensure_receives(&mut self, wanted: usize) -> usize {
        let (before, len) = (self.credits, self.receive_len);
        let mut more = wanted.min(self.most_credits).saturating_sub(before);
        if let Side::Accepting(_, allowance) = &mut self.side {
            more = allowance.take_receives(more, len);
        }
        // Falling short is an answer, not a failure.
        if self.add_receives(before + more).is_err()
            && let Side::Accepting(_, allowance) = &mut self.side
        {
            allowance.return_receives(before + more - self.credits, len);
        }
        self.credits
    }

    fn receive(&mut self) -> io::Result<Option<Message>> {
        self.receive_within(Burst::ONE)
    }

    fn receive_within(&mut self, mut burst: Burst) -> io::Result<Option<Message>> {
        let (Some(pair), false) = (&self.pair, self.sends.has_unposted()) else {
            return self.go_on_receiving(&[], burst);
        };
        let mut batch = completions::Batch::uninit();
        let polled = match &self.side {
            Side::Connecting(queue) if self.arrivals == 0 => {
                queue.poll_within(&mut batch, &mut burst)
            }
            Side::Accepting(member, _) if member.shares_receives => {
                let Received::Message(message, more) = member.receive(&mut burst) else {
                    return self.go_on_receiving(&[], burst);
                };
                self.arrivals = more;
                return Ok(message);
            }
            _ => return self.go_on_receiving(&[], burst),
        };
        match polled {
            Ok([]) => Ok(None),
            Ok(polled) => {
                if let [only] = polled
                    && let Some(len) = Completion::of(only).plain_receive(RECEIVE)
                    && let Some(message) = self.receives.take_at_once(only.wr_id, len, pair)
                {
                    self.was_active = true;
                    return Ok(Some(message));
                }
                self.go_on_receiving(polled, burst)
            }
            Err(end) => {
                self.end(end.error(false));
                self.receive_after(&[])
            }
        }
    }

    fn send_plain(
        &mut self,
        xid: Xid,
        credits: u32,
        message: &[u8],
        prompt: bool,
    ) -> io::Result<Serial> {
        let len = Header::MIN_LEN + message.len();
        if !sys::SHORT.contains(&message.len())
            || !self.sends.takes_short(len)
            || self.pair.is_none()
            || self.arrivals > 0
            || self.sends.batch.is_holding()
        {
            return self.send_behind_header(xid, credits, message, prompt);
        }
        // SAFETY: the slot has room for both.
        let fill = |to| unsafe { write_plain(to, xid, credits, message) };
        self.sends.send_short(len, fill, prompt, 0).map_err(|error| self.fail(error))
    }

    fn send(&mut self, pieces: &[&[u8]], prompt: bool) -> io::Result<Serial> {
        let len = pieces.iter().map(|piece| piece.len()).sum();
        let batch = &self.sends.batch;
        let may_hold = !prompt && batch.has_room();
        // A link that only sends must still get its slots and buffers back.
        if self.sends.is_crowded(len) || may_hold && batch.is_holding() && self.arrivals == 0 {
            self.progress()?;
        }
        let more = if may_hold { self.arrivals } else { 0 };
        self.attempt(|link| link.sends.send(pieces, len, prompt, more))?;
        Ok(self.sends.last())
    }

    fn invalidate_remotely(&mut self, handle: u32) {
        self.sends.invalidates = self.invalidates_remotely.then_some(handle);
    }

    fn write(&mut self, from: Span, to: Segment) -> io::Result<()> {
        self.attempt(|link| link.transfer(Direction::Write, &from, to))
    }

    fn read(&mut self, transfers: &[(Span, Segment)]) -> io::Result<Serial> {
        let before = self.sends.last();
        for (into, from) in transfers {
            self.attempt(|link| link.transfer(Direction::Read, into, *from))?;
        }
        if self.sends.last() == before {
            return self.pair().map(|_| self.sends.finished());
        }
        self.sends.prompt_last();
        self.post()
    }

    fn finished(&self) -> Serial {
        self.sends.finished()
    }

    fn expose(&mut self, span: Span, access: Access) -> io::Result<Lease> {
        self.attempt(|link| link.leases.grant(span, access, &link.domain, &mut link.sends))
    }

    fn revoke(&mut self, leases: Vec<Lease>) {
        let before = self.sends.last();
        for work in leases.iter().filter_map(|lease| self.leases.invalidation(lease)) {
            self.sends.push(work, false);
        }
        let serial = self.sends.last();
        if serial > before {
            self.sends.prompt_last();
            if self.post().is_ok() {
                self.await_device(|link| link.progress().is_err() || link.finished() >= serial);
            }
        }
        // Otherwise the windows are destroyed, which shuts them as surely. The link outlives that
        // only if the device has already acted on the work that names them.
        let invalidated = serial == before || self.finished() >= serial;
        if !invalidated && self.sends.is_backlogged() {
            let cause = "the RDMA peer takes no messages";
            self.end(io::Error::new(ErrorKind::ConnectionAborted, cause));
        }
        leases.into_iter().for_each(|lease| self.leases.end(lease, invalidated));
    }

    fn descriptors(&self) -> [RawFd; 3] {
        match &self.side {
            Side::Connecting(queue) => {
                [queue.descriptor(), self.id.descriptor(), self.domain.device.events_descriptor()]
            }
            // A listener reads the device's events for the links that it accepts.
            Side::Accepting(member, _) => {
                let [completions, events] = member.group.descriptors();
                [completions, events, -1]
            }
        }
    }

    fn arm(&mut self) -> io::Result<()> {
        if self.pair.is_none() {
            return Ok(());
        }
        if self.sends.batch.is_holding() {
            self.post()?;
        }
        self.attempt(|link| match &link.side {
            Side::Connecting(queue) => link.id.channel().check().and_then(|()| queue.arm()),
            Side::Accepting(member, _) => member.arm(),
        })
    }

    fn acknowledge(&mut self) -> bool {
        let mut fds = self.descriptors().map(|fd| interest(fd, libc::POLLIN));
        // SAFETY: the array is as long as stated. The call does not wait.
        unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, 0) };
        let queue = match &self.side {
            Side::Connecting(queue) => queue,
            Side::Accepting(member, _) => {
                for ready in fds.iter().filter(|fd| fd.revents != 0) {
                    member.group.acknowledge(ready.fd);
                    // The wake-up may have been for another link.
                    member.wake();
                }
                return false;
            }
        };
        let completions = if fds[0].revents != 0 { queue.acknowledge(|| true) } else { Ok(()) };
        let events = if fds[1].revents != 0 { self.take_events() } else { Ok(()) };
        let device = if fds[2].revents != 0 { self.domain.device.take_events() } else { Ok(()) };
        if let Err(error) = completions.and(events).and(device) {
            self.end(error);
        }
        self.id.channel().take_moved()
    }

    fn set_owner(&mut self, owner: Owner) {
        if let Some(member) = self.member() {
            member.set_owner(owner.clone());
        }
    }

    fn is_backlogged(&self) -> bool {
        self.sends.is_backlogged()
    }

    fn is_short_of_memory(&self) -> bool {
        self.sends.is_short_of_memory()
    }

    fn needs_probes(&self) -> bool {
        self.sends.confirms_by_reads()
    }

    fn probe(&mut self, patience: u32) {
        if self.progress().is_err() {
            return;
        }
        let was_active = std::mem::take(&mut self.was_active);
        let is_silent = !was_active && !self.sends.awaits_first_send && !self.is_short_of_memory();
        self.silences = if is_silent { self.silences + 1 } else { 0 };
        if self.silences > patience {
            let cause = "the RDMA peer does not answer";
            return self.end(io::Error::new(ErrorKind::ConnectionAborted, cause));
        }
        if self.silences == 1 {
            self.sends.push(Work::Probe, true);
        }
        let _ = self.post();
    }

    fn abort(&mut self) {
        self.end(End::Closed.error(false));
    }

    fn use_in_place(&mut self, in_place: bool) {
        if let Some(standing) = &self.leases.standing {
            standing.use_in_place(in_place);
        }
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        match &self.pair {
            _ if self.id.is_inherited() => {}
            // The group's queues go on.
            Some(_) if self.member().is_some() => self.abort(),
            Some(pair) => {
                self.sends.batch.discard();
                self.id.disconnect();
                // No work that names a window may run after the window has gone.
                pair.flush();
            }
            None => {}
        }
    }
}

//! Where threads wait for their replies.
//!
//! One waiter at a time is the *leader*: it polls the source, or sleeps on it, and wakes each
//! *follower* whose reply has come. While there is a leader nobody else reads, since that could take
//! its wake-up. When it leaves, a follower takes over. A lone caller meets no other thread.

mod event_loop;

use super::Calls;
use super::completions::Completions;
use super::event_fd::EventFd;
use super::turns::Turns;
use crate::abi::RPC_CANTRECV;
use crate::abi::error::RpcError;
use crate::fabric::Sleeper;
use crate::proto::client::{
    self, Call, HandleId, Location, Outcome, Overlap, PendingCalls, SlotIndex,
};
use crate::runtime::spin::{self, PollStatus, Spinner};
use crate::stats;
use crate::sys::sync::{Event, Inherit, ProcessGuard, ProcessMutex, replace_inherited};
use crate::sys::{self, Time};
use crate::wire::rpc::Xid;
use libc::pollfd;
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

/// The longest that a leader sleeps on its link alone, while the stream goes unwatched.
const BRIEF_SLEEP: Duration = Duration::from_millis(2);
/// Once that has been too short, so many sleeps must be as brief before it does so again.
const PROBATION: u8 = 32;

/// What to sleep on.
#[derive(Default)]
pub struct Interests {
    pub fds: SmallVec<[pollfd; 4]>,
    pub timer: Option<Time>,
}

/// Where a channel's replies come from. No method but `sleep` blocks, and each takes the time from
/// the calls.
pub trait Source: Inherit + Send + Sized {
    fn calls(&mut self) -> &mut PendingCalls;

    fn overlap(&mut self) -> &mut Overlap;

    /// Looks in the likeliest place, and files what it finds; false if that is nothing.
    fn poll(&mut self) -> bool;

    /// Whether `poll` makes no system call, as a rule.
    fn is_cheap(&self) -> bool {
        false
    }

    /// Whether all that it waits for is to come by a link.
    fn awaits_only_link(&self) -> bool {
        self.is_cheap()
    }

    /// For a [`poll`](Self::poll) that follows another at once, while that is so.
    fn poll_only_link(&mut self) -> bool {
        self.poll()
    }

    /// Prepares for a sleep. A cheap source must be polled again before it.
    fn arm(&mut self) -> Interests;

    /// The same for a [brief](crate::fabric::Link::arm_briefly) one, which may have to end at some time.
    fn arm_briefly(&mut self) -> Option<(Arc<dyn Sleeper>, Option<Time>)> {
        None
    }

    fn sleep(fds: &mut [pollfd], until: Time) -> io::Result<()> {
        sys::poll(fds, Some(until.instant())).map(drop)
    }

    /// Whether the last read has left bytes in a stream.
    fn has_unread(&self) -> bool {
        false
    }

    /// Attends to the descriptors that were found ready, and to timers.
    fn attend(&mut self, fds: &[pollfd]);

    /// Writes what is due, and tells when more will be. The leader may have gone to sleep before
    /// there was anything, so followers and the program's event loop do this too.
    fn write(&mut self) -> Option<Time> {
        None
    }

    /// A call has timed out while its caller waited, and must reach the server all the same. True if
    /// that has been held up, so that the timeout is to start again.
    fn send_overdue(_: &Waiters<Self>, _: &mut Guard<Self>, _xid: Xid) -> io::Result<bool> {
        Ok(false)
    }

    /// A call has timed out, though all that has arrived has been read.
    fn note_overdue(&mut self, _xid: Xid) {}

    /// Whether the program wants to hear of the connection's end even while it has no call out.
    fn is_observed(&self) -> bool {
        false
    }

    /// Whether the server can still reach the program's memory for this call.
    fn holds_programs_memory(&self, _xid: Xid) -> bool {
        false
    }

    /// Ends a call, with whatever outcome it has by now.
    fn finish(&mut self, slot: SlotIndex) -> Outcome {
        self.calls().remove(slot).outcome
    }

    /// False only if [`take_closed`](Self::take_closed) would find nothing.
    fn any_closed(&self) -> bool {
        true
    }

    /// A link or an attempt at one that has ended, whose descriptors are to be closed.
    fn take_closed(&mut self) -> Option<Box<dyn Send>> {
        None
    }

    /// How many calls from the server wait to be run; `None` if it takes none.
    fn callbacks_waiting(&self) -> Option<usize> {
        None
    }

    /// The name of the transport, and why it is that one.
    fn status(&self) -> (&'static CStr, String);
}

/// What a follower waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Awaited {
    /// Any change. The number tells followers apart.
    Progress(usize),
    Reply(Xid),
}

pub struct Shared<S> {
    pub source: S,
    has_leader: bool,
    followers: BTreeMap<Awaited, Arc<Event>>,
    pub spinner: Spinner,
    /// How many more sleeps are to be on the descriptors.
    probation: u8,
    event_fd: Option<Box<EventFd>>,
    completions: Option<Box<Completions>>,
}

impl<S: Source> Inherit for Shared<S> {
    fn inherit(&mut self, intact: bool) {
        self.has_leader = false;
        replace_inherited(&mut self.followers, BTreeMap::new(), intact);
        replace_inherited(&mut self.completions, None, intact);
        self.source.inherit(intact);
        if let Some(event_fd) = &mut self.event_fd
            && event_fd.renew(self.source.calls(), intact).is_err()
        {
            // Using it would disturb the parent.
            replace_inherited(&mut self.event_fd, None, intact);
        }
    }
}

pub type Guard<'a, S> = ProcessGuard<'a, Shared<S>>;

pub struct Waiters<S> {
    shared: ProcessMutex<Shared<S>>,
    turns: Turns,
    /// See [`Marking`](super::Marking).
    pub marking: Turns,
}

impl<S: Source> Waiters<S> {
    pub fn new(mut source: S) -> Self {
        source.overlap().requested |= crate::config::config().overlap;
        let (followers, spinner, turns) = (BTreeMap::new(), Spinner::new(), Turns::new());
        turns.set_open(source.overlap().is_allowed());
        let (event_fd, completions) = (None, None);
        let shared = Shared {
            source,
            has_leader: false,
            followers,
            spinner,
            probation: 0,
            event_fd,
            completions,
        };
        Self { shared: ProcessMutex::new(shared), turns, marking: Turns::new() }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, S> {
        self.shared.lock()
    }

    /// Locks, for an event that needs the time.
    #[inline(always)]
    pub fn lock_now(&self) -> Guard<'_, S> {
        self.lock_now_and_tell().0
    }

    /// See [`ProcessMutex::lock_and_tell`].
    #[inline(always)]
    pub fn lock_now_and_tell(&self) -> (Guard<'_, S>, bool) {
        let (now, (mut shared, is_steady)) = (Time::now(), self.shared.lock_and_tell());
        shared.set_time(now);
        (shared, is_steady)
    }

    /// Must follow the start of each call.
    #[inline(always)]
    pub fn started(&self, shared: &mut Shared<S>, call: &Call) {
        if call.asynchronous {
            shared.source.overlap().requested = true;
            if let Some(event_fd) = &mut shared.event_fd {
                event_fd.add(call.header.xid, shared.source.calls());
            }
        }
        self.publish(shared);
    }

    /// Tells other threads, and the program's event loop, of what has changed.
    #[inline(always)]
    pub fn publish(&self, shared: &mut Shared<S>) {
        if shared.event_fd.is_some()
            || shared.source.any_closed()
            || !shared.source.calls().completed.is_empty()
            || shared.source.overlap().is_allowed() != self.turns.is_open()
        {
            self.publish_changes(shared);
        }
    }

    #[inline(never)]
    fn publish_changes(&self, shared: &mut Shared<S>) {
        if shared.event_fd.is_some() {
            shared.update_event_fd();
        }
        shared.drop_closed();
        if !shared.source.calls().completed.is_empty() {
            shared.wake_completed();
        }
        let allowed = shared.source.overlap().is_allowed();
        if allowed != self.turns.is_open() {
            self.turns.set_open(allowed);
        }
    }

    /// Waits until `pending` returns `None`, which is true, or the deadline that it returns passes.
    pub fn wait_until(
        &self,
        shared: &mut Guard<S>,
        pending: impl Fn(&mut S) -> Option<Time>,
    ) -> io::Result<bool> {
        let awaited = Awaited::Progress((&raw const shared).addr());
        self.wait(shared, awaited, pending)
    }

    /// Waits until `next_look` gives no more times.
    pub fn wait_while(
        &self,
        shared: &mut Guard<S>,
        next_look: impl Fn(&mut S) -> Option<Time>,
    ) -> io::Result<()> {
        while !self.wait_until(shared, &next_look)? {}
        Ok(())
    }

    fn wait(
        &self,
        shared: &mut Guard<S>,
        awaited: Awaited,
        pending: impl Fn(&mut S) -> Option<Time>,
    ) -> io::Result<bool> {
        let mut looked = false;
        let result = loop {
            let Some(deadline) = pending(&mut shared.source) else { break Ok(true) };
            let now = shared.set_time(Time::now());
            if std::mem::replace(&mut looked, true) && deadline <= now {
                break Ok(false);
            }
            if shared.has_leader {
                if let Err(error) = self.follow(shared, awaited, deadline) {
                    break Err(error);
                }
                shared.set_time(Time::now());
                continue;
            }
            shared.has_leader = true;
            let led = self.lead(shared, now, deadline, &pending);
            shared.has_leader = false;
            if let Err(error) = led {
                break Err(error);
            }
        };
        self.publish(shared);
        if !shared.has_leader && !shared.followers.is_empty() {
            shared.wake_for_progress();
            if let Some((_, next)) = shared.followers.pop_first() {
                next.signal();
            }
        }
        result
    }

    #[inline(never)]
    fn follow(&self, shared: &mut Guard<S>, awaited: Awaited, deadline: Time) -> io::Result<()> {
        let (woken, timer) = (Arc::new(Event::default()), shared.source.write());
        if let Awaited::Reply(xid) = awaited {
            shared.source.calls().watch(xid);
            // The write may have failed it.
            if shared.source.calls().deadline(xid).is_none() {
                return Ok(());
            }
        }
        shared.followers.insert(awaited, woken.clone());
        self.publish(shared);
        let until = deadline.min(timer.unwrap_or(deadline));
        let waited = shared.unlocked(|| woken.wait_cancellably(Some(until)));
        shared.followers.remove(&awaited);
        waited.map(drop)
    }

    /// Polls, and then sleeps at most once on the descriptors.
    #[inline]
    fn lead(
        &self,
        shared: &mut Guard<S>,
        now: Time,
        deadline: Time,
        pending: impl Fn(&mut S) -> Option<Time>,
    ) -> io::Result<()> {
        let look = |shared: &mut Shared<S>| match shared.source.poll() {
            _ if pending(&mut shared.source).is_none() => PollStatus::Done,
            false => PollStatus::Nothing,
            true => {
                self.publish(shared);
                shared.wake_for_progress();
                PollStatus::Progress
            }
        };
        let (mut spinner, cheap) = (shared.spinner, shared.source.is_cheap());
        let done = shared.unlocked(|| {
            spinner.spin(now, Some(deadline), cheap, |now| {
                let mut shared = self.lock();
                shared.set_time(now);
                look(&mut shared)
            })
        });
        shared.spinner = spinner;
        if done {
            return Ok(());
        }
        let brief_until = shared.set_time(Time::now()) + BRIEF_SLEEP;
        if shared.probation == 0
            && shared.event_fd.is_none()
            && !sys::cancelled()
            && let Some((sleeper, timer)) = shared.source.arm_briefly()
        {
            if look(shared) != PollStatus::Nothing {
                return Ok(());
            }
            self.publish(shared);
            stats::SLEEPS.add(1);
            shared.unlocked(|| {
                sleeper.sleep(brief_until.min(deadline).min(timer.unwrap_or(deadline)))
            });
            if shared.set_time(Time::now()) >= brief_until {
                shared.probation = PROBATION;
            }
            if look(shared) != PollStatus::Nothing {
                return Ok(());
            }
        }
        let Interests { mut fds, timer } = shared.source.arm();
        let found = shared.source.is_cheap() && look(shared) != PollStatus::Nothing;
        if !found && pending(&mut shared.source).is_some() {
            self.publish(shared);
            stats::SLEEPS.add(1);
            shared.unlocked(|| S::sleep(&mut fds, deadline.min(timer.unwrap_or(deadline))))?;
            let was_brief = shared.set_time(Time::now()) < brief_until;
            shared.probation = shared.probation.saturating_sub(was_brief.into());
            shared.source.attend(&fds);
            self.publish(shared);
            shared.wake_for_progress();
        }
        Ok(())
    }

    /// Waits for the outcome of the call in `slot`, and ends it.
    ///
    /// Most replies come within a few polls. Those are made without letting go of the lock, unless
    /// another thread wants it, so that a call takes it once.
    #[inline(always)]
    pub fn await_slot(&self, shared: &mut Guard<S>, slot: SlotIndex) -> Outcome {
        if shared.source.calls().slots[slot].location().is_none() {
            return self.collect_slot(shared, slot);
        }
        let polls = shared.spinner.burst();
        let (open, mut burst) = shared.with_burst(polls);
        let mut goes_on = !open.has_leader && open.source.awaits_only_link();
        while goes_on {
            goes_on = match open.source.poll_only_link() {
                true => {
                    open.spinner.note_quick_wait();
                    open.source.calls().slots[slot].location().is_some() && burst.count()
                }
                false => burst.pause(),
            };
        }
        self.await_slot_after_burst(shared, slot)
    }

    #[inline(always)]
    pub fn await_slot_after_burst(&self, shared: &mut Guard<S>, slot: SlotIndex) -> Outcome {
        let call = &shared.source.calls().slots[slot];
        match (call.location(), call.xid()) {
            (Some(_), xid) => self.await_xid(shared, xid),
            (None, _) => self.collect_slot(shared, slot),
        }
    }

    #[inline(never)]
    fn await_xid(&self, shared: &mut Guard<S>, xid: Xid) -> Outcome {
        self.publish(shared);
        loop {
            let is_over = self
                .wait(shared, Awaited::Reply(xid), |source| source.calls().deadline(xid))
                .and_then(|answered| Ok(answered || !S::send_overdue(self, shared, xid)?));
            match is_over {
                Ok(true) => return self.collect(shared, xid),
                Ok(false) => shared.source.calls().restart(xid),
                Err(error) => {
                    let _ = self.collect(shared, xid);
                    return Err(RpcError::io(RPC_CANTRECV, &error).into());
                }
            }
        }
    }

    #[inline(never)]
    fn collect(&self, shared: &mut Shared<S>, xid: Xid) -> Outcome {
        match shared.source.calls().slots.find(xid) {
            Some(slot) => self.collect_slot(shared, slot),
            // It has stayed with the parent.
            None => {
                self.publish(shared);
                Err(RpcError::with(RPC_CANTRECV, libc::ECANCELED).into())
            }
        }
    }

    #[inline(always)]
    fn collect_slot(&self, shared: &mut Shared<S>, slot: SlotIndex) -> Outcome {
        if shared.completions.is_some() || shared.event_fd.is_some() {
            shared.note_collected(slot);
        }
        let outcome = shared.source.finish(slot);
        self.publish(shared);
        outcome.inspect(|reply| spin::note_message(reply.len()))
    }
}

impl<S: Source> Calls for Waiters<S> {
    #[inline(always)]
    fn turns(&self) -> &Turns {
        &self.turns
    }

    fn overlap(&self, requested: Option<bool>) -> bool {
        let mut shared = self.lock();
        if let Some(requested) = requested {
            shared.source.overlap().requested = requested;
        }
        self.publish(&mut shared);
        self.turns.is_open()
    }

    fn stop_marking(&self) {
        self.lock().source.overlap().has_own_xids = true;
    }

    fn expect(&self, call: &Call) -> Result<(), RpcError> {
        let mut shared = self.lock_now();
        let added = shared.source.calls().add(call, Location::OnSocket);
        self.started(&mut shared, call);
        added.then_some(()).ok_or_else(client::duplicate_xid)
    }

    fn finish(&self, xid: Xid) -> Outcome {
        let shared = &mut self.lock();
        match shared.source.calls().slots.find(xid) {
            Some(slot) => self.await_slot(shared, slot),
            None => self.collect(shared, xid),
        }
    }

    fn try_finish(&self, xid: Xid) -> Option<Outcome> {
        self.poll_call(xid)
    }

    fn cancel(&self, xid: Xid) {
        let shared = &mut self.lock_now();
        if shared.source.holds_programs_memory(xid) {
            if let Some(completions) = &mut shared.completions {
                completions.remove(xid);
            }
            let until = shared.source.calls().now + client::CANCEL_PATIENCE;
            // However the wait ends, collecting the call takes the memory back.
            let _ = self.wait_until(shared, |it| it.holds_programs_memory(xid).then_some(until));
        }
        // The outcome is no longer wanted.
        let _ = self.collect(shared, xid);
    }

    fn watch(&self, xid: Xid, owner: HandleId, context: usize) {
        let shared = &mut *self.lock();
        shared.completions.get_or_insert_default().add(xid, owner, context, shared.source.calls());
    }

    fn completed(&self, owner: HandleId, contexts: &mut [usize]) -> usize {
        self.poll_watched(owner, contexts)
    }

    fn descriptor(&self) -> io::Result<RawFd> {
        let shared = &mut *self.lock_now();
        let fd = match &mut shared.event_fd {
            Some(event_fd) => event_fd.fd(),
            none => none.insert(EventFd::new(shared.source.calls())?.into()).fd(),
        };
        self.publish(shared);
        Ok(fd)
    }

    fn status(&self) -> (&'static CStr, String) {
        self.lock().source.status()
    }
}

impl<S: Source> Shared<S> {
    pub fn has_leader(&self) -> bool {
        self.has_leader
    }

    /// Whether no other thread, and no event loop, needs to hear of a call.
    #[inline]
    pub fn is_unshared(&self) -> bool {
        !self.has_leader
            && self.followers.is_empty()
            && self.event_fd.is_none()
            && self.completions.is_none()
    }

    #[inline]
    fn set_time(&mut self, now: Time) -> Time {
        let calls = self.source.calls();
        calls.now = calls.now.max(now);
        calls.now
    }

    #[inline(never)]
    fn wake_completed(&mut self) {
        for xid in self.source.calls().completed.drain(..) {
            if let Some(completions) = &mut self.completions {
                completions.note_finished(xid);
            }
            if let Some(woken) = self.followers.remove(&Awaited::Reply(xid)) {
                woken.signal();
            }
        }
    }

    #[inline]
    fn wake_for_progress(&mut self) {
        while let Some(first) = self.followers.first_entry()
            && matches!(first.key(), Awaited::Progress(_))
        {
            first.remove().signal();
        }
    }

    #[inline(always)]
    fn drop_closed(&mut self) {
        while let Some(closed) = self.source.take_closed() {
            self.close(closed);
        }
    }

    #[cold]
    fn close(&mut self, _closed: Box<dyn Send>) {
        if let Some(event_fd) = &mut self.event_fd {
            event_fd.unwatch();
        }
    }

    /// Files what a link holds.
    #[inline(never)]
    pub fn drain(&mut self) {
        while self.source.is_cheap() && self.source.poll() {}
    }
}

#[cfg(test)]
mod tests;

//! A client's connection: which way each call takes, in what order, and what becomes of it when it
//! times out or its link fails.

mod callbacks;
mod estimate;
mod failover;
mod marks;
mod overlap;
mod pending;
mod queue;
mod reconnection;
mod restarts;
mod table;
mod upgrade;

pub use marks::{Marks, Occasion};
pub use overlap::Overlap;
pub use pending::{Location, Outcome, PendingCalls};
pub use upgrade::{UNDECIDED, Upgrade, why_unable};

use super::rpcrdma::{self, Requester, Staging, Submission, Terms};
use super::{Ends, LinkSlot, MAX_BACKLOG, Pace, Record};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::config::Transport;
use crate::fabric::Link;
use crate::message::Message;
use crate::sys::Time;
use crate::wire::control::{self, LinkId, Notice, Request};
use crate::wire::mark::Mark;
use crate::wire::private_data::{Greeting, PrivateData};
use crate::wire::rpc::{CallHeader, Procedure, REPLY, Xid};
use crate::wire::upgrade::{Answer, Offer, Unable};
use callbacks::Callbacks;
use estimate::Estimates;
use queue::SendQueue;
use reconnection::Reconnection;
use std::collections::VecDeque;
use std::time::Duration;

/// Calls to rpcbind stay on the stream, whatever the settings.
pub const RPCBIND: u32 = 100_000;

/// Beyond this many calls or replies that wait, short ones give their buffers back.
const FEW: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Expect {
    /// A reply, within this time.
    Reply(Duration),
    /// No reply. The call leaves now.
    Nothing,
    /// No reply. The call may wait for a later one.
    Batched,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub header: CallHeader,
    pub expect: Expect,
    pub asynchronous: bool,
    /// Large results will be given to the program where they arrive.
    pub lends: bool,
    /// The program has named a destination for the reply's first large item.
    pub places: bool,
    /// It may be sent again on a new connection.
    pub idempotent: bool,
}

impl Call {
    pub fn new(header: CallHeader, expect: Expect) -> Self {
        Self { header, expect, asynchronous: false, lends: false, places: false, idempotent: false }
    }

    #[inline]
    pub fn is_one_way(&self) -> bool {
        !matches!(self.expect, Expect::Reply(_))
    }
}

pub enum Action {
    Send(Record),
    /// Ask for an offer of this fabric, saying what this host sees of the connection.
    Ask(Transport),
    /// Take the offer up, and answer with `connected` or `connect_failed`.
    Connect(Box<Offer>),
    /// It has been ended.
    Close(Box<dyn Link>),
    /// The transport or its reason has changed,
    Describe,
    /// and that deserves a line in the log.
    Report,
    Upgraded,
    FailedOver,
    /// A call from the server waits.
    CalledBack,
    /// The connection has ended, and there is to be another.
    Disconnected,
    /// Try to make that, and answer with `reconnected` or `reconnect_failed`.
    Reconnect,
}

/// Keeps calls on the link from overtaking earlier ones on the stream.
#[derive(Clone, Copy, PartialEq)]
enum Fence {
    Clear,
    /// Nobody waits for the last call on the stream, so the next must follow it there.
    Needed,
    /// Calls take the stream until this one has been answered.
    Behind(Xid),
    /// Calls that are awaited may be on the stream, which matters once one would take the link.
    Unsure,
    /// Calls wait until the server has answered a `Request::Fence`.
    Raised,
}

/// What a call would take now.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Link,
    Stream,
}

pub struct ClientSession {
    pub calls: PendingCalls,
    pub upgrade: Upgrade,
    pub overlap: Overlap,
    pub actions: VecDeque<Action>,
    /// When the link last brought a message.
    pub last_answer: Time,
    queue: SendQueue,
    /// There is one while the connection has a link.
    requester: Option<(Requester, LinkId)>,
    /// The bytes that the stream has yet to write; `None` if there is no stream.
    backlog: Option<usize>,
    fence: Fence,
    /// The credits that were offered, if the link began with fewer and has yet to ask for them.
    credits_owed: Option<u32>,
    estimates: Estimates,
    /// What ended the connection.
    failure: Option<RpcError>,
    /// What links are made with, but for what the offer says.
    terms: Terms,
    /// There is each of these once the program has asked for it.
    callbacks: Option<Box<Callbacks>>,
    reconnection: Option<Box<Reconnection>>,
}

pub fn duplicate_xid() -> RpcError {
    RpcError::with(RPC_CANTSEND, libc::EBUSY).because("a call with the same xid is in flight")
}

impl ClientSession {
    /// A connection that starts on a stream. `named` is the transport that the settings name.
    pub fn new(named: Option<Transport>, terms: Terms) -> Self {
        Self {
            calls: PendingCalls::default(),
            upgrade: Upgrade::new(named),
            overlap: Overlap::default(),
            actions: VecDeque::new(),
            last_answer: Time::ZERO,
            queue: SendQueue::default(),
            requester: None,
            backlog: Some(0),
            fence: Fence::Clear,
            credits_owed: None,
            estimates: Estimates::default(),
            failure: None,
            terms,
            callbacks: None,
            reconnection: None,
        }
    }

    /// The session of a forked child. The link and the calls stay with the parent.
    pub fn for_child(&self) -> Self {
        let mut child = Self {
            overlap: self.overlap,
            backlog: self.backlog.and(Some(0)),
            callbacks: self.callbacks.as_ref().map(|_| Box::default()),
            reconnection: self.reconnection.as_ref().map(|_| Box::default()),
            ..Self::new(self.upgrade.named, self.terms)
        };
        child.upgrade.waiver = self.upgrade.waiver;
        if self.backlog.is_none() {
            (child.upgrade, child.estimates) = (self.upgrade.anew(), self.estimates.clone());
        }
        if self.backlog.is_none() || self.is_disconnected() {
            let cause = "an RDMA connection stays with the process that made it";
            child.fail(&mut None, RpcError::with(RPC_CANTSEND, libc::ENOTCONN).because(cause));
        }
        child
    }

    /// A connection to a standard server, where every call offers room for `largest_reply`.
    pub fn standard(link: &mut dyn Link, terms: Terms, ends: Ends, largest_reply: usize) -> Self {
        let mut session = Self {
            upgrade: Upgrade::standard(ends),
            requester: Some((Requester::new(link, terms), LinkId(0))),
            backlog: None,
            estimates: Estimates::fixed(largest_reply),
            ..Self::new(None, terms)
        };
        session.overlap.requested = true;
        session.actions.extend([Action::Describe, Action::Report]);
        session
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    #[inline]
    pub fn check(&self) -> Result<(), RpcError> {
        self.failure.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Whether it holds no call, and so has all its credits.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.requester.iter().all(|(requester, _)| requester.is_idle())
    }

    /// Must come before each call that has no link, to give the upgrade its turn. Returns the
    /// transport to wait for, if the settings name one that the connection lacks.
    pub fn prepare(&mut self, call: &Call, ends: impl FnOnce() -> Ends) -> Option<Transport> {
        if self.failure.is_some()
            || self.is_disconnected()
            || call.header.procedure.program == RPCBIND
        {
            return None;
        }
        // Ask only if the answer will be read. A socket that is closed with bytes unread is reset,
        // and loses the one-way calls that it still holds.
        if !call.is_one_way() || self.upgrade.named.is_some() {
            self.upgrade.note_call(self.calls.now, self.overlap.peer(), ends, &mut self.actions);
        }
        self.upgrade.named.filter(|&named| named != self.upgrade.transport())
    }

    /// The mark and the xid of a call that is about to be submitted, if it is to have one.
    pub fn next_mark(&self, one_way: bool, asynchronous: bool) -> Option<(Mark, Xid)> {
        let (queued, beside) = (self.queue.last_xid(), self.calls.any_unanswered());
        let mark = self.overlap.next_mark(queued, one_way, asynchronous, beside);
        mark.filter(|&(_, xid)| !self.is_mark_spent(xid))
    }

    #[inline]
    fn way(&self) -> Way {
        match (&self.requester, self.fence) {
            (Some(_), Fence::Clear | Fence::Unsure | Fence::Raised) => Way::Link,
            _ => Way::Stream,
        }
    }

    #[inline]
    fn has_room(&mut self, link: &mut LinkSlot) -> bool {
        if self.fence == Fence::Unsure && self.requester.is_some() {
            self.check_fence();
        }
        match (self.way(), &mut self.requester, link) {
            (Way::Link, Some((requester, _)), Some(link)) => {
                self.fence == Fence::Clear && requester.has_room(&mut **link)
            }
            _ => self.stream_has_room(),
        }
    }

    /// Whether the link still has an earlier call with this xid. A one-way call is soon done with.
    /// One that timed out may never be, so the link is given up if there is a stream.
    #[inline]
    fn must_wait_for_xid(&mut self, link: &mut LinkSlot, xid: Xid) -> bool {
        let earlier = self.requester.as_mut().and_then(|(requester, _)| requester.unwanted(xid));
        match earlier {
            None => return false,
            Some(earlier) if earlier.one_way || self.backlog.is_none() => {}
            Some(_) => self.fail_over(link, "a call has the xid of one that timed out"),
        }
        self.requester.is_some()
    }

    /// The link's memory, if a new call would take the link.
    pub fn staging(&self) -> Option<Staging> {
        let (requester, _) = self.requester.as_ref().filter(|_| self.way() == Way::Link)?;
        Some(requester.staging())
    }

    /// Sends a call, or queues it.
    #[inline]
    pub fn submit(
        &mut self,
        link: &mut LinkSlot,
        call: &Call,
        message: Message,
    ) -> Result<(), RpcError> {
        self.check()?;
        self.announce_overlap(link);
        if !self.calls.add(call, Location::OnLink) {
            return Err(duplicate_xid());
        }
        if call.idempotent {
            self.keep_for_resending(call, &message);
        }
        self.send_or_queue(link, call, message);
        Ok(())
    }

    /// Tells whether a long call may be written to the stream as it is encoded, once the actions
    /// have been performed. It cannot overtake a call on the link.
    pub fn may_stream(&mut self, link: &mut LinkSlot, call: &Call) -> bool {
        self.announce_overlap(link);
        let passes_link = || self.fence != Fence::Raised && self.is_idle();
        self.failure.is_none()
            && !call.idempotent
            && (self.way() == Way::Stream || passes_link())
            && self.queue.is_empty()
            && self.stream_has_room()
            && !self.calls.contains(call.header.xid)
    }

    #[inline]
    fn stream_has_room(&self) -> bool {
        !self.calls.is_held()
            && self.backlog.is_some_and(|bytes| bytes <= MAX_BACKLOG)
            && !self.is_disconnected()
    }

    /// Such a call has begun to be written.
    pub fn submit_streamed(&mut self, call: &Call) {
        self.calls.hold();
        self.calls.add(call, Location::OnSocket);
        self.note_streamed(call.header.xid, call.is_one_way());
    }

    /// Its last byte has been given to the stream.
    pub fn finish_streamed(&mut self, link: &mut LinkSlot) {
        self.calls.release();
        self.send_queued(link);
        self.reconnect_if_due();
    }

    #[inline]
    fn announce_overlap(&mut self, link: &mut LinkSlot) {
        if self.overlap.must_announce(self.calls.any_unanswered()) {
            self.send_overlap(link);
        }
    }

    /// As a one-way call, so that it keeps its place among the others on any way.
    #[cold]
    fn send_overlap(&mut self, link: &mut LinkSlot) {
        let header = CallHeader { xid: control::OVERLAP_XID, procedure: Procedure::default() };
        let call = Call::new(header, Expect::Batched);
        match Message::copy_of(Request::Overlap.write(header.xid).bytes()) {
            Ok(message) => self.send_or_queue(link, &call, message),
            Err(error) => self.fail(link, RpcError::io(RPC_CANTSEND, &error)),
        }
    }

    #[inline]
    fn send_or_queue(&mut self, link: &mut LinkSlot, call: &Call, message: Message) {
        let xid = call.header.xid;
        if !self.must_wait_for_xid(link, xid) && self.queue.is_empty() && self.has_room(link) {
            return self.send(link, call, message);
        }
        self.queue_call(call, message);
    }

    #[inline(never)]
    fn queue_call(&mut self, call: &Call, message: Message) {
        let number = self.queue.push(*call, message);
        self.calls.relocate(call.header.xid, Location::Queued(number));
        self.reconnect_if_due();
        // Credits come with replies, and the calls in flight may be waiting for this one.
        if let Some((requester, _)) = &self.requester
            && let Some(owed) = self.credits_owed.take()
            && requester.granted() < owed as usize
        {
            let request = Request::Credits(owed).write(control::CREDITS_XID);
            self.actions.push_back(Action::Send(Record::control(request)));
        }
    }

    #[inline]
    fn send(&mut self, link: &mut LinkSlot, call: &Call, message: Message) {
        let (xid, one_way) = (call.header.xid, call.is_one_way());
        if let (Way::Link, Some((requester, _)), Some(open)) =
            (self.way(), &mut self.requester, link.as_deref_mut())
        {
            let expected = self.estimates.get(&call.header.procedure, one_way);
            if call.asynchronous {
                requester.expect_several();
            }
            if expected > crate::fabric::INLINE_SIZE {
                open.use_in_place(call.lends);
            }
            if let Err(error) =
                requester.submit(open, Submission { xid, message, expected, one_way })
            {
                self.fail_over(link, &error.to_string());
            }
            return;
        }
        let pace = if call.expect == Expect::Batched { Pace::Held } else { Pace::Now };
        self.send_on_stream(xid, one_way, Record { pace, ..Record::of(message) });
    }

    fn send_on_stream(&mut self, xid: Xid, one_way: bool, record: Record) {
        self.calls.relocate(xid, Location::OnSocket);
        self.note_streamed(xid, one_way);
        self.backlog = self.backlog.map(|backlog| backlog + record.message.len());
        self.actions.push_back(Action::Send(record));
    }

    fn note_streamed(&mut self, xid: Xid, one_way: bool) {
        if xid != control::OVERLAP_XID {
            self.overlap.note_streamed(xid);
        }
        self.fence = match self.fence {
            _ if one_way => Fence::Needed,
            Fence::Needed => Fence::Behind(xid),
            Fence::Behind(earlier) => Fence::Behind(earlier),
            _ => Fence::Unsure,
        };
    }

    #[inline(always)]
    fn send_queued(&mut self, link: &mut LinkSlot) {
        if !self.queue.is_empty() {
            self.send_from_queue(link);
        }
    }

    #[inline(never)]
    fn send_from_queue(&mut self, link: &mut LinkSlot) {
        while let Some(xid) = self.queue.first_xid()
            && !self.must_wait_for_xid(link, xid)
            && self.has_room(link)
            && let Some((call, message)) = self.queue.pop()
        {
            self.calls.relocate(call.header.xid, Location::OnLink);
            self.send(link, &call, message);
        }
    }

    /// The stream has this many bytes left to write.
    pub fn stream_written(&mut self, link: &mut LinkSlot, backlog: usize) {
        // The figure leaves out the records that the stream has yet to be given. Another follows.
        if self.actions.iter().any(|action| matches!(action, Action::Send(_) | Action::Ask(_))) {
            return;
        }
        self.backlog = self.backlog.and(Some(backlog));
        self.send_queued(link);
    }

    #[inline]
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn has_queued_one_way(&self) -> bool {
        self.queue.has_one_way()
    }

    /// Whether every one-way call has left, or if they are `batched`, is next in line to.
    pub fn has_handed_over(&self, link: &LinkSlot, batched: bool) -> bool {
        let on_link = |((requester, _), link): (&(Requester, _), &dyn Link)| match batched {
            true => !requester.is_sending_pieces(),
            false => requester.has_handed_over(link),
        };
        !self.queue.has_one_way()
            && self.requester.as_ref().zip(link.as_deref()).is_none_or(on_link)
    }

    /// Handles the link's next message; false if there is none.
    #[inline]
    pub fn poll_link(&mut self, link: &mut LinkSlot) -> bool {
        let (Some((requester, _)), Some(open)) = (&mut self.requester, link.as_deref_mut()) else {
            return false;
        };
        match requester.poll(open, |xid, outcome| file(&mut self.calls, xid, outcome)) {
            Ok(false) => return false,
            Ok(true) => {
                self.last_answer = self.calls.now;
                if self.callbacks.is_some() {
                    self.attend_to_reverse(link);
                }
                self.send_queued(link)
            }
            Err(error) => self.fail_over(link, &error.to_string()),
        }
        true
    }

    /// Handles a record from the stream.
    pub fn take_record(&mut self, link: &mut LinkSlot, record: Message) {
        let Some(xid) = record.xid().filter(|_| record.word(4) == Some(REPLY)) else {
            return self.take_streamed_callback(link, record);
        };
        if xid == control::UPGRADE_XID && self.upgrade.awaits_answer() {
            let answer = Answer::read(&record.to_vec());
            self.overlap.hear(answer.as_ref().map(|answer| answer.workers).map_err(|it| *it));
            return self.upgrade.take_answer(answer, self.calls.now, &mut self.actions);
        }
        match Notice::read(record.head()) {
            Some(Notice::Workers(workers)) => return self.overlap.hear(Ok(workers)),
            Some(Notice::OtherVersion(version)) => {
                return self.overlap.hear(Err(Unable::OtherVersion(version)));
            }
            Some(Notice::Credits(granted)) => {
                if let Some((it, _)) = &mut self.requester {
                    it.raise_credits(granted);
                }
                return self.send_queued(link);
            }
            Some(Notice::LinkEnded(ended)) => {
                if self.requester.as_ref().is_some_and(|(_, id)| *id == ended) {
                    self.fail_over(link, "the server has given the link up");
                }
                return;
            }
            None => {}
        }
        if let (Some(Location::OnLink), Some((requester, _)), Some(link)) =
            (self.calls.location(xid), &mut self.requester, link.as_deref_mut())
        {
            requester.settle(link, xid);
        }
        self.overlap.note_reply(xid);
        self.calls.deliver(xid, Ok(record));
        if self.fence == Fence::Behind(xid) {
            self.fence = Fence::Unsure;
        } else if self.fence == Fence::Raised && xid == control::FENCE_XID {
            self.fence = Fence::Clear;
        }
        self.send_queued(link);
    }

    #[cold]
    fn check_fence(&mut self) {
        self.fence = Fence::Clear;
        if self.calls.awaits_socket() && self.overlap.server_is_rdmarpc() {
            self.fence = Fence::Raised;
            let fence = Request::Fence.write(control::FENCE_XID);
            self.actions.push_back(Action::Send(Record::control(fence)));
        }
    }

    /// The attempt that `Action::Connect` began has made a link. On a device, the server has `said`
    /// something of it.
    pub fn connected(
        &mut self,
        link: &mut LinkSlot,
        made: Box<dyn Link>,
        said: Option<PrivateData>,
    ) {
        let offer = self.upgrade.connected(self.calls.now, &mut self.actions);
        let (first_credits, largest_chunk) = (offer.credits as usize, offer.largest_chunk as usize);
        let mut terms = Terms { first_credits, largest_chunk, ..self.terms };
        self.credits_owed = None;
        match said {
            Some(PrivateData { upgrade: Some(Greeting { credits, .. }), receive_size, .. }) => {
                terms.first_credits = credits as usize;
                terms.send_inline = terms.send_inline.min(receive_size);
                let is_owed = credits < offer.credits && self.overlap.server_has_workers();
                self.credits_owed = is_owed.then_some(offer.credits);
            }
            // Shared memory has no transfer to overlap with its copies.
            _ => terms.most_pieces = 1,
        }
        self.requester = Some((Requester::new(&mut **link.insert(made), terms), offer.link));
        self.attend_to_reverse(link);
        self.send_queued(link);
    }

    /// See [`Upgrade::connect_failed`].
    pub fn connect_failed(&mut self, why: String, begun: bool) {
        self.upgrade.connect_failed(why, begun, self.calls.now, &mut self.actions);
    }

    /// Ends a call, with whatever outcome it has by now.
    #[inline]
    pub fn finish(&mut self, link: &mut LinkSlot, xid: Xid) -> Option<Outcome> {
        let mut removed = self.calls.remove(xid)?;
        if let Some(reconnection) = &mut self.reconnection {
            reconnection.finish(xid, &mut removed);
        }
        match (&removed.outcome, removed.abandoned) {
            (Ok(reply), _) => self.estimates.learn(&removed.procedure, reply.len()),
            (_, Some(location)) => self.abandon(link, xid, location, removed.asynchronous),
            _ => {}
        }
        Some(removed.outcome)
    }
}

/// Files what a link says of a call.
#[inline(always)]
fn file(calls: &mut PendingCalls, xid: Xid, outcome: rpcrdma::Outcome) {
    match outcome {
        // It is of an earlier call with the same xid.
        _ if calls.is_queued(xid) => {}
        rpcrdma::Outcome::Reply(reply) => calls.deliver(xid, Ok(reply)),
        rpcrdma::Outcome::Refused(cause) => {
            calls.deliver(xid, Err(RpcError::with(RPC_CANTRECV, libc::EMSGSIZE).because(cause)))
        }
        rpcrdma::Outcome::Taken(call) => calls.relocate(xid, Location::Taken(call)),
    }
}

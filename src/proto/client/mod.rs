//! A client's connection: which way each call takes, in what order, and what becomes of it when it
//! times out or its link fails.

mod callback_queue;
mod callbacks;
mod estimate;
mod failover;
mod marks;
mod named_transport;
mod notifications;
mod overlap;
mod overlap_notice;
mod pending;
mod queue;
mod queue_limit;
mod reconnection;
mod replies;
mod restarts;
mod silence;
mod steady;
mod upgrade;

pub use super::slots::{Call, Expect, Location, SlotIndex};
pub use failover::{CANCEL_PATIENCE, Unfinished};
pub use marks::{Marks, Occasion};
pub use notifications::ConnectionEvent;
pub use overlap::Overlap;
pub use pending::{Outcome, PendingCalls};
pub use queue_limit::{Permit, QueueLimit};
pub use silence::DEFAULT_SILENCE;
pub use steady::Exchanged;
pub use upgrade::{UNDECIDED, Upgrade, why_unable};

use super::rpcrdma::{Requester, Staging, Terms};
use super::{Ends, LinkSlot, MAX_BACKLOG, Pace, Record};
use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use crate::config::Transport;
use crate::fabric::Link;
use crate::message::Message;
use crate::sys::{Time, cold_path};
use crate::wire::control::{self, ControlCall, LinkId};
use crate::wire::mark::Mark;
use crate::wire::private_data::{Greeting, PrivateData};
use crate::wire::rpc::Xid;
use crate::wire::upgrade::Offer;
use callbacks::Callbacks;
use estimate::Estimates;
use queue::SendQueue;
use reconnection::Reconnection;
use std::collections::VecDeque;

/// Calls to rpcbind stay on the stream, whatever the settings.
pub const RPCBIND: u32 = 100_000;

/// Beyond this many calls or replies that wait, short ones give their buffers back.
const FEW: usize = 64;

/// Tells apart the handles of a process, such as those that share a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct HandleId(pub u64);

pub enum Action {
    Send(Record),
    /// Send a call of a link that has ended.
    Resend(Box<Unfinished>),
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
    /// Tell the program, and answer with `notified` or `notification_failed`.
    Notify(ConnectionEvent),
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
    /// Calls wait until the server has answered a `ControlCall::Fence`.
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
    /// When the stream last brought anything.
    pub last_read: Time,
    queue: SendQueue,
    /// There is one while the connection has a link.
    requester: Option<(Requester, LinkId)>,
    /// The bytes that the stream has yet to write; `None` if there is no stream.
    backlog: Option<usize>,
    fence: Fence,
    /// The credits that were offered, if the link began with fewer and has yet to ask for them.
    credits_owed: Option<u32>,
    /// The queue waits for the transport that the settings name, since so many calls had been made.
    awaits_link: Option<u64>,
    estimates: Estimates,
    /// What ended the connection.
    failure: Option<RpcError>,
    /// What links are made with, but for what the offer says.
    terms: Terms,
    /// There is each of these once the program has asked for it.
    callbacks: Option<Box<Callbacks>>,
    reconnection: Option<Box<Reconnection>>,
}

#[cold]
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
            last_read: Time::ZERO,
            queue: SendQueue::default(),
            requester: None,
            backlog: Some(0),
            fence: Fence::Clear,
            credits_owed: None,
            awaits_link: None,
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
            callbacks: self.callbacks.as_ref().map(|callbacks| callbacks.anew().into()),
            reconnection: self.reconnection.as_ref().map(|it| it.anew().into()),
            ..Self::new(self.upgrade.named, self.terms)
        };
        child.upgrade.waiver = self.upgrade.waiver;
        if self.backlog.is_none() {
            (child.upgrade, child.estimates) = (self.upgrade.anew(), self.estimates.clone());
        }
        // The child would not learn when the parent has prepared a new connection.
        if self.backlog.is_none() || self.is_disconnected() || self.is_holding_calls() {
            let cause = "an RDMA connection stays with the process that made it";
            child.fail(&mut None, RpcError::with(RPC_CANTSEND, libc::ENOTCONN).because(cause));
        }
        child.set_notifying(self.is_notifying());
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
        let Some(error) = &self.failure else { return Ok(()) };
        cold_path();
        Err(error.clone())
    }

    /// Whether it holds no call, and so has all its credits.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.requester.iter().all(|(requester, _)| requester.is_idle())
    }

    /// Must come before each call that has no link, to give the upgrade its turn. Returns the
    /// transport to wait for, if the settings name one that the connection lacks. An asynchronous
    /// call waits for it in the queue instead, while it may come.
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
        let lacking = self.upgrade.named.filter(|&named| named != self.upgrade.transport())?;
        if call.asynchronous && self.upgrade.is_under_way() {
            self.awaits_link.get_or_insert(self.calls.made());
            return None;
        }
        Some(lacking)
    }

    /// The mark and the xid of a call that is about to be submitted, if it is to have one.
    pub fn next_mark(&self, one_way: bool, asynchronous: bool) -> Option<(Mark, Xid)> {
        let (queued, beside) =
            (self.queue.last_xid(&self.calls.slots), self.calls.any_unanswered());
        let mark = self.overlap.next_mark(queued, one_way, asynchronous, beside);
        // Nor is it known which call will come before one that is held.
        mark.filter(|&(_, xid)| !self.is_mark_spent(xid) && !self.is_holding_calls())
    }

    #[inline]
    fn way(&self) -> Way {
        match (&self.requester, self.fence) {
            (Some(_), Fence::Clear | Fence::Unsure | Fence::Raised) => Way::Link,
            _ => Way::Stream,
        }
    }

    /// Which way can take the call now, if it is next.
    #[inline(always)]
    fn way_with_room(&mut self, link: &mut LinkSlot) -> Option<Way> {
        if self.fence != Fence::Clear && self.requester.is_some() {
            cold_path();
            if self.fence == Fence::Unsure {
                self.check_fence();
            }
            match self.fence {
                Fence::Clear => {}
                Fence::Raised => return None,
                _ => return self.stream_has_room().then_some(Way::Stream),
            }
        }
        match (&mut self.requester, link) {
            (Some((requester, _)), Some(link)) => {
                requester.has_room(&mut **link).then_some(Way::Link)
            }
            _ => (self.awaits_link.is_none() && self.stream_has_room()).then_some(Way::Stream),
        }
    }

    /// Whether the link still has an earlier call with this xid. A one-way call is soon done with.
    /// One that timed out may never be, so the link is given up if there is a stream.
    #[inline(always)]
    fn must_wait_for_xid(&mut self, link: &mut LinkSlot, xid: Xid) -> bool {
        self.requester.as_ref().is_some_and(|(it, _)| it.may_have_unwanted())
            && self.check_unwanted(link, xid)
    }

    #[inline(never)]
    fn check_unwanted(&mut self, link: &mut LinkSlot, xid: Xid) -> bool {
        let slots = &self.calls.slots;
        match self.requester.as_mut().and_then(|(it, _)| it.unwanted(slots, xid)) {
            None => return false,
            Some(earlier) if slots[earlier].call.is_one_way() || self.backlog.is_none() => {}
            Some(_) => self.fail_over(link, "a call has the xid of one that timed out"),
        }
        self.requester.is_some()
    }

    /// The link's memory, if a new call would take the link.
    pub fn staging(&self) -> Option<Staging> {
        let (requester, _) = self.requester.as_ref().filter(|_| self.way() == Way::Link)?;
        Some(requester.staging())
    }

    /// Sends a call, or queues it. If it expects a reply, its caller holds the slot.
    #[inline(always)]
    pub fn submit(
        &mut self,
        link: &mut LinkSlot,
        call: &Call,
        message: Message,
    ) -> Result<SlotIndex, Box<RpcError>> {
        if self.has_failed() {
            return Err(self.refusal());
        }
        self.announce_overlap(link);
        let index =
            self.calls.open(call, message, Location::OnLink).ok_or_else(|| self.refusal())?;
        if call.idempotent {
            self.keep_for_resending(index);
        }
        self.send_or_queue(link, call, index);
        Ok(index)
    }

    #[cold]
    fn refusal(&self) -> Box<RpcError> {
        self.failure.clone().unwrap_or_else(duplicate_xid).into()
    }

    /// Must come before [`may_stream`](Self::may_stream), whose answer its actions may change.
    pub fn prepare_to_stream(&mut self, link: &mut LinkSlot) {
        self.announce_overlap(link);
        if self.overlap.is_announced() && self.way() == Way::Stream && self.stream_has_room() {
            self.remind_of_overlap(self.calls.any_unanswered());
        }
    }

    /// Whether a long call may be written to the stream as it is encoded. It cannot overtake a call on
    /// the link.
    pub fn may_stream(&self, call: &Call) -> bool {
        let passes_link = || self.fence != Fence::Raised && self.is_idle();
        self.failure.is_none()
            && !call.idempotent
            && self.awaits_link.is_none()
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

    #[inline(always)]
    fn send_or_queue(&mut self, link: &mut LinkSlot, call: &Call, index: SlotIndex) {
        if !self.must_wait_for_xid(link, call.header.xid)
            && self.queue.is_empty()
            && let Some(way) = self.way_with_room(link)
        {
            return self.send(link, way, call, index);
        }
        self.queue_call(index);
    }

    #[cold]
    fn queue_call(&mut self, index: SlotIndex) {
        self.queue.push(&mut self.calls.slots, index);
        self.calls.relocate(index, Location::Queued);
        self.reconnect_if_due();
        // Credits come with replies, and the calls in flight may be waiting for this one.
        if let Some((requester, _)) = &self.requester
            && let Some(owed) = self.credits_owed.take()
            && requester.granted() < owed as usize
        {
            let request = ControlCall::Credits(owed).write(control::CREDITS_XID);
            self.actions.push_back(Action::Send(Record::control(request)));
        }
    }

    #[inline(always)]
    fn send(&mut self, link: &mut LinkSlot, way: Way, call: &Call, index: SlotIndex) {
        let (Way::Link, Some((requester, _)), Some(open)) =
            (way, &mut self.requester, link.as_deref_mut())
        else {
            return self.send_on_stream(index);
        };
        let expected = self.estimates.get(&call.header.procedure, call.is_one_way());
        if let Err(error) =
            requester.submit(open, (index, &mut self.calls.slots[index]), call, expected)
        {
            self.link_failed(link, error);
        }
    }

    #[inline(never)]
    fn send_on_stream(&mut self, index: SlotIndex) {
        let slot = &mut self.calls.slots[index];
        let (call, message) = (slot.call, std::mem::take(&mut slot.message));
        self.calls.relocate(index, Location::OnSocket);
        self.calls.slots.release(index);
        if self.overlap.is_announced() && call.header.xid != control::OVERLAP_XID {
            self.remind_of_overlap(self.calls.unanswered() > !call.is_one_way() as usize);
        }
        let pace = if call.expect == Expect::Batched { Pace::Held } else { Pace::Now };
        self.write(call.header.xid, call.is_one_way(), Record { pace, ..Record::of(message) });
    }

    #[inline]
    fn write(&mut self, xid: Xid, one_way: bool, record: Record) {
        self.note_written(xid, one_way, record.message.len());
        self.actions.push_back(Action::Send(record));
    }

    #[inline]
    fn note_written(&mut self, xid: Xid, one_way: bool, len: usize) {
        self.note_streamed(xid, one_way);
        self.backlog = self.backlog.map(|backlog| backlog + len);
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
        while let Some(first) = self.queue.first()
            && !self.must_wait_for_xid(link, self.calls.slots[first].xid())
            // A fail-over has sent some itself.
            && let Some(index) = self.queue.first()
            && let Some(way) = self.way_with_room(link)
        {
            self.queue.remove(&mut self.calls.slots, index);
            self.calls.relocate(index, Location::OnLink);
            self.send(link, way, &{ self.calls.slots[index].call }, index);
        }
    }

    /// The stream has this many bytes left to write.
    pub fn stream_written(&mut self, link: &mut LinkSlot, backlog: usize) {
        // The figure leaves out the records that the stream has yet to be given. Another follows.
        if self
            .actions
            .iter()
            .any(|action| matches!(action, Action::Send(_) | Action::Resend(_) | Action::Ask(_)))
        {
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
            false => requester.has_handed_over(link, &self.calls.slots),
        };
        !self.queue.has_one_way()
            && self.requester.as_ref().zip(link.as_deref()).is_none_or(on_link)
    }

    #[cold]
    fn check_fence(&mut self) {
        self.fence = Fence::Clear;
        if self.calls.awaits_socket() && self.overlap.server_is_rdmarpc() {
            self.fence = Fence::Raised;
            let fence = ControlCall::Fence.write(control::FENCE_XID);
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
        self.stop_awaiting_link(link);
        self.send_queued(link);
    }

    /// See [`Upgrade::connect_failed`].
    pub fn connect_failed(&mut self, why: String, begun: bool) {
        self.upgrade.connect_failed(why, begun, self.calls.now, &mut self.actions);
        self.note_upgrade_step(&mut None);
    }

    /// Ends a call, with whatever outcome it has by now.
    #[inline(always)]
    pub fn finish(&mut self, link: &mut LinkSlot, index: SlotIndex) -> Outcome {
        if self.reconnection.is_none()
            && let Some((reply, call)) = self.calls.take_reply(index)
        {
            self.estimates.learn(&call.header.procedure, reply.len());
            return Ok(reply);
        }
        self.leave(link, index)
    }

    /// A call was finished with only the start of its reply.
    pub fn note_reply_len(&mut self, call: &Call, len: usize) {
        self.estimates.learn(&call.header.procedure, len);
    }

    #[inline(never)]
    fn leave(&mut self, link: &mut LinkSlot, index: SlotIndex) -> Outcome {
        let mut removed = self.calls.leave(index);
        if let Some(reconnection) = &mut self.reconnection {
            let is_held = self.queue.holds(&self.calls.slots, index);
            reconnection.finish(&self.calls.slots[index], is_held, &mut removed);
        }
        self.calls.slots[index].resend = None;
        if let Ok(reply) = &removed.outcome {
            self.estimates.learn(&self.calls.slots[index].call.header.procedure, reply.len());
        }
        match removed.abandoned {
            Some(location) => self.abandon(link, index, location),
            None => self.calls.slots.release(index),
        }
        removed.outcome
    }
}

//! The calls that wait for their replies, and when each times out. Every operation takes the same time
//! however many do.

use super::restarts::Restarts;
use crate::abi::RPC_TIMEDOUT;
use crate::abi::error::RpcError;
use crate::message::Message;
use crate::proto::slots::{Call, Expect, Location, Slot, SlotIndex, Slots, State};
use crate::sys::{Time, cold_path};
use crate::wire::rpc::Xid;
use std::time::Duration;

/// It fits in two registers.
pub type Outcome = Result<Message, Box<RpcError>>;

/// A call whose caller has left.
pub struct Removed {
    pub outcome: Outcome,
    /// Where it was, if it has timed out.
    pub abandoned: Option<Location>,
}

#[derive(Default)]
pub struct PendingCalls {
    pub slots: Slots,
    unanswered: usize,
    on_socket: usize,
    asynchronous: usize,
    uncollected: usize,
    /// The time of the latest event.
    pub now: Time,
    made: u64,
    restarts: Restarts,
    /// The number of the call that has the stream while it is encoded.
    held_from: Option<u64>,
    /// The watched calls that have had their outcomes since this was last emptied.
    pub completed: Vec<Xid>,
}

impl PendingCalls {
    /// Gives a call a slot. `None` if it expects a reply and one with its xid is pending: neither
    /// could be sure of its own reply.
    #[inline(always)]
    pub fn open(&mut self, call: &Call, message: Message, location: Location) -> Option<SlotIndex> {
        if !call.is_one_way() && self.slots.used() > 0 && self.contains(call.header.xid) {
            return None;
        }
        Some(self.open_new(call, message, location).0)
    }

    /// The same for a call whose xid is known to be new.
    #[inline(always)]
    pub fn open_new(
        &mut self,
        call: &Call,
        message: Message,
        location: Location,
    ) -> (SlotIndex, &mut Slot) {
        let (index, slot) = self.slots.open(call, message, location);
        if !call.is_one_way() {
            self.made += 1;
            (slot.number, slot.began) = (self.made, self.now);
            self.on_socket += location.awaits_socket() as usize;
            self.unanswered += 1;
            self.asynchronous += call.asynchronous as usize;
        }
        (index, slot)
    }

    /// The same for a call that has been sent.
    pub fn add(&mut self, call: &Call, location: Location) -> bool {
        call.is_one_way() || self.open(call, Message::default(), location).is_some()
    }

    #[inline(always)]
    pub fn contains(&self, xid: Xid) -> bool {
        self.slots.find(xid).is_some()
    }

    #[inline]
    fn get(&self, xid: Xid) -> Option<&Slot> {
        Some(&self.slots[self.slots.find(xid)?])
    }

    fn change(&mut self, xid: Xid, change: impl FnOnce(&mut Slot)) {
        if let Some(index) = self.slots.find(xid) {
            change(&mut self.slots[index]);
        }
    }

    /// The next call has the stream while it is encoded. Its timeout and those of later calls
    /// start at the [`release`](Self::release).
    pub fn hold(&mut self) {
        self.held_from = Some(self.made + 1);
    }

    pub fn release(&mut self) {
        if let Some(first) = self.held_from.take() {
            self.restart_after(first - 1);
        }
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.held_from.is_some()
    }

    pub fn is_queued(&self, xid: Xid) -> bool {
        self.location(xid) == Some(Location::Queued)
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered
    }

    #[inline]
    pub fn any_unanswered(&self) -> bool {
        self.unanswered > 0
    }

    /// Whether some reply is to come on the socket.
    #[inline]
    pub fn awaits_socket(&self) -> bool {
        self.on_socket > 0
    }

    /// How many asynchronous calls there are, and how many of them have their outcomes.
    pub fn asynchronous(&self) -> (usize, usize) {
        (self.asynchronous, self.uncollected)
    }

    #[inline]
    pub fn location(&self, xid: Xid) -> Option<Location> {
        self.get(xid)?.location()
    }

    /// When a call times out, as things stand; `None` if it has its outcome.
    #[inline]
    pub fn deadline(&self, xid: Xid) -> Option<Time> {
        self.deadline_of(self.get(xid)?)
    }

    #[inline]
    fn deadline_of(&self, slot: &Slot) -> Option<Time> {
        slot.location()?;
        let Expect::Reply(timeout) = slot.call.expect else {
            cold_path();
            let Expect::ReplyBy(deadline) = slot.call.expect else { return None };
            return Some(deadline);
        };
        let began = match self.held_from {
            Some(first) if slot.number >= first => self.now,
            _ => slot.began.max(self.restarts.of(slot.number)),
        };
        Some(began + timeout)
    }

    pub fn asynchronous_deadlines(&self) -> impl Iterator<Item = (Time, Xid)> {
        let calls = self.slots.wanted().filter(|(_, slot)| slot.call.asynchronous);
        calls.filter_map(|(_, slot)| Some((self.deadline_of(slot)?, slot.xid())))
    }

    #[inline]
    pub fn relocate(&mut self, index: SlotIndex, to: Location) {
        if let State::Unanswered(location) = &mut self.slots[index].state {
            self.on_socket += to.awaits_socket() as usize;
            self.on_socket -= std::mem::replace(location, to).awaits_socket() as usize;
        }
    }

    /// Has the call listed in `completed` when it has its outcome.
    pub fn watch(&mut self, xid: Xid) {
        self.change(xid, |slot| slot.is_watched = true);
    }

    /// Its timeout starts now.
    pub fn restart(&mut self, xid: Xid) {
        let now = self.now;
        self.change(xid, |slot| slot.began = now);
    }

    /// Sees that a call which has timed out stays so, even if an earlier one is answered.
    pub fn expire(&mut self, xid: Xid) {
        self.change(xid, |slot| slot.call.expect = Expect::Reply(Duration::ZERO));
    }

    /// Files an outcome that has come by another way than a link.
    pub fn deliver(&mut self, xid: Xid, outcome: Outcome) {
        match self.slots.find(xid) {
            Some(index) => self.answer(index, outcome),
            None => self.note_late_answer(xid),
        }
    }

    /// Files an outcome, and [releases](Slots::release) the slot.
    pub fn answer(&mut self, index: SlotIndex, outcome: Outcome) {
        if self.file(index, outcome.map_or_else(State::Failed, State::Answered)) {
            self.slots.release(index);
        }
    }

    /// The same for a slot that has let go of its message.
    #[inline(always)]
    pub fn answer_with(&mut self, index: SlotIndex, reply: Message) {
        self.file(index, State::Answered(reply));
    }

    /// An outcome that nobody waits for is dropped, a late one or a second, and its slot released. That
    /// is false.
    #[inline(always)]
    fn file(&mut self, index: SlotIndex, outcome: State) -> bool {
        let slot = &mut self.slots[index];
        let Some(location) = slot.location() else {
            drop(outcome);
            self.drop_answer(index);
            return false;
        };
        std::mem::forget(std::mem::replace(&mut slot.state, outcome));
        self.unanswered -= 1;
        if location != Location::OnLink
            || slot.call.asynchronous
            || slot.is_watched
            || self.unanswered > 0
        {
            self.note_answer(index, location);
        }
        true
    }

    /// What a lone synchronous call on a link does not need.
    #[inline(always)]
    fn note_answer(&mut self, index: SlotIndex, location: Location) {
        let slot = &mut self.slots[index];
        if self.uncollected >= super::FEW
            && let State::Answered(reply) = &mut slot.state
        {
            *reply = std::mem::take(reply).compacted();
        }
        self.on_socket -= location.awaits_socket() as usize;
        self.uncollected += slot.call.asynchronous as usize;
        if slot.is_watched {
            self.completed.push(slot.xid());
        }
        let number = slot.number;
        if self.unanswered > 0 && !self.restarts.note_next_answer(number, self.now) {
            self.restart_after(number);
        }
    }

    #[cold]
    fn drop_answer(&mut self, index: SlotIndex) {
        if matches!(self.slots[index].state, State::Unwanted) {
            self.note_late_answer(self.slots[index].xid());
        }
        self.slots.release(index);
    }

    fn note_late_answer(&mut self, xid: Xid) {
        if let Some(number) = self.restarts.take_overdue(xid) {
            self.restart_after(number);
        }
    }

    /// The timeouts of the calls after this one start now.
    #[inline(never)]
    fn restart_after(&mut self, number: u64) {
        self.restarts.note_answer(number, self.now);
        if self.restarts.len() > 2 * self.slots.capacity() + 64 {
            for slot in self.slots.iter_mut() {
                slot.began = slot.began.max(self.restarts.of(slot.number));
            }
            self.restarts.forget_answers();
        }
    }

    /// The unanswered calls, in the order made.
    pub fn in_order(&self) -> Vec<SlotIndex> {
        let unanswered = self.slots.wanted().filter(|(_, slot)| slot.location().is_some());
        let mut all: Vec<_> = unanswered.map(|(index, _)| index).collect();
        all.sort_unstable_by_key(|&index| self.slots[index].number);
        all
    }

    /// How many calls have awaited replies.
    pub fn made(&self) -> u64 {
        self.made
    }

    pub fn fail_all(&mut self, error: &RpcError) {
        for index in self.in_order() {
            self.answer(index, Err(error.clone().into()));
        }
    }

    /// A long message is moving. As with libtirpc, a lone call times out only when it stops.
    pub fn note_progress(&mut self) {
        if self.unanswered == 1 {
            self.restarts.restart_all(self.now);
        }
    }

    /// See [`Slots::take_reply`].
    #[inline(always)]
    pub fn take_reply(&mut self, index: SlotIndex) -> Option<(Message, &Call)> {
        let (reply, call) = self.slots.take_reply(index)?;
        if call.asynchronous {
            (self.asynchronous, self.uncollected) = (self.asynchronous - 1, self.uncollected - 1);
        }
        Some((reply, call))
    }

    /// The caller leaves. A call that has no outcome has timed out. The slot is yet to be released.
    pub fn leave(&mut self, index: SlotIndex) -> Removed {
        let asynchronous = self.slots[index].call.asynchronous as usize;
        let state = self.slots.leave(index);
        self.asynchronous -= asynchronous;
        let outcome = match state {
            State::Answered(reply) => Ok(reply),
            State::Failed(error) => Err(error),
            State::Unanswered(location) => {
                self.time_out(index, location);
                return Removed {
                    outcome: Err(RpcError::new(RPC_TIMEDOUT).into()),
                    abandoned: Some(location),
                };
            }
            State::Unwanted => unreachable!("it has a caller"),
        };
        self.uncollected -= asynchronous;
        Removed { outcome, abandoned: None }
    }

    #[cold]
    fn time_out(&mut self, index: SlotIndex, location: Location) {
        self.on_socket -= location.awaits_socket() as usize;
        self.unanswered -= 1;
        self.restarts.note_timeout(self.slots[index].xid(), self.slots[index].number);
    }

    /// Ends a call that no queue or link has.
    pub fn remove(&mut self, index: SlotIndex) -> Removed {
        let removed = self.leave(index);
        self.slots.release(index);
        removed
    }
}

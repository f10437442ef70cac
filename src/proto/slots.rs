//! A client's calls. Each has one slot, from its encoding until nobody needs it.
//!
//! Up to three parties hold a slot: the caller until it has the outcome, the send queue until there is a
//! way for the call, and the link until the server has returned its credit. The last of them frees it.

use super::rpcrdma::Transfer;
use crate::abi::error::RpcError;
use crate::message::Message;
use crate::sys::Time;
use crate::wire::rpc::{CallHeader, Xid};
use std::ops::{Index, IndexMut};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Expect {
    /// A reply, within this time.
    Reply(Duration),
    /// A reply, by this time, which nothing moves.
    ReplyBy(Time),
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
    /// It prepares one connection for the calls that are held, and is of no use on another.
    pub goes_first: bool,
}

impl Call {
    #[inline]
    pub fn new(header: CallHeader, expect: Expect) -> Self {
        let [asynchronous, lends, places, idempotent, goes_first] = [false; _];
        Self { header, expect, asynchronous, lends, places, idempotent, goes_first }
    }

    #[inline]
    pub fn is_one_way(&self) -> bool {
        matches!(self.expect, Expect::Nothing | Expect::Batched)
    }

    /// Whether its caller waits for the server to take it, for as long as that lasts. Any other call
    /// may be lost when it times out.
    #[inline]
    pub fn is_patient(&self) -> bool {
        !self.asynchronous && !matches!(self.expect, Expect::ReplyBy(_))
    }
}

/// Where an unanswered call is.
#[derive(Clone, Copy, PartialEq)]
pub enum Location {
    OnLink,
    Queued,
    OnSocket,
    /// The server has it from the link, and will reply on the stream. A process that the server
    /// forked may still read the call from shared memory, so its message is kept.
    Taken,
}

impl Location {
    #[inline]
    pub fn awaits_socket(self) -> bool {
        matches!(self, Self::OnSocket | Self::Taken)
    }
}

/// A call as its caller sees it.
pub enum State {
    /// It has no caller: it is one-way, or the caller has left.
    Unwanted,
    Unanswered(Location),
    Answered(Message),
    Failed(Box<RpcError>),
}

/// What it takes to send an idempotent call again on a new connection.
pub struct Resend {
    pub message: Message,
    pub count: u32,
}

pub struct Slot {
    pub call: Call,
    /// For as long as the queue or the link has it.
    pub message: Message,
    pub state: State,
    /// Counts the connection's calls that expect replies.
    pub number: u64,
    pub began: Time,
    /// Its outcome is to be announced.
    pub is_watched: bool,
    /// Its number in the send queue, or zero.
    pub queued: u64,
    pub transfer: Transfer,
    pub resend: Option<Box<Resend>>,
    /// In the chain of its xid, or among the free.
    next: SlotIndex,
}

impl Slot {
    #[inline(always)]
    pub fn xid(&self) -> Xid {
        self.call.header.xid
    }

    #[inline(always)]
    pub fn location(&self) -> Option<Location> {
        if let State::Unanswered(location) = self.state { Some(location) } else { None }
    }

    /// Whether the queue or the link has it.
    #[inline(always)]
    pub fn is_on_its_way(&self) -> bool {
        self.transfer.has_credit() || self.queued != 0
    }
}

/// It is good only while its holder keeps the slot from being freed.
#[derive(Clone, Copy, PartialEq)]
pub struct SlotIndex(u32);

impl SlotIndex {
    const NONE: Self = Self(u32::MAX);
}

pub struct Slots {
    all: Vec<Slot>,
    /// Those that have a caller, by a hash of the xid. The length is a power of two.
    chains: Vec<SlotIndex>,
    free: SlotIndex,
    used: usize,
}

impl Default for Slots {
    fn default() -> Self {
        Self { all: Vec::new(), chains: Vec::new(), free: SlotIndex::NONE, used: 0 }
    }
}

impl Index<SlotIndex> for Slots {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, index: SlotIndex) -> &Slot {
        &self.all[index.0 as usize]
    }
}

impl IndexMut<SlotIndex> for Slots {
    #[inline(always)]
    fn index_mut(&mut self, index: SlotIndex) -> &mut Slot {
        &mut self.all[index.0 as usize]
    }
}

impl Slots {
    /// How many have been in use at once.
    pub fn capacity(&self) -> usize {
        self.all.len()
    }

    #[inline(always)]
    fn chain(chains: usize, xid: Xid) -> usize {
        ((u64::from(xid.0.wrapping_mul(0x9e37_79b1)) * chains as u64) >> 32) as usize
    }

    /// The call with this xid that has a caller.
    #[inline(always)]
    pub fn find(&self, xid: Xid) -> Option<SlotIndex> {
        let mut index = *self.chains.get(Self::chain(self.chains.len(), xid))?;
        loop {
            let slot = self.all.get(index.0 as usize)?;
            if slot.xid() == xid {
                return Some(index);
            }
            index = slot.next;
        }
    }

    /// Those that have a caller, in no order.
    pub fn wanted(&self) -> impl Iterator<Item = (SlotIndex, &Slot)> {
        let all = (0..).map(SlotIndex).zip(&self.all);
        all.filter(|(_, slot)| !matches!(slot.state, State::Unwanted))
    }

    /// With the free ones.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.all.iter_mut()
    }

    /// Gives `call` a slot. If it expects a reply, that is at `location`, and no other call with a
    /// caller may have its xid.
    #[inline(always)]
    pub fn open(
        &mut self,
        call: &Call,
        message: Message,
        location: Location,
    ) -> (SlotIndex, &mut Slot) {
        if self.free.0 as usize >= self.all.len() {
            self.grow();
        }
        let index = self.free;
        let slot = &mut self.all[index.0 as usize];
        (self.free, self.used) = (slot.next, self.used + 1);
        // A free slot holds nothing to drop.
        std::mem::forget(std::mem::replace(&mut slot.message, message));
        (slot.call, slot.is_watched) = (*call, false);
        if !call.is_one_way() {
            std::mem::forget(std::mem::replace(&mut slot.state, State::Unanswered(location)));
            let chain = Self::chain(self.chains.len(), call.header.xid);
            slot.next = std::mem::replace(&mut self.chains[chain], index);
        }
        (index, slot)
    }

    #[cold]
    fn grow(&mut self) {
        self.free = SlotIndex(self.all.len() as u32);
        // Most connections need only one.
        self.all.reserve_exact(usize::from(self.all.is_empty()));
        self.all.push(Slot {
            call: Call::new(
                CallHeader { xid: Xid(0), procedure: Default::default() },
                Expect::Nothing,
            ),
            message: Message::default(),
            state: State::Unwanted,
            number: 0,
            began: Time::ZERO,
            is_watched: false,
            queued: 0,
            transfer: Transfer::default(),
            resend: None,
            next: SlotIndex::NONE,
        });
        if self.chains.len() < 2 * self.all.len() {
            self.chains = vec![SlotIndex::NONE; (2 * self.all.len()).next_power_of_two()];
            let chained = self.wanted().map(|(index, _)| index);
            for index in chained.collect::<Vec<_>>() {
                let chain = Self::chain(self.chains.len(), self[index].xid());
                self[index].next = std::mem::replace(&mut self.chains[chain], index);
            }
        }
    }

    /// The caller leaves, and gets the call's state. [`release`](Self::release) must follow.
    pub fn leave(&mut self, index: SlotIndex) -> State {
        self.unchain(index, self[index].xid(), self[index].next);
        std::mem::replace(&mut self[index].state, State::Unwanted)
    }

    /// Both at once, if the call has its reply and only its caller has the slot.
    #[inline(always)]
    pub fn take_reply(&mut self, index: SlotIndex) -> Option<(Message, &Call)> {
        let slot = &mut self.all[index.0 as usize];
        let is_last = !slot.is_on_its_way() && slot.resend.is_none();
        let (State::Answered(reply), true) = (&mut slot.state, is_last) else { return None };
        let (reply, xid, next) = (std::mem::take(reply), slot.xid(), slot.next);
        self.unchain(index, xid, next);
        Some((reply, &self.put_back(index).call))
    }

    /// Frees a slot that holds nothing to drop.
    #[inline(always)]
    fn put_back(&mut self, index: SlotIndex) -> &Slot {
        let slot = &mut self.all[index.0 as usize];
        std::mem::forget(std::mem::replace(&mut slot.state, State::Unwanted));
        (slot.next, self.free, self.used) = (self.free, index, self.used - 1);
        slot
    }

    #[inline(always)]
    fn unchain(&mut self, index: SlotIndex, xid: Xid, next: SlotIndex) {
        let chain = Self::chain(self.chains.len(), xid);
        match &mut self.chains[chain] {
            first if *first == index => *first = next,
            &mut first => self.unlink(first, index, next),
        }
    }

    #[inline(never)]
    fn unlink(&mut self, mut before: SlotIndex, index: SlotIndex, next: SlotIndex) {
        while self[before].next != index {
            before = self[before].next;
        }
        self[before].next = next;
    }

    /// Must follow the end of each party's hold. Frees the slot after the last.
    pub fn release(&mut self, index: SlotIndex) {
        let slot = &mut self.all[index.0 as usize];
        if slot.is_on_its_way() {
            return;
        }
        if slot.location() != Some(Location::Taken) {
            slot.message = Message::default();
        }
        if matches!(slot.state, State::Unwanted) {
            slot.resend = None;
            (slot.next, self.free, self.used) = (self.free, index, self.used - 1);
        }
    }

    /// How many are not free.
    #[inline]
    pub fn used(&self) -> usize {
        self.used
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::rpc::Procedure;
    use std::collections::BTreeMap;

    #[test]
    fn each_call_is_found_by_its_xid_until_its_caller_leaves() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut slots, mut open) = (Slots::default(), BTreeMap::new());
            let (xids, stride) = (random.u32(1..1000), 1 << random.u32(..22));
            for _ in 0..3000 {
                let xid = Xid(random.u32(..xids) * stride);
                assert!(slots.find(xid) == open.get(&xid).copied(), "seed {seed}");
                if let Some(index) = open.remove(&xid) {
                    slots.leave(index);
                    slots.release(index);
                } else {
                    let header = CallHeader { xid, procedure: Procedure::default() };
                    let call = Call::new(header, Expect::Reply(Duration::ZERO));
                    open.insert(xid, slots.open(&call, Message::default(), Location::OnLink).0);
                }
                assert_eq!(slots.used(), open.len());
            }
        }
    }
}

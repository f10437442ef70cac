//! Calls that wait for a credit, for room on the stream, or for the program to prepare a new connection.

use super::FEW;
use crate::proto::slots::{SlotIndex, Slots};
use crate::wire::control::OVERLAP_XID;
use crate::wire::rpc::Xid;
use std::collections::BTreeMap;

#[derive(Default)]
struct Calls {
    in_order: BTreeMap<u64, SlotIndex>,
    one_way: usize,
}

#[derive(Default)]
pub struct SendQueue {
    due: Calls,
    /// While there is this, only calls that go first are due.
    held: Option<Box<Calls>>,
    /// Of both, and one more during a hold. So the usual call tests for both at once.
    len: usize,
    next_number: u64,
}

impl SendQueue {
    /// Whether a new call may pass it by.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn first(&self) -> Option<SlotIndex> {
        self.due.in_order.first_key_value().map(|(_, index)| *index)
    }

    /// That of the program's last call that is due.
    pub fn last_xid(&self, slots: &Slots) -> Option<Xid> {
        self.due.in_order.values().map(|&index| slots[index].xid()).rfind(|&xid| xid != OVERLAP_XID)
    }

    /// Whether one is due.
    pub fn has_one_way(&self) -> bool {
        self.due.one_way > 0
    }

    pub fn holds_one_way(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.one_way > 0)
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.held.is_some()
    }

    pub fn holds(&self, slots: &Slots, index: SlotIndex) -> bool {
        self.held.as_ref().is_some_and(|held| held.in_order.contains_key(&slots[index].queued))
    }

    /// How many calls are held.
    pub fn held(&self) -> usize {
        self.held.as_ref().map_or(0, |held| held.in_order.len())
    }

    /// Begins or ends a hold, also for the calls that it has.
    pub fn set_holding(&mut self, slots: &mut Slots, holds: bool) {
        let all = self.take_all(slots);
        (self.held, self.len) = (holds.then(Box::default), holds as usize);
        for index in all {
            self.push(slots, index);
        }
    }

    pub fn push(&mut self, slots: &mut Slots, index: SlotIndex) {
        let slot = &mut slots[index];
        // A synchronous call's buffer would only lie unused with its thread.
        if self.len >= FEW && (slot.call.asynchronous || slot.call.is_one_way()) {
            slot.message = std::mem::take(&mut slot.message).compacted();
        }
        (self.next_number, self.len) = (self.next_number + 1, self.len + 1);
        slot.queued = self.next_number;
        let held = self.held.as_deref_mut().filter(|_| !slot.call.goes_first);
        let calls = held.unwrap_or(&mut self.due);
        calls.one_way += slot.call.is_one_way() as usize;
        calls.in_order.insert(slot.queued, index);
    }

    /// The caller is to send the call, or to release its slot.
    pub fn remove(&mut self, slots: &mut Slots, index: SlotIndex) {
        let slot = &mut slots[index];
        let number = std::mem::take(&mut slot.queued);
        for calls in [&mut self.due].into_iter().chain(self.held.as_deref_mut()) {
            if calls.in_order.remove(&number).is_some() {
                calls.one_way -= slot.call.is_one_way() as usize;
                self.len -= 1;
            }
        }
    }

    /// Takes every call out, in order.
    pub fn take_all(&mut self, slots: &mut Slots) -> Vec<SlotIndex> {
        let both = [&self.due].into_iter().chain(self.held.as_deref());
        let all: Vec<_> = both.flat_map(|calls| calls.in_order.values().copied()).collect();
        for &index in &all {
            self.remove(slots, index);
        }
        all
    }

    pub fn drop_one_way(&mut self, slots: &mut Slots) {
        for index in self.take_all(slots) {
            match slots[index].call.is_one_way() {
                true => slots.release(index),
                false => self.push(slots, index),
            }
        }
    }
}

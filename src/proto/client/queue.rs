//! Calls that wait for a credit, or for room on the stream.

use super::FEW;
use crate::proto::slots::{SlotIndex, Slots};
use crate::wire::control::OVERLAP_XID;
use crate::wire::rpc::Xid;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct SendQueue {
    calls: BTreeMap<u64, SlotIndex>,
    next_number: u64,
    one_way: usize,
}

impl SendQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn first(&self) -> Option<SlotIndex> {
        self.calls.first_key_value().map(|(_, index)| *index)
    }

    /// That of the program's last call.
    pub fn last_xid(&self, slots: &Slots) -> Option<Xid> {
        self.calls.values().map(|&index| slots[index].xid()).rfind(|&xid| xid != OVERLAP_XID)
    }

    pub fn has_one_way(&self) -> bool {
        self.one_way > 0
    }

    pub fn push(&mut self, slots: &mut Slots, index: SlotIndex) {
        let slot = &mut slots[index];
        // A synchronous call's buffer would only lie unused with its thread.
        if self.calls.len() >= FEW && (slot.call.asynchronous || slot.call.is_one_way()) {
            slot.message = std::mem::take(&mut slot.message).compacted();
        }
        self.next_number += 1;
        self.one_way += slot.call.is_one_way() as usize;
        slot.queued = self.next_number;
        self.calls.insert(slot.queued, index);
    }

    /// The caller is to send the call, or to release its slot.
    pub fn remove(&mut self, slots: &mut Slots, index: SlotIndex) {
        let slot = &mut slots[index];
        if self.calls.remove(&std::mem::take(&mut slot.queued)).is_some() {
            self.one_way -= slot.call.is_one_way() as usize;
        }
    }

    /// Takes every call out, in order.
    pub fn take_all(&mut self, slots: &mut Slots) -> Vec<SlotIndex> {
        let all: Vec<_> = self.calls.values().copied().collect();
        all.iter().for_each(|&index| self.remove(slots, index));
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

//! Calls that wait for a credit, or for room on the stream.

use super::{Call, FEW};
use crate::message::Message;
use crate::wire::control::OVERLAP_XID;
use crate::wire::rpc::Xid;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct SendQueue {
    calls: BTreeMap<u64, (Call, Message)>,
    next_number: u64,
    one_way: usize,
}

impl SendQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    #[inline]
    pub fn first_xid(&self) -> Option<Xid> {
        self.calls.first_key_value().map(|(_, (call, _))| call.header.xid)
    }

    /// That of the program's last call.
    pub fn last_xid(&self) -> Option<Xid> {
        self.calls.values().map(|(call, _)| call.header.xid).rfind(|&xid| xid != OVERLAP_XID)
    }

    pub fn has_one_way(&self) -> bool {
        self.one_way > 0
    }

    /// Returns the call's number in the queue.
    pub fn push(&mut self, call: Call, message: Message) -> u64 {
        let message = if self.calls.len() >= FEW { message.compacted() } else { message };
        self.next_number += 1;
        self.one_way += call.is_one_way() as usize;
        self.calls.insert(self.next_number, (call, message));
        self.next_number
    }

    pub fn drop_one_way(&mut self) {
        self.calls.retain(|_, (call, _)| !call.is_one_way());
        self.one_way = 0;
    }

    pub fn pop(&mut self) -> Option<(Call, Message)> {
        self.remove(*self.calls.first_key_value()?.0)
    }

    pub fn remove(&mut self, number: u64) -> Option<(Call, Message)> {
        self.calls.remove(&number).inspect(|(call, _)| self.one_way -= call.is_one_way() as usize)
    }
}

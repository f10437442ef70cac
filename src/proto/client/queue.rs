//! Calls that wait for a credit, or for room on the stream.

use super::Call;
use crate::message::Message;
use crate::pool::Heap;
use std::collections::BTreeMap;

/// Beyond this many, a short call gives its buffer back and waits in one of its own size.
const FEW: usize = 32;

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

    pub fn has_one_way(&self) -> bool {
        self.one_way > 0
    }

    /// Returns the call's number in the queue.
    pub fn push(&mut self, call: Call, message: Message) -> u64 {
        let short = message.in_one_piece().filter(|_| self.calls.len() >= FEW);
        let message = short.and_then(|bytes| Heap::copy_of(bytes).ok()).map_or(message, Into::into);
        self.next_number += 1;
        self.one_way += call.is_one_way() as usize;
        self.calls.insert(self.next_number, (call, message));
        self.next_number
    }

    pub fn pop(&mut self) -> Option<(Call, Message)> {
        self.remove(*self.calls.first_key_value()?.0)
    }

    pub fn remove(&mut self, number: u64) -> Option<(Call, Message)> {
        self.calls.remove(&number).inspect(|(call, _)| self.one_way -= call.is_one_way() as usize)
    }
}

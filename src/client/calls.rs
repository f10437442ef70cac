//! The calls of a channel that wait for their replies.

use super::deadline::Deadline;
use super::{Call, Expect};
use crate::abi::error::RpcError;
use crate::message::Message;
use crate::queue::Queue;
use crate::wire::rpc::{CallHeader, Xid};
use std::collections::VecDeque;
use std::time::Instant;

pub struct Entry {
    pub header: CallHeader,
    pub outcome: Option<Result<Message, RpcError>>,
    /// Memory that must outlive the wait.
    pub kept: Option<Message>,
    pub deadline: Deadline,
}

/// In the order made.
#[derive(Default)]
pub struct Calls {
    entries: VecDeque<Entry>,
    /// Whether some call has had its outcome since this was last cleared.
    pub news: bool,
}

impl Calls {
    #[inline]
    pub fn add(&mut self, &Call { header, expect, .. }: &Call) {
        if let Expect::Reply(timeout) = expect {
            let deadline = Deadline::after(timeout);
            self.entries.push_back(Entry { header, outcome: None, kept: None, deadline });
        }
    }

    /// `None` if the call has its outcome.
    #[inline]
    pub fn deadline(&self, xid: Xid) -> Option<&Deadline> {
        let entry = self.entries.iter().find(|entry| entry.header.xid == xid)?;
        entry.outcome.is_none().then_some(&entry.deadline)
    }

    #[inline]
    pub fn unanswered(&mut self, xid: Xid) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.header.xid == xid && entry.outcome.is_none())
    }

    /// False if nobody waits for it: a late reply, or a second one.
    #[inline(always)]
    pub fn deliver(&mut self, xid: Xid, outcome: Result<Message, RpcError>) -> bool {
        let wanted = self.unanswered(xid).map(|entry| entry.outcome = Some(outcome)).is_some();
        self.news |= wanted;
        wanted
    }

    pub fn fail_all(&mut self, error: &RpcError) {
        for entry in &mut self.entries {
            entry.outcome.get_or_insert_with(|| Err(error.clone()));
        }
        self.news = true;
    }

    #[inline]
    pub fn remove(&mut self, xid: Xid) -> Option<Entry> {
        self.entries.take_first(|entry| entry.header.xid == xid)
    }

    /// A long message is moving. As with libtirpc, a lone call times out only when it stops.
    pub fn note_progress(&mut self) {
        if self.entries.len() == 1 {
            self.entries[0].deadline.restart();
        }
    }

    /// When some call can next be collected; `None` if there is no call.
    pub fn next_due(&self) -> Option<Due> {
        let due = |entry: &Entry| {
            if entry.outcome.is_some() { Due::Now } else { Due::At(entry.deadline.get()) }
        };
        self.entries.iter().map(due).min()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    Now,
    At(Instant),
}

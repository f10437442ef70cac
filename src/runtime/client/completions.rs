//! The asynchronous calls that a program watches, and which of them have finished.

use super::deadlines::Deadlines;
use crate::proto::client::{HandleId, PendingCalls};
use crate::wire::rpc::Xid;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};

struct Watch {
    owner: HandleId,
    /// The program's pointer.
    context: usize,
    is_finished: bool,
}

#[derive(Default)]
pub struct Completions {
    /// Until each has been reported or collected.
    watches: FxHashMap<Xid, Watch>,
    /// In the order that they finished. Some may have been collected since.
    finished: BTreeMap<HandleId, VecDeque<Xid>>,
    deadlines: Deadlines,
}

impl Completions {
    pub fn add(&mut self, xid: Xid, owner: HandleId, context: usize, calls: &mut PendingCalls) {
        if self.deadlines.is_stale(self.watches.len()) {
            let with_deadline = |&xid| Some((calls.deadline(xid)?, xid));
            self.deadlines = self.watches.keys().filter_map(with_deadline).collect();
        }
        self.watches.insert(xid, Watch { owner, context, is_finished: false });
        self.deadlines.add(xid, calls);
        match calls.deadline(xid) {
            Some(_) => calls.watch(xid),
            None => self.note_finished(xid),
        }
    }

    pub fn remove(&mut self, xid: Xid) {
        self.watches.remove(&xid);
        if self.watches.is_empty() {
            self.finished.clear();
        }
    }

    pub fn note_finished(&mut self, xid: Xid) {
        let Some(watch) = self.watches.get_mut(&xid).filter(|it| !it.is_finished) else { return };
        watch.is_finished = true;
        let finished = self.finished.entry(watch.owner).or_default();
        if finished.len() > 2 * self.watches.len() + 64 {
            finished.retain(|xid| self.watches.contains_key(xid));
        }
        finished.push_back(xid);
    }

    /// The context of one of `owner`'s calls that has its outcome or has timed out.
    pub fn take(&mut self, owner: HandleId, calls: &mut PendingCalls) -> Option<usize> {
        while let Some(xid) = self.deadlines.pop_expired(calls) {
            calls.expire(xid);
            self.note_finished(xid);
        }
        loop {
            let xid = self.finished.get_mut(&owner)?.pop_front()?;
            // A program may use an xid again.
            if self.watches.get(&xid).is_some_and(|it| it.is_finished && it.owner == owner) {
                return self.watches.remove(&xid).map(|watch| watch.context);
            }
        }
    }
}

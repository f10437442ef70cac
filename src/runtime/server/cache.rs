//! The reply cache of a datagram transport, which keeps a repeated call from running again.
//!
//! A handler that returns without a reply may have kept its `SVCXPRT` to answer later, or may have
//! dropped the call and count on the client to repeat it, as libtirpc lets it. So the repeats of such a
//! call are ignored only for as long as its procedure's late replies suggest that one may still come.

use crate::sys::Time;
use crate::wire::rpc::CallHeader;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// No dropped call is kept from running again for longer.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// A call's header and its sender's address.
pub type Key = ([u8; CallHeader::LEN], Vec<u8>);

/// The program, version and number in a header.
type Procedure = [u8; 12];

fn procedure((header, _): &Key) -> Procedure {
    *header.last_chunk().expect("a header ends with them")
}

/// One copy of a call that has been let through. It must be [stored](Cache::store) or
/// [given up](Cache::give_up).
pub struct Run {
    key: Key,
    number: u64,
    /// When the call's first copy came.
    first_seen: Time,
    has_returned: bool,
}

pub enum Seen {
    /// The copy is to run.
    New(Run),
    /// An earlier copy's reply is on its way.
    Pending,
    Answered(Arc<[u8]>),
}

enum Entry {
    /// The latest run, and when its reply is no longer awaited, if its handler has returned.
    Open {
        run: u64,
        first_seen: Time,
        until: Option<Time>,
    },
    Answered(Arc<[u8]>),
}

#[derive(Default)]
pub struct Cache {
    capacity: usize,
    entries: HashMap<Key, Entry>,
    /// The answered calls, oldest first.
    order: VecDeque<Key>,
    runs: u64,
    /// The longest that each procedure has taken over a reply that came after its handler.
    delays: HashMap<Procedure, Duration>,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn look_up(&mut self, key: Key, now: Time) -> Seen {
        let first_seen = match self.entries.get(&key) {
            Some(Entry::Answered(reply)) => return Seen::Answered(reply.clone()),
            Some(&Entry::Open { first_seen, until: Some(until), .. }) if until <= now => first_seen,
            Some(Entry::Open { .. }) => return Seen::Pending,
            None => now,
        };
        self.runs += 1;
        self.entries.insert(key.clone(), Entry::Open { run: self.runs, first_seen, until: None });
        Seen::New(Run { key, number: self.runs, first_seen, has_returned: false })
    }

    /// The handler has returned, and has promised no reply. One is awaited for `patience` at least.
    pub fn note_return(&mut self, run: &mut Run, now: Time, patience: Duration) {
        if !std::mem::replace(&mut run.has_returned, true)
            && let Some(Entry::Open { run: latest, until, .. }) = self.entries.get_mut(&run.key)
            && *latest == run.number
        {
            let delay = self.delays.get(&procedure(&run.key)).copied().unwrap_or_default();
            *until = Some(now + (2 * delay).max(patience).min(LONGEST_WAIT));
        }
    }

    pub fn store(&mut self, run: &Run, reply: Arc<[u8]>, now: Time) {
        if run.has_returned {
            let delay = self.delays.entry(procedure(&run.key)).or_default();
            *delay = (*delay).max(now.max(run.first_seen) - run.first_seen);
        }
        let replaced = self.entries.insert(run.key.clone(), Entry::Answered(reply));
        if !matches!(replaced, Some(Entry::Answered(_))) {
            self.order.push_back(run.key.clone());
        }
        if self.order.len() > self.capacity {
            self.order.pop_front().and_then(|oldest| self.entries.remove(&oldest));
        }
    }

    /// No reply will come from this run, so the next copy may run, unless another has begun.
    pub fn give_up(&mut self, run: &Run) {
        if matches!(self.entries.get(&run.key), Some(Entry::Open { run: it, .. }) if *it == run.number)
        {
            self.entries.remove(&run.key);
        }
    }

    /// For a forked child, which will not hear what becomes of its parent's runs.
    pub fn give_up_all(&mut self) {
        self.entries.retain(|_, entry| matches!(entry, Entry::Answered(_)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Time {
        Time::ZERO + Duration::from_secs(seconds)
    }

    fn arrive(cache: &mut Cache, xid: u8, seconds: u64) -> Option<Run> {
        let mut header = [0; CallHeader::LEN];
        header[0] = xid;
        let Seen::New(run) = cache.look_up((header, Vec::new()), at(seconds)) else { return None };
        Some(run)
    }

    fn left_unanswered(cache: &mut Cache, xid: u8, seconds: u64) -> Run {
        let mut run = arrive(cache, xid, seconds).unwrap();
        cache.note_return(&mut run, at(seconds), Duration::ZERO);
        run
    }

    #[test]
    fn the_end_of_an_earlier_run_leaves_a_later_one_pending() {
        let cache = &mut Cache::new(4);
        let (first, second) = (left_unanswered(cache, 1, 0), arrive(cache, 1, 0).unwrap());
        cache.give_up(&first);
        assert!(arrive(cache, 1, 1000).is_none());
        cache.give_up(&second);
        assert!(cache.entries.is_empty());
    }

    #[test]
    fn a_late_reply_is_awaited_twice_as_long_as_the_last_within_a_limit() {
        for (delay, wait) in [(3, 6), (100, LONGEST_WAIT.as_secs())] {
            let cache = &mut Cache::new(4);
            left_unanswered(cache, 1, 0);
            let repeated = left_unanswered(cache, 1, 2);
            cache.store(&repeated, Arc::from([]), at(delay));
            left_unanswered(cache, 2, 200);
            assert!(
                arrive(cache, 2, 199 + wait).is_none() && arrive(cache, 2, 200 + wait).is_some()
            );
        }
    }
}

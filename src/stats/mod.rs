//! Counters of the whole process, read with `rdmarpc_counter`, and a row for each connection. Both
//! are copied to the [`page`], where `rdmarpc stat` finds them.

pub mod layout;
mod page;
mod procedures;
mod row;
pub mod trace;

pub use procedures::{Meter, Role};
pub use row::Row;

use crate::sys::shard::{self, CachePadded, SHARDS};
use layout::{SHARD_LEN, header};
use page::StatsPage;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Each shard's share of each counter. The page has only a copy: it is made late, and a forked
/// child loses it.
static SHARES: [CachePadded<[AtomicU64; SHARD_LEN]>; SHARDS] =
    [const { CachePadded([const { AtomicU64::new(0) }; SHARD_LEN]) }; SHARDS];

const _: () = assert!(SHARDS == layout::SHARDS);

pub struct Counter {
    index: usize,
    /// The value of a gauge. It goes down too, so a sum of shares read one by one could be below
    /// zero. No call changes one in a steady state.
    gauge: Option<&'static AtomicU64>,
}

static GAUGES: [AtomicU64; SHARD_LEN] = [const { AtomicU64::new(0) }; SHARD_LEN];

/// As [`Counter::add`], for two at less cost.
#[inline(always)]
pub fn add_to_both((first, amount): (&Counter, usize), (second, more): (&Counter, usize)) {
    let (shard, page) = (shard::own(), page::get());
    first.add_in(shard, page, amount);
    second.add_in(shard, page, more);
}

impl Counter {
    /// A shard's share, and its word on the page.
    #[inline(always)]
    fn share(&self, shard: usize) -> (&AtomicU64, usize) {
        match self.gauge {
            Some(value) => (value, header::COUNTERS.start + self.index),
            None => (&SHARES[shard].0[self.index], layout::shard_start(shard) + self.index),
        }
    }

    fn shares(&self) -> impl Iterator<Item = (u64, usize)> {
        let shards = 0..if self.gauge.is_some() { 1 } else { SHARDS };
        shards.map(|shard| self.share(shard)).map(|(value, place)| (value.load(Relaxed), place))
    }

    #[inline(always)]
    pub fn add(&self, amount: usize) {
        self.add_in(shard::own(), page::get(), amount);
    }

    #[inline(always)]
    fn add_in(&self, own: Option<usize>, page: Option<&page::StatsPage>, amount: usize) {
        let Some(shard) = own.filter(|_| self.gauge.is_none()) else {
            return self.change_in_common(amount as u64);
        };
        let (value, place) = self.share(shard);
        let sum = value.load(Relaxed).wrapping_add(amount as u64);
        value.store(sum, Relaxed);
        if let Some(page) = page {
            page[place].store(sum, Relaxed);
        }
    }

    /// Of two threads that race here, the page may keep the earlier sum until the next change.
    #[cold]
    fn change_in_common(&self, amount: u64) {
        shard::current();
        let (value, place) = self.share(shard::own().unwrap_or(shard::COMMON));
        let before = value.fetch_add(amount, Relaxed);
        if let Some(page) = page::get() {
            page[place].store(before.wrapping_add(amount), Relaxed);
        }
    }

    pub fn subtract(&self, amount: usize) {
        debug_assert!(self.gauge.is_some());
        self.change_in_common((amount as u64).wrapping_neg());
    }

    /// For an event that was counted, perhaps by another thread, and then did not happen.
    pub fn take_back_one(&self) {
        self.change_in_common(1u64.wrapping_neg());
    }

    pub fn get(&self) -> u64 {
        self.shares().fold(0, |sum, (value, _)| sum.wrapping_add(value))
    }

    /// Copies it to a new page, whose untouched parts take no memory.
    fn publish(&self, page: &StatsPage) {
        for (value, place) in self.shares().filter(|&(value, _)| value > 0) {
            page[place].store(value, Relaxed);
        }
    }
}

/// The name and value of each counter, and then of what is worked out from the rows.
pub fn readings() -> impl Iterator<Item = (&'static CStr, u64)> {
    let derived = [(c"calls", row::calls as fn() -> u64), (c"latency_ns", row::latency)];
    let counted = ALL.iter().map(|(name, counter)| (*name, counter.get()));
    counted.chain(derived.into_iter().map(|(name, read)| (name, read())))
}

pub fn counter_names() -> impl Iterator<Item = &'static str> {
    ALL.iter().filter_map(|(name, _)| name.to_str().ok())
}

macro_rules! counters {
    ($($(#[$meta:meta])* $counter:ident = $name:literal;)*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Order { $($counter),* }
        $(
            $(#[$meta])*
            pub static $counter: Counter = Counter {
                index: Order::$counter as usize,
                gauge: match Order::$counter {
                    Order::CONNECTIONS
                    | Order::REGISTERED_BYTES
                    | Order::POOL_BYTES
                    | Order::STANDING_BYTES
                    | Order::HELD_BYTES
                    | Order::BUDGET_BYTES => Some(&GAUGES[Order::$counter as usize]),
                    _ => None,
                },
            };
        )*
        static ALL: &[(&CStr, &Counter)] = &[$(($name, &$counter)),*];
        const _: () = assert!([$($name),*].len() <= SHARD_LEN);
    };
}

counters! {
    /// Connections that have a row now.
    CONNECTIONS = c"connections";
    /// Calls made or served on such connections that have closed.
    CLOSED_CALLS = c"closed_calls";
    /// Connections that moved from TCP to a fabric.
    UPGRADES = c"upgrades";
    /// Connections that went back to TCP.
    FAILOVERS = c"failovers";
    /// Replies that outgrew the memory offered for them, and were fetched.
    OUTGROWN_REPLIES = c"outgrown_replies";
    /// Bytes of opaque data and strings, in runs of 256 or more, that the library copied.
    COPIED_BYTES = c"copied_bytes";
    /// Calls to `ibv_reg_mr`.
    REGISTRATIONS = c"registrations";
    /// Bytes registered now.
    REGISTERED_BYTES = c"registered_bytes";
    /// Bytes that the pool has mapped now.
    POOL_BYTES = c"pool_bytes";
    /// Send work requests posted.
    SENDS = c"sends";
    /// RDMA Write work requests posted.
    WRITES = c"writes";
    /// RDMA Read work requests posted.
    READS = c"reads";
    /// Calls to `ibv_post_send`, each with one or more work requests.
    POSTS = c"posts";
    /// Waits that ended in a sleep.
    SLEEPS = c"sleeps";
    /// Memory windows bound.
    BINDS = c"binds";
    /// Memory windows invalidated by work requests of this process.
    INVALIDATIONS = c"invalidations";
    /// Sends With Invalidate posted.
    REMOTE_INVALIDATIONS = c"remote_invalidations";
    /// Bytes of the buffers that stay open to peers now.
    STANDING_BYTES = c"standing_bytes";
    /// New connections that handles have made after losing one.
    RECONNECTIONS = c"reconnections";
    /// Bytes that count against the memory budget now.
    HELD_BYTES = c"held_bytes";
    /// The memory budget.
    BUDGET_BYTES = c"budget_bytes";
    /// Calls whose handlers started before all of their arguments had come, for lack of that memory.
    STREAMED_CALLS = c"streamed_calls";
    /// Connections that a server has refused or ended: over its limit, idle, or too slow.
    DROPPED_CONNECTIONS = c"dropped_connections";
}

#[test]
fn a_counter_sums_the_shares_of_threads_that_have_ended() {
    // No other test has this index.
    let counter = Counter { index: SHARD_LEN - 1, gauge: None };
    let barrier = std::sync::Barrier::new(4);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (counter.add(5), barrier.wait()));
        }
    });
    assert_eq!(counter.get(), 20);
    assert_eq!(counter.shares().filter(|&(value, _)| value == 5).count(), 4);
}

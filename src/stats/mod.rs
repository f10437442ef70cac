//! Counters of the whole process, read with `rdmarpc_counter`, and a row for each connection. Both
//! are copied to the [`board`], where `rdmarpc stat` finds them.

mod board;
pub mod layout;
mod row;

pub use row::Row;

use layout::header;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering};

pub struct Counter {
    value: AtomicU64,
    /// Its word on the board.
    place: usize,
}

impl Counter {
    #[inline]
    pub fn add(&self, amount: usize) {
        self.change(amount as u64);
    }

    /// Of two threads that race, the board may keep the earlier sum until the next change.
    #[inline]
    fn change(&self, amount: u64) {
        let before = self.value.fetch_add(amount, Ordering::Relaxed);
        if let Some(board) = board::get() {
            board[self.place].store(before.wrapping_add(amount), Ordering::Relaxed);
        }
    }

    pub fn subtract(&self, amount: usize) {
        self.change((amount as u64).wrapping_neg());
    }

    pub fn get(&self) -> u64 {
        self.value.load(Ordering::Relaxed)
    }
}

/// The name and value of each counter, and then of what is worked out from the rows.
pub fn readings() -> impl Iterator<Item = (&'static CStr, u64)> {
    let derived = [(c"calls", row::calls as fn() -> u64), (c"latency_ns", row::latency)];
    let counted = ALL.iter().map(|(name, counter)| (*name, counter.get()));
    counted.chain(derived.into_iter().map(|(name, read)| (name, read())))
}

macro_rules! counters {
    ($($(#[$meta:meta])* $counter:ident = $name:literal;)*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Order { $($counter),* }
        $(
            $(#[$meta])*
            pub static $counter: Counter = Counter {
                value: AtomicU64::new(0),
                place: header::COUNTERS.start + Order::$counter as usize,
            };
        )*
        static ALL: &[(&CStr, &Counter)] = &[$(($name, &$counter)),*];
        const _: () = assert!(header::COUNTERS.start + [$($name),*].len() <= header::COUNTERS.end);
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
}

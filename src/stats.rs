//! Counters of the whole process, read with `rdmarpc_counter`.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering};

pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub fn subtract(&self, amount: usize) {
        self.0.fetch_sub(amount as u64, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

macro_rules! counters {
    ($($(#[$meta:meta])* $counter:ident = $name:literal;)*) => {
        $($(#[$meta])* pub static $counter: Counter = Counter(AtomicU64::new(0));)*
        pub static ALL: &[(&CStr, &Counter)] = &[$(($name, &$counter)),*];
    };
}

counters! {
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

//! The page that a process publishes and `rdmarpc stat` reads: 64-bit words in the host's order.

/// The name of the memfd.
pub const NAME: &str = "rdmarpc-stat";
/// It changes with the layout.
pub const MAGIC: u64 = u64::from_ne_bytes(*b"rdmarpc2");
/// The layout that ends with the slots, and has every counter in its header.
pub const MAGIC_WITHOUT_SHARDS: u64 = u64::from_ne_bytes(*b"rdmarpc1");

/// Where the header's fields are.
pub mod header {
    pub const MAGIC: usize = 0;
    /// As the process itself knows it, in its own namespace.
    pub const PID: usize = 1;
    /// No slot from this one on has been used.
    pub const SLOTS_USED: usize = 2;
    /// A counter is the sum of its word here and its words in the shards.
    pub const COUNTERS: std::ops::Range<usize> = 8..64;
    /// The counters' names, each ended by a zero byte.
    pub const NAMES: std::ops::Range<usize> = 64..192;
    pub const LEN: usize = NAMES.end;
}

/// Where a slot's fields are. A slot fills whole cache lines, so that connections share none.
pub mod slot {
    /// Odd while the identity or the text is changing.
    pub const VERSION: usize = 0;
    /// Zero if the slot is free; else no other connection of the process has had it.
    pub const ID: usize = 1;
    pub const CALLS: usize = 2;
    /// In nanoseconds; zero if there is no sample.
    pub const LATENCY: usize = 3;
    /// Role, peer, transport and reason, each ended by a zero byte unless the room ends first.
    pub const TEXT: std::ops::Range<usize> = 4..48;
    pub const LEN: usize = TEXT.end;
}

pub const SLOTS: usize = 4096;

pub const fn slot_start(index: usize) -> usize {
    header::LEN + index * slot::LEN
}

/// After the slots come the threads' shares of the counters, each in cache lines of its own.
pub const SHARDS: usize = 128;
pub const SHARD_LEN: usize = 32;

pub const fn shard_start(index: usize) -> usize {
    slot_start(SLOTS) + index * SHARD_LEN
}

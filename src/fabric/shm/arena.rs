//! The client's allocator for the arena.

use super::layout::{ARENA, DISCARDING, Shared};
use crate::pool::{BlockOwner, Span, capacity_for};
use crate::sys::sync::Mutex;
use crate::sys::{Mapping, Process};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Pages past this offset go back to the kernel after each use.
const KEPT: usize = ARENA.start + (36 << 20);
/// A multiple of every page size that Linux has.
const PAGE: usize = 64 << 10;
/// How often and how long a call waits for a server that is discarding pages.
const NAPS: (u32, Duration) = (1000, Duration::from_micros(200));

pub struct Arena {
    /// In order of offset.
    used: Mutex<Vec<Range<usize>>>,
    shared: Arc<Shared>,
    closed: AtomicBool,
    process: Process,
}

impl Arena {
    pub fn new(shared: Arc<Shared>) -> Arc<Self> {
        Arc::new(Self {
            used: Mutex::default(),
            shared,
            closed: false.into(),
            process: Process::current(),
        })
    }

    /// Leaves every block as it is from now on. The link has ended, but the server may still be
    /// reading the calls that it had accepted, or writing their replies.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
    }

    /// Takes the first gap that fits, which keeps the resident part small.
    pub fn allocate(self: &Arc<Self>, len: usize) -> io::Result<Span> {
        let capacity = capacity_for(len).next_multiple_of(PAGE);
        let mut used = self.used.lock();
        let (mut index, mut start) = (0, ARENA.start);
        while let Some(block) = used.get(index).filter(|block| block.start < start + capacity) {
            (index, start) = (index + 1, block.end);
        }
        let block = start..start + capacity;
        if block.end > ARENA.end {
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, "the shared memory is used up"));
        }
        let mapping = self.shared.reaching(block.end)?;
        let end = used.last().map_or(0, |last| last.end).max(block.end);
        let mut naps = 0..NAPS.0;
        while !self.announce(end) {
            naps.next().ok_or_else(|| io::Error::other("the server keeps the shared memory"))?;
            crate::sys::sleep(NAPS.1);
        }
        used.insert(index, block.clone());
        Ok(Span::shared(mapping, block, Some(self.clone())).with_len(len))
    }

    /// Tells the server where the blocks in use end; false if it is discarding what follows them.
    fn announce(&self, end: usize) -> bool {
        let change = |from| (from != DISCARDING).then_some(end as u32);
        self.shared.unused_from().fetch_update(Ordering::AcqRel, Ordering::Relaxed, change).is_ok()
    }
}

impl BlockOwner for Arena {
    fn take_back(&self, mapping: &Arc<Mapping>, block: Range<usize>) {
        // In a forked child, the block is still the parent's.
        if !self.process.is_current() || self.closed.load(Ordering::Relaxed) {
            return;
        }
        let surplus = block.start.max(KEPT)..block.end;
        if !surplus.is_empty() {
            // Pages that cannot be discarded are merely kept.
            let _ = mapping.discard(surplus.start, surplus.len());
        }
        let mut used = self.used.lock();
        used.retain(|used| *used != block);
        self.announce(used.last().map_or(ARENA.start, |last| last.end));
    }

    /// Calls must go on finding room in the pages that are kept.
    fn can_spare(&self, block: &Range<usize>) -> bool {
        block.start < ARENA.start.midpoint(KEPT)
    }
}

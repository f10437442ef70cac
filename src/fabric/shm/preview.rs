//! Overlapping the two copies of a large item.
//!
//! The sender announces an item as it copies it in, and an idle receiver copies it out behind,
//! into `malloc` memory that `xdr_bytes` can hand to the program. This is only a hint: the copy is
//! used if the Send that follows vouches for it, and no XDR routine runs before that Send.

use super::layout::{Notice, Shared, in_arena};
use crate::message::{Preview, Stamp};
use crate::pool::{Heap, Span};
use crate::stats;
use crate::sys::sync::Mutex;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The receiver follows by this many bytes.
const STEP: usize = 32 << 10;
/// The most that the receiver copies before it looks at its other work.
const STRIDE: usize = 128 << 10;
/// Room for the bytes of an item that follow its last whole word.
const TAIL: usize = 3;

/// Holds the last stamp. One item is announced at a time.
#[derive(Default)]
pub struct Announcer(Mutex<u32>);

impl Announcer {
    pub fn fill(
        &self,
        notice: Option<&Notice>,
        span: &Span,
        bytes: &[u8],
        wake: impl Fn(),
    ) -> Option<Stamp> {
        let turn = notice.filter(|_| bytes.len() >= 2 * STEP).zip(self.0.try_lock());
        let Some((notice, mut last)) = turn else {
            span.write(0, bytes);
            return None;
        };
        let stamp = NonZeroU32::new(last.wrapping_add(1)).unwrap_or(NonZeroU32::MIN);
        *last = stamp.get();
        let publish = |written: usize| {
            notice.progress.store(u64::from(stamp.get()) << 32 | written as u64, Release)
        };
        publish(0);
        notice.item.store((span.offset() as u64) << 32 | bytes.len() as u64, Release);
        for (index, piece) in bytes.chunks(STEP).enumerate() {
            span.write(index * STEP, piece);
            publish(index * STEP + piece.len());
            wake();
        }
        Some(Stamp(stamp))
    }
}

#[derive(Default)]
pub struct Follower {
    /// The last stamp seen.
    stamp: u32,
    /// Where its item is, and the copy so far.
    item: Option<(Range<usize>, Heap)>,
}

impl Follower {
    /// Copies some of what the sender has written; false if there is nothing new.
    #[inline]
    pub fn follow(&mut self, shared: &Shared) -> bool {
        let notice = &shared.incoming().notice.0;
        let progress = notice.progress.load(Acquire);
        let (stamp, written) = ((progress >> 32) as u32, progress as u32 as usize);
        if stamp != self.stamp && written > 0 {
            self.begin(notice, stamp);
        }
        match &self.item {
            Some((_, copy)) if stamp == self.stamp && copy.len() < written => {
                self.copy_up_to(shared, written.min(copy.len() + STRIDE))
            }
            _ => false,
        }
    }

    fn begin(&mut self, notice: &Notice, stamp: u32) {
        let item = notice.item.load(Acquire);
        // If the stamp has moved on, `item` may be the next one's.
        let current = (notice.progress.load(Relaxed) >> 32) as u32 == stamp;
        let range = in_arena(item >> 32, item as u32).filter(|_| current);
        self.stamp = stamp;
        self.item = range
            .and_then(|range| Some((range.clone(), Heap::with_capacity(range.len() + TAIL).ok()?)));
    }

    fn copy_up_to(&mut self, shared: &Shared, len: usize) -> bool {
        let Some((range, copy)) = &mut self.item else { return false };
        let more = len.min(range.len()) - copy.len();
        // SAFETY: `range` is inside the mapping, and its bytes are only copied.
        let bytes = unsafe {
            std::slice::from_raw_parts(shared.mapping.start().add(range.start + copy.len()), more)
        };
        stats::COPIED_BYTES.add(more);
        more > 0 && copy.extend(bytes).is_ok()
    }

    /// Completes the copy of the item that a Send has vouched for.
    pub fn finish(&mut self, shared: &Shared, stamp: u32) -> Option<Preview> {
        if std::mem::replace(&mut self.stamp, stamp) != stamp {
            // It was never begun, and must not be now.
            self.item = None;
        }
        self.copy_up_to(shared, usize::MAX);
        self.item.take().map(|(range, copy)| Preview { offset: range.start, copy })
    }
}

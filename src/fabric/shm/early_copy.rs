//! Overlapping the two copies of a large item.
//!
//! The sender publishes its progress as it copies an item in, and an idle receiver copies it out
//! behind, into memory that `xdr_bytes` can hand to the program, or into the destination that
//! the program has named. This is only a hint: the copy is used if the Send that follows confirms it,
//! and no XDR routine runs before that Send.
//! The item's number travels to that Send as its span's tag, which a patched item has lost.

use super::layout::{Progress, Shared, Side, in_arena};
use crate::budget::{Charge, Term};
use crate::config::config;
use crate::message::{Content, Part};
use crate::pool::{self, Heap, Span};
use crate::stats;
use crate::sys::sync::Mutex;
use crate::sys::{Mapping, View};
use crate::wire::rpcrdma::Segment;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The receiver follows by this many bytes.
const STEP: usize = 32 << 10;
/// The most that the receiver copies before it looks at its other work.
const STRIDE: usize = 128 << 10;
/// Room for the bytes of an item that follow its last whole word.
const TAIL: usize = 3;

/// Whether the program has last said that it wants its arguments lent. A connection that differs from
/// this costs one more copy.
pub static LENDS_ARGUMENTS: AtomicBool = AtomicBool::new(false);

/// An empty part of the kind that the program can be given as it is.
fn room_for(len: usize, side: Side) -> Option<Part> {
    match side == Side::Server && LENDS_ARGUMENTS.load(Relaxed) {
        true => pool::allocate(len + TAIL).ok().map(|span| Part::Staged(span.with_len(0))),
        false => Heap::with_capacity(len + TAIL).ok().map(Part::Heap),
    }
}

/// The sender's side. It holds the last item's number, and publishes one item at a time.
#[derive(Default)]
pub struct Writer(Mutex<u32>);

impl Writer {
    pub fn fill(
        &self,
        progress: &Progress,
        span: &mut Span,
        content: &mut dyn Content,
        wake: impl Fn(),
    ) {
        let Some(mut last) = (span.len() >= 2 * STEP).then(|| self.0.try_lock()).flatten() else {
            return content.write_all_to(span);
        };
        let number = NonZeroU32::new(last.wrapping_add(1)).unwrap_or(NonZeroU32::MIN);
        *last = number.get();
        let publish = |written: usize| {
            progress.written.store(u64::from(number.get()) << 32 | written as u64, Release)
        };
        publish(0);
        progress.item.store((span.offset() as u64) << 32 | span.len() as u64, Release);
        let mut written = 0;
        while written < span.len() {
            let step = STEP.min(span.len() - written);
            match content.write_to(span, written, step) {
                short if short < step => return,
                len => written += len,
            }
            publish(written);
            wake();
        }
        span.tag = Some(number);
    }
}

pub struct EarlyCopy {
    /// Where the item is in the mapping.
    item: Range<usize>,
    mapping: Arc<Mapping>,
    /// As much of it as has been copied.
    bytes: Part,
    /// A peer need only claim to be writing, so no copy is begun without room in the memory budget.
    _charge: Charge,
}

impl EarlyCopy {
    /// False if there was nothing more to copy.
    fn extend_to(&mut self, len: usize) -> bool {
        let (done, len) = (self.bytes.len(), len.min(self.item.len()));
        // SAFETY: the item is inside the mapping.
        let item = unsafe { View::new(self.mapping.start().add(self.item.start), len) };
        stats::COPIED_BYTES.add(len - done);
        match &mut self.bytes {
            _ if len == done => false,
            Part::Heap(heap) => heap.extend(item.slice(done..len)).is_ok(),
            Part::Staged(span) | Part::Lent(span) => {
                span.set_len(len);
                span.write(done, item.slice(done..len));
                true
            }
        }
    }

    pub fn is_within(&self, span: &Span) -> bool {
        span.offset() <= self.item.start && self.item.end <= span.offset() + span.len()
    }

    /// The bytes of `span`, with the copy in place of the item.
    pub fn replace_in(self, span: &Span) -> [Part; 3] {
        let start = self.item.start - span.offset();
        let (before, after) = (0..start, start + self.bytes.len()..span.len());
        [Part::Staged(span.slice(before)), self.bytes, Part::Staged(span.slice(after))]
    }
}

/// The receiver's side.
#[derive(Default)]
pub struct Reader {
    /// The number of the last item seen.
    number: u32,
    copy: Option<EarlyCopy>,
    /// Chunks, each with the program's memory for its item.
    destinations: Vec<(Segment, Span)>,
}

fn is_in(item: &Range<usize>, chunk: Segment) -> bool {
    (chunk.offset..chunk.offset + u64::from(chunk.length)).contains(&(item.start as u64))
}

impl Reader {
    /// Whether [`advance`](Self::advance) is sure to find nothing.
    #[inline(always)]
    pub fn is_idle(&self, progress: &Progress) -> bool {
        self.copy.is_none() && (progress.written.load(Relaxed) >> 32) as u32 == self.number
    }

    /// Copies some of what the sender has written; false if there is nothing new.
    pub fn advance(&mut self, shared: &Shared) -> bool {
        let progress = &shared.incoming().early_copy.0;
        let written = progress.written.load(Acquire);
        let (number, written) = ((written >> 32) as u32, written as u32 as usize);
        if number != self.number && written > 0 {
            self.begin(shared, progress, number);
        }
        match &mut self.copy {
            Some(copy) if number == self.number && copy.bytes.len() < written => {
                copy.extend_to(written.min(copy.bytes.len() + STRIDE))
            }
            _ => false,
        }
    }

    fn begin(&mut self, shared: &Shared, progress: &Progress, number: u32) {
        let item = progress.item.load(Acquire);
        // If the number has moved on, `item` may be the next one's.
        let current = (progress.written.load(Relaxed) >> 32) as u32 == number;
        let item = in_arena(item >> 32, item as u32)
            .filter(|item| current && item.len() <= config().max_message);
        (self.number, self.copy) = (number, None);
        self.copy = item.and_then(|item| {
            let destination = self.destinations.iter().find(|(chunk, _)| is_in(&item, *chunk));
            let (_charge, bytes) = match destination {
                Some((_, span)) if item.len() <= span.len() => {
                    (Charge::NONE, Part::Lent(span.slice(0..0)))
                }
                _ => (Charge::new(item.len(), Term::Brief)?, room_for(item.len(), shared.side)?),
            };
            let mapping = shared.reaching(item.end).ok()?;
            shared.touch(item.clone(), Term::Lasting).then_some(EarlyCopy {
                mapping,
                bytes,
                item,
                _charge,
            })
        });
    }

    /// See [`Link::set_destination`](crate::fabric::Link::set_destination).
    pub fn set_destination(&mut self, chunk: Segment, destination: Option<Span>) {
        if self.destinations.extract_if(.., |(known, _)| *known == chunk).count() > 0 {
            self.copy.take_if(|copy| is_in(&copy.item, chunk));
        }
        self.destinations.extend(destination.map(|span| (chunk, span)));
    }

    /// Forgets one that no Send has confirmed, and the destinations.
    pub fn clear(&mut self) {
        self.copy = None;
        self.destinations.clear();
    }

    /// Completes the copy that a Send has confirmed. One that was not begun will not be now.
    pub fn finish(&mut self, number: u32) -> Option<EarlyCopy> {
        let begun = std::mem::replace(&mut self.number, number) == number;
        let mut copy = self.copy.take().filter(|_| begun)?;
        copy.extend_to(usize::MAX);
        Some(copy)
    }
}

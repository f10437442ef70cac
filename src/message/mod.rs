//! An RPC message in memory, and the XDR streams that write and read one.
//!
//! A message is a list of parts, so that a large item can stay where a device put it, or where the
//! program keeps it.

mod body;
mod content;
mod decoder;
mod encoder;
mod file_reader;
mod parts;
mod placement;
mod tail;
#[cfg(test)]
mod tests;

pub use body::Message;
pub use content::Content;
pub use decoder::Decoder;
pub use encoder::{Bounded, Encoder, Failure, HeapOnly, Sink, put_file};
pub use placement::Remainder;
pub use tail::{More, Tail, TailBuffer, TailWriter};

use crate::budget::Charge;
use crate::pool::{Heap, Span};
use crate::stats;
use crate::sys::View;
use crate::wire::rpc::Xid;
use std::io;
use std::ops::Range;

/// Buffers that hold a received item have this much to spare, for the few last bytes that travel
/// apart from it.
pub const ITEM_TAIL: usize = 8;

pub enum Part {
    Heap(Heap),
    /// The library's own, or the peer's.
    Staged(Span),
    /// The program's, which it gets back when its call into the library returns.
    Lent(Span),
}

impl Part {
    #[inline]
    pub fn view(&self) -> View<'_> {
        match self {
            Self::Heap(heap) => heap.view(),
            Self::Staged(span) | Self::Lent(span) => span.view(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.view().len()
    }

    pub fn span(&self) -> Option<&Span> {
        match self {
            Self::Heap(_) => None,
            Self::Staged(span) | Self::Lent(span) => Some(span),
        }
    }

    /// Some of the bytes as a part of their own.
    fn slice(&self, range: Range<usize>) -> io::Result<Self> {
        Ok(match self {
            Self::Heap(heap) => Self::Heap(Heap::copy_of(&heap[range])?),
            Self::Staged(span) => Self::Staged(span.slice(range)),
            Self::Lent(span) => Self::Lent(span.slice(range)),
        })
    }

    /// Moves the bytes to memory that nobody else has.
    pub fn make_private(&mut self) -> io::Result<()> {
        if matches!(self, Self::Lent(_)) || self.span().is_some_and(Span::is_shared) {
            count_copy(self.len());
            *self = Self::Heap(Heap::copy_of(self.view())?);
        }
        Ok(())
    }
}

/// Counts a copy of payload. Shorter runs are headers and names.
#[inline]
pub fn count_copy(len: usize) {
    if len >= 256 {
        stats::COPIED_BYTES.add(len);
    }
}

impl From<Heap> for Message {
    fn from(heap: Heap) -> Self {
        let mut message = Self::default();
        message.push(Part::Heap(heap));
        message
    }
}

impl Message {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, part: Part) {
        if part.len() > 0 {
            self.len += part.len();
            self.parts.push(part);
        }
    }

    /// Adds `range` of `other`, sharing its spans and copying the rest.
    pub fn append(&mut self, other: &Self, range: Range<usize>) -> io::Result<()> {
        other
            .pieces(range)
            .try_for_each(|(part, range)| part.slice(range).map(|part| self.push(part)))
    }

    /// A message of `range`, which shares its spans.
    pub fn slice(&self, range: Range<usize>) -> io::Result<Self> {
        let mut slice = Self::default();
        slice.append(self, range).map(|()| slice)
    }

    /// Adds all of `other`, and copies nothing unless some of it has been skipped.
    pub fn extend(&mut self, mut other: Self) -> io::Result<()> {
        self.charge.add(std::mem::take(&mut other.charge));
        if other.skipped > 0 {
            return self.append(&other, 0..other.len());
        }
        match std::mem::replace(&mut other.parts, parts::Parts::NONE) {
            parts::Parts::One([only]) => self.push(only),
            parts::Parts::Several(all) => all.into_iter().for_each(|part| self.push(part)),
        }
        Ok(())
    }

    /// Has it count against the memory budget by this, in place of what it did.
    pub fn set_charge(&mut self, charge: Charge) {
        self.charge = charge;
    }

    /// Has all its bytes count against the memory budget, unless they could be a Send.
    pub fn charge_in_full(&mut self) {
        if self.len > Heap::SMALL {
            let len = self.len;
            self.charge.set(len);
        }
    }

    #[inline(always)]
    fn first_len(&self) -> usize {
        if self.is_plain() {
            return self.len;
        }
        crate::sys::cold_path();
        self.parts.first().map_or(0, |part| part.len() - self.skipped)
    }

    /// The first part's bytes if they are in ordinary memory, as a Send's and a record's are.
    #[inline(always)]
    pub fn head(&self) -> &[u8] {
        self.in_one_piece().unwrap_or_else(|| {
            crate::sys::cold_path();
            match self.parts.first() {
                Some(Part::Heap(heap)) => &heap[self.skipped..],
                _ => &[],
            }
        })
    }

    /// The whole message, if it is one buffer of ordinary memory.
    #[inline(always)]
    pub fn in_one_piece(&self) -> Option<&[u8]> {
        self.plain().or_else(|| {
            crate::sys::cold_path();
            self.parts.buffer()?.get(self.skipped..)
        })
    }

    /// The parts that overlap `range`, each with the bytes of it that do.
    #[inline]
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = (&Part, Range<usize>)> {
        let (from, to) = (range.start + self.skipped, range.end + self.skipped);
        let mut position = 0;
        self.parts.iter().filter_map(move |part| {
            let start = position;
            position += part.len();
            let (first, last) = (from.max(start), to.min(position));
            (first < last).then(|| (part, first - start..last - start))
        })
    }

    #[inline]
    pub fn slices(&self, range: Range<usize>) -> impl Iterator<Item = View<'_>> {
        self.pieces(range).map(|(part, range)| part.view().slice(range))
    }

    #[inline]
    pub fn all_slices(&self) -> impl Iterator<Item = View<'_>> {
        self.slices(0..self.len)
    }

    /// Copies bytes from `start` on, and returns the filled part of `to`.
    pub fn copy_into<'a>(&self, start: usize, to: &'a mut [u8]) -> &'a [u8] {
        let mut filled = 0;
        for slice in self.slices(start..start + to.len()) {
            slice.copy_to(&mut to[filled..]);
            filled += slice.len();
        }
        &to[..filled]
    }

    #[inline(always)]
    pub fn word(&self, position: usize) -> Option<u32> {
        match self.plain().and_then(|bytes| bytes.get(position..)?.first_chunk()) {
            Some(word) => Some(u32::from_be_bytes(*word)),
            None => self.word_in_parts(position),
        }
    }

    #[cold]
    fn word_in_parts(&self, position: usize) -> Option<u32> {
        self.copy_into(position, &mut [0; 4]).try_into().ok().map(u32::from_be_bytes)
    }

    #[inline(always)]
    pub fn xid(&self) -> Option<Xid> {
        self.word(0).map(Xid)
    }

    /// For a long wait: a short message moves to a buffer of its own size, if there is memory.
    #[cold]
    pub fn compacted(self) -> Self {
        let is_short = |bytes: &&[u8]| bytes.len() <= Heap::SMALL / 2 && self.direct.is_none();
        let short = self.in_one_piece().filter(is_short);
        short.and_then(|bytes| Heap::copy_of(bytes).ok()).map_or(self, Into::into)
    }

    /// In one buffer of its own size.
    pub fn private_copy(&self) -> io::Result<Self> {
        let mut heap = Heap::with_capacity(self.len)?;
        self.all_slices().try_for_each(|slice| heap.extend(slice)).map(|()| heap.into())
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.copy_into(0, &mut bytes);
        bytes
    }

    /// Whether any of it is the program's memory.
    #[inline]
    pub fn borrows(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Lent(_)))
    }

    /// Lets go of the program's memory and the peer's.
    pub fn make_private(&mut self) -> io::Result<()> {
        self.parts.iter_mut().try_for_each(Part::make_private)
    }
}

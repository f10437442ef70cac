//! Counted views of mapped memory.

use crate::sys::{Mapping, View, copy_payload};
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

/// Where a block goes when its last span is dropped.
pub trait Home: Send + Sync {
    fn take_back(&self, mapping: &Arc<Mapping>, block: Range<usize>);

    /// Whether the program may keep a block for as long as it likes.
    fn can_spare(&self, _block: &Range<usize>) -> bool {
        true
    }
}

struct Block {
    mapping: Arc<Mapping>,
    range: Range<usize>,
    home: Option<Arc<dyn Home>>,
    shared: bool,
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(home) = &self.home {
            home.take_back(&self.mapping, self.range.clone());
        }
    }
}

/// Bytes that a device, a peer or the program may be writing as well. They are therefore copied
/// in and out, and never parsed in place.
#[derive(Clone)]
pub struct Span {
    block: Arc<Block>,
    /// From the start of the mapping.
    offset: usize,
    len: usize,
    /// A note of the fabric that [filled](crate::fabric::Memory::fill) the span, about exactly these
    /// bytes. Whoever changes them afterwards must clear it.
    pub tag: Option<NonZeroU32>,
}

impl Span {
    pub(super) fn private(mapping: Arc<Mapping>, range: Range<usize>, home: Arc<dyn Home>) -> Self {
        Self::whole(Block { mapping, range, home: Some(home), shared: false })
    }

    /// A block of a mapping that a peer has too.
    pub fn shared(mapping: Arc<Mapping>, range: Range<usize>, home: Option<Arc<dyn Home>>) -> Self {
        Self::whole(Block { mapping, range, home, shared: true })
    }

    fn whole(block: Block) -> Self {
        assert!(block.range.start <= block.range.end && block.range.end <= block.mapping.len());
        Self {
            offset: block.range.start,
            len: block.range.len(),
            block: Arc::new(block),
            tag: None,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn start(&self) -> *mut u8 {
        self.block.mapping.start().wrapping_add(self.offset)
    }

    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.block.mapping
    }

    /// Where the span starts in its mapping.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Whether a peer can reach these bytes at any time.
    pub fn is_shared(&self) -> bool {
        self.block.shared
    }

    /// Whether the block is this process's own, and the program may keep it.
    pub fn is_lendable(&self) -> bool {
        self.block.home.as_ref().is_some_and(|home| home.can_spare(&self.block.range))
    }

    /// The bytes from the start of the span to the end of its block.
    pub fn room(&self) -> usize {
        self.block.range.end - self.offset
    }

    /// `range` may reach past the span's end, as far as its [`room`](Self::room).
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.room());
        let tag = self.tag.filter(|_| range == (0..self.len));
        Self { block: self.block.clone(), offset: self.offset + range.start, len: range.len(), tag }
    }

    /// The same start with another length, within the span's [`room`](Self::room).
    pub fn with_len(mut self, len: usize) -> Self {
        self.set_len(len);
        self
    }

    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.room());
        (self.tag, self.len) = (self.tag.filter(|_| len == self.len), len);
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        // SAFETY: the range is mapped while the block lives.
        unsafe { View::new(self.start(), self.len) }
    }

    pub fn write<'a>(&self, at: usize, bytes: impl Into<View<'a>>) {
        let bytes = bytes.into();
        assert!(at <= self.len && bytes.len() <= self.len - at);
        // SAFETY: the range is mapped, and nothing has a reference to it. The copy allows overlap
        // and other writers, which a peer could arrange.
        unsafe { copy_payload(self.start().add(at), bytes.start(), bytes.len()) };
    }

    /// Zeroes the span and the rest of its block.
    pub(super) fn clear_room(&self) {
        static ZEROS: [u8; 4096] = [0; 4096];
        let room = self.slice(0..self.room());
        for at in (0..room.len).step_by(ZEROS.len()) {
            room.write(at, &ZEROS[..ZEROS.len().min(room.len - at)]);
        }
    }
}

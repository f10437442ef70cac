//! Counted views of mapped memory.

use crate::sys::{Mapping, View, copy_payload, sanitizer};
use std::mem::ManuallyDrop;
use std::num::{NonZeroU32, NonZeroU64};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// Where a block of a fabric's own mapping goes when its last span is dropped.
pub trait BlockOwner: Send + Sync {
    fn take_back(&self, mapping: &Arc<Mapping>, block: Range<usize>);

    /// Whether the program may keep a block for as long as it likes.
    fn can_spare(&self, _block: &Range<usize>) -> bool {
        true
    }
}

/// Names the peer of one link.
#[derive(Clone, Copy, PartialEq)]
pub struct PeerId(NonZeroU64);

impl Default for PeerId {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NonZeroU64::MIN.saturating_add(NEXT.fetch_add(1, Relaxed)))
    }
}

/// A block of the pool between uses. It keeps its hold on the mapping, whose count other threads
/// with blocks of the same slab would otherwise write.
pub(super) struct FreeBlock {
    pub mapping: Arc<Mapping>,
    pub range: Range<usize>,
    /// The peer whose bytes alone it holds.
    pub peer: Option<PeerId>,
}

enum Owner {
    /// With the peer that the block was [dedicated](Span::dedicate) to in its last use, and in this.
    Pool {
        last_peer: Option<PeerId>,
        peer: AtomicU64,
    },
    /// The block is a second count of this span's.
    Alias {
        _original: Span,
    },
    Fabric(Option<Arc<dyn BlockOwner>>),
    Program,
}

struct Block {
    mapping: ManuallyDrop<Arc<Mapping>>,
    range: Range<usize>,
    owner: Owner,
}

impl Drop for Block {
    fn drop(&mut self) {
        sanitizer::acquire(self);
        // SAFETY: the field is not used again.
        let mapping = unsafe { ManuallyDrop::take(&mut self.mapping) };
        let range = self.range.clone();
        match &mut self.owner {
            Owner::Pool { peer, .. } => {
                let peer = NonZeroU64::new(*peer.get_mut()).map(PeerId);
                super::cache::put(FreeBlock { mapping, range, peer });
            }
            Owner::Fabric(Some(owner)) => owner.take_back(&mapping, range),
            Owner::Fabric(None) | Owner::Alias { .. } | Owner::Program => {}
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

/// Names a span, and leaves its owner free to give the memory up.
pub struct WeakSpan {
    block: Weak<Block>,
    offset: usize,
    len: usize,
}

impl WeakSpan {
    /// `None` once no span has the block.
    pub fn upgrade(&self) -> Option<Span> {
        Some(Span { block: self.block.upgrade()?, offset: self.offset, len: self.len, tag: None })
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        sanitizer::release(Arc::as_ptr(&self.block));
    }
}

impl Span {
    pub(super) fn pooled(FreeBlock { mapping, range, peer }: FreeBlock) -> Self {
        Self::whole(mapping, range, Owner::Pool { last_peer: peer, peer: 0.into() })
    }

    /// A block of a mapping that a peer has too.
    pub fn shared(
        mapping: Arc<Mapping>,
        range: Range<usize>,
        owner: Option<Arc<dyn BlockOwner>>,
    ) -> Self {
        Self::whole(mapping, range, Owner::Fabric(owner))
    }

    /// All of a range that the program has registered.
    pub(super) fn of_program(mapping: Arc<Mapping>) -> Self {
        let range = 0..mapping.len();
        Self::whole(mapping, range, Owner::Program)
    }

    pub fn downgrade(&self) -> WeakSpan {
        WeakSpan { block: Arc::downgrade(&self.block), offset: self.offset, len: self.len }
    }

    pub fn is_programs(&self) -> bool {
        matches!(self.block.owner, Owner::Program)
    }

    /// Whether no other span has its block.
    pub(super) fn is_sole(&self) -> bool {
        Arc::strong_count(&self.block) == 1
    }

    /// The same private bytes, in a span whose clones and slices leave this one's count alone.
    pub(super) fn alias(&self) -> Self {
        let range = self.offset..self.offset + self.len;
        Self::whole(self.mapping().clone(), range, Owner::Alias { _original: self.clone() })
    }

    /// If these bytes are a peer's, the same with no [room](Self::room) beyond them.
    pub fn confined(self) -> Self {
        match self.block.owner {
            Owner::Fabric(None) => {
                Self::shared(self.mapping().clone(), self.offset..self.offset + self.len, None)
            }
            _ => self,
        }
    }

    fn whole(mapping: Arc<Mapping>, range: Range<usize>, owner: Owner) -> Self {
        assert!(range.start <= range.end && range.end <= mapping.len());
        let (offset, len, mapping) = (range.start, range.len(), ManuallyDrop::new(mapping));
        Self { block: Arc::new(Block { mapping, range, owner }), offset, len, tag: None }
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
        matches!(self.block.owner, Owner::Fabric(_))
    }

    /// Whether the block is this process's own, and the program may keep it.
    pub fn is_lendable(&self) -> bool {
        match &self.block.owner {
            Owner::Pool { .. } => true,
            Owner::Fabric(Some(owner)) => owner.can_spare(&self.block.range),
            Owner::Fabric(None) | Owner::Alias { .. } | Owner::Program => false,
        }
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

    /// Notes that the span is about to be opened to `to`. A peer can claim to have written what it
    /// has not, so a block that is `for_writing` is cleared, unless it last served the same peer
    /// or is in the program's hands.
    pub fn dedicate(&self, to: PeerId, for_writing: bool) {
        let mut known = matches!(self.block.owner, Owner::Program | Owner::Alias { .. });
        if let Owner::Pool { last_peer, peer } = &self.block.owner {
            known = *last_peer == Some(to);
            peer.store(if known || for_writing { to.0.get() } else { 0 }, Relaxed);
        }
        if for_writing && !known {
            self.clear_room();
        }
    }

    /// Zeroes the span and the rest of its block.
    fn clear_room(&self) {
        static ZEROS: [u8; 4096] = [0; 4096];
        let room = self.slice(0..self.room());
        for at in (0..room.len).step_by(ZEROS.len()) {
            room.write(at, &ZEROS[..ZEROS.len().min(room.len - at)]);
        }
    }
}

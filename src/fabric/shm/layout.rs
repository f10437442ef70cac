//! Where everything is in the mapping. Both peers must agree, so a change needs a new [`VERSION`].

use crate::fabric::INLINE_SIZE;
use crate::sys::Mapping;
use crate::sys::shard::CachePadded;
use std::cell::UnsafeCell;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

pub const VERSION: u32 = 1;
/// The Sends that a ring holds.
pub const CELLS: usize = 32;
/// The longest Send that fits in its cell.
pub const CELL_BYTES: usize = 240;
pub const LINE: usize = 64;
pub const ARENA: Range<usize> = 1 << 20..256 << 20;
pub const SIZE: usize = ARENA.end;

#[repr(C, align(128))]
pub struct Cell {
    /// One more than the number of earlier Sends. Written last.
    pub sequence: AtomicU32,
    /// The length, and above it in the high half the slot that holds a longer Send.
    pub place: AtomicU32,
    /// How many Sends of the other direction have been read.
    pub consumed: AtomicU32,
    /// The number of the early copy that this Send confirms, or zero.
    pub confirmed: AtomicU32,
    pub bytes: UnsafeCell<[u8; CELL_BYTES]>,
}

/// The item that the sender is writing.
#[repr(C)]
pub struct Progress {
    /// The item's number, and below it in the low half the bytes written so far.
    pub written: AtomicU64,
    /// The offset in the mapping, and below it the length.
    pub item: AtomicU64,
}

/// One direction.
#[repr(C)]
pub struct Direction {
    /// The receiver wants a byte on the socket at the next Send.
    pub asleep: CachePadded<AtomicU32>,
    /// The receiver has ended the link, and may not see a later Send.
    pub gone: CachePadded<AtomicU32>,
    pub early_copy: CachePadded<Progress>,
    pub cells: [Cell; CELLS],
}

// The padding is part of the layout.
const _: () = assert!(size_of::<Direction>() == 3 * 128 + CELLS * 256);

#[repr(C, align(4096))]
struct Slots([UnsafeCell<[u8; INLINE_SIZE]>; CELLS]);

#[repr(C)]
struct Front {
    directions: [Direction; 2],
    slots: [Slots; 2],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Client,
    Server,
}

/// The mapping, as one side sees it.
#[derive(Clone)]
pub struct Shared {
    pub mapping: Arc<Mapping>,
    pub side: Side,
}

impl Shared {
    /// `file` must be [`SIZE`] bytes long, and sealed against shrinking.
    pub fn map(file: BorrowedFd, side: Side) -> io::Result<Self> {
        Ok(Self { mapping: Arc::new(Mapping::shared(file, SIZE)?), side })
    }

    #[inline]
    fn front(&self) -> &Front {
        const { assert!(size_of::<Front>() <= ARENA.start) };
        // SAFETY: the mapping is aligned and long enough, and every field may change under us.
        unsafe { &*self.mapping.start().cast() }
    }

    #[inline]
    pub fn outgoing(&self) -> &Direction {
        &self.front().directions[self.side as usize]
    }

    #[inline]
    pub fn incoming(&self) -> &Direction {
        &self.front().directions[1 - self.side as usize]
    }

    pub fn outgoing_slot(&self, slot: usize) -> *mut u8 {
        self.front().slots[self.side as usize].0[slot].get().cast()
    }

    pub fn incoming_slot(&self, slot: usize) -> Option<*mut u8> {
        Some(self.front().slots[1 - self.side as usize].0.get(slot)?.get().cast())
    }
}

/// The range of `len` bytes at `offset`, if it is inside the arena.
pub fn in_arena(offset: u64, len: u32) -> Option<Range<usize>> {
    let start = usize::try_from(offset).ok()?;
    let end = start.checked_add(len as usize)?;
    (ARENA.start <= start && end <= ARENA.end).then_some(start..end)
}

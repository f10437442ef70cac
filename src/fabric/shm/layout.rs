//! Where everything is in the mapping. Both peers must agree, so a change needs a new
//! [version](crate::wire::control::VERSION) of the protocol.

use super::resident::Resident;
use crate::budget::{self, Term};
use crate::fabric::INLINE_SIZE;
use crate::pool::Span;
use crate::sys::limits::check_address_space;
use crate::sys::shard::CachePadded;
use crate::sys::sync::Mutex;
use crate::sys::{Mapping, page_size};
use std::cell::UnsafeCell;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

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
    /// The receiver wants to be woken at the next Send: [`ON_SOCKET`] or [`ON_FUTEX`].
    pub asleep: CachePadded<AtomicU32>,
    /// The receiver has ended the link, and may not see a later Send: [`ENDED`] or [`DROPPED`].
    pub gone: CachePadded<AtomicU32>,
    pub early_copy: CachePadded<Progress>,
    pub cells: [Cell; CELLS],
    /// How many Sends the receiver has read. The sender looks only when that has gone.
    pub read: CachePadded<AtomicU32>,
}

// The padding is part of the layout.
const _: () = assert!(size_of::<Direction>() == 4 * 128 + CELLS * 256);

#[repr(C, align(4096))]
struct Slots([UnsafeCell<[u8; INLINE_SIZE]>; CELLS]);

#[repr(C)]
struct Front {
    directions: [Direction; 2],
    slots: [Slots; 2],
    /// The client uses nothing of the arena from this offset on. The server makes it [`DISCARDING`]
    /// while it gives those pages back.
    unused_from: AtomicU32,
}

/// A link that is in use keeps a multiple of this.
const TRIM_STEP: usize = 256 << 10;

pub const DISCARDING: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Client,
    Server,
}

/// The file, as one side sees it. Its arena is mapped as far as it is in use.
pub struct Shared {
    front: Arc<Mapping>,
    /// From the start of the file. Blocks keep earlier and shorter ones.
    view: Mutex<Option<Arc<Mapping>>>,
    /// How far the file has been asked for since the last [`trim`](Self::trim), and before it.
    reach: AtomicUsize,
    earlier_reach: AtomicUsize,
    /// A client's stays empty: the arena holds only its own calls and their replies.
    resident: Mutex<Resident>,
    pub side: Side,
}

/// By a byte on the socket, or through that word.
pub const ON_SOCKET: u32 = 1;
pub const ON_FUTEX: u32 = 2;

/// A receiver that has ended its link may still read what has arrived, until it drops the link.
pub const ENDED: u32 = 1;
pub const DROPPED: u32 = 2;

/// How many files the process has mapped.
static MAPPED: AtomicUsize = AtomicUsize::new(0);

/// Fails if the rings of one link more could take too much of a control group's memory.
pub fn check_rings() -> io::Result<()> {
    if (MAPPED.load(Relaxed) + 1) * size_of::<Front>() <= budget::most_for_rings() {
        return Ok(());
    }
    Err(io::Error::other("the control group's memory limit has no room for more links"))
}

impl Drop for Shared {
    fn drop(&mut self) {
        MAPPED.fetch_sub(1, Relaxed);
    }
}

impl Shared {
    /// `file` must be [`SIZE`] bytes long, and sealed against shrinking.
    pub fn map(file: BorrowedFd, side: Side) -> io::Result<Self> {
        let map = |len| check_address_space(len).and_then(|()| Mapping::shared(file, len));
        let front = map(size_of::<Front>())?;
        // Valgrind and some sandboxes make no views.
        let front = if front.view(page_size()).is_ok() { front } else { map(SIZE)? };
        let (view, reach, earlier_reach, resident) = Default::default();
        MAPPED.fetch_add(1, Relaxed);
        Ok(Self { front: front.into(), view, reach, earlier_reach, resident, side })
    }

    /// Must come before the pages of `range` are used. False if the memory budget has no room for them.
    pub fn touch(&self, range: Range<usize>, term: Term) -> bool {
        self.side == Side::Client || self.resident.lock().touch(range, term)
    }

    pub fn may_touch(&self, range: Range<usize>) -> bool {
        self.side == Side::Client || self.resident.lock().has_room(range)
    }

    /// A mapping that reaches `end`, and that no other use shares.
    pub fn separate(&self, end: usize) -> io::Result<Arc<Mapping>> {
        match self.front.len() {
            SIZE => Ok(self.front.clone()),
            _ => Ok(check_address_space(end).and_then(|()| self.front.view(end))?.into()),
        }
    }

    /// A mapping of the file that reaches `end`, which is at most [`SIZE`].
    pub fn reaching(&self, end: usize) -> io::Result<Arc<Mapping>> {
        let view = &mut *self.view.lock();
        self.reach.store(self.reach.load(Relaxed).max(end), Relaxed);
        if let Some(view) = view.as_ref().filter(|view| view.len() >= end) {
            return Ok(view.clone());
        }
        Ok(view.insert(self.separate(end.next_power_of_two().min(SIZE))?).clone())
    }

    pub fn holds(&self, span: &Span) -> bool {
        span.mapping().is_view_of(&self.front)
    }

    pub fn unused_from(&self) -> &AtomicU32 {
        &self.front().unused_from
    }

    /// For a server's timer. Gives back what has not been used of the arena since the last call. True if
    /// that is all of it.
    pub fn trim(&self) -> bool {
        let mut current = self.view.lock();
        let reach = self.reach.swap(0, Relaxed);
        let view = if reach == 0 { current.take() } else { current.clone() };
        drop(current);
        let earlier = self.earlier_reach.fetch_max(reach, Relaxed);
        let kept = reach.next_multiple_of(TRIM_STEP);
        let Some(view) = view.filter(|view| kept < earlier.min(view.len()) || reach == 0) else {
            return false;
        };
        let claim =
            |from| (ARENA.start..view.len()).contains(&(from as usize)).then_some(DISCARDING);
        if let Ok(from) = self.unused_from().fetch_update(Acquire, Relaxed, claim) {
            let start = kept.max(from as usize);
            // Pages that cannot be discarded are merely kept.
            let _ = view.discard(start, view.len() - start);
            self.resident.lock().forget_from(start);
            self.unused_from().store(from, Release);
            self.earlier_reach.store(start, Relaxed);
        }
        // The client still uses some, which a later call will give back.
        if !self.resident.lock().is_empty() {
            self.view.lock().get_or_insert(view);
        }
        reach == 0
    }

    #[inline]
    fn front(&self) -> &Front {
        const { assert!(size_of::<Front>() <= ARENA.start) };
        // SAFETY: the mapping is aligned and long enough, and every field may change under us.
        unsafe { &*self.front.start().cast() }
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

/// A side's two directions, found once.
pub struct Directions {
    outgoing: *const Direction,
    incoming: *const Direction,
    _mapping: Arc<Mapping>,
}

// SAFETY: a direction is made for threads and processes to share.
unsafe impl Send for Directions {}

impl Directions {
    pub fn of(shared: &Shared) -> Self {
        Self {
            outgoing: shared.outgoing(),
            incoming: shared.incoming(),
            _mapping: shared.front.clone(),
        }
    }

    #[inline(always)]
    pub fn outgoing(&self) -> &Direction {
        // SAFETY: it lies in the mapping.
        unsafe { &*self.outgoing }
    }

    #[inline(always)]
    pub fn incoming(&self) -> &Direction {
        // SAFETY: as above.
        unsafe { &*self.incoming }
    }
}

/// The range of `len` bytes at `offset`, if it is inside the arena.
pub fn in_arena(offset: u64, len: u32) -> Option<Range<usize>> {
    let start = usize::try_from(offset).ok()?;
    let end = start.checked_add(len as usize)?;
    (ARENA.start <= start && end <= ARENA.end).then_some(start..end)
}

//! Byte buffers from `malloc`, so that one can be handed to a program that will `free` it.

use super::Spares;
use crate::sys::{View, copy_payload, prefer_huge_pages};
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::ptr::NonNull;
use std::thread::LocalKey;

pub struct Heap {
    start: NonNull<u8>,
    len: usize,
    capacity: usize,
}

// SAFETY: the buffer is owned, like a `Vec`'s.
unsafe impl Send for Heap {}

/// A buffer that waits for reuse.
struct Spare(NonNull<u8>);

impl Drop for Spare {
    fn drop(&mut self) {
        // SAFETY: it came from `malloc`, and nothing else has it.
        unsafe { libc::free(self.0.as_ptr().cast()) };
    }
}

#[inline]
fn spares(capacity: usize) -> Option<&'static LocalKey<Spares<Spare>>> {
    thread_local! {
        static SMALL: Spares<Spare> = const { Spares::up_to(64) };
        static MEDIUM: Spares<Spare> = const { Spares::up_to(20) };
    }
    match capacity {
        Heap::SMALL => Some(&SMALL),
        Heap::MEDIUM => Some(&MEDIUM),
        _ => None,
    }
}

fn exhausted() -> io::Error {
    io::Error::from_raw_os_error(libc::ENOMEM)
}

impl Heap {
    /// Holds any inline message. Buffers of exactly this capacity are reused.
    pub const SMALL: usize = 8 << 10;
    /// Holds a record fragment of libtirpc's. Buffers of exactly this capacity are reused.
    pub const MEDIUM: usize = (64 << 10) + 64;

    #[inline]
    pub fn with_capacity(capacity: usize) -> io::Result<Self> {
        let start = spares(capacity)
            .and_then(Spares::take)
            .map(|spare| ManuallyDrop::new(spare).0)
            // SAFETY: `malloc` takes any size, and the block is its result.
            .or_else(|| unsafe {
                NonNull::new(libc::malloc(capacity.max(1)).cast())
                    .inspect(|block| prefer_huge_pages(block.as_ptr(), capacity))
            });
        Ok(Self { start: start.ok_or_else(exhausted)?, len: 0, capacity })
    }

    pub fn copy_of<'a>(bytes: impl Into<View<'a>>) -> io::Result<Self> {
        let bytes = bytes.into();
        let mut heap = Self::with_capacity(bytes.len())?;
        heap.extend(bytes)?;
        Ok(heap)
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Unlike a slice's, its pointer is good for the whole buffer.
    #[inline]
    pub fn view(&self) -> View<'_> {
        // SAFETY: the first `len` bytes have been written.
        unsafe { View::new(self.start(), self.len) }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Makes the capacity at least `capacity`.
    pub fn grow_to(&mut self, capacity: usize) -> io::Result<()> {
        if capacity > self.capacity {
            // SAFETY: the buffer came from `malloc`, and stays valid if this fails.
            let moved = unsafe { libc::realloc(self.start().cast(), capacity) };
            self.start = NonNull::new(moved.cast()).ok_or_else(exhausted)?;
            self.capacity = capacity;
            // SAFETY: as above.
            unsafe { prefer_huge_pages(self.start(), capacity) };
        }
        Ok(())
    }

    #[inline]
    pub fn extend<'a>(&mut self, bytes: impl Into<View<'a>>) -> io::Result<()> {
        let bytes = bytes.into();
        let len = self.len + bytes.len();
        if len > self.capacity {
            self.grow_to(len.max(self.capacity * 2))?;
        }
        // SAFETY: there is room, and `bytes` cannot be part of a buffer that we borrow mutably.
        unsafe { copy_payload(self.start().add(self.len), bytes.start(), bytes.len()) };
        self.len = len;
        Ok(())
    }

    #[inline]
    pub fn filled_mut(&mut self) -> &mut [u8] {
        // SAFETY: the first `len` bytes have been written.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }

    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub fn unfilled(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the range is inside the allocation.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.start().add(self.len).cast(),
                self.capacity - self.len,
            )
        }
    }

    /// The first `len` bytes must have been written.
    pub unsafe fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity);
        self.len = len;
    }

    /// The caller is to `free` the result.
    pub fn into_raw(self) -> *mut u8 {
        ManuallyDrop::new(self).start()
    }
}

impl Deref for Heap {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the first `len` bytes have been written.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl AsRef<[u8]> for Heap {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Heap {
    #[inline]
    fn drop(&mut self) {
        let spare = Spare(self.start);
        if let Some(spares) = spares(self.capacity) {
            Spares::keep(spares, spare);
        }
    }
}

//! Byte buffers from `malloc`, so that one can be handed to a program that will `free` it.

use std::cell::UnsafeCell;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};

pub struct Heap {
    start: NonNull<u8>,
    len: usize,
    capacity: usize,
}

// SAFETY: the buffer is owned, like a `Vec`'s.
unsafe impl Send for Heap {}

/// Buffers that a thread keeps, so that a steady stream of calls allocates nothing.
struct Spares {
    /// Set while the lists are in use, in case a signal handler makes a call.
    busy: AtomicBool,
    lists: UnsafeCell<[Vec<NonNull<u8>>; 2]>,
}

/// Each class's capacity, and how many a thread keeps.
const CLASSES: [(usize, usize); 2] = [(Heap::SMALL, 96), (Heap::MEDIUM, 20)];

thread_local! {
    static SPARES: Spares =
        const { Spares { busy: AtomicBool::new(false), lists: UnsafeCell::new([Vec::new(), Vec::new()]) } };
}

impl Drop for Spares {
    fn drop(&mut self) {
        for start in self.lists.get_mut().iter().flatten() {
            // SAFETY: each came from `malloc`, and only this list has it.
            unsafe { libc::free(start.as_ptr().cast()) };
        }
    }
}

/// Runs `action` on the spares of `capacity` and their limit, if that is a class.
#[inline]
fn with_spares<T>(
    capacity: usize,
    action: impl FnOnce(&mut Vec<NonNull<u8>>, usize) -> Option<T>,
) -> Option<T> {
    let class = CLASSES.iter().position(|&(size, _)| size == capacity)?;
    let result = SPARES.try_with(|spares| {
        if spares.busy.load(Ordering::Relaxed) {
            return None;
        }
        spares.busy.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        // SAFETY: the lists are this thread's, and `busy` keeps a signal handler out.
        let result = action(unsafe { &mut (*spares.lists.get())[class] }, CLASSES[class].1);
        compiler_fence(Ordering::SeqCst);
        spares.busy.store(false, Ordering::Relaxed);
        result
    });
    result.ok()?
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
        let start = with_spares(capacity, |spares, _| spares.pop())
            // SAFETY: `malloc` takes any size.
            .or_else(|| NonNull::new(unsafe { libc::malloc(capacity.max(1)) }.cast()));
        Ok(Self { start: start.ok_or_else(exhausted)?, len: 0, capacity })
    }

    pub fn copy_of(bytes: &[u8]) -> io::Result<Self> {
        let mut heap = Self::with_capacity(bytes.len())?;
        heap.extend(bytes)?;
        Ok(heap)
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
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
        }
        Ok(())
    }

    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) -> io::Result<()> {
        let len = self.len + bytes.len();
        if len > self.capacity {
            self.grow_to(len.max(self.capacity * 2))?;
        }
        // SAFETY: there is room, and `bytes` cannot be part of a buffer that we borrow mutably.
        unsafe {
            crate::sys::copy_across_cores(self.start().add(self.len), bytes.as_ptr(), bytes.len())
        };
        self.len = len;
        Ok(())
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
        std::mem::ManuallyDrop::new(self).start()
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

impl Drop for Heap {
    #[inline]
    fn drop(&mut self) {
        let kept = with_spares(self.capacity, |spares, limit| {
            (spares.len() < limit).then(|| spares.push(self.start))
        });
        if kept.is_none() {
            // SAFETY: the buffer came from `malloc`, and is ours alone.
            unsafe { libc::free(self.start().cast()) };
        }
    }
}

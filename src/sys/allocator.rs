//! The library's heap. A program may bring its own `malloc`, `calloc`, `realloc` and `free`, and leave
//! `posix_memalign` to glibc, so only those four are used.
//!
//! ThreadSanitizer counts allocating and freeing as writes, but cannot see what orders them here, such
//! as the count of an `Arc`. The program's memory does not come by this.

use super::reserve;
use super::sanitizer::unchecked;
use std::alloc::{GlobalAlloc, Layout};
use std::ptr::null_mut;

/// What `malloc` gives a block that is at least as long.
const NATURAL: usize = align_of::<libc::max_align_t>();

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

#[inline(always)]
unsafe fn allocate(len: usize) -> *mut u8 {
    let block = unchecked(move || libc::malloc(len));
    if block.is_null() { reserve::take(len) } else { block.cast() }
}

/// The address of the whole block is kept just before the aligned part.
#[cold]
unsafe fn allocate_aligned(layout: Layout) -> *mut u8 {
    let whole = allocate(layout.size() + layout.align());
    if whole.is_null() {
        return null_mut();
    }
    let block = whole.add(layout.align() - whole.addr() % layout.align());
    block.cast::<*mut u8>().sub(1).write(whole);
    block
}

/// Fails unless `malloc` has room for a new connection, which would stay in the reserve for long.
pub fn check_heap() -> std::io::Result<()> {
    // SAFETY: the block is freed, and not used.
    let has_room = unchecked(|| unsafe {
        let block = std::hint::black_box(libc::malloc(32 << 10));
        libc::free(block);
        !block.is_null()
    });
    if has_room { Ok(()) } else { Err(std::io::Error::from_raw_os_error(libc::ENOMEM)) }
}

// SAFETY: a block is long enough for its layout, and is naturally aligned or made so.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match layout.align() {
            ..=NATURAL => allocate(layout.size().max(layout.align())),
            _ => allocate_aligned(layout),
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if layout.align() <= NATURAL {
            let block = unchecked(move || libc::calloc(layout.size().max(layout.align()), 1));
            if !block.is_null() {
                return block.cast();
            }
        }
        let block = self.alloc(layout);
        if !block.is_null() {
            block.write_bytes(0, layout.size());
        }
        block
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if layout.align() <= NATURAL && !reserve::holds(block) {
            let new = unchecked(move || libc::realloc(block.cast(), size.max(layout.align())));
            if !new.is_null() {
                return new.cast();
            }
        }
        let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
        if !new.is_null() {
            new.copy_from_nonoverlapping(block, size.min(layout.size()));
            self.dealloc(block, layout);
        }
        new
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let whole = match layout.align() {
            ..=NATURAL => block,
            _ => unchecked(move || block.cast::<*mut u8>().sub(1).read()),
        };
        if reserve::holds(whole) {
            return reserve::give_back(whole);
        }
        unchecked(move || libc::free(whole.cast()));
    }
}

#[cfg(test)]
mod tests {
    #[derive(Clone, Copy)]
    #[repr(align(128))]
    struct Line(usize);

    #[test]
    fn a_growing_vector_keeps_its_alignment_and_its_contents() {
        let mut lines = Vec::new();
        for number in 0..100 {
            lines.push(Line(number));
            assert_eq!(lines.as_ptr().addr() % 128, 0);
        }
        assert!(lines.iter().map(|line| line.0).eq(0..100));
    }
}

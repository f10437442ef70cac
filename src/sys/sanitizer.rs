//! Showing our synchronisation to ThreadSanitizer, in a program that was built with it. It sees
//! our calls of `malloc` and `memcpy` but not our atomics, and would report races.

use std::alloc::{GlobalAlloc, Layout, System};

type Hook = Option<unsafe extern "C" fn(*const ())>;

#[cfg(not(miri))]
unsafe extern "C" {
    #[link_name = "rdmarpc_tsan_acquire"]
    safe static ACQUIRE: Hook;
    #[link_name = "rdmarpc_tsan_release"]
    safe static RELEASE: Hook;
    #[link_name = "rdmarpc_tsan_ignore_begin"]
    safe static IGNORE_BEGIN: Option<extern "C" fn()>;
    #[link_name = "rdmarpc_tsan_ignore_end"]
    safe static IGNORE_END: Option<extern "C" fn()>;
}
#[cfg(miri)]
static ACQUIRE: Hook = None;
#[cfg(miri)]
static RELEASE: Hook = None;
#[cfg(miri)]
static IGNORE_BEGIN: Option<extern "C" fn()> = None;
#[cfg(miri)]
static IGNORE_END: Option<extern "C" fn()> = None;

pub fn is_present() -> bool {
    ACQUIRE.is_some()
}

#[inline(always)]
fn tell<T>(hook: Hook, object: *const T) {
    if let Some(hook) = hook {
        crate::sys::cold_path();
        // SAFETY: the sanitizer uses the address only as a name.
        unsafe { hook(object.cast()) };
    }
}

/// What follows comes after every earlier [`release`] of `object`.
#[inline(always)]
pub fn acquire<T>(object: *const T) {
    tell(ACQUIRE, object);
}

#[inline(always)]
pub fn release<T>(object: *const T) {
    tell(RELEASE, object);
}

/// What a call is released on and its handler acquires, and the same for replies. A program that
/// serves itself may rely on that order. The sanitizer takes it from the socket under libtirpc, and
/// as coarsely: all sockets are one to it.
pub static CALLS: u8 = 0;
pub static REPLIES: u8 = 0;

/// Runs `action`, whose reads and writes the sanitizer is not to check.
#[inline(always)]
fn unchecked<T>(action: impl FnOnce() -> T) -> T {
    #[cold]
    #[inline(never)]
    fn between<T>(begin: extern "C" fn(), action: impl FnOnce() -> T) -> T {
        begin();
        let result = action();
        if let Some(end) = IGNORE_END {
            end();
        }
        result
    }
    match IGNORE_BEGIN {
        None => action(),
        Some(begin) => between(begin, action),
    }
}

/// The C library's allocator. The sanitizer counts allocating and freeing as writes, but cannot see
/// what orders them here, such as the count of an `Arc`. The program's memory does not come by this.
struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: every method is the system allocator's.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unchecked(move || System.alloc(layout))
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unchecked(move || System.alloc_zeroed(layout))
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unchecked(move || System.realloc(block, layout, size))
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unchecked(move || System.dealloc(block, layout));
    }
}

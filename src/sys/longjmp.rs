//! Noticing that the program's code leaves ours by `longjmp`.
//!
//! Before it jumps, glibc runs the cleanup handlers of the frames that it will skip, if they were
//! pushed by the functions below. Those frames are still intact then. Nothing of theirs is dropped.

use libc::{c_int, c_void};
use std::mem::MaybeUninit;

/// A `struct _pthread_cleanup_buffer`.
type Buffer = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut Buffer,
        routine: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut Buffer, execute: c_int);
}

/// Dropped only by a panic.
struct Pushed(*mut Buffer);

impl Drop for Pushed {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it is the thread's innermost buffer, and still lives.
        unsafe { _pthread_cleanup_pop(self.0, 1) };
    }
}

/// Runs `body`. If that is left by a jump or a panic, `cleanup` runs first.
#[inline(always)]
pub fn on_longjmp<C: FnMut(), T>(mut cleanup: C, body: impl FnOnce() -> T) -> T {
    unsafe extern "C" fn run<C: FnMut()>(cleanup: *mut c_void) {
        (*cleanup.cast::<C>())();
    }
    // The model's threads share one list of buffers.
    if cfg!(test) {
        return body();
    }
    let mut buffer = MaybeUninit::uninit();
    // SAFETY: the buffer and the closure outlive the push, which ends however `body` does.
    unsafe { _pthread_cleanup_push(buffer.as_mut_ptr(), run::<C>, (&raw mut cleanup).cast()) };
    let pushed = Pushed(buffer.as_mut_ptr());
    let result = body();
    // SAFETY: it is the thread's innermost buffer.
    unsafe { _pthread_cleanup_pop(std::mem::ManuallyDrop::new(pushed).0, 0) };
    result
}

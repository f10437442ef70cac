//! The border between C and Rust: panics stop here, and so does thread cancellation.

use libc::{c_int, c_void};
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

const CANCEL_ENABLE: c_int = 0;
const CANCEL_DISABLE: c_int = 1;
const PTHREAD_CANCELED: *mut c_void = usize::MAX as _;

unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    fn pthread_testcancel();
    fn pthread_exit(result: *mut c_void) -> !;
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cancellation {
    /// The thread is not in the library.
    Outside,
    /// The program had cancellation enabled when it called.
    Allowed,
    Refused,
    /// A wait caught a cancellation, and the outermost guard must end the thread.
    Caught,
}

thread_local! {
    pub(super) static CANCELLATION: Cell<Cancellation> = const { Cell::new(Cancellation::Outside) };
}

/// Runs `body` for a C caller; if it panics, returns `failure()`. The thread can be cancelled only
/// in waits like [`super::poll`], which then fail so that `body` releases what it holds.
#[inline]
pub fn guard<T>(failure: impl FnOnce() -> T, body: impl FnOnce() -> T) -> T {
    let outer = enter();
    let result = panic::catch_unwind(AssertUnwindSafe(body)).ok();
    if let Some(state) = outer {
        leave(state);
    }
    result.unwrap_or_else(failure)
}

/// A [`guard`] for an event loop, which a handler may leave by `longjmp`.
pub fn guard_handlers(body: impl FnOnce()) {
    let outer = enter();
    let leave = || outer.map_or((), leave);
    super::on_longjmp(leave, || guard(|| (), body));
    leave();
}

/// Ends a thread that has been cancelled, as the first system call of libtirpc's would. It must come
/// before any guard of the caller's.
#[inline]
pub fn test_cancel() {
    // SAFETY: inside a guard, cancellation is disabled. Outside, there is nothing of ours to release.
    unsafe { pthread_testcancel() };
}

/// Returns the program's cancellation state, if this is the outermost guard.
fn enter() -> Option<c_int> {
    if CANCELLATION.get() != Cancellation::Outside {
        return None;
    }
    static QUIET: Once = Once::new();
    if cfg!(not(test)) {
        QUIET.call_once(|| panic::set_hook(Box::new(|panic| crate::log::error!("bug: {panic}"))));
    }
    let mut state = CANCEL_DISABLE;
    // SAFETY: `state` is valid to write.
    unsafe { pthread_setcancelstate(CANCEL_DISABLE, &mut state) };
    CANCELLATION.set(match state {
        CANCEL_ENABLE => Cancellation::Allowed,
        _ => Cancellation::Refused,
    });
    Some(state)
}

fn leave(state: c_int) {
    let caught = CANCELLATION.replace(Cancellation::Outside) == Cancellation::Caught;
    // SAFETY: no `catch_unwind` of ours is left on the stack for the exit to unwind through.
    unsafe {
        if caught {
            pthread_exit(PTHREAD_CANCELED);
        }
        pthread_setcancelstate(state, std::ptr::null_mut());
    }
}

/// Whether the thread has been cancelled, and should leave the library without further waits.
pub fn cancelled() -> bool {
    CANCELLATION.get() == Cancellation::Caught
}

//! The border between C and Rust: panics stop here, and so does thread cancellation.
//!
//! So does an exception or a `pthread_exit` that leaves a handler. It becomes a panic as far as the
//! program's call into the library, and goes on from there.

use super::process::notice_fork;
use super::thread_state;
use libc::{c_int, c_void};
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::null_mut;
use std::sync::Once;

const CANCEL_ENABLE: c_int = 0;
const CANCEL_DISABLE: c_int = 1;
const PTHREAD_CANCELED: *mut c_void = usize::MAX as _;

type Handler<A, B> = unsafe extern "C-unwind" fn(*mut A, *mut B);

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Unwind {
    exception: *mut c_void,
    ends_thread: bool,
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    /// What has left one of this thread's handlers, and has yet to go on.
    safe fn rdmarpc_held_unwind() -> &'static Cell<Unwind>;
}

unsafe extern "C-unwind" {
    fn pthread_testcancel();
    fn pthread_exit(result: *mut c_void) -> !;
    fn rdmarpc_run_handler(request: *mut c_void, xprt: *mut c_void, handler: *const ()) -> bool;
    fn _Unwind_Resume_or_Rethrow(exception: *mut c_void) -> c_int;
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum Cancellation {
    /// The thread has never been in the library.
    #[expect(dead_code, reason = "each thread starts so")]
    Unknown = 0,
    Outside,
    /// The program had cancellation enabled when it called.
    Allowed,
    Refused,
    /// A wait caught a cancellation, and the outermost guard must end the thread.
    Caught,
}

thread_state! {
    pub(super) static CANCELLATION: Cell<Cancellation>;
}

/// Runs `body` for a C caller; if it panics, returns `failure()`. The thread can be cancelled only
/// in waits like [`super::poll`], which then fail so that `body` releases what it holds.
#[inline(always)]
pub fn guard<T>(failure: impl FnOnce() -> T, body: impl FnOnce() -> T) -> T {
    let is_outermost = enter();
    let result = catch_panic(body);
    if is_outermost {
        leave();
    }
    result.unwrap_or_else(|| {
        crate::sys::cold_path();
        resume_unwind();
        failure()
    })
}

/// The same for a C caller that is itself inside a guard.
#[inline(always)]
pub fn inner_guard<T>(failure: impl FnOnce() -> T, body: impl FnOnce() -> T) -> T {
    notice_fork();
    catch_panic(body).unwrap_or_else(|| {
        crate::sys::cold_path();
        resume_unwind();
        failure()
    })
}

/// For use inside a guard. `None` if `body` has panicked.
#[inline(always)]
pub fn catch_panic<T>(body: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(body)).ok()
}

/// A [`guard`] for an event loop, which a handler may leave by `longjmp`. Its caller must be the program.
pub fn guard_handlers(body: impl FnOnce()) {
    let is_outermost = enter();
    let leave = || _ = is_outermost.then(leave);
    super::on_longjmp(leave, || catch_panic(body));
    leave();
    resume_unwind();
}

/// Calls the program's `handler`, which must be able to take these. Panics if it is left by unwinding.
#[inline(always)]
pub unsafe fn run_handler<A, B>(handler: Handler<A, B>, request: *mut A, transport: *mut B) {
    // The model's threads share one unwinder.
    if cfg!(any(test, miri)) {
        return handler(request, transport);
    }
    let is_left = rdmarpc_run_handler(request.cast(), transport.cast(), handler as *const ());
    notice_fork();
    if is_left {
        panic::resume_unwind(Box::new(()));
    }
}

/// Whether a handler has been left by an unwind that has yet to go on.
pub fn is_unwinding() -> bool {
    cfg!(not(miri)) && !rdmarpc_held_unwind().get().exception.is_null()
}

/// Runs `body` on a thread of the library's own. True if a handler has called `pthread_exit`. The thread
/// must then return without running another, since glibc no longer counts it as alive.
#[inline(always)]
pub fn catch_thread_exit(body: impl FnOnce()) -> bool {
    #[cold]
    fn take_exit() -> bool {
        if !rdmarpc_held_unwind().get().ends_thread {
            panic::resume_unwind(Box::new(()));
        }
        rdmarpc_held_unwind().take().ends_thread
    }
    catch_panic(body).is_none() && take_exit()
}

#[inline(never)]
fn resume_unwind() {
    if is_unwinding() {
        // SAFETY: no `catch_unwind` of ours lies between here and the program's frame.
        unsafe { _Unwind_Resume_or_Rethrow(rdmarpc_held_unwind().take().exception) };
        // Nothing catches it, so C++ would terminate.
        std::process::abort();
    }
}

/// Ends a thread that has been cancelled, as the first system call of libtirpc's would. It must come
/// before any guard of the caller's.
#[inline]
pub fn test_cancel() {
    // SAFETY: inside a guard, cancellation is disabled. Outside, there is nothing of ours to release.
    unsafe { pthread_testcancel() };
}

/// Tells whether this is the outermost guard.
#[inline(always)]
fn enter() -> bool {
    notice_fork();
    let cancellation = &*CANCELLATION;
    match cancellation.get() {
        Cancellation::Outside => {}
        Cancellation::Unknown => log_panics(),
        _ => return false,
    }
    let mut state = CANCEL_DISABLE;
    // SAFETY: `state` is valid to write.
    unsafe { pthread_setcancelstate(CANCEL_DISABLE, &mut state) };
    cancellation.set(match state {
        CANCEL_ENABLE => Cancellation::Allowed,
        _ => Cancellation::Refused,
    });
    true
}

#[cold]
fn log_panics() {
    static QUIET: Once = Once::new();
    if cfg!(not(test)) {
        QUIET.call_once(|| panic::set_hook(Box::new(|panic| crate::log::error!("bug: {panic}"))));
    }
}

#[inline(always)]
fn leave() {
    // SAFETY: no `catch_unwind` of ours is left on the stack for the exit to unwind through.
    unsafe {
        match CANCELLATION.replace(Cancellation::Outside) {
            Cancellation::Allowed => pthread_setcancelstate(CANCEL_ENABLE, null_mut()),
            Cancellation::Caught => pthread_exit(PTHREAD_CANCELED),
            _ => pthread_setcancelstate(CANCEL_DISABLE, null_mut()),
        };
    }
}

/// Whether the thread has been cancelled, and should leave the library without further waits.
pub fn cancelled() -> bool {
    CANCELLATION.get() == Cancellation::Caught
}

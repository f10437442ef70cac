//! Showing our synchronisation to ThreadSanitizer, in a program that was built with it. It sees
//! our calls of `malloc` and `memcpy` but not our atomics, and would report races.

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
pub(super) fn unchecked<T>(action: impl FnOnce() -> T) -> T {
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

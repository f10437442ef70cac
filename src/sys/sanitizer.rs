//! Showing our synchronisation to ThreadSanitizer, in a program that was built with it. It sees
//! our calls of `malloc` and `memcpy` but not our atomics, and would report races.

type Hook = Option<unsafe extern "C" fn(*const ())>;

#[cfg(not(miri))]
unsafe extern "C" {
    #[link_name = "rdmarpc_tsan_acquire"]
    safe static ACQUIRE: Hook;
    #[link_name = "rdmarpc_tsan_release"]
    safe static RELEASE: Hook;
}
#[cfg(miri)]
static ACQUIRE: Hook = None;
#[cfg(miri)]
static RELEASE: Hook = None;

#[inline(always)]
fn tell<T>(hook: Hook, object: *const T) {
    if let Some(hook) = hook {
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

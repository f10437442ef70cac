//! The library's lock, which ThreadSanitizer can see.

use super::sanitizer;
use parking_lot::lock_api;

pub type Mutex<T> = lock_api::Mutex<RawMutex, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawMutex, T>;

pub struct RawMutex(parking_lot::RawMutex);

// SAFETY: every method is that of a mutex.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(parking_lot::RawMutex::INIT);
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        self.0.lock();
        sanitizer::acquire(self);
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.try_lock().then(|| sanitizer::acquire(self)).is_some()
    }

    #[inline]
    unsafe fn unlock(&self) {
        sanitizer::release(self);
        self.0.unlock();
    }
}

//! A POSIX semaphore, in whose wait a thread can be cancelled, as it cannot in a bare futex's.

use libc::{c_int, sem_t, timespec};
use std::cell::UnsafeCell;
use std::io;
use std::time::Duration;

unsafe extern "C" {
    fn rdmarpc_semaphore_wait(semaphore: *mut sem_t, timeout: *const timespec) -> c_int;
    fn rdmarpc_cancellable_semaphore_wait(semaphore: *mut sem_t, timeout: *const timespec)
    -> c_int;
}

pub struct Semaphore(UnsafeCell<sem_t>);

// SAFETY: it is reached only through functions that any number of threads may call.
unsafe impl Sync for Semaphore {}

impl Default for Semaphore {
    fn default() -> Self {
        // SAFETY: glibc's is plain data, which may move while nobody waits and needs no destroying.
        unsafe {
            let mut semaphore = std::mem::zeroed();
            libc::sem_init(&mut semaphore, 0, 0);
            Self(UnsafeCell::new(semaphore))
        }
    }
}

impl Semaphore {
    pub fn post(&self) {
        // SAFETY: it has been initialised. It fails only if it is too full for anybody to sleep.
        unsafe { libc::sem_post(self.0.get()) };
    }

    /// Sleeps until a post, a signal or the timeout.
    pub fn sleep(&self, timeout: Option<Duration>) {
        self.wait(timeout, false);
    }

    /// Like [`Self::sleep`], but fails as [`super::poll`] does if the thread is cancelled.
    pub fn sleep_cancellably(&self, timeout: Option<Duration>) -> io::Result<()> {
        let waited = super::poll::wait(|cancellable| self.wait(timeout, cancellable));
        if super::cancelled() { waited.map(drop) } else { Ok(()) }
    }

    fn wait(&self, timeout: Option<Duration>, cancellable: bool) -> c_int {
        let timeout = timeout.map(|left| timespec {
            tv_sec: left.as_secs() as _,
            tv_nsec: left.subsec_nanos() as _,
        });
        let timeout = timeout.as_ref().map_or(std::ptr::null(), |t| t);
        // SAFETY: the pointers are valid for the call, and the guard has disabled cancellation.
        unsafe {
            match cancellable {
                true => rdmarpc_cancellable_semaphore_wait(self.0.get(), timeout),
                false => rdmarpc_semaphore_wait(self.0.get(), timeout),
            }
        }
    }
}

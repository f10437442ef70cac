//! Telling a forked child from its parent, without a system call.

use std::marker::PhantomData;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
static FORKS_MADE: AtomicU32 = AtomicU32::new(0);

/// Changes just before each fork, once [`Process::current`] has been called.
#[inline]
pub fn forks_made() -> u32 {
    FORKS_MADE.load(Ordering::Relaxed)
}

/// The process that made something. Threads, verbs objects and locks do not survive a fork, and
/// shared memory and epoll sets stay the parent's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(u32);

impl Process {
    #[inline]
    pub fn current() -> Self {
        extern "C" fn forking() {
            FORKS_MADE.fetch_add(1, Ordering::SeqCst);
        }
        extern "C" fn forked() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the handlers only count, and the library is never unloaded.
            unsafe { libc::pthread_atfork(Some(forking), None, Some(forked)) };
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        Self::is_numbered(self.0)
    }

    pub(super) fn number(self) -> u32 {
        self.0
    }

    /// Whether this process has that [`number`](Self::number).
    #[inline]
    pub(super) fn is_numbered(number: u32) -> bool {
        number == FORKS.load(Ordering::Relaxed)
    }
}

/// A static made on first use in each process. A child leaves its parent's value untouched.
pub struct PerProcess<T>(AtomicPtr<Made<T>>, PhantomData<T>);

/// The last is the parent's, which a leak checker would otherwise count as lost.
type Made<T> = (Process, T, *mut ());

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    /// This process's value, if it has been made.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: a stored value is never freed.
        let (process, value, _) = unsafe { self.0.load(Ordering::Acquire).as_ref() }?;
        process.is_current().then_some(value)
    }

    /// Threads that race each run `make`, and all but one result is dropped.
    pub fn get_or_try<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let seen = self.0.load(Ordering::Acquire);
        if let Some(value) = self.get() {
            return Ok(value);
        }
        let made = Box::into_raw(Box::new((Process::current(), make()?, seen.cast())));
        let stored = self.0.compare_exchange(seen, made, Ordering::AcqRel, Ordering::Acquire);
        // SAFETY: the loser's box was never shared, and the winner's is never freed.
        unsafe {
            let winner = stored.map_or_else(
                |winner| {
                    drop(Box::from_raw(made));
                    winner
                },
                |_| made,
            );
            Ok(&(*winner).1)
        }
    }

    #[inline]
    pub fn get_or(&self, make: impl FnOnce() -> T) -> &T {
        let Ok(value) = self.get_or_try(|| Ok::<_, std::convert::Infallible>(make()));
        value
    }
}

/// Defines `fn $name() -> MutexGuard<$type>` over a static that a child inherits whole: a fork
/// waits for the lock, so the child never finds it held by a thread that it lacks.
macro_rules! inherited_mutex {
    ($(#[$meta:meta])* fn $name:ident() -> $type:ty = $value:expr;) => {
        mod $name {
            use super::*;
            pub(super) static VALUE: std::sync::Mutex<$type> = std::sync::Mutex::new($value);
        }
        $(#[$meta])*
        fn $name() -> std::sync::MutexGuard<'static, $type> {
            use std::sync::{MutexGuard, Once, PoisonError};
            static WATCH: Once = Once::new();
            thread_local! {
                static HELD: std::cell::Cell<Option<MutexGuard<'static, $type>>> =
                    const { std::cell::Cell::new(None) };
            }
            extern "C" fn hold() {
                let _ = HELD.try_with(|held| held.set(Some($name())));
            }
            extern "C" fn release() {
                let _ = HELD.try_with(|held| drop(held.take()));
            }
            WATCH.call_once(|| $crate::sys::around_fork(hold, release));
            $name::VALUE.lock().unwrap_or_else(PoisonError::into_inner)
        }
    };
}
pub(crate) use inherited_mutex;

/// Runs `before` ahead of every fork, and `after` in both processes.
pub fn around_fork(before: extern "C" fn(), after: extern "C" fn()) {
    // SAFETY: the library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
}

//! Locks and wake-ups that ThreadSanitizer can see, and that unit tests can schedule.

#[cfg(test)]
use super::model;
use super::semaphore::Semaphore;
use super::{Burst, Process, Time, futex, sanitizer, thread_state};
use parking_lot::lock_api::{self, RawMutex as _};
use std::cell::{Cell, UnsafeCell};
use std::convert::Infallible;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// For atomics that threads hand work over with. In a unit test, other threads may run at each use.
#[cfg(test)]
pub use model::atomic;
#[cfg(not(test))]
pub use std::sync::atomic;

pub type Mutex<T> = lock_api::Mutex<RawMutex, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawMutex, T>;

pub struct RawMutex(futex::Lock);

// SAFETY: every method is that of a mutex.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(futex::Lock::new());
    type GuardMarker = lock_api::GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.lock_at_once() {
            self.0.lock_slowly();
        }
    }

    fn try_lock(&self) -> bool {
        #[cfg(test)]
        model::step();
        self.0.try_lock()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.0.unlock();
        #[cfg(test)]
        model::step();
    }
}

impl RawMutex {
    #[inline(always)]
    fn lock_at_once(&self) -> bool {
        #[cfg(test)]
        model::wait_until(None, || !self.0.is_locked());
        self.0.lock_at_once()
    }
}

/// Wakes one waiting thread. A signal that comes before the wait is kept for it.
#[derive(Default)]
pub struct Event(AtomicU32, Semaphore);

impl Event {
    pub fn signal(&self) {
        #[cfg(test)]
        model::step();
        sanitizer::release(self);
        self.0.store(1, Release);
        self.1.post();
    }

    /// False if `deadline` came first.
    pub fn wait(&self, deadline: Option<Time>) -> bool {
        let Ok(signalled) = self.wait_by(deadline, |left| {
            self.1.sleep(left);
            Ok::<_, Infallible>(())
        });
        signalled
    }

    /// Like [`Self::wait`], but fails as [`super::poll`] does if the thread is cancelled.
    pub fn wait_cancellably(&self, deadline: Option<Time>) -> io::Result<bool> {
        self.wait_by(deadline, |left| self.1.sleep_cancellably(left))
    }

    fn wait_by<E>(
        &self,
        deadline: Option<Time>,
        sleep: impl Fn(Option<Duration>) -> Result<(), E>,
    ) -> Result<bool, E> {
        while self.0.swap(0, Acquire) == 0 {
            let left = deadline.map(|deadline| deadline - Time::now());
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(false);
            }
            #[cfg(test)]
            if model::wait_until(deadline, || self.0.load(Acquire) != 0) {
                continue;
            }
            // Whatever ends it, the loop looks again.
            sleep(left)?;
        }
        sanitizer::acquire(self);
        Ok(true)
    }
}

/// Counts the threads that are using something, so that it is not freed under them.
#[derive(Default)]
pub struct Users {
    /// The count and [`Self::AWAITED`], below the number of the process that they belong to.
    state: AtomicU64,
    /// Shared, because the waiter frees `self` as soon as it is signalled.
    gone: OnceLock<Arc<Event>>,
}

/// Which [`Users`], and in which process.
type Usage = (*const Users, Process);

thread_state! {
    /// This thread's innermost use.
    static USING: Cell<Usage>;
}

/// Holds no reference, since the count may be freed before `drop` returns.
pub struct Use {
    users: *const Users,
    process: Process,
    outer: Usage,
}

impl Users {
    const AWAITED: u64 = 1 << 31;

    /// # Safety
    /// `self` must outlast the use, or be freed only after [`Self::wait`].
    #[inline]
    pub unsafe fn enter(&self) -> Use {
        let process = self.claim();
        self.state.fetch_add(1, Relaxed);
        Use { users: self, process, outer: USING.replace((self, process)) }
    }

    /// Forgets the threads that a fork has left behind.
    #[inline]
    fn claim(&self) -> Process {
        let process = Process::current();
        let own = u64::from(process.number());
        let _ = self
            .state
            .fetch_update(Relaxed, Relaxed, |state| (state >> 32 != own).then_some(own << 32));
        process
    }

    /// Waits, once, for every other thread. This one is a user itself if a signal handler has
    /// interrupted it, and then ends the process.
    pub fn wait(&self) {
        if USING.get() == (self, self.claim()) {
            USING.set((std::ptr::null(), Process::current()));
            self.state.fetch_sub(1, Relaxed);
        }
        let gone = self.gone.get_or_init(Arc::default);
        sanitizer::release(&self.gone);
        if self.state.fetch_or(Self::AWAITED, AcqRel) as u32 != 0 {
            gone.wait(None);
        }
        sanitizer::acquire(self);
    }
}

impl Drop for Use {
    #[inline]
    fn drop(&mut self) {
        USING.set(self.outer);
        if !self.process.is_current() {
            return;
        }
        // SAFETY: a waiter frees nothing while the count includes this use, nor after that until the
        // last user has signalled.
        unsafe {
            sanitizer::release(self.users);
            if (*self.users).state.fetch_sub(1, AcqRel) as u32 == Users::AWAITED as u32 + 1 {
                sanitizer::acquire(&raw const (*self.users).gone);
                let gone = (*self.users).gone.get().cloned();
                gone.expect("set before it is awaited").signal();
            }
        }
    }
}

/// State that a forked child must set right before it uses it.
pub trait Inherit {
    /// Unless `intact`, a thread that stayed behind was changing it: nothing may be followed or
    /// freed, only replaced.
    fn inherit(&mut self, intact: bool);
}

/// Replaces a part of inherited state.
pub fn replace_inherited<T>(part: &mut T, new: T, intact: bool) {
    let old = std::mem::replace(part, new);
    if !intact {
        std::mem::forget(old);
    }
}

/// A lock that notices a fork, for state that goes on being used in the child.
pub struct ProcessMutex<T> {
    raw: RawMutex,
    /// False while it is held. See [`lock_and_tell`](Self::lock_and_tell).
    is_steady: Cell<bool>,
    value: UnsafeCell<T>,
}

// SAFETY: the value and the flag are reached only under the lock.
unsafe impl<T: Send> Sync for ProcessMutex<T> {}

pub struct ProcessGuard<'a, T>(&'a ProcessMutex<T>, PhantomData<&'a mut T>);

impl<T: Inherit> ProcessMutex<T> {
    pub fn new(value: T) -> Self {
        let raw = RawMutex(futex::Lock::of_this_process());
        Self { raw, is_steady: false.into(), value: value.into() }
    }

    #[inline(always)]
    pub fn lock(&self) -> ProcessGuard<'_, T> {
        self.lock_and_tell().0
    }

    /// Also tells whether the last holder has left the value *steady*: with nothing rare for a call to attend
    /// to. It must have said so, and therefore no change can be overlooked.
    #[inline(always)]
    pub fn lock_and_tell(&self) -> (ProcessGuard<'_, T>, bool) {
        if !self.raw.lock_at_once() {
            self.lock_slowly();
        }
        (ProcessGuard(self, PhantomData), self.is_steady.replace(false))
    }

    #[cold]
    fn lock_slowly(&self) {
        if let Some(intact) = self.raw.0.lock_slowly() {
            self.is_steady.set(false);
            let mut guard = ProcessGuard(self, PhantomData);
            guard.inherit(intact);
            std::mem::forget(guard);
        }
    }

    /// For a process that is ending, maybe in a signal handler that interrupted the lock's holder.
    /// `None` also if the state is still the parent's.
    pub fn try_lock_briefly(&self) -> Option<ProcessGuard<'_, T>> {
        let locked = || (0..100).any(|_| self.raw.try_lock() || nap());
        (self.raw.0.is_of_this_process() && locked()).then(|| {
            self.is_steady.set(false);
            ProcessGuard(self, PhantomData)
        })
    }
}

/// Gives another thread time to finish. Always false.
fn nap() -> bool {
    super::sleep(Duration::from_micros(100));
    false
}

impl<T: Inherit> ProcessGuard<'_, T> {
    /// Unlocks, and has [`ProcessMutex::lock_and_tell`] say this to the next holder alone.
    #[inline(always)]
    pub fn unlock_as(self, is_steady: bool) {
        self.0.is_steady.set(is_steady);
    }

    /// The value, and a burst of at least one poll under this lock.
    #[inline(always)]
    pub fn with_burst(&mut self, polls: u32) -> (&mut T, Burst<'_>) {
        let burst = Burst::new(polls, &self.0.raw.0);
        (self, burst)
    }

    /// Lets go of the lock while `action` runs.
    #[inline]
    pub fn unlocked<R>(&mut self, action: impl FnOnce() -> R) -> R {
        struct Relock<'a, T: Inherit>(&'a ProcessMutex<T>);
        impl<T: Inherit> Drop for Relock<'_, T> {
            fn drop(&mut self) {
                std::mem::forget(self.0.lock());
            }
        }
        // SAFETY: the guard holds the lock, cannot be used meanwhile, and gets it back.
        unsafe { self.0.raw.unlock() };
        let _relock = Relock(self.0);
        action()
    }
}

impl<T> Deref for ProcessGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for ProcessGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for ProcessGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the guard holds the lock.
        unsafe { self.0.raw.unlock() };
    }
}

//! Statics that a forked child inherits whole: a fork waits for their locks, so the child never
//! finds one held by a thread that it lacks.
//!
//! A fork never waits for one of these locks while it holds another, so they may be nested in any
//! consistent order, and with other locks in between. The [shards](super::shard) come last.

use super::{sanitizer, shard};
use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// A lock that can be held across a fork.
pub(super) struct ForkLock {
    mutex: Mutex<()>,
    /// Kept here so that a fork, which may come from a signal handler, allocates nothing.
    kept: UnsafeCell<Option<Held>>,
}

// SAFETY: only the thread that holds the mutex touches `kept`.
unsafe impl Sync for ForkLock {}

pub(super) struct Held {
    lock: &'static ForkLock,
    _guard: MutexGuard<'static, ()>,
}

impl ForkLock {
    pub const fn new() -> Self {
        Self { mutex: Mutex::new(()), kept: UnsafeCell::new(None) }
    }

    #[inline]
    pub fn lock(&'static self) -> Held {
        self.held(self.mutex.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn try_lock(&'static self) -> Option<Held> {
        match self.mutex.try_lock() {
            Ok(guard) => Some(self.held(guard)),
            Err(TryLockError::Poisoned(poisoned)) => Some(self.held(poisoned.into_inner())),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    fn held(&'static self, _guard: MutexGuard<'static, ()>) -> Held {
        sanitizer::acquire(self);
        Held { lock: self, _guard }
    }

    /// This thread must have [kept](Held::keep) the lock.
    unsafe fn release(&self) {
        drop(self.kept.get().replace(None));
    }
}

impl Held {
    fn keep(self) {
        // SAFETY: this thread holds the mutex.
        unsafe { self.lock.kept.get().write(Some(self)) };
    }
}

impl Drop for Held {
    #[inline]
    fn drop(&mut self) {
        sanitizer::release(self.lock);
    }
}

/// A lock, and its place in the list of those that have been used.
struct Entry {
    lock: ForkLock,
    listed: AtomicBool,
    next: AtomicPtr<Entry>,
}

/// The first entry. Its lock guards the list.
static LIST: Entry = Entry::new();

impl Entry {
    const fn new() -> Self {
        let (listed, next) = (AtomicBool::new(false), AtomicPtr::new(std::ptr::null_mut()));
        Self { lock: ForkLock::new(), listed, next }
    }

    #[cold]
    fn list(&'static self) {
        let _list = LIST.lock.lock();
        if !self.listed.load(Relaxed) {
            self.next.store(LIST.next.load(Relaxed), Relaxed);
            LIST.next.store(std::ptr::from_ref(self).cast_mut(), Relaxed);
            self.listed.store(true, Release);
        }
    }
}

/// The locks that have been used. The list must be locked.
fn listed() -> impl Iterator<Item = &'static ForkLock> {
    // SAFETY: the pointer is null or was made from a static reference.
    let next = |entry: &Entry| unsafe { entry.next.load(Relaxed).as_ref() };
    std::iter::successors(next(&LIST), move |entry| next(entry)).map(|entry| &entry.lock)
}

/// Takes every lock, for a fork.
pub(super) fn hold_all() {
    loop {
        let list = LIST.lock.lock();
        let is_busy = |lock: &&'static ForkLock| lock.try_lock().map(Held::keep).is_none();
        let Some(busy) = listed().find(is_busy) else { break list.keep() };
        for lock in listed().take_while(|lock| !std::ptr::eq(*lock, busy)) {
            // SAFETY: it has just been kept.
            unsafe { lock.release() };
        }
        drop(list);
        drop(busy.lock());
    }
    shard::locks().for_each(|lock| lock.lock().keep());
}

/// Must follow [`hold_all`], on its thread or on the child's copy of that.
pub(super) unsafe fn release_all() {
    shard::locks().chain(listed()).for_each(|lock| lock.release());
    LIST.lock.release();
}

pub struct InheritedMutex<T>(Entry, UnsafeCell<T>);

// SAFETY: the value is reached only under the lock.
unsafe impl<T: Send> Sync for InheritedMutex<T> {}

pub struct InheritedGuard<T: 'static> {
    value: &'static InheritedMutex<T>,
    _held: Held,
}

impl<T> InheritedMutex<T> {
    pub const fn new(value: T) -> Self {
        Self(Entry::new(), UnsafeCell::new(value))
    }

    #[inline]
    pub fn lock(&'static self) -> InheritedGuard<T> {
        if !self.0.listed.load(Acquire) {
            self.0.list();
        }
        InheritedGuard { value: self, _held: self.0.lock.lock() }
    }

    /// Never waits, so it is safe in a signal handler.
    pub fn is_unlocked(&'static self) -> bool {
        !self.0.listed.load(Acquire) || self.0.lock.try_lock().is_some()
    }
}

impl<T> Deref for InheritedGuard<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.value.1.get() }
    }
}

impl<T> DerefMut for InheritedGuard<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.value.1.get() }
    }
}

/// Defines `fn $name() -> InheritedGuard<$type>` over a static.
macro_rules! inherited_mutex {
    ($(#[$meta:meta])* fn $name:ident() -> $type:ty = $value:expr;) => {
        mod $name {
            use super::*;
            pub(super) static VALUE: $crate::sys::InheritedMutex<$type> =
                $crate::sys::InheritedMutex::new($value);
        }
        $(#[$meta])*
        fn $name() -> $crate::sys::InheritedGuard<$type> {
            $name::VALUE.lock()
        }
    };
}
pub(crate) use inherited_mutex;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::tests::in_child;
    use std::thread;
    use std::time::Duration;

    #[test]
    #[cfg_attr(miri, ignore = "it forks")]
    fn a_fork_gets_nested_locks_whichever_was_used_first() {
        static COUNTS: [InheritedMutex<u32>; 3] = [const { InheritedMutex::new(0) }; 3];
        static DONE: AtomicBool = AtomicBool::new(false);
        let nest = || {
            let mut guards = [1, 0, 2].map(|index| {
                thread::sleep(Duration::from_micros(100));
                COUNTS[index].lock()
            });
            guards.iter_mut().for_each(|count| **count += 1);
        };
        COUNTS.iter().for_each(|count| drop(count.lock()));
        let nesting = thread::spawn(move || {
            while !DONE.load(Relaxed) {
                nest();
            }
        });
        let (forked, all_forked) = std::sync::mpsc::channel();
        thread::spawn(move || {
            (0..20).for_each(|_| in_child(nest));
            forked.send(())
        });
        all_forked.recv_timeout(Duration::from_secs(60)).expect("the forks do not deadlock");
        DONE.store(true, Relaxed);
        nesting.join().unwrap();
    }
}

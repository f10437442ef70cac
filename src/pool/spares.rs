//! What a thread keeps for reuse, so that a steady stream of calls allocates nothing.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::thread::LocalKey;

pub struct Spares<T> {
    /// Set while the list is in use, in case a signal handler makes a call.
    busy: AtomicBool,
    list: UnsafeCell<Vec<T>>,
    most: usize,
}

impl<T> Spares<T> {
    pub const fn up_to(most: usize) -> Self {
        Self { busy: AtomicBool::new(false), list: UnsafeCell::new(Vec::new()), most }
    }

    #[inline(always)]
    pub fn take(key: &'static LocalKey<Self>) -> Option<T> {
        key.try_with(|spares| spares.with(Vec::pop)).ok()?
    }

    /// Drops `spare` if there are enough, or the thread is ending.
    #[inline(always)]
    pub fn keep(key: &'static LocalKey<Self>, spare: T) {
        let _ = key.try_with(|spares| {
            spares.with(|list| (list.len() < spares.most).then(|| list.push(spare)))
        });
    }

    #[inline(always)]
    fn with<R>(&self, action: impl FnOnce(&mut Vec<T>) -> Option<R>) -> Option<R> {
        if self.busy.load(Ordering::Relaxed) {
            return None;
        }
        self.busy.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        // SAFETY: the list is this thread's, and `busy` keeps out a signal handler or a `drop`.
        let result = action(unsafe { &mut *self.list.get() });
        compiler_fence(Ordering::SeqCst);
        self.busy.store(false, Ordering::Relaxed);
        result
    }
}

//! State that is split by thread, so that threads which use it write no cache line in common.
//!
//! Each thread has a shard to itself while there are enough. A shard has one lock, for all the
//! values of this module, so a closure that is given one value must not reach for another, nor take
//! an inherited mutex. A fork waits for every lock, and the child inherits every value whole.

use super::inherited::{ForkLock, Held};
use super::thread_state;
use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub const SHARDS: usize = 128;
/// Where threads count that have none of their [`own`].
pub const COMMON: usize = SHARDS - 1;

/// Keeps a value off its neighbours' cache lines, which processors fetch in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct CachePadded<T>(pub T);

/// How many threads have each shard.
static THREADS: [AtomicU32; SHARDS] = [const { AtomicU32::new(0) }; SHARDS];
static LOCKS: [CachePadded<ForkLock>; SHARDS] = [const { CachePadded(ForkLock::new()) }; SHARDS];

thread_state! {
    /// One more than its shard, or zero. It has no destructor, so other destructors can still use it.
    static SHARD: Cell<usize>;
    /// The same, if the thread has been the only one to have that.
    static OWN_SHARD: Cell<usize>;
}

thread_local! {
    static VACATE: Vacate = const { Vacate };
}

struct Vacate;

impl Drop for Vacate {
    fn drop(&mut self) {
        OWN_SHARD.set(0);
        THREADS[current()].fetch_sub(1, Release);
    }
}

/// The calling thread's shard.
#[inline]
pub fn current() -> usize {
    Some(SHARD.get().wrapping_sub(1)).filter(|&shard| shard < SHARDS).unwrap_or_else(assign)
}

/// The calling thread's shard, once it has one, if no other thread gets that from here. It is never
/// [`COMMON`]. So a counter of it has one writer, and needs no locked instruction.
#[inline(always)]
pub fn own() -> Option<usize> {
    Some(OWN_SHARD.get().wrapping_sub(1)).filter(|&shard| shard < COMMON)
}

#[cold]
fn assign() -> usize {
    loop {
        let counts = THREADS.iter().map(|threads| threads.load(Relaxed)).enumerate();
        let (shard, count) = counts.min_by_key(|&(_, count)| count).expect("there are shards");
        if THREADS[shard].compare_exchange(count, count + 1, Acquire, Relaxed).is_ok() {
            SHARD.set(shard + 1);
            if VACATE.try_with(|_| ()).is_ok() && count == 0 {
                OWN_SHARD.set(shard + 1);
            }
            return shard;
        }
    }
}

#[inline]
fn lock(shard: usize) -> Held {
    LOCKS[shard].0.lock()
}

/// In the order that they are taken in.
pub(super) fn locks() -> impl Iterator<Item = &'static ForkLock> {
    LOCKS.iter().map(|lock| &lock.0)
}

/// A value for each shard.
pub struct PerShard<T>([CachePadded<UnsafeCell<T>>; SHARDS]);

// SAFETY: each value is used only under its shard's lock.
unsafe impl<T: Send> Sync for PerShard<T> {}

/// A type whose first value is a constant.
pub trait Initial {
    const INITIAL: Self;
}

impl<T: Initial> PerShard<T> {
    pub const fn new() -> Self {
        Self([const { CachePadded(UnsafeCell::new(T::INITIAL)) }; SHARDS])
    }

    #[inline]
    pub fn with<R>(&self, shard: usize, action: impl FnOnce(&mut T) -> R) -> R {
        let _guard = lock(shard);
        // SAFETY: the shard is locked.
        action(unsafe { &mut *self.0[shard].0.get() })
    }
}

/// A value that calls read and that rarely changes. A reader locks its shard, and a writer all.
pub struct ReadMostly<T>(CachePadded<UnsafeCell<T>>);

// SAFETY: this is a readers-writer lock.
unsafe impl<T: Send + Sync> Sync for ReadMostly<T> {}

impl<T> ReadMostly<T> {
    pub const fn new(value: T) -> Self {
        Self(CachePadded(UnsafeCell::new(value)))
    }

    #[inline]
    pub fn read<R>(&self, action: impl FnOnce(&T) -> R) -> R {
        let _guard = lock(current());
        // SAFETY: a writer would hold this shard's lock.
        action(unsafe { &*self.0.0.get() })
    }

    pub fn write<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        let _guards: Vec<_> = locks().map(ForkLock::lock).collect();
        // SAFETY: any other user would hold one of the locks.
        action(unsafe { &mut *self.0.0.get() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;
    use std::sync::Barrier;
    use std::sync::atomic::AtomicBool;
    use std::thread;

    #[test]
    fn live_threads_share_no_shard_however_many_have_ended() {
        for _ in 0..SHARDS / 4 {
            let barrier = Barrier::new(8);
            let shards: BTreeSet<_> = thread::scope(|scope| {
                let threads = [(); 8].map(|()| scope.spawn(|| (current(), barrier.wait()).0));
                threads.map(|thread| thread.join().unwrap()).into()
            });
            assert_eq!(shards.len(), 8);
        }
        assert!(THREADS.iter().any(|threads| threads.load(Relaxed) == 0));
    }

    #[test]
    #[cfg_attr(miri, ignore = "it forks")]
    fn neither_a_reader_nor_a_child_sees_half_a_change() {
        let (pair, done) = (ReadMostly::new([0, 0]), AtomicBool::new(false));
        let change = || {
            pair.write(|pair| {
                pair[0] += 1;
                thread::yield_now();
                pair[1] += 1;
            })
        };
        let is_whole = || pair.read(|pair| pair[0] == pair[1]);
        let all_whole = thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    change();
                    thread::sleep(std::time::Duration::from_micros(50));
                }
            });
            let checks = scope.spawn(|| {
                (0..20).all(|_| {
                    crate::fabric::tests::in_child(|| assert!((change(), is_whole()).1));
                    is_whole()
                })
            });
            let outcome = checks.join();
            done.store(true, Relaxed);
            outcome.unwrap()
        });
        assert!(all_whole);
    }
}

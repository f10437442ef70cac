//! A lock that is one word, with its waiters in the kernel. A forked child therefore has none, where
//! `parking_lot` would hand it the parent's table of them.

use rustix::thread::futex::{self, Flags};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const FREE: u32 = 0;
const HELD: u32 = 1;
/// It is held, and a thread may be asleep on it.
const CONTENDED: u32 = 2;
/// Most holders are done within so many looks.
const SPINS: u32 = 100;

pub struct Lock(AtomicU32);

impl Lock {
    pub const fn new() -> Self {
        Self(AtomicU32::new(FREE))
    }

    #[inline]
    pub fn is_locked(&self) -> bool {
        self.0.load(Relaxed) != FREE
    }

    #[inline]
    pub fn try_lock(&self) -> bool {
        self.0.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    pub fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[cold]
    fn wait(&self) {
        for _ in 0..SPINS {
            if !self.is_locked() && self.try_lock() {
                return;
            }
            std::hint::spin_loop();
        }
        while self.0.swap(CONTENDED, Acquire) != FREE {
            // Whatever ends it, the loop looks again.
            let _ = futex::wait(&self.0, Flags::PRIVATE, CONTENDED, None);
        }
    }

    #[inline]
    pub fn unlock(&self) {
        if self.0.swap(FREE, Release) == CONTENDED {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        // Where a filter refuses this, it refuses the sleep too.
        let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
    }
}

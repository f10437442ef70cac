//! A lock that is one word, with its waiters in the kernel.
//!
//! The word also names the process that last took the lock. A forked child therefore finds it free, and
//! has none of the waiters that `parking_lot` would hand it in the parent's table.

use super::{Process, sanitizer};
use rustix::thread::futex::{self, Flags, Timespec};
use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const HELD: u32 = 1;
/// Another thread waits for it,
const WANTED: u32 = 2;
/// and may be asleep.
const SLEEPING: u32 = 4;
const FLAGS: u32 = 7;
/// Most holders are done within so many looks. The last few yield, since the holder may have lost its
/// core to a thread that it has woken.
const SPINS: u32 = 24;
const YIELDS: u32 = 4;

/// The word of a free lock, as the first try expects it. Under ThreadSanitizer it is that of no
/// lock, so that only the slow paths need tell the sanitizer.
static EXPECTED: AtomicU32 = AtomicU32::new(free_in(0));

/// At exit, the longest sleep on a lock, and the same once one has been in vain.
const EXIT_TIMEOUTS: [Timespec; 2] =
    [Timespec { tv_sec: 1, tv_nsec: 0 }, Timespec { tv_sec: 0, tv_nsec: 1_000_000 }];

thread_local! {
    static TIMEOUT: Cell<Option<Timespec>> = const { Cell::new(None) };
}

/// Runs `steps` for a thread that ends the process. It may be in a signal handler that has interrupted the
/// holder of any lock. A step that waits for one in vain is left by unwinding, and the next one runs.
pub fn run_at_exit(steps: impl IntoIterator<Item = impl FnOnce()>) {
    let outer = TIMEOUT.replace(Some(EXIT_TIMEOUTS[0]));
    for step in steps {
        super::catch_panic(step);
    }
    TIMEOUT.set(outer);
}

const fn free_in(process: u32) -> u32 {
    (process + 1) * (FLAGS + 1)
}

fn free() -> u32 {
    free_in(Process::current().number())
}

/// Must come at the start of each process.
pub(super) fn note_new_process() {
    EXPECTED.store(if sanitizer::is_present() { !FLAGS } else { free() }, Relaxed);
}

pub struct Lock(AtomicU32);

impl Lock {
    /// It belongs to no process yet.
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    pub fn of_this_process() -> Self {
        Self(AtomicU32::new(free()))
    }

    /// Whether this process has made it, or has taken it before.
    pub fn is_of_this_process(&self) -> bool {
        self.0.load(Relaxed) & !FLAGS == free()
    }

    #[cfg(test)]
    pub fn is_locked(&self) -> bool {
        self.is_of_this_process() && self.0.load(Relaxed) & HELD != 0
    }

    /// For the holder. A model's threads do not show that they wait.
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        cfg!(test) || self.0.load(Relaxed) & WANTED != 0
    }

    /// False also if the lock needs [`lock_slowly`](Self::lock_slowly).
    #[inline(always)]
    pub fn lock_at_once(&self) -> bool {
        let free = EXPECTED.load(Relaxed);
        self.0.compare_exchange(free, free + HELD, Acquire, Relaxed).is_ok()
    }

    pub fn try_lock(&self) -> bool {
        self.take(self.0.load(Relaxed), 0)
    }

    fn take(&self, word: u32, flags: u32) -> bool {
        let is_taken = (word & HELD == 0 || word & !FLAGS != free())
            && self.0.compare_exchange(word, free() | HELD | flags, Acquire, Relaxed).is_ok();
        if is_taken {
            sanitizer::acquire(self);
        }
        is_taken
    }

    /// If this is the first time in this process, tells whether the lock was free at the fork.
    #[cold]
    pub fn lock_slowly(&self) -> Option<bool> {
        let (mut spins, mut flags) = (0, 0);
        loop {
            let word = self.0.load(Relaxed);
            if self.take(word, flags) {
                return (word & !FLAGS != free()).then_some(word & HELD == 0);
            }
            let marked = word | if spins < SPINS { WANTED } else { WANTED | SLEEPING };
            if word & HELD == 0
                || marked != word
                    && self.0.compare_exchange(word, marked, Relaxed, Relaxed).is_err()
            {
                continue;
            }
            if spins < SPINS {
                spins += 1;
                if spins + YIELDS > SPINS {
                    std::thread::yield_now()
                } else {
                    std::hint::spin_loop()
                }
            } else {
                self.sleep(marked);
                flags = WANTED | SLEEPING;
            }
        }
    }

    /// Whatever ends it, the caller looks again. But see [`run_at_exit`].
    fn sleep(&self, word: u32) {
        let slept = futex::wait(&self.0, Flags::PRIVATE, word, TIMEOUT.get().as_ref());
        if slept == Err(rustix::io::Errno::TIMEDOUT) && !std::thread::panicking() {
            TIMEOUT.set(Some(EXIT_TIMEOUTS[1]));
            std::panic::resume_unwind(Box::new(()));
        }
    }

    #[inline(always)]
    pub fn unlock(&self) {
        let free = EXPECTED.load(Relaxed);
        if self.0.compare_exchange(free + HELD, free, Release, Relaxed).is_err() {
            self.unlock_slowly();
        }
    }

    #[cold]
    fn unlock_slowly(&self) {
        sanitizer::release(self);
        if self.0.fetch_and(!FLAGS, Release) & SLEEPING != 0 {
            // Where a filter refuses this, it refuses the sleep too.
            let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
        }
    }
}

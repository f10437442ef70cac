//! A few polls that a thread makes without letting go of a lock, or reading the clock.

use super::futex::Lock;

#[derive(Clone, Copy)]
pub struct Burst<'a> {
    /// Those that may follow the first.
    more: u32,
    lock: &'a Lock,
}

impl<'a> Burst<'a> {
    pub const ONE: Burst<'static> = Burst { more: 0, lock: &UNWANTED };

    /// It ends early if another thread wants the `lock`.
    #[inline(always)]
    pub(super) fn new(polls: u32, lock: &'a Lock) -> Self {
        Self { more: polls - 1, lock }
    }

    /// Counts a poll; false if it was the last.
    #[inline(always)]
    pub fn count(&mut self) -> bool {
        self.more.checked_sub(1).map(|more| self.more = more).is_some()
    }

    /// The same for one that has found nothing, with a pause before the next.
    #[inline(always)]
    pub fn pause(&mut self) -> bool {
        let goes_on = self.count() && !self.lock.is_wanted();
        if goes_on {
            std::hint::spin_loop();
        }
        goes_on
    }
}

static UNWANTED: Lock = Lock::new();

//! When a call times out. Reading the clock would be a tenth of the cost of a call whose reply
//! nobody has to wait for, so only the kernel's last tick is noted until somebody asks.

use rustix::time::{ClockId, clock_gettime};
use std::cell::Cell;
use std::time::{Duration, Instant};

/// The longest tick that Linux can be built with.
const TICK: Duration = Duration::from_millis(10);

pub struct Deadline {
    timeout: Duration,
    /// In nanoseconds.
    began: u64,
    known: Cell<Option<Instant>>,
}

#[inline]
fn last_tick() -> u64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Deadline {
    #[inline]
    pub fn after(timeout: Duration) -> Self {
        Self { timeout, began: last_tick(), known: Cell::new(None) }
    }

    /// Exact if first asked at once, and otherwise up to two ticks late.
    #[inline]
    pub fn get(&self) -> Instant {
        self.known.get().unwrap_or_else(|| {
            let spent = Duration::from_nanos(last_tick() - self.began).saturating_sub(TICK);
            let deadline = Instant::now() + self.timeout.saturating_sub(spent);
            self.known.set(Some(deadline));
            deadline
        })
    }

    pub fn restart(&mut self) {
        self.known.set(Some(Instant::now() + self.timeout));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_never_early_and_counts_the_time_before_it_was_asked() {
        let (before, timeout) = (Instant::now(), Duration::from_millis(20));
        let (asked, unasked) = (Deadline::after(timeout), Deadline::after(timeout));
        assert!(asked.get() >= before + timeout);
        std::thread::sleep(timeout + 4 * TICK);
        assert!(unasked.get() <= Instant::now());
    }
}

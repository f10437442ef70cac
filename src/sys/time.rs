//! The monotonic clock, as a plain number that a simulation can supply too.

use rustix::time::{ClockId, clock_gettime};
use std::ops::{Add, Sub};
use std::time::{Duration, Instant};

/// In nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(u64);

/// The first reading looks the vDSO up, which takes more stack than a small thread may have left. So it
/// is made when the library is loaded.
#[used]
#[cfg_attr(not(any(miri, test)), unsafe(link_section = ".init_array"))]
static FIND_CLOCK: extern "C" fn() = {
    extern "C" fn read() {
        std::hint::black_box(Time::now());
    }
    read
};

impl Time {
    pub const ZERO: Self = Self(0);

    #[inline]
    pub fn now() -> Self {
        Self::read(ClockId::Monotonic)
    }

    /// The kernel's last tick, at most 10 ms ago. It is several times quicker to read.
    #[inline]
    pub fn last_tick() -> Self {
        Self::read(ClockId::MonotonicCoarse)
    }

    #[inline]
    fn read(clock: ClockId) -> Self {
        #[cfg(test)]
        if let Some(now) = super::model::now(clock == ClockId::MonotonicCoarse) {
            return now;
        }
        let time = clock_gettime(clock);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    /// No earlier than `self`.
    pub fn instant(self) -> Instant {
        let left = self - Self::now();
        Instant::now() + left
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, later: Duration) -> Self {
        Self(self.0 + later.as_nanos() as u64)
    }
}

/// Zero if `earlier` is not.
impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

//! How busy each worker's reactor is, and which endpoints move because of it.
//!
//! Endpoints share a reactor until it is busy, since a thread that polls for a few clients takes a
//! processor from them. A busy reactor passes some on, and a quiet one passes its own back.

use crate::sys::Time;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const WINDOW: Duration = Duration::from_millis(16);
/// In percent of a window. The last two add up to less than the first, so nothing swings.
pub const BUSY: u64 = 80;
pub const HAS_ROOM: u64 = 45;
pub const QUIET: u64 = 25;

/// A reactor's last measure, for other threads: when it lapses in milliseconds, and the percentage.
#[derive(Default)]
pub struct Load(AtomicU64);

fn milliseconds(time: Time) -> u64 {
    (time - Time::ZERO).as_millis() as u64
}

impl Load {
    /// A reactor that has not measured lately is asleep.
    pub fn percent(&self, now: Time) -> u64 {
        let word = self.0.load(Relaxed);
        if word >> 8 > milliseconds(now) { word & 0xff } else { 0 }
    }

    pub fn set(&self, percent: u64, now: Time) {
        self.0.store(milliseconds(now + 2 * WINDOW) << 8 | percent, Relaxed);
    }
}

/// Measures the share of time in which a thread is not waiting for work.
pub struct LoadMeter {
    began: Time,
    idle: Duration,
}

impl LoadMeter {
    pub fn new(now: Time) -> Self {
        Self { began: now, idle: Duration::ZERO }
    }

    /// Returns the percentage at the end of each window.
    #[inline]
    pub fn add(&mut self, idle: Duration, now: Time) -> Option<u64> {
        self.idle += idle;
        if now < self.began + WINDOW {
            return None;
        }
        let window = now - self.began;
        let busy = window.saturating_sub(std::mem::replace(self, Self::new(now)).idle);
        Some((busy.as_micros() * 100 / window.as_micros()) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_measure_is_of_one_window_and_lapses() {
        let (mut meter, load, end) =
            (LoadMeter::new(Time::ZERO), Load::default(), Time::ZERO + WINDOW);
        assert_eq!(meter.add(WINDOW / 8, Time::ZERO + WINDOW / 2), None);
        load.set(meter.add(WINDOW / 8, end).unwrap(), end);
        assert_eq!([load.percent(end + WINDOW), load.percent(end + 2 * WINDOW)], [75, 0]);
        assert_eq!(meter.add(Duration::ZERO, end + WINDOW), Some(100));
    }
}

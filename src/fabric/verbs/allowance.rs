//! How a server divides its locked memory among its links.
//!
//! The first few are *full*: they have deep queues and buffers of their own. The rest are *lean*,
//! and lock little more than one receive. A link gets further receives when its client asks, out of
//! half the limit, and never more than half of what is left of that.

use super::standing::with_room;
use crate::config::config;
use crate::pool;
use crate::sys::{PerProcess, Time, lockable_memory};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// The locked memory that earns a full link, and the most of those.
const FULL: (usize, usize) = (1 << 20, 256);
/// The same for links with standing buffers.
const STANDING: (usize, usize) = (16 << 20, 64);
/// A lean link takes its send buffers from the pool, so links and receives must leave this much.
const SEND_RESERVE: usize = 256 << 10;
/// A client asks for credits with each call, and finding that there is no memory takes system calls.
const RETRY: Duration = Duration::from_millis(10);

fn check_reserve(limit: usize, beside: usize) -> io::Result<()> {
    with_room(|| pool::check_reserve(SEND_RESERVE.min(limit / 32) + beside))
}

#[derive(Default)]
struct Totals {
    full: AtomicUsize,
    standing: AtomicUsize,
    extra_bytes: AtomicUsize,
}

/// One link's part.
pub struct Allowance {
    totals: &'static Totals,
    pub is_full: bool,
    pub has_standing: bool,
    extra_bytes: usize,
    limit: usize,
    next_try: Time,
}

impl Allowance {
    pub fn new(wants_standing: bool) -> io::Result<Self> {
        static TOTALS: PerProcess<Totals> = PerProcess::new();
        let (totals, limit) = (TOTALS.get_or(Totals::default), lockable_memory());
        let take = |count: &AtomicUsize, (bytes, most): (usize, usize)| {
            let most = (limit / bytes).clamp(1, most);
            count
                .fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1))
                .is_ok()
        };
        let is_full = !config().device_limits.lean && take(&totals.full, FULL);
        if !is_full {
            check_reserve(limit, 0)?;
        }
        let has_standing = is_full && wants_standing && take(&totals.standing, STANDING);
        Ok(Self { totals, is_full, has_standing, extra_bytes: 0, limit, next_try: Time::ZERO })
    }

    /// The bytes that are left of the link's share.
    fn room(&self) -> usize {
        let others = self.totals.extra_bytes.load(Relaxed).saturating_sub(self.extra_bytes);
        ((self.limit / 2).saturating_sub(others) / 2).saturating_sub(self.extra_bytes)
    }

    /// How many of `wanted` more receives of `len` bytes the link may have.
    pub fn take_receives(&mut self, wanted: usize, len: usize) -> usize {
        if wanted.min(self.room() / len) == 0 || Time::now() < self.next_try {
            return 0;
        }
        // The server may have given up root since it made the link.
        self.limit = self.limit.min(lockable_memory());
        let allowed = wanted.min(self.room() / len);
        if check_reserve(self.limit, allowed * len).is_err() {
            self.return_receives(0, len);
            return 0;
        }
        self.extra_bytes += allowed * len;
        self.totals.extra_bytes.fetch_add(allowed * len, Relaxed);
        allowed
    }

    /// There was no memory for these.
    pub fn return_receives(&mut self, count: usize, len: usize) {
        self.extra_bytes -= count * len;
        self.totals.extra_bytes.fetch_sub(count * len, Relaxed);
        self.next_try = Time::now() + RETRY;
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.totals.full.fetch_sub(self.is_full.into(), Relaxed);
        self.totals.standing.fetch_sub(self.has_standing.into(), Relaxed);
        self.totals.extra_bytes.fetch_sub(self.extra_bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_greedy_link_leaves_half_for_the_next() {
        let totals = &*Box::leak(Box::default());
        let link = || {
            let (is_full, has_standing, next_try) = Default::default();
            Allowance { totals, is_full, has_standing, extra_bytes: 0, limit: 128_000, next_try }
        };
        let greed =
            |link: &mut Allowance| (0..100).map(|_| link.take_receives(64, 1000)).sum::<usize>();
        let mut links = [link(), link(), link()];
        assert_eq!(links.each_mut().map(greed), [32, 16, 8]);
        drop(links);
        assert_eq!(greed(&mut link()), 32);
    }
}

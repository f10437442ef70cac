//! Which procedures have been quick. The table is written only when that changes, so the reactors
//! share it without contention.

use crate::message::Message;
use crate::runtime::spin::sleep_cost;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// A handler that takes longer than this many sleeps is worth waking another thread for.
const SLOW_IN_SLEEPS: u32 = 8;
/// A score rises by one for each quick run and falls by `FALL` for each slow one, so that a single
/// preemption changes nothing.
const BEST: u32 = 7;
const QUICK: u32 = 4;
const FALL: u32 = 3;

/// A key with its score in the low bits, which it has all set.
static SCORES: [AtomicU32; 1024] = [const { AtomicU32::new(0) }; 1024];

/// A hash of a call's program, version and procedure.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(NonZeroU32);

#[inline(always)]
pub fn key(call: &Message) -> Key {
    #[cold]
    fn gather(call: &Message) -> Key {
        let mut words = [0; 12];
        call.copy_into(12, &mut words);
        hash(&words)
    }
    match call.plain().and_then(|bytes| bytes.get(12..)?.first_chunk()) {
        Some(words) => hash(words),
        None => gather(call),
    }
}

#[inline(always)]
fn hash(&[service @ .., a, b, c, d]: &[u8; 12]) -> Key {
    let number = u64::from(u32::from_le_bytes([a, b, c, d]));
    let hash = (u64::from_le_bytes(service) ^ number << 16).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Key(const { NonZeroU32::new(BEST).unwrap() } | (hash >> 32) as u32)
}

#[inline]
fn entry(Key(key): Key) -> &'static AtomicU32 {
    &SCORES[(key.get() >> 22) as usize]
}

/// A procedure that has not been seen is not.
#[inline]
pub fn is_quick(key: Key) -> bool {
    key.0.get() ^ entry(key).load(Relaxed) <= BEST - QUICK
}

/// A handler that takes this long is slow.
pub fn slow() -> Duration {
    SLOW_IN_SLEEPS * sleep_cost()
}

#[inline]
pub fn record(key: Key, was_quick: bool) {
    let (entry, value) = (entry(key), entry(key).load(Relaxed));
    let old = (value | BEST == key.0.get()).then_some(value & BEST);
    let new = match was_quick {
        true => old.map_or(QUICK, |old| BEST.min(old + 1)),
        false => old.map_or(0, |old| old.saturating_sub(FALL)),
    };
    if old != Some(new) {
        entry.store(key.0.get() & !BEST | new, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_run_is_forgiven_and_two_are_not() {
        let key = key(&Message::copy_of(&[9; 40]).unwrap());
        let after = |runs: &[u64]| {
            runs.iter().for_each(|&seconds| record(key, Duration::from_secs(seconds) < slow()));
            is_quick(key)
        };
        assert_eq!(
            [after(&[]), after(&[0; 4]), after(&[1]), after(&[1])],
            [false, true, true, false]
        );
        assert!(after(&[0; 3]));
    }
}

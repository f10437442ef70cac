//! Which procedures have been quick. The table is written only when that changes, so the reactors
//! share it without contention.

use crate::message::Message;
use crate::runtime::spin::sleep_cost;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// A handler that takes longer than this many sleeps is worth waking another thread for.
const SLOW_IN_SLEEPS: u32 = 8;
/// A score rises by one for each quick run and falls by `FALL` for each slow one, so that a single
/// preemption changes nothing.
const BEST: u32 = 7;
const QUICK: u32 = 4;
const FALL: u32 = 3;

/// A key with its score in the low bits.
static SCORES: [AtomicU32; 1024] = [const { AtomicU32::new(0) }; 1024];

/// A hash of a call's program, version and procedure.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(u32);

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
    let number = u64::from(u32::from_be_bytes([a, b, c, d]));
    let hash = (u64::from_be_bytes(service) ^ number << 16 ^ 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Key((hash >> 32) as u32 & !BEST)
}

#[inline]
fn score(Key(key): Key) -> (&'static AtomicU32, Option<u32>) {
    let entry = &SCORES[(key >> 22) as usize];
    let value = entry.load(Relaxed);
    (entry, (value & !BEST == key).then_some(value & BEST))
}

/// A procedure that has not been seen is not.
#[inline]
pub fn is_quick(key: Key) -> bool {
    score(key).1 >= Some(QUICK)
}

pub fn record(key: Key, taken: Duration) {
    let (entry, old) = score(key);
    let new = match taken < SLOW_IN_SLEEPS * sleep_cost() {
        true => old.map_or(QUICK, |old| BEST.min(old + 1)),
        false => old.map_or(0, |old| old.saturating_sub(FALL)),
    };
    if old != Some(new) {
        entry.store(key.0 | new, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_run_is_forgiven_and_two_are_not() {
        let key = key(&Message::copy_of(&[9; 40]).unwrap());
        let after = |runs: &[u64]| {
            runs.iter().for_each(|&seconds| record(key, Duration::from_secs(seconds)));
            is_quick(key)
        };
        assert_eq!(
            [after(&[]), after(&[0; 4]), after(&[1]), after(&[1])],
            [false, true, true, false]
        );
        assert!(after(&[0; 3]));
    }
}

//! The bytes that both ends can tell to be right, and the timing of their transfers.

use crate::Outcome;
use std::time::{Duration, Instant};

/// A payload is the pattern from some offset below this, so that stale bytes are wrong bytes.
pub const OFFSETS: usize = 4096;
/// The length of the transfers that are timed for bandwidth, where locked memory allows it.
pub const LARGE: usize = 1 << 20;

const SPAN: Duration = Duration::from_millis(250);
const FEWEST_SAMPLES: usize = 3;

/// Enough for payloads of `len` bytes. No word of it repeats.
pub fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; (len + OFFSETS).next_multiple_of(8)];
    for (word, index) in bytes.as_chunks_mut::<8>().0.iter_mut().zip(1u64..) {
        *word = index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    }
    bytes
}

/// Unless `whole`, it compares only the ends, so that the figure is not that of the comparison.
pub fn agrees(got: &[u8], wanted: &[u8], whole: bool) -> bool {
    let edge = wanted.len().min(4096);
    match whole {
        true => got == wanted,
        false => {
            got.len() == wanted.len()
                && got.starts_with(&wanted[..edge])
                && got.ends_with(&wanted[wanted.len() - edge..])
        }
    }
}

/// Repeats `work` for a moment. Returns how often, and the median in nanoseconds.
pub fn repeat(mut work: impl FnMut() -> Outcome) -> Outcome<(u64, u64)> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < FEWEST_SAMPLES || start.elapsed() < SPAN {
        let before = Instant::now();
        work()?;
        times.push(before.elapsed().as_nanos() as u64);
    }
    times.sort_unstable();
    Ok((times.len() as u64, times[times.len() / 2]))
}

pub fn bandwidth(bytes: usize, nanoseconds: u64) -> String {
    format!("{:.1} MB/s", bytes as f64 * 1e3 / nanoseconds as f64)
}

#[test]
fn stale_short_and_damaged_payloads_are_noticed() {
    let (len, pattern) = (20_000, pattern(20_000));
    let (wanted, mut damaged) = (&pattern[..len], pattern[..len].to_vec());
    damaged[len / 2] ^= 1;
    assert!(!agrees(&damaged, wanted, true));
    for whole in [false, true] {
        assert!(agrees(wanted, wanted, whole));
        assert!(!agrees(&wanted[..len - 1], wanted, whole));
        assert!((1..OFFSETS).all(|offset| !agrees(&pattern[offset..][..len], wanted, whole)));
    }
}

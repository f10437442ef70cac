//! Size classes.

/// Room for headers beside a payload, so that a round payload does not spill into the next class.
pub const SLACK: usize = 8 << 10;
/// Blocks up to this size share a region; each larger one has its own, and only those are exposed.
pub const LARGEST_SHARED: usize = 8 << 10;

/// What `O_DIRECT` may demand of an address. Blocks of this size or more have it.
pub const DIRECT_ALIGNMENT: usize = 4 << 10;

/// The size of the block that holds `len` bytes: at most a quarter more, once past 64 KiB.
pub fn capacity_for(len: usize) -> usize {
    if len <= LARGEST_SHARED {
        return len.next_power_of_two().max(512);
    }
    let payload = len - SLACK;
    let step = (payload.next_power_of_two() / 8).max(16 << 10);
    payload.next_multiple_of(step) + SLACK
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_payload_shares_its_class_with_its_message() {
        assert_eq!(capacity_for(1 << 20), capacity_for((1 << 20) + 200));
    }

    #[test]
    fn classes_hold_their_length_and_waste_little() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..if cfg!(miri) { 100 } else { 10_000 } {
            let len = random.usize(..1 << 28) >> random.u32(..28);
            let capacity = capacity_for(len);
            assert!(capacity >= len && capacity <= len + len / 4 + (24 << 10), "{len}");
            assert_eq!(capacity_for(capacity), capacity);
        }
    }
}

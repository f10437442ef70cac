//! The window of sequence numbers that stops replays (RFC 2203, section 5.3.3.1).

#[derive(Default)]
pub struct Window {
    highest: u32,
    /// Bit `n` stands for `highest - n`.
    seen: u128,
}

impl Window {
    pub const SIZE: u32 = u128::BITS;

    /// Records `sequence`, unless it has been seen or is too old to tell.
    pub fn admit(&mut self, sequence: u32) -> bool {
        if sequence > self.highest {
            self.seen = self.seen.unbounded_shl(sequence - self.highest);
            self.highest = sequence;
        }
        let unseen = 1u128.unbounded_shl(self.highest - sequence) & !self.seen;
        self.seen |= unseen;
        unseen != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn admits_each_recent_number_once() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut window, mut admitted) = (Window::default(), BTreeSet::<u32>::new());
        for _ in 0..100_000 {
            let highest = admitted.last().copied().unwrap_or(0);
            let reach = if random.u8(..) == 0 { 300 } else { 3 };
            let sequence = random.u32(highest.saturating_sub(140)..highest + reach);
            let expected = sequence + Window::SIZE > highest && admitted.insert(sequence);
            assert_eq!(window.admit(sequence), expected, "{sequence} after {highest}");
        }
    }
}

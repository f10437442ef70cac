//! The pages of a link's arena that a server has touched, which count against its memory budget.

use super::layout::SIZE;
use crate::budget::{MappedCharge, Term};
use std::ops::Range;

/// The client's blocks are multiples of this.
const GRANULE: usize = 64 << 10;

#[derive(Default)]
pub struct Resident {
    /// A bit for each granule, up to the last that has been touched.
    words: Vec<u64>,
    charge: MappedCharge,
}

/// The words that have bits for `range`, each with those bits.
fn masks(range: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    let (first, end) = (range.start / GRANULE, range.end.min(SIZE).div_ceil(GRANULE));
    let below = |bit: usize| if bit >= 64 { u64::MAX } else { (1 << bit) - 1 };
    (first / 64..end.div_ceil(64))
        .map(move |word| (word, below(end - word * 64) & !below(first.saturating_sub(word * 64))))
}

impl Resident {
    fn untouched(&self, range: Range<usize>) -> usize {
        let new =
            |(word, mask): (usize, u64)| (mask & !self.words.get(word).unwrap_or(&0)).count_ones();
        masks(range).map(new).sum::<u32>() as usize * GRANULE
    }

    pub fn has_room(&self, range: Range<usize>) -> bool {
        self.charge.has_room(self.untouched(range), Term::Lasting)
    }

    /// False, and no change, if there is no room.
    pub fn touch(&mut self, range: Range<usize>, term: Term) -> bool {
        let new = self.untouched(range.clone());
        if new > 0 {
            if !self.charge.has_room(new, term) {
                return false;
            }
            self.words.resize(self.words.len().max(range.end.div_ceil(64 * GRANULE)), 0);
            masks(range).for_each(|(word, mask)| self.words[word] |= mask);
            self.recount();
        }
        true
    }

    /// The pages from `start` on have gone back to the kernel.
    pub fn forget_from(&mut self, start: usize) {
        for (word, mask) in masks(start.next_multiple_of(GRANULE)..self.words.len() * 64 * GRANULE)
        {
            self.words[word] &= !mask;
        }
        self.recount();
    }

    pub fn is_empty(&self) -> bool {
        self.words.iter().all(|&word| word == 0)
    }

    fn recount(&mut self) {
        self.charge.set(self.words.iter().map(|word| word.count_ones() as usize * GRANULE).sum());
    }
}

#[test]
fn each_granule_counts_once_until_it_is_forgotten() {
    let (mut resident, mut model) = (Resident::default(), [false; 300]);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let start = random.usize(..200 * GRANULE);
        let range = start..start + 1 + (random.usize(..99 * GRANULE) >> random.u32(..10));
        let granules = start / GRANULE..range.end.div_ceil(GRANULE);
        let untouched = model[granules.clone()].iter().filter(|&&touched| !touched).count();
        assert_eq!(resident.untouched(range.clone()), untouched * GRANULE);
        if random.u32(..4) == 0 {
            resident.forget_from(start);
            model[start.div_ceil(GRANULE)..].fill(false);
        } else {
            assert!(resident.touch(range, Term::Brief));
            model[granules].fill(true);
        }
    }
}

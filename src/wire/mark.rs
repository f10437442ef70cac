//! How a client's xids show that it is rdmarpc. To any other server they are ordinary xids.
//!
//! A mark is in how an xid follows from the one before it, so each xid by itself is as random as the
//! first. This is the same in every version of the protocol.

use super::rpc::Xid;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Mark {
    TakesTurns = 1,
    /// An earlier call may still be wanted. It stands for [`Overlap`](super::control::ControlCall::Overlap).
    Overlaps = 2,
}

/// Whether a client that counts, up or down and in either byte order, could go from one to the other.
#[inline]
pub fn is_counted(previous: Xid, next: Xid) -> bool {
    let is_near = |from: u32, to: u32| (to.wrapping_sub(from) as i32).unsigned_abs() < 1 << 16;
    is_near(previous.0, next.0) || is_near(previous.0.swap_bytes(), next.0.swap_bytes())
}

/// A bijection in which each bit of the result depends on all bits of `word`.
fn mix(word: u32) -> u32 {
    let round = |word: u32| (word ^ word >> 16).wrapping_mul(0x9e37_79b1);
    let word = round(round(word));
    word ^ word >> 16
}

impl Mark {
    /// The xid that has this mark after `previous`.
    pub fn after(self, previous: Xid) -> Xid {
        (self as u32..)
            .step_by(2)
            .map(|salt| Xid(mix(previous.0 ^ super::control::PROGRAM.wrapping_mul(salt))))
            .find(|&next| !is_counted(previous, next))
            .expect("few xids are near")
    }

    pub fn between(previous: Xid, next: Xid) -> Option<Self> {
        if is_counted(previous, next) {
            return None;
        }
        [Self::TakesTurns, Self::Overlaps].into_iter().find(|mark| mark.after(previous) == next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_is_recognised_and_counting_shows_none() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..if cfg!(miri) { 100 } else { 200_000 } {
            let (xid, step) = (random.u32(..), random.i32(-0xffff..=0xffff) as u32);
            for mark in [Mark::TakesTurns, Mark::Overlaps] {
                assert_eq!(Mark::between(Xid(xid), mark.after(Xid(xid))), Some(mark));
            }
            for next in [xid.wrapping_add(step), xid.swap_bytes().wrapping_add(step).swap_bytes()] {
                assert!(is_counted(Xid(xid), Xid(next)));
            }
        }
    }

    #[test]
    fn marked_xids_of_neighbours_are_unrelated() {
        let marked = (0..1000).map(|xid| Mark::TakesTurns.after(Xid(xid)).0);
        let mut marked: Vec<_> = marked.collect();
        marked.sort_unstable();
        assert!(marked.windows(2).all(|pair| pair[1] - pair[0] > 100));
    }
}

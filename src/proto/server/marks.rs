//! Finding a client's [`Mark`]s among its xids.

use crate::wire::mark::{Mark, is_counted};
use crate::wire::rpc::Xid;

/// A client that draws each xid at random would meet a mark in the end. An rdmarpc client needs
/// another try only for each new handle on its socket.
const TRIES: u8 = 4;

#[derive(Clone, Copy, Default)]
pub struct MarkDetector {
    last: Option<Xid>,
    misses: u8,
    is_rdmarpc: bool,
}

impl MarkDetector {
    /// Must be given the xid of each of the program's calls.
    #[inline]
    pub fn examine(&mut self, xid: Xid) -> Option<Mark> {
        let previous = self.last.replace(xid)?;
        if is_counted(previous, xid) || self.misses >= TRIES && !self.is_rdmarpc {
            return None;
        }
        let mark = Mark::between(previous, xid);
        self.misses = self.misses.saturating_add(mark.is_none().into());
        self.is_rdmarpc |= mark.is_some();
        mark
    }

    /// Another client may have its address by now.
    pub fn restore_tries(&mut self) {
        self.misses = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finds_mark_after(strangers: &[u32]) -> bool {
        let mut detector = MarkDetector::default();
        assert!(strangers.iter().all(|&xid| detector.examine(Xid(xid)).is_none()));
        let last = Xid(*strangers.last().unwrap());
        detector.examine(Mark::Overlaps.after(last)) == Some(Mark::Overlaps)
    }

    #[test]
    fn counting_uses_up_no_try_and_random_xids_use_up_all() {
        assert!(finds_mark_after(&Vec::from_iter(0..1000)));
        let mut random = fastrand::Rng::with_seed(1);
        let xids = [(); 1 + TRIES as usize].map(|()| random.u32(..));
        assert!(finds_mark_after(&xids[1..]) && !finds_mark_after(&xids));
    }
}

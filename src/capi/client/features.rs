//! The rare things that a handle's calls must attend to. The usual call tests for all of them at once.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub enum Feature {
    /// The channel may still want a [mark](crate::wire::mark).
    Marks = 1,
    /// `CLSET_ASYNC`: calls keep their xid, and one with no arguments only awaits the reply.
    Splits = 2,
    Reconnects = 4,
    /// The program has ever named a destination.
    Places = 8,
    /// It is a server's handle to its client.
    CallsBack = 16,
    /// The program has ever given a call a deadline.
    Deadlines = 32,
    /// Under RPCSEC_GSS, no call may keep the next waiting for its reply.
    GssOverlaps = 64,
    /// The program has ever asked to hear of the connection's end.
    Observed = 128,
}

#[derive(Default)]
pub struct Features(AtomicU8);

impl Features {
    #[inline(always)]
    pub fn any(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    #[inline]
    pub fn has(&self, feature: Feature) -> bool {
        self.0.load(Relaxed) & feature as u8 != 0
    }

    pub fn set(&self, feature: Feature, is_on: bool) {
        match is_on {
            _ if self.has(feature) == is_on => {}
            true => _ = self.0.fetch_or(feature as u8, Relaxed),
            false => _ = self.0.fetch_and(!(feature as u8), Relaxed),
        }
    }
}

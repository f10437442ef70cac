//! What the process has decided for all its connections, and one word that tells when that has changed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

static CHANGES: AtomicU32 = AtomicU32::new(0);
static OVERLAP_CONSENT: AtomicBool = AtomicBool::new(false);

/// Counts the changes to the consent, the number of [workers](super::workers) and the spell of
/// [turns](super::turns). Read it before those.
#[inline(always)]
pub(super) fn changes() -> u32 {
    CHANGES.load(Acquire)
}

pub(super) fn note_change() {
    CHANGES.fetch_add(1, Release);
}

/// Whether the program has said that it takes overlapping calls, even with no workers.
pub fn consents_to_overlap() -> bool {
    OVERLAP_CONSENT.load(Relaxed)
}

pub fn set_overlap_consent(consents: bool) {
    OVERLAP_CONSENT.store(consents, Relaxed);
    note_change();
}

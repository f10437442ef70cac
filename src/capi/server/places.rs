//! The addresses that one transport's calls have had.
//!
//! The `SVCXPRT` of an answered call goes on naming its transport, and the program may keep it for as
//! long as that lives. So its address serves only that transport's later calls.

use super::arena::{self, Place};
use super::ops;
use crate::sys::sync::{Inherit, ProcessMutex, replace_inherited};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// An address is kept from at least the first of these many later calls, and from up to the second,
pub const QUARANTINE: [usize; 2] = [32, 8192];
/// while all transports together keep no more than this many beyond their least.
const MOST_EXTRA: usize = 2 * QUARANTINE[1];

static EXTRA: AtomicUsize = AtomicUsize::new(0);

/// Whether a transport may keep so many `more`.
pub fn take_extra(more: usize) -> bool {
    let may = EXTRA.load(Relaxed) < MOST_EXTRA;
    if may {
        EXTRA.fetch_add(more, Relaxed);
    }
    may
}

pub fn give_back_extra(count: usize) {
    EXTRA.fetch_sub(count, Relaxed);
}

/// `place` must have come from the arena, and no call may have it.
pub unsafe fn retire(place: Place) {
    place.0.write(ops::dead());
    arena::retire(place);
}

/// Oldest first.
#[derive(Default)]
struct Quarantine {
    places: VecDeque<Place>,
    /// Its part of [`EXTRA`].
    extra: usize,
}

impl Inherit for Quarantine {
    fn inherit(&mut self, intact: bool) {
        if !intact {
            replace_inherited(self, Self::default(), intact);
        }
    }
}

impl Quarantine {
    fn may_grow(&mut self) -> bool {
        let may = QUARANTINE[0] + self.extra < QUARANTINE[1] && take_extra(1);
        self.extra += usize::from(may);
        may
    }
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        give_back_extra(self.extra);
        // SAFETY: their handles have been closed, and their transport has gone.
        self.places.drain(..).for_each(|place| unsafe { retire(place) });
    }
}

pub struct Places(ProcessMutex<Quarantine>);

impl Places {
    pub fn new() -> Self {
        Self(ProcessMutex::new(Quarantine::default()))
    }

    /// Keeps the address of an answered call.
    #[inline]
    pub fn keep(&self, place: Place) {
        self.0.lock().places.push_back(place);
    }

    /// An address for the next call, unless that is to have a new one.
    #[inline]
    pub fn reuse(&self) -> Option<Place> {
        let kept = &mut *self.0.lock();
        let is_due = kept.places.len() > QUARANTINE[0] + kept.extra && !kept.may_grow();
        is_due.then(|| kept.places.pop_front()).flatten()
    }
}

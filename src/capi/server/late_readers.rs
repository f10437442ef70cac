//! The procedures whose handlers have been seen to leave arguments in shared memory unread.
//!
//! A child that such a handler has made without fork handlers, as by `_Fork`, may decode them at any time.
//! It has a copy only of what was private at the fork. So the first such call's memory is kept from its
//! client for a while, and later ones are copied before their handlers start.

use crate::sys::inherited_mutex;
use crate::wire::rpc::Procedure;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// With more than this many, every procedure counts as one.
const MOST: usize = 64;

static COUNT: AtomicUsize = AtomicUsize::new(0);

inherited_mutex! {
    fn known() -> Vec<Procedure> = Vec::new();
}

pub fn has(procedure: Procedure) -> bool {
    match COUNT.load(Relaxed) {
        0 => false,
        1..=MOST => known().contains(&procedure),
        _ => true,
    }
}

pub fn add(procedure: Procedure) {
    let mut known = known();
    if known.len() <= MOST && !known.contains(&procedure) {
        known.push(procedure);
        COUNT.store(known.len(), Relaxed);
    }
}

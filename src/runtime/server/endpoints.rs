//! The registered endpoints, by descriptor.

use super::Endpoint;
use crate::sys::inherited_mutex;
use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

inherited_mutex! {
    fn table() -> BTreeMap<RawFd, Arc<Endpoint>> = BTreeMap::new();
}

static EXITS: AtomicUsize = AtomicUsize::new(0);

/// Counts the calls of `svc_exit`.
#[inline]
pub fn exits() -> usize {
    EXITS.load(SeqCst)
}

/// No endpoint that is registered now is served any more. Safe in a signal handler.
pub(super) fn exit() {
    EXITS.fetch_add(1, SeqCst);
}

/// Returns any other that had the descriptor.
pub(super) fn insert(endpoint: &Arc<Endpoint>) -> Option<Arc<Endpoint>> {
    let replaced = table().insert(endpoint.fd, endpoint.clone());
    replaced.filter(|replaced| !Arc::ptr_eq(replaced, endpoint))
}

pub(super) fn remove(endpoint: &Arc<Endpoint>) {
    let mut table = table();
    if table.get(&endpoint.fd).is_some_and(|known| Arc::ptr_eq(known, endpoint)) {
        table.remove(&endpoint.fd);
    }
}

pub fn find(fd: RawFd) -> Option<Arc<Endpoint>> {
    table().get(&fd).cloned()
}

pub(super) fn all() -> Vec<Arc<Endpoint>> {
    table().values().cloned().collect()
}

/// Whether the lock is free, or becomes so at once.
pub(super) fn is_unlocked() -> bool {
    (0..100).any(|_| {
        table::VALUE.is_unlocked() || {
            std::thread::yield_now();
            false
        }
    })
}

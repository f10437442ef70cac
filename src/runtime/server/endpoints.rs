//! The registered endpoints, by descriptor.

use super::Endpoint;
use crate::sys::inherited_mutex;
use smallvec::SmallVec;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

inherited_mutex! {
    fn table() -> BTreeMap<RawFd, Arc<Endpoint>> = BTreeMap::new();
}

inherited_mutex! {
    /// The descriptors that those which are no connections have had. They are few.
    fn unconnected_fds() -> BTreeSet<RawFd> = BTreeSet::new();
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
    if !super::connection::is_one(endpoint) {
        unconnected_fds().insert(endpoint.fd);
    }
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

/// Listeners, datagram transports and the program's own.
pub(super) fn unconnected() -> SmallVec<[Arc<Endpoint>; 16]> {
    let fds: SmallVec<[RawFd; 16]> = unconnected_fds().iter().copied().collect();
    fds.into_iter().filter_map(find).filter(|it| !super::connection::is_one(it)).collect()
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

//! A bound on a handle's asynchronous calls, each of which holds memory until it has been finished.

use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

#[derive(Default)]
pub struct QueueLimit {
    /// Zero if there is none, and then no call is counted.
    limit: AtomicU32,
    unfinished: AtomicU32,
}

/// A call's place within the limit, which must be [given back](QueueLimit::give_back).
pub struct Permit(());

impl QueueLimit {
    pub fn set(&self, limit: u32) {
        self.limit.store(limit, Relaxed);
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.limit.load(Relaxed) != 0
    }

    pub fn admit(&self) -> Result<Permit, RpcError> {
        let limit = self.limit.load(Relaxed);
        let add = |unfinished| (limit == 0 || unfinished < limit).then(|| unfinished + 1);
        self.unfinished.fetch_update(Relaxed, Relaxed, add).map(|_| Permit(())).map_err(|_| {
            RpcError::with(RPC_CANTSEND, libc::EAGAIN).because("the handle's queue is full")
        })
    }

    #[inline]
    pub fn give_back(&self, permit: Option<Permit>) {
        if permit.is_some() {
            self.unfinished.fetch_sub(1, Relaxed);
        }
    }
}

//! A handle's xids. The first is random and the rest count up, but for a few that have a
//! [mark](crate::wire::mark).

use crate::wire::rpc::Xid;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

static NEXT_CALLBACK: AtomicU32 = AtomicU32::new(1);

pub struct Xids {
    last: AtomicU32,
    /// The program has read an xid, and may count on the next.
    was_read: AtomicBool,
}

impl Xids {
    pub fn new() -> Self {
        Self { last: crate::sys::fresh_number().into(), was_read: false.into() }
    }

    /// `CLGET_XID`
    pub fn get(&self) -> u32 {
        self.was_read.store(true, Relaxed);
        self.last.load(Relaxed)
    }

    pub fn was_read(&self) -> bool {
        self.was_read.load(Relaxed)
    }

    /// `CLSET_XID`
    pub fn set(&self, next: u32) {
        self.last.store(next.wrapping_sub(1), Relaxed);
    }

    pub fn repeat(&self) -> Xid {
        Xid(self.last.load(Relaxed))
    }

    #[inline]
    pub fn next(&self) -> Xid {
        Xid(self.last.fetch_add(1, Relaxed).wrapping_add(1))
    }

    /// A server may have any number of handles to one client, so they all count together.
    pub fn next_for_callback(&self) -> Xid {
        self.take(Xid(NEXT_CALLBACK.fetch_add(1, Relaxed)))
    }

    /// Later ones count on from it.
    pub fn take(&self, xid: Xid) -> Xid {
        self.last.store(xid.0, Relaxed);
        xid
    }
}

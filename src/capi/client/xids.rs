//! A handle's xids. The first is random and the rest count up, but for a few that have a
//! [mark](crate::wire::mark).

use crate::sys::{Process, fresh_number};
use crate::wire::rpc::Xid;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

static NEXT_CALLBACK: AtomicU32 = AtomicU32::new(1);

pub struct Xids {
    last: AtomicU32,
    /// The number of the process that counts from it.
    process: AtomicU32,
    /// What `last` was when the program set it.
    chosen: AtomicU32,
    /// The program has read an xid, and may count on the next.
    was_read: AtomicBool,
}

impl Xids {
    pub fn new() -> Self {
        let (last, process) = (fresh_number(), Process::current().number().into());
        Self {
            last: last.into(),
            process,
            chosen: last.wrapping_sub(1).into(),
            was_read: false.into(),
        }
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
        self.chosen.store(next.wrapping_sub(1), Relaxed);
    }

    pub fn repeat(&self) -> Xid {
        Xid(self.last.load(Relaxed))
    }

    #[inline]
    pub fn next(&self) -> Xid {
        if self.process.load(Relaxed) != Process::current().number() {
            self.leave_parents();
        }
        Xid(self.last.fetch_add(1, Relaxed).wrapping_add(1))
    }

    /// A reply that the child has had by a link may come again by the stream, where the parent reads.
    #[cold]
    fn leave_parents(&self) {
        let process = Process::current().number();
        if self.process.swap(process, Relaxed) != process
            && self.last.load(Relaxed) != self.chosen.load(Relaxed)
        {
            self.last.store(fresh_number(), Relaxed);
        }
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

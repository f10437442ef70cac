//! The failure of a completion queue or a shared receive queue.
//!
//! Only an asynchronous event tells of it, and any thread may read that. The queue wakes nobody again,
//! so its links are disconnected, and their owners hear of that from the connection manager.

use super::channel::Channel;
use crate::log;
use crate::sys::sync::Mutex;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// A completion queue has one, which also serves the shared receive queue that completes there.
#[derive(Default)]
pub struct QueueError {
    has_occurred: AtomicBool,
    /// It has the identifiers of the queues' links, and no others.
    channel: Mutex<Weak<Channel>>,
}

impl QueueError {
    /// For the context of a queue, which must not outlive it.
    pub fn as_context(self: &Arc<Self>) -> *mut c_void {
        Arc::as_ptr(self).cast_mut().cast()
    }

    /// `context` must be that of a live queue.
    pub unsafe fn of_context(context: *mut c_void) -> Arc<Self> {
        Arc::increment_strong_count(context.cast::<Self>());
        Arc::from_raw(context.cast())
    }

    pub fn set_channel(&self, channel: &Arc<Channel>) {
        *self.channel.lock() = Arc::downgrade(channel);
    }

    pub fn has_occurred(&self) -> bool {
        self.has_occurred.load(Relaxed)
    }

    pub fn report(&self, queue: &str) {
        log::error!("an RDMA {queue} has failed, which ends its links");
        self.has_occurred.store(true, Relaxed);
        let channel = self.channel.lock().upgrade();
        if let Some(channel) = channel {
            channel.disconnect_all();
        }
    }
}

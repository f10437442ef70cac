//! Work that blocks, on a short-lived thread, for a connection whose callers must not.

use crate::sys::sync::Mutex;
use crate::sys::{self, Descriptor, this_thread};
use rustix::event::{EventfdFlags, eventfd};
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

struct Shared<T> {
    outcome: Mutex<Option<T>>,
    done: Descriptor,
    /// While it works.
    thread: AtomicUsize,
}

pub struct Background<T>(Arc<Shared<T>>);

impl<T: Send + 'static> Background<T> {
    pub fn start(name: &str, work: impl FnOnce() -> T + Send + 'static) -> io::Result<Self> {
        let done = Descriptor::new(eventfd(0, EventfdFlags::CLOEXEC)?)?;
        let shared = Arc::new(Shared { outcome: Mutex::default(), done, thread: 0.into() });
        let background = Self(shared.clone());
        sys::thread::spawn(name, move || {
            shared.thread.store(this_thread(), Relaxed);
            let outcome = work();
            shared.thread.store(0, Relaxed);
            *shared.outcome.lock() = Some(outcome);
            let _ = shared.done.get().map(|done| rustix::io::write(&*done, &1u64.to_ne_bytes()));
        })?;
        Ok(background)
    }

    /// It is readable once there is an outcome.
    pub fn descriptor(&self) -> RawFd {
        self.0.done.number()
    }

    pub fn outcome(&self) -> Option<T> {
        self.0.outcome.lock().take()
    }

    pub fn is_this_thread(&self) -> bool {
        self.0.thread.load(Relaxed) == this_thread()
    }
}

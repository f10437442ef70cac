//! Many links and sockets, and one wait.
//!
//! A link is either *polled* or *armed*, so that its next message makes a watched descriptor
//! readable. Any thread may change either set.

use crate::sys::sync::Mutex;
use crate::sys::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use crate::sys::sync::atomic::{AtomicBool, AtomicUsize};
use crate::sys::{self, sanitizer, socket::Borrowed};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

pub struct Poller<T> {
    epoll: OwnedFd,
    wake_up: OwnedFd,
    /// Whether `wake_up` is readable, or about to be.
    woken: AtomicBool,
    watched: Mutex<BTreeMap<RawFd, Arc<T>>>,
    /// By address.
    polled: Mutex<BTreeMap<usize, Arc<T>>>,
    changes: AtomicUsize,
}

/// What a wait found.
pub struct Ready {
    pub descriptors: SmallVec<[(RawFd, EventFlags); 8]>,
    pub woken: bool,
}

/// One thread's copy of the polled set, so that polling takes no lock.
pub struct Snapshot<T> {
    changes: usize,
    pub items: Vec<Arc<T>>,
}

impl<T> Default for Snapshot<T> {
    fn default() -> Self {
        Self { changes: 0, items: Vec::new() }
    }
}

impl<T> Drop for Poller<T> {
    /// The sanitizer sees the descriptor waited on and closed, but not the `Arc` that orders the two.
    fn drop(&mut self) {
        sanitizer::acquire(&self.epoll);
    }
}

impl<T> Poller<T> {
    pub fn new() -> io::Result<Self> {
        let poller = Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            wake_up: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            woken: false.into(),
            watched: Mutex::default(),
            polled: Mutex::default(),
            changes: 0.into(),
        };
        poller.add(poller.wake_up.as_raw_fd(), EventFlags::IN)?;
        Ok(poller)
    }

    /// Readable when a wait would find something.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// Has waits report `fd`, which belongs to no item.
    pub fn add(&self, fd: RawFd, events: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, &*Borrowed::new(fd), EventData::new_u64(fd as u64), events)?)
    }

    /// Watches `fd` for `events` on behalf of `item`, in place of what it was watched for.
    pub fn watch(&self, fd: RawFd, events: EventFlags, item: &Arc<T>) -> io::Result<()> {
        let mut watched = self.watched.lock();
        let data = EventData::new_u64(fd as u64);
        // If the program has closed a descriptor, it has left the set by itself.
        if !watched.contains_key(&fd)
            || epoll::modify(&self.epoll, &*Borrowed::new(fd), data, events).is_err()
        {
            self.add(fd, events)?;
        }
        let replaced = watched.insert(fd, item.clone());
        drop((watched, replaced));
        Ok(())
    }

    /// Call this before the descriptor is closed: a forked child may keep its file open.
    pub fn unwatch(&self, fd: RawFd) {
        let mut watched = self.watched.lock();
        let _ = epoll::delete(&self.epoll, &*Borrowed::new(fd));
        let item = watched.remove(&fd);
        drop((watched, item));
    }

    pub fn watcher(&self, fd: RawFd) -> Option<Arc<T>> {
        self.watched.lock().get(&fd).cloned()
    }

    pub fn start_polling(&self, item: &Arc<T>) {
        let mut polled = self.polled.lock();
        if polled.insert(Arc::as_ptr(item).addr(), item.clone()).is_none() {
            self.changes.fetch_add(1, Release);
        }
    }

    pub fn stop_polling(&self, item: &Arc<T>) {
        let mut polled = self.polled.lock();
        if polled.remove(&Arc::as_ptr(item).addr()).is_some() {
            self.changes.fetch_add(1, Release);
        }
    }

    #[inline]
    pub fn refresh(&self, snapshot: &mut Snapshot<T>) {
        if self.changes.load(Acquire) != snapshot.changes {
            snapshot.items.clear();
            let polled = self.polled.lock();
            snapshot.changes = self.changes.load(Acquire);
            snapshot.items.extend(polled.values().cloned());
        }
    }

    /// Ends the present wait or the next. Safe in a signal handler.
    pub fn wake(&self) {
        if !self.woken.swap(true, SeqCst) {
            // It fails only if the counter is full, and so readable already.
            let _ = rustix::io::write(&self.wake_up, &1u64.to_ne_bytes());
        }
    }

    /// Takes back a wake-up, which a wait may have `seen`. Look for its cause after this.
    pub fn reset(&self, seen: bool) {
        if seen || self.woken.load(SeqCst) {
            let _ = rustix::io::read(&self.wake_up, &mut [0; 8]);
            self.woken.swap(false, SeqCst);
        }
    }

    /// Fails only if the thread is cancelled, or the descriptor has been closed.
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<Ready> {
        let waited = sys::epoll_wait(&self.epoll, timeout);
        sanitizer::release(&self.epoll);
        let mut descriptors = waited?;
        let found = descriptors.len();
        descriptors.retain(|(fd, _)| *fd != self.wake_up.as_raw_fd());
        Ok(Ready { woken: descriptors.len() < found, descriptors })
    }
}

#[cfg(test)]
mod tests;

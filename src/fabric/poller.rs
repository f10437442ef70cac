//! Many links and sockets, and one wait.
//!
//! A link is either *polled* or *armed*, so that its next message makes a watched descriptor
//! readable. Any thread may change either set.

use crate::sys::sync::Mutex;
use crate::sys::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sys::sync::atomic::{AtomicBool, AtomicUsize};
use crate::sys::{self, Descriptor, sanitizer, socket::Borrowed};
use rustix::event::epoll::{self, CreateFlags, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

pub struct Poller<T> {
    epoll: Descriptor,
    wake_up: Descriptor,
    /// See [`is_sound`](Self::is_sound).
    has_failed: std::sync::atomic::AtomicBool,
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
            epoll: Descriptor::new(epoll::create(CreateFlags::CLOEXEC)?)?,
            wake_up: Descriptor::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?,
            has_failed: false.into(),
            woken: false.into(),
            watched: Mutex::default(),
            polled: Mutex::default(),
            changes: 0.into(),
        };
        poller.add(poller.wake_up.number(), EventFlags::IN)?;
        Ok(poller)
    }

    /// False once the program has closed one of its descriptors, or a filter refuses its calls.
    #[inline]
    pub fn is_sound(&self) -> bool {
        !self.has_failed.load(Relaxed)
    }

    /// Makes sure of [`is_sound`](Self::is_sound), by system calls.
    pub fn check(&self) -> bool {
        let (fd, events) = (self.wake_up.number(), EventFlags::IN);
        if !self.wake_up.is_intact() || self.modify(fd, events).is_err() {
            self.fail();
        }
        self.is_sound()
    }

    pub fn fail(&self) {
        self.has_failed.store(true, Relaxed);
    }

    /// Every wait fails from now on.
    pub fn close(&self) {
        self.fail();
        self.woken.store(false, SeqCst);
        self.wake();
        self.epoll.close();
        let dropped =
            (std::mem::take(&mut *self.watched.lock()), std::mem::take(&mut *self.polled.lock()));
        self.changes.fetch_add(1, Release);
        drop(dropped);
    }

    fn modify(&self, fd: RawFd, events: EventFlags) -> io::Result<()> {
        let data = sys::epoll_data(fd, events);
        Ok(epoll::modify(&*self.epoll.get()?, &*Borrowed::new(fd), data, events)?)
    }

    /// Readable when a wait would find something.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.number()
    }

    /// Has waits report `fd`, which belongs to no item.
    pub fn add(&self, fd: RawFd, events: EventFlags) -> io::Result<()> {
        Ok(epoll::add(
            &*self.epoll.get()?,
            &*Borrowed::new(fd),
            sys::epoll_data(fd, events),
            events,
        )?)
    }

    /// Watches `fd` for `events` on behalf of `item`, in place of what it was watched for.
    pub fn watch(&self, fd: RawFd, events: EventFlags, item: &Arc<T>) -> io::Result<()> {
        let mut watched = self.watched.lock();
        // If the program has closed a descriptor, it has left the set by itself.
        if !watched.contains_key(&fd) || self.modify(fd, events).is_err() {
            self.add(fd, events).inspect_err(|_| _ = self.check())?;
        }
        let replaced = watched.insert(fd, item.clone());
        drop((watched, replaced));
        Ok(())
    }

    /// Call this before the descriptor is closed: a forked child may keep its file open. If the
    /// program has been first, the number may be another item's by now.
    pub fn unwatch(&self, fd: RawFd, item: &T) {
        let mut watched = self.watched.lock();
        if !watched.get(&fd).is_some_and(|known| std::ptr::eq(&**known, item)) {
            return;
        }
        match self.epoll.get() {
            Ok(epoll) => _ = epoll::delete(&*epoll, &*Borrowed::new(fd)),
            Err(_) => self.fail(),
        }
        let item = watched.remove(&fd);
        drop((watched, item));
    }

    /// Whether `fd`, which it watches for `item`, has become another file.
    pub fn has_lost(&self, fd: RawFd, events: EventFlags, item: &Arc<T>) -> bool {
        self.watcher(fd).is_some_and(|known| Arc::ptr_eq(&known, item))
            && self.modify(fd, events).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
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

    #[inline(always)]
    pub fn refresh(&self, snapshot: &mut Snapshot<T>) {
        if !self.is_fresh(snapshot) {
            self.copy_polled(snapshot);
        }
    }

    #[inline(always)]
    pub fn is_fresh(&self, snapshot: &Snapshot<T>) -> bool {
        self.changes.load(Acquire) == snapshot.changes
    }

    #[inline(never)]
    fn copy_polled(&self, snapshot: &mut Snapshot<T>) {
        snapshot.items.clear();
        let polled = self.polled.lock();
        snapshot.changes = self.changes.load(Acquire);
        snapshot.items.extend(polled.values().cloned());
    }

    /// Ends the present wait or the next. Safe in a signal handler.
    pub fn wake(&self) {
        if !self.woken.swap(true, SeqCst) {
            self.signal();
        }
    }

    /// The same, and an edge-triggered wait on its descriptor sees it even if it was readable.
    pub fn wake_again(&self) {
        self.woken.store(true, SeqCst);
        self.signal();
    }

    fn signal(&self) {
        match self.wake_up.is_intact() {
            // It fails only if the counter is full, and so readable already.
            true => {
                _ = rustix::io::write(&*Borrowed::new(self.wake_up.number()), &1u64.to_ne_bytes())
            }
            false => self.fail(),
        }
    }

    /// Takes back a wake-up, which a wait may have `seen`. Look for its cause after this.
    pub fn reset(&self, seen: bool) {
        if seen || self.woken.load(SeqCst) {
            match self.wake_up.get() {
                Ok(wake_up) => _ = rustix::io::read(&*wake_up, &mut [0; 8]),
                Err(_) => self.fail(),
            }
            self.woken.swap(false, SeqCst);
        }
    }

    /// Fails only if the thread is cancelled, or it is not [sound](Self::is_sound).
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<Ready> {
        if !self.is_sound() {
            return Err(Descriptor::lost());
        }
        let mut ready = Ready { woken: false, descriptors: SmallVec::new() };
        let waited = sys::epoll_wait(&self.epoll, timeout, |fd, events| match fd {
            fd if fd == self.wake_up.number() => ready.woken = true,
            fd => ready.descriptors.push((fd, events)),
        });
        sanitizer::release(&self.epoll);
        waited.inspect_err(|_| _ = (!sys::cancelled()).then(|| self.fail()))?;
        Ok(ready)
    }
}

#[cfg(test)]
mod tests;

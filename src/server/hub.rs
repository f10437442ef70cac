//! Everything that a server waits for besides its transports' sockets, behind one descriptor.
//!
//! A link is either armed, so that its next call makes the hub readable, or *hot* and polled. The
//! hub is also readable while anything is hot, so every waiting call shows on a listed descriptor.

use super::registry::{self, Member};
use crate::sys::{self, PerProcess, Process, socket::Borrowed};
use crate::transport::spin::Look;
use parking_lot::Mutex;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{TimerfdClockId, TimerfdFlags};
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

/// How long something that ran out of descriptors or memory rests before it tries again.
const RETRY: Duration = Duration::from_millis(100);

pub trait Watcher: Send + Sync {
    /// `fd` is ready. No handler may run in here; heat something instead.
    fn ready(self: Arc<Self>, fd: RawFd, hub: &'static Hub);
}

pub trait Hot: Send + Sync {
    /// Serves what has come. `Done` if there were calls.
    fn poll(&self) -> Look;

    /// Prepares to be left alone; false if there is work after all.
    fn cool(&self) -> bool;
}

#[derive(Default)]
struct State {
    watchers: HashMap<RawFd, Arc<dyn Watcher>>,
    hot: Vec<Arc<dyn Hot>>,
    retries: Vec<Box<dyn FnOnce() + Send>>,
    holds: usize,
}

pub struct Hub {
    epoll: OwnedFd,
    bell: OwnedFd,
    timer: OwnedFd,
    state: Mutex<State>,
    /// Counts the changes to the hot list.
    changes: AtomicUsize,
    process: Process,
}

static HUB: PerProcess<Hub> = PerProcess::new();

/// Keeps the hub's descriptor in the program's lists. An idle server lists nothing extra.
pub struct Hold(pub &'static Hub);

impl Drop for Hold {
    fn drop(&mut self) {
        if self.0.process.is_current() {
            let mut state = self.0.state.lock();
            state.holds -= 1;
            if state.holds == 0 {
                registry::remove(self.0.fd(), |member| matches!(member, Member::Hub));
            }
        }
    }
}

impl Hub {
    /// This process's hub, if it has been needed.
    pub fn existing() -> Option<&'static Self> {
        HUB.get()
    }

    pub fn get() -> io::Result<&'static Self> {
        HUB.get_or_try(|| {
            let hub = Self {
                epoll: epoll::create(CreateFlags::CLOEXEC)?,
                bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
                timer: rustix::time::timerfd_create(
                    TimerfdClockId::Monotonic,
                    TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
                )?,
                state: Mutex::default(),
                changes: 0.into(),
                process: Process::current(),
            };
            hub.add(hub.bell.as_raw_fd(), EventFlags::IN)?;
            hub.add(hub.timer.as_raw_fd(), EventFlags::IN)?;
            super::run::linger_at_exit();
            Ok(hub)
        })
    }

    pub fn fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    pub fn hold(&'static self) -> Hold {
        let mut state = self.state.lock();
        state.holds += 1;
        if state.holds == 1 {
            registry::add(self.fd(), Member::Hub);
        }
        Hold(self)
    }

    fn add(&self, fd: RawFd, events: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, &*Borrowed::new(fd), EventData::new_u64(fd as u64), events)?)
    }

    pub fn watch(
        &self,
        fd: RawFd,
        events: EventFlags,
        watcher: Arc<dyn Watcher>,
    ) -> io::Result<()> {
        let mut state = self.state.lock();
        self.add(fd, events)?;
        state.watchers.insert(fd, watcher);
        Ok(())
    }

    /// Call this before the descriptor is closed.
    pub fn unwatch(&self, fd: RawFd) {
        let _ = epoll::delete(&self.epoll, &*Borrowed::new(fd));
        let watcher = self.state.lock().watchers.remove(&fd);
        drop(watcher);
    }

    /// Runs `action` on the serving thread, a short while from now.
    pub fn retry_later(&'static self, action: impl FnOnce() + Send + 'static) {
        let hold = self.hold();
        let mut state = self.state.lock();
        if state.retries.is_empty() {
            sys::set_timer(&self.timer, RETRY);
        }
        state.retries.push(Box::new(move || {
            action();
            drop(hold);
        }));
    }

    /// Makes the hub readable. Safe in a signal handler.
    pub fn wake(&self) {
        // It fails only if the counter is full, and so readable already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Has `item` polled by the next thread that serves.
    pub fn heat(&self, item: Arc<dyn Hot>) {
        let mut state = self.state.lock();
        if !state.hot.iter().any(|hot| Arc::ptr_eq(hot, &item)) {
            if state.hot.is_empty() {
                self.wake();
            }
            state.hot.push(item);
            self.changes.fetch_add(1, Ordering::Release);
        }
    }

    /// Stops polling `item`, unless it turns out to have work, which is false.
    pub fn cool(&self, item: &Arc<dyn Hot>) -> bool {
        self.state.lock().hot.retain(|hot| !Arc::ptr_eq(hot, item));
        self.changes.fetch_add(1, Ordering::Release);
        let cooled = item.cool();
        if !cooled {
            self.heat(item.clone());
        }
        cooled
    }

    /// Lets the descriptor fall quiet, if nothing is hot. Check for `svc_exit` after this.
    pub fn hush(&self) {
        let state = self.state.lock();
        if state.hot.is_empty() {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
    }

    /// The hot list, if it has changed since the count in `seen`.
    #[inline]
    pub fn hot_since(&self, seen: &mut Option<usize>) -> Option<Vec<Arc<dyn Hot>>> {
        let changes = Some(self.changes.load(Ordering::Acquire));
        (std::mem::replace(seen, changes) != changes).then(|| self.state.lock().hot.clone())
    }

    /// Attends to the descriptors that are ready; false if there were none.
    pub fn attend(&'static self) -> bool {
        let mut ready = sys::ready_in(&self.epoll);
        ready.retain(|fd| *fd != self.bell.as_raw_fd());
        for &fd in &ready {
            if fd == self.timer.as_raw_fd() {
                let _ = rustix::io::read(&self.timer, &mut [0; 8]);
                let retries = std::mem::take(&mut self.state.lock().retries);
                retries.into_iter().for_each(|retry| retry());
            }
            let watcher = self.state.lock().watchers.get(&fd).cloned();
            if let Some(watcher) = watcher {
                watcher.ready(fd, self);
            }
        }
        !ready.is_empty()
    }
}

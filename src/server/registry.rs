//! The registered transports, and the three lists of their descriptors: `svc_fdset`, `svc_pollfd`
//! and the epoll set of `svc_run`.

use super::Xprt;
use crate::abi::SvcXprt;
use crate::log;
use crate::sys::{Process, inherited_mutex, socket::Borrowed};
use libc::{c_int, fd_set, pollfd};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, MutexGuard};

export! { "TIRPC_0.3.0":
    // SAFETY: an empty set is all zeros.
    static svc_fdset: fd_set = unsafe { std::mem::zeroed() };
    static svc_maxfd: c_int = -1;
}

export! { "TIRPC_0.3.3":
    static svc_pollfd: *mut pollfd = std::ptr::null_mut();
    static svc_max_pollfd: c_int = 0;
}

const READABLE: i16 = libc::POLLIN | libc::POLLPRI | libc::POLLRDNORM | libc::POLLRDBAND;

#[derive(Clone)]
pub enum Member {
    Ours(Arc<Xprt>),
    /// A transport that the program made itself.
    Foreign(*mut SvcXprt),
    Hub,
}

// SAFETY: the program has handed over its transport, to be served by whichever thread serves.
unsafe impl Send for Member {}

struct Entry {
    member: Member,
    /// Its place in `svc_pollfd`, unless it is paused.
    slot: Option<usize>,
}

struct Registry {
    entries: BTreeMap<RawFd, Entry>,
    slots: Vec<pollfd>,
    /// Never freed: another thread may be copying one.
    outgrown: Vec<Vec<pollfd>>,
    used: usize,
    epoll: Option<(Process, Arc<OwnedFd>)>,
    exits_seen: usize,
}

inherited_mutex! {
    fn lock() -> Registry = Registry { entries: BTreeMap::new(), slots: Vec::new(), outgrown: Vec::new(), used: 0, epoll: None, exits_seen: 0 };
}

/// Counts the calls of `svc_exit`.
static EXITS: AtomicUsize = AtomicUsize::new(0);

fn registry() -> MutexGuard<'static, Registry> {
    let mut registry = lock();
    if std::mem::replace(&mut registry.exits_seen, exits()) != registry.exits_seen {
        let listed: Vec<_> = registry
            .entries
            .iter()
            .filter(|(_, entry)| !matches!(entry.member, Member::Hub))
            .map(|(&fd, _)| fd)
            .collect();
        listed.into_iter().for_each(|fd| registry.unlist(fd));
    }
    registry
}

impl Registry {
    fn epoll(&self) -> Option<&OwnedFd> {
        self.epoll.as_ref().filter(|(process, _)| process.is_current()).map(|(_, epoll)| &**epoll)
    }

    fn watch(&self, fd: RawFd) {
        if let Some(epoll) =
            self.epoll().filter(|_| !matches!(self.entries[&fd].member, Member::Hub))
            && let Err(error) = epoll::add(
                epoll,
                &*Borrowed::new(fd),
                EventData::new_u64(fd as u64),
                EventFlags::IN,
            )
        {
            log::error!("svc_run cannot wait on descriptor {fd}: {error}");
        }
    }

    fn list(&mut self, fd: RawFd) {
        let Some(entry) = self.entries.get_mut(&fd).filter(|entry| entry.slot.is_none()) else {
            return;
        };
        let slot = self.slots[..self.used].iter().position(|slot| slot.fd < 0).unwrap_or(self.used);
        if slot == self.slots.len() {
            let mut grown = self.slots.clone();
            grown.resize(16.max(slot * 2), crate::sys::interest(-1, 0));
            self.outgrown.push(std::mem::replace(&mut self.slots, grown));
        }
        self.slots[slot] = crate::sys::interest(fd, READABLE);
        (entry.slot, self.used) = (Some(slot), self.used.max(slot + 1));
        // SAFETY: the lock is held, and the set has a bit for the descriptor.
        unsafe {
            (svc_pollfd, svc_max_pollfd) = (self.slots.as_mut_ptr(), self.used as c_int);
            if (fd as usize) < libc::FD_SETSIZE {
                libc::FD_SET(fd, &raw mut svc_fdset);
                svc_maxfd = fd.max(svc_maxfd);
            }
        }
        self.watch(fd);
    }

    fn unlist(&mut self, fd: RawFd) {
        let Some(slot) = self.entries.get_mut(&fd).and_then(|entry| entry.slot.take()) else {
            return;
        };
        self.slots[slot].fd = -1;
        if (fd as usize) < libc::FD_SETSIZE {
            let mut listed = self
                .entries
                .range(..libc::FD_SETSIZE as RawFd)
                .filter(|(_, entry)| entry.slot.is_some());
            // SAFETY: as in `list`.
            unsafe {
                libc::FD_CLR(fd, &raw mut svc_fdset);
                svc_maxfd = listed.next_back().map_or(-1, |(&fd, _)| fd);
            }
        }
        if let Some(epoll) = self.epoll() {
            // A descriptor that the program has closed has left the set by itself.
            let _ = epoll::delete(epoll, &*Borrowed::new(fd));
        }
    }

    fn remove(&mut self, fd: RawFd) -> Option<Entry> {
        self.unlist(fd);
        self.entries.remove(&fd)
    }
}

/// Replaces whatever had the descriptor.
pub fn add(fd: RawFd, member: Member) {
    let mut registry = registry();
    let replaced = registry.remove(fd);
    registry.entries.insert(fd, Entry { member, slot: None });
    registry.list(fd);
    drop(registry);
    drop(replaced);
}

/// Removes the member with `fd` if `wanted` accepts it.
pub fn remove(fd: RawFd, wanted: impl FnOnce(&Member) -> bool) -> Option<Member> {
    let mut registry = registry();
    registry.entries.get(&fd).filter(|entry| wanted(&entry.member))?;
    registry.remove(fd).map(|entry| entry.member)
}

/// Takes a descriptor off the lists while it is not to be read, or puts it back.
pub fn pause(fd: RawFd, paused: bool) {
    if paused { registry().unlist(fd) } else { registry().list(fd) }
}

#[inline]
pub fn find(fd: RawFd) -> Option<Member> {
    registry().entries.get(&fd).map(|entry| entry.member.clone())
}

pub fn members() -> Vec<(RawFd, Member)> {
    registry().entries.iter().map(|(&fd, entry)| (fd, entry.member.clone())).collect()
}

/// This process's epoll set of the transports, whose events carry their descriptors.
pub fn epoll_set() -> io::Result<Arc<OwnedFd>> {
    let mut registry = registry();
    if registry.epoll().is_none() {
        registry.epoll = Some((Process::current(), Arc::new(epoll::create(CreateFlags::CLOEXEC)?)));
        registry
            .entries
            .iter()
            .filter(|(_, entry)| entry.slot.is_some())
            .for_each(|(&fd, _)| registry.watch(fd));
    }
    Ok(registry.epoll.as_ref().expect("just made").1.clone())
}

/// Whether the lock is free, or becomes so at once.
pub fn is_unlocked() -> bool {
    (0..100).any(|_| {
        lock::VALUE.try_lock().is_ok() || {
            std::thread::yield_now();
            false
        }
    })
}

/// The length of `svc_pollfd`, of which the program passes a copy. It never shrinks.
pub fn slots_used() -> usize {
    registry().used
}

/// Whether `svc_pollfd` is null: nothing has been registered, or nothing since `svc_exit`.
pub fn is_void() -> bool {
    let _locked = registry();
    // SAFETY: the lock is held.
    unsafe { svc_pollfd }.is_null()
}

/// Empties the lists, as libtirpc does. Safe in a signal handler: the rest is done under the lock.
pub fn exit() {
    // SAFETY: these are single stores, and the array that they hide stays allocated.
    unsafe { (svc_max_pollfd, svc_pollfd) = (0, std::ptr::null_mut()) };
    EXITS.fetch_add(1, Ordering::SeqCst);
}

#[inline]
pub fn exits() -> usize {
    EXITS.load(Ordering::SeqCst)
}

//! The programs and versions that the process serves, and those that a client handle does.
//!
//! Servers unregister from signal handlers, so their list has no lock: an entry is never freed, only
//! emptied, and filled again by a later registration.

use super::endpoint_even_if_closed;
use crate::abi::{Dispatch, SvcXprt};
use crate::rpcbind::Service;
use crate::runtime::server::plain_calls;
use crate::sys::sanitizer;
use crate::sys::sync::Mutex;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

struct Entry {
    service: Service,
    /// `None` stands for every netid.
    netid: Option<CString>,
    dispatch: AtomicPtr<()>,
    next: *mut Entry,
}

static NEWEST: AtomicPtr<Entry> = AtomicPtr::new(null_mut());

impl Entry {
    fn dispatch(&self) -> Dispatch {
        // SAFETY: the pointer is null or was stored from a `Dispatch`.
        unsafe { std::mem::transmute(self.dispatch.load(Ordering::Acquire)) }
    }
}

fn entries() -> impl Iterator<Item = &'static Entry> {
    // SAFETY: entries are whole before they are listed, and are never freed.
    let follow = |entry: *mut Entry| unsafe { entry.as_ref() };
    std::iter::successors(follow(NEWEST.load(Ordering::Acquire)), move |entry| follow(entry.next))
}

fn entries_of(Service { program, version }: Service) -> impl Iterator<Item = &'static Entry> {
    entries()
        .filter(move |entry| (entry.service.program, entry.service.version) == (program, version))
}

/// As [`register`]. `xprt` is null or live, and passes on the TLS that it requires.
pub unsafe fn register_on(
    xprt: *mut SvcXprt,
    service: Service,
    netid: Option<&CStr>,
    dispatch: Dispatch,
) -> bool {
    if let Ok(endpoint) = endpoint_even_if_closed(xprt) {
        plain_calls::note_service(&endpoint, service);
    }
    register(service, netid, dispatch)
}

/// False if the service already has another routine on that netid.
pub fn register(service: Service, netid: Option<&CStr>, dispatch: Dispatch) -> bool {
    let routine = dispatch.map_or(null_mut(), |routine| routine as *mut ());
    // What the program has prepared for its routine comes before any call of it.
    sanitizer::release(&sanitizer::CALLS);
    let overlapping = entries_of(service)
        .filter(|entry| entry.netid.as_deref().zip(netid).is_none_or(|(known, new)| known == new));
    if let Some(known) = overlapping
        .map(|entry| entry.dispatch.load(Ordering::Acquire))
        .find(|known| !known.is_null())
    {
        return known == routine;
    }
    if let Some(empty) = entries_of(service).find(|entry| entry.netid.as_deref() == netid) {
        empty.dispatch.store(routine, Ordering::Release);
        return true;
    }
    let entry = Box::leak(Box::new(Entry {
        service,
        netid: netid.map(CStr::to_owned),
        dispatch: routine.into(),
        next: null_mut(),
    }));
    let linked = NEWEST.fetch_update(Ordering::AcqRel, Ordering::Acquire, |newest| {
        entry.next = newest;
        Some(&raw mut *entry)
    });
    linked.is_ok()
}

/// False if the service was not registered.
pub fn unregister(service: Service) -> bool {
    let routines =
        entries_of(service).map(|entry| entry.dispatch.swap(null_mut(), Ordering::AcqRel));
    routines.filter(|routine| !routine.is_null()).count() > 0
}

#[inline]
pub fn find(service: Service) -> Dispatch {
    entries_of(service).find_map(Entry::dispatch)
}

/// The lowest and highest version served of `program`.
pub fn versions(program: u32) -> Option<[u32; 2]> {
    let served = || {
        entries()
            .filter(move |entry| entry.service.program == program && entry.dispatch().is_some())
            .map(|entry| entry.service.version)
    };
    Some([served().min()?, served().max()?])
}

/// Those of one client handle, by program and version.
#[derive(Default)]
pub struct Programs(Mutex<BTreeMap<(u32, u32), Dispatch>>);

impl Programs {
    /// No routine unregisters.
    pub fn set(&self, Service { program, version }: Service, dispatch: Dispatch) {
        match dispatch {
            Some(_) => self.0.lock().insert((program, version), dispatch),
            None => self.0.lock().remove(&(program, version)),
        };
    }

    #[inline(never)]
    pub fn find(&self, Service { program, version }: Service) -> Dispatch {
        *self.0.lock().get(&(program, version))?
    }

    pub fn versions(&self, program: u32) -> Option<[u32; 2]> {
        let all = self.0.lock();
        let served = || all.range((program, 0)..=(program, u32::MAX)).map(|(key, _)| key.1);
        Some([served().next()?, served().next_back()?])
    }
}

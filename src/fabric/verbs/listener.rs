//! Accepting connections.

use super::cm::{Event, Id};
use super::domain::Domain;
use super::request::ConnectRequest;
use super::{PORT_TRIES, device, is_port_taken, paths};
use crate::sys::Descriptor;
use crate::sys::socket::Borrowed;
use rdma_sys::rdma_cm_event_type::*;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;

/// A device that a request has come by. It is kept open for the next, and its events are read.
struct Used {
    domain: Arc<Domain>,
    /// A listener on every device is told of the removal of none, so this is bound to that one.
    bound: Option<Id>,
}

impl Used {
    fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.bound.iter().map(Id::descriptor).chain([self.domain.device.events_descriptor()])
    }

    fn is_present(&self) -> bool {
        let is_quiet = |id: &Id| {
            let now = Some(std::time::Instant::now());
            !crate::sys::wait_for(id.descriptor(), libc::POLLIN, now).unwrap_or(false)
        };
        self.domain.device.take_events().is_ok() && self.bound.iter().all(is_quiet)
    }
}

pub struct Listener {
    /// The wildcard has one for each family, since iWARP takes no IPv4 on an IPv6 listener.
    ids: Vec<Id>,
    /// Events that have been read ahead.
    events: VecDeque<Event>,
    used: Vec<Used>,
    /// An epoll set of their descriptors.
    watcher: Descriptor,
}

fn listen_on_all(address: SocketAddr) -> io::Result<Vec<Id>> {
    if address.ip() != Ipv6Addr::UNSPECIFIED {
        return Ok(vec![listen(address)?]);
    }
    let ipv4 = listen((Ipv4Addr::UNSPECIFIED, address.port()).into())?;
    match listen((address.ip(), ipv4.local().port()).into()) {
        Ok(ipv6) => Ok(vec![ipv4, ipv6]),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Err(error),
        // The host may have no IPv6.
        Err(_) => Ok(vec![ipv4]),
    }
}

fn listen(address: SocketAddr) -> io::Result<Id> {
    let mut id = Id::new()?;
    id.bind(address)?;
    if id.device().is_some() {
        device::check_allowed(&id)?;
        paths::check_interface(address.ip())?;
    }
    // The bind has found the port free among those of RDMA.
    id.listen().map(|()| id).map_err(|error| match error.kind() {
        kind @ ErrorKind::AddrInUse => {
            io::Error::new(kind, format!("{error}; iWARP shares its ports with TCP"))
        }
        _ => error,
    })
}

impl Listener {
    /// Port 0 takes any port, and `[::]` serves IPv4 too.
    pub fn bind(mut address: SocketAddr) -> io::Result<Self> {
        address.set_ip(address.ip().to_canonical());
        let mut tries = if address.port() == 0 { 0..PORT_TRIES } else { 0..0 };
        let ids = loop {
            match listen_on_all(address) {
                Err(error) if is_port_taken(&error) && tries.next().is_some() => {}
                ids => break ids?,
            }
        };
        let listener = Self {
            ids,
            events: VecDeque::new(),
            used: Vec::new(),
            watcher: Descriptor::new(epoll::create(CreateFlags::CLOEXEC)?)?,
        };
        for id in &listener.ids {
            id.channel().take_moved();
            listener.watch(id.descriptor())?;
        }
        Ok(listener)
    }

    fn watch(&self, fd: RawFd) -> io::Result<()> {
        Ok(epoll::add(
            &*self.watcher.get()?,
            &*Borrowed::new(fd),
            EventData::new_u64(0),
            EventFlags::IN,
        )?)
    }

    /// False if the program has closed a descriptor of it.
    pub fn is_intact(&self) -> bool {
        self.watcher.is_intact() && self.ids.iter().all(|id| id.channel().check().is_ok())
    }

    pub fn port(&self) -> u16 {
        self.ids[0].local().port()
    }

    /// Readable when [`next`](Self::next) has work.
    pub fn descriptor(&self) -> RawFd {
        self.watcher.number()
    }

    /// After an error it takes no more requests, and is to be replaced.
    pub fn next(&mut self) -> io::Result<Option<ConnectRequest>> {
        let watcher = self.watcher.get()?;
        for gone in self.used.extract_if(.., |used| !used.is_present()) {
            gone.descriptors().for_each(|fd| _ = epoll::delete(&*watcher, &*Borrowed::new(fd)));
        }
        while let Some(event) = self.next_event()? {
            let cause = match (event.kind, event.connection) {
                (_, Some(id)) => {
                    let domain =
                        paths::check_interface(id.local().ip()).and_then(|()| self.domain(&id));
                    return Ok(Some(ConnectRequest::new(id, domain, event.parameters)));
                }
                (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => "its device was removed",
                (RDMA_CM_EVENT_ADDR_CHANGE, _) => "its interface has moved to another port",
                _ => continue,
            };
            return Err(io::Error::new(ErrorKind::NotFound, cause));
        }
        Ok(None)
    }

    fn next_event(&mut self) -> io::Result<Option<Event>> {
        for id in &self.ids {
            // The kernel is not safe against the end of a channel whose requests are queued on
            // another, so those are all taken at once.
            while (self.events.is_empty() || id.channel().has_former_files())
                && let Some(event) = id.next_event()?
            {
                self.events.push_back(event);
            }
            if id.channel().take_moved() {
                self.watch(id.descriptor())?;
            }
        }
        Ok(self.events.pop_front())
    }

    fn domain(&mut self, request: &Id) -> io::Result<Arc<Domain>> {
        let domain = Domain::shared(request)?;
        if !self.used.iter().any(|used| Arc::ptr_eq(&used.domain, &domain)) {
            let mut used = Used { domain: domain.clone(), bound: None };
            if self.ids[0].device().is_none() {
                let mut local = request.local();
                local.set_port(0);
                local.set_ip(local.ip().to_canonical());
                used.bound.insert(Id::new()?).bind(local)?;
            }
            let watched = used.descriptors().try_for_each(|fd| self.watch(fd));
            self.used.push(used);
            watched?;
        }
        Ok(domain)
    }
}

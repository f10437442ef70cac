//! Accepting connections.

use super::cm::{ConnectionParameters, Id};
use super::domain::Domain;
use super::link::VerbsLink;
use super::status;
use crate::fabric::Link;
use crate::log;
use crate::sys::check;
use crate::wire::private_data::write_refusal;
use rdma_sys::*;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

const BACKLOG: libc::c_int = 1024;

pub struct Listener {
    id: Id,
    /// An epoll set of the event channel, which is replaced if the process changes its user.
    watcher: OwnedFd,
}

impl Listener {
    /// Port 0 takes any port, and `[::]` serves IPv4 too.
    pub fn bind(mut address: SocketAddr) -> io::Result<Self> {
        address.set_ip(address.ip().to_canonical());
        let mut id = Id::new()?;
        if let Err(error) = id.bind(address) {
            if address.ip() != Ipv6Addr::UNSPECIFIED || error.kind() == io::ErrorKind::AddrInUse {
                return Err(error);
            }
            // The host may have no IPv6.
            id = Id::new()?;
            id.bind((Ipv4Addr::UNSPECIFIED, address.port()).into())?;
        }
        // SAFETY: the identifier is live, and the new descriptor is nobody else's.
        let watcher = unsafe {
            status(
                format_args!("cannot listen for RDMA at {address}"),
                rdma_listen(id.raw(), BACKLOG),
            )?;
            OwnedFd::from_raw_fd(check(libc::epoll_create1(libc::EPOLL_CLOEXEC))?)
        };
        let listener = Self { id, watcher };
        listener.watch(libc::EPOLL_CTL_ADD)?;
        Ok(listener)
    }

    fn watch(&self, change: libc::c_int) -> io::Result<()> {
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
        // SAFETY: the event is valid for the call.
        check(unsafe {
            libc::epoll_ctl(self.descriptor(), change, self.id.descriptor(), &mut event)
        })
        .map(drop)
    }

    pub fn port(&self) -> u16 {
        self.id.local().port()
    }

    /// Readable when [`next`](Self::next) has work.
    pub fn descriptor(&self) -> RawFd {
        self.watcher.as_raw_fd()
    }

    pub fn next(&mut self) -> Option<Request> {
        let mut reopened = false;
        loop {
            match self.id.next_event() {
                Ok(event) => {
                    let event = event?;
                    if let Some(id) = event.connection {
                        return Some(Request { id: Some(id), parameters: event.parameters });
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !reopened => {
                    reopened = true;
                    let moved = self.watch(libc::EPOLL_CTL_DEL).and_then(|()| self.id.reopen());
                    if let Err(error) = moved.and_then(|()| self.watch(libc::EPOLL_CTL_ADD)) {
                        log::error!("no longer listening for RDMA: {error}");
                        return None;
                    }
                }
                Err(error) => {
                    log::error!("{error}");
                    return None;
                }
            }
        }
    }
}

/// A peer's wish to connect. Dropping it refuses.
pub struct Request {
    /// Taken by `accept`.
    id: Option<Id>,
    parameters: ConnectionParameters,
}

impl Request {
    fn id(&self) -> &Id {
        self.id.as_ref().expect("accepting consumes the request")
    }

    /// It may be followed by zeros that the peer did not send.
    pub fn private_data(&self) -> &[u8] {
        &self.parameters.private_data
    }

    pub fn peer(&self) -> SocketAddr {
        self.id().peer()
    }

    pub fn local(&self) -> SocketAddr {
        self.id().local()
    }

    pub fn accept(mut self, private_data: &[u8]) -> io::Result<Box<dyn Link>> {
        let id = self.id.take().expect("as above");
        let link = match Domain::shared(&id) {
            Ok(domain) => VerbsLink::new(id, domain, true),
            Err(error) => Err((id, error)),
        };
        let link = link.map_err(|(id, error)| {
            refuse(&id, &write_refusal(&error.to_string()));
            error
        })?;
        let mut parameters = link.parameters(private_data)?;
        (parameters.responder_resources, parameters.initiator_depth) =
            link.start(&self.parameters)?;
        // SAFETY: the identifier and the private data are live.
        let result = unsafe { rdma_accept(link.id().raw(), &mut parameters) };
        status("cannot accept an RDMA connection", result)?;
        Ok(link)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(id) = self.id.as_ref().filter(|id| !id.is_inherited()) {
            refuse(id, &[]);
        }
    }
}

fn refuse(id: &Id, private_data: &[u8]) {
    // SAFETY: the identifier is live, and the data is at least as long as stated.
    unsafe { rdma_reject(id.raw(), private_data.as_ptr().cast(), private_data.len() as u8) };
}

//! Making a connection, a step at a time.

use super::cm::{Event, Id};
use super::domain::Domain;
use super::link::VerbsLink;
use super::{device, status};
use crate::config::config;
use crate::fabric::Link;
use crate::log;
use crate::wire::private_data::read_refusal;
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;
use socket2::SockAddr;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::RawFd;
use std::ptr::null_mut;

const RESOLVE_MILLISECONDS: libc::c_int = 4000;

enum Stage {
    Resolving(Id),
    Connecting(Box<VerbsLink>),
    Ended,
}

pub struct Connector {
    stage: Stage,
    peer: SocketAddr,
    private_data: Vec<u8>,
}

/// A link, and the private data of its peer.
type Connected = (Box<dyn Link>, Vec<u8>);

impl Connector {
    pub fn start(mut peer: SocketAddr, private_data: &[u8]) -> io::Result<Self> {
        peer.set_ip(peer.ip().to_canonical());
        let id = match &config().device {
            Some(name) => bound_to_device(name, peer)?,
            None => Id::new()?,
        };
        let address = SockAddr::from(peer);
        // SAFETY: the identifier is live, and the address is only read.
        status(format_args!("no RDMA route to {}", peer.ip()), unsafe {
            rdma_resolve_addr(
                id.raw(),
                null_mut(),
                address.as_ptr() as *mut _,
                RESOLVE_MILLISECONDS,
            )
        })?;
        Ok(Self { stage: Stage::Resolving(id), peer, private_data: private_data.to_vec() })
    }

    fn id(&self) -> Option<&Id> {
        match &self.stage {
            Stage::Resolving(id) => Some(id),
            Stage::Connecting(link) => Some(link.id()),
            Stage::Ended => None,
        }
    }

    /// Readable when [`advance`](Self::advance) has work. It becomes one of the link's, and is
    /// closed when `advance` fails.
    pub fn descriptor(&self) -> RawFd {
        self.id().map_or(-1, Id::descriptor)
    }

    /// Returns the link once it is made, and until then `None`.
    pub fn advance(&mut self) -> io::Result<Option<Connected>> {
        while let Some(event) = self.id().ok_or(ErrorKind::NotConnected)?.next_event()? {
            if let Some(connected) = self.handle(event)? {
                return Ok(Some(connected));
            }
        }
        Ok(None)
    }

    fn handle(&mut self, event: Event) -> io::Result<Option<Connected>> {
        let attempt = format!("cannot connect to {} by RDMA", self.peer);
        self.stage = match (std::mem::replace(&mut self.stage, Stage::Ended), event.kind) {
            (Stage::Resolving(id), RDMA_CM_EVENT_ADDR_RESOLVED) => {
                // SAFETY: the identifier is live.
                status(attempt, unsafe { rdma_resolve_route(id.raw(), RESOLVE_MILLISECONDS) })?;
                Stage::Resolving(id)
            }
            (Stage::Resolving(id), RDMA_CM_EVENT_ROUTE_RESOLVED) => {
                let domain = Domain::for_exposing(&id)?;
                let link = VerbsLink::new(id, domain, false).map_err(|(_, error)| error)?;
                let mut parameters = link.parameters(&self.private_data)?;
                // SAFETY: the identifier and the private data are live.
                status(attempt, unsafe { rdma_connect(link.id().raw(), &mut parameters) })?;
                Stage::Connecting(link)
            }
            (Stage::Connecting(link), RDMA_CM_EVENT_CONNECT_RESPONSE) => {
                link.start(&event.parameters)?;
                // SAFETY: the identifier is live.
                status(attempt, unsafe { rdma_establish(link.id().raw()) })?;
                return Ok(Some((link, event.parameters.private_data)));
            }
            // On iWARP the kernel has started the queue pair.
            (Stage::Connecting(link), RDMA_CM_EVENT_ESTABLISHED) => {
                return Ok(Some((link, event.parameters.private_data)));
            }
            _ => return Err(failure(&event, self.peer)),
        };
        Ok(None)
    }
}

fn failure(event: &Event, peer: SocketAddr) -> io::Error {
    /// The InfiniBand connection manager's reason when nobody listens.
    const INVALID_SERVICE_ID: libc::c_int = 8;
    let (kind, cause) = match event.kind {
        RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR => {
            (ErrorKind::HostUnreachable, format!("no RDMA route to {}", peer.ip()))
        }
        RDMA_CM_EVENT_REJECTED if event.status == INVALID_SERVICE_ID => {
            (ErrorKind::ConnectionRefused, format!("nothing listens for RDMA at {peer}"))
        }
        RDMA_CM_EVENT_REJECTED => {
            let why = read_refusal(&event.parameters.private_data)
                .map(|why| format!(": {}", log::printable(&why)));
            let cause = format!("{peer} refused the RDMA connection{}", why.unwrap_or_default());
            (ErrorKind::ConnectionRefused, cause)
        }
        RDMA_CM_EVENT_DEVICE_REMOVAL => (ErrorKind::NotFound, "the RDMA device was removed".into()),
        _ => (ErrorKind::HostUnreachable, format!("{peer} does not answer by RDMA")),
    };
    io::Error::new(kind, cause)
}

/// An identifier bound to an address of the named device: the one that IP routing would use for
/// `peer` if that is on it, else the first.
fn bound_to_device(name: &str, peer: SocketAddr) -> io::Result<Id> {
    let mut addresses = local_addresses()?;
    let scope = |address: &SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (4, ip.is_loopback(), ip.is_link_local()),
        IpAddr::V6(ip) => (6, ip.is_loopback(), ip.is_unicast_link_local()),
    };
    addresses.retain(|own| scope(own) == scope(&peer));
    // Connecting a datagram socket only consults the routing table.
    let routed = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })
        .and_then(|socket| socket.connect(peer).and_then(|()| socket.local_addr()));
    addresses.sort_by_key(|own| !routed.as_ref().is_ok_and(|routed| routed.ip() == own.ip()));
    for address in addresses {
        let id = Id::new()?;
        if id.bind(address).is_ok()
            && id.device().is_some_and(|device| device::name(device) == name)
        {
            return Ok(id);
        }
    }
    let cause =
        format!("no RDMA device {name} (RDMARPC_DEVICE) has an address to reach {}", peer.ip());
    Err(io::Error::new(ErrorKind::NotFound, cause))
}

fn local_addresses() -> io::Result<Vec<SocketAddr>> {
    let mut list = null_mut();
    // SAFETY: the list is read before it is freed, and each address as long as its family says.
    unsafe {
        crate::sys::check(libc::getifaddrs(&mut list))?;
        let entries = std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref());
        let addresses = entries.filter_map(|entry| {
            let len = match entry.ifa_addr.as_ref()?.sa_family.into() {
                libc::AF_INET => size_of::<libc::sockaddr_in>(),
                libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
                _ => return None,
            };
            let bytes = std::slice::from_raw_parts(entry.ifa_addr.cast(), len);
            crate::sys::socket::address_from(bytes)?.as_socket()
        });
        let addresses = addresses.collect();
        libc::freeifaddrs(list);
        Ok(addresses)
    }
}

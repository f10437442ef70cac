//! Connecting along one path, a step at a time.

use super::cm::{Event, Id};
use super::domain::Domain;
use super::link::VerbsLink;
use super::paths::Path;
use super::{PORT_TRIES, is_port_taken};
use crate::abi::rdma::ConnParam;
use crate::log;
use crate::wire::private_data::read_refusal;
use rdma_sys::rdma_cm_event_type::*;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::RawFd;

enum Stage {
    Resolving(Id),
    Connecting(Box<VerbsLink>),
    Ended,
}

pub struct Attempt {
    stage: Stage,
    pub path: Path,
    ports_tried: u32,
}

/// A link, and the private data of its peer.
pub type Connected = (Box<VerbsLink>, Vec<u8>);

/// `None` if the path's source is on no device that may be used.
fn resolve(path: Path) -> io::Result<Option<Id>> {
    let mut id = Id::new()?;
    if let Some(source) = path.source
        && id.bind(source).and_then(|()| super::device::check_allowed(&id)).is_err()
    {
        return Ok(None);
    }
    id.resolve_address(path.peer).map(|()| Some(id))
}

impl Attempt {
    /// `None` if the path's source is on no device that may be used.
    pub fn start(path: Path) -> io::Result<Option<Self>> {
        Ok(resolve(path)?.map(|id| Self { stage: Stage::Resolving(id), path, ports_tried: 0 }))
    }

    fn id(&self) -> Option<&Id> {
        match &self.stage {
            Stage::Resolving(id) => Some(id),
            Stage::Connecting(link) => Some(link.id()),
            Stage::Ended => None,
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.id().map_or(-1, Id::descriptor)
    }

    /// Returns the link once it is made, and until then `None`.
    pub fn advance(&mut self, private_data: &[u8]) -> io::Result<Option<Connected>> {
        while let Some(event) = self.id().ok_or(ErrorKind::NotConnected)?.next_event()? {
            match self.handle(event, private_data) {
                Ok(None) => {}
                Err(error) if is_port_taken(&error) && self.ports_tried < PORT_TRIES => {
                    self.ports_tried += 1;
                    self.stage = Stage::Resolving(resolve(self.path)?.ok_or(error)?);
                }
                done => return done,
            }
        }
        Ok(None)
    }

    fn handle(&mut self, event: Event, private_data: &[u8]) -> io::Result<Option<Connected>> {
        let attempt = &format!("cannot connect to {} by RDMA", self.path.peer);
        self.stage = match (std::mem::replace(&mut self.stage, Stage::Ended), event.kind) {
            (Stage::Resolving(id), RDMA_CM_EVENT_ADDR_RESOLVED) => {
                id.resolve_route(attempt)?;
                Stage::Resolving(id)
            }
            (Stage::Resolving(mut id), RDMA_CM_EVENT_ROUTE_RESOLVED) => {
                id.query()?;
                let domain = Domain::for_exposing(&id)?;
                let link = VerbsLink::new(id, domain, false).map_err(|(_, error)| error)?;
                link.id().connect(attempt, link.parameters(private_data)?)?;
                Stage::Connecting(link)
            }
            (Stage::Connecting(link), RDMA_CM_EVENT_CONNECT_RESPONSE) => {
                link.start(&event.parameters)?;
                link.id().accept(attempt, ConnParam::default())?;
                return Ok(Some((link, event.parameters.private_data)));
            }
            // On iWARP the kernel has started the queue pair.
            (Stage::Connecting(link), RDMA_CM_EVENT_ESTABLISHED) => {
                return Ok(Some((link, event.parameters.private_data)));
            }
            _ => return Err(failure(&event, self.path.peer)),
        };
        Ok(None)
    }
}

fn failure(event: &Event, peer: SocketAddr) -> io::Error {
    /// The InfiniBand connection manager's reason when nobody listens.
    const INVALID_SERVICE_ID: i32 = 8;
    let refusal = read_refusal(&event.parameters.private_data);
    let (kind, cause) = match (event.kind, event.status) {
        (RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR, _) => {
            (ErrorKind::HostUnreachable, format!("no RDMA route to {}", peer.ip()))
        }
        (RDMA_CM_EVENT_CONNECT_ERROR, status) if -status == libc::EADDRINUSE => {
            (ErrorKind::AddrInUse, format!("no port is free for an RDMA connection to {peer}"))
        }
        (RDMA_CM_EVENT_REJECTED, INVALID_SERVICE_ID) => {
            (ErrorKind::ConnectionRefused, format!("nothing listens for RDMA at {peer}"))
        }
        // iWARP says the same of a closed port and of a rejection, which we always give a reason.
        (RDMA_CM_EVENT_REJECTED, status) if -status == libc::ECONNREFUSED && refusal.is_none() => {
            (ErrorKind::ConnectionRefused, format!("nothing listens for RDMA at {peer}"))
        }
        (RDMA_CM_EVENT_REJECTED, _) => {
            let why = refusal.filter(|why| !why.is_empty());
            let why = why.map(|why| format!(": {}", log::printable(&why)));
            let cause = format!("{peer} refused the RDMA connection{}", why.unwrap_or_default());
            (ErrorKind::ConnectionRefused, cause)
        }
        (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => {
            (ErrorKind::NotFound, "the RDMA device was removed".into())
        }
        _ => (ErrorKind::HostUnreachable, format!("{peer} does not answer by RDMA")),
    };
    io::Error::new(kind, cause)
}

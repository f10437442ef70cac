//! Connecting along one path, a step at a time.

use super::cm::{Event, Id};
use super::domain::Domain;
use super::link::VerbsLink;
use super::paths::Path;
use super::reach::Reach;
use super::{PORT_TRIES, is_port_taken};
use crate::abi::rdma::ConnParam;
use crate::fabric::Link;
use crate::log;
use crate::sys::Time;
use crate::wire::control::Token;
use crate::wire::private_data::read_refusal;
use rdma_sys::rdma_cm_event_type::*;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

/// How often the stages that no event ends are looked at.
const TICK: Duration = Duration::from_millis(10);

enum Stage {
    Resolving(Id),
    /// siw connects in a call that waits, even for minutes. This first shows that it will not.
    Reaching(Id, Reach),
    Connecting(Box<VerbsLink>),
    /// siw misses what arrives while it is accepting, until more does. So an iWARP link is probed
    /// until it answers.
    Confirming(Connected),
    Ended,
}

pub struct Attempt {
    stage: Stage,
    pub path: Path,
    /// It has reached an rdmarpc server, which would not have it.
    pub is_refused: bool,
    ports_tried: u32,
    next_tick: Time,
    /// That of the latest route.
    domain: Option<Arc<Domain>>,
    /// Any that has become a connection stays open until the link is made, by when siw has accepted it.
    reached: Vec<Reach>,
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
        Ok(resolve(path)?.map(|id| Self {
            stage: Stage::Resolving(id),
            path,
            is_refused: false,
            ports_tried: 0,
            next_tick: Time::ZERO,
            domain: None,
            reached: Vec::new(),
        }))
    }

    /// Readable when [`advance`](Self::advance) has work, unless its [timer](Self::timer) is first.
    pub fn descriptor(&self) -> RawFd {
        match &self.stage {
            Stage::Resolving(id) | Stage::Reaching(id, _) => id.descriptor(),
            Stage::Connecting(link) => link.id().descriptor(),
            Stage::Confirming((link, _)) => link.descriptors()[0],
            Stage::Ended => -1,
        }
    }

    pub fn timer(&self) -> Option<Time> {
        matches!(self.stage, Stage::Reaching(..) | Stage::Confirming(_)).then_some(self.next_tick)
    }

    /// Returns the link once it is made, and until then `None`.
    pub fn advance(&mut self, token: Option<Token>) -> io::Result<Option<Connected>> {
        loop {
            match self.step(token) {
                Ok(Continue(())) => {}
                Ok(Break(connected)) => return Ok(connected),
                Err(error) if is_port_taken(&error) && self.ports_tried < PORT_TRIES => {
                    self.ports_tried += 1;
                    self.stage = Stage::Resolving(resolve(self.path)?.ok_or(error)?);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Whether the timer has run out, which starts it again.
    fn tick(&mut self) -> bool {
        let now = Time::now();
        let is_due = self.next_tick <= now;
        self.next_tick = if is_due { now + TICK } else { self.next_tick };
        is_due
    }

    fn step(&mut self, token: Option<Token>) -> io::Result<ControlFlow<Option<Connected>>> {
        let peer = self.path.peer;
        let attempt = &format!("cannot connect to {peer} by RDMA");
        let unreached = |error| unreached(error, peer);
        let event = match &self.stage {
            Stage::Resolving(id) | Stage::Reaching(id, _) => id.next_event()?,
            Stage::Connecting(link) => link.id().next_event()?,
            Stage::Confirming(_) | Stage::Ended => None,
        };
        let stage = std::mem::replace(&mut self.stage, Stage::Ended);
        self.stage = match (stage, event.as_ref().map(|event| (event.kind, event))) {
            (Stage::Resolving(id), Some((RDMA_CM_EVENT_ADDR_RESOLVED, _))) => {
                id.resolve_route(attempt)?;
                Stage::Resolving(id)
            }
            (Stage::Resolving(mut id), Some((RDMA_CM_EVENT_ROUTE_RESOLVED, _))) => {
                id.query()?;
                match self.domain.insert(Domain::for_exposing(&id)?).device.is_siw() {
                    true => Stage::Reaching(id, Reach::start(peer).map_err(unreached)?),
                    false => self.connect(id, attempt, token)?,
                }
            }
            (Stage::Reaching(id, reach), None) if reach.has_answer().map_err(unreached)? => {
                self.reached.extend(Some(reach).filter(Reach::is_connected));
                self.connect(id, attempt, token).map_err(|error| match error.kind() {
                    ErrorKind::ConnectionRefused => nothing_listens(peer),
                    _ => error,
                })?
            }
            (Stage::Connecting(link), Some((RDMA_CM_EVENT_CONNECT_RESPONSE, event))) => {
                link.start(&event.parameters)?;
                link.id().accept(attempt, ConnParam::default(), Default::default())?;
                return Ok(Break(Some((link, event.parameters.private_data.clone()))));
            }
            // On iWARP the kernel has started the queue pair.
            (Stage::Connecting(mut link), Some((RDMA_CM_EVENT_ESTABLISHED, event))) => {
                link.choose_probe(&event.parameters)?;
                self.next_tick = Time::ZERO;
                Stage::Confirming((link, event.parameters.private_data.clone()))
            }
            (Stage::Confirming(mut connected), _) => {
                if connected.0.has_answered(self.tick())? {
                    return Ok(Break(Some(connected)));
                }
                self.stage = Stage::Confirming(connected);
                return Ok(Break(None));
            }
            (_, Some((_, event))) => {
                self.is_refused = read_refusal(&event.parameters.private_data).is_some();
                return Err(failure(event, peer));
            }
            (stage, None) => {
                self.stage = stage;
                self.tick();
                return Ok(Break(None));
            }
        };
        Ok(Continue(()))
    }

    fn connect(&mut self, id: Id, attempt: &str, token: Option<Token>) -> io::Result<Stage> {
        let domain = self.domain.clone().expect("the route has been resolved");
        VerbsLink::connect(id, domain, token, attempt).map(Stage::Connecting)
    }
}

impl Drop for Attempt {
    /// iWARP cannot withdraw a request, and the kernel waits for its answer instead.
    fn drop(&mut self) {
        if let Stage::Connecting(link) = std::mem::replace(&mut self.stage, Stage::Ended)
            && self.domain.iter().any(|domain| domain.device.iwarp)
            && !link.id().is_inherited()
        {
            let held = (link, std::mem::take(&mut self.reached));
            let _ = crate::sys::thread::spawn("rdmarpc-connect", || drop(held));
        }
    }
}

fn nothing_listens(peer: SocketAddr) -> io::Error {
    io::Error::new(ErrorKind::ConnectionRefused, format!("nothing listens for RDMA at {peer}"))
}

fn unreached(error: io::Error, peer: SocketAddr) -> io::Error {
    match error.kind() {
        ErrorKind::ConnectionRefused => nothing_listens(peer),
        _ => super::explain(format_args!("{peer} does not answer by RDMA"), error),
    }
}

/// `status` is a negative errno, or the reason in InfiniBand's REJ message.
fn reject_reason(status: i32) -> String {
    let name = match status {
        errno if errno < 0 => return io::Error::from_raw_os_error(-errno).to_string(),
        1 => "no queue pair available",
        3 => "no resources",
        4 => "timeout",
        5 => "unsupported request",
        9 => "invalid transport type",
        10 => "stale connection",
        12 => "invalid GID",
        13 => "invalid LID",
        14 => "invalid service level",
        15 => "invalid traffic class",
        16 => "invalid hop limit",
        17 => "invalid packet rate",
        26 => "invalid path MTU",
        27 => "insufficient responder resources",
        28 => "consumer reject",
        _ => return format!("reject reason {status}"),
    };
    format!("{name} (reject reason {status})")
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
        (RDMA_CM_EVENT_REJECTED, INVALID_SERVICE_ID) => return nothing_listens(peer),
        // iWARP says the same of a closed port and of a rejection, which we always give a reason.
        (RDMA_CM_EVENT_REJECTED, status) if -status == libc::ECONNREFUSED && refusal.is_none() => {
            return nothing_listens(peer);
        }
        (RDMA_CM_EVENT_REJECTED, status) => {
            let why = match refusal {
                Some(why) => (!why.is_empty()).then(|| format!(": {}", log::printable(&why))),
                None => Some(format!(": {}", reject_reason(status))),
            };
            let cause = format!("{peer} refused the RDMA connection{}", why.unwrap_or_default());
            (ErrorKind::ConnectionRefused, cause)
        }
        (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => {
            (ErrorKind::NotFound, "the RDMA device was removed".into())
        }
        (_, status) if status == 0 || -status == libc::ETIMEDOUT => {
            (ErrorKind::HostUnreachable, format!("{peer} does not answer by RDMA"))
        }
        (_, status) => {
            let cause = format!("{peer} does not answer by RDMA: {}", reject_reason(status));
            (ErrorKind::HostUnreachable, cause)
        }
    };
    io::Error::new(kind, cause)
}

//! The client's side of moving a connection from TCP to a fabric. Nothing here blocks.

use crate::config::{Transport, config};
use crate::fabric::{Link, shm, verbs};
use crate::transport::rpcrdma::{self, Requester, Terms};
use crate::transport::upgrade::Ends;
use crate::wire::Writer;
use crate::wire::control::{LinkId, Offer, Request};
use crate::wire::rpc::Xid;
use crate::{log, stats, sys};
use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

/// A connection that makes no more calls than this never pays for an upgrade.
const FREE_CALLS: u32 = 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The pause before another try doubles from the first of these to the second.
const PAUSE: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(60)];
/// The reasons of a connection before its upgrade, and during it.
pub const UNDECIDED: [&str; 2] = ["too few calls for an upgrade", "the upgrade is not finished"];

enum Connector {
    Shm(Box<shm::Connector>),
    Verbs(Box<verbs::Connector>),
}

enum Phase {
    /// Counting calls.
    Young(u32),
    Asked {
        xid: Xid,
        fabric: Transport,
    },
    Connecting {
        connector: Connector,
        fabric: Transport,
        offer: Offer,
        deadline: Instant,
    },
    Linked(Transport),
    /// On TCP, for good or until then.
    Settled(Option<Instant>),
}

pub struct Upgrade {
    fd: RawFd,
    pub ends: Ends,
    phase: Phase,
    /// Why each fabric that has been tried is not in use.
    reasons: Vec<String>,
    /// The reasons of the last try, during another.
    earlier: Vec<String>,
    /// Whether one of those reasons may pass.
    hopeful: bool,
    pause: Duration,
    linked_at: Option<Instant>,
    /// A control call that the carrier is to send.
    pub request: Option<Writer>,
    pub row: stats::Row,
}

impl Upgrade {
    pub fn new(fd: RawFd) -> Self {
        let (ends, reasons, earlier, hopeful, linked_at, request) = Default::default();
        Self {
            fd,
            ends,
            phase: Phase::Young(0),
            reasons,
            earlier,
            hopeful,
            pause: PAUSE[0],
            linked_at,
            request,
            row: stats::Row::default(),
        }
    }

    /// A call is about to be made, and there is no link.
    pub fn note_call(&mut self) {
        let named = config().transport.is_some();
        match &mut self.phase {
            Phase::Young(calls) if !named && *calls < FREE_CALLS => *calls += 1,
            // Then this is the stream of a tunnel, which has been joined.
            Phase::Young(_) if config().transport == Some(Transport::Rsocket) => {
                self.phase = Phase::Linked(Transport::Rsocket);
                self.describe();
            }
            Phase::Young(_) => self.begin(),
            Phase::Settled(_) if named && config().transport != Some(Transport::Tcp) => {
                self.begin()
            }
            Phase::Settled(Some(retry)) if *retry <= Instant::now() => self.begin(),
            _ => {}
        }
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.phase, Phase::Asked { .. } | Phase::Connecting { .. })
    }

    fn begin(&mut self) {
        self.earlier = std::mem::take(&mut self.reasons);
        (self.ends, self.hopeful) = (Ends::of(self.fd), false);
        self.ask_for(Transport::Shm);
        self.describe();
    }

    fn ask_for(&mut self, fabric: Transport) {
        if let Err(reason) = self.ends.allow(fabric) {
            return self.give_up(fabric, reason);
        }
        let xid = Xid(u32::from_ne_bytes(sys::random()));
        let request =
            Request::Upgrade { shm: fabric == Transport::Shm, rdma: fabric == Transport::Rdma };
        self.request = Some(request.write(xid));
        self.phase = Phase::Asked { xid, fabric };
    }

    fn give_up(&mut self, fabric: Transport, reason: String) {
        if config().transport.is_none_or(|named| named == fabric) {
            self.reasons.push(format!("no {fabric}: {reason}"));
        }
        match fabric {
            Transport::Shm => self.ask_for(Transport::Rdma),
            _ => self.settle(),
        }
    }

    fn settle(&mut self) {
        self.phase = Phase::Settled(self.hopeful.then(|| Instant::now() + self.pause));
        self.pause = PAUSE[1].min(self.pause * 2);
        self.report();
    }

    /// Whether a reply on the stream is the server's answer to us.
    #[inline]
    pub fn awaits(&self, reply: Xid) -> bool {
        matches!(self.phase, Phase::Asked { xid, .. } if xid == reply)
    }

    pub fn take_answer(&mut self, reply: &[u8]) {
        let Phase::Asked { fabric, .. } = self.phase else { return };
        let Ok(Some(offer)) = Offer::read(reply) else {
            self.reasons = vec!["the server does not run rdmarpc".into()];
            return self.settle();
        };
        let started = match (fabric, &offer.shm, &offer.rdma, self.ends.peer) {
            (Transport::Shm, Ok(name), ..) => {
                shm::Connector::start(name, offer.token).map(Box::new).map(Connector::Shm)
            }
            (Transport::Rdma, _, Ok(port), Some(mut peer)) => {
                peer.set_port(*port);
                verbs::Connector::start(peer, rpcrdma::private_data(Some(offer.token)).bytes())
                    .map(Box::new)
                    .map(Connector::Verbs)
            }
            (Transport::Shm, Err(reason), ..) | (_, _, Err(reason), _) => {
                Err(io::Error::other(format!("at the server, {}", log::printable(reason))))
            }
            _ => unreachable!("RDMA is asked for only with a peer's address"),
        };
        match started {
            Ok(connector) => {
                self.phase = Phase::Connecting {
                    connector,
                    fabric,
                    offer,
                    deadline: Instant::now() + CONNECT_TIMEOUT,
                }
            }
            Err(error) => {
                // A path that has worked may come back.
                self.hopeful |= self.linked_at.is_some();
                self.give_up(fabric, error.to_string());
            }
        }
    }

    /// What a connection attempt waits on, and until when.
    pub fn interest(&self) -> Option<(RawFd, Instant)> {
        let Phase::Connecting { connector, deadline, .. } = &self.phase else { return None };
        let fd = match connector {
            Connector::Shm(connector) => connector.descriptor(),
            Connector::Verbs(connector) => connector.descriptor(),
        };
        Some((fd, *deadline))
    }

    /// Takes a connection attempt on, and returns the link once it is made.
    pub fn advance(&mut self) -> Option<(Requester, LinkId)> {
        let Phase::Connecting { connector, fabric, offer, deadline } = &mut self.phase else {
            return None;
        };
        let link: io::Result<Option<Box<dyn Link>>> = match connector {
            Connector::Shm(connector) => connector.advance(),
            Connector::Verbs(connector) => {
                connector.advance().map(|made| made.map(|(link, _)| link))
            }
        };
        let fabric = *fabric;
        let reason = match link {
            Ok(Some(link)) => {
                let made = (
                    Requester::new(
                        link,
                        Terms {
                            first_credits: offer.credits as usize,
                            ..Terms::extended(offer.largest_chunk as usize)
                        },
                    ),
                    offer.link,
                );
                (self.phase, self.linked_at) = (Phase::Linked(fabric), Some(Instant::now()));
                stats::UPGRADES.add(1);
                self.report();
                return Some(made);
            }
            Ok(None) if Instant::now() < *deadline => return None,
            Ok(None) => "the connection attempt timed out".into(),
            Err(error) => error.to_string(),
        };
        self.hopeful = true;
        self.give_up(fabric, reason);
        None
    }

    pub fn link_failed(&mut self, error: &io::Error) {
        stats::FAILOVERS.add(1);
        if self.linked_at.is_some_and(|since| since.elapsed() > PAUSE[1]) {
            self.pause = PAUSE[0];
        }
        (self.reasons, self.hopeful) =
            (vec![format!("{} failed: {error}", self.transport())], true);
        self.settle();
    }

    pub fn transport(&self) -> Transport {
        if let Phase::Linked(fabric) = self.phase { fabric } else { Transport::Tcp }
    }

    pub fn reason(&self) -> String {
        match (&self.phase, config().transport) {
            (_, Some(named)) if named == self.transport() => format!("RDMARPC_TRANSPORT={named}"),
            (Phase::Young(_), _) => UNDECIDED[0].into(),
            (Phase::Asked { .. } | Phase::Connecting { .. }, _) => match self.earlier.is_empty() {
                true => UNDECIDED[1].into(),
                false => format!("trying again; {}", self.earlier.join("; ")),
            },
            (Phase::Linked(Transport::Shm), _) => "the server is on this host".into(),
            (Phase::Linked(_), _) => "both hosts have RDMA".into(),
            (Phase::Settled(_), _) => self.reasons.join("; "),
        }
    }

    /// Not before `begin`, so that a short connection pays nothing for it.
    fn describe(&mut self) {
        self.row.describe("client", &self.ends.peer_name(), self.transport(), self.reason());
    }

    fn report(&mut self) {
        if self.row.is_described() {
            self.describe();
        }
        log::info!("client of {}: {} ({})", self.ends.peer_name(), self.transport(), self.reason());
    }

    /// Gives its line in the log to a connection that ends before it has had one.
    pub fn report_last(&mut self) {
        if log::enabled(log::Level::Info)
            && (self.is_under_way() || matches!(self.phase, Phase::Young(_)))
        {
            self.ends = Ends::of(self.fd);
            self.report();
        }
    }
}

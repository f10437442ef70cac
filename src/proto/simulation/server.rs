//! The runtime's part at the server: performing the session's actions, and bringing it events.
//!
//! A stock server and one of another version are the same session, behind a filter that leaves
//! out what they would not say, and fails at what they must not be sent.

use super::coverage::Path;
use super::scenario::{Peer, Scenario};
use super::wire::{CLIENT, LinkOnWire, SERVER, Wire};
use super::world::World;
use crate::config::Transport;
use crate::message::Message;
use crate::proto::server::{Action, Polled, ServerSession, Status};
use crate::proto::{LinkSlot, MAX_BACKLOG, Pace, Record};
use crate::wire::control::{self, ControlCall, LinkId, Notice, Token};
use crate::wire::rpc::{self, Xid};
use crate::wire::upgrade::{Answer, Listener, Offer};
use parking_lot::Mutex;
use std::sync::Arc;

/// The most records that one read of the stream brings.
pub const RECORDS_PER_READ: usize = 3;
const PROG_UNAVAIL: u32 = 1;
const NEXT_VERSION: u32 = control::VERSION + 1;

pub struct Server {
    pub session: ServerSession,
    pub link: LinkSlot,
    /// That of its latest link.
    pub wire: Option<Arc<Mutex<Wire>>>,
    /// Whether it has ever run without workers, and with them.
    pub modes: [bool; 2],
    /// A handler has read the stream past calls that wait.
    pub has_read_ahead: bool,
}

impl Server {
    pub fn new(mut session: ServerSession, link: Option<LinkOnWire>, scenario: &Scenario) -> Self {
        let (link, wire) = link.unzip();
        session.workers = scenario.workers;
        Self {
            session,
            link,
            wire,
            modes: [!scenario.workers, scenario.workers],
            has_read_ahead: false,
        }
    }

    /// For another connection.
    pub fn replace(&mut self, mut session: ServerSession, link: Option<LinkOnWire>) {
        session.workers = self.session.workers;
        (self.session, (self.link, self.wire)) = (session, link.unzip());
    }

    pub fn toggle_workers(&mut self) {
        self.session.workers ^= true;
        self.modes = [true; 2];
    }
}

/// A call is kept, since its handler is a step of its own.
fn poll_steadily(session: &mut ServerSession, link: &mut LinkSlot) -> bool {
    let polled = session.poll_for_call(link, crate::sys::Burst::ONE);
    assert!(matches!(polled, Polled::Other(_)) || session.is_steady(), "it is steady no longer");
    match polled {
        Polled::Nothing => return false,
        Polled::Call(message, call) => {
            session.keep_ready(message, call);
            let is_next = session.ready().len() == 1
                && (session.status() == Status::Ready || !session.has_thread());
            assert!(is_next, "a call that must wait would have started at once");
        }
        Polled::Other(received) => return session.take_other(link, received.map(Some)),
    }
    true
}

impl World {
    /// Brings the session an event, and performs what follows.
    pub fn server_event<T>(
        &mut self,
        event: impl FnOnce(&mut ServerSession, &mut LinkSlot) -> T,
    ) -> T {
        let result = event(&mut self.server.session, &mut self.server.link);
        while let Some(action) = self.server.session.actions.pop_front() {
            match action {
                Action::Send(Record { prefix, message, pace }) => {
                    self.reached.note_if(message.word(4) == Some(rpc::REPLY), Path::ReplyResent);
                    let notice = matches!(Notice::read(prefix.bytes()), Some(Notice::Workers(_)));
                    let bytes = match self.scenario.peer {
                        Peer::Stock if notice => continue,
                        Peer::OtherVersion if notice => {
                            Notice::OtherVersion(NEXT_VERSION).write().bytes().into()
                        }
                        _ => [prefix.bytes(), &message.to_vec()].concat(),
                    };
                    self.write_server_record(bytes, pace);
                }
                Action::Flush => self.flush_server(),
                Action::Offer { xid, link, question } => self.offer(xid, link, question.fabric),
                Action::OtherVersion(_) => panic!("the client is of this version"),
                Action::Answered => self.callbacks.is_answered = true,
                Action::Close(link, _) => drop(link),
                Action::Dropped(cause) => {
                    assert!(!self.scenario.terms.extended && self.disturbed, "dropped: {cause}")
                }
            }
        }
        self.check_server_queue();
        result
    }

    pub fn write_server_record(&mut self, bytes: Vec<u8>, pace: Pace) {
        assert!(self.scenario.terms.extended, "a standard connection has no stream");
        self.streams[SERVER].send(bytes, pace);
        self.note_server_backlog();
    }

    fn flush_server(&mut self) {
        self.streams[SERVER].flush();
        self.note_server_backlog();
    }

    fn note_server_backlog(&mut self) {
        let backlog = self.streams[SERVER].backlog();
        self.reached.note_if(backlog > MAX_BACKLOG, Path::ServerBacklogFull);
        self.server.session.stream_written(backlog);
    }

    pub fn flush_server_stream(&mut self) -> bool {
        let writable = self.streams[SERVER].is_writable();
        if writable {
            self.flush_server();
        }
        writable
    }

    fn offer(&mut self, xid: Xid, link: LinkId, fabric: Transport) {
        let (Scenario { fabrics, terms, .. }, token) = (&self.scenario, Token([0; 16]));
        let listener = match fabric {
            Transport::Shm => fabrics[0].then(|| Listener::Shm("name".into(), Token([0; 16]))),
            _ => fabrics[1].then(|| Listener::Rdma {
                proof: token,
                port: Some(1),
                addresses: Vec::new(),
            }),
        };
        self.reached.note_if(listener.is_none(), Path::OfferRefused);
        let (largest_chunk, credits) = (terms.largest_chunk as u32, terms.first_credits as u32);
        let offer = listener.map(|listener| Offer {
            link,
            token,
            largest_chunk,
            credits,
            waiver: Default::default(),
            listener,
        });
        let offer = offer.ok_or_else(|| "there is none".into());
        let answer = Answer { workers: self.server.session.workers, has_own_loop: false, offer };
        self.write_server_record(answer.write(xid).bytes().into(), Pace::Now);
    }

    pub fn read_server_stream(&mut self) -> bool {
        if self.reconnection.is_server_gone {
            return self.discard_client_stream();
        }
        if !self.server.session.wants_records() {
            let is_awaited = self.handlers.await_resend() || self.callbacks.timer().is_some();
            if !is_awaited || !self.server.session.has_room_for_records() {
                return false;
            }
            self.server.has_read_ahead = true;
        }
        if self.streams[CLIENT].has_ended() {
            self.server_event(|session, link| session.stream_ended(link));
            self.handlers.note_stream_read();
            let stranded = self.server.session.ready().iter().any(|call| call.ticket.is_none());
            self.reached.note_if(stranded, Path::StrandedCallKept);
            return true;
        }
        let records = self.streams[CLIENT].read(self.random.usize(1..=RECORDS_PER_READ));
        records.iter().for_each(|bytes| self.take_client_record(bytes));
        !records.is_empty()
    }

    fn take_client_record(&mut self, bytes: &[u8]) {
        let (record, mut resent) = (Message::copy_of(bytes).unwrap(), false);
        match (ControlCall::read(bytes), self.scenario.peer) {
            (Some((xid, ControlCall::Upgrade(_), _)), Peer::Stock) => {
                assert!(
                    self.scenario.named.is_some() || !self.reached.has(Path::StockRefusal),
                    "a stock server is asked again"
                );
                self.reached.note(Path::StockRefusal);
                let refusal = rpc::accepted(xid, PROG_UNAVAIL);
                return self.write_server_record(refusal.bytes().into(), Pace::Now);
            }
            (Some((xid, ControlCall::Upgrade(_), _)), Peer::OtherVersion) => {
                self.reached.note(Path::VersionRefusal);
                let mut refusal = rpc::accepted(xid, rpc::PROG_MISMATCH);
                return self.write_server_record(
                    refusal.words([NEXT_VERSION; 2]).bytes().into(),
                    Pace::Now,
                );
            }
            (Some((_, request, _)), Peer::Stock | Peer::OtherVersion) => {
                panic!("{request:?} was sent to a server that does not know it")
            }
            (Some((_, ControlCall::Overlap, _)), _) => self.reached.note(Path::AnnouncedOnStream),
            (Some((_, ControlCall::Resend { .. }, len)), _) => {
                let announces = ControlCall::is_overlap(&bytes[len..]);
                self.reached.note_if(announces, Path::AnnouncementResent);
                resent = len < bytes.len() && !announces;
            }
            _ => {}
        }
        let before = self.server.session.ready().len();
        self.server_event(|session, link| session.take_record(link, record));
        self.handlers.note_stream_read();
        let queued = self.server.session.ready().len() > before;
        self.reached.note_if(resent, if queued { Path::Resent } else { Path::ResendLeftOut });
    }

    pub fn poll_server_link(&mut self) -> bool {
        let Server { link, wire, session, .. } = &self.server;
        let polls = link.is_some() && session.status() != Status::Closed;
        let woken = polls && wire.as_ref().is_some_and(|wire| wire.lock().ends[SERVER].wakes());
        if woken {
            let (before, ready) = (session.client_overlaps(), session.ready().len());
            let is_steady = session.is_steady();
            self.reached.note_if(is_steady, Path::SteadyPoll);
            let found = self.server_event(|session, link| match is_steady {
                true => poll_steadily(session, link),
                false => session.poll_link(link),
            });
            // A thread that polls for a callback's reply wakes the reactor only if this is true.
            assert!(
                found || self.server.session.ready().len() == ready,
                "a call is ready unnoticed"
            );
            let announced = self.server.session.client_overlaps() != before;
            self.reached.note_if(announced, Path::AnnouncedOnLink);
        }
        woken
    }

    /// A handler may have freed memory that a call waits for, which no link announces.
    pub fn notify_if_short_of_memory(&mut self) {
        if self.server.session.is_short_of_memory(&self.server.link) {
            self.reached.note(Path::ShortOfMemory);
            if let Some(wire) = &self.server.wire {
                wire.lock().ends[SERVER].woken = true;
            }
        }
    }
}

//! The runtime's part at the client: performing the session's actions, and bringing it events.
//!
//! As there, nothing is read or flushed unless some thread is waiting.

use super::coverage::Path;
use super::stream::BATCH;
use super::wire::{CLIENT, LinkOnWire, SERVER, Wire};
use super::world::World;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::config::Transport;
use crate::message::Message;
use crate::proto::client::{Action, ClientSession};
use crate::proto::{Ends, LinkSlot, MAX_BACKLOG, Pace, Record};
use crate::sys::Time;
use crate::wire::control::{self, ControlCall, Notice};
use crate::wire::mark::Mark;
use crate::wire::rpc::{self, Xid};
use crate::wire::upgrade::{Answer, Question};
use parking_lot::Mutex;
use std::sync::Arc;

pub struct Client {
    pub session: ClientSession,
    pub link: LinkSlot,
    /// That of its latest link.
    pub wire: Option<Arc<Mutex<Wire>>>,
    /// That of the program's last call on the stream.
    last_xid: Option<Xid>,
    /// It has read a notice or an offer.
    pub has_heard: bool,
    pub has_called_since_hearing: bool,
    /// It takes the server to be rdmarpc, because that of its last connection was.
    pub remembers_server: bool,
    pub failed_over_at: Option<Time>,
}

impl Client {
    pub fn new(session: ClientSession, link: Option<LinkOnWire>) -> Self {
        let (link, wire) = link.unzip();
        let (last_xid, has_heard, has_called_since_hearing, failed_over_at) = Default::default();
        Self {
            session,
            link,
            wire,
            last_xid,
            has_heard,
            has_called_since_hearing,
            remembers_server: false,
            failed_over_at,
        }
    }

    pub fn forget_connection(&mut self) {
        (self.last_xid, self.has_heard, self.failed_over_at) = Default::default();
        self.remembers_server = self.session.overlap.server_is_rdmarpc();
    }
}

impl World {
    /// Whether some thread waits, for a call of its own or for a callback.
    pub fn is_client_reading(&self) -> bool {
        self.callers.is_waiting() || self.callback_handlers.is_registered
    }

    /// Brings the session an event, and performs what follows.
    pub fn client_event<T>(
        &mut self,
        event: impl FnOnce(&mut ClientSession, &mut LinkSlot) -> T,
    ) -> T {
        self.client.session.calls.now = self.now;
        let result = event(&mut self.client.session, &mut self.client.link);
        while let Some(action) = self.client.session.actions.pop_front() {
            match action {
                Action::Send(record) => self.write_client_record(record),
                Action::Resend(call) => self.write_client_record(call.into_record()),
                Action::Ask(fabric) => self.ask(fabric),
                Action::Connect(offer) => self.begin_attempt(&offer),
                Action::Close(link) => {
                    drop(link);
                    if self.streams[SERVER].has_end_arrived() && self.scenario.terms.extended {
                        self.read_to_end_of_stream(RPC_CANTRECV);
                    }
                }
                Action::Describe | Action::Report => {
                    assert!(!self.client.session.upgrade.reason().is_empty(), "no reason is given")
                }
                Action::CalledBack => self.callback_handlers.is_woken = true,
                Action::Disconnected => self.note_disconnected(),
                Action::Reconnect => self.begin_reconnecting(),
                Action::Notify(event) => self.begin_notification(event),
                Action::Upgraded => self.note_upgrade(),
                Action::FailedOver => {
                    self.client.failed_over_at = Some(self.now);
                    self.reached.note(Path::FailedOver);
                }
            }
        }
        self.check_deadlines();
        self.check_consent();
        result
    }

    /// See [`ClientSession::prepare`].
    pub fn prepare(&mut self, index: usize) -> Option<Transport> {
        self.finish_attempt();
        let call = &{ self.calls[index].call };
        let is_held =
            self.client.session.is_holding_calls() && self.calls[index].plan.notification.is_none();
        if self.client.link.is_some() || is_held || !self.scenario.terms.extended {
            return None;
        }
        self.client.has_called_since_hearing |=
            self.client.has_heard && !call.is_one_way() && self.calls_with_replies() > 2;
        let peer = [192, 0, 2, if self.scenario.same_host { 1 } else { 2 }];
        let ends = Ends { local: Some(([192, 0, 2, 1], 700).into()), peer: Some((peer, 1).into()) };
        self.client_event(|session, _| session.prepare(call, || ends))
    }

    fn ask(&mut self, fabric: Transport) {
        self.check_question_is_due();
        let upgrade = &self.client.session.upgrade;
        let (addresses, waiver) = (upgrade.ends.addresses(), upgrade.waiver);
        let request = ControlCall::Upgrade(Question::plain(fabric, addresses, waiver).into());
        self.write_client_record(Record::control(request.write(control::UPGRADE_XID)));
    }

    pub fn write_client_record(&mut self, Record { prefix, message, pace }: Record) {
        assert!(self.scenario.terms.extended, "a standard connection has no stream");
        assert!(!self.client.session.is_disconnected(), "it writes with no connection");
        if self.is_write_refused() {
            return self.read_to_end_of_stream(RPC_CANTSEND);
        }
        let (bytes, backlog) =
            ([prefix.bytes(), &message.to_vec()].concat(), self.streams[CLIENT].backlog());
        match ControlCall::read(&bytes) {
            Some((_, ControlCall::Fence, _)) => self.reached.note(Path::FenceRaised),
            Some(_) => {}
            None if message.word(4) == Some(rpc::REPLY) => {}
            None => {
                assert!(backlog <= MAX_BACKLOG + BATCH, "a call was added to a full backlog");
                self.reached.note_if(self.client.link.is_some(), Path::StreamBesideLink);
                self.reached.note_if(pace == Pace::Held, Path::HeldOnStream);
                let xid = message.xid().unwrap();
                let index = self.index_of(xid);
                assert!(
                    !self.calls[index].awaits_link,
                    "call {index} leaves without its transport"
                );
                let mark = self.client.last_xid.replace(xid).and_then(|it| Mark::between(it, xid));
                self.reached.note_if(mark == Some(Mark::TakesTurns), Path::MarkedTakesTurns);
                self.reached.note_if(mark == Some(Mark::Overlaps), Path::MarkedOverlaps);
            }
        }
        self.streams[CLIENT].send(bytes, pace);
        let backlog = self.streams[CLIENT].backlog();
        self.reached.note_if(backlog > MAX_BACKLOG, Path::ClientBacklogFull);
        self.client.session.stream_written(&mut self.client.link, backlog);
    }

    pub fn flush_client_stream(&mut self) -> bool {
        if !self.is_client_reading() || !self.streams[CLIENT].is_writable() {
            return false;
        }
        self.streams[CLIENT].flush();
        if let [only] = self.callers.unanswered[..] {
            self.calls[only].timed_from = self.now;
        }
        let backlog = self.streams[CLIENT].backlog();
        self.client_event(|session, link| {
            session.calls.note_progress();
            session.stream_written(link, backlog);
        });
        true
    }

    pub fn read_client_stream(&mut self) -> bool {
        if self.callers.has_left() {
            return !self.streams[SERVER].read(usize::MAX).is_empty();
        }
        // Before a call, the runtime also looks whether the server has gone.
        if self.streams[SERVER].has_end_arrived() && self.scenario.terms.extended {
            self.client.session.calls.now = self.now;
            self.read_to_end_of_stream(RPC_CANTRECV);
            self.client_event(|_, _| ());
            return true;
        }
        let most = if self.is_client_reading() { self.random.usize(1..4) } else { 0 };
        let records = self.streams[SERVER].read(most);
        if records.is_empty() {
            return false;
        }
        let records: Vec<_> = records.iter().map(|bytes| self.note_server_record(bytes)).collect();
        self.client_event(|session, link| {
            records.into_iter().for_each(|record| session.take_record(link, record))
        });
        true
    }

    pub fn note_server_record(&mut self, bytes: &[u8]) -> Message {
        let record = Message::copy_of(bytes).unwrap();
        self.silence.heard = self.now;
        match (Notice::read(bytes), record.xid().unwrap()) {
            (Some(Notice::Lost(_)), _) => panic!("the server has forgotten a link"),
            (Some(Notice::Workers(workers)), _) => {
                self.client.has_heard = true;
                self.reached.note_if(workers, Path::NoticeOfWorkers);
                self.reached.note_if(!workers, Path::NoticeOfNoWorkers);
            }
            (Some(Notice::OtherVersion(_)), _) => {}
            (Some(Notice::LinkEnded(_)), _) => self.reached.note(Path::LinkEndedNotice),
            (Some(Notice::Credits(_)), _) => self.reached.note(Path::CreditsByNotice),
            (None, xid) if record.word(4) == Some(rpc::CALL) => {
                self.note_streamed_callback(xid, bytes)
            }
            (None, control::UPGRADE_XID) => self.client.has_heard |= Answer::read(bytes).is_ok(),
            (None, control::FENCE_XID) => {}
            (None, xid) => {
                let late = self.calls[self.index_of(xid)].timed_out;
                self.reached.note_if(late, Path::LateReply);
            }
        }
        record
    }

    pub fn poll_client_link(&mut self) -> bool {
        let Client { link, wire, .. } = &self.client;
        let polls = link.is_some() && self.is_client_reading();
        let woken = polls && wire.as_ref().is_some_and(|wire| wire.lock().ends[CLIENT].wakes());
        if woken {
            self.client_event(|session, link| session.poll_link(link));
            self.silence.heard = self.silence.heard.max(self.client.session.last_answer);
        }
        woken
    }
}

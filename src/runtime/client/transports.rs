//! A client connection's stream and link: it performs its session's actions, and brings it events.

mod keepalive;
mod link_attempt;
mod long_reply;
mod recovery;
mod socket_watch;
mod tls;

use super::connection::{Connection, ENCODING_NAP};
use super::departure::Departure;
use super::upgrade::Connecting;
use super::waiters::{Guard, Interests, Source, Waiters};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::config::{Polling, Transport, config};
use crate::direct::Protection;
use crate::fabric::{Sleeper, verbs};
use crate::message::Message;
use crate::proto::client::{
    Action, Call, ClientSession, Exchanged, Outcome, Overlap, PendingCalls, SlotIndex,
};
use crate::proto::rpcrdma::Terms;
use crate::proto::slots::{Slot, State};
use crate::proto::{LinkSlot, Record};
use crate::runtime::ends_of;
use crate::runtime::stream::{Inbox, Outbox};
use crate::stats::{self, Row};
use crate::sys::limits::DescriptorChecks;
use crate::sys::sync::{Event, Inherit, replace_inherited};
use crate::sys::{Burst, Time, cold_path};
use crate::tls::Session;
use crate::wire::rpc::Xid;
use crate::{log, sys};
use libc::{POLLIN, POLLOUT, pollfd};
use recovery::Recovery;
use std::collections::VecDeque;
use std::ffi::CStr;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// How often the stream is read while the link is polled, if some reply is to come there.
const STREAM_INTERVAL: Duration = Duration::from_micros(20);
/// The same if only a callback may.
const CALLBACK_INTERVAL: Duration = Duration::from_micros(500);
/// How often a thread that cannot sleep on the stream tries to write its backlog.
const FLUSH_INTERVAL: Duration = Duration::from_millis(1);
/// These give up on a dead path about as soon as an InfiniBand device does.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
const PROBE_PATIENCE: u32 = 6;

/// Stands for descriptors that have kept their numbers, and may have become other files.
struct Replaced;

struct Stream {
    connection: Weak<Connection>,
    outbox: Arc<Outbox>,
    /// That of the socket, as of the latest look.
    inode: u64,
    inbox: Inbox,
    /// Calls that the socket did not take whole, each with the [progress](Outbox::progress) that ends it.
    unwritten: VecDeque<(Xid, u64)>,
    next_read: Time,
    next_probe: Time,
    unanswered: keepalive::Unanswered,
    /// As of the latest upgrade, unless both ends waive every check.
    protection: Option<Protection>,
    tls: Option<Box<tls::Tls>>,
}

pub struct Transports {
    /// On the heap, since the program's threads may have small stacks.
    pub session: Box<ClientSession>,
    pub link: LinkSlot,
    /// A standard server has none.
    stream: Option<Box<Stream>>,
    connector: Option<Box<Connecting>>,
    closed: Vec<Box<dyn Send>>,
    had_link: bool,
    /// That of the latest link over verbs. If there is to be another, it has failed.
    last_path: Option<verbs::Path>,
    row: Row,
    descriptor_checks: DescriptorChecks,
    next_socket_check: Time,
    next_keepalive: Time,
    /// The stream may hold the parent's unsent calls.
    pub inherited: bool,
    /// The process's count of them, when a mark was last chosen.
    pub forks: u32,
    /// There is this once the program has asked for reconnection.
    recovery: Option<Box<Recovery>>,
    /// Tells a connection from those that it has replaced.
    pub generation: u64,
    /// Threads that wait for a callback while others read.
    pub listeners: Vec<Arc<Event>>,
}

#[inline(never)]
fn new_session() -> Box<ClientSession> {
    let mut session = Box::new(ClientSession::new(config().transport, Terms::extended(0)));
    session.upgrade.waiver = config().waiver;
    session
}

impl Transports {
    pub(super) fn on_stream(connection: Weak<Connection>, outbox: Arc<Outbox>, inode: u64) -> Self {
        let stream = Stream {
            connection,
            outbox,
            inode,
            inbox: Inbox::new(config().max_message),
            unwritten: VecDeque::new(),
            next_read: Time::ZERO,
            next_probe: Time::ZERO,
            unanswered: Default::default(),
            protection: None,
            tls: None,
        };
        Self { stream: Some(stream.into()), ..Self::on_link(new_session(), None) }
    }

    pub fn on_link(session: Box<ClientSession>, link: LinkSlot) -> Self {
        let (stream, connector, closed, had_link, last_path, row, inherited) = Default::default();
        let (recovery, generation, listeners) = Default::default();
        let mut transports = Self {
            session,
            link,
            stream,
            connector,
            closed,
            had_link,
            last_path,
            row,
            descriptor_checks: DescriptorChecks::default(),
            next_socket_check: Time::ZERO,
            next_keepalive: Time::ZERO,
            inherited,
            forks: 0,
            recovery,
            generation,
            listeners,
        };
        transports.perform();
        transports
    }

    /// Brings the session an event, and performs what follows.
    #[inline(always)]
    pub fn event<T>(&mut self, event: impl FnOnce(&mut ClientSession, &mut LinkSlot) -> T) -> T {
        let result = event(&mut self.session, &mut self.link);
        if !self.session.actions.is_empty() {
            self.perform();
        }
        result
    }

    /// See [`ClientSession::prepare`].
    pub fn prepare(&mut self, call: &Call, reads: bool) -> Option<Transport> {
        if self.inherited {
            self.leave_parents_session(call);
        }
        if self.session.has_failed() {
            self.follow_socket();
        }
        if reads {
            self.advance();
        }
        // A call that is to be held waits for that, and then takes whichever way there is.
        if self.session.is_holding_calls() && !self.is_in_notification() {
            return None;
        }
        let fd = self.stream.as_ref().filter(|_| self.link.is_none())?.outbox.fd();
        self.event(|session, _| session.prepare(call, || ends_of(fd)))
    }

    /// Must come before each call. If so, the descriptors or the socket are to be checked.
    #[inline(always)]
    pub fn is_upkeep_due(&mut self) -> bool {
        let now = self.session.calls.now;
        self.descriptor_checks.note_call();
        self.descriptor_checks.is_due(now)
            || self.next_socket_check <= now && self.may_miss_new_socket()
    }

    /// Whether a call would not simply take a socket that the program has put under the descriptor.
    #[inline(always)]
    fn may_miss_new_socket(&self) -> bool {
        self.link.is_some() || self.tls().is_some()
    }

    pub fn is_time_to_check_descriptors(&mut self) -> bool {
        self.descriptor_checks.take_due(self.session.calls.now) && self.stream.is_some()
    }

    #[inline(always)]
    pub fn count(&mut self, call: &Call) {
        self.row.start(|| (!call.is_one_way()).then_some(call.header.xid.0));
    }

    /// See [`ClientSession::exchange`]. After anything but a reply, an [`event`](Self::event) must follow.
    #[inline(always)]
    pub fn exchange(&mut self, call: &Call, message: Message, burst: Burst) -> Exchanged {
        self.count(call);
        let exchanged = self.session.exchange(&mut self.link, call, message, burst);
        if let Exchanged::Reply(_) = exchanged {
            self.row.finish(call.header.xid.0, true);
        }
        exchanged
    }

    #[inline(never)]
    fn perform(&mut self) {
        while let Some(action) = self.session.actions.pop_front() {
            match action {
                Action::Send(record) => self.send(record),
                Action::Resend(call) => self.send(call.into_record()),
                Action::Ask(fabric) => self.ask(fabric),
                Action::Connect(offer) => self.connect(&offer),
                Action::Close(link) => {
                    self.closed.push(Box::new(link));
                    // If the server has gone, there is nothing to send again, or to report.
                    if !self.follow_socket() && self.has_stream_ended() {
                        while self.read_stream() {}
                    }
                }
                Action::Describe => self.describe(),
                Action::Report => self.report(),
                Action::Upgraded => {
                    self.had_link = true;
                    stats::UPGRADES.add(1);
                }
                Action::FailedOver => stats::FAILOVERS.add(1),
                Action::CalledBack => {
                    self.listeners.drain(..).for_each(|woken| woken.signal());
                    self.keep_alive();
                }
                Action::Disconnected => self.disconnect(),
                Action::Reconnect => self.reconnect(),
                Action::Notify(event) => self.notify(event),
            }
        }
    }

    /// The last handle has gone. A thread that still has the connection can no longer reach its socket.
    pub fn abandon(&mut self) {
        if let Some(stream) = self.stream.take() {
            stream.outbox.close();
        }
        self.generation += 1;
        self.closed.extend(self.recovery.take().map(|recovery| recovery as _));
    }

    /// Drops all that was on its way to the last server, or from it.
    fn forget_stream(&mut self) {
        (self.generation, self.had_link) = (self.generation + 1, false);
        self.closed.extend(self.connector.take().map(|connector| connector as _));
        if let Some(stream) = &mut self.stream {
            stream.outbox.close();
            stream.unwritten.clear();
            stream.inbox = Inbox::new(config().max_message);
        }
    }

    /// If so any thread may read it, since the end wakes a leader too.
    fn has_stream_ended(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| sys::stream::has_ended(stream.outbox.fd()))
    }

    fn send(&mut self, Record { prefix, message, pace }: Record) {
        let Some(stream) = &self.stream else { return };
        // An earlier call's slow handler would delay the ACK that Nagle's rule waits for.
        if self.session.calls.unanswered() > 1
            || !prefix.bytes().is_empty()
            || self.session.callbacks_waiting().is_some()
        {
            stream.outbox.disable_nagle();
        }
        let sent = stream.outbox.send(prefix.bytes(), &message, pace);
        if let Some(xid) = message.xid() {
            self.note_streamed(xid);
        }
        self.note_written(sent);
    }

    /// The last byte of a call has been given to the stream.
    pub fn note_streamed(&mut self, xid: Xid) {
        let Some(Stream { outbox, unwritten, .. }) = self.stream.as_deref_mut() else { return };
        if outbox.backlog() == 0 {
            return unwritten.clear();
        }
        let (written, accepted) = outbox.progress();
        unwritten.drain(..unwritten.partition_point(|(_, end)| *end <= written));
        unwritten.push_back((xid, accepted));
    }

    /// The progress that the stream will have made when it has written the call.
    fn end_of(&self, xid: Xid) -> u64 {
        let unwritten = self.stream.iter().flat_map(|stream| &stream.unwritten);
        unwritten.rev().find(|(other, _)| *other == xid).map_or(0, |(_, end)| *end)
    }

    /// Must follow every write to the stream.
    pub fn note_written(&mut self, result: io::Result<()>) {
        let backlog = self.backlog();
        match result {
            Ok(()) => self.session.stream_written(&mut self.link, backlog),
            Err(error) => {
                // A server that replies and exits has still replied.
                while self.has_stream_ended() && self.read_records().unwrap_or(false) {}
                // The write may be a fail-over's, for calls that have left and may have run.
                let error = match self.had_link {
                    true => RpcError::with(RPC_CANTRECV, libc::ECONNRESET),
                    false => RpcError::io(RPC_CANTSEND, &error),
                };
                self.session.fail(&mut self.link, error);
            }
        }
    }

    pub fn outbox(&self) -> Option<&Outbox> {
        self.stream.as_ref().map(|stream| &*stream.outbox)
    }

    pub fn backlog(&self) -> usize {
        self.stream.as_ref().map_or(0, |stream| stream.outbox.backlog())
    }

    /// Whether what has been written waits for the server's part of a TLS handshake.
    pub fn is_handshaking(&self) -> bool {
        self.tls().is_some_and(|tls| tls.is_handshaking())
    }

    fn flush(&mut self) {
        let before = self.backlog();
        if let Some(stream) = self.stream.as_ref().filter(|_| before > 0) {
            let flushed = stream.outbox.flush();
            if self.backlog() < before {
                self.session.calls.note_progress();
            }
            self.note_written(flushed);
        }
    }

    /// False if nothing had come.
    fn read_stream(&mut self) -> bool {
        self.read_records().unwrap_or_else(|error| {
            self.session.fail(&mut self.link, RpcError::io(RPC_CANTRECV, &error));
            true
        })
    }

    fn read_records(&mut self) -> io::Result<bool> {
        let Self { session, link, stream: Some(stream), .. } = self else { return Ok(false) };
        if session.has_failed() || session.is_disconnected() {
            return Ok(false);
        }
        let mut any = false;
        let read = stream.inbox.read(stream.outbox.fd(), |record| {
            any = true;
            session.take_record(link, record)
        });
        stream.next_read = session.calls.now + STREAM_INTERVAL;
        if let Some(tls) = stream.tls.as_mut().filter(|tls| any && !tls.is_described) {
            tls.is_described = true;
            session.actions.extend(self.row.is_described().then_some(Action::Describe));
        }
        if !any && matches!(read, Ok(true)) {
            session.last_read = session.calls.now;
            session.calls.note_progress();
            if stream.inbox.is_long() {
                self.take_start_of_reply();
            }
        }
        read
    }

    /// Consumes what has made the link's descriptors readable.
    fn acknowledge_link(&mut self) {
        if self.link.as_mut().is_some_and(|link| link.acknowledge()) {
            self.closed.push(Box::new(Replaced));
        }
    }

    /// Handles the link's next message; false if there is none.
    #[inline(never)]
    fn poll_link(&mut self) -> bool {
        let found = self.session.poll_link(&mut self.link);
        if found && self.session.actions.is_empty() {
            self.keep_alive();
        }
        found
    }

    /// Takes up what has become of an attempt at a link, or of work in the background. Only for a
    /// thread that may read.
    #[inline]
    fn advance(&mut self) {
        if self.recovery.is_some() {
            self.advance_recovery();
        }
        self.advance_connector();
    }

    /// Probes a link that needs it, if the stream can stand in. Returns when to do so again.
    fn probe(&mut self) -> Option<Time> {
        let link = self.link.as_mut().filter(|link| link.needs_probes())?;
        let (stream, now) = (self.stream.as_mut()?, Time::now());
        if stream.next_probe <= now {
            stream.next_probe = now + PROBE_INTERVAL;
            link.probe(PROBE_PATIENCE);
        }
        Some(stream.next_probe)
    }

    fn describe(&mut self) {
        let upgrade = &self.session.upgrade;
        let reason = upgrade.reason() + &Session::describe(self.tls());
        self.row.describe("client", &upgrade.ends.peer_name(), upgrade.transport(), reason);
    }

    fn report(&mut self) {
        if self.row.is_described() {
            self.describe();
        }
        let upgrade = &self.session.upgrade;
        let (peer, transport) = (upgrade.ends.peer_name(), upgrade.transport());
        log::info!(
            "client of {peer}: {transport} ({}{})",
            upgrade.reason(),
            Session::describe(self.tls())
        );
    }

    /// Gives its line in the log to a connection that ends before it has had one.
    pub fn report_last(&mut self) {
        if let Some(stream) = &self.stream
            && log::enabled(log::Level::Info)
            && self.session.upgrade.is_undecided()
        {
            self.session.upgrade.ends = ends_of(stream.outbox.fd());
            self.report();
        }
    }
}

impl Inherit for Transports {
    /// The link and the calls in flight stay with the parent.
    fn inherit(&mut self, intact: bool) {
        let session = self.session.for_child().into();
        let mut new = match &self.stream {
            Some(old) => Self::on_stream(old.connection.clone(), old.outbox.clone(), old.inode),
            None => Self::on_link(new_session(), None),
        };
        (new.session, new.inherited) = (session, true);
        if intact {
            std::mem::swap(&mut new.stream, &mut self.stream);
        } else if let Some((new, old)) = new.stream.as_mut().zip(self.stream.as_ref()) {
            (new.tls, new.inbox.tls) =
                (old.tls.as_ref().map(|tls| tls.for_child()), old.session().cloned());
        }
        new.recovery = self.recovery.as_ref().map(|recovery| recovery.for_child().into());
        new.generation = self.generation + 1;
        replace_inherited(self, new, intact);
        self.leave_parents_socket();
    }
}

impl Source for Transports {
    #[inline]
    fn calls(&mut self) -> &mut PendingCalls {
        &mut self.session.calls
    }

    #[inline]
    fn overlap(&mut self) -> &mut Overlap {
        &mut self.session.overlap
    }

    #[inline]
    fn poll(&mut self) -> bool {
        let mut found =
            self.poll_link() || self.link.as_ref().is_some_and(|link| link.is_receiving());
        let calls = &self.session.calls;
        let is_due = |stream: &Stream| match calls.awaits_socket() || stream.inbox.has_tail() {
            true => stream.next_read <= calls.now,
            false => {
                self.callbacks_waiting().is_some()
                    && stream.next_read + CALLBACK_INTERVAL <= calls.now
            }
        };
        if self.link.is_none()
            || self.stream.as_deref().is_some_and(is_due)
            || self.session.is_holding_calls()
        {
            self.flush();
            found |= self.read_stream();
            // Other threads do this when they wake.
            if config().polling == Polling::Always {
                self.advance();
                // Whatever has ended, a follower may be waiting for it.
                found |= !self.closed.is_empty();
            }
        }
        self.event(|_, _| ());
        found
    }

    #[inline(always)]
    fn awaits_only_link(&self) -> bool {
        self.link.is_some()
            && !self.session.calls.awaits_socket()
            && self.callbacks_waiting().is_none()
    }

    #[inline(always)]
    fn poll_only_link(&mut self) -> bool {
        let found = self.session.poll_link(&mut self.link);
        if found {
            self.event(|_, _| ());
        }
        found
    }

    #[inline]
    fn is_cheap(&self) -> bool {
        self.link.is_some()
    }

    fn arm_briefly(&mut self) -> Option<(Arc<dyn Sleeper>, Option<Time>)> {
        let needs_descriptors = !self.awaits_only_link()
            || self.backlog() > 0
            || self.connector.is_some()
            || self.session.has_queued()
            || self.session.is_holding_calls()
            || self.stream.as_ref().is_some_and(|stream| stream.inbox.has_tail());
        let sleeper = self.link.as_mut().filter(|_| !needs_descriptors)?.arm_briefly()?;
        Some((sleeper, self.announce_unanswered()))
    }

    fn arm(&mut self) -> Interests {
        let mut interests = Interests::default();
        let probe = self.announce_unanswered().into_iter().chain(self.probe());
        if let Some(Err(error)) = self.link.as_mut().map(|link| link.arm()) {
            self.event(|session, link| session.fail_over(link, &error.to_string()));
        }
        let (connecting, timer) = match self.connector.as_deref() {
            Some(Connecting::Shm(connector)) => (vec![connector.descriptor()], None),
            Some(Connecting::Verbs(connector)) => {
                (connector.descriptors().collect(), connector.timer())
            }
            // The thread that is writing a call will begin the attempt, and may not stay for it.
            None if self.session.is_disconnected() && self.session.calls.is_held() => {
                (Vec::new(), Some(self.session.calls.now + ENCODING_NAP))
            }
            None => (Vec::new(), None),
        };
        let background = self.recovery.as_ref().and_then(|recovery| recovery.descriptor());
        let timer = timer.into_iter().chain(self.session.next_attempt());
        let fds = self
            .link
            .iter()
            .flat_map(|link| link.descriptors())
            .chain(connecting)
            .chain(background);
        let events =
            if self.backlog() > 0 && !self.is_handshaking() { POLLIN | POLLOUT } else { POLLIN };
        let stream = self.stream.as_ref().filter(|_| !self.session.is_disconnected());
        let stream = stream.map_or(-1, |stream| stream.outbox.fd());
        interests.fds.push(sys::interest(stream, events));
        interests.fds.extend(fds.filter(|&fd| fd >= 0).map(|fd| sys::interest(fd, POLLIN)));
        interests.timer =
            self.session.upgrade.deadline().into_iter().chain(timer).chain(probe).min();
        interests
    }

    fn has_unread(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| {
            stream.inbox.may_have_more && sys::stream::is_readable(stream.outbox.fd())
        })
    }

    fn attend(&mut self, fds: &[pollfd]) {
        if fds[1..].iter().any(|fd| fd.revents != 0) {
            self.acknowledge_link();
        }
        self.poll_link();
        if fds[0].revents != 0 {
            self.read_stream();
            self.flush();
        }
        self.advance();
        self.event(|_, _| ());
    }

    #[inline]
    fn callbacks_waiting(&self) -> Option<usize> {
        self.session.callbacks_waiting()
    }

    fn write(&mut self) -> Option<Time> {
        self.flush();
        self.event(|_, _| ());
        (self.backlog() > 0).then(|| self.session.calls.now + FLUSH_INTERVAL)
    }

    #[cold]
    fn send_overdue(
        waiters: &Waiters<Self>,
        shared: &mut Guard<Self>,
        xid: Xid,
    ) -> io::Result<bool> {
        // A server that does not answer the probe would not have answered the call.
        if shared.source.is_handshaking() {
            return Ok(false);
        }
        let is_copy = shared.source.session.is_whole_on_link(xid);
        let departure = if is_copy { Departure::of_copy() } else { Departure::default() };
        waiters.wait_while(shared, |source| {
            source.note_overdue(xid);
            let is_queued = source.event(|session, link| session.move_overdue(link, xid))?;
            if !is_queued {
                departure.set_end(|| source.end_of(xid));
            }
            departure.next_look(source, is_queued)
        })?;
        Ok(departure.was_delayed())
    }

    fn note_overdue(&mut self, xid: Xid) {
        self.event(|session, link| session.note_overdue(link, xid));
    }

    #[inline]
    fn is_observed(&self) -> bool {
        self.session.is_notifying()
    }

    fn holds_programs_memory(&self, xid: Xid) -> bool {
        self.session.holds_programs_memory(xid)
    }

    #[inline(always)]
    fn finish(&mut self, slot: SlotIndex) -> Outcome {
        if self.row.is_timing() {
            cold_path();
            let Slot { call, state, .. } = &self.session.calls.slots[slot];
            self.row.finish(call.header.xid.0, matches!(state, State::Answered(_)));
        }
        self.event(
            #[inline(always)]
            |session, link| session.finish(link, slot),
        )
    }

    #[inline(always)]
    fn any_closed(&self) -> bool {
        !self.closed.is_empty()
    }

    #[inline]
    fn take_closed(&mut self) -> Option<Box<dyn Send>> {
        self.closed.pop()
    }

    fn status(&self) -> (&'static CStr, String) {
        (self.session.upgrade.transport().name(), self.session.upgrade.reason())
    }
}

//! A client's stream and link: it performs its session's actions, and brings it events.
//!
//! An rdmarpc client has a stream, and may add a link. A standard client has only a link.

mod arguments;
mod calls;
mod life;
mod link_sink;
mod notices;
mod open;
mod peer;
mod reply;
mod room;
mod rsocket;
mod tail;
mod tls;
mod upgrade;

pub use calls::Taker;
pub use life::{close_if_quiet, drain, give_turn, is_one};
pub use open::{accept_standard, adopt_connection, open_connection, usual_policy};
pub use peer::Peer;
pub use tls::session as tls_session;
pub use upgrade::{attach_link, end_link, probe, trim};

use super::acceptor::OpenOffer;
use super::admission::Admission;
use super::any_source::AnySource;
use super::request::{Reply, Route, Unsent};
use super::{
    Concurrency, Dispatcher, Endpoint, More, Next, Parting, Source, event_loop, limits, mode,
};
use crate::budget::{self, Term};
use crate::config::Transport;
use crate::proto::server::{Action, Comparison, ServerSession, Status, Ticket};
use crate::proto::{Ends, LinkSlot, Pace, Record};
use crate::runtime::stream::{Inbox, Outbox, STALL};
use crate::stats::{self, Row};
use crate::sys::sync::{Inherit, ProcessMutex, replace_inherited};
use crate::tls::{Policy, Session};
use crate::wire::{Malformed, control};
use crate::{log, sys};
use rustix::event::epoll::EventFlags;
use std::collections::VecDeque;
use std::ffi::CStr;
use std::fmt::Arguments;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

/// How often a backlog is tried while a forked child is writing its reply.
const CHILD_RETRY: Duration = Duration::from_millis(1);
/// How often a call is tried that waits for locked memory, which any connection may free.
const MEMORY_RETRY: Duration = Duration::from_millis(10);

/// What the reactor does about the stream's backlog.
#[derive(Clone, Copy, PartialEq)]
enum Flushing {
    No,
    WhenWritable,
    AfterChild,
}

/// A closed connection whose handlers are still running.
struct Closing {
    _socket: Option<OwnedFd>,
}

struct State {
    session: ServerSession,
    link: LinkSlot,
    inbox: Inbox,
    admission: Admission,
    /// Whether the stream is being read.
    reading: bool,
    flushing: Flushing,
    notices: notices::Notices,
    /// A timer is set to try again.
    awaits_memory: bool,
    comparison: Comparison,
    offer: Option<OpenOffer>,
    /// That of the client's latest request for a link.
    longest_reply: u32,
    /// The end of its latest rsocket.
    rsocket: Weak<socket2::Socket>,
    closing: Option<Closing>,
    logged: bool,
    row: Row,
    callers: peer::Callers,
    kept_open: VecDeque<Ticket>,
    turn: life::Turn,
    quiet: life::Quiet,
    /// It had nothing left at a drain's last look.
    was_drained: bool,
    /// Since when a drain has waited for nothing but its link.
    idle_since: Option<sys::Time>,
    counted: Option<limits::Counted>,
    gate: Option<Box<tls::Gate>>,
    /// The [count](mode::changes) that the session knows of.
    mode_changes: u32,
    /// What holds for each call while it is steady.
    steady_calls: (Concurrency, More),
}

impl State {
    #[inline]
    fn follow_mode(&mut self, endpoint: &Endpoint) {
        self.mode_changes = mode::changes();
        self.session.workers = endpoint.has_workers();
        self.session.consents = mode::consents_to_overlap();
    }

    /// Whether the reactor is to read the stream. A handler reads the tail of its own call.
    #[inline]
    fn wants_records(&self) -> bool {
        self.session.wants_records() && self.inbox.tail_waiting().is_none()
    }

    /// Whether to read it for a thread that needs a record which may come behind calls.
    fn has_room_for_records(&mut self) -> bool {
        self.session.has_room_for_records()
            && self
                .inbox
                .tail_waiting()
                .is_none_or(|len| len == 0 || budget::has_room(0, Term::Brief))
    }

    #[cold]
    fn stream_failed(&mut self, error: &io::Error) {
        match error.raw_os_error() {
            Some(libc::ECONNRESET) => self.session.stream_ended(&mut self.link),
            _ => self.session.fail(&mut self.link, error),
        }
    }
}

impl Inherit for State {
    /// The link, the offer and the workers stay with the parent.
    fn inherit(&mut self, intact: bool) {
        if !intact {
            replace_inherited(self, State::new(ServerSession::new(0), None, self.reading), intact);
            self.session.close(&mut None);
        }
        self.session.forked();
        (self.awaits_memory, self.notices, self.callers, self.turn) = Default::default();
        (self.link, self.offer, self.admission) = (None, None, Admission::default());
        (self.flushing, self.logged, self.row) = (Flushing::No, true, Row::default());
    }
}

#[repr(align(128))]
pub struct Connection {
    outbox: Option<Arc<Outbox>>,
    ends: Ends,
    /// What carries its stream.
    stream_transport: Transport,
    tls: OnceLock<Arc<Session>>,
    relay: OnceLock<Box<tls::Relay>>,
    state: ProcessMutex<State>,
}

impl Connection {
    fn of(endpoint: &Endpoint) -> &Self {
        match &endpoint.source {
            AnySource::Connection(connection) => connection,
            AnySource::Other(_) => unreachable!("only a connection's is given"),
        }
    }

    /// Brings the session an event from outside the reactor, which is told if that leaves it work.
    fn outside<T>(
        &self,
        endpoint: &Arc<Endpoint>,
        event: impl FnOnce(&mut ServerSession, &mut LinkSlot) -> T,
    ) -> T {
        let state = &mut *self.state.lock();
        let result = event(&mut state.session, &mut state.link);
        self.perform(endpoint, state);
        self.notify_if_needed(endpoint, state);
        result
    }

    #[inline(always)]
    fn perform(&self, endpoint: &Arc<Endpoint>, state: &mut State) {
        if !state.session.actions.is_empty() {
            self.perform_all(endpoint, state);
        }
    }

    #[inline(never)]
    fn perform_all(&self, endpoint: &Arc<Endpoint>, state: &mut State) {
        while let Some(action) = state.session.actions.pop_front() {
            match action {
                Action::Send(record) => self.send(endpoint, state, record),
                Action::Flush if state.notices != notices::Notices::Prompt => {}
                Action::Flush => self.flush(endpoint, state),
                Action::Offer { xid, link, question } => {
                    self.answer(endpoint, state, (xid, link), &question)
                }
                Action::OtherVersion(version) => {
                    let reason = control::other_version("client", version);
                    self.report(state, Transport::Tcp, format_args!("{reason}"));
                }
                Action::Close(link, cause) => {
                    link.descriptors().into_iter().for_each(|fd| endpoint.unwatch(fd));
                    endpoint.set_group(None);
                    let fabric = link.transport();
                    match cause {
                        Some(cause) => {
                            stats::FAILOVERS.add(1);
                            self.report(
                                state,
                                Transport::Tcp,
                                format_args!("{fabric} failed: {cause}"),
                            );
                        }
                        None if state.link.is_none() && self.outbox.is_some() => {
                            self.describe(
                                state,
                                Transport::Tcp,
                                format_args!("the {fabric} link has ended"),
                            );
                        }
                        None => {}
                    }
                }
                Action::Answered => state.callers.wake(),
                Action::Dropped(cause) => {
                    log::error!("dropped the connection of {}: {cause}", self.ends.peer_name());
                }
            }
        }
    }

    fn send(&self, endpoint: &Arc<Endpoint>, state: &mut State, record: Record) {
        if let Some(outbox) = &self.outbox {
            let is_notice = record.message.len() == 0;
            let is_held = is_notice && Self::holds_notice(endpoint, state);
            let pace = if is_held { Pace::Held } else { record.pace };
            let sent = outbox.send(record.prefix.bytes(), &record.message, pace);
            let sent = if is_notice { notices::unless_gone(sent) } else { sent };
            self.note_written(endpoint, state, sent);
        }
    }

    fn flush(&self, endpoint: &Arc<Endpoint>, state: &mut State) {
        if let Some(outbox) = &self.outbox {
            self.note_written(endpoint, state, notices::unless_gone(outbox.flush()));
        }
    }

    /// Must follow a write to the stream. Has the reactor flush the backlog as the socket takes it.
    fn note_written(&self, endpoint: &Arc<Endpoint>, state: &mut State, result: io::Result<()>) {
        let Some(outbox) = &self.outbox else { return };
        state.session.stream_written(outbox.unwritten());
        let wanted = match outbox.backlog() {
            0 => Flushing::No,
            _ if outbox.is_locked_out() => Flushing::AfterChild,
            _ => Flushing::WhenWritable,
        };
        let mut watched = Ok(());
        if wanted != Flushing::No {
            limits::watch_if_wanted(endpoint);
        }
        if std::mem::replace(&mut state.flushing, wanted) != wanted {
            watched = endpoint.set_writing(wanted == Flushing::WhenWritable);
            if wanted == Flushing::AfterChild {
                watched = watched.and(endpoint.after(CHILD_RETRY, Self::flush_after_child));
            }
        }
        // With no reactor, the only way is to wait for the reader, as libtirpc does.
        if watched.is_err() && wanted != Flushing::No {
            (watched, state.flushing) = (outbox.flush_all(STALL), Flushing::No);
            state.session.stream_written(outbox.unwritten());
        }
        if let Err(error) = result.and(watched) {
            state.session.fail(&mut state.link, &error);
        }
    }

    fn flush_after_child(endpoint: &Arc<Endpoint>) {
        let this = Self::of(endpoint);
        let state = &mut *this.state.lock();
        if state.flushing == Flushing::AfterChild {
            state.flushing = Flushing::No;
            this.flush(endpoint, state);
            this.perform(endpoint, state);
            this.notify_if_needed(endpoint, state);
        }
    }

    #[inline(always)]
    fn await_memory(endpoint: &Arc<Endpoint>, state: &mut State) {
        if state.session.is_short_of_memory(&state.link) && !state.awaits_memory {
            state.awaits_memory = endpoint.after(MEMORY_RETRY, Self::look_for_memory).is_ok();
        }
    }

    fn look_for_memory(endpoint: &Arc<Endpoint>) {
        Self::of(endpoint).state.lock().awaits_memory = false;
        endpoint.notify();
    }

    /// Gives up the oldest call that has been [kept open](Source::keep_memory).
    fn release_memory(endpoint: &Arc<Endpoint>) {
        let this = Self::of(endpoint);
        let ticket = this.state.lock().kept_open.pop_front();
        this.decline(endpoint, ticket.map_or(Route::Stream, Route::Link));
    }

    fn read_stream(&self, endpoint: &Arc<Endpoint>, state: &mut State) {
        state.follow_mode(endpoint);
        let State { session, link, inbox, notices, gate, .. } = state;
        let mut take = |record| match gate {
            None => session.take_record(link, record),
            Some(gate) => gate.take_record(session, link, record),
        };
        let read = inbox.read(endpoint.fd, &mut take);
        if inbox.may_have_more {
            notices.note_read();
            signal_unread(endpoint);
            if inbox.is_full {
                let (mut start, rest) = inbox.take_start();
                start.set_tail(tail::StreamTail::new(endpoint, rest));
                take(start);
            }
        }
        if let Err(error) = read {
            state.stream_failed(&error);
        } else if state.inbox.is_charged() {
            limits::watch_if_wanted(endpoint);
        }
        if state.gate.is_some() {
            self.answer_probe(endpoint, state);
        }
        if state.link.is_some()
            && event_loop::is_in_own_loop()
            && let Err(error) = upgrade::check_signals(endpoint)
        {
            state.session.give_link_up(&mut state.link, &error);
        }
        if !state.session.actions.is_empty() {
            Self::hold_resent_replies(endpoint, state);
        }
    }

    /// Writes and reads, for a thread that waits for the client while the reactor may be held up.
    fn attend_to_stream(&self, endpoint: &Arc<Endpoint>, state: &mut State) {
        if state.flushing == Flushing::WhenWritable {
            self.flush(endpoint, state);
        }
        let waiting = state.session.ready().len();
        if state.has_room_for_records() {
            self.read_stream(endpoint, state);
        }
        self.perform(endpoint, state);
        if state.session.ready().len() > waiting || !state.session.is_open() {
            endpoint.notify();
        }
    }

    /// For a thread that is not driving the reactor, which may have left for lack of work.
    #[inline]
    fn notify_if_needed(&self, endpoint: &Arc<Endpoint>, state: &mut State) {
        let needed = match state.session.status() {
            Status::Closed => true,
            Status::Blocked => false,
            Status::Ready | Status::Idle => state.admission.take_blocked(),
        };
        if needed || state.session.is_short_of_memory(&state.link) {
            endpoint.notify();
        }
    }

    /// Whether the reactor has something to do here.
    #[inline(always)]
    fn has_work(state: &State) -> bool {
        match state.session.status() {
            Status::Ready => state.admission.has_unoffered(state.session.ready().len()),
            status => status == Status::Closed,
        }
    }

    fn describe(&self, state: &mut State, transport: Transport, reason: Arguments) {
        let reason = format_args!("{reason}{}", Session::describe(self.tls.get()));
        state.row.describe("server", &self.ends.peer_name(), transport, reason);
    }

    fn report(&self, state: &mut State, transport: Transport, reason: Arguments) {
        state.logged = true;
        self.describe(state, transport, reason);
        log::info!(
            "server for {}: {transport} ({reason}{})",
            self.ends.peer_name(),
            Session::describe(self.tls.get())
        );
    }
}

/// A loop of the program's may wait only for edges.
fn signal_unread(endpoint: &Endpoint) {
    if event_loop::is_in_own_loop() {
        sys::stream::signal_unread(endpoint.fd);
    }
}

impl Source for Connection {
    fn event(&self, endpoint: &Arc<Endpoint>, fd: RawFd, events: EventFlags) -> bool {
        let state = &mut *self.state.lock();
        if fd != endpoint.fd {
            if self.is_relay(fd) {
                self.relay_replies(endpoint, state);
            } else if events != EventFlags::IN | EventFlags::ET {
                self.acknowledge(endpoint, state);
            }
            return true;
        }
        if state.flushing == Flushing::WhenWritable {
            self.flush(endpoint, state);
        }
        if (events - EventFlags::OUT).is_empty() {
        } else if state.wants_records() {
            self.read_stream(endpoint, state);
        } else if state.reading && (state.admission.is_stalled() || !Self::has_work(state)) {
            // The socket would stay readable. The program's loop must see that it is read again.
            state.reading = endpoint.hold().is_err();
            endpoint.set_reading(state.reading);
        } else {
            signal_unread(endpoint);
        }
        self.perform(endpoint, state);
        false
    }

    fn next(&self, endpoint: &Arc<Endpoint>, dispatcher: Dispatcher) -> Next {
        self.next_with_care(endpoint, self.state.lock(), dispatcher, 1)
    }

    fn next_within(&self, endpoint: &Arc<Endpoint>, dispatcher: Dispatcher, polls: u32) -> Next {
        if dispatcher == Dispatcher::Peek {
            return self.next_with_care(endpoint, self.state.lock(), dispatcher, polls);
        }
        self.next_call(endpoint, polls, dispatcher)
    }

    fn arm(&self, endpoint: &Arc<Endpoint>) -> bool {
        let state = &mut *self.state.lock();
        let State { session, link, .. } = state;
        let own = link.as_mut().filter(|_| !endpoint.is_grouped());
        if let Some(Err(error)) = own.map(|link| link.arm()) {
            session.end_link(link, Some(&error));
        }
        let moved =
            session.poll_link(link) || link.as_ref().is_some_and(|link| link.is_receiving());
        self.perform(endpoint, state);
        if state.session.status() == Status::Blocked {
            state.admission.none_can_start(true);
        }
        Self::await_memory(endpoint, state);
        !moved && !Self::has_work(state) && (state.reading || !state.wants_records())
    }

    fn disarm(&self) {
        if let Some(link) = &mut self.state.lock().link {
            link.disarm();
        }
    }

    fn may_postpone(&self) -> bool {
        let state = self.state.lock();
        state.link.is_some() || state.session.client_overlaps()
    }

    fn reply(&self, endpoint: &Arc<Endpoint>, reply: &mut Reply) -> Result<(), Unsent> {
        self.reply_on_stream(endpoint, reply)
    }

    fn defer(&self, endpoint: &Arc<Endpoint>, route: &mut Route) {
        if let Route::Link(ticket) = std::mem::take(route) {
            let kept = self.outside(endpoint, |session, link| session.defer(link, ticket));
            *route = kept.map_or(Route::Stream, Route::Link);
        }
    }

    fn may_keep_open(&self, endpoint: &Arc<Endpoint>, route: &Route) -> bool {
        matches!(route, Route::Link(ticket)
            if self.outside(endpoint, |session, link| session.may_keep_open(link, ticket)))
    }

    fn keep_memory(&self, endpoint: &Arc<Endpoint>, route: &mut Route) -> bool {
        let is_kept = self.transport(true) == Transport::Shm.name()
            && self.may_keep_open(endpoint, route)
            && endpoint.after(STALL, Self::release_memory).is_ok();
        if is_kept && let Route::Link(ticket) = std::mem::take(route) {
            self.state.lock().kept_open.push_back(ticket);
        }
        is_kept
    }

    fn decline(&self, endpoint: &Arc<Endpoint>, route: Route) {
        if let Route::Link(ticket) = route {
            self.outside(endpoint, |session, link| session.decline(link, &ticket));
        }
    }

    fn finish(&self, endpoint: &Arc<Endpoint>) {
        self.finish_call(endpoint);
    }

    fn before_fork(&self, endpoint: &Arc<Endpoint>) {
        self.open_relay(endpoint);
        self.relay_during_handler(endpoint);
    }

    fn set_tls(&self, endpoint: &Endpoint, policy: Option<Arc<Policy>>) -> Result<(), libc::c_int> {
        tls::set_policy(endpoint, policy).then_some(()).ok_or(libc::EISCONN)
    }

    fn reject(&self, endpoint: &Arc<Endpoint>) {
        let error = Malformed("a call's RPC header cannot be decoded").into();
        self.outside(endpoint, |session, link| session.fail(link, &error));
    }

    fn resume(&self, endpoint: &Arc<Endpoint>) {
        let state = &mut *self.state.lock();
        // If the parent has gone, this tells the client.
        if self.tls.get().is_some_and(|tls| tls.is_inherited()) {
            state.session.close(&mut state.link);
            return endpoint.notify();
        }
        self.note_written(endpoint, state, Ok(()));
        if Self::has_work(state) || !state.reading || state.link.is_some() {
            endpoint.notify();
        }
    }

    fn suspend(&self, endpoint: &Arc<Endpoint>) {
        end_link(endpoint, &crate::sys::Descriptor::lost());
        let state = &mut *self.state.lock();
        (state.flushing, state.awaits_memory, state.offer) = (Flushing::No, false, None);
    }

    fn linger(&self, endpoint: &Arc<Endpoint>, since: sys::Time, parting: Parting) {
        self.await_last_replies(endpoint, since, parting);
    }

    fn has_queued_replies(&self) -> bool {
        self.state.try_lock_briefly().is_some_and(|state| state.session.unsent() > 0)
    }

    fn close(&self, endpoint: &Arc<Endpoint>, socket: Option<OwnedFd>) {
        if let Some(outbox) = &self.outbox {
            if socket.is_some() { outbox.end() } else { outbox.close() }
        }
        let mut guard = self.state.lock();
        let state = &mut *guard;
        self.close_relay(endpoint, state);
        state.session.close(&mut state.link);
        self.perform(endpoint, state);
        if !state.logged {
            self.report(state, Transport::Tcp, format_args!("the client asked for no upgrade"));
        }
        (state.row, state.offer, state.inbox) = (Row::default(), None, Inbox::new(0));
        (state.counted, state.kept_open) = Default::default();
        if state.session.running() > 0 {
            state.closing = Some(Closing { _socket: socket.filter(|_| endpoint.has_workers()) });
        } else {
            drop((guard, socket));
            endpoint.service.ended();
        }
    }

    fn transport(&self, on_link: bool) -> &'static CStr {
        let state = self.state.lock();
        let link = state.link.as_ref().filter(|_| on_link);
        link.map_or(self.stream_transport, |link| link.transport()).name()
    }
}

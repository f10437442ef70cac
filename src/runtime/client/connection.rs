//! Making a call on a connection: encoding it towards the way that it will take, and sending it.

use super::departure::{Departure, send_timeout};
use super::long_call::LongCall;
use super::transports::Transports;
use super::turns::{Turn, Turns};
use super::waiters::{Guard, Waiters};
use super::{
    Calls, Channel, Encode, Marking, Observer, ServerName, Target, destination, reconnect,
};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTSEND, RPC_TIMEDOUT, Xdr};
use crate::config::{Transport, config};
use crate::message::{Encoder, Message};
use crate::pool;
use crate::proto::Ends;
use crate::proto::client::{Call, ClientSession, Exchanged, Expect, HandleId, Outcome, SlotIndex};
use crate::runtime::spin;
use crate::runtime::stream::{Outbox, STALL};
use crate::sys::limits::Descriptors;
use crate::sys::{self, Time, inherited_mutex, socket::Borrowed};
use crate::tls::{Policy, Session};
use crate::wire::rpc::Procedure;
use socket2::SockAddr;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// A mebibyte of data with its headers.
pub const DEFAULT_LARGEST_REPLY: usize = (1 << 20) + pool::SLACK;
/// How long a call that has no timeout waits for a transport that was asked for by name, or for
/// a standard server to take it.
pub(super) const PATIENCE: Duration = Duration::from_secs(25);
/// One-way calls go over the stream, which buffers more, if a link is full and silent this long.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a closing connection waits for a server that takes none of its last bytes.
const LINGER: Duration = Duration::from_secs(2);
/// How often a thread looks whether another has finished writing a call to the stream.
pub(super) const ENCODING_NAP: Duration = Duration::from_millis(10);

pub(super) struct Connection {
    /// A standard server has no stream.
    pub outbox: Option<Arc<Outbox>>,
    pub waiters: Waiters<Transports>,
    /// One-way calls leave one at a time, so that none waits for a later one.
    one_way: Turns,
    /// Other threads may hold it for longer than its handles do. Changed under the table's lock.
    handles: AtomicUsize,
}

inherited_mutex! {
    /// By descriptor, with the socket's inode. Handles on one socket share its connection, so that
    /// none takes another's replies.
    fn connections() -> BTreeMap<RawFd, (u64, Weak<Connection>)> = BTreeMap::new();
}

/// Zero if the descriptor is not open, and `None` if a filter refuses to say.
pub(super) fn try_inode_of(fd: RawFd) -> Option<u64> {
    match rustix::fs::fstat(&*Borrowed::new(fd)) {
        Ok(status) => Some(status.st_ino),
        Err(errno) => (errno == rustix::io::Errno::BADF).then_some(0),
    }
}

pub(super) fn inode_of(fd: RawFd) -> u64 {
    try_inode_of(fd).unwrap_or(0)
}

/// The connection on `fd` goes on with another socket.
pub(super) fn note_new_socket(fd: RawFd) {
    connections().entry(fd).and_modify(|(inode, _)| *inode = inode_of(fd));
}

/// How many attempts at a link the process has begun.
pub(super) static LINK_ATTEMPTS: AtomicU64 = AtomicU64::new(0);

/// Ends the links, and the attempts at one, if descriptors are short. Not if the user has asked for the
/// transport by name.
#[inline(never)]
fn give_links_back_if_needed() {
    if config().transport.is_some()
        || LINK_ATTEMPTS.load(Relaxed) == 0
        || !Descriptors::ThreeQuarters.are_used()
    {
        return;
    }
    // No attempt begins while descriptors are short, so one walk serves until there has been another.
    static ATTEMPTS_SEEN: AtomicU64 = AtomicU64::new(0);
    let attempts = LINK_ATTEMPTS.load(Relaxed);
    if ATTEMPTS_SEEN.swap(attempts, Relaxed) == attempts {
        return;
    }
    let all: Vec<_> = connections().values().filter_map(|(_, shared)| shared.upgrade()).collect();
    for Connection { waiters, .. } in all.iter().map(|connection| &**connection) {
        let (mut shared, why) = (waiters.lock_now(), Descriptors::shortage().to_string());
        shared.source.give_link_back(why);
        waiters.publish(&mut shared);
    }
}

/// A handle's share in a connection.
pub struct SharedConnection {
    pub(super) connection: Arc<Connection>,
    pub(super) send_size: usize,
}

impl SharedConnection {
    /// `fd` is a connected stream. Calls of up to `send_size` bytes are one fragment: a libtirpc
    /// server that has set `RPC_SVC_CONNMAXREC_SET` can decode no others.
    pub fn on_stream(fd: RawFd, send_size: usize) -> io::Result<Self> {
        give_links_back_if_needed();
        let inode = inode_of(fd);
        let mut connections = connections();
        let known = connections.get(&fd).filter(|(known, _)| *known == inode);
        let connection = known.and_then(|(_, shared)| shared.upgrade()).unwrap_or_else(|| {
            let outbox = Arc::new(Outbox::new(fd));
            Arc::new_cyclic(|this| Connection {
                waiters: Waiters::new(Transports::on_stream(this.clone(), outbox.clone(), inode)),
                outbox: Some(outbox),
                one_way: Turns::new(),
                handles: 0.into(),
            })
        });
        connection.handles.fetch_add(1, Relaxed);
        connections.insert(fd, (inode, Arc::downgrade(&connection)));
        Ok(Self { connection, send_size })
    }

    /// Connects to a standard RPC-over-RDMA server. Every call offers memory for a reply of
    /// `largest_reply` bytes.
    pub fn standard(
        server: SocketAddr,
        largest_reply: usize,
        deadline: Instant,
    ) -> io::Result<Self> {
        crate::tls::admit_standard_rdma()?;
        let (mut link, terms) = reconnect::connect_standard(server, deadline)?;
        // Better to learn now that not even one reply can be locked in memory.
        link.memory().stage(largest_reply)?;
        let ends = Ends { local: None, peer: Some(server) };
        let session = ClientSession::standard(&mut *link, terms, ends, largest_reply);
        let waiters = Waiters::new(Transports::on_link(session.into(), Some(link)));
        let connection =
            Connection { outbox: None, waiters, one_way: Turns::new(), handles: 1.into() };
        Ok(Self { connection: connection.into(), send_size: 0 })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Transports) -> T) -> T {
        let mut shared = self.connection.waiters.lock_now();
        let result = change(&mut shared.source);
        self.connection.waiters.publish(&mut shared);
        result
    }

    /// See [`Transports::secure`].
    pub fn secure(
        &self,
        policy: Option<Arc<Policy>>,
        service: Procedure,
        insists: bool,
    ) -> io::Result<()> {
        self.connection.waiters.lock().source.secure(policy, service, insists)
    }

    pub fn set_tls_host(&self, host: &CStr, is_fixed: bool) {
        self.connection.waiters.lock().source.set_tls_host(host, is_fixed)
    }

    pub fn tls(&self) -> Option<Arc<Session>> {
        self.connection.waiters.lock().source.tls().cloned()
    }

    /// Has it go on with a new connection to `target` whenever the last has ended, or no longer.
    pub fn set_target(&self, target: Option<Target>) {
        self.change(|source| match target {
            Some(target) => source.start_reconnecting(target),
            None => source.stop_reconnecting(),
        })
    }

    /// These three need a target.
    pub fn redirect(&self, name: ServerName) {
        self.change(|source| source.redirect(name))
    }

    pub fn set_silence(&self, limit: Duration) {
        self.change(|source| source.set_silence(limit))
    }

    /// Returns when the observer that `handle` had is no longer being told anything.
    pub fn set_observer(&self, handle: HandleId, new: Option<Observer>) {
        if let Some(old) = self.change(|source| source.set_observer(handle, new)) {
            old.stop();
        }
    }

    /// The server's address, if it has had a target.
    pub fn server(&self) -> Option<SockAddr> {
        self.connection.waiters.lock().source.server()
    }

    /// Why it has ended, if it has.
    pub fn failure(&self) -> Option<RpcError> {
        self.connection.waiters.lock().source.session.check().err()
    }

    /// Whether this thread is telling the observers of an event.
    pub fn is_in_notification(&self) -> bool {
        self.connection.waiters.lock().source.is_in_notification()
    }

    /// Must come before each call that has a target. False if it will be made on a new connection.
    pub fn is_connected(&self) -> bool {
        let mut shared = self.connection.waiters.lock_now();
        let reads = !shared.has_leader();
        shared.source.check_connection(reads);
        self.connection.waiters.publish(&mut shared);
        !shared.source.session.is_disconnected()
    }
}

impl Channel for SharedConnection {
    fn next_mark(&self, one_way: bool, asynchronous: bool) -> Option<Marking<'_>> {
        let Connection { outbox: Some(_), waiters, .. } = &*self.connection else { return None };
        // Such a call may wait for its link, and the server learns of us from the request for that.
        if matches!(config().transport, Some(Transport::Shm | Transport::Rdma))
            && let session = &waiters.lock().source.session
            && !session.is_disconnected()
        {
            return session.overlap.is_marking().then_some(Marking { mark: None, turn: None });
        }
        let turn = waiters.marking.take();
        let Transports { session, forks, .. } = &mut waiters.lock().source;
        if std::mem::replace(forks, sys::forks_made()) != *forks && !session.calls.any_unanswered()
        {
            session.overlap.note_fork();
        }
        let mark = session.next_mark(one_way, asynchronous);
        session.overlap.is_marking().then_some(Marking { mark, turn })
    }

    fn start(&self, call: &Call, encode: Encode, marking: Option<Turn>) -> Result<(), RpcError> {
        self.send(call, encode, marking, &|| ()).map_err(|error| *error)
    }

    #[inline]
    fn calls(&self) -> &dyn Calls {
        &self.connection.waiters
    }

    fn fd(&self) -> Option<RawFd> {
        self.connection.outbox.as_deref().map(Outbox::fd)
    }

    fn connection(&self) -> Option<&SharedConnection> {
        Some(self)
    }

    /// Whatever is sent next would be read as the rest of a call that timed out half written.
    fn leave_socket(&self) {
        if let Some(outbox) = self.connection.outbox.as_ref().filter(|outbox| outbox.backlog() > 0)
            && self.connection.handles.load(Relaxed) == 1
            && !self.connection.waiters.lock().source.inherited
            && outbox.flush_all(STALL).is_err()
        {
            outbox.close();
            let _ = Borrowed::new(outbox.fd()).shutdown(Shutdown::Write);
        }
    }
}

impl SharedConnection {
    /// Must be held around each one-way call. The call that has it may be waiting for a notification.
    pub fn take_one_way_turn(&self) -> Option<Turn<'_>> {
        let turns = &self.connection.one_way;
        turns.try_take().or_else(|| if self.is_in_notification() { None } else { turns.take() })
    }

    /// Makes a call that expects a reply, and waits for its outcome. `want_marks` is told if later calls
    /// are to ask for [marks](Marking).
    #[inline(always)]
    pub fn call(
        &self,
        call: &Call,
        encode: impl FnMut(*mut Xdr) -> bool,
        want_marks: &dyn Fn(),
    ) -> Outcome {
        match self.encode(call, encode)? {
            Some((message, is_prepared)) => {
                self.connection.exchange(call, message, is_prepared, want_marks)
            }
            None => self.calls().finish(call.header.xid),
        }
    }

    /// The same for any call, without the wait for a reply.
    #[inline(always)]
    pub fn send(
        &self,
        call: &Call,
        encode: impl FnMut(*mut Xdr) -> bool,
        marking: Option<Turn>,
        want_marks: &dyn Fn(),
    ) -> Result<(), Box<RpcError>> {
        let connection = &*self.connection;
        let mut shared = match self.encode(call, encode)? {
            Some((message, is_prepared)) => {
                let mut shared = connection.waiters.lock_now();
                let submitted =
                    connection.submit(&mut shared, call, message, is_prepared, want_marks);
                connection.waiters.started(&mut shared, call);
                submitted?;
                shared
            }
            None => connection.waiters.lock_now(),
        };
        if call.is_one_way() {
            drop(marking);
            connection.await_departure(&mut shared, call.expect)?;
        }
        Ok(())
    }

    /// A call's message, unless that has left by the stream meanwhile, and whether the connection has been
    /// prepared for it.
    #[inline(always)]
    fn encode(
        &self,
        call: &Call,
        encode: impl FnMut(*mut Xdr) -> bool,
    ) -> Result<Option<(Message, bool)>, Box<RpcError>> {
        let destination = call.places.then(destination::take);
        let mut long = LongCall::new(self, call);
        let encoded = Encoder::run(&long, encode);
        let is_prepared = long.is_begun();
        let mut message = match encoded {
            Ok(message) if !is_prepared => message,
            encoded => match long.finish(encoded)? {
                Some(whole) => whole,
                None => return Ok(None),
            },
        };
        // It has nothing left to drop.
        std::mem::forget(long);
        if let Some(destination) = destination.filter(|_| !call.is_one_way()) {
            message.set_destination(destination);
        }
        spin::note_message(message.len());
        Ok(Some((message, is_prepared)))
    }
}

impl Connection {
    /// Sends a call, and waits for its outcome.
    #[inline(always)]
    fn exchange(
        &self,
        call: &Call,
        message: Message,
        is_prepared: bool,
        want_marks: &dyn Fn(),
    ) -> Outcome {
        let (mut shared, is_steady) = self.waiters.lock_now_and_tell();
        if !is_steady || shared.source.is_upkeep_due() {
            return self.exchange_with_care(shared, call, message, is_prepared, want_marks);
        }
        let polls = shared.spinner.burst();
        let (open, burst) = shared.with_burst(polls);
        match open.source.exchange(call, message, burst) {
            Exchanged::Reply(reply) => {
                open.spinner.note_quick_wait();
                shared.unlock_as(true);
                spin::note_message(reply.len());
                Ok(reply)
            }
            Exchanged::Progress(slot) => self.go_on_waiting(shared, slot, true),
            Exchanged::Nothing(slot) => self.go_on_waiting(shared, slot, false),
        }
    }

    /// The same where something may need attention.
    #[inline(never)]
    fn exchange_with_care(
        &self,
        mut shared: Guard<Transports>,
        call: &Call,
        message: Message,
        is_prepared: bool,
        want_marks: &dyn Fn(),
    ) -> Outcome {
        match self.submit(&mut shared, call, message, is_prepared, want_marks) {
            Ok(slot) => self.await_outcome(shared, slot, true),
            Err(error) => {
                self.waiters.publish(&mut shared);
                Err(error)
            }
        }
    }

    #[cold]
    fn go_on_waiting(
        &self,
        mut shared: Guard<Transports>,
        slot: SlotIndex,
        has_progressed: bool,
    ) -> Outcome {
        shared.source.event(|_, _| ());
        if has_progressed {
            shared.spinner.note_quick_wait();
        }
        self.await_outcome(shared, slot, has_progressed)
    }

    #[inline(always)]
    fn await_outcome(
        &self,
        mut shared: Guard<Transports>,
        slot: SlotIndex,
        with_burst: bool,
    ) -> Outcome {
        let outcome = match with_burst {
            true => self.waiters.await_slot(&mut shared, slot),
            false => self.waiters.await_slot_after_burst(&mut shared, slot),
        };
        let Transports { session, link, .. } = &mut shared.source;
        let is_steady = session.is_steady(link) && shared.is_unshared();
        shared.unlock_as(is_steady);
        outcome
    }

    #[inline(always)]
    fn submit(
        &self,
        shared: &mut Guard<Transports>,
        call: &Call,
        message: Message,
        is_prepared: bool,
        want_marks: &dyn Fn(),
    ) -> Result<SlotIndex, Box<RpcError>> {
        if shared.source.is_upkeep_due() {
            self.keep_up(shared);
        }
        // A link that an asynchronous call is to wait for may have been refused during its encoding.
        if shared.source.link.is_none()
            && (!is_prepared || call.asynchronous && config().transport.is_some())
        {
            self.prepare(shared, call)?;
            if shared.source.session.overlap.is_marking() {
                want_marks();
            }
        }
        shared.source.count(call);
        let submitted = shared.source.event(
            #[inline(always)]
            |session, link| session.submit(link, call, message),
        );
        if shared.source.session.has_queued() {
            Self::attend_to_queue(shared, submitted.as_ref().ok().copied());
        }
        submitted
    }

    /// The call in `slot` may have been queued.
    #[cold]
    fn attend_to_queue(shared: &mut Guard<Transports>, slot: Option<SlotIndex>) {
        if let Some(slot) = slot.filter(|_| shared.source.is_in_notification()) {
            shared.source.event(|session, link| session.put_first(link, slot));
        }
        // The credit that it lacks may have come, and its caller may not be back for a while.
        if !shared.has_leader() {
            shared.drain();
        }
    }

    /// What calls do by the clock.
    #[cold]
    fn keep_up(&self, shared: &mut Guard<Transports>) {
        if shared.source.is_time_to_check_descriptors() {
            shared.unlocked(give_links_back_if_needed);
        }
        let reads = !shared.has_leader();
        shared.source.check_socket(reads);
        shared.source.keep_alive();
    }

    /// Readies the way for a call, and waits for the transport that the settings name.
    #[inline(never)]
    pub(super) fn prepare(
        &self,
        shared: &mut Guard<Transports>,
        call: &Call,
    ) -> Result<(), Box<RpcError>> {
        let reads = !shared.has_leader();
        if shared.source.prepare(call, reads).is_none() {
            return Ok(shared.source.session.check()?);
        }
        let began = Time::now();
        let deadline = match call.expect {
            Expect::Reply(timeout) => began + timeout,
            Expect::ReplyBy(deadline) => deadline,
            _ => began + self.outbox.as_deref().and_then(send_timeout).unwrap_or(PATIENCE),
        };
        let finished = self.waiters.wait_until(shared, |Transports { session, .. }| {
            (session.upgrade.is_under_way() && !session.has_failed()).then_some(deadline)
        });
        let Transports { session, link, .. } = &shared.source;
        let error = match finished.map_err(|error| RpcError::io(RPC_CANTSEND, &error))? {
            _ if link.is_some() || session.has_failed() || session.is_disconnected() => {
                return Ok(session.check()?);
            }
            true => session.lacks_transport(RPC_CANTSEND, libc::EPROTONOSUPPORT),
            // To its caller, a timeout would mean that it has been sent.
            false if call.is_one_way() => session.lacks_transport(RPC_CANTSEND, libc::EAGAIN),
            false => session.lacks_transport(RPC_TIMEDOUT, 0),
        };
        if session.upgrade.is_under_way() {
            shared.source.event(|session, link| session.note_waited_in_vain(link, began));
            self.waiters.publish(shared);
        }
        Err(error.into())
    }

    /// Waits while the link is behind with one-way calls, and gives it up if that lasts.
    fn await_handover(&self, shared: &mut Guard<Transports>, batched: bool) -> io::Result<()> {
        let behind = |Transports { session, link, .. }: &Transports| {
            link.is_some() && !session.has_handed_over(link, batched)
        };
        if behind(&shared.source) {
            let patience = if self.outbox.is_some() { HANDOVER_TIMEOUT } else { PATIENCE };
            let began = Time::now();
            let deadline = |source: &mut Transports| {
                behind(source).then(|| began.max(source.session.last_answer) + patience)
            };
            if !self.waiters.wait_until(shared, deadline)? {
                let why = "the server is not taking one-way calls";
                shared.source.event(|session, link| session.fail_over(link, why));
            }
        }
        Ok(())
    }

    /// Returns when a one-way call has left, or for a batched one, is in line to.
    #[inline(never)]
    pub(super) fn await_departure(
        &self,
        shared: &mut Guard<Transports>,
        expect: Expect,
    ) -> Result<(), RpcError> {
        let departure = Departure::default();
        let stuck = |source: &mut Transports| {
            let is_held = source.session.holds_one_way() && !source.is_in_notification();
            let is_queued = is_held || source.session.has_queued_one_way();
            departure.next_look(source, is_queued)
        };
        self.await_handover(shared, expect == Expect::Batched)
            .and_then(|()| self.waiters.wait_while(shared, stuck))
            .map_err(|error| RpcError::io(RPC_CANTSEND, &error))?;
        let session = &shared.source.session;
        session.outage().map_or_else(|| session.check(), |cause| Err(cause.clone()))
    }
}

impl Drop for SharedConnection {
    /// The last leaves the socket a valid RPC stream, with every one-way call on its way. From then on
    /// nothing touches its descriptor, whose number the program may give to another file.
    fn drop(&mut self) {
        let (connection, mut connections) = (&*self.connection, connections());
        if connection.handles.fetch_sub(1, Relaxed) > 1 {
            return;
        }
        if let Some(fd) = self.fd()
            && connections.get(&fd).is_some_and(|(_, known)| known.as_ptr() == connection)
        {
            connections.remove(&fd);
        }
        drop(connections);
        let mut shared = connection.waiters.lock();
        if !shared.source.inherited {
            shared.source.report_last();
            // Nobody is left to tell of a failure.
            let _ = connection.await_handover(&mut shared, false);
            if let Some(outbox) = &connection.outbox {
                let _ = outbox.flush_all(LINGER);
            }
        }
        shared.source.abandon();
    }
}

//! Making a call on a connection: encoding it towards the way that it will take, and sending it.

use super::departure::Departure;
use super::reconnect::{self, Target};
use super::transports::Transports;
use super::turns::Turns;
use super::waiters::{Guard, Waiters};
use super::{Calls, Channel, Encode, Marking, destination, unencodable};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTSEND, RPC_TIMEDOUT};
use crate::config::config;
use crate::message::{Encoder, Message, Sink};
use crate::pool::{self, Span};
use crate::proto::Ends;
use crate::proto::client::{Call, ClientSession, Expect};
use crate::proto::rpcrdma::Staging;
use crate::runtime::spin;
use crate::runtime::stream::{Outbox, RecordWriter, STALL};
use crate::stats;
use crate::sys::limits::Descriptors;
use crate::sys::{self, Time, View, inherited_mutex, socket::Borrowed};
use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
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
const PATIENCE: Duration = Duration::from_secs(25);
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

fn inode_of(fd: RawFd) -> u64 {
    rustix::fs::fstat(&*Borrowed::new(fd)).map_or(0, |status| status.st_ino)
}

/// The connection on `fd` goes on with another socket.
pub(super) fn note_new_socket(fd: RawFd) {
    connections().entry(fd).and_modify(|(inode, _)| *inode = inode_of(fd));
}

/// Ends the links if descriptors are short. Not if the user has asked for the transport by name.
#[inline(never)]
fn give_links_back_if_needed() {
    if config().transport.is_some()
        || stats::UPGRADES.get() == 0
        || !Descriptors::ThreeQuarters.are_used()
    {
        return;
    }
    // No link is made while descriptors are short, so one walk serves until there has been another.
    static UPGRADES_SEEN: AtomicU64 = AtomicU64::new(0);
    let upgrades = stats::UPGRADES.get();
    if UPGRADES_SEEN.swap(upgrades, Relaxed) == upgrades {
        return;
    }
    let all: Vec<_> = connections().values().filter_map(|(_, shared)| shared.upgrade()).collect();
    for Connection { waiters, .. } in all.iter().map(|connection| &**connection) {
        let (mut shared, why) = (waiters.lock_now(), Descriptors::shortage().to_string());
        shared.source.event(|session, link| session.fail_over(link, &why));
        waiters.publish(&mut shared);
    }
}

/// A handle's share in a connection.
pub struct SharedConnection {
    pub(super) connection: Arc<Connection>,
    send_size: usize,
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
            let waiters = Waiters::new(Transports::on_stream(outbox.clone()));
            Arc::new(Connection {
                outbox: Some(outbox),
                waiters,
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

    /// Has it go on with a new connection to `target` whenever the last has ended, or no longer.
    pub fn set_target(&self, target: Option<Target>) {
        let mut shared = self.connection.waiters.lock_now();
        shared.source.set_target(target);
        self.connection.waiters.publish(&mut shared);
    }

    /// Must come before each call that has a target. False if it will be made on a new connection.
    pub fn is_connected(&self) -> bool {
        let mut shared = self.connection.waiters.lock_now();
        let reads = !shared.has_leader();
        shared.source.check_connection(reads);
        self.connection.waiters.publish(&mut shared);
        !shared.source.session.is_disconnected()
    }

    /// The stream is relayed between these, to a server that has said whether it has `workers`.
    pub fn set_relayed(&self, ends: Ends, workers: bool) {
        let mut shared = self.connection.waiters.lock();
        shared.source.session.upgrade.ends = ends;
        shared.source.session.overlap.hear(Ok(workers));
        self.connection.waiters.publish(&mut shared);
    }
}

impl Channel for SharedConnection {
    fn next_mark(&self, one_way: bool, asynchronous: bool) -> Option<Marking<'_>> {
        let Connection { outbox: Some(_), waiters, .. } = &*self.connection else { return None };
        let turn = waiters.marking.take();
        let Transports { session, forks, .. } = &mut waiters.lock().source;
        if std::mem::replace(forks, sys::forks_made()) != *forks && !session.calls.any_unanswered()
        {
            session.overlap.note_fork();
        }
        let mark = session.next_mark(one_way, asynchronous);
        session.overlap.is_marking().then_some(Marking { mark, turn })
    }

    #[inline]
    fn start(&self, call: &Call, encode: Encode) -> Result<(), RpcError> {
        let connection = &*self.connection;
        let _turn = call.is_one_way().then(|| connection.one_way.take());
        let route = Route {
            connection,
            call,
            record: connection.outbox.as_deref().map(Outbox::record),
            send_size: self.send_size,
            staging: OnceCell::new(),
            streamed: Cell::new(false),
        };
        let destination = call.places.then(destination::take);
        let mut encoded = Encoder::run(&route, config().max_message, encode).map_err(unencodable);
        if let (Some(destination), Ok(message), false) =
            (destination, &mut encoded, call.is_one_way())
        {
            message.set_destination(destination);
        }
        if route.streamed.get() {
            return connection.finish_streamed(call, encoded, route);
        }
        match route.staging.get() {
            Some(Err(error)) => Err(error.clone()),
            prepared => connection.send(call, encoded?, prepared.is_some()),
        }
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

impl Connection {
    #[inline]
    fn send(&self, call: &Call, message: Message, prepared: bool) -> Result<(), RpcError> {
        if self.outbox.is_none() && message.len() > pool::LARGEST_CHUNK {
            let cause = format!("a standard RDMA call holds at most {} bytes", pool::LARGEST_CHUNK);
            return Err(RpcError::with(RPC_CANTSEND, libc::EMSGSIZE).because(cause));
        }
        spin::note_message(message.len());
        let mut shared = self.waiters.lock_now();
        if shared.source.is_time_to_check_descriptors() {
            shared.unlocked(give_links_back_if_needed);
        }
        shared.source.keep_alive();
        if shared.source.link.is_none() && !prepared {
            self.prepare(&mut shared, call)?;
        }
        shared.source.count(call);
        let submitted = shared.source.event(|session, link| session.submit(link, call, message));
        // The credit that it lacks may have come, and its caller may not be back for a while.
        if shared.source.session.has_queued() && !shared.has_leader() {
            shared.drain();
        }
        self.waiters.started(&mut shared, call);
        submitted?;
        if call.is_one_way() { self.await_departure(&mut shared, call.expect) } else { Ok(()) }
    }

    /// Sends what the encoder has left of a call that has begun to leave.
    fn finish_streamed(
        &self,
        call: &Call,
        rest: Result<Message, RpcError>,
        route: Route,
    ) -> Result<(), RpcError> {
        let record = route.record.expect("it has been written to");
        let sent = rest.as_ref().map_or(Ok(()), |rest| record.finish(rest));
        drop(record);
        let mut shared = self.waiters.lock_now();
        shared.source.note_streamed(call.header.xid);
        shared.source.note_written(sent);
        shared.source.event(|session, link| session.finish_streamed(link));
        shared.source.count(call);
        shared
            .source
            .event(|session, link| rest.is_err().then(|| session.finish(link, call.header.xid)));
        self.waiters.started(&mut shared, call);
        rest?;
        if call.is_one_way() { self.await_departure(&mut shared, call.expect) } else { Ok(()) }
    }

    /// Readies the way for a call, and waits for the transport that the settings name.
    #[inline(never)]
    fn prepare(&self, shared: &mut Guard<Transports>, call: &Call) -> Result<(), RpcError> {
        let reads = !shared.has_leader();
        let Some(named) = shared.source.prepare(call, reads) else {
            return shared.source.session.check();
        };
        let timeout = if let Expect::Reply(timeout) = call.expect { timeout } else { PATIENCE };
        let deadline = Time::now() + timeout;
        let finished = self.waiters.wait_until(shared, |Transports { session, .. }| {
            (session.upgrade.is_under_way() && !session.has_failed()).then_some(deadline)
        });
        let Transports { session, link, .. } = &shared.source;
        let error = match finished.map_err(|error| RpcError::io(RPC_CANTSEND, &error))? {
            _ if link.is_some() || session.has_failed() || session.is_disconnected() => {
                return session.check();
            }
            true => RpcError::with(RPC_CANTSEND, libc::EPROTONOSUPPORT),
            false => RpcError::new(RPC_TIMEDOUT),
        };
        Err(error.because(format!("RDMARPC_TRANSPORT={named}, but {}", session.upgrade.reason())))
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
    fn await_departure(
        &self,
        shared: &mut Guard<Transports>,
        expect: Expect,
    ) -> Result<(), RpcError> {
        let departure = Departure::default();
        let stuck = |source: &mut Transports| {
            let is_queued = source.session.has_queued_one_way();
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
            let _ = connection.outbox.as_ref().map(|outbox| outbox.flush_all(LINGER));
        }
        shared.source.abandon();
    }
}

/// Where a long call is encoded to. A short one never asks.
struct Route<'a> {
    connection: &'a Connection,
    call: &'a Call,
    record: Option<RecordWriter<'a>>,
    send_size: usize,
    /// The link's memory, or `None` for the stream, once the call has been prepared.
    staging: OnceCell<Result<Option<Staging>, RpcError>>,
    /// The session counts the call as sent.
    streamed: Cell<bool>,
}

impl Route<'_> {
    fn staging(&self) -> Option<Option<&Staging>> {
        let staging = self.staging.get_or_init(|| {
            let mut shared = self.connection.waiters.lock_now();
            self.connection.prepare(&mut shared, self.call)?;
            Ok(shared.source.session.staging())
        });
        staging.as_ref().ok().map(Option::as_ref)
    }

    /// Takes the stream for the call, if it is free and the session agrees.
    fn open(&self, record: &RecordWriter) -> bool {
        let mut shared = self.connection.waiters.lock_now();
        let opened = shared.source.event(|session, link| session.may_stream(link, self.call))
            && record.open();
        if opened {
            self.streamed.set(true);
            shared.source.session.submit_streamed(self.call);
        }
        opened
    }
}

impl Sink for Route<'_> {
    fn stage(&self, position: usize, len: usize) -> Option<Span> {
        self.staging()?.filter(|_| !self.streamed.get())?.stage(position, len)
    }

    fn admit(&self, bytes: View) -> Option<Span> {
        // A one-way call returns before the server has read it. A timeout takes lent memory back
        // by ending the link, which a standard connection would not survive.
        let lendable = !self.call.is_one_way() && self.record.is_some();
        let span = pool::borrow_back(bytes).filter(|_| lendable)?;
        self.staging()??.memory.admit(&span).then_some(span)
    }

    fn fill(&self, span: &mut Span, bytes: View) {
        self.staging().flatten().expect("the span was staged there").memory.fill(span, bytes)
    }

    fn drain(&self, slices: &[View]) -> bool {
        let Some(record) = &self.record else { return false };
        let len: usize = slices.iter().map(|slice| slice.len()).sum();
        let takes_stream =
            |staging: Option<&Staging>| staging.is_none_or(|it| it.prefers_stream(len));
        let open = self.streamed.get()
            || len >= self.send_size
                && self.staging().is_some_and(takes_stream)
                && self.open(record);
        if open {
            spin::note_message(len);
            record.send_fragments(slices);
        }
        open
    }
}

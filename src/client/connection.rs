//! Calls on a stream socket, and on the link that it may be upgraded to.

use super::carrier::Carrier;
use super::desk::{Desk, Guard, Seat, Source};
use super::{Call, Channel, Encode, Expect, unencodable};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTSEND, RPC_TIMEDOUT};
use crate::config::{Transport, config};
use crate::message::{Encoder, Message, Sink};
use crate::pool::{self, Span};
use crate::sys::View;
use crate::sys::{inherited_mutex, socket::Borrowed};
use crate::transport::rpcrdma::{Requester, Staging};
use crate::transport::stream::{Outbox, Pace, Record};
use crate::transport::upgrade::Ends;
use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// Calls to rpcbind stay on the stream, whatever the settings.
pub const RPCBIND: u32 = 100_000;
/// How long a call that has no timeout waits for a transport that was asked for by name.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(25);
/// One-way calls that a link cannot take within this time go over the stream, which buffers more.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a closing connection waits for a server that takes none of its last bytes.
const LINGER: Duration = Duration::from_secs(2);

struct Connection {
    outbox: Arc<Outbox>,
    desk: Desk<Carrier>,
}

inherited_mutex! {
    /// By descriptor, with the socket's inode. Handles on one socket share its connection, so that
    /// none takes another's replies.
    fn connections() -> BTreeMap<RawFd, (u64, Weak<Connection>)> = BTreeMap::new();
}

/// A handle's share in a connection.
pub struct Stream {
    connection: ManuallyDrop<Arc<Connection>>,
    send_size: usize,
}

impl Stream {
    /// The stream leads to a tunnel between these.
    pub fn stand_for(&self, ends: Ends) {
        self.connection.desk.lock().source.upgrade.ends = ends;
    }

    /// `fd` is a connected stream. Calls of up to `send_size` bytes are one fragment: a libtirpc
    /// server that has set `RPC_SVC_CONNMAXREC_SET` can decode no others.
    pub fn new(fd: RawFd, send_size: usize) -> io::Result<Self> {
        let inode = rustix::fs::fstat(&*Borrowed::new(fd))?.st_ino;
        let mut connections = connections();
        let known = connections
            .get(&fd)
            .filter(|(known, _)| *known == inode)
            .and_then(|(_, shared)| shared.upgrade());
        let connection = known.unwrap_or_else(|| {
            let outbox = Arc::new(Outbox::new(fd));
            Arc::new(Connection { desk: Desk::new(Carrier::new(outbox.clone())), outbox })
        });
        connections.insert(fd, (inode, Arc::downgrade(&connection)));
        Ok(Self { connection: ManuallyDrop::new(connection), send_size })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is the only drop, and the field is not used again.
        let Some(connection) = Arc::into_inner(unsafe { ManuallyDrop::take(&mut self.connection) })
        else {
            return;
        };
        let (fd, mut connections) = (connection.outbox.fd(), connections());
        if connections.get(&fd).is_some_and(|(_, shared)| shared.strong_count() == 0) {
            connections.remove(&fd);
        }
        drop(connections);
        match connection.desk.is_orphaned() {
            true => std::mem::forget(connection),
            false => connection.close(),
        }
    }
}

impl Connection {
    /// Leaves the socket a valid RPC stream, with every one-way call on its way.
    fn close(self) {
        let mut seat = self.desk.lock();
        if !seat.source.inherited {
            seat.source.upgrade.report_last();
            // Nobody is left to tell of a failure.
            let _ = self.hand_over(&mut seat, |requester| !requester.has_handed_over());
            let _ = self.outbox.flush_down_to(0, Some(LINGER));
        }
    }

    /// Makes sure of the transport that the settings name.
    fn require(
        &self,
        seat: &mut Guard<Carrier>,
        named: Transport,
        expect: Expect,
    ) -> Result<(), RpcError> {
        let deadline = Instant::now()
            + if let Expect::Reply(timeout) = expect { timeout } else { UPGRADE_TIMEOUT };
        let under_way = |seat: &Seat<Carrier>| {
            seat.source.upgrade.is_under_way() && seat.source.failure.is_none()
        };
        let finished = self.desk.wait(seat, |seat| under_way(seat).then_some(deadline));
        let error = match finished.map_err(|error| RpcError::io(RPC_CANTSEND, &error))? {
            _ if seat.source.requester().is_some() || seat.source.failure.is_some() => {
                return Ok(());
            }
            true => RpcError::with(RPC_CANTSEND, libc::EPROTONOSUPPORT),
            false => RpcError::new(RPC_TIMEDOUT),
        };
        Err(error
            .because(format!("RDMARPC_TRANSPORT={named}, but {}", seat.source.upgrade.reason())))
    }

    /// Readies the way for a call.
    #[inline]
    fn prepare(&self, seat: &mut Guard<Carrier>, call: &Call) -> Result<(), RpcError> {
        if seat.source.requester().is_none()
            && seat.source.failure.is_none()
            && call.header.procedure.program != RPCBIND
        {
            let Seat { source, calls, .. } = &mut **seat;
            source.prepare(call.expect, calls);
            if let Some(named) =
                config().transport.filter(|&named| named != source.upgrade.transport())
            {
                self.require(seat, named, call.expect)?;
            }
        }
        seat.source.failure.clone().map_or(Ok(()), Err)
    }

    /// Waits while the link is `behind` with one-way calls, and then for the stream's backlog.
    fn hand_over(
        &self,
        seat: &mut Guard<Carrier>,
        behind: impl Fn(&Requester) -> bool,
    ) -> io::Result<()> {
        if seat.source.requester().is_some_and(&behind) {
            let deadline = Instant::now() + HANDOVER_TIMEOUT;
            if !self.desk.wait(seat, |seat| {
                seat.source.requester().is_some_and(&behind).then_some(deadline)
            })? {
                let Seat { source, calls, .. } = &mut **seat;
                source
                    .fail_over(&io::Error::other("the server is not taking one-way calls"), calls);
            }
        }
        Ok(())
    }

    /// Returns when a one-way call has left, or for a batched one, is in line to.
    fn see_off(&self, seat: &mut Guard<Carrier>, expect: Expect) -> Result<(), RpcError> {
        let behind = |requester: &Requester| {
            if expect == Expect::Batched {
                requester.is_backed_up()
            } else {
                !requester.has_handed_over()
            }
        };
        // Like libtirpc's write, this waits for the server as long as it takes.
        let stuck = |seat: &Seat<Carrier>| {
            (self.outbox.backlog() > 0 && seat.source.failure.is_none())
                .then(|| Instant::now() + LINGER)
        };
        let waited = self.hand_over(seat, behind).and_then(|()| self.desk.wait(seat, stuck));
        waited.map_err(|error| RpcError::io(RPC_CANTSEND, &error))?;
        seat.source.failure.clone().map_or(Ok(()), Err)
    }

    /// Sends what the encoder has left. The call has been prepared if some of it has been drained.
    #[inline]
    fn send(&self, call: &Call, message: Message, route: &Route) -> Result<(), RpcError> {
        let mut seat = self.desk.lock();
        if !route.record.is_open() {
            if !route.prepared.get() && seat.source.requester().is_none() {
                self.prepare(&mut seat, call)?;
            }
            if seat.source.open_link().is_some() {
                let Seat { source, calls, .. } = &mut *seat;
                source.submit(call, message, calls);
                return self.sent(seat, call.expect);
            }
        }
        seat.source.failure.clone().map_or(Ok(()), Err)?;
        seat.source.note_streamed(call.header.xid, !matches!(call.expect, Expect::Reply(_)));
        seat.source.count(call);
        seat.calls.add(call);
        let pace = if call.expect == Expect::Batched { Pace::Held } else { Pace::Now };
        if let Err(error) = Guard::unlocked(&mut seat, || route.record.finish(&[], &message, pace))
        {
            let Seat { source, calls, .. } = &mut *seat;
            source.fail(RpcError::io(RPC_CANTSEND, &error), calls);
        }
        self.sent(seat, call.expect)
    }

    #[inline(always)]
    fn sent(&self, mut seat: Guard<Carrier>, expect: Expect) -> Result<(), RpcError> {
        self.desk.publish(&mut seat);
        match expect {
            Expect::Reply(_) => Ok(()),
            _ => self.see_off(&mut seat, expect),
        }
    }
}

/// Where a long call is encoded to. A short one never asks.
struct Route<'a> {
    connection: &'a Connection,
    call: &'a Call,
    record: Record<'a>,
    send_size: usize,
    way: OnceCell<Result<Option<Staging>, RpcError>>,
    prepared: Cell<bool>,
}

impl Route<'_> {
    /// The link's memory, or `None` for the stream.
    fn way(&self) -> Option<Option<&Staging>> {
        let way = self.way.get_or_init(|| {
            let mut seat = self.connection.desk.lock();
            self.connection.prepare(&mut seat, self.call)?;
            self.prepared.set(true);
            Ok(seat.source.open_link().map(Requester::staging))
        });
        way.as_ref().ok().map(Option::as_ref)
    }
}

impl Sink for Route<'_> {
    fn stage(&self, position: usize, len: usize) -> Option<Span> {
        self.way()??.stage(position, len)
    }

    fn admit(&self, bytes: View) -> Option<Span> {
        // A one-way call returns before the server has read it.
        let span =
            pool::borrow_back(bytes).filter(|_| matches!(self.call.expect, Expect::Reply(_)))?;
        self.way()??.memory.admit(&span).then_some(span)
    }

    fn fill(&self, span: &mut Span, bytes: View) {
        self.way().flatten().expect("the span was staged there").memory.fill(span, bytes)
    }

    fn drain(&self, slices: &[View]) -> bool {
        let len: usize = slices.iter().map(|slice| slice.len()).sum();
        (len >= self.send_size || self.record.is_open())
            && matches!(self.way(), Some(None))
            && self.record.send_fragments(slices)
    }
}

impl Channel for Stream {
    #[inline]
    fn start(&self, call: &Call, encode: Encode) -> Result<(), RpcError> {
        let connection = &**self.connection;
        let route = Route {
            connection,
            call,
            record: connection.outbox.record(),
            send_size: self.send_size,
            way: OnceCell::new(),
            prepared: Cell::new(false),
        };
        let message = Encoder::run(&route, config().max_message, encode).map_err(unencodable)?;
        if let Some(Err(error)) = route.way.get() {
            return Err(error.clone());
        }
        connection.send(call, message, &route)
    }

    #[inline]
    fn desk(&self) -> &Desk<dyn Source> {
        &self.connection.desk
    }

    fn fd(&self) -> Option<RawFd> {
        Some(self.connection.outbox.fd())
    }
}

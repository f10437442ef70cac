//! One call, until it has been answered.

use super::Endpoint;
use super::any_source::AnySource;
use super::datagram::Sender;
use crate::abi::Xdr;
use crate::proto::server::{PlainCall, Ticket};
use crate::sys::Process;
use crate::wire::rpc::Xid;
use socket2::SockAddr;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static DEFERRED: AtomicUsize = AtomicUsize::new(0);

/// Whether some call has had no reply although its handler has returned.
pub(super) fn any_deferred() -> bool {
    DEFERRED.load(Relaxed) > 0
}

/// Counts a call in [`DEFERRED`].
struct Deferral(());

impl Deferral {
    fn new() -> Self {
        DEFERRED.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        DEFERRED.fetch_sub(1, Relaxed);
    }
}

/// The way back to a caller.
#[derive(Default)]
pub enum Route {
    #[default]
    Stream,
    Link(Ticket),
    Datagram(Box<Sender>),
}

impl Route {
    /// Where a datagram came from.
    #[inline(always)]
    pub fn sender(&self) -> Option<&SockAddr> {
        if let Self::Datagram(sender) = self { Some(&sender.address) } else { None }
    }

    #[inline(always)]
    pub fn plain_call(&self) -> Option<PlainCall> {
        if let Self::Link(Ticket::Plain(call)) = self { Some(*call) } else { None }
    }

    /// Any further reply takes the stream.
    #[inline(always)]
    pub fn use_up(&mut self) {
        match self {
            Self::Link(Ticket::Plain(..)) => std::mem::forget(std::mem::take(self)),
            _ => *self = Self::Stream,
        }
    }
}

/// Writes a whole reply with the given xid. It runs the program's routines.
pub type Encode<'a> = &'a mut dyn FnMut(*mut Xdr, Xid) -> bool;

/// A reply that is about to be sent.
pub struct Reply<'a> {
    pub xid: Xid,
    /// The source takes it when it has been used up.
    pub route: &'a mut Route,
    /// Whether this is a child of the process that received the call.
    pub forked: bool,
    /// Whether the call's handler is still running, so that an event loop will follow.
    pub in_handler: bool,
    pub encode: Encode<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unsent {
    /// The results could not be encoded, so the call may be answered otherwise.
    Unencodable,
    Failed,
}

/// Dropping it before a reply gives the call up.
pub struct Request {
    endpoint: Arc<Endpoint>,
    xid: Xid,
    /// `drop` leaves it with nothing to drop.
    route: ManuallyDrop<Route>,
    process: Process,
    deferral: Option<Deferral>,
}

impl Request {
    #[inline(always)]
    pub fn new(endpoint: &Arc<Endpoint>, xid: Xid, route: Route) -> Self {
        Self::received_by(Process::current(), endpoint, xid, route)
    }

    #[inline(always)]
    pub fn received_by(process: Process, endpoint: &Arc<Endpoint>, xid: Xid, route: Route) -> Self {
        let route = ManuallyDrop::new(route);
        Self { endpoint: endpoint.clone(), xid, route, process, deferral: None }
    }

    #[inline]
    pub fn xid(&self) -> Xid {
        self.xid
    }

    #[inline]
    pub fn is_on_link(&self) -> bool {
        matches!(*self.route, Route::Link(_))
    }

    /// Has a datagram's reply go to `address` with `xid`, which may be those of an earlier call.
    pub fn redirect(&mut self, address: SockAddr, xid: Xid) {
        if self.xid != xid
            || !matches!(&*self.route, Route::Datagram(sender) if sender.is(&address))
        {
            self.decline();
            (self.xid, *self.route) = (xid, Route::Datagram(Box::new(Sender::from(address))));
        }
    }

    /// It can still be answered only if the results were unencodable.
    #[inline(always)]
    pub fn reply(
        &mut self,
        in_handler: bool,
        encode: impl Fn(*mut Xdr, Xid) -> bool + Copy,
    ) -> Result<(), Unsent> {
        self.deferral = None;
        let (endpoint, route) = (&self.endpoint, &mut *self.route);
        match &endpoint.source {
            AnySource::Connection(connection)
                if matches!(route, Route::Link(_)) && self.process.is_current() =>
            {
                connection.reply_on_link(endpoint, (self.xid, route), in_handler, encode)
            }
            _ => self.reply_by_source(in_handler, &mut { encode }),
        }
    }

    #[inline(never)]
    fn reply_by_source(&mut self, in_handler: bool, encode: Encode) -> Result<(), Unsent> {
        let (xid, forked) = (self.xid, !self.process.is_current());
        let reply = &mut Reply { xid, route: &mut self.route, forked, in_handler, encode };
        self.endpoint.source.reply(&self.endpoint, reply)
    }

    /// Whether its link can wait for a reply that the program has promised.
    pub fn may_keep_open(&mut self) -> bool {
        self.deferral.get_or_insert_with(Deferral::new);
        self.process.is_current() && self.endpoint.source.may_keep_open(&self.endpoint, &self.route)
    }

    /// Has the client leave the call's shared memory alone for a while, even after the reply. False if
    /// it has none, or that cannot be done.
    pub fn keep_memory(&mut self) -> bool {
        self.process.is_current()
            && self.endpoint.source.keep_memory(&self.endpoint, &mut self.route)
    }

    #[inline(never)]
    fn decline(&mut self) {
        let route = std::mem::take(&mut *self.route);
        if self.process.is_current() {
            self.endpoint.source.decline(&self.endpoint, route);
        }
    }

    /// The handler has returned, and the reply may come at any time, or never.
    pub fn defer(&mut self) {
        self.deferral.get_or_insert_with(Deferral::new);
        if self.process.is_current() {
            self.endpoint.source.defer(&self.endpoint, &mut self.route);
        }
    }
}

impl Drop for Request {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(*self.route, Route::Stream) {
            self.decline();
        }
    }
}

pub type UnsentReply = (Unsent, Request);

/// Answers a call of this process's from its handler, and returns the reply's length. The call has no
/// [`Request`] unless that fails.
#[inline(always)]
pub fn reply_to_plain(
    endpoint: &Arc<Endpoint>,
    call: PlainCall,
    encode: impl FnMut(*mut Xdr, Xid) -> bool,
) -> Result<usize, Box<UnsentReply>> {
    match &endpoint.source {
        AnySource::Connection(it) => it.reply_to_plain(endpoint, call, encode),
        #[cfg(test)]
        AnySource::Other(_) => super::mock::reply_to_plain(endpoint, call, encode),
        #[cfg(not(test))]
        AnySource::Other(_) => unreachable!("only a connection has a link"),
    }
}

//! Services, their transports, and the loops that serve them.
//!
//! An [`Xprt`] is an `SVCXPRT`; its [`Origin`] is where its calls come from. The [`registry`] lists
//! each one's socket for the program or for `svc_run`. Whatever else the library waits for, links
//! above all, hides behind one more descriptor, the [`hub`].

mod acceptor;
#[cfg(test)]
mod bad_links;
mod cache;
mod connection;
mod datagram;
pub mod dispatch;
mod fast;
mod hub;
mod listener;
mod ops;
pub mod raw;
pub mod registry;
pub mod run;
pub mod services;
pub mod standard;
pub mod workers;
mod xprt;

pub use connection::open_connection;
pub use datagram::{DatagramSocket, open_datagram};
pub use listener::{MAX_RECORD, open_listener};
pub use xprt::{LEND_ALL, Xprt};

use crate::abi::{SvcXprt, XPRT_IDLE, Xdr};
use crate::message::Message;
use crate::sys::Process;
use crate::wire::rpc::Xid;
use libc::{c_int, c_uint, c_void};
use std::any::Any;
use std::ffi::CStr;

/// The way back to a caller.
pub enum Route {
    Stream,
    Link(fast::Ticket),
    Datagram(Box<datagram::Sender>),
}

pub struct Incoming {
    pub message: Message,
    pub route: Route,
}

/// A reply that is about to be sent.
pub struct Outgoing<'a> {
    /// As the program passed it: rpcbind changes its addresses.
    pub xprt: *mut SvcXprt,
    /// The origin changes it when the route has been used up.
    pub route: &'a mut Route,
    /// The process that received the call.
    pub process: Process,
    /// Whether the call's handler is still running, so that an event loop will follow.
    pub in_handler: bool,
    pub xid: Xid,
    /// Runs the program's routines, so no lock may be held around it.
    pub encode: &'a mut dyn FnMut(*mut Xdr, Xid) -> bool,
}

pub trait Origin: Any + Send + Sync {
    /// The next call, reading the socket if none is waiting. Never blocks.
    fn next(&self) -> Option<Incoming>;

    /// An `xprt_stat`.
    fn status(&self) -> c_int {
        XPRT_IDLE
    }

    /// Shows a call's sender in the C structure, which must be one of this origin's.
    unsafe fn show_caller(&self, _xprt: *mut SvcXprt, _call: &Incoming) {}

    /// A call's RPC header could not be decoded.
    fn reject(&self) {}

    /// `reply.xprt` must be one of this origin's.
    unsafe fn reply(&self, _reply: Outgoing) -> bool {
        false
    }

    /// The handler of a call from `next` has returned.
    fn finish(&self, _route: &mut Route) {}

    /// No reply will take `route` any more.
    fn release(&self, _route: &mut Route) {}

    /// `SVC_CONTROL`. `info` points to what the request takes.
    unsafe fn control(&self, _request: c_uint, _info: *mut c_void) -> bool {
        false
    }

    /// Calls may be waiting that no descriptor announces, or this process may be a new child.
    fn resume(&self) {}

    /// The process may end: sees that replies already made will arrive.
    fn linger(&self) {}

    /// The descriptor is about to be closed or handed back to the program.
    fn close(&self) {}

    /// What carried the call that has `route`.
    fn transport(&self, route: &Route) -> &'static CStr;
}

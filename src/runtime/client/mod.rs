//! The client's channels, and the threads that wait for replies on them.
//!
//! A [`Channel`] sends. Replies come from its [source](waiters::Source), where any number of threads
//! [wait](waiters) for their own.

mod any_channel;
mod backchannel;
mod background;
mod callbacks;
mod completions;
mod connection;
mod datagram;
mod deadlines;
mod departure;
pub mod destination;
mod event_fd;
mod long_call;
mod observer;
mod raw;
mod reconnect;
mod rsocket;
mod socket_settings;
mod target;
mod transports;
mod turns;
mod upgrade;
mod waiters;

pub use any_channel::AnyChannel;
pub use backchannel::Backchannel;
pub use callbacks::Callback;
pub use connection::{DEFAULT_LARGEST_REPLY, SharedConnection};
pub use datagram::Datagram;
pub use observer::Observer;
pub use raw::Raw;
pub use rsocket::OverRsocket;
pub use target::{Port, ServerName, Target};
pub use turns::{TimedOut, Turn, Turns};

use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTENCODEARGS, Xdr};
use crate::proto::client::{Call, HandleId, Outcome};
use crate::wire::mark::Mark;
use crate::wire::rpc::Xid;
use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;

/// Writes a whole call. It runs the program's routines, so no lock may be held around it.
pub type Encode<'a> = &'a mut dyn FnMut(*mut Xdr) -> bool;

/// A mark depends on the xid before it, so calls start one at a time while there may be one.
pub struct Marking<'a> {
    pub mark: Option<(Mark, Xid)>,
    pub turn: Option<Turn<'a>>,
}

pub trait Channel: std::any::Any + Send + Sync {
    /// Must come before each call, until it returns `None`.
    fn next_mark(&self, _one_way: bool, _asynchronous: bool) -> Option<Marking<'_>> {
        None
    }

    /// Encodes and sends a call. If it expects a reply, the channel's calls then include it. The turn
    /// of its [`Marking`] must end before any wait for the server.
    fn start(&self, call: &Call, encode: Encode, marking: Option<Turn>) -> Result<(), RpcError>;

    fn calls(&self) -> &dyn Calls;

    fn fd(&self) -> Option<RawFd>;

    /// The handle is about to go, and leaves the socket to the program.
    fn leave_socket(&self) {}

    fn as_datagram(&self) -> Option<&Datagram> {
        None
    }

    /// The connection to a server that carries its calls.
    fn connection(&self) -> Option<&SharedConnection> {
        None
    }
}

/// The calls in flight on a channel.
pub trait Calls {
    /// They are open while calls may overlap.
    fn turns(&self) -> &Turns;

    /// Sets whether the program wants calls to overlap, if it says, and tells whether they do.
    fn overlap(&self, requested: Option<bool>) -> bool;

    /// The program chooses xids from now on.
    fn stop_marking(&self);

    /// Awaits a reply to a call that was sent earlier.
    fn expect(&self, call: &Call) -> Result<(), RpcError>;

    /// Waits for a call's outcome.
    fn finish(&self, xid: Xid) -> Outcome;

    /// A call's outcome, if it has one or has timed out.
    fn try_finish(&self, xid: Xid) -> Option<Outcome>;

    fn cancel(&self, xid: Xid);

    /// Has [`completed`](Self::completed) give `context` to `owner` when a call has finished.
    fn watch(&self, xid: Xid, owner: HandleId, context: usize);

    /// Fills the start of `contexts` without waiting, and returns how many it has.
    fn completed(&self, owner: HandleId, contexts: &mut [usize]) -> usize;

    /// A descriptor that is readable when some asynchronous call should be polled.
    fn descriptor(&self) -> io::Result<RawFd>;

    /// The name of the transport, and why it is that one.
    fn status(&self) -> (&'static CStr, String);
}

#[cold]
fn unencodable(cause: Option<io::Error>) -> RpcError {
    let error = RpcError::new(RPC_CANTENCODEARGS);
    if let Some(cause) = cause { error.because(cause) } else { error }
}

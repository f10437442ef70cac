//! Client handles, and the calls in flight on them.
//!
//! A [`Handle`] encodes and decodes. Its [`Channel`] sends, and replies come to the channel's
//! [`desk`], where any number of threads wait for their own.

mod bell;
mod calls;
mod carrier;
mod connection;
mod datagram;
mod deadline;
mod desk;
mod estimate;
mod handle;
mod ops;
mod raw;
mod standard;
mod tunnel;
mod upgrade;

pub use connection::{RPCBIND, Stream};
pub use datagram::Datagram;
pub use handle::{Handle, Pending};
pub use ops::{into_client, private_of, read_duration};
pub use raw::Raw;
pub use standard::{DEFAULT_LARGEST_REPLY, Standard};
pub use tunnel::Tunnel;
pub use upgrade::UNDECIDED;

use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTENCODEARGS, Xdr};
use crate::wire::rpc::CallHeader;
use desk::{Desk, Source};
use libc::{c_uint, c_void};
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum Expect {
    /// A reply, within this time.
    Reply(Duration),
    /// No reply. The call leaves now.
    Nothing,
    /// No reply. The call may wait for a later one.
    Batched,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub header: CallHeader,
    pub expect: Expect,
    /// Large results will be given to the program where they arrive.
    pub lends: bool,
}

/// Writes a whole call. It runs the program's routines, so no lock may be held around it.
pub type Encode<'a> = &'a mut dyn FnMut(*mut Xdr) -> bool;

pub trait Channel: Send + Sync {
    /// Encodes and sends a call. If it expects a reply, the desk then knows of it.
    fn start(&self, call: &Call, encode: Encode) -> Result<(), RpcError>;

    fn desk(&self) -> &Desk<dyn Source>;

    fn fd(&self) -> Option<RawFd>;

    /// Datagram handles read their timeouts a little differently.
    fn is_datagram(&self) -> bool {
        false
    }

    /// The `clnt_control` requests that only this kind of channel has. `info` is not null, and
    /// points to what the request takes.
    unsafe fn control(&self, _request: c_uint, _info: *mut c_void) -> bool {
        false
    }
}

fn unencodable(cause: Option<io::Error>) -> RpcError {
    let error = RpcError::new(RPC_CANTENCODEARGS);
    cause.into_iter().fold(error, RpcError::because)
}

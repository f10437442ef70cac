//! The nettype "rdma": standard RPC-over-RDMA, which neither netconfig nor rpcbind knows of.

use super::clnt_create::Handle;
use crate::abi::c_memory::new_string;
use crate::abi::error::RpcError;
use crate::abi::{Dispatch, RPC_FAILED, RPC_SYSTEMERROR, RPC_UNKNOWNHOST};
use crate::capi::client;
use crate::capi::server::{Xprt, services};
use crate::proto::rpcrdma::STANDARD_PORT;
use crate::rpcbind::{Failure, Service, address};
use crate::runtime::client::{DEFAULT_LARGEST_REPLY, Port, ServerName, SharedConnection};
use crate::runtime::server::standard;
use crate::sys::socket::address_bytes;
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(25);
/// A reply's length must fit in a chunk's.
const MOST_REPLY: usize = i32::MAX as usize;

/// Whether `nettype` is "rdma", read as the other classes are.
pub fn is_named(nettype: &CStr) -> bool {
    nettype.to_bytes().trim_ascii().eq_ignore_ascii_case(b"rdma")
}

fn failure(error: io::Error) -> Failure {
    let errno = match error.kind() {
        ErrorKind::NotFound => libc::ENODEV,
        ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        ErrorKind::OutOfMemory => libc::ENOMEM,
        ErrorKind::AddrInUse => libc::EADDRINUSE,
        ErrorKind::PermissionDenied => libc::EACCES,
        _ => libc::EHOSTUNREACH,
    };
    Failure {
        status: RPC_SYSTEMERROR,
        error: RpcError::with(RPC_SYSTEMERROR, errno).because(error),
    }
}

/// Tries each address of `host`. Zero stands for the default port, and the default largest reply.
pub fn connect(
    host: &CStr,
    port: u16,
    service: Service,
    largest_reply: usize,
    timeout: Option<Duration>,
) -> Result<Handle, Failure> {
    let port = if port == 0 { STANDARD_PORT } else { port };
    let largest_reply =
        if largest_reply == 0 { DEFAULT_LARGEST_REPLY } else { largest_reply.min(MOST_REPLY) };
    let mut first_failure = None;
    for server in address::resolve(host, libc::AF_UNSPEC, port) {
        let deadline = Instant::now() + timeout.unwrap_or(CONNECT_TIMEOUT);
        match SharedConnection::standard(server, largest_reply, deadline) {
            Ok(channel) => {
                let handle =
                    client::Handle::new(Box::new(channel), service.program, service.version);
                let name =
                    ServerName { host: Some(host.into()), is_any_family: true, port: Port::Same };
                let made = client::into_client(handle, address_bytes(&server.into()));
                // SAFETY: the handle is new, and frees its netid.
                return unsafe {
                    (*made).cl_netid =
                        new_string(if server.is_ipv4() { b"rdma" } else { b"rdma6" });
                    Handle::adopt(made).map(|handle| handle.looked_up(name))
                };
            }
            Err(error) => _ = first_failure.get_or_insert(error),
        }
    }
    Err(first_failure.map_or(RPC_UNKNOWNHOST.into(), failure))
}

pub fn serve(service: Service, dispatch: Dispatch) -> Result<(), Failure> {
    standard::open_for_nettype(&Xprt::service).map_err(failure)?;
    match services::register(service, Some(c"rdma"), dispatch) {
        true => Ok(()),
        false => {
            Err(RpcError::new(RPC_FAILED).because("another routine serves that program").into())
        }
    }
}

//! `rpc/clnt.h`: handles for a host's name, a class of transports, or an address.

use super::convert::*;
use crate::abi::error::{RpcError, create_cause, create_error};
use crate::abi::*;
use crate::capi::clnt::{clnt_dg_create, clnt_vc_create};
use crate::capi::xdr::xdr_void;
use crate::rpcbind::lookup::{self, DEFAULT_TIMEOUT};
use crate::rpcbind::socket::{self, Kind};
use crate::rpcbind::{Failure, Service, nettype, reserved};
use crate::runtime::client::{Port, ServerName};
use crate::sys;
use crate::sys::socket::{Borrowed, address_from};
use libc::{c_char, c_int, c_uint, c_void, timeval};
use socket2::{SockAddr, Socket};
use std::ffi::CStr;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::ptr::{self, NonNull, null_mut};
use std::time::{Duration, Instant};

pub(super) const CLSET_RETRY_TIMEOUT: c_uint = 4;
pub(super) const CLGET_FD: c_uint = 6;
const CLSET_FD_CLOSE: c_uint = 8;
const CLSET_VERS: c_uint = 13;

/// The sizes of the send and receive buffers; zero is the default.
pub type Sizes = [c_uint; 2];

/// A live `CLIENT`, destroyed when dropped.
pub struct Handle(NonNull<Client>);

impl Handle {
    /// Takes what a creation function returned, and its `rpc_createerr` if that is null.
    pub unsafe fn adopt(client: *mut Client) -> Result<Self, Failure> {
        NonNull::new(client).map(Self).ok_or_else(|| {
            let CreateErr { cf_stat, cf_error } = *create_error();
            Failure {
                status: cf_stat,
                error: RpcError { cause: create_cause(), ..cf_error.into() },
            }
        })
    }

    /// Makes a handle on `socket`, which stays the caller's to close.
    pub fn on(
        socket: &Socket,
        kind: Kind,
        server: &SockAddr,
        service: Service,
        sizes: Sizes,
    ) -> Result<Self, Failure> {
        let create = if kind.is_stream() { clnt_vc_create } else { clnt_dg_create };
        let (fd, Service { program, version }) = (socket.as_raw_fd(), service);
        // SAFETY: the address outlives the call, which copies it.
        unsafe { Self::adopt(create(fd, &as_netbuf(server), program, version, sizes[0], sizes[1])) }
    }

    pub fn as_ptr(&self) -> *mut Client {
        self.0.as_ptr()
    }

    fn ops(&self) -> ClntOps {
        // SAFETY: the handle is live.
        unsafe { *(*self.as_ptr()).cl_ops }
    }

    /// `value` must be of the type that `request` takes.
    pub unsafe fn control<T>(&self, request: c_uint, value: &mut T) {
        if let Some(control) = self.ops().cl_control {
            control(self.as_ptr(), request, ptr::from_mut(value).cast());
        }
    }

    fn owning(self, socket: Socket) -> Self {
        // SAFETY: the request ignores its value.
        unsafe { self.control(CLSET_FD_CLOSE, &mut socket.into_raw_fd()) };
        self
    }

    fn named(self, transport: Option<Transport>) -> Self {
        let [netid, device] =
            transport.map_or([c""; 2], |transport| [transport.netid, transport.device]);
        let client = self.as_ptr();
        // SAFETY: the handle is live, and its names are null or `malloc` memory.
        unsafe {
            replace_string(&raw mut (*client).cl_netid, netid);
            replace_string(&raw mut (*client).cl_tp, device);
        }
        self
    }

    /// Notes how the server was found.
    pub(super) fn looked_up(self, name: ServerName) -> Self {
        // SAFETY: the handle is live.
        let private = unsafe { crate::capi::client::private_of(self.as_ptr()) };
        if let Some(it) = private {
            if let Some((connection, host)) = it.handle.channel.connection().zip(name.host.as_ref())
            {
                connection.set_tls_host(host, false);
            }
            _ = it.handle.reconnection.name.set(name);
        }
        self
    }

    fn error(&self) -> RpcError {
        let mut error = RpcErr::default();
        // SAFETY: the handle is live.
        self.ops().cl_geterr.inspect(|get| unsafe { get(self.as_ptr(), &mut error) });
        error.into()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and ours.
        self.ops().cl_destroy.inspect(|destroy| unsafe { destroy(self.as_ptr()) });
    }
}

/// Hands what `body` makes to the program, or sets `rpc_createerr`.
pub fn creating(body: impl FnOnce() -> Result<Handle, Failure>) -> *mut Client {
    let handle = reporting(|| check_settings().and_then(|()| body()));
    handle.map_or(null_mut(), |handle| std::mem::ManuallyDrop::new(handle).as_ptr())
}

/// A handle on a socket of the program's.
pub(super) fn on_given_socket(
    socket: &Socket,
    transport: Option<Transport>,
    server: Option<SockAddr>,
    service: Service,
    sizes: Sizes,
) -> Result<Handle, Failure> {
    let (kind, _) = Kind::of_socket(socket)?;
    let server = server.or_else(|| socket.peer_addr().ok()).ok_or(RPC_UNKNOWNADDR)?;
    check_family(kind, &server)?;
    if transport.is_some() && kind.protocol == libc::IPPROTO_TCP {
        let _ = socket.set_tcp_nodelay(true);
    }
    if kind.is_stream() {
        socket::connect(socket, &server, None)?;
    }
    Ok(Handle::on(socket, kind, &server, service, sizes)?.named(transport))
}

/// A handle that closes its socket. `flags` are those of socket(2).
pub(super) fn on_new_socket(
    transport: Transport,
    flags: c_int,
    server: &SockAddr,
    service: Service,
    sizes: Sizes,
    deadline: Option<Instant>,
) -> Result<Handle, Failure> {
    let kind = transport.kind;
    check_family(kind, server)?;
    let socket = kind.open(if kind.is_stream() { flags | libc::SOCK_NONBLOCK } else { flags })?;
    reserved::bind_if_allowed(&socket, kind.family);
    if kind.protocol == libc::IPPROTO_TCP {
        let _ = socket.set_tcp_nodelay(true);
    }
    if kind.is_stream() {
        socket::connect_nonblocking(&socket, server, deadline)?;
        // The library's own reads and writes never block.
        let _ = socket.set_nonblocking(flags & libc::SOCK_NONBLOCK != 0);
    }
    Ok(Handle::on(&socket, kind, server, service, sizes)?.owning(socket).named(Some(transport)))
}

fn check_family(kind: Kind, server: &SockAddr) -> Result<(), ClntStat> {
    (kind.family == server.family().into()).then_some(()).ok_or(RPC_UNKNOWNHOST)
}

fn through(
    transport: Transport,
    host: &CStr,
    service: Service,
    timeout: Option<Duration>,
) -> Result<Handle, Failure> {
    let deadline = timeout.map(|timeout| Instant::now() + timeout);
    let Transport { netid, kind, .. } = transport;
    let server = lookup::find(service, netid, kind, host, timeout.unwrap_or(DEFAULT_TIMEOUT))?;
    let name =
        ServerName { host: Some(host.into()), is_any_family: false, port: Port::Of(service) };
    Ok(on_new_socket(transport, 0, &server, service, [0, 0], deadline)?.looked_up(name))
}

/// Tries each transport of a class, giving each `timeout`.
pub(super) fn through_any(
    nettype: &CStr,
    host: &CStr,
    service: Service,
    timeout: Option<Duration>,
) -> Result<Handle, Failure> {
    if super::rdma::is_named(nettype) {
        return super::rdma::connect(host, 0, service, 0, timeout);
    }
    let class = nettype::load(nettype.to_bytes())?;
    // That a host has no address in one family says less than what went wrong in the other.
    let vague = |failure: &Failure| {
        matches!(failure.status, RPC_UNKNOWNHOST | RPC_N2AXLATEFAILURE | RPC_UNKNOWNPROTO)
    };
    let mut reported = Failure::from(RPC_UNKNOWNPROTO);
    for entry in class.entries.iter().take_while(|_| !sys::cancelled()) {
        match Transport::of_entry(entry)
            .and_then(|transport| through(transport, host, service, timeout))
        {
            Ok(handle) => return Ok(handle),
            Err(failure) if vague(&reported) || !vague(&failure) => reported = failure,
            Err(_) => {}
        }
    }
    if let Some(fault) = class.fault {
        let other = reported.error.cause.iter().map(|cause| format!("{cause}; "));
        reported.error.cause = Some(format!("{}{fault}", String::from_iter(other)).into());
    }
    Err(reported)
}

/// `client` must be live.
unsafe fn ping(client: *mut Client) -> ClntStat {
    let nothing: XdrProc = std::mem::transmute(xdr_void as *const ());
    let timeout = timeval { tv_sec: 25, tv_usec: 0 };
    let call = (*(*client).cl_ops).cl_call;
    call.map_or(RPC_FAILED, |call| {
        call(client, 0, nothing, null_mut(), nothing, null_mut(), timeout)
    })
}

/// Moves a handle made for version `high` down to the highest that the server has, not below `low`.
fn agree_version(handle: &Handle, low: u32, mut high: u32) -> Result<u32, RpcError> {
    // SAFETY: the handle is live.
    while unsafe { ping(handle.as_ptr()) } != RPC_SUCCESS {
        let error = handle.error();
        let [lowest, highest] = error.detail.map(|version| version as u32);
        let next = high.checked_sub(1).map(|next| next.min(highest));
        match next.filter(|&next| error.status == RPC_PROGVERSMISMATCH && next >= low.max(lowest)) {
            Some(next) => high = next,
            None => return Err(error),
        }
        // SAFETY: the request reads a version.
        unsafe { handle.control(CLSET_VERS, &mut high) };
    }
    Ok(high)
}

export! { "TIRPC_0.3.0":
    fn clnt_create(
        host: *const c_char,
        program: u32,
        version: u32,
        nettype: *const c_char,
    ) -> *mut Client, or null_mut(), {
        clnt_create_timed(host, program, version, nettype, ptr::null())
    }

    fn clnt_create_timed(
        host: *const c_char,
        program: u32,
        version: u32,
        nettype: *const c_char,
        timeout: *const timeval,
    ) -> *mut Client, or null_mut(), {
        creating(|| {
            let (host, nettype) =
                (text(host).ok_or(RPC_UNKNOWNHOST)?, text(nettype).unwrap_or_default());
            through_any(
                nettype,
                host,
                Service { program, version },
                timeout.as_ref().and_then(duration),
            )
        })
    }

    fn clnt_create_vers(
        host: *const c_char,
        program: u32,
        chosen: *mut u32,
        low: u32,
        high: u32,
        nettype: *const c_char,
    ) -> *mut Client, or null_mut(), {
        clnt_create_vers_timed(host, program, chosen, low, high, nettype, ptr::null())
    }

    fn clnt_create_vers_timed(
        host: *const c_char,
        program: u32,
        chosen: *mut u32,
        low: u32,
        high: u32,
        nettype: *const c_char,
        timeout: *const timeval,
    ) -> *mut Client, or null_mut(), {
        creating(|| {
            let handle = Handle::adopt(clnt_create_timed(host, program, high, nettype, timeout))?;
            *chosen = agree_version(&handle, low, high)?;
            Ok(handle)
        })
    }

    fn clnt_tp_create(
        host: *const c_char,
        program: u32,
        version: u32,
        nconf: *const Netconfig,
    ) -> *mut Client, or null_mut(), {
        clnt_tp_create_timed(host, program, version, nconf, ptr::null())
    }

    fn clnt_tp_create_timed(
        host: *const c_char,
        program: u32,
        version: u32,
        nconf: *const Netconfig,
        timeout: *const timeval,
    ) -> *mut Client, or null_mut(), {
        creating(|| {
            let (transport, host) = (Transport::from_c(nconf)?, text(host).ok_or(RPC_UNKNOWNHOST)?);
            through(
                transport,
                host,
                Service { program, version },
                timeout.as_ref().and_then(duration),
            )
        })
    }

    fn clnt_tli_create(
        fd: c_int,
        nconf: *const Netconfig,
        server: *const Netbuf,
        program: u32,
        version: u32,
        send: c_uint,
        receive: c_uint,
    ) -> *mut Client, or null_mut(), {
        let (service, sizes) = (Service { program, version }, [send, receive]);
        let (transport, server) =
            (Transport::from_c(nconf), netbuf_bytes(server).and_then(address_from));
        creating(|| match fd {
            ANY_SOCKET => {
                on_new_socket(transport?, 0, &server.ok_or(RPC_UNKNOWNADDR)?, service, sizes, None)
            }
            _ => on_given_socket(&Borrowed::new(fd), transport.ok(), server, service, sizes),
        })
    }

    fn rpc_nullproc(client: *mut Client) -> *mut c_void, or null_mut(), {
        static mut NO_RESULT: c_char = 0;
        if ping(client) == RPC_SUCCESS { (&raw mut NO_RESULT).cast() } else { null_mut() }
    }
}

//! `rpc/clnt_soc.h`: the creation functions older than TI-RPC.

use super::clnt_create::*;
use super::convert::{ANY_SOCKET, Transport, old_service};
use super::pmap_clnt::take_host;
use crate::abi::*;
use crate::capi::clnt::clnt_raw_create;
use crate::rpcbind::socket::{self, Kind};
use crate::rpcbind::{Failure, Service, lookup, netconfig, reserved};
use crate::runtime::client::{Port, ServerName};
use crate::sys::socket::{Borrowed, address_from};
use libc::{c_int, c_uint, c_ulong, sockaddr_in, sockaddr_un, timeval};
use std::ffi::CStr;
use std::net::SocketAddr;
use std::os::fd::IntoRawFd;
use std::ptr::null_mut;

/// Fills in the port of `address` if it is zero, and `fd` if it is `RPC_ANYSOCK`. Both must be
/// valid to write.
unsafe fn over_ipv4(
    protocol: &CStr,
    address: *mut sockaddr_in,
    service: Service,
    fd: *mut c_int,
    sizes: Sizes,
    flags: c_int,
) -> Result<Handle, Failure> {
    let entry = netconfig::by_ipv4_protocol(protocol)?;
    let transport = Transport::of_entry(&entry)?;
    let looks_up = (*address).sin_port == 0;
    let port = if looks_up { Port::Of(service) } else { Port::Same };
    let noted = |handle: Handle| handle.looked_up(ServerName { port, ..ServerName::default() });
    if looks_up {
        let port = lookup::port(take_host(address), service, transport.kind.protocol as u32)?;
        (*address).sin_port = port.to_be();
    }
    let sockaddr_in { sin_addr, sin_port, .. } = *address;
    let server = SocketAddr::from((sin_addr.s_addr.to_ne_bytes(), u16::from_be(sin_port))).into();
    if *fd != ANY_SOCKET {
        let socket = Borrowed::new(*fd);
        reserved::bind_if_allowed(&socket, libc::AF_INET);
        return on_given_socket(&socket, Some(transport), Some(server), service, sizes).map(noted);
    }
    let handle = on_new_socket(transport, flags, &server, service, sizes, None)?;
    handle.control(CLGET_FD, &mut *fd);
    Ok(noted(handle))
}

/// Programs allocate no more of the address than the path needs, so no more is read.
pub(super) unsafe fn local_address(path: *const libc::c_char) -> Option<socket2::SockAddr> {
    let path = std::slice::from_raw_parts(path.cast(), libc::strnlen(path, 108));
    address_from(&[&(libc::AF_UNIX as libc::sa_family_t).to_ne_bytes(), path].concat())
}

export! { "TIRPC_0.3.0":
    fn clnttcp_create(
        address: *mut sockaddr_in,
        program: c_ulong,
        version: c_ulong,
        fd: *mut c_int,
        send: c_uint,
        receive: c_uint,
    ) -> *mut Client, or null_mut(), {
        creating(|| {
            over_ipv4(c"tcp", address, old_service(program, version), fd, [send, receive], 0)
        })
    }

    fn clntudp_create(
        address: *mut sockaddr_in,
        program: c_ulong,
        version: c_ulong,
        retry: timeval,
        fd: *mut c_int,
    ) -> *mut Client, or null_mut(), {
        clntudp_bufcreate(address, program, version, retry, fd, 0, 0)
    }

    fn clntudp_bufcreate(
        address: *mut sockaddr_in,
        program: c_ulong,
        version: c_ulong,
        retry: timeval,
        fd: *mut c_int,
        send: c_uint,
        receive: c_uint,
    ) -> *mut Client, or null_mut(), {
        __libc_clntudp_bufcreate(address, program, version, retry, fd, send, receive, 0)
    }

    /// As with libtirpc, the socket is the program's to close, even one that is made here.
    fn clntunix_create(
        address: *const sockaddr_un,
        program: c_ulong,
        version: c_ulong,
        fd: *mut c_int,
        send: c_uint,
        receive: c_uint,
    ) -> *mut Client, or null_mut(), {
        creating(|| {
            let server =
                local_address((&raw const (*address).sun_path).cast()).ok_or(RPC_UNKNOWNADDR)?;
            let on = |socket: &_| {
                socket::connect(socket, &server, None)?;
                Handle::on(
                    socket,
                    Kind::LOCAL,
                    &server,
                    old_service(program, version),
                    [send, receive],
                )
            };
            if *fd >= 0 {
                return on(&Borrowed::new(*fd));
            }
            let socket = Kind::LOCAL.open(0)?;
            on(&socket).inspect(|_| *fd = socket.into_raw_fd())
        })
    }

    fn clntraw_create(program: c_ulong, version: c_ulong) -> *mut Client, or null_mut(), {
        clnt_raw_create(program as u32, version as u32)
    }
}

export! { "TIRPC_PRIVATE":
    fn __libc_clntudp_bufcreate(
        address: *mut sockaddr_in,
        program: c_ulong,
        version: c_ulong,
        retry: timeval,
        fd: *mut c_int,
        send: c_uint,
        receive: c_uint,
        flags: c_int,
    ) -> *mut Client, or null_mut(), {
        creating(|| {
            let handle = over_ipv4(
                c"udp",
                address,
                old_service(program, version),
                fd,
                [send, receive],
                flags,
            )?;
            handle.control(CLSET_RETRY_TIMEOUT, &mut { retry });
            Ok(handle)
        })
    }
}

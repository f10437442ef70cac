//! `rpc/clnt.h`: handles on a socket that the caller has made.

use super::binding::convert::{check_settings, refusal, reporting};
use super::binding::rpc_com::buffer_size;
use super::client::{self, Handle};
use crate::abi::c_memory::netbuf_bytes;
use crate::abi::*;
use crate::config::{Transport, config};
use crate::proto::client::RPCBIND;
use crate::rpcbind::{Failure, socket};
use crate::runtime::client::{Channel, Datagram, OverRsocket, Raw, SharedConnection};
use crate::runtime::server;
use crate::sys::socket::{Borrowed, address_bytes, address_from};
use crate::tls::{self, Policy};
use crate::wire::rpc::Procedure;
use libc::{c_int, c_uint};
use socket2::SockAddr;
use std::io;
use std::ptr::null_mut;

unsafe fn create(
    address: Option<SockAddr>,
    program: u32,
    version: u32,
    channel: impl FnOnce(&SockAddr) -> Result<Box<dyn Channel>, Failure>,
) -> *mut Client {
    let client = reporting(|| {
        check_settings()?;
        let address = address.ok_or(RPC_UNKNOWNADDR)?;
        let handle = Handle::new(channel(&address)?, program, version);
        Ok(client::into_client(handle, address_bytes(&address)))
    });
    client.unwrap_or_default()
}

export! { "TIRPC_0.3.0":
    fn clnt_vc_create(fd: c_int, address: *const Netbuf, program: u32, version: u32, send: c_uint, _receive: c_uint) -> *mut Client, or null_mut(), {
        let stream = Borrowed::new(fd);
        let address = netbuf_bytes(address).and_then(address_from).or_else(|| stream.peer_addr().ok());
        create(address, program, version, |address| {
            match stream.peer_addr() {
                Err(error) if error.raw_os_error() == Some(libc::ENOTCONN) => socket::connect(&stream, address, None)?,
                peer => _ = peer?,
            }
            let send = buffer_size(libc::IPPROTO_TCP, send) as usize;
            let policy = Policy::usual().filter(|_| program != RPCBIND && !stream.local_addr().is_ok_and(|own| own.is_unix()));
            if config().transport == Some(Transport::Rsocket) && program != RPCBIND {
                if policy.is_some() {
                    return Err(refusal(io::Error::other("TLS cannot protect an rsocket")));
                }
                return Ok(Box::new(OverRsocket::new(fd, send)?));
            }
            Policy::check_for_client(policy.as_deref()).map_err(refusal)?;
            let connection = SharedConnection::on_stream(fd, send)?;
            connection.secure(policy, Procedure { program, version, number: 0 }, false)?;
            Ok(Box::new(connection))
        })
    }

    fn clnt_dg_create(fd: c_int, address: *const Netbuf, program: u32, version: u32, send: c_uint, receive: c_uint) -> *mut Client, or null_mut(), {
        create(netbuf_bytes(address).and_then(address_from), program, version, |address| {
            let (kind, _) = socket::Kind::of_socket(&Borrowed::new(fd)).map_err(|_| RPC_TLIERROR)?;
            if program != RPCBIND && kind.family != libc::AF_UNIX {
                tls::refuse_if_required("UDP").map_err(refusal)?;
                // A nettype would fall back to this from a bad file.
                Policy::check_for_client(Policy::usual().as_deref()).map_err(refusal)?;
            }
            let [send, receive] = [send, receive].map(|size| buffer_size(kind.protocol, size).next_multiple_of(4) as usize);
            Ok(Box::new(Datagram::new(fd, address.clone(), send, receive)))
        })
    }

    fn clnt_raw_create(program: u32, version: u32) -> *mut Client, or null_mut(), {
        client::into_client(Handle::new(Box::new(Raw::new(server::raw::serve)), program, version), &[])
    }
}

export! { "TIRPC_0.3.0":
    /// libtirpc's raw transports pass their messages through this buffer. Ours need none.
    static __rpc_rawcombuf: *mut libc::c_char = null_mut();
}

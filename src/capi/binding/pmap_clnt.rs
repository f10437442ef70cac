//! `rpc/pmap_clnt.h`

use super::convert::{duration, old_service, remote_call, reporting, text};
use super::rpcb_clnt::{decode_list, decode_results, remote_status, unregister};
use crate::abi::*;
use crate::rpcbind::lookup::{self, DEFAULT_TIMEOUT};
use crate::rpcbind::{address, register};
use libc::{c_char, c_int, c_uint, c_ulong, c_ushort, c_void, sockaddr_in, timeval};
use std::net::{Ipv4Addr, SocketAddr};
use std::ptr::null_mut;

/// The host of `address`, whose port these calls leave zero. It must be valid to write.
pub(super) unsafe fn take_host(address: *mut sockaddr_in) -> Ipv4Addr {
    (*address).sin_port = 0;
    u32::from_be((*address).sin_addr.s_addr).into()
}

export! { "TIRPC_0.3.0":
    fn pmap_set(
        program: c_ulong,
        version: c_ulong,
        protocol: c_int,
        port: c_int,
    ) -> Bool, or FALSE, {
        let netid = match protocol {
            libc::IPPROTO_TCP => b"tcp",
            libc::IPPROTO_UDP => b"udp",
            _ => return FALSE,
        };
        let [high, low] = (port as u16).to_be_bytes();
        let (service, universal) = (old_service(program, version), format!("0.0.0.0.{high}.{low}"));
        reporting(|| Ok(register::set(service, netid, universal.as_bytes())?))
            .unwrap_or(false)
            .into()
    }

    /// Safe in a signal handler.
    fn pmap_unset(program: c_ulong, version: c_ulong) -> Bool, or FALSE, {
        unregister(old_service(program, version), &[b"udp", b"tcp"])
    }

    fn pmap_getport(
        address: *mut sockaddr_in,
        program: c_ulong,
        version: c_ulong,
        protocol: c_uint,
    ) -> c_ushort, or 0, {
        reporting(|| lookup::port(take_host(address), old_service(program, version), protocol))
            .unwrap_or(0)
    }

    fn getrpcport(
        host: *const c_char,
        program: c_int,
        version: c_int,
        protocol: c_int,
    ) -> c_int, or 0, {
        let addresses = address::resolve(text(host).unwrap_or_default(), libc::AF_INET, 0);
        let Some(SocketAddr::V4(host)) = addresses.first() else { return 0 };
        let service = old_service(program as _, version as _);
        reporting(|| lookup::port(*host.ip(), service, protocol as u32)).unwrap_or(0).into()
    }

    fn pmap_getmaps(address: *mut sockaddr_in) -> *mut PmapList, or null_mut(), {
        reporting(|| decode_list(&mut lookup::ports(take_host(address))?)).unwrap_or_default()
    }

    fn pmap_rmtcall(
        address: *mut sockaddr_in,
        program: c_ulong,
        version: c_ulong,
        procedure: c_ulong,
        encode: XdrProc,
        arguments: *mut c_void,
        decode: XdrProc,
        results: *mut c_void,
        timeout: timeval,
        port: *mut c_ulong,
    ) -> ClntStat, or RPC_FAILED, {
        remote_status(|| {
            let call =
                remote_call(old_service(program, version), procedure as u32, encode, arguments)?;
            let timeout = duration(&timeout).unwrap_or(DEFAULT_TIMEOUT);
            let mut reply = call.through_portmapper(take_host(address), timeout)?;
            if let Some((port, server)) = port.as_mut().zip(reply.server.as_socket()) {
                *port = server.port().into();
            }
            Ok(decode_results(&mut reply, decode, results)?)
        })
    }
}

//! `rpc/rpcb_clnt.h`

use super::convert::*;
use super::rpcb_prot::{Node, list};
use crate::abi::*;
use crate::rpcbind::lookup::{self, DEFAULT_TIMEOUT, RemoteReply};
use crate::rpcbind::socket::Kind;
use crate::rpcbind::{Failure, Service, address, nettype, register};
use libc::{c_char, c_void, time_t, timeval};
use std::ffi::CStr;
use std::ptr::{self, null_mut};

/// For signal handlers: `set_create_error` may allocate, so the failure is stored directly.
pub(super) fn unregister(service: Service, netids: &[&[u8]]) -> Bool {
    let outcome = register::unset(service, netids).inspect_err(|error| {
        let failure = CreateErr { cf_stat: error.status, cf_error: error.to_c() };
        // SAFETY: the cell is this thread's own.
        unsafe { error::create_error().write(failure) };
    });
    outcome.unwrap_or(false).into()
}

pub(super) fn decode_list<T: Node>(bytes: &mut [u8]) -> Result<*mut T, Failure> {
    let mut first = null_mut();
    // SAFETY: the stream is initialised, and the list is whole even if decoding stops early.
    unsafe {
        decoding(bytes, |xdrs| list(xdrs, &mut first)).inspect_err(|_| {
            list(&mut Xdr { x_op: XDR_FREE, ..Xdr::default() }, &mut first);
        })?;
    }
    Ok(first)
}

/// The status of a forwarded call. Not reaching rpcbind is `RPC_FAILED`, and sets `rpc_createerr`.
pub(super) fn remote_status(call: impl FnOnce() -> Result<(), Failure>) -> ClntStat {
    match call() {
        Ok(()) => RPC_SUCCESS,
        Err(Failure { status: RPC_RPCBFAILURE, error }) => {
            error::set_create_error(error.status, error);
            RPC_FAILED
        }
        Err(failure) => failure.status,
    }
}

/// `results` must suit `decode`.
pub(super) unsafe fn decode_results(
    reply: &mut RemoteReply,
    decode: XdrProc,
    results: *mut c_void,
) -> Result<(), ClntStat> {
    decoding(&mut reply.results, |xdrs| xdr::run(decode, xdrs, results))
}

fn remote_time(host: &CStr) -> Result<u32, Failure> {
    let kinds =
        nettype::load(b"netpath")?.entries.into_iter().filter_map(|entry| Kind::of_entry(&entry));
    let mut outcome = Err(RPC_UNKNOWNPROTO.into());
    for kind in kinds {
        outcome = lookup::time(kind, host);
        if !matches!(outcome, Err(Failure { status: RPC_UNKNOWNHOST | RPC_SYSTEMERROR, .. })) {
            break;
        }
    }
    outcome
}

export! { "TIRPC_0.3.0":
    fn rpcb_set(
        program: u32,
        version: u32,
        nconf: *const Netconfig,
        netbuf: *const Netbuf,
    ) -> Bool, or FALSE, {
        let agreed = reporting(|| {
            let Transport { netid, kind, .. } = Transport::from_c(nconf)?;
            let bytes = netbuf_bytes(netbuf).ok_or(RPC_UNKNOWNADDR)?;
            let universal = address::to_universal(kind.family, bytes).ok_or(RPC_N2AXLATEFAILURE)?;
            Ok(register::set(Service { program, version }, netid.to_bytes(), &universal)?)
        });
        agreed.unwrap_or(false).into()
    }

    /// Safe in a signal handler.
    fn rpcb_unset(program: u32, version: u32, nconf: *const Netconfig) -> Bool, or FALSE, {
        let netid = nconf.as_ref().and_then(|nconf| text(nconf.nc_netid)).unwrap_or_default();
        unregister(Service { program, version }, &[netid.to_bytes()])
    }

    fn rpcb_getaddr(
        program: u32,
        version: u32,
        nconf: *const Netconfig,
        netbuf: *mut Netbuf,
        host: *const c_char,
    ) -> Bool, or FALSE, {
        let found = reporting(|| {
            let Transport { netid, kind, .. } = Transport::from_c(nconf)?;
            let (service, host) =
                (Service { program, version }, text(host).ok_or(RPC_UNKNOWNHOST)?);
            fill_netbuf(netbuf, &lookup::find(service, netid, kind, host, DEFAULT_TIMEOUT)?)
        });
        found.is_some().into()
    }

    fn rpcb_getmaps(nconf: *const Netconfig, host: *const c_char) -> *mut RpcbList, or null_mut(), {
        let first = reporting(|| {
            let (kind, host) = (Transport::from_c(nconf)?.kind, text(host).ok_or(RPC_UNKNOWNHOST)?);
            decode_list(&mut lookup::mappings(kind, host)?)
        });
        first.unwrap_or_default()
    }

    fn rpcb_gettime(host: *const c_char, time: *mut time_t) -> Bool, or FALSE, {
        let now = match text(host).filter(|host| !host.is_empty()) {
            Some(host) => reporting(|| remote_time(host)).map(|seconds| seconds as time_t),
            None => Some(libc::time(ptr::null_mut())),
        };
        now.map(|now| *time = now).is_some().into()
    }

    fn rpcb_taddr2uaddr(
        nconf: *const Netconfig,
        netbuf: *const Netbuf,
    ) -> *mut c_char, or null_mut(), {
        let universal = reporting(|| {
            nconf.as_ref().ok_or(RPC_UNKNOWNPROTO)?;
            lookup::to_universal(netbuf_bytes(netbuf).ok_or(RPC_UNKNOWNADDR)?)
        });
        universal.map_or(null_mut(), |universal| new_string(&universal))
    }

    fn rpcb_uaddr2taddr(
        nconf: *const Netconfig,
        universal: *const c_char,
    ) -> *mut Netbuf, or null_mut(), {
        let bytes = reporting(|| {
            nconf.as_ref().ok_or(RPC_UNKNOWNPROTO)?;
            lookup::from_universal(text(universal).ok_or(RPC_UNKNOWNADDR)?.to_bytes())
        });
        bytes.map_or(null_mut(), |bytes| new_netbuf(&bytes, bytes.len()))
    }

    fn rpcb_rmtcall(
        nconf: *const Netconfig,
        host: *const c_char,
        program: u32,
        version: u32,
        procedure: u32,
        encode: XdrProc,
        arguments: *mut c_void,
        decode: XdrProc,
        results: *mut c_void,
        timeout: timeval,
        server: *mut Netbuf,
    ) -> ClntStat, or RPC_FAILED, {
        let Some(transport) = reporting(|| Transport::from_c(nconf)) else { return RPC_FAILED };
        remote_status(|| {
            let call = remote_call(Service { program, version }, procedure, encode, arguments)?;
            let (host, timeout) = (text(host).unwrap_or_default(), duration(&timeout));
            let mut reply =
                call.through_rpcbind(transport.kind, host, timeout.unwrap_or(DEFAULT_TIMEOUT))?;
            decode_results(&mut reply, decode, results)?;
            if server.is_null() { Ok(()) } else { fill_netbuf(server, &reply.server) }
        })
    }
}

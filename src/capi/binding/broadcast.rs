//! `rpc_broadcast` and its relatives.

use super::convert::{OwnedNetconfig, as_netbuf, encoded, old_service, remote_call, text};
use super::rpcb_clnt::decode_results;
use crate::abi::*;
use crate::capi::auth::authunix_create_default;
use crate::rpcbind::broadcast::Broadcast;
use crate::rpcbind::lookup::RemoteCall;
use crate::rpcbind::netconfig::Entry;
use crate::rpcbind::{Service, nettype};
use libc::{c_char, c_int, c_ulong, c_void};
use socket2::SockAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

const FIRST_WAIT_MS: c_int = 4000;
const LAST_WAIT_MS: c_int = 8000;

type EachResult = unsafe extern "C-unwind" fn(*mut c_void, *const Netbuf, *const Netconfig) -> Bool;
type EachOldResult = unsafe extern "C-unwind" fn(*mut c_void, *const libc::sockaddr_in) -> Bool;

fn waits(first: c_int, last: c_int) -> RangeInclusive<Duration> {
    let [first, last] = [first, last].map(|ms| Duration::from_millis(ms.max(0) as u64));
    first..=last
}

/// This process's `AUTH_SYS` credential and verifier.
fn credentials() -> Result<Vec<u8>, ClntStat> {
    // SAFETY: the handle is checked, used as its header says, and destroyed once.
    unsafe {
        let auth = authunix_create_default();
        let ops = *auth.as_ref().ok_or(RPC_SYSTEMERROR)?.ah_ops;
        let marshal = |xdrs| ops.ah_marshal.is_some_and(|marshal| marshal(auth, xdrs) != FALSE);
        let bytes = encoded(2 * (MAX_AUTH_BYTES + 8), marshal);
        ops.ah_destroy.inspect(|destroy| destroy(auth));
        bytes
    }
}

/// Without `each`, the call is sent once and no reply is awaited. `results` must suit `decode`.
unsafe fn broadcast(
    entries: Vec<Entry>,
    call: &RemoteCall,
    waits: RangeInclusive<Duration>,
    (decode, results): (XdrProc, *mut c_void),
    each: Option<impl Fn(&Entry, &SockAddr) -> Bool>,
) -> Result<(), ClntStat> {
    let broadcast = Broadcast::new(entries, credentials()?, call)?;
    let Some(each) = each else { return broadcast.send() };
    broadcast.collect(waits, |entry, mut reply| {
        let decoded = decode_results(&mut reply, decode, results).is_ok();
        let enough = decoded && each(entry, &reply.server) != FALSE;
        xdr::free(decode, results);
        enough
    })
}

fn class(nettype: &[u8]) -> Result<Vec<Entry>, ClntStat> {
    nettype::load(nettype).map(|class| class.entries).map_err(|failure| failure.status)
}

fn status(body: impl FnOnce() -> Result<(), ClntStat>) -> ClntStat {
    body().err().unwrap_or(RPC_SUCCESS)
}

export! { "TIRPC_0.3.0":
    fn rpc_broadcast_exp(
        program: u32,
        version: u32,
        procedure: u32,
        encode: XdrProc,
        arguments: *mut c_void,
        decode: XdrProc,
        results: *mut c_void,
        each: Option<EachResult>,
        first_wait: c_int,
        last_wait: c_int,
        nettype: *const c_char,
    ) -> ClntStat, or RPC_FAILED, {
        let each = each.map(|each| {
            move |entry: &Entry, server: &SockAddr| {
                each(results, &as_netbuf(server), OwnedNetconfig::new(entry).as_ptr())
            }
        });
        status(|| {
            let entries = class(text(nettype).unwrap_or_default().to_bytes())?;
            let call = remote_call(Service { program, version }, procedure, encode, arguments)?;
            broadcast(entries, &call, waits(first_wait, last_wait), (decode, results), each)
        })
    }

    fn rpc_broadcast(
        program: u32,
        version: u32,
        procedure: u32,
        encode: XdrProc,
        arguments: *mut c_void,
        decode: XdrProc,
        results: *mut c_void,
        each: Option<EachResult>,
        nettype: *const c_char,
    ) -> ClntStat, or RPC_FAILED, {
        rpc_broadcast_exp(
            program,
            version,
            procedure,
            encode,
            arguments,
            decode,
            results,
            each,
            FIRST_WAIT_MS,
            LAST_WAIT_MS,
            nettype,
        )
    }

    /// IPv4 only, since `each` is given a `sockaddr_in`.
    fn clnt_broadcast(
        program: c_ulong,
        version: c_ulong,
        procedure: c_ulong,
        encode: XdrProc,
        arguments: *mut c_void,
        decode: XdrProc,
        results: *mut c_void,
        each: Option<EachOldResult>,
    ) -> ClntStat, or RPC_FAILED, {
        let each = each
            .map(|each| move |_: &Entry, server: &SockAddr| each(results, server.as_ptr().cast()));
        status(|| {
            let mut entries = class(b"udp")?;
            entries.retain(|entry| *entry.family == *c"inet");
            let call =
                remote_call(old_service(program, version), procedure as u32, encode, arguments)?;
            broadcast(entries, &call, waits(FIRST_WAIT_MS, LAST_WAIT_MS), (decode, results), each)
        })
    }
}

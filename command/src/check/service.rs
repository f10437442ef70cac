//! The server of the RPC program, on the library's C interface.

use super::channel::Channel;
use super::measure::{self, LARGE, OFFSETS};
use super::program::{self, Body, Setup, XdrRoutine, xdr_body};
use crate::Outcome;
use libc::{c_int, c_uint, c_ushort, c_void};
use serde_json::{Value, json};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::IntoRawFd;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(50);
/// A client that left its replies unfetched could otherwise have many of the longest held.
const MOST_HUGE_REPLIES: u32 = 2;

/// The start of `SVCXPRT`.
#[repr(C)]
struct Transport {
    fd: c_int,
    port: c_ushort,
    operations: *const Operations,
}

/// The start of `struct xp_ops`.
#[repr(C)]
struct Operations {
    receive_and_status: [*const c_void; 2],
    get_arguments: unsafe extern "C-unwind" fn(*mut Transport, XdrRoutine, *mut Body) -> c_int,
}

/// The start of `struct svc_req`.
#[repr(C)]
struct Request {
    program: u32,
    version: u32,
    procedure: u32,
}

unsafe extern "C-unwind" {
    fn svc_fd_create(fd: c_int, send: c_uint, receive: c_uint) -> *mut Transport;
    fn svc_vc_create(fd: c_int, send: c_uint, receive: c_uint) -> *mut Transport;
    fn svc_reg(
        transport: *mut Transport,
        program: u32,
        version: u32,
        dispatch: unsafe extern "C-unwind" fn(*const Request, *mut Transport),
        netconfig: *const c_void,
    ) -> c_int;
    fn svc_run();
    fn svc_sendreply(transport: *mut Transport, encode: XdrRoutine, results: *mut Body) -> c_int;
    fn svcerr_decode(transport: *mut Transport);
    fn svcerr_noproc(transport: *mut Transport);
    fn rdmarpc_svc_lend(transport: *mut Transport, on: c_int) -> c_int;
}

static PATTERN: OnceLock<&[u8]> = OnceLock::new();

/// Whether the call's data is right, and the reply's. `None` if it asks for too much.
fn exchange(call: &Body) -> Option<(bool, &'static [u8])> {
    static HUGE_REPLIES: AtomicU32 = AtomicU32::new(0);
    let pattern = &PATTERN.get()?[call.offset as usize % OFFSETS..];
    let reply = pattern.get(..call.reply_len as usize)?;
    if reply.len() > LARGE && HUGE_REPLIES.fetch_add(1, Relaxed) >= MOST_HUGE_REPLIES {
        return None;
    }
    Some((measure::agrees(call.data(), pattern.get(..call.data().len())?, call.flag != 0), reply))
}

/// The library passes a request and its transport.
unsafe extern "C-unwind" fn dispatch(request: *const Request, transport: *mut Transport) {
    let mut call = Body::empty();
    if ((*(*transport).operations).get_arguments)(transport, xdr_body, &mut call) == 0 {
        return svcerr_decode(transport);
    }
    let counters;
    let (right, data) = match (*request).procedure {
        program::EXCHANGE => match exchange(&call) {
            Some(answer) => answer,
            None => return svcerr_decode(transport),
        },
        program::COUNTERS => {
            counters = program::COUNTED.map(|name| program::counter(name).to_be_bytes());
            (true, counters.as_flattened())
        }
        program::PAUSE => {
            std::thread::sleep(PAUSE);
            (true, &[][..])
        }
        program::CHANGE_CREDENTIALS => (program::change_credentials(), &[][..]),
        _ => return svcerr_noproc(transport),
    };
    svc_sendreply(transport, xdr_body, &mut Body::of(data, call.offset, 0, right));
}

/// Serves the `streams`, and standard clients at `listen`, until the worker is ended.
pub fn serve(
    setup: Setup,
    streams: Vec<TcpStream>,
    listen: Option<IpAddr>,
    parent: &mut Channel,
) -> Outcome<Value> {
    // iWARP shares its ports with TCP, and NFS may have the standard one.
    let listen = listen.map(|address| TcpListener::bind((address, 0))?.local_addr()).transpose()?;
    let pattern = setup.apply(listen.map(|address| address.to_string()))?;
    PATTERN.get_or_init(|| pattern);
    // The setting takes effect with a program's first listener.
    let listener = listen.map(|_| TcpListener::bind("127.0.0.1:0")).transpose()?;
    // SAFETY: the library is given the sockets, and no netconfig keeps it away from rpcbind.
    unsafe {
        rdmarpc_svc_lend(null_mut(), setup.in_place.into());
        let connected = streams.into_iter().map(|stream| svc_fd_create(stream.into_raw_fd(), 0, 0));
        for transport in connected.chain(listener.map(|l| svc_vc_create(l.into_raw_fd(), 0, 0))) {
            if transport.is_null()
                || svc_reg(transport, program::PROGRAM, program::VERSION, dispatch, null()) == 0
            {
                return Err("cannot create an RPC transport".into());
            }
        }
        parent.send(&json!({"port": listen.map(|address| address.port())}))?;
        svc_run();
    }
    Ok(Value::Null)
}

//! The simplified interface, which hides handles and transports.

use super::clnt_create::{CLGET_FD, CLSET_RETRY_TIMEOUT, Handle, clnt_create};
use super::convert::text;
use super::svc_create::{for_class, serve_shared};
use crate::abi::*;
use crate::capi::svc::{svc_sendreply, svcerr_decode, svcerr_noproc};
use crate::capi::xdr::xdr_void;
use crate::rpcbind::Service;
use crate::sys::socket::Borrowed;
use crate::sys::sync::{Mutex, MutexGuard};
use crate::{log, sys};
use libc::{c_char, c_int, c_void, timeval};
use std::cell::Cell;
use std::ffi::CString;
use std::ptr::null_mut;

const RETRY: timeval = timeval { tv_sec: 5, tv_usec: 0 };
const TIMEOUT: timeval = timeval { tv_sec: 25, tv_usec: 0 };

/// `rpc_reg` is not told the size of a procedure's arguments. libtirpc allows at most this.
const ARGUMENT_SPACE: usize = 64 << 10;

#[derive(PartialEq)]
struct Destination {
    process: sys::Process,
    host: CString,
    service: Service,
    nettype: CString,
}

thread_local! {
    /// The handle of this thread's last `rpc_call`, if that succeeded.
    static KEPT: Cell<Option<(Destination, Handle)>> = const { Cell::new(None) };
}

impl Destination {
    fn handle(&self) -> Result<Handle, ClntStat> {
        if let Ok(Some((destination, handle))) = KEPT.try_with(Cell::take)
            && destination == *self
        {
            return Ok(handle);
        }
        let Service { program, version } = self.service;
        // SAFETY: the strings outlive the call, and each request gets the type that it takes.
        unsafe {
            let client = clnt_create(self.host.as_ptr(), program, version, self.nettype.as_ptr());
            let (handle, mut fd) = (Handle::adopt(client).map_err(|failure| failure.status)?, -1);
            handle.control(CLSET_RETRY_TIMEOUT, &mut { RETRY });
            handle.control::<c_int>(CLGET_FD, &mut fd);
            // A handle need not have a socket.
            let _ = Borrowed::new(fd).set_cloexec(true);
            Ok(handle)
        }
    }
}

type Body = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

#[derive(Clone)]
struct Procedure {
    service: Service,
    number: u32,
    netid: CString,
    body: Body,
    decode: XdrProc,
    encode: XdrProc,
}

fn procedures() -> MutexGuard<'static, Vec<Procedure>> {
    static PROCEDURES: Mutex<Vec<Procedure>> = Mutex::new(Vec::new());
    PROCEDURES.lock()
}

/// A program that is not position-independent has an address of its own for each function.
fn is_xdr_void(routine: XdrProc) -> bool {
    // SAFETY: the name is a string.
    let programs = || unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"xdr_void".as_ptr()) };
    routine.is_some_and(|routine| [xdr_void as *mut c_void, programs()].contains(&(routine as _)))
}

/// The dispatch routine of everything that `rpc_reg` registers.
unsafe extern "C-unwind" fn dispatch(request: *mut SvcReq, xprt: *mut SvcXprt) {
    let SvcReq { rq_prog: program, rq_vers: version, rq_proc: number, .. } = *request;
    if number == 0 {
        svc_sendreply(xprt, std::mem::transmute::<*const (), XdrProc>(xdr_void as _), null_mut());
        return;
    }
    let wanted = (Service { program, version }, number, text((*xprt).xp_netid).unwrap_or_default());
    let found =
        procedures().iter().rfind(|it| (it.service, it.number, &*it.netid) == wanted).cloned();
    let Some(Procedure { body, decode, encode, .. }) = found else { return svcerr_noproc(xprt) };

    let mut space = vec![0u128; ARGUMENT_SPACE / size_of::<u128>()];
    let (arguments, ops) = (space.as_mut_ptr().cast(), *(*xprt).xp_ops);
    if ops.xp_getargs.is_some_and(|get| get(xprt, decode, arguments) != FALSE) {
        let results = body(arguments);
        // A procedure that has results declines to answer by returning null.
        if !results.is_null() || is_xdr_void(encode) {
            svc_sendreply(xprt, encode, results);
        }
    } else {
        svcerr_decode(xprt);
    }
    xdr::free(decode, arguments);
}

export! { "TIRPC_0.3.0":
    fn rpc_call(
        host: *const c_char,
        program: u32,
        version: u32,
        procedure: u32,
        encode: XdrProc,
        arguments: *mut c_void,
        decode: XdrProc,
        results: *mut c_void,
        nettype: *const c_char,
    ) -> ClntStat, or RPC_FAILED, {
        let [host, nettype] = [host, nettype].map(|name| text(name).unwrap_or_default().to_owned());
        let service = Service { program, version };
        let destination = Destination { process: sys::Process::current(), host, service, nettype };
        let handle = match destination.handle() {
            Ok(handle) => handle,
            Err(status) => return status,
        };
        let client = handle.as_ptr();
        let Some(call) = (*(*client).cl_ops).cl_call else { return RPC_FAILED };
        let status = call(client, procedure, encode, arguments, decode, results, TIMEOUT);
        if status == RPC_SUCCESS {
            // An exit handler has no thread-local storage left, and keeps nothing.
            let _ = KEPT.try_with(|kept| kept.set(Some((destination, handle))));
        }
        status
    }

    fn callrpc(
        host: *const c_char,
        program: u32,
        version: u32,
        procedure: u32,
        encode: XdrProc,
        arguments: *mut c_void,
        decode: XdrProc,
        results: *mut c_void,
    ) -> ClntStat, or RPC_FAILED, {
        rpc_call(
            host,
            program,
            version,
            procedure,
            encode,
            arguments,
            decode,
            results,
            c"udp".as_ptr(),
        )
    }

    fn rpc_reg(
        program: u32,
        version: u32,
        number: u32,
        body: Option<Body>,
        decode: XdrProc,
        encode: XdrProc,
        nettype: *const c_char,
    ) -> c_int, or -1, {
        let Some(body) = body.filter(|_| number != 0) else {
            log::error!("rpc_reg: give a function, and a procedure number other than 0");
            return -1;
        };
        let service = Service { program, version };
        let served = for_class("rpc_reg", text(nettype).unwrap_or_default(), |entry| {
            let known =
                procedures().iter().any(|it| it.service == service && it.netid == entry.netid);
            if !known {
                serve_shared(entry, service, Some(dispatch))?;
            }
            procedures().push(Procedure {
                service,
                number,
                netid: entry.netid.clone(),
                body,
                decode,
                encode,
            });
            Ok(())
        });
        if served > 0 { 0 } else { -1 }
    }

    fn registerrpc(
        program: u32,
        version: u32,
        number: u32,
        body: Option<Body>,
        decode: XdrProc,
        encode: XdrProc,
    ) -> c_int, or -1, {
        rpc_reg(program, version, number, body, decode, encode, c"udp".as_ptr())
    }
}

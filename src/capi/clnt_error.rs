//! `rpc/clnt.h`: errors in words. They are libtirpc's, followed by the cause where one is known.

use crate::abi::*;
use libc::{c_char, c_int};
use std::cell::UnsafeCell;
use std::ffi::CStr;
use std::ptr;

/// libtirpc cuts its messages to this length.
const MAX_STOCK: usize = 255;
const MAX_MESSAGE: usize = 1024;

/// Indexed by `enum clnt_stat`.
const STATUSES: [&CStr; 18] = [
    c"RPC: Success",
    c"RPC: Can't encode arguments",
    c"RPC: Can't decode result",
    c"RPC: Unable to send",
    c"RPC: Unable to receive",
    c"RPC: Timed out",
    c"RPC: Incompatible versions of RPC",
    c"RPC: Authentication error",
    c"RPC: Program unavailable",
    c"RPC: Program/version mismatch",
    c"RPC: Procedure unavailable",
    c"RPC: Server can't decode arguments",
    c"RPC: Remote system error",
    c"RPC: Unknown host",
    c"RPC: Port mapper failure",
    c"RPC: Program not registered",
    c"RPC: Failed (unspecified error)",
    c"RPC: Unknown protocol",
];

/// Indexed by `enum auth_stat`.
const REFUSALS: [&str; 8] = [
    "Authentication OK",
    "Invalid client credential",
    "Server rejected credential",
    "Invalid client verifier",
    "Server rejected verifier",
    "Client credential too weak",
    "Invalid server verifier",
    "Failed (unspecified error)",
];

unsafe extern "C" {
    static stderr: *mut libc::FILE;
}

fn status_text(status: ClntStat) -> &'static CStr {
    STATUSES.get(status as usize).unwrap_or(&c"RPC: (unknown error code)")
}

fn errno_text(errno: c_int) -> Vec<u8> {
    // SAFETY: the result is a string, copied before this thread can ask for another.
    unsafe { CStr::from_ptr(libc::strerror(errno)) }.to_bytes().into()
}

/// What follows the status of a failed call.
fn call_detail(error: RpcErr) -> Vec<u8> {
    let [first, second] = error.ru.map(|word| word as u32);
    match error.re_status {
        RPC_CANTSEND | RPC_CANTRECV => [b"; errno = ", &errno_text(error.ru[0])[..]].concat(),
        RPC_VERSMISMATCH | RPC_PROGVERSMISMATCH => {
            format!("; low version = {first}, high version = {second}").into()
        }
        RPC_AUTHERROR => match REFUSALS.get(first as usize) {
            Some(why) => format!("; why = {why}").into(),
            None => format!("; why = (unknown authentication error - {})", error.ru[0]).into(),
        },
        RPC_SUCCESS..=RPC_UNKNOWNPROTO => Vec::new(),
        _ => format!("; s1 = {first}, s2 = {second}").into(),
    }
}

/// What follows the status of a failed creation.
fn create_detail(error: CreateErr) -> Vec<u8> {
    let RpcErr { re_status: inner, ru: [errno, _] } = error.cf_error;
    match error.cf_stat {
        RPC_SYSTEMERROR => [b" - ", &errno_text(errno)[..]].concat(),
        RPC_RPCBFAILURE => {
            let mut detail = [b" - ", &status_text(inner).to_bytes()["RPC: ".len()..]].concat();
            if matches!(inner, RPC_CANTSEND | RPC_CANTRECV) {
                detail.extend(format!(": errno {errno} (").bytes());
                detail.extend(errno_text(errno));
                detail.push(b')');
            }
            detail
        }
        _ => Vec::new(),
    }
}

/// Builds the message in this thread's buffer, where it stays until the next one.
fn message(prefix: &CStr, status: ClntStat, detail: &[u8], cause: Option<&str>) -> *mut c_char {
    thread_local! {
        static BUFFER: UnsafeCell<[u8; MAX_MESSAGE]> = const { UnsafeCell::new([0; MAX_MESSAGE]) };
    }
    let mut text = [prefix.to_bytes(), b": ", status_text(status).to_bytes(), detail].concat();
    text.truncate(MAX_STOCK);
    if let Some(cause) = cause {
        text.extend(format!(" ({})", crate::log::printable(cause)).bytes());
    }
    text.truncate(MAX_MESSAGE - 1);
    text.push(0);
    let buffer = BUFFER.with(UnsafeCell::get).cast::<u8>();
    // SAFETY: the text fits, and only C holds pointers to the buffer.
    unsafe { ptr::copy_nonoverlapping(text.as_ptr(), buffer, text.len()) };
    buffer.cast()
}

unsafe fn call_cause(client: *mut Client) -> Option<String> {
    let mut cause = ptr::null::<c_char>();
    let known = (*(*client).cl_ops).cl_control?(client, CLGET_CAUSE, (&raw mut cause).cast());
    (known != FALSE && !cause.is_null()).then(|| CStr::from_ptr(cause).to_string_lossy().into())
}

/// Writes through stdio, to keep the line in order with the program's own.
unsafe fn print_line(text: *const c_char) {
    if !text.is_null() {
        libc::fprintf(stderr, c"%s\n".as_ptr(), text);
    }
}

export! { "TIRPC_0.3.0":
    /// For programs built before the header made this name a call. See `__rpc_createerr`.
    static rpc_createerr: CreateErr =
        CreateErr { cf_stat: RPC_SUCCESS, cf_error: RpcErr { re_status: RPC_SUCCESS, ru: [0; 2] } };
}

export! { "TIRPC_0.3.0":
    fn __rpc_createerr() -> *mut CreateErr, or &raw mut rpc_createerr, {
        error::create_error()
    }

    fn clnt_sperrno(status: ClntStat) -> *const c_char, or ptr::null(), {
        status_text(status).as_ptr()
    }

    fn clnt_perrno(status: ClntStat) {
        print_line(status_text(status).as_ptr())
    }

    fn clnt_sperror(client: *mut Client, prefix: *const c_char) -> *mut c_char, or ptr::null_mut(), {
        if client.is_null() || prefix.is_null() {
            return ptr::null_mut();
        }
        let mut error = RpcErr::default();
        if let Some(get_error) = (*(*client).cl_ops).cl_geterr {
            get_error(client, &mut error);
        }
        let cause = call_cause(client);
        message(CStr::from_ptr(prefix), error.re_status, &call_detail(error), cause.as_deref())
    }

    fn clnt_perror(client: *mut Client, prefix: *const c_char) {
        print_line(clnt_sperror(client, prefix))
    }

    fn clnt_spcreateerror(prefix: *const c_char) -> *mut c_char, or ptr::null_mut(), {
        if prefix.is_null() {
            return ptr::null_mut();
        }
        let (error, cause) = (*error::create_error(), error::create_cause());
        message(CStr::from_ptr(prefix), error.cf_stat, &create_detail(error), cause.as_deref())
    }

    fn clnt_pcreateerror(prefix: *const c_char) {
        print_line(clnt_spcreateerror(prefix))
    }
}

//! Calls that are started now and finished later.
#![allow(non_camel_case_types)]

use crate::abi::{Client, ClntStat, RPC_FAILED, RPC_INPROGRESS, XdrProc};
use crate::capi::client::{self, Handle, Pending};
use crate::sys::{guard, set_errno};
use libc::{c_int, c_void, timeval};
use std::ptr::null_mut;

symbol_version!("RDMARPC_0.1": rdmarpc_submit, rdmarpc_poll, rdmarpc_wait, rdmarpc_cancel, rdmarpc_clnt_fd);
symbol_version!("RDMARPC_0.2": rdmarpc_watch, rdmarpc_completed);

/// A call in flight. Finish or cancel every one before destroying its handle or its cl_auth.
pub struct rdmarpc_call {
    handle: *const Handle,
    pending: Pending,
}

/// Starts a call, with the arguments of clnt_call, and returns without waiting for the server.
/// The arguments have been encoded by then, but any in rdma_buf memory must stay unchanged, and
/// results must stay valid, until the call is finished. Returns NULL if the call could not be
/// started; clnt_geterr tells why.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_submit(
    client: *mut Client,
    procedure: u32,
    encode: XdrProc,
    arguments: *mut c_void,
    decode: XdrProc,
    results: *mut c_void,
    timeout: timeval,
) -> *mut rdmarpc_call {
    guard(null_mut, || {
        let Some(handle) = client::private_of(client).map(|private| &private.handle) else {
            return null_mut();
        };
        let timeout = client::read_duration(&timeout);
        let mut call = Box::<rdmarpc_call>::new_uninit();
        let (arguments, results) = ((encode, arguments), (decode, results));
        let pending = &raw mut (*call.as_mut_ptr()).pending;
        if let Err(error) =
            handle.submit((*client).cl_auth, procedure, arguments, results, timeout, pending)
        {
            handle.record(Err(*error));
            return null_mut();
        }
        (*call.as_mut_ptr()).handle = handle;
        Box::into_raw(call.assume_init())
    })
}

unsafe fn finish(call: *mut rdmarpc_call, wait: bool) -> ClntStat {
    guard(
        || RPC_FAILED,
        || {
            let handle = &*(*call).handle;
            let Some(status) = handle.finish(&mut (*call).pending, wait) else {
                return RPC_INPROGRESS;
            };
            drop(Box::from_raw(call));
            status
        },
    )
}

/// Returns RPC_INPROGRESS at once if the call has neither its reply nor timed out. Otherwise it
/// acts as rdmarpc_wait.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_poll(call: *mut rdmarpc_call) -> ClntStat {
    finish(call, false)
}

/// Waits for the reply, decodes the results on this thread, frees the call, and returns what
/// clnt_call would have.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_wait(call: *mut rdmarpc_call) -> ClntStat {
    finish(call, true)
}

/// Frees the call without touching its results. The server may still run it. If the server can
/// reach the program's memory for it, waits up to half a second for the answer. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_cancel(call: *mut rdmarpc_call) {
    if !call.is_null() {
        let rdmarpc_call { handle, pending } = *Box::from_raw(call);
        guard(|| (), || (*handle).cancel(pending));
    }
}

/// Has rdmarpc_completed give context, once, when the call has its reply, has failed or has timed
/// out. Finishing or cancelling the call before then withdraws that. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_watch(call: *mut rdmarpc_call, context: *mut c_void) {
    if let Some(call) = call.as_ref() {
        guard(|| (), || (*call.handle).watch(&call.pending, context.expose_provenance()));
    }
}

/// Stores the contexts of up to count of the handle's watched calls that have finished, and returns
/// how many. It does not wait: rdmarpc_clnt_fd tells when to ask. Each call must still be given to
/// rdmarpc_wait or rdmarpc_cancel.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_completed(
    client: *mut Client,
    contexts: *mut *mut c_void,
    count: usize,
) -> usize {
    let completed = || {
        let handle = &client::private_of(client).filter(|_| !contexts.is_null())?.handle;
        contexts.write_bytes(0, count);
        Some(handle.completed(std::slice::from_raw_parts_mut(contexts.cast(), count)))
    };
    guard(|| None, completed).unwrap_or(0)
}

/// A descriptor for an event loop: it is readable when the handle's calls should be polled, because
/// of a reply, a timeout or other work. Do not read or close it; it lasts as long as the handle.
/// Returns -1 with errno set on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_fd(client: *mut Client) -> c_int {
    let descriptor = guard(
        || None,
        || client::private_of(client).map(|private| private.handle.channel.calls().descriptor()),
    );
    descriptor.unwrap_or(Err(std::io::Error::from_raw_os_error(libc::EINVAL))).unwrap_or_else(
        |error| {
            set_errno(error.raw_os_error().unwrap_or(libc::EIO));
            -1
        },
    )
}

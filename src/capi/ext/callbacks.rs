//! Calls from a server to its client, on the client's connection.

use super::fail_with;
use crate::abi::c_memory::netbuf_bytes;
use crate::abi::error::RpcError;
use crate::abi::{Client, RPC_SYSTEMERROR, SvcReq, SvcXprt};
use crate::capi::binding::convert::reporting;
use crate::capi::client::{self, Callbacks, Handle};
use crate::capi::server::{SlotRef, lasting_endpoint_of};
use crate::rpcbind::Service;
use crate::runtime::client::Backchannel;
use crate::sys::{guard, guard_handlers, on_longjmp};
use libc::{c_int, timeval};
use std::cell::Cell;
use std::ptr::null_mut;

symbol_version!("RDMARPC_0.2": rdmarpc_svc_callback, rdmarpc_clnt_register, rdmarpc_clnt_serve);

/// A handle whose calls go to the client of xprt, over that client's connection. Any thread may use
/// it, during the handler or after it, until clnt_destroy. Returns NULL and sets rpc_createerr if
/// xprt is not a connection.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_callback(
    xprt: *mut SvcXprt,
    program: u32,
    version: u32,
) -> *mut Client {
    let create = || {
        let endpoint = SlotRef::is_ours(xprt).then(|| lasting_endpoint_of(xprt)).flatten();
        let refusal = |cause| RpcError::with(RPC_SYSTEMERROR, libc::ENOTCONN).because(cause);
        // A child that waited for a reply would read the calls that are its parent's.
        if endpoint.is_some() && SlotRef::of(xprt).is_some_and(SlotRef::is_inherited) {
            return Err(
                refusal("only the process that serves a connection can call back on it").into()
            );
        }
        let channel = endpoint.and_then(Backchannel::of);
        let channel = channel.ok_or_else(|| refusal("the transport is not a connection"))?;
        let caller = netbuf_bytes(&raw const (*xprt).xp_rtaddr).unwrap_or_default();
        Ok(client::into_client(Handle::for_callbacks(channel, program, version), caller))
    };
    guard(null_mut, || reporting(create).unwrap_or_default())
}

/// Has the handle take the server's calls of this program and version, which rdmarpc_clnt_serve gives
/// to dispatch. NULL undoes that. Returns 0, or -1 with errno EINVAL if the handle has no connection.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_register(
    client: *mut Client,
    program: u32,
    version: u32,
    dispatch: Option<unsafe extern "C-unwind" fn(request: *mut SvcReq, xprt: *mut SvcXprt)>,
) -> c_int {
    let register = || {
        let private = client::private_of(client)?;
        let (connection, service) =
            (private.handle.channel.connection()?, Service { program, version });
        let callbacks = private.callbacks.get_or_init(|| Callbacks::new(private.handle.id));
        callbacks.register(connection, service, dispatch);
        Some(0)
    };
    guard(|| None, register).unwrap_or_else(|| fail_with(libc::EINVAL))
}

/// Waits up to timeout for a call from the server, runs those that have come on this thread, and
/// returns how many. Returns -1 with errno EINVAL if no program has been registered, or ECONNRESET if
/// the connection has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_serve(client: *mut Client, timeout: timeval) -> c_int {
    let serve = || {
        let private = client::private_of(client)?;
        let (connection, timeout) =
            (private.handle.channel.connection()?, client::read_duration(&timeout)?);
        let (callbacks, calling) =
            (private.callbacks.get()?, Cell::new(Some(private.callers.enter())));
        let serve = || callbacks.serve(connection, private.server(), timeout);
        Some(on_longjmp(|| drop(calling.take()), serve))
    };
    let mut served = None;
    guard_handlers(|| served = serve());
    match served {
        Some(Ok(count)) => count as c_int,
        Some(Err(_)) => fail_with(libc::ECONNRESET),
        None => fail_with(libc::EINVAL),
    }
}

//! Hearing that a handle has lost its server and has found one again, and saying where to look.

use super::fail_with;
use crate::abi::Client;
use crate::abi::c_memory::text;
use crate::capi::client;
use crate::proto::client::ConnectionEvent;
use crate::sys::guard;
use libc::{c_char, c_int, c_void};
use std::ptr::with_exposed_provenance_mut;

symbol_version!("RDMARPC_0.3": rdmarpc_clnt_notify, rdmarpc_clnt_redirect);

/// An event of rdmarpc_clnt_notify: the connection has ended.
pub const RDMARPC_DISCONNECTED: c_int = 1;
/// An event of rdmarpc_clnt_notify: an attempt to make a new connection has failed.
pub const RDMARPC_UNREACHABLE: c_int = 2;
/// An event of rdmarpc_clnt_notify: there is a new connection. Only the routine's own calls go out on
/// it until the routine has returned 0. Anything else ends it.
pub const RDMARPC_RECONNECTED: c_int = 3;

/// Switches reconnection on, and has a thread of the library's call notify for each event of the
/// handle's connection. NULL removes the routine. Returns 0, or -1 with errno EINVAL if the handle has
/// no connection that it could make again.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_notify(
    client: *mut Client,
    notify: Option<
        unsafe extern "C" fn(client: *mut Client, event: c_int, context: *mut c_void) -> c_int,
    >,
    context: *mut c_void,
) -> c_int {
    let set = || {
        let private = client::private_of(client)?;
        private.handle.reconnectable()?;
        let Some(notify) = notify else {
            private.handle.stop_observing();
            return Some(0);
        };
        private.reconnect()?;
        let (client, context) = (client.expose_provenance(), context.expose_provenance());
        private.handle.observe(move |event| {
            let event = match event {
                ConnectionEvent::Disconnected => RDMARPC_DISCONNECTED,
                ConnectionEvent::Unreachable => RDMARPC_UNREACHABLE,
                ConnectionEvent::Reconnected => RDMARPC_RECONNECTED,
            };
            notify(with_exposed_provenance_mut(client), event, with_exposed_provenance_mut(context))
                == 0
        });
        Some(0)
    };
    guard(|| None, set).unwrap_or_else(|| fail_with(libc::EINVAL))
}

/// Switches reconnection on, and has later attempts go to this host and port. With port 0, rpcbind is
/// asked, or for the nettype "rdma" it is 20049. Returns 0, or -1 with errno EINVAL.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_redirect(
    client: *mut Client,
    host: *const c_char,
    port: u16,
) -> c_int {
    let redirect = || {
        let (private, host) = (client::private_of(client)?, text(host)?);
        private.server()?.as_socket()?;
        private.reconnect()?;
        private.handle.redirect(host, port);
        Some(0)
    };
    guard(|| None, redirect).unwrap_or_else(|| fail_with(libc::EINVAL))
}

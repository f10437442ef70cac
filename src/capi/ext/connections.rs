//! The life of a server's connections.

use super::fail_with;
use crate::abi::SvcXprt;
use crate::capi::server::{Xprt, endpoint_even_if_closed};
use crate::capi::svc::svc_exit;
use crate::runtime::server::{drain, is_connection};
use crate::sys::{guard, socket::Borrowed};
use libc::{c_int, c_void};
use socket2::TcpKeepalive;
use std::ptr::null_mut;
use std::time::Duration;

symbol_version!("RDMARPC_0.3": rdmarpc_svc_set_context, rdmarpc_svc_context, rdmarpc_svc_drain);

/// A client whose host has failed sends nothing, and is found in about a minute this way.
fn probe_silent_client(fd: c_int) {
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(30))
        .with_interval(Duration::from_secs(10));
    let socket = Borrowed::new(fd);
    if socket.keepalive().is_ok_and(|is_on| !is_on) {
        // Only TCP has the options.
        let _ = socket.set_tcp_keepalive(&probes.with_retries(3));
    }
}

/// Keeps context for the connection of xprt, in place of any other. Unless it is NULL, closed is called
/// once with the context, when the connection has ended and its last handler has returned. Returns 0,
/// or -1 with errno EINVAL if xprt is not of a connection, or ENOTCONN if that has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_set_context(
    xprt: *mut SvcXprt,
    context: *mut c_void,
    closed: Option<unsafe extern "C-unwind" fn(context: *mut c_void)>,
) -> c_int {
    let set = || {
        let endpoint = endpoint_even_if_closed(xprt)?;
        let own = Xprt::of(&endpoint).filter(|_| is_connection(&endpoint)).ok_or(libc::EINVAL)?;
        own.context.set(context, closed).ok_or(libc::ENOTCONN)?;
        if closed.is_some() && !endpoint.is_closed() {
            probe_silent_client(endpoint.fd);
        }
        Ok(())
    };
    guard(|| Err(libc::EINVAL), set).map_or_else(fail_with, |()| 0)
}

/// The context of the connection of xprt. NULL if it has none, or once closed has been called.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_context(xprt: *mut SvcXprt) -> *mut c_void {
    let get = || Xprt::of(&*endpoint_even_if_closed(xprt).ok()?)?.context.get();
    guard(|| None, get).unwrap_or(null_mut())
}

/// Has the server accept nothing new, answer the calls that it has, close its connections, and then act
/// as svc_exit does. After so many milliseconds, unless they are negative, it closes them regardless.
/// It returns at once, and is safe in a signal handler while svc_run runs.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdmarpc_svc_drain(milliseconds: c_int) {
    // SAFETY: the function has no preconditions.
    guard(|| (), || drain::request(milliseconds, || unsafe { svc_exit() }));
}

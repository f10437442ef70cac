//! TLS for one handle or transport, and what a handshake has shown.

use super::fail_with;
use crate::abi::c_memory::text;
use crate::abi::{Client, SvcXprt};
use crate::capi::client;
use crate::capi::server::endpoint_even_if_closed;
use crate::config::{TlsMode, TlsSettings, Transport, absolute, config};
use crate::runtime::server::{DatagramSocket, plain_calls, tls_session};
use crate::sys::guard;
use crate::tls::{Policy, Session};
use crate::wire::rpc::Procedure;
use libc::{c_char, c_int, c_void};
use std::any::Any;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

symbol_version!("RDMARPC_0.3": rdmarpc_clnt_set_tls, rdmarpc_svc_set_tls, rdmarpc_clnt_cipher, rdmarpc_svc_cipher);
symbol_version!("RDMARPC_0.3": rdmarpc_svc_identity, rdmarpc_svc_certificate);

/// The modes of TLS, as RDMARPC_TLS names them.
pub const RDMARPC_TLS_OFF: c_int = 0;
pub const RDMARPC_TLS_ALLOW: c_int = 1;
pub const RDMARPC_TLS_REQUIRE: c_int = 2;

/// What the RDMARPC_TLS settings say, for one handle or transport. A NULL is a setting that is not set.
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct rdmarpc_tls {
    pub mode: c_int,
    /// The names of PEM files.
    pub cert: *const c_char,
    pub key: *const c_char,
    pub ca: *const c_char,
    /// For a handle: what the server's certificate must be for, if not the host that the program gave.
    pub name: *const c_char,
}

unsafe fn policy(given: *const rdmarpc_tls) -> Result<Option<Arc<Policy>>, c_int> {
    let given = given.as_ref().ok_or(libc::EINVAL)?;
    let mode = match given.mode {
        RDMARPC_TLS_OFF => TlsMode::Off,
        RDMARPC_TLS_ALLOW => TlsMode::Allow,
        RDMARPC_TLS_REQUIRE => TlsMode::Require,
        _ => return Err(libc::EINVAL),
    };
    if config().tls.mode == TlsMode::Require && mode < TlsMode::Require {
        return Err(libc::EPERM);
    }
    let [certificate, key, authorities] = [given.cert, given.key, given.ca]
        .map(|name| text(name).map(|name| absolute(OsStr::from_bytes(name.to_bytes()))));
    Ok(Policy::new(TlsSettings { mode, certificate, key, authorities }))
}

/// Before a handle's first call: has it use TLS as tls says. Returns 0, or -1 with errno EACCES if a file
/// cannot be used, EISCONN if its socket has been used, ENOTSUP if it has no TCP stream, or EPERM if
/// RDMARPC_TLS requires more.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_set_tls(
    client: *mut Client,
    tls: *const rdmarpc_tls,
) -> c_int {
    let set = || {
        let (handle, policy) =
            (&client::private_of(client).ok_or(libc::EINVAL)?.handle, policy(tls)?);
        let has_stream = handle.server.is_some() && config().transport != Some(Transport::Rsocket);
        let connection = handle.channel.connection().filter(|_| has_stream).ok_or(libc::ENOTSUP)?;
        Policy::check_for_client(policy.as_deref()).map_err(|_| libc::EACCES)?;
        let service = Procedure {
            program: handle.program.load(Relaxed),
            version: handle.version.load(Relaxed),
            number: 0,
        };
        connection
            .secure(policy, service, true)
            .map_err(|error| error.raw_os_error().unwrap_or(libc::EIO))?;
        if let Some(host) =
            text((*tls).name).or_else(|| handle.reconnection.name.get()?.host.as_deref())
        {
            connection.set_tls_host(host, !(*tls).name.is_null());
        }
        Ok(())
    };
    guard(|| Err(libc::EINVAL), set).map_or_else(fail_with, |()| 0)
}

/// Has a listener's later connections, a new connection or a UDP transport use TLS as tls says. Returns 0,
/// or -1 with errno as for rdmarpc_clnt_set_tls.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_set_tls(
    xprt: *mut SvcXprt,
    tls: *const rdmarpc_tls,
) -> c_int {
    let set = || {
        let (endpoint, policy) = (endpoint_even_if_closed(xprt)?, policy(tls)?);
        let needs_files = !(&*endpoint.source as &dyn Any).is::<DatagramSocket>();
        let checked = policy.as_ref().filter(|_| needs_files).map(|policy| policy.server());
        checked.transpose().map_err(|_| libc::EACCES)?;
        endpoint.source.set_tls(&endpoint, policy.clone())?;
        plain_calls::note_policy(&endpoint, policy);
        Ok(())
    };
    guard(|| Err(libc::EINVAL), set).map_or_else(fail_with, |()| 0)
}

/// The cipher suite of a handle's connection, such as "TLS_AES_128_GCM_SHA256". NULL if it has no TLS, or
/// has yet to make a call.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_cipher(client: *mut Client) -> *const c_char {
    let cipher = || client::private_of(client)?.handle.channel.connection()?.tls()?.cipher();
    guard(|| None, cipher).map_or(null(), CStr::as_ptr)
}

/// The connection keeps its session, and so what `get` points to.
unsafe fn of_session<T>(xprt: *mut SvcXprt, get: impl FnOnce(&Session) -> Option<T>) -> Option<T> {
    guard(|| None, || get(tls_session(&*endpoint_even_if_closed(xprt).ok()?)?))
}

/// The same for the connection of xprt.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_cipher(xprt: *mut SvcXprt) -> *const c_char {
    of_session(xprt, Session::cipher).map_or(null(), CStr::as_ptr)
}

/// The subject of the client's verified certificate, such as "CN=alice,O=Example". NULL if there is none.
/// It lasts until the connection has ended and its last handler has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_identity(xprt: *mut SvcXprt) -> *const c_char {
    of_session(xprt, |session| Some(session.peer()?.1.as_ptr())).unwrap_or(null())
}

/// That certificate in DER form, whose length is stored in size. NULL if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_certificate(
    xprt: *mut SvcXprt,
    size: *mut usize,
) -> *const c_void {
    let found =
        of_session(xprt, |session| session.peer().map(|(der, _)| (der.as_ptr(), der.len())));
    let (start, len) = found.unwrap_or((null(), 0));
    if let Some(size) = size.as_mut() {
        *size = len;
    }
    start.cast()
}

//! Authentication flavours, for clients and for servers.

pub mod client;
pub mod gss;
pub mod netname;
mod none;
pub mod rtime;
pub mod server;
pub mod sys;

pub use none::none;
pub use server::authenticate;

use crate::abi::{AUTH_NONE, FALSE, OpaqueAuth, Xdr, XdrProc};

/// An empty credential or verifier.
pub const NO_AUTH: OpaqueAuth =
    OpaqueAuth { oa_flavor: AUTH_NONE, oa_base: std::ptr::null_mut(), oa_length: 0 };

/// The `len` bytes at `start`, which must be valid for `'a`, or null if there are none.
unsafe fn bytes<'a>(start: *const u8, len: usize) -> &'a [u8] {
    if len == 0 { &[] } else { std::slice::from_raw_parts(start, len) }
}

/// The body of a credential or verifier, which must be valid.
pub unsafe fn body(auth: &OpaqueAuth) -> &[u8] {
    bytes(auth.oa_base.cast(), auth.oa_length as usize)
}

/// What wrapping and unwrapping come to where nothing is protected. No routine counts as `xdr_void`.
#[inline(always)]
pub unsafe fn run_unprotected(routine: XdrProc, xdrs: *mut Xdr, object: *mut libc::c_void) -> bool {
    routine.is_none_or(|routine| routine(xdrs, object, libc::c_uint::MAX) != FALSE)
}

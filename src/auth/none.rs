//! AUTH_NONE for clients (RFC 5531, section 10.1), and the operations that other flavours share.
//!
//! The operations need the pointers that `struct auth_ops` describes.

use super::NO_AUTH;
use crate::abi::*;
use libc::c_void;

pub(super) static OPS: AuthOps = AuthOps {
    ah_nextverf: Some(nothing),
    ah_marshal: Some(marshal),
    ah_validate: Some(validate),
    ah_refresh: Some(refresh),
    ah_destroy: Some(nothing),
    ah_wrap: Some(unprotected),
    ah_unwrap: Some(unprotected),
};

/// The one handle that all clients share. Destroying it does nothing.
pub fn none() -> *mut Auth {
    static mut NONE: Auth = Auth {
        ah_cred: NO_AUTH,
        ah_verf: NO_AUTH,
        ah_key: [0; 2],
        ah_ops: &OPS,
        ah_private: std::ptr::null_mut(),
    };
    &raw mut NONE
}

pub(super) unsafe extern "C-unwind" fn nothing(_: *mut Auth) {}

/// Wraps or unwraps by running the routine and no more.
pub(super) unsafe extern "C-unwind" fn unprotected<Handle>(
    _: *mut Handle,
    xdrs: *mut Xdr,
    routine: XdrProc,
    object: *mut c_void,
) -> Bool {
    routine.map_or(FALSE, |routine| routine(xdrs, object, libc::c_uint::MAX))
}

unsafe extern "C-unwind" fn marshal(_: *mut Auth, xdrs: *mut Xdr) -> Bool {
    #[cold]
    unsafe fn put(xdrs: *mut Xdr) -> Bool {
        opaque::put(xdrs, [0; 16].as_ptr(), 16).into()
    }
    if xdr::place_words(xdrs, || [0; 4]) { TRUE } else { put(xdrs) }
}

unsafe extern "C-unwind" fn validate(_: *mut Auth, _: *mut OpaqueAuth) -> Bool {
    TRUE
}

unsafe extern "C-unwind" fn refresh(_: *mut Auth, _: *mut c_void) -> Bool {
    FALSE
}

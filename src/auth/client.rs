//! A call's way through its `AUTH`. Our AUTH_NONE and AUTH_SYS protect nothing, and need few of their operations.
//!
//! The functions need a live `AUTH`, and the pointers that `struct auth_ops` describes.

use super::{none, sys};
use crate::abi::*;
use crate::wire::rpc::CallHeader;
use libc::c_void;

/// Whether its arguments and results travel as they are, and it takes an empty verifier.
#[inline(always)]
pub unsafe fn is_plain(auth: *mut Auth) -> bool {
    std::ptr::eq((*auth).ah_ops, &none::OPS) || std::ptr::eq((*auth).ah_ops, &sys::OPS)
}

/// Writes a whole call.
#[inline(always)]
pub unsafe fn put_call(
    xdrs: *mut Xdr,
    header: CallHeader,
    auth: *mut Auth,
    (routine, arguments): (XdrProc, *mut c_void),
) -> bool {
    let is_whole = if std::ptr::eq((*auth).ah_ops, &none::OPS) {
        let [xid, direction, rpc_version, program, version, number] = header.words();
        xdr::put_words(xdrs, [xid, direction, rpc_version, program, version, number, 0, 0, 0, 0])
    } else {
        let ops = &*(*auth).ah_ops;
        let is_whole = xdr::put_words(xdrs, header.words())
            && ops.ah_marshal.is_some_and(|marshal| marshal(auth, xdrs) != FALSE);
        if !std::ptr::eq(ops, &sys::OPS) {
            let routine = routine.or(Some(xdr::nothing));
            return is_whole
                && ops.ah_wrap.is_some_and(|wrap| wrap(auth, xdrs, routine, arguments) != FALSE);
        }
        is_whole
    };
    is_whole && super::run_unprotected(routine, xdrs, arguments)
}

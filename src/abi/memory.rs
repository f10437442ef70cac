//! The XDR stream over a fixed buffer.
//!
//! `x_base` is the start, `x_private` the cursor and `x_handy` the bytes left. Programs read all
//! three. Every function here needs a stream from [`stream`] whose buffer is still valid.

use super::xdr::{CONTROL_REMAINING, advance, window_getlong, window_putlong};
use super::{Bool, FALSE, TRUE, Xdr, XdrOps};
use libc::{c_char, c_int, c_uint, c_void};
use std::ptr;

pub(super) const OPS: XdrOps = XdrOps {
    x_getlong: Some(window_getlong),
    x_putlong: Some(window_putlong),
    x_getbytes: Some(get_bytes),
    x_putbytes: Some(put_bytes),
    x_getpostn: Some(position),
    x_setpostn: Some(set_position),
    x_inline: Some(inline),
    x_destroy: Some(destroy),
    x_control: Some(control),
};

static PLAIN_OPS: XdrOps = OPS;

/// A stream over the `len` bytes at `start`. It owns nothing, so it need not be destroyed.
pub fn stream(start: *mut u8, len: u32, op: c_int) -> Xdr {
    let x_public = ptr::null_mut();
    Xdr { x_op: op, x_ops: &PLAIN_OPS, x_public, x_private: start, x_base: start, x_handy: len }
}

/// Whether any initialised stream is one of these, with operations that the program has not replaced.
pub unsafe fn is_memory(xdrs: *mut Xdr) -> bool {
    ptr::eq((*xdrs).x_ops, &PLAIN_OPS)
}

unsafe extern "C-unwind" fn get_bytes(xdrs: *mut Xdr, to: *mut c_char, len: c_uint) -> Bool {
    advance(xdrs, len).map(|at| ptr::copy(at, to.cast(), len as usize)).is_some().into()
}

unsafe extern "C-unwind" fn put_bytes(xdrs: *mut Xdr, from: *const c_char, len: c_uint) -> Bool {
    advance(xdrs, len).map(|at| ptr::copy(from.cast(), at, len as usize)).is_some().into()
}

pub(super) unsafe extern "C-unwind" fn position(xdrs: *mut Xdr) -> c_uint {
    (*xdrs).x_private.addr().wrapping_sub((*xdrs).x_base.addr()) as c_uint
}

unsafe extern "C-unwind" fn set_position(xdrs: *mut Xdr, to: c_uint) -> Bool {
    let Some(left) = position(xdrs).wrapping_add((*xdrs).x_handy).checked_sub(to) else {
        return FALSE;
    };
    (*xdrs).x_private = (*xdrs).x_base.add(to as usize);
    (*xdrs).x_handy = left;
    TRUE
}

unsafe extern "C-unwind" fn inline(xdrs: *mut Xdr, len: c_uint) -> *mut i32 {
    if !(*xdrs).x_base.cast::<i32>().is_aligned() {
        return ptr::null_mut();
    }
    advance(xdrs, len).unwrap_or_default().cast()
}

unsafe extern "C-unwind" fn destroy(_: *mut Xdr) {}

unsafe extern "C-unwind" fn control(xdrs: *mut Xdr, request: c_int, argument: *mut c_void) -> Bool {
    if request != CONTROL_REMAINING {
        return FALSE;
    }
    argument.cast::<usize>().write((*xdrs).x_handy as usize);
    TRUE
}

//! The XDR stream that only counts what is encoded.
//!
//! `x_handy` is the count, and `x_base` the scratch memory that `XDR_INLINE` hands out.

use super::{Bool, FALSE, XDR_ENCODE, Xdr, XdrOps, XdrProc, xdr};
use libc::{c_char, c_long, c_uint, c_void};
use std::ptr;

static OPS: XdrOps = XdrOps {
    x_getlong: Some(get_long),
    x_putlong: Some(put_long),
    x_getbytes: Some(get_bytes),
    x_putbytes: Some(put_bytes),
    x_getpostn: Some(position),
    x_setpostn: Some(set_position),
    x_inline: Some(inline),
    x_destroy: Some(destroy),
    x_control: None,
};

/// The length of `object` once `routine`, which must suit it, has encoded it.
pub unsafe fn encoded_len(routine: XdrProc, object: *mut c_void) -> Option<u32> {
    let mut xdrs = Xdr { x_op: XDR_ENCODE, x_ops: &OPS, ..Xdr::default() };
    let encoded = xdr::run(routine, &mut xdrs, object);
    destroy(&mut xdrs);
    encoded.then_some(xdrs.x_handy)
}

/// `xdrs` must be an initialised stream.
pub unsafe fn is_sizing(xdrs: *mut Xdr) -> bool {
    ptr::eq((*xdrs).x_ops, &OPS)
}

/// Adds `len` bytes to one of these streams.
pub unsafe fn count(xdrs: *mut Xdr, len: c_uint) -> bool {
    (*xdrs).x_handy.checked_add(len).map(|total| (*xdrs).x_handy = total).is_some()
}

unsafe extern "C-unwind" fn get_long(_: *mut Xdr, _: *mut c_long) -> Bool {
    FALSE
}

unsafe extern "C-unwind" fn put_long(xdrs: *mut Xdr, _: *const c_long) -> Bool {
    count(xdrs, 4).into()
}

unsafe extern "C-unwind" fn get_bytes(_: *mut Xdr, _: *mut c_char, _: c_uint) -> Bool {
    FALSE
}

unsafe extern "C-unwind" fn put_bytes(xdrs: *mut Xdr, _: *const c_char, len: c_uint) -> Bool {
    count(xdrs, len).into()
}

unsafe extern "C-unwind" fn position(xdrs: *mut Xdr) -> c_uint {
    (*xdrs).x_handy
}

unsafe extern "C-unwind" fn set_position(_: *mut Xdr, _: c_uint) -> Bool {
    FALSE
}

unsafe extern "C-unwind" fn inline(xdrs: *mut Xdr, len: c_uint) -> *mut i32 {
    if len == 0 || (*xdrs).x_op != XDR_ENCODE {
        return ptr::null_mut();
    }
    destroy(xdrs);
    (*xdrs).x_base = libc::malloc(len as usize).cast();
    if (*xdrs).x_base.is_null() || !count(xdrs, len) {
        return ptr::null_mut();
    }
    (*xdrs).x_base.cast()
}

unsafe extern "C-unwind" fn destroy(xdrs: *mut Xdr) {
    libc::free((&raw mut (*xdrs).x_base).replace(ptr::null_mut()).cast());
}

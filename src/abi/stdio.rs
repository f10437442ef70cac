//! The XDR stream over a `FILE`, which `x_private` holds.
//!
//! Every function here needs a stream from [`stream`] whose file is still open.

use super::{Bool, FALSE, TRUE, Xdr, XdrOps};
use libc::{FILE, c_char, c_int, c_long, c_uint};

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

pub fn stream(file: *mut FILE, op: c_int) -> Xdr {
    Xdr { x_op: op, x_ops: &OPS, x_private: file.cast(), ..Xdr::default() }
}

unsafe fn file(xdrs: *mut Xdr) -> *mut FILE {
    (*xdrs).x_private.cast()
}

unsafe extern "C-unwind" fn get_long(xdrs: *mut Xdr, value: *mut c_long) -> Bool {
    let mut word = [0u8; 4];
    if get_bytes(xdrs, word.as_mut_ptr().cast(), 4) == FALSE {
        return FALSE;
    }
    *value = u32::from_be_bytes(word) as c_long;
    TRUE
}

/// Unlike the other streams, this one refuses a `long` that does not fit in a word.
unsafe extern "C-unwind" fn put_long(xdrs: *mut Xdr, value: *const c_long) -> Bool {
    if i32::try_from(*value).is_err() && u32::try_from(*value).is_err() {
        return FALSE;
    }
    put_bytes(xdrs, (*value as u32).to_be_bytes().as_ptr().cast(), 4)
}

unsafe extern "C-unwind" fn get_bytes(xdrs: *mut Xdr, to: *mut c_char, len: c_uint) -> Bool {
    (len == 0 || libc::fread(to.cast(), len as usize, 1, file(xdrs)) == 1).into()
}

unsafe extern "C-unwind" fn put_bytes(xdrs: *mut Xdr, from: *const c_char, len: c_uint) -> Bool {
    (len == 0 || libc::fwrite(from.cast(), len as usize, 1, file(xdrs)) == 1).into()
}

unsafe extern "C-unwind" fn position(xdrs: *mut Xdr) -> c_uint {
    libc::ftell(file(xdrs)) as c_uint
}

unsafe extern "C-unwind" fn set_position(xdrs: *mut Xdr, to: c_uint) -> Bool {
    (libc::fseek(file(xdrs), to as c_long, libc::SEEK_SET) == 0).into()
}

unsafe extern "C-unwind" fn inline(_: *mut Xdr, _: c_uint) -> *mut i32 {
    std::ptr::null_mut()
}

unsafe extern "C-unwind" fn destroy(xdrs: *mut Xdr) {
    libc::fflush(file(xdrs));
}

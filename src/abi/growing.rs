//! A memory stream for encoding that grows as it is filled.

use super::xdr::{advance, run};
use super::{Bool, FALSE, XDR_ENCODE, Xdr, XdrOps, XdrProc, memory};
use crate::config::config;
use libc::{c_char, c_uint, c_void};

static OPS: XdrOps = XdrOps { x_putbytes: Some(put_bytes), ..memory::OPS };

#[repr(C)]
struct Growing {
    xdrs: Xdr,
    buffer: Vec<u8>,
}

/// Returns `prefix` followed by `object` as `routine`, which must suit it, encodes it.
pub unsafe fn encode(prefix: &[u8], routine: XdrProc, object: *mut c_void) -> Option<Vec<u8>> {
    let mut buffer = vec![0; 1024];
    let xdrs = memory::stream(buffer.as_mut_ptr(), buffer.len() as u32, XDR_ENCODE);
    let mut stream = Growing { xdrs: Xdr { x_ops: &OPS, ..xdrs }, buffer };
    let xdrs = (&raw mut stream).cast::<Xdr>();
    if put_bytes(xdrs, prefix.as_ptr().cast(), prefix.len() as u32) == FALSE
        || !run(routine, xdrs, object)
    {
        return None;
    }
    let len = memory::position(xdrs) as usize;
    stream.buffer.truncate(len);
    Some(stream.buffer)
}

/// `xdrs` must be the first field of a [`Growing`].
unsafe extern "C-unwind" fn put_bytes(xdrs: *mut Xdr, from: *const c_char, len: c_uint) -> Bool {
    if len > (*xdrs).x_handy {
        let buffer = &mut (*xdrs.cast::<Growing>()).buffer;
        let used = memory::position(xdrs) as usize;
        let needed = used + len as usize;
        // Room for a few words more, so that the end of a message does not move all of it.
        let size = (needed + 256).max(2 * buffer.len()).min(config().max_message);
        if size < needed || buffer.try_reserve_exact(size - buffer.len()).is_err() {
            return FALSE;
        }
        buffer.resize(size, 0);
        (*xdrs).x_base = buffer.as_mut_ptr();
        (*xdrs).x_private = (*xdrs).x_base.add(used);
        (*xdrs).x_handy = (size - used) as u32;
    }
    advance(xdrs, len).map(|at| std::ptr::copy(from.cast(), at, len as usize)).is_some().into()
}

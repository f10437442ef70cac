//! Data that is sent straight from a file.

use crate::abi::{Bool, XDR_ENCODE, XDR_FREE, Xdr};
use crate::message::put_file;
use crate::sys::set_errno;
use libc::{c_int, c_uint, off_t};

symbol_version!("RDMARPC_0.3": rdmarpc_xdr_file);

/// Encodes, as xdr_bytes would, up to *size bytes of a file from an offset on: fewer at its end. They
/// are read at once, straight into the transport's memory, and *size becomes their number. It fails
/// with the errno of pread, or with EINVAL on a stream that decodes. It frees nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_xdr_file(
    xdrs: *mut Xdr,
    fd: c_int,
    offset: off_t,
    size: *mut c_uint,
) -> Bool {
    match (*xdrs).x_op {
        XDR_ENCODE => put_file(xdrs, fd, offset, *size).map(|len| *size = len).is_some(),
        XDR_FREE => true,
        _ => {
            set_errno(libc::EINVAL);
            false
        }
    }
    .into()
}

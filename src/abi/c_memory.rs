//! Strings and netbufs that C owns, or will free.
//!
//! Every pointer given here must be null or valid, and stay so while a result borrows from it.

use super::Netbuf;
use libc::c_char;
use std::ffi::CStr;

pub unsafe fn text<'a>(text: *const c_char) -> Option<&'a CStr> {
    (!text.is_null()).then(|| CStr::from_ptr(text))
}

pub unsafe fn netbuf_bytes<'a>(netbuf: *const Netbuf) -> Option<&'a [u8]> {
    let netbuf = netbuf.as_ref().filter(|netbuf| !netbuf.buf.is_null())?;
    Some(std::slice::from_raw_parts(netbuf.buf.cast(), netbuf.len as usize))
}

/// Zeroed `malloc` memory. Without any, panics, which the export's guard turns into its failure.
pub fn allocate<T>(count: usize) -> *mut T {
    // SAFETY: the call has no preconditions.
    let memory = unsafe { libc::calloc(count.max(1), size_of::<T>()) };
    assert!(!memory.is_null(), "out of memory");
    memory.cast()
}

/// A copy of `bytes` at the start of `capacity` zeroed bytes of `malloc` memory.
fn padded_copy(bytes: &[u8], capacity: usize) -> *mut u8 {
    let copy = allocate::<u8>(capacity.max(bytes.len()));
    // SAFETY: the new memory is long enough.
    unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    copy
}

pub fn new_string(bytes: &[u8]) -> *mut c_char {
    padded_copy(bytes, bytes.len() + 1).cast()
}

/// `slot` must hold null or `malloc` memory.
pub unsafe fn replace_string(slot: *mut *mut c_char, text: &CStr) {
    libc::free(slot.replace(new_string(text.to_bytes())).cast());
}

/// The caller frees the buffer and the structure.
pub fn new_netbuf(bytes: &[u8], capacity: usize) -> *mut Netbuf {
    let (netbuf, buf) = (allocate::<Netbuf>(1), padded_copy(bytes, capacity).cast());
    // SAFETY: the memory is new.
    unsafe { netbuf.write(Netbuf { maxlen: capacity as _, len: bytes.len() as _, buf }) };
    netbuf
}

/// Copies `bytes` into a netbuf whose buffer is null or `malloc` memory, which grows if need be.
pub unsafe fn set_netbuf(netbuf: *mut Netbuf, bytes: &[u8]) {
    if (*netbuf).buf.is_null() || ((*netbuf).maxlen as usize) < bytes.len() {
        libc::free((*netbuf).buf);
        ((*netbuf).buf, (*netbuf).maxlen) = (allocate::<u8>(bytes.len()).cast(), bytes.len() as _);
    }
    (*netbuf).buf.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
    (*netbuf).len = bytes.len() as _;
}

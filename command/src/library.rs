//! The parts of the library's C interface that both `ping` and `check` call.

use libc::{c_char, c_int, c_void, timeval};
use std::ffi::CStr;

unsafe extern "C-unwind" {
    pub fn clnt_spcreateerror(prefix: *const c_char) -> *const c_char;
    pub fn clnt_sperror(client: *mut c_void, prefix: *const c_char) -> *const c_char;
    pub fn rdmarpc_clnt_transport(client: *mut c_void) -> *const c_char;
    pub fn rdmarpc_clnt_reason(client: *mut c_void) -> *const c_char;
    pub fn rdmarpc_submit(
        client: *mut c_void,
        procedure: u32,
        encode: *const c_void,
        arguments: *mut c_void,
        decode: *const c_void,
        results: *mut c_void,
        timeout: timeval,
    ) -> *mut c_void;
    pub fn rdmarpc_wait(call: *mut c_void) -> c_int;
}

/// `text` is a C string.
pub unsafe fn owned(text: *const c_char) -> String {
    CStr::from_ptr(text).to_string_lossy().trim_end().to_owned()
}

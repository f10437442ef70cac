//! Functions that are not written yet. A preloaded program finds them in libtirpc.

use crate::abi::*;
use libc::{c_int, c_uint};

/// Looks each one up when it is called, so that the library loads without libtirpc.
macro_rules! pending {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)+) => {$(
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? {
            let found = libc::dlsym(libc::RTLD_DEFAULT, concat!(stringify!($name), "\0").as_ptr().cast());
            let found: Option<unsafe extern "C-unwind" fn($($type),*) $(-> $result)?> = std::mem::transmute(found);
            found.expect("libtirpc is loaded")($($argument),*)
        }
    )+};
}

pending! {
    pub fn clnt_vc_create(
        fd: c_int,
        address: *const Netbuf,
        prog: u32,
        vers: u32,
        send: c_uint,
        receive: c_uint,
    ) -> *mut Client;
    pub fn clnt_dg_create(
        fd: c_int,
        address: *const Netbuf,
        prog: u32,
        vers: u32,
        send: c_uint,
        receive: c_uint,
    ) -> *mut Client;
    pub fn clnt_raw_create(prog: u32, vers: u32) -> *mut Client;
    pub fn svc_raw_create() -> *mut SvcXprt;
    pub fn svc_sendreply(xprt: *mut SvcXprt, encode: XdrProc, results: *mut libc::c_void) -> Bool;
    pub fn svcerr_decode(xprt: *mut SvcXprt);
    pub fn svcerr_noproc(xprt: *mut SvcXprt);
    pub fn svc_vc_create(fd: c_int, send: c_uint, receive: c_uint) -> *mut SvcXprt;
    pub fn svc_fd_create(fd: c_int, send: c_uint, receive: c_uint) -> *mut SvcXprt;
    pub fn svc_dg_create(fd: c_int, send: c_uint, receive: c_uint) -> *mut SvcXprt;
    pub fn svc_reg(
        xprt: *mut SvcXprt,
        prog: u32,
        vers: u32,
        dispatch: Dispatch,
        nconf: *const Netconfig,
    ) -> Bool;
}

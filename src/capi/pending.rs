//! Functions that are not written yet. A preloaded program finds them in libtirpc.

use crate::abi::*;
use libc::{c_int, c_uint};

unsafe extern "C-unwind" {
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

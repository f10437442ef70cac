//! The operations of our transports, as C calls them.
//!
//! Each needs one of our transports, and the pointers that `rpc/svc.h` describes.

use super::Xprt;
use crate::abi::*;
use crate::sys::guard;
use crate::wire::rpc::Xid;
use libc::{c_int, c_uint, c_void};

pub static OPS: XprtOps = XprtOps {
    xp_recv: Some(receive),
    xp_stat: Some(status),
    xp_getargs: Some(get_arguments),
    xp_reply: Some(reply),
    xp_freeargs: Some(free_arguments),
    xp_destroy: Some(destroy),
};

pub static OPS2: XprtOps2 = XprtOps2 { xp_control: Some(control) };

unsafe extern "C-unwind" fn receive(c: *mut SvcXprt, header: *mut RpcMsg) -> Bool {
    let xprt = Xprt::of(c);
    guard(Default::default, || {
        // A program that calls this itself does not say when its handler has returned.
        xprt.finish_call();
        xprt.origin.next().is_some_and(|call| xprt.begin_call(c, call, header))
    })
    .into()
}

unsafe extern "C-unwind" fn status(c: *mut SvcXprt) -> c_int {
    guard(|| XPRT_DIED, || Xprt::of(c).origin.status())
}

unsafe fn auth_of(c: *mut SvcXprt) -> *mut SvcAuth {
    &raw mut (*(*c).xp_p3.cast::<SvcXprtExt>()).xp_auth
}

unsafe extern "C-unwind" fn get_arguments(
    c: *mut SvcXprt,
    routine: XdrProc,
    arguments: *mut c_void,
) -> Bool {
    let auth = auth_of(c);
    let unwrap = (*(*auth).svc_ah_ops).svc_ah_unwrap;
    guard(Default::default, || {
        Xprt::of(c).with_arguments(|xdrs| {
            unwrap.is_some_and(|unwrap| unwrap(auth, xdrs, routine, arguments) != FALSE)
        })
    })
    .into()
}

unsafe extern "C-unwind" fn reply(c: *mut SvcXprt, message: *mut RpcMsg) -> Bool {
    let (auth, body) = (auth_of(c), &raw const (*message).ru.RM_rmb);
    let accepted = &raw const (*body).ru.RP_ar;
    let succeeded = (*body).rp_stat == MSG_ACCEPTED && (*accepted).ar_stat == SUCCESS;
    let plain = succeeded
        && (*message).rm_direction == REPLY
        && ((*accepted).ar_verf.oa_flavor, (*accepted).ar_verf.oa_length) == (AUTH_NONE, 0);
    let any_header = |xdrs, rm_xid| {
        let mut header = RpcMsg { rm_xid, ..*message };
        if succeeded {
            header.ru.RM_rmb.ru.RP_ar.ru.AR_results.proc = Some(xdr::nothing);
        }
        rpc_msg::reply(xdrs, &raw mut header)
    };
    // The flavour writes the results, which it may protect.
    let results = |xdrs| {
        let Results { r#where, proc } = (*accepted).ru.AR_results;
        let wrap = (*(*auth).svc_ah_ops).svc_ah_wrap;
        wrap.is_some_and(|wrap| wrap(auth, xdrs, proc.or(Some(xdr::nothing)), r#where) != FALSE)
    };
    let encode = &mut |xdrs, Xid(xid)| {
        ((plain && rpc_msg::place_success(xdrs, xid)) || any_header(xdrs, xid))
            && (!succeeded || results(xdrs))
    };
    guard(Default::default, || Xprt::of(c).reply(c, encode)).into()
}

unsafe extern "C-unwind" fn free_arguments(
    _: *mut SvcXprt,
    routine: XdrProc,
    arguments: *mut c_void,
) -> Bool {
    xdr::free(routine, arguments).into()
}

unsafe extern "C-unwind" fn destroy(c: *mut SvcXprt) {
    // A reference of our own, because the program's may be the last.
    guard(Default::default, || {
        Xprt::of(c).primary.upgrade().into_iter().for_each(|xprt| xprt.destroy())
    });
}

unsafe extern "C-unwind" fn control(c: *mut SvcXprt, request: c_uint, info: *mut c_void) -> Bool {
    guard(Default::default, || !info.is_null() && Xprt::of(c).origin.control(request, info)).into()
}

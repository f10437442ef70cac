//! The operations of our transports, as C calls them.
//!
//! Each needs one of our handles, even one that has outlived its call, and the pointers that `rpc/svc.h` describes.

use super::slot::SteadyRef;
use super::{SlotRef, Xprt, serial};
use crate::abi::*;
use crate::auth;
use crate::runtime::server::{Endpoint, Listener};
use crate::sys::{guard, inner_guard};
use crate::wire::rpc::Xid;
use libc::{c_int, c_uint, c_void};
use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const SVCGET_CONNMAXREC: c_uint = 3;
const SVCSET_CONNMAXREC: c_uint = 4;

pub static OPS: XprtOps = XprtOps {
    xp_recv: Some(receive),
    xp_stat: Some(status),
    xp_getargs: Some(get_arguments),
    xp_reply: Some(reply),
    xp_freeargs: Some(free_arguments),
    xp_destroy: Some(destroy),
};

pub static OPS2: XprtOps2 = XprtOps2 { xp_control: Some(control) };

/// What a handle holds once its call or its transport has gone. Every operation on it fails, and
/// what it points to is blank.
#[inline]
pub fn dead() -> SvcXprt {
    DEAD.0
}

pub struct Dead(pub SvcXprt);

// SAFETY: it is only copied.
unsafe impl Sync for Dead {}

pub static DEAD: Dead = {
    static mut BLANK: [u64; 16] = [0; 16];
    static mut EXTENSION: SvcXprtExt = SvcXprtExt { flags: 0, xp_auth: auth::server::PLAIN };
    let address = Netbuf { maxlen: 0, len: 0, buf: (&raw mut BLANK).cast() };
    Dead(SvcXprt {
        xp_fd: -1,
        xp_ops: &OPS,
        xp_ops2: &OPS2,
        xp_netid: c"".as_ptr().cast_mut(),
        xp_ltaddr: address,
        xp_rtaddr: address,
        xp_p3: (&raw mut EXTENSION).cast(),
        // SAFETY: it is plain data.
        ..unsafe { std::mem::zeroed() }
    })
};

/// Runs `action` on the transport of `c`, if that lives.
unsafe fn with_xprt<T>(
    c: *mut SvcXprt,
    action: impl FnOnce(&Xprt, &Arc<Endpoint>) -> T,
) -> Option<T> {
    guard(
        || None,
        || {
            let endpoint = SlotRef::endpoint_of(c)?;
            Some(action(Xprt::of(&endpoint)?, &endpoint))
        },
    )
}

/// The handle of a single call receives no other.
unsafe fn is_own(c: *mut SvcXprt) -> bool {
    SlotRef::of(c).is_some_and(SlotRef::is_own)
}

unsafe extern "C-unwind" fn receive(c: *mut SvcXprt, header: *mut RpcMsg) -> Bool {
    (is_own(c) && with_xprt(c, |xprt, endpoint| xprt.receive(endpoint, header)) == Some(true))
        .into()
}

unsafe extern "C-unwind" fn status(c: *mut SvcXprt) -> c_int {
    let status =
        |xprt: &Xprt, endpoint: &_| if is_own(c) { xprt.status(endpoint) } else { XPRT_IDLE };
    with_xprt(c, status).unwrap_or(XPRT_DIED)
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
    guard(Default::default, move || {
        let (Some(slot), Some(unwrap)) = (SlotRef::of(c), unwrap) else { return false };
        let decode = |xdrs| unwrap(auth, xdrs, routine, arguments) != FALSE;
        let steady = SteadyRef::of(c).filter(|_| !super::ANY_LENDS.load(Relaxed));
        steady
            .and_then(|call| call.with_arguments(decode))
            .unwrap_or_else(|| slot.with_arguments(decode))
    })
    .into()
}

unsafe extern "C-unwind" fn reply(c: *mut SvcXprt, message: *mut RpcMsg) -> Bool {
    let (body, auth) = (&raw const (*message).ru.RM_rmb, auth_of(c));
    let is_success = (*body).rp_stat == MSG_ACCEPTED && (*body).ru.RP_ar.ar_stat == SUCCESS;
    if is_success
        && (*message).rm_direction == REPLY
        && is_empty(&raw const (*body).ru.RP_ar.ar_verf)
    {
        return reply_with(c, (*body).ru.RP_ar.ru.AR_results);
    }
    send(c, is_success, move |xdrs, Xid(rm_xid)| {
        let mut header = RpcMsg { rm_xid, ..*message };
        if !is_success {
            return rpc_msg::reply(xdrs, &raw mut header);
        }
        let results = &mut header.ru.RM_rmb.ru.RP_ar.ru.AR_results;
        let results = std::mem::replace(results, Results { proc: Some(xdr::nothing), ..*results });
        rpc_msg::reply(xdrs, &raw mut header) && wrap(xdrs, auth, results)
    })
}

/// Whether [`reply_with`] does what `svc_sendreply` would have the transport's operation do. `c` may be any
/// transport.
#[inline(always)]
pub unsafe fn has_plain_replies(c: *mut SvcXprt) -> bool {
    std::ptr::eq((*c).xp_ops, &OPS) && is_empty(&raw const (*c).xp_verf)
}

#[inline(always)]
unsafe fn is_empty(verifier: *const OpaqueAuth) -> bool {
    ((*verifier).oa_flavor, (*verifier).oa_length) == (AUTH_NONE, 0)
}

/// Sends a success with an empty verifier.
#[inline(always)]
pub unsafe fn reply_with(c: *mut SvcXprt, results: Results) -> Bool {
    match SteadyRef::of(c) {
        Some(call) if auth::server::is_plain(auth_of(c)) => reply_steadily(c, results, call),
        _ => reply_to_any(c, results),
    }
}

/// Steady calls come only to the library's own loops, which are in a guard.
#[inline(never)]
unsafe fn reply_steadily(c: *mut SvcXprt, results: Results, call: SteadyRef) -> Bool {
    inner_guard(
        || FALSE,
        #[inline(always)]
        move || {
            let sent = call.reply(
                #[inline(always)]
                move |xdrs, Xid(xid)| {
                    rpc_msg::put_success(xdrs, xid)
                        && auth::run_unprotected(results.proc, xdrs, results.r#where)
                },
            );
            sent.map_or_else(|| reply_to_any(c, results), Bool::from)
        },
    )
}

/// The same for any call, from any thread.
#[inline(never)]
unsafe fn reply_to_any(c: *mut SvcXprt, results: Results) -> Bool {
    let auth = auth_of(c);
    send(
        c,
        true,
        #[inline(always)]
        move |xdrs, Xid(xid)| rpc_msg::put_success(xdrs, xid) && wrap(xdrs, auth, results),
    )
}

#[inline(always)]
unsafe fn send(
    c: *mut SvcXprt,
    is_success: bool,
    encode: impl Fn(*mut Xdr, Xid) -> bool + Copy,
) -> Bool {
    guard(
        Default::default,
        #[inline(always)]
        move || match SlotRef::of(c) {
            Some(slot) => slot.reply(c, is_success, encode),
            None => false,
        },
    )
    .into()
}

/// The flavour writes the results, which it may protect.
#[inline(always)]
unsafe fn wrap(xdrs: *mut Xdr, auth: *mut SvcAuth, Results { r#where, proc }: Results) -> bool {
    let Some(wrap) = (*(*auth).svc_ah_ops).svc_ah_wrap else { return false };
    wrap(auth, xdrs, proc.or(Some(xdr::nothing)), r#where) != FALSE
}

unsafe extern "C-unwind" fn free_arguments(
    _: *mut SvcXprt,
    routine: XdrProc,
    arguments: *mut c_void,
) -> Bool {
    xdr::free(routine, arguments).into()
}

unsafe extern "C-unwind" fn destroy(c: *mut SvcXprt) {
    // Read first, because the handler's return blanks it.
    let fd = (&raw const (*c).xp_fd).read_volatile();
    if with_xprt(c, |xprt, endpoint| xprt.close(endpoint, fd)).is_none() {
        let destroy = |endpoint: Arc<Endpoint>| endpoint.service.destroy(&endpoint);
        guard(|| None, || serial::endpoint_of_answered(c).map(destroy));
    }
}

unsafe extern "C-unwind" fn control(c: *mut SvcXprt, request: c_uint, info: *mut c_void) -> Bool {
    let done = with_xprt(c, |_, endpoint| {
        let listener: &Listener = (&*endpoint.source as &dyn Any).downcast_ref()?;
        match (request, info.cast::<c_int>().as_mut()?) {
            (SVCGET_CONNMAXREC, limit) => *limit = listener.max_record.load(Relaxed),
            (SVCSET_CONNMAXREC, limit) => listener.max_record.store(*limit, Relaxed),
            _ => return None,
        }
        Some(())
    });
    done.flatten().is_some().into()
}

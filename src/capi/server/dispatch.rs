//! From a call to the program's dispatch routine, and the standard replies.
//!
//! The unsafe functions need a live transport.

use super::ops;
use super::services::{self, Programs};
use crate::abi::*;
use crate::auth;
use crate::rpcbind::Service;
use crate::runtime::server::plain_calls;
use crate::sys::{run_handler, sanitizer};
use std::mem::MaybeUninit;
use std::sync::Arc;

/// Room for a call's credential and verifier, and for what its flavour makes of them.
#[repr(C, align(16))]
struct Credentials([[u8; MAX_AUTH_BYTES]; 2], [u8; 1024]);

/// Has `receive` read a call's header, and runs the call if it did. `programs` stand in for the
/// process's services.
#[inline(always)]
pub unsafe fn run_call(
    xprt: *mut SvcXprt,
    programs: &Option<Arc<Programs>>,
    receive: impl FnOnce(*mut RpcMsg) -> bool,
) {
    let mut room = MaybeUninit::<Credentials>::uninit();
    let (room, mut message) = (room.as_mut_ptr(), RpcMsg::default());
    message.ru.RM_cmb.cb_cred.oa_base = (&raw mut (*room).0[0]).cast();
    message.ru.RM_cmb.cb_verf.oa_base = (&raw mut (*room).0[1]).cast();
    if !receive(&raw mut message) {
        return;
    }
    sanitizer::acquire(&sanitizer::CALLS);
    let CallBody { cb_prog: program, cb_vers: version, cb_proc, cb_cred, .. } = message.ru.RM_cmb;
    let mut request = SvcReq {
        rq_prog: program,
        rq_vers: version,
        rq_proc: cb_proc,
        rq_cred: cb_cred,
        rq_clntcred: (&raw mut (*room).1).cast(),
        rq_xprt: xprt,
        ..SvcReq::default()
    };
    let (service, mut answered) = (Service { program, version }, false);
    match auth::authenticate(&raw mut request, &raw mut message, &mut answered) {
        AUTH_OK if answered => {}
        AUTH_OK
            if plain_calls::is_any_protected()
                && programs.is_none()
                && lacks_tls(xprt, service) =>
        {
            deny(xprt, AUTH_TOOWEAK)
        }
        AUTH_OK => {
            match programs.as_ref().map_or_else(|| services::find(service), |own| own.find(service))
            {
                Some(dispatch) => run_handler(dispatch, &raw mut request, xprt),
                None => refuse(xprt, programs.as_deref(), program),
            }
        }
        why => deny(xprt, why),
    }
}

#[cold]
unsafe fn lacks_tls(xprt: *mut SvcXprt, service: Service) -> bool {
    let caller = c_memory::netbuf_bytes(&raw const (*xprt).xp_rtaddr)
        .and_then(crate::sys::socket::address_from);
    caller.is_some_and(|caller| caller.as_socket().is_some())
        && !super::endpoint_even_if_closed(xprt).is_ok_and(|it| plain_calls::admits(&it, service))
}

/// Answers a call of a program, or a version, that is not served.
#[cold]
unsafe fn refuse(xprt: *mut SvcXprt, programs: Option<&Programs>, program: u32) {
    match programs.map_or_else(|| services::versions(program), |own| own.versions(program)) {
        Some(range) => accept(xprt, PROG_MISMATCH, AcceptedDetail { AR_versions: range }),
        None => accept(xprt, PROG_UNAVAIL, AcceptedDetail::default()),
    };
}

#[inline(always)]
unsafe fn send(xprt: *mut SvcXprt, rp_stat: libc::c_int, ru: ReplyDetail) -> bool {
    let mut message = RpcMsg {
        rm_xid: 0,
        rm_direction: REPLY,
        ru: MsgBody { RM_rmb: ReplyBody { rp_stat, ru } },
    };
    (*(*xprt).xp_ops).xp_reply.is_some_and(|reply| reply(xprt, &raw mut message) != FALSE)
}

/// Sends an accepted reply. `ar_stat` is an `accept_stat`.
#[inline(always)]
pub unsafe fn accept(xprt: *mut SvcXprt, ar_stat: libc::c_int, ru: AcceptedDetail) -> bool {
    send(
        xprt,
        MSG_ACCEPTED,
        ReplyDetail { RP_ar: AcceptedReply { ar_verf: (*xprt).xp_verf, ar_stat, ru } },
    )
}

/// `svc_sendreply`
#[inline(always)]
pub unsafe fn succeed(xprt: *mut SvcXprt, results: Results) -> Bool {
    #[inline(never)]
    unsafe fn by_operation(xprt: *mut SvcXprt, results: Results) -> Bool {
        accept(xprt, SUCCESS, AcceptedDetail { AR_results: results }).into()
    }
    if ops::has_plain_replies(xprt) {
        ops::reply_with(xprt, results)
    } else {
        by_operation(xprt, results)
    }
}

#[cold]
pub unsafe fn deny(xprt: *mut SvcXprt, why: AuthStat) {
    send(
        xprt,
        MSG_DENIED,
        ReplyDetail { RP_dr: RejectedReply { rj_stat: AUTH_ERROR, ru: [why as u32, 0] } },
    );
}

/// Runs one call through the transport's table, which the program may have replaced.
pub unsafe fn run_next(xprt: *mut SvcXprt) {
    run_call(xprt, &None, |message| {
        (*(*xprt).xp_ops).xp_recv.is_some_and(|receive| receive(xprt, message) != FALSE)
    });
}

/// Whether more calls wait. Destroys a transport that has died.
pub unsafe fn has_more(xprt: *mut SvcXprt) -> bool {
    let ops = (*xprt).xp_ops;
    let status = (*ops).xp_stat.map_or(XPRT_IDLE, |status| status(xprt));
    if let (XPRT_DIED, Some(destroy)) = (status, (*ops).xp_destroy) {
        destroy(xprt);
    }
    status == XPRT_MOREREQS
}

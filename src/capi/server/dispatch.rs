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
use crate::wire::rpc::Procedure;
use std::mem::MaybeUninit;
use std::sync::Arc;

/// What a handler is given, and what that points to.
#[repr(C, align(16))]
pub struct CallStorage {
    /// What the flavour makes of the credential.
    parsed: [u8; 1024],
    credential: [u8; MAX_AUTH_BYTES],
    verifier: [u8; MAX_AUTH_BYTES],
    request: SvcReq,
}

/// Its procedure and its credential are left to be set.
#[inline(always)]
unsafe fn new_request(xprt: *mut SvcXprt, storage: *mut CallStorage) -> *mut SvcReq {
    let request = &raw mut (*storage).request;
    (*request).rq_cred.oa_base = (&raw mut (*storage).credential).cast();
    ((*request).rq_clntcred, (*request).rq_xprt) = ((&raw mut (*storage).parsed).cast(), xprt);
    ((*request).rq_clntname, (*request).rq_svcname) = Default::default();
    request
}

/// Has `receive` read a call's header, and runs the call if it did. `programs` stand in for the
/// process's services.
#[inline(always)]
pub unsafe fn run_call(
    xprt: *mut SvcXprt,
    programs: &Option<Arc<Programs>>,
    storage: *mut CallStorage,
    receive: impl FnOnce(*mut RpcMsg) -> bool,
) {
    let mut message = RpcMsg::default();
    message.ru.RM_cmb.cb_cred.oa_base = (&raw mut (*storage).credential).cast();
    message.ru.RM_cmb.cb_verf.oa_base = (&raw mut (*storage).verifier).cast();
    if !receive(&raw mut message) {
        return;
    }
    sanitizer::acquire(&sanitizer::CALLS);
    let (request, mut answered) = (new_request(xprt, storage), false);
    let CallBody { cb_prog: program, cb_vers: version, cb_proc, .. } = message.ru.RM_cmb;
    ((*request).rq_prog, (*request).rq_vers, (*request).rq_proc) = (program, version, cb_proc);
    match auth::authenticate(request, &raw mut message, &mut answered) {
        AUTH_OK if answered => {}
        AUTH_OK => run_accepted(xprt, programs, Service { program, version }, request),
        why => deny(xprt, why),
    }
}

/// Reads a header that is [plain](rpc_msg::read_plain_call) into `storage`. Returns its procedure and its length.
#[inline(always)]
pub unsafe fn read_plain(
    xprt: *mut SvcXprt,
    storage: *mut CallStorage,
    call: &[u8],
) -> Option<(Procedure, usize)> {
    let request = new_request(xprt, storage);
    let len = rpc_msg::read_plain_call(call, request)?;
    let SvcReq { rq_prog: program, rq_vers: version, rq_proc: number, .. } = *request;
    Some((Procedure { program, version, number }, len))
}

/// Runs that call.
#[inline(always)]
pub unsafe fn run_plain(
    xprt: *mut SvcXprt,
    programs: &Option<Arc<Programs>>,
    storage: *mut CallStorage,
) {
    let request = &raw mut (*storage).request;
    match auth::server::authenticate_plain(request) {
        AUTH_OK => {
            let service = Service { program: (*request).rq_prog, version: (*request).rq_vers };
            run_accepted(xprt, programs, service, request)
        }
        why => deny(xprt, why),
    }
}

#[inline(always)]
unsafe fn run_accepted(
    xprt: *mut SvcXprt,
    programs: &Option<Arc<Programs>>,
    service: Service,
    request: *mut SvcReq,
) {
    let dispatch = match programs {
        Some(own) => own.find(service),
        None if plain_calls::is_any_protected() && lacks_tls(xprt, service) => {
            return deny(xprt, AUTH_TOOWEAK);
        }
        None => services::find(service),
    };
    match dispatch {
        Some(dispatch) => run_handler(dispatch, request, xprt),
        None => refuse(xprt, programs.as_deref(), service.program),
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
    run_call(xprt, &None, MaybeUninit::uninit().as_mut_ptr(), |message| {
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

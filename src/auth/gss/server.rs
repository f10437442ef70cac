//! RPCSEC_GSS for servers.
//!
//! A call's `SVCAUTH` owns nothing, so it may be copied, and outlive its context: the operations
//! tell the service, and the private word holds the context's handle and the sequence number.

use super::api::{self, Buffer, Status};
use super::peer::{self, Peer, Program};
use super::protocol::{self, Protection, Service, logged};
use super::sessions::{Id, SESSIONS, Session};
use super::window::Window;
use crate::abi::*;
use crate::auth::body;
use crate::auth::server::{PLAIN, destroy, set_verifier, svc_auth};
use crate::log;
use libc::c_void;
use std::cell::Cell;
use std::ptr;
use std::sync::Arc;

/// For each service.
static OPS: [SvcAuthOps; 3] = [SvcAuthOps {
    svc_ah_wrap: Some(protect),
    svc_ah_unwrap: Some(protect),
    svc_ah_destroy: Some(destroy),
}; 3];

/// An authenticated call.
pub struct Call {
    session: Arc<Session>,
    pub service: Service,
    sequence: u32,
}

impl Call {
    /// The call that the valid `auth` belongs to, if it is ours and its context is still held.
    /// Pointers into its peer stay valid until the thread turns to another context.
    pub unsafe fn of(auth: *mut SvcAuth) -> Option<Self> {
        let SvcAuth { svc_ah_ops, svc_ah_private } = *auth;
        let service = Service::ALL.into_iter().find(|s| ptr::eq(svc_ah_ops, &OPS[s.index()]))?;
        let packed = svc_ah_private.addr() as u64;
        let session = SESSIONS.get(((packed >> 32) as u32).to_ne_bytes())?;
        pin(&session);
        Some(Self { session, service, sequence: packed as u32 })
    }

    /// The same for a request, which must be valid or null.
    pub unsafe fn of_request(request: *mut SvcReq) -> Option<Self> {
        Self::of(svc_auth(request.as_ref()?.rq_xprt))
    }

    pub fn peer(&self) -> Option<&Peer> {
        self.session.peer.get()
    }

    pub fn protection(&self) -> Protection<'_> {
        let (service, sequence) = (self.service, self.sequence);
        Protection { context: &self.session.context, service, qop: 0, sequence }
    }
}

fn svc_auth_for(id: Id, service: Service, sequence: u32) -> SvcAuth {
    const { assert!(usize::BITS >= u64::BITS) };
    let packed = u64::from(u32::from_ne_bytes(id)) << 32 | u64::from(sequence);
    let svc_ah_private = ptr::without_provenance_mut(packed as usize);
    SvcAuth { svc_ah_ops: &OPS[service.index()], svc_ah_private }
}

/// Keeps a context alive for this thread's handler, even if another thread destroys it.
fn pin(session: &Arc<Session>) {
    thread_local! {
        static PINNED: Cell<Option<Arc<Session>>> = const { Cell::new(None) };
    }
    // A thread that is past its destructors runs no handler.
    let _ = PINNED.try_with(|pinned| pinned.set(Some(session.clone())));
}

unsafe extern "C-unwind" fn protect(
    auth: *mut SvcAuth,
    xdrs: *mut Xdr,
    routine: XdrProc,
    object: *mut c_void,
) -> Bool {
    Call::of(auth).is_some_and(|call| call.protection().run(xdrs, routine, object)).into()
}

/// What `rq_clntcred` holds.
#[repr(C)]
struct Decoded {
    credential: GssCred,
    handle: Id,
}

/// Checks a call, and answers it if it creates or destroys a context. The contract is that of
/// [`crate::auth::authenticate`].
pub unsafe fn accept(
    request: *mut SvcReq,
    message: *mut RpcMsg,
    no_dispatch: &mut bool,
) -> AuthStat {
    let header = (*message).ru.RM_cmb;
    let mut handle = [0u8; protocol::MAX_HANDLE];
    let mut credential = GssCred::default();
    credential.gc_ctx.value = handle.as_mut_ptr().cast();
    let sent = header.cb_cred;
    let mut xdrs = memory::stream(sent.oa_base.cast(), sent.oa_length, XDR_DECODE);
    if !protocol::credential(&mut xdrs, &mut credential) || credential.gc_v != protocol::VERSION {
        return AUTH_BADCRED;
    }
    let id = Id::try_from(&handle[..credential.gc_ctx.length]).ok();
    let area = (*request).rq_clntcred.cast::<Decoded>();
    let length = id.map_or(0, |id| id.len());
    credential.gc_ctx = GssBuffer { length, value: (&raw mut (*area).handle).cast() };
    area.write(Decoded { credential, handle: id.unwrap_or_default() });

    let xprt = (*request).rq_xprt;
    *svc_auth(xprt) = PLAIN;
    let program = (header.cb_prog, header.cb_vers);
    let known = id.and_then(|id| Some((id, SESSIONS.get(id)?)));
    let outcome = match (credential.gc_proc, known) {
        (protocol::DATA, known) => check_call(request, message, credential, known, no_dispatch),
        (protocol::INIT..=protocol::DESTROY, _) if header.cb_proc != 0 => Err(AUTH_FAILED),
        (protocol::DESTROY, known) => check_call(request, message, credential, known, no_dispatch),
        (protocol::INIT, _) => create(xprt, program, None, Arc::default(), no_dispatch),
        (protocol::CONTINUE_INIT, Some((id, session))) if session.peer.get().is_none() => {
            create(xprt, program, Some(id), session, no_dispatch)
        }
        (protocol::CONTINUE_INIT, _) => Err(RPCSEC_GSS_CREDPROBLEM),
        _ => Err(AUTH_REJECTEDCRED),
    };
    outcome.err().unwrap_or(AUTH_OK)
}

/// Makes the signature of `number` the reply's verifier.
unsafe fn sign_reply(xprt: *mut SvcXprt, session: &Session, number: u32) -> Result<(), AuthStat> {
    let mic = logged("sign a reply", session.context.sign(0, &number.to_be_bytes()));
    let set = mic.is_some_and(|mic| set_verifier(xprt, RPCSEC_GSS, &mic));
    if set { Ok(()) } else { Err(RPCSEC_GSS_CTXPROBLEM) }
}

/// A client that misses the reply tries again or gives up, as with any other.
unsafe fn reply(xprt: *mut SvcXprt, proc: XdrProc, results: *mut c_void) {
    let ru = AcceptedDetail { AR_results: Results { r#where: results, proc } };
    let accepted = AcceptedReply { ar_verf: (*xprt).xp_verf, ar_stat: SUCCESS, ru };
    let body = ReplyBody { rp_stat: MSG_ACCEPTED, ru: ReplyDetail { RP_ar: accepted } };
    let mut message = RpcMsg { rm_xid: 0, rm_direction: REPLY, ru: MsgBody { RM_rmb: body } };
    if let Some(send) = (*(*xprt).xp_ops).xp_reply {
        send(xprt, &mut message);
    }
}

/// One step of context creation (RFC 2203, section 5.2.3).
unsafe fn create(
    xprt: *mut SvcXprt,
    program: Program,
    id: Option<Id>,
    session: Arc<Session>,
    no_dispatch: &mut bool,
) -> Result<(), AuthStat> {
    let mut token = Buffer::default();
    let get_arguments = (*(*xprt).xp_ops).xp_getargs.ok_or(AUTH_FAILED)?;
    if get_arguments(xprt, Some(protocol::init_args), (&raw mut token).cast()) == FALSE {
        return Err(AUTH_FAILED);
    }
    let (keys, name) = logged("find the service's key", peer::keys(program)).ok_or(AUTH_FAILED)?;
    let step = session.context.accept(&keys, &token);
    let mut status = step.status;
    if !status.is_error() && !status.continues() {
        status = match Peer::new(step.client, step.delegated, name) {
            Ok(peer) => session.peer.set(peer).map_or(Status::FAILED, |()| Status::default()),
            Err(failure) => failure,
        };
    }

    let mut handle = None;
    if status.is_error() {
        log::error!("RPCSEC_GSS refuses a context: {status}");
        id.inspect(|&id| SESSIONS.remove(id));
    } else {
        handle = Some(id.unwrap_or_else(|| SESSIONS.insert(session.clone())));
        if !status.continues() {
            session.touch();
            sign_reply(xprt, &session, Window::SIZE)?;
        }
    }
    let mut result = GssInitRes {
        gr_ctx: api::lend(handle.as_ref().map_or(&[], |id| id)),
        gr_major: status.major,
        gr_minor: status.minor,
        gr_win: Window::SIZE,
        gr_token: api::lend(&step.token),
    };
    reply(xprt, Some(protocol::init_res), (&raw mut result).cast());
    *no_dispatch = true;
    Ok(())
}

/// Whether the verifier is the context's signature of the header, up to the end of the credential.
unsafe fn is_signed(message: *mut RpcMsg, session: &Session) -> bool {
    let call = (*message).ru.RM_cmb;
    let sent = body(&call.cb_cred);
    let words = [
        (*message).rm_xid,
        CALL as u32,
        call.cb_rpcvers,
        call.cb_prog,
        call.cb_vers,
        call.cb_proc,
        RPCSEC_GSS as u32,
        sent.len() as u32,
    ];
    let mut header = [words.map(u32::to_be_bytes).as_flattened(), sent].concat();
    header.resize(header.len().next_multiple_of(4), 0);
    call.cb_verf.oa_flavor == RPCSEC_GSS
        && logged("verify a call", session.context.verify(&header, body(&call.cb_verf))).is_some()
}

/// A call with data (section 5.3.3), or one that destroys its context (section 5.4).
unsafe fn check_call(
    request: *mut SvcReq,
    message: *mut RpcMsg,
    credential: GssCred,
    known: Option<(Id, Arc<Session>)>,
    no_dispatch: &mut bool,
) -> Result<(), AuthStat> {
    let service = Service::from_c(credential.gc_svc).ok_or(AUTH_BADCRED)?;
    let (id, session) = known.ok_or(RPCSEC_GSS_CREDPROBLEM)?;
    let peer = session.peer.get().ok_or(RPCSEC_GSS_CREDPROBLEM)?;
    if !is_signed(message, &session) {
        return Err(RPCSEC_GSS_CREDPROBLEM);
    }
    let sequence = credential.gc_seq;
    if sequence >= protocol::MAX_SEQUENCE {
        return Err(RPCSEC_GSS_CTXPROBLEM);
    }
    if !session.window.lock().admit(sequence) {
        *no_dispatch = true;
        return Ok(());
    }
    session.touch();
    pin(&session);

    let xprt = (*request).rq_xprt;
    sign_reply(xprt, &session, sequence)?;
    *svc_auth(xprt) = svc_auth_for(id, service, sequence);
    if credential.gc_proc == protocol::DESTROY {
        reply(xprt, Some(protocol::void), ptr::null_mut());
        SESSIONS.remove(id);
        *no_dispatch = true;
        return Ok(());
    }
    let context = session.context.raw();
    (*request).rq_clntname = peer.name().cast();
    (*request).rq_svcname = context.cast();
    let call = (*message).ru.RM_cmb;
    peer.admit(request, (call.cb_prog, call.cb_vers), context, service)
}

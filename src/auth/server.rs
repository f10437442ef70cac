//! Authenticating the calls that a server receives.

use super::NO_AUTH;
use super::none::unprotected;
use super::sys::{MAX_GROUPS, MAX_MACHINE_NAME};
use crate::abi::*;
use libc::{c_int, gid_t};
use parking_lot::Mutex;

/// A program's own flavour.
pub type Handler = Option<unsafe extern "C-unwind" fn(*mut SvcReq, *mut RpcMsg) -> AuthStat>;

static PLAIN_OPS: SvcAuthOps = SvcAuthOps {
    svc_ah_wrap: Some(unprotected),
    svc_ah_unwrap: Some(unprotected),
    svc_ah_destroy: Some(destroy),
};

/// Leaves arguments and results as they are.
pub const PLAIN: SvcAuth = SvcAuth { svc_ah_ops: &PLAIN_OPS, svc_ah_private: std::ptr::null_mut() };

static REGISTERED: Mutex<Vec<(c_int, Handler)>> = Mutex::new(Vec::new());

unsafe extern "C-unwind" fn destroy(_: *mut SvcAuth) -> Bool {
    TRUE
}

/// Adds a flavour, unless it is taken.
pub fn register(flavour: c_int, handler: Handler) -> bool {
    let mut registered = REGISTERED.lock();
    let taken = matches!(flavour, AUTH_NONE | AUTH_SYS | AUTH_SHORT | RPCSEC_GSS)
        || registered.iter().any(|&(known, _)| known == flavour);
    if !taken {
        registered.push((flavour, handler));
    }
    !taken
}

/// The place of the transport's `SVCAUTH`.
pub(super) unsafe fn svc_auth(xprt: *mut SvcXprt) -> *mut SvcAuth {
    &raw mut (*(*xprt).xp_p3.cast::<SvcXprtExt>()).xp_auth
}

/// Checks the call in `message`, and sets `rq_cred` and the transport's verifier and `SVCAUTH`.
/// `no_dispatch` says that the flavour has dealt with the call itself.
///
/// `rq_xprt` must have its `SVCXPRT_EXT`, and `rq_clntcred` must point to at least 400 aligned
/// bytes that last until the call has been dispatched.
pub unsafe fn authenticate(
    request: *mut SvcReq,
    message: *mut RpcMsg,
    no_dispatch: &mut bool,
) -> AuthStat {
    let xprt = (*request).rq_xprt;
    (*request).rq_cred = (*message).ru.RM_cmb.cb_cred;
    *svc_auth(xprt) = PLAIN;
    // `oa_base` stays: it is the transport's room for the verifiers of programs' own flavours.
    (*xprt).xp_verf = OpaqueAuth { oa_base: (*xprt).xp_verf.oa_base, ..NO_AUTH };
    *no_dispatch = false;
    match (*request).rq_cred.oa_flavor {
        AUTH_NONE => AUTH_OK,
        AUTH_SYS => accept_sys(request, message),
        flavour => {
            let found = REGISTERED.lock().iter().find(|(known, _)| *known == flavour).copied();
            let handler = found.and_then(|(_, handler)| handler);
            handler.map_or(AUTH_REJECTEDCRED, |handler| handler(request, message))
        }
    }
}

/// What `rq_clntcred` holds for AUTH_SYS.
#[repr(C)]
struct SysCredential {
    parms: AuthUnixParms,
    machine: [u8; MAX_MACHINE_NAME + 1],
    groups: [gid_t; MAX_GROUPS],
}

/// Decodes an AUTH_SYS credential into `rq_clntcred`. The contract is that of [`authenticate`].
pub unsafe fn accept_sys(request: *mut SvcReq, message: *mut RpcMsg) -> AuthStat {
    const { assert!(size_of::<SysCredential>() <= MAX_AUTH_BYTES) };
    let area = (*request).rq_clntcred.cast::<SysCredential>();
    (*area).parms = AuthUnixParms {
        aup_machname: (&raw mut (*area).machine).cast(),
        aup_gids: (&raw mut (*area).groups).cast(),
        ..AuthUnixParms::default()
    };
    let CallBody { cb_cred: credential, cb_verf: verifier, .. } = (*message).ru.RM_cmb;
    let mut xdrs = memory::stream(credential.oa_base.cast(), credential.oa_length, XDR_DECODE);
    if !super::sys::parms(&mut xdrs, &raw mut (*area).parms) {
        return AUTH_BADCRED;
    }
    let reply = &raw mut (*(*request).rq_xprt).xp_verf;
    // libtirpc sends back a verifier that is not empty.
    *reply = match verifier.oa_length {
        0 => OpaqueAuth { oa_base: (*reply).oa_base, ..NO_AUTH },
        _ => verifier,
    };
    AUTH_OK
}

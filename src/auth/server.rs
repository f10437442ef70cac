//! Authenticating the calls that a server receives.

use super::none::unprotected;
use super::sys::{MAX_GROUPS, MAX_MACHINE_NAME};
use crate::abi::*;
use crate::sys::shard::ReadMostly;
use crate::wire::Reader;
use libc::{c_int, gid_t};

/// A program's own flavour.
pub type Handler = Option<unsafe extern "C-unwind" fn(*mut SvcReq, *mut RpcMsg) -> AuthStat>;

static PLAIN_OPS: SvcAuthOps = SvcAuthOps {
    svc_ah_wrap: Some(unprotected),
    svc_ah_unwrap: Some(unprotected),
    svc_ah_destroy: Some(destroy),
};

/// Leaves arguments and results as they are.
pub const PLAIN: SvcAuth = SvcAuth { svc_ah_ops: &PLAIN_OPS, svc_ah_private: std::ptr::null_mut() };

static REGISTERED: ReadMostly<Vec<(c_int, Handler)>> = ReadMostly::new(Vec::new());

pub(super) unsafe extern "C-unwind" fn destroy(_: *mut SvcAuth) -> Bool {
    TRUE
}

/// Adds a flavour, and answers as `svc_auth_reg` does: 0, or 1 if the flavour is taken, or -1 if it
/// is one of RFC 5531's own.
pub fn register(flavour: c_int, handler: Handler) -> c_int {
    if (AUTH_NONE..=AUTH_DES).contains(&flavour) {
        return -1;
    }
    REGISTERED.write(|registered| {
        if flavour == RPCSEC_GSS || registered.iter().any(|&(known, _)| known == flavour) {
            return 1;
        }
        registered.push((flavour, handler));
        0
    })
}

/// The place of the transport's `SVCAUTH`.
pub unsafe fn svc_auth(xprt: *mut SvcXprt) -> *mut SvcAuth {
    &raw mut (*(*xprt).xp_p3.cast::<SvcXprtExt>()).xp_auth
}

/// Sets the verifier of the reply, unless the transport has no room for its body.
#[inline(always)]
pub unsafe fn set_verifier(xprt: *mut SvcXprt, flavour: c_int, body: &[u8]) -> bool {
    let oa_base = (*xprt).xp_verf.oa_base;
    if !body.is_empty() {
        if oa_base.is_null() || body.len() > MAX_AUTH_BYTES {
            return false;
        }
        std::ptr::copy(body.as_ptr(), oa_base.cast(), body.len());
    }
    (*xprt).xp_verf = OpaqueAuth { oa_flavor: flavour, oa_base, oa_length: body.len() as u32 };
    true
}

/// Checks the call in `message`, and sets `rq_cred` and the transport's verifier and `SVCAUTH`.
/// `no_dispatch` says that the flavour has dealt with the call itself.
///
/// `rq_xprt` must have its `SVCXPRT_EXT`. `rq_clntcred` must point to 400 aligned bytes, and so must
/// `xp_verf.oa_base` unless it is null: the verifier stays with the transport, for late replies.
#[inline(always)]
pub unsafe fn authenticate(
    request: *mut SvcReq,
    message: *mut RpcMsg,
    no_dispatch: &mut bool,
) -> AuthStat {
    (*request).rq_cred = (*message).ru.RM_cmb.cb_cred;
    make_plain((*request).rq_xprt);
    *no_dispatch = false;
    match (*request).rq_cred.oa_flavor {
        AUTH_NONE => AUTH_OK,
        AUTH_SYS => accept_sys(request, &(*message).ru.RM_cmb.cb_cred),
        _ => accept_other(request, message, no_dispatch),
    }
}

/// The same where `rq_cred` has been set, and is of AUTH_NONE or AUTH_SYS.
#[inline(always)]
pub unsafe fn authenticate_plain(request: *mut SvcReq) -> AuthStat {
    make_plain((*request).rq_xprt);
    match (*request).rq_cred.oa_flavor {
        AUTH_NONE => AUTH_OK,
        _ => accept_sys(request, &{ (*request).rq_cred }),
    }
}

#[inline(always)]
unsafe fn make_plain(xprt: *mut SvcXprt) {
    *svc_auth(xprt) = PLAIN;
    set_verifier(xprt, AUTH_NONE, &[]);
}

/// Whether it leaves a transport's arguments and results as they are.
#[inline(always)]
pub unsafe fn is_plain(auth: *mut SvcAuth) -> bool {
    std::ptr::eq((*auth).svc_ah_ops, &PLAIN_OPS)
}

#[inline(never)]
unsafe fn accept_other(
    request: *mut SvcReq,
    message: *mut RpcMsg,
    no_dispatch: &mut bool,
) -> AuthStat {
    match (*request).rq_cred.oa_flavor {
        AUTH_DES => AUTH_FAILED,
        RPCSEC_GSS => super::gss::server::accept(request, message, no_dispatch),
        flavour => {
            let found =
                REGISTERED.read(|all| all.iter().find(|(known, _)| *known == flavour).copied());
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
pub unsafe fn accept_sys(request: *mut SvcReq, credential: &OpaqueAuth) -> AuthStat {
    const { assert!(size_of::<SysCredential>() <= MAX_AUTH_BYTES) };
    let area = (*request).rq_clntcred.cast::<SysCredential>();
    let read = |from: &mut Reader| {
        let (aup_time, name) = (from.u32().ok()?.into(), from.opaque().ok()?);
        let [aup_uid, aup_gid, aup_len] = [from.u32().ok()?, from.u32().ok()?, from.u32().ok()?];
        let groups = from.rest().as_chunks::<4>().0.get(..aup_len as usize)?;
        if name.len() > MAX_MACHINE_NAME || groups.len() > MAX_GROUPS {
            return None;
        }
        let (machine, aup_gids) =
            ((&raw mut (*area).machine).cast::<u8>(), (&raw mut (*area).groups).cast::<gid_t>());
        machine.copy_from_nonoverlapping(name.as_ptr(), name.len());
        machine.add(name.len()).write(0);
        for (index, group) in groups.iter().enumerate() {
            aup_gids.add(index).write(u32::from_be_bytes(*group));
        }
        Some(AuthUnixParms {
            aup_time,
            aup_machname: machine.cast(),
            aup_uid,
            aup_gid,
            aup_len,
            aup_gids,
        })
    };
    let Some(parms) = read(&mut Reader::new(super::body(credential))) else {
        return AUTH_BADCRED;
    };
    (*area).parms = parms;
    set_verifier((*request).rq_xprt, AUTH_NONE, &[]);
    AUTH_OK
}

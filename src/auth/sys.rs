//! AUTH_SYS for clients (RFC 5531, appendix A), with the short credentials that servers hand out.
//!
//! The operations need the pointers that `struct auth_ops` describes, and a handle from [`create`].

use super::NO_AUTH;
use super::none::{nothing, unprotected};
use crate::abi::composite::{self, Element};
use crate::abi::error::{RpcError, set_create_error};
use crate::abi::*;
use crate::sys::sync::Mutex;
use libc::{c_long, c_uint, c_void, gid_t, uid_t};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::UNIX_EPOCH;
use std::{io, ptr};

pub(super) const MAX_MACHINE_NAME: usize = 255;
pub(super) const MAX_GROUPS: usize = 16;

pub(super) static OPS: AuthOps = AuthOps {
    ah_nextverf: Some(nothing),
    ah_marshal: Some(marshal),
    ah_validate: Some(validate),
    ah_refresh: Some(refresh),
    ah_destroy: Some(destroy),
    ah_wrap: Some(unprotected),
    ah_unwrap: Some(unprotected),
};

/// `xdr_authunix_parms`
pub unsafe fn parms(xdrs: *mut Xdr, parms: *mut AuthUnixParms) -> bool {
    unsafe extern "C-unwind" fn group(xdrs: *mut Xdr, gid: *mut c_void, _: c_uint) -> Bool {
        scalar::word(xdrs, gid.cast::<gid_t>()).into()
    }
    let group = Element::new(size_of::<gid_t>() as u32, Some(group), None);
    let (groups, count) = (&raw mut (*parms).aup_gids, &raw mut (*parms).aup_len);
    scalar::word(xdrs, (&raw mut (*parms).aup_time).cast::<c_long>())
        && opaque::string(xdrs, (&raw mut (*parms).aup_machname).cast(), MAX_MACHINE_NAME as u32)
        && scalar::word(xdrs, &raw mut (*parms).aup_uid)
        && scalar::word(xdrs, &raw mut (*parms).aup_gid)
        && composite::array(xdrs, groups.cast(), count, MAX_GROUPS as u32, group) != FALSE
}

/// What `ah_private` points to. Threads may share it.
struct Credential {
    /// The full credential and an empty verifier, as they are sent. The stamp is the third word.
    full: Box<[AtomicU32]>,
    /// Whether `short` is sent instead. Most servers never give one, and then no lock is taken.
    shortened: AtomicBool,
    /// The body of the short credential, which `ah_cred` then points to.
    short: Mutex<[u8; MAX_AUTH_BYTES]>,
}

impl Credential {
    const STAMP: usize = 2;

    fn restamp(&self) {
        let now = UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as u32);
        self.full[Self::STAMP].store(now.to_be(), Ordering::Relaxed);
    }

    fn full_for_c(&self) -> OpaqueAuth {
        let body = &self.full[Self::STAMP..self.full.len() - 2];
        let (oa_base, oa_length) = (body.as_ptr().cast_mut().cast(), size_of_val(body) as u32);
        OpaqueAuth { oa_flavor: AUTH_SYS, oa_base, oa_length }
    }
}

/// Null if the name or the list of groups is too long for the protocol.
pub fn create(machine: &[u8], uid: uid_t, gid: gid_t, groups: &[gid_t]) -> *mut Auth {
    if machine.len() > MAX_MACHINE_NAME || groups.len() > MAX_GROUPS {
        let cause = "AUTH_SYS carries at most 16 groups and a host name of 255 bytes";
        set_create_error(RPC_CANTENCODEARGS, RpcError::new(RPC_CANTENCODEARGS).because(cause));
        return ptr::null_mut();
    }
    let mut words = vec![AUTH_SYS as u32, 0, 0, machine.len() as u32];
    words.extend(machine.chunks(4).map(|part| {
        u32::from_be_bytes(std::array::from_fn(|index| part.get(index).copied().unwrap_or(0)))
    }));
    words.extend([uid, gid, groups.len() as u32]);
    words.extend(groups);
    words[1] = 4 * (words.len() - Credential::STAMP) as u32;
    words.extend([AUTH_NONE as u32, 0]);
    let credential = Box::new(Credential {
        full: words.iter().map(|word| AtomicU32::new(word.to_be())).collect(),
        shortened: AtomicBool::new(false),
        short: Mutex::new([0; MAX_AUTH_BYTES]),
    });
    credential.restamp();
    Box::into_raw(Box::new(Auth {
        ah_cred: credential.full_for_c(),
        ah_verf: NO_AUTH,
        ah_key: [0; 2],
        ah_ops: &OPS,
        ah_private: Box::into_raw(credential).cast(),
    }))
}

/// The process's own identity, with as many of its groups as fit.
pub fn create_default() -> *mut Auth {
    let identity = crate::sys::identity::host_name()
        .and_then(|host| io::Result::Ok((host, crate::sys::identity::groups()?)));
    match identity {
        Ok((host, groups)) => {
            // SAFETY: the calls have no preconditions.
            let (uid, gid) = unsafe { (libc::geteuid(), libc::getegid()) };
            create(&host, uid, gid, &groups[..groups.len().min(MAX_GROUPS)])
        }
        Err(error) => {
            set_create_error(RPC_SYSTEMERROR, RpcError::io(RPC_SYSTEMERROR, &error));
            ptr::null_mut()
        }
    }
}

unsafe fn credential<'a>(auth: *mut Auth) -> &'a Credential {
    &*(*auth).ah_private.cast()
}

unsafe extern "C-unwind" fn marshal(auth: *mut Auth, xdrs: *mut Xdr) -> Bool {
    let credential = credential(auth);
    if !credential.shortened.load(Ordering::Relaxed) {
        let words = credential.full.iter().map(|word| word.load(Ordering::Relaxed));
        if xdr::writes_window(xdrs)
            && let Some(to) = xdr::advance(xdrs, size_of_val(&*credential.full) as u32)
        {
            words
                .enumerate()
                .for_each(|(index, word)| to.cast::<u32>().add(index).write_unaligned(word));
            return TRUE;
        }
        return { words }.all(|word| xdr::put_u32(xdrs, word.to_be())).into();
    }
    let mut body = [0u8; MAX_AUTH_BYTES];
    let mut sent = {
        let _changes = credential.short.lock();
        let current = (*auth).ah_cred;
        ptr::copy(current.oa_base.cast(), body.as_mut_ptr(), current.oa_length as usize);
        OpaqueAuth { oa_base: body.as_mut_ptr().cast(), ..current }
    };
    (rpc_msg::opaque_auth(xdrs, &mut sent) && rpc_msg::opaque_auth(xdrs, &mut { NO_AUTH })).into()
}

/// The body of an AUTH_SHORT verifier is the credential to send from now on.
unsafe extern "C-unwind" fn validate(auth: *mut Auth, verifier: *mut OpaqueAuth) -> Bool {
    if (*verifier).oa_flavor != AUTH_SHORT {
        return TRUE;
    }
    let credential = credential(auth);
    let mut body = credential.short.lock();
    let mut short = OpaqueAuth { oa_base: body.as_mut_ptr().cast(), ..NO_AUTH };
    let mut xdrs = memory::stream((*verifier).oa_base.cast(), (*verifier).oa_length, XDR_DECODE);
    let shortened = rpc_msg::opaque_auth(&mut xdrs, &mut short);
    (*auth).ah_cred = if shortened { short } else { credential.full_for_c() };
    credential.shortened.store(shortened, Ordering::Relaxed);
    TRUE
}

/// Goes back to the full credential. If that is what the server refused, there is no hope.
unsafe extern "C-unwind" fn refresh(auth: *mut Auth, _: *mut c_void) -> Bool {
    let credential = credential(auth);
    let _changes = credential.short.lock();
    if !credential.shortened.swap(false, Ordering::Relaxed) {
        return FALSE;
    }
    credential.restamp();
    (*auth).ah_cred = credential.full_for_c();
    TRUE
}

unsafe extern "C-unwind" fn destroy(auth: *mut Auth) {
    drop(Box::from_raw(Box::from_raw(auth).ah_private.cast::<Credential>()));
}

//! `rpc/auth.h` and `rpc/auth_unix.h`: the flavours that need no keys.

use crate::abi::*;
use crate::auth;
use libc::{c_char, c_int, gid_t, uid_t};
use std::ffi::CStr;
use std::ptr;

export! { "TIRPC_0.3.0":
    static _null_auth: OpaqueAuth = auth::NO_AUTH;
}

export! { "TIRPC_0.3.0":
    unguarded fn xdr_opaque_auth(xdrs: *mut Xdr, auth: *mut OpaqueAuth) -> Bool {
        rpc_msg::opaque_auth(xdrs, auth).into()
    }

    unguarded fn xdr_des_block(xdrs: *mut Xdr, block: *mut DesBlock) -> Bool {
        opaque::fixed(xdrs, block.cast(), size_of::<DesBlock>() as u32).into()
    }

    unguarded fn xdr_authunix_parms(xdrs: *mut Xdr, parms: *mut AuthUnixParms) -> Bool {
        auth::sys::parms(xdrs, parms).into()
    }
}

export! { "TIRPC_0.3.0":
    fn authnone_create() -> *mut Auth, or ptr::null_mut(), {
        auth::none()
    }

    fn authunix_create(
        machine: *const c_char,
        uid: uid_t,
        gid: gid_t,
        count: c_int,
        groups: *const gid_t,
    ) -> *mut Auth, or ptr::null_mut(), {
        let groups = match usize::try_from(count) {
            Ok(0) => Some(&[][..]),
            Ok(count) if !groups.is_null() => Some(std::slice::from_raw_parts(groups, count)),
            _ => None,
        };
        match groups {
            Some(groups) if !machine.is_null() => {
                auth::sys::create(CStr::from_ptr(machine).to_bytes(), uid, gid, groups)
            }
            _ => ptr::null_mut(),
        }
    }

    fn authunix_create_default() -> *mut Auth, or ptr::null_mut(), {
        auth::sys::create_default()
    }
}

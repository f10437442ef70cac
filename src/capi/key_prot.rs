//! `rpc/key_prot.h`: the XDR routines of the key server's protocol.

use super::auth::xdr_des_block;
use super::xdr::{xdr_array, xdr_netobj};
use crate::abi::scalar::word;
use crate::abi::*;
use crate::auth::netname::MAX_NETNAME;
use libc::{c_char, c_int, c_uint};

pub(super) const KEY_SUCCESS: c_int = 0;
const MAX_GROUPS: c_uint = 16;

/// A union that holds something only after success.
unsafe fn result(xdrs: *mut Xdr, status: *mut c_int, value: impl FnOnce() -> Bool) -> Bool {
    (word(xdrs, status) && (*status != KEY_SUCCESS || value() != FALSE)).into()
}

export! { "TIRPC_0.3.2":
    unguarded fn xdr_keystatus(xdrs: *mut Xdr, status: *mut c_int) -> Bool {
        word(xdrs, status).into()
    }

    unguarded fn xdr_keybuf(xdrs: *mut Xdr, key: *mut KeyBuf) -> Bool {
        opaque::fixed(xdrs, key.cast(), size_of::<KeyBuf>() as u32).into()
    }

    unguarded fn xdr_netnamestr(xdrs: *mut Xdr, name: *mut *mut c_char) -> Bool {
        opaque::string(xdrs, name.cast(), MAX_NETNAME as u32).into()
    }

    unguarded fn xdr_cryptkeyarg(xdrs: *mut Xdr, argument: *mut CryptKeyArg) -> Bool {
        (xdr_netnamestr(xdrs, &raw mut (*argument).remotename) != FALSE
            && xdr_des_block(xdrs, &raw mut (*argument).deskey) != FALSE)
            .into()
    }

    unguarded fn xdr_cryptkeyarg2(xdrs: *mut Xdr, argument: *mut CryptKeyArg2) -> Bool {
        (xdr_netnamestr(xdrs, &raw mut (*argument).remotename) != FALSE
            && xdr_netobj(xdrs, &raw mut (*argument).remotekey) != FALSE
            && xdr_des_block(xdrs, &raw mut (*argument).deskey) != FALSE)
            .into()
    }

    unguarded fn xdr_cryptkeyres(xdrs: *mut Xdr, reply: *mut CryptKeyRes) -> Bool {
        let key = &raw mut (*reply).cryptkeyres_u;
        result(xdrs, &raw mut (*reply).status, || xdr_des_block(xdrs, key))
    }

    unguarded fn xdr_unixcred(xdrs: *mut Xdr, user: *mut UnixCred) -> Bool {
        let (groups, count) = (&raw mut (*user).gids.gids_val, &raw mut (*user).gids.gids_len);
        let group = xdr::routine(super::xdr::xdr_u_int);
        (word(xdrs, &raw mut (*user).uid)
            && word(xdrs, &raw mut (*user).gid)
            && xdr_array(xdrs, groups.cast(), count, MAX_GROUPS, 4, group) != FALSE)
            .into()
    }

    unguarded fn xdr_getcredres(xdrs: *mut Xdr, reply: *mut GetCredRes) -> Bool {
        let user = &raw mut (*reply).getcredres_u;
        result(xdrs, &raw mut (*reply).status, || xdr_unixcred(xdrs, user))
    }

    unguarded fn xdr_key_netstarg(xdrs: *mut Xdr, keys: *mut KeyNetstArg) -> Bool {
        (xdr_keybuf(xdrs, &raw mut (*keys).st_priv_key) != FALSE
            && xdr_keybuf(xdrs, &raw mut (*keys).st_pub_key) != FALSE
            && xdr_netnamestr(xdrs, &raw mut (*keys).st_netname) != FALSE)
            .into()
    }

    unguarded fn xdr_key_netstres(xdrs: *mut Xdr, reply: *mut KeyNetstRes) -> Bool {
        let keys = &raw mut (*reply).key_netstres_u;
        result(xdrs, &raw mut (*reply).status, || xdr_key_netstarg(xdrs, keys))
    }
}

//! `rpc/svc_auth.h`

use crate::abi::*;
use crate::auth::{gss, server};
use libc::c_int;

export! { "TIRPC_PRIVATE":
    static svc_auth_none: SvcAuth = server::PLAIN;
}

export! { "TIRPC_0.3.0":
    fn _authenticate(request: *mut SvcReq, message: *mut RpcMsg) -> AuthStat, or AUTH_FAILED, {
        server::authenticate(request, message, &mut false)
    }

    fn _gss_authenticate(
        request: *mut SvcReq,
        message: *mut RpcMsg,
        no_dispatch: *mut Bool,
    ) -> AuthStat, or AUTH_FAILED, {
        let mut answered = false;
        let status = server::authenticate(request, message, &mut answered);
        *no_dispatch = answered.into();
        status
    }

    fn svc_auth_reg(flavour: c_int, handler: server::Handler) -> c_int, or -1, {
        server::register(flavour, handler)
    }

    fn _svcauth_none(_request: *mut SvcReq, _message: *mut RpcMsg) -> AuthStat, or AUTH_FAILED, {
        AUTH_OK
    }

    fn _svcauth_unix(request: *mut SvcReq, message: *mut RpcMsg) -> AuthStat, or AUTH_FAILED, {
        server::accept_sys(request, &(*message).ru.RM_cmb.cb_cred)
    }

    fn _svcauth_gss(
        request: *mut SvcReq,
        message: *mut RpcMsg,
        no_dispatch: *mut Bool,
    ) -> AuthStat, or AUTH_FAILED, {
        let mut answered = false;
        let status = gss::server::accept(request, message, &mut answered);
        *no_dispatch = answered.into();
        status
    }

    /// The server never hands out short credentials, so it knows none.
    fn _svcauth_short(_request: *mut SvcReq, _message: *mut RpcMsg) -> AuthStat, or AUTH_FAILED, {
        AUTH_REJECTEDCRED
    }
}

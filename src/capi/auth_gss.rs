//! `rpc/auth_gss.h` and `rpc/svc_auth_gss.h`

use crate::abi::error::{RpcError, set_create_error};
use crate::abi::*;
use crate::auth::gss::api::{Buffer, Context, ContextRequest, Handle, Name, Status};
use crate::auth::gss::client::{self, Failure, Security};
use crate::auth::gss::protocol::{self, Protection, Service};
use crate::auth::gss::{peer, server::Call};
use crate::log;
use libc::{c_char, c_int, c_uint, c_void};
use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::ptr;

/// Sets `rpc_createerr`, and returns no handle.
pub(super) fn creation_failed(error: RpcError) -> *mut Auth {
    set_create_error(error.status, error);
    ptr::null_mut()
}

unsafe fn create(client: *mut Client, target: Result<Name, Status>, sec: *mut GssSec) -> *mut Auth {
    let GssSec { mech: mechanism, qop, svc, cred: credential, req_flags: flags } = *sec;
    let Some(service) = Service::from_c(svc) else {
        let error = RpcError::with(RPC_SYSTEMERROR, libc::EINVAL);
        return creation_failed(error.because(format_args!("{svc} is no RPCSEC_GSS service")));
    };
    let request =
        ContextRequest { mechanism, credential, flags, lifetime: 0, bindings: ptr::null_mut() };
    let target = target.map_err(Failure::Gss);
    match target.and_then(|target| client::create(client, target, request, service, qop)) {
        Ok((auth, _)) => auth,
        Err(failure) => creation_failed(failure.into()),
    }
}

export! { "TIRPC_0.3.0":
    fn authgss_create(
        client: *mut Client,
        target: Handle,
        sec: *mut GssSec,
    ) -> *mut Auth, or ptr::null_mut(), {
        create(client, Name::copy_of(target), sec)
    }

    fn authgss_create_default(
        client: *mut Client,
        service: *const c_char,
        sec: *mut GssSec,
    ) -> *mut Auth, or ptr::null_mut(), {
        create(client, Name::service(CStr::from_ptr(service).to_bytes()), sec)
    }

    fn authgss_service(auth: *mut Auth, service: c_int) -> Bool, or FALSE, {
        let valid = Security::of(auth).zip(Service::from_c(service));
        valid.map(|(security, service)| security.set_protection(service, None)).is_some().into()
    }

    fn authgss_get_private_data(auth: *mut Auth, data: *mut GssPrivateData) -> Bool, or FALSE, {
        let security = Security::of(auth).filter(|_| !data.is_null());
        security.map(|security| data.write(security.surrender())).is_some().into()
    }

    fn authgss_free_private_data(data: *mut GssPrivateData) -> Bool, or FALSE, {
        if data.is_null() {
            return FALSE;
        }
        let data = data.replace(GssPrivateData::default());
        drop((Context::from_raw(data.pd_ctx), Buffer::from_raw(data.pd_ctx_hndl)));
        TRUE
    }

    fn xdr_rpc_gss_data(
        xdrs: *mut Xdr,
        routine: XdrProc,
        object: *mut c_void,
        context: Handle,
        qop: u32,
        service: c_int,
        sequence: c_uint,
    ) -> Bool, or FALSE, {
        let Some(service) = Service::from_c(service) else { return FALSE };
        let context = &ManuallyDrop::new(Context::from_raw(context));
        let protection = Protection { context, service, qop, sequence };
        ((*xdrs).x_op == XDR_FREE || protection.run(xdrs, routine, object)).into()
    }

    fn gss_log_status(message: *const c_char, major: u32, minor: u32) {
        log::info!("{}: {}", CStr::from_ptr(message).to_string_lossy(), Status { major, minor })
    }

    fn gss_log_hexdump(bytes: *const u8, len: c_int, offset: c_int) {
        if len <= 0 || !log::enabled(log::Level::Info) {
            return;
        }
        for (row, bytes) in std::slice::from_raw_parts(bytes, len as usize).chunks(16).enumerate() {
            let hex: String = bytes.iter().map(|byte| format!("{byte:02x} ")).collect();
            let place = offset as i64 + 16 * row as i64;
            log::info!("{place:04x}: {hex:48} {}", bytes.escape_ascii());
        }
    }
}

export! { "TIRPC_0.3.0":
    unguarded fn xdr_rpc_gss_cred(xdrs: *mut Xdr, credential: *mut GssCred) -> Bool {
        protocol::credential(xdrs, credential).into()
    }

    unguarded fn xdr_rpc_gss_init_args(xdrs: *mut Xdr, token: *mut GssBuffer) -> Bool {
        xdr::run(Some(protocol::init_args), xdrs, token.cast()).into()
    }

    unguarded fn xdr_rpc_gss_init_res(xdrs: *mut Xdr, result: *mut GssInitRes) -> Bool {
        xdr::run(Some(protocol::init_res), xdrs, result.cast()).into()
    }

    /// Takes the arguments of `printf`.
    #[unsafe(naked)]
    unguarded fn gss_log_debug(format: *const c_char) {
        #[cfg(target_arch = "x86_64")]
        std::arch::naked_asm!("jmp {}", sym rdmarpc_log_formatted);
        #[cfg(target_arch = "aarch64")]
        std::arch::naked_asm!("b {}", sym rdmarpc_log_formatted);
    }
}

unsafe extern "C" {
    fn rdmarpc_log_formatted(format: *const c_char, ...);
}

/// For variadic.c, whose declaration keeps it from being exported.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdmarpc_log_line(line: *const c_char) {
    log::info!("{}", CStr::from_ptr(line).to_string_lossy().trim_end());
}

export! { "TIRPC_0.3.1":
    fn svcauth_gss_set_svc_name(name: Handle) -> Bool, or FALSE, {
        Name::copy_of(name).map(|name| peer::set_principal(None, name, 0)).is_ok().into()
    }

    /// The caller frees the result.
    fn svcauth_gss_get_principal(auth: *mut SvcAuth) -> *mut c_char, or ptr::null_mut(), {
        let call = Call::of(auth);
        let peer = call.as_ref().and_then(Call::peer);
        peer.map_or(ptr::null_mut(), |peer| libc::strdup(peer.text().as_ptr()))
    }
}

//! `rpc/rpcsec_gss.h`

use super::auth_gss::creation_failed;
use crate::abi::*;
use crate::auth::gss::api::{self, ContextRequest, KERBEROS, Name};
use crate::auth::gss::client::{self, Failure, Security};
use crate::auth::gss::protocol::{self, Service};
use crate::auth::gss::{MECHANISM, QOP, peer, server::Call};
use libc::{EINVAL, ENOENT, c_char, c_int, c_uint, c_void};
use std::cell::Cell;
use std::ffi::CStr;
use std::ptr;

// Programs that were linked with libtirpc 1.3.8 ask for it by this version.
#[cfg(not(test))]
std::arch::global_asm!(".symver rpc_gss_getcred, rpc_gss_getcred@TIRPC_1.3.7");

/// An errno.
type Outcome<T> = Result<T, c_int>;

thread_local! {
    /// Of this thread's last call here, or zero.
    static ERRNO: Cell<c_int> = const { Cell::new(0) };
}

static mut MECHANISMS: [*const c_char; 2] = [MECHANISM.as_ptr(), ptr::null()];
static mut QOPS: [*const c_char; 2] = [QOP.as_ptr(), ptr::null()];

/// Runs `body` and keeps its error for `rpc_gss_get_error`. Failure is zero, false or null.
fn reporting<T: Default>(body: impl FnOnce() -> Outcome<T>) -> T {
    let outcome = body();
    ERRNO.set(outcome.as_ref().err().copied().unwrap_or(0));
    outcome.unwrap_or_default()
}

fn given<T>(pointer: *mut T) -> Outcome<*mut T> {
    if pointer.is_null() { Err(EINVAL) } else { Ok(pointer) }
}

unsafe fn text<'a>(text: *mut c_char) -> Outcome<&'a [u8]> {
    Ok(CStr::from_ptr(given(text)?).to_bytes())
}

/// Checks that a name is the only one of its kind that we know.
unsafe fn expect(name: *mut c_char, known: &CStr) -> Outcome<()> {
    if text(name)? == known.to_bytes() { Ok(()) } else { Err(ENOENT) }
}

/// Null is the default quality of protection.
unsafe fn qop_number(name: *mut c_char) -> Outcome<u32> {
    if name.is_null() { Ok(0) } else { expect(name, QOP).map(|()| 0) }
}

/// The default, which is zero, is integrity.
fn service(service: c_int) -> Outcome<Service> {
    if service == 0 { Ok(Service::Integrity) } else { Service::from_c(service).ok_or(ENOENT) }
}

fn request(options: Option<&GssOptionsReq>) -> ContextRequest {
    let default = GssOptionsReq { req_flags: api::MUTUAL_FLAG as c_int, ..Default::default() };
    let options = options.unwrap_or(&default);
    ContextRequest {
        mechanism: &KERBEROS.0,
        credential: options.my_cred,
        flags: options.req_flags as u32,
        lifetime: options.time_req as u32,
        bindings: options.input_channel_bindings,
    }
}

fn report(created: &Result<(*mut Auth, client::Granted), Failure>) -> GssOptionsRet {
    let mut report = GssOptionsRet::default();
    match created {
        Ok((_, granted)) => {
            report.rpcsec_version = protocol::VERSION;
            report.ret_flags = granted.flags as c_int;
            report.time_ret = granted.lifetime as c_int;
            report.gss_context = granted.context;
            for (to, &byte) in report.actual_mechanism.iter_mut().zip(MECHANISM.to_bytes()) {
                *to = byte as c_char;
            }
        }
        Err(Failure::Gss(status) | Failure::Refused(status)) => {
            (report.major_status, report.minor_status) = (status.major as _, status.minor as _);
        }
        Err(Failure::Call(_)) => {}
    }
    report
}

export! { "TIRPC_0.3.0":
    fn rpc_gss_seccreate(
        client: *mut Client,
        principal: *mut c_char,
        mechanism: *mut c_char,
        asked: c_int,
        qop: *mut c_char,
        options: *const GssOptionsReq,
        results: *mut GssOptionsRet,
    ) -> *mut Auth, or ptr::null_mut(), {
        reporting(|| {
            let (client, principal) = (given(client)?, text(principal)?);
            expect(mechanism, MECHANISM)?;
            let (qop, service) = (qop_number(qop)?, service(asked)?);
            let created = Name::service(principal).map_err(Failure::Gss).and_then(|target| {
                client::create(client, target, request(options.as_ref()), service, qop)
            });
            if !results.is_null() {
                results.write(report(&created));
            }
            let (auth, _) = created.map_err(|failure| {
                creation_failed(failure.into());
                libc::EPERM
            })?;
            Ok(auth)
        })
    }

    fn rpc_gss_set_defaults(auth: *mut Auth, asked: c_int, qop: *mut c_char) -> Bool, or FALSE, {
        reporting(|| {
            let security = Security::of(auth).ok_or(EINVAL)?;
            security.set_protection(service(asked)?, Some(qop_number(qop)?));
            Ok(TRUE)
        })
    }

    fn rpc_gss_max_data_length(auth: *mut Auth, limit: c_int) -> c_int, or 0, {
        reporting(|| {
            let security = Security::of(auth).ok_or(EINVAL)?;
            Ok(security.with_protection(|protection| protection.longest_data(limit)))
        })
    }

    fn rpc_gss_svc_max_data_length(request: *mut SvcReq, limit: c_int) -> c_int, or 0, {
        reporting(|| Ok(Call::of_request(request).ok_or(EINVAL)?.protection().longest_data(limit)))
    }

    fn rpc_gss_set_svc_name(
        principal: *mut c_char,
        mechanism: *mut c_char,
        lifetime: c_uint,
        program: c_uint,
        version: c_uint,
    ) -> Bool, or FALSE, {
        reporting(|| {
            expect(mechanism, MECHANISM)?;
            let name = Name::service(text(principal)?).map_err(|_| EINVAL)?;
            peer::set_principal(Some((program, version)), name, lifetime);
            Ok(TRUE)
        })
    }

    /// The credentials are valid until the handler returns.
    fn rpc_gss_getcred(
        request: *mut SvcReq,
        raw: *mut *mut GssRawCred,
        local: *mut *mut GssUcred,
        cookie: *mut *mut c_void,
    ) -> Bool, or FALSE, {
        let Some(call) = Call::of_request(request) else { return FALSE };
        let Some(peer) = call.peer() else { return FALSE };
        if !raw.is_null() {
            *raw = peer.raw_credential(call.service);
        }
        if !local.is_null() {
            *local = peer.local_credential();
        }
        if !cookie.is_null() {
            *cookie = peer.cookie(((*request).rq_prog, (*request).rq_vers));
        }
        TRUE
    }

    fn rpc_gss_set_callback(callback: *const GssCallback) -> Bool, or FALSE, {
        callback.as_ref().map(|&callback| peer::set_callback(callback)).is_some().into()
    }

    /// The caller frees the principal.
    fn rpc_gss_get_principal_name(
        principal: *mut *mut GssPrincipal,
        mechanism: *mut c_char,
        name: *mut c_char,
        node: *mut c_char,
        domain: *mut c_char,
    ) -> Bool, or FALSE, {
        reporting(|| {
            let (principal, mut full) = (given(principal)?, text(name)?.to_vec());
            expect(mechanism, MECHANISM)?;
            for (separator, part) in [(b'/', node), (b'@', domain)] {
                if let Ok(part @ [_, ..]) = text(part) {
                    full.push(separator);
                    full.extend(part);
                }
            }
            let exported = Name::kerberos_user(&full).and_then(|name| name.export());
            let made = peer::principal(&exported.map_err(|_| EINVAL)?);
            *principal = given(made).map_err(|_| libc::ENOMEM)?;
            Ok(TRUE)
        })
    }

    fn rpc_gss_get_error(error: *mut GssError) {
        let system_error = ERRNO.get();
        if !error.is_null() {
            error.write(GssError { rpc_gss_error: (system_error != 0).into(), system_error });
        }
    }

    fn rpc_gss_get_mechanisms() -> *mut *const c_char, or ptr::null_mut(), {
        reporting(|| Ok((&raw mut MECHANISMS).cast()))
    }

    fn rpc_gss_get_mech_info(
        mechanism: *mut c_char,
        strongest: *mut c_int,
    ) -> *mut *const c_char, or ptr::null_mut(), {
        reporting(|| {
            let strongest = given(strongest)?;
            expect(mechanism, MECHANISM)?;
            *strongest = Service::Privacy as c_int;
            Ok((&raw mut QOPS).cast())
        })
    }

    fn rpc_gss_get_versions(highest: *mut c_uint, lowest: *mut c_uint) -> Bool, or FALSE, {
        reporting(|| {
            for version in [given(highest)?, given(lowest)?] {
                *version = protocol::VERSION;
            }
            Ok(TRUE)
        })
    }

    fn rpc_gss_is_installed(mechanism: *mut c_char) -> Bool, or FALSE, {
        reporting(|| Ok((text(mechanism)? == MECHANISM.to_bytes() && api::GSSAPI.load().is_ok()).into()))
    }

    fn rpc_gss_mech_to_oid(mechanism: *mut c_char, oid: *mut *const GssOid) -> Bool, or FALSE, {
        reporting(|| {
            let oid = given(oid)?;
            expect(mechanism, MECHANISM)?;
            *oid = &KERBEROS.0;
            Ok(TRUE)
        })
    }

    fn rpc_gss_qop_to_num(
        qop: *mut c_char,
        mechanism: *mut c_char,
        number: *mut c_uint,
    ) -> Bool, or FALSE, {
        reporting(|| {
            let (qop, number) = (given(qop)?, given(number)?);
            expect(mechanism, MECHANISM)?;
            *number = qop_number(qop)?;
            Ok(TRUE)
        })
    }
}

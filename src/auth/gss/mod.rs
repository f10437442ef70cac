//! RPCSEC_GSS, version 1 (RFC 2203), through the system's GSS-API.

pub mod api;
pub mod client;
pub mod peer;
pub mod protocol;
pub mod server;
mod sessions;
mod window;

use std::ffi::CStr;

/// The names that `rpc_gss_*` know: of a mechanism, and of a quality of protection.
pub const MECHANISM: &CStr = c"kerberos_v5";
pub const QOP: &CStr = c"GSS_C_QOP_DEFAULT";

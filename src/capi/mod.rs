//! The exported functions, a file for each C header.
//!
//! Each one's pointers must be what libtirpc's manual pages ask for; a function says so only where
//! it needs or allows more.

mod auth;
mod auth_des;
mod auth_gss;
mod binding;
mod client;
mod clnt;
mod clnt_error;
mod ext;
mod key_call;
mod key_prot;
mod rpc_msg;
mod rpcsec_gss;
mod server;
mod svc;
mod svc_auth;
mod xdr;

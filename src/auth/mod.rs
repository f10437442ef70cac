//! Authentication flavours, for clients and for servers.

mod none;
pub mod server;
pub mod sys;

pub use none::none;
pub use server::authenticate;

use crate::abi::{AUTH_NONE, OpaqueAuth};

/// An empty credential or verifier.
pub const NO_AUTH: OpaqueAuth =
    OpaqueAuth { oa_flavor: AUTH_NONE, oa_base: std::ptr::null_mut(), oa_length: 0 };

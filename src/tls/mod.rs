//! RPC over TLS (RFC 9289): what a handle or a listener asks for, and a connection's session.

mod files;
mod peer;
mod pinned;
mod policy;
mod records;
mod session;
pub mod sockets;

pub use files::is_pem_text;
pub use policy::Policy;
pub use session::{LinkSecrets, Session};

use crate::config::{TlsMode, config};
use std::io;

/// Fails under `require`. `what` cannot be protected.
pub fn refuse_if_required(what: &str) -> io::Result<()> {
    match config().tls.mode {
        TlsMode::Require => Err(unprotected(what)),
        _ => Ok(()),
    }
}

/// Standard peers have no TLS on RDMA.
pub fn admit_standard_rdma() -> io::Result<()> {
    refuse_if_required("standard RPC-over-RDMA")
}

pub fn unprotected(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::PermissionDenied,
        format!("TLS is required, and cannot protect {what}"),
    )
}

fn failure(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, format!("TLS: {cause}"))
}

#[cfg(any(test, fuzzing))]
pub use {
    files::{certificates_in, key_in},
    peer::subject,
};

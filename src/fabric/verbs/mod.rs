//! The fabric of RDMA devices: reliable connected queue pairs, set up through librdmacm.
//!
//! librdmacm's own device handles are global, so a forked child would share them with its parent.
//! It is therefore used for addressing and the handshake alone, and queue pairs live on handles
//! that each process opens for itself.

mod cm;
mod connector;
mod device;
mod domain;
mod leases;
mod link;
mod listener;
mod owned;
mod queue_pair;
mod receives;
mod sends;
#[cfg(test)]
pub mod tests;

pub use connector::Connector;
pub use device::check_host;
pub use listener::{Listener, Request};

use std::fmt::Display;
use std::io;

/// Puts what was being attempted in front of the system's words.
fn explain(attempt: impl Display, error: io::Error) -> io::Error {
    let advice = match error.kind() {
        io::ErrorKind::OutOfMemory => "; check the locked-memory limit (ulimit -l, LimitMEMLOCK)",
        _ => "",
    };
    io::Error::new(error.kind(), format!("{attempt}: {error}{advice}"))
}

/// The result of a call that returns zero, an errno, or -1 with `errno` set.
fn status(attempt: impl Display, result: libc::c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        ..0 => Err(explain(attempt, io::Error::last_os_error())),
        errno => Err(explain(attempt, io::Error::from_raw_os_error(errno))),
    }
}

//! The fabric of RDMA devices: reliable connected queue pairs, set up through the kernel's
//! connection manager. Each process opens the devices for itself, so a fork shares nothing.

mod allowance;
mod attempt;
mod batch;
mod channel;
mod cm;
mod completions;
mod connector;
mod device;
mod domain;
mod doorbell;
mod ece;
mod fork;
mod group;
mod leases;
mod link;
mod listener;
mod memory;
mod outcome;
mod owned;
mod paths;
mod pieces;
mod port;
mod probe;
mod queue_error;
mod queue_pair;
mod reach;
mod receives;
mod request;
mod send_buffers;
mod sends;
mod shared_receives;
mod standing;
#[cfg(test)]
pub mod tests;
mod vendor;
mod work;

pub use connector::{Connected, Connector, Secrets};
pub use device::{check_host, check_stack};
pub use group::{Group, Poll};
pub use link::Client;
pub use listener::Listener;
pub use paths::{Path, Stream, own_addresses};
pub use port::Port;
pub use request::{ConnectRequest, Needs};
pub use vendor::KnownVerbs;

use std::fmt::Display;
use std::io;

/// The connection manager picks a port without asking TCP, with which iWARP shares them. So many
/// others are tried.
const PORT_TRIES: u32 = 64;

fn is_port_taken(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::AddrInUse | io::ErrorKind::AddrNotAvailable)
}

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

//! What drives the sessions: descriptors, threads and the clock.

pub mod client;
pub mod server;
mod spin;
pub mod stream;

use crate::proto::Ends;
use crate::sys::socket::Borrowed;
use std::os::fd::RawFd;
use std::time::Duration;

/// How often a client writes to the stream while its calls go another way. Else firewalls, and servers'
/// own loops, would take the connection for idle.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(500);

pub fn ends_of(fd: RawFd) -> Ends {
    let socket = Borrowed::new(fd);
    Ends::between(socket.local_addr().ok().as_ref(), socket.peer_addr().ok().as_ref())
}

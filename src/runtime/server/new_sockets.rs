//! Noticing that the program has put another socket under the descriptor of a listener or a datagram transport.
//!
//! libtirpc polls descriptors, and so follows at once. An epoll set watches files, and drops one that is closed.

use super::endpoints;
use crate::sys::Time;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(100);

/// For a thread that runs handlers, now and then and before it sleeps. The program's code may have run since the
/// last look, so the sleep is to end when the next is due.
#[inline]
pub(super) fn look(due: &mut Time, now: Time) -> Option<Duration> {
    if now < *due {
        return Some(*due - now);
    }
    *due = now + INTERVAL;
    follow_all();
    None
}

#[cold]
fn follow_all() {
    for endpoint in endpoints::unconnected() {
        endpoint.follow_socket();
    }
}

//! Noticing that the program has put another socket under the descriptor of a listener or a datagram transport.
//!
//! libtirpc polls descriptors, and so follows at once. An epoll set watches files, and drops one that is closed.

use super::endpoints;
use crate::sys::Time;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(100);

/// For a thread in `svc_run` that is about to sleep. The program's code may have run since the last look, so
/// the sleep is to end when the next is due.
pub(super) fn look(due: &mut Time) -> Option<Duration> {
    let now = Time::now();
    if now < *due {
        return Some(*due - now);
    }
    *due = now + INTERVAL;
    for endpoint in endpoints::all().iter().filter(|it| !super::connection::is_one(it)) {
        endpoint.follow_socket();
    }
    None
}

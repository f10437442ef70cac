//! Staying with a reply that the memory budget has no room for, until its client has taken it.

use super::Connection;
use crate::budget::{self, Term};
use crate::pool::Heap;
use crate::proto::server::Leaving;
use crate::runtime::server::slow_client::MinimumRate;
use crate::runtime::server::{Endpoint, endpoints, limits};
use crate::runtime::stream::{Outbox, STALL};
use crate::sys::{self, Time};
use std::io;
use std::sync::Arc;

/// Flushes until there is room for `len` bytes more. A cancelled thread cannot wait, and queues the rest.
pub fn await_room(outbox: &Outbox, len: usize) -> io::Result<()> {
    let is_short = || outbox.backlog() > Heap::SMALL && !budget::has_room(len, Term::Lasting);
    if !is_short() {
        return Ok(());
    }
    let Some(endpoint) = &endpoints::find(outbox.fd()) else {
        return outbox
            .flush_all(STALL)
            .or_else(|error| if sys::cancelled() { Ok(()) } else { Err(error) });
    };
    limits::watch_if_wanted(endpoint);
    let (mut rate, mut since, mut written) =
        (MinimumRate::of_reader(outbox.fd()), Time::now(), outbox.progress().0);
    while is_short() && !sys::cancelled() {
        // A forked child that is writing leaves the socket writable.
        let fd = if outbox.is_locked_out() { -1 } else { outbox.fd() };
        let _ = sys::wait_for(fd, libc::POLLOUT, Some((since + MinimumRate::LOOK).instant()));
        outbox.flush()?;
        let before = std::mem::replace(&mut written, outbox.progress().0);
        rate.earn((written - before) as usize);
        if fd < 0 {
            since = Time::now();
        }
        rate.spend(endpoint, &mut since)?;
    }
    Ok(())
}

impl Connection {
    /// The same for a reply that the link keeps. True if it has left.
    #[cold]
    pub(super) fn await_room_on_link(
        &self,
        endpoint: &Arc<Endpoint>,
        reply: Leaving,
    ) -> io::Result<bool> {
        let unsent = || self.state.lock().session.unsent();
        let (mut rate, mut since, mut left) = (MinimumRate::on_link(), Time::now(), unsent());
        limits::watch_if_wanted(endpoint);
        while !budget::has_room(0, Term::Lasting) && !sys::cancelled() {
            if self.poll_until_left(endpoint, reply, MinimumRate::LOOK) {
                return Ok(true);
            }
            let before = std::mem::replace(&mut left, unsent());
            rate.earn(before.saturating_sub(left));
            rate.spend(endpoint, &mut since)?;
        }
        Ok(false)
    }
}

//! How long a reply waits for a client that is slow to take it.
//!
//! libtirpc has sent a whole reply when `svc_sendreply` returns, so neither `_exit` nor the handler's
//! later work can keep it from the client. Here a reply waits likewise, but only while that holds
//! nobody else up. What is left then is sent by the reactor.
//!
//! If the memory budget has no room for what is left, or for a call, the thread has to stay. The client
//! must then keep to a minimum rate while others wait.

use super::reactor::Reactor;
use super::{Endpoint, drain, endpoints, event_loop, request, turns, workers};
use crate::runtime::stream::{Outbox, STALL};
use crate::sys::{self, Time};
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

/// The intervals at which it looks for other work double from the first of these to the second.
const LOOK: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(4)];
/// How long the end of a connection, or of the process, waits for a client that takes none of its last bytes.
pub(super) const LINGER: Duration = Duration::from_secs(2);
/// The minimum rate, in bytes a second.
const RATE: u64 = 128 << 10;
/// The default of Linux's `tcp_rmem`.
const LARGEST_RECEIVE_BUFFER: u64 = 32 << 20;

pub(super) struct Wait<'a> {
    endpoint: &'a Arc<Endpoint>,
    in_handler: bool,
    exits: usize,
    interval: Duration,
    deadline: Time,
}

impl<'a> Wait<'a> {
    pub fn new(endpoint: &'a Arc<Endpoint>, in_handler: bool) -> Self {
        let (exits, deadline) = (endpoints::exits(), Time::now() + STALL);
        Self { endpoint, in_handler, exits, interval: LOOK[0], deadline }
    }

    pub fn note_progress(&mut self) {
        self.deadline = Time::now() + STALL;
    }

    /// When to ask again, or `None` if the wait is over.
    pub fn next_look(&mut self) -> Option<Time> {
        let now = Time::now();
        self.interval = LOOK[1].min(self.interval * 2);
        let is_over = now > self.deadline
            || endpoints::exits() != self.exits
            || !self.endpoint.is_registered()
            || drain::is_late()
            || sys::cancelled()
            || holds_others_up(self.endpoint, self.in_handler);
        (!is_over).then(|| now + self.interval)
    }
}

/// False if the client has taken nothing for too long, counted from `since` at the earliest. That is as long as
/// for a reply while the caller `is_patient`.
pub(super) fn flush_last_replies(
    outbox: &Outbox,
    since: Time,
    is_patient: impl Fn() -> bool,
) -> bool {
    let may_wait = |stalled| stalled <= LINGER || stalled <= STALL && is_patient();
    outbox.flush_while(since.instant(), may_wait)
}

/// On libtirpc, such a thread would still be in `svc_sendreply`. Any other may be in a signal handler, or have
/// called `svc_exit`.
pub(super) fn is_in_handler(endpoint: &Endpoint) -> bool {
    endpoint.service.is_in_handler() && !endpoint.service.is_in_reply() && !drain::is_late()
}

/// Whether the end of a connection, or of the process, is to wait for a client as long as a reply would.
pub(super) fn may_linger_long(endpoint: &Arc<Endpoint>, ends_process: bool) -> bool {
    is_in_handler(endpoint)
        && endpoint.is_registered()
        && (ends_process || !holds_others_up(endpoint, true))
}

fn holds_others_up(endpoint: &Arc<Endpoint>, in_handler: bool) -> bool {
    if turns::are_awaited() {
        return true;
    }
    if !event_loop::is_this_thread_looping() {
        return workers::has_unclaimed_calls() || !in_handler && request::any_deferred();
    }
    // This thread is then in the handler of another call.
    !in_handler
        || Reactor::existing_main().is_some_and(|main| main.has_work_besides(endpoint))
        || !Reactor::watches_listed() && is_other_socket_readable(endpoint)
}

fn is_other_socket_readable(own: &Arc<Endpoint>) -> bool {
    let others = endpoints::all().into_iter().filter(|it| !Arc::ptr_eq(it, own));
    let mut fds: Vec<_> = others.map(|it| sys::interest(it.fd, libc::POLLIN)).collect();
    sys::poll(&mut fds, Some(Time::now().instant())).is_err()
        || fds.iter().any(|fd| fd.revents & libc::POLLIN != 0)
}

fn time_for(bytes: u64) -> Duration {
    Duration::from_micros(bytes * 1_000_000 / RATE)
}

/// The account of a client that a thread cannot leave. Waiting spends time, and bytes earn it.
pub(super) struct MinimumRate {
    /// How far it may fall behind, and how far it has.
    grace: Duration,
    behind: Duration,
    /// The stream that it is reading, if any.
    reads: Option<RawFd>,
    /// Waits that have yet to be charged to it, and those since its last byte.
    unchecked: Duration,
    silent: Duration,
    exits: usize,
}

impl MinimumRate {
    /// How long to wait at a time.
    pub const LOOK: Duration = LOOK[1];

    /// A stream brings a few bytes at a time.
    pub fn of_sender() -> Self {
        Self::new(turns::grace())
    }

    /// It takes them in [steps](Self::window_step).
    pub fn of_reader(fd: RawFd) -> Self {
        Self { reads: Some(fd), ..Self::new(turns::grace()) }
    }

    /// A link shows its progress only for whole chunks.
    pub fn on_link() -> Self {
        Self::new(4 * turns::grace())
    }

    fn new(grace: Duration) -> Self {
        let (behind, reads, unchecked, silent) = Default::default();
        Self { grace, behind, reads, unchecked, silent, exits: endpoints::exits() }
    }

    pub fn earn(&mut self, bytes: usize) {
        if bytes > 0 {
            self.behind = self.behind.saturating_sub(time_for(bytes as u64));
            self.silent = Duration::ZERO;
        }
    }

    /// How long a reader at the minimum rate may seem to take nothing. Linux opens a full window only when
    /// a sixteenth of the receive buffer is free, and that holds no more than has been acknowledged.
    fn window_step(&self) -> Duration {
        let buffered = self.reads.map_or(0, sys::stream::acknowledged).min(LARGEST_RECEIVE_BUFFER);
        time_for(buffered / 16)
    }

    /// The thread has waited `since` then, which becomes now. Fails if the client is to lose its connection.
    pub fn spend(&mut self, endpoint: &Arc<Endpoint>, since: &mut Time) -> io::Result<()> {
        let now = Time::now();
        let waited = now - std::mem::replace(since, now);
        (self.unchecked, self.silent) = (self.unchecked + waited, self.silent + waited);
        if self.unchecked >= LOOK[0] * 4 {
            let waited = std::mem::take(&mut self.unchecked);
            // Nobody is known to wait for a thread of the program's own.
            let serves = endpoint.service.is_in_handler() || event_loop::is_this_thread_looping();
            if endpoints::exits() != self.exits || serves && holds_others_up(endpoint, true) {
                self.behind += waited;
            }
        }
        if drain::is_late() {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "the drain's time is up"));
        }
        let cause = match () {
            () if self.behind >= self.grace && self.behind >= self.grace + self.window_step() => {
                "it is too slow while others wait"
            }
            () if self.silent > STALL => "it has stalled",
            () => return Ok(()),
        };
        turns::note_slow_client();
        Err(io::Error::new(
            io::ErrorKind::TimedOut,
            format!("{cause}, and the memory budget is used up"),
        ))
    }
}

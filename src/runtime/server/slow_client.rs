//! How long a reply waits for a client that is slow to take it.
//!
//! libtirpc has sent a whole reply when `svc_sendreply` returns, so neither `_exit` nor the handler's
//! later work can keep it from the client. Here a reply waits likewise, but only while that holds
//! nobody else up. What is left then is sent by the reactor.

use super::reactor::Reactor;
use super::{Endpoint, endpoints, event_loop, request, workers};
use crate::runtime::stream::STALL;
use crate::sys::{self, Time};
use std::sync::Arc;
use std::time::Duration;

/// The intervals at which it looks for other work double from the first of these to the second.
const LOOK: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(4)];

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
            || sys::cancelled()
            || self.holds_others_up();
        (!is_over).then(|| now + self.interval)
    }

    fn holds_others_up(&self) -> bool {
        if !event_loop::is_this_thread_looping() {
            return workers::has_unclaimed_calls() || !self.in_handler && request::any_deferred();
        }
        // This thread is then in the handler of another call.
        !self.in_handler
            || Reactor::existing_main().is_some_and(|main| main.has_work_besides(self.endpoint))
            || !Reactor::watches_listed() && self.is_other_socket_readable()
    }

    fn is_other_socket_readable(&self) -> bool {
        let others = endpoints::all().into_iter().filter(|it| !Arc::ptr_eq(it, self.endpoint));
        let mut fds: Vec<_> = others.map(|it| sys::interest(it.fd, libc::POLLIN)).collect();
        sys::poll(&mut fds, Some(Time::now().instant())).is_err()
            || fds.iter().any(|fd| fd.revents & libc::POLLIN != 0)
    }
}

//! A connection as threads that call its client use it, beside its reactor.

use super::{Connection, State};
use crate::abi::error::RpcError;
use crate::message::Message;
use crate::proto::client::Outcome;
use crate::runtime::server::Endpoint;
use crate::sys::{Descriptor, Process, interest};
use crate::wire::rpc::Xid;
use libc::{POLLIN, POLLOUT, pollfd};
use std::any::Any;
use std::ffi::CStr;
use std::sync::{Arc, Weak};

/// What a connection knows of those threads.
#[derive(Default)]
pub struct Callers {
    shared: Option<Weak<dyn Any + Send + Sync>>,
    /// To be written when a call has its outcome.
    sleeping: Weak<Descriptor>,
}

impl Callers {
    pub fn wake(&mut self) {
        if let Some(answered) = std::mem::take(&mut self.sleeping).upgrade() {
            let _ = answered.get().map(|it| rustix::io::write(&*it, &1u64.to_ne_bytes()));
        }
    }
}

#[derive(Clone)]
pub struct Peer {
    endpoint: Arc<Endpoint>,
    process: Process,
}

impl Peer {
    pub fn of(endpoint: Arc<Endpoint>) -> Option<Self> {
        super::is_one(&endpoint).then(|| Self { endpoint, process: Process::current() })
    }

    pub fn is_of_this_process(&self) -> bool {
        self.process.is_current()
    }

    fn with<T>(&self, action: impl FnOnce(&Connection, &mut State) -> T) -> T {
        let connection = Connection::of(&self.endpoint);
        let state = &mut *connection.state.lock();
        let result = action(connection, state);
        connection.perform(&self.endpoint, state);
        result
    }

    /// The one `T` that the connection's callers have.
    pub fn shared<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        self.with(|connection, State { callers, .. }| {
            if let Some(outbox) = &connection.outbox {
                outbox.disable_nagle();
            }
            let known = callers.shared.as_ref().and_then(|known| known.upgrade()?.downcast().ok());
            let shared = known.unwrap_or_else(|| Arc::new(make()));
            callers.shared = Some(Arc::downgrade(&shared) as _);
            shared
        })
    }

    pub fn call(&self, xid: Xid, message: Message, one_way: bool) -> Result<(), RpcError> {
        let connection = Connection::of(&self.endpoint);
        connection.state.lock().quiet = Default::default();
        connection
            .outside(&self.endpoint, |session, link| session.call_back(link, xid, message, one_way))
    }

    pub fn abandon(&self, xid: Xid, was_patient: bool) {
        Connection::of(&self.endpoint).outside(&self.endpoint, |session, link| {
            session.abandon_callback(link, xid, was_patient)
        });
    }

    /// Returns the outcomes that there are, and whether the connection has a link.
    pub fn poll(&self, reads_stream: bool) -> (Vec<(Xid, Outcome)>, bool) {
        self.with(|connection, state| {
            // Arming the link may have taken the reactor's wake-up.
            if state.session.poll_link(&mut state.link) {
                self.endpoint.notify();
            }
            if reads_stream && !state.session.has_outcomes() {
                connection.attend_to_stream(&self.endpoint, state);
            }
            (state.session.take_outcomes(), state.link.is_some())
        })
    }

    /// What to sleep on, beside `answered`: the stream, and then the link's descriptors.
    pub fn arm(&self, answered: Option<&Arc<Descriptor>>) -> [pollfd; 4] {
        self.with(|connection, state| {
            let has_room = state.has_room_for_records();
            let State { session, link, callers, .. } = state;
            callers.sleeping = answered.map_or_else(Weak::new, Arc::downgrade);
            if session.has_outcomes() {
                callers.wake();
            }
            // If it fails, so does the poll.
            let _ = link.as_mut().map(|link| link.arm());
            let outbox = connection.outbox.as_ref().filter(|_| has_room);
            let stream = outbox.map_or(interest(-1, 0), |outbox| {
                interest(outbox.fd(), if outbox.backlog() > 0 { POLLIN | POLLOUT } else { POLLIN })
            });
            let [a, b, c] = link.as_ref().map_or([-1; 3], |link| link.descriptors());
            [stream, interest(a, POLLIN), interest(b, POLLIN), interest(c, POLLIN)]
        })
    }

    /// Takes the link's wake-up, which may have been for the reactor.
    pub fn acknowledge(&self) {
        self.with(|connection, state| connection.acknowledge(&self.endpoint, state));
        self.endpoint.notify();
    }

    pub fn transport(&self) -> &'static CStr {
        self.endpoint.source.transport(true)
    }
}

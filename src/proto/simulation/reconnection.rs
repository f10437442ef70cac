//! A server that restarts, and a client that connects again, as with `RDMARPC_CLSET_RECONNECT`.

use super::coverage::Path;
use super::handlers::Handlers;
use super::scenario::pick;
use super::wire::{self, CLIENT, SERVER};
use super::world::World;
use crate::abi::error::RpcError;
use crate::abi::{ClntStat, RPC_CANTRECV, RPC_CANTSEND};
use crate::proto::client::ConnectionEvent;
use crate::proto::server::ServerSession;
use crate::sys::Time;
use std::time::Duration;

/// An idempotent call is sent on at most this many connections.
pub const MOST_CONNECTIONS: usize = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Reconnection {
    /// How many connections the client has seen end.
    pub generation: usize,
    /// The server's end of the latest connection no longer exists.
    pub is_server_gone: bool,
    /// Counts what may lose a one-way call: the ends of connections, and attempts that fail.
    pub losses: usize,
    pub is_attempting: bool,
    /// Attempts fail until then.
    down_until: Time,
    /// The attempts that have failed since a call last succeeded, and when the last did.
    pub failures: (usize, Time),
}

impl World {
    /// The server's process ends, with all that it has not written, and another starts.
    pub fn restart_server(&mut self) {
        let downtime = pick(&mut self.random, &[0, 0, 25, 1200]);
        self.reconnection.down_until = self.now + Duration::from_millis(downtime);
        self.end_server_connection();
    }

    fn end_server_connection(&mut self) {
        if !self.reconnection.is_server_gone {
            self.forget_server_connection();
            self.streams[SERVER].abort(self.random.usize(..4));
        }
    }

    pub fn forget_server_connection(&mut self) {
        (self.reconnection.is_server_gone, self.disturbed) = (true, true);
        self.reconnection.losses += 1;
        self.server.replace(ServerSession::new(self.scenario.terms.max_message), None);
        self.handlers = Handlers::default();
        self.drain.forget_connection();
        self.callbacks.forget_callers();
    }

    /// Reads what a server that has gone had written, and then the end of the stream.
    pub fn read_to_end_of_stream(&mut self, status: ClntStat) {
        for bytes in self.streams[SERVER].read(usize::MAX) {
            let record = self.note_server_record(&bytes);
            self.client.session.take_record(&mut self.client.link, record);
        }
        self.client.session.fail(&mut self.client.link, RpcError::with(status, libc::ECONNRESET));
    }

    pub fn note_disconnected(&mut self) {
        assert!(self.scenario.reconnects, "nobody asked for another connection");
        let is_refused = std::mem::take(&mut self.notifications.is_refusing);
        let has_cause = self.reconnection.is_server_gone
            || !self.scenario.terms.extended && self.disturbed
            || is_refused
            || self.is_silent_for_long();
        assert!(has_cause, "the client has ended a connection that worked");
        self.end_server_connection();
        self.reconnection.generation += 1;
        self.reconnection.losses += 1;
        (self.attempt, self.silence.vanished) = (None, None);
        self.expect_notification(ConnectionEvent::Disconnected);
        self.streams.iter_mut().for_each(|stream| stream.clear());
        self.client.forget_connection();
        // The calls that are sent now cannot be marked any more.
        for call in &mut self.calls {
            (call.could_announce, call.awaits_link) = (self.client.remembers_server, false);
        }
    }

    pub fn begin_reconnecting(&mut self) {
        self.check_nothing_is_untold();
        let Reconnection { is_attempting, failures: (count, last), .. } = &mut self.reconnection;
        assert!(!std::mem::replace(is_attempting, true), "it reconnects twice at once");
        assert!(*count < 2 || self.now - *last >= SHORTEST_PAUSE, "it reconnects without a pause");
    }

    pub fn reconnection_timer(&self) -> Option<Time> {
        self.client.session.next_attempt().filter(|_| self.is_client_reading())
    }

    pub fn advance_reconnection(&mut self) -> bool {
        if self.reconnection_timer().is_some_and(|due| due <= self.now) {
            self.client_event(|session, _| session.reconnect_if_due());
        } else if !self.reconnection.is_attempting || !self.is_client_reading() {
            return false;
        } else if self.now < self.reconnection.down_until {
            let Reconnection { is_attempting, losses, failures, .. } = &mut self.reconnection;
            (*is_attempting, *losses, *failures) = (false, *losses + 1, (failures.0 + 1, self.now));
            self.reached.note(Path::ReconnectFailed);
            self.expect_notification(ConnectionEvent::Unreachable);
            let refused = RpcError::with(RPC_CANTSEND, libc::ECONNREFUSED);
            self.client_event(|session, _| session.reconnect_failed(refused));
        } else {
            self.reconnect();
        }
        true
    }

    fn reconnect(&mut self) {
        (self.reconnection.is_attempting, self.reconnection.is_server_gone) = (false, false);
        let terms = self.scenario.terms;
        self.reached.note(if terms.extended {
            Path::Reconnected
        } else {
            Path::StandardReconnected
        });
        let made = (!terms.extended).then(|| {
            let (wire, [near, mut far]) = wire::connect(&self.memory, self.scenario.most_receives);
            let session = ServerSession::standard(&mut *far, terms);
            self.server.replace(session, Some((far, wire.clone())));
            self.client.wire = Some(wire.clone());
            self.wires.push(wire);
            (near, terms)
        });
        self.silence.heard = self.now;
        self.expect_notification(ConnectionEvent::Reconnected);
        self.client_event(|session, link| session.reconnected(link, made));
    }

    /// Whether a write finds that the server has gone. The first ones need not.
    pub fn is_write_refused(&mut self) -> bool {
        self.reconnection.is_server_gone
            && self.streams[SERVER].has_end_arrived()
            && self.random.bool()
    }

    /// What the client writes to a server that has gone is dropped.
    pub fn discard_client_stream(&mut self) -> bool {
        !self.streams[CLIENT].read(usize::MAX).is_empty()
    }

    /// On a handle that reconnects, a call's error must tell whether it may have run.
    pub fn check_interruption(&mut self, index: usize, error: &RpcError) {
        let call = &mut self.calls[index];
        if error.status == RPC_CANTSEND {
            let is_bound = call.plan.notification.is_some();
            assert!(call.timed_out || is_bound, "call {index} stops trying before its timeout");
            assert_eq!(call.runs, 0, "call {index} is said not to have run");
            call.is_withdrawn = true;
            return self.reached.note(Path::NoConnectionInTime);
        }
        assert_eq!(error.status, RPC_CANTRECV);
        let (ended, idempotent) = (
            self.reconnection.generation - call.generation,
            call.call.idempotent && call.plan.notification.is_none(),
        );
        let tries = if idempotent { MOST_CONNECTIONS } else { 1 };
        assert!(ended >= tries, "call {index} fails after {ended} connections: {error:?}");
        self.reached.note(if idempotent { Path::ResendsExhausted } else { Path::Interrupted });
        self.check_loss_in_drain(index);
    }
}

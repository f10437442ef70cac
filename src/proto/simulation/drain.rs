//! A server that pauses a connection until its turn, or drains it, as with `rdmarpc_svc_drain`.

use super::coverage::Path;
use super::scenario::Answer;
use super::wire::SERVER;
use super::world::World;
use crate::proto::server::Status;

#[derive(Default)]
pub struct Drain {
    is_paused: bool,
    /// The calls that the server had when its drain began, and that have yet to start.
    owed: Vec<usize>,
    /// How many more may start.
    allowed: Option<usize>,
    /// The connections that a drain has ended while nothing else went wrong, as their generations.
    pub orderly: Vec<usize>,
}

impl Drain {
    pub fn forget_connection(&mut self) {
        *self = Self { orderly: std::mem::take(&mut self.orderly), ..Self::default() };
    }
}

impl World {
    pub fn pause_server(&mut self) {
        if !self.reconnection.is_server_gone {
            self.drain.is_paused = true;
            self.server.session.pause(true);
        }
    }

    pub fn begin_drain(&mut self) {
        if self.reconnection.is_server_gone || self.drain.allowed.is_some() {
            return;
        }
        let xids = self.server.session.ready().iter().map(|call| call.message.xid().unwrap());
        self.drain.owed = xids.map(|xid| self.index_of(xid)).collect();
        self.drain.allowed = Some(self.drain.owed.len() + self.server.session.arrivals());
        self.server.session.drain(0);
    }

    pub fn check_start_in_drain(&mut self, index: usize) {
        assert!(!self.drain.is_paused, "call {index} starts before its connection's turn");
        self.drain.owed.retain(|&owed| owed != index);
        if let Some(allowed) = &mut self.drain.allowed {
            *allowed = allowed.checked_sub(1).expect("a call starts that came after the drain");
            self.reached.note(Path::StartedInDrain);
        }
    }

    pub fn advance_drain(&mut self) -> bool {
        if std::mem::take(&mut self.drain.is_paused) {
            self.server.session.pause(false);
            self.reached.note_if(self.server.session.status() == Status::Ready, Path::HadItsTurn);
            if let Some(wire) = &self.server.wire {
                wire.lock().ends[SERVER].woken = true;
            }
            return true;
        }
        if self.drain.allowed.is_none() || !self.server.session.is_idle(&self.server.link) {
            return false;
        }
        assert_eq!(self.handlers.running(), 0, "a drain does not wait for a handler");
        // A reply that is sent only after its timeout would hold the drain up for good.
        let is_awaited = |index: usize| self.calls[index].plan.answer != Answer::TooLate;
        if self.handlers.unreplied().any(is_awaited) || self.handlers.are_replying() {
            return false;
        }
        assert!(self.drain.owed.is_empty() || self.disturbed, "a drain drops a call that had come");
        if !self.disturbed && !self.has_lacked_memory() {
            self.drain.orderly.push(self.reconnection.generation);
        }
        self.server_event(|session, link| session.secure_replies(link));
        self.streams[SERVER].close();
        self.forget_server_connection();
        self.reached.note(Path::Drained);
        true
    }

    /// A call has failed with its connection.
    pub fn check_loss_in_drain(&mut self, index: usize) {
        let call = &self.calls[index];
        let was_answered = call.plan.answer != Answer::TooLate
            && call.ran_in.is_some_and(|ran_in| self.drain.orderly.contains(&ran_in))
            && call.ran_in == self.reconnection.generation.checked_sub(1);
        assert!(!was_answered, "a drain has lost the reply to call {index}");
    }
}

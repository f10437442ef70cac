//! A server that vanishes without a word, and a client that gives a silent connection up.

use super::coverage::Path;
use super::wire::SERVER;
use super::world::World;
use crate::proto::client::DEFAULT_SILENCE;
use crate::sys::Time;

#[derive(Default)]
pub struct Silence {
    /// Since when nothing has passed, not even the end of the stream.
    pub vanished: Option<Time>,
    /// When the client last read something, or connected.
    pub heard: Time,
    /// The client is being told of a timeout.
    pub is_timing_out: bool,
}

impl World {
    pub fn make_server_vanish(&mut self) {
        if self.reconnection.is_server_gone {
            return;
        }
        self.silence.vanished = Some(self.now);
        for wire in &self.wires {
            wire.lock().cut = true;
        }
        self.streams[SERVER].lose_unread();
        self.forget_server_connection();
    }

    /// Keep-alive probes find out in the end. False if there is nothing to find.
    pub fn probe_connection(&mut self) -> bool {
        self.silence.vanished.take().map(|_| self.streams[SERVER].abort(0)).is_some()
    }

    /// Whether a timeout may end the connection now.
    pub fn is_silent_for_long(&self) -> bool {
        self.silence.is_timing_out && self.now - self.silence.heard >= DEFAULT_SILENCE
    }

    /// Tells the session that a call has timed out.
    pub fn note_overdue(&mut self, index: usize) {
        let (call, session) = (&self.calls[index], &self.client.session);
        let (xid, generation) = (call.call.header.xid, self.reconnection.generation);
        let has_waited = self.now - call.timed_from.max(self.silence.heard) >= DEFAULT_SILENCE;
        let is_sent = !session.is_disconnected() && !session.calls.is_queued(xid);
        let must_give_up = self.scenario.heeds_silence
            && has_waited
            && is_sent
            && self.callers.unanswered == [index]
            && self.attempt.is_none();
        let mut earlier = self.callers.unanswered.iter().map(|&other| &self.calls[other]);
        let has_time =
            |xid| session.calls.deadline(xid) > Some(self.now) && !session.calls.is_queued(xid);
        let is_busy =
            earlier.any(|it| it.submitted_at < self.silence.heard && has_time(it.call.header.xid));
        self.silence.is_timing_out = self.scenario.heeds_silence;
        self.client_event(|session, link| session.note_overdue(link, xid));
        self.silence.is_timing_out = false;
        let has_given_up = self.reconnection.generation > generation;
        assert!(has_given_up || !must_give_up, "a silent connection is kept");
        assert!(!has_given_up || !is_busy, "an earlier call loses the time that it was given");
        self.reached.note_if(has_given_up, Path::SilenceEndedConnection);
    }
}

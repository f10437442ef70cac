//! The client program's routine for `rdmarpc_clnt_notify`, and the calls that it makes.

use super::coverage::Path;
use super::departure::Stage;
use super::world::World;
use crate::proto::client::{ConnectionEvent, Expect};

struct Routine {
    event: ConnectionEvent,
    /// That of the client's connection, when it began.
    generation: usize,
    calls_left: usize,
    /// The index of its latest call.
    call: Option<usize>,
}

#[derive(Default)]
pub struct Notifications {
    routine: Option<Routine>,
    /// What has happened that the program has yet to hear of, the oldest first.
    untold: Vec<ConnectionEvent>,
    /// The latest generation that the program has accepted. The first needs no preparation.
    accepted: usize,
    pub is_refusing: bool,
}

impl Notifications {
    /// `clnt_destroy`
    pub fn stop(&mut self) {
        (self.routine, self.untold) = Default::default();
    }
}

impl World {
    pub fn expect_notification(&mut self, event: ConnectionEvent) {
        self.notifications.untold.extend(self.scenario.notifies.then_some(event));
    }

    pub fn begin_notification(&mut self, event: ConnectionEvent) {
        let Notifications { routine, untold, .. } = &mut self.notifications;
        assert!(routine.is_none(), "the program is told of two events at once");
        if self.random.u8(..20) == 0 {
            self.reached.note(Path::NotificationRetried);
            return self.client.session.notification_failed();
        }
        assert!(untold.first() == Some(&event), "it is told of {event:?}, after {untold:?}");
        untold.remove(0);
        let most_calls = if event == ConnectionEvent::Reconnected { 3 } else { 1 };
        // The connection that it is to prepare may have ended already.
        let generation = self.reconnection.generation - untold.len();
        let calls_left = self.random.usize(..=most_calls);
        *routine = Some(Routine { event, generation, calls_left, call: None });
        self.reached.note_if(event == ConnectionEvent::Unreachable, Path::ToldOfFailedAttempt);
    }

    /// The program must have heard of all that has happened, and have returned.
    pub fn check_nothing_is_untold(&self) {
        let Notifications { routine, untold, .. } = &self.notifications;
        assert!(
            routine.is_none() && untold.is_empty(),
            "the program has yet to hear of {untold:?}"
        );
    }

    pub fn advance_notification(&mut self) -> bool {
        let Some(Routine { event, generation, calls_left, call }) = self.notifications.routine
        else {
            return false;
        };
        if call.is_some_and(|call| self.callers.is_under_way(call)) {
            return false;
        }
        if calls_left > 0 && self.callers.stage == Stage::Calling {
            let (index, mut plan) =
                (self.calls.len(), self.scenario.plan_inside_callback(&mut self.random));
            if self.random.u8(..6) == 0 {
                plan.expect = Expect::Nothing;
            }
            plan.notification = Some(generation);
            let begun = self.begin(plan);
            if begun {
                let (calls_left, call) = (calls_left - 1, Some(index));
                self.notifications.routine = Some(Routine { event, generation, calls_left, call });
            }
            return begun;
        }
        // The thread's end is noticed as a reply is.
        if !self.is_client_reading() {
            return false;
        }
        let accepts = self.random.u8(..8) > 0;
        let is_current =
            event == ConnectionEvent::Reconnected && generation == self.reconnection.generation;
        self.notifications.routine = None;
        self.notifications.is_refusing = is_current && !accepts;
        if is_current && accepts {
            self.notifications.accepted = generation;
        }
        self.reached.note_if(is_current && !accepts, Path::ConnectionRefused);
        self.reached.note_if(
            event == ConnectionEvent::Reconnected && !is_current,
            Path::LostWhilePreparing,
        );
        self.client_event(|session, link| session.notified(link, accepts));
        assert!(!self.notifications.is_refusing, "a connection that has been refused is kept");
        true
    }

    /// A call is about to run, on the client's latest connection.
    pub fn check_preparation(&mut self, index: usize) {
        let generation = self.reconnection.generation;
        match self.calls[index].plan.notification {
            Some(meant) => {
                assert_eq!(meant, generation, "call {index} prepares another connection");
                let others = self.callers.unanswered.iter().any(|&other| other < index);
                self.reached.note_if(others, Path::WentFirst);
            }
            None if self.scenario.notifies => {
                let is_prepared = self.notifications.accepted == generation;
                assert!(is_prepared, "call {index} runs before its connection has been prepared");
            }
            None => {}
        }
    }
}

//! Waiting for one-way calls to leave: before each returns, and before the client closes.

use super::coverage::Path;
use super::wire::CLIENT;
use super::world::World;
use crate::proto::client::{ClientSession, Expect};
use crate::sys::Time;
use std::time::Duration;

/// A link that takes no one-way call within this time is given up.
pub const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Calling,
    /// Until the link must have taken the one-way calls.
    Closing(Time),
    Left,
    /// It reads whatever still comes, so that everything should come back.
    Draining,
}

impl World {
    pub fn is_link_behind(&self, expect: Expect) -> bool {
        let (session, link) = (&self.client.session, &self.client.link);
        link.is_some() && !session.has_handed_over(link, expect == Expect::Batched)
    }

    pub fn has_departed(&self, index: usize) -> bool {
        let call = &self.calls[index];
        let is_held = call.plan.notification.is_none() && self.client.session.holds_one_way();
        !self.is_link_behind(call.call.expect)
            && !is_held
            && !self.client.session.has_queued_one_way()
            && self.streams[CLIENT].backlog() == 0
    }

    pub fn give_up_handover(&mut self) {
        self.reached.note(Path::HandoverTimedOut);
        self.client_event(|session, link| session.fail_over(link, "one-way calls are not taken"));
    }

    /// `clnt_destroy`, once the calls are over.
    pub fn close(&mut self) -> bool {
        match self.callers.stage {
            Stage::Calling
                if self.callers.are_idle() && !self.callback_handlers.is_about_to_call() =>
            {
                self.callers.stage = Stage::Closing(self.now + HANDOVER_TIMEOUT);
            }
            Stage::Closing(deadline) if self.is_link_behind(Expect::Nothing) => {
                if self.now < deadline {
                    return false;
                }
                self.give_up_handover();
            }
            Stage::Closing(_) if self.scenario.leaves_at_once => {
                self.reached.note(Path::LeftAtOnce);
                self.streams[CLIENT].close();
                let session = ClientSession::new(None, self.scenario.terms);
                (self.client.session, self.client.link, self.attempt) = (session, None, None);
                (self.callback_handlers, self.reconnection.is_attempting) = Default::default();
                self.notifications.stop();
                self.callers.stage = Stage::Left;
            }
            Stage::Closing(_) => {
                self.streams[CLIENT].flush();
                self.callers.stage = Stage::Draining;
            }
            _ => return false,
        }
        true
    }
}

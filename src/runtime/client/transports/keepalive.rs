//! What a client writes on the stream while its calls take a link.

use super::Transports;
use crate::direct::Protection;
use crate::proto::Record;
use crate::runtime::KEEPALIVE_INTERVAL;
use crate::sys::Time;
use crate::wire::control::{ControlCall, Notice};
use std::time::Duration;

/// How long a call waits before the stream tells of it, if the server has an event loop of its own.
const OWN_LOOP_PATIENCE: Duration = Duration::from_micros(1500);

/// A time in which calls have had no answer.
#[derive(Default)]
pub(super) struct Unanswered {
    /// That of the last answer before it.
    after: Option<Time>,
    /// When the stream is to tell of them, unless it has.
    due: Option<Time>,
}

impl Transports {
    /// Must come before each call, and after each message from the link.
    #[inline]
    pub fn keep_alive(&mut self) {
        let now = self.session.calls.now;
        if self.next_keepalive <= now && self.link.is_some() {
            self.send_keepalive();
        }
    }

    /// A link raises no SIGIO, so a server that has come to wait for that sleeps through its calls. A keepalive
    /// wakes it, and it then gives the link up. Returns when to ask again.
    pub(super) fn announce_unanswered(&mut self) -> Option<Time> {
        let (session, link) = (&self.session, self.link.as_ref()?);
        let stream = self.stream.as_deref_mut()?;
        let (unanswered, now) = (&mut stream.unanswered, session.calls.now);
        if !session.calls.any_unanswered() || !link.may_have_unread_sends() {
            return None;
        }
        let patience = if session.upgrade.server_has_own_loop {
            OWN_LOOP_PATIENCE
        } else {
            KEEPALIVE_INTERVAL
        };
        if unanswered.after.replace(session.last_answer) != Some(session.last_answer) {
            unanswered.due = Some(now + patience);
        }
        // A server that is writing a reply is awake, and may exit without reading any more.
        if !stream.inbox.is_in_record() && unanswered.due.take_if(|due| *due <= now).is_some() {
            self.send_keepalive();
            return None;
        }
        unanswered.due.filter(|due| *due > now)
    }

    /// Also ends the link if the connection may have been given protection since it was made.
    #[cold]
    fn send_keepalive(&mut self) {
        self.next_keepalive = self.session.calls.now + KEEPALIVE_INTERVAL;
        let Some(stream) = &self.stream else { return };
        let (fd, earlier) = (stream.outbox.fd(), stream.protection);
        if self.backlog() == 0 {
            self.send(Record::control(ControlCall::KeepAlive.write(Notice::XID)));
        }
        if earlier.is_some_and(|earlier| Protection::of(fd).differs_from(&earlier)) {
            self.session.fail_over(&mut self.link, "the connection's path has changed");
        }
        self.perform();
    }
}

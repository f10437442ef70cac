//! The usual call: a plain one from the link, which can start at once, with nothing rare going on.
//!
//! It is accepted and answered as any call is. But one question stands for all the conditions on its way,
//! and it is handed to the thread that has polled, not queued.

use super::{PlainCall, ServerSession};
use crate::message::Message;
use crate::proto::LinkSlot;

pub enum Polled {
    /// After these two, the session is still steady.
    Nothing,
    /// It is to be [started](ServerSession::start_steadily) or [kept](ServerSession::keep_ready).
    Call(Message, PlainCall),
    /// The link has brought something else, which has made progress or not.
    Other(bool),
}

impl ServerSession {
    /// Whether only a handler that is running could keep such a call from starting. A reply that is simply
    /// [sent](super::Replied::Sent) leaves that so, as does the return of a handler.
    pub fn is_steady(&self) -> bool {
        self.responder.as_ref().is_some_and(|(responder, _)| responder.takes_calls_at_once())
            && self.awaits_calls()
            && !self.is_blocked
            && !self.is_draining()
            && !self.holds_notice
            && !self.must_tell_of_workers()
            && self.callbacks.is_none()
            && self.actions.is_empty()
    }

    /// Polls the link until there is something, or it is `time_to_stop`. The session must be steady.
    #[inline(always)]
    pub fn poll_for_call(
        &mut self,
        link: &mut LinkSlot,
        mut time_to_stop: impl FnMut() -> bool,
    ) -> Polled {
        let (Some((responder, id)), Some(open)) = (&mut self.responder, link.as_deref_mut()) else {
            unreachable!("a steady session has a link");
        };
        let mut send = match open.receive_within(|_| time_to_stop()) {
            Ok(Some(send)) => send,
            Ok(None) => {
                responder.confirm(open);
                return Polled::Nothing;
            }
            failed => return Polled::Other(self.take_other(link, failed)),
        };
        match responder.take_plain(open, &mut send) {
            Some(xid) => Polled::Call(send, PlainCall::new(*id, xid)),
            None => Polled::Other(self.take_other(link, Ok(Some(send)))),
        }
    }

    /// Starts such a call of `len` bytes, for which there must be a [thread](Self::has_thread). False does
    /// nothing.
    #[inline(always)]
    pub fn start_steadily(&mut self, len: usize) -> bool {
        if len <= self.max_call {
            self.count_start();
        }
        len <= self.max_call
    }
}

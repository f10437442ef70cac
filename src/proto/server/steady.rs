//! The usual call: a plain one from the link, which can start at once, with nothing rare going on.
//!
//! It is accepted and answered as any call is. But one question stands for all the conditions on its way,
//! and it is handed to the thread that has polled, not queued.

use super::{PlainCall, ServerSession};
use crate::message::Message;
use crate::proto::LinkSlot;
use crate::sys::{Burst, cold_path};
use std::io;

pub enum Polled {
    /// After these two, the session is still steady.
    Nothing,
    /// It is to be [started](ServerSession::start_steadily) or [kept](ServerSession::keep_ready).
    Call(Message, PlainCall),
    /// The link has brought something else, which is to be [taken](ServerSession::take_other).
    Other(io::Result<Message>),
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

    /// Polls the link until there is something, or the `burst` is over. The session must be steady.
    #[inline(always)]
    pub fn poll_for_call(&mut self, link: &mut LinkSlot, burst: Burst) -> Polled {
        let (Some((responder, id)), Some(open)) = (&mut self.responder, link.as_deref_mut()) else {
            unreachable!("a steady session has a link");
        };
        let mut send = match open.receive_within(burst) {
            Ok(Some(send)) => send,
            Ok(None) => {
                responder.confirm(open);
                return Polled::Nothing;
            }
            Err(error) => {
                cold_path();
                return Polled::Other(Err(error));
            }
        };
        match responder.take_plain(open, &mut send) {
            Some(xid) => Polled::Call(send, PlainCall::new(*id, xid)),
            None => {
                cold_path();
                Polled::Other(Ok(send))
            }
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

    /// A handler has returned. The session must be steady.
    #[inline(always)]
    pub fn finish_steadily(&mut self) {
        self.running = self.running.saturating_sub(1);
    }
}

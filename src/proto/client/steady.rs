//! The usual call: the only one of its connection, on a link, with nothing rare going on.
//!
//! It has a slot and takes the steps that any call does. But one question stands for all the conditions on
//! its way, and its reply is handed to its caller, not filed.

use super::{Call, ClientSession, Fence, Location, SlotIndex};
use crate::message::Message;
use crate::proto::LinkSlot;
use std::io;

pub enum Exchanged {
    /// The call has ended, and the session is steady again.
    Reply(Message),
    /// The link has brought something else, and may bring more.
    Progress(SlotIndex),
    Nothing(SlotIndex),
}

impl ClientSession {
    /// Whether a synchronous call would simply take the link.
    pub fn is_steady(&mut self, link: &mut LinkSlot) -> bool {
        let (Some((requester, _)), Some(link)) = (&mut self.requester, link.as_deref_mut()) else {
            return false;
        };
        self.calls.slots.used() == 0
            && self.failure.is_none()
            && self.fence == Fence::Clear
            && self.callbacks.is_none()
            && self.reconnection.is_none()
            && self.actions.is_empty()
            && !self.overlap.is_overdue()
            && requester.has_room(link)
    }

    /// Submits a synchronous call that expects a reply, and polls for that until it is `time_to_stop`. The
    /// session must be steady.
    #[inline(always)]
    pub fn exchange(
        &mut self,
        link: &mut LinkSlot,
        call: &Call,
        message: Message,
        mut time_to_stop: impl FnMut() -> bool,
    ) -> Exchanged {
        let (Some((requester, _)), Some(open)) = (&mut self.requester, link.as_deref_mut()) else {
            unreachable!("a steady session has a link");
        };
        assert!(!call.is_one_way() && !call.asynchronous);
        let (index, slot) = self.calls.open_new(call, message, Location::OnLink);
        let expected = self.estimates.get(&call.header.procedure, false);
        let sent = requester.submit(open, (index, slot), call, expected);
        if let Err(error) = sent {
            return self.go_on(link, index, Err(error));
        }
        let mut reply = match open.receive_within(|_| time_to_stop()) {
            Ok(Some(send)) => send,
            other => return self.go_on(link, index, other),
        };
        if !requester.take_lone(slot, &mut reply) {
            return self.go_on(link, index, Ok(Some(reply)));
        }
        self.calls.close_lone(index);
        self.estimates.learn(&call.header.procedure, reply.len());
        self.last_answer = self.calls.now;
        Exchanged::Reply(reply)
    }

    #[cold]
    fn go_on(
        &mut self,
        link: &mut LinkSlot,
        index: SlotIndex,
        received: io::Result<Option<Message>>,
    ) -> Exchanged {
        if self.take_received(link, received) {
            Exchanged::Progress(index)
        } else {
            Exchanged::Nothing(index)
        }
    }
}

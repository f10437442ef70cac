//! The usual call: the only one of its connection, on a link, with nothing rare going on.
//!
//! One question stands for all the conditions on its way. Nobody can look at the session during the first few
//! polls, so the call is entered in its slot only if those have not brought the reply.

use super::{Call, ClientSession, Fence, Location, SlotIndex};
use crate::fabric::Serial;
use crate::message::Message;
use crate::proto::LinkSlot;
use crate::sys::Burst;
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

    /// Submits a synchronous call that expects a reply, and polls for that within the `burst`. The
    /// session must be steady.
    #[inline(always)]
    pub fn exchange(
        &mut self,
        link: &mut LinkSlot,
        call: &Call,
        message: Message,
        burst: Burst,
    ) -> Exchanged {
        let (Some((requester, _)), Some(open)) = (&mut self.requester, link.as_deref_mut()) else {
            unreachable!("a steady session has a link");
        };
        debug_assert!(!call.is_one_way() && !call.asynchronous);
        let (xid, expected) = (call.header.xid, self.estimates.get(&call.header.procedure, false));
        let serial = match requester.send_if_plain(open, xid, &message, expected, false) {
            Some(Ok(serial)) => serial,
            Some(Err(error)) => {
                return self.enter(link, call, message, Serial::default(), Err(error));
            }
            None => return self.exchange_with_chunks(link, call, message, burst),
        };
        let mut reply = match open.receive_within(burst) {
            Ok(Some(send)) => send,
            other => return self.enter(link, call, message, serial, other),
        };
        if !requester.take_lone(xid, &mut reply) {
            return self.enter(link, call, message, serial, Ok(Some(reply)));
        }
        message.recycle();
        self.estimates.learn(&call.header.procedure, reply.len());
        self.last_answer = self.calls.now;
        Exchanged::Reply(reply)
    }

    /// For a call that has left as the Send `serial`, and whose reply is not what has been `received`.
    #[cold]
    fn enter(
        &mut self,
        link: &mut LinkSlot,
        call: &Call,
        message: Message,
        serial: Serial,
        received: io::Result<Option<Message>>,
    ) -> Exchanged {
        let (requester, _) = self.requester.as_mut().expect("a steady session has a link");
        let (index, slot) = self.calls.open_new(call, message, Location::OnLink);
        requester.enter(index, slot, call);
        slot.transfer.serial = serial;
        self.go_on(link, index, received)
    }

    #[inline(never)]
    fn exchange_with_chunks(
        &mut self,
        link: &mut LinkSlot,
        call: &Call,
        message: Message,
        burst: Burst,
    ) -> Exchanged {
        let (Some((requester, _)), Some(open)) = (&mut self.requester, link.as_deref_mut()) else {
            unreachable!("a steady session has a link");
        };
        let (index, slot) = self.calls.open_new(call, message, Location::OnLink);
        let expected = self.estimates.get(&call.header.procedure, false);
        let sent = requester.submit(open, (index, slot), call, expected);
        let received = sent.and_then(|()| open.receive_within(burst));
        self.go_on(link, index, received)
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

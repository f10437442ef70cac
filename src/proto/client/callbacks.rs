//! Calls from the server, which come by the link or the stream and wait for the program to run them.

use super::callback_queue::{CallbackQueue, Service};
use super::{Action, ClientSession, HandleId};
use crate::message::Message;
use crate::proto::rpcrdma::ReverseResponder;
use crate::proto::{LinkSlot, Record};
use crate::wire::control::{ControlCall, LinkId, Notice};
use crate::wire::rpc::{self, Xid};

/// Beyond this many calls that wait, or bytes of them, more are answered with `SYSTEM_ERR`. The
/// stream cannot be left unread, since replies come by it too.
const MAX_WAITING: (usize, usize) = (1 << 16, 64 << 20);
const SYSTEM_ERR: u32 = 5;

#[derive(Default)]
pub struct Callbacks {
    waiting: CallbackQueue,
    /// What the last link that has ended had accepted and answered.
    ended: Option<(LinkId, Box<ReverseResponder>)>,
}

impl Callbacks {
    /// For another connection, or another process.
    pub fn anew(&self) -> Self {
        Self { waiting: self.waiting.anew(), ended: None }
    }
}

impl ClientSession {
    /// A callback may make calls while the one that caused it is still out, so calls overlap.
    pub fn accept_callbacks(&mut self, link: &mut LinkSlot) {
        self.callbacks.get_or_insert_default();
        self.overlap.requested = true;
        self.attend_to_reverse(link);
    }

    /// Says whether a handle runs the calls of `service`, once they are accepted.
    pub fn set_served(&mut self, handle: HandleId, service: Service, is_served: bool) {
        if let Some(callbacks) = &mut self.callbacks {
            callbacks.waiting.set_served(handle, service, is_served);
        }
    }

    /// Other handles refuse its calls from now on.
    pub fn stop_serving(&mut self, handle: HandleId) {
        if let Some(callbacks) = &mut self.callbacks {
            callbacks.waiting.forget(handle);
            self.actions.push_back(Action::CalledBack);
        }
    }

    /// `None` unless they are accepted.
    #[inline]
    pub fn callbacks_waiting(&self) -> Option<usize> {
        self.callbacks.as_ref().map(|callbacks| callbacks.waiting.len())
    }

    pub fn has_callback_for(&self, handle: HandleId) -> bool {
        self.callbacks.as_ref().is_some_and(|callbacks| callbacks.waiting.has_call_for(handle))
    }

    pub fn next_callback(&mut self, handle: HandleId) -> Option<Message> {
        self.callbacks.as_mut()?.waiting.pop(handle)
    }

    /// Has the link take calls if it does not yet, and queues those that it has brought.
    #[inline(never)]
    pub(super) fn attend_to_reverse(&mut self, link: &mut LinkSlot) {
        let (Some(_), Some((requester, id)), Some(open)) =
            (&self.callbacks, &mut self.requester, link.as_deref_mut())
        else {
            return;
        };
        if let Some(reverse) = &mut requester.reverse {
            for call in std::mem::take(&mut reverse.arrived) {
                self.queue_callback(link, call);
            }
        } else if requester.open_reverse(open) && self.overlap.server_is_rdmarpc() {
            let request = ControlCall::Callbacks(*id).write(Notice::XID);
            self.actions.push_back(Action::Send(Record::control(request)));
        }
    }

    pub(super) fn end_reverse(&mut self, id: LinkId, mut reverse: Box<ReverseResponder>) {
        for call in std::mem::take(&mut reverse.arrived) {
            self.queue_callback(&mut None, call);
        }
        self.callbacks.get_or_insert_default().ended = Some((id, reverse));
    }

    fn queue_callback(&mut self, link: &mut LinkSlot, call: Message) {
        let callbacks = self.callbacks.get_or_insert_default();
        if callbacks.waiting.len() >= MAX_WAITING.0 || callbacks.waiting.bytes() >= MAX_WAITING.1 {
            let xid = call.xid().unwrap_or_default();
            let refusal = Message::copy_of(rpc::accepted(xid, SYSTEM_ERR).bytes());
            let has_room = self.stream_has_room();
            self.answer_callback(link, xid, refusal.ok().filter(|_| has_room));
            return;
        }
        callbacks.waiting.push(call);
        self.actions.push_back(Action::CalledBack);
    }

    /// Handles a record that is no reply.
    #[cold]
    pub(super) fn take_streamed_callback(&mut self, link: &mut LinkSlot, mut record: Message) {
        if self.callbacks.is_none() || record.word(4) != Some(rpc::CALL) {
            return;
        }
        match ControlCall::read(record.head()) {
            Some((xid, ControlCall::Resend { link: id, number, .. }, len)) => {
                if self.requester.as_ref().is_some_and(|(_, live)| *live == id) {
                    self.fail_over(link, "the server has given the link up");
                }
                let Some(reverse) = self.reverse_of(id) else { return };
                if !reverse.accept(number) {
                    let reply = reverse.take_reply(number);
                    self.answer_callback(&mut None, xid, reply);
                    return;
                }
                record.skip(len);
            }
            Some((_, ControlCall::Duplicate { link: id, number }, len)) => {
                if !self.reverse_of(id).is_some_and(|reverse| reverse.accept(number)) {
                    return;
                }
                record.skip(len);
            }
            Some((xid, ControlCall::Fence, _)) => {
                let reply = Message::copy_of(rpc::accepted(xid, 0).bytes());
                self.answer_callback(&mut None, xid, reply.ok().filter(|_| self.stream_has_room()));
                return;
            }
            _ => {}
        }
        self.queue_callback(link, record);
    }

    /// `None` for a link that another process had, of which it cannot be known whether a call has run.
    fn reverse_of(&mut self, id: LinkId) -> Option<&mut ReverseResponder> {
        match (&mut self.requester, &mut self.callbacks.as_mut()?.ended) {
            (Some((requester, live)), _) if *live == id => requester.reverse.as_deref_mut(),
            (_, Some((ended, reverse))) if *ended == id => Some(reverse),
            _ => None,
        }
    }

    /// Sends a callback's reply, or notes that its handler has returned. False if there is no way for it.
    pub fn answer_callback(
        &mut self,
        link: &mut LinkSlot,
        xid: Xid,
        mut reply: Option<Message>,
    ) -> bool {
        if self.has_failed() || self.is_disconnected() {
            return false;
        }
        if let (Some((requester, _)), Some(link)) = (&mut self.requester, link.as_deref_mut()) {
            reply = requester.answer(link, xid, reply);
        }
        let Some(reply) = reply else { return true };
        self.backlog = self.backlog.map(|backlog| backlog + reply.len());
        self.actions.extend(self.backlog.map(|_| Action::Send(Record::of(reply))));
        self.backlog.is_some()
    }
}

//! Calls to the client: which way each takes, in what order, and what becomes of them when the link
//! fails.

use super::{Action, ServerSession};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::message::Message;
use crate::proto::client::Outcome;
use crate::proto::rpcrdma::{Answer, ReverseRequester};
use crate::proto::{LinkSlot, Record};
use crate::wire::control::{ControlCall, FENCE_XID, LinkId};
use crate::wire::rpc::Xid;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::io;

/// While this many bytes wait for a client to take them, further calls fail.
const MAX_UNSENT: usize = 16 << 20;

/// Keeps calls on the link from overtaking earlier ones on the stream.
#[derive(Clone, Copy, Default, PartialEq)]
enum Fence {
    #[default]
    Clear,
    /// Calls take the stream until the last one there has been answered.
    Behind(Xid),
}

#[derive(Default)]
pub struct Callbacks {
    /// By their numbers, which count the calls that have been `made`.
    queue: BTreeMap<u64, (Xid, Message)>,
    made: u64,
    queued_bytes: usize,
    /// The calls up to this number count as sent, and so wait for no credit.
    sent: u64,
    fence: Fence,
    /// A `FENCE` has yet to be answered.
    is_fence_out: bool,
    /// With their numbers.
    awaited: FxHashMap<Xid, u64>,
    outcomes: Vec<(Xid, Outcome)>,
}

impl Callbacks {
    pub fn are_awaited(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// All that are queued are to leave.
    pub fn count_as_sent(&mut self) {
        self.sent = self.made;
    }

    fn pop(&mut self) -> Option<(Xid, Message)> {
        self.remove(*self.queue.first_key_value()?.0)
    }

    fn remove(&mut self, number: u64) -> Option<(Xid, Message)> {
        self.queue.remove(&number).inspect(|(_, message)| self.queued_bytes -= message.len())
    }
}

impl ServerSession {
    /// Sends a call to the client, or queues it.
    pub fn call_back(
        &mut self,
        link: &mut LinkSlot,
        xid: Xid,
        message: Message,
        one_way: bool,
    ) -> Result<(), RpcError> {
        let refusal = |errno, cause: &str| Err(RpcError::with(RPC_CANTSEND, errno).because(cause));
        let unsent =
            self.callbacks.get_or_insert_default().queued_bytes + self.backlog.unwrap_or(0);
        if !self.is_open() {
            return refusal(libc::ENOTCONN, "the client's connection has ended");
        } else if unsent > MAX_UNSENT {
            return refusal(libc::ENOBUFS, "the client is not taking its callbacks");
        } else if self.backlog.is_none() && !self.can_call_on_link(link, message.len()) {
            return refusal(libc::EMSGSIZE, "a callback to a standard client must fit in one Send");
        }
        let callbacks = self.callbacks.get_or_insert_default();
        callbacks.made += 1;
        if one_way {
            callbacks.count_as_sent();
        } else {
            callbacks.awaited.insert(xid, callbacks.made);
        }
        callbacks.queued_bytes += message.len();
        callbacks.queue.insert(callbacks.made, (xid, message.compacted()));
        self.advance_callbacks(link);
        Ok(())
    }

    /// Nobody waits for the call any more. If its caller `was_patient`, it counts as sent and must still leave.
    pub fn abandon_callback(&mut self, link: &mut LinkSlot, xid: Xid, was_patient: bool) {
        let Some(callbacks) = &mut self.callbacks else { return };
        match callbacks.awaited.remove(&xid) {
            Some(number) if was_patient => callbacks.sent = callbacks.sent.max(number),
            Some(number) => _ = callbacks.remove(number),
            None => {}
        }
        self.advance_callbacks(link);
    }

    #[cfg(test)]
    pub fn is_callback_queued(&self, xid: Xid) -> bool {
        self.callbacks.iter().flat_map(|it| it.queue.values()).any(|(queued, _)| *queued == xid)
    }

    pub fn has_outcomes(&self) -> bool {
        self.callbacks.as_ref().is_some_and(|callbacks| !callbacks.outcomes.is_empty())
    }

    pub fn take_outcomes(&mut self) -> Vec<(Xid, Outcome)> {
        self.callbacks.as_mut().map(|it| std::mem::take(&mut it.outcomes)).unwrap_or_default()
    }

    fn can_call_on_link(&mut self, link: &mut LinkSlot, len: usize) -> bool {
        let both = self.callback_link.and_then(|id| self.responder_of(link, id));
        both.is_some_and(|(responder, link)| responder.can_call(link, len))
    }

    fn reverse(&mut self) -> Option<&mut ReverseRequester> {
        self.responder.as_mut()?.0.reverse.as_deref_mut()
    }

    /// Files the link's answers, and sends the calls that can go.
    #[inline(never)]
    pub(super) fn advance_callbacks(&mut self, link: &mut LinkSlot) {
        let answers = self.reverse().map(|reverse| std::mem::take(&mut reverse.answers));
        self.take_answers(answers.unwrap_or_default());
        while let Some(callbacks) = &self.callbacks
            && let Some((&number, (_, message))) = callbacks.queue.first_key_value()
        {
            let (len, may_wait) =
                (message.len(), number > callbacks.sent || self.backlog.is_none());
            let fits_link = callbacks.fence == Fence::Clear && self.can_call_on_link(link, len);
            let on_link = fits_link && self.reverse().is_some_and(|reverse| reverse.has_credit());
            if !on_link && (fits_link && may_wait || self.duplicate_unanswered().is_err()) {
                break;
            }
            let Some((xid, message)) = self.callbacks.as_mut().and_then(|it| it.pop()) else {
                break;
            };
            match self.reverse().zip(link.as_deref_mut()).filter(|_| on_link) {
                Some((reverse, link)) => reverse.call(link, xid, message),
                None => self.call_on_stream(xid, Record::of(message)),
            }
        }
        self.ask_for_fence(link);
    }

    /// Keeps a call on the stream from overtaking those on the link.
    fn duplicate_unanswered(&mut self) -> io::Result<()> {
        let Some((responder, id)) = &mut self.responder else { return Ok(()) };
        let (link, copies) = (*id, responder.reverse.as_mut().map(|reverse| reverse.duplicate()));
        for (number, xid, message) in copies.transpose()?.unwrap_or_default() {
            let prefix = ControlCall::Duplicate { link, number }.write(xid);
            self.call_on_stream(xid, Record { prefix, ..Record::of(message) });
        }
        Ok(())
    }

    /// Lets calls return to the link, though the last one on the stream may never be answered.
    fn ask_for_fence(&mut self, link: &mut LinkSlot) {
        if let Some(Callbacks { fence: Fence::Behind(last), is_fence_out: false, awaited, .. }) =
            self.callbacks.as_deref()
            && !awaited.contains_key(last)
            && self.can_call_on_link(link, 0)
        {
            self.callbacks.get_or_insert_default().is_fence_out = true;
            self.call_on_stream(FENCE_XID, Record::control(ControlCall::Fence.write(FENCE_XID)));
        }
    }

    fn call_on_stream(&mut self, xid: Xid, record: Record) {
        self.callbacks.get_or_insert_default().fence = Fence::Behind(xid);
        self.send(record);
    }

    fn take_answers(&mut self, answers: Vec<(Xid, Answer)>) {
        for (xid, answer) in answers {
            match answer {
                Answer::Reply(reply) => self.conclude(xid, Ok(reply)),
                Answer::Taken => {}
                Answer::Refused => {
                    let error = RpcError::with(RPC_CANTRECV, libc::EMSGSIZE);
                    self.conclude(
                        xid,
                        Err(error.because("the client has answered RDMA_ERROR").into()),
                    )
                }
            }
        }
    }

    fn conclude(&mut self, xid: Xid, outcome: Outcome) {
        let callbacks = self.callbacks.get_or_insert_default();
        if callbacks.awaited.remove(&xid).is_some() {
            callbacks.outcomes.push((xid, outcome));
            self.actions.push_back(Action::Answered);
        }
    }

    /// A reply has come by the stream.
    pub(super) fn take_callback_reply(&mut self, link: &mut LinkSlot, reply: Message) {
        let (xid, callbacks) =
            (reply.xid().unwrap_or_default(), self.callbacks.get_or_insert_default());
        if callbacks.fence == Fence::Behind(xid) {
            callbacks.fence = Fence::Clear;
        }
        callbacks.is_fence_out &= xid != FENCE_XID;
        self.conclude(xid, Ok(reply));
        self.advance_callbacks(link);
    }

    /// The link `id` has ended. Each of its calls goes with its number, so that the client can leave
    /// out those that it has accepted.
    pub(super) fn resend_callbacks(&mut self, id: LinkId, reverse: ReverseRequester) {
        self.take_answers(reverse.answers);
        for (number, xid, message) in reverse.unanswered {
            let prefix = ControlCall::Resend { link: id, number, is_unread: false }.write(xid);
            self.call_on_stream(xid, Record { prefix, ..Record::of(message) });
        }
        self.advance_callbacks(&mut None);
    }

    /// No reply can come any more.
    pub(super) fn fail_callbacks(&mut self) {
        let Some(callbacks) = &mut self.callbacks else { return };
        (callbacks.queue, callbacks.queued_bytes) = Default::default();
        for xid in callbacks.awaited.clone().into_keys() {
            self.conclude(xid, Err(RpcError::with(RPC_CANTRECV, libc::ECONNRESET).into()));
        }
    }
}

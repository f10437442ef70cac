//! Calls to the client: which way each takes, in what order, and what becomes of them when the link
//! fails.

use super::{Action, ServerSession};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::message::Message;
use crate::proto::client::Outcome;
use crate::proto::rpcrdma::{Answer, ReverseRequester};
use crate::proto::{LinkSlot, Record};
use crate::wire::control::{ControlCall, LinkId};
use crate::wire::rpc::Xid;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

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
    fence: Fence,
    /// With their numbers.
    awaited: FxHashMap<Xid, u64>,
    outcomes: Vec<(Xid, Outcome)>,
}

impl Callbacks {
    pub fn are_awaited(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn are_queued(&self) -> bool {
        !self.queue.is_empty()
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
        callbacks.awaited.extend((!one_way).then_some((xid, callbacks.made)));
        callbacks.queued_bytes += message.len();
        callbacks.queue.insert(callbacks.made, (xid, message.compacted()));
        self.advance_callbacks(link);
        Ok(())
    }

    /// Nobody waits for the call any more. If its caller `was_patient`, it counts as sent and must still leave.
    pub fn abandon_callback(&mut self, xid: Xid, was_patient: bool) {
        let Some(callbacks) = &mut self.callbacks else { return };
        if let Some(number) = callbacks.awaited.remove(&xid).filter(|_| !was_patient) {
            callbacks.remove(number);
        }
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
            && let Some(len) = callbacks.queue.values().next().map(|(_, message)| message.len())
        {
            let on_link = callbacks.fence == Fence::Clear && self.can_call_on_link(link, len);
            let must_wait = |reverse: &mut ReverseRequester| match on_link {
                true => !reverse.has_credit(),
                false => !reverse.unanswered.is_empty(),
            };
            if self.reverse().is_some_and(must_wait) {
                return;
            }
            let Some((xid, message)) = self.callbacks.as_mut().and_then(|it| it.pop()) else {
                return;
            };
            match self.reverse().zip(link.as_deref_mut()).filter(|_| on_link) {
                Some((reverse, link)) => reverse.call(link, xid, message),
                None => self.call_on_stream(xid, Record::of(message)),
            }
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

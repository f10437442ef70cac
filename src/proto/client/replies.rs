//! What the link and the stream bring a client: replies, notices and answers.

use super::{ClientSession, Fence, Location, Outcome, PendingCalls, SlotIndex};
use crate::abi::RPC_CANTRECV;
use crate::abi::error::RpcError;
use crate::message::Message;
use crate::proto::{LinkSlot, rpcrdma};
use crate::wire::control::{self, Notice};
use crate::wire::rpc::{REPLY, Xid};
use crate::wire::upgrade::{Answer, Unable};
use std::io;

impl ClientSession {
    /// Handles the link's next message; false if there is none.
    #[inline(always)]
    pub fn poll_link(&mut self, link: &mut LinkSlot) -> bool {
        let Some(open) = link.as_deref_mut().filter(|_| self.requester.is_some()) else {
            return false;
        };
        match open.receive() {
            Ok(None) => false,
            received => self.take_received(link, received),
        }
    }

    #[inline(always)]
    pub(super) fn take_received(
        &mut self,
        link: &mut LinkSlot,
        received: io::Result<Option<Message>>,
    ) -> bool {
        match (received, &mut self.requester) {
            (Ok(Some(mut send)), Some((requester, _))) => {
                match requester.take_plain(&mut self.calls.slots, &mut send) {
                    Some(index) => self.calls.answer_with(index, send),
                    None if self.take_send(link, send) => {}
                    None => return true,
                }
            }
            (Ok(_), _) => return false,
            (Err(error), _) => {
                self.link_failed(link, error);
                return true;
            }
        }
        self.last_answer = self.calls.now;
        if self.callbacks.is_some() {
            self.attend_to_reverse(link);
        }
        self.send_queued(link);
        true
    }

    /// False if the link has failed.
    #[inline(never)]
    fn take_send(&mut self, link: &mut LinkSlot, send: Message) -> bool {
        let (Some((requester, _)), Some(open)) = (&mut self.requester, link.as_deref_mut()) else {
            return false;
        };
        let taken = requester.take(open, &mut self.calls.slots, send);
        let filed = taken.map(|ended| file(&mut self.calls, ended));
        filed.map_err(|error| self.link_failed(link, error)).is_ok()
    }

    #[cold]
    pub(super) fn link_failed(&mut self, link: &mut LinkSlot, error: io::Error) {
        self.fail_over(link, &error.to_string());
    }

    /// Handles a record from the stream.
    pub fn take_record(&mut self, link: &mut LinkSlot, record: Message) {
        self.last_read = self.calls.now;
        let Some(xid) = record.xid().filter(|_| record.word(4) == Some(REPLY)) else {
            return self.take_streamed_callback(link, record);
        };
        if xid == control::UPGRADE_XID && self.upgrade.awaits_answer() {
            let answer = Answer::read(&record.to_vec());
            self.overlap.hear(answer.as_ref().map(|answer| answer.workers).map_err(|it| *it));
            self.upgrade.server_has_own_loop = answer.as_ref().is_ok_and(|it| it.has_own_loop);
            self.upgrade.take_answer(answer, self.calls.now, &mut self.actions);
            return self.note_upgrade_step(link);
        }
        match Notice::read(record.head()) {
            Some(Notice::Workers(workers)) => return self.overlap.hear(Ok(workers)),
            Some(Notice::OtherVersion(version)) => {
                return self.overlap.hear(Err(Unable::OtherVersion(version)));
            }
            Some(Notice::Credits(granted)) => {
                if let Some((it, _)) = &mut self.requester {
                    it.raise_credits(granted);
                }
                return self.send_queued(link);
            }
            Some(Notice::LinkEnded(ended)) => {
                if self.requester.as_ref().is_some_and(|(_, id)| *id == ended) {
                    self.fail_over(link, "the server has given the link up");
                }
                return;
            }
            Some(Notice::Lost(xid)) => {
                let cause = "the server has restarted, and the call may have run";
                let error = RpcError::with(RPC_CANTRECV, libc::ECONNRESET).because(cause);
                return self.take_outcome(link, xid, Err(error.into()));
            }
            None => {}
        }
        self.take_outcome(link, xid, Ok(record));
    }

    /// The stream has brought the end of a call.
    #[inline(always)]
    fn take_outcome(&mut self, link: &mut LinkSlot, xid: Xid, outcome: Outcome) {
        if let (Some((requester, _)), Some(link)) = (&mut self.requester, link.as_deref_mut())
            && let Some(index) = self.calls.slots.find(xid)
            && self.calls.slots[index].location() == Some(Location::OnLink)
        {
            requester.settle(link, &mut self.calls.slots[index]);
        }
        self.overlap.note_reply(xid);
        self.calls.deliver(xid, outcome);
        if self.fence == Fence::Behind(xid) {
            self.fence = Fence::Unsure;
        } else if self.fence == Fence::Raised && xid == control::FENCE_XID {
            self.fence = Fence::Clear;
        }
        self.send_queued(link);
    }
}

/// Files what a link says of a call, if it is done with one.
pub(super) fn file(calls: &mut PendingCalls, ended: Option<(SlotIndex, rpcrdma::Outcome)>) {
    match ended {
        None => {}
        Some((index, rpcrdma::Outcome::Reply(reply))) => calls.answer(index, Ok(reply)),
        Some((index, rpcrdma::Outcome::Refused(cause))) => calls
            .answer(index, Err(RpcError::with(RPC_CANTRECV, libc::EMSGSIZE).because(cause).into())),
        Some((index, rpcrdma::Outcome::Taken)) => {
            calls.relocate(index, Location::Taken);
            calls.slots.release(index);
        }
    }
}

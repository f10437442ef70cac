//! Telling the server that calls overlap.

use super::{Action, Call, ClientSession, Expect, Location, SlotIndex};
use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use crate::message::Message;
use crate::proto::{LinkSlot, Pace, Record};
use crate::wire::control::{self, ControlCall};
use crate::wire::rpc::{CallHeader, Procedure};

impl ClientSession {
    #[inline(always)]
    pub(super) fn announce_overlap(&mut self, link: &mut LinkSlot) {
        if self.overlap.must_announce(self.calls.any_unanswered()) {
            self.send_overlap(link);
        }
    }

    #[inline(never)]
    pub(super) fn remind_of_overlap(&mut self, beside: bool) {
        if self.overlap.needs_reminder(beside, self.calls.now) {
            self.write_overlap(Pace::Held);
        }
    }

    pub(super) fn write_overlap(&mut self, pace: Pace) {
        self.overlap.note_reminder(self.calls.now);
        let overlap = Record::control(ControlCall::Overlap.write(control::OVERLAP_XID));
        self.actions.push_back(Action::Send(Record { pace, ..overlap }));
    }

    /// As a one-way call, so that it keeps its place among the others on any way.
    #[cold]
    pub(super) fn send_overlap(&mut self, link: &mut LinkSlot) {
        // A notification would wait for it to leave.
        if self.is_holding_calls() && self.is_disconnected() {
            return self.overlap.renew(false);
        }
        if let Some(index) = self.open_overlap(link) {
            self.send_or_queue(link, &{ self.calls.slots[index].call }, index);
            if self.is_holding_calls() {
                self.send_queued(link);
            }
        }
    }

    /// Without the memory for it, the connection fails.
    pub(super) fn open_overlap(&mut self, link: &mut LinkSlot) -> Option<SlotIndex> {
        self.overlap.note_reminder(self.calls.now);
        let header = CallHeader { xid: control::OVERLAP_XID, procedure: Procedure::default() };
        let call = Call { goes_first: true, ..Call::new(header, Expect::Batched) };
        let message = Message::copy_of(ControlCall::Overlap.write(header.xid).bytes());
        let message = message.map_err(|error| self.fail(link, RpcError::io(RPC_CANTSEND, &error)));
        Some(self.calls.slots.open(&call, message.ok()?, Location::OnLink).0)
    }
}

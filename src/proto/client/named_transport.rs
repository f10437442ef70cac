//! Asynchronous calls that wait in the queue for the transport that the settings name.

use super::{ClientSession, Location, SlotIndex};
use crate::abi::error::RpcError;
use crate::abi::{ClntStat, RPC_CANTSEND};
use crate::proto::LinkSlot;

impl ClientSession {
    /// The error of a call that has not got that transport.
    pub fn lacks_transport(&self, status: ClntStat, errno: libc::c_int) -> RpcError {
        let (named, reason) =
            (self.upgrade.named.unwrap_or(self.upgrade.transport()), self.upgrade.reason());
        RpcError::with(status, errno).because(format!("RDMARPC_TRANSPORT={named}, but {reason}"))
    }

    /// The link has been made. The calls that waited for it may be older than our knowledge of the
    /// server, which must hear first that they overlap.
    pub(super) fn stop_awaiting_link(&mut self, link: &mut LinkSlot) {
        if self.awaits_link.take().is_some()
            && self.calls.unanswered() > 1
            && self.overlap.must_announce_first()
        {
            let Some(overlap) = self.open_overlap(link) else { return };
            let waiting = self.queue.take_all(&mut self.calls.slots);
            for index in [overlap].into_iter().chain(waiting) {
                self.queue.push(&mut self.calls.slots, index);
            }
        }
    }

    /// Must follow each step of an upgrade that may have been its last, and has made no link.
    pub(super) fn note_upgrade_step(&mut self, link: &mut LinkSlot) {
        let Some(made) = self.awaits_link.take_if(|_| !self.upgrade.is_under_way()) else { return };
        let error = self.lacks_transport(RPC_CANTSEND, libc::EPROTONOSUPPORT);
        for index in self.calls.in_order() {
            let slot = &self.calls.slots[index];
            if slot.number > made
                && slot.call.asynchronous
                && slot.location() == Some(Location::Queued)
            {
                self.refuse_queued(index, &error);
            }
        }
        self.send_queued(link);
    }

    /// Ends a call that has not been sent.
    pub(super) fn refuse_queued(&mut self, index: SlotIndex, error: &RpcError) {
        self.queue.remove(&mut self.calls.slots, index);
        match self.calls.slots[index].call.is_one_way() {
            true => self.calls.slots.release(index),
            false => self.calls.answer(index, Err(error.clone().into())),
        }
    }
}

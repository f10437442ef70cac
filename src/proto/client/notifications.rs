//! Telling the program that its connection has ended and that there is another.
//!
//! Its calls are held from the one until it has dealt with the other, but for those that it makes in
//! doing so. No attempt to connect begins while it is being told of something, so it can choose where
//! the next goes, and its calls never reach a later connection than the one they are meant for.

use super::{Action, ClientSession, SlotIndex};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::proto::LinkSlot;
use crate::sys::Time;
use std::collections::VecDeque;
use std::time::Duration;

/// The pause after a notification that could not be begun.
const RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConnectionEvent {
    Disconnected,
    /// An attempt to connect has failed.
    Unreachable,
    Reconnected,
}

#[derive(Default)]
pub struct Notifications {
    pub are_wanted: bool,
    events: VecDeque<ConnectionEvent>,
    /// The program is being told of the first of them.
    is_under_way: bool,
    not_before: Time,
}

impl Notifications {
    pub fn are_done(&self) -> bool {
        self.events.is_empty()
    }

    /// When the next is to begin.
    pub fn due(&self) -> Option<Time> {
        (!self.are_done() && !self.is_under_way).then_some(self.not_before)
    }

    pub fn begin(&mut self) -> Option<Action> {
        self.is_under_way = true;
        self.events.front().copied().map(Action::Notify)
    }
}

pub(super) fn not_connected() -> RpcError {
    RpcError::with(RPC_CANTSEND, libc::ENOTCONN).because("the connection has ended")
}

impl ClientSession {
    /// For a session that reconnects. The program's threads then cannot take turns, since the call that
    /// has the turn may be held.
    pub fn set_notifying(&mut self, notifies: bool) {
        let Some(reconnection) = &mut self.reconnection else { return };
        reconnection.notifications.are_wanted = notifies;
        self.overlap.requested |= notifies;
        if self.is_disconnected() && !self.is_holding_calls() {
            self.hold_calls();
        }
    }

    #[inline]
    pub fn is_notifying(&self) -> bool {
        self.reconnection.as_ref().is_some_and(|it| it.notifications.are_wanted)
    }

    #[inline]
    pub fn is_holding_calls(&self) -> bool {
        self.queue.is_holding()
    }

    pub fn holds_one_way(&self) -> bool {
        self.queue.holds_one_way()
    }

    /// The connection has ended.
    pub(super) fn hold_calls(&mut self) {
        if self.is_notifying() {
            self.overlap.requested = true;
            self.queue.set_holding(&mut self.calls.slots, true);
        }
        self.notify(ConnectionEvent::Disconnected);
    }

    pub(super) fn notify(&mut self, event: ConnectionEvent) {
        if let Some(reconnection) = self.reconnection.as_mut().filter(|_| self.queue.is_holding()) {
            reconnection.notifications.events.push_back(event);
        }
    }

    /// A call that has just been submitted is part of a notification.
    #[cold]
    pub fn put_first(&mut self, link: &mut LinkSlot, index: SlotIndex) {
        if !self.queue.holds(&self.calls.slots, index) {
            return;
        }
        if self.is_disconnected() {
            return self.refuse_queued(index, &not_connected());
        }
        self.queue.remove(&mut self.calls.slots, index);
        let slot = &mut self.calls.slots[index];
        (slot.call.goes_first, slot.resend) = (true, None);
        self.queue.push(&mut self.calls.slots, index);
        self.send_queued(link);
    }

    /// `Action::Notify` could not be begun.
    pub fn notification_failed(&mut self) {
        if let Some(reconnection) = &mut self.reconnection {
            let notifications = &mut reconnection.notifications;
            (notifications.is_under_way, notifications.not_before) =
                (false, self.calls.now + RETRY);
        }
    }

    /// The program has dealt with the event of `Action::Notify`. It `accepts` a new connection, or not.
    pub fn notified(&mut self, link: &mut LinkSlot, accepts: bool) {
        let Some(notifications) = self.reconnection.as_mut().map(|it| &mut it.notifications) else {
            return;
        };
        if !std::mem::take(&mut notifications.is_under_way) {
            return;
        }
        let is_new = notifications.events.pop_front() == Some(ConnectionEvent::Reconnected);
        if is_new && !self.is_disconnected() {
            if accepts {
                self.release_calls(link);
            } else {
                let cause = "the program has refused the new connection";
                self.fail(link, RpcError::with(RPC_CANTRECV, libc::ECONNABORTED).because(cause));
            }
        }
        self.reconnect_if_due();
    }

    pub(super) fn release_calls(&mut self, link: &mut LinkSlot) {
        if self.overlap.must_announce(self.queue.held() > 1) {
            self.send_overlap(link);
        }
        // A standard server's link may have failed at that.
        if !self.is_disconnected() {
            self.queue.set_holding(&mut self.calls.slots, false);
            self.send_queued(link);
        }
    }
}

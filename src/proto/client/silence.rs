//! Giving up a connection on which calls time out and nothing arrives, if there can be another.

use super::ClientSession;
use crate::abi::RPC_CANTRECV;
use crate::abi::error::RpcError;
use crate::proto::LinkSlot;
use crate::proto::slots::Slot;
use crate::sys::Time;
use crate::wire::rpc::Xid;
use std::time::Duration;

pub const DEFAULT_SILENCE: Duration = Duration::from_secs(10);

/// How long calls have waited in vain since the server was last heard. Idle times do not count.
pub struct Silence {
    /// Zero for none.
    pub limit: Duration,
    /// When the first of those calls began to wait.
    since: Option<Time>,
    counted_until: Time,
    waited: Duration,
}

impl Silence {
    pub fn new(limit: Duration) -> Self {
        Self { limit, since: None, counted_until: Time::ZERO, waited: Duration::ZERO }
    }

    /// Counts a wait from `began` until `now`. Returns the start of a silence that is too long.
    fn count(&mut self, heard: Time, began: Time, now: Time) -> Option<Time> {
        if self.since.is_none_or(|since| heard > since) {
            let since = began.max(heard);
            (self.since, self.counted_until, self.waited) = (Some(since), since, Duration::ZERO);
        }
        self.waited += now - began.max(self.counted_until);
        self.counted_until = now;
        self.since.filter(|_| !self.limit.is_zero() && self.waited >= self.limit)
    }
}

impl ClientSession {
    pub fn set_silence_limit(&mut self, limit: Duration) {
        if let Some(reconnection) = &mut self.reconnection {
            reconnection.silence.limit = limit;
        }
    }

    /// A call has timed out, and all that has arrived has been read.
    #[cold]
    pub fn note_overdue(&mut self, link: &mut LinkSlot, xid: Xid) {
        let slots = &self.calls.slots;
        if let Some(index) = slots.find(xid)
            && slots[index].location().is_some()
            && !self.queue.holds(slots, index)
        {
            self.note_waited_in_vain(link, slots[index].began);
        }
    }

    /// The same for a call that `began` then, and may not have been submitted.
    pub fn note_waited_in_vain(&mut self, link: &mut LinkSlot, began: Time) {
        // A server that has offered the named transport has nothing to say while that is being made.
        let is_connecting = self.upgrade.named.is_some() && self.upgrade.deadline().is_some();
        if self.is_disconnected() || is_connecting {
            return;
        }
        let (heard, now) = (self.last_answer.max(self.last_read), self.calls.now);
        let Some(reconnection) = &mut self.reconnection else { return };
        let Some(since) = reconnection.silence.count(heard, began, now) else { return };
        // The server may be busy with an earlier call that has been given more time.
        let has_time =
            |slot: &Slot| slot.began < since && self.calls.deadline(slot.xid()) > Some(now);
        let is_held = |index| self.queue.holds(&self.calls.slots, index);
        if !self.calls.slots.wanted().any(|(index, slot)| has_time(slot) && !is_held(index)) {
            let error = RpcError::with(RPC_CANTRECV, libc::ETIMEDOUT);
            self.fail(link, error.because("the server is silent"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_moment_of_waiting_counts_once_until_the_server_is_heard() {
        let (mut silence, at) =
            (Silence::new(DEFAULT_SILENCE), |s| Time::ZERO + Duration::from_secs(s));
        assert_eq!(silence.count(at(1), at(2), at(8)), None);
        assert_eq!(silence.count(at(1), at(3), at(9)), None);
        assert_eq!(silence.count(at(1), at(100), at(102)), None);
        assert_eq!(silence.count(at(1), at(102), at(103)), Some(at(2)));
        assert_eq!(silence.count(at(110), at(104), at(119)), None);
    }
}

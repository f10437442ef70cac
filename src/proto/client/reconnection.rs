//! Going on over a new connection when the last has ended, for a program that has asked for that.

use super::failover::may_have_run;
use super::notifications::{ConnectionEvent, Notifications, not_connected};
use super::pending::Removed;
use super::silence::{DEFAULT_SILENCE, Silence};
use super::{Action, ClientSession, Location, SlotIndex};
use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use crate::fabric::Link;
use crate::proto::rpcrdma::{Requester, Terms};
use crate::proto::slots::{Resend, Slot, Slots};
use crate::proto::{LinkSlot, Pace};
use crate::sys::Time;
use crate::wire::control::LinkId;
use crate::wire::mark::Mark;
use crate::wire::rpc::Xid;
use rustc_hash::FxHashSet;
use std::time::Duration;

/// The pause between attempts doubles from the first of these to the second, until a call succeeds.
const PAUSE: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(500)];
/// An idempotent call is sent again this often. It may be what makes the server fail.
const MOST_RESENDS: u32 = 3;

struct Outage {
    /// What ended the connection, or the last attempt.
    cause: RpcError,
    /// `None` during one.
    next_attempt: Option<Time>,
}

pub struct Reconnection {
    /// The marks that follow from the calls that are sent again. Their first successors may have had them.
    spent_marks: FxHashSet<Xid>,
    outage: Option<Outage>,
    pause: Duration,
    pub notifications: Notifications,
    pub silence: Silence,
}

impl Default for Reconnection {
    fn default() -> Self {
        let (spent_marks, outage, pause, notifications) = Default::default();
        Self { spent_marks, outage, pause, notifications, silence: Silence::new(DEFAULT_SILENCE) }
    }
}

impl Reconnection {
    /// For a forked child.
    pub fn anew(&self) -> Self {
        Self { silence: Silence::new(self.silence.limit), ..Self::default() }
    }

    fn pause_after(&mut self, cause: RpcError, now: Time) {
        let cause = RpcError { status: RPC_CANTSEND, ..cause };
        self.outage = Some(Outage { cause, next_attempt: Some(now + self.pause) });
        self.pause = (self.pause * 2).clamp(PAUSE[0], PAUSE[1]);
    }

    /// No call has followed the `last` on the connection that has ended.
    fn note_spent_marks(&mut self, slots: &Slots, last: Option<Xid>) {
        let resent =
            slots.wanted().filter(|(_, slot)| was_resent(slot)).map(|(_, slot)| slot.xid());
        let earlier = std::mem::take(&mut self.spent_marks);
        for xid in resent {
            let marks = [Mark::TakesTurns, Mark::Overlaps].map(|mark| mark.after(xid));
            let is_spent = |mark: &Xid| Some(xid) != last || earlier.contains(mark);
            self.spent_marks.extend(marks.into_iter().filter(is_spent));
        }
    }

    /// A call that has found no connection in its time has not run, and says so.
    #[inline(never)]
    pub fn finish(&mut self, slot: &Slot, is_held: bool, removed: &mut Removed) {
        let was_sent = was_resent(slot);
        match (&self.outage, &removed.abandoned) {
            (Some(outage), Some(Location::Queued)) if !was_sent => {
                removed.outcome = Err(outage.cause.clone().into())
            }
            (None, Some(Location::Queued)) if is_held && !was_sent => {
                let cause = "the program is still preparing the new connection";
                let error = RpcError::with(RPC_CANTSEND, libc::EINPROGRESS).because(cause);
                removed.outcome = Err(error.into())
            }
            // The program may yet refuse the connection.
            _ if slot.call.goes_first => {}
            _ if removed.outcome.is_ok() => self.pause = Duration::ZERO,
            _ => {}
        }
    }
}

fn was_resent(slot: &Slot) -> bool {
    slot.resend.as_ref().is_some_and(|resend| resend.count > 0)
}

/// Gives a slot its message back, if the call may be sent again.
fn restore(slot: &mut Slot) -> Option<()> {
    let resend = slot.resend.as_mut().filter(|resend| resend.count < MOST_RESENDS)?;
    resend.count += 1;
    slot.message = resend.message.slice(0..resend.message.len()).ok()?;
    Some(())
}

impl ClientSession {
    pub fn set_reconnecting(&mut self, link: &mut LinkSlot, reconnects: bool) {
        let failure = match reconnects {
            true => {
                self.reconnection.get_or_insert_default();
                self.failure.take()
            }
            false => self.reconnection.take().and_then(|it| it.outage).map(|outage| outage.cause),
        };
        if let Some(error) = failure {
            self.fail(link, error);
        }
        if !reconnects && self.is_holding_calls() {
            self.release_calls(link);
        }
    }

    pub fn is_reconnecting(&self) -> bool {
        self.reconnection.is_some()
    }

    /// Why there is no connection, if there is to be another.
    #[inline]
    pub fn outage(&self) -> Option<&RpcError> {
        Some(&self.reconnection.as_ref()?.outage.as_ref()?.cause)
    }

    #[inline]
    pub fn is_disconnected(&self) -> bool {
        self.outage().is_some()
    }

    /// Whether an earlier call may have had this marked xid.
    pub(super) fn is_mark_spent(&self, xid: Xid) -> bool {
        self.reconnection.as_ref().is_some_and(|it| it.spent_marks.contains(&xid))
    }

    /// Without the memory for a copy, the call is treated as any other.
    #[inline(never)]
    pub(super) fn keep_for_resending(&mut self, index: SlotIndex) {
        let slot = &mut self.calls.slots[index];
        if self.reconnection.is_some()
            && !slot.call.is_one_way()
            && let Ok(message) = slot.message.slice(0..slot.message.len())
        {
            slot.resend = Some(Resend { message, count: 0 }.into());
        }
    }

    /// The connection has ended. The calls that had not left wait for the next, behind the idempotent.
    pub(super) fn disconnect(&mut self, cause: RpcError) {
        // Only words can name a fault of TLS's or of the protocol's.
        let lost = match (&cause.cause, cause.detail) {
            (Some(why), [libc::EPROTO, _]) => {
                may_have_run().because(format_args!("{why}; the call may have run"))
            }
            _ => may_have_run(),
        };
        self.reconnection.get_or_insert_default().pause_after(cause, self.calls.now);
        let last = self.overlap.last_call();
        self.forget_server(self.upgrade.awaits_answer());
        self.actions.push_back(Action::Disconnected);
        // That ends an attempt, as far as a one-way call is concerned.
        if self.is_holding_calls() {
            self.queue.drop_one_way(&mut self.calls.slots);
        }
        let unsent = self.queue.take_all(&mut self.calls.slots);
        self.hold_calls();
        for index in self.calls.in_order() {
            let slot = &mut self.calls.slots[index];
            if slot.location() != Some(Location::Queued) {
                match restore(slot) {
                    Some(()) => self.queue_call(index),
                    None => self.calls.answer(index, Err(lost.clone().into())),
                }
            }
        }
        self.reconnection.get_or_insert_default().note_spent_marks(&self.calls.slots, last);
        for index in unsent {
            match self.calls.slots[index].call.goes_first {
                true => self.refuse_queued(index, &not_connected()),
                false => self.queue_call(index),
            }
        }
    }

    /// When to tell the program of the next event, or else to try for a connection, if a call or the
    /// program needs one. Not while a call is being written to the last.
    pub fn next_attempt(&self) -> Option<Time> {
        let Reconnection { notifications, outage, .. } = self.reconnection.as_deref()?;
        if !notifications.are_done() {
            return notifications.due();
        }
        outage.as_ref()?.next_attempt.filter(|_| !self.queue.is_empty() && !self.calls.is_held())
    }

    pub fn reconnect_if_due(&mut self) {
        if self.next_attempt().is_some_and(|due| due <= self.calls.now)
            && let Some(Reconnection { notifications, outage, .. }) =
                self.reconnection.as_deref_mut()
        {
            if !notifications.are_done() {
                self.actions.extend(notifications.begin());
            } else if let Some(outage) = outage {
                outage.next_attempt = None;
                self.actions.push_back(Action::Reconnect);
            }
        }
    }

    /// A one-way call has no timeout, so it waits for one attempt only.
    pub fn reconnect_failed(&mut self, cause: RpcError) {
        if let Some(it) = &mut self.reconnection {
            it.pause_after(cause.clone(), self.calls.now);
        }
        self.queue.drop_one_way(&mut self.calls.slots);
        // An announcement of overlap may have been among them.
        self.overlap.renew(false);
        self.notify(ConnectionEvent::Unreachable);
        self.reconnect_if_due();
    }

    /// Whether a call waits behind one that expects a reply. Every unanswered call must be queued.
    fn is_overlap_queued(&self) -> bool {
        let last_is_one_way =
            self.queue.last_xid(&self.calls.slots).is_some_and(|xid| !self.calls.is_queued(xid));
        self.calls.unanswered() + last_is_one_way as usize > 1
    }

    /// There is a new stream, or the link that has been `made` to a standard server.
    pub fn reconnected(&mut self, link: &mut LinkSlot, made: Option<(Box<dyn Link>, Terms)>) {
        if let Some(reconnection) = &mut self.reconnection {
            reconnection.outage = None;
        }
        (self.backlog, self.last_read) = (self.backlog.and(Some(0)), self.calls.now);
        self.notify(ConnectionEvent::Reconnected);
        self.reconnect_if_due();
        if let Some((made, terms)) = made {
            self.requester = Some((Requester::new(&mut **link.insert(made), terms), LinkId(0)));
            self.attend_to_reverse(link);
        } else if self.is_overlap_queued() && self.overlap.must_announce_first() {
            self.write_overlap(Pace::Now);
        }
        self.send_queued(link);
    }
}

//! Looking for replies without waiting, for a program that has an event loop of its own.

use super::{Guard, Interests, Shared, Source, Waiters};
use crate::proto::client::{HandleId, Outcome, SlotIndex};
use crate::runtime::spin::{self, PollStatus};
use crate::sys::Time;
use crate::wire::rpc::Xid;
use std::time::Duration;

/// One look of an event loop takes no more.
const MOST_WAKE_UPS: usize = 64;

/// A reply that comes within this is better polled for than slept for.
fn quick() -> Duration {
    3 * spin::sleep_cost()
}

impl<S: Source> Waiters<S> {
    /// A call's outcome, if it has one or has timed out.
    pub(super) fn poll_call(&self, xid: Xid) -> Option<Outcome> {
        let mut shared = self.lock_now();
        let unanswered = |shared: &mut Shared<S>| shared.source.calls().deadline(xid);
        if shared.has_leader {
            shared.source.write();
        } else if unanswered(&mut shared).is_some() {
            shared.drain();
            if shared.has_armed_event_loop()
                || unanswered(&mut shared).is_some() && !self.poll_for_event_loop(&mut shared)
            {
                shared.poll_descriptors();
            }
        }
        shared.note_look();
        if unanswered(&mut shared).is_some_and(|deadline| shared.source.calls().now < deadline) {
            self.publish(&mut shared);
            return None;
        }
        if unanswered(&mut shared).is_some() {
            shared.source.note_overdue(xid);
        }
        Some(self.collect(&mut shared, xid))
    }

    /// Fills the start of `contexts` with those of watched calls that have finished.
    pub(super) fn poll_watched(&self, owner: HandleId, contexts: &mut [usize]) -> usize {
        let shared = &mut self.lock_now();
        let take = |shared: &mut Shared<S>, contexts: &mut [usize]| {
            shared.note_look();
            self.publish(shared);
            let next = || shared.completions.as_mut()?.take(owner, shared.source.calls());
            contexts.iter_mut().zip(std::iter::from_fn(next)).map(|(to, it)| *to = it).count()
        };
        let mut has_polled = false;
        if shared.has_leader {
            shared.source.write();
        } else if shared.has_armed_event_loop() {
            shared.poll_descriptors();
            shared.drain();
            has_polled = true;
        } else {
            shared.drain();
            has_polled = self.poll_for_event_loop(shared);
        }
        let found = take(shared, contexts);
        if found > 0 || shared.has_leader || has_polled {
            return found;
        }
        shared.poll_descriptors();
        take(shared, contexts)
    }

    /// If the event loop was woken only to do so, polls until some asynchronous call has its outcome.
    /// False if the descriptors are to be looked at instead.
    fn poll_for_event_loop(&self, shared: &mut Guard<S>) -> bool {
        let now = shared.source.calls().now;
        let is_polling =
            shared.event_fd.as_ref().is_some_and(|it| it.is_signalled() && now < it.quick_until);
        if !is_polling || !shared.source.awaits_only_link() {
            return false;
        }
        let any = |shared: &mut Shared<S>| {
            shared.has_leader || shared.source.calls().asynchronous().1 > 0
        };
        let mut spinner = shared.spinner;
        let look = |now| {
            let shared = &mut *self.lock();
            shared.set_time(now);
            if any(shared) || shared.source.poll() && any(shared) {
                PollStatus::Done
            } else {
                PollStatus::Nothing
            }
        };
        if any(shared) {
            return true;
        }
        let found = shared.unlocked(|| spinner.spin(now, Some(now + quick()), true, look));
        shared.spinner = spinner;
        if !found && let Some(event_fd) = &mut shared.event_fd {
            event_fd.quick_until = Time::ZERO;
        }
        found || shared.has_leader
    }
}

impl<S: Source> Shared<S> {
    /// If so, each look must take the link's wake-up, or an edge-triggered loop might get no other.
    fn has_armed_event_loop(&self) -> bool {
        self.source.is_cheap() && self.event_fd.as_ref().is_some_and(|it| !it.is_signalled())
    }

    /// The program has asked for the outcomes of its calls.
    fn note_look(&mut self) {
        if let Some(event_fd) = &mut self.event_fd {
            event_fd.was_seen = true;
        }
    }

    #[inline(never)]
    pub(super) fn note_collected(&mut self, slot: SlotIndex) {
        let calls = self.source.calls();
        if let Some(completions) = &mut self.completions {
            completions.remove(calls.slots[slot].xid());
        }
        if let Some(event_fd) = &mut self.event_fd
            && calls.slots[slot].call.asynchronous
        {
            event_fd.was_seen = true;
            if calls.now < calls.slots[slot].began + quick() {
                event_fd.quick_until = calls.now + 10 * quick();
            }
        }
    }

    /// Attends to those that are ready now. A link's may hold a few wake-ups.
    pub fn poll_descriptors(&mut self) {
        self.set_time(Time::now());
        for _ in 0..if self.has_armed_event_loop() { MOST_WAKE_UPS } else { 1 } {
            let mut fds = self.source.arm().fds;
            if S::sleep(&mut fds, Time::ZERO).is_ok() {
                self.source.attend(&fds);
            }
            if fds.iter().all(|fd| fd.revents == 0) {
                break;
            }
        }
    }

    /// A leader reads for the event loop too, and so has the source to itself.
    #[cold]
    pub(super) fn update_event_fd(&mut self) {
        let mut interests = Interests::default();
        let (asynchronous, uncollected) = self.source.calls().asynchronous();
        if let Some(event_fd) = &mut self.event_fd
            && self.source.calls().now < event_fd.quick_until
            && asynchronous > 0
            && !self.has_leader
            && self.source.awaits_only_link()
            && (event_fd.is_signalled() || self.spinner.is_worth_polling())
            && event_fd.stay_readable()
        {
            return;
        }
        let expects = asynchronous > uncollected
            || self.source.callbacks_waiting().is_some()
            || self.source.is_observed();
        if expects && self.has_leader {
            interests.timer = self.source.write();
        } else if expects {
            self.source.arm();
            self.drain();
            // What was found may have used up the wake-up, or changed the descriptors.
            interests = self.source.arm();
            self.drain();
        }
        if self.source.callbacks_waiting() > Some(0) {
            interests.timer = Some(Time::ZERO);
        }
        self.drop_closed();
        let has_unread = expects && !self.has_leader && self.source.has_unread();
        if let Some(event_fd) = &mut self.event_fd {
            event_fd.update(&interests.fds, interests.timer, has_unread, self.source.calls());
        }
    }
}

//! The calls that wait for their replies. Every operation takes the same time however many do.

use super::restarts::Restarts;
use super::table::Table;
use super::{Call, Expect};
use crate::abi::RPC_TIMEDOUT;
use crate::abi::error::RpcError;
use crate::message::Message;
use crate::sys::Time;
use crate::wire::rpc::{Procedure, Xid};
use std::collections::VecDeque;
use std::time::Duration;

pub type Outcome = Result<Message, RpcError>;

/// Where an unanswered call is.
pub enum Location {
    /// In the session's queue, under this number.
    Queued(u64),
    OnLink,
    OnSocket,
    /// The server has it from the link, and will reply on the stream. A process that the server
    /// forked may still read the call from shared memory, so its message is kept.
    Taken(#[expect(dead_code)] Message),
}

impl Location {
    fn awaits_socket(&self) -> bool {
        matches!(self, Self::OnSocket | Self::Taken(_))
    }
}

enum State {
    Unanswered(Location),
    Answered(Message),
    Failed(Box<RpcError>),
}

struct Entry {
    procedure: Procedure,
    number: u64,
    began: Time,
    timeout: Duration,
    asynchronous: bool,
    /// It is to be listed in `completed`.
    watched: bool,
    state: State,
}

/// A call whose caller has left.
pub struct Removed {
    pub procedure: Procedure,
    pub outcome: Outcome,
    /// Where it was, if it has timed out.
    pub abandoned: Option<Location>,
    pub asynchronous: bool,
}

#[derive(Default)]
pub struct PendingCalls {
    entries: Table<Entry>,
    /// The unanswered calls in the order made, and some that have ended, but never in front.
    order: VecDeque<Xid>,
    unanswered: usize,
    on_socket: usize,
    asynchronous: usize,
    uncollected: usize,
    /// The time of the latest event.
    pub now: Time,
    made: u64,
    restarts: Restarts,
    /// The number of the call that has the stream while it is encoded.
    held_from: Option<u64>,
    /// False only if no call is in the queue.
    any_queued: bool,
    /// The watched calls that have had their outcomes since this was last emptied.
    pub completed: Vec<Xid>,
}

impl PendingCalls {
    /// Notes a call that expects a reply. False if one with its xid is pending: neither could be
    /// sure of its own reply.
    #[inline]
    pub fn add(&mut self, call: &Call, location: Location) -> bool {
        let Expect::Reply(timeout) = call.expect else { return true };
        if self.contains(call.header.xid) {
            return false;
        }
        self.on_socket += location.awaits_socket() as usize;
        self.made += 1;
        self.entries.insert(
            call.header.xid,
            Entry {
                number: self.made,
                procedure: call.header.procedure,
                began: self.now,
                timeout,
                asynchronous: call.asynchronous,
                watched: false,
                state: State::Unanswered(location),
            },
        );
        self.order.push_back(call.header.xid);
        self.unanswered += 1;
        self.asynchronous += call.asynchronous as usize;
        true
    }

    #[inline]
    pub fn contains(&self, xid: Xid) -> bool {
        self.entries.get(xid).is_some()
    }

    /// The next call has the stream while it is encoded. Its timeout and those of later calls
    /// start at the [`release`](Self::release).
    pub fn hold(&mut self) {
        self.held_from = Some(self.made + 1);
    }

    pub fn release(&mut self) {
        if let Some(first) = self.held_from.take() {
            self.restarts.note_answer(first - 1, self.now);
            self.bound_restarts();
        }
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.held_from.is_some()
    }

    #[inline]
    pub fn is_queued(&self, xid: Xid) -> bool {
        self.any_queued && matches!(self.location(xid), Some(Location::Queued(_)))
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered
    }

    #[inline]
    pub fn any_unanswered(&self) -> bool {
        self.unanswered > 0
    }

    /// Whether some reply is to come on the socket.
    #[inline]
    pub fn awaits_socket(&self) -> bool {
        self.on_socket > 0
    }

    /// How many asynchronous calls there are, and how many of them have their outcomes.
    pub fn asynchronous(&self) -> (usize, usize) {
        (self.asynchronous, self.uncollected)
    }

    #[inline]
    pub fn location(&self, xid: Xid) -> Option<&Location> {
        match &self.entries.get(xid)?.state {
            State::Unanswered(location) => Some(location),
            _ => None,
        }
    }

    /// When a call times out, as things stand; `None` if it has its outcome.
    #[inline(always)]
    pub fn deadline(&self, xid: Xid) -> Option<Time> {
        let entry = self.entries.get(xid).filter(|it| matches!(it.state, State::Unanswered(_)))?;
        let began = match self.held_from {
            Some(first) if entry.number >= first => self.now,
            _ => entry.began.max(self.restarts.of(entry.number)),
        };
        Some(began + entry.timeout)
    }

    pub fn asynchronous_deadlines(&self) -> impl Iterator<Item = (Time, Xid)> {
        let calls = self.entries.iter().filter(|(_, entry)| entry.asynchronous);
        calls.filter_map(|(xid, _)| Some((self.deadline(xid)?, xid)))
    }

    pub fn relocate(&mut self, xid: Xid, to: Location) {
        if let Some(Entry { state: State::Unanswered(location), .. }) = self.entries.get_mut(xid) {
            self.on_socket += to.awaits_socket() as usize;
            self.any_queued |= matches!(to, Location::Queued(_));
            self.on_socket -= std::mem::replace(location, to).awaits_socket() as usize;
        }
    }

    /// Has the call listed in `completed` when it has its outcome.
    pub fn watch(&mut self, xid: Xid) {
        if let Some(entry) = self.entries.get_mut(xid) {
            entry.watched = true;
        }
    }

    pub fn is_asynchronous(&self, xid: Xid) -> bool {
        self.entries.get(xid).is_some_and(|entry| entry.asynchronous)
    }

    /// Its timeout starts now.
    pub fn restart(&mut self, xid: Xid) {
        if let Some(entry) = self.entries.get_mut(xid) {
            entry.began = self.now;
        }
    }

    /// Sees that a call which has timed out stays so, even if an earlier one is answered.
    pub fn expire(&mut self, xid: Xid) {
        if let Some(entry) = self.entries.get_mut(xid) {
            entry.timeout = Duration::ZERO;
        }
    }

    /// A reply that nobody waits for is dropped: a late one, or a second.
    #[inline]
    pub fn deliver(&mut self, xid: Xid, outcome: Outcome) {
        let Some(entry) = self.entries.get_mut(xid) else {
            self.restarts.note_late_answer(xid, self.now);
            return self.bound_restarts();
        };
        let State::Unanswered(location) = &entry.state else { return };
        self.on_socket -= location.awaits_socket() as usize;
        entry.state = match outcome {
            Ok(reply) if self.uncollected >= super::FEW => State::Answered(reply.compacted()),
            Ok(reply) => State::Answered(reply),
            Err(error) => State::Failed(error.into()),
        };
        self.uncollected += entry.asynchronous as usize;
        if entry.watched {
            self.completed.push(xid);
        }
        let number = entry.number;
        if self.end(xid) {
            self.restarts.restart_all(self.now);
        } else {
            self.restarts.note_answer(number, self.now);
            self.bound_restarts();
        }
    }

    fn bound_restarts(&mut self) {
        if self.restarts.len() > 2 * self.unanswered + 64 {
            for xid in &self.order {
                let entry = self.entries.get_mut(*xid).into_iter();
                entry.for_each(|entry| {
                    entry.began = entry.began.max(self.restarts.of(entry.number))
                });
            }
            self.restarts.forget_answers();
        }
    }

    /// A call is no longer unanswered. Tells whether it was the oldest.
    #[inline]
    fn end(&mut self, xid: Xid) -> bool {
        self.unanswered -= 1;
        self.any_queued &= self.unanswered > 0;
        let oldest = self.order.front() == Some(&xid);
        if oldest {
            self.order.pop_front();
        }
        if self.order.len() > self.unanswered {
            self.tidy_order();
        }
        oldest
    }

    #[inline(never)]
    fn tidy_order(&mut self) {
        let mut order = std::mem::take(&mut self.order);
        while order.front().is_some_and(|xid| self.location(*xid).is_none()) {
            order.pop_front();
        }
        if order.len() > 2 * self.unanswered + 64 {
            // A program may use one xid again and again.
            let mut seen = rustc_hash::FxHashSet::default();
            order.retain(|xid| self.location(*xid).is_some() && seen.insert(*xid));
        }
        self.order = order;
    }

    /// The unanswered calls in the order made, among some that have ended.
    pub fn in_order(&self) -> Vec<Xid> {
        self.order.iter().copied().collect()
    }

    /// How many calls have awaited replies.
    pub fn made(&self) -> u64 {
        self.made
    }

    pub fn fail_all(&mut self, error: &RpcError) {
        while let Some(&xid) = self.order.front().filter(|_| self.any_unanswered()) {
            self.deliver(xid, Err(error.clone()));
        }
    }

    /// A long message is moving. As with libtirpc, a lone call times out only when it stops.
    pub fn note_progress(&mut self) {
        if self.unanswered == 1 {
            self.restarts.restart_all(self.now);
        }
    }

    /// Ends a call. One that has no outcome has timed out.
    #[inline]
    pub fn remove(&mut self, xid: Xid) -> Option<Removed> {
        let Entry { procedure, number, asynchronous, state, .. } = self.entries.remove(xid)?;
        self.asynchronous -= asynchronous as usize;
        let (outcome, abandoned) = match state {
            State::Answered(reply) => (Ok(reply), None),
            State::Failed(error) => (Err(*error), None),
            State::Unanswered(location) => {
                self.on_socket -= location.awaits_socket() as usize;
                self.end(xid);
                self.restarts.note_timeout(xid, number);
                (Err(RpcError::new(RPC_TIMEDOUT)), Some(location))
            }
        };
        self.uncollected -= (asynchronous && abandoned.is_none()) as usize;
        Some(Removed { procedure, outcome, abandoned, asynchronous })
    }
}

//! What must hold after every event, whenever nothing moves, and at the end.

use super::content;
use super::coverage::{Path, Reached};
use super::reconnection::MOST_CONNECTIONS;
use super::scenario::{Answer, Peer};
use super::server::RECORDS_PER_READ;
use super::wire::{CLIENT, SERVER};
use super::world::World;
use crate::message::Message;
use crate::proto::MAX_BACKLOG;
use crate::proto::client::Expect;
use crate::proto::server::{OnDemand, Status};

impl World {
    /// A timeout counts from the call, or from when it would have had its turn: the answer to an
    /// earlier call. Nothing else moves it, and a thread that sleeps is told of its outcome.
    pub fn check_deadlines(&mut self) {
        let pending = &mut self.client.session.calls;
        let (completed, mut restarts) = (std::mem::take(&mut pending.completed), false);
        let timed_out = self.calls.iter().filter(|state| state.timed_out);
        let first_overdue = timed_out.filter_map(|state| state.position).min();
        self.callers.unanswered.retain(|&index| {
            let state = &mut self.calls[index];
            let (xid, Expect::Reply(timeout)) = (state.call.header.xid, state.plan.expect) else {
                unreachable!("nobody waits for a one-way call");
            };
            let Some(deadline) = pending.deadline(xid) else {
                restarts = true;
                assert!(!state.watched || completed.contains(&xid), "caller {index} is not woken");
                return false;
            };
            if let Expect::ReplyBy(given) = state.call.expect {
                assert_eq!(deadline, given, "the deadline of call {index} has moved");
                self.reached.note_if(restarts, Path::DeadlineKept);
                return true;
            }
            // A late reply is not seen from here.
            let follows_overdue = first_overdue.is_some_and(|first| Some(first) < state.position);
            if restarts || follows_overdue && deadline == self.now + timeout {
                state.timed_from = self.now;
                self.reached.note(Path::TimeoutRestarted);
            }
            assert_eq!(deadline, state.timed_from + timeout, "the deadline of call {index}");
            true
        });
    }

    /// Callers stop taking turns with consent, and only then.
    pub fn check_consent(&self) {
        let (heard, [serial, workers]) = (self.client.has_heard, self.server.modes);
        let given = self.callers.has_requested_overlap || heard && !serial;
        match self.client.session.overlap.is_allowed() {
            true => assert!(given || heard && workers, "calls may overlap without consent"),
            false => assert!(!given, "calls take turns in spite of consent"),
        }
    }

    /// A call is about to be submitted.
    pub fn note_overlap(&mut self) {
        if !self.callers.unanswered.is_empty() {
            self.callers.have_overlapped = true;
            self.reached.note(match self.callers.has_requested_overlap {
                true => Path::OverlapByRequest,
                false => Path::OverlapByWorkers,
            });
        }
    }

    /// The handler of a call is about to run. The `rest` of it may be read on demand.
    pub fn check_start(&mut self, index: usize, message: &Message, rest: Option<&OnDemand>) {
        let state = &mut self.calls[index];
        let whole = content::call(state.call.header, state.plan.len);
        let unread = match rest.map(|it| &it.missing) {
            Some(crate::proto::rpcrdma::Missing::Chunks(unread)) => unread.start()..unread.end(),
            _ => whole.len()..whole.len(),
        };
        let intact = message.to_vec() == whole[..unread.start] && unread.end == whole.len();
        assert!(intact, "call {index} is damaged");
        assert!(rest.is_none() || state.plan.on_demand, "call {index} starts before it is whole");

        let generation = self.reconnection.generation;
        let is_new = state.ran_in.replace(generation) != Some(generation);
        state.runs += 1;
        let may_repeat = state.call.idempotent && !state.call.is_one_way();
        assert!(is_new && (state.runs == 1 || may_repeat), "call {index} runs twice");
        assert!(state.runs <= MOST_CONNECTIONS, "call {index} is sent again too often");
        assert!(!state.is_withdrawn, "call {index} runs, though it is said not to have");
        self.reached.note_if(state.runs > 1, Path::RanAgain);
        self.reached.note_if(state.timed_out, Path::RanAfterTimeout);

        if state.plan.notification.is_none() {
            let latest = self.handlers.latest.replace(state.position.unwrap());
            assert!(latest < state.position, "call {index} runs after a later one");
        }
        self.check_preparation(index);

        let running = self.handlers.running();
        assert!(running == 0 || self.server.session.workers, "handlers overlap without workers");
        self.reached.note_if(running > 0, Path::RanSideBySide);
        assert!(self.streams[SERVER].backlog() <= MAX_BACKLOG, "a call starts at a full backlog");
        self.check_announcement(index);
    }

    /// Unless it is told otherwise, the server takes a call to mean that the client is done with
    /// the earlier ones. A client that does not know its server to be rdmarpc has only the mark.
    fn check_announcement(&mut self, index: usize) {
        let told = self.server.session.client_overlaps();
        match self.scenario.peer {
            Peer::Standard => return assert!(told),
            Peer::Stock | Peer::OtherVersion => return,
            Peer::Current => {}
        }
        let has_marks = self.scenario.marks && self.reconnection.generation == 0;
        for earlier in self.handlers.unreplied().map(|earlier| &self.calls[earlier]) {
            if !earlier.call.is_one_way() && (has_marks || self.calls[index].could_announce) {
                assert!(told, "call {index} starts beside another, unannounced");
                self.reached.note(match earlier.timed_out {
                    true => Path::StartedBesideTimedOut,
                    false => Path::StartedBesideWanted,
                });
            }
        }
        let cause = self.callers.have_overlapped
            || self.scenario.notifies
            || self.calls.iter().any(|state| state.timed_out || state.may_be_overlapped);
        assert!(!told || cause, "a client that takes turns is thought to overlap");
    }

    pub fn check_server_queue(&self) {
        if self.server.has_read_ahead {
            return;
        }
        let ready = self.server.session.ready();
        let streamed = ready.iter().filter(|call| call.ticket.is_none()).count();
        let credits = self.scenario.most_receives * self.wires.len();
        assert!(ready.len() <= RECORDS_PER_READ + credits, "calls pile up at the server");
        assert!(streamed <= RECORDS_PER_READ || self.streams[CLIENT].has_ended());
    }

    /// Nothing will happen until a timer fires. So a wake-up has been lost, or one call is held up
    /// by another, if anybody waits but for a reply that the server program withholds.
    pub fn check_nobody_is_stuck(&self) {
        // Without a stream, only a timeout tells of a dead path.
        let is_cut = self.scenario.peer == Peer::Standard && self.wires.last().unwrap().lock().cut;
        if is_cut
            || self.server.session.is_drained()
            || self.silence.vanished.is_some()
            || self.reconnection_timer().is_some()
        {
            return;
        }
        // Others wait for a callback while the call inside it waits for the named transport, or
        // for memory that the server hopes to get from the handler that made the callback.
        let awaits_transport = self.scenario.named.is_some() && self.attempt_timer().is_some();
        let awaits_memory = self.server.session.is_short_of_memory(&self.server.link)
            && self.handlers.running() > 0;
        if (awaits_transport || awaits_memory) && self.callback_handlers.is_calling() {
            return;
        }
        // So may the calls that are held for a notification.
        if awaits_transport && self.client.session.is_holding_calls() {
            return;
        }
        for &index in &self.callers.unanswered {
            let call = &self.calls[index];
            if awaits_transport && self.client.session.calls.is_queued(call.call.header.xid) {
                continue;
            }
            let has_run = call.ran_in == Some(self.reconnection.generation);
            assert!(has_run && call.plan.answer == Answer::TooLate, "call {index} is stuck");
        }
        assert!(!self.is_a_caller_stuck(), "a caller is stuck");
        let is_stuck = self.handlers.await_resend() && self.is_client_reading();
        assert!(!is_stuck, "a handler is not told what has become of its arguments");
        if self.callers.has_left() || self.client.session.has_failed() {
            assert!(
                self.callbacks.timer().is_none(),
                "a callback waits for a client that has gone"
            );
        } else {
            self.callbacks.check_none_is_stuck();
        }
    }

    pub fn has_lacked_memory(&self) -> bool {
        self.memory.iter().any(|memory| memory.blocks.0.lock().refusals > 0)
    }

    /// Checks a world in which nothing is left to happen.
    pub fn check_end(mut self) -> Reached {
        assert!(self.callers.are_done(), "a caller never returned");
        assert!(self.handlers.are_done(), "a handler never got its buffer back");
        assert!(self.callback_handlers.are_done(), "a callback never returned");
        self.check_nothing_is_untold();
        let standard = self.scenario.peer == Peer::Standard;
        let failed = self.client.session.has_failed();
        assert!(!failed || standard && self.disturbed, "the connection has failed");
        self.reached.note_if(failed, Path::StandardFailed);
        let may_lose = standard && self.disturbed;
        for (index, call) in self.calls.iter().enumerate() {
            let due = call.position.is_some() && !call.timed_out && !call.is_withdrawn && !may_lose;
            let may_have_been_dropped = call.losses != Some(self.reconnection.losses);
            assert!(call.runs > 0 || !due || may_have_been_dropped, "call {index} was lost");
        }
        let failed_over = self.reached.has(Path::FailedOver);
        assert!(!failed_over || self.disturbed || self.has_lacked_memory(), "delays ended a link");
        if self.callers.has_left() {
            let is_closed = self.server.session.status() == Status::Closed;
            assert!(
                is_closed || self.reconnection.is_server_gone,
                "the server keeps the connection"
            );
        } else if !may_lose {
            self.check_transport();
            self.check_idle();
        }
        let (memory, reached) = (self.memory.clone(), std::mem::take(&mut self.reached));
        drop(self);
        let in_use = memory.map(|memory| memory.blocks.0.lock().in_use);
        assert_eq!(in_use, [0; 2], "a buffer never came back");
        reached
    }

    fn check_idle(&mut self) {
        assert_eq!(self.server.session.status(), Status::Idle);
        assert_eq!(self.server.session.running(), 0);
        assert!(!self.server.session.is_short_of_memory(&self.server.link));
        assert_eq!(self.client.session.calls.asynchronous(), (0, 0));
        assert!(!self.client.session.calls.awaits_socket());
        assert!(self.client.session.is_idle(), "a credit never came back");
        assert_eq!(self.client.session.calls.slots.used(), 0, "a slot was not freed");
        let leased = self.wires.iter().any(|wire| !wire.lock().ends[CLIENT].leases.is_empty());
        assert!(!leased, "a lease was not revoked");
        assert_eq!(self.memory[CLIENT].blocks.0.lock().in_use, 0, "the client keeps memory");
        self.reached.note_if(self.client.link.is_some(), Path::CreditsCameBack);
    }
}

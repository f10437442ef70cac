//! The client program: threads that share a handle, and make the planned calls as `clnt_call` does.

use super::connect::Attempt;
use super::coverage::Path;
use super::departure::{HANDOVER_TIMEOUT, Stage};
use super::scenario::{Plan, Scenario, pick};
use super::wire::{self, CLIENT};
use super::world::World;
use super::{content, destinations};
use crate::abi::RPC_TIMEDOUT;
use crate::abi::error::RpcError;
use crate::message::Message;
use crate::pool::Span;
use crate::proto::client::{
    CANCEL_PATIENCE, Call, Exchanged, Expect, Location, Permit, QueueLimit,
};
use crate::proto::{Pace, Record};
use crate::sys::Time;
use crate::wire::rpc::{CallHeader, Xid};
use std::time::Duration;

/// How long a call with no timeout waits for a named transport.
const PATIENCE: Duration = Duration::from_secs(25);

pub struct CallState {
    pub plan: Plan,
    pub call: Call,
    /// Its place among the calls, once the session has it.
    pub position: Option<usize>,
    /// The client could have told the server by then that its calls overlap.
    pub could_announce: bool,
    /// It has said in its mark that others may be made beside it.
    pub may_be_overlapped: bool,
    /// When its timeout should count from.
    pub timed_from: Time,
    pub submitted_at: Time,
    pub watched: bool,
    pub timed_out: bool,
    /// The client's generation when it was submitted.
    pub generation: usize,
    /// The losses so far then, unless the server had gone.
    pub losses: Option<usize>,
    /// How often it has run, and in which generation last.
    pub runs: usize,
    pub ran_in: Option<usize>,
    /// Its caller has been told that it has not run.
    pub is_withdrawn: bool,
    /// The program's memory for its reply's item.
    pub destination: Vec<Span>,
    /// The link has taken a reply whose item fits there.
    pub must_be_placed: bool,
    /// The program's own buffers that it is sent from.
    lent: Vec<Span>,
    pub cancel_at: Option<Time>,
    permit: Option<Permit>,
    /// It was submitted while the named transport was lacking, which it still is.
    pub awaits_link: bool,
}

enum Step {
    AwaitingTransport(Time),
    Encoded(Message),
    AwaitingReply,
    /// Until then, `rdmarpc_cancel` waits for the program's memory.
    Cancelling(Time),
    /// Until the link must have taken it.
    Departing(Time),
}

pub struct Callers {
    pub stage: Stage,
    under_way: Vec<(usize, Step)>,
    /// The call whose thread has the turn.
    turn: Option<usize>,
    /// How many of the scenario's calls have been begun.
    begun: usize,
    next_call_at: Time,
    last_xid: Xid,
    submitted: usize,
    queue_limit: QueueLimit,
    /// In the order submitted.
    pub unanswered: Vec<usize>,
    pub has_requested_overlap: bool,
    /// Whether a call has been submitted beside an unanswered one.
    pub have_overlapped: bool,
}

impl Callers {
    pub fn new(scenario: &Scenario) -> Self {
        let (under_way, turn, submitted, unanswered) = Default::default();
        let queue_limit = QueueLimit::default();
        queue_limit.set(scenario.queue_limit);
        Self {
            queue_limit,
            stage: Stage::Calling,
            under_way,
            turn,
            begun: 0,
            next_call_at: Time::ZERO + scenario.plans[0].pause,
            last_xid: Xid(0),
            submitted,
            unanswered,
            has_requested_overlap: false,
            have_overlapped: false,
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Closing(_) | Stage::Draining)
            || self.under_way.iter().any(|(_, step)| !matches!(step, Step::Encoded(_)))
    }

    pub fn is_under_way(&self, call: usize) -> bool {
        self.under_way.iter().any(|(index, _)| *index == call)
    }

    pub fn are_idle(&self) -> bool {
        self.under_way.is_empty()
    }

    pub fn has_left(&self) -> bool {
        self.stage == Stage::Left
    }

    pub fn are_done(&self) -> bool {
        matches!(self.stage, Stage::Left | Stage::Draining)
    }
}

impl World {
    pub fn index_of(&self, xid: Xid) -> usize {
        self.calls.iter().rposition(|state| state.call.header.xid == xid).expect("it was made")
    }

    pub fn request_overlap(&mut self) {
        (self.client.session.overlap.requested, self.callers.has_requested_overlap) = (true, true);
    }

    pub fn begin_call(&mut self) -> bool {
        if self.callback_handlers.is_about_to_call() {
            let (index, plan) =
                (self.calls.len(), self.scenario.plan_inside_callback(&mut self.random));
            let begun = self.begin(plan);
            if begun {
                self.callback_handlers.note_call(index);
                self.note_call_inside_callback();
            }
            return begun;
        }
        let Callers { begun, next_call_at, ref under_way, .. } = self.callers;
        let Some(&plan) = self.scenario.plans.get(begun) else { return self.close() };
        if under_way.len() >= self.scenario.threads || self.now < next_call_at {
            return false;
        }
        if plan.callbacks > 0 {
            self.accept_callbacks();
        }
        if !self.begin(plan) {
            return false;
        }
        let pause = self.scenario.plans.get(begun + 1).map_or(Duration::ZERO, |next| next.pause);
        (self.callers.begun, self.callers.next_call_at) = (begun + 1, self.now + pause);
        true
    }

    /// False if the thread must wait for another.
    pub fn begin(&mut self, plan: Plan) -> bool {
        let (index, callers) = (self.calls.len(), &mut self.callers);
        let session = &mut self.client.session;
        session.overlap.has_own_xids = !self.scenario.marks;
        let is_marking = self.scenario.terms.extended && session.overlap.is_marking();
        if is_marking
            && callers
                .under_way
                .iter()
                .any(|(_, step)| matches!(step, Step::AwaitingTransport(_) | Step::Encoded(_)))
        {
            return false;
        }
        let mut permit = None;
        if plan.asynchronous && callers.queue_limit.is_set() {
            let is_counted = |(other, _): &&(usize, Step)| self.calls[*other].call.asynchronous;
            let unfinished = callers.under_way.iter().filter(is_counted).count();
            permit = callers.queue_limit.admit().ok();
            let has_room = unfinished < self.scenario.queue_limit as usize;
            assert_eq!(permit.is_some(), has_room, "the queue's limit, with {unfinished} calls");
            if !has_room {
                self.reached.note(Path::QueueFull);
                return false;
            }
        }
        let allowed = session.overlap.is_allowed();
        if !plan.asynchronous && !allowed {
            if callers.turn.is_some() {
                self.reached.note(Path::WaitedForTurn);
                return false;
            }
            callers.turn = Some(index);
        }
        let one_way = !matches!(plan.expect, Expect::Reply(_));
        let mark = session.next_mark(one_way, plan.asynchronous).filter(|_| is_marking);
        callers.last_xid = mark.map_or(Xid(callers.last_xid.0.wrapping_add(1)), |(_, xid)| xid);
        let is_reused =
            |state: &CallState| state.runs > 0 && state.call.header.xid == callers.last_xid;
        assert!(!self.calls.iter().any(is_reused), "call {index} has the xid of one that has run");
        let header = CallHeader { xid: callers.last_xid, procedure: plan.procedure(index) };
        let Plan { asynchronous, idempotent, .. } = plan;
        let timeout = if let Expect::Reply(timeout) = plan.expect { timeout } else { PATIENCE };
        let has_deadline = plan.has_deadline && !one_way;
        let expect = if has_deadline { Expect::ReplyBy(self.now + timeout) } else { plan.expect };
        let call =
            Call { asynchronous, idempotent, places: plan.room > 0, ..Call::new(header, expect) };
        self.calls.push(CallState {
            plan,
            call,
            position: None,
            could_announce: false,
            may_be_overlapped: mark.is_some() && (asynchronous || allowed),
            timed_from: self.now,
            submitted_at: self.now,
            watched: false,
            timed_out: false,
            generation: 0,
            losses: None,
            runs: 0,
            ran_in: None,
            is_withdrawn: false,
            destination: Vec::new(),
            must_be_placed: false,
            lent: Vec::new(),
            cancel_at: None,
            permit,
            awaits_link: false,
        });
        let step = match self.prepare(index) {
            Some(_) => {
                let waits = self.client.session.upgrade.is_under_way();
                assert!(!asynchronous || !waits, "rdmarpc_submit waits for call {index}");
                Some(Step::AwaitingTransport(self.now + timeout))
            }
            None => self.encode(index),
        };
        self.go_on(index, step);
        true
    }

    fn go_on(&mut self, index: usize, step: Option<Step>) {
        match step {
            Some(step) => self.callers.under_way.push((index, step)),
            None => {
                self.callers.turn.take_if(|holder| *holder == index);
                let CallState { lent, destination, permit, .. } = &mut self.calls[index];
                self.callers.queue_limit.give_back(permit.take());
                let returned: Vec<_> = lent.drain(..).chain(destination.drain(..)).collect();
                assert!(
                    !self.is_leased(&returned),
                    "call {index} leaves the program's memory exposed"
                );
                returned.iter().for_each(wire::spoil);
                let named: Vec<_> = returned.into_iter().map(|span| span.downgrade()).collect();
                let is_held = named.iter().any(|span| span.upgrade().is_some());
                assert!(!is_held, "call {index} keeps the program's memory in use");
            }
        }
    }

    /// Other threads may act while a call is being encoded.
    fn encode(&mut self, index: usize) -> Option<Step> {
        let state = &mut self.calls[index];
        let bytes = content::call(state.call.header, state.plan.len);
        let lends = !state.call.is_one_way() && self.scenario.lends;
        let mut message;
        (message, state.lent) = match self.client.session.staging() {
            Some(_) => content::scatter(&mut self.random, &self.memory[CLIENT], &bytes, lends),
            None => (Message::copy_of(&bytes).unwrap(), Vec::new()),
        };
        if !state.call.is_one_way() {
            state.destination =
                destinations::allocate(&mut self.random, &self.memory[CLIENT], state.plan.room);
            message.set_destination(state.destination.clone());
        }
        let slow = self.random.u8(..4) < self.scenario.slow_to_encode;
        if slow { Some(Step::Encoded(message)) } else { self.submit(index, message) }
    }

    fn submit(&mut self, index: usize, message: Message) -> Option<Step> {
        let (call, on_link) = (self.calls[index].call, self.client.session.staging().is_some());
        if call.asynchronous && self.scenario.named.is_some() && self.prepare(index).is_some() {
            return None;
        }
        self.client.session.check().ok()?;
        let session = &self.client.session;
        self.calls[index].awaits_link = call.asynchronous
            && !session.is_disconnected()
            && !session.is_holding_calls()
            && self.scenario.named.is_some_and(|named| named != session.upgrade.transport());
        self.reached.note_if(self.calls[index].awaits_link, Path::QueuedForLink);
        let is_long = message.len() > 16 << 10 && !message.borrows() && self.random.bool();
        if is_long {
            self.client_event(|session, link| session.prepare_to_stream(link));
        }
        let streams = is_long && self.client.session.may_stream(&call);
        self.note_overlap();
        let state = &mut self.calls[index];
        (state.position, state.timed_from) = (Some(self.callers.submitted), self.now);
        state.could_announce = self.client.has_heard || self.client.remembers_server;
        state.submitted_at = self.now;
        state.generation = self.reconnection.generation;
        let is_disconnected = self.client.session.is_disconnected();
        let has_way = is_disconnected || !self.reconnection.is_server_gone;
        state.losses = has_way.then_some(self.reconnection.losses);
        self.reached.note_if(is_disconnected, Path::WaitedForConnection);
        self.callers.submitted += 1;
        self.callers.unanswered.extend((!call.is_one_way()).then_some(index));
        if streams {
            self.reached.note(Path::Streamed);
            self.client.session.submit_streamed(&call);
            self.write_client_record(Record { pace: Pace::Now, ..Record::of(message) });
            self.client_event(|session, link| session.finish_streamed(link));
        } else {
            let goes_first = self.calls[index].plan.notification.is_some();
            let is_steady = !call.is_one_way()
                && !call.asynchronous
                && self.client.session.is_steady(&mut self.client.link);
            self.reached.note_if(is_steady, Path::SteadyCall);
            self.client_event(|session, link| {
                if is_steady {
                    let exchanged = session.exchange(link, &call, message, crate::sys::Burst::ONE);
                    return assert!(!matches!(exchanged, Exchanged::Reply(_)), "no server has run");
                }
                let slot = session.submit(link, &call, message).unwrap();
                if goes_first {
                    session.put_first(link, slot);
                }
            });
            self.calls[index].is_withdrawn |= goes_first && is_disconnected;
        }
        if call.asynchronous {
            self.request_overlap();
        }
        self.reached.note_if(on_link && call.expect == Expect::Nothing, Path::OneWayOnLink);
        self.reached.note_if(on_link && call.expect == Expect::Batched, Path::BatchedOnLink);
        if call.is_one_way() {
            let departed = self.has_departed(index);
            return (!departed).then_some(Step::Departing(self.now + HANDOVER_TIMEOUT));
        }
        self.client.session.calls.watch(call.header.xid);
        let state = &mut self.calls[index];
        state.watched = true;
        let cancelled_after = state.plan.cancelled_after.filter(|_| call.asynchronous);
        state.cancel_at = cancelled_after.map(|after| self.now + after);
        Some(Step::AwaitingReply)
    }

    /// When a thread goes on, unless something happens first.
    fn wakes_at(&self, (index, step): &(usize, Step)) -> Option<Time> {
        let (session, call) = (&self.client.session, &self.calls[*index].call);
        match *step {
            Step::AwaitingTransport(deadline) if session.upgrade.is_under_way() => Some(deadline),
            Step::AwaitingReply => {
                let deadline = session.calls.deadline(call.header.xid).unwrap_or(self.now);
                Some(self.calls[*index].cancel_at.map_or(deadline, |at| at.min(deadline)))
            }
            Step::Cancelling(until) if session.holds_programs_memory(call.header.xid) => {
                Some(until)
            }
            Step::Departing(deadline) if self.is_link_behind(call.expect) => Some(deadline),
            Step::Departing(_) if !self.has_departed(*index) => None,
            _ => Some(self.now),
        }
    }

    pub fn advance_caller(&mut self) -> bool {
        let is_due = |world: &Self, place: usize| {
            world.wakes_at(&world.callers.under_way[place]).is_some_and(|time| time <= world.now)
        };
        let Some(place) = self.choose(self.callers.under_way.len(), is_due) else { return false };
        let (index, step) = self.callers.under_way.swap_remove(place);
        let next = match step {
            Step::AwaitingTransport(_)
                if self.client.link.is_some() || self.client.session.is_disconnected() =>
            {
                self.encode(index)
            }
            Step::AwaitingTransport(_) => {
                self.reached.note(Path::NamedTransportLacking);
                None
            }
            Step::Encoded(message) => self.submit(index, message),
            Step::AwaitingReply if self.calls[index].cancel_at.is_some_and(|at| at <= self.now) => {
                let xid = self.calls[index].call.header.xid;
                let waits = self.client.session.holds_programs_memory(xid);
                self.reached.note_if(waits, Path::CancelWaited);
                // The thread itself may be cancelled, which ends the wait.
                let patience = pick(&mut self.random, &[CANCEL_PATIENCE, Duration::ZERO]);
                Some(Step::Cancelling(self.now + patience))
            }
            Step::AwaitingReply => {
                if self.client.session.calls.location(self.calls[index].call.header.xid).is_some() {
                    self.note_overdue(index);
                }
                self.finish(index, true);
                None
            }
            Step::Cancelling(until) => {
                self.finish(index, until <= self.now);
                None
            }
            Step::Departing(_) if self.has_departed(index) => None,
            Step::Departing(_) => {
                self.give_up_handover();
                Some(Step::Departing(self.now + HANDOVER_TIMEOUT))
            }
        };
        self.go_on(index, next);
        true
    }

    /// Unless the server is `overdue`, that must not end the link.
    fn finish(&mut self, index: usize, overdue: bool) {
        let state = &mut self.calls[index];
        let (xid, reply_len) = (state.call.header.xid, state.plan.reply_len);
        if let Some(location) = self.client.session.calls.location(xid) {
            self.reached.note(match location {
                Location::Queued => Path::TimedOutInQueue,
                Location::OnLink => Path::TimedOutOnLink,
                Location::OnSocket => Path::TimedOutOnStream,
                Location::Taken => Path::TimedOutTaken,
            });
            // Only the end of the link takes the program's memory back.
            let on_link = matches!(location, Location::OnLink);
            self.disturbed |= overdue && on_link && state.lent.len() + state.destination.len() > 0;
            state.timed_out = true;
            self.callers.unanswered.retain(|&other| other != index);
        }
        let was_leased = self.is_leased(&self.calls[index].destination);
        self.reached.note_if(was_leased, Path::DestinationTakenBack);
        let slot = self.client.session.calls.slots.find(xid).expect("it is pending");
        match self.client_event(|session, link| session.finish(link, slot)) {
            Ok(reply) => {
                assert!(reply.to_vec() == content::reply(xid, reply_len), "reply {index} is wrong");
                self.reached.note_if(!self.scenario.terms.extended, Path::StandardReply);
                self.check_placement(index, &reply);
                if self.calls[index].plan.notification.is_none() {
                    self.reconnection.failures.0 = 0;
                }
            }
            Err(error) => self.check_failure(index, &error),
        }
    }

    fn check_failure(&mut self, index: usize, error: &RpcError) {
        let (standard, timed_out) = (!self.scenario.terms.extended, self.calls[index].timed_out);
        if timed_out && error.status == RPC_TIMEDOUT {
            return;
        }
        let may_be_refused = self.may_outgrow_chunks(index) || self.has_lacked_memory();
        if error.detail[0] == libc::EPROTONOSUPPORT {
            let call = &mut self.calls[index];
            assert!(call.runs == 0 && self.scenario.named.is_some(), "call {index} lacks no link");
            call.is_withdrawn = true;
            self.reached.note(Path::QueuedForLinkInVain);
        } else if standard && error.detail[0] == libc::EMSGSIZE && may_be_refused {
            self.reached.note(Path::StandardRefused);
        } else if self.scenario.reconnects {
            self.check_interruption(index, error);
        } else {
            assert!(standard && self.disturbed && !timed_out, "call {index} failed: {error:?}");
        }
    }

    pub fn callers_timer(&self) -> Option<Time> {
        let next = match self.callers.stage {
            Stage::Closing(deadline) => Some(deadline),
            _ => Some(self.callers.next_call_at).filter(|&time| time > self.now),
        };
        self.callers.under_way.iter().filter_map(|caller| self.wakes_at(caller)).chain(next).min()
    }

    /// Whether a thread waits for something other than a reply, and only a timer would end that.
    pub fn is_a_caller_stuck(&self) -> bool {
        let is_stuck = |(_, step): &(usize, Step)| match step {
            Step::AwaitingTransport(_) => !matches!(self.attempt, Some(Attempt::Ignored)),
            Step::AwaitingReply | Step::Cancelling(_) => false,
            _ => true,
        };
        matches!(self.callers.stage, Stage::Closing(_))
            || self.callers.under_way.iter().any(is_stuck)
    }
}

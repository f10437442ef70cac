//! Starting a connection's calls, and noting that their handlers have returned.

use super::{Connection, State, arguments, signal_unread};
use crate::config::Transport;
use crate::fabric;
use crate::message::Message;
use crate::proto::server::{Call, Polled, Status, Ticket};
use crate::runtime::server::{
    Concurrency, Dispatcher, Endpoint, Incoming, More, Next, Route, mode, reactor, turns,
};
use crate::runtime::spin;
use crate::sys::Time;
use crate::sys::sync::ProcessGuard;
use std::sync::Arc;

type Guard<'a> = ProcessGuard<'a, State>;

/// Who asks a connection for its next call, and what becomes of the answer.
pub trait Taker: Sized {
    type Result;

    fn dispatcher(&self) -> Dispatcher;

    /// One that is [granted](Dispatcher::grant) the same calls outright, and costs less to name.
    #[inline(always)]
    fn plain_dispatcher(&self) -> Dispatcher {
        self.dispatcher()
    }

    fn follow(self, next: Next) -> Self::Result;

    /// The same for a call that has come while the connection was steady.
    #[inline(always)]
    fn run(self, call: Incoming) -> Self::Result {
        self.follow(Next::Call(call))
    }
}

impl Taker for Dispatcher {
    type Result = Next;

    fn dispatcher(&self) -> Dispatcher {
        *self
    }

    fn follow(self, next: Next) -> Next {
        next
    }
}

impl State {
    /// See [`ServerSession::is_steady`](crate::proto::server::ServerSession::is_steady). It holds only until
    /// the mode changes.
    #[inline]
    fn is_steady(&self, endpoint: &Endpoint) -> bool {
        self.link.is_some()
            && self.session.is_steady()
            && self.reading == self.session.wants_records()
            && self.row.is_described()
            && !self.admission.is_stalled()
            && turns::spell() == 0
            && !endpoint.is_wrapped()
            && self.session.workers == endpoint.has_workers()
    }

    /// Unlocks it, and says whether it is steady.
    #[inline(always)]
    fn unlock(mut guard: Guard, endpoint: &Endpoint) {
        let is_steady = guard.is_steady(endpoint);
        if is_steady {
            guard.steady_calls = guard.outlook(true, endpoint.is_grouped());
        }
        guard.unlock_as(is_steady);
    }

    /// For a call that `is_last` if no other is ready, and more may come.
    #[inline(always)]
    fn outlook(&self, is_last: bool, is_told_of_more: bool) -> (Concurrency, More) {
        let session = &self.session;
        let concurrency = match session.client_overlaps() {
            _ if session.workers => Concurrency::Running,
            true => Concurrency::Deferred,
            false => Concurrency::Alone,
        };
        let more = match () {
            () if !is_last => More::Likely,
            () if is_told_of_more && !session.workers => More::No,
            () if session.client_overlaps() => More::Likely,
            () => More::Unlikely,
        };
        (concurrency, more)
    }

    /// Hands out a call that the session has started.
    #[inline(always)]
    fn hand_out(
        &mut self,
        message: Message,
        route: Route,
        (concurrency, more): (Concurrency, More),
    ) -> Incoming {
        let Self { session, row, .. } = self;
        row.start(|| (session.running() == 1).then_some(0));
        spin::note_message(message.len());
        Incoming { message, route, concurrency, more, noticed: Time::ZERO, quick: None }
    }
}

impl Connection {
    /// See [`Source::next_within`](crate::runtime::server::Source::next_within). The endpoint must not be
    /// wrapped.
    #[inline(always)]
    pub fn next_call<T: Taker>(&self, endpoint: &Arc<Endpoint>, polls: u32, taker: T) -> T::Result {
        let (mut guard, is_steady) = self.state.lock_and_tell();
        if !is_steady || guard.mode_changes != mode::changes() || !guard.session.has_thread() {
            let next = self.next_with_care(endpoint, guard, taker.dispatcher(), polls);
            return taker.follow(next);
        }
        let (state, burst) = guard.with_burst(polls);
        let State { session, link, .. } = state;
        let next = match session.poll_for_call(link, burst) {
            Polled::Call(message, call) => {
                if let Some(quick) = taker.plain_dispatcher().grant(|| &message)
                    && session.start_steadily(message.len())
                {
                    let route = Route::Link(Ticket::Plain(call));
                    let call = state.hand_out(message, route, state.steady_calls);
                    guard.unlock_as(true);
                    return taker.run(Incoming { quick, ..call });
                }
                session.keep_ready(message, call);
                self.next_after_poll(endpoint, guard, taker.dispatcher(), true)
            }
            Polled::Nothing => Self::find_nothing(endpoint, guard),
            Polled::Other(received) => {
                let moved = session.take_other(link, received.map(Some));
                self.next_after_poll(endpoint, guard, taker.dispatcher(), moved)
            }
        };
        taker.follow(next)
    }

    #[inline(never)]
    fn find_nothing(endpoint: &Arc<Endpoint>, mut state: Guard) -> Next {
        // Such an endpoint is left without being armed.
        if endpoint.is_grouped() {
            Self::await_memory(endpoint, &mut state);
        }
        let is_receiving = state.link.as_ref().is_some_and(|link| link.is_receiving());
        state.unlock_as(true);
        if is_receiving { Next::Progress } else { Next::Idle }
    }

    /// The same where something may need attention.
    #[inline(never)]
    pub(super) fn next_with_care(
        &self,
        endpoint: &Arc<Endpoint>,
        mut guard: Guard,
        dispatcher: Dispatcher,
        polls: u32,
    ) -> Next {
        let (state, mut burst) = guard.with_burst(polls);
        state.follow_mode(endpoint);
        let awaited = (turns::spell() != 0).then(|| Self::await_turn(endpoint, state)).flatten();
        let moved = awaited.unwrap_or_else(move || {
            let State { session, link, .. } = state;
            while session.status() != Status::Ready && link.is_some() {
                if session.poll_link(link) || link.as_ref().is_some_and(|link| link.is_receiving())
                {
                    return true;
                } else if !burst.pause() {
                    break;
                }
            }
            false
        });
        self.next_after_poll(endpoint, guard, dispatcher, moved)
    }

    /// After a poll of the link that has `moved` or not.
    #[inline(never)]
    fn next_after_poll(
        &self,
        endpoint: &Arc<Endpoint>,
        mut state: Guard,
        dispatcher: Dispatcher,
        moved: bool,
    ) -> Next {
        let next = self.next_ready(endpoint, &mut state, dispatcher, moved);
        self.follow_up(endpoint, &mut state);
        // The handler may block, and then another thread must find the calls that are left.
        if matches!(next, Next::Call(_)) && state.session.workers && Self::has_work(&state) {
            if dispatcher == Dispatcher::Offered {
                endpoint.notify()
            } else {
                endpoint.start_polling()
            }
        }
        State::unlock(state, endpoint);
        next
    }

    /// Decides for a dispatcher that was not granted a call outright. `None` grants it.
    #[inline(never)]
    fn refuse(state: &mut State, dispatcher: Dispatcher) -> Option<Next> {
        let State { session, link, admission, .. } = state;
        // The credits bound their number.
        (0..fabric::MAX_RECEIVES).take_while(|_| session.poll_link(link)).for_each(drop);
        if session.status() != Status::Ready {
            return Some(Next::Progress);
        }
        admission.decide(dispatcher, session.ready().len()).err().map(Next::Held)
    }

    /// The next of the calls that are ready.
    #[inline(always)]
    fn next_ready(
        &self,
        endpoint: &Arc<Endpoint>,
        state: &mut State,
        dispatcher: Dispatcher,
        moved: bool,
    ) -> Next {
        match state.session.status() {
            Status::Ready => {}
            Status::Closed => return Next::Closed,
            status => {
                state.admission.none_can_start(status == Status::Blocked);
                if endpoint.is_grouped() {
                    Self::await_memory(endpoint, state);
                }
                return if moved { Next::Progress } else { Next::Idle };
            }
        }
        if !state.admission.is_granted(dispatcher, || &state.session.ready()[0].message)
            && let Some(refusal) = Self::refuse(state, dispatcher)
        {
            return refusal;
        }
        let Some(Call { mut message, mut ticket, noticed }) =
            state.session.start_call(&mut state.link)
        else {
            return Next::Closed;
        };
        if let Some(call) = ticket.as_mut().and_then(Ticket::take_on_demand) {
            arguments::attach(&mut message, endpoint, call);
        }
        state.admission.started(dispatcher, state.session.ready().len());
        if !state.row.is_described() {
            self.describe(state, Transport::Tcp, format_args!("the client asked for no upgrade"));
        }
        let (route, is_last) =
            (ticket.map_or(Route::Stream, Route::Link), state.session.awaits_calls());
        let is_told_of_more = state.link.is_none() || moved && endpoint.is_grouped();
        let outlook = state.outlook(is_last, is_told_of_more);
        Next::Call(Incoming { noticed, ..state.hand_out(message, route, outlook) })
    }

    /// Must follow each look for a call.
    #[inline(always)]
    fn follow_up(&self, endpoint: &Arc<Endpoint>, state: &mut State) {
        if !state.session.actions.is_empty() || !state.session.ready().is_empty() || !state.reading
        {
            self.attend_to_waiting(endpoint, state);
        }
    }

    #[inline(never)]
    fn attend_to_waiting(&self, endpoint: &Arc<Endpoint>, state: &mut State) {
        self.perform(endpoint, state);
        if state.session.ready().back().is_some_and(|call| call.noticed == Time::ZERO) {
            state.session.notice_calls(reactor::round());
        }
        if !state.reading && state.wants_records() {
            state.reading = true;
            endpoint.set_reading(true);
            signal_unread(endpoint);
        }
    }

    /// See [`Source::finish`](crate::runtime::server::Source::finish).
    #[inline(always)]
    pub fn finish_call(&self, endpoint: &Arc<Endpoint>) {
        let (mut state, is_steady) = self.state.lock_and_tell();
        if is_steady && !state.row.is_timing() {
            state.session.finish_steadily();
            state.unlock_as(true);
        } else {
            self.finish_with_care(endpoint, state);
        }
    }

    #[inline(never)]
    fn finish_with_care(&self, endpoint: &Arc<Endpoint>, mut guard: Guard) {
        let state = &mut *guard;
        state.session.finish_call();
        state.row.finish(0, true);
        let closing = state.closing.take_if(|_| state.session.running() == 0);
        self.perform(endpoint, state);
        if state.admission.is_stalled() {
            self.notify_if_needed(endpoint, state);
        }
        State::unlock(guard, endpoint);
        if closing.is_some() {
            endpoint.service.ended();
        }
    }
}

//! One endpoint's turn: its calls are asked for, and run or handed off.

use crate::runtime::server::any_source::AnySource;
use crate::runtime::server::connection::Taker;
use crate::runtime::server::{Dispatcher, Endpoint, Incoming, Next};
use crate::runtime::spin::PollStatus;
use crate::sys::Time;
use rustix::event::epoll::EventFlags;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

/// An endpoint's turn ends after this many calls, or at the kernel's next tick.
const BATCH: usize = 16;

/// What a thread that drives a reactor does with the calls that it finds.
pub trait Role {
    /// Whether this is one of the program's threads. Only those close and unwrap transports.
    const IS_PROGRAM: bool = false;

    fn dispatcher(&self) -> Dispatcher;

    /// See [`Taker::plain_dispatcher`].
    #[inline(always)]
    fn plain_dispatcher(&self) -> Dispatcher {
        self.dispatcher()
    }

    fn run(&mut self, endpoint: &Arc<Endpoint>, call: &mut Incoming);

    /// Sees that other threads run `calls` more of the endpoint's; false if there are none to.
    fn hand_off(&mut self, endpoint: &Arc<Endpoint>, calls: usize) -> bool;

    /// Whether a loop of the program's reports the sockets in its lists.
    fn leaves_listed(&self) -> bool {
        false
    }

    /// Does work that is not of this reactor, such as a call on offer; false if there is none.
    fn run_offered(&mut self) -> bool {
        false
    }

    /// The thread has waited this long for work.
    fn note_idle(&mut self, _idle: Duration, _now: Time) {}

    fn is_over(&self) -> bool {
        false
    }
}

/// How an endpoint's turn ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Served {
    /// It has nothing more.
    Idle(PollStatus),
    Over(PollStatus),
    /// It may have more calls.
    Cut,
}

impl Served {
    pub(super) fn found(self) -> PollStatus {
        if let Self::Idle(found) | Self::Over(found) = self { found } else { PollStatus::Done }
    }
}

/// Runs some of an endpoint's calls.
#[inline(never)]
pub fn serve<R: Role>(role: &mut R, endpoint: &Arc<Endpoint>) -> Served {
    take_turn(role, endpoint, None)
}

/// The same. If the reactor is going to poll the endpoint anyway, it may do so up to `polls` times
/// for the first call.
#[inline(always)]
pub(super) fn take_turn<R: Role>(
    role: &mut R,
    endpoint: &Arc<Endpoint>,
    polls: Option<u32>,
) -> Served {
    let (turn, polls) =
        (TurnStart { role, endpoint, is_polled: polls.is_some() }, polls.unwrap_or(1));
    match &endpoint.source {
        AnySource::Connection(it) if is_servable(endpoint) => it.next_call(endpoint, polls, turn),
        _ => {
            let next = ask(endpoint, turn.dispatcher(), polls);
            turn.follow(next)
        }
    }
}

/// A turn that has yet to have its first answer.
struct TurnStart<'a, R> {
    role: &'a mut R,
    endpoint: &'a Arc<Endpoint>,
    is_polled: bool,
}

impl<R: Role> Taker for TurnStart<'_, R> {
    type Result = Served;

    #[inline(always)]
    fn dispatcher(&self) -> Dispatcher {
        self.role.dispatcher()
    }

    #[inline(always)]
    fn plain_dispatcher(&self) -> Dispatcher {
        self.role.plain_dispatcher()
    }

    #[inline(always)]
    fn follow(self, next: Next) -> Served {
        match next {
            Next::Idle => Served::Idle(PollStatus::Nothing),
            Next::Call(call) => self.run(call),
            Next::Member { member, more: false } => {
                Served::Over(serve_member(self.role, &member).found().max(PollStatus::Progress))
            }
            mut next => go_on_with_turn(self.role, self.endpoint, self.is_polled, &mut next),
        }
    }

    #[inline(always)]
    fn run(self, call: Incoming) -> Served {
        let Self { role, endpoint, is_polled } = self;
        if !call.more.is_last(is_polled) {
            return go_on_with_turn(role, endpoint, is_polled, &mut Next::Call(call));
        }
        // All that it holds is taken.
        role.run(endpoint, &mut ManuallyDrop::new(call));
        Served::Idle(PollStatus::Done)
    }
}

#[inline(always)]
fn is_servable(endpoint: &Endpoint) -> bool {
    endpoint.is_registered() && !endpoint.is_wrapped()
}

#[inline(always)]
fn ask(endpoint: &Arc<Endpoint>, dispatcher: Dispatcher, polls: u32) -> Next {
    let dispatcher = if is_servable(endpoint) { dispatcher } else { Dispatcher::Peek };
    endpoint.source.next_within(endpoint, dispatcher, polls)
}

/// For a turn that the endpoint's first answer, in `next`, has not ended.
#[inline(never)]
fn go_on_with_turn<R: Role>(
    role: &mut R,
    endpoint: &Arc<Endpoint>,
    is_polled: bool,
    next: &mut Next,
) -> Served {
    let (mut found, mut tick, mut dispatcher) = (PollStatus::Nothing, None, role.dispatcher());
    for round in 0..BATCH {
        if round > 0 {
            *next = ask(endpoint, dispatcher, 1);
        }
        match *next {
            Next::Call(ref mut call) => {
                let is_last = call.more.is_last(is_polled);
                if !is_last && tick.is_none() {
                    tick = Some(Time::last_tick());
                }
                role.run(endpoint, call);
                if role.is_over() {
                    return Served::Cut;
                } else if is_last {
                    return Served::Idle(PollStatus::Done);
                } else if tick != Some(Time::last_tick()) {
                    return Served::Cut;
                }
                (found, dispatcher) = (PollStatus::Done, role.dispatcher());
            }
            Next::Member { ref member, more } => {
                let began = more.then(|| *tick.get_or_insert_with(Time::last_tick));
                let served = serve_member(role, member);
                found = found.max(served.found()).max(PollStatus::Progress);
                // A handler's child must not ask its parent's group.
                if served == Served::Cut
                    || began.is_none_or(|began| began != Time::last_tick())
                    || role.is_over()
                {
                    return Served::Over(found);
                }
            }
            Next::Progress if endpoint.is_grouped() => found = found.max(PollStatus::Progress),
            Next::Progress => return Served::Over(found.max(PollStatus::Progress)),
            Next::Idle => return Served::Idle(found),
            _ if !endpoint.is_registered() => return Served::Over(found),
            Next::Held(_) | Next::Closed if endpoint.is_wrapped() => {
                return serve_wrapped::<R>(endpoint);
            }
            Next::Held(calls) if role.hand_off(endpoint, calls) => return Served::Over(found),
            Next::Held(_) => dispatcher = Dispatcher::Any,
            Next::Closed => {
                if R::IS_PROGRAM {
                    endpoint.service.destroy(endpoint)
                } else {
                    endpoint.move_to(None)
                }
                return Served::Over(PollStatus::Done);
            }
        }
    }
    Served::Cut
}

/// Serves an endpoint that its group has named, which will not name it again for the same news.
#[inline(never)]
pub(super) fn serve_member<R: Role>(role: &mut R, member: &Arc<Endpoint>) -> Served {
    let served = take_turn(role, member, None);
    if !matches!(served, Served::Idle(_)) {
        member.start_polling();
    }
    served
}

/// Runs a call through the program's own operations.
fn serve_wrapped<R: Role>(endpoint: &Arc<Endpoint>) -> Served {
    if !R::IS_PROGRAM {
        endpoint.move_to(None);
    } else if endpoint.service.run_wrapped(endpoint) {
        return Served::Cut;
    }
    Served::Over(PollStatus::Done)
}

/// Serves an endpoint whose own socket is ready.
pub fn serve_socket<R: Role>(role: &mut R, endpoint: &Arc<Endpoint>, events: EventFlags) -> Served {
    if endpoint.is_wrapped() && endpoint.is_registered() && events != EventFlags::OUT {
        let mut served = serve_wrapped::<R>(endpoint);
        // Only the program's own receive may read, and only the library's own transports write.
        endpoint.source.event(endpoint, endpoint.fd, events & EventFlags::OUT);
        while served == Served::Cut && !endpoint.source.may_postpone() && !role.is_over() {
            served = serve_wrapped::<R>(endpoint);
        }
        return served;
    }
    if !endpoint.is_registered() {
        endpoint.refresh();
    }
    let events = if endpoint.is_registered() { events } else { events & EventFlags::OUT };
    endpoint.source.event(endpoint, endpoint.fd, events);
    serve(role, endpoint)
}

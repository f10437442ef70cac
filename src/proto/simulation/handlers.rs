//! The server program: handlers that reply at once, from a child, later or never.

use super::arguments::Arguments;
use super::content;
use super::coverage::Path;
use super::scenario::Answer;
use super::wire::{self, SERVER};
use super::world::World;
use crate::message::Message;
use crate::pool::Span;
use crate::proto::Pace;
use crate::proto::server::{Call, Leaving, Replied, Status, Ticket};
use crate::sys::Time;
use std::time::Duration;

/// How long `svc_sendreply` waits to get its buffer back, and for a reply to be fetched.
pub const LOAN_PATIENCE: Duration = Duration::from_secs(4);
const FETCH_PATIENCE: Duration = Duration::from_millis(100);

enum Step {
    Decoding(Ticket, Box<Arguments>),
    Running(Option<Ticket>),
    /// `svc_sendreply` waits, with the program's buffers that the reply is sent from.
    Replying {
        reply: Leaving,
        until: Time,
        lent: Vec<Span>,
    },
    /// With the ticket, unless it has been used.
    Returning(Option<Ticket>),
}

struct Thread {
    index: usize,
    step: Step,
    /// Otherwise it sends a deferred reply.
    in_handler: bool,
}

#[derive(Default)]
pub struct Handlers {
    threads: Vec<Thread>,
    /// In the order deferred.
    deferred: Vec<(usize, Option<Ticket>)>,
    /// The position of the latest call to start.
    pub latest: Option<usize>,
}

impl Handlers {
    pub fn running(&self) -> usize {
        self.threads.iter().filter(|thread| thread.in_handler).count()
    }

    /// The calls that have started, and whose replies the program has yet to make.
    pub fn unreplied(&self) -> impl Iterator<Item = usize> {
        let running = self
            .threads
            .iter()
            .filter(|thread| matches!(thread.step, Step::Decoding(..) | Step::Running(_)));
        running.map(|thread| thread.index).chain(self.deferred.iter().map(|(index, _)| *index))
    }

    /// Whether one waits for arguments that are to come by the stream.
    pub fn await_resend(&self) -> bool {
        let awaits =
            |thread: &Thread| matches!(&thread.step, Step::Decoding(_, it) if it.await_resend());
        self.threads.iter().any(awaits)
    }

    pub fn note_stream_read(&mut self) {
        for thread in &mut self.threads {
            if let Step::Decoding(_, arguments) = &mut thread.step {
                arguments.has_news = true;
            }
        }
    }

    pub fn are_replying(&self) -> bool {
        !self.threads.is_empty()
    }

    pub fn are_done(&self) -> bool {
        self.threads.is_empty() && self.deferred.is_empty()
    }

    pub fn timer(&self) -> Option<Time> {
        let until = |thread: &Thread| match thread.step {
            Step::Decoding(_, ref arguments) => Some(arguments.until),
            Step::Replying { until, .. } => Some(until),
            _ => None,
        };
        self.threads.iter().filter_map(until).min()
    }
}

impl World {
    pub fn start_handler(&mut self) -> bool {
        match self.server.session.status() {
            Status::Ready => {}
            Status::Closed if self.server.link.is_some() => {
                self.server_event(|session, link| session.close(link));
                return true;
            }
            _ => return false,
        }
        let Call { message, mut ticket, .. } =
            self.server_event(|session, link| session.start_call(link)).expect("it was ready");
        let index = self.index_of(message.xid().unwrap());
        let on_demand = ticket.as_mut().and_then(|ticket| ticket.take_on_demand());
        self.check_start(index, &message, on_demand.as_deref());
        self.check_start_in_drain(index);
        self.plan_callbacks(index);
        if on_demand.is_some() && self.calls[index].call.asynchronous && self.random.bool() {
            self.calls[index].cancel_at = Some(self.now);
        }
        let step = match (ticket, on_demand) {
            (Some(ticket), Some(call)) => Step::Decoding(ticket, Arguments::new(call, self.now)),
            (ticket, _) => Step::Running(ticket),
        };
        self.handlers.threads.push(Thread { index, step, in_handler: true });
        true
    }

    fn is_handler_due(&self, place: usize) -> bool {
        let Thread { index, ref step, .. } = self.handlers.threads[place];
        match *step {
            Step::Decoding(_, ref arguments) => self.are_arguments_due(arguments),
            Step::Running(_) => {
                !self.calls[index].plan.awaits_callbacks || self.callbacks.are_over_for(index)
            }
            Step::Replying { reply, until, .. } => {
                until <= self.now || self.server.session.has_left(&self.server.link, reply)
            }
            Step::Returning(_) => true,
        }
    }

    pub fn advance_handler(&mut self) -> bool {
        let Some(place) = self.choose(self.handlers.threads.len(), Self::is_handler_due) else {
            return false;
        };
        let Thread { index, step, in_handler } = self.handlers.threads.swap_remove(place);
        let next = match (step, self.calls[index].plan.answer) {
            (Step::Decoding(ticket, arguments), _) => {
                match self.advance_arguments(index, arguments) {
                    Some(arguments) => Some(Step::Decoding(ticket, arguments)),
                    // Without its arguments it replies too, as with `svcerr_decode`.
                    None => Some(Step::Running(Some(ticket))),
                }
            }
            (Step::Running(_), Answer::Crash) => {
                self.restart_server();
                None
            }
            (Step::Running(ticket), Answer::InHandler) => Some(self.reply(index, ticket)),
            (Step::Running(ticket), Answer::FromChild) => {
                self.reached.note_if(ticket.is_some(), Path::RepliedBeforeDeclining);
                self.reply(index, None);
                Some(Step::Returning(ticket))
            }
            (Step::Running(ticket), Answer::Never) => Some(Step::Returning(ticket)),
            (Step::Running(ticket), Answer::Deferred | Answer::TooLate) => {
                self.defer(index, ticket);
                Some(Step::Returning(None))
            }
            (Step::Replying { reply, lent, .. }, _) => {
                let left = self.server.session.has_left(&self.server.link, reply);
                self.reached.note_if(!left, Path::StoppedWaiting);
                self.server_event(|session, link| session.stop_waiting(link, reply));
                lent.iter().for_each(wire::spoil);
                Some(Step::Returning(None))
            }
            (Step::Returning(ticket), _) => {
                self.server_event(|session, link| {
                    if let Some(ticket) = ticket {
                        session.decline(link, &ticket);
                    }
                    in_handler.then(|| session.finish_call());
                });
                None
            }
        };
        self.handlers.threads.extend(next.map(|step| Thread { index, step, in_handler }));
        self.notify_if_short_of_memory();
        true
    }

    fn defer(&mut self, index: usize, ticket: Option<Ticket>) {
        let on_link = ticket.is_some();
        let kept = ticket
            .and_then(|ticket| self.server_event(|session, link| session.defer(link, ticket)));
        self.reached.note(match kept {
            Some(_) => Path::StandardDeferred,
            None if on_link => Path::DeferredOnLink,
            None => Path::DeferredOnStream,
        });
        self.handlers.deferred.push((index, kept));
    }

    pub fn send_deferred_reply(&mut self) -> bool {
        let is_due = |world: &Self, place: usize| {
            let index = world.handlers.deferred[place].0;
            world.calls[index].plan.answer != Answer::TooLate
                || !world.callers.unanswered.contains(&index)
        };
        let Some(place) = self.choose(self.handlers.deferred.len(), is_due) else { return false };
        self.reached.note_if(place > 0, Path::DeferredOutOfOrder);
        let (index, ticket) = self.handlers.deferred.remove(place);
        let step = self.reply(index, ticket);
        self.handlers.threads.push(Thread { index, step, in_handler: false });
        true
    }

    /// `svc_sendreply`
    fn reply(&mut self, index: usize, ticket: Option<Ticket>) -> Step {
        let call = &self.calls[index];
        let bytes = content::reply(call.call.header.xid, call.plan.reply_len);
        let Some(ticket) = ticket else {
            self.write_server_record(bytes, Pace::Now);
            return Step::Returning(None);
        };
        let (mut message, lent) = match self.server.session.staging(&ticket) {
            Some(_) => content::scatter(&mut self.random, &self.memory[SERVER], &bytes, true),
            None => (Message::copy_of(&bytes).unwrap(), Vec::new()),
        };
        content::note_item(&mut message);
        let replied = self.server_event(|session, link| {
            let was_steady = session.is_steady();
            let replied = session.reply(link, &ticket, message);
            let stays_steady = was_steady && matches!(replied, Replied::Sent);
            assert!(!stays_steady || session.is_steady(), "reply {index} needs attention");
            replied
        });
        let is_written = !matches!(replied, Replied::Diverted(_) | Replied::Lost);
        self.calls[index].must_be_placed = is_written && self.fits_destination(index);
        match replied {
            Replied::Sent | Replied::AwaitsMemory => {}
            Replied::Leaving(Leaving::Outgrown(..)) if self.server.session.is_slow_to_fetch => {}
            Replied::Leaving(reply @ Leaving::Outgrown(..)) => {
                self.reached.note(Path::ReplyOutgrown);
                return Step::Replying { reply, until: self.now + FETCH_PATIENCE, lent };
            }
            Replied::Leaving(reply) => {
                self.reached.note(Path::ReplyBorrowed);
                return Step::Replying { reply, until: self.now + LOAN_PATIENCE, lent };
            }
            Replied::Diverted(message) => {
                self.reached.note(Path::ReplyDiverted);
                self.write_server_record(message.to_vec(), Pace::Now);
            }
            Replied::Lost => assert!(
                !self.scenario.terms.extended && (self.disturbed || self.may_outgrow_chunks(index)),
                "reply {index} was lost"
            ),
        }
        lent.iter().for_each(wire::spoil);
        Step::Returning(None)
    }
}

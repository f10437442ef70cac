//! A handler's wait for arguments that are read on demand, as after `rdmarpc_svc_place`.

use super::coverage::Path;
use super::handlers::LOAN_PATIENCE;
use super::scenario::pick;
use super::wire::{self, SERVER};
use super::world::World;
use super::{content, destinations};
use crate::message::Message;
use crate::pool::Span;
use crate::proto::rpcrdma::{Missing, Pull};
use crate::proto::server::{Leaving, OnDemand, Resent};
use crate::sys::Time;

enum Step {
    Unread,
    Reading(Pull, Leaving),
    /// The link has ended, and the client's copy is to come by the stream.
    AwaitingResend,
}

pub struct Arguments {
    call: Box<OnDemand>,
    step: Step,
    pub until: Time,
    /// The handler's memory for them.
    destination: Vec<Span>,
    /// The stream has brought something since the handler last looked.
    pub has_news: bool,
}

impl Arguments {
    pub fn new(call: Box<OnDemand>, now: Time) -> Box<Self> {
        Self { call, step: Step::Unread, until: now, destination: Vec::new(), has_news: true }
            .into()
    }

    pub fn await_resend(&self) -> bool {
        matches!(self.step, Step::AwaitingResend)
    }
}

impl World {
    pub fn are_arguments_due(&self, arguments: &Arguments) -> bool {
        arguments.until <= self.now
            || match arguments.step {
                Step::Unread => true,
                Step::Reading(_, reading) => {
                    self.server.session.has_left(&self.server.link, reading)
                }
                Step::AwaitingResend => arguments.has_news,
            }
    }

    /// Gives them back while the handler must wait.
    pub fn advance_arguments(
        &mut self,
        index: usize,
        mut arguments: Box<Arguments>,
    ) -> Option<Box<Arguments>> {
        let pull = match std::mem::replace(&mut arguments.step, Step::AwaitingResend) {
            Step::Unread if self.random.u8(..6) == 0 => {
                self.reached.note(Path::ArgumentsLeftUnread);
                return None;
            }
            Step::Unread => {
                let room = pick(&mut self.random, &[0, 2000, 20 << 10]);
                let spans = destinations::allocate(&mut self.random, &self.memory[SERVER], room);
                arguments.destination = spans.clone();
                let begun =
                    self.server_event(|session, link| session.pull(link, &arguments.call, spans));
                if let Some((pull, reading)) = begun {
                    arguments.step = Step::Reading(pull, reading);
                    arguments.until = self.now + LOAN_PATIENCE;
                    return Some(arguments);
                }
                None
            }
            Step::Reading(pull, reading) => {
                self.server_event(|session, link| session.stop_waiting(link, reading));
                Some(pull)
            }
            Step::AwaitingResend => return self.look_for_resend(index, arguments),
        };
        if !self.server.session.has_link_of(&arguments.call) {
            (arguments.until, arguments.has_news) = (self.now + LOAN_PATIENCE, true);
            return Some(arguments);
        }
        let Arguments { call, destination, .. } = *arguments;
        let Missing::Chunks(unread) = call.missing else { unreachable!("only chunks are pulled") };
        let whole = unread.assemble(pull.expect("the link has the open call")).unwrap();
        self.check_arguments(index, &whole);
        assert_eq!(
            whole.borrows(),
            !destination.is_empty(),
            "the arguments of {index} are misplaced"
        );
        self.reached.note(if whole.borrows() {
            Path::ArgumentsPlaced
        } else {
            Path::ArgumentsRead
        });
        destination.iter().for_each(wire::spoil);
        None
    }

    fn look_for_resend(
        &mut self,
        index: usize,
        mut arguments: Box<Arguments>,
    ) -> Option<Box<Arguments>> {
        match arguments.call.take_resent() {
            Resent::Whole(whole) => {
                self.check_arguments(index, &whole);
                self.reached.note(Path::ArgumentsResent);
            }
            Resent::Never => {
                assert!(self.calls[index].timed_out, "the arguments of {index} are lost");
                self.reached.note(Path::ArgumentsWithdrawn);
            }
            Resent::NotYet
                if self.server.session.has_room_for_records() && self.now < arguments.until =>
            {
                arguments.has_news = false;
                return Some(arguments);
            }
            Resent::NotYet => {}
        }
        None
    }

    fn check_arguments(&self, index: usize, whole: &Message) {
        let state = &self.calls[index];
        let intact = whole.to_vec() == content::call(state.call.header, state.plan.len);
        assert!(intact, "the arguments of {index} are damaged");
    }
}

//! The server program's calls to its client, as on a handle from `rdmarpc_svc_callback`.

use super::coverage::Path;
use super::scenario::{Answer, PROGRAM, Peer, pick};
use super::world::World;
use super::{INLINE, content};
use crate::message::Message;
use crate::proto::client::Outcome;
use crate::sys::Time;
use crate::wire::rpc::{CallHeader, Procedure, Xid};
use crate::wire::rpcrdma::Header;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Planned,
    /// Until it times out.
    Awaited(Time),
    Over,
}

pub struct Callback {
    pub header: CallHeader,
    pub len: usize,
    pub reply_len: usize,
    pub answer: Answer,
    /// The client makes a call before it answers.
    pub makes_call: bool,
    /// Of the connection that it is made on.
    pub generation: usize,
    pub came_by_stream: bool,
    pub was_resent: bool,
    pub has_run: bool,
    /// `None` if it is one-way.
    timeout: Option<Duration>,
    /// The call whose handler makes it.
    cause: usize,
    step: Step,
    /// It has been sent, and not been given up.
    must_run: bool,
}

#[derive(Default)]
pub struct Callbacks {
    /// In the order made.
    pub all: Vec<Callback>,
    /// The session has said that one has its outcome.
    pub is_answered: bool,
}

impl Callbacks {
    pub fn index_of(&self, xid: Xid) -> usize {
        self.all.iter().position(|callback| callback.header.xid == xid).expect("it was made")
    }

    /// Whether all that the handler of this call makes are over.
    pub fn are_over_for(&self, cause: usize) -> bool {
        self.all.iter().all(|callback| callback.cause != cause || callback.step == Step::Over)
    }

    fn deadlines(&self) -> impl Iterator<Item = (Time, usize)> {
        self.all.iter().enumerate().filter_map(|(index, callback)| match callback.step {
            Step::Awaited(deadline) => Some((deadline, index)),
            _ => None,
        })
    }

    pub fn timer(&self) -> Option<Time> {
        self.deadlines().map(|(deadline, _)| deadline).min()
    }

    /// The server's end of the connection has gone.
    pub fn forget_callers(&mut self) {
        self.all.iter_mut().for_each(|it| (it.step, it.must_run) = (Step::Over, false));
    }

    /// Nothing moves, though the client is serving.
    pub fn check_none_is_stuck(&self) {
        for (index, callback) in self.all.iter().enumerate() {
            assert!(callback.has_run || !callback.must_run, "callback {index} was lost");
            let waits_in_vain = callback.answer == Answer::Never;
            assert!(callback.step == Step::Over || waits_in_vain, "callback {index} is stuck");
        }
    }
}

fn fits_send(len: usize) -> bool {
    Header::MIN_LEN + len <= INLINE
}

impl World {
    /// The handler of this call has started.
    pub fn plan_callbacks(&mut self, cause: usize) {
        let (plan, random) = (self.calls[cause].plan, &mut self.random);
        for _ in 0..plan.callbacks {
            let timeout = match random.u8(..8) {
                0 | 1 => None,
                2 => Some(Duration::from_micros(random.u64(1..100))),
                _ => Some(Duration::from_secs(50)),
            };
            let answer = match random.u8(..8) {
                0 | 1 => Answer::Deferred,
                // A standard client returns a credit only with a reply.
                _ if self.scenario.peer == Peer::Standard => Answer::InHandler,
                2..6 if timeout.is_none() => Answer::Never,
                2 if !plan.awaits_callbacks => Answer::Never,
                _ => Answer::InHandler,
            };
            let near = [0, 0, 0, 0, 0, 0, INLINE - 100, 4000];
            let [len, reply_len] = [(); 2]
                .map(|()| pick(random, &near) + content::LENGTHS[0] + random.usize(..30) * 4);
            // Each direction has xids of its own, so these are the same as those of nearby calls.
            let first = self.callbacks.all.first().map(|first| first.header.xid);
            let first = first.unwrap_or(self.calls[cause].call.header.xid);
            let xid = Xid(first.0.wrapping_add(self.callbacks.all.len() as u32));
            let program = PROGRAM + 1 + random.u32(..self.scenario.handles);
            let procedure = Procedure { program, version: 1, number: 1 };
            self.callbacks.all.push(Callback {
                header: CallHeader { xid, procedure },
                len,
                reply_len,
                answer,
                makes_call: self.scenario.callbacks.make_calls() && random.u8(..3) == 0,
                generation: self.reconnection.generation,
                came_by_stream: false,
                was_resent: false,
                has_run: false,
                timeout,
                cause,
                step: Step::Planned,
                must_run: false,
            });
        }
    }

    pub fn make_callback(&mut self) -> bool {
        let planned = self.callbacks.all.iter().position(|it| it.step == Step::Planned);
        let Some(index) = planned else { return false };
        let Callback { header, len, timeout, .. } = self.callbacks.all[index];
        let message = Message::copy_of(&content::call(header, len)).unwrap();
        let made = self.server_event(|session, link| {
            session.call_back(link, header.xid, message, timeout.is_none())
        });
        if let Err(error) = &made {
            // A standard link may lack the receives for replies.
            let has_no_way = !fits_send(len) || self.scenario.most_receives < 64;
            let refused = self.scenario.peer == Peer::Standard && has_no_way;
            assert!(refused || !self.server.session.is_open(), "callback {index}: {error:?}");
            self.reached.note(Path::CallbackRefused);
        }
        let deadline = timeout.filter(|_| made.is_ok()).map(|timeout| self.now + timeout);
        let callback = &mut self.callbacks.all[index];
        (callback.step, callback.must_run) =
            (deadline.map_or(Step::Over, Step::Awaited), made.is_ok());
        if made.is_ok() && timeout.is_none() {
            self.check_callback_has_left(index);
        }
        true
    }

    fn check_callback_has_left(&self, index: usize) {
        let waits = self.server.session.is_callback_queued(self.callbacks.all[index].header.xid);
        assert!(!waits || self.scenario.peer == Peer::Standard, "callback {index} has not left");
    }

    /// Collects the outcomes that there are, and gives up a callback that has timed out.
    pub fn finish_callbacks(&mut self) -> bool {
        let overdue = self.callbacks.deadlines().find(|(deadline, _)| *deadline <= self.now);
        if !std::mem::take(&mut self.callbacks.is_answered) && overdue.is_none() {
            return false;
        }
        for (xid, outcome) in self.server.session.take_outcomes() {
            self.check_callback_outcome(self.callbacks.index_of(xid), outcome);
        }
        if let Some((_, index)) = overdue
            && let callback = &mut self.callbacks.all[index]
            && callback.step != Step::Over
        {
            let (xid, is_patient) = (callback.header.xid, self.random.bool());
            (callback.step, callback.must_run) = (Step::Over, is_patient);
            self.server_event(|session, link| session.abandon_callback(link, xid, is_patient));
            if is_patient {
                self.check_callback_has_left(index);
            }
            self.reached.note(Path::CallbackTimedOut);
        }
        true
    }

    fn check_callback_outcome(&mut self, index: usize, outcome: Outcome) {
        let callback = &mut self.callbacks.all[index];
        let step = std::mem::replace(&mut callback.step, Step::Over);
        assert!(matches!(step, Step::Awaited(_)), "nobody waits for callback {index}");
        match outcome {
            Ok(reply) => {
                let intact =
                    reply.to_vec() == content::reply(callback.header.xid, callback.reply_len);
                assert!(intact && callback.has_run, "the reply to callback {index} is wrong");
                self.reached.note_if(self.scenario.peer == Peer::Standard, Path::StandardCallback);
            }
            Err(_) if !self.server.session.is_open() => {
                self.reached.note(Path::CallbackOutlivedClient)
            }
            Err(error) => {
                let refused =
                    self.scenario.peer == Peer::Standard && !fits_send(callback.reply_len);
                assert!(refused, "callback {index} failed: {error:?}");
            }
        }
    }
}

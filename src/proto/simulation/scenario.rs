//! What a seed chooses before the first step: the peers, their settings, and the calls.

use super::{INLINE, content};
use crate::config::Transport;
use crate::proto::client::Expect;
use crate::proto::rpcrdma::{Terms, binding};
use crate::wire::rpc::Procedure;
use fastrand::Rng;
use once_cell::sync::Lazy;
use std::time::Duration;

/// What each call to a standard server offers for its reply.
pub const LARGEST_REPLY: usize = 24 << 10;
/// No other test may use it, since bindings are declared for the whole process.
pub const PROGRAM: u32 = 0x2000_5100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peer {
    Current,
    /// It has another version of the protocol, and says so.
    OtherVersion,
    /// It knows no control call.
    Stock,
    /// It has a link, and no stream.
    Standard,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    InHandler,
    /// On the stream, before the handler returns.
    FromChild,
    /// At any time after the handler has returned.
    Deferred,
    /// As that, but only when nobody waits for it any more.
    TooLate,
    /// The call is one-way.
    Never,
    /// The handler ends the server's process.
    Crash,
}

/// How the server calls its client. A handler that waits for a callback that waits for a call would
/// wait for ever without workers, or if such handlers held every credit.
#[derive(Clone, Copy, PartialEq)]
pub enum CallingBack {
    Never,
    /// Handlers leave it to other threads, and callbacks make calls.
    InBackground,
    /// Handlers may wait for their callbacks.
    InHandlers,
    /// One handler waits, on a worker, and callbacks make calls.
    InOneWorker,
}

impl CallingBack {
    pub fn make_calls(self) -> bool {
        matches!(self, Self::InBackground | Self::InOneWorker)
    }
}

#[derive(Clone, Copy)]
pub struct Plan {
    /// How long the program waits before it makes the call.
    pub pause: Duration,
    pub expect: Expect,
    pub asynchronous: bool,
    /// Its timeout is given as a deadline.
    pub has_deadline: bool,
    /// The program cancels it after this time, if it is asynchronous.
    pub cancelled_after: Option<Duration>,
    pub len: usize,
    pub reply_len: usize,
    pub answer: Answer,
    pub idempotent: bool,
    /// The generation of the connection whose notification makes it.
    pub notification: Option<usize>,
    /// How long a destination it names, if any.
    pub room: usize,
    /// Whether its handler starts before its Read chunks have been read.
    pub on_demand: bool,
    /// How many its handler makes.
    pub callbacks: usize,
    pub awaits_callbacks: bool,
}

impl Plan {
    pub fn procedure(&self, index: usize) -> Procedure {
        const ON_DEMAND: u32 = 3;
        fn procedure(number: u32) -> Procedure {
            Procedure { program: PROGRAM, version: 1, number }
        }
        static DECLARED: Lazy<()> = Lazy::new(|| {
            (0..=ON_DEMAND).for_each(|number| binding::declare(procedure(number), &[0]));
            binding::read_on_demand(procedure(ON_DEMAND));
        });
        Lazy::force(&DECLARED);
        procedure(if self.on_demand { ON_DEMAND } else { index as u32 % ON_DEMAND })
    }
}

pub struct Scenario {
    pub peer: Peer,
    pub named: Option<Transport>,
    pub same_host: bool,
    /// Whether the server has shared memory, and RDMA.
    pub fabrics: [bool; 2],
    /// Whether attempts to connect may fail.
    pub flaky: bool,
    /// Whether the server starts with workers.
    pub workers: bool,
    /// Whether the program asks for overlap before its first call.
    pub requests_overlap: bool,
    /// Whether the program leaves the xids to the library.
    pub marks: bool,
    pub threads: usize,
    /// The most asynchronous calls that may be unfinished, or zero.
    pub queue_limit: u32,
    /// Whether the program sends from its own buffers.
    pub lends: bool,
    /// Of four calls, this many take so long to encode that other threads act meanwhile.
    pub slow_to_encode: u8,
    /// The client closes the connection as soon as the runtime would let it.
    pub leaves_at_once: bool,
    /// The messages are long enough to fill a stream's backlog.
    pub bulk: bool,
    pub callbacks: CallingBack,
    /// How many callbacks the client runs at once.
    pub serving_threads: usize,
    /// How many handles share the connection, each with a program for callbacks.
    pub handles: u32,
    /// Whether the client makes a new connection when the last has ended.
    pub reconnects: bool,
    /// If so, whether the program is told of that, and whether a silent connection is given up.
    pub notifies: bool,
    pub heeds_silence: bool,
    /// Whether the programs name their own memory for large items.
    pub places: bool,
    pub terms: Terms,
    pub most_receives: usize,
    pub plans: Vec<Plan>,
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Scenario {
    pub fn new(random: &mut Rng) -> Self {
        let peer = match random.u8(..10) {
            0 => Peer::Stock,
            1 => Peer::OtherVersion,
            2 => Peer::Standard,
            _ => Peer::Current,
        };
        let standard = peer == Peer::Standard;
        let named = match random.u8(..12) {
            0 => Some(Transport::Tcp),
            1 => Some(Transport::Shm),
            2..5 => Some(Transport::Rdma),
            _ => None,
        };
        let extended = Terms::extended(pick(random, &[8 << 10, 20 << 10]));
        let mut terms = Terms { send_inline: INLINE, receive_inline: INLINE, ..extended };
        if standard {
            terms = Terms { extended: false, first_credits: 1, largest_chunk: 64 << 10, ..terms };
        }
        let reconnects = random.u8(..3) == 0;
        let mut scenario = Self {
            peer,
            named: named.filter(|_| !standard),
            same_host: random.u8(..3) > 0,
            fabrics: [(); 2].map(|()| random.u8(..8) > 0),
            flaky: random.u8(..4) == 0,
            workers: random.u8(..3) == 0 && matches!(peer, Peer::Current | Peer::Standard),
            requests_overlap: random.u8(..5) == 0,
            marks: random.u8(..8) > 0,
            threads: pick(random, &[1, 2, 4, 10]),
            queue_limit: pick(random, &[0, 0, 1, 2]),
            lends: random.bool() && !standard,
            slow_to_encode: pick(random, &[0, 2, 4]),
            leaves_at_once: random.u8(..3) == 0 && !standard,
            bulk: random.u8(..40) == 0 && !standard && !cfg!(miri),
            callbacks: match (random.u8(..10), peer) {
                (0, Peer::Current | Peer::Standard) => CallingBack::InBackground,
                (1, Peer::Current | Peer::Standard) => CallingBack::InHandlers,
                (2, Peer::Current) => CallingBack::InOneWorker,
                _ => CallingBack::Never,
            },
            serving_threads: pick(random, &[1, 8]),
            handles: pick(random, &[1, 1, 2]),
            reconnects,
            notifies: reconnects && random.bool(),
            heeds_silence: reconnects && random.bool(),
            places: random.u8(..3) == 0,
            terms,
            most_receives: pick(random, &[4, 6, 64]),
            plans: Vec::new(),
        };
        if scenario.bulk {
            (scenario.threads, scenario.requests_overlap) = (10, true);
        }
        let (asynchronous, impatient) = (random.u8(..4) == 0, random.bool());
        for _ in 0..random.usize(1..20) {
            let plan = scenario.plan(random, asynchronous, impatient);
            scenario.plans.push(plan);
        }
        if let [first, second, ..] = &mut scenario.plans[..]
            && scenario.named.is_some()
            && asynchronous
        {
            // An event loop's first calls wait for the link together.
            let expect = Expect::Reply(Duration::from_secs(100));
            *first = Plan { expect, asynchronous, answer: Answer::Deferred, ..*first };
            *second = Plan { expect, asynchronous, answer: Answer::InHandler, ..*second };
        }
        scenario.plan_callbacks(random);
        if let [.., long, last] = &mut scenario.plans[..]
            && scenario.leaves_at_once
            && random.bool()
        {
            // The client leaves a one-way call behind one that the server may not have read yet.
            *long = Plan { expect: Expect::Reply(Duration::from_micros(1)), len: 4000, ..*long };
            *last = Plan { expect: Expect::Nothing, asynchronous: false, len: 100, ..*last };
            long.answer = Answer::InHandler;
        }
        if let Some(last) = scenario.plans.last_mut()
            && scenario.places
            && scenario.lends
            && last.answer == Answer::InHandler
            && random.bool()
        {
            // The client may cancel a call whose handler has yet to read its arguments.
            (last.expect, last.len) = (Expect::Reply(Duration::from_secs(100)), 4000);
            (last.asynchronous, last.on_demand) = (true, true);
            last.cancelled_after = None;
        }
        scenario
    }

    fn plan_callbacks(&mut self, random: &mut Rng) {
        if self.callbacks == CallingBack::Never {
            return;
        }
        self.workers |= self.callbacks == CallingBack::InOneWorker;
        let chosen = random.usize(..self.plans.len());
        for (index, plan) in self.plans.iter_mut().enumerate() {
            if index == chosen || random.u8(..6) == 0 {
                plan.callbacks = pick(random, &[1, 1, 2, 7]);
                plan.awaits_callbacks = match self.callbacks {
                    CallingBack::InHandlers => random.u8(..4) > 0,
                    CallingBack::InOneWorker => index == chosen,
                    _ => false,
                };
            }
        }
    }

    /// A call that a callback or a notification makes, and waits for.
    pub fn plan_inside_callback(&self, random: &mut Rng) -> Plan {
        let (expect, plan) =
            (Expect::Reply(Duration::from_secs(100)), self.plan(random, false, false));
        let answer = pick(random, &[Answer::InHandler, Answer::InHandler, Answer::Deferred]);
        Plan { expect, answer, ..plan }
    }

    fn length(&self, random: &mut Rng) -> usize {
        if self.bulk && random.u8(..4) > 0 {
            return content::LENGTHS[1] - random.usize(..30) * 4;
        }
        let near = [0, 0, 0, INLINE - 100, 4000, (8 << 10) - 80, 20 << 10, 45 << 10];
        pick(random, &near) + content::LENGTHS[0] + random.usize(..30) * 4
    }

    fn plan(&self, random: &mut Rng, asynchronous: bool, impatient: bool) -> Plan {
        let expect = match random.u8(..12) {
            0 => Expect::Nothing,
            1 | 2 => Expect::Batched,
            3..6 if impatient => Expect::Reply(Duration::from_micros(random.u64(1..100))),
            _ => Expect::Reply(Duration::from_secs(100)),
        };
        let one_way = !matches!(expect, Expect::Reply(_));
        // A standard server returns a credit only with a reply.
        let answer = match random.u8(..12) {
            _ if self.reconnects && random.u8(..30) == 0 => Answer::Crash,
            0..3 => Answer::Deferred,
            _ if self.peer == Peer::Standard => Answer::InHandler,
            3 => Answer::FromChild,
            4 if impatient => Answer::TooLate,
            5..10 if one_way => Answer::Never,
            _ => Answer::InHandler,
        };
        let room =
            if self.places { pick(random, &[0, 4 << 10, 9 << 10, 24 << 10, 48 << 10]) } else { 0 };
        Plan {
            pause: Duration::from_millis(if random.u8(..10) == 0 { 1500 } else { 0 }),
            expect,
            asynchronous: asynchronous && !one_way && random.bool(),
            has_deadline: random.u8(..6) == 0,
            cancelled_after: (random.u8(..3) == 0).then(|| Duration::from_micros(random.u64(..50))),
            len: self.length(random),
            reply_len: self.length(random),
            answer,
            idempotent: self.reconnects && random.bool(),
            notification: None,
            room,
            on_demand: self.places && random.bool(),
            callbacks: 0,
            awaits_callbacks: false,
        }
    }
}

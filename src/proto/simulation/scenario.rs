//! What a seed chooses before the first step: the peers, their settings, and the calls.

use super::{INLINE, content};
use crate::config::Transport;
use crate::proto::client::Expect;
use crate::proto::rpcrdma::Terms;
use fastrand::Rng;
use std::time::Duration;

/// What each call to a standard server offers for its reply.
pub const LARGEST_REPLY: usize = 24 << 10;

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
}

#[derive(Clone, Copy)]
pub struct Plan {
    /// How long the program waits before it makes the call.
    pub pause: Duration,
    pub expect: Expect,
    pub asynchronous: bool,
    pub len: usize,
    pub reply_len: usize,
    pub answer: Answer,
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
    /// Whether the program sends from its own buffers.
    pub lends: bool,
    /// Of four calls, this many take so long to encode that other threads act meanwhile.
    pub slow_to_encode: u8,
    /// The client closes the connection as soon as the runtime would let it.
    pub leaves_at_once: bool,
    /// The messages are long enough to fill a stream's backlog.
    pub bulk: bool,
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
            lends: random.bool() && !standard,
            slow_to_encode: pick(random, &[0, 2, 4]),
            leaves_at_once: random.u8(..3) == 0 && !standard,
            bulk: random.u8(..40) == 0 && !standard && !cfg!(miri),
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
        if let [.., long, last] = &mut scenario.plans[..]
            && scenario.leaves_at_once
            && random.bool()
        {
            // The client leaves a one-way call behind one that the server may not have read yet.
            *long = Plan { expect: Expect::Reply(Duration::from_micros(1)), len: 4000, ..*long };
            *last = Plan { expect: Expect::Nothing, asynchronous: false, len: 100, ..*last };
            long.answer = Answer::InHandler;
        }
        scenario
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
            0..3 => Answer::Deferred,
            _ if self.peer == Peer::Standard => Answer::InHandler,
            3 => Answer::FromChild,
            4 if impatient => Answer::TooLate,
            5..10 if one_way => Answer::Never,
            _ => Answer::InHandler,
        };
        Plan {
            pause: Duration::from_millis(if random.u8(..10) == 0 { 1500 } else { 0 }),
            expect,
            asynchronous: asynchronous && !one_way && random.bool(),
            len: self.length(random),
            reply_len: self.length(random),
            answer,
        }
    }
}

//! A client and a server on a simulated link, with a stream beside it as the fall-back. Each step
//! is one tick of a virtual clock, on which a seeded choice among the actors acts.

use super::INLINE;
use super::wire::{self, CLIENT, Pinned, SERVER, Wire};
use crate::fabric::{Memory, Serial};
use crate::message::{Message, Part};
use crate::pool::{Heap, Span};
use crate::proto::rpcrdma::*;
use crate::wire::control::CallNumber;
use crate::wire::rpc::Xid;
use fastrand::Rng;
use once_cell::sync::Lazy;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The path drops every packet from now on.
    Cut,
    /// One end's queue pair fails.
    Break(usize),
    /// Every call under way times out.
    Timeout,
    /// Other connections take the rest of one end's memory.
    Famine(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Answer {
    OnLink,
    /// As from a forked child.
    OnStream,
    /// The call is one-way.
    Never,
}

struct Call {
    len: usize,
    reply_len: usize,
    answer: Answer,
    /// The program's own buffers that the call is sent from.
    lent: Vec<Span>,
    waiting: bool,
    timed_out: bool,
    runs: u32,
}

enum ToClient {
    Reply(Vec<u8>),
    LinkEnded,
}

pub struct World {
    random: Rng,
    wire: Arc<Mutex<Wire>>,
    memory: [Pinned; 2],
    requester: Option<Requester>,
    responder: Result<Responder, CallNumber>,
    calls: Vec<Call>,
    planned: usize,
    /// Calls that the server has, and whose handlers have not answered.
    open: Vec<(usize, Option<CallNumber>)>,
    /// The buffers of handlers that wait for their replies to leave.
    borrowed: Vec<(Serial, Vec<Span>)>,
    last_run: Option<usize>,
    to_server: VecDeque<(Option<CallNumber>, Vec<u8>)>,
    to_client: VecDeque<ToClient>,
    /// How often each actor gets a turn. A rare one stands for a long delay.
    pace: [u32; ACTORS.len()],
}

const ACTORS: [fn(&mut World) -> bool; 10] = [
    World::start_call,
    World::poll_requester,
    World::read_client_stream,
    World::poll_responder,
    World::read_server_stream,
    World::answer_call,
    |world| world.wire.lock().execute(CLIENT),
    |world| world.wire.lock().execute(SERVER),
    |world| world.wire.lock().acknowledge(CLIENT),
    |world| world.wire.lock().acknowledge(SERVER),
];

/// The bytes of call `index` or of its reply, which differ from those of every other message.
fn content(index: usize, len: usize) -> Vec<u8> {
    static NOISE: Lazy<Vec<u8>> = Lazy::new(|| crate::fabric::tests::pattern(1 << 18, 0));
    [&(index as u32).to_be_bytes(), &NOISE[index * 1001 + len % 997..][..len - 4]].concat()
}

fn index_of(bytes: &[u8]) -> usize {
    u32::from_be_bytes(*bytes.first_chunk().unwrap()) as usize
}

/// `bytes` in parts of every kind, as an encoder might leave them, and the parts that are lent.
fn scatter(random: &mut Rng, memory: &Pinned, bytes: &[u8], lends: bool) -> (Message, Vec<Span>) {
    let (mut message, mut lent) = (Message::default(), Vec::new());
    let parts = [1, 2, 3, 20][random.usize(..4)];
    while message.len() < bytes.len() {
        let rest = &bytes[message.len()..];
        let most = if message.len() == 0 { 64 } else { 2 * bytes.len() / parts };
        let piece = &rest[..rest.len().min(random.usize(..=most) / 4 * 4 + 4)];
        let span = (message.len() > 0 && random.u8(..4) > 0).then(|| memory.stage(piece.len()));
        let span = span.and_then(Result::ok).inspect(|span| span.write(0, piece));
        message.push(match span {
            Some(span) if lends && random.bool() => {
                lent.push(span.clone());
                Part::Lent(span)
            }
            Some(span) => Part::Staged(span),
            None => Part::Heap(Heap::copy_of(piece).unwrap()),
        });
    }
    (message, lent)
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let largest_chunk = [8 << 10, 20 << 10][random.usize(..2)];
        let memory = [CLIENT, SERVER].map(|side| {
            Pinned::new(side, largest_chunk, [48 << 10, 1 << 30, 1 << 30][random.usize(..3)])
        });
        let (wire, [client, server]) = wire::connect(&memory, [4, 6, 64][random.usize(..3)]);
        let terms =
            Terms { send_inline: INLINE, receive_inline: INLINE, ..Terms::extended(largest_chunk) };
        Self {
            wire,
            memory,
            requester: Some(Requester::new(client, terms)),
            responder: Ok(Responder::new(server, terms)),
            calls: Vec::new(),
            planned: random.usize(1..14),
            open: Vec::new(),
            borrowed: Vec::new(),
            last_run: None,
            to_server: VecDeque::new(),
            to_client: VecDeque::new(),
            pace: ACTORS.map(|_| 1 << random.u32(..6)),
            random,
        }
    }

    /// False when nobody has anything left to do.
    pub fn step(&mut self) -> bool {
        let mut pace = self.pace;
        while let total @ 1.. = pace.iter().sum() {
            let mut left = self.random.u32(..total);
            let mut passed = |share: &u32| left.checked_sub(*share).map(|rest| left = rest);
            let actor = pace.iter().position(|share| passed(share).is_none()).unwrap();
            if ACTORS[actor](self) {
                return true;
            }
            pace[actor] = 0;
        }
        false
    }

    pub fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::Cut => self.wire.lock().cut = true,
            Fault::Break(side) => self.wire.lock().ends[side].die(),
            Fault::Famine(side) => self.memory[side].blocks.0.lock().budget = 0,
            Fault::Timeout => (0..self.calls.len()).for_each(|index| self.time_out(index)),
        }
    }

    fn time_out(&mut self, index: usize) {
        if std::mem::take(&mut self.calls[index].waiting) {
            self.calls[index].timed_out = true;
            let xid = Xid(index as u32);
            if self.requester.as_mut().is_some_and(|requester| requester.abandon(xid).is_err()) {
                self.fail_over();
            }
            self.calls[index].lent.drain(..).for_each(|span| wire::spoil(&span));
        }
    }

    fn length(&mut self) -> usize {
        let near = [0, 0, INLINE - 80, 4000, (8 << 10) - 60, 20 << 10, 45 << 10];
        near[self.random.usize(..near.len())] + 8 + self.random.usize(..30) * 4
    }

    fn start_call(&mut self) -> bool {
        let index = self.calls.len();
        if index == self.planned {
            return false;
        }
        let (len, reply_len) = (self.length(), self.length());
        let answer = match self.random.u8(..8) {
            0 => Answer::Never,
            1 => Answer::OnStream,
            _ => Answer::OnLink,
        };
        let one_way = answer == Answer::Never;
        let (message, lent) =
            scatter(&mut self.random, &self.memory[CLIENT], &content(index, len), !one_way);
        let call =
            Call { len, reply_len, answer, lent, waiting: !one_way, timed_out: false, runs: 0 };
        self.calls.push(call);
        let expected = if one_way { 0 } else { [0, reply_len, self.length()][index % 3] };
        let Some(requester) = &mut self.requester else {
            self.to_server.push_back((None, message.to_vec()));
            return true;
        };
        if requester
            .submit(Submission { xid: Xid(index as u32), message, expected, one_way })
            .is_err()
        {
            self.fail_over();
        }
        true
    }

    fn take_reply(calls: &mut [Call], bytes: &[u8]) {
        let index = index_of(bytes);
        let call = &mut calls[index];
        if std::mem::take(&mut call.waiting) {
            assert!(bytes == content(index, call.reply_len), "reply {index} is damaged");
            call.lent.drain(..).for_each(|span| wire::spoil(&span));
        }
    }

    fn file(calls: &mut [Call], xid: Xid, outcome: Outcome) {
        match outcome {
            Outcome::Reply(reply) => {
                assert_eq!(reply.xid(), Some(xid));
                Self::take_reply(calls, &reply.to_vec());
            }
            Outcome::Taken(_) => {}
            Outcome::Refused(cause) => panic!("{cause}"),
        }
    }

    /// Whether an end would wake now. One that would not is never polled, so a lost wake-up shows.
    fn wakes(&self, side: usize) -> bool {
        let end = &mut self.wire.lock().ends[side];
        std::mem::take(&mut end.woken) || end.has_arrivals() || end.dead
    }

    fn poll_requester(&mut self) -> bool {
        let woken = self.wakes(CLIENT);
        let Some(requester) = self.requester.as_mut().filter(|_| woken) else { return false };
        if requester.poll(|xid, outcome| Self::file(&mut self.calls, xid, outcome)).is_err() {
            self.fail_over();
        }
        true
    }

    fn fail_over(&mut self) {
        let Some(requester) = self.requester.take() else { return };
        let left =
            requester.into_unfinished(|xid, outcome| Self::file(&mut self.calls, xid, outcome));
        self.to_server.push_back((Some(CallNumber(0)), Vec::new()));
        self.to_server.extend(left.iter().map(|call| (call.number, call.message.to_vec())));
    }

    fn read_client_stream(&mut self) -> bool {
        match self.to_client.pop_front() {
            Some(ToClient::Reply(bytes)) => {
                if let Some(requester) = &mut self.requester {
                    requester.settle(Xid(index_of(&bytes) as u32));
                }
                Self::take_reply(&mut self.calls, &bytes);
            }
            Some(ToClient::LinkEnded) => self.fail_over(),
            None => return false,
        }
        true
    }

    fn run_call(&mut self, bytes: &[u8], number: Option<CallNumber>) {
        let index = index_of(bytes);
        assert!(bytes == content(index, self.calls[index].len), "call {index} is damaged");
        assert!(self.last_run.replace(index) < Some(index), "call {index} is late, or repeated");
        self.calls[index].runs += 1;
        self.open.push((index, number));
    }

    fn poll_responder(&mut self) -> bool {
        let woken = self.wakes(SERVER);
        let Some(responder) = self.responder.as_mut().ok().filter(|_| woken) else { return false };
        let mut arrived = Vec::new();
        let polled = responder.poll(|call| arrived.push((call.message.to_vec(), call.number)));
        let finished = responder.link().finished();
        arrived.iter().for_each(|(bytes, number)| self.run_call(bytes, Some(*number)));
        match polled {
            Ok(_) => self.return_borrowed(finished),
            Err(_) => _ = self.end_link(),
        }
        true
    }

    fn return_borrowed(&mut self, finished: Serial) {
        let returned = self.borrowed.extract_if(.., |(serial, _)| *serial <= finished);
        returned.flat_map(|(_, spans)| spans).for_each(|span| wire::spoil(&span));
    }

    /// Returns the number of the first call that the link did not accept.
    fn end_link(&mut self) -> CallNumber {
        let accepted = match std::mem::replace(&mut self.responder, Err(CallNumber(0))) {
            Err(accepted) => accepted,
            Ok(responder) => {
                let (accepted, replies) = responder.close();
                self.to_client.extend(replies.iter().map(|reply| ToClient::Reply(reply.to_vec())));
                self.to_client.push_back(ToClient::LinkEnded);
                self.return_borrowed(Serial(u64::MAX));
                accepted
            }
        };
        self.responder = Err(accepted);
        accepted
    }

    fn read_server_stream(&mut self) -> bool {
        let Some((number, bytes)) = self.to_server.pop_front() else { return false };
        if number.is_none_or(|number| number >= self.end_link()) && !bytes.is_empty() {
            self.run_call(&bytes, None);
        }
        true
    }

    fn answer_call(&mut self) -> bool {
        if self.open.is_empty() {
            return false;
        }
        let (index, number) = self.open.swap_remove(self.random.usize(..self.open.len()));
        let Call { answer, reply_len, .. } = self.calls[index];
        let mut streamed = (answer != Answer::Never).then(|| content(index, reply_len));
        if let (Ok(responder), Some(number)) = (&mut self.responder, number) {
            if let Some(bytes) = streamed.take_if(|_| answer == Answer::OnLink) {
                let (message, mut lent) =
                    scatter(&mut self.random, &self.memory[SERVER], &bytes, true);
                match responder.reply(number, message) {
                    Delivery::Sent | Delivery::Held(_) => {}
                    Delivery::Borrowing(serial) => {
                        self.borrowed.push((serial, std::mem::take(&mut lent)))
                    }
                    Delivery::Returned(message) => streamed = Some(message.to_vec()),
                }
                lent.iter().for_each(wire::spoil);
            } else {
                responder.decline(number);
            }
            self.wire.lock().ends[SERVER].woken |= responder.is_short_of_memory();
        }
        self.to_client.extend(streamed.map(ToClient::Reply));
        true
    }

    /// Checks a world that has come to rest. Returns whether the link failed without having been
    /// short of memory.
    pub fn check(mut self) -> bool {
        for (index, call) in self.calls.iter().enumerate() {
            assert!(!call.waiting, "call {index} was never answered");
            assert!(call.runs == 1 || call.timed_out, "call {index} was lost");
        }
        assert!(self.borrowed.is_empty(), "a handler never got its buffer back");
        if let (Some(requester), Ok(responder)) = (&self.requester, &self.responder) {
            assert!(requester.is_idle(), "a credit never came back");
            assert!(!responder.is_short_of_memory());
            assert!(self.wire.lock().ends[CLIENT].leases.is_empty(), "a lease was not revoked");
            assert_eq!(self.memory[CLIENT].blocks.0.lock().in_use, 0);
        }
        let failed = self.requester.take().is_none();
        self.responder = Err(CallNumber(0));
        let ledgers = self.memory.each_ref().map(|memory| memory.blocks.0.lock());
        assert!(ledgers.iter().all(|ledger| ledger.in_use == 0), "a buffer never came back");
        failed && ledgers.iter().all(|ledger| ledger.refusals == 0)
    }
}

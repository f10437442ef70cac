//! The responder against a requester that uses all of RFC 8166, or breaks it, on each fabric.

use crate::fabric::tests::{Connect, End, deadline, pattern, staged};
use crate::fabric::{Access, Lease};
use crate::message::Message;
use crate::pool::Span;
use crate::proto::rpcrdma::{Arrived, Responder, Terms, binding};
use crate::wire::rpc::{self, CallHeader, Procedure, Xid};
use crate::wire::rpcrdma::*;
use crate::wire::{Reader, Writer};
use fastrand::Rng;
use std::time::Instant;

const PROCEDURE: Procedure = Procedure { program: 0x2000_0166, version: 1, number: 1 };

struct Peers {
    client: End,
    server: Responder,
    link: End,
    leases: Vec<Lease>,
}

impl Peers {
    fn new(connect: Connect) -> Self {
        let (client, mut link) = connect();
        Self {
            client,
            server: Responder::new(&mut *link, Terms::standard(Default::default())),
            link,
            leases: Vec::new(),
        }
    }

    fn send(&mut self, header: &Header, inline: &[u8]) {
        let mut head = Writer::default();
        header.write(&mut head);
        self.client.send(&[head.bytes(), inline], false).unwrap();
    }

    fn until<T>(&mut self, mut done: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = deadline().unwrap();
        loop {
            if let Some(result) = done(self) {
                return result;
            }
            assert!(Instant::now() < deadline);
            std::thread::yield_now();
        }
    }

    fn call(&mut self) -> Arrived {
        self.until(|peers| {
            let mut call = None;
            assert!(peers.client.receive().unwrap().is_none());
            peers.server.poll(&mut *peers.link, |arrived| call = Some(arrived)).unwrap();
            call
        })
    }

    fn answer(&mut self) -> (Header, Vec<u8>) {
        let answer = self.until(|peers| {
            peers.server.poll(&mut *peers.link, |_| panic!("a call was delivered")).unwrap();
            peers.client.receive().unwrap()
        });
        self.client.revoke(std::mem::take(&mut self.leases));
        let reader = &mut Reader::new(answer.head());
        (Header::read(reader).unwrap(), reader.rest().to_vec())
    }

    /// A chunk of up to three segments that hold `bytes`, each in a block of its own.
    fn chunk(&mut self, bytes: &[u8], access: Access, random: &mut Rng) -> (Chunk, Vec<Span>) {
        let pieces = bytes.chunks(random.usize(bytes.len().div_ceil(3)..=bytes.len()));
        let segment = |piece| {
            let span = staged(&self.client, piece);
            self.leases.push(self.client.expose(span.clone(), access).unwrap());
            (self.leases.last().unwrap().segment, span)
        };
        pieces.map(segment).unzip()
    }

    fn read_chunk(&mut self, position: usize, bytes: &[u8], random: &mut Rng) -> Vec<ReadSegment> {
        let (chunk, _) = self.chunk(bytes, Access::Read, random);
        chunk.into_iter().map(|target| ReadSegment { position: position as u32, target }).collect()
    }
}

fn call_header(xid: Xid) -> Writer {
    let mut call = Writer::default();
    call.words(CallHeader { xid, procedure: PROCEDURE }.words()).words([0; 4]);
    call
}

fn written(chunk: &[Segment], spans: &[Span]) -> Vec<u8> {
    assert_eq!(chunk.len(), spans.len());
    let bytes = chunk
        .iter()
        .zip(spans)
        .map(|(used, span)| span.view().slice(0..used.length as usize).to_vec());
    bytes.collect::<Vec<_>>().concat()
}

fn chunks_of_any_shape_arrive_whole(connect: Connect) {
    binding::declare(PROCEDURE, &[4, 8]);
    let (mut peers, random) = (Peers::new(connect), &mut Rng::with_seed(1));
    for round in 0..40 {
        let (xid, long_call, long_reply) = (Xid(round), round % 2 == 1, round % 4 > 1);
        let mut header = Header::new(xid, 1, if long_call { Kind::NoMsg } else { Kind::Msg });
        let (mut call, mut reduced) = (call_header(xid), call_header(xid));
        for _ in 0..random.usize(..4) {
            let (gap, item) = (vec![7; 4 * random.usize(..9)], pattern(random.usize(1..20_000), 1));
            reduced.raw(&gap).words([item.len() as u32]);
            header.reads.extend(peers.read_chunk(call.raw(&gap).bytes().len() + 4, &item, random));
            call.opaque(&item);
        }
        if long_call {
            header.reads.splice(..0, peers.read_chunk(0, reduced.bytes(), random));
        }
        let items = [2, 3].map(|seed| pattern(random.usize(1..20_000), seed));
        let [(first, in_first), (second, in_second), (rest, in_rest)] =
            [(); 3].map(|()| peers.chunk(&[0; 20_000], Access::Write, random));
        (header.writes, header.reply) = (vec![first, second], Some(rest));
        peers.send(&header, if long_call { &[] } else { reduced.bytes() });
        let arrived = peers.call();
        assert!(arrived.message.to_vec() == call.bytes(), "round {round}");

        let tail = pattern(if long_reply { 9000 } else { 8 }, 4);
        let (mut reply, mut reduced) = (rpc::accepted(xid, 0), rpc::accepted(xid, 0));
        reply.words([5]).opaque(&items[0]).words([6, 7]).opaque(&items[1]).raw(&tail);
        reduced.words([5, items[0].len() as u32, 6, 7, items[1].len() as u32]).raw(&tail);
        peers.server.reply(
            &mut *peers.link,
            arrived.call,
            Message::copy_of(reply.bytes()).unwrap(),
        );
        let (answer, inline) = peers.answer();
        assert_eq!(answer.kind, if long_reply { Kind::NoMsg } else { Kind::Msg });
        assert!(written(&answer.writes[0], &in_first) == items[0], "round {round}");
        assert!(written(&answer.writes[1], &in_second) == items[1], "round {round}");
        assert!([inline, written(&answer.reply.unwrap(), &in_rest)].concat() == reduced.bytes());
    }
}

fn a_bad_header_costs_only_its_call(connect: Connect) {
    let (mut peers, call) = (Peers::new(connect), call_header(Xid(1)));
    let mut answer_to = |words: &[u32]| {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
        peers.client.send(&[&bytes, call.bytes()], false).unwrap();
        peers.answer().0.kind
    };
    assert_eq!(answer_to(&[1, 2, 1, 0, 0, 0, 0]), Kind::Error(ERR_VERS));
    let bad: [&[u32]; 7] = [
        &[1, 1, 1, 2, 0, 0, 0],                          // RDMA_MSGP is withdrawn
        &[1, 1, 1, 0x5252_0004, 0, 0, 0],                // an extension
        &[1, 1, 1, 1, 0, 0, 0],                          // RDMA_NOMSG with no chunk
        &[1, 1, 1, 0, 1, 44, 0, 8, 0, 0, 0, 0, 0],       // beyond the call
        &[1, 1, 1, 0, 1, 6, 0, 8, 0, 0, 0, 0, 0],        // inside a word
        &[1, 1, 1, 0, 1, 40, 0, 1 << 31, 0, 0, 0, 0, 0], // too long
        &[1, 1, 1, 0, 0, 1, u32::MAX],                   // more segments than bytes
    ];
    for words in bad {
        assert_eq!(answer_to(words), Kind::Error(ERR_CHUNK), "{words:?}");
    }
    // Too short to be answered; then a call whose reply has nowhere to go.
    peers.client.send(&[&[0; 8]], false).unwrap();
    peers.send(&Header::new(Xid(2), 1, Kind::Msg), call.bytes());
    let open = peers.call().call;
    peers.server.reply(&mut *peers.link, open, Message::copy_of(&[0; 2000]).unwrap());
    assert_eq!(peers.answer().0.kind, Kind::Error(ERR_CHUNK));

    let ignored_credits = (0..100).any(|xid| {
        peers.send(&Header::new(Xid(xid), 1, Kind::Msg), call.bytes());
        peers.until(|peers| match peers.server.poll(&mut *peers.link, drop) {
            Ok(false) => None,
            polled => Some(polled.is_err()),
        })
    });
    assert!(ignored_credits);
}

fn check(connect: Connect) {
    chunks_of_any_shape_arrive_whole(connect);
    a_bad_header_costs_only_its_call(connect);
}

#[test]
fn on_shared_memory() {
    check(crate::fabric::shm::tests::connect);
}

#[test]
#[ignore = "needs an RDMA device"]
fn on_verbs() {
    check(crate::fabric::verbs::tests::connect);
}

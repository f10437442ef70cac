//! Sealed links over shared memory, with the test in the place of the network.

use super::{Side, TAG, TRAILER, seal};
use crate::fabric::tests::{End, finish, next, pass, pattern, staged};
use crate::fabric::{Access, shm};
use crate::tls::LinkSecrets;
use crate::wire::Writer;
use crate::wire::rpc::Xid;
use crate::wire::rpcrdma::{Header, Kind, ReadSegment, Segment};
use std::collections::HashSet;

fn sealed(end: End, side: Side) -> End {
    let (sending, receiving) = if side == Side::Client { (1, 2) } else { (2, 1) };
    let (sending, receiving) = ([sending; 32], [receiving; 32]);
    seal(end, &LinkSecrets { aead: &ring::aead::AES_128_GCM, sending, receiving }, side)
}

fn connect() -> (End, End) {
    let (client, server) = shm::tests::connect();
    (sealed(client, Side::Client), sealed(server, Side::Server))
}

/// A sealed end, and the plain end that faces it.
fn facing(side: Side) -> (End, End) {
    let (one, other) = shm::tests::connect();
    (sealed(one, side), other)
}

/// What a new client's first Sends look like on the wire.
fn on_the_wire(messages: &[&[u8]]) -> Vec<Vec<u8>> {
    let (mut client, mut wire) = facing(Side::Client);
    let carry = |message: &&[u8]| {
        client.send(&[message], false).unwrap();
        next(&mut wire).unwrap()
    };
    messages.iter().map(carry).collect()
}

/// How many of these Sends a new end takes before it ends its link.
fn taken(side: Side, sends: &[&[u8]]) -> usize {
    let (mut end, mut wire) = facing(side);
    let is_taken = |send: &&&[u8]| wire.send(&[send], false).is_ok() && next(&mut end).is_ok();
    let count = sends.iter().take_while(is_taken).count();
    assert_eq!(end.receive().is_err(), count < sends.len());
    count
}

fn send_header(from: &mut End, to: &mut End, header: Header) -> std::io::Result<Vec<u8>> {
    let mut bytes = Writer::default();
    header.write(&mut bytes);
    from.send(&[bytes.bytes()], false)?;
    next(to)
}

fn naming(reads: &[Segment], reply: Option<Segment>) -> Header {
    let reads = reads.iter().map(|&target| ReadSegment { position: 0, target }).collect();
    Header { reads, reply: reply.map(|it| vec![it]), ..Header::new(Xid(1), 1, Kind::NoMsg) }
}

#[test]
fn a_changed_replayed_reordered_or_reflected_send_ends_the_link() {
    let wire = on_the_wire(&[b"the first call", b"the second call"]);
    let (first, second) = (&wire[0][..], &wire[1][..]);
    assert_eq!(first.len(), (14 + TRAILER).next_multiple_of(16) + TAG);
    assert!(!first.windows(4).any(|it| it == b"call"));
    assert_eq!(taken(Side::Server, &[first, second]), 2);
    assert_eq!(taken(Side::Server, &[first, first]), 1);
    assert_eq!(taken(Side::Server, &[second, first]), 0);
    assert_eq!(taken(Side::Client, &[first]), 0);
    for at in 0..first.len() {
        let mut changed = first.to_vec();
        changed[at] ^= 1;
        assert_eq!(taken(Side::Server, &[&changed]) + taken(Side::Server, &[&first[..at]]), 0);
    }
}

#[test]
fn no_nonce_repeats_while_keys_are_renewed() {
    let wire = on_the_wire(&[&[0; 32][..]; 10_000]);
    assert_eq!(wire.iter().map(|send| &send[..32]).collect::<HashSet<_>>().len(), wire.len());
    let sends: Vec<_> = wire.iter().map(Vec::as_slice).collect();
    assert_eq!(taken(Side::Server, &sends), sends.len());
    // Only the count of the key's use tells these two ends apart.
    let mut keys = [(); 2].map(|()| super::Keys::new(&ring::aead::AES_128_GCM, [1; 32]));
    let sealed = |keys: &super::Keys, bytes: &mut [u8; 32]| keys.key.seal(keys.position(0), bytes);
    let is_alike = |_: &u32| {
        let mut bytes = [[0; 32]; 2];
        for (pieces, (keys, bytes)) in (0..).zip(keys.iter_mut().zip(&mut bytes)) {
            sealed(keys, bytes);
            keys.note_send(pieces);
        }
        bytes[0] == bytes[1]
    };
    assert_eq!((0..9).take_while(is_alike).count(), 4);
}

#[test]
fn pieces_of_a_call_open_only_in_their_own_place() {
    for is_swapped in [false, true] {
        let (mut client, mut server) = connect();
        // Enough for several keys.
        for round in 0..20 {
            let pieces = [pattern(20_000, round), pattern(20_000, round + 100)];
            let mut expose = |bytes: &Vec<u8>| client.expose(staged(&client, bytes), Access::Read);
            let leases: Vec<_> = pieces.iter().map(|it| expose(it).unwrap()).collect();
            let mut named = [leases[0].segment, leases[1].segment];
            named.rotate_left(usize::from(is_swapped && round == 19));
            send_header(&mut client, &mut server, naming(&named, None)).unwrap();
            let sinks = named.map(|from| (staged(&server, &[0; 20_000]), from));
            let serial = server.read(&sinks).unwrap();
            match finish(&mut server, serial) {
                Ok(()) => assert!(sinks.map(|(sink, _)| sink.view().to_vec()) == pieces),
                Err(_) => assert!(is_swapped && round == 19 && server.finished() < serial),
            }
            client.revoke(leases);
        }
        assert_eq!(server.receive().is_err(), is_swapped);
    }
}

#[test]
fn a_reply_opens_only_at_its_own_offset_and_length() {
    for (start, len) in [(0, 20_000), (4, 20_000), (0, 19_996), (0, 40_004)] {
        let (mut client, mut server) = connect();
        let (bytes, into) = (pattern(20_000, 1), staged(&client, &[0; 40_000]));
        let room = client.expose(into.clone(), Access::Write).unwrap().segment;
        pass(&mut client, &mut server, b"call");
        server.write(staged(&server, &bytes), room.slice(0, bytes.len())).unwrap();
        let got = send_header(&mut server, &mut client, naming(&[], Some(room.slice(start, len))));
        assert_eq!(got.is_ok(), (start, len) == (0, bytes.len()));
        assert_eq!(into.view().to_vec().starts_with(&bytes), got.is_ok());
    }
}

#[test]
fn only_a_sealed_message_acknowledges_a_send() {
    let (mut client, mut server) = connect();
    pass(&mut client, &mut server, b"call");
    let serial = server.send(&[b"reply"], true).unwrap();
    finish(&mut server, serial).unwrap();
    next(&mut client).unwrap();
    assert!(server.acknowledged() < serial);
    pass(&mut client, &mut server, b"call");
    assert_eq!(server.acknowledged(), serial);
}

//! Links between two ends in this process.

use super::layout::SIZE;
use super::{Connector, Listener};
use crate::fabric::Access;
use crate::fabric::tests::*;
use crate::message::{Message, Part};
use crate::sys::View;
use crate::wire::control::Token;
use crate::wire::rpcrdma::Segment;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

pub fn connect() -> (End, End) {
    let listener = Listener::bind().unwrap();
    let mut connector =
        Connector::start(listener.name().unwrap(), [Token([7; 16]), Token([8; 16])], None).unwrap();
    let mut request = listener.next().unwrap().unwrap();
    assert_eq!(request.read_token().unwrap(), Some(Token([7; 16])));
    let server = request.accept(None, Token([8; 16])).unwrap();
    (connector.advance().unwrap().unwrap(), server)
}

link_tests!(connect);

#[test]
fn a_file_that_could_be_truncated_is_refused() {
    let listener = Listener::bind().unwrap();
    let address = SocketAddr::from_abstract_name(listener.name().unwrap()).unwrap();
    let socket = UnixStream::connect_addr(&address).unwrap();
    let file = memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, SIZE as u64).unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (files, mut control) = ([file.as_fd()], SendAncillaryBuffer::new(&mut space));
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(&socket, &[IoSlice::new(&[7; 16])], &mut control, SendFlags::empty()).unwrap();
    let mut request = listener.next().unwrap().unwrap();
    request.read_token().unwrap().unwrap();
    assert!(
        request
            .accept(None, Token([8; 16]))
            .err()
            .unwrap()
            .to_string()
            .contains("not a sealed memfd")
    );
}

/// Otherwise a reply that crosses the client's fail-over would count as delivered.
#[test]
fn a_send_fails_once_the_peer_has_stopped_reading() {
    let (mut client, mut server) = connect();
    client.abort();
    assert!(client.receive().is_err());
    assert!(server.send(&[b"reply"], true).is_err());
}

#[test]
fn an_early_copy_is_used_unless_its_item_was_patched() {
    let (mut client, mut server) = connect();
    for patched in [false, true, false] {
        let mut bytes = pattern(100_000, 1);
        let mut span = client.memory().stage(bytes.len()).unwrap();
        client.memory().fill(&mut span, &mut View::from(&bytes));
        assert!(server.receive().unwrap().is_none() && server.is_receiving());
        if patched {
            (bytes[0], span.tag) = (!bytes[0], None);
            span.write(0, &bytes[..1]);
        }
        let lease = client.expose(span, Access::Read).unwrap();
        pass(&mut client, &mut server, b"call");
        let (chunk, mut call) = (server.memory().map(lease.segment).unwrap(), Message::default());
        server.take_chunk(chunk, &mut call);
        assert!(call.to_vec() == bytes);
        assert_eq!(
            call.pieces(0..call.len()).all(|(part, _)| matches!(part, Part::Heap(_))),
            !patched
        );
        client.revoke(vec![lease]);
    }
}

#[test]
fn an_item_that_the_budget_has_no_room_for_is_not_copied_early() {
    let (client, mut server) = connect();
    let bytes = vec![0; 1 << 20];
    crate::budget::tests::LARGEST.set(bytes.len() - 1);
    let mut span = client.memory().stage(bytes.len()).unwrap();
    client.memory().fill(&mut span, &mut View::from(&bytes));
    assert!(server.receive().unwrap().is_none() && !server.is_receiving());
}

#[test]
fn the_sends_that_a_vanished_peer_had_not_read_are_known() {
    let (mut client, mut server) = connect();
    pass(&mut client, &mut server, b"read");
    for _ in 0..2 {
        client.send(&[b"unread"], false).unwrap();
    }
    assert_eq!(client.sends_unread(), 0);
    drop(server);
    // Another test's child may have the socket for a moment.
    assert!(is_woken(&client, None));
    assert_eq!(client.sends_unread(), 2);
}

#[test]
fn a_peer_that_has_ended_the_link_may_read_until_it_drops_that() {
    let (mut client, mut server) = connect();
    server.abort();
    assert!(client.send(&[b"unread"], false).is_err());
    assert_eq!(client.sends_unread(), 0);
    drop(server);
    assert_eq!(client.sends_unread(), 1);
}

#[test]
fn a_disarmed_link_is_not_woken() {
    let (mut client, mut server) = connect();
    server.arm().unwrap();
    server.disarm();
    client.send(&[b"call"], false).unwrap();
    assert!(!is_woken(&server, Some(std::time::Instant::now())));
    assert_eq!(next(&mut server).unwrap(), b"call");
}

/// A thread may still be encoding for a link that another has given up.
#[test]
fn the_calls_of_an_ended_link_stay_as_they_were() {
    let (client, server) = connect();
    let (memory, calls) = (client.memory(), [100_000, 40 << 20].map(|len| pattern(len, 1)));
    let spans = calls.each_ref().map(|call| staged(&client, call));
    let seen = spans.each_ref().map(|span| {
        let segment =
            Segment { handle: 0, length: span.len() as u32, offset: span.offset() as u64 };
        server.memory().map(segment).unwrap()
    });
    drop((client, spans));
    memory.stage(100_000).unwrap().write(0, &[0; 100_000]);
    assert!(seen.iter().zip(&calls).all(|(seen, call)| seen.view().to_vec() == *call));
}

/// Tells the peer that all of an item of `len` bytes has been written.
pub fn claim_item(memory: &dyn crate::fabric::Memory, len: u64) {
    use std::sync::atomic::Ordering::Release;
    let memory: &super::memory::ShmMemory = (memory as &dyn std::any::Any).downcast_ref().unwrap();
    let outgoing = memory.shared.outgoing();
    outgoing.early_copy.0.item.store((super::layout::ARENA.start as u64) << 32 | len, Release);
    outgoing.early_copy.0.written.store(1 << 32 | len, Release);
    memory.wake_peer(outgoing);
}

#[test]
fn a_listener_that_lacks_the_proof_is_not_trusted() {
    let (listener, secrets) = (Listener::bind().unwrap(), [Token([7; 16]), Token([8; 16])]);
    let mut connector = Connector::start(listener.name().unwrap(), secrets, None).unwrap();
    let mut request = listener.next().unwrap().unwrap();
    let token = request.read_token().unwrap().unwrap();
    let _impostor = request.accept(None, token).unwrap();
    assert!(connector.advance().err().unwrap().to_string().contains("another process"));
}

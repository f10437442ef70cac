//! Links between two ends in this process.

use super::{Connector, Listener};
use crate::fabric::tests::*;
use crate::wire::control::Token;

fn connect() -> (End, End) {
    let listener = Listener::bind().unwrap();
    let mut connector = Connector::start(listener.name(), Token([7; 16])).unwrap();
    let mut request = listener.next().unwrap().unwrap();
    assert_eq!(request.read_token().unwrap(), Some(Token([7; 16])));
    let server = request.accept().unwrap();
    (connector.advance().unwrap().unwrap(), server)
}

link_tests!(connect);

/// Otherwise a reply that crosses the client's fail-over would count as delivered.
#[test]
fn a_send_fails_once_the_peer_has_stopped_reading() {
    let (mut client, mut server) = connect();
    client.abort();
    assert!(client.receive().is_err());
    assert!(server.send(&[b"reply"], true).is_err());
}

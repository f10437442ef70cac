//! Reading a call's large arguments when the program decodes them.

use super::Connection;
use super::reply::LOAN_PATIENCE;
use super::tail::LinkTail;
use crate::message::{Message, Remainder};
use crate::pool::Span;
use crate::proto::rpcrdma::Missing;
use crate::proto::server::{OnDemand, Resent};
use crate::runtime::server::Endpoint;
use crate::sys::{self, Process, Time};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// The reactor may read the stream first, so a sleep on it is brief.
const NAP: Duration = Duration::from_millis(1);

struct Arguments {
    endpoint: Arc<Endpoint>,
    call: Box<OnDemand>,
    /// Where they are in the call.
    rest: Range<usize>,
    process: Process,
}

pub fn gone() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the client no longer offers the arguments")
}

/// Lets a decoder of `message` get what `call` lacks.
#[cold]
pub fn attach(message: &mut Message, endpoint: &Arc<Endpoint>, call: Box<OnDemand>) {
    match &call.missing {
        Missing::Pieces(_) => message.set_tail(LinkTail::new(endpoint, call, message.len())),
        Missing::Chunks(unread) => {
            let (rest, process) = (unread.start()..unread.end(), Process::current());
            message.set_remainder(Box::new(Arguments {
                endpoint: endpoint.clone(),
                call,
                rest,
                process,
            }));
        }
    }
}

/// For a call whose link has ended: the copy that the client sends over the stream.
pub fn await_resent(endpoint: &Arc<Endpoint>, call: &OnDemand) -> io::Result<Message> {
    let (connection, deadline) = (Connection::of(endpoint), Time::now() + LOAN_PATIENCE);
    loop {
        let mut state = connection.state.lock();
        connection.attend_to_stream(endpoint, &mut state);
        match call.take_resent() {
            Resent::Whole(call) => return Ok(call),
            Resent::NotYet if state.has_room_for_records() && Time::now() < deadline => {}
            _ => return Err(gone()),
        }
        drop(state);
        sys::wait_for(endpoint.fd, libc::POLLIN, Some((Time::now() + NAP).instant()))?;
    }
}

impl Arguments {
    /// The whole call.
    fn receive(self, destination: Vec<Span>) -> io::Result<Message> {
        let Self { endpoint, call, rest, process } = self;
        let connection =
            Some(Connection::of(&endpoint)).filter(|_| process.is_current()).ok_or_else(gone)?;
        let pull =
            connection.outside(&endpoint, |session, link| session.pull(link, &call, destination));
        if let Some((_, reading)) = pull {
            connection.poll_until_left(&endpoint, reading, LOAN_PATIENCE);
            connection.outside(&endpoint, |session, link| session.stop_waiting(link, reading));
        }
        if connection.state.lock().session.has_link_of(&call) {
            let Missing::Chunks(unread) = call.missing else { return Err(gone()) };
            return unread.assemble(pull.ok_or_else(gone)?.0);
        }
        drop(pull);
        let mut whole = await_resent(&endpoint, &call)?;
        whole.receive_tail(rest.end).map(|()| whole)
    }
}

impl Remainder for Arguments {
    fn len(&self) -> usize {
        self.rest.len()
    }

    fn fetch(self: Box<Self>, destination: Vec<Span>) -> io::Result<Message> {
        let rest = self.rest.clone();
        let call = self.receive(destination)?;
        if call.len() == rest.end { call.slice(rest) } else { Err(gone()) }
    }
}

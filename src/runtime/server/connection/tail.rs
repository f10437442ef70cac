//! Giving a handler the rest of its call as that arrives, on the stream or in pieces on the link.

use super::Connection;
use super::arguments::{self, gone};
use crate::message::{Message, More, Tail, TailBuffer};
use crate::proto::rpcrdma::Missing;
use crate::proto::server::OnDemand;
use crate::runtime::server::slow_client::MinimumRate;
use crate::runtime::server::{Endpoint, limits};
use crate::stats;
use crate::sys::{self, Process, Time};
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

struct Sender {
    endpoint: Arc<Endpoint>,
    process: Process,
    rate: MinimumRate,
}

impl Sender {
    fn new(endpoint: &Arc<Endpoint>, rate: MinimumRate) -> Self {
        stats::STREAMED_CALLS.add(1);
        limits::watch_if_wanted(endpoint);
        Self { endpoint: endpoint.clone(), process: Process::current(), rate }
    }

    /// Repeats `attempt`, which waits briefly if it finds nothing, for as long as the client keeps its rate.
    fn next(
        &mut self,
        mut attempt: impl FnMut(&Connection, &Arc<Endpoint>) -> io::Result<Option<More>>,
    ) -> io::Result<More> {
        let (endpoint, mut since) = (&self.endpoint, Time::now());
        let connection = Some(Connection::of(endpoint))
            .filter(|_| self.process.is_current())
            .ok_or_else(gone)?;
        loop {
            if let Some(more) = attempt(connection, endpoint)? {
                self.rate.earn(match &more {
                    More::Filled(len) => *len,
                    More::Parts(parts) => parts.len(),
                    More::End => 0,
                });
                return Ok(more);
            }
            if let Err(error) = self.rate.spend(endpoint, &mut since) {
                connection.outside(endpoint, |session, link| session.fail(link, &error));
                return Err(error);
            }
        }
    }
}

impl Drop for Sender {
    /// The reactor is to skip what is left, and to run the calls behind it.
    fn drop(&mut self) {
        if self.process.is_current() {
            self.endpoint.notify();
        }
    }
}

pub struct StreamTail {
    buffer: TailBuffer,
    sender: Sender,
}

impl StreamTail {
    pub fn new(endpoint: &Arc<Endpoint>, buffer: TailBuffer) -> Box<Self> {
        Self { buffer, sender: Sender::new(endpoint, MinimumRate::of_sender()) }.into()
    }
}

impl Tail for StreamTail {
    fn next(&mut self, to: &mut [MaybeUninit<u8>]) -> io::Result<More> {
        self.sender.next(|connection, endpoint| {
            let mut state = connection.state.lock();
            if let Some(more) = self.buffer.take() {
                return Ok(Some(more));
            } else if !state.session.is_open() {
                return Err(gone());
            }
            let more = match state.inbox.read_tail(endpoint.fd, to) {
                Some(Ok(len)) => (len > 0).then_some(More::Filled(len)),
                Some(Err(error)) => {
                    state.stream_failed(&error);
                    None
                }
                None => {
                    connection.read_stream(endpoint, &mut state);
                    self.buffer.take()
                }
            };
            connection.perform(endpoint, &mut state);
            let has_ended = !state.inbox.has_tail() || !state.session.is_open();
            drop(state);
            if has_ended {
                endpoint.notify();
            } else if more.is_none() {
                let until = Time::now() + MinimumRate::LOOK;
                sys::wait_for(endpoint.fd, libc::POLLIN, Some(until.instant()))?;
            }
            Ok(more)
        })
    }
}

pub struct LinkTail {
    call: Box<OnDemand>,
    sender: Sender,
    /// How many of the call's bytes the decoder has had.
    position: usize,
    /// What is left of the copy that the client has sent over the stream, after the link ended.
    resent: Option<Resent>,
}

struct Resent {
    start: Message,
    tail: Option<Box<dyn Tail>>,
    /// The decoder has had so many of the next bytes.
    known: usize,
}

impl LinkTail {
    /// For the call of which `position` bytes have come.
    pub fn new(endpoint: &Arc<Endpoint>, call: Box<OnDemand>, position: usize) -> Box<Self> {
        Self { call, sender: Sender::new(endpoint, MinimumRate::on_link()), position, resent: None }
            .into()
    }

    /// `None` if the link has ended.
    fn next_piece(&mut self) -> io::Result<Option<More>> {
        let (call, mut has_link) = (&self.call, true);
        let Missing::Pieces(buffer) = &call.missing else { return Err(gone()) };
        let more = self.sender.next(|connection, endpoint| {
            let state = connection.state.lock();
            let more = buffer.take();
            has_link = more.is_some() || state.session.has_link_of(call);
            drop(state);
            if !has_link {
                return Ok(Some(More::End));
            } else if more.is_none() {
                connection.poll_until_left(endpoint, call.next_piece(), MinimumRate::LOOK);
            }
            Ok(more)
        })?;
        Ok(has_link.then_some(more))
    }
}

impl Tail for LinkTail {
    fn next(&mut self, to: &mut [MaybeUninit<u8>]) -> io::Result<More> {
        if self.resent.is_none() {
            if let Some(more) = self.next_piece()? {
                self.position += if let More::Parts(parts) = &more { parts.len() } else { 0 };
                return Ok(more);
            }
            let mut start = arguments::await_resent(&self.sender.endpoint, &self.call)?;
            self.resent = Some(Resent { tail: start.take_tail(), start, known: self.position });
        }
        self.resent.as_mut().ok_or_else(gone)?.next(to)
    }
}

impl Tail for Resent {
    fn next(&mut self, to: &mut [MaybeUninit<u8>]) -> io::Result<More> {
        loop {
            let more = match &mut self.tail {
                _ if self.start.len() > 0 => More::Parts(std::mem::take(&mut self.start)),
                Some(tail) => tail.next(if self.known == 0 { to } else { &mut [] })?,
                None => More::End,
            };
            match more {
                More::Parts(parts) if parts.len() <= self.known => self.known -= parts.len(),
                More::Parts(parts) if self.known > 0 => {
                    return parts
                        .slice(std::mem::take(&mut self.known)..parts.len())
                        .map(More::Parts);
                }
                more => return Ok(more),
            }
        }
    }
}

//! Calls to a standard RPC-over-RDMA server: a link with no stream to fall back to.

use super::calls::Calls;
use super::carrier::file;
use super::desk::{Desk, Interests, Seat, Source};
use super::{Call, Channel, Encode, Expect, unencodable};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::config::{Transport, config};
use crate::fabric::verbs::Connector;
use crate::message::{Encoder, Sink};
use crate::pool::{self, Span};
use crate::stats::Row;
use crate::transport::rpcrdma::{self, Requester, Staging, Submission, Terms};
use crate::transport::spin::Look;
use crate::wire::rpc::CallHeader;
use crate::{log, sys};
use libc::{POLLIN, pollfd};
use std::ffi::CStr;
use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

/// A mebibyte of data with its headers.
pub const DEFAULT_LARGEST_REPLY: usize = (1 << 20) + pool::SLACK;
/// How long a call that expects no reply waits to leave.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(25);
const REASON: &str = "a standard server";

/// The link, or what ended it; and its row.
struct Line(Result<Requester, RpcError>, Row);

pub struct Standard {
    desk: Desk<Line>,
    staging: Staging,
    largest_reply: usize,
}

impl Standard {
    /// Every call offers memory for a reply of `largest_reply` bytes.
    pub fn connect(
        server: SocketAddr,
        largest_reply: usize,
        deadline: Instant,
    ) -> io::Result<Self> {
        let mut connector = Connector::start(server, rpcrdma::private_data(None).bytes())?;
        let (link, private_data) = loop {
            if let Some(connected) = connector.advance()? {
                break connected;
            }
            if !sys::wait_for(connector.descriptor(), POLLIN, Some(deadline))? {
                let cause = format!("{server} does not answer by RDMA");
                return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
            }
        };
        // Better to learn now that not even one reply can be locked in memory.
        link.memory().stage(largest_reply)?;
        let requester = Requester::new(link, Terms::standard(&private_data));
        log::info!("client of {server}: rdma ({REASON})");
        let mut row = Row::default();
        row.describe("client", &server.to_string(), Transport::Rdma, REASON);
        Ok(Self {
            staging: requester.staging(),
            desk: Desk::new(Line(Ok(requester), row)),
            largest_reply,
        })
    }
}

impl Sink for Staging {
    fn stage(&self, position: usize, len: usize) -> Option<Span> {
        Staging::stage(self, position, len)
    }
}

impl Channel for Standard {
    fn start(&self, call: &Call, encode: Encode) -> Result<(), RpcError> {
        // A child must not reach its parent's device, even to stage.
        self.desk.lock().source.0.as_ref().map_err(RpcError::clone)?;
        let message =
            Encoder::run(&self.staging, config().max_message, encode).map_err(unencodable)?;
        if message.len() > pool::LARGEST_CHUNK {
            let cause = format!("a standard RDMA call holds at most {} bytes", pool::LARGEST_CHUNK);
            return Err(RpcError::with(RPC_CANTSEND, libc::EMSGSIZE).because(cause));
        }
        let one_way = !matches!(call.expect, Expect::Reply(_));
        let submission =
            Submission { xid: call.header.xid, message, expected: self.largest_reply, one_way };
        let mut seat = self.desk.lock();
        let Seat { source, calls, .. } = &mut *seat;
        source.0.as_ref().map_err(RpcError::clone)?;
        calls.add(call);
        source.1.start((!one_way).then_some(call.header.xid.0));
        source.attempt(calls, |requester, _| requester.submit(submission));
        self.desk.publish(&mut seat);
        if one_way {
            let deadline = Instant::now() + HANDOVER_TIMEOUT;
            let behind = |seat: &Seat<Line>| {
                seat.source.0.as_ref().is_ok_and(|link| !link.has_handed_over())
            };
            let left = self.desk.wait(&mut seat, |seat| behind(seat).then_some(deadline));
            if !left.map_err(|error| RpcError::io(RPC_CANTSEND, &error))? {
                let cause = "the server has answered too few calls to grant a credit for this one";
                let Seat { source, calls, .. } = &mut *seat;
                source.attempt::<()>(calls, |_, _| Err(io::Error::other(cause)));
            }
            seat.source.0.as_ref().map_err(RpcError::clone)?;
        }
        Ok(())
    }

    fn desk(&self) -> &Desk<dyn Source> {
        &self.desk
    }

    fn fd(&self) -> Option<RawFd> {
        None
    }
}

impl Line {
    /// Runs `action` on a live link. An error fails every call, now and later.
    fn attempt<T>(
        &mut self,
        calls: &mut Calls,
        action: impl FnOnce(&mut Requester, &mut Calls) -> io::Result<T>,
    ) -> Option<T> {
        let error = match action(self.0.as_mut().ok()?, calls) {
            Ok(result) => return Some(result),
            Err(error) => RpcError::with(RPC_CANTRECV, libc::ECONNRESET).because(error),
        };
        if let Ok(requester) = std::mem::replace(&mut self.0, Err(error.clone())) {
            requester.into_unfinished(|xid, outcome| file(calls, xid, outcome));
        }
        calls.fail_all(&error);
        None
    }
}

impl Source for Line {
    fn look(&mut self, calls: &mut Calls) -> Look {
        let live = self.0.is_ok();
        match self.attempt(calls, |link, calls| link.poll(|xid, outcome| file(calls, xid, outcome)))
        {
            Some(true) => Look::Progress,
            None if live => Look::Progress,
            _ => Look::Nothing,
        }
    }

    fn is_cheap(&self) -> bool {
        true
    }

    fn arm(&mut self, calls: &mut Calls) -> Interests {
        let fds = self.attempt(calls, |requester, _| {
            requester.link().arm().map(|()| requester.link().descriptors())
        });
        let fds = fds.into_iter().flatten().map(|fd| sys::interest(fd, POLLIN)).collect();
        Interests { fds, timer: None }
    }

    fn attend(&mut self, fds: &[pollfd], calls: &mut Calls) {
        if let (Ok(requester), true) = (&mut self.0, fds.iter().any(|fd| fd.revents != 0)) {
            requester.link().acknowledge();
        }
        self.look(calls);
    }

    fn leave(&mut self, header: &CallHeader, reply_len: Option<usize>, calls: &mut Calls) {
        self.1.finish(header.xid.0, reply_len.is_some());
        if reply_len.is_none() {
            self.attempt(calls, |requester, _| requester.abandon(header.xid));
        }
    }

    fn forked(&mut self) {
        let cause = "an RDMA connection stays with the process that made it";
        self.0 = Err(RpcError::with(RPC_CANTSEND, libc::ENOTCONN).because(cause));
    }

    fn status(&self) -> (&'static CStr, String) {
        (c"rdma", REASON.into())
    }
}

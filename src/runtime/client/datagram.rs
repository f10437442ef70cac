//! Calls on a datagram socket, sent again until they are answered.

use super::waiters::{Interests, Source, Waiters};
use super::{Calls, Channel, Encode, unencodable};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::message::{Encoder, HeapOnly, Message};
use crate::pool::Heap;
use crate::proto::client::{self, Call, Location, Outcome, Overlap, PendingCalls};
use crate::sys::socket::Borrowed;
use crate::sys::sync::{Inherit, replace_inherited};
use crate::sys::{self, Time, datagram};
use crate::wire::control::Notice;
use crate::wire::rpc::Xid;
use libc::pollfd;
use rustc_hash::FxHashMap;
use socket2::SockAddr;
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

const DEFAULT_RETRY: Duration = Duration::from_secs(15);

#[derive(Default)]
struct Retransmissions {
    calls: FxHashMap<Xid, (Time, Vec<u8>)>,
    schedule: BTreeSet<(Time, Xid)>,
}

impl Retransmissions {
    fn add(&mut self, xid: Xid, at: Time, call: Vec<u8>) {
        self.calls.insert(xid, (at, call));
        self.schedule.insert((at, xid));
    }

    fn remove(&mut self, xid: Xid) -> Option<Vec<u8>> {
        let (at, call) = self.calls.remove(&xid)?;
        self.schedule.remove(&(at, xid));
        Some(call)
    }
}

struct Exchange {
    fd: RawFd,
    server: SockAddr,
    receive_size: usize,
    retry: Duration,
    /// Whether the program has asked for a connected socket, and whether it is one.
    connect: bool,
    connected: bool,
    calls: PendingCalls,
    overlap: Overlap,
    retransmissions: Retransmissions,
}

pub struct Datagram {
    fd: RawFd,
    send_size: usize,
    waiters: Waiters<Exchange>,
}

impl Datagram {
    pub fn new(fd: RawFd, server: SockAddr, send_size: usize, receive_size: usize) -> Self {
        datagram::report_errors(fd);
        // As libtirpc does; programs that share the socket see it.
        let _ = Borrowed::new(fd).set_nonblocking(true);
        let exchange = Exchange {
            fd,
            server,
            receive_size,
            retry: DEFAULT_RETRY,
            connect: false,
            connected: false,
            calls: PendingCalls::default(),
            overlap: Overlap::default(),
            retransmissions: Retransmissions::default(),
        };
        Self { fd, send_size, waiters: Waiters::new(exchange) }
    }

    pub fn retry(&self) -> Duration {
        self.waiters.lock().source.retry
    }

    pub fn set_retry(&self, retry: Duration) {
        self.waiters.lock().source.retry = retry;
    }

    pub fn set_connect(&self, connect: bool) {
        self.waiters.lock().source.connect = connect;
    }

    pub fn set_server(&self, server: SockAddr) {
        let exchange = &mut self.waiters.lock().source;
        (exchange.server, exchange.connected) = (server, false);
        // The consent was another server's.
        exchange.overlap.take_notice(false);
    }
}

impl Exchange {
    /// Sends a call, and again in due time if it is pending.
    fn send(&mut self, xid: Xid, call: Vec<u8>) -> io::Result<()> {
        if self.connect && !self.connected {
            Borrowed::new(self.fd).connect(&self.server)?;
            self.connected = true;
        }
        let to = Some(&self.server).filter(|_| !self.connected);
        datagram::send(self.fd, &[call[..].into()], to, &[])?;
        if self.calls.location(xid).is_some() {
            // Zero would never let the caller sleep.
            let at = self.calls.now + self.retry.max(Duration::from_millis(1));
            self.retransmissions.add(xid, at, call);
        }
        Ok(())
    }

    fn receive(&mut self) -> io::Result<bool> {
        let mut reply = Heap::with_capacity(self.receive_size)?;
        let Some(received) = datagram::receive(self.fd, reply.unfilled(), &mut [])? else {
            return Ok(false);
        };
        // SAFETY: the kernel has written that many bytes.
        unsafe { reply.set_len(received.len) };
        let reply = Message::from(reply);
        match (Notice::read(reply.head()), reply.xid()) {
            (Some(Notice::Workers(workers)), _) => self.overlap.take_notice(workers),
            (_, Some(xid)) => self.calls.deliver(xid, Ok(reply)),
            _ => {}
        }
        Ok(true)
    }
}

impl Inherit for Exchange {
    fn inherit(&mut self, intact: bool) {
        replace_inherited(&mut self.calls, PendingCalls::default(), intact);
        replace_inherited(&mut self.retransmissions, Retransmissions::default(), intact);
    }
}

impl Source for Exchange {
    fn calls(&mut self) -> &mut PendingCalls {
        &mut self.calls
    }

    fn overlap(&mut self) -> &mut Overlap {
        &mut self.overlap
    }

    fn poll(&mut self) -> bool {
        self.receive().unwrap_or_else(|error| {
            datagram::discard_errors(self.fd);
            self.calls.fail_all(&RpcError::io(RPC_CANTRECV, &error));
            true
        })
    }

    fn arm(&mut self) -> Interests {
        let timer = self.retransmissions.schedule.first().map(|(at, _)| *at);
        Interests { fds: [sys::interest(self.fd, libc::POLLIN)][..].into(), timer }
    }

    fn attend(&mut self, fds: &[pollfd]) {
        if fds[0].revents != 0 && !self.poll() {
            datagram::discard_errors(self.fd);
        }
        self.write();
    }

    fn write(&mut self) -> Option<Time> {
        loop {
            let (at, xid) = *self.retransmissions.schedule.first()?;
            if at > self.calls.now {
                return Some(at);
            }
            let call = self.retransmissions.remove(xid)?;
            if self.calls.deadline(xid).is_some_and(|deadline| self.calls.now < deadline)
                && let Err(error) = self.send(xid, call)
            {
                self.calls.deliver(xid, Err(RpcError::io(RPC_CANTSEND, &error)));
            }
        }
    }

    fn finish(&mut self, xid: Xid) -> Option<Outcome> {
        self.retransmissions.remove(xid);
        self.calls.remove(xid).map(|removed| removed.outcome)
    }

    fn status(&self) -> (&'static CStr, String) {
        (c"udp", "datagram handles are not upgraded".into())
    }
}

impl Channel for Datagram {
    fn start(&self, call: &Call, encode: Encode) -> Result<(), RpcError> {
        let message =
            Encoder::run(&HeapOnly, self.send_size, encode).map_err(|_| unencodable(None))?;
        let (xid, mut shared) = (call.header.xid, self.waiters.lock_now());
        if !shared.source.calls.add(call, Location::OnSocket) {
            return Err(client::duplicate_xid());
        }
        if let Err(error) = shared.source.send(xid, message.to_vec()) {
            shared.source.finish(xid);
            return Err(RpcError::io(RPC_CANTSEND, &error));
        }
        self.waiters.started(&mut shared, call);
        Ok(())
    }

    fn calls(&self) -> &dyn Calls {
        &self.waiters
    }

    fn fd(&self) -> Option<RawFd> {
        Some(self.fd)
    }

    fn as_datagram(&self) -> Option<&Datagram> {
        Some(self)
    }
}

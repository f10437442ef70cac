//! Calls on a datagram socket, sent again until they are answered.

use super::calls::Calls;
use super::desk::{Desk, Interests, Source};
use super::ops::{read_duration, write_duration};
use super::{Call, Channel, Encode, Expect, unencodable};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::message::{Encoder, HeapOnly, Message};
use crate::pool::Heap;
use crate::sys::socket::{Borrowed, address_from};
use crate::sys::{self, datagram};
use crate::transport::spin::Look;
use crate::wire::rpc::{CallHeader, Xid};
use libc::{c_int, c_uint, c_void, pollfd};
use socket2::SockAddr;
use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

const CLSET_RETRY_TIMEOUT: c_uint = 4;
const CLGET_RETRY_TIMEOUT: c_uint = 5;
pub const CLSET_SVC_ADDR: c_uint = 16;
const CLSET_CONNECT: c_uint = 20;

const DEFAULT_RETRY: Duration = Duration::from_secs(15);

struct Unanswered {
    xid: Xid,
    message: Message,
    resend_at: Instant,
}

struct Exchange {
    fd: RawFd,
    server: SockAddr,
    receive_size: usize,
    retry: Duration,
    /// Whether the program has asked for a connected socket, and whether it is one.
    connect: bool,
    connected: bool,
    unanswered: Vec<Unanswered>,
}

pub struct Datagram {
    fd: RawFd,
    send_size: usize,
    desk: Desk<Exchange>,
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
            unanswered: Vec::new(),
        };
        Self { fd, send_size, desk: Desk::new(exchange) }
    }
}

impl Exchange {
    fn send(&mut self, message: &Message) -> io::Result<()> {
        let socket = Borrowed::new(self.fd);
        if self.connect && !self.connected {
            socket.connect(&self.server)?;
            self.connected = true;
        }
        let slices: Vec<_> = message.all_slices().collect();
        datagram::send(self.fd, &slices, Some(&self.server).filter(|_| !self.connected), &[])
    }

    /// Zero would never let the caller sleep.
    fn next_try(&self) -> Instant {
        Instant::now() + self.retry.max(Duration::from_millis(1))
    }

    fn receive(&mut self, calls: &mut Calls) -> io::Result<Look> {
        let mut reply = Heap::with_capacity(self.receive_size)?;
        let Some(received) = datagram::receive(self.fd, reply.unfilled(), &mut [])? else {
            return Ok(Look::Nothing);
        };
        // SAFETY: the kernel has written that many bytes.
        unsafe { reply.set_len(received.len) };
        let reply = Message::from(reply);
        if let Some(xid) = reply.xid() {
            calls.deliver(xid, Ok(reply));
        }
        Ok(Look::Progress)
    }
}

impl Source for Exchange {
    fn look(&mut self, calls: &mut Calls) -> Look {
        self.receive(calls).unwrap_or_else(|error| {
            datagram::discard_errors(self.fd);
            calls.fail_all(&RpcError::io(RPC_CANTRECV, &error));
            Look::Progress
        })
    }

    fn arm(&mut self, _: &mut Calls) -> Interests {
        let timer = self.unanswered.iter().map(|call| call.resend_at).min();
        Interests { fds: [sys::interest(self.fd, libc::POLLIN)][..].into(), timer }
    }

    fn attend(&mut self, fds: &[pollfd], calls: &mut Calls) {
        if fds[0].revents != 0 && self.look(calls) == Look::Nothing {
            datagram::discard_errors(self.fd);
        }
        let (now, mut unanswered) = (Instant::now(), std::mem::take(&mut self.unanswered));
        for call in unanswered.iter_mut().filter(|call| call.resend_at <= now) {
            call.resend_at = self.next_try();
            if calls.unanswered(call.xid).is_some_and(|entry| now < entry.deadline.get())
                && let Err(error) = self.send(&call.message)
            {
                calls.deliver(call.xid, Err(RpcError::io(RPC_CANTSEND, &error)));
            }
        }
        self.unanswered = unanswered;
    }

    fn leave(&mut self, header: &CallHeader, _: Option<usize>, _: &mut Calls) {
        self.unanswered.retain(|call| call.xid != header.xid);
    }

    fn forked(&mut self) {
        self.unanswered.clear();
    }

    fn status(&self) -> (&'static CStr, String) {
        (c"udp", "datagram handles are not upgraded".into())
    }
}

impl Channel for Datagram {
    fn start(&self, call: &Call, encode: Encode) -> Result<(), RpcError> {
        let message =
            Encoder::run(&HeapOnly, self.send_size, encode).map_err(|_| unencodable(None))?;
        let mut seat = self.desk.lock();
        seat.source.send(&message).map_err(|error| RpcError::io(RPC_CANTSEND, &error))?;
        if matches!(call.expect, Expect::Reply(_)) {
            seat.calls.add(call);
            let resend_at = seat.source.next_try();
            seat.source.unanswered.push(Unanswered { xid: call.header.xid, message, resend_at });
            self.desk.publish(&mut seat);
        }
        Ok(())
    }

    fn desk(&self) -> &Desk<dyn Source> {
        &self.desk
    }

    fn fd(&self) -> Option<RawFd> {
        Some(self.fd)
    }

    fn is_datagram(&self) -> bool {
        true
    }

    unsafe fn control(&self, request: c_uint, info: *mut c_void) -> bool {
        let exchange = &mut self.desk.lock().source;
        match request {
            CLSET_RETRY_TIMEOUT => {
                return read_duration(info.cast()).map(|retry| exchange.retry = retry).is_some();
            }
            CLGET_RETRY_TIMEOUT => write_duration(info.cast(), Some(exchange.retry)),
            CLSET_CONNECT => exchange.connect = *info.cast::<c_int>() != 0,
            CLSET_SVC_ADDR => {
                let address =
                    crate::abi::c_memory::netbuf_bytes(info.cast()).and_then(address_from);
                return address
                    .map(|address| (exchange.server, exchange.connected) = (address, false))
                    .is_some();
            }
            _ => return false,
        }
        true
    }
}

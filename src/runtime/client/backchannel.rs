//! A server's channel to one of its clients, over that client's connection.
//!
//! The connection's reactor files the replies. It may be the very thread that waits for one, or be in
//! another handler, so a caller reads the connection too.

use super::waiters::{Interests, Source, Waiters};
use super::{Calls, Channel, Encode, Turn, unencodable};
use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use crate::message::{Encoder, HeapOnly};
use crate::proto::client::{self, Call, Location, Outcome, Overlap, PendingCalls, SlotIndex};
use crate::runtime::server::{Endpoint, Peer};
use crate::sys::sync::{Inherit, replace_inherited};
use crate::sys::{self, Descriptor, Time};
use rustix::event::{EventfdFlags, eventfd};
use std::ffi::CStr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

/// A reactor that polls a link takes its wake-ups, and may then be held up. So a sleep lasts the first
/// of these, and doubles up to the second.
const NAP: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(32)];
/// How often the stream is read while the link is polled.
const STREAM_INTERVAL: Duration = Duration::from_micros(50);

struct Replies {
    peer: Peer,
    calls: PendingCalls,
    overlap: Overlap,
    has_link: bool,
    next_read: Time,
    nap: Duration,
    /// Readable when the reactor has filed a reply. It is kept only while a call is out.
    answered: Option<Arc<Descriptor>>,
}

impl Inherit for Replies {
    fn inherit(&mut self, intact: bool) {
        replace_inherited(&mut self.calls, PendingCalls::default(), intact);
        replace_inherited(&mut self.answered, None, intact);
    }
}

impl Replies {
    fn look(&mut self, reads_stream: bool) -> bool {
        if reads_stream {
            self.next_read = self.calls.now + STREAM_INTERVAL;
        }
        let (outcomes, has_link) = self.peer.poll(reads_stream);
        self.has_link = has_link;
        outcomes.into_iter().map(|(xid, outcome)| self.calls.deliver(xid, outcome)).count() > 0
    }
}

impl Source for Replies {
    fn calls(&mut self) -> &mut PendingCalls {
        &mut self.calls
    }

    fn overlap(&mut self) -> &mut Overlap {
        &mut self.overlap
    }

    fn poll(&mut self) -> bool {
        self.look(!self.has_link || self.next_read <= self.calls.now)
    }

    fn is_cheap(&self) -> bool {
        self.has_link
    }

    fn awaits_only_link(&self) -> bool {
        false
    }

    fn arm(&mut self) -> Interests {
        if self.answered.is_none() && self.calls.any_unanswered() {
            let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
            self.answered = made.ok().and_then(|fd| Descriptor::new(fd).ok()).map(Arc::new);
        }
        let answered = self.answered.as_ref().map_or(-1, |answered| answered.number());
        let fds = [sys::interest(answered, libc::POLLIN)].into_iter();
        let fds = fds.chain(self.peer.arm(self.answered.as_ref())).collect();
        Interests { fds, timer: Some(self.calls.now + self.nap) }
    }

    fn attend(&mut self, fds: &[libc::pollfd]) {
        self.nap = NAP[1].min(self.nap * 2);
        if let Some(answered) = self.answered.as_ref().filter(|_| fds[0].revents != 0) {
            let _ = answered.get().map(|answered| rustix::io::read(&*answered, &mut [0; 8]));
        }
        if fds[2..].iter().any(|fd| fd.revents != 0) {
            self.peer.acknowledge();
        }
        self.look(true);
    }

    fn finish(&mut self, slot: SlotIndex) -> Outcome {
        let (call, removed) = (self.calls.slots[slot].call, self.calls.remove(slot));
        if removed.abandoned.is_some() {
            self.peer.abandon(call.header.xid, call.is_patient());
        }
        removed.outcome
    }

    fn take_closed(&mut self) -> Option<Box<dyn Send>> {
        self.answered.take_if(|_| !self.calls.any_unanswered()).map(|it| Box::new(it) as _)
    }

    fn status(&self) -> (&'static CStr, String) {
        (self.peer.transport(), "the client's own connection".into())
    }
}

/// The handles to one client share it, so that none takes another's replies.
pub struct Backchannel(Arc<Waiters<Replies>>);

impl Backchannel {
    /// `None` unless the endpoint is a connection.
    pub fn of(endpoint: Arc<Endpoint>) -> Option<Self> {
        let peer = Peer::of(endpoint)?;
        Some(Self(peer.clone().shared(|| {
            let (calls, mut overlap, answered): (_, Overlap, _) = Default::default();
            overlap.requested = true;
            let (has_link, next_read, nap) = (false, Time::ZERO, NAP[0]);
            Waiters::new(Replies { peer, calls, overlap, has_link, next_read, nap, answered })
        })))
    }
}

impl Channel for Backchannel {
    fn start(&self, call: &Call, encode: Encode, _marking: Option<Turn>) -> Result<(), RpcError> {
        let message = Encoder::run(&HeapOnly, encode).map_err(unencodable)?;
        let (xid, mut shared) = (call.header.xid, self.0.lock_now());
        let Replies { peer, calls, nap, .. } = &mut shared.source;
        if !peer.is_of_this_process() {
            let cause = "a callback handle stays with the process that made it";
            return Err(RpcError::with(RPC_CANTSEND, libc::ENOTCONN).because(cause));
        } else if calls.contains(xid) {
            return Err(client::duplicate_xid());
        }
        peer.call(xid, message, call.is_one_way())?;
        calls.add(call, Location::OnLink);
        *nap = NAP[0];
        self.0.started(&mut shared, call);
        Ok(())
    }

    fn calls(&self) -> &dyn Calls {
        &*self.0
    }

    fn fd(&self) -> Option<RawFd> {
        None
    }
}

//! What carries a connection's calls: its stream, and the link that it may have been upgraded to.

use super::calls::Calls;
use super::desk::{Interests, Source};
use super::estimate::Estimates;
use super::upgrade::Upgrade;
use super::{Call, Expect};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::config::config;
use crate::fabric::INLINE_SIZE;
use crate::message::Message;
use crate::sys;
use crate::transport::rpcrdma::{Outcome, Requester, Submission, Unfinished};
use crate::transport::spin::Look;
use crate::transport::stream::{Inbox, Outbox, Pace};
use crate::wire::control::{CallNumber, Ended, LinkId, Request};
use crate::wire::rpc::{CallHeader, REPLY, Xid};
use libc::{POLLIN, POLLOUT, pollfd};
use std::ffi::CStr;
use std::io;
use std::sync::Arc;

/// Keeps calls on the link from overtaking earlier ones on the stream that nobody waited for.
#[derive(Clone, Copy, PartialEq)]
enum Fence {
    Clear,
    /// The next call that expects a reply must take the stream.
    Needed,
    /// The reply to this call clears the way.
    Behind(Xid),
}

pub struct Carrier {
    outbox: Arc<Outbox>,
    inbox: Inbox,
    pub upgrade: Upgrade,
    link: Option<(Requester, LinkId)>,
    fence: Fence,
    /// The calls whose replies will come on the stream, or are late there.
    on_stream: Vec<Xid>,
    estimates: Estimates,
    /// What ended the stream, and with it the connection.
    pub failure: Option<RpcError>,
    /// The stream may hold the parent's unsent calls.
    pub inherited: bool,
}

/// Files what a link says of a call.
#[inline(always)]
pub fn file(calls: &mut Calls, xid: Xid, outcome: Outcome) {
    match outcome {
        Outcome::Reply(reply) => _ = calls.deliver(xid, Ok(reply)),
        Outcome::Refused(cause) => {
            _ = calls.deliver(xid, Err(RpcError::with(RPC_CANTRECV, libc::EMSGSIZE).because(cause)))
        }
        Outcome::Taken(call) => {
            if let Some(entry) = calls.unanswered(xid) {
                entry.kept = Some(call);
            }
        }
    }
}

impl Carrier {
    pub fn new(outbox: Arc<Outbox>) -> Self {
        let (inbox, upgrade) = (Inbox::new(config().max_message), Upgrade::new(outbox.fd()));
        let (link, on_stream, estimates, failure, inherited) = Default::default();
        Self {
            outbox,
            inbox,
            upgrade,
            link,
            fence: Fence::Clear,
            on_stream,
            estimates,
            failure,
            inherited,
        }
    }

    pub fn requester(&self) -> Option<&Requester> {
        self.link.as_ref().map(|(requester, _)| requester)
    }

    /// The link, if a new call may take it.
    #[inline]
    pub fn open_link(&self) -> Option<&Requester> {
        self.requester().filter(|_| self.fence == Fence::Clear)
    }

    /// Gives the upgrade its turn, before a call that has no link.
    pub fn prepare(&mut self, expect: Expect, calls: &mut Calls) {
        self.advance_upgrade();
        // Ask only if the answer will be read. A socket that is closed with bytes unread is reset,
        // and loses the one-way calls that it still holds.
        if matches!(expect, Expect::Reply(_)) || config().transport.is_some() {
            self.upgrade.note_call();
            if let Some(request) = self.upgrade.request.take()
                && let Err(error) =
                    self.outbox.send(request.bytes(), &Message::default(), Pace::Now)
            {
                self.fail(RpcError::io(RPC_CANTSEND, &error), calls);
            }
        }
    }

    fn advance_upgrade(&mut self) {
        if self.failure.is_none()
            && let Some(link) = self.upgrade.advance()
        {
            self.link = Some(link);
        }
    }

    /// There must be an [open link](Self::open_link).
    #[inline]
    pub fn submit(&mut self, call: &Call, message: Message, calls: &mut Calls) {
        let one_way = !matches!(call.expect, Expect::Reply(_));
        let expected = if one_way { 0 } else { self.estimates.get(&call.header.procedure) };
        self.count(call);
        let (requester, _) = self.link.as_mut().expect("the link is open");
        if expected > INLINE_SIZE {
            requester.link().use_in_place(call.lends);
        }
        let submitted =
            requester.submit(Submission { xid: call.header.xid, message, expected, one_way });
        calls.add(call);
        if let Err(error) = submitted {
            self.fail_over(&error, calls);
        }
    }

    #[inline]
    pub fn count(&mut self, call: &Call) {
        let awaited = matches!(call.expect, Expect::Reply(_));
        self.upgrade.row.start(awaited.then_some(call.header.xid.0));
    }

    /// A call is about to be written to the stream.
    pub fn note_streamed(&mut self, xid: Xid, one_way: bool) {
        if one_way {
            self.fence = Fence::Needed;
            return;
        }
        self.on_stream.push(xid);
        if self.fence == Fence::Needed {
            self.fence = Fence::Behind(xid);
        }
    }

    /// Ends the link and sends its calls again on the stream. Each one that the server may have
    /// goes with its number, so that the server can leave out those it has accepted.
    #[cold]
    pub fn fail_over(&mut self, error: &io::Error, calls: &mut Calls) {
        let Some((requester, link)) = self.link.take() else { return };
        let unfinished = requester.into_unfinished(|xid, outcome| file(calls, xid, outcome));
        // A server that has gone closes both; that is no failure of the link.
        self.read_stream(calls);
        if self.failure.is_some() {
            return;
        }
        self.upgrade.link_failed(error);
        // A call that has timed out may still be on the link, and must not run after later ones.
        let farewell = Request::Resend { link, number: CallNumber(0) }.write(Ended::XID);
        if let Err(error) = self.outbox.send(farewell.bytes(), &Message::default(), Pace::Now) {
            return self.fail(RpcError::io(RPC_CANTSEND, &error), calls);
        }
        for Unfinished { number, xid, message, one_way } in unfinished {
            self.note_streamed(xid, one_way);
            let prefix = number
                .map(|number| Request::Resend { link, number }.write(xid))
                .unwrap_or_default();
            if let Err(error) = self.outbox.send(prefix.bytes(), &message, Pace::Now) {
                return self.fail(RpcError::io(RPC_CANTSEND, &error), calls);
            }
        }
    }

    #[cold]
    pub fn fail(&mut self, error: RpcError, calls: &mut Calls) {
        if let Some((requester, _)) = self.link.take() {
            // A server that replies and exits has still replied.
            requester.into_unfinished(|xid, outcome| file(calls, xid, outcome));
        }
        calls.fail_all(self.failure.get_or_insert(error));
    }

    fn read_stream(&mut self, calls: &mut Calls) -> Look {
        if self.failure.is_some() {
            return Look::Nothing;
        }
        let Self { inbox, outbox, upgrade, fence, on_stream, .. } = self;
        let (mut records, mut answered_link_calls, mut ended) = (0, Vec::new(), None);
        let read = inbox.read(outbox.fd(), |record| {
            records += 1;
            let Some(xid) = record.xid().filter(|_| record.word(4) == Some(REPLY)) else { return };
            if upgrade.awaits(xid) {
                return upgrade.take_answer(&record.to_vec());
            }
            if xid == Ended::XID
                && let Some(Ended(link)) = Ended::read(record.copy_into(0, &mut [0; Ended::LEN]))
            {
                return ended = Some(link);
            }
            if *fence == Fence::Behind(xid) {
                *fence = Fence::Clear;
            }
            match on_stream.iter().position(|streamed| *streamed == xid) {
                Some(index) => _ = on_stream.remove(index),
                None => answered_link_calls.push(xid),
            }
            calls.deliver(xid, Ok(record));
        });
        if let Some((requester, _)) = &mut self.link {
            answered_link_calls.into_iter().for_each(|xid| requester.settle(xid));
        }
        match read {
            Ok(false) => return Look::Nothing,
            Ok(true) if records == 0 => calls.note_progress(),
            Ok(true) => self.advance_upgrade(),
            Err(error) => self.fail(RpcError::io(RPC_CANTRECV, &error), calls),
        }
        if self.link.as_ref().is_some_and(|(_, link)| ended == Some(*link)) {
            self.fail_over(&io::Error::other("the server has given the link up"), calls);
        }
        Look::Progress
    }

    #[inline]
    fn poll_link(&mut self, calls: &mut Calls) -> Look {
        let Some((requester, _)) = &mut self.link else { return Look::Nothing };
        match requester.poll(|xid, outcome| file(calls, xid, outcome)) {
            Ok(false) if !requester.link().is_receiving() => return Look::Nothing,
            Ok(_) => {}
            Err(error) => self.fail_over(&error, calls),
        }
        Look::Progress
    }
}

impl Source for Carrier {
    #[inline]
    fn look(&mut self, calls: &mut Calls) -> Look {
        match self.poll_link(calls) {
            Look::Nothing if self.link.is_none() || !self.on_stream.is_empty() => {
                self.flush(calls);
                self.read_stream(calls)
            }
            found => found,
        }
    }

    #[inline]
    fn is_cheap(&self) -> bool {
        self.link.is_some()
    }

    fn arm(&mut self, calls: &mut Calls) -> Interests {
        let mut interests = Interests::default();
        if let Some((requester, _)) = &mut self.link {
            match requester.link().arm() {
                Ok(()) => interests
                    .fds
                    .extend(requester.link().descriptors().map(|fd| sys::interest(fd, POLLIN))),
                Err(error) => self.fail_over(&error, calls),
            }
        }
        if let Some((fd, deadline)) = self.upgrade.interest() {
            interests.fds.push(sys::interest(fd, POLLIN));
            interests.timer = Some(deadline);
        }
        let events = if self.outbox.backlog() > 0 { POLLIN | POLLOUT } else { POLLIN };
        interests.fds.push(sys::interest(self.outbox.fd(), events));
        interests
    }

    fn attend(&mut self, fds: &[pollfd], calls: &mut Calls) {
        let (stream, others) = fds.split_last().expect("the stream is always watched");
        if let Some((requester, _)) = &mut self.link {
            if others.iter().any(|fd| fd.revents != 0) {
                requester.link().acknowledge();
            }
            self.poll_link(calls);
        }
        if stream.revents != 0 {
            self.read_stream(calls);
            self.flush(calls);
        }
        self.advance_upgrade();
    }

    #[inline]
    fn flush(&mut self, calls: &mut Calls) -> bool {
        let before = self.outbox.backlog();
        if before > 0 {
            match self.outbox.flush() {
                Ok(()) if self.outbox.backlog() < before => calls.note_progress(),
                Ok(()) => {}
                Err(error) => self.fail(RpcError::io(RPC_CANTSEND, &error), calls),
            }
        }
        self.outbox.backlog() > 0
    }

    #[inline]
    fn leave(&mut self, header: &CallHeader, reply_len: Option<usize>, calls: &mut Calls) {
        self.upgrade.row.finish(header.xid.0, reply_len.is_some());
        if let Some(len) = reply_len {
            self.estimates.learn(&header.procedure, len);
        }
        if let Some(index) = self.on_stream.iter().position(|xid| *xid == header.xid) {
            self.on_stream.remove(index);
            self.fence = Fence::Needed;
        } else if let Some((requester, _)) = self.link.as_mut().filter(|_| reply_len.is_none())
            && let Err(error) = requester.abandon(header.xid)
        {
            self.fail_over(&error, calls);
        }
    }

    fn forked(&mut self) {
        (self.link, self.upgrade, self.inherited) = (None, Upgrade::new(self.outbox.fd()), true);
        self.on_stream.clear();
    }

    fn status(&self) -> (&'static CStr, String) {
        (self.upgrade.transport().name(), self.upgrade.reason())
    }
}

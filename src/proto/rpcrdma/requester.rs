//! The client's end: the calls in flight.

use super::credits::{Credit, Credits};
use super::exchanges::{Chunks, Sender, Step};
use super::{REVERSE_CREDITS, ReverseResponder, Staging, Terms, send_plain};
use crate::fabric::{Link, Memory, Serial};
use crate::message::Message;
use crate::queue::Queue;
use crate::wire::control::CallNumber;
use crate::wire::rpc::Xid;
use crate::wire::rpcrdma::Header;
use crate::wire::{Malformed, Reader};
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

pub struct Submission {
    pub xid: Xid,
    pub message: Message,
    /// How long a reply to make room for.
    pub expected: usize,
    /// Nobody waits for the reply, but the call must still arrive.
    pub one_way: bool,
}

pub enum Outcome {
    Reply(Message),
    /// The server has the call, and any reply will come over TCP. A process that it forked may
    /// still read the call from shared memory, so the message is handed back to be kept.
    Taken(Message),
    /// `RDMA_ERROR`, in words.
    Refused(&'static str),
}

/// A call that a failed link leaves behind.
pub struct Unfinished {
    pub number: CallNumber,
    pub xid: Xid,
    pub message: Message,
    pub one_way: bool,
    pub has_timed_out: bool,
}

pub(super) struct Call {
    pub submission: Submission,
    /// Whether the caller still waits.
    pub wanted: bool,
    /// Whether it is to be sent again if the link ends.
    must_arrive: bool,
    number: CallNumber,
    credit: Credit,
    /// The bytes of the call that have been sent, and the Send that did it last.
    pub sent: usize,
    pub serial: Serial,
    /// `None` for a call that is one plain Send.
    pub chunks: Option<Box<Chunks>>,
}

impl Call {
    fn bytes(&self) -> usize {
        self.submission.message.len() + self.chunks.as_ref().map_or(0, |it| it.bytes_for_reply())
    }
}

pub struct Requester {
    memory: Arc<dyn Memory>,
    terms: Terms,
    credits: Credits,
    /// In the order sent.
    calls: VecDeque<Call>,
    next_number: CallNumber,
    /// False only if every call is wanted.
    any_unwanted: bool,
    pub reverse: Option<Box<ReverseResponder>>,
}

impl Requester {
    pub fn new(link: &mut dyn Link, mut terms: Terms) -> Self {
        let memory = link.memory();
        let credits = Credits::new(link, terms.first_credits.max(1), !terms.extended);
        if terms.extended {
            terms.largest_chunk =
                terms.largest_chunk.min(memory.largest_chunk()).max(crate::fabric::INLINE_SIZE)
                    & !3;
        }
        let (calls, next_number) = (VecDeque::new(), CallNumber(0));
        Self { memory, terms, credits, calls, next_number, any_unwanted: false, reverse: None }
    }

    /// Posts receives for calls in the reverse direction; false if that cannot be done now.
    pub fn open_reverse(&mut self, link: &mut dyn Link) -> bool {
        self.reverse = self.credits.reserve(link, REVERSE_CREDITS).then(Box::default);
        self.reverse.is_some()
    }

    /// See [`ReverseResponder::answer`].
    pub fn answer(
        &mut self,
        link: &mut dyn Link,
        xid: Xid,
        reply: Option<Message>,
    ) -> Option<Message> {
        let Some(reverse) = &mut self.reverse else { return reply };
        reverse.answer(link, &self.terms, xid, reply)
    }

    pub fn staging(&self) -> Staging {
        Staging { memory: self.memory.clone(), longest: self.terms.largest_chunk }
    }

    /// Whether a call can be submitted.
    #[inline]
    pub fn has_room(&mut self, link: &mut dyn Link) -> bool {
        !self.is_sending_pieces() && self.credits.has_one(link)
    }

    /// Has it ask for credits before it is short of them.
    #[inline]
    pub fn expect_several(&mut self) {
        self.credits.wants_several = true;
    }

    /// The credits that the responder has granted.
    pub fn granted(&self) -> usize {
        self.credits.granted()
    }

    /// The responder has granted some by another way, which an answer may have overtaken.
    pub fn raise_credits(&mut self, granted: u32) {
        self.credits.grant(granted.max(self.granted() as u32));
    }

    /// Whether it holds no call, and so has all its credits.
    pub fn is_idle(&self) -> bool {
        self.calls.is_empty()
    }

    /// The call with this xid that nobody waits for. Answers name their calls by xid alone, so
    /// no second may be submitted.
    #[inline]
    pub fn unwanted(&mut self, xid: Xid) -> Option<&Submission> {
        self.any_unwanted = self.any_unwanted && self.calls.iter().any(|call| !call.wanted);
        let mut calls = self.any_unwanted.then_some(&self.calls)?.iter();
        calls.find(|call| call.submission.xid == xid).map(|call| &call.submission)
    }

    /// Whether every one-way call would reach the server even if this process ended now.
    pub fn has_handed_over(&self, link: &dyn Link) -> bool {
        let self_sufficient = |call: &Call| {
            let mut leases = call.chunks.iter().flat_map(|chunks| chunks.read_leases());
            leases.all(|lease| self.memory.map(lease.segment).is_some())
                && call.sent == call.submission.message.len()
                && call.serial <= link.finished()
        };
        self.calls.iter().filter(|call| call.submission.one_way).all(self_sufficient)
    }

    /// A call in pieces has the link to itself, so that calls arrive whole and in order.
    #[inline]
    pub fn is_sending_pieces(&self) -> bool {
        let last = self.calls.back();
        last.is_some_and(|call| call.sent < call.submission.message.len())
    }

    /// There must be [room](Self::has_room). Even after an error, the call is among the
    /// [unfinished](Self::end).
    #[inline(always)]
    pub fn submit(&mut self, link: &mut dyn Link, mut submission: Submission) -> io::Result<()> {
        let chunks = submission.message.take_destination().map(Chunks::with_destination);
        let credit = self.credits.take();
        let (wanted, number) = (!submission.one_way, self.next_number);
        self.next_number.0 += 1;
        self.any_unwanted |= !wanted;
        let Submission { xid, ref message, expected, one_way } = submission;
        let start = (xid, self.credits.requested());
        let expects_little = Header::MIN_LEN + expected <= self.terms.receive_inline;
        let plain = match expects_little && chunks.is_none() {
            true => send_plain(link, &self.terms, start, message, one_way),
            false => None,
        };
        let (sent, serial) = match plain {
            Some(Ok(serial)) => (message.len(), serial),
            _ => Default::default(),
        };
        let must_arrive = true;
        self.calls.push_back(Call {
            submission,
            wanted,
            must_arrive,
            number,
            credit,
            sent,
            serial,
            chunks,
        });
        match plain {
            Some(sent) => sent.map(drop),
            None => {
                let (mut sender, call) = self.sender(link, self.calls.len() - 1);
                sender.send_call(call)
            }
        }
    }

    fn sender<'a>(
        &'a mut self,
        link: &'a mut dyn Link,
        index: usize,
    ) -> (Sender<'a>, &'a mut Call) {
        let Self { memory, terms, calls, credits, .. } = self;
        (Sender { link, memory: &**memory, terms, credits }, &mut calls[index])
    }

    /// Handles the next Send from the responder, if there is one.
    #[inline]
    pub fn poll(
        &mut self,
        link: &mut dyn Link,
        deliver: impl FnOnce(Xid, Outcome),
    ) -> io::Result<bool> {
        let Some(mut message) = link.receive()? else { return Ok(false) };
        if let Some(reverse) = &mut self.reverse {
            let Some(forward) = reverse.take(link, message)? else { return Ok(true) };
            message = forward;
        }
        let is_plain = |call: &Call, xid| call.submission.xid == xid && call.chunks.is_none();
        if let Some((xid, credits)) = Header::read_plain(message.head())
            && let Some(call) = self.calls.take_first(|call| is_plain(call, xid))
        {
            self.credits.grant(credits);
            self.credits.restore(call.credit);
            message.skip(Header::MIN_LEN);
            deliver(xid, Outcome::Reply(message));
        } else {
            self.take(link, message, deliver)?;
        }
        Ok(true)
    }

    #[inline(never)]
    fn take(
        &mut self,
        link: &mut dyn Link,
        mut inline: Message,
        deliver: impl FnOnce(Xid, Outcome),
    ) -> io::Result<()> {
        let reader = &mut Reader::new(inline.head());
        let header = Header::read(reader).map_err(|rejected| rejected.why)?;
        inline.skip(inline.len() - reader.rest().len());
        let index = self.calls.iter().position(|call| call.submission.xid == header.xid);
        let index = index.ok_or(Malformed("a reply answers no call"))?;
        self.credits.grant(header.credits);
        let (mut sender, call) = self.sender(link, index);
        if let Step::Done(outcome) = sender.advance(call, &header, inline)? {
            self.credits.restore(self.calls.remove(index).expect("just found").credit);
            deliver(header.xid, outcome);
        }
        Ok(())
    }

    /// Whether the call has pieces that only later polls would send.
    pub fn is_partly_sent(&self, xid: Xid) -> bool {
        self.is_sending_pieces() && self.calls.back().is_some_and(|it| it.submission.xid == xid)
    }

    /// Whether the responder may yet read the call from the program's memory, or write its reply there.
    pub fn is_lent(&self, xid: Xid) -> bool {
        let is_lent = |call: &Call| match &call.chunks {
            Some(chunks) if chunks.is_fetching() => false,
            Some(chunks) => call.submission.message.borrows() || chunks.offers_destination(),
            None => false,
        };
        self.calls.iter().any(|call| call.submission.xid == xid && is_lent(call))
    }

    /// The memory of the calls that have been abandoned, and of this one.
    pub fn abandoned_bytes(&self, xid: Xid) -> usize {
        let counts =
            |call: &&Call| call.submission.xid == xid || !call.wanted && !call.submission.one_way;
        self.calls.iter().filter(counts).map(Call::bytes).sum()
    }

    /// The caller is leaving. The call keeps its credit and the library's memory until it is
    /// answered. Fails if the responder may yet reach the
    /// program's memory: only ending the link keeps it from running the call with bytes that the
    /// program has changed since, or from writing over them.
    pub fn abandon(&mut self, link: &mut dyn Link, xid: Xid, must_arrive: bool) -> io::Result<()> {
        if let Some(call) = self.give_up(xid) {
            let fetching = call.chunks.as_ref().is_some_and(|chunks| chunks.is_fetching());
            call.must_arrive = must_arrive && !fetching;
            let writable = call.chunks.as_mut().map(|chunks| chunks.withdraw_destination(link));
            if call.submission.message.borrows() && !fetching
                || writable.is_some_and(|leases| !leases.is_empty())
            {
                return Err(io::Error::other(
                    "a call ended while its buffer was lent to the server",
                ));
            }
        }
        Ok(())
    }

    /// The call has been answered over TCP, so the server has read and written all that it will.
    pub fn settle(&mut self, link: &mut dyn Link, xid: Xid) {
        let Some(call) = self.give_up(xid) else { return };
        if let Some(chunks) = &mut call.chunks {
            let mut leases = chunks.withdraw_destination(link);
            leases.extend(chunks.take_read_leases());
            link.revoke(leases);
        }
    }

    fn give_up(&mut self, xid: Xid) -> Option<&mut Call> {
        let call = self.calls.iter_mut().find(|call| call.submission.xid == xid && call.wanted)?;
        (call.wanted, call.must_arrive, self.any_unwanted) = (false, false, true);
        Some(call)
    }

    /// Ends the link, delivers what had arrived, and returns the calls that still matter, in order.
    pub fn end(
        &mut self,
        link: &mut dyn Link,
        mut deliver: impl FnMut(Xid, Outcome),
    ) -> Vec<Unfinished> {
        link.abort();
        // An answer that needs another Send fails here, but leaves its call in the list.
        for _ in 0..self.calls.len() * self.terms.most_pieces + REVERSE_CREDITS {
            let _ = self.poll(link, &mut deliver);
        }
        let sent = self.calls.drain(..).filter(|call| call.must_arrive);
        sent.map(|Call { number, wanted, submission, .. }| {
            let Submission { xid, message, one_way, .. } = submission;
            Unfinished { number, xid, message, one_way, has_timed_out: !wanted && !one_way }
        })
        .collect()
    }
}

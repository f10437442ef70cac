//! The client's end: the calls in flight.

use super::credits::{Credit, Credits};
use super::{Staging, Terms, encoded, offer, send, send_plain};
use crate::fabric::{Access, Lease, Link, Memory, Serial};
use crate::message::{Message, Part};
use crate::pool::{self, Heap, Span};
use crate::queue::Queue;
use crate::stats;
use crate::wire::control::CallNumber;
use crate::wire::rpc::Xid;
use crate::wire::rpcrdma::{ERR_VERS, Header, Kind, ReadSegment, chunk_len};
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
}

struct Call {
    submission: Submission,
    /// Whether the caller still waits.
    wanted: bool,
    number: CallNumber,
    credit: Credit,
    /// The bytes of the call that have been sent, and the Send that did it last.
    sent: usize,
    serial: Serial,
    /// `None` for a call that is one plain Send.
    chunks: Option<Box<Chunks>>,
}

impl Call {
    fn bytes(&self) -> usize {
        let for_reply = self.chunks.as_ref().map_or(0, |chunks| {
            chunks.offered.as_ref().map_or(0, |(span, _)| span.len())
                + chunks.fetching.as_ref().map_or(0, |(_, reply)| reply.len())
        });
        self.submission.message.len() + for_reply
    }
}

#[derive(Default)]
struct Chunks {
    /// For the exchange under way.
    read_leases: Vec<Lease>,
    offered: Option<(Span, Lease)>,
    /// The length of a reply that is being fetched, and what has come of it.
    fetching: Option<(usize, Message)>,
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
}

impl Requester {
    pub fn new(link: &mut dyn Link, mut terms: Terms) -> Self {
        let (memory, credits) = (link.memory(), Credits::new(link, terms.first_credits.max(1)));
        if terms.extended {
            terms.largest_chunk =
                terms.largest_chunk.min(memory.largest_chunk()).max(crate::fabric::INLINE_SIZE)
                    & !3;
        }
        let (calls, next_number) = (VecDeque::new(), CallNumber(0));
        Self { memory, terms, credits, calls, next_number, any_unwanted: false }
    }

    pub fn staging(&self) -> Staging {
        Staging { memory: self.memory.clone(), longest: self.terms.largest_chunk }
    }

    /// Whether a call can be submitted.
    #[inline]
    pub fn has_room(&mut self, link: &mut dyn Link) -> bool {
        !self.is_sending_pieces() && self.credits.has_one(link)
    }

    /// Whether it holds no call, and so has all its credits.
    #[cfg(test)]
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
            let mut leases = call.chunks.iter().flat_map(|chunks| &chunks.read_leases);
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
    /// [unfinished](Self::into_unfinished).
    #[inline(always)]
    pub fn submit(&mut self, link: &mut dyn Link, submission: Submission) -> io::Result<()> {
        let credit = self.credits.take();
        let (wanted, number) = (!submission.one_way, self.next_number);
        self.next_number.0 += 1;
        self.any_unwanted |= !wanted;
        let Submission { xid, ref message, expected, one_way } = submission;
        let start = (xid, self.credits.requested());
        let plain = match Header::MIN_LEN + expected <= self.terms.receive_inline {
            true => send_plain(link, &self.terms, start, message, one_way),
            false => None,
        };
        let (sent, serial) = match plain {
            Some(Ok(serial)) => (message.len(), serial),
            _ => Default::default(),
        };
        self.calls.push_back(Call {
            submission,
            wanted,
            number,
            credit,
            sent,
            serial,
            chunks: None,
        });
        match plain {
            Some(sent) => sent.map(drop),
            None => self.send_call(link, self.calls.len() - 1),
        }
    }

    /// Sends a call, or its next piece.
    #[inline(never)]
    fn send_call(&mut self, link: &mut dyn Link, index: usize) -> io::Result<()> {
        let Self { memory, terms, calls, credits, .. } = self;
        let (memory, call) = (&**memory, &mut calls[index]);
        let Submission { xid, ref message, expected, one_way } = call.submission;
        let mut header = Header::new(xid, credits.requested(), Kind::Msg);
        let last_piece = message.len() - call.sent <= terms.largest_chunk;
        if last_piece && Header::MIN_LEN + expected > terms.receive_inline {
            // Between rdmarpc peers an offer only saves time, so it can be done without.
            let span = match terms.extended {
                true => memory.stage(pool::capacity_for(expected).min(terms.largest_chunk)).ok(),
                false => Some(memory.stage(expected)?),
            };
            call.chunks.get_or_insert_default().offered =
                span.map(|span| offer_reply(link, &mut header, span)).transpose()?;
        }
        let mut head = encoded(&header);
        if call.sent == 0 && head.bytes().len() + message.len() <= terms.send_inline {
            call.sent = message.len();
            call.serial = send(link, &head, message.all_slices(), one_way)?;
            return Ok(());
        }
        let reducible = terms.extended && call.sent == 0;
        let items =
            reducible.then(|| offer::items(memory, terms, message, head.bytes().len())).flatten();
        let reads = if let Some(items) = items {
            call.sent = message.len();
            items
        } else {
            let piece = call.sent..message.len().min(call.sent + terms.largest_chunk);
            let spans = offer::segments(memory, message, piece)?;
            call.sent += spans.iter().map(Span::len).sum::<usize>();
            header.kind = if call.sent < message.len() { Kind::Piece } else { Kind::NoMsg };
            if header.kind == Kind::Piece && !terms.extended {
                return Err(io::Error::other("the call is too long for one RDMA chunk"));
            }
            spans.into_iter().map(|span| (0, span)).collect()
        };
        for (position, span) in reads {
            let lease = link.expose(span, Access::Read)?;
            header.reads.push(ReadSegment { position: position as u32, target: lease.segment });
            call.chunks.get_or_insert_default().read_leases.push(lease);
        }
        head = encoded(&header);
        let inline = message
            .pieces(0..message.len())
            .filter(|(part, _)| header.kind == Kind::Msg && part.span().is_none());
        call.serial =
            send(link, &head, inline.map(|(part, range)| part.view().slice(range)), one_way)?;
        Ok(())
    }

    /// Asks for the next bytes of a reply that the responder holds, or has it discarded.
    fn send_fetch(&mut self, link: &mut dyn Link, index: usize) -> io::Result<()> {
        let call = &mut self.calls[index];
        let mut header = Header::new(call.submission.xid, self.credits.requested(), Kind::Fetch);
        let chunks = call.chunks.get_or_insert_default();
        if let Some((total, reply)) = chunks.fetching.as_ref().filter(|_| call.wanted) {
            let span = offer::stage_some(
                &*self.memory,
                self.terms.largest_chunk.min(total - reply.len()),
            )?;
            chunks.offered = Some(offer_reply(link, &mut header, span)?);
        }
        link.send(&[encoded(&header).bytes()], false).map(drop)
    }

    /// Handles the next Send from the responder, if there is one.
    #[inline]
    pub fn poll(
        &mut self,
        link: &mut dyn Link,
        deliver: impl FnOnce(Xid, Outcome),
    ) -> io::Result<bool> {
        let Some(mut message) = link.receive()? else { return Ok(false) };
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
        if let Some(outcome) = self.advance(link, index, &header, inline)? {
            self.credits.restore(self.calls.remove(index).expect("just found").credit);
            deliver(header.xid, outcome);
        }
        Ok(())
    }

    /// Takes a call one step on, and returns its outcome if that was the last.
    fn advance(
        &mut self,
        link: &mut dyn Link,
        index: usize,
        header: &Header,
        inline: Message,
    ) -> io::Result<Option<Outcome>> {
        let call = &mut self.calls[index];
        let chunks = call.chunks.get_or_insert_default();
        let mut leases = std::mem::take(&mut chunks.read_leases);
        let offered = chunks.offered.take().map(|(span, lease)| {
            leases.push(lease);
            span
        });
        if !leases.is_empty() {
            link.revoke(leases);
        }
        let whole = call.sent == call.submission.message.len();
        let reply = match header.kind {
            Kind::Error(ERR_VERS) => {
                return Ok(Some(Outcome::Refused(
                    "the server does not speak RPC-over-RDMA version 1",
                )));
            }
            Kind::Error(_) => {
                let cause =
                    "the call or its reply is too long for the server's RDMA transport (ERR_CHUNK)";
                return Ok(Some(Outcome::Refused(cause)));
            }
            Kind::Msg if whole => inline,
            Kind::NoMsg if whole => {
                let len = header.reply.as_deref().map_or(0, chunk_len);
                let span = offered.filter(|span| (1..=span.len()).contains(&len));
                let span =
                    span.ok_or(Malformed("a reply is not in the chunk offered"))?.with_len(len);
                let (total, mut reply) =
                    chunks.fetching.take().unwrap_or((len, Message::default()));
                if len < total {
                    // The block goes back at once, so that a long reply pins only one.
                    reply.push(Part::Heap(Heap::copy_of(span.view())?));
                    crate::message::count_copy(len);
                } else {
                    link.take_chunk(span, &mut reply);
                }
                if reply.len() < total {
                    chunks.fetching = Some((total, reply));
                    return self.send_fetch(link, index).map(|()| None);
                }
                reply
            }
            Kind::Taken if self.terms.extended && !whole => {
                return self.send_call(link, index).map(|()| None);
            }
            Kind::Taken if self.terms.extended => {
                return Ok(Some(Outcome::Taken(std::mem::take(&mut call.submission.message))));
            }
            Kind::Outgrown(total)
                if self.terms.extended && whole && total as usize <= self.terms.max_message =>
            {
                stats::OUTGROWN_REPLIES.add(1);
                chunks.fetching = Some((total as usize, Message::default()));
                return self.send_fetch(link, index).map(|()| None);
            }
            Kind::Outgrown(_) => {
                return Err(Malformed("a reply is longer than RDMARPC_MAX_MESSAGE").into());
            }
            _ => return Err(Malformed("an answer does not suit its call").into()),
        };
        Ok(Some(Outcome::Reply(reply)))
    }

    /// The caller is leaving. The call keeps its credit and the library's memory until it is
    /// answered; returns the bytes that all such calls keep. Fails if the responder may yet read the
    /// program's memory: only ending the link keeps it from running the call with bytes that the
    /// program has changed since.
    pub fn abandon(&mut self, xid: Xid) -> io::Result<usize> {
        if let Some(call) = self.give_up(xid) {
            let fetching = call.chunks.as_ref().is_some_and(|chunks| chunks.fetching.is_some());
            if call.submission.message.borrows() && !fetching {
                return Err(io::Error::other(
                    "a call ended while its buffer was lent to the server",
                ));
            }
        }
        let abandoned = self.calls.iter().filter(|call| !call.wanted && !call.submission.one_way);
        Ok(abandoned.map(Call::bytes).sum())
    }

    /// The call has been answered over TCP, so the server has read all that it will.
    pub fn settle(&mut self, link: &mut dyn Link, xid: Xid) {
        let Some(call) = self.give_up(xid) else { return };
        if let Some(chunks) = &mut call.chunks {
            let leases = std::mem::take(&mut chunks.read_leases);
            link.revoke(leases);
        }
    }

    fn give_up(&mut self, xid: Xid) -> Option<&mut Call> {
        let call = self.calls.iter_mut().find(|call| call.submission.xid == xid && call.wanted)?;
        (call.wanted, self.any_unwanted) = (false, true);
        Some(call)
    }

    /// Ends the link, delivers what had arrived, and returns the calls that still matter, in order.
    pub fn into_unfinished(
        mut self,
        link: &mut dyn Link,
        mut deliver: impl FnMut(Xid, Outcome),
    ) -> Vec<Unfinished> {
        link.abort();
        // An answer that needs another Send fails here, but leaves its call in the list.
        for _ in 0..self.calls.len() {
            let _ = self.poll(link, &mut deliver);
        }
        let sent = self.calls.into_iter().filter(|call| call.wanted || call.submission.one_way);
        sent.map(|Call { number, submission: Submission { xid, message, one_way, .. }, .. }| {
            Unfinished { number, xid, message, one_way }
        })
        .collect()
    }
}

fn offer_reply(link: &mut dyn Link, header: &mut Header, span: Span) -> io::Result<(Span, Lease)> {
    let lease = link.expose(span.clone(), Access::Write)?;
    header.reply = Some(vec![lease.segment]);
    Ok((span, lease))
}

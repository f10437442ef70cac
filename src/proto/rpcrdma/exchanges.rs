//! The Sends and answers of a call that has chunks. One that is too long for a chunk takes several
//! exchanges, and so does such a reply. Their answers come in order.

use super::alignment::find_reply;
use super::credits::{Credit, Credits};
use super::requester::Outcome;
use super::{Terms, destination, encoded, offer, send};
use crate::fabric::{Access, Lease, Link, Memory};
use crate::message::{Message, Part, count_copy};
use crate::pool::{self, Heap, Span};
use crate::proto::slots::Slot;
use crate::stats;
use crate::wire::Malformed;
use crate::wire::rpcrdma::{ERR_VERS, Header, Kind, ReadSegment, chunk_len};
use std::collections::VecDeque;
use std::io;

/// A Send that awaits its answer.
#[derive(Default)]
struct Exchange {
    /// More of the call follows it.
    is_piece: bool,
    read_leases: Vec<Lease>,
    offered: Option<(Span, Lease)>,
    /// Of the destination.
    write_leases: Vec<Lease>,
}

#[derive(Default)]
pub struct Chunks {
    exchanges: VecDeque<Exchange>,
    /// For the exchanges beyond the first, which has the call's own.
    credits: Vec<Credit>,
    /// The length of a reply that is being fetched, and what has come of it.
    fetching: Option<(usize, Message)>,
    /// The program's memory for the reply's first large item.
    destination: Vec<Span>,
}

impl Chunks {
    pub fn with_destination(destination: Vec<Span>) -> Box<Self> {
        Self { destination, ..Self::default() }.into()
    }

    /// Lets go of the destination. Returns the leases by which the responder may write there.
    pub fn withdraw_destination(&mut self, link: &mut dyn Link) -> Vec<Lease> {
        if !std::mem::take(&mut self.destination).is_empty() {
            let offered = self.exchanges.iter().flat_map(|exchange| &exchange.offered);
            offered.for_each(|(_, lease)| link.set_destination(lease.segment, None));
        }
        self.exchanges.iter_mut().flat_map(|exchange| exchange.write_leases.drain(..)).collect()
    }

    pub fn offers_destination(&self) -> bool {
        self.exchanges.iter().any(|exchange| !exchange.write_leases.is_empty())
    }

    pub fn is_fetching(&self) -> bool {
        self.fetching.is_some()
    }

    /// What has come of the reply, and the room that is offered for more.
    pub fn bytes_for_reply(&self) -> usize {
        let offered = self.exchanges.iter().flat_map(|it| &it.offered).map(|(span, _)| span.len());
        offered.sum::<usize>() + self.fetching.as_ref().map_or(0, |(_, reply)| reply.len())
    }

    pub fn read_leases(&self) -> impl Iterator<Item = &Lease> {
        self.exchanges.iter().flat_map(|exchange| &exchange.read_leases)
    }

    pub fn take_read_leases(&mut self) -> Vec<Lease> {
        self.exchanges.iter_mut().flat_map(|exchange| exchange.read_leases.drain(..)).collect()
    }
}

pub enum Step {
    Done(Outcome),
    UnderWay,
}

/// What a requester sends with.
pub struct Sender<'a> {
    pub link: &'a mut dyn Link,
    pub memory: &'a dyn Memory,
    pub terms: &'a Terms,
    pub credits: &'a mut Credits,
}

impl Sender<'_> {
    /// Sends a call, or its next pieces.
    #[inline(never)]
    pub fn send_call(&mut self, call: &mut Slot) -> io::Result<()> {
        self.send_several(call, Self::send_part, |call| call.transfer.sent < call.message.len())
    }

    /// Asks for the next bytes of a reply that the responder holds, or has it discarded.
    fn send_fetches(&mut self, call: &mut Slot) -> io::Result<()> {
        self.send_several(call, Self::send_fetch, |call| {
            let chunks = call.transfer.chunks.as_ref().expect("it is being fetched");
            let total = chunks.fetching.as_ref().map_or(0, |(total, _)| *total);
            call.transfer.wanted && chunks.bytes_for_reply() < total
        })
    }

    /// Has `send` begin an exchange if there is none, and others beside it while there `is_more`.
    /// It is told whether the exchange may be left for later, and then tells whether it has begun.
    fn send_several(
        &mut self,
        call: &mut Slot,
        send: fn(&mut Self, &mut Slot, bool) -> io::Result<bool>,
        is_more: fn(&Slot) -> bool,
    ) -> io::Result<()> {
        loop {
            let under_way =
                call.transfer.chunks.as_ref().map_or(0, |chunks| chunks.exchanges.len());
            if under_way == 0 {
                send(self, call, false)?;
            } else if under_way < self.terms.most_pieces
                && is_more(call)
                && self.credits.has_one(self.link)
                && send(self, call, true)?
            {
                call.transfer.chunks.get_or_insert_default().credits.push(self.credits.take());
            } else {
                return Ok(());
            }
        }
    }

    /// Sends the whole call, or its next piece.
    fn send_part(&mut self, call: &mut Slot, may_wait: bool) -> io::Result<bool> {
        let Self { memory, terms, .. } = *self;
        let (xid, one_way, message) = (call.xid(), call.call.is_one_way(), &call.message);
        let expected = call.transfer.expected;
        let mut header = Header::new(xid, self.credits.requested(), Kind::Msg);
        let last_piece = message.len() - call.transfer.sent <= terms.largest_chunk;
        let destination =
            call.transfer.chunks.as_ref().map_or(&[][..], |chunks| &chunks.destination);
        let places = last_piece
            && !destination.is_empty()
            && destination::can_offer(memory, terms, message, destination);
        let expected = match places && terms.extended {
            true => expected.saturating_sub(destination::room(destination)),
            false => expected,
        };
        header.writes.extend(places.then(|| offer::placeholder(terms, destination)));
        let reply_place = match last_piece && Header::MIN_LEN + expected > terms.receive_inline {
            // Between rdmarpc peers an offer only saves time, so it can be done without.
            true if terms.extended => {
                let room = pool::capacity_for(expected + pool::DIRECT_ALIGNMENT);
                memory.stage(room.min(terms.largest_chunk)).ok()
            }
            true => Some(memory.stage(expected)?),
            false => None,
        };
        header.reply =
            reply_place.as_ref().map(|span| offer::placeholder(terms, std::slice::from_ref(span)));
        let header_len = encoded(&header).bytes().len();
        let is_inline = call.transfer.sent == 0 && header_len + message.len() <= terms.send_inline;
        let items = match call.transfer.sent == 0 {
            _ if is_inline => Some(Vec::new()),
            true if terms.extended => offer::items(memory, terms, message, header_len),
            _ => None,
        };
        let reads = if let Some(items) = items {
            call.transfer.sent = message.len();
            items
        } else {
            let piece =
                call.transfer.sent..message.len().min(call.transfer.sent + terms.largest_chunk);
            let spans = match offer::segments(memory, message, piece) {
                Err(_) if may_wait => return Ok(false),
                spans => spans?,
            };
            call.transfer.sent += spans.iter().map(Span::len).sum::<usize>();
            header.kind =
                if call.transfer.sent < message.len() { Kind::Piece } else { Kind::NoMsg };
            if header.kind == Kind::Piece && !terms.extended {
                return Err(io::Error::other("the call is too long for one RDMA chunk"));
            }
            spans.into_iter().map(|span| (0, span)).collect()
        };
        let mut exchange = Exchange { is_piece: header.kind == Kind::Piece, ..Exchange::default() };
        header.reply = None;
        header.writes.clear();
        if let Some(span) = reply_place.filter(|_| !exchange.is_piece) {
            let (span, lease) = self.offer_reply(&mut header, span)?;
            if let [only] = destination {
                self.link.set_destination(lease.segment, Some(only.clone()));
            }
            exchange.offered = Some((span, lease));
        }
        if places && !exchange.is_piece {
            for span in destination {
                exchange.write_leases.push(self.link.expose(span.clone(), Access::Write)?);
            }
            let whole = exchange.write_leases.iter().map(|lease| lease.segment).collect();
            header.writes.push(offer::chunk(terms, whole));
        }
        for (position, span) in reads {
            let lease = self.link.expose(span, Access::Read)?;
            header.reads.push(ReadSegment { position: position as u32, target: lease.segment });
            exchange.read_leases.push(lease);
        }
        call.transfer.chunks.get_or_insert_default().exchanges.push_back(exchange);
        let inline = message
            .pieces(0..message.len())
            .filter(|(part, _)| is_inline || header.kind == Kind::Msg && part.span().is_none())
            .map(|(part, range)| part.view().slice(range));
        call.transfer.serial = send(self.link, &encoded(&header), inline, one_way)?;
        Ok(true)
    }

    fn send_fetch(&mut self, call: &mut Slot, may_wait: bool) -> io::Result<bool> {
        let mut header = Header::new(call.xid(), self.credits.requested(), Kind::Fetch);
        let (chunks, mut exchange) =
            (call.transfer.chunks.get_or_insert_default(), Exchange::default());
        if let Some((total, _)) = chunks.fetching.as_ref().filter(|_| call.transfer.wanted) {
            let len = self.terms.largest_chunk.min(total - chunks.bytes_for_reply());
            let span = match offer::stage_some(self.memory, len) {
                Err(_) if may_wait => return Ok(false),
                span => span?,
            };
            exchange.offered = Some(self.offer_reply(&mut header, span)?);
        }
        chunks.exchanges.push_back(exchange);
        self.link.send(&[encoded(&header).bytes()], false).map(|_| true)
    }

    fn offer_reply(&mut self, header: &mut Header, span: Span) -> io::Result<(Span, Lease)> {
        let lease = self.link.expose(span.clone(), Access::Write)?;
        header.reply = Some(offer::chunk(self.terms, vec![lease.segment]));
        Ok((span, lease))
    }

    /// Takes a call one step on, by the answer to its oldest exchange.
    pub fn advance(
        &mut self,
        call: &mut Slot,
        header: &Header,
        inline: Message,
    ) -> io::Result<Step> {
        let chunks = call.transfer.chunks.get_or_insert_default();
        let Exchange { is_piece, read_leases: mut leases, offered, write_leases } =
            chunks.exchanges.pop_front().unwrap_or_default();
        let destination = (!is_piece).then(|| std::mem::take(&mut chunks.destination));
        let destination = destination.filter(|_| !write_leases.is_empty());
        leases.extend(write_leases);
        if let Some(credit) = chunks.credits.pop() {
            self.credits.restore(credit);
        }
        let offered = offered.map(|(span, lease)| {
            let chunk = lease.segment;
            leases.push(lease);
            (span, chunk)
        });
        if !leases.is_empty() {
            self.link.revoke(leases);
        }
        let (extended, is_last) = (self.terms.extended, !is_piece && chunks.exchanges.is_empty());
        let unsuitable = || Malformed("an answer does not suit its call").into();
        let outcome = match header.kind {
            Kind::Taken if is_piece => return self.send_call(call).map(|()| Step::UnderWay),
            Kind::NoMsg if !is_piece => {
                let returned = header.reply.as_deref().unwrap_or_default();
                let (len, first) = (chunk_len(returned), returned.first().filter(|_| extended));
                let span = offered.and_then(|(span, chunk)| find_reply(span, chunk, first, len));
                let span = span.ok_or(Malformed("a reply is not in the chunk offered"))?;
                let (total, mut reply) =
                    chunks.fetching.take().unwrap_or((len, Message::default()));
                if len < total {
                    // The block goes back at once, so that a long reply pins only a few.
                    reply.push(Part::Heap(Heap::copy_of(span.view())?));
                    count_copy(len);
                    drop(span);
                } else {
                    self.link.take_chunk(span, &mut reply);
                }
                if reply.len() < total {
                    chunks.fetching = Some((total, reply));
                    return self.send_fetches(call).map(|()| Step::UnderWay);
                }
                Outcome::Reply(reply)
            }
            _ if !chunks.exchanges.is_empty() => return Err(unsuitable()),
            Kind::Error(ERR_VERS) => {
                Outcome::Refused("the server does not speak RPC-over-RDMA version 1")
            }
            Kind::Error(_) => Outcome::Refused(
                "the call or its reply is too long for the server's RDMA transport (ERR_CHUNK)",
            ),
            Kind::Msg if is_last => Outcome::Reply(inline),
            Kind::Taken if extended => Outcome::Taken,
            Kind::Outgrown(total)
                if extended && is_last && total as usize <= self.terms.max_message =>
            {
                stats::OUTGROWN_REPLIES.add(1);
                chunks.fetching = Some((total as usize, Message::default()));
                drop(offered);
                return self.send_fetches(call).map(|()| Step::UnderWay);
            }
            Kind::Outgrown(_) => {
                return Err(Malformed("a reply is longer than RDMARPC_MAX_MESSAGE").into());
            }
            _ => return Err(unsuitable()),
        };
        Ok(Step::Done(match (outcome, destination) {
            (Outcome::Reply(reduced), Some(destination)) => {
                let call = &call.message;
                Outcome::Reply(destination::restore(call, header, reduced, destination)?)
            }
            (outcome, _) => outcome,
        }))
    }
}

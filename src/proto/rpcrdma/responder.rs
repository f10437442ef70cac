//! The server's end: calls that are arriving, calls that are open, and replies on their way.

mod arrivals;

use super::binding::{self, Binding};
use super::pieces::{Answer, Pieces};
use super::placement::Offered;
use super::pull::{self, Pull, Unread};
use super::push::{Writes, push};
use super::unconfirmed::Unconfirmed;
use super::{REVERSE_CREDITS, ReverseRequester, Staging, Terms, encoded, send_plain};
use crate::budget::{self, Charge, Term};
use crate::fabric::{Link, Memory, Serial};
use crate::message::{Message, TailBuffer};
use crate::pool::{Heap, Span};
use crate::queue::Queue;
use crate::wire::control::{CallNumber, OVERLAP_XID};
use crate::wire::rpc::{CALL, Xid};
use crate::wire::rpcrdma::{ERR_CHUNK, Header, Kind, chunk_len};
use crate::wire::{Malformed, Reader};
use arrivals::Arrival;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

/// While this many bytes wait to be fetched, more go to the stream, whose backlog stops the calls.
const MAX_HELD: usize = 32 << 20;

/// A call. It must get a [`reply`](Responder::reply) or be [declined](Responder::decline).
pub struct Arrived {
    pub call: OpenCall,
    pub number: CallNumber,
    pub message: Message,
    /// The Reply chunk itself, where the fabric maps it: the reply can be encoded in place.
    pub reply_place: Option<Box<Span>>,
    /// If there is this, the message is only the start of the call.
    pub missing: Option<Box<Missing>>,
}

/// Names a call until it has been answered or declined, which must happen once.
#[derive(Clone, Copy)]
pub enum OpenCall {
    /// It has come whole, and offers no chunks. The responder only counts it.
    Plain(Xid),
    Listed(CallNumber),
}

/// The rest of a call that has been accepted without it.
pub enum Missing {
    Chunks(Unread),
    Pieces(TailBuffer),
}

pub enum Delivery {
    Sent,
    /// The link reads the program's memory until it has finished this.
    Borrowing(Serial),
    /// The rest of it, up to this, is posted as the link is polled.
    Backlogged(Serial),
    /// It outgrew its chunk, and leaves as polls see the requester fetch it.
    Held(Xid),
    /// The link will not carry it.
    Returned(Message),
}

struct Open {
    number: CallNumber,
    xid: Xid,
    offered: Option<Box<Offered>>,
}

/// A reply that outgrew its chunk.
struct Held {
    xid: Xid,
    message: Message,
    fetched: usize,
}

pub struct Responder {
    memory: Arc<dyn Memory>,
    terms: Terms,
    /// The receives posted, which is what we grant.
    credits: usize,
    /// How many of them the requester has been told of.
    announced: usize,
    /// Calls are accepted in order, so these wait for the first one's chunks.
    arriving: VecDeque<Arrival>,
    /// The pieces so far of a call that comes in several.
    pieces: Option<Box<Pieces>>,
    accepted: CallNumber,
    /// How many calls are open, and those of them that are not plain.
    open: usize,
    listed: Queue<Open>,
    held: Vec<Held>,
    unconfirmed: Unconfirmed,
    /// An error that came up outside [`take_all`](Self::take_all), which reports it.
    failure: Option<io::Error>,
    /// Whether its calls cannot start now, so that their chunks are to stay with the requester.
    pub is_paused: bool,
    pub reverse: Option<Box<ReverseRequester>>,
}

impl Responder {
    pub fn new(link: &mut dyn Link, terms: Terms) -> Self {
        let (memory, credits) = (link.memory(), link.ensure_receives(terms.first_credits));
        let (arriving, pieces, accepted, open, held, unconfirmed, failure) = Default::default();
        Self {
            memory,
            terms: terms.on(link),
            credits,
            announced: credits.min(terms.first_credits),
            arriving,
            pieces,
            accepted,
            open,
            listed: Queue::default(),
            held,
            unconfirmed,
            failure,
            is_paused: false,
            reverse: None,
        }
    }

    /// Whether a call in the reverse direction fits in a Send, and receives can be had for answers.
    pub fn can_call(&mut self, link: &mut dyn Link, len: usize) -> bool {
        if self.reverse.is_none() {
            // A client that takes such calls keeps its own within this.
            let most = self.terms.most_credits.min(link.most_receives() - REVERSE_CREDITS);
            let forward = self.credits.min(most);
            let spare = link.ensure_receives(forward + REVERSE_CREDITS) - forward;
            if spare > 0 {
                (self.terms.most_credits, self.credits) = (most, forward);
                self.announced = self.announced.min(forward);
                let reverse = ReverseRequester::new(spare.min(REVERSE_CREDITS), &self.terms);
                self.reverse = Some(reverse.into());
            }
        }
        self.reverse.is_some() && Header::MIN_LEN + len <= self.terms.send_inline
    }

    /// The Send, unless it answers a call in the reverse direction.
    #[inline(always)]
    fn if_forward(&mut self, send: Message) -> Option<Message> {
        if let Some(reverse) = &mut self.reverse { reverse.take(send) } else { Some(send) }
    }

    pub fn staging(&self) -> Staging {
        Staging { memory: self.memory.clone(), longest: self.memory.largest_chunk() }
    }

    /// The number of the next call to be delivered.
    pub fn accepted(&self) -> CallNumber {
        self.accepted
    }

    pub fn holds(&self, xid: Xid) -> bool {
        self.held.iter().any(|held| held.xid == xid)
    }

    /// The bytes of long replies that the requester has yet to take.
    pub fn unsent(&self) -> usize {
        let held = self.held.iter().map(|held| held.message.len() - held.fetched);
        held.sum::<usize>() + self.unconfirmed.long_bytes()
    }

    /// Whether a reply could be lost if the process ended now, with all up to `safe` gone.
    pub fn owes_replies(&self, safe: Serial) -> bool {
        let early = self.pieces.as_ref().and_then(|pieces| pieces.early.as_ref());
        !self.held.is_empty()
            || self.unconfirmed.any_after(safe)
            || early.is_some_and(|early| matches!(early.answer, Answer::Reply(_)))
    }

    /// Whether a call waits for memory. Nothing will announce that there is some, so poll again.
    #[inline(always)]
    pub fn is_short_of_memory(&self, link: &dyn Link) -> bool {
        self.arriving.front().is_some_and(|next| next.pull.is_none()) || link.is_short_of_memory()
    }

    /// Whether no earlier call keeps a new one from being accepted.
    #[inline(always)]
    pub fn takes_calls_at_once(&self) -> bool {
        self.arriving.is_empty() && self.pieces.is_none()
    }

    /// If a Send is a [plain](OpenCall::Plain) call, accepts it and makes it that call. Any other is for
    /// [`take_all`](Self::take_all), and so are all unless it [takes calls at once](Self::takes_calls_at_once).
    #[inline(always)]
    pub fn take_plain(&mut self, link: &mut dyn Link, send: &mut Message) -> Option<Xid> {
        let bytes = send.plain()?.first_chunk::<{ Header::MIN_LEN + 8 }>()?;
        let (xid, credits) = Header::read_plain(bytes)?;
        if bytes[Header::MIN_LEN..] != (u64::from(xid.0) << 32 | u64::from(CALL)).to_be_bytes()
            || xid == OVERLAP_XID
        {
            return None;
        }
        if credits as usize <= self.credits && self.open + self.held.len() < self.credits {
            send.skip(Header::MIN_LEN);
        } else {
            self.has_credit_after(link, credits).then(|| send.skip(Header::MIN_LEN))?;
        }
        self.confirm(link);
        (self.open, self.accepted.0) = (self.open + 1, self.accepted.0 + 1);
        Some(xid)
    }

    /// Whether there is one for such a call, once the `requested` have been granted.
    #[inline(never)]
    fn has_credit_after(&mut self, link: &mut dyn Link, requested: u32) -> bool {
        self.open + self.held.len() < self.grant(link, requested)
    }

    /// Frees the buffers of the replies that have arrived.
    #[inline(always)]
    pub fn confirm(&mut self, link: &dyn Link) {
        if self.unconfirmed.has_buffers() {
            self.unconfirmed.confirm(link.acknowledged());
        }
    }

    /// Handles what the link has `received` and its finished Reads, and delivers whole calls. False if no
    /// Send came and no call was delivered.
    #[inline(always)]
    pub fn take_all(
        &mut self,
        link: &mut dyn Link,
        received: io::Result<Option<Message>>,
        mut deliver: impl FnMut(Arrived),
    ) -> io::Result<bool> {
        let arrived = received.map_err(|error| self.failure.take().unwrap_or(error))?;
        let received = arrived.is_some();
        if let Some(message) = arrived.and_then(|send| self.if_forward(send)) {
            self.take(link, message)?;
        }
        self.confirm(link);
        if !self.arriving.is_empty() {
            let before = self.accepted;
            self.accept_arrivals(link, received, &mut deliver)?;
            return Ok(received || before < self.accepted);
        }
        Ok(received)
    }

    /// Both, for the link's next Send.
    #[cfg(any(test, fuzzing))]
    pub fn poll(
        &mut self,
        link: &mut dyn Link,
        mut deliver: impl FnMut(Arrived),
    ) -> io::Result<bool> {
        let mut received = link.receive();
        if let Ok(Some(send)) = &mut received
            && self.takes_calls_at_once()
            && let Some(xid) = self.take_plain(link, send)
        {
            deliver(Arrived {
                call: OpenCall::Plain(xid),
                number: CallNumber(self.accepted.0 - 1),
                message: std::mem::take(send),
                reply_place: None,
                missing: None,
            });
            return Ok(true);
        }
        self.take_all(link, received, deliver)
    }

    /// Returns the credits that there are then.
    #[inline(always)]
    pub fn grant(&mut self, link: &mut dyn Link, requested: u32) -> usize {
        if requested as usize > self.credits && self.terms.most_credits > self.credits {
            self.add_credits(link, requested);
        }
        self.credits
    }

    #[cold]
    fn add_credits(&mut self, link: &mut dyn Link, requested: u32) {
        let wanted = self.terms.most_credits.min(requested as usize);
        let reserved = self.reverse.as_ref().map_or(0, |reverse| reverse.receives);
        self.credits = link.ensure_receives(wanted + reserved) - reserved;
    }

    /// The grant, for a message that is about to carry it.
    #[inline]
    pub fn announce(&mut self) -> u32 {
        self.announced = self.credits;
        self.credits as u32
    }

    #[inline]
    fn credits_in_use(&self) -> usize {
        self.arriving.len() + self.open + self.held.len()
    }

    /// Whether the requester knows of a credit that no call here holds.
    pub fn has_announced_spare(&self) -> bool {
        self.credits_in_use() < self.announced
    }

    /// Tries to grant more credits than are in use.
    pub fn grant_spare(&mut self, link: &mut dyn Link) -> bool {
        let in_use = self.credits_in_use();
        self.grant(link, 2 * in_use as u32) > in_use
    }

    /// Fails if there is no credit for another call.
    #[inline]
    fn check_credit(&self) -> Result<(), Malformed> {
        let spare = self.credits_in_use() < self.credits;
        spare.then_some(()).ok_or(Malformed("the client has sent more calls than it has credits"))
    }

    fn list(&mut self, call: Open) -> OpenCall {
        let number = call.number;
        self.listed.push_back(call);
        OpenCall::Listed(number)
    }

    #[inline(never)]
    fn take(&mut self, link: &mut dyn Link, mut inline: Message) -> io::Result<()> {
        let reader = &mut Reader::new(inline.head());
        let header = match Header::read(reader) {
            Ok(header) => header,
            Err(rejected) => return self.refuse(link, rejected.xid, rejected.code, rejected.why),
        };
        let inline_len = reader.rest().len();
        self.grant(link, header.credits);
        let checked = match header.kind {
            Kind::Msg if header.reads.is_empty() => Ok(()),
            Kind::Fetch if self.terms.extended => return self.fetch(link, header),
            Kind::Piece if self.terms.extended => {
                pull::check(&header, inline_len, self.terms.largest_chunk)
            }
            Kind::Msg | Kind::NoMsg => pull::check(
                &header,
                inline_len,
                self.terms.largest_chunk.min(self.terms.max_message),
            ),
            // An error is never answered with another (RFC 8166, section 4.2.4).
            Kind::Error(_) => return Ok(()),
            _ => Err(Malformed("its RPC-over-RDMA procedure is unknown")),
        };
        if let Err(why) = checked {
            return self.refuse(link, Some(header.xid), ERR_CHUNK, why);
        }
        self.check_credit()?;
        inline.skip(inline.len() - inline_len);
        let is_unread = header.kind == Kind::Msg
            && !header.reads.is_empty()
            && !self.memory.is_mapped()
            && self.pieces.is_none()
            && binding::is_read_on_demand(inline.head());
        let pull = is_unread.then(Pull::default);
        self.arriving.push_back(Arrival { header, inline, pull, is_unread, charge: Charge::NONE });
        Ok(())
    }

    /// A standard peer is told. An rdmarpc peer makes no such mistakes, and loses its link.
    fn refuse(
        &mut self,
        link: &mut dyn Link,
        xid: Option<Xid>,
        code: u32,
        why: Malformed,
    ) -> io::Result<()> {
        match xid {
            _ if self.terms.extended => Err(why.into()),
            Some(xid) => self.answer(link, xid, Kind::Error(code)),
            None => Ok(()),
        }
    }

    fn answer(&mut self, link: &mut dyn Link, xid: Xid, kind: Kind) -> io::Result<()> {
        let header = encoded(&Header::new(xid, self.announce(), kind));
        link.send(&[header.bytes()], false).map(drop)
    }

    fn accept(
        &mut self,
        link: &mut dyn Link,
        header: Header,
        (mut message, missing): (Message, Option<Box<Missing>>),
        deliver: &mut impl FnMut(Arrived),
    ) -> io::Result<()> {
        let mut early = None;
        if header.kind == Kind::Piece || self.pieces.is_some() {
            let (mut pieces, len) = (self.pieces.take().unwrap_or_default(), message.len());
            let added = pieces.add(&std::mem::take(&mut message), self.terms.max_message);
            if header.kind == Kind::Piece || added.is_err() {
                let pieces = self.pieces.insert(pieces);
                added?;
                if pieces.is_full(len) {
                    let (number, (message, tail)) =
                        (self.accepted, pieces.take_start(self.accepted));
                    self.accepted.0 += 1;
                    let missing = Some(Missing::Pieces(tail).into());
                    let call = OpenCall::Listed(number);
                    deliver(Arrived { call, number, message, reply_place: None, missing });
                }
                return self.answer(link, header.xid, Kind::Taken);
            }
            match pieces.finish() {
                Ok(whole) => message = whole,
                Err(accepted) => early = Some(accepted),
            }
        }
        let sole_handle = header.sole_handle().filter(|_| !self.terms.extended);
        let Header { xid, writes, reply, .. } = header;
        let reply_place = match reply.as_deref() {
            Some(&[only]) if writes.is_empty() => self.memory.map(only).map(Box::new),
            _ => None,
        };
        let is_bound = !writes.is_empty() && !self.terms.extended;
        let binding = is_bound.then(|| Binding::of(&message)).flatten();
        let offered = (reply.is_some() || !writes.is_empty() || sole_handle.is_some())
            .then(|| Box::new(Offered { writes, binding, reply, sole_handle }));
        self.open += 1;
        let Some((number, answer)) = early else {
            let number = self.accepted;
            self.accepted.0 += 1;
            let call = match offered.is_none() && missing.is_none() {
                true => OpenCall::Plain(xid),
                false => self.list(Open { number, xid, offered }),
            };
            deliver(Arrived { call, number, message, reply_place, missing });
            return Ok(());
        };
        let call = self.list(Open { number, xid, offered });
        match answer {
            Answer::NotYet => {}
            Answer::Declined => self.decline(link, call),
            Answer::Reply(reply) => {
                if let Delivery::Returned(reply) = self.reply(link, call, reply) {
                    self.keep(link, Serial(u64::MAX), reply);
                    return Err(io::Error::other("it has no room for a reply"));
                }
            }
        }
        Ok(())
    }

    /// The answer of a call, if that has yet to come whole and has had none.
    fn early_answer(&mut self, call: OpenCall) -> Option<&mut Answer> {
        let OpenCall::Listed(number) = call else { return None };
        let early = self.pieces.as_mut()?.early.as_mut().filter(|early| early.number == number)?;
        matches!(early.answer, Answer::NotYet).then_some(&mut early.answer)
    }

    fn close_call(&mut self, call: OpenCall) -> Option<(Xid, Option<Box<Offered>>)> {
        let closed = match call {
            OpenCall::Plain(xid) => (xid, None),
            OpenCall::Listed(number) => {
                let open = self.listed.take_first(|open| open.number == number)?;
                (open.xid, open.offered)
            }
        };
        self.open -= 1;
        Some(closed)
    }

    /// Keeps an error for `poll`, and wakes whoever would call that.
    fn fail(&mut self, link: &mut dyn Link, error: io::Error) {
        self.failure.get_or_insert(error);
        link.abort();
    }

    /// Gives up a call without a reply. An rdmarpc peer gets its credit back.
    pub fn decline(&mut self, link: &mut dyn Link, call: OpenCall) {
        if let Some(answer) = self.early_answer(call) {
            *answer = Answer::Declined;
        } else if let Some((xid, _)) = self.close_call(call).filter(|_| self.terms.extended)
            && let Err(error) = self.answer(link, xid, Kind::Taken)
        {
            self.fail(link, error);
        }
    }

    /// Sends a reply that needs no chunk to a [plain](OpenCall::Plain) call, and tells whether the link
    /// has finished with it. Gives any other back, for [`reply`](Self::reply).
    #[inline(always)]
    pub fn reply_plain(
        &mut self,
        link: &mut dyn Link,
        xid: Xid,
        message: Message,
    ) -> Result<bool, Message> {
        let start = (xid, self.announce());
        let Some(Ok(serial)) = send_plain(link, &self.terms, start, &message, false) else {
            return Err(message);
        };
        self.open -= 1;
        match serial {
            Serial::FINISHED => message.recycle(),
            _ => self.unconfirmed.push(serial, message, link),
        }
        Ok(serial == Serial::FINISHED)
    }

    /// The items that the call's binding makes eligible go in its Write chunks, in order.
    pub fn reply(&mut self, link: &mut dyn Link, call: OpenCall, mut message: Message) -> Delivery {
        if let Some(answer) = self.early_answer(call) {
            // The requester may send no more pieces, and then only the stream's backlog bounds the wait.
            if message.len() > Heap::SMALL || message.make_private().is_err() {
                *answer = Answer::Declined;
                return Delivery::Returned(message);
            }
            *answer = Answer::Reply(message);
            return Delivery::Sent;
        }
        let Some((xid, offered)) = self.close_call(call) else {
            return Delivery::Returned(message);
        };
        self.announce();
        let offered = offered.map(|offered| *offered).unwrap_or_default();
        let start = (xid, self.credits as u32);
        let (answer, delivery) =
            match offered.transmit(link, &*self.memory, &self.terms, start, &message) {
                Ok(Some(serial)) => {
                    let is_kept = serial > link.acknowledged() && message.len() > Heap::SMALL;
                    if is_kept && !message.borrows() {
                        message.charge_in_full();
                    }
                    let delivery = match message.borrows() {
                        true => Delivery::Borrowing(serial),
                        false
                            if link.is_backlogged()
                                || is_kept && !budget::has_room(0, Term::Brief) =>
                        {
                            Delivery::Backlogged(serial)
                        }
                        false => Delivery::Sent,
                    };
                    self.keep(link, serial, message);
                    return delivery;
                }
                _ if !self.terms.extended => (Kind::Error(ERR_CHUNK), Delivery::Returned(message)),
                Ok(None) if self.may_hold(message.len()) && message.make_private().is_ok() => {
                    message.charge_in_full();
                    let outgrown = Kind::Outgrown(message.len() as u32);
                    self.held.push(Held { xid, message, fetched: 0 });
                    (outgrown, Delivery::Held(xid))
                }
                // The requester will reuse its Reply chunk, which may hold some of the message.
                _ => {
                    let _ = message.make_private();
                    (Kind::Taken, Delivery::Returned(message))
                }
            };
        if let Err(error) = self.answer(link, xid, answer) {
            self.fail(link, error);
        }
        delivery
    }

    /// The first may be of any length, since its handler can wait for it to leave.
    fn may_hold(&self, len: usize) -> bool {
        let held = self.held.iter().map(|held| held.message.len()).sum::<usize>();
        self.memory.may_write(None, len)
            && (held == 0 || held < MAX_HELD && budget::has_room(len, Term::Lasting))
    }

    /// Unless the requester has the reply already.
    fn keep(&mut self, link: &mut dyn Link, serial: Serial, reply: Message) {
        if serial > link.acknowledged() {
            self.unconfirmed.push(serial, reply, link);
        }
    }

    fn fetch(&mut self, link: &mut dyn Link, request: Header) -> io::Result<()> {
        let index = self.held.iter().position(|held| held.xid == request.xid);
        let index = index.ok_or(Malformed("it fetches a reply that is not held"))?;
        let Some(mut chunk) = request.reply else {
            self.held.remove(index);
            return self.answer(link, request.xid, Kind::Taken);
        };
        let held = &mut self.held[index];
        let len = chunk_len(&chunk)
            .min(held.message.len() - held.fetched)
            .min(self.memory.largest_chunk());
        let range = held.fetched..held.fetched + len;
        let mut writes = Writes::default();
        push(link, &mut writes, &*self.memory, &held.message, &[range], &mut chunk)?;
        writes.post(link)?;
        let header = Header {
            reply: Some(chunk),
            ..Header::new(request.xid, self.credits as u32, Kind::NoMsg)
        };
        let serial = link.send(&[encoded(&header).bytes()], true)?;
        held.fetched += len;
        if held.fetched == held.message.len() {
            let message = self.held.remove(index).message;
            self.keep(link, serial, message);
        }
        Ok(())
    }

    /// Whether some call waits for its chunks.
    #[inline(always)]
    pub fn has_arrivals(&self) -> bool {
        !self.arriving.is_empty()
    }

    pub fn pieces_received(&self) -> usize {
        self.pieces.as_ref().map_or(0, |pieces| pieces.len)
    }

    /// Whether a decoder would find nothing more of a call that comes in pieces.
    pub fn awaits_piece(&self) -> bool {
        self.pieces.as_ref().is_some_and(|pieces| !pieces.waits_for_decoder())
    }

    /// How many calls have begun to come, and have not been accepted.
    pub fn arrivals(&self) -> usize {
        let is_piece = |arrival: &Arrival| arrival.header.kind == Kind::Piece;
        let whole = self.arriving.iter().filter(|it| !is_piece(it)).count();
        let lacks_last = self.arriving.back().map_or(self.pieces.is_some(), is_piece);
        let early = self.pieces.as_ref().is_some_and(|pieces| pieces.early.is_some());
        whole + usize::from(lacks_last) - usize::from(early)
    }

    /// Ends the link, and returns the calls that came whole but were not accepted.
    pub fn take_stranded(&mut self, link: &mut dyn Link) -> Vec<Message> {
        link.abort();
        let sends =
            std::iter::from_fn(|| link.receive().ok()?).take(self.credits + REVERSE_CREDITS);
        let calls: Vec<_> = sends.filter_map(|send| self.if_forward(send)).collect();
        let unread = calls.into_iter().filter_map(|mut inline| {
            let reader = &mut Reader::new(inline.head());
            let header = Header::read(reader).ok()?;
            inline.skip(inline.len() - reader.rest().len());
            Some(Arrival { header, inline, pull: None, is_unread: false, charge: Charge::NONE })
        });
        let is_whole =
            |arrival: &Arrival| arrival.header.kind == Kind::Msg && arrival.header.reads.is_empty();
        self.arriving.drain(..).chain(unread).filter(is_whole).map(|whole| whole.inline).collect()
    }

    /// Ends the link. Returns the number of the first call that was not accepted, and the replies
    /// that the requester may lack.
    pub fn close(self, link: &mut dyn Link) -> (CallNumber, Vec<Message>) {
        link.abort();
        let unconfirmed = self.unconfirmed.into_replies(link.acknowledged());
        let early = self.pieces.and_then(|pieces| match pieces.early?.answer {
            Answer::Reply(reply) => Some(reply),
            _ => None,
        });
        let held = self.held.into_iter().map(|held| held.message);
        (self.accepted, unconfirmed.chain(held).chain(early).collect())
    }
}

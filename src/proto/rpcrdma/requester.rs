//! The client's end: the calls in flight.

use super::credits::{Credit, Credits};
use super::exchanges::{Chunks, Sender, Step};
use super::{REVERSE_CREDITS, ReverseResponder, Staging, Terms, send_plain};
use crate::fabric::{INLINE_SIZE, Link, Memory, Serial};
use crate::message::Message;
use crate::proto::slots::{Call, Slot, SlotIndex, Slots};
use crate::wire::control::CallNumber;
use crate::wire::rpc::{REPLY, Xid};
use crate::wire::rpcrdma::Header;
use crate::wire::{Malformed, Reader};
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

pub enum Outcome {
    Reply(Message),
    /// The server has the call, and any reply will come over TCP.
    Taken,
    /// `RDMA_ERROR`, in words.
    Refused(&'static str),
}

/// The link's part of a call's slot.
#[derive(Default)]
pub struct Transfer {
    /// The rest means something only while there is one.
    credit: Option<Credit>,
    /// Whether the caller still waits.
    pub wanted: bool,
    /// Whether it is to be sent again if the link ends.
    pub must_arrive: bool,
    pub number: CallNumber,
    /// How long a reply to make room for.
    pub(super) expected: usize,
    /// The bytes of a call with chunks that have been sent, and the Send that did it last.
    pub(super) sent: usize,
    pub serial: Serial,
    /// It has had an answer that was not its last, and so may have made more Sends.
    is_continued: bool,
    /// `None` for a call that is one plain Send.
    pub(super) chunks: Option<Box<Chunks>>,
}

impl Transfer {
    #[inline(always)]
    pub fn has_credit(&self) -> bool {
        self.credit.is_some()
    }
}

/// These are for a call that a link has.
impl Slot {
    #[inline(always)]
    fn awaits_plain_reply(&self, xid: Xid) -> bool {
        self.xid() == xid && self.transfer.chunks.is_none()
    }

    fn bytes(&self) -> usize {
        self.message.len() + self.transfer.chunks.as_ref().map_or(0, |it| it.bytes_for_reply())
    }

    /// Whether it has pieces that only later polls would send.
    pub fn is_partly_sent(&self) -> bool {
        self.transfer.chunks.is_some() && self.transfer.sent < self.message.len()
    }

    /// Whether the responder may yet read it from the program's memory, or write its reply there.
    pub fn is_lent(&self) -> bool {
        match &self.transfer.chunks {
            Some(chunks) if chunks.is_fetching() => false,
            Some(chunks) => self.message.borrows() || chunks.offers_destination(),
            None => false,
        }
    }

    /// The responder has read all of it that it will, so the program's memory is no longer needed.
    fn return_lent(&mut self) {
        if !self.message.borrows() {
        } else if self.is_partly_sent() {
            // Without the memory for that, it is returned with the credit.
            let _ = self.message.make_private();
        } else {
            self.message = Message::default();
        }
    }
}

/// The xid and the credits of a Send that holds a reply, and has no chunks.
#[inline(always)]
fn read_plain_reply(send: &Message) -> Option<(Xid, u32)> {
    let bytes = send.plain()?.first_chunk::<{ Header::MIN_LEN + 8 }>()?;
    Header::read_plain(bytes).filter(|_| bytes[Header::MIN_LEN + 4..] == REPLY.to_be_bytes())
}

pub struct Requester {
    memory: Arc<dyn Memory>,
    terms: Terms,
    credits: Credits,
    /// In the order sent.
    calls: VecDeque<SlotIndex>,
    next_number: CallNumber,
    /// False only if every call is wanted.
    any_unwanted: bool,
    /// A call in pieces has the link to itself, so that calls arrive whole and in order.
    is_sending_pieces: bool,
    pub reverse: Option<Box<ReverseResponder>>,
}

impl Requester {
    pub fn new(link: &mut dyn Link, terms: Terms) -> Self {
        let (memory, mut terms) = (link.memory(), terms.on(link));
        let credits = Credits::new(link, terms.first_credits.max(1), !terms.extended);
        if terms.extended {
            let offered = terms.largest_chunk.saturating_sub(2 * link.overhead());
            terms.largest_chunk = offered.min(memory.largest_chunk()).max(INLINE_SIZE) & !3;
        }
        let (calls, next_number) = (VecDeque::new(), CallNumber(0));
        let (any_unwanted, is_sending_pieces, reverse) = Default::default();
        Self {
            memory,
            terms,
            credits,
            calls,
            next_number,
            any_unwanted,
            is_sending_pieces,
            reverse,
        }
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
    #[inline(always)]
    pub fn has_room(&mut self, link: &mut dyn Link) -> bool {
        !self.is_sending_pieces && self.credits.has_one(link)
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

    #[inline(always)]
    pub fn may_have_unwanted(&self) -> bool {
        self.any_unwanted
    }

    fn slots<'a>(&'a self, slots: &'a Slots) -> impl Iterator<Item = &'a Slot> {
        self.calls.iter().map(|&index| &slots[index])
    }

    /// The call with this xid that nobody waits for. Answers name their calls by xid alone, so
    /// no second may be submitted.
    pub fn unwanted(&mut self, slots: &Slots, xid: Xid) -> Option<SlotIndex> {
        self.any_unwanted = self.calls.iter().any(|&index| !slots[index].transfer.wanted);
        let mut calls = self.any_unwanted.then_some(&self.calls)?.iter();
        calls.find(|&&index| slots[index].xid() == xid).copied()
    }

    /// Whether every one-way call would reach the server even if this process ended now.
    pub fn has_handed_over(&self, link: &dyn Link, slots: &Slots) -> bool {
        let self_sufficient = |slot: &Slot| {
            let mut leases = slot.transfer.chunks.iter().flat_map(|chunks| chunks.read_leases());
            leases.all(|lease| self.memory.map(lease.segment).is_some())
                && !slot.is_partly_sent()
                && slot.transfer.serial <= link.finished()
        };
        self.slots(slots).filter(|slot| slot.call.is_one_way()).all(self_sufficient)
    }

    pub fn is_sending_pieces(&self) -> bool {
        self.is_sending_pieces
    }

    /// Sends the `call` of a slot, with room for a reply of `expected` bytes. There must be
    /// [room](Self::has_room). Even after an error, the requester has the call.
    #[inline(always)]
    pub fn submit(
        &mut self,
        link: &mut dyn Link,
        (index, slot): (SlotIndex, &mut Slot),
        call: &Call,
        expected: usize,
    ) -> io::Result<()> {
        self.enter(index, slot, call);
        match self.send_if_plain(link, call.header.xid, &slot.message, expected, call.is_one_way())
        {
            Some(sent) => sent.map(|serial| slot.transfer.serial = serial),
            None => self.submit_with_chunks(link, slot, expected),
        }
    }

    /// Gives the `call` of a slot its credit and its number.
    #[inline(always)]
    pub fn enter(&mut self, index: SlotIndex, Slot { transfer, .. }: &mut Slot, call: &Call) {
        let one_way = call.is_one_way();
        self.calls.push_back(index);
        (transfer.credit, transfer.number) = (Some(self.credits.take()), self.next_number);
        (transfer.wanted, transfer.must_arrive) = (!one_way, true);
        self.next_number.0 += 1;
        self.any_unwanted |= one_way;
        // It asks for credits before it is short of them.
        self.credits.wants_several |= call.asynchronous;
    }

    /// Sends a call, unless it or its reply needs chunks. If it has not been [entered](Self::enter), that or its
    /// [reply](Self::take_lone) must come next.
    #[inline(always)]
    pub fn send_if_plain(
        &mut self,
        link: &mut dyn Link,
        xid: Xid,
        message: &Message,
        expected: usize,
        prompt: bool,
    ) -> Option<io::Result<Serial>> {
        if Header::MIN_LEN + expected > self.terms.receive_inline
            || !message.is_plain() && message.has_destination()
        {
            return None;
        }
        send_plain(link, &self.terms, (xid, self.credits.requested()), message, prompt)
    }

    #[inline(never)]
    fn submit_with_chunks(
        &mut self,
        link: &mut dyn Link,
        slot: &mut Slot,
        expected: usize,
    ) -> io::Result<()> {
        if expected > INLINE_SIZE {
            link.use_in_place(slot.call.lends);
        }
        let destination = slot.message.take_destination().unwrap_or_default();
        slot.transfer.chunks = Some(Chunks::with_destination(destination));
        (slot.transfer.expected, slot.transfer.sent) = (expected, 0);
        let sent = self.sender(link).send_call(slot);
        self.is_sending_pieces = slot.is_partly_sent();
        sent
    }

    fn sender<'a>(&'a mut self, link: &'a mut dyn Link) -> Sender<'a> {
        let Self { memory, terms, credits, .. } = self;
        Sender { link, memory: &**memory, terms, credits }
    }

    /// If a Send from the responder is a reply with no chunks, to a call with none, makes it that reply.
    /// The link is then done with the call that it returns. Any other Send is for [`take`](Self::take).
    #[inline(always)]
    pub fn take_plain(&mut self, slots: &mut Slots, send: &mut Message) -> Option<SlotIndex> {
        let (xid, credits) = read_plain_reply(send)?;
        let is_its = |index: &SlotIndex| slots[*index].awaits_plain_reply(xid);
        let index = match is_its(self.calls.front()?) {
            true => self.calls.pop_front(),
            false => self.remove_call(is_its),
        }?;
        let slot = &mut slots[index];
        send.skip(Header::MIN_LEN);
        self.credits.grant(credits);
        self.restore_credit(slot);
        std::mem::take(&mut slot.message).recycle();
        Some(index)
    }

    #[inline(never)]
    fn remove_call(&mut self, is_wanted: impl Fn(&SlotIndex) -> bool) -> Option<SlotIndex> {
        self.calls.remove(self.calls.iter().position(is_wanted)?)
    }

    /// As [`take_plain`](Self::take_plain), where the link has no call but `xid`, which has not been entered.
    #[inline(always)]
    pub fn take_lone(&mut self, xid: Xid, send: &mut Message) -> bool {
        let Some((_, credits)) = read_plain_reply(send).filter(|&(its, _)| its == xid) else {
            return false;
        };
        send.skip(Header::MIN_LEN);
        self.credits.grant(credits);
        self.next_number.0 += 1;
        true
    }

    #[inline(always)]
    fn restore_credit(&mut self, slot: &mut Slot) {
        if let Some(credit) = slot.transfer.credit.take() {
            self.credits.restore(credit);
        }
    }

    /// Handles a Send from the responder. If the link is done with a call, its slot is to be released.
    pub fn take(
        &mut self,
        link: &mut dyn Link,
        slots: &mut Slots,
        mut inline: Message,
    ) -> io::Result<Option<(SlotIndex, Outcome)>> {
        if let Some(reverse) = &mut self.reverse {
            let Some(forward) = reverse.take(link, inline)? else { return Ok(None) };
            inline = forward;
        }
        let reader = &mut Reader::new(inline.head());
        let header = Header::read(reader).map_err(|rejected| rejected.why)?;
        inline.skip(inline.len() - reader.rest().len());
        let index = self.calls.iter().copied().find(|&index| slots[index].xid() == header.xid);
        let index = index.ok_or(Malformed("a reply answers no call"))?;
        let slot = &mut slots[index];
        if slot.transfer.chunks.is_none() {
            slot.transfer.sent = slot.message.len();
        }
        self.credits.grant(header.credits);
        let ended = match self.sender(link).advance(slot, &header, inline)? {
            Step::Done(outcome) => {
                self.remove_call(|&other| other == index);
                self.restore_credit(slot);
                (slot.transfer.chunks, slot.transfer.is_continued) = (None, false);
                Some((index, outcome))
            }
            Step::UnderWay => {
                slot.transfer.is_continued = true;
                None
            }
        };
        self.is_sending_pieces =
            self.calls.back().is_some_and(|&last| slots[last].is_partly_sent());
        Ok(ended)
    }

    /// The memory of the calls that have been abandoned, and of this one.
    pub fn abandoned_bytes(&self, slots: &Slots, index: SlotIndex) -> usize {
        let is_abandoned = |slot: &Slot| !slot.transfer.wanted && !slot.call.is_one_way();
        let counted = self.calls.iter().filter(|&&it| it == index || is_abandoned(&slots[it]));
        counted.map(|&it| slots[it].bytes()).sum()
    }

    /// The caller is leaving. The call keeps its credit and the library's memory until it is
    /// answered. Fails if the responder may yet reach the program's memory: only ending the link keeps
    /// it from running the call with bytes that the program has changed since, or from writing over them.
    pub fn abandon(&mut self, link: &mut dyn Link, slot: &mut Slot) -> io::Result<()> {
        self.give_up(slot);
        let Slot { transfer, message, call, .. } = slot;
        let fetching = transfer.chunks.as_ref().is_some_and(|chunks| chunks.is_fetching());
        transfer.must_arrive = call.is_patient() && !fetching;
        let writable = transfer.chunks.as_mut().map(|chunks| chunks.withdraw_destination(link));
        if message.borrows() && !fetching || writable.is_some_and(|leases| !leases.is_empty()) {
            return Err(io::Error::other("a call ended while its buffer was lent to the server"));
        }
        slot.return_lent();
        Ok(())
    }

    /// The call has been answered over TCP, so the server has read and written all that it will.
    pub fn settle(&mut self, link: &mut dyn Link, slot: &mut Slot) {
        self.give_up(slot);
        if let Some(chunks) = &mut slot.transfer.chunks {
            let mut leases = chunks.withdraw_destination(link);
            leases.extend(chunks.take_read_leases());
            link.revoke(leases);
        }
        slot.return_lent();
    }

    fn give_up(&mut self, slot: &mut Slot) {
        (slot.transfer.wanted, slot.transfer.must_arrive, self.any_unwanted) = (false, false, true);
    }

    /// No more Sends than this can be waiting.
    pub fn most_answers(&self) -> usize {
        self.calls.len() * self.terms.most_pieces + REVERSE_CREDITS
    }

    /// The responder has gone, and is known not to have read the calls from this one on.
    pub fn first_unread(&self, link: &dyn Link, slots: &Slots) -> CallNumber {
        let each_send_is_a_call = self.reverse.is_none()
            && self.terms.most_pieces == 1
            && !self.slots(slots).any(|slot| slot.transfer.is_continued);
        let unread = if each_send_is_a_call { link.sends_unread() } else { 0 };
        CallNumber(self.next_number.0.saturating_sub(unread as u64))
    }

    /// For a link that has ended: lets go of its oldest call, whose slot is to be released.
    pub fn take_oldest(&mut self, slots: &mut Slots) -> Option<(SlotIndex, Transfer)> {
        let index = self.calls.pop_front()?;
        Some((index, std::mem::take(&mut slots[index].transfer)))
    }
}

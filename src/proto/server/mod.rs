//! A server's connection: the calls that have come by its stream and its link, when each may start,
//! and which way its reply takes.

mod callbacks;
mod control;
mod directness;
mod leaving;
mod marks;
mod on_demand;
mod steady;
mod ticket;

pub use directness::{Comparison, Guesses};
pub use marks::MarkDetector;
pub use on_demand::{OnDemand, Resent};
pub use steady::Polled;
pub use ticket::{PlainCall, Ticket};

use super::rpcrdma::{Arrived, OpenCall, Responder, Staging, Terms};
use super::{LinkSlot, MAX_BACKLOG, Record};
use crate::budget::{self, Charge, Term};
use crate::fabric::{Link, MAX_RECEIVES, Serial};
use crate::message::Message;
use crate::pool::Heap;
use crate::sys::{Time, cold_path};
use crate::wire::Malformed;
use crate::wire::control::{CallNumber, ControlCall, LinkId};
use crate::wire::rpc::Xid;
use crate::wire::upgrade::Question;
use callbacks::Callbacks;
use std::collections::VecDeque;
use std::io;
use ticket::Listed;

/// What a call that waits takes beside its bytes.
const CALL_OVERHEAD: usize = 160;

pub struct Call {
    pub message: Message,
    /// `None` for a call from the stream.
    pub ticket: Option<Ticket>,
    /// For the runtime, which notes when a call that must wait was found. Zero until then.
    pub noticed: Time,
}

pub enum Action {
    Send(Record),
    /// Write what is held.
    Flush,
    /// Answer `xid` with an offer for `link`, or with why there is none.
    Offer {
        xid: Xid,
        link: LinkId,
        question: Box<Question>,
    },
    /// The client has this other version of the protocol.
    OtherVersion(u32),
    /// It has been ended; with the cause, unless that is an ordinary one.
    Close(Box<dyn Link>, Option<String>),
    /// The connection is over, for a cause that is the client's fault or this host's.
    Dropped(String),
    /// A call to the client has its outcome.
    Answered,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Idle,
    /// A call can start.
    Ready,
    /// Nothing can be done until a handler returns or the stream takes more.
    Blocked,
    Closed,
}

/// What became of a reply to a link's call.
pub enum Replied {
    Sent,
    /// The same, but something is [short of memory](ServerSession::is_short_of_memory).
    AwaitsMemory,
    /// The caller should poll the link until the reply [has left](ServerSession::has_left).
    Leaving(Leaving),
    /// It is to go by the stream.
    Diverted(Message),
    /// There is no way for it.
    Lost,
}

/// See [`ServerSession::is_short_of_memory`].
pub enum MemoryStatus {
    Enough,
    Short,
}

#[derive(Clone, Copy)]
pub enum Leaving {
    /// The link reads the program's memory, or writes it.
    Borrowed(LinkId, Serial),
    /// The link posts it a piece at a time.
    Backlogged(LinkId, Serial),
    /// It outgrew its chunk, and the client is to fetch it.
    Outgrown(LinkId, Xid),
    /// Not a reply: a handler waits for the next piece of its call.
    Piece(LinkId),
    /// Every reply so far, as far as the device is concerned,
    Posted,
    /// and as far as the client is.
    All,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Open,
    /// The client has sent its last call, and may still read.
    Ending,
    Dead,
}

pub struct ServerSession {
    pub actions: VecDeque<Action>,
    /// Whether handlers run side by side.
    pub workers: bool,
    /// Whether the program has said that it takes overlapping calls.
    pub consents: bool,
    /// The client has kept a handler waiting for a reply to be fetched, and will not again.
    pub is_slow_to_fetch: bool,
    life: Life,
    marks: MarkDetector,
    /// Whether calls may overlap, as the client was last told. Until it has shown that it is rdmarpc,
    /// it is sent nothing that it has not asked for.
    told: Option<bool>,
    /// Whether an earlier call may still be wanted when another comes.
    overlaps: bool,
    /// A notice waits to go with the first reply.
    holds_notice: bool,
    /// The bytes that the stream has yet to write; `None` if there is no stream.
    backlog: Option<usize>,
    /// Whether those are so many that no call starts.
    is_backlogged: bool,
    /// Whether the runtime has its calls wait.
    is_paused: bool,
    /// Either of those two.
    is_blocked: bool,
    /// For the short calls that have been read ahead, to reach a record behind them.
    read_ahead: Charge,
    /// How many calls have started, and how many will have when it has been drained.
    started: u64,
    last_to_start: u64,
    /// The control calls that have been answered since.
    unread_answers: usize,
    max_call: usize,
    ready: VecDeque<Call>,
    /// How many of those came by the stream.
    streamed: usize,
    /// Their bytes that have no charge of their own.
    streamed_bytes: usize,
    /// Calls whose handlers have not returned.
    running: usize,
    /// There is one while the connection has a link.
    responder: Option<(Responder, LinkId)>,
    links_offered: u32,
    /// Links are numbered from here, so that none is taken for one of an earlier program's.
    pub link_base: u32,
    /// The latest links that have ended, each with the first call that it did not accept.
    ended_links: VecDeque<(LinkId, CallNumber)>,
    /// Replies that a client may have lacked when it closed its link. It has them unless it fails
    /// over, and the socket may be another process's by now, so they wait for a `RESEND` of their link.
    unconfirmed: Vec<(LinkId, Message)>,
    /// Calls that had come whole, but not been accepted, when the link ended. A client that is
    /// still there sends them again, but one that has left counts its one-way calls as delivered.
    stranded: Vec<Message>,
    /// There is this from the first call to the client on.
    callbacks: Option<Box<Callbacks>>,
    /// The link on which the client takes such calls.
    callback_link: Option<LinkId>,
    on_demand: on_demand::Calls,
}

impl ServerSession {
    /// A connection that starts on a stream.
    pub fn new(max_call: usize) -> Self {
        Self {
            actions: VecDeque::new(),
            workers: false,
            consents: false,
            is_slow_to_fetch: false,
            life: Life::Open,
            marks: MarkDetector::default(),
            told: None,
            overlaps: false,
            holds_notice: false,
            backlog: Some(0),
            is_backlogged: false,
            is_paused: false,
            is_blocked: false,
            read_ahead: Charge::NONE,
            started: 0,
            last_to_start: u64::MAX,
            unread_answers: 0,
            max_call,
            ready: VecDeque::new(),
            streamed: 0,
            streamed_bytes: 0,
            running: 0,
            responder: None,
            links_offered: 0,
            link_base: 0,
            ended_links: VecDeque::new(),
            unconfirmed: Vec::new(),
            stranded: Vec::new(),
            callbacks: None,
            callback_link: None,
            on_demand: Default::default(),
        }
    }

    /// The connection of a standard client: a link, and no stream.
    pub fn standard(link: &mut dyn Link, terms: Terms) -> Self {
        Self {
            responder: Some((Responder::new(link, terms), LinkId(0))),
            overlaps: true,
            callback_link: Some(LinkId(0)),
            backlog: None,
            ..Self::new(terms.max_message)
        }
    }

    #[inline(always)]
    pub fn status(&self) -> Status {
        if self.life != Life::Open || self.is_blocked {
            return self.status_if_not_open();
        }
        match () {
            () if self.ready.is_empty() => Status::Idle,
            () if self.running > 0 && !self.workers => Status::Blocked,
            () => Status::Ready,
        }
    }

    #[cold]
    fn status_if_not_open(&self) -> Status {
        let backlog = self.backlog.unwrap_or(0);
        match self.life {
            Life::Dead => Status::Closed,
            Life::Ending if self.ready.is_empty() && self.running + backlog == 0 => Status::Closed,
            Life::Ending if self.ready.is_empty() => Status::Blocked,
            _ if self.is_blocked || self.running > 0 && !self.workers => Status::Blocked,
            _ => Status::Ready,
        }
    }

    /// Whether it has no call to start, and more may come.
    #[inline]
    pub fn awaits_calls(&self) -> bool {
        self.life == Life::Open && self.ready.is_empty()
    }

    /// Whether to read the stream. Calls wait in the kernel rather than here.
    #[inline]
    pub fn wants_records(&self) -> bool {
        self.life == Life::Open
            && self.streamed == 0
            && self.backlog.is_some()
            && !self.is_backlogged
    }

    /// Whether to read the stream for a thread that needs a record which may come behind calls.
    pub fn has_room_for_records(&mut self) -> bool {
        self.read_ahead.set(self.streamed * CALL_OVERHEAD + self.streamed_bytes);
        self.is_open()
            && self.backlog.is_some()
            && (self.streamed == 0 || budget::has_room(0, Term::Brief))
    }

    /// How many calls have started.
    pub fn started(&self) -> u64 {
        self.started
    }

    /// The bytes of replies that wait for the client, on the stream and on the link.
    pub fn unsent(&self) -> usize {
        self.backlog.unwrap_or(0) + self.responder.as_ref().map_or(0, |(it, _)| it.unsent())
    }

    /// Whether it has nothing to do for the client, but for calls that are not to start, and for replies
    /// that can be [secured](Self::secure_replies).
    pub fn is_idle(&self, link: &LinkSlot) -> bool {
        let has_calls = !self.ready.is_empty() || self.arrivals() > 0;
        (!has_calls || self.is_drained())
            && self.running + self.backlog.unwrap_or_else(|| self.unsent()) == 0
            && !self.awaits_callbacks()
            && link.as_ref().is_none_or(|link| !link.is_backlogged())
    }

    /// How many calls it has begun to get on the link.
    pub fn arrivals(&self) -> usize {
        self.responder.as_ref().map_or(0, |(it, _)| it.arrivals())
    }

    pub fn awaits_callbacks(&self) -> bool {
        self.callbacks.as_ref().is_some_and(|callbacks| callbacks.are_awaited())
    }

    /// How many bytes it has of a call that comes in pieces.
    pub fn pieces_received(&self) -> usize {
        self.responder.as_ref().map_or(0, |(it, _)| it.pieces_received())
    }

    /// While it is paused, no call starts.
    pub fn pause(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.update_blocked();
    }

    /// No call starts but those that it has, or has begun to get, and `more`.
    pub fn drain(&mut self, more: usize) {
        self.last_to_start = self.started + (self.ready.len() + self.arrivals() + more) as u64;
        self.update_blocked();
    }

    pub fn is_draining(&self) -> bool {
        self.last_to_start != u64::MAX
    }

    /// Whether the last call has started.
    pub fn is_drained(&self) -> bool {
        self.started >= self.last_to_start
    }

    #[cold]
    fn update_blocked(&mut self) {
        self.is_blocked = self.is_backlogged || self.is_paused || self.is_drained();
        if let Some((responder, _)) = &mut self.responder {
            responder.is_paused = self.is_blocked;
        }
    }

    /// Whether the client may still send.
    pub fn is_open(&self) -> bool {
        self.life == Life::Open
    }

    #[inline]
    pub fn ready(&self) -> &VecDeque<Call> {
        &self.ready
    }

    /// How many of those came by the stream.
    pub fn streamed(&self) -> usize {
        self.streamed
    }

    pub fn streamed_bytes(&self) -> usize {
        self.streamed_bytes
    }

    /// The calls that are ready were found by then.
    pub fn notice_calls(&mut self, time: Time) {
        let new = self.ready.iter_mut().rev().take_while(|call| call.noticed == Time::ZERO);
        new.for_each(|call| call.noticed = time);
    }

    #[inline]
    pub fn running(&self) -> usize {
        self.running
    }

    #[inline]
    pub fn client_overlaps(&self) -> bool {
        self.overlaps
    }

    #[inline]
    fn takes_overlap(&self) -> bool {
        self.workers || self.consents
    }

    pub fn has_offered_a_link(&self) -> bool {
        self.links_offered > 0
    }

    pub fn max_call(&self) -> usize {
        self.max_call
    }

    pub fn stream_written(&mut self, backlog: usize) {
        self.set_backlog(self.backlog.and(Some(backlog)));
    }

    fn set_backlog(&mut self, backlog: Option<usize>) {
        let is_backlogged = backlog > Some(MAX_BACKLOG) || backlog > Some(0) && budget::is_short();
        (self.backlog, self.is_backlogged) = (backlog, is_backlogged);
        self.unread_answers *= self.is_backlogged as usize;
        self.update_blocked();
    }

    pub fn stream_ended(&mut self, link: &mut LinkSlot) {
        // One-way calls may be waiting on the link. The credits bound their number.
        for _ in 0..MAX_RECEIVES {
            self.poll_link(link);
        }
        if self.life == Life::Open {
            self.life = Life::Ending;
            self.fail_callbacks();
            if self.responder.as_ref().is_some_and(|(responder, _)| responder.has_arrivals()) {
                self.end_link(link, Some(&io::ErrorKind::ConnectionReset.into()));
            }
            for message in std::mem::take(&mut self.stranded) {
                if ControlCall::is_overlap(message.head()) {
                    self.overlaps = true;
                } else {
                    self.keep_streamed(message);
                }
            }
        }
    }

    #[inline]
    fn keep_streamed(&mut self, message: Message) {
        self.streamed += 1;
        self.streamed_bytes += message.len().min(Heap::SMALL);
        self.ready.push_back(Call { message, ticket: None, noticed: Time::ZERO });
    }

    /// Handles the link's next message and its finished Reads; false if they brought nothing.
    pub fn poll_link(&mut self, link: &mut LinkSlot) -> bool {
        let (Some((responder, id)), Some(open)) = (&mut self.responder, link.as_deref_mut()) else {
            return false;
        };
        let mut received = open.receive();
        if responder.takes_calls_at_once()
            && let Ok(Some(send)) = &mut received
            && let Some(xid) = responder.take_plain(open, send)
        {
            let call = PlainCall::new(*id, xid);
            self.keep_ready(std::mem::take(send), call);
            if self.callbacks.is_some() {
                self.advance_callbacks(link);
            }
            return true;
        }
        self.take_other(link, received)
    }

    /// A call that has been polled is to wait behind any others.
    #[inline(never)]
    pub fn keep_ready(&mut self, message: Message, call: PlainCall) {
        self.ready.push_back(Call {
            message,
            ticket: Some(Ticket::Plain(call)),
            noticed: Time::ZERO,
        });
    }

    /// Whether another handler may run beside those that do.
    #[inline(always)]
    pub fn has_thread(&self) -> bool {
        self.running == 0 || self.workers
    }

    /// Handles what the link has `received`, other than a plain call that is accepted at once.
    #[cold]
    pub fn take_other(
        &mut self,
        link: &mut LinkSlot,
        received: io::Result<Option<Message>>,
    ) -> bool {
        self.take_all(link, received).unwrap_or_else(|error| self.link_failed(link, error))
    }

    #[cold]
    fn link_failed(&mut self, link: &mut LinkSlot, error: io::Error) -> bool {
        self.end_link(link, Some(&error));
        true
    }

    /// Ends a link that works. The calls that it holds are accepted first: a client counts a one-way
    /// call there as sent, and may never learn that it should send it again.
    pub fn give_link_up(&mut self, link: &mut LinkSlot, cause: &io::Error) {
        if let Some(open) = link {
            open.abort();
        }
        for _ in 0..MAX_RECEIVES {
            let received = link.as_mut().map_or(Ok(None), |link| link.receive());
            if !self.take_all(link, received).unwrap_or(false) {
                break;
            }
        }
        self.end_link(link, Some(cause));
    }

    fn take_all(
        &mut self,
        link: &mut LinkSlot,
        received: io::Result<Option<Message>>,
    ) -> io::Result<bool> {
        let (Some((responder, id)), Some(open)) = (&mut self.responder, link.as_deref_mut()) else {
            return Ok(false);
        };
        let (id, mut first_notice) = (*id, None);
        let polled = responder.take_all(
            open,
            received,
            |Arrived { call, number, message, reply_place, missing }| {
                if ControlCall::is_overlap(message.head()) {
                    first_notice.get_or_insert(self.ready.len());
                }
                let on_demand = missing.map(|missing| self.on_demand.add(id, number, *missing));
                let ticket = Some(match call {
                    OpenCall::Plain(xid) => Ticket::Plain(PlainCall::new(id, xid)),
                    call => {
                        Ticket::Listed(Listed { link: id, call, reply_place, on_demand }.into())
                    }
                });
                self.ready.push_back(Call { message, ticket, noticed: Time::ZERO });
            },
        );
        if let Some(index) = first_notice {
            self.take_overlap_notice(link, index);
        }
        if self.callbacks.is_some() {
            self.advance_callbacks(link);
        }
        polled
    }

    /// It is the one control call that comes by the link.
    #[cold]
    fn take_overlap_notice(&mut self, link: &mut LinkSlot, index: usize) {
        if !ControlCall::is_overlap(self.ready[index].message.head()) {
            return;
        }
        self.overlaps = true;
        if let Some(ticket) = self.ready.remove(index).and_then(|call| call.ticket) {
            self.decline(link, &ticket);
        }
    }

    /// Takes the next call, for a handler. The status must be `Ready`.
    #[inline]
    pub fn start_call(&mut self, link: &mut LinkSlot) -> Option<Call> {
        let call = self.ready.pop_front()?;
        if call.ticket.is_none() {
            self.streamed -= 1;
            self.streamed_bytes -= call.message.len().min(Heap::SMALL);
            if !self.read_ahead.is_none() {
                self.read_ahead.set(self.streamed * CALL_OVERHEAD + self.streamed_bytes);
            }
        }
        if call.message.len() > self.max_call {
            self.fail(link, &Malformed("a call is longer than the server's limit").into());
            return None;
        }
        if self.must_tell_of_workers() {
            self.tell_of_workers();
        }
        self.count_start();
        if self.started == self.last_to_start {
            self.update_blocked();
        }
        Some(call)
    }

    #[inline(always)]
    fn must_tell_of_workers(&self) -> bool {
        self.told == Some(!self.takes_overlap())
    }

    #[inline(always)]
    fn count_start(&mut self) {
        (self.running, self.started) = (self.running + 1, self.started + 1);
    }

    /// A handler has returned.
    #[inline]
    pub fn finish_call(&mut self) {
        // In a child, the handler may have begun in the parent.
        self.running = self.running.saturating_sub(1);
        if self.holds_notice {
            cold_path();
            self.holds_notice = false;
            self.actions.push_back(Action::Flush);
        }
    }

    #[inline(always)]
    fn responder_of<'a>(
        &'a mut self,
        link: &'a mut LinkSlot,
        wanted: LinkId,
    ) -> Option<(&'a mut Responder, &'a mut dyn Link)> {
        let (responder, _) = self.responder.as_mut().filter(|(_, id)| *id == wanted)?;
        Some((responder, link.as_deref_mut()?))
    }

    /// The memory of a call's link, if that lives.
    pub fn staging(&self, ticket: &Ticket) -> Option<Staging> {
        let (responder, _) = self.responder.as_ref().filter(|(_, id)| *id == ticket.link())?;
        Some(responder.staging())
    }

    #[inline(always)]
    pub fn reply(&mut self, link: &mut LinkSlot, ticket: &Ticket, mut message: Message) -> Replied {
        if let &Ticket::Plain(call) = ticket {
            message = match self.reply_plain(link, call, message) {
                Ok(MemoryStatus::Enough) => return Replied::Sent,
                Ok(MemoryStatus::Short) => return Replied::AwaitsMemory,
                Err(message) => message,
            };
        }
        self.reply_with_chunks(link, ticket, message)
    }

    /// The same if the reply can be one Send. Otherwise it is given back.
    #[inline(always)]
    pub fn reply_plain(
        &mut self,
        link: &mut LinkSlot,
        call: PlainCall,
        message: Message,
    ) -> Result<MemoryStatus, Message> {
        let Some((responder, link)) = self.responder_of(link, call.link()) else {
            return Err(message);
        };
        let is_done =
            responder.reply_plain(link, call.xid(), message)? && !responder.has_arrivals();
        Ok(if !is_done && responder.is_short_of_memory(link) {
            MemoryStatus::Short
        } else {
            MemoryStatus::Enough
        })
    }

    /// A handler has returned without a reply. The credit goes back, and any reply will take the
    /// stream. Where there is none the call stays open, and its ticket is given back.
    pub fn defer(&mut self, link: &mut LinkSlot, ticket: Ticket) -> Option<Ticket> {
        if self.backlog.is_none() {
            return Some(ticket);
        }
        self.decline(link, &ticket);
        None
    }

    /// No reply will take the link.
    pub fn decline(&mut self, link: &mut LinkSlot, ticket: &Ticket) {
        if let Some((responder, link)) = self.responder_of(link, ticket.link()) {
            responder.decline(link, ticket.call());
        }
    }

    /// Whether a call waits for memory. Nothing will announce that there is some, so poll again.
    #[inline(always)]
    pub fn is_short_of_memory(&self, link: &LinkSlot) -> bool {
        let both = self.responder.as_ref().zip(link.as_deref());
        both.is_some_and(|((responder, _), link)| responder.is_short_of_memory(link))
    }

    /// Ends the connection.
    #[cold]
    pub fn fail(&mut self, link: &mut LinkSlot, error: &io::Error) {
        let ordinary =
            matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset);
        if self.life != Life::Dead && !ordinary {
            self.actions.push_back(Action::Dropped(error.to_string()));
        }
        self.close(link);
    }

    pub fn close(&mut self, link: &mut LinkSlot) {
        (self.life, self.ready, self.streamed) = (Life::Dead, VecDeque::new(), 0);
        (self.streamed_bytes, self.read_ahead) = Default::default();
        self.end_link(link, None);
        (self.unconfirmed, self.stranded) = Default::default();
        self.fail_callbacks();
    }

    /// This is a forked child. The link and the handlers stay with the parent.
    pub fn forked(&mut self) {
        if let Some((responder, id)) = self.responder.take() {
            self.ended_links.push_back((id, responder.accepted()));
        }
        (self.running, self.last_to_start) = (0, u64::MAX);
        self.pause(false);
        if let Some(callbacks) = &mut self.callbacks {
            **callbacks = Callbacks::default();
        }
        self.unconfirmed.clear();
        self.stranded.clear();
        if self.backlog.is_none() {
            self.close(&mut None);
        }
    }
}

//! Where a long reply to a link's call is encoded to: the link's memory, or the stream if it outgrows that.

use super::Connection;
use crate::budget::{self, Term};
use crate::message::{Content, Sink};
use crate::pool::{self, Heap, Span};
use crate::proto::rpcrdma::{Staging, reply_start};
use crate::proto::server::Ticket;
use crate::runtime::server::Endpoint;
use crate::runtime::stream::{LONG_RECORD, RecordWriter};
use crate::sys::{View, limits};
use std::cell::{Cell, OnceCell};
use std::io;
use std::sync::Arc;

pub struct LinkSink<'a, 'c> {
    connection: &'c Connection,
    endpoint: &'a Arc<Endpoint>,
    ticket: &'a Ticket,
    /// A short reply never makes it.
    way: OnceCell<Box<Way<'c>>>,
}

struct Way<'a> {
    staging: Option<Staging>,
    /// How many of its bytes are to be sent from the program's memory.
    admitted: Cell<usize>,
    /// What the limits of both ends allow, once it has grown long.
    most_gathered: OnceCell<usize>,
    /// Where it begins in the Reply chunk, if some of it may have been encoded there.
    start: OnceCell<usize>,
    /// Its record, if it has taken the stream instead, and the bytes that this has been given.
    record: OnceCell<RecordWriter<'a>>,
    drained: Cell<usize>,
}

impl<'a, 'c> LinkSink<'a, 'c> {
    #[inline(always)]
    pub fn new(
        connection: &'c Connection,
        endpoint: &'a Arc<Endpoint>,
        ticket: &'a Ticket,
    ) -> Self {
        Self { connection, endpoint, ticket, way: OnceCell::new() }
    }

    /// Whether the reply has asked anything of it.
    #[inline(always)]
    pub fn is_used(&self) -> bool {
        self.way.get().is_some()
    }

    pub fn drained(&self) -> usize {
        self.way.get().map_or(0, |way| way.drained.get())
    }

    #[inline(always)]
    pub fn into_record(self) -> Option<RecordWriter<'c>> {
        #[inline(never)]
        #[expect(clippy::boxed_local, reason = "the box is freed here")]
        fn take(way: Box<Way<'_>>) -> Option<RecordWriter<'_>> {
            way.record.into_inner()
        }
        take(self.way.into_inner()?)
    }

    fn way(&self) -> &Way<'c> {
        self.way.get_or_init(|| {
            let staging = self.connection.state.lock().session.staging(self.ticket);
            let (admitted, most_gathered, start, record, drained) = Default::default();
            Box::new(Way { staging, admitted, most_gathered, start, record, drained })
        })
    }

    fn send_on_stream(&self, slices: &[View], len: usize) -> bool {
        let way = self.way();
        if let Some(record) = way.record.get() {
            return record.drain(slices);
        }
        let item = slices.last().map_or(0, |item| item.len());
        let Some(outbox) =
            self.connection.outbox.as_ref().filter(|_| self.prefers_stream(len, item))
        else {
            return false;
        };
        match self.ticket.reply_place().filter(|_| way.start.get().is_some()) {
            Some(chunk) => self.drain_from(chunk, outbox.record(), slices, len),
            None => self.take_stream(outbox.record()).drain(slices),
        }
    }

    /// For a reply that has come to `len` bytes, of which the last `item` have not been copied yet.
    fn prefers_stream(&self, len: usize, item: usize) -> bool {
        let way = self.way();
        let most_gathered =
            || limits::most_to_gather().min(self.connection.state.lock().longest_reply as usize);
        way.staging.as_ref().is_some_and(|staging| {
            // On one host, gathering many items gains little, and leaving the link late copies them all.
            let is_one_of_many = staging.memory.is_mapped() && item < len / 4;
            let most_of_many = budget::limit() / if is_one_of_many { 8 } else { 1 };
            staging.prefers_stream(len)
                || len > budget::most_spare()
                || (len - item).saturating_sub(way.admitted.get()) > most_of_many
                || len > LONG_RECORD && len > *way.most_gathered.get_or_init(most_gathered)
                || !staging.memory.may_write(self.ticket.reply_place(), len)
        })
    }

    /// Gives the call's credit back, and with it the Reply chunk.
    fn take_stream(&self, record: RecordWriter<'c>) -> &RecordWriter<'c> {
        self.connection.outside(self.endpoint, |session, link| session.decline(link, self.ticket));
        self.way().record.get_or_init(|| record)
    }

    /// The client will reuse its `chunk`. So what lies there is copied, and the reply stays on the link
    /// unless the stream takes it at once.
    #[cold]
    fn drain_from(
        &self,
        chunk: &Span,
        record: RecordWriter<'c>,
        slices: &[View],
        len: usize,
    ) -> bool {
        let chunk = chunk.start().addr()..chunk.start().addr() + chunk.len();
        let copy = |slice: &View| {
            chunk.contains(&slice.start().addr()).then(|| Heap::copy_of(*slice)).transpose()
        };
        match slices.iter().map(copy).collect::<io::Result<Vec<_>>>() {
            Ok(copies) if record.open_within_limit(len) => {
                let both = slices.iter().zip(&copies);
                let own: Vec<_> =
                    both.map(|(slice, copy)| copy.as_deref().map_or(*slice, View::from)).collect();
                self.take_stream(record).drain(&own)
            }
            _ => false,
        }
    }
}

impl Sink for LinkSink<'_, '_> {
    fn stage(&self, position: usize, len: usize) -> Option<Span> {
        let way = self.way();
        let staging = way.staging.as_ref().filter(|_| way.record.get().is_none())?;
        let in_place = self.ticket.reply_place().and_then(|place| {
            let start =
                way.start.get_or_init(|| reply_start(position, position + len, place.len()));
            let at = start + position;
            (at + 4 <= place.len()).then(|| place.slice(at..place.len().min(at + len)))
        });
        match in_place {
            Some(span) => Some(span).filter(|span| staging.memory.touch(span, Term::Lasting)),
            None => staging.stage(position, len),
        }
    }

    fn drain(&self, slices: &[View]) -> bool {
        let len = slices.iter().map(|slice| slice.len()).sum();
        let is_drained = self.send_on_stream(slices, len);
        self.way().drained.update(|sum| sum + if is_drained { len } else { 0 });
        is_drained
    }

    /// A sealed reply is kept until the client has acknowledged it, which may be long after the handler.
    fn admit(&self, bytes: View) -> Option<Span> {
        let span = pool::borrow_back(bytes)?;
        let Way { staging: Some(Staging { memory, .. }), admitted, .. } = self.way() else {
            return None;
        };
        (!memory.is_sealed() && memory.admit(&span)).then(|| {
            admitted.set(admitted.get() + span.len());
            span
        })
    }

    fn fill(&self, span: &mut Span, content: &mut dyn Content) {
        self.way().staging.as_ref().expect("the span was staged there").memory.fill(span, content)
    }
}

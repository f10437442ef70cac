//! Where a call goes that outgrows its first buffer: to the link's memory, or to the stream as it is
//! encoded.

use super::{SharedConnection, unencodable};
use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use crate::message::{Content, Failure, Message, Sink};
use crate::pool::{self, Span};
use crate::proto::client::Call;
use crate::proto::rpcrdma::Staging;
use crate::runtime::spin;
use crate::runtime::stream::{Outbox, RecordWriter};
use crate::sys::View;
use std::cell::{Cell, OnceCell};

pub struct LongCall<'a> {
    shared: &'a SharedConnection,
    call: &'a Call,
    /// A short call never makes it.
    way: OnceCell<Box<Way<'a>>>,
}

struct Way<'a> {
    /// The link's memory, or `None` for the stream.
    staging: Result<Option<Staging>, Box<RpcError>>,
    record: Option<RecordWriter<'a>>,
    /// The session counts the call as sent.
    is_streamed: Cell<bool>,
}

impl<'a> LongCall<'a> {
    #[inline(always)]
    pub fn new(shared: &'a SharedConnection, call: &'a Call) -> Self {
        Self { shared, call, way: OnceCell::new() }
    }

    /// Whether the connection has been prepared for it.
    #[inline(always)]
    pub fn is_begun(&self) -> bool {
        self.way.get().is_some()
    }

    fn way(&self) -> &Way<'a> {
        self.way.get_or_init(|| {
            let connection = &*self.shared.connection;
            let mut shared = connection.waiters.lock_now();
            let prepared = connection.prepare(&mut shared, self.call);
            let mut record = connection.outbox.as_deref().map(Outbox::record);
            if let Some(record) = &mut record {
                record.is_patient = self.call.is_patient();
            }
            Box::new(Way {
                staging: prepared.map(|()| shared.source.session.staging()),
                record,
                is_streamed: Cell::new(false),
            })
        })
    }

    fn staging(&self) -> Option<&Staging> {
        self.way().staging.as_ref().ok()?.as_ref()
    }

    fn is_streamed(&self) -> bool {
        self.way.get().is_some_and(|way| way.is_streamed.get())
    }

    /// Takes the stream for the call, if it is free and the session agrees.
    fn open(&self, len: usize) -> bool {
        let Way { staging: Ok(staging), record: Some(record), is_streamed } = self.way() else {
            return false;
        };
        if staging.as_ref().is_some_and(|staging| !staging.prefers_stream(len)) {
            return false;
        }
        let mut shared = self.shared.connection.waiters.lock_now();
        shared.source.event(|session, link| session.prepare_to_stream(link));
        if shared.source.session.may_stream(self.call) && record.open() {
            is_streamed.set(true);
            shared.source.session.submit_streamed(self.call);
        }
        is_streamed.get()
    }

    /// Sends the `rest` of a call that has begun to leave. Gives any other back, to be submitted.
    #[cold]
    pub fn finish(
        &mut self,
        rest: Result<Message, Failure>,
    ) -> Result<Option<Message>, Box<RpcError>> {
        let rest = rest.map_err(|cause| Box::new(unencodable(cause)));
        let Some(way) = self.way.take() else { return rest.map(Some) };
        let Way { staging, record, is_streamed } = *way;
        let (connection, call) = (&*self.shared.connection, self.call);
        let Some(record) = record.filter(|_| is_streamed.get()) else {
            let whole = staging.and(rest)?;
            if connection.outbox.is_none() && whole.len() > pool::LARGEST_CHUNK {
                let cause =
                    format!("a standard RDMA call holds at most {} bytes", pool::LARGEST_CHUNK);
                return Err(RpcError::with(RPC_CANTSEND, libc::EMSGSIZE).because(cause).into());
            }
            return Ok(Some(whole));
        };
        let sent = rest.as_ref().map_or(Ok(()), |rest| record.finish(rest));
        drop(record);
        let mut shared = connection.waiters.lock_now();
        shared.source.note_streamed(call.header.xid);
        shared.source.note_written(sent);
        shared.source.event(|session, link| session.finish_streamed(link));
        shared.source.count(call);
        if rest.is_err()
            && let Some(slot) = shared.source.session.calls.slots.find(call.header.xid)
        {
            let _ = shared.source.event(|session, link| session.finish(link, slot));
        }
        connection.waiters.started(&mut shared, call);
        rest.map(|_| None)
    }
}

impl Sink for LongCall<'_> {
    fn stage(&self, position: usize, len: usize) -> Option<Span> {
        self.staging().filter(|_| !self.is_streamed())?.stage(position, len)
    }

    fn admit(&self, bytes: View) -> Option<Span> {
        // A one-way call returns before the server has read it. A timeout takes lent memory back
        // by ending the link, which a standard connection would not survive.
        let lendable = !self.call.is_one_way() && self.shared.connection.outbox.is_some();
        let span = pool::borrow_back(bytes).filter(|_| lendable)?;
        self.staging()?.memory.admit(&span).then_some(span)
    }

    fn fill(&self, span: &mut Span, content: &mut dyn Content) {
        self.staging().expect("the span was staged there").memory.fill(span, content)
    }

    fn drain(&self, slices: &[View]) -> bool {
        let len: usize = slices.iter().map(|slice| slice.len()).sum();
        let open = self.is_streamed() || len >= self.shared.send_size && self.open(len);
        if open && let Some(record) = &self.way().record {
            spin::note_message(len);
            record.send_fragments(slices);
        }
        open
    }
}

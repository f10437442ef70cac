//! A source that stands in for a link, for checks under [`model`].

use super::admission::Admission;
use super::request::{Reply, Request, Route, Unsent, UnsentReply};
use super::{Concurrency, Dispatcher, Endpoint, Incoming, Next, Source};
use crate::abi::Xdr;
use crate::message::{Encoder, HeapOnly, Message};
use crate::proto::server::{PlainCall, Ticket};
use crate::sys::model;
use crate::sys::sync::Mutex;
use crate::sys::sync::atomic::{AtomicBool, Ordering::SeqCst};
use crate::wire::control::LinkId;
use crate::wire::rpc::Xid;
use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use std::any::Any;
use std::collections::VecDeque;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;

pub const PROGRAM: u32 = 0x2000_0099;

/// A call of version 1 with no credential, whose xid is its procedure's number.
pub fn message(number: u32) -> Message {
    message_of_version(1, number)
}

pub fn message_of_version(version: u32, number: u32) -> Message {
    let words = [number, 0, 2, PROGRAM, version, number, 0, 0, 0, 0];
    Message::copy_of(words.map(u32::to_be_bytes).as_flattened()).unwrap()
}

pub fn incoming(number: u32, concurrency: Concurrency) -> Incoming {
    Incoming::new(message(number), Route::Stream, concurrency)
}

/// The same as a link brings it.
pub fn plain_incoming(number: u32, concurrency: Concurrency) -> Incoming {
    let route = Route::Link(Ticket::Plain(PlainCall::new(LinkId(0), Xid(number))));
    Incoming::new(message(number), route, concurrency)
}

pub fn reply_to_plain(
    endpoint: &Arc<Endpoint>,
    call: PlainCall,
    encode: impl FnMut(*mut Xdr, Xid) -> bool,
) -> Result<usize, Box<UnsentReply>> {
    let request = || Request::new(endpoint, call.xid(), Route::Link(Ticket::Plain(call)));
    Mock::of(endpoint).send(call.xid(), encode).map_err(|cause| Box::new((cause, request())))
}

#[derive(Default)]
struct State {
    ready: VecDeque<u32>,
    admission: Admission,
    armed: bool,
}

pub struct Mock {
    state: Mutex<State>,
    /// Readable once a call has come while it was armed.
    pub completions: OwnedFd,
    pub replies: Mutex<Vec<Message>>,
    /// The next reply cannot be encoded.
    pub refuses: AtomicBool,
}

pub fn descriptor() -> OwnedFd {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap()
}

impl Mock {
    pub fn new() -> Self {
        let (state, replies, refuses) = Default::default();
        Self { state, completions: descriptor(), replies, refuses }
    }

    pub fn of(endpoint: &Endpoint) -> &Self {
        (&*endpoint.source as &dyn Any).downcast_ref().unwrap()
    }

    fn send(
        &self,
        xid: Xid,
        mut encode: impl FnMut(*mut Xdr, Xid) -> bool,
    ) -> Result<usize, Unsent> {
        model::step();
        if self.refuses.swap(false, SeqCst) {
            return Err(Unsent::Unencodable);
        }
        let reply = Encoder::run(&HeapOnly, |xdrs| encode(xdrs, xid));
        let reply = reply.map_err(|_| Unsent::Unencodable)?;
        let len = reply.len();
        self.replies.lock().push(reply);
        Ok(len)
    }

    pub fn receive(&self, number: u32) {
        let state = &mut *self.state.lock();
        state.ready.push_back(number);
        if std::mem::take(&mut state.armed) {
            rustix::io::write(&self.completions, &1u64.to_ne_bytes()).unwrap();
        }
    }
}

impl Source for Mock {
    fn event(&self, _: &Arc<Endpoint>, _: RawFd, _: EventFlags) -> bool {
        let _ = rustix::io::read(&self.completions, &mut [0; 8]);
        true
    }

    fn next(&self, endpoint: &Arc<Endpoint>, dispatcher: Dispatcher) -> Next {
        let State { ready, admission, .. } = &mut *self.state.lock();
        let Some(&number) = ready.front() else {
            admission.none_can_start(false);
            return Next::Idle;
        };
        let first = message(number);
        if !admission.is_granted(dispatcher, || &first)
            && let Err(calls) = admission.decide(dispatcher, ready.len())
        {
            return Next::Held(calls);
        }
        ready.pop_front();
        admission.started(dispatcher, ready.len());
        if admission.has_unoffered(ready.len()) {
            if dispatcher == Dispatcher::Offered {
                endpoint.notify()
            } else {
                endpoint.start_polling()
            }
        }
        Next::Call(incoming(number, Concurrency::Running))
    }

    fn arm(&self, _: &Arc<Endpoint>) -> bool {
        let state = &mut *self.state.lock();
        state.armed = true;
        !state.admission.has_unoffered(state.ready.len())
    }

    fn disarm(&self) {
        self.state.lock().armed = false;
    }

    fn reply(&self, _: &Arc<Endpoint>, reply: &mut Reply) -> Result<(), Unsent> {
        self.send(reply.xid, &mut *reply.encode).map(drop)
    }
}

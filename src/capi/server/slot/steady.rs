//! The usual call: a plain one from a link, which its own handler answers.
//!
//! Its slot keeps only a few words of it, and no [`Request`]. Whoever else locks the slot has it
//! [entered in full](State::enter_in_full) first, and from then on it is a call like any other.

use super::{Slot, SlotRef, State};
use crate::abi::*;
use crate::message::{Decoder, Message};
use crate::proto::server::{PlainCall, Ticket};
use crate::runtime::server::{
    Endpoint, Incoming, Request, Route, Unsent, UnsentReply, reply_to_plain,
};
use crate::stats::{Meter, Role};
use crate::sys::{Process, sanitizer, thread_state};
use crate::wire::rpc::{Procedure, Xid};
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

thread_state! {
    /// The `xp_p1` of the steady call whose handler this thread is in. It may be null instead.
    static STEADY_HANDLE: Cell<*mut libc::c_void>;
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    /// There is no such call. In the other stages the slot has an endpoint, and nothing of any other call.
    #[default]
    None,
    Open,
    Answered,
    /// Its handler has returned too.
    Over,
}

#[derive(Default)]
pub(super) struct SteadyCall {
    stage: Stage,
    call: PlainCall,
    process: Process,
    /// The whole call, until its arguments are decoded.
    message: Option<Message>,
    header_len: u32,
}

impl SteadyCall {
    pub(super) fn is_some(&self) -> bool {
        self.stage != Stage::None
    }

    pub(super) fn is_over(&self) -> bool {
        self.stage == Stage::Over
    }

    #[inline(always)]
    fn take_arguments(&mut self) -> Option<Decoder> {
        Some(Decoder::after(self.message.take()?, self.header_len as usize))
    }
}

/// What a handler is about to be given.
#[derive(Clone, Copy)]
pub struct SteadyStart {
    pub call: PlainCall,
    pub procedure: Procedure,
    pub header_len: usize,
}

impl State {
    #[inline(always)]
    fn open_steadily(&mut self, incoming: &mut Incoming, start: SteadyStart, meter: Meter) {
        let SteadyStart { call, procedure, header_len } = start;
        let (message, process) = (Some(std::mem::take(&mut incoming.message)), Process::current());
        let new =
            SteadyCall { stage: Stage::Open, call, process, message, header_len: header_len as _ };
        // Neither has anything to drop.
        std::mem::forget(std::mem::take(&mut incoming.route));
        std::mem::forget(std::mem::replace(&mut self.steady, new));
        (self.procedure, self.meter) = (procedure, meter);
    }

    /// The handler has returned. False unless it has answered a steady call, which is then over.
    #[inline(always)]
    pub(super) fn finish_steadily(&mut self) -> bool {
        STEADY_HANDLE.set(std::ptr::null_mut());
        if self.steady.stage != Stage::Answered {
            return false;
        }
        self.steady.stage = Stage::Over;
        if let Some(message) = self.steady.message.take() {
            message.recycle();
        }
        true
    }

    /// Has the other fields say what the steady call does.
    #[inline(never)]
    pub(super) fn enter_in_full(&mut self) {
        let (stage, SteadyCall { call, process, .. }) =
            (std::mem::take(&mut self.steady.stage), &self.steady);
        (self.last, self.on_link) = (Some((call.xid(), *process)), true);
        (self.in_handler, self.has_moved) = (stage != Stage::Over, false);
        match &self.endpoint {
            Some(endpoint) if stage == Stage::Open => {
                let route = Route::Link(Ticket::Plain(*call));
                self.request = Some(Request::received_by(*process, endpoint, call.xid(), route));
            }
            _ => self.meter = Meter::OFF,
        }
        self.arguments = self.steady.take_arguments();
    }
}

impl Slot {
    /// Takes a call whose message is plain. `c` must be its `SVCXPRT`.
    #[inline(always)]
    pub unsafe fn begin_steadily(
        &self,
        c: *mut SvcXprt,
        endpoint: &Arc<Endpoint>,
        incoming: &mut Incoming,
        start: SteadyStart,
    ) {
        STEADY_HANDLE.set((*c).xp_p1);
        if let Some(meter) = Meter::start_if_plain(Role::Server, start.procedure) {
            let state = &mut *self.state.lock();
            if state.steady.is_over() {
                meter.count_call(incoming.message.len());
                return state.open_steadily(incoming, start, meter);
            }
        }
        self.begin_with_care(c, endpoint, incoming, &{ start });
    }

    /// The same after another kind of call, or for one that is timed or traced.
    #[inline(never)]
    unsafe fn begin_with_care(
        &self,
        c: *mut SvcXprt,
        endpoint: &Arc<Endpoint>,
        incoming: &mut Incoming,
        start: &SteadyStart,
    ) {
        let meter = Meter::start(Role::Server, start.procedure);
        let meter = meter.dequeue(|| Some(incoming.noticed()));
        meter.count_call(incoming.message.len());
        let emptied =
            Some(self.state.lock()).filter(|it| it.steady.is_over() && !meter.is_traced());
        let state = &mut *emptied.unwrap_or_else(|| self.lock_empty());
        // A steady call tells ThreadSanitizer nothing.
        if state.endpoint.is_some() && !meter.is_traced() && !sanitizer::is_present() {
            return state.open_steadily(incoming, *start, meter);
        }
        let arguments = Decoder::after(std::mem::take(&mut incoming.message), start.header_len);
        let request = Request::new(endpoint, start.call.xid(), std::mem::take(&mut incoming.route));
        state.open(c, request, start.procedure, meter, arguments);
        sanitizer::acquire(&sanitizer::CALLS);
    }
}

/// The slot of a call that began as a steady one, for the thread that is in its handler. Until that returns, the
/// slot has no other call.
#[derive(Clone, Copy)]
pub struct SteadyRef(*mut libc::c_void);

impl SteadyRef {
    /// `c` must be one of ours.
    #[inline(always)]
    pub unsafe fn of(c: *mut SvcXprt) -> Option<Self> {
        let name = (*c).xp_p1;
        (name == STEADY_HANDLE.get() && !name.is_null()).then_some(Self(name))
    }

    #[inline(always)]
    fn slot(self) -> SlotRef {
        // SAFETY: it is the name of a slot.
        unsafe { SlotRef::named(self.0).unwrap_unchecked() }
    }

    /// Has `decode` read the call's arguments. `None` does nothing.
    #[inline(always)]
    pub fn with_arguments(self, decode: impl FnOnce(*mut Xdr) -> bool) -> Option<bool> {
        let mut state = self.slot().slot.state.lock();
        let mut arguments = state.is_open().then(|| state.steady.take_arguments())??;
        let last = Some((state.steady.call.xid(), state.steady.process));
        drop(state);
        let decoded = arguments.run(decode);
        match arguments.is_finished() {
            true => arguments.recycle(),
            false => self.slot().put_back(arguments, last, None),
        }
        Some(decoded)
    }

    /// Sends a success. `None` does nothing.
    #[inline(always)]
    pub fn reply(self, encode: impl Fn(*mut Xdr, Xid) -> bool) -> Option<bool> {
        let slot = self.slot().slot;
        let mut state = slot.state.lock();
        let SteadyCall { stage, call, process, .. } = state.steady;
        if stage != Stage::Open || !process.is_current() {
            return None;
        }
        let endpoint = state.endpoint.as_ref().filter(|endpoint| !endpoint.is_closed())?;
        // SAFETY: this thread has a reference to the endpoint until the handler returns.
        let (endpoint, meter) =
            (ManuallyDrop::new(unsafe { std::ptr::read(endpoint) }), state.meter);
        state.steady.stage = Stage::Answered;
        slot.replying.store(true, Relaxed);
        drop(state);
        let sent = reply_to_plain(&endpoint, call, encode);
        let is_sent = sent.is_ok();
        match sent {
            Ok(len) => meter.count_reply(len),
            Err(unanswered) => self.note_unsent(*unanswered, meter),
        }
        slot.replying.store(false, Release);
        Some(is_sent)
    }

    #[cold]
    fn note_unsent(self, (cause, request): UnsentReply, meter: Meter) {
        if cause == Unsent::Unencodable {
            let last = Some((request.xid(), Process::current()));
            return self.slot().keep_request(request, meter, last);
        }
        meter.count_reply(0);
        meter.count_error();
    }
}

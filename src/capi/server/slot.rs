//! The call behind an `SVCXPRT`.
//!
//! The program may use an `SVCXPRT` from any thread and at any time, so a slot is never freed. It
//! is reused under a new generation, and a pointer of an older one finds nothing.

mod steady;
mod unanswered;

use super::handle::Handle;
use super::ops::OPS2;
use super::serial::Serial;
use super::{Xprt, late_readers};
use crate::abi::c_memory::netbuf_bytes;
use crate::abi::*;
use crate::message::{Decoder, Encoder, Message};
use crate::runtime::server::{Endpoint, Incoming, Request, Route, Unsent};
use crate::stats::{Meter, Role, trace};
use crate::sys::socket::address_from;
use crate::sys::sync::atomic::{AtomicBool, Ordering};
use crate::sys::sync::{Mutex, MutexGuard};
use crate::sys::{Mapping, Process, cold_path, inherited_mutex, sanitizer, thread_state};
use crate::wire::rpc::{Procedure, Xid};
use std::cell::{Cell, UnsafeCell};
use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};
use steady::SteadyCall;
pub use steady::{SteadyRef, SteadyStart};
pub use unanswered::CallStatus;

/// Addresses leave the bits from here on free, for the generation.
const GENERATION_SHIFT: u32 = 48;

thread_state! {
    /// The slot of the innermost handler that this thread is in.
    static HANDLING: Cell<Option<&'static Slot>>;
}

inherited_mutex! {
    /// Slots, and the addresses of memory for verifiers.
    fn unused() -> (&'static [Slot], std::ops::Range<usize>) = (&[], 0..0);
}

/// Shared with a thread, other than the handler's, that is decoding a call's arguments. They may be
/// in the client's memory, which the request reserves, so one that loses its slot waits here.
type Reader = Arc<Mutex<Option<Request>>>;

#[derive(Default)]
struct State {
    generation: u16,
    /// `None` once the transport has been destroyed.
    endpoint: Option<Arc<Endpoint>>,
    /// The same after that, while a handler may still be using the transport's own.
    destroyed: Weak<Endpoint>,
    /// It is the transport's own, and so may always answer its last call again.
    is_own: bool,
    /// While there is one, it stands for all that follows but the procedure and the meter.
    steady: SteadyCall,
    /// The last call, and the process that received it.
    last: Option<(Xid, Process)>,
    procedure: Procedure,
    on_link: bool,
    in_handler: bool,
    request: Option<Request>,
    arguments: Option<Decoder>,
    /// Until the last call has been answered.
    meter: Meter,
    reader: Option<Reader>,
    /// Some call has been left without a reply, so the program may keep the pointer for ever.
    was_deferred: bool,
    /// Its last call has been [moved](SlotRef::take_call) to another slot.
    has_moved: bool,
    /// Its own handle, while the program holds that from `rdmarpc_svc_defer`.
    deferred: Option<Box<Handle>>,
}

#[repr(align(128))]
pub struct Slot {
    state: Mutex<State>,
    /// A thread has taken the request, and may still read what follows.
    replying: AtomicBool,
    pub extension: UnsafeCell<SvcXprtExt>,
    pub verifier: *mut [u8; MAX_AUTH_BYTES],
}

// SAFETY: the C structures are used by the one thread that has the call, as libtirpc's are.
unsafe impl Sync for Slot {}

impl Slot {
    /// Most verifiers are empty, so theirs are kept apart, in pages that then stay untouched. Without
    /// memory, panics.
    pub fn leak() -> &'static Self {
        const AT_ONCE: usize = 32;
        const VERIFIERS: usize = 8 * AT_ONCE;
        let (slots, verifiers) = &mut *unused();
        if slots.is_empty() {
            if verifiers.start == verifiers.end {
                let mapping = Mapping::private(VERIFIERS * MAX_AUTH_BYTES).expect("out of memory");
                let start = ManuallyDrop::new(mapping).start().expose_provenance();
                *verifiers = start..start + VERIFIERS * MAX_AUTH_BYTES;
            }
            let new = |_| {
                verifiers.end -= MAX_AUTH_BYTES;
                Self {
                    state: Mutex::default(),
                    replying: false.into(),
                    extension: SvcXprtExt { flags: 0, xp_auth: crate::auth::server::PLAIN }.into(),
                    verifier: std::ptr::with_exposed_provenance_mut(verifiers.end),
                }
            };
            *slots = Vec::leak((0..AT_ONCE).map(new).collect());
        }
        slots.split_off_first().expect("there are some")
    }

    #[inline(always)]
    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.steady.is_some() {
            state.enter_in_full();
        }
        state
    }

    /// What `xp_p1` holds for it.
    #[inline(always)]
    fn name(&self, generation: u16) -> *mut libc::c_void {
        let tag = usize::from(generation) << GENERATION_SHIFT;
        std::ptr::from_ref(self).map_addr(|address| address | tag).cast_mut().cast()
    }

    /// Puts it to use for `endpoint`, and returns what `xp_p1` is to hold.
    #[inline]
    pub fn open(&self, endpoint: &Arc<Endpoint>, is_own: bool) -> *mut libc::c_void {
        let mut state = self.lock();
        (state.endpoint, state.is_own) = (Some(endpoint.clone()), is_own);
        self.name(state.generation)
    }

    /// Ends its use. Returns whether the program may still think that it owes a reply, and its endpoint.
    #[inline(always)]
    pub fn close(&self) -> (bool, Option<Arc<Endpoint>>) {
        let mut state = self.lock();
        let owed = state.request.is_some() || state.is_own && state.was_deferred;
        (state.generation, state.last, state.meter) =
            (state.generation.wrapping_add(1), None, Meter::OFF);
        (state.is_own, state.on_link, state.in_handler, state.was_deferred, state.has_moved) =
            Default::default();
        let endpoint = state.endpoint.take();
        if endpoint.is_none() {
            state.destroyed = Weak::new();
        }
        if !state.is_empty() || state.deferred.is_some() {
            cold_path();
            let ((request, reader), _handle) = (state.displace(), state.deferred.take());
            drop(state);
            give_up(request, reader);
        }
        (owed, endpoint)
    }

    /// The transport is being destroyed; false if it had been.
    pub fn detach(&self) -> bool {
        let mut state = self.lock();
        let (endpoint, request) = (state.endpoint.take(), state.request.take());
        state.was_deferred |= request.is_some();
        state.arguments = None;
        if let Some(endpoint) = &endpoint {
            state.destroyed = Arc::downgrade(endpoint);
        }
        drop(state);
        endpoint.is_some()
    }

    /// Takes a call, and decodes its header into `header`; false if that is malformed. `c` must be its
    /// `SVCXPRT`.
    #[inline(always)]
    pub unsafe fn begin(
        &self,
        c: *mut SvcXprt,
        endpoint: &Arc<Endpoint>,
        call: &mut Incoming,
        header: *mut RpcMsg,
    ) -> bool {
        let Some(read) = call.message.plain().and_then(|it| rpc_msg::read_call(it, header)) else {
            return self.begin_in_parts(c, endpoint, call, header);
        };
        let len = call.message.len();
        let arguments =
            |call: &mut Incoming| Decoder::after(std::mem::take(&mut call.message), read);
        self.take(c, endpoint, call, (header, len), arguments);
        true
    }

    /// The same for a message that is not plain, or whose header is malformed.
    #[inline(never)]
    unsafe fn begin_in_parts(
        &self,
        c: *mut SvcXprt,
        endpoint: &Arc<Endpoint>,
        call: &mut Incoming,
        header: *mut RpcMsg,
    ) -> bool {
        let xid = call.message.xid().unwrap_or_default();
        let mut arguments = Decoder::new(std::mem::take(&mut call.message), false);
        if !arguments.run(|xdrs| rpc_msg::call(xdrs, header)) {
            let request = Request::new(endpoint, xid, std::mem::take(&mut call.route));
            let mut state = self.lock_empty();
            state.note_call(&request);
            (state.meter, state.arguments) = (Meter::OFF, Some(arguments));
            drop(state);
            return false;
        }
        if late_readers::has(procedure_of(header)) {
            _ = arguments.unshare();
        }
        self.take(c, endpoint, call, (header, arguments.message().whole_len()), |_| arguments);
        true
    }

    /// Takes a call of `len` bytes, whose header has been decoded.
    #[inline(always)]
    unsafe fn take(
        &self,
        c: *mut SvcXprt,
        endpoint: &Arc<Endpoint>,
        call: &mut Incoming,
        (header, len): (*const RpcMsg, usize),
        arguments: impl FnOnce(&mut Incoming) -> Decoder,
    ) {
        let meter =
            Meter::start(Role::Server, procedure_of(header)).dequeue(|| Some(call.noticed()));
        meter.count_call(len);
        let state = &mut *self.lock_empty();
        let request =
            Request::new(endpoint, Xid((*header).rm_xid), std::mem::take(&mut call.route));
        state.open(c, request, procedure_of(header), meter, arguments(call));
    }

    /// Gives up what is left of its last call.
    #[inline(always)]
    fn lock_empty(&self) -> MutexGuard<'_, State> {
        #[cold]
        fn empty(state: &mut MutexGuard<State>) {
            while !state.is_empty() {
                let (request, reader) = state.displace();
                MutexGuard::unlocked(state, || give_up(request, reader));
            }
        }
        let mut state = self.lock();
        if !state.is_empty() {
            empty(&mut state);
        }
        state
    }

    pub fn procedure(&self) -> [u32; 3] {
        let Procedure { program, version, number } = self.lock().procedure;
        [program, version, number]
    }

    /// Notes whose handler this thread is in, and returns the last.
    #[inline]
    pub fn set_handling(slot: Option<&'static Self>) -> Option<&'static Self> {
        HANDLING.replace(slot)
    }

    #[inline]
    pub fn is_handled_here(&self) -> bool {
        HANDLING.get().is_some_and(|slot| std::ptr::eq(slot, self))
    }

    pub fn is_any_handled_here() -> bool {
        HANDLING.get().is_some()
    }

    pub fn is_replying_here() -> bool {
        HANDLING.get().is_some_and(Self::is_replying)
    }

    /// A handler's child may decode the arguments after the parent has let the client reuse their
    /// memory.
    pub fn before_fork() {
        let Some(slot) = HANDLING.get() else { return };
        // The fork may come from a signal handler that interrupted the lock's holder.
        for _ in 0..100 {
            if let Some(mut state) = slot.state.try_lock() {
                if let Some(arguments) = &mut state.arguments {
                    _ = arguments.receive_tail().and_then(|()| arguments.make_private());
                }
                if let Some(endpoint) = &state.endpoint {
                    endpoint.source.before_fork(endpoint);
                }
                return;
            }
            crate::sys::sleep(std::time::Duration::from_micros(100));
        }
    }

    /// The handler has returned. False if the call may still be answered.
    #[inline(always)]
    pub fn finish(&self) -> bool {
        let mut state = self.state.lock();
        state.finish_steadily() || self.finish_any(state)
    }

    /// The same for a steady call alone, whose `SVCXPRT` then fails. Calls `forget` just before that, and returns
    /// the next call's `xp_p1`.
    #[inline(always)]
    pub fn finish_and_reopen(&self, forget: impl FnOnce()) -> Option<*mut libc::c_void> {
        let state = &mut *self.state.lock();
        state.finish_steadily().then(|| {
            forget();
            state.generation = state.generation.wrapping_add(1);
            self.name(state.generation)
        })
    }

    #[inline(never)]
    fn finish_any(&self, mut state: MutexGuard<State>) -> bool {
        if state.steady.is_some() {
            state.enter_in_full();
        }
        state.in_handler = false;
        if state.request.is_some() {
            state.keep_for_later();
            return false;
        }
        if let Some(arguments) = state.arguments.take() {
            arguments.recycle();
        }
        !self.is_replying()
    }

    #[inline]
    fn is_replying(&self) -> bool {
        let replying = self.replying.load(Ordering::Acquire);
        sanitizer::acquire(&self.replying);
        replying
    }
}

/// A slot as some `SVCXPRT` knows it.
#[derive(Clone, Copy)]
pub struct SlotRef {
    slot: &'static Slot,
    generation: u16,
}

impl SlotRef {
    /// `c` must be one of ours, a copy of one, or one whose operations the program has wrapped.
    #[inline]
    pub unsafe fn of(c: *mut SvcXprt) -> Option<Self> {
        Some((*c).xp_p1).filter(|&p1| Serial::from_p1(p1).is_none()).and_then(|p1| Self::named(p1))
    }

    /// `name` must be null, or a slot's.
    #[inline(always)]
    unsafe fn named(name: *mut libc::c_void) -> Option<Self> {
        let slot = name.map_addr(|address| address & ((1 << GENERATION_SHIFT) - 1)).cast::<Slot>();
        Some(Self { slot: slot.as_ref()?, generation: (name.addr() >> GENERATION_SHIFT) as u16 })
    }

    /// `c` must be null or a transport. Programs that wrap `xp_ops` leave `xp_ops2` alone.
    pub unsafe fn is_ours(c: *mut SvcXprt) -> bool {
        !c.is_null() && std::ptr::eq((*c).xp_ops2, &OPS2)
    }

    /// The endpoint of `c`, which must be null or a transport, if it is ours and lives.
    pub unsafe fn endpoint_of(c: *mut SvcXprt) -> Option<Arc<Endpoint>> {
        Self::is_ours(c).then(|| Self::of(c))??.lock_transport()?.endpoint.clone()
    }

    #[inline(always)]
    fn lock(self) -> Option<MutexGuard<'static, State>> {
        Some(self.slot.lock()).filter(|state| state.generation == self.generation)
    }

    /// The same for a look at the transport, and not at the call.
    #[inline(always)]
    fn lock_transport(self) -> Option<MutexGuard<'static, State>> {
        Some(self.slot.state.lock()).filter(|state| state.generation == self.generation)
    }

    pub fn last_endpoint(self) -> Option<Arc<Endpoint>> {
        let state = self.lock_transport()?;
        state.endpoint.clone().or_else(|| state.destroyed.upgrade())
    }

    pub fn is_own(self) -> bool {
        self.lock_transport().is_some_and(|state| state.is_own)
    }

    /// Whether its last call was received by another process.
    pub fn is_inherited(self) -> bool {
        self.lock().and_then(|state| state.last).is_some_and(|(_, process)| !process.is_current())
    }

    pub fn transport(self) -> Option<&'static CStr> {
        let (endpoint, on_link) =
            self.lock().map(|state| (state.endpoint.clone(), state.on_link))?;
        Some(endpoint?.source.transport(on_link))
    }

    /// Has `decode` read the call's arguments.
    #[inline(never)]
    pub fn with_arguments(self, decode: impl FnOnce(*mut Xdr) -> bool) -> bool {
        let Some(mut state) = self.lock() else { return false };
        if !state.may_reply() {
            return false;
        }
        let (last, taken) = (state.last, state.arguments.take());
        let may_outlast_handler =
            taken.is_some() && state.in_handler && !self.slot.is_handled_here();
        let reader = may_outlast_handler.then(|| state.add_reader());
        let mut arguments = taken.unwrap_or_else(|| Decoder::new(Message::default(), false));
        if super::ANY_LENDS.load(std::sync::atomic::Ordering::Relaxed) {
            cold_path();
            arguments.lend = state.endpoint.as_deref().and_then(Xprt::of).is_some_and(Xprt::lends);
        }
        drop(state);
        let decoded = arguments.run(decode);
        if !arguments.is_finished() || reader.is_some() {
            self.put_back(arguments, last, reader);
        }
        decoded
    }

    /// Keeps what the program may still read of the arguments of the call `last`.
    #[inline(never)]
    fn put_back(
        self,
        mut arguments: Decoder,
        last: Option<(Xid, Process)>,
        reader: Option<Reader>,
    ) {
        if !arguments.is_finished()
            && let Some(mut state) = self.lock().filter(|state| state.last == last)
            && (state.in_handler || arguments.make_private().is_ok())
        {
            if state.request.is_none() {
                arguments.forfeit();
            }
            state.arguments.get_or_insert(arguments);
        }
        if let Some(reader) = reader {
            self.end_reading(&reader);
        }
    }

    /// Does what the handler's return has left to `reader`.
    #[cold]
    fn end_reading(self, reader: &Reader) {
        let Some(mut state) = self.lock() else { return };
        if state.reader.take_if(|known| Arc::ptr_eq(known, reader)).is_some() {
            state.defer_if_unused();
        }
    }

    /// Answers the call. `c` must be the `SVCXPRT` that this came from.
    #[inline(always)]
    pub unsafe fn reply(
        self,
        c: *mut SvcXprt,
        is_success: bool,
        encode: impl Fn(*mut Xdr, Xid) -> bool + Copy,
    ) -> bool {
        let Some(mut state) = self.lock() else { return false };
        let is_datagram = !(*c).xp_p2.is_null();
        let is_plain = |arguments: &Decoder| arguments.message().is_plain();
        let is_usual = state.request.is_some()
            && state.is_open()
            && state.arguments.as_ref().is_none_or(is_plain);
        if !is_usual && !state.prepare_to_reply(is_datagram, is_success) {
            return false;
        }
        let Some(mut request) = state.request.take() else { return false };
        self.slot.replying.store(true, Ordering::Relaxed);
        let (in_handler, meter) = (state.in_handler, std::mem::take(&mut state.meter));
        let last = state.last;
        drop(state);
        let len = &Cell::new(0);
        sanitizer::release(&sanitizer::REPLIES);
        let replied = match !is_datagram || redirect(c, &mut request) {
            true => request.reply(
                in_handler,
                #[inline(always)]
                move |xdrs, xid| {
                    let encoded = encode(xdrs, xid);
                    len.set(Encoder::len_of(xdrs));
                    if meter.is_traced() && encoded {
                        trace_reply(c, xdrs, len.get());
                    }
                    encoded
                },
            ),
            false => Err(Unsent::Unencodable),
        };
        if replied == Err(Unsent::Unencodable) {
            self.keep_request(request, meter, last);
        } else {
            let meter = meter.take_over();
            meter.count_reply(len.get());
            if replied.is_err() || !is_success {
                meter.count_error();
            }
        }
        sanitizer::release(&self.slot.replying);
        self.slot.replying.store(false, Ordering::Release);
        replied.is_ok()
    }

    /// The call `last` may still be answered.
    #[cold]
    fn keep_request(self, request: Request, meter: Meter, last: Option<(Xid, Process)>) {
        if let Some(mut state) = self.lock()
            && state.last == last
            && state.endpoint.is_some()
        {
            (state.request, state.meter) = (Some(request), meter);
            state.defer_if_unused();
        }
    }
}

#[inline(always)]
unsafe fn procedure_of(header: *const RpcMsg) -> Procedure {
    let CallBody { cb_prog: program, cb_vers: version, cb_proc: number, .. } = (*header).ru.RM_cmb;
    Procedure { program, version, number }
}

/// rpcbind answers an earlier datagram by putting its address and xid in the transport. False if there
/// is no address.
#[inline(never)]
unsafe fn redirect(c: *mut SvcXprt, request: &mut Request) -> bool {
    let to = netbuf_bytes(&raw const (*c).xp_rtaddr).and_then(address_from);
    to.map(|to| request.redirect(to, Xid((*(*c).xp_p2.cast::<SvcDgData>()).su_xid))).is_some()
}

#[cold]
unsafe fn trace_reply(c: *mut SvcXprt, xdrs: *mut Xdr, len: usize) {
    note_in_trace(c, true, &Encoder::head_of(xdrs), len);
}

#[cold]
unsafe fn note_in_trace(c: *mut SvcXprt, is_sent: bool, head: &[u8], len: usize) {
    let address = |at: *const Netbuf| netbuf_bytes(at).and_then(address_from)?.as_socket();
    let (local, caller) = (address(&raw const (*c).xp_ltaddr), address(&raw const (*c).xp_rtaddr));
    trace::note(if is_sent { [local, caller] } else { [caller, local] }, head, len);
}

/// Drops a request, or leaves that to the thread that is decoding its arguments.
#[inline(always)]
fn give_up(request: Option<Request>, reader: Option<Reader>) {
    if let Some(reader) = reader {
        *reader.lock() = request;
    }
}

impl State {
    #[inline(always)]
    fn note_call(&mut self, request: &Request) {
        (self.last, self.on_link) =
            (Some((request.xid(), Process::current())), request.is_on_link());
        (self.in_handler, self.has_moved) = (true, false);
    }

    /// Takes a call. It must be empty, and `c` must be the slot's `SVCXPRT`.
    #[inline(always)]
    unsafe fn open(
        &mut self,
        c: *mut SvcXprt,
        request: Request,
        procedure: Procedure,
        meter: Meter,
        arguments: Decoder,
    ) {
        self.note_call(&request);
        (self.procedure, self.meter) = (procedure, meter);
        // There is nothing to drop.
        std::mem::forget(self.request.replace(request));
        std::mem::forget(self.arguments.replace(arguments));
        if meter.is_traced() {
            self.trace_call(c);
        }
    }

    /// Whether nothing is left of a call.
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.request.is_none() && self.reader.is_none() && self.arguments.is_none()
    }

    /// Empties it for the next call, and returns what is to be [given up](give_up).
    fn displace(&mut self) -> (Option<Request>, Option<Reader>) {
        self.arguments = None;
        (self.request.take(), self.reader.take())
    }

    /// `c` must be the slot's `SVCXPRT`.
    #[cold]
    unsafe fn trace_call(&self, c: *mut SvcXprt) {
        if let Some(call) = self.arguments.as_ref().map(Decoder::message) {
            note_in_trace(c, false, &trace::head(call.all_slices()), call.whole_len());
        }
    }

    #[cold]
    fn add_reader(&mut self) -> Reader {
        self.reader.insert(Reader::default()).clone()
    }

    /// See [`late_readers`]. True if the client will leave the arguments as they are.
    fn provide_for_late_reader(&mut self) -> bool {
        let is_kept = self.arguments.as_ref().is_some_and(Decoder::has_unread_shared)
            && self.request.as_mut().is_some_and(Request::keep_memory);
        if is_kept {
            late_readers::add(self.procedure);
        }
        is_kept
    }

    /// A reply is about to let the client reuse their memory.
    #[inline(never)]
    fn forfeit_arguments(&mut self, is_success: bool) {
        let is_kept = is_success && self.in_handler && self.provide_for_late_reader();
        if let Some(arguments) = &mut self.arguments
            && (!is_kept || arguments.unshare().is_err())
        {
            arguments.forfeit();
        }
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        matches!(&self.endpoint, Some(endpoint) if !endpoint.is_closed())
    }

    /// Sees that there is a request, and that the reply takes nothing from the arguments. False if there can be
    /// no reply.
    #[cold]
    fn prepare_to_reply(&mut self, is_datagram: bool, is_success: bool) -> bool {
        if !self.may_reply() || self.request.is_none() && !self.answer_again(is_datagram) {
            return false;
        }
        if self.arguments.as_ref().is_some_and(|arguments| !arguments.is_one_buffer()) {
            self.forfeit_arguments(is_success);
        }
        true
    }

    #[inline(always)]
    fn may_reply(&self) -> bool {
        self.is_open()
            && !self.has_moved
            && (self.in_handler || self.is_own || self.request.is_some())
    }

    /// Makes the request for a second reply, which libtirpc sends if asked. A datagram transport can send one without any call.
    #[cold]
    fn answer_again(&mut self, is_datagram: bool) -> bool {
        let last = self.last.or(is_datagram.then(|| (Xid(0), Process::current())));
        let again = self.endpoint.as_ref().zip(last);
        self.request = again.map(|(endpoint, (xid, process))| {
            Request::received_by(process, endpoint, xid, Route::Stream)
        });
        self.request.is_some()
    }
}

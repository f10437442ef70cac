//! A transport as the program knows it, and which `SVCXPRT` each of its calls is given.

use super::context::Context;
use super::handle::{Handle, set_caller};
use super::ops::OPS;
use super::places::Places;
use super::ring::{HandleRing, SharedRing};
use super::serial::Serial;
use super::services::Programs;
use super::slot::{CallStatus, Slot, SteadyStart};
use super::{dispatch, fdset, pool};
use crate::abi::*;
use crate::runtime::server::*;
use crate::sys::sync::Mutex;
use crate::sys::{BEFORE_FORK, catch_panic, cold_path, is_unwinding, on_longjmp, sanitizer};
use std::any::Any;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Whether every transport lends pool memory for large arguments.
pub static LEND_ALL: AtomicBool = AtomicBool::new(false);
/// Whether any has ever been told to.
pub static ANY_LENDS: AtomicBool = AtomicBool::new(false);

/// One of our transports. It lives until `svc_destroy`, since its own slot holds its endpoint.
pub struct Xprt {
    own: ManuallyDrop<Handle>,
    pub(super) places: Places,
    ring: SharedRing,
    pub lend: AtomicBool,
    pub context: Context,
    /// The slots that may hold the long arguments of its unanswered calls, by address. A thread
    /// that finds it locked, as a forked child may for good, leaves them to the sweep.
    keeping: Mutex<BTreeMap<usize, &'static Slot>>,
    /// Its own handle has a call that came through `SVC_RECV`.
    received: AtomicBool,
    /// Its own handle's last call may be overlapped, and so no other client's may displace it.
    overlapped: AtomicBool,
    /// A client handle's, if it runs that handle's callbacks.
    programs: Option<Arc<Programs>>,
}

/// What follows a handler.
struct Ending<'a, F> {
    /// The slot of the handler which the thread was in before.
    outer: Option<&'static Slot>,
    endpoint: &'a Arc<Endpoint>,
    /// Finishes the call in its slot.
    conclude: F,
}

impl<F: Fn(&Arc<Endpoint>)> Ending<'_, F> {
    #[inline(always)]
    fn finish(&self) {
        Slot::set_handling(self.outer);
        (self.conclude)(self.endpoint);
        self.endpoint.source.finish(self.endpoint);
    }

    /// The handler has not returned, and the loop that would have gone on to other calls is left too.
    #[cold]
    fn leave(&self) {
        self.finish();
        self.endpoint.notify();
    }
}

impl Xprt {
    /// A [`NewService`].
    pub fn service(description: &Description) -> Box<dyn Service> {
        Box::new(Self::new(description, false))
    }

    pub fn for_callbacks(description: &Description, programs: Arc<Programs>) -> Box<dyn Service> {
        let mut xprt = Self::new(description, false);
        xprt.programs = Some(programs);
        Box::new(xprt)
    }

    fn new(description: &Description, lend: bool) -> Self {
        let (place, parts) = pool::take_own();
        Self {
            own: ManuallyDrop::new(Handle::described(place, parts, description)),
            places: Places::new(),
            ring: SharedRing::default(),
            lend: lend.into(),
            context: Context::default(),
            keeping: Mutex::default(),
            received: false.into(),
            overlapped: false.into(),
            programs: None,
        }
    }

    #[inline]
    pub fn of(endpoint: &Endpoint) -> Option<&Self> {
        (&*endpoint.service as &dyn Any).downcast_ref()
    }

    /// The own `SVCXPRT` of one of our endpoints.
    pub fn c_of(endpoint: &Endpoint) -> *mut SvcXprt {
        Self::of(endpoint).map_or(std::ptr::null_mut(), |xprt| xprt.own.c())
    }

    pub(super) fn serial(&self) -> Serial {
        self.own.serial
    }

    #[inline]
    pub fn lends(&self) -> bool {
        self.lend.load(Relaxed) || LEND_ALL.load(Relaxed)
    }

    /// Gives a call to a handle, which no other thread may be using, and decodes its header.
    #[inline(always)]
    unsafe fn begin(
        (c, slot): (*mut SvcXprt, &'static Slot),
        endpoint: &Arc<Endpoint>,
        call: &mut Incoming,
        header: *mut RpcMsg,
    ) -> bool {
        if let Some(sender) = call.route.sender() {
            cold_path();
            set_caller(c, sender);
            (*(*c).xp_p2.cast::<SvcDgData>()).su_xid = call.message.xid().unwrap_or_default().0;
        }
        let decoded = slot.begin(c, endpoint, call, header);
        if !decoded {
            endpoint.source.reject(endpoint);
        }
        decoded
    }

    /// Runs a call on a handle. Then `conclude` must [finish](Slot::finish) it.
    #[inline(always)]
    fn run_on(
        &self,
        (c, slot): (*mut SvcXprt, &'static Slot),
        endpoint: &Arc<Endpoint>,
        call: &mut Incoming,
        conclude: impl Fn(&Arc<Endpoint>),
    ) {
        let outer = Slot::set_handling(Some(slot));
        let end = Ending { outer, endpoint, conclude };
        let leave = || end.leave();
        // SAFETY: the handle is live, and the endpoint starts no other call on it meanwhile.
        let run = move || unsafe {
            let mut storage = MaybeUninit::uninit();
            let storage = storage.as_mut_ptr();
            if let Some(plain) = call.route.plain_call()
                && let Some(bytes) = call.message.plain()
                && let Some((procedure, header_len)) = dispatch::read_plain(c, storage, bytes)
            {
                let start = SteadyStart { call: plain, procedure, header_len };
                slot.begin_steadily(c, endpoint, call, start);
                dispatch::run_plain(c, &self.programs, storage);
            } else {
                self.run_any((c, slot), endpoint, call, storage);
            }
        };
        if on_longjmp(
            leave,
            #[inline(always)]
            || catch_panic(run),
        )
        .is_none()
            && is_unwinding()
        {
            end.leave();
            std::panic::resume_unwind(Box::new(()));
        }
        end.finish();
    }

    /// The handler of a call that is not [steady](Slot::begin_steadily).
    #[inline(never)]
    unsafe fn run_any(
        &self,
        view: (*mut SvcXprt, &'static Slot),
        endpoint: &Arc<Endpoint>,
        call: &mut Incoming,
        storage: *mut dispatch::CallStorage,
    ) {
        dispatch::run_call(view.0, &self.programs, storage, |header| {
            Self::begin(view, endpoint, call, header)
        })
    }

    #[inline(never)]
    fn run_on_own(&self, endpoint: &Arc<Endpoint>, call: &mut Incoming) {
        let (c, slot) = self.own.view();
        self.run_on(
            (c, slot),
            endpoint,
            call,
            #[inline(always)]
            move |_| _ = slot.finish(),
        );
    }

    /// The transport's own handle may have a call that must be kept.
    #[inline(never)]
    fn run_after_overlap(&self, endpoint: &Arc<Endpoint>, call: &mut Incoming) {
        if self.own.slot().status() != CallStatus::Answered {
            return self.run_apart(endpoint, call);
        }
        self.overlapped.store(call.concurrency == Concurrency::Deferred, Relaxed);
        self.run_on_own(endpoint, call);
    }

    /// Other handlers of the transport may be running.
    #[inline(never)]
    fn run_beside_others(&self, endpoint: &Arc<Endpoint>, call: &mut Incoming) {
        // SAFETY: the ring is this thread's until it is put back, and the handles are the endpoint's.
        unsafe {
            let taken = call.route.plain_call().and_then(|_| self.ring.take(&self.own, endpoint));
            let Some(ring) = taken else { return self.run_apart(endpoint, call) };
            let (c, slot) = (*ring.as_ptr()).begin(&self.own, endpoint);
            self.run_on(
                (c, slot),
                endpoint,
                call,
                #[inline(always)]
                move |endpoint| {
                    if !(*ring.as_ptr()).finish(c, slot, self.own.serial) {
                        self.finish_apart_from(ring, endpoint);
                    }
                    self.ring.put_back(ring);
                },
            );
        }
    }

    /// For a call that this thread's `ring` cannot finish.
    #[cold]
    unsafe fn finish_apart_from(&self, mut ring: NonNull<HandleRing>, endpoint: &Arc<Endpoint>) {
        let handle = ring.as_mut().detach(&self.own, endpoint, &self.places);
        let len = handle.slot().arguments_len();
        self.finish_apart(handle, len);
    }

    #[inline(always)]
    fn finish_apart(&self, handle: Handle, len: usize) {
        match handle.slot().finish() {
            true => pool::with_local(
                #[inline(always)]
                |pool| pool.release(handle),
            ),
            false => self.keep_unanswered(handle, len),
        }
    }

    #[inline(never)]
    fn run_apart(&self, endpoint: &Arc<Endpoint>, call: &mut Incoming) {
        let (reused, len) = (self.places.reuse(), call.message.whole_len());
        let (place, parts) = pool::with_local(|pool| pool.take(reused));
        // SAFETY: the transport's own structure lives as long as `self`.
        let handle = unsafe { Handle::copied(place, parts, self.own.c(), self.own.serial) };
        // SAFETY: the program has not been given the structure yet.
        unsafe { (*handle.c()).xp_p1 = handle.slot().open(endpoint, false) };
        let (view, handle) = (handle.view(), Cell::new(Some(handle)));
        self.run_on(
            view,
            endpoint,
            call,
            #[inline(always)]
            |_| self.finish_apart(handle.take().expect("a call ends once"), len),
        );
    }

    #[inline(never)]
    fn keep_unanswered(&self, handle: Handle, len: usize) {
        let slot = handle.slot();
        if len > crate::pool::Heap::SMALL
            && let Some(mut keeping) = self.keeping.try_lock()
        {
            keeping.insert(std::ptr::from_ref(slot).addr(), slot);
        }
        pool::with_local(|pool| pool.defer(handle, len));
    }

    fn finish_own(&self, endpoint: &Arc<Endpoint>) {
        if self.received.swap(false, Relaxed) {
            if self.own.slot().is_handled_here() {
                Slot::set_handling(None);
            }
            self.own.slot().finish();
            endpoint.source.finish(endpoint);
        }
    }

    /// `SVC_RECV`, for a program that calls it itself. `header` is as that takes it.
    pub(super) unsafe fn receive(&self, endpoint: &Arc<Endpoint>, header: *mut RpcMsg) -> bool {
        // Such a program does not say when its handler has returned.
        self.finish_own(endpoint);
        let next = match endpoint.source.next(endpoint, Dispatcher::Any) {
            Next::Idle => {
                endpoint.source.event(endpoint, endpoint.fd, rustix::event::epoll::EventFlags::IN);
                endpoint.source.next(endpoint, Dispatcher::Any)
            }
            next => next,
        };
        let Next::Call(mut call) = next else { return false };
        sanitizer::acquire(&sanitizer::CALLS);
        self.received.store(true, Relaxed);
        Slot::set_handling(Some(self.own.slot()));
        Self::begin(self.own.view(), endpoint, &mut call, header)
    }

    /// `SVC_STAT`
    pub(super) fn status(&self, endpoint: &Arc<Endpoint>) -> libc::c_int {
        // A program that has received a call itself asks this when it is done with it.
        self.finish_own(endpoint);
        match endpoint.source.next(endpoint, Dispatcher::Peek) {
            Next::Held(_) => XPRT_MOREREQS,
            Next::Closed => XPRT_DIED,
            _ => XPRT_IDLE,
        }
    }

    /// `svc_destroy`, through a handle whose `xp_fd` is `fd`, which it owns. The memory goes when
    /// the last thread that serves the transport has let go.
    pub(super) unsafe fn close(&self, endpoint: &Arc<Endpoint>, fd: RawFd) {
        if self.own.slot().detach() {
            endpoint.close((fd >= 0).then(|| OwnedFd::from_raw_fd(fd)));
            // A program that receives calls itself will not say that the last is over.
            if !endpoint.is_wrapped() || !event_loop::is_this_thread_looping() {
                self.finish_own(endpoint);
            }
        }
    }
}

impl Drop for Xprt {
    fn drop(&mut self) {
        self.own.serial.unbind();
        // SAFETY: this is the only drop, and the field is not used again.
        pool::release_own(unsafe { ManuallyDrop::take(&mut self.own) });
    }
}

impl Service for Xprt {
    fn attach(&self, endpoint: &Arc<Endpoint>) {
        BEFORE_FORK.set(Slot::before_fork);
        self.own.serial.bind(endpoint);
        // SAFETY: the program has not been given the structure yet.
        unsafe { (*self.own.c()).xp_p1 = self.own.slot().open(endpoint, true) };
    }

    fn derive(&self, description: &Description) -> Box<dyn Service> {
        let mut xprt = Self::new(description, self.lend.load(Relaxed));
        if description.is_second_stream {
            xprt.context = self.context.share();
        }
        Box::new(xprt)
    }

    #[inline]
    fn run(&self, endpoint: &Arc<Endpoint>, call: &mut Incoming) {
        match call.concurrency {
            Concurrency::Alone if !self.overlapped.load(Relaxed) => self.run_on_own(endpoint, call),
            Concurrency::Running => self.run_beside_others(endpoint, call),
            _ => self.run_after_overlap(endpoint, call),
        }
    }

    fn is_in_handler(&self) -> bool {
        Slot::is_any_handled_here()
    }

    fn is_in_reply(&self) -> bool {
        Slot::is_replying_here()
    }

    fn wrapping(&self) -> Wrapping {
        // SAFETY: a structure's memory stays readable for ever.
        let present = unsafe { AtomicUsize::from_ptr((&raw mut (*self.own.c()).xp_ops).cast()) };
        Wrapping { present, original: (&raw const OPS).addr() }
    }

    fn run_wrapped(&self, endpoint: &Arc<Endpoint>) -> bool {
        // SAFETY: the structure lives as long as `self`.
        unsafe {
            dispatch::run_next(self.own.c());
            self.finish_own(endpoint);
            endpoint.is_registered() && dispatch::has_more(self.own.c())
        }
    }

    fn destroy(&self, endpoint: &Arc<Endpoint>) {
        // SAFETY: as above.
        unsafe { self.close(endpoint, (*self.own.c()).xp_fd) };
    }

    fn ended(&self) {
        self.context.end();
        self.ring.close();
        // They would count against the memory budget until their thread's next sweep.
        let keeping = self.keeping.try_lock().map(|mut it| std::mem::take(&mut *it));
        keeping.into_iter().flatten().for_each(|(_, slot)| slot.drop_orphaned_arguments());
    }

    fn list(&self, fd: RawFd, listing: Listing) {
        fdset::set(fd, listing);
    }
}

/// A transport that the program has made itself.
pub struct Foreign(*mut SvcXprt);

// SAFETY: the program has handed over its transport, to be served by whichever thread serves.
unsafe impl Send for Foreign {}
// SAFETY: as above.
unsafe impl Sync for Foreign {}

impl Foreign {
    /// `c` must live until it is unregistered.
    pub unsafe fn register(c: *mut SvcXprt) {
        let description = Description { fd: (*c).xp_fd, ..Description::default() };
        Endpoint::new(&description, (), &|_| Box::new(Self(c))).register();
    }

    pub unsafe fn unregister(c: *mut SvcXprt) {
        let is_it = |endpoint: &Arc<Endpoint>| {
            (&*endpoint.service as &dyn Any).downcast_ref().is_some_and(|Self(known)| *known == c)
        };
        if let Some(it) = endpoints::find((*c).xp_fd).filter(is_it) {
            it.close(None);
        }
    }
}

impl Service for Foreign {
    fn wrapping(&self) -> Wrapping {
        Wrapping::ALWAYS
    }

    fn run_wrapped(&self, endpoint: &Arc<Endpoint>) -> bool {
        // SAFETY: the program has registered it. The handler may destroy it, and then unregisters.
        unsafe {
            dispatch::run_next(self.0);
            endpoint.is_registered() && dispatch::has_more(self.0)
        }
    }

    fn list(&self, fd: RawFd, listing: Listing) {
        fdset::set(fd, listing);
    }
}

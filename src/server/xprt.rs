//! An `SVCXPRT` of ours: its C structure, its current call, and its life.

use super::ops::{OPS, OPS2};
use super::registry::{self, Member};
use super::{Incoming, Origin, Outgoing, Route};
use crate::abi::c_memory::{new_string, set_netbuf, text};
use crate::abi::*;
use crate::auth;
use crate::message::Decoder;
use crate::sys::Process;
use crate::sys::socket::address_bytes;
use crate::wire::rpc::Xid;
use parking_lot::Mutex;
use socket2::SockAddr;
use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::*};
use std::sync::{Arc, Weak};

/// Whether every transport lends pool memory for large arguments.
pub static LEND_ALL: AtomicBool = AtomicBool::new(false);

/// How many workers' transports wait for a deferred reply before the oldest is reused.
const DEFERRED: usize = 1024;

struct Current {
    xid: Xid,
    route: Route,
    arguments: Option<Decoder>,
    process: Process,
    answered: bool,
}

/// The transports that workers use for one socket's calls.
#[derive(Default)]
struct Twins {
    spare: Vec<Arc<Xprt>>,
    unanswered: VecDeque<Arc<Xprt>>,
}

pub struct Xprt {
    c: UnsafeCell<SvcXprt>,
    extension: UnsafeCell<SvcXprtExt>,
    verifier: UnsafeCell<[u8; MAX_AUTH_BYTES]>,
    datagram: Option<Box<UnsafeCell<SvcDgData>>>,
    pub origin: Arc<dyn Origin>,
    pub lend: AtomicBool,
    /// A thread is serving it.
    pub claimed: AtomicBool,
    /// Its calls that workers have.
    pub jobs: AtomicUsize,
    /// The descriptor that it is registered under, or -1.
    registered: AtomicI32,
    current: Mutex<Current>,
    /// Whether the current call's handler is running. Changed under the lock of `current`.
    in_handler: AtomicBool,
    /// The program's reference, until `svc_destroy`. A twin has none.
    life: Mutex<Option<Arc<Self>>>,
    /// Itself, or for a twin the socket's own transport.
    pub primary: Weak<Self>,
    twins: Mutex<Twins>,
    /// A descriptor to close once no worker has a call, lest it name another caller meanwhile.
    doomed: AtomicI32,
}

// SAFETY: the C structures are used by the one thread that has the current call, as libtirpc's are.
unsafe impl Send for Xprt {}
// SAFETY: as above.
unsafe impl Sync for Xprt {}

impl Xprt {
    fn build(
        fd: RawFd,
        origin: Arc<dyn Origin>,
        datagram_size: Option<usize>,
        primary: Weak<Self>,
    ) -> Self {
        let datagram = datagram_size
            .map(|su_iosz| Box::new(SvcDgData { su_iosz, ..SvcDgData::default() }.into()));
        let current = Current {
            xid: Xid(0),
            route: Route::Stream,
            arguments: None,
            process: Process::current(),
            answered: true,
        };
        Self {
            c: SvcXprt { xp_fd: fd, xp_ops: &OPS, xp_ops2: &OPS2, ..SvcXprt::default() }.into(),
            extension: SvcXprtExt { flags: 0, xp_auth: auth::server::PLAIN }.into(),
            verifier: [0; MAX_AUTH_BYTES].into(),
            datagram,
            origin,
            lend: false.into(),
            claimed: false.into(),
            jobs: 0.into(),
            registered: (-1).into(),
            current: Mutex::new(current),
            in_handler: false.into(),
            life: Mutex::new(None),
            primary,
            twins: Mutex::default(),
            doomed: (-1).into(),
        }
    }

    /// Points the C structure at the rest, now that it will not move.
    fn wire_up(self: Arc<Self>) -> Arc<Self> {
        // SAFETY: nobody else has the structure yet.
        let c = unsafe { &mut *self.c() };
        c.xp_p1 = Arc::as_ptr(&self).cast_mut().cast();
        c.xp_p2 = self.datagram.as_ref().map_or(std::ptr::null_mut(), |data| data.get().cast());
        c.xp_p3 = self.extension.get().cast();
        c.xp_verf.oa_base = self.verifier.get().cast();
        self
    }

    /// A transport that lives until `svc_destroy`. A datagram transport has a `datagram_size`.
    pub fn new(
        fd: RawFd,
        datagram_size: Option<usize>,
        origin: impl FnOnce(&Weak<Self>) -> Arc<dyn Origin>,
    ) -> Arc<Self> {
        let xprt =
            Arc::new_cyclic(|this| Self::build(fd, origin(this), datagram_size, this.clone()))
                .wire_up();
        *xprt.life.lock() = Some(xprt.clone());
        xprt
    }

    /// `c` must be one of ours that has not been destroyed, or a copy of one.
    #[inline]
    pub unsafe fn of<'a>(c: *mut SvcXprt) -> &'a Self {
        &*(*c).xp_p1.cast()
    }

    /// `c` must be null or a live transport. Programs that wrap `xp_ops` leave `xp_ops2` alone.
    pub unsafe fn if_ours<'a>(c: *mut SvcXprt) -> Option<&'a Self> {
        (!c.is_null() && std::ptr::eq((*c).xp_ops2, &OPS2)).then(|| Self::of(c))
    }

    #[inline]
    pub fn c(&self) -> *mut SvcXprt {
        self.c.get()
    }

    #[inline]
    pub fn has_own_ops(&self) -> bool {
        // SAFETY: the structure lives as long as `self`.
        std::ptr::eq(unsafe { (*self.c()).xp_ops }, &OPS)
    }

    /// Fills in a new transport's netid and addresses.
    pub fn describe(
        &self,
        netid: Option<&std::ffi::CStr>,
        local: Option<&SockAddr>,
        peer: Option<&SockAddr>,
    ) {
        let c = self.c();
        // SAFETY: the structure is live, and its buffers are null or `malloc` memory.
        unsafe {
            (*c).xp_netid =
                netid.map_or(std::ptr::null_mut(), |netid| new_string(netid.to_bytes()));
            local
                .into_iter()
                .for_each(|local| set_netbuf(&raw mut (*c).xp_ltaddr, address_bytes(local)));
            peer.into_iter().for_each(|peer| set_caller(c, peer));
        }
    }

    #[inline]
    pub fn is_registered(&self) -> bool {
        self.registered.load(Acquire) >= 0
    }

    /// `xprt_register`
    pub fn register(&self) {
        let Some(xprt) = self.primary.upgrade() else { return };
        // SAFETY: the structure lives as long as `xprt`.
        let fd = unsafe { (*xprt.c()).xp_fd };
        xprt.unregister();
        if fd >= 0 {
            xprt.registered.store(fd, Release);
            registry::add(fd, Member::Ours(xprt));
        }
    }

    /// `xprt_unregister`
    pub fn unregister(&self) {
        if let Some(xprt) = self.primary.upgrade() {
            let fd = xprt.registered.swap(-1, AcqRel);
            registry::remove(
                fd,
                |member| matches!(member, Member::Ours(known) if Arc::ptr_eq(known, &xprt)),
            );
        }
    }

    /// `svc_destroy`. The memory goes when the last thread that serves it has let go.
    pub fn destroy(&self) {
        let Some(xprt) = self.primary.upgrade().and_then(|primary| primary.life.lock().take())
        else {
            return;
        };
        xprt.unregister();
        xprt.origin.close();
        // SAFETY: the structure lives as long as `xprt`.
        xprt.doomed.store(unsafe { (*xprt.c()).xp_fd }, SeqCst);
        xprt.close_if_doomed();
    }

    pub fn close_if_doomed(&self) {
        if self.jobs.load(SeqCst) == 0
            && let fd @ 0.. = self.doomed.swap(-1, SeqCst)
        {
            // SAFETY: the program gave us the descriptor, and nothing of ours uses it any more.
            unsafe { libc::close(fd) };
        }
    }

    /// Makes `call` the current one, and decodes its header into `header`.
    #[inline]
    pub unsafe fn begin_call(&self, c: *mut SvcXprt, call: Incoming, header: *mut RpcMsg) -> bool {
        self.origin.show_caller(c, &call);
        let mut arguments = Decoder::new(call.message, false);
        let decoded = arguments.run(|xdrs| rpc_msg::call(xdrs, header));
        let (xid, route, process) = (Xid((*header).rm_xid), call.route, Process::current());
        let mut current = self.current.lock();
        *current = Current { xid, route, arguments: Some(arguments), process, answered: false };
        self.in_handler.store(true, Relaxed);
        drop(current);
        if !decoded {
            self.origin.reject();
        }
        decoded
    }

    /// The current call's handler has returned. It may still be answered later.
    #[inline]
    pub fn finish_call(&self) {
        if self.in_handler.load(Relaxed) {
            let mut current = self.current.lock();
            self.in_handler.store(false, Relaxed);
            // The origin may now let the client reuse the memory that the arguments are in.
            let answered = current.answered;
            current.arguments.take_if(|arguments| {
                answered || arguments.is_finished() || arguments.make_private().is_err()
            });
            self.origin.finish(&mut current.route);
        }
    }

    pub fn transport(&self) -> &'static std::ffi::CStr {
        self.origin.transport(&self.current.lock().route)
    }

    /// Has `decode` read the current call's arguments.
    #[inline]
    pub fn with_arguments(&self, decode: impl FnOnce(*mut Xdr) -> bool) -> bool {
        let mut arguments = self
            .current
            .lock()
            .arguments
            .take()
            .unwrap_or_else(|| Decoder::new(Default::default(), false));
        arguments.lend = self.lend.load(Relaxed) || LEND_ALL.load(Relaxed);
        let decoded = arguments.run(decode);
        if !arguments.is_finished() {
            self.current.lock().arguments.get_or_insert(arguments);
        }
        decoded
    }

    /// Answers the current call, or if it has had its answer, the last one. `c` must be this
    /// transport's structure or a copy of it.
    #[inline]
    pub unsafe fn reply(
        &self,
        c: *mut SvcXprt,
        encode: &mut dyn FnMut(*mut Xdr, Xid) -> bool,
    ) -> bool {
        let mut current = self.current.lock();
        let (xid, process, in_handler) =
            (current.xid, current.process, self.in_handler.load(Relaxed));
        let mut route = std::mem::replace(&mut current.route, Route::Stream);
        drop(current);
        let sent = self.origin.reply(Outgoing {
            xprt: c,
            route: &mut route,
            process,
            in_handler,
            xid,
            encode,
        });
        let mut current = self.current.lock();
        if current.xid == xid && self.in_handler.load(Relaxed) == in_handler {
            (current.route, current.answered) = (route, current.answered || sent);
        } else {
            // The handler returned while another thread was replying, and did not find the route.
            self.origin.release(&mut route);
        }
        sent
    }

    /// A transport for one call on a worker, which looks like this one.
    pub fn twin(&self) -> Arc<Self> {
        let spare = {
            let mut twins = self.twins.lock();
            let reusable = twins.unanswered.len() > DEFERRED
                || twins.unanswered.front().is_some_and(|twin| twin.current.lock().answered);
            if reusable { twins.unanswered.pop_front() } else { twins.spare.pop() }
        };
        let twin = spare.unwrap_or_else(|| self.new_twin());
        twin.lend.store(self.lend.load(Relaxed), Relaxed);
        twin
    }

    fn new_twin(&self) -> Arc<Self> {
        // SAFETY: both structures are live, and nobody else has the twin's yet.
        unsafe {
            let (from, size) = (self.c(), self.datagram.as_ref().map(|data| (*data.get()).su_iosz));
            let twin = Arc::new(Self::build(
                (*from).xp_fd,
                self.origin.clone(),
                size,
                self.primary.clone(),
            ))
            .wire_up();
            let to = &mut *twin.c();
            let copy =
                |name| text(name).map_or(std::ptr::null_mut(), |name| new_string(name.to_bytes()));
            (to.xp_netid, to.xp_tp) = (copy((*from).xp_netid), copy((*from).xp_tp));
            (to.xp_port, to.xp_type, to.xp_addrlen, to.xp_raddr) =
                ((*from).xp_port, (*from).xp_type, (*from).xp_addrlen, (*from).xp_raddr);
            for (to, from) in [
                (&raw mut to.xp_ltaddr, &raw const (*from).xp_ltaddr),
                (&raw mut to.xp_rtaddr, &raw const (*from).xp_rtaddr),
            ] {
                c_memory::netbuf_bytes(from).into_iter().for_each(|bytes| set_netbuf(to, bytes));
            }
            twin
        }
    }

    /// Takes a twin back. One whose call has no answer yet is left to the program for a while.
    pub fn retire(&self, twin: Arc<Self>) {
        let answered = twin.current.lock().answered;
        let mut twins = self.twins.lock();
        if answered { twins.spare.push(twin) } else { twins.unanswered.push_back(twin) }
    }
}

/// Sets both forms of the caller's address in a live transport.
pub unsafe fn set_caller(c: *mut SvcXprt, address: &SockAddr) {
    let bytes = address_bytes(address);
    set_netbuf(&raw mut (*c).xp_rtaddr, bytes);
    let len = bytes.len().min(size_of::<libc::sockaddr_in6>());
    (&raw mut (*c).xp_raddr).cast::<u8>().copy_from(bytes.as_ptr(), len);
    (*c).xp_addrlen = len as _;
}

impl Drop for Xprt {
    fn drop(&mut self) {
        let c = self.c.get_mut();
        for memory in [c.xp_netid.cast(), c.xp_tp.cast(), c.xp_ltaddr.buf, c.xp_rtaddr.buf] {
            // SAFETY: each is null or `malloc` memory, also where the program has replaced it.
            unsafe { libc::free(memory) };
        }
    }
}

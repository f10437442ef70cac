//! What a `CLIENT` does with a call: the RPC header, authentication, and the program's routines.
//!
//! The unsafe functions need the pointers that `clnt_call` does.

use super::reconnection::Reconnection;
use super::xids::Xids;
use crate::abi::error::RpcError;
use crate::abi::*;
use crate::auth;
use crate::auth::gss::client::{Security, Sent};
use crate::message::{Decoder, Encoder, Message};
use crate::proto::client::{Call, Expect};
use crate::runtime::client::{Backchannel, Channel, Marking, Turn, Turns, destination};
use crate::stats::{Meter, Role, trace};
use crate::sys::sync::Mutex;
use crate::sys::{View, sanitizer};
use crate::wire::mark::Mark;
use crate::wire::rpc::{CallHeader, Procedure, Xid};
use libc::c_void;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// How many times a call is made again with refreshed credentials, after the server refused it.
const REFRESHES: usize = 2;

/// One of the program's XDR routines, and what it works on.
pub type Object = (XdrProc, *mut c_void);

pub struct Handle {
    pub channel: Box<dyn Channel>,
    /// Datagram handles read their timeouts a little differently.
    pub is_datagram: bool,
    /// For a trace, if the socket does not tell.
    pub server: Option<SocketAddr>,
    pub program: AtomicU32,
    pub version: AtomicU32,
    pub xids: Xids,
    /// In microseconds: the last call's, or once `timeout_is_set`, every call's.
    pub timeout: AtomicU64,
    pub timeout_is_set: AtomicBool,
    pub lend: AtomicBool,
    /// The program has ever named a destination.
    places: AtomicBool,
    pub reconnection: Reconnection,
    /// `CLSET_ASYNC`: calls keep their xid, and one with no arguments only awaits the reply.
    pub split: AtomicBool,
    /// The last reply, while `has_inlined`: its routine may have kept pointers from `XDR_INLINE`.
    inlined: Mutex<Message>,
    has_inlined: AtomicBool,
    /// The last call's error, if `failed`.
    error: Mutex<RpcError>,
    failed: AtomicBool,
    /// RPCSEC_GSS remembers one sequence number, so `clnt_call` has this until its reply, and an
    /// asynchronous call while it is encoded.
    gss_turn: Turns,
}

/// An asynchronous call.
pub struct Pending {
    xid: Xid,
    auth: *mut Auth,
    results: Object,
    gss: Option<Box<Sent>>,
    meter: Option<Meter>,
}

impl Handle {
    pub fn new(channel: Box<dyn Channel>, program: u32, version: u32) -> Self {
        Self {
            is_datagram: channel.as_datagram().is_some(),
            channel,
            server: None,
            program: program.into(),
            version: version.into(),
            xids: Xids::new(),
            timeout: 0.into(),
            timeout_is_set: false.into(),
            lend: false.into(),
            places: false.into(),
            reconnection: Reconnection::default(),
            split: false.into(),
            inlined: Mutex::default(),
            has_inlined: false.into(),
            error: Mutex::default(),
            failed: false.into(),
            gss_turn: Turns::new(),
        }
    }

    pub fn for_callbacks(channel: Backchannel, program: u32, version: u32) -> Self {
        let mut handle = Self::new(Box::new(channel), program, version);
        handle.xids = Xids::for_callbacks();
        handle
    }

    pub fn error(&self) -> RpcError {
        if self.failed.load(Relaxed) { self.error.lock().clone() } else { RpcError::default() }
    }

    /// Keeps a call's result for `clnt_geterr`.
    #[inline]
    pub fn record(&self, result: Result<(), RpcError>) -> ClntStat {
        let status = result.as_ref().map_or_else(|error| error.status, |()| RPC_SUCCESS);
        if let Err(error) = result {
            if self.is_datagram && matches!(status, RPC_TIMEDOUT | RPC_CANTRECV) {
                self.reconnection.is_stale.store(true, Relaxed);
            }
            *self.error.lock() = error;
        }
        self.failed.store(status != RPC_SUCCESS, Relaxed);
        status
    }

    /// The timeout of a call that was given `asked`, which is `None` if it was not a valid time.
    #[inline]
    fn timeout(&self, asked: Option<Duration>) -> Duration {
        match asked.filter(|_| !self.timeout_is_set.load(Relaxed)) {
            Some(asked) => {
                if !self.is_datagram {
                    self.timeout.store(asked.as_micros() as u64, Relaxed);
                }
                asked
            }
            None => Duration::from_micros(self.timeout.load(Relaxed)),
        }
    }

    /// Names the memory that this thread's next call will decode its first large item into.
    pub fn place(&self, pieces: &[View]) {
        if self.channel.connection().is_some() {
            self.places.store(true, Relaxed);
            destination::set(self.address(), crate::pool::borrow_all(pieces));
        }
    }

    #[inline]
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// The next call's xid. While that may be a mark, it comes with the turn to send.
    #[inline]
    fn next_xid(&self, expect: Expect, asynchronous: bool) -> (Xid, Option<Turn<'_>>) {
        if self.split.load(Relaxed) {
            (self.xids.repeat(), None)
        } else if self.xids.is_marking() {
            self.next_marked_xid(!matches!(expect, Expect::Reply(_)), asynchronous)
        } else {
            (self.xids.next(), None)
        }
    }

    #[inline(never)]
    fn next_marked_xid(&self, one_way: bool, asynchronous: bool) -> (Xid, Option<Turn<'_>>) {
        let Some(Marking { mark, turn }) = self.channel.next_mark(one_way, asynchronous) else {
            self.xids.set_marking(false);
            return (self.xids.next(), None);
        };
        match mark {
            // libtirpc's datagram xids count up, so only a mark that replies depend on may surprise.
            Some((Mark::TakesTurns, _)) if self.is_datagram && self.xids.was_read() => {
                (self.xids.next(), turn)
            }
            Some((_, xid)) => (self.xids.take(xid), turn),
            None => (self.xids.next(), turn),
        }
    }

    #[inline]
    fn procedure(&self, number: u32) -> Procedure {
        Procedure {
            program: self.program.load(Relaxed),
            version: self.version.load(Relaxed),
            number,
        }
    }

    #[cold]
    fn trace(&self, is_sent: bool, head: &[u8], len: usize) {
        let ends = self.channel.fd().map(crate::runtime::ends_of).unwrap_or_default();
        let (local, server) = (ends.local, ends.peer.or(self.server));
        trace::note(if is_sent { [local, server] } else { [server, local] }, head, len);
    }

    #[inline(always)]
    unsafe fn start(
        &self,
        auth: *mut Auth,
        number: u32,
        (routine, arguments): Object,
        expect: Expect,
        asynchronous: bool,
        meter: &Option<Meter>,
    ) -> Result<Xid, RpcError> {
        let idempotent = self.reconnection.is_on.load(Relaxed) && self.prepare_to_reconnect(number);
        let (xid, _turn) = self.next_xid(expect, asynchronous);
        let (header, lends) =
            (CallHeader { xid, procedure: self.procedure(number) }, self.lend.load(Relaxed));
        let places = self.places.load(Relaxed) && destination::is_set_for(self.address());
        let call = &Call { header, expect, asynchronous, lends, places, idempotent };
        if routine.is_none() && self.split.load(Relaxed) {
            return self.channel.calls().expect(call).map(|()| header.xid);
        }
        let ops = &*(*auth).ah_ops;
        sanitizer::release(&sanitizer::CALLS);
        let mut len = 0;
        let started = self.channel.start(call, &mut |xdrs| {
            let words = || call.header.words();
            let encoded = (xdr::place_words(xdrs, words)
                || words().iter().all(|&word| xdr::put_u32(xdrs, word)))
                && ops.ah_marshal.is_some_and(|marshal| marshal(auth, xdrs) != FALSE)
                && ops.ah_wrap.is_some_and(|wrap| {
                    wrap(auth, xdrs, routine.or(Some(xdr::nothing)), arguments) != FALSE
                });
            len = Encoder::len_of(xdrs);
            if encoded && meter.is_some_and(|meter| meter.is_traced) {
                self.trace(true, &Encoder::head_of(xdrs), len);
            }
            encoded
        });
        if let Some(meter) = &meter {
            meter.count_call(len);
        }
        started.map(|()| call.header.xid)
    }

    /// Decodes a reply. `refreshed` is set if the server refused credentials that are now renewed.
    #[inline(always)]
    unsafe fn read(
        &self,
        auth: *mut Auth,
        reply: Message,
        (routine, results): Object,
        refreshed: Option<&mut bool>,
        meter: &Option<Meter>,
    ) -> Result<(), RpcError> {
        if let Some(meter) = meter {
            meter.count_reply(reply.len());
            if meter.is_traced {
                self.trace(false, &trace::head(reply.all_slices()), reply.len());
            }
        }
        let mut body = MaybeUninit::<[u8; MAX_AUTH_BYTES]>::uninit();
        let mut verifier = OpaqueAuth { oa_base: body.as_mut_ptr().cast(), ..auth::NO_AUTH };
        let ops = (*auth).ah_ops;
        sanitizer::acquire(&sanitizer::REPLIES);
        let mut decoder = Decoder::new(reply, self.lend.load(Relaxed));
        let decoded = decoder.run(|xdrs| {
            if !rpc_msg::take_success(xdrs) {
                read_header(xdrs, auth, &mut verifier, refreshed)?;
            }
            if (*ops).ah_validate.is_none_or(|validate| validate(auth, &mut verifier) == FALSE) {
                Err(RpcError::with(RPC_AUTHERROR, AUTH_INVALIDRESP))
            } else if (*ops).ah_unwrap.is_none_or(|unwrap| {
                unwrap(auth, xdrs, routine.or(Some(xdr::nothing)), results) == FALSE
            }) {
                Err(RpcError::new(RPC_CANTDECODERES))
            } else {
                Ok(())
            }
        });
        let inlined = decoder.into_inlined();
        if inlined.is_some() || self.has_inlined.load(Relaxed) {
            self.has_inlined.store(inlined.is_some(), Relaxed);
            *self.inlined.lock() = inlined.unwrap_or_default();
        }
        decoded
    }

    /// `clnt_call`
    #[inline]
    pub unsafe fn call(
        &self,
        auth: *mut Auth,
        number: u32,
        arguments: Object,
        results: Object,
        asked: Option<Duration>,
    ) -> Result<(), RpcError> {
        let timeout = self.timeout(asked);
        // On a stream the argument decides, even after CLSET_TIMEOUT.
        let expect = match if self.is_datagram { Some(timeout) } else { asked } {
            Some(Duration::ZERO) if results.0.is_none() && !self.is_datagram => Expect::Batched,
            Some(Duration::ZERO) => Expect::Nothing,
            _ => Expect::Reply(timeout),
        };
        let (calls, mut meter) =
            (self.channel.calls(), Meter::start(Role::Client, self.procedure(number)));
        let _gss_turn = ((*auth).ah_cred.oa_flavor == RPCSEC_GSS).then(|| self.gss_turn.take());
        let _turn = calls.take_turn();
        if let Some(meter) = &mut meter {
            meter.dequeue(None);
        }
        let mut refreshes = 0;
        loop {
            let xid = self.start(auth, number, arguments, expect, false, &meter);
            let reply = match (xid, expect) {
                (Err(error), _) => Err(error),
                (_, Expect::Batched) => return Ok(()),
                (_, Expect::Nothing) => return Err(RpcError::new(RPC_TIMEDOUT)),
                (Ok(xid), Expect::Reply(_)) => calls.finish(xid),
            };
            let (mut again, may_repeat) = (false, refreshes < REFRESHES);
            let error = match reply {
                Ok(reply) => {
                    match self.read(auth, reply, results, may_repeat.then_some(&mut again), &meter)
                    {
                        Ok(()) => return Ok(()),
                        Err(error) => error,
                    }
                }
                Err(error) => {
                    again = may_repeat && self.was_misdirected(&error);
                    error
                }
            };
            if let Some(meter) = &meter {
                meter.count_error();
            }
            if !again {
                return Err(error);
            }
            refreshes += 1;
        }
    }

    /// Starts an asynchronous call. `auth` and `results` must last until it has been finished.
    pub unsafe fn submit(
        &self,
        auth: *mut Auth,
        number: u32,
        arguments: Object,
        results: Object,
        asked: Option<Duration>,
    ) -> Result<Pending, RpcError> {
        let is_gss = (*auth).ah_cred.oa_flavor == RPCSEC_GSS;
        let security = Security::of(auth);
        if is_gss && security.is_none() {
            return Err(RpcError::with(RPC_SYSTEMERROR, libc::ENOTSUP)
                .because("calls cannot overlap under the program's own RPCSEC_GSS operations"));
        }
        let mut meter = Meter::start(Role::Client, self.procedure(number));
        let _gss_turn = is_gss.then(|| self.gss_turn.take());
        if let Some(meter) = &mut meter {
            meter.dequeue(None);
        }
        let expect = Expect::Reply(self.timeout(asked));
        let xid = self.start(auth, number, arguments, expect, true, &meter);
        if let (Err(_), Some(meter)) = (&xid, &meter) {
            meter.count_error();
        }
        Ok(Pending { xid: xid?, auth, results, gss: security.map(Security::last_sent), meter })
    }

    /// The result of an asynchronous call; `None` if it has none yet and we are not to `wait`.
    pub unsafe fn finish(&self, call: &Pending, wait: bool) -> Option<Result<(), RpcError>> {
        let calls = self.channel.calls();
        let reply = if wait { calls.finish(call.xid) } else { calls.try_finish(call.xid)? };
        let read = |auth| reply.and_then(|it| self.read(auth, it, call.results, None, &call.meter));
        let result = match &call.gss {
            Some(sent) => read(&mut sent.auth()),
            None => read(call.auth),
        };
        if let Err(error) = &result {
            if let Some(meter) = &call.meter {
                meter.count_error();
            }
            // The arguments have gone, so this call fails. The next has a new context.
            if let Some(sent) = call.gss.as_ref().filter(|_| Sent::is_context_lost(&error.to_c())) {
                let _gss_turn = self.gss_turn.take();
                sent.renew_context(call.auth);
            }
        }
        Some(result)
    }

    pub fn watch(&self, call: &Pending, context: usize) {
        self.channel.calls().watch(call.xid, self.address(), context);
    }

    pub fn completed(&self, contexts: &mut [usize]) -> usize {
        self.channel.calls().completed(self.address(), contexts)
    }

    pub fn cancel(&self, call: &Pending) {
        self.channel.calls().cancel(call.xid);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if *self.places.get_mut() && destination::is_set_for(self.address()) {
            destination::take();
        }
    }
}

/// Decodes a reply's header, which is an error unless results follow.
#[inline(never)]
unsafe fn read_header(
    xdrs: *mut Xdr,
    auth: *mut Auth,
    verifier: &mut OpaqueAuth,
    refreshed: Option<&mut bool>,
) -> Result<(), RpcError> {
    let mut message = RpcMsg::default();
    let accepted = &raw mut message.ru.RM_rmb.ru.RP_ar;
    (*accepted).ar_verf = *verifier;
    (*accepted).ru.AR_results.proc = Some(xdr::nothing);
    if !rpc_msg::reply(xdrs, &raw mut message) {
        return Err(RpcError::new(RPC_CANTDECODERES).because("the reply's RPC header is malformed"));
    }
    let mut error = RpcErr::default();
    rpc_msg::reply_error(&raw const message, &mut error);
    if let Some(refreshed) = refreshed.filter(|_| error.re_status == RPC_AUTHERROR) {
        let refresh = (*(*auth).ah_ops).ah_refresh;
        *refreshed =
            refresh.is_some_and(|refresh| refresh(auth, (&raw mut message).cast()) != FALSE);
    }
    if error.re_status != RPC_SUCCESS {
        return Err(error.into());
    }
    *verifier = (*accepted).ar_verf;
    Ok(())
}

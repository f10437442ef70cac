//! What a `CLIENT` does with a call: the RPC header, authentication, and the program's routines.
//!
//! The unsafe functions need the pointers that `clnt_call` does.

mod asynchronous;
mod results;

use super::deadline::{self, Deadline};
use super::features::{Feature, Features};
use super::reconnection::Reconnection;
use super::xids::Xids;
use crate::abi::error::RpcError;
use crate::abi::*;
use crate::auth;
use crate::auth::gss::client::Security;
use crate::config::{TlsMode, config};
use crate::message::{Encoder, Message};
use crate::proto::client::{Call, Expect, HandleId, Outcome, QueueLimit, RPCBIND};
use crate::runtime::client::{
    AnyChannel, Backchannel, Channel, Marking, SharedConnection, TimedOut, Turn, Turns, destination,
};
use crate::stats::{Meter, Role, trace};
use crate::sys::sync::{Mutex, Users};
use crate::sys::{Time, View, cold_path, sanitizer};
use crate::wire::mark::Mark;
use crate::wire::rpc::{CallHeader, Procedure, Xid};
pub use asynchronous::Pending;
use libc::c_void;
use results::ReadError;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// How many times a call is made again with refreshed credentials, after the server refused it.
const REFRESHES: usize = 2;

/// One of the program's XDR routines, and what it works on.
pub type Object = (XdrProc, *mut c_void);

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

pub struct Handle {
    pub id: HandleId,
    pub channel: AnyChannel,
    pub features: Features,
    /// Datagram handles read their timeouts a little differently.
    pub is_datagram: bool,
    /// For a trace, if the socket does not tell.
    pub server: Option<SocketAddr>,
    pub program: AtomicU32,
    pub version: AtomicU32,
    pub xids: Xids,
    /// In nanoseconds: the last call's, or once `timeout_is_set`, every call's.
    pub timeout: AtomicU64,
    pub timeout_is_set: AtomicBool,
    pub lend: AtomicBool,
    pub reconnection: Reconnection,
    pub queue_limit: QueueLimit,
    /// The last reply, while `has_inlined`: its routine may have kept pointers from `XDR_INLINE`.
    inlined: Mutex<Message>,
    has_inlined: AtomicBool,
    /// The last call's error, if `failed`.
    error: Mutex<RpcError>,
    failed: AtomicBool,
    /// RPCSEC_GSS remembers one sequence number, so `clnt_call` has this until its reply. Once calls
    /// [overlap](Feature::GssOverlaps), each has it only while it is encoded.
    gss_turn: Turns,
}

/// What the program has asked for.
#[derive(Clone, Copy)]
struct Invocation {
    auth: *mut Auth,
    procedure: Procedure,
    arguments: Object,
    meter: Meter,
}

impl Invocation {
    /// It has its turn.
    #[inline(always)]
    fn dequeue(self) -> Self {
        Self { meter: self.meter.dequeue(|| None), ..self }
    }

    #[inline(always)]
    fn count_error(self) {
        self.meter.count_error();
    }
}

impl Handle {
    pub fn new(channel: Box<dyn Channel>, program: u32, version: u32) -> Self {
        let features = Features::default();
        features.set(Feature::Marks, true);
        Self {
            id: HandleId(NEXT_ID.fetch_add(1, Relaxed)),
            is_datagram: channel.as_datagram().is_some(),
            channel: channel.into(),
            features,
            server: None,
            program: program.into(),
            version: version.into(),
            xids: Xids::new(),
            timeout: 0.into(),
            timeout_is_set: false.into(),
            lend: false.into(),
            reconnection: Reconnection::default(),
            queue_limit: QueueLimit::default(),
            inlined: Mutex::default(),
            has_inlined: false.into(),
            error: Mutex::default(),
            failed: false.into(),
            gss_turn: Turns::new(),
        }
    }

    pub fn for_callbacks(channel: Backchannel, program: u32, version: u32) -> Self {
        let handle = Self::new(Box::new(channel), program, version);
        handle.features.set(Feature::CallsBack, true);
        handle
    }

    pub fn error(&self) -> RpcError {
        if self.failed.load(Relaxed) { self.error.lock().clone() } else { RpcError::default() }
    }

    /// Keeps a call's result for `clnt_geterr`.
    #[inline(always)]
    pub fn record(&self, result: Result<(), RpcError>) -> ClntStat {
        if let Err(error) = result {
            return self.record_error(error);
        }
        self.failed.store(false, Relaxed);
        RPC_SUCCESS
    }

    #[cold]
    fn record_error(&self, error: RpcError) -> ClntStat {
        let status = error.status;
        if self.is_datagram && matches!(status, RPC_TIMEDOUT | RPC_CANTRECV) {
            self.reconnection.is_stale.store(true, Relaxed);
        }
        *self.error.lock() = error;
        self.failed.store(status != RPC_SUCCESS, Relaxed);
        status
    }

    /// The timeout of a call that was given `asked`, which is `None` if it was not a valid time.
    #[inline]
    fn timeout(&self, asked: Option<Duration>) -> Duration {
        match asked.filter(|_| !self.timeout_is_set.load(Relaxed)) {
            Some(asked) => {
                if !self.is_datagram {
                    self.timeout.store(asked.as_nanos() as u64, Relaxed);
                }
                asked
            }
            None => Duration::from_nanos(self.timeout.load(Relaxed)),
        }
    }

    /// Whether it is exempt from required TLS only for being rpcbind's, and is to call another `program`.
    pub fn would_escape_tls(&self, program: u32) -> bool {
        config().tls.mode == TlsMode::Require
            && program != RPCBIND
            && self.server.is_some()
            && self.channel.connection().is_none_or(|connection| connection.tls().is_none())
    }

    /// Names the memory that this thread's next call will decode its first large item into.
    pub fn place(&self, pieces: &[View]) {
        if self.channel.connection().is_some() {
            self.features.set(Feature::Places, true);
            destination::set(self.id, pieces);
        }
    }

    /// Gives this thread's next call a deadline, or withdraws that.
    pub fn set_deadline(&self, time: Option<Time>) {
        self.features.set(Feature::Deadlines, true);
        deadline::set(self.id, time);
    }

    #[inline]
    fn begin_deadline(&self) -> Option<Deadline> {
        if self.features.has(Feature::Deadlines) { Deadline::begin(self.id) } else { None }
    }

    /// That of the call which this thread has begun.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Time> {
        self.begin_deadline().map(|deadline| deadline.time)
    }

    /// The call that this thread has named memory for will not be made.
    fn forget_destination(&self) {
        if self.features.has(Feature::Places) && destination::is_set_for(self.id) {
            destination::take();
        }
    }

    /// Gives `call` its xid, and what the handle's features add. While the xid may be a mark, it comes
    /// with the turn to send.
    fn apply_features(&self, call: &mut Call) -> Option<Turn<'_>> {
        let has = |feature| self.features.has(feature);
        call.idempotent = has(Feature::Reconnects) && self.prepare_to_reconnect(call);
        call.places = has(Feature::Places) && destination::is_set_for(self.id);
        let turn;
        (call.header.xid, turn) = match () {
            () if has(Feature::Splits) => (self.xids.repeat(), None),
            () if has(Feature::CallsBack) => (self.xids.next_for_callback(), None),
            () if has(Feature::Marks) => self.next_marked_xid(call.is_one_way(), call.asynchronous),
            () => (self.xids.next(), None),
        };
        turn
    }

    fn next_marked_xid(&self, one_way: bool, asynchronous: bool) -> (Xid, Option<Turn<'_>>) {
        let Some(Marking { mark, turn }) = self.channel.next_mark(one_way, asynchronous) else {
            self.features.set(Feature::Marks, false);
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

    /// Writes a whole call.
    #[inline(always)]
    unsafe fn encode(
        &self,
        xdrs: *mut Xdr,
        header: CallHeader,
        Invocation { auth, arguments, meter, .. }: Invocation,
    ) -> bool {
        sanitizer::release(&sanitizer::CALLS);
        let encoded = auth::client::put_call(xdrs, header, auth, arguments);
        match meter.is_plain() {
            true => meter.count_call(Encoder::len_of(xdrs)),
            false => self.note_call(xdrs, meter, encoded),
        }
        encoded
    }

    #[inline(never)]
    unsafe fn note_call(&self, xdrs: *mut Xdr, meter: Meter, is_encoded: bool) {
        let len = Encoder::len_of(xdrs);
        meter.count_call(len);
        if meter.is_traced() && is_encoded {
            self.trace(true, &Encoder::head_of(xdrs), len);
        }
    }

    /// Makes a call, and returns its xid. The outcome is that of a synchronous call which expects a
    /// reply. For any other, the message is empty.
    #[inline(always)]
    unsafe fn exchange(
        &self,
        invocation: Invocation,
        expect: Expect,
        asynchronous: bool,
    ) -> (Xid, Outcome) {
        let (procedure, lends) = (invocation.procedure, self.lend.load(Relaxed));
        let call =
            |xid| Call { asynchronous, lends, ..Call::new(CallHeader { xid, procedure }, expect) };
        let (AnyChannel::Connection(connection), false) = (&self.channel, self.features.any())
        else {
            cold_path();
            return self.exchange_with_features(&mut call(Xid(0)), &{ invocation });
        };
        let (call, want_marks) =
            (&call(self.xids.next()), &|| self.features.set(Feature::Marks, true));
        let header = call.header;
        let outcome = if asynchronous || call.is_one_way() {
            let sent = connection.send(
                call,
                #[inline(always)]
                move |xdrs| self.encode(xdrs, header, invocation),
                None,
                want_marks,
            );
            sent.map(|()| Message::default())
        } else {
            connection.call(
                call,
                #[inline(always)]
                move |xdrs| self.encode(xdrs, header, invocation),
                want_marks,
            )
        };
        (header.xid, outcome)
    }

    /// The same on any channel, for any handle.
    #[inline(never)]
    unsafe fn exchange_with_features(
        &self,
        call: &mut Call,
        invocation: &Invocation,
    ) -> (Xid, Outcome) {
        let outcome = match self.start_with_features(call, invocation) {
            Err(error) => Err(error.into()),
            Ok(()) if call.asynchronous || call.is_one_way() => Ok(Message::default()),
            Ok(()) => self.channel.calls().finish(call.header.xid),
        };
        (call.header.xid, outcome)
    }

    #[inline]
    unsafe fn start_with_features(
        &self,
        call: &mut Call,
        invocation: &Invocation,
    ) -> Result<(), RpcError> {
        if let Some(deadline) = self.deadline().filter(|_| !call.is_one_way()) {
            if deadline <= Time::now() {
                return Err(self.not_started(RpcError::new(RPC_TIMEDOUT)));
            }
            call.expect = Expect::ReplyBy(deadline);
        }
        let marking = self.apply_features(call);
        match invocation.arguments {
            (None, _) if self.features.has(Feature::Splits) => self.channel.calls().expect(call),
            _ => {
                let encode = &mut |xdrs| self.encode(xdrs, call.header, *invocation);
                self.channel.start(call, encode, marking)
            }
        }
    }

    #[cold]
    fn not_started(&self, error: RpcError) -> RpcError {
        self.forget_destination();
        error
    }

    /// `clnt_call`. A thread that finds the turn free is counted by that, and any other in `callers`.
    #[inline(always)]
    pub unsafe fn call(
        &self,
        callers: &Users,
        auth: *mut Auth,
        number: u32,
        arguments: Object,
        results: Object,
        asked: Option<Duration>,
    ) -> ClntStat {
        let procedure = self.procedure(number);
        let invocation =
            Invocation { auth, procedure, arguments, meter: Meter::start(Role::Client, procedure) };
        let (AnyChannel::Connection(connection), Some(asked)) = (&self.channel, asked) else {
            cold_path();
            return self.call_generally(callers, &{ invocation }, results, asked);
        };
        if asked.is_zero()
            || (*auth).ah_cred.oa_flavor == RPCSEC_GSS
            || self.features.has(Feature::Deadlines)
        {
            cold_path();
            return self.call_generally(callers, &{ invocation }, results, Some(asked));
        }
        let turns = connection.calls().turns();
        // In the order of their ends.
        let (_counted, mut turn);
        turn = turns.try_take();
        if turn.is_none() {
            _counted = callers.enter();
            turn = turns.take();
        }
        let (invocation, timeout) = (invocation.dequeue(), self.timeout(Some(asked)));
        let status = self.call_and_wait(invocation, results, timeout, REFRESHES);
        drop(turn);
        status
    }

    /// The same for any channel, flavour and timeout.
    #[inline(never)]
    unsafe fn call_generally(
        &self,
        callers: &Users,
        invocation: &Invocation,
        results: Object,
        asked: Option<Duration>,
    ) -> ClntStat {
        let _counted = callers.enter();
        let is_gss = (*invocation.auth).ah_cred.oa_flavor == RPCSEC_GSS;
        let _begun = self.begin_deadline();
        let deadline = self.deadline();
        let turns = if is_gss { self.gss_turn.take_by(deadline) } else { Ok(None) };
        let turns =
            turns.and_then(|gss| Ok((self.channel.calls().turns().take_by(deadline)?, gss)));
        let (turn, gss_turn) = match turns {
            Ok(turns) => turns,
            Err(TimedOut) => {
                invocation.count_error();
                return self.record_error(self.not_started(RpcError::new(RPC_TIMEDOUT)));
            }
        };
        let (invocation, timeout) = (invocation.dequeue(), self.timeout(asked));
        // On a stream the argument decides, even after CLSET_TIMEOUT.
        let expect = match if self.is_datagram { Some(timeout) } else { asked } {
            Some(Duration::ZERO) if results.0.is_none() && !self.is_datagram => Expect::Batched,
            Some(Duration::ZERO) => Expect::Nothing,
            _ => Expect::Reply(timeout),
        };
        if let Expect::Reply(_) = expect {
            // Another thread would take the two turns in the other order.
            if self.features.has(Feature::GssOverlaps)
                && turn.is_none()
                && gss_turn.is_some()
                && let Some(security) =
                    Security::of(invocation.auth).filter(|it| it.is_established())
            {
                return self.call_beside_others(&invocation, results, expect, security, gss_turn);
            }
            return self.call_out_of_line(&invocation, results, timeout, REFRESHES);
        }
        let _one_way_turn = self.channel.connection().map(SharedConnection::take_one_way_turn);
        let mut refreshes = REFRESHES;
        while let (_, Err(error)) = self.exchange(invocation, expect, false) {
            invocation.count_error();
            if refreshes == 0 || !self.was_misdirected(&error) {
                return self.record_error(*error);
            }
            refreshes -= 1;
        }
        self.record(if expect == Expect::Batched {
            Ok(())
        } else {
            Err(RpcError::new(RPC_TIMEDOUT))
        })
    }

    /// It may be made `refreshes` more times.
    #[inline(always)]
    unsafe fn call_and_wait(
        &self,
        invocation: Invocation,
        results: Object,
        timeout: Duration,
        refreshes: usize,
    ) -> ClntStat {
        let Invocation { auth, meter, .. } = invocation;
        let (error, again) = match self.exchange(invocation, Expect::Reply(timeout), false).1 {
            Ok(reply) => match self.read(auth, reply, results, refreshes > 0, meter) {
                Ok(()) => return self.record(Ok(())),
                Err(ReadError { error, is_refreshed }) => (error, is_refreshed),
            },
            Err(error) => {
                let again = refreshes > 0 && self.was_misdirected(&error);
                (error, again)
            }
        };
        invocation.count_error();
        match again {
            true => self.call_out_of_line(&{ invocation }, results, timeout, refreshes - 1),
            false => self.record_error(*error),
        }
    }

    #[inline(never)]
    unsafe fn call_out_of_line(
        &self,
        invocation: &Invocation,
        results: Object,
        timeout: Duration,
        refreshes: usize,
    ) -> ClntStat {
        self.call_and_wait(*invocation, results, timeout, refreshes)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.forget_destination();
        if self.features.has(Feature::Deadlines) {
            deadline::set(self.id, None);
        }
    }
}

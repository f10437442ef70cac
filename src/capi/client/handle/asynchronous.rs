//! Calls that are started, and finished apart from that.
//!
//! The unsafe functions need the pointers that `clnt_call` does.

use super::{Handle, Invocation, Object, REFRESHES};
use crate::abi::error::RpcError;
use crate::abi::*;
use crate::auth::gss::client::{Security, Sent};
use crate::capi::client::features::Feature;
use crate::proto::client::{Call, Expect, Outcome, Permit};
use crate::runtime::client::{SharedConnection, TimedOut, Turn};
use crate::stats::{Meter, Role};
use crate::wire::rpc::{CallHeader, Xid};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A call that has been started, and is finished apart from that.
pub struct Pending {
    xid: Xid,
    auth: *mut Auth,
    results: Object,
    gss: Option<Box<Sent>>,
    meter: Meter,
    permit: Option<Permit>,
}

impl Handle {
    /// A call under RPCSEC_GSS that keeps its own sequence number, and so gives `gss_turn` up once it
    /// has been sent.
    #[inline(never)]
    pub(super) unsafe fn call_beside_others<'a>(
        &'a self,
        invocation: &Invocation,
        results: Object,
        expect: Expect,
        security: &Security,
        mut gss_turn: Option<Turn<'a>>,
    ) -> ClntStat {
        let (Invocation { auth, procedure, meter, .. }, mut refreshes) = (*invocation, REFRESHES);
        loop {
            let (header, lends) = (CallHeader { xid: Xid(0), procedure }, self.lend.load(Relaxed));
            let mut call = Call { lends, ..Call::new(header, expect) };
            if let Err(error) = self.start_with_features(&mut call, invocation) {
                invocation.count_error();
                return self.record_error(error);
            }
            let (xid, gss) = (call.header.xid, Some(security.last_sent()));
            drop(gss_turn);
            let pending = Pending { xid, auth, results, gss, meter, permit: None };
            match self.conclude(&pending, self.channel.calls().finish(xid)) {
                Err(error) if refreshes > 0 && Sent::is_context_lost(&error.to_c()) => {
                    refreshes -= 1
                }
                result => return self.record(result.map_err(|error| *error)),
            }
            gss_turn = match self.gss_turn.take_by(self.deadline()) {
                Ok(turn) => turn,
                Err(TimedOut) => return self.record_error(RpcError::new(RPC_TIMEDOUT)),
            };
        }
    }

    /// Starts an asynchronous call, and writes it `to` there. `auth` and `results` must last until it has been finished.
    #[inline(always)]
    pub unsafe fn submit(
        &self,
        auth: *mut Auth,
        number: u32,
        arguments: Object,
        results: Object,
        asked: Option<Duration>,
        to: *mut Pending,
    ) -> Result<(), Box<RpcError>> {
        let is_gss = (*auth).ah_cred.oa_flavor == RPCSEC_GSS;
        let (security, _begun) = (Security::of(auth), self.begin_deadline());
        if is_gss && security.is_none() {
            let cause = "calls cannot overlap under the program's own RPCSEC_GSS operations";
            let error = RpcError::with(RPC_SYSTEMERROR, libc::ENOTSUP).because(cause);
            return Err(self.not_started(error).into());
        }
        // The calls that fill the queue may be waiting for those of a notification.
        let is_limited = self.queue_limit.is_set()
            && !self.channel.connection().is_some_and(SharedConnection::is_in_notification);
        let permit = is_limited.then(|| self.queue_limit.admit());
        let permit = permit.transpose().map_err(|error| self.not_started(error))?;
        let procedure = self.procedure(number);
        let invocation =
            Invocation { auth, procedure, arguments, meter: Meter::start(Role::Client, procedure) };
        let _gss_turn = is_gss.then(|| {
            self.features.set(Feature::GssOverlaps, true);
            self.gss_turn.take()
        });
        let invocation = invocation.dequeue();
        let (xid, started) = self.exchange(invocation, Expect::Reply(self.timeout(asked)), true);
        if let Err(error) = started {
            self.queue_limit.give_back(permit);
            invocation.count_error();
            return Err(error);
        }
        let meter = invocation.meter;
        let gss = security.map(Security::last_sent);
        to.write(Pending { xid, auth, results, gss, meter, permit });
        Ok(())
    }

    /// The status of an asynchronous call, which is recorded; `None` if it has none yet and we are not to `wait`.
    #[inline(always)]
    pub unsafe fn finish(&self, call: &mut Pending, wait: bool) -> Option<ClntStat> {
        let calls = self.channel.calls();
        let reply = if wait { calls.finish(call.xid) } else { calls.try_finish(call.xid)? };
        self.queue_limit.give_back(call.permit.take());
        Some(self.record(self.conclude(call, reply).map_err(|error| *error)))
    }

    /// Decodes the results of a call that has its outcome.
    #[inline(always)]
    unsafe fn conclude(&self, call: &Pending, reply: Outcome) -> Result<(), Box<RpcError>> {
        match &call.gss {
            None => self.decode(call, call.auth, reply),
            Some(sent) => self.decode_as_sent(call, sent, reply),
        }
    }

    #[inline(always)]
    unsafe fn decode(
        &self,
        call: &Pending,
        auth: *mut Auth,
        reply: Outcome,
    ) -> Result<(), Box<RpcError>> {
        let meter = call.meter.take_over();
        let result = match reply {
            Ok(reply) => self.read(auth, reply, call.results, false, meter).map_err(|it| it.error),
            Err(error) => Err(error),
        };
        result.inspect_err(|_| meter.count_error())
    }

    /// For a call under RPCSEC_GSS.
    #[inline(never)]
    unsafe fn decode_as_sent(
        &self,
        call: &Pending,
        sent: &Sent,
        reply: Outcome,
    ) -> Result<(), Box<RpcError>> {
        let result = self.decode(call, &mut sent.auth(), reply);
        // The arguments have gone, so this call fails. The next has a new context.
        if result.as_ref().is_err_and(|error| Sent::is_context_lost(&error.to_c())) {
            let _gss_turn = self.gss_turn.take();
            sent.renew_context(call.auth);
        }
        result
    }

    pub fn watch(&self, call: &Pending, context: usize) {
        self.channel.calls().watch(call.xid, self.id, context);
    }

    pub fn completed(&self, contexts: &mut [usize]) -> usize {
        self.channel.calls().completed(self.id, contexts)
    }

    pub fn cancel(&self, call: Pending) {
        self.channel.calls().cancel(call.xid);
        self.queue_limit.give_back(call.permit);
    }
}

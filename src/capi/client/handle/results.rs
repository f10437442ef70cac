//! Decoding a reply into the program's results.
//!
//! The unsafe functions need the pointers that `clnt_call` does.

use super::{Handle, Object};
use crate::abi::error::RpcError;
use crate::abi::*;
use crate::auth;
use crate::message::{Decoder, Message};
use crate::runtime::client::SharedConnection;
use crate::stats::{Meter, trace};
use crate::sys::sanitizer;
use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

pub struct ReadError {
    pub error: Box<RpcError>,
    /// The server has refused credentials that are now renewed.
    pub is_refreshed: bool,
}

impl From<RpcError> for ReadError {
    #[cold]
    fn from(error: RpcError) -> Self {
        Self { error: error.into(), is_refreshed: false }
    }
}

impl Handle {
    #[inline(always)]
    pub(super) unsafe fn read(
        &self,
        auth: *mut Auth,
        reply: Message,
        (routine, results): Object,
        may_refresh: bool,
        meter: Meter,
    ) -> Result<(), ReadError> {
        sanitizer::acquire(&sanitizer::REPLIES);
        let header_len = reply.plain().and_then(rpc_msg::success_len);
        let Some(header_len) = header_len.filter(|_| auth::client::is_plain(auth)) else {
            return self.read_any(auth, reply, &(routine, results), may_refresh, meter);
        };
        let (counted, mut decoder) = (reply.len(), Decoder::after(reply, header_len));
        decoder.lend = self.lend.load(Relaxed);
        self.note_reply(decoder.message(), meter);
        let decoded = match decoder.run(|xdrs| auth::run_unprotected(routine, xdrs, results)) {
            true => Ok(()),
            false => Err(RpcError::new(RPC_CANTDECODERES).into()),
        };
        if decoder.is_inlined() || self.has_inlined.load(Relaxed) {
            return self.finish_reading(decoder, decoded, counted, meter);
        }
        decoder.recycle();
        decoded
    }

    /// The same for any header, flavour and length.
    #[inline(never)]
    unsafe fn read_any(
        &self,
        auth: *mut Auth,
        reply: Message,
        &(routine, results): &Object,
        may_refresh: bool,
        meter: Meter,
    ) -> Result<(), ReadError> {
        self.note_reply(&reply, meter);
        let mut body = MaybeUninit::<[u8; MAX_AUTH_BYTES]>::uninit();
        let mut verifier = OpaqueAuth { oa_base: body.as_mut_ptr().cast(), ..auth::NO_AUTH };
        let (ops, routine) = ((*auth).ah_ops, routine.or(Some(xdr::nothing)));
        let (counted, mut decoder) = (reply.len(), Decoder::new(reply, self.lend.load(Relaxed)));
        let decoded = decoder.run(|xdrs| {
            if !rpc_msg::take_success(xdrs) {
                read_header(xdrs, auth, &mut verifier, may_refresh)?;
            }
            if (*ops).ah_validate.is_none_or(|validate| validate(auth, &mut verifier) == FALSE) {
                Err(RpcError::with(RPC_AUTHERROR, AUTH_INVALIDRESP).into())
            } else if (*ops).ah_unwrap.is_none_or(|it| it(auth, xdrs, routine, results) == FALSE) {
                Err(RpcError::new(RPC_CANTDECODERES).into())
            } else {
                Ok(())
            }
        });
        self.finish_reading(decoder, decoded, counted, meter)
    }

    #[inline(always)]
    fn note_reply(&self, reply: &Message, meter: Meter) {
        meter.count_reply(reply.len());
        if meter.is_traced() {
            self.trace_reply(reply);
        }
    }

    #[cold]
    fn trace_reply(&self, reply: &Message) {
        self.trace(false, &trace::head(reply.all_slices()), reply.len());
    }

    /// For a reply that may have had a tail after the `counted` bytes, or is to be kept.
    #[inline(never)]
    fn finish_reading(
        &self,
        mut decoder: Decoder,
        decoded: Result<(), ReadError>,
        counted: usize,
        meter: Meter,
    ) -> Result<(), ReadError> {
        let tail_error = decoder.tail_error;
        // The program may give the socket to another handle.
        decoder.skip_tail();
        if decoder.message().len() > counted {
            meter.count_rest_of_reply(decoder.message().len() - counted);
        }
        if decoder.is_inlined() || self.has_inlined.load(Relaxed) {
            let inlined = decoder.into_inlined();
            self.has_inlined.store(inlined.is_some(), Relaxed);
            *self.inlined.lock() = inlined.unwrap_or_default();
        }
        let error = match tail_error {
            None => return decoded,
            Some(io::ErrorKind::TimedOut) => RpcError::new(RPC_TIMEDOUT),
            Some(_) => {
                let failure = self.channel.connection().and_then(SharedConnection::failure);
                failure.unwrap_or(RpcError::with(RPC_CANTRECV, libc::ECONNRESET))
            }
        };
        Err(error.into())
    }
}

/// Decodes a reply's header, which is an error unless results follow.
unsafe fn read_header(
    xdrs: *mut Xdr,
    auth: *mut Auth,
    verifier: &mut OpaqueAuth,
    may_refresh: bool,
) -> Result<(), ReadError> {
    let mut message = RpcMsg::default();
    let accepted = &raw mut message.ru.RM_rmb.ru.RP_ar;
    (*accepted).ar_verf = *verifier;
    (*accepted).ru.AR_results.proc = Some(xdr::nothing);
    if !rpc_msg::reply(xdrs, &raw mut message) {
        return Err(RpcError::new(RPC_CANTDECODERES)
            .because("the reply's RPC header is malformed")
            .into());
    }
    let mut error = RpcErr::default();
    rpc_msg::reply_error(&raw const message, &mut error);
    if error.re_status != RPC_SUCCESS {
        let refresh = (*(*auth).ah_ops).ah_refresh;
        let is_refreshed = may_refresh
            && error.re_status == RPC_AUTHERROR
            && refresh.is_some_and(|refresh| refresh(auth, (&raw mut message).cast()) != FALSE);
        return Err(ReadError { error: Box::new(error.into()), is_refreshed });
    }
    *verifier = (*accepted).ar_verf;
    Ok(())
}

//! Calls that never leave the process, for measuring RPC's own cost.

use super::calls::Calls;
use super::desk::{Desk, Interests, Source};
use super::{Call, Channel, Encode, unencodable};
use crate::abi::RPC_CANTDECODERES;
use crate::abi::error::RpcError;
use crate::message::{Encoder, HeapOnly, Message};
use crate::transport::spin::Look;
use crate::wire::rpc::CallHeader;
use std::ffi::CStr;
use std::os::fd::RawFd;

/// Every call has its outcome as soon as it is made.
struct Immediate;

impl Source for Immediate {
    fn look(&mut self, _: &mut Calls) -> Look {
        Look::Nothing
    }

    fn arm(&mut self, _: &mut Calls) -> Interests {
        Interests::default()
    }

    fn attend(&mut self, _: &[libc::pollfd], _: &mut Calls) {}

    fn leave(&mut self, _: &CallHeader, _: Option<usize>, _: &mut Calls) {}

    fn status(&self) -> (&'static CStr, String) {
        (c"raw", "the server is in this process".into())
    }
}

pub struct Raw {
    serve: fn(Message) -> Option<Message>,
    desk: Desk<Immediate>,
}

impl Raw {
    /// `serve` runs a call's handler and returns its reply.
    pub fn new(serve: fn(Message) -> Option<Message>) -> Self {
        Self { serve, desk: Desk::new(Immediate) }
    }
}

impl Channel for Raw {
    fn start(&self, call: &Call, encode: Encode) -> Result<(), RpcError> {
        let reply = (self.serve)(
            Encoder::run(&HeapOnly, crate::config::config().max_message, encode)
                .map_err(unencodable)?,
        );
        let unanswered =
            || RpcError::new(RPC_CANTDECODERES).because("the raw transport sent no reply");
        let mut seat = self.desk.lock();
        seat.calls.add(call);
        seat.calls.deliver(call.header.xid, reply.ok_or_else(unanswered));
        self.desk.publish(&mut seat);
        Ok(())
    }

    fn desk(&self) -> &Desk<dyn Source> {
        &self.desk
    }

    fn fd(&self) -> Option<RawFd> {
        None
    }
}

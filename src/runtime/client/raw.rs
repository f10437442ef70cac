//! Calls that never leave the process, for measuring RPC's own cost.

use super::waiters::{Interests, Source, Waiters};
use super::{Calls, Channel, Encode, Turn, unencodable};
use crate::abi::RPC_CANTDECODERES;
use crate::abi::error::RpcError;
use crate::message::{Encoder, HeapOnly, Message};
use crate::proto::client::{Call, Overlap, PendingCalls};
use crate::sys::sync::{Inherit, replace_inherited};
use std::ffi::CStr;
use std::os::fd::RawFd;

/// Every call has its outcome as soon as it is made.
#[derive(Default)]
struct Immediate(PendingCalls, Overlap);

impl Inherit for Immediate {
    fn inherit(&mut self, intact: bool) {
        replace_inherited(&mut self.0, PendingCalls::default(), intact);
    }
}

impl Source for Immediate {
    fn calls(&mut self) -> &mut PendingCalls {
        &mut self.0
    }

    fn overlap(&mut self) -> &mut Overlap {
        &mut self.1
    }

    fn poll(&mut self) -> bool {
        false
    }

    fn arm(&mut self) -> Interests {
        Interests::default()
    }

    fn attend(&mut self, _: &[libc::pollfd]) {}

    fn status(&self) -> (&'static CStr, String) {
        (c"raw", "the server is in this process".into())
    }
}

pub struct Raw {
    serve: fn(Message) -> Option<Message>,
    waiters: Waiters<Immediate>,
}

impl Raw {
    /// `serve` runs a call's handler and returns its reply.
    pub fn new(serve: fn(Message) -> Option<Message>) -> Self {
        Self { serve, waiters: Waiters::new(Immediate::default()) }
    }
}

impl Channel for Raw {
    fn start(&self, call: &Call, encode: Encode, _marking: Option<Turn>) -> Result<(), RpcError> {
        let message = Encoder::run(&HeapOnly, encode).map_err(unencodable)?;
        let unanswered =
            || RpcError::new(RPC_CANTDECODERES).because("the raw transport sent no reply");
        let reply = (self.serve)(message).ok_or_else(|| unanswered().into());
        self.waiters.expect(call)?;
        let mut shared = self.waiters.lock();
        shared.source.0.deliver(call.header.xid, reply);
        self.waiters.started(&mut shared, call);
        Ok(())
    }

    fn calls(&self) -> &dyn Calls {
        &self.waiters
    }

    fn fd(&self) -> Option<RawFd> {
        None
    }
}

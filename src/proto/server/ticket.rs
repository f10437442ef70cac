//! How a link's call is named, from its arrival to its answer.

use super::OnDemand;
use crate::pool::Span;
use crate::proto::rpcrdma::OpenCall;
use crate::wire::control::LinkId;
use crate::wire::rpc::Xid;

/// It must be [answered](super::ServerSession::reply) or [declined](super::ServerSession::decline), once.
pub enum Ticket {
    /// Most calls have no chunks, and then this is all that is kept of them.
    Plain(PlainCall),
    Listed(Box<Listed>),
}

/// A link and an xid, in one register.
#[derive(Clone, Copy, Default)]
pub struct PlainCall(u64);

impl PlainCall {
    #[inline(always)]
    pub fn new(link: LinkId, xid: Xid) -> Self {
        Self(u64::from(link.0) << 32 | u64::from(xid.0))
    }

    #[inline(always)]
    pub(super) fn link(self) -> LinkId {
        LinkId((self.0 >> 32) as u32)
    }

    #[inline(always)]
    pub fn xid(self) -> Xid {
        Xid(self.0 as u32)
    }
}

pub struct Listed {
    pub(super) link: LinkId,
    pub(super) call: OpenCall,
    /// The Reply chunk itself, where the fabric maps it: the reply can be encoded in place.
    pub(super) reply_place: Option<Box<Span>>,
    /// If there is this, the call's message is only its start.
    pub(super) on_demand: Option<Box<OnDemand>>,
}

impl Ticket {
    pub(super) fn link(&self) -> LinkId {
        match self {
            Self::Plain(call) => call.link(),
            Self::Listed(listed) => listed.link,
        }
    }

    pub(super) fn call(&self) -> OpenCall {
        match self {
            Self::Plain(call) => OpenCall::Plain(call.xid()),
            Self::Listed(listed) => listed.call,
        }
    }

    pub fn reply_place(&self) -> Option<&Span> {
        let Self::Listed(listed) = self else { return None };
        listed.reply_place.as_deref()
    }

    #[inline(always)]
    pub fn take_on_demand(&mut self) -> Option<Box<OnDemand>> {
        let Self::Listed(listed) = self else { return None };
        listed.on_demand.take()
    }
}

//! The transport on which a client runs the calls that its server makes.

use super::request::{Reply, Unsent};
use super::{Description, Endpoint, Incoming, NewService, Source};
use crate::message::{Encoder, HeapOnly, Message};
use crate::wire::rpc::Xid;
use std::any::Any;
use std::ffi::CStr;
use std::sync::Arc;

/// The way back to the server.
pub trait Caller: Send + Sync {
    /// Sends a reply, or with none, notes that the call's handler has returned. False if it fails.
    fn answer(&self, xid: Xid, reply: Option<Message>) -> bool;

    fn transport(&self) -> &'static CStr;
}

struct Reverse(Box<dyn Caller>);

impl Source for Reverse {
    fn reply(&self, _: &Arc<Endpoint>, reply: &mut Reply) -> Result<(), Unsent> {
        let encode = |xdrs| (reply.encode)(xdrs, reply.xid);
        let message = Encoder::run(&HeapOnly, encode);
        let message = message.map_err(|_| Unsent::Unencodable)?;
        self.0.answer(reply.xid, Some(message)).then_some(()).ok_or(Unsent::Failed)
    }

    fn transport(&self, _: bool) -> &'static CStr {
        self.0.transport()
    }
}

/// It is destroyed when dropped.
pub struct ReverseTransport(Arc<Endpoint>);

impl ReverseTransport {
    pub fn new(description: Description, caller: Box<dyn Caller>, service: NewService) -> Self {
        Self(Endpoint::new(&Description { fd: -1, ..description }, Reverse(caller), service))
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Runs a call on this thread.
    pub fn run(&self, message: Message) {
        let (endpoint, xid) = (&self.0, message.xid().unwrap_or_default());
        endpoint.service.run(endpoint, &mut Incoming::direct(message));
        if let Some(Reverse(caller)) = (&*endpoint.source as &dyn Any).downcast_ref() {
            caller.answer(xid, None);
        }
    }
}

impl Drop for ReverseTransport {
    fn drop(&mut self) {
        self.0.service.destroy(&self.0);
    }
}

//! The transport whose calls come from the same process.

use super::request::{Reply, Unsent};
use super::{Description, Endpoint, Incoming, NewService, Source};
use crate::message::{Encoder, HeapOnly, Message};
use once_cell::sync::OnceCell;
use std::cell::Cell;
use std::ffi::CStr;
use std::sync::Arc;

thread_local! {
    static REPLY: Cell<Option<Message>> = const { Cell::new(None) };
}

struct Raw;

impl Source for Raw {
    fn reply(&self, _: &Arc<Endpoint>, reply: &mut Reply) -> Result<(), Unsent> {
        let encode = |xdrs| (reply.encode)(xdrs, reply.xid);
        let message = Encoder::run(&HeapOnly, encode);
        message.map(|message| REPLY.set(Some(message))).map_err(|_| Unsent::Unencodable)
    }

    fn transport(&self, _: bool) -> &'static CStr {
        c"raw"
    }
}

static ENDPOINT: OnceCell<Arc<Endpoint>> = OnceCell::new();

/// `svc_raw_create`. There is one for the process, with no descriptor.
pub fn open(service: NewService) -> &'static Arc<Endpoint> {
    ENDPOINT
        .get_or_init(|| Endpoint::new(&Description { fd: -1, ..Default::default() }, Raw, service))
}

/// Runs a call on this thread, and returns its reply.
pub fn serve(message: Message) -> Option<Message> {
    let endpoint = ENDPOINT.get()?;
    message.xid()?;
    // It would be the late reply to an earlier call.
    REPLY.take();
    endpoint.service.run(endpoint, &mut Incoming::direct(message));
    REPLY.take()
}

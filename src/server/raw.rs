//! The transport whose calls come from the same process.

use super::{Incoming, Origin, Outgoing, Route, Xprt, dispatch};
use crate::config::config;
use crate::message::{Encoder, HeapOnly, Message};
use once_cell::sync::OnceCell;
use std::cell::Cell;
use std::ffi::CStr;
use std::sync::Arc;

thread_local! {
    static REPLY: Cell<Option<Message>> = const { Cell::new(None) };
}

struct Raw;

impl Origin for Raw {
    fn next(&self) -> Option<Incoming> {
        None
    }

    unsafe fn reply(&self, reply: Outgoing) -> bool {
        let message =
            Encoder::run(&HeapOnly, config().max_message, |xdrs| (reply.encode)(xdrs, reply.xid));
        message.map(|message| REPLY.set(Some(message))).is_ok()
    }

    fn transport(&self, _: &Route) -> &'static CStr {
        c"raw"
    }
}

static XPRT: OnceCell<Arc<Xprt>> = OnceCell::new();

/// `svc_raw_create`. There is one for the process, with no descriptor.
pub fn open() -> &'static Arc<Xprt> {
    XPRT.get_or_init(|| Xprt::new(-1, None, |_| Arc::new(Raw)))
}

/// Runs a call on this thread, and returns its reply.
pub fn serve(message: Message) -> Option<Message> {
    let xprt = XPRT.get()?;
    let twin = xprt.twin();
    // SAFETY: the twin is live, and only this thread has it.
    unsafe {
        dispatch::run_call(twin.c(), |header| {
            twin.begin_call(twin.c(), Incoming { message, route: Route::Stream }, header)
        })
    };
    twin.finish_call();
    xprt.retire(twin);
    REPLY.take()
}

//! The programs that a `CLIENT` serves to its server.

use crate::abi::Dispatch;
use crate::abi::error::RpcError;
use crate::capi::server::Xprt;
use crate::capi::server::services::Programs;
use crate::proto::client::HandleId;
use crate::rpcbind::Service;
use crate::runtime::client::{Callback, SharedConnection};
use crate::runtime::server::Description;
use crate::runtime::server::reverse::ReverseTransport;
use crate::sys::sync::Mutex;
use crate::sys::{Time, on_longjmp};
use socket2::SockAddr;
use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

/// No more are run at once, so that a busy server cannot keep the thread.
const BATCH: usize = 64;

pub struct Callbacks {
    handle: HandleId,
    programs: Arc<Programs>,
    /// With the generation of its connection.
    transport: Mutex<Option<(u64, Arc<ReverseTransport>)>>,
}

impl Callbacks {
    pub fn new(handle: HandleId) -> Self {
        Self { handle, programs: Arc::default(), transport: Mutex::default() }
    }

    pub fn register(&self, connection: &SharedConnection, service: Service, dispatch: Dispatch) {
        self.programs.set(service, dispatch);
        connection.set_served(self.handle, service, dispatch.is_some());
    }

    /// Waits for a call from `server`, and runs those that have come. Returns how many.
    pub fn serve(
        &self,
        connection: &SharedConnection,
        server: Option<SockAddr>,
        timeout: Duration,
    ) -> Result<usize, RpcError> {
        let mut deadline = Time::now() + timeout;
        for count in 0..BATCH {
            match connection
                .next_callback(self.handle, std::mem::replace(&mut deadline, Time::ZERO))
            {
                Ok(Some(Callback { message, generation })) => {
                    let transport = self.transport(connection, server.as_ref(), generation);
                    // The handler may leave by `longjmp`, which drops nothing.
                    let (borrowed, owned) = (Arc::as_ptr(&transport), Cell::new(Some(transport)));
                    // SAFETY: `owned` keeps it until the handler has been left.
                    on_longjmp(|| drop(owned.take()), || unsafe { &*borrowed }.run(message))
                }
                Err(error) if count == 0 => return Err(error),
                _ => return Ok(count),
            }
        }
        Ok(BATCH)
    }

    fn transport(
        &self,
        connection: &SharedConnection,
        peer: Option<&SockAddr>,
        generation: u64,
    ) -> Arc<ReverseTransport> {
        let mut latest = self.transport.lock();
        latest.take_if(|(its, transport)| *its != generation || transport.is_closed());
        let open = || {
            let netid = Some(if peer.is_some_and(SockAddr::is_ipv6) { c"tcp6" } else { c"tcp" });
            let description = Description { netid, peer, ..Description::default() };
            let service = |it: &Description| Xprt::for_callbacks(it, self.programs.clone());
            let caller = connection.caller(generation);
            (generation, ReverseTransport::new(description, caller, &service).into())
        };
        latest.get_or_insert_with(open).1.clone()
    }
}

//! A connection's rsocket, which is served as a second stream from the same caller.

use super::{Connection, State, adopt_connection};
use crate::abi::c_memory::{netbuf_bytes, text};
use crate::config::Transport;
use crate::fabric::rsocket;
use crate::message::Message;
use crate::sys::{self, socket::address_from};
use crate::transport::stream::Pace;
use crate::wire::control::{RsocketOffer, Token};
use crate::wire::rpc::Xid;
use std::any::Any;
use std::io;
use std::net::Shutdown;
use std::os::fd::IntoRawFd;
use std::sync::atomic::Ordering::Relaxed;

impl Connection {
    pub(super) fn offer_rsocket(&self, state: &mut State, xid: Xid) -> io::Result<()> {
        let offer = self.open_rsocket(state).map_err(|error| error.to_string());
        match &offer {
            Ok(_) => {
                self.report(state, Transport::Rsocket, format_args!("the client asked for it"));
                self.describe(state, Transport::Tcp, "its calls have moved to an rsocket");
            }
            Err(reason) => self.report(state, Transport::Tcp, format_args!("no rsocket: {reason}")),
        }
        self.outbox.send(RsocketOffer(offer).write(xid).bytes(), &Message::default(), Pace::Now)?;
        self.watch_backlog(state);
        Ok(())
    }

    fn open_rsocket(&self, state: &mut State) -> io::Result<(u16, Token)> {
        self.ends.allow(Transport::Rsocket).map_err(io::Error::other)?;
        let local = self.ends.local.filter(|_| !state.tunnelled);
        let (local, own) = local
            .zip(self.xprt.upgrade())
            .ok_or_else(|| io::Error::other("the stream is not TCP"))?;
        // Each has a thread, so a connection gets one at a time.
        if let Some(last) = state.rsocket.upgrade() {
            last.shutdown(Shutdown::Both)?;
        }
        let ((near, far), token) = (rsocket::pair()?, Token(sys::random()));
        state.rsocket = std::sync::Arc::downgrade(&far);
        let port = rsocket::listen(local, token, far)?;
        // SAFETY: the structure lives as long as `own`, and this thread serves it.
        let (netid, [local, peer]) = unsafe {
            let c = own.c();
            let addresses = [&raw const (*c).xp_ltaddr, &raw const (*c).xp_rtaddr];
            (
                text((*c).xp_netid),
                addresses.map(|address| netbuf_bytes(address).and_then(address_from)),
            )
        };
        let xprt = adopt_connection(
            near.into_raw_fd(),
            netid,
            local.as_ref(),
            peer.as_ref(),
            Some(self.max_call),
        );
        let origin: &dyn Any = &*xprt.origin;
        let mut second = origin.downcast_ref::<Self>().expect("just made").lock();
        (second.tunnelled, second.logged) = (true, true);
        self.describe(&mut second, Transport::Rsocket, "the client asked for it");
        drop(second);
        xprt.lend.store(own.lend.load(Relaxed), Relaxed);
        xprt.register();
        Ok((port, token))
    }
}

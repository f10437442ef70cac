//! A connection's rsocket, which is served as a second stream from the same caller.

use super::{Connection, State, open};
use crate::config::{Transport, config};
use crate::fabric::rsocket;
use crate::runtime::server::{Description, Endpoint};
use crate::sys;
use crate::wire::control::{LinkId, Token};
use crate::wire::upgrade::{Listener, Offer};
use std::io;
use std::net::Shutdown;
use std::os::fd::IntoRawFd;
use std::sync::Arc;

impl Connection {
    pub(super) fn offer_rsocket(
        &self,
        endpoint: &Arc<Endpoint>,
        state: &mut State,
        link: LinkId,
    ) -> io::Result<Offer> {
        let local = self.ends.local.expect("an rsocket is allowed only with an address");
        // Each has a thread, so a connection gets one at a time.
        if let Some(last) = state.rsocket.upgrade() {
            last.shutdown(Shutdown::Both)?;
        }
        let ((near, far), token) = (rsocket::pair()?, Token(sys::random()?));
        state.rsocket = Arc::downgrade(&far);
        let port = rsocket::listen(local, token, far)?;
        let second = open::describe(endpoint.fd, |description| {
            let description =
                Description { fd: near.into_raw_fd(), is_second_stream: true, ..description };
            let second =
                Self::on_stream(&description, state.session.max_call(), Transport::Rsocket);
            let mut state = second.state.lock();
            state.logged = true;
            state.session.consents = endpoint.takes_overlap();
            state.session.note_told();
            second.describe(
                &mut state,
                Transport::Rsocket,
                format_args!("the client asked for it"),
            );
            drop(state);
            Endpoint::new(&description, second, &|new| endpoint.service.derive(new))
        })?;
        second.register();
        // This may be a worker, while the program waits on a copy of its lists.
        second.notify();
        self.report(state, Transport::Rsocket, format_args!("the client asked for it"));
        self.describe(state, Transport::Tcp, format_args!("its calls have moved to an rsocket"));
        Ok(Offer {
            link,
            token,
            largest_chunk: 0,
            credits: 0,
            waiver: config().waiver,
            listener: Listener::Rsocket(port),
        })
    }
}

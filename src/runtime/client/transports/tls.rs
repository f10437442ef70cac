//! Giving a client's stream its TLS session, and its link the keys that come from that.

use super::{Stream, Transports};
use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use crate::fabric::{Link, sealed};
use crate::proto::client::{Call, Expect};
use crate::runtime::client::reconnect;
use crate::runtime::client::socket_settings::{SocketSettings, Source};
use crate::runtime::client::target::TIMEOUT;
use crate::sys::{self, Time, socket::Borrowed};
use crate::tls::{LinkSecrets, Policy, Session, sockets};
use crate::wire::control::Token;
use crate::wire::rpc::Procedure;
use crate::wire::upgrade::Offer;
use std::ffi::{CStr, CString};
use std::io;
use std::sync::Arc;

pub(super) struct Tls {
    pub session: Arc<Session>,
    /// What the program has called the server.
    host: Option<CString>,
    /// The program has named that for the certificate, so it holds at any address.
    is_fixed: bool,
    /// Those of the latest request for a link, and of its offer.
    nonce: Option<Token>,
    secrets: Option<LinkSecrets>,
    /// Whether the connection's row shows the cipher.
    pub is_described: bool,
}

impl Tls {
    fn new(session: Arc<Session>, host: Option<CString>, is_fixed: bool) -> Box<Self> {
        Self { session, host, is_fixed, nonce: None, secrets: None, is_described: false }.into()
    }

    pub fn for_child(&self) -> Box<Self> {
        Self::new(self.session.clone(), self.host.clone(), self.is_fixed)
    }
}

impl Stream {
    pub(super) fn session(&self) -> Option<&Arc<Session>> {
        self.tls.as_ref().map(|tls| &tls.session)
    }

    /// Its descriptor has become a new connection, to `host` if that is another server.
    pub(super) fn reopen(&mut self, host: Option<&CString>) {
        let fd = self.outbox.fd();
        self.tls = self.tls.take().map(|last| {
            let host = host.filter(|_| !last.is_fixed).cloned().or(last.host);
            let session = sockets::find(fd).unwrap_or_else(|| last.session.anew(host.clone()));
            sockets::add(fd, &session);
            Tls::new(session, host, last.is_fixed)
        });
        self.inbox.tls = self.session().cloned();
        self.outbox.reopen(self.session().cloned());
    }

    /// For a request for a link. Without random bytes there is none, and the server refuses.
    pub(super) fn next_nonce(&mut self) -> Option<Token> {
        let tls = self.tls.as_mut()?;
        (tls.nonce, tls.secrets) = (sys::random().ok().map(Token), None);
        tls.nonce
    }

    /// Must come before an offer is taken up.
    pub(super) fn derive_secrets(&mut self, offer: &Offer) -> io::Result<()> {
        if let Some(tls) = self.tls.as_mut().filter(|tls| !tls.session.is_plain()) {
            let nonce = tls
                .nonce
                .take()
                .ok_or_else(|| io::Error::other("there are no random bytes for its keys"))?;
            tls.secrets = Some(tls.session.link_secrets(&offer.exporter_context(nonce))?);
        }
        Ok(())
    }

    /// A new link over RDMA, sealed if the stream has TLS.
    pub(super) fn seal(&mut self, link: Box<dyn Link>) -> io::Result<Box<dyn Link>> {
        let Some(tls) = self.tls.as_mut().filter(|tls| !tls.session.is_plain()) else {
            return Ok(link);
        };
        let secrets = tls.secrets.take().ok_or_else(|| io::Error::other("it has no keys"))?;
        Ok(sealed::seal(link, &secrets, sealed::Side::Client))
    }
}

impl Transports {
    pub fn tls(&self) -> Option<&Arc<Session>> {
        self.stream.as_ref()?.session()
    }

    /// For a new handle, of `service`. The socket keeps a session that it has, and else gets one by `policy`.
    /// If the handle `insists` on that policy, nothing may have been sent yet.
    pub fn secure(
        &mut self,
        policy: Option<Arc<Policy>>,
        service: Procedure,
        insists: bool,
    ) -> io::Result<()> {
        let in_use = || io::Error::from_raw_os_error(libc::EISCONN);
        let stream =
            self.stream.as_mut().ok_or_else(|| io::Error::from_raw_os_error(libc::ENOTSUP))?;
        let fd = stream.outbox.fd();
        let known = stream.session().cloned().or_else(|| sockets::find(fd));
        if insists
            && (self.session.calls.made() > 0 || known.as_ref().is_some_and(|it| it.has_begun()))
        {
            return Err(in_use());
        }
        let host = stream.tls.as_ref().and_then(|tls| tls.host.clone());
        let session = match known.filter(|_| !insists) {
            Some(_) if stream.tls.is_some() => return Ok(()),
            Some(known) => Some(known),
            None if policy.is_none() && !insists => return Ok(()),
            None => policy.map(|policy| Session::client(policy, service, host.clone())),
        };
        if self.link.is_some()
            || self.session.upgrade.is_under_way()
            || !stream.outbox.set_tls(session.clone())
        {
            return Err(in_use());
        }
        match &session {
            Some(session) => sockets::add(fd, session),
            None => sockets::forget(fd),
        }
        stream.inbox.tls = session.clone();
        stream.tls = session.map(|session| Tls::new(session, host, false));
        Ok(())
    }

    /// The server's certificate must be for `host`. Unless that `is_fixed`, a redirection replaces it.
    pub fn set_tls_host(&mut self, host: &CStr, is_fixed: bool) {
        if let Some(tls) = self.stream.as_mut().and_then(|stream| stream.tls.as_mut()) {
            (tls.host, tls.is_fixed) = (Some(host.into()), is_fixed);
            tls.session.set_host(host);
        }
    }

    /// A forked child cannot use its parent's session, so it makes a connection of its own.
    #[cold]
    pub(super) fn leave_parents_session(&mut self, call: &Call) {
        let is_inherited = self.tls().is_some_and(|tls| tls.is_inherited());
        if !is_inherited || self.session.is_disconnected() || self.session.has_failed() {
            return;
        }
        let Some(outbox) = self.stream.as_ref().map(|stream| stream.outbox.clone()) else { return };
        let batch = outbox.take_batch();
        if let Some(recovery) = self.recovery.as_mut().filter(|_| self.session.is_reconnecting()) {
            recovery.batch = batch;
            let cause = "under TLS a forked child needs a connection of its own";
            let error = RpcError::with(RPC_CANTSEND, libc::ENOTCONN).because(cause);
            self.session.fail(&mut self.link, error);
            return self.leave_parents_socket();
        }
        let deadline = match call.expect {
            Expect::ReplyBy(deadline) => deadline.min(Time::now() + TIMEOUT),
            _ => Time::now() + TIMEOUT,
        };
        let fd = outbox.fd();
        let replaced = Borrowed::new(fd).peer_addr().and_then(|server| {
            let settings = SocketSettings::take_from(fd, Source::of(fd, &server));
            reconnect::replace_socket(fd, &settings.connect(&server, deadline.instant())?)
        });
        match replaced {
            Ok(()) => {
                self.inherited = false;
                self.follow_socket();
                if let Some(batch) = batch {
                    outbox.restore_batch(batch);
                }
            }
            Err(error) => {
                let cause =
                    format!("under TLS a forked child needs a connection of its own: {error}");
                self.session
                    .fail(&mut self.link, RpcError::io(RPC_CANTSEND, &error).because(cause));
            }
        }
        self.event(|_, _| ());
    }
}

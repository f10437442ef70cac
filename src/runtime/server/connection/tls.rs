//! A server's side of TLS: answering the probe, refusing plain calls, and sealing its children's replies.

use super::{Connection, State};
use crate::fabric::{Link, sealed};
use crate::message::Message;
use crate::proto::server::{ServerSession, Status};
use crate::proto::{LinkSlot, Record};
use crate::runtime::server::{Endpoint, plain_calls};
use crate::runtime::stream::{Inbox, Outbox, STALL};
use crate::sys::{self, Descriptor};
use crate::tls::{LinkSecrets, Policy, Session};
use crate::wire::Malformed;
use crate::wire::control::LinkId;
use crate::wire::rpc::Xid;
use crate::wire::starttls::{self, AUTH_BADCRED, AUTH_REJECTEDCRED, AUTH_TOOWEAK, Request};
use crate::wire::upgrade::{Offer, Question};
use crate::{budget, log};
use rustix::event::epoll::EventFlags;
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socketpair};
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How often children's replies are tried again while the client is behind with earlier ones.
const RELAY_RETRY: Duration = Duration::from_millis(2);
/// How often the thread that relays looks whether it is still needed.
const HANDLER_INTERVAL: Duration = Duration::from_millis(20);

/// Stands between the stream and its session, on a connection that may have TLS.
pub(super) struct Gate {
    policy: Arc<Policy>,
    is_secure: bool,
    /// A probe that has yet to be answered.
    probe: Option<Xid>,
    has_refused: bool,
    /// Those of the latest offer.
    secrets: Option<(LinkId, LinkSecrets)>,
    /// For the replies of forked children.
    relayed: Option<Inbox>,
}

/// A child cannot use the session, so it writes its replies here, for its parent to seal.
pub(super) struct Relay {
    parent: Descriptor,
    child: Descriptor,
    has_thread: AtomicBool,
}

impl Gate {
    pub fn new(policy: Arc<Policy>) -> Box<Self> {
        Self {
            policy,
            is_secure: false,
            probe: None,
            has_refused: false,
            secrets: None,
            relayed: None,
        }
        .into()
    }

    #[inline(never)]
    pub fn take_record(
        &mut self,
        session: &mut ServerSession,
        link: &mut LinkSlot,
        record: Message,
    ) {
        let must_refuse = self.policy.is_required() && !self.is_secure;
        let (header, request) = match starttls::read_call(record.copy_into(0, &mut [0; 40])) {
            _ if self.probe.is_some() => {
                return session
                    .fail(link, &Malformed("it sends calls behind its TLS probe").into());
            }
            Ok(read) => read,
            Err(why) if must_refuse => return session.fail(link, &why.into()),
            Err(_) => return session.take_record(link, record),
        };
        let why = match request {
            Request::Probe if !self.is_secure => return self.probe = Some(header.xid),
            Request::Probe | Request::Misuse => AUTH_BADCRED,
            Request::Ordinary if must_refuse && !plain_calls::is_exempt(header.procedure) => {
                AUTH_TOOWEAK
            }
            Request::Ordinary => return session.take_record(link, record),
        };
        if why == AUTH_TOOWEAK && !std::mem::replace(&mut self.has_refused, true) {
            log::error!("refused a client's plain calls, as TLS is required");
        }
        session.send(Record::control(starttls::denial(header.xid, why)));
    }
}

/// The session of a connection, once its client has asked for one.
pub fn session(endpoint: &Endpoint) -> Option<&Arc<Session>> {
    super::is_one(endpoint).then(|| Connection::of(endpoint).tls.get())?
}

/// False if the connection has been used already.
pub fn set_policy(endpoint: &Endpoint, policy: Option<Arc<Policy>>) -> bool {
    let (connection, state) =
        (Connection::of(endpoint), &mut *Connection::of(endpoint).state.lock());
    let is_new = connection.outbox.is_some()
        && connection.tls.get().is_none()
        && state.session.started() == 0
        && state.session.ready().is_empty()
        && !state.session.has_offered_a_link();
    if is_new {
        state.gate = policy.map(Gate::new);
    }
    is_new
}

impl Connection {
    /// Must follow each read of a stream that has a gate.
    #[inline(never)]
    pub(super) fn answer_probe(&self, endpoint: &Arc<Endpoint>, state: &mut State) {
        let Some((xid, policy)) =
            state.gate.as_mut().and_then(|it| Some((it.probe.take()?, it.policy.clone())))
        else {
            return;
        };
        // No call that came in the clear may pass for one of the session's.
        let is_quiet = state.session.is_idle(&state.link)
            && !state.session.has_offered_a_link()
            && !endpoint.has_deferred();
        if !is_quiet || state.inbox.is_in_record() {
            return state.session.send(Record::control(starttls::denial(xid, AUTH_REJECTEDCRED)));
        }
        self.perform(endpoint, state);
        let started = Session::server(policy).and_then(|session| {
            let outbox = self.outbox.as_ref().ok_or(io::ErrorKind::NotConnected)?;
            outbox.disable_nagle();
            outbox.send(
                starttls::consent(xid).bytes(),
                &Message::default(),
                crate::proto::Pace::Now,
            )?;
            let is_set = outbox.set_tls(Some(session.clone()));
            if is_set {
                Ok(session)
            } else {
                Err(io::Error::other("it does not read the answer to its TLS probe"))
            }
        });
        match (started, &mut state.gate) {
            (Ok(session), Some(gate)) => {
                (gate.is_secure, state.row) = (true, Default::default());
                state.inbox.tls = Some(self.tls.get_or_init(|| session).clone());
            }
            (started, _) => state
                .session
                .fail(&mut state.link, &started.err().unwrap_or(io::ErrorKind::Other.into())),
        }
    }

    /// Must come before an `offer` is sent.
    pub(super) fn derive_secrets(
        &self,
        state: &mut State,
        question: &Question,
        offer: &Offer,
    ) -> io::Result<()> {
        if let Some((session, gate)) = self.tls.get().zip(state.gate.as_mut()) {
            let nonce = question
                .nonce
                .ok_or(Malformed("the client has sent no random bytes for its keys"))?;
            gate.secrets =
                Some((offer.link, session.link_secrets(&offer.exporter_context(nonce))?));
        }
        Ok(())
    }

    /// The new link `id`, sealed if the stream has TLS and it leaves the host.
    pub(super) fn seal(
        &self,
        state: &mut State,
        link: Box<dyn Link>,
        id: LinkId,
    ) -> io::Result<Box<dyn Link>> {
        if self.tls.get().is_none() || link.memory().is_mapped() {
            return Ok(link);
        }
        let secrets =
            state.gate.as_mut().and_then(|gate| gate.secrets.take_if(|(its, _)| *its == id));
        let (_, secrets) =
            secrets.ok_or_else(|| io::Error::other("a later offer has replaced its keys"))?;
        Ok(sealed::seal(link, &secrets, sealed::Side::Server))
    }

    /// A handler is about to fork, maybe from a signal handler that has interrupted the lock's holder.
    pub(super) fn open_relay(&self, endpoint: &Arc<Endpoint>) {
        let Some(mut state) = self.tls.get().and_then(|_| self.state.try_lock_briefly()) else {
            return;
        };
        let limit = crate::config::config().max_message;
        let Some(gate) = state.gate.as_mut().filter(|_| self.relay.get().is_none()) else { return };
        let open = || {
            let (parent, child) =
                socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            let relay = Relay {
                parent: Descriptor::new(parent)?,
                child: Descriptor::new(child)?,
                has_thread: false.into(),
            };
            endpoint.hold()?;
            endpoint.watch(relay.parent.number(), EventFlags::IN).map(|()| relay)
        };
        match open() {
            Ok(relay) => {
                (_, gate.relayed) = (self.relay.set(relay.into()), Some(Inbox::new(limit)))
            }
            Err(error) => log::error!("a forked child will not be able to reply: {error}"),
        }
    }

    /// The handler may wait for its child, on the only thread that serves. So another relays until it returns.
    pub(super) fn relay_during_handler(&self, endpoint: &Arc<Endpoint>) {
        let is_own = self.tls.get().is_some_and(|tls| !tls.is_inherited());
        let Some(relay) =
            self.relay.get().filter(|it| is_own && !it.has_thread.swap(true, Relaxed))
        else {
            return;
        };
        let (endpoint, fd) = (endpoint.clone(), relay.parent.number());
        let run = move || {
            let connection = Self::of(&endpoint);
            loop {
                let _ = sys::wait_for(fd, libc::POLLIN, Some(Instant::now() + HANDLER_INTERVAL));
                let mut state = connection.state.lock();
                if state.session.running() == 0 || state.session.status() == Status::Closed {
                    return connection
                        .relay
                        .get()
                        .into_iter()
                        .for_each(|it| it.has_thread.store(false, Relaxed));
                }
                connection.relay_replies(&endpoint, &mut state);
                drop(state);
                let flushed =
                    connection.outbox.as_ref().map_or(Ok(()), |outbox| outbox.flush_all(STALL));
                connection.note_written(&endpoint, &mut connection.state.lock(), flushed);
            }
        };
        if sys::thread::spawn("rdmarpc-relay", run).is_err() {
            relay.has_thread.store(false, Relaxed);
        }
    }

    /// Where a forked child writes its reply.
    pub(super) fn outbox_for_child(&self, socket: RawFd) -> Option<Outbox> {
        let relay = self.relay.get().filter(|relay| relay.child.is_intact());
        let fd = if self.tls.get().is_some() {
            relay.map(|relay| relay.child.number())
        } else {
            Some(socket)
        };
        if fd.is_none() {
            log::error!(
                "under TLS, only a child that its call's handler has made with fork can reply"
            );
        }
        fd.map(Outbox::for_child)
    }

    pub(super) fn is_relay(&self, fd: RawFd) -> bool {
        self.relay.get().is_some_and(|relay| relay.parent.number() == fd)
    }

    /// Sends the replies that children have written; false if there were none.
    pub(super) fn relay_replies(&self, endpoint: &Arc<Endpoint>, state: &mut State) -> bool {
        let State { gate, session, link, .. } = state;
        let inbox = gate.as_mut().and_then(|gate| gate.relayed.as_mut());
        let Some((inbox, relay)) = inbox.zip(self.relay.get().filter(|it| it.parent.is_intact()))
        else {
            self.refuse_relayed(endpoint);
            return false;
        };
        let fd = relay.parent.number();
        if session.unsent() > budget::share(budget::Term::Lasting)
            && endpoint.after(RELAY_RETRY, Self::resume_relay).is_ok()
        {
            endpoint.unwatch(fd);
            return false;
        }
        let read = inbox.read(fd, |reply| session.send(Record::of(reply)));
        let has_read = read.map_err(|error| session.fail(link, &error)).unwrap_or(false);
        self.perform(endpoint, state);
        has_read
    }

    fn resume_relay(endpoint: &Arc<Endpoint>) {
        if let Some(relay) = Self::of(endpoint).relay.get().filter(|_| !endpoint.is_closed()) {
            let _ = endpoint.watch(relay.parent.number(), EventFlags::IN);
        }
    }

    /// For a connection that is closed, whose unanswered calls may keep it in memory for long. The lock
    /// keeps the relay's thread from reading meanwhile.
    pub(super) fn close_relay(&self, endpoint: &Endpoint, _locked: &mut State) {
        self.refuse_relayed(endpoint);
        if let Some(relay) = self.relay.get() {
            relay.parent.close();
            relay.child.close();
        }
    }

    /// A child's later reply then fails.
    fn refuse_relayed(&self, endpoint: &Endpoint) {
        if let Some(relay) =
            self.relay.get().filter(|_| self.tls.get().is_some_and(|tls| !tls.is_inherited()))
        {
            endpoint.unwatch(relay.parent.number());
            let _ = relay.parent.get().map(|parent| shutdown(&*parent, Shutdown::Both));
        }
    }
}

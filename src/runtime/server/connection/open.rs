//! Making the endpoint of a connection.

use super::tls::Gate;
use super::{Connection, Flushing, State};
use crate::config::{Transport, config};
use crate::fabric::verbs;
use crate::proto::rpcrdma::Terms;
use crate::proto::server::ServerSession;
use crate::proto::{Ends, LinkSlot};
use crate::rpcbind::socket::Kind;
use crate::runtime::server::groups::{self, Accepted};
use crate::runtime::server::{
    Concurrency, Description, Endpoint, MAX_RECORD, More, NewService, limits, workers,
};
use crate::runtime::stream::{Inbox, Outbox};
use crate::sys::socket::Borrowed;
use crate::sys::sync::ProcessMutex;
use crate::sys::{PerProcess, fresh_number};
use crate::tls::Policy;
use crate::wire::control::ControlCall;
use crate::wire::private_data::PrivateData;
use socket2::{Domain, Socket, Type};
use std::io;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

impl State {
    pub(super) fn new(mut session: ServerSession, link: LinkSlot, reading: bool) -> Self {
        static LINK_BASE: PerProcess<u32> = PerProcess::new();
        session.link_base = *LINK_BASE.get_or(fresh_number);
        let (admission, offer, rsocket, closing, logged, row) = Default::default();
        let inbox = Inbox::within_budget(
            ControlCall::MAX_LEN.max(session.max_call() + ControlCall::RESEND_LEN),
        );
        let flushing = Flushing::No;
        Self {
            session,
            link,
            inbox,
            admission,
            reading,
            flushing,
            notices: Default::default(),
            awaits_memory: false,
            comparison: Default::default(),
            offer,
            rsocket,
            closing,
            logged,
            row,
            callers: Default::default(),
            kept_open: Default::default(),
            turn: Default::default(),
            quiet: Default::default(),
            was_drained: false,
            idle_since: None,
            counted: None,
            gate: None,
            longest_reply: u32::MAX,
            mode_changes: 0,
            steady_calls: (Concurrency::Alone, More::Likely),
        }
    }
}

impl Connection {
    pub(super) fn on_stream(description: &Description, max_call: usize, by: Transport) -> Self {
        Self {
            outbox: Some(
                Outbox::for_server(
                    description.fd,
                    || workers::count() > 0,
                    super::room::await_room,
                )
                .into(),
            ),
            ends: Ends::between(description.local, description.peer),
            stream_transport: by,
            tls: Default::default(),
            relay: Default::default(),
            state: ProcessMutex::new(State::new(ServerSession::new(max_call), None, true)),
        }
    }
}

/// Has `with` see the description of a connected socket.
pub(super) fn describe<T>(fd: RawFd, with: impl FnOnce(Description) -> T) -> io::Result<T> {
    let socket = Borrowed::new(fd);
    let ((kind, local), peer) = (Kind::of_socket(&socket)?, socket.peer_addr()?);
    let (netid, local, peer) = (kind.netid(), Some(&local), Some(&peer));
    Ok(with(Description { fd, netid, local, peer, ..Description::default() }))
}

/// What the settings ask of a transport at `address`. Local sockets are exempt. Fails if its files are bad.
pub fn usual_policy(address: &socket2::SockAddr) -> io::Result<Option<Arc<Policy>>> {
    let policy = Policy::usual().filter(|_| !address.is_unix());
    policy.map(|policy| policy.server().map(|_| policy)).transpose()
}

/// `svc_fd_create`
pub fn open_connection(fd: RawFd, service: NewService) -> io::Result<Arc<Endpoint>> {
    let policy = usual_policy(&Borrowed::new(fd).local_addr()?)?;
    let endpoint =
        describe(fd, |description| adopt_connection(&description, None, policy, service))?;
    endpoint.register();
    Ok(endpoint)
}

/// The endpoint of a connected stream, not yet registered.
pub fn adopt_connection(
    description: &Description,
    max_call: Option<usize>,
    policy: Option<Arc<Policy>>,
    service: NewService,
) -> Arc<Endpoint> {
    let max_call = max_call.unwrap_or(usize::MAX).min(config().max_message);
    let connection = Connection::on_stream(description, max_call, Transport::Tcp);
    connection.state.lock().gate = policy.map(Gate::new);
    counted(description, connection, service)
}

/// The endpoint of a connection that the server's limits apply to.
fn counted(
    description: &Description,
    connection: Connection,
    service: NewService,
) -> Arc<Endpoint> {
    connection.state.lock().counted = Some(limits::Counted::new());
    let endpoint = Endpoint::new(description, connection, service);
    limits::watch_if_wanted(&endpoint);
    endpoint
}

/// Accepts a standard client.
pub fn accept_standard(
    request: verbs::ConnectRequest,
    service: NewService,
) -> io::Result<Arc<Endpoint>> {
    crate::tls::admit_standard_rdma()?;
    limits::admit().map_err(io::Error::other).and_then(|()| crate::sys::check_heap())?;
    let (peer, local) = (request.peer(), request.local());
    let mut terms = Terms::standard(PrivateData::read(request.private_data()));
    if let Ok(limit @ 1..) = usize::try_from(MAX_RECORD.load(Relaxed)) {
        terms.max_message = terms.max_message.min(limit);
    }
    // Programs ask `xp_fd` what kind of socket it is. It is never connected, so never read.
    let socket = Socket::new(Domain::for_address(peer), Type::STREAM, None)?;
    let Accepted { mut link, group } = groups::accept(request, verbs::Client::Standard)?;
    let session = ServerSession::standard(&mut *link, terms);
    let connection = Connection {
        outbox: None,
        ends: Ends { local: Some(local), peer: Some(peer) },
        stream_transport: Transport::Rdma,
        tls: Default::default(),
        relay: Default::default(),
        state: ProcessMutex::new(State { logged: true, ..State::new(session, Some(link), false) }),
    };
    let description = Description {
        fd: socket.into_raw_fd(),
        netid: Some(if peer.is_ipv4() { c"tcp" } else { c"tcp6" }),
        local: Some(&local.into()),
        peer: Some(&peer.into()),
        ..Description::default()
    };
    let endpoint = counted(&description, connection, service);
    endpoint.set_reading(false);
    endpoint.register();
    let connection = Connection::of(&endpoint);
    let mut state = connection.state.lock();
    connection.describe(&mut state, Transport::Rdma, format_args!("a standard client"));
    connection.watch_link(&endpoint, &mut state, group);
    drop(state);
    Ok(endpoint)
}

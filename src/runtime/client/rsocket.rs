//! `RDMARPC_TRANSPORT=rsocket`: a stream's records go over an rsocket, which its first call asks for.

use super::connection::Connection;
use super::{Calls, Channel, Encode, SharedConnection, Turn, upgrade};
use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use crate::config::{Transport, config};
use crate::direct::Protection;
use crate::fabric::rsocket::{self, Beside, Relay};
use crate::message::Message;
use crate::proto::client::{Call, ClientSession, Expect, Upgrade, why_unable};
use crate::proto::{LinkSlot, Pace};
use crate::runtime::stream::{Inbox, Outbox};
use crate::runtime::{KEEPALIVE_INTERVAL, ends_of};
use crate::sys::sync::Mutex;
use crate::sys::{self, Process};
use crate::wire::control::{ControlCall, Notice, UPGRADE_XID};
use crate::wire::rpc::Xid;
use crate::wire::upgrade::{Answer, Listener, Offer};
use crate::{log, stats};
use socket2::Socket;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

/// How long a call that has no timeout waits for the server's offer.
const OFFER_TIMEOUT: Duration = Duration::from_secs(25);
/// How long a closing handle waits for its last records to leave.
const LINGER: Duration = Duration::from_secs(2);

pub struct OverRsocket {
    // In the order of closing.
    stream: SharedConnection,
    _near: Socket,
    far_end: Closing,
}

struct FarEnd {
    far: Arc<Socket>,
    /// The program's TCP socket.
    fd: RawFd,
    connection: Weak<Connection>,
    relay: OnceLock<Result<(Mutex<Relay>, Process), RpcError>>,
    /// Where a thread has been started to make the relay, for a call that may not wait.
    in_background: OnceLock<Process>,
}

struct Closing(Arc<FarEnd>);

impl Drop for Closing {
    fn drop(&mut self) {
        let FarEnd { far, relay, in_background, .. } = &*self.0;
        // That thread must be done with the program's socket.
        if in_background.get().is_some_and(|process| process.is_current()) && relay.get().is_none()
        {
            let _ = far.shutdown(Shutdown::Both);
            relay.wait();
        }
        if let Some(Ok((relay, process))) = relay.get()
            && process.is_current()
        {
            // A child may hold the other end open.
            let _ = far.shutdown(Shutdown::Read);
            relay.lock().await_end(LINGER);
        }
    }
}

fn send(outbox: &Outbox, request: &ControlCall, xid: Xid) -> io::Result<()> {
    outbox.send(request.write(xid).bytes(), &Message::default(), Pace::Now)
}

impl OverRsocket {
    /// The arguments are those of [`SharedConnection::on_stream`].
    pub fn new(fd: RawFd, send_size: usize) -> io::Result<Self> {
        let (near, far) = rsocket::pair()?;
        let stream = SharedConnection::on_stream(near.as_raw_fd(), send_size)?;
        // No other server is sent its calls.
        stream.connection.waiters.lock().source.session.overlap.hear(Ok(false));
        let (connection, (relay, in_background)) =
            (Arc::downgrade(&stream.connection), Default::default());
        let far_end = Closing(FarEnd { far, fd, connection, relay, in_background }.into());
        Ok(Self { stream, _near: near, far_end })
    }
}

impl FarEnd {
    fn ask(&self, request: &ControlCall, deadline: Instant) -> io::Result<Answer> {
        send(&Outbox::new(self.fd), request, UPGRADE_XID)?;
        let (mut inbox, mut answer) = (Inbox::new(config().max_message), None);
        loop {
            // The second hangs up when the handle is destroyed.
            let mut fds =
                [sys::interest(self.fd, libc::POLLIN), sys::interest(self.far.as_raw_fd(), 0)];
            if sys::poll(&mut fds, Some(deadline))? == 0 || fds[1].revents != 0 {
                return Err(io::ErrorKind::TimedOut.into());
            }
            inbox.read(self.fd, |record| {
                answer = answer.take().or((record.xid() == Some(UPGRADE_XID)).then_some(record))
            })?;
            if let Some(answer) = &answer {
                return Answer::read(&answer.to_vec())
                    .map_err(|it| io::Error::other(why_unable(it)));
            }
        }
    }

    /// An rsocket has no fall-back, so it ends if the connection's path changes.
    fn beside(&self, offer: &Offer) -> io::Result<Beside> {
        let is_checked = upgrade::confirm_direct(self.fd, offer)?.is_some();
        let tcp = sys::socket::Borrowed::new(self.fd).try_clone()?;
        let (fd, mut due) = (tcp.as_raw_fd(), Instant::now() + KEEPALIVE_INTERVAL);
        let (outbox, earlier) = (Outbox::new(fd), Protection::of(fd));
        let on_traffic = Box::new(move || {
            let now = Instant::now();
            if due <= now {
                send(&outbox, &ControlCall::KeepAlive, Notice::XID)?;
                if is_checked && Protection::of(fd).differs_from(&earlier) {
                    return Err(io::Error::other("the connection's path has changed"));
                }
                due = now + KEEPALIVE_INTERVAL;
            }
            Ok(())
        });
        Ok(Beside { tcp, on_traffic })
    }

    fn connect(&self, timeout: Duration) -> io::Result<Relay> {
        let (ends, mut upgrade) = (ends_of(self.fd), Upgrade::new(None));
        (upgrade.ends, upgrade.waiver) = (ends, config().waiver);
        ends.allow(Transport::Rsocket, upgrade.waiver).map_err(io::Error::other)?;
        crate::fabric::verbs::check_host()?;
        let request = upgrade::request(self.fd, Transport::Rsocket, &mut upgrade, None);
        let answer = self.ask(&request, Instant::now() + timeout)?;
        let workers = answer.workers;
        let offer = upgrade.judge(Transport::Rsocket, answer).map_err(io::Error::other)?;
        let (Listener::Rsocket(port), Some(mut peer)) = (&offer.listener, ends.peer) else {
            unreachable!("the offer is of an rsocket, which is allowed only with an address");
        };
        peer.set_port(*port);
        let beside = self.beside(&offer)?;
        let relay = rsocket::connect(peer, offer.token, self.far.clone(), beside)?;
        stats::UPGRADES.add(1);
        self.tell_session(|session, _| {
            session.upgrade.ends = ends;
            session.overlap.hear(Ok(workers));
        });
        log::info!("client of {}: rsocket (RDMARPC_TRANSPORT=rsocket)", ends.peer_name());
        Ok(relay)
    }

    fn tell_session(&self, event: impl FnOnce(&mut ClientSession, &mut LinkSlot)) {
        if let Some(connection) = self.connection.upgrade() {
            let mut shared = connection.waiters.lock_now();
            shared.source.event(event);
            connection.waiters.publish(&mut shared);
        }
    }

    /// Makes the relay, unless that has been tried.
    fn establish(&self, timeout: Duration) {
        self.relay.get_or_init(|| match self.connect(timeout) {
            Ok(relay) => Ok((relay.into(), Process::current())),
            Err(error) => Err(self.fail(error)),
        });
    }

    /// Fails the calls that wait for the relay.
    fn fail(&self, error: io::Error) -> RpcError {
        let cause = format!("RDMARPC_TRANSPORT=rsocket, but no rsocket: {error}");
        let error = RpcError::with(RPC_CANTSEND, libc::EPROTONOSUPPORT).because(cause);
        self.tell_session(|session, link| session.fail(link, error.clone()));
        // That wakes a leader.
        let _ = self.far.shutdown(Shutdown::Both);
        error
    }

    /// Calls wait in the socket pair meanwhile.
    fn establish_in_background(self: &Arc<Self>) {
        if self.in_background.set(Process::current()).is_ok() {
            let this = self.clone();
            let establish = move || this.establish(OFFER_TIMEOUT);
            if let Err(error) = sys::thread::spawn("rdmarpc-connect", establish) {
                self.relay.get_or_init(|| Err(self.fail(error)));
            }
        }
    }
}

impl Channel for OverRsocket {
    fn start(&self, call: &Call, encode: Encode, marking: Option<Turn>) -> Result<(), RpcError> {
        let far_end = &self.far_end.0;
        let is_parents = || far_end.in_background.get().is_some_and(|it| !it.is_current());
        match call.expect {
            _ if far_end.relay.get().is_some() || is_parents() => {}
            _ if !call.is_patient() => far_end.establish_in_background(),
            Expect::Reply(timeout) => far_end.establish(timeout),
            _ => far_end.establish(OFFER_TIMEOUT),
        }
        match far_end.relay.get() {
            Some(Err(error)) => Err(error.clone()),
            _ => self.stream.start(call, encode, marking),
        }
    }

    fn calls(&self) -> &dyn Calls {
        self.stream.calls()
    }

    fn fd(&self) -> Option<RawFd> {
        Some(self.far_end.0.fd)
    }

    fn connection(&self) -> Option<&SharedConnection> {
        Some(&self.stream)
    }
}

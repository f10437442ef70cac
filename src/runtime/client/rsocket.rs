//! `RDMARPC_TRANSPORT=rsocket`: a stream's records go over an rsocket, which its first call asks for.

use super::{Calls, Channel, Encode, SharedConnection, upgrade};
use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use crate::config::{Transport, config};
use crate::direct::Protection;
use crate::fabric::rsocket::{self, Beside, Relay};
use crate::message::Message;
use crate::proto::Pace;
use crate::proto::client::{Call, Expect, Upgrade, why_unable};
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
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// How long a call that has no timeout waits for the server's offer.
const OFFER_TIMEOUT: Duration = Duration::from_secs(25);
/// How long a closing handle waits for its last records to leave.
const LINGER: Duration = Duration::from_secs(2);

pub struct OverRsocket {
    // In the order of closing.
    stream: SharedConnection,
    _near: Socket,
    far_end: FarEnd,
    /// The program's TCP socket.
    fd: RawFd,
}

struct FarEnd {
    far: Arc<Socket>,
    relay: OnceLock<Result<(Mutex<Relay>, Process), RpcError>>,
}

impl Drop for FarEnd {
    fn drop(&mut self) {
        if let Some(Ok((relay, process))) = self.relay.get()
            && process.is_current()
        {
            // A child may hold the other end open.
            let _ = self.far.shutdown(std::net::Shutdown::Read);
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
        Ok(Self { stream, _near: near, far_end: FarEnd { far, relay: OnceLock::new() }, fd })
    }

    fn ask(&self, request: &ControlCall, deadline: Instant) -> io::Result<Answer> {
        send(&Outbox::new(self.fd), request, UPGRADE_XID)?;
        let (mut inbox, mut answer) = (Inbox::new(config().max_message), None);
        loop {
            if !sys::wait_for(self.fd, libc::POLLIN, Some(deadline))? {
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

    fn connect(&self, expect: Expect) -> io::Result<Relay> {
        let (ends, mut upgrade) = (ends_of(self.fd), Upgrade::new(None));
        (upgrade.ends, upgrade.waiver) = (ends, config().waiver);
        ends.allow(Transport::Rsocket, upgrade.waiver).map_err(io::Error::other)?;
        crate::fabric::verbs::check_host()?;
        let timeout = if let Expect::Reply(timeout) = expect { timeout } else { OFFER_TIMEOUT };
        let request = upgrade::request(self.fd, Transport::Rsocket, &mut upgrade);
        let answer = self.ask(&request, Instant::now() + timeout)?;
        let workers = answer.workers;
        let offer = upgrade.judge(Transport::Rsocket, answer).map_err(io::Error::other)?;
        let (Listener::Rsocket(port), Some(mut peer)) = (&offer.listener, ends.peer) else {
            unreachable!("the offer is of an rsocket, which is allowed only with an address");
        };
        peer.set_port(*port);
        let beside = self.beside(&offer)?;
        let relay = rsocket::connect(peer, offer.token, self.far_end.far.clone(), beside)?;
        stats::UPGRADES.add(1);
        self.stream.set_relayed(ends, workers);
        log::info!("client of {}: rsocket (RDMARPC_TRANSPORT=rsocket)", ends.peer_name());
        Ok(relay)
    }
}

impl Channel for OverRsocket {
    fn start(&self, call: &Call, encode: Encode) -> Result<(), RpcError> {
        let relay = self.far_end.relay.get_or_init(|| {
            self.connect(call.expect).map(|relay| (relay.into(), Process::current())).map_err(
                |error| {
                    let cause = format!("RDMARPC_TRANSPORT=rsocket, but no rsocket: {error}");
                    RpcError::with(RPC_CANTSEND, libc::EPROTONOSUPPORT).because(cause)
                },
            )
        });
        relay.as_ref().map_err(RpcError::clone)?;
        self.stream.start(call, encode)
    }

    fn calls(&self) -> &dyn Calls {
        self.stream.calls()
    }

    fn fd(&self) -> Option<RawFd> {
        Some(self.fd)
    }

    fn connection(&self) -> Option<&SharedConnection> {
        Some(&self.stream)
    }
}

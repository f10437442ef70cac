//! Asking for a link and taking the offer up, as far as this host finds the connection direct.

use crate::config::{Transport, Waiver, config};
use crate::direct::{Egress, peer_socket};
use crate::fabric::{shm, verbs};
use crate::proto::Ends;
use crate::proto::client::Upgrade;
use crate::sys::limits::{self, Descriptors};
use crate::wire::control::{ControlCall, Token};
use crate::wire::upgrade::{Listener, Offer, Question};
use std::io;
use std::os::fd::{AsFd, RawFd};

/// The request for `fabric` on the stream `fd`. The server hears of any doubt, so that it can give the
/// reason too, and so that the client's waiver alone is not enough.
pub fn request(
    fd: RawFd,
    fabric: Transport,
    upgrade: &mut Upgrade,
    nonce: Option<Token>,
) -> ControlCall {
    upgrade.doubt = Egress::of(fd).doubt().map(String::from);
    let (addresses, doubt) = (upgrade.ends.addresses(), upgrade.doubt.clone());
    let longest_reply = limits::most_to_gather().try_into().unwrap_or(u32::MAX);
    ControlCall::Upgrade(
        Question { fabric, addresses, waiver: upgrade.waiver, doubt, nonce, longest_reply }.into(),
    )
}

/// False if both ends waive every check.
pub fn is_checked(offer: &Offer) -> bool {
    config().waiver.min(offer.waiver) < Waiver::Any
}

/// Must come before an offer is taken up: a socket learns of a new IPsec policy only when it sends,
/// which it has now done. `None` if no check counts.
pub fn confirm_direct(fd: RawFd, offer: &Offer) -> io::Result<Option<Egress>> {
    match is_checked(offer).then(|| Egress::of(fd)) {
        Some(Egress::Indirect(cause)) => Err(io::Error::other(cause)),
        egress => Ok(egress),
    }
}

pub enum Connecting {
    Shm(shm::Connector),
    Verbs(verbs::Connector),
}

impl Connecting {
    /// `failed` is the path of the connection's last link over verbs.
    pub fn start(
        fd: RawFd,
        ends: Ends,
        offer: &Offer,
        failed: Option<verbs::Path>,
    ) -> io::Result<Self> {
        if config().transport.is_none() {
            Descriptors::FiveEighths.check()?;
        }
        let egress = confirm_direct(fd, offer)?;
        match (&offer.listener, ends.local.zip(ends.peer)) {
            (Listener::Shm(name, proof), _) => {
                let socket = match peer_socket::name(fd) {
                    Err(_) if egress.is_none() => None,
                    socket => Some(socket?),
                };
                let socket = socket.as_ref().map(AsFd::as_fd);
                shm::Connector::start(name, [offer.token, *proof], socket).map(Self::Shm)
            }
            (Listener::Rdma { proof, port, addresses }, Some((local, mut peer))) => {
                let mut peers = addresses.clone();
                if let Some(port) = port {
                    peer.set_port(*port);
                    peers.extend(Some(peer).filter(|peer| !peers.contains(peer)));
                }
                let stream = egress.map(|egress| verbs::Stream {
                    local: local.ip(),
                    peer: peer.ip(),
                    egress,
                });
                let secrets = verbs::Secrets { token: offer.token, proof: *proof };
                verbs::Connector::to_any(&peers, failed, Some(secrets), stream).map(Self::Verbs)
            }
            _ => unreachable!("only shared memory, and RDMA to an address, are asked for"),
        }
    }
}

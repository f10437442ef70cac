//! The two ends of a stream, and the fabrics that suit them.

use crate::config::Transport;
use socket2::SockAddr;
use std::net::SocketAddr;

/// Neither is known for a local socket.
#[derive(Clone, Copy, Default)]
pub struct Ends {
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}

impl Ends {
    pub fn between(local: Option<&SockAddr>, peer: Option<&SockAddr>) -> Self {
        let internet = |address: Option<&SockAddr>| {
            let mut address = address?.as_socket()?;
            address.set_ip(address.ip().to_canonical());
            Some(address)
        };
        Self { local: internet(local), peer: internet(peer) }
    }

    /// Whether the addresses, and the transport that the settings name, allow `fabric`; or why not.
    pub fn allow(&self, fabric: Transport, named: Option<Transport>) -> Result<(), String> {
        if let Some(named) = named.filter(|&named| named != fabric) {
            return Err(format!("RDMARPC_TRANSPORT={named}"));
        }
        match (fabric, self.local.zip(self.peer)) {
            (Transport::Shm, Some((local, peer)))
                if local.ip() != peer.ip() && !peer.ip().is_loopback() =>
            {
                Err("the peer is on another host".into())
            }
            (Transport::Rdma, None) => Err("a local socket has no RDMA address".into()),
            _ => Ok(()),
        }
    }

    /// The peer, for the log.
    pub fn peer_name(&self) -> String {
        self.peer.map_or_else(|| "a local socket".into(), |peer| peer.to_string())
    }
}

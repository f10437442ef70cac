//! The two ends of a stream, and the fabrics that suit them.

use crate::config::{Transport, Waiver};
use crate::sys::socket::internet_address;
use socket2::SockAddr;
use std::net::SocketAddr;

/// Neither is known for a local socket.
#[derive(Clone, Copy, Default)]
pub struct Ends {
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}

/// Fails if the settings name another transport than `fabric`.
pub fn check_named(fabric: Transport, named: Option<Transport>) -> Result<(), String> {
    match named {
        Some(named) if named != fabric => Err(format!("RDMARPC_TRANSPORT={named}")),
        _ => Ok(()),
    }
}

impl Ends {
    pub fn between(local: Option<&SockAddr>, peer: Option<&SockAddr>) -> Self {
        Self { local: local.and_then(internet_address), peer: peer.and_then(internet_address) }
    }

    /// The local address and the peer's, as another host could see them.
    pub fn addresses(&self) -> Option<[SocketAddr; 2]> {
        Some([self.local?, self.peer?].map(|end| SocketAddr::new(end.ip(), end.port())))
    }

    /// Whether the addresses allow `fabric`; or why not.
    pub fn allow(&self, fabric: Transport, waiver: Waiver) -> Result<(), String> {
        let ips = self.addresses().map(|ends| ends.map(|end| end.ip()));
        match (fabric, ips) {
            (Transport::Shm, Some([local, peer])) if local != peer && !peer.is_loopback() => {
                Err("the peer is on another host".into())
            }
            (Transport::Shm, _) => Ok(()),
            (_, None) => Err("a local socket has no RDMA address".into()),
            (_, Some(ips)) if waiver < Waiver::Any && ips.iter().any(|ip| ip.is_loopback()) => {
                Err("the connection is over loopback, as one into a tunnel is".into())
            }
            _ => Ok(()),
        }
    }

    /// The peer, for the log.
    pub fn peer_name(&self) -> String {
        self.peer.map_or_else(|| "a local socket".into(), |peer| peer.to_string())
    }
}

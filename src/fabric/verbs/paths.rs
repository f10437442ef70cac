//! This host's addresses, and the paths from them to a server's.

use super::port::Port;
use crate::config::config;
use crate::direct::{self, Egress};
use crate::sys::network::{InterfaceFlags, interface_addresses, routed_source};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

#[derive(Clone)]
pub struct OwnAddress {
    pub interface: String,
    /// With port zero.
    pub address: SocketAddr,
    mask: IpAddr,
}

/// Its family, and whether it is for loopback or for one link.
fn scope(ip: IpAddr) -> (bool, bool, bool) {
    match ip {
        IpAddr::V4(ip) => (true, ip.is_loopback(), false),
        IpAddr::V6(ip) => (false, ip.is_loopback(), ip.is_unicast_link_local()),
    }
}

impl OwnAddress {
    /// Whether it means the same to another host.
    pub fn is_global(&self) -> bool {
        matches!(scope(self.address.ip()), (_, false, false))
    }

    fn shares_subnet(&self, peer: IpAddr) -> bool {
        match (self.address.ip(), self.mask, peer) {
            (IpAddr::V4(own), IpAddr::V4(mask), IpAddr::V4(peer)) => own & mask == peer & mask,
            (IpAddr::V6(own), IpAddr::V6(mask), IpAddr::V6(peer)) => own & mask == peer & mask,
            _ => false,
        }
    }
}

/// The addresses of the interfaces that are running, and that `RDMARPC_INTERFACES` allows.
pub fn own_addresses() -> io::Result<Vec<OwnAddress>> {
    let running = interface_addresses()?.filter(|own| own.flags.contains(InterfaceFlags::RUNNING));
    let mut addresses: Vec<_> = running
        .filter_map(|own| {
            let interface = own.label.split(':').next()?.into();
            Some(OwnAddress { interface, address: own.address, mask: own.mask })
        })
        .collect();
    let allowed = &config().interfaces;
    addresses.retain(|own| allowed.is_empty() || allowed.contains(&own.interface));
    Ok(addresses)
}

/// Fails if `RDMARPC_INTERFACES` leaves out the interface that has this address.
pub fn check_interface(local: IpAddr) -> io::Result<()> {
    let (allowed, local) = (&config().interfaces, local.to_canonical());
    if allowed.is_empty() || own_addresses()?.iter().any(|own| own.address.ip() == local) {
        return Ok(());
    }
    Err(io::Error::other(format!("{local} is not on RDMARPC_INTERFACES={}", allowed.join(","))))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Path {
    /// `None` leaves it to the routing table.
    pub source: Option<SocketAddr>,
    pub peer: SocketAddr,
    /// It is not known to lead straight to the peer.
    pub is_routed: bool,
}

impl Path {
    fn shares_an_end_with(&self, other: &Self) -> bool {
        self.peer.ip() == other.peer.ip() || self.source.is_some() && self.source == other.source
    }
}

/// The TCP connection that a link is to stand in for.
pub struct Stream {
    pub local: IpAddr,
    pub peer: IpAddr,
    pub egress: Egress,
}

impl Stream {
    /// Fails unless `path` is the connection's own, or a plain one that may take its place.
    pub(super) fn check(&self, path: &Path) -> io::Result<()> {
        let source = path.source.map(|source| source.ip());
        if path.peer.ip() == self.peer && source.is_none_or(|source| source == self.local) {
            return Ok(());
        }
        self.egress.check_other_addresses()?;
        let Some(source) = source else { return direct::check_route(path.peer.ip()) };
        let own = own_addresses()?.into_iter().find(|own| own.address.ip() == source);
        direct::check_interface(&own.ok_or(ErrorKind::AddrNotAvailable)?.interface)
    }
}

/// The paths to any of `peers`, best first: those within a subnet, from the fastest ports and in the
/// order given, and then the routed ones. Those that share an end with a path that has `failed` come last.
pub fn paths_to(peers: &[SocketAddr], failed: Option<Path>) -> io::Result<Vec<Path>> {
    let is_limited = config().device.is_some() || !config().interfaces.is_empty();
    // A sandbox may refuse the netlink socket, and then the routing table has to do.
    let own =
        own_addresses().or_else(|error| if is_limited { Err(error) } else { Ok(Vec::new()) })?;
    let mut paths = choose(&own, peers, is_limited, |peer| routed_source(peer).ok(), Port::of);
    if let Some(failed) = failed {
        paths.sort_by_key(|path| {
            (path.shares_an_end_with(&failed), path.is_routed, *path == failed)
        });
    }
    Ok(paths)
}

fn choose(
    own: &[OwnAddress],
    peers: &[SocketAddr],
    is_limited: bool,
    routed_source: impl Fn(SocketAddr) -> Option<IpAddr>,
    port_of: impl Fn(&str) -> Port,
) -> Vec<Path> {
    let (mut paths, mut ports) = (Vec::new(), HashMap::new());
    let is_near = |own: &&OwnAddress| {
        own.is_global() && peers.iter().any(|peer| own.shares_subnet(peer.ip()))
    };
    let has_choice = own.iter().filter(is_near).count() > 1;
    let port_of = |name| if has_choice { port_of(name) } else { Port::default() };
    for (index, &peer) in peers.iter().enumerate() {
        let near = own.iter().filter(|own| own.is_global() && own.shares_subnet(peer.ip()));
        let mut near: Vec<_> = near.collect();
        near.sort_by_key(|own| own.address.ip() != peer.ip());
        near.dedup_by_key(|own| &own.interface);
        let near = near.into_iter().map(|own| {
            (*ports.entry(&own.interface).or_insert_with(|| port_of(&own.interface)), own)
        });
        let mut near: Vec<_> = near.collect();
        // Ports in one subnet pair off, so that a change of peer is a change at both ends.
        if near.first().is_some_and(|(_, own)| own.address.ip() != peer.ip()) {
            Port::order(&mut near, peers.iter().filter(|other| other.ip() < peer.ip()).count());
        }
        let path =
            |own: &OwnAddress, is_routed| Path { source: Some(own.address), peer, is_routed };
        // A path within this host goes by its peer's own port, however slow that is.
        let speed = near.first().map_or(0, |(first, _)| first.speed);
        paths.extend(near.iter().enumerate().map(|(rank, (port, own))| {
            ((Reverse(port.speed.min(speed)), rank), index, path(own, false))
        }));
        let last = (Reverse(0), usize::MAX);
        if !is_limited {
            paths.push((last, index, Path { source: None, peer, is_routed: true }));
            continue;
        }
        let routed = routed_source(peer);
        let mut far: Vec<_> =
            own.iter().filter(|own| scope(own.address.ip()) == scope(peer.ip())).collect();
        far.sort_by_key(|own| Some(own.address.ip()) != routed);
        paths.extend(far.iter().map(|own| (last, index, path(own, true))));
    }
    paths.sort_by_key(|&(rank, index, _)| (rank, index));
    paths.into_iter().map(|(.., path)| path).collect()
}

/// Why no path could even be tried.
pub fn none_to(peer: IpAddr) -> io::Error {
    let cause = match (&config().device, config().interfaces.join(",")) {
        (Some(name), _) => {
            format!("no RDMA device {name} (RDMARPC_DEVICE) has an address to reach {peer}")
        }
        (_, names) => format!("no RDMA route to {peer} from RDMARPC_INTERFACES={names}"),
    };
    io::Error::new(ErrorKind::NotFound, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last bytes of each path's source and peer.
    fn chosen(own: &[(&str, &str)], peers: &[&str], is_limited: bool) -> Vec<(Option<u8>, u8)> {
        let at = |ip: &str| SocketAddr::new(ip.parse().unwrap(), 0);
        let mask = [255, 255, 255, 0].into();
        let own: Vec<_> = own
            .iter()
            .map(|&(name, ip)| OwnAddress { interface: name.into(), address: at(ip), mask })
            .collect();
        let peers: Vec<_> = peers.iter().map(|ip| at(ip)).collect();
        let last =
            |at: SocketAddr| at.ip().to_string().rsplit('.').next().unwrap().parse().unwrap();
        let port_of = |name: &str| {
            let mut port = Port::default();
            port.speed = if name.starts_with("slow") { 25_000 } else { 200_000 };
            port
        };
        let paths = choose(&own, &peers, is_limited, |_| Some(own.last()?.address.ip()), port_of);
        paths.iter().map(|path| (path.source.map(last), last(path.peer))).collect()
    }

    #[test]
    fn a_shared_subnet_comes_before_any_route() {
        let own = [("lo", "127.0.0.1"), ("ib0", "10.0.0.2"), ("eth0", "10.9.0.3")];
        let peers = ["10.1.0.11", "10.0.0.12"];
        assert_eq!(chosen(&own, &peers, false), [(Some(2), 12), (None, 11), (None, 12)]);
        assert_eq!(chosen(&own, &peers[..1], true), [(Some(3), 11), (Some(2), 11)]);
    }

    #[test]
    fn a_slow_port_is_kept_for_last() {
        let own = [("slow0", "10.0.0.1"), ("ib0", "10.0.0.2"), ("slow1", "10.1.0.3")];
        let paths = chosen(&own, &["10.1.0.13", "10.0.0.11"], false);
        assert_eq!(paths[..3], [(Some(2), 11), (Some(3), 13), (Some(1), 11)]);
    }

    #[test]
    fn ports_in_one_subnet_pair_off() {
        let own = [("ib0", "10.0.0.1"), ("ib1", "10.0.0.2")];
        let paths = chosen(&own, &["10.0.0.12", "10.0.0.11"], false);
        assert_eq!(paths[..4], [(Some(2), 12), (Some(1), 11), (Some(1), 12), (Some(2), 11)]);
    }
}

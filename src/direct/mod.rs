//! What this host can see of a connection's path. A link goes around whatever protects or filters the
//! connection, so it is allowed only where there is nothing of the kind. A check that cannot be made
//! counts as failed.

mod interface;
mod netlink;
pub mod peer_socket;
mod route;

use crate::config::config;
use crate::sys::socket::{Borrowed, internet_address, option};
use interface::{Interface, Which};
use netlink::Netlink;
use socket2::Socket;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

/// What becomes of the packets that a connection or an interface is given.
#[derive(Clone, Debug, PartialEq)]
pub enum Egress {
    /// They stay on this host, or leave it as they are.
    Plain,
    /// They go by this interface to another network namespace, which may encrypt them unseen.
    OtherNamespace(String),
    /// Something acts on them, or may. This says what.
    Indirect(String),
}

impl Egress {
    /// That of a connected stream.
    pub fn of(fd: RawFd) -> Self {
        inspect(&Borrowed::new(fd)).unwrap_or_else(|error| {
            Self::Indirect(format!("the connection's path cannot be checked: {error}"))
        })
    }

    pub fn doubt(&self) -> Option<&str> {
        if let Self::Indirect(cause) = self { Some(cause) } else { None }
    }

    /// Fails unless a link may use other addresses than those of this connection.
    pub fn check_other_addresses(&self) -> io::Result<()> {
        match self {
            Self::OtherNamespace(name) if config().interfaces.is_empty() => {
                Err(io::Error::other(format!(
                    "the connection leaves by {name} for a network namespace that may encrypt it: \
                     to use another network, name its interface in RDMARPC_INTERFACES"
                )))
            }
            _ => Ok(()),
        }
    }
}

/// The two signs of protection that take only a system call each.
#[derive(Clone, Copy)]
pub struct Protection {
    has_ulp: bool,
    mtu: Option<u32>,
}

impl Protection {
    pub fn of(fd: RawFd) -> Self {
        let socket = &Borrowed::new(fd);
        let has_ulp = upper_layer(socket).is_ok_and(|name| name.is_some());
        Self { has_ulp, mtu: path_mtu(socket).ok() }
    }

    /// A socket has no MTU from a change of routes until it next sends.
    pub fn differs_from(&self, earlier: &Self) -> bool {
        self.has_ulp != earlier.has_ulp
            || self.mtu.zip(earlier.mtu).is_some_and(|(now, then)| now != then)
    }
}

fn upper_layer(socket: &Socket) -> io::Result<Option<String>> {
    let name: [u8; 16] = option(socket, libc::IPPROTO_TCP, libc::TCP_ULP)?;
    Ok(Some(netlink::text(&name)).filter(|name| !name.is_empty()))
}

/// The first option also answers for an IPv6 socket.
fn path_mtu(socket: &Socket) -> io::Result<u32> {
    option(socket, libc::IPPROTO_IP, libc::IP_MTU).map(u32::from_ne_bytes)
}

fn inspect(socket: &Socket) -> io::Result<Egress> {
    let indirect = |cause: String| Ok(Egress::Indirect(cause));
    let ends = [socket.local_addr()?, socket.peer_addr()?].each_ref().map(internet_address);
    let [Some(local), Some(peer)] = ends else { return Ok(Egress::Plain) };
    if socket.protocol()? != Some(socket2::Protocol::TCP) {
        return indirect("the connection's protocol is not TCP".into());
    }
    match upper_layer(socket)?.as_deref() {
        Some("tls") => return indirect("the connection is under kernel TLS".into()),
        Some(name) => return indirect(format!("the connection is under the kernel's {name}")),
        None if local.ip() == peer.ip() || peer.ip().is_loopback() => return Ok(Egress::Plain),
        None => {}
    }
    let netlink = Netlink::beside(socket, None)?;
    let Some(index) = route::of_connection(&netlink, socket, local, peer)? else {
        return Ok(Egress::Plain);
    };
    let interface = Interface::find(&netlink, Which::Index(index))?;
    let (mtu, full) = (path_mtu(socket)?, interface.mtu.min(u16::MAX.into()));
    match interface.egress(&netlink)? {
        Egress::Indirect(cause) => indirect(format!("the connection leaves by {cause}")),
        // Without privileges, the room that IPsec takes for its headers is all that shows of it.
        _ if mtu != full => indirect(format!(
            "the connection may be under IPsec: its MTU is {mtu}, and that of {} is {full}",
            interface.name
        )),
        egress => Ok(egress),
    }
}

/// Fails unless a link may use this interface in place of its connection's.
pub fn check_interface(name: &str) -> io::Result<()> {
    let netlink = Netlink::open(None)?;
    check_alternative(&netlink, &Interface::find(&netlink, Which::Name(name))?)
}

/// The same for the interface of the route to `peer`.
pub fn check_route(peer: IpAddr) -> io::Result<()> {
    let netlink = Netlink::open(None)?;
    let no_route = |error| io::Error::other(format!("no RDMA route to {peer}: {error}"));
    match route::to(&netlink, SocketAddr::new(peer, 0)).map_err(no_route)? {
        Some(index) => {
            check_alternative(&netlink, &Interface::find(&netlink, Which::Index(index))?)
        }
        None => Ok(()),
    }
}

fn check_alternative(netlink: &Netlink, interface: &Interface) -> io::Result<()> {
    match interface.egress(netlink)? {
        Egress::OtherNamespace(_) if !config().interfaces.contains(&interface.name) => {
            Err(io::Error::other(format!(
                "{} leads to another network namespace: to use it, name it in RDMARPC_INTERFACES",
                interface.name
            )))
        }
        Egress::Indirect(cause) => Err(io::Error::other(format!("RDMA would leave by {cause}"))),
        _ => Ok(()),
    }
}

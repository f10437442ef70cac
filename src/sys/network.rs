//! This host's addresses, and which of them a route starts from.

use getifaddrs::InterfaceFilter;
pub use getifaddrs::InterfaceFlags;
use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};

pub struct InterfaceAddress {
    /// The interface's name, or an alias such as `ib0:1`.
    pub label: String,
    pub index: u32,
    pub flags: InterfaceFlags,
    /// With port zero, and with its scope if it is for one link.
    pub address: SocketAddr,
    pub mask: IpAddr,
    pub broadcast: Option<IpAddr>,
}

/// The IP addresses of all interfaces, in the kernel's order.
pub fn interface_addresses() -> io::Result<impl Iterator<Item = InterfaceAddress>> {
    Ok(InterfaceFilter::new().v4().v6().get()?.filter_map(|entry| {
        let (index, flags) = (entry.index.unwrap_or(0), entry.flags);
        let address = match entry.address.ip_addr()? {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, 0, 0, index).into()
            }
            ip => SocketAddr::new(ip, 0),
        };
        let mask = entry.address.netmask()?;
        let broadcast = entry.address.associated_address();
        let broadcast = broadcast.filter(|_| flags.contains(InterfaceFlags::BROADCAST));
        Some(InterfaceAddress { label: entry.name, index, flags, address, mask, broadcast })
    }))
}

/// The address that a connection to `peer` would come from. Nothing is sent.
pub fn routed_source(peer: SocketAddr) -> io::Result<IpAddr> {
    // Connecting a datagram socket only consults the routing table. Unlike netlink, that also works
    // in a sandbox.
    let any: IpAddr = if peer.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_route_to_loopback_starts_at_a_listed_address() {
        let source = routed_source(([127, 0, 0, 2], 9).into()).unwrap();
        let own = interface_addresses().unwrap().find(|own| own.address.ip() == source).unwrap();
        assert_eq!((own.label.as_str(), own.index), ("lo", 1));
        assert_eq!((own.mask, own.broadcast), ([255, 0, 0, 0].into(), None));
        assert!(own.flags.contains(InterfaceFlags::UP | InterfaceFlags::RUNNING));
    }
}

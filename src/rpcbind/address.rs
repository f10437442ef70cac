//! Universal addresses (RFC 5665 section 5.2.3), and host names.

use libc::{AF_INET, AF_INET6, AF_UNIX, c_int};
use socket2::SockAddr;
use std::ffi::{CStr, OsStr};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;

const PATH_OFFSET: usize = std::mem::offset_of!(libc::sockaddr_un, sun_path);

/// The size of a family's `struct sockaddr`.
pub fn size(family: c_int) -> Option<usize> {
    match family {
        AF_INET => Some(size_of::<libc::sockaddr_in>()),
        AF_INET6 => Some(size_of::<libc::sockaddr_in6>()),
        AF_UNIX => Some(size_of::<libc::sockaddr_un>()),
        _ => None,
    }
}

/// Reads `bytes` as a `struct sockaddr` of `family`, whatever family it claims: programs leave
/// that field unset.
pub fn to_universal(family: c_int, bytes: &[u8]) -> Option<Vec<u8>> {
    let bytes_of_family = || bytes.get(..size(family)?);
    let host = match family {
        AF_INET => IpAddr::from(<[u8; 4]>::try_from(&bytes_of_family()?[4..8]).ok()?).to_string(),
        AF_INET6 => ipv6_text(<[u8; 16]>::try_from(&bytes_of_family()?[8..24]).ok()?.into()),
        AF_UNIX => {
            let path = bytes.get(PATH_OFFSET..).filter(|path| !path.is_empty())?;
            return Some(path.iter().copied().take_while(|&byte| byte != 0).collect());
        }
        _ => return None,
    };
    Some(format!("{host}.{}.{}", bytes[2], bytes[3]).into())
}

/// As `inet_ntop` writes it, since universal addresses are compared as text.
fn ipv6_text(address: Ipv6Addr) -> String {
    match (address.segments(), address.to_ipv4()) {
        ([0, 0, 0, 0, 0, 0, 1..=u16::MAX, _], Some(embedded)) => format!("::{embedded}"),
        _ => address.to_string(),
    }
}

pub fn from_universal(family: c_int, universal: &[u8]) -> Option<SockAddr> {
    if family == AF_UNIX {
        let path = Some(universal).filter(|path| path.starts_with(b"/") && !path.contains(&0))?;
        let address = SockAddr::unix(OsStr::from_bytes(path)).ok()?;
        // The length leaves out the NUL, as `SUN_LEN` does.
        let bytes = crate::sys::socket::address_bytes(&address);
        return crate::sys::socket::address_from(&bytes[..PATH_OFFSET + path.len()]);
    }
    let mut parts = str::from_utf8(universal).ok()?.rsplitn(3, '.');
    let (low, high) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    let host = match family {
        AF_INET => IpAddr::V4(parts.next()?.parse().ok()?),
        AF_INET6 => IpAddr::V6(parts.next()?.parse().ok()?),
        _ => return None,
    };
    Some(SocketAddr::new(host, u16::from_be_bytes([high, low])).into())
}

/// A universal address has no IPv6 scope, so a scoped one takes that of the host that gave it.
pub fn with_scope(mut address: SocketAddr, source: SocketAddr) -> SocketAddr {
    const LINK_LOCAL: u16 = 0xfe80;
    const SITE_LOCAL: u16 = 0xfec0;
    if let (SocketAddr::V6(address), SocketAddr::V6(source)) = (&mut address, source) {
        let [prefix, other] = [address.ip(), source.ip()].map(|ip| ip.segments()[0] & 0xffc0);
        if prefix == other && matches!(prefix, LINK_LOCAL | SITE_LOCAL) {
            address.set_scope_id(source.scope_id());
        }
    }
    address
}

/// Where to reach a service that the rpcbind at `source` says is at `address`.
pub fn as_seen_from(address: SockAddr, source: &SockAddr) -> SockAddr {
    let (Some(mut address), Some(source)) = (address.as_socket(), source.as_socket()) else {
        return address;
    };
    if address.ip().is_unspecified() {
        address.set_ip(source.ip());
    }
    with_scope(address, source).into()
}

/// The addresses of `host` in one family, each with `port`; none if it is unknown.
pub fn resolve(host: &CStr, family: c_int, port: u16) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    // SAFETY: zeroed hints are valid, and the list is only read, until it is freed.
    unsafe {
        let hints = libc::addrinfo {
            ai_family: family,
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        let mut list = std::ptr::null_mut();
        if libc::getaddrinfo(host.as_ptr(), std::ptr::null(), &hints, &mut list) != 0 {
            return addresses;
        }
        for info in std::iter::successors(list.as_ref(), |info| info.ai_next.as_ref()) {
            addresses.extend(internet(info.ai_addr));
        }
        libc::freeaddrinfo(list);
    }
    addresses.iter_mut().for_each(|address| address.set_port(port));
    addresses
}

/// `address` must be null, or a whole `struct sockaddr` of the family that it claims.
pub unsafe fn internet(address: *const libc::sockaddr) -> Option<SocketAddr> {
    let family = c_int::from(address.as_ref()?.sa_family);
    let len = size(family).filter(|_| family != AF_UNIX)?;
    crate::sys::socket::address_from(std::slice::from_raw_parts(address.cast(), len))?.as_socket()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::socket::address_bytes;

    #[test]
    fn universal_addresses_round_trip() {
        for (family, text) in [
            (AF_INET, "192.0.2.7.8.1"),
            (AF_INET6, "2001:db8::1.255.0"),
            (AF_INET6, "::192.0.2.7.0.111"),
            (AF_UNIX, "/run/a.1.2"),
        ] {
            let address = from_universal(family, text.as_bytes()).unwrap();
            assert_eq!(to_universal(family, address_bytes(&address)).unwrap(), text.as_bytes());
        }
    }

    #[test]
    fn malformed_addresses_are_refused() {
        for text in
            ["", "192.0.2.7", "192.0.2.7.256.1", "192.0.2.7.8.x", "::1.8.1", "1.2.3.4.5.6.7"]
        {
            assert!(from_universal(AF_INET, text.as_bytes()).is_none(), "{text}");
        }
        assert!(from_universal(AF_UNIX, &[b'/'; 200]).is_none());
        assert!(to_universal(AF_INET6, &[0; 16]).is_none());
    }

    #[test]
    fn an_answer_is_completed_from_its_source() {
        for (answer, source, expected) in [
            ("0.0.0.0:7", "192.0.2.1:111", "192.0.2.1:7"),
            ("192.0.2.9:7", "192.0.2.1:111", "192.0.2.9:7"),
            ("[fe80::9]:7", "[fe80::1%3]:111", "[fe80::9%3]:7"),
            ("[2001:db8::9]:7", "[fe80::1%3]:111", "[2001:db8::9]:7"),
        ] {
            let [answer, source, expected] = [answer, source, expected]
                .map(|text| SockAddr::from(text.parse::<SocketAddr>().unwrap()));
            assert_eq!(as_seen_from(answer, &source), expected);
        }
    }
}

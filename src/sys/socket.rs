//! Sockets that the program owns, known to us by number.

use libc::c_int;
use socket2::{SockAddr, SockAddrStorage, Socket};
use std::io;
use std::mem::ManuallyDrop;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

/// A socket that is not closed when dropped. If the program has closed it, calls fail.
pub struct Borrowed(ManuallyDrop<Socket>);

impl Borrowed {
    pub fn new(fd: RawFd) -> Self {
        // `Socket` refuses negative numbers; the largest is just as surely not open.
        let fd = if fd < 0 { RawFd::MAX } else { fd };
        // SAFETY: the socket is never dropped, so ownership stays where it was.
        Self(ManuallyDrop::new(unsafe { Socket::from_raw_fd(fd) }))
    }
}

impl Deref for Borrowed {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.0
    }
}

/// The address in `bytes`, a `struct sockaddr` of any family.
pub fn address_from(bytes: &[u8]) -> Option<SockAddr> {
    let mut storage = SockAddrStorage::zeroed();
    if !(size_of::<libc::sa_family_t>()..=storage.size_of() as usize).contains(&bytes.len()) {
        return None;
    }
    // SAFETY: the bytes fit, and what follows them is zero.
    unsafe {
        let start = &raw mut *storage.view_as::<libc::sockaddr_storage>();
        start.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        Some(SockAddr::new(storage, bytes.len() as _))
    }
}

/// The `struct sockaddr` of `address`.
pub fn address_bytes(address: &SockAddr) -> &[u8] {
    // SAFETY: an address holds as many bytes as its length says.
    unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.len() as usize) }
}

/// An IPv4-mapped address becomes an IPv4 one. `None` for another family.
pub fn internet_address(address: &SockAddr) -> Option<SocketAddr> {
    let mut address = address.as_socket()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// The value of a socket option, followed by zeros if it is shorter.
pub fn option<const N: usize>(socket: &Socket, level: c_int, name: c_int) -> io::Result<[u8; N]> {
    let (mut value, mut len) = ([0; N], N as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    super::check(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut len)
    })?;
    Ok(value)
}

/// The index of the interface that a socket is bound to, as a link-local one is; or zero.
pub fn bound_interface(socket: &Socket) -> u32 {
    socket.device_index_v4().ok().flatten().map_or(0, u32::from)
}

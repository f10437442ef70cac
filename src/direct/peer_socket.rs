//! How a client on this host proves that it holds the other end of a server's socket.
//!
//! It must not hand over the socket, which the server could connect anew from the client's reserved
//! port. It gives a descriptor that only names the socket, and the kernel tells the server which
//! socket that has to be. See sock_diag(7).

use super::netlink::{self, Netlink, Question};
use crate::sys::socket::{Borrowed, bound_interface, internet_address, octets};
use rustix::fs::{self, Mode, OFlags};
use socket2::Socket;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ANY_STATE: [u8; 4] = [0xff; 4];
const NO_COOKIE: [u8; 8] = [0xff; 8];
const TCP_LISTEN: u8 = 10;
/// The offsets of `idiag_state` and `idiag_inode` in `struct inet_diag_msg`.
const STATE: usize = 1;
const INODE: usize = 68;
const UDIAG_SHOW_PEER: u32 = 4;
const UNIX_DIAG_PEER: u16 = 2;
const UNIX_DIAG_MSG: usize = 16;

/// Names a socket.
#[derive(Clone, Copy, PartialEq)]
pub struct Inode {
    device: u64,
    number: u64,
}

/// The client's proof.
pub fn name(fd: RawFd) -> io::Result<OwnedFd> {
    let path = format!("/proc/thread-self/fd/{fd}");
    fs::openat(fs::CWD, &path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(|error| {
        io::Error::other(format!("cannot show the server who holds the socket: {path}: {error}"))
    })
}

impl Inode {
    pub fn of(file: BorrowedFd) -> io::Result<Self> {
        let status = fs::fstat(file)?;
        Ok(Self { device: status.st_dev, number: status.st_ino })
    }

    /// That of the socket which `fd` is connected to.
    pub fn of_peer(fd: RawFd) -> io::Result<Self> {
        let socket = &*Borrowed::new(fd);
        let find = || {
            let own = Self::of(std::os::fd::AsFd::as_fd(socket))?;
            let netlink = Netlink::beside(socket, Some(rustix::net::netlink::SOCK_DIAG))?;
            let ends = [socket.local_addr()?, socket.peer_addr()?].each_ref().map(internet_address);
            let number = match ends {
                [Some(local), Some(peer)] => tcp_peer(&netlink, socket, local, peer)?,
                _ => unix_peer(&netlink, own.number as u32)?,
            };
            io::Result::Ok(Self { number: number.into(), ..own })
        };
        find().map_err(|error| {
            io::Error::other(format!("cannot learn who holds the socket's other end: {error}"))
        })
    }
}

fn tcp_peer(
    netlink: &Netlink,
    socket: &Socket,
    local: SocketAddr,
    peer: SocketAddr,
) -> io::Result<u32> {
    // A `struct inet_diag_req_v2`, as the peer sees the connection.
    let family = if peer.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut request = vec![family as u8, libc::IPPROTO_TCP as u8, 0, 0];
    request.extend(ANY_STATE);
    request.extend([peer, local].iter().flat_map(|end| end.port().to_be_bytes()));
    for end in [peer, local] {
        request.extend(octets(end.ip()).into_iter().chain([0; 12]).take(16));
    }
    request.extend(bound_interface(socket).to_ne_bytes());
    request.extend(NO_COOKIE);
    let answer = netlink.ask(SOCK_DIAG_BY_FAMILY, &Question(request))?;
    // Where there is no such connection, the kernel finds a listener on its port.
    if netlink::field(&answer, STATE)? == [TCP_LISTEN] {
        return Err(io::ErrorKind::NotFound.into());
    }
    netlink::field(&answer, INODE).map(u32::from_ne_bytes)
}

fn unix_peer(netlink: &Netlink, own: u32) -> io::Result<u32> {
    // A `struct unix_diag_req`.
    let mut request = vec![libc::AF_UNIX as u8, 0, 0, 0];
    request.extend([ANY_STATE, own.to_ne_bytes(), UDIAG_SHOW_PEER.to_ne_bytes()].as_flattened());
    request.extend(NO_COOKIE);
    let answer = netlink.ask(SOCK_DIAG_BY_FAMILY, &Question(request))?;
    let peer = answer.get(UNIX_DIAG_MSG..).and_then(|list| netlink::number(list, UNIX_DIAG_PEER));
    peer.ok_or_else(|| io::ErrorKind::NotFound.into())
}

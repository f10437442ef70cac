//! Whether a host answers TCP at a port, learnt without making a connection.
//!
//! siw connects in a call that waits, even for minutes, so it is asked only once the peer is known to
//! answer. But a connection that closes before siw has accepted it can crash the peer's kernel, and
//! this process may end at any moment. So the socket drops the answer to its SYN, and counts it. The
//! handshake never completes, and the listener hears of nothing.

use crate::sys::check;
use crate::sys::socket::option;
use libc::c_int;
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

/// Only packets with this hop limit are taken (RFC 5082). A socket filter would need privileges.
const MOST_HOPS: c_int = 255;

pub struct Reach(Socket);

impl Reach {
    pub fn start(peer: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(peer), Type::STREAM.nonblocking(), None)?;
        let options = match peer {
            // An ICMP error is judged by the packet that it quotes.
            SocketAddr::V4(_) => {
                &[(libc::IPPROTO_IP, libc::IP_MINTTL), (libc::IPPROTO_IP, libc::IP_TTL)][..]
            }
            SocketAddr::V6(_) => &[(libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT)],
        };
        for &(level, name) in options {
            let (value, len) = (std::ptr::from_ref(&MOST_HOPS).cast(), size_of::<c_int>() as _);
            // SAFETY: the value is as long as stated.
            check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) })?;
        }
        match socket.connect(&peer.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Self(socket)),
        }
    }

    /// A refusal counts as an answer.
    pub fn has_answer(&self) -> io::Result<bool> {
        if let Some(error) = self.0.take_error()? {
            return Err(error);
        }
        const DROPS: usize = libc::SK_MEMINFO_DROPS as usize * size_of::<u32>();
        let counts = option::<{ DROPS + 4 }>(&self.0, libc::SOL_SOCKET, libc::SO_MEMINFO)?;
        Ok(counts[DROPS..] != [0; 4] || self.is_connected())
    }

    /// Only to a neighbour that sends with the greatest hop limit, which is not Linux's default.
    pub fn is_connected(&self) -> bool {
        self.0.peer_addr().is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::TcpListener;
    use std::time::Duration;

    fn is_answered(peer: SocketAddr) -> bool {
        let reach = Reach::start(peer).unwrap();
        (0..5000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            reach.has_answer().unwrap()
        })
    }

    #[test]
    fn a_listener_answers_and_gets_no_connection() {
        for address in ["127.0.0.1:0", "[::1]:0"] {
            let listener = TcpListener::bind(address).unwrap();
            let peer = listener.local_addr().unwrap();
            listener.set_nonblocking(true).unwrap();
            assert!(is_answered(peer));
            assert_eq!(listener.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
        }
    }
}

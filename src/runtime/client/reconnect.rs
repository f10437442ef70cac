//! Making a new connection to a server. That blocks, so each attempt has a thread of its own.

use super::socket_settings::SocketSettings;
use super::target::{TIMEOUT, Target};
use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use crate::fabric::{Link, verbs};
use crate::proto::rpcrdma::Terms;
use crate::sys;
use socket2::{SockAddr, Socket};
use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Instant;

pub enum Connected {
    Stream(Socket),
    Standard(Box<dyn Link>, Terms),
}

/// Keeps an errno that the program can act on.
pub fn failure(error: io::Error) -> RpcError {
    let errno = error.raw_os_error().unwrap_or(match error.kind() {
        io::ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
        io::ErrorKind::TimedOut => libc::ETIMEDOUT,
        _ => libc::EHOSTUNREACH,
    });
    RpcError::with(RPC_CANTSEND, errno).because(format!("cannot reconnect: {error}"))
}

/// Makes a link to a standard RPC-over-RDMA server.
pub fn connect_standard(
    server: SocketAddr,
    deadline: Instant,
) -> io::Result<(Box<dyn Link>, Terms)> {
    let mut connector = verbs::Connector::start(server)?;
    loop {
        if let Some(verbs::Connected { link, private_data, .. }) = connector.advance()? {
            return Ok((link, Terms::standard(private_data)));
        }
        let mut fds: Vec<_> =
            connector.descriptors().map(|fd| sys::interest(fd, libc::POLLIN)).collect();
        let until = connector.timer().map_or(deadline, |timer| timer.instant().min(deadline));
        if sys::poll(&mut fds, Some(until))? == 0 && until == deadline {
            let cause = format!("{server} does not answer by RDMA");
            return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
        }
    }
}

/// Also tells where the server was found. A standard one needs no socket, and so no `settings`.
pub fn connect(
    target: &Target,
    settings: Option<&SocketSettings>,
) -> io::Result<(Connected, SockAddr)> {
    target.try_each(libc::SOCK_STREAM, |server| {
        let deadline = Instant::now() + TIMEOUT;
        if let Some(settings) = settings {
            return settings.connect(server, deadline).map(Connected::Stream);
        }
        let server = server.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        connect_standard(server, deadline).map(|(link, terms)| Connected::Standard(link, terms))
    })
}

/// Makes `fd` the new stream, with the flags that the program has given it.
pub fn replace_socket(fd: RawFd, new: &Socket) -> io::Result<()> {
    use rustix::io::{DupFlags, FdFlags};
    let old = sys::socket::Borrowed::new(fd);
    new.set_nonblocking(old.nonblocking()?)?;
    let closes = rustix::io::fcntl_getfd(&*old)?.contains(FdFlags::CLOEXEC);
    let flags = if closes { DupFlags::CLOEXEC } else { DupFlags::empty() };
    // SAFETY: the number is the handle's, and stays open.
    sys::check(unsafe { libc::dup3(std::os::fd::AsRawFd::as_raw_fd(new), fd, flags.bits() as _) })
        .map(drop)
}

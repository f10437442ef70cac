//! The Time Protocol (RFC 868), by which AUTH_DES set its clocks.

use crate::sys;
use socket2::{Domain, Socket, Type};
use std::io::{self, Read};
use std::net::SocketAddrV4;
use std::os::fd::AsRawFd;
use std::time::Instant;

pub const PORT: u16 = 37;
const SECONDS_FROM_1900_TO_1970: u32 = 2_208_988_800;

/// The server's time in seconds since 1970: by UDP if there is a deadline, and else by TCP.
pub fn ask(server: SocketAddrV4, deadline: Option<Instant>) -> io::Result<u32> {
    let kind = if deadline.is_some() { Type::DGRAM } else { Type::STREAM };
    let socket = Socket::new(Domain::IPV4, kind.nonblocking(), None)?;
    match socket.connect(&server.into()) {
        // The first read reports how that ends.
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {}
        result => result?,
    }
    let mut time = [0; 4];
    if kind == Type::DGRAM {
        socket.send(&time)?;
    }
    let mut filled = 0;
    while filled < time.len() {
        if !sys::wait_for(socket.as_raw_fd(), libc::POLLIN, deadline)? {
            return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
        }
        match (&socket).read(&mut time[filled..]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
            Ok(len) if len == 0 || kind == Type::DGRAM && len < time.len() => {
                return Err(io::Error::from_raw_os_error(libc::EIO));
            }
            Ok(len) => filled += len,
        }
    }
    // The count wraps in 2036; the difference is right until 2106.
    Ok(u32::from_be_bytes(time).wrapping_sub(SECONDS_FROM_1900_TO_1970))
}

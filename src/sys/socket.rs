//! Sockets that the program owns, known to us by number.

use socket2::{SockAddr, SockAddrStorage, Socket};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{FromRawFd, RawFd};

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

//! Reading and writing a program's stream without blocking, whatever its flags, and with no SIGPIPE.

use super::socket::Borrowed;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;

fn unless_blocked<T>(result: rustix::io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        result => Ok(Some(result?)),
    }
}

/// The bytes read, which are none at the end of the stream; `None` if there are none yet.
pub fn read(fd: RawFd, to: &mut [MaybeUninit<u8>]) -> io::Result<Option<&[u8]>> {
    unless_blocked(
        net::recv(&*Borrowed::new(fd), to, RecvFlags::DONTWAIT).map(|((filled, _), _)| &*filled),
    )
}

/// How many bytes were written, which may be none.
pub fn write(fd: RawFd, slices: &[IoSlice]) -> io::Result<usize> {
    let (stream, flags) = (Borrowed::new(fd), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    let sent = match &slices[..slices.len().min(libc::UIO_MAXIOV as usize)] {
        [only] => net::send(&*stream, only, flags),
        some => net::sendmsg(&*stream, some, &mut SendAncillaryBuffer::default(), flags),
    };
    Ok(unless_blocked(sent)?.unwrap_or(0))
}

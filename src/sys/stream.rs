//! Reading and writing a program's stream without blocking, whatever its flags, and with no SIGPIPE.

use super::View;
use super::socket::Borrowed;
use libc::c_long;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

/// The bytes read, which are none if none have come. The end of the stream is `ECONNRESET`.
#[inline(always)]
pub fn read(fd: RawFd, to: &mut [MaybeUninit<u8>]) -> io::Result<&[u8]> {
    let file = Borrowed::new(fd);
    let read = match net::recv(&*file, &mut *to, RecvFlags::DONTWAIT).map(|read| read.0.0.len()) {
        Err(errno) if errno != Errno::AGAIN => read_plainly(fd, to, errno),
        read => read,
    };
    match read {
        Err(Errno::AGAIN | Errno::INTR) => Ok(&[]),
        Ok(0) => Err(Errno::CONNRESET.into()),
        // SAFETY: the call has filled so many.
        read => Ok(unsafe { std::slice::from_raw_parts(to.as_ptr().cast(), read?) }),
    }
}

/// `recv` has failed with `errno`.
#[cold]
fn read_plainly(fd: RawFd, to: &mut [MaybeUninit<u8>], errno: Errno) -> Result<usize, Errno> {
    match needs_plain_calls(&errno.into()) {
        true if is_ready(fd, libc::POLLIN) => {
            rustix::io::read(&*Borrowed::new(fd), to).map(|read| read.0.len())
        }
        true => Err(Errno::AGAIN),
        false => Err(errno),
    }
}

/// libtirpc uses `read` and `write`, which may be all that a filter or the file allows.
fn needs_plain_calls(error: &io::Error) -> bool {
    super::is_refused(error) || error.raw_os_error() == Some(libc::ENOTSOCK)
}

fn is_ready(fd: RawFd, events: libc::c_short) -> bool {
    super::wait_for(fd, events, Some(Instant::now())).unwrap_or(false)
}

/// A file that is writable takes a page without blocking.
#[cold]
fn write_plainly(fd: RawFd, mut views: &[View]) -> io::Result<usize> {
    let (mut written, mut offset) = (0, 0);
    while let [first, rest @ ..] = views
        && is_ready(fd, libc::POLLOUT)
    {
        let piece = first.slice(offset..first.len().min(offset + libc::PIPE_BUF));
        // SAFETY: the kernel only reads the view.
        let write = || super::check(unsafe { libc::write(fd, piece.start().cast(), piece.len()) });
        let len = match super::thread::without_sigpipe(write) {
            Err(_) if written > 0 => break,
            len => len? as usize,
        };
        (written, offset) = (written + len, offset + len);
        if offset == first.len() {
            (views, offset) = (rest, 0);
        }
    }
    Ok(written)
}

/// How many bytes were written, which may be none.
pub fn write(fd: RawFd, views: &[View]) -> io::Result<usize> {
    let (number, flags) = (c_long::from(fd), c_long::from(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL));
    // SAFETY: the kernel only reads the views, which are `iovec`s. Unlike `send`, `syscall` is not
    // a point of cancellation.
    let sent = unsafe {
        if let [only] = views {
            libc::syscall(libc::SYS_sendto, number, only.start(), only.len(), flags, 0usize, 0usize)
        } else {
            let mut message: libc::msghdr = std::mem::zeroed();
            message.msg_iov = views.as_ptr().cast_mut().cast();
            message.msg_iovlen = views.len().min(libc::UIO_MAXIOV as usize) as _;
            libc::syscall(libc::SYS_sendmsg, number, &raw const message, flags)
        }
    };
    let sent = match super::check(sent) {
        Err(error) if needs_plain_calls(&error) => write_plainly(fd, views),
        sent => sent.map(|sent| sent as usize),
    };
    match sent {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => Ok(0),
        sent => sent,
    }
}

/// Whether a TCP socket holds bytes that it has not sent. Closing it would discard them, if the peer has
/// sent what has not been read.
pub fn has_unsent(fd: RawFd) -> bool {
    unsent(fd) > 0
}

/// How many. Zero for another kind of socket.
pub fn unsent(fd: RawFd) -> u32 {
    const UNSENT: usize = std::mem::offset_of!(libc::tcp_info, tcpi_notsent_bytes);
    super::socket::option::<{ UNSENT + 4 }>(&Borrowed::new(fd), libc::IPPROTO_TCP, libc::TCP_INFO)
        .map_or(0, |info| info.last_chunk().copied().map_or(0, u32::from_ne_bytes))
}

/// How many bytes the peer has ever acknowledged. Zero for another kind of socket.
pub fn acknowledged(fd: RawFd) -> u64 {
    const ACKED: usize = std::mem::offset_of!(libc::tcp_info, tcpi_bytes_acked);
    super::socket::option::<{ ACKED + 8 }>(&Borrowed::new(fd), libc::IPPROTO_TCP, libc::TCP_INFO)
        .map_or(0, |info| info.last_chunk().copied().map_or(0, u64::from_ne_bytes))
}

/// Waits until it has no unsent bytes.
pub fn await_sent(fd: RawFd, patience: Duration) {
    let deadline = Instant::now() + patience;
    while has_unsent(fd)
        && Instant::now() < deadline
        && super::wait_for(fd, 0, Some(Instant::now() + Duration::from_millis(1)))
            .is_ok_and(|it| !it)
    {}
}

/// Has an edge-triggered wait report a TCP socket again, if it has bytes to read. Linux looks for those
/// whenever this option is set, so it is given the value that it has.
pub fn signal_unread(fd: RawFd) {
    let (level, name) = (libc::SOL_SOCKET, libc::SO_RCVLOWAT);
    if let Ok(value) = super::socket::option::<4>(&Borrowed::new(fd), level, name) {
        // SAFETY: the kernel reads the four bytes.
        unsafe { libc::setsockopt(fd, level, name, value.as_ptr().cast(), 4) };
    }
}

pub fn is_readable(fd: RawFd) -> bool {
    is_ready(fd, libc::POLLIN)
}

/// Whether the peer has closed the stream, or it has failed.
pub fn has_ended(fd: RawFd) -> bool {
    is_ready(fd, libc::POLLRDHUP)
}

/// Takes the socket's record lock, which belongs to a process and ends with it. False if another
/// process has it; where locks cannot be had at all, nobody has it.
pub fn lock(fd: RawFd, wait: bool) -> bool {
    let operation =
        if wait { FlockOperation::LockExclusive } else { FlockOperation::NonBlockingLockExclusive };
    let locked = rustix::io::retry_on_intr(|| fcntl_lock(&*Borrowed::new(fd), operation));
    !matches!(locked, Err(Errno::AGAIN))
}

pub fn unlock(fd: RawFd) {
    let _ = fcntl_lock(&*Borrowed::new(fd), FlockOperation::NonBlockingUnlock);
}

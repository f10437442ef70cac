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

/// The bytes read, which are none at the end of the stream; `None` if there are none yet.
pub fn read(fd: RawFd, to: &mut [MaybeUninit<u8>]) -> io::Result<Option<&[u8]>> {
    match net::recv(&*Borrowed::new(fd), to, RecvFlags::DONTWAIT) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        received => Ok(Some(received?.0.0)),
    }
}

/// How many bytes were written, which may be none.
pub fn write(fd: RawFd, views: &[View]) -> io::Result<usize> {
    let (fd, flags) = (c_long::from(fd), c_long::from(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL));
    // SAFETY: the kernel only reads the views, which are `iovec`s. Unlike `send`, `syscall` is not
    // a point of cancellation.
    let sent = unsafe {
        if let [only] = views {
            libc::syscall(libc::SYS_sendto, fd, only.start(), only.len(), flags, 0usize, 0usize)
        } else {
            let mut message: libc::msghdr = std::mem::zeroed();
            message.msg_iov = views.as_ptr().cast_mut().cast();
            message.msg_iovlen = views.len().min(libc::UIO_MAXIOV as usize) as _;
            libc::syscall(libc::SYS_sendmsg, fd, &raw const message, flags)
        }
    };
    match super::check(sent) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => Ok(0),
        sent => Ok(sent? as usize),
    }
}

/// Whether the peer has closed the stream, or it has failed.
pub fn has_ended(fd: RawFd) -> bool {
    super::wait_for(fd, libc::POLLRDHUP, Some(std::time::Instant::now())).unwrap_or(false)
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

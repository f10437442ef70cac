//! Files that the program has open, known to us by number.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;

/// `pread`. `to` must have room for `len` bytes. Others may be writing there too.
pub unsafe fn read_at(fd: RawFd, to: *mut u8, len: usize, offset: u64) -> io::Result<usize> {
    loop {
        match super::check(libc::pread(fd, to.cast(), len, offset as libc::off_t)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            read => return read.map(|len| len as usize),
        }
    }
}

/// The length of a regular file. Not if that is zero, which those in `/proc` say whatever they hold.
pub fn stated_len(fd: RawFd) -> Option<u64> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: the structure is read only if the call has filled it.
    let status = unsafe {
        super::check(libc::fstat(fd, status.as_mut_ptr())).ok()?;
        status.assume_init()
    };
    let is_regular = status.st_mode & libc::S_IFMT == libc::S_IFREG;
    (is_regular && status.st_size > 0).then_some(status.st_size as u64)
}

/// Whether it was opened with `O_DIRECT`.
pub fn is_direct(fd: RawFd) -> bool {
    // SAFETY: the command takes no argument.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
    flags >= 0 && flags & libc::O_DIRECT != 0
}

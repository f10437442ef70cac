//! The library's own descriptors, which a program may close, and whose numbers it may then reuse.
//!
//! Each is marked by the signal of `F_SETSIG`, which does nothing without `O_ASYNC`, works on every
//! kind of file, and is here one that glibc keeps from programs. A table tells of the numbers that
//! the library itself has been given again.

use super::socket::Borrowed;
use super::{check, inherited_mutex};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const F_SETSIG: libc::c_int = 10;
const F_GETSIG: libc::c_int = 11;
const MARK: libc::c_int = 32;

inherited_mutex! {
    /// Whether the latest owner of each number has lost it.
    fn owners() -> BTreeMap<RawFd, Arc<AtomicBool>> = BTreeMap::new();
}

pub struct Descriptor {
    number: RawFd,
    is_lost: Arc<AtomicBool>,
    is_owned: bool,
}

impl Descriptor {
    pub fn new(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        let fd = fd.into();
        let mut watched = Self::watch(fd.as_raw_fd())?;
        (watched.number, watched.is_owned) = (fd.into_raw_fd(), true);
        Ok(watched)
    }

    /// For one that another library has just opened for us, and will close.
    pub fn watch(number: RawFd) -> io::Result<Self> {
        Self::mark(number)?;
        let is_lost = Arc::new(AtomicBool::new(false));
        let former = owners().insert(number, is_lost.clone());
        if let Some(is_lost) = former {
            is_lost.store(true, Relaxed);
        }
        Ok(Self { number, is_lost, is_owned: false })
    }

    fn mark(number: RawFd) -> io::Result<()> {
        // SAFETY: the call takes no address.
        check(unsafe { libc::fcntl(number, F_SETSIG, MARK) }).map(drop)
    }

    /// Fit to wait on, but not to read or write.
    #[inline]
    pub fn number(&self) -> RawFd {
        self.number
    }

    /// Takes a system call. Safe in a signal handler.
    pub fn is_intact(&self) -> bool {
        // SAFETY: the call takes no address.
        if !self.is_lost.load(Relaxed) && unsafe { libc::fcntl(self.number, F_GETSIG) } != MARK {
            self.is_lost.store(true, Relaxed);
        }
        !self.is_lost.load(Relaxed)
    }

    /// The file, if it is still ours.
    pub fn get(&self) -> io::Result<Borrowed> {
        self.is_intact().then(|| Borrowed::new(self.number)).ok_or_else(Self::lost)
    }

    pub fn lost() -> io::Error {
        let cause = "the program has closed a descriptor of the library's";
        io::Error::new(io::ErrorKind::ConnectionAborted, cause)
    }

    /// Becomes the file of `other`, under its own number.
    pub fn replace(&self, other: &impl AsRawFd) -> io::Result<()> {
        self.get()?;
        Self::mark(other.as_raw_fd())?;
        // SAFETY: the number is ours, and stays open.
        check(unsafe { libc::dup3(other.as_raw_fd(), self.number, libc::O_CLOEXEC) }).map(drop)
    }

    /// It counts as lost from now on.
    pub fn close(&self) {
        if self.is_owned && self.is_intact() && !self.is_lost.swap(true, Relaxed) {
            // SAFETY: the number is ours, and is closed once.
            unsafe { libc::close(self.number) };
        }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.close();
        let mut owners = owners();
        if owners.get(&self.number).is_some_and(|owner| Arc::ptr_eq(owner, &self.is_lost)) {
            owners.remove(&self.number);
        }
    }
}

//! Memory from `mmap`, and how much of it may be pinned.

use super::check;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const READ_WRITE: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;

pub struct Mapping {
    start: *mut u8,
    len: usize,
    /// The same for all views of one file.
    identity: u64,
    is_owned: bool,
}

// SAFETY: a mapping is only an address range; users of the bytes order their own accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn private(len: usize) -> io::Result<Self> {
        Self::new(len, READ_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
    }

    /// A view of a file, whose pages become this process's own as they are written.
    pub fn copy_on_write(file: BorrowedFd, len: usize) -> io::Result<Self> {
        Self::new(len, READ_WRITE, libc::MAP_PRIVATE | libc::MAP_NORESERVE, file.as_raw_fd())
    }

    /// Maps a large, sparse file. Neither `mlockall` nor a core dump will fill it in.
    pub fn shared(file: BorrowedFd, len: usize) -> io::Result<Self> {
        let mapping = Self::new(len, libc::PROT_NONE, libc::MAP_SHARED, file.as_raw_fd())?;
        let start = mapping.start.cast();
        // SAFETY: the range is the new mapping, which nothing uses yet.
        unsafe {
            check(libc::munlock(start, len))?;
            check(libc::madvise(start, len, libc::MADV_DONTDUMP))?;
            check(libc::mprotect(start, len, READ_WRITE))?;
        }
        Ok(mapping)
    }

    /// A range that the program keeps mapped while the result lives. Fails if it has a hole.
    pub unsafe fn of_program(start: *mut u8, len: usize) -> io::Result<Self> {
        let (offset, mut resident) = (start.addr() % super::page_size(), [0; 1024]);
        let (whole, step) = (offset + len, resident.len() * super::page_size());
        // Valgrind would take msync, which is simpler, for a use of the bytes.
        let checked = (0..whole).step_by(step).try_for_each(|at| {
            let piece = start.wrapping_sub(offset).wrapping_add(at).cast();
            check(libc::mincore(piece, step.min(whole - at), resident.as_mut_ptr())).map(drop)
        });
        match checked {
            Err(error) if !super::is_refused(&error) => Err(error),
            _ => Ok(Self { start, len, identity: u64::MAX, is_owned: false }),
        }
    }

    fn new(
        len: usize,
        access: libc::c_int,
        flags: libc::c_int,
        fd: libc::c_int,
    ) -> io::Result<Self> {
        // SAFETY: the kernel chooses an unused range.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, fd, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Ok(Self { start: start.cast(), len, identity: NEXT.fetch_add(1, Relaxed), is_owned: true })
    }

    /// Another view of a shared mapping's file, which must have `len` bytes. It needs no descriptor.
    pub fn view(&self, len: usize) -> io::Result<Self> {
        // SAFETY: with an old length of zero the call changes nothing, and chooses an unused range.
        let start = unsafe { libc::mremap(self.start.cast(), 0, len, libc::MREMAP_MAYMOVE) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start: start.cast(), len, identity: self.identity, is_owned: true })
    }

    pub fn is_programs(&self) -> bool {
        !self.is_owned
    }

    pub fn is_view_of(&self, other: &Self) -> bool {
        self.identity == other.identity
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Gives the pages of a shared mapping's range back to the kernel. They read as zeros after.
    pub fn discard(&self, offset: usize, len: usize) -> io::Result<()> {
        assert!(offset + len <= self.len);
        // SAFETY: the range is inside the mapping, and stays mapped.
        check(unsafe { libc::madvise(self.start.add(offset).cast(), len, libc::MADV_REMOVE) })?;
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: the range is ours, and everything that points into it holds this mapping.
            unsafe { libc::munmap(self.start.cast(), self.len) };
        }
    }
}

pub fn physical_memory() -> usize {
    if cfg!(miri) {
        return 1 << 30;
    }
    // SAFETY: the calls have no preconditions.
    let (pages, size) =
        unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    (pages as usize).saturating_mul(size as usize)
}

/// How many bytes the process may pin: `RLIMIT_MEMLOCK`, which `CAP_IPC_LOCK` lifts.
pub fn lockable_memory() -> usize {
    if cfg!(miri) {
        return usize::MAX;
    }
    match rustix::process::getrlimit(rustix::process::Resource::Memlock).current {
        Some(limit) if !super::capability::has_ipc_lock() => {
            usize::try_from(limit).unwrap_or(usize::MAX)
        }
        _ => usize::MAX,
    }
}

/// What devices have locked of this process, as the kernel counts it. Zero without `/proc`.
pub fn pinned_memory() -> usize {
    let status = std::fs::read("/proc/self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")?.strip_suffix("kB"));
    line.and_then(|kibibytes| kibibytes.trim().parse().ok()).unwrap_or(0usize) << 10
}

/// Asks for huge pages behind a block of `len` bytes from `malloc` that is about to be filled. glibc
/// maps a block of 32 MiB or more afresh each time, and the page faults then cost more than the data.
#[inline]
pub unsafe fn prefer_huge_pages(block: *mut u8, len: usize) {
    if len >= 32 << 20 && !cfg!(miri) {
        // All of its pages, with glibc's padding, or `realloc` could not move the mapping in one piece.
        let offset = block.addr() % super::page_size();
        let len = offset + ((len + 7) & !15) + 8;
        libc::madvise(block.wrapping_sub(offset).cast(), len, libc::MADV_HUGEPAGE);
    }
}

//! The memory that this process publishes: a memfd, which others can open only through
//! `/proc/PID/fd`, and so only if they are its owner or root.
//!
//! The library writes there and relies on nothing that it holds. It keeps the descriptor for readers
//! alone, so a program may close it.

use super::layout::{self, WORDS, header};
use crate::sys::Mapping;
use rustix::fs::{self, MemfdFlags, Mode, SealFlags};
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, IntoRawFd, RawFd};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU64};

const BYTES: usize = WORDS * size_of::<u64>();
/// Out of the way of programs that expect the lowest numbers, yet in the kernel's smallest table.
const FIRST_DESCRIPTOR: RawFd = 63;

pub type StatsPage = [AtomicU64; WORDS];

static PAGE: AtomicPtr<StatsPage> = AtomicPtr::new(null_mut());
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
/// The device and the inode of the memfd.
static IDENTITY: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

#[inline]
pub fn get() -> Option<&'static StatsPage> {
    // SAFETY: a page's addresses stay mapped for good.
    unsafe { PAGE.load(Acquire).as_ref() }
}

/// Must come before `make`, and under no lock that a fork takes.
pub fn watch_forks() {
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the handler makes only system calls, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(disown)) };
    });
}

/// Leaves a child, which may go on to be another user, no way to its parent's page. The rows that
/// it has inherited write to private memory from now on.
extern "C" fn disown() {
    let page = PAGE.swap(null_mut(), AcqRel);
    if page.is_null() {
        return;
    }
    super::procedures::forget_last();
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let (fd, mut status) = (DESCRIPTOR.load(Relaxed), MaybeUninit::<libc::stat>::zeroed());
    // SAFETY: the range is the page's, and the descriptor is closed only if it is still ours.
    unsafe {
        libc::mmap(page.cast(), BYTES, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        libc::fstat(fd, status.as_mut_ptr());
        let libc::stat { st_dev, st_ino, .. } = status.assume_init();
        if [st_dev, st_ino] == IDENTITY.each_ref().map(|part| part.load(Relaxed)) {
            libc::close(fd);
        }
    }
}

/// Makes this process's page. Calls must not overlap.
pub fn make() -> io::Result<&'static StatsPage> {
    let file = fs::memfd_create(layout::NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    let file = rustix::io::fcntl_dupfd_cloexec(&file, FIRST_DESCRIPTOR).unwrap_or(file);
    // A file longer than the limit would raise SIGXFSZ.
    if crate::sys::limits::file_size() < BYTES as u64 {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    fs::ftruncate(&file, BYTES as u64)?;
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    // A reader that shortened the file would make our next store a SIGBUS.
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    let status = fs::fstat(&file)?;
    let start =
        ManuallyDrop::new(Mapping::shared(file.as_fd(), BYTES)?).start().cast::<StatsPage>();
    IDENTITY[0].store(status.st_dev, Relaxed);
    IDENTITY[1].store(status.st_ino, Relaxed);
    DESCRIPTOR.store(file.into_raw_fd(), Relaxed);
    PAGE.store(start, Release);

    let page = get().expect("just stored");
    let names: Vec<u8> =
        super::ALL.iter().flat_map(|(name, _)| name.to_bytes_with_nul()).copied().collect();
    write_bytes(&page[header::NAMES], &names);
    super::ALL.iter().for_each(|(_, counter)| counter.publish(page));
    page[header::STATS_OFF].store((!crate::config::config().stats).into(), Relaxed);
    page[header::PID].store(std::process::id().into(), Relaxed);
    page[header::MAGIC].store(layout::MAGIC, Release);
    Ok(page)
}

/// Writes as much as fits.
pub fn write_bytes(words: &[AtomicU64], bytes: &[u8]) {
    for (word, chunk) in words.iter().zip(bytes.chunks(size_of::<u64>())) {
        let mut padded = [0; size_of::<u64>()];
        padded[..chunk.len()].copy_from_slice(chunk);
        word.store(u64::from_ne_bytes(padded), Relaxed);
    }
}

//! How near the process is to its resource limits. What is left of them is the program's.

use super::{Time, page_size};
use std::io;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// The soft limit. One that cannot be read is taken to be none.
fn limit(resource: libc::__rlimit_resource_t) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is valid to write.
    unsafe { libc::getrlimit(resource, &mut limit) };
    Some(limit.rlim_cur).filter(|&limit| limit != libc::RLIM_INFINITY)
}

/// Growing a file past this raises SIGXFSZ.
pub fn file_size() -> u64 {
    limit(libc::RLIMIT_FSIZE).unwrap_or(u64::MAX)
}

/// `ulimit -v`
pub fn address_space() -> usize {
    limit(libc::RLIMIT_AS).map_or(usize::MAX, |limit| limit as usize)
}

/// The lowest memory limit of the process's control group and of those above it, which is `usize::MAX`
/// if they have none. `None` if the process cannot tell which group it is in.
pub fn cgroup_memory() -> Option<usize> {
    let groups = std::fs::read("/proc/self/cgroup").ok()?;
    Some(lowest_limit(&String::from_utf8_lossy(&groups), Path::new("/sys/fs/cgroup")))
}

/// A container may see its own group as the `root`, and none of the directories that lead there.
fn lowest_limit(groups: &str, root: &Path) -> usize {
    let files = groups.lines().flat_map(|line| {
        let mut fields = line.splitn(3, ':').skip(1);
        let (controllers, group) = (fields.next().unwrap_or("?"), fields.next().unwrap_or("/"));
        let (mount, names): (_, &[_]) = match controllers {
            "" => (root.into(), &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|it| it == "memory") => {
                (root.join(controllers), &["memory.limit_in_bytes"])
            }
            _ => (PathBuf::new(), &[]),
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups
            .map(move |group| mount.join(group))
            .flat_map(|at| names.iter().map(move |name| at.join(name)))
    });
    let limits = files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok());
    // Version 1 writes "none" as a number that is nearly 2^63.
    limits.filter(|&limit| limit < 1 << 62).min().unwrap_or(usize::MAX)
}

/// The fields of `statm` that `ulimit -v` and `ulimit -d` bound. The second also counts the stack.
const ALL_PAGES: usize = 0;
const DATA_PAGES: usize = 5;

/// In bytes.
fn used(field: usize) -> Option<usize> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    Some(sizes.split(' ').nth(field)?.parse::<usize>().ok()? * page_size())
}

/// What `ulimit -v` and `ulimit -d` leave. Without `/proc`, half is taken to be in use.
#[cold]
pub fn memory_left() -> usize {
    let left = |resource, field| match limit(resource).map(|limit| limit as usize) {
        Some(limit) => limit.saturating_sub(used(field).unwrap_or(limit / 2)),
        None => usize::MAX,
    };
    left(libc::RLIMIT_AS, ALL_PAGES).min(left(libc::RLIMIT_DATA, DATA_PAGES))
}

/// The most of one message that may be gathered in ordinary memory. The program may need the rest for its own
/// copy.
pub fn most_to_gather() -> usize {
    memory_left() / 16
}

/// Fails if mapping `len` more bytes would take the process past half of `ulimit -v`.
pub fn check_address_space(len: usize) -> io::Result<()> {
    let Some(limit) = limit(libc::RLIMIT_AS) else { return Ok(()) };
    if used(ALL_PAGES).is_some_and(|used| (used + len) as u64 <= limit / 2) {
        return Ok(());
    }
    let cause = format!("the process would use over half its {} MiB (ulimit -v)", limit >> 20);
    Err(io::Error::new(io::ErrorKind::OutOfMemory, cause))
}

/// How many calls pass between two checks of the descriptors. It follows their limit, so that a program
/// would have to open 16 in each call to get from three quarters to all unseen.
static SPACING: AtomicU32 = AtomicU32::new(0);
const MOST_SPACING: u32 = 64;
/// Checks are no closer than the first of these, and with any call at all, no further apart than the second.
const INTERVAL: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(250)];

/// When a stream of calls next checks the descriptors.
#[derive(Clone, Copy, Default)]
pub struct DescriptorChecks {
    earliest: Time,
    calls: u32,
}

impl DescriptorChecks {
    #[inline]
    pub fn note_call(&mut self) {
        self.note_calls(1);
    }

    #[inline]
    pub fn note_calls(&mut self, count: u32) {
        self.calls = self.calls.wrapping_add(count);
    }

    #[inline]
    pub fn is_due(&self, now: Time) -> bool {
        self.earliest <= now
            && (self.calls >= SPACING.load(Relaxed) || self.earliest + INTERVAL[1] <= now)
    }

    pub fn take_due(&mut self, now: Time) -> bool {
        let is_due = self.is_due(now);
        if is_due {
            *self = Self { earliest: now + INTERVAL[0], calls: 0 };
        }
        is_due
    }
}

/// From an even sample of the numbers below `limit`. It is not too low if they have no gaps.
#[cold]
fn estimate_open(limit: RawFd) -> Option<usize> {
    const SAMPLES: usize = 256;
    let step = (limit as usize).div_ceil(SAMPLES);
    let mut sample: Vec<_> = (0..limit).step_by(step).map(|fd| super::interest(fd, 0)).collect();
    // SAFETY: the list is valid to write, and the call does not wait.
    super::check(unsafe { libc::poll(sample.as_mut_ptr(), sample.len() as _, 0) }).ok()?;
    Some(sample.iter().filter(|fd| fd.revents != libc::POLLNVAL).count() * step)
}

/// How many of its descriptors the process uses.
#[derive(Clone, Copy)]
pub enum Descriptors {
    /// No link that needs any of its own is made.
    FiveEighths,
    /// Such links are given up.
    ThreeQuarters,
    /// No link is made.
    NearlyAll,
}

impl Descriptors {
    /// Whether it has come to so many. The kernel gives the lowest free number, so it has not
    /// unless the last few below the count are open.
    pub fn are_used(self) -> bool {
        let limit = limit(libc::RLIMIT_NOFILE).unwrap_or(u64::MAX).min(RawFd::MAX as u64) as RawFd;
        let count = match self {
            Self::FiveEighths => limit / 8 * 5,
            Self::ThreeQuarters => limit / 4 * 3,
            Self::NearlyAll => limit - 32,
        };
        SPACING.store((limit as u32 / 64).min(MOST_SPACING), Relaxed);
        // SAFETY: the call only asks.
        let is_open = |fd: &RawFd| unsafe { libc::fcntl(*fd, libc::F_GETFD) } >= 0;
        count < 4
            || (count - 4..count).filter(is_open).nth(1).is_some()
                && estimate_open(limit).is_none_or(|open| open >= (count - 2) as usize)
    }

    pub fn check(self) -> io::Result<()> {
        if self.are_used() { Err(Self::shortage()) } else { Ok(()) }
    }

    pub fn shortage() -> io::Error {
        io::Error::other("too many descriptors are in use (ulimit -n)")
    }
}

#[test]
fn the_lowest_limit_on_the_way_to_a_group_holds() {
    let root = std::env::temp_dir().join(format!("rdmarpc-cgroups-{}", std::process::id()));
    for (file, text) in [
        ("a/memory.max", "3000\n"),
        ("a/b:c/memory.max", "max\n"),
        ("a/d/memory.high", "2000\n"),
        ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ("memory/e/memory.limit_in_bytes", "1000\n"),
    ] {
        std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        std::fs::write(root.join(file), text).unwrap();
    }
    let groups = ["0::/a/b:c", "0::/a/d", "4:memory:/e/unseen\n0::/", "4:memory:/\n3:cpu:/e"];
    let found = groups.map(|groups| lowest_limit(groups, &root));
    std::fs::remove_dir_all(root).unwrap();
    assert_eq!(found, [3000, 2000, 1000, usize::MAX]);
}

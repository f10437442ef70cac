//! The operating system, behind safe functions.

mod allocator;
mod burst;
pub mod capability;
mod copy;
pub mod datagram;
mod descriptor;
pub mod file;
mod futex;
mod guard;
pub mod identity;
mod inherited;
pub mod library;
pub mod limits;
mod longjmp;
mod mapping;
#[cfg(test)]
pub mod model;
pub mod network;
mod poll;
mod process;
mod reserve;
pub mod sanitizer;
mod semaphore;
pub mod shard;
mod sleep;
pub mod socket;
pub mod stack;
pub mod stream;
pub mod sync;
pub mod thread;
pub(crate) mod thread_state;
pub mod ticker;
mod time;
mod view;

pub use allocator::check_heap;
pub use burst::Burst;
pub use copy::{
    SHORT, TINY, copy_payload, copy_short, copy_tiny, prepare_to_read, prepare_to_write,
};
pub use descriptor::Descriptor;
pub use futex::run_at_exit;
pub use guard::{
    cancelled, catch_panic, catch_thread_exit, guard, guard_handlers, inner_guard, is_unwinding,
    run_handler, test_cancel,
};
pub(crate) use inherited::inherited_mutex;
pub use inherited::{InheritedGuard, InheritedMutex};
pub use longjmp::on_longjmp;
pub use mapping::{Mapping, lockable_memory, physical_memory, pinned_memory, prefer_huge_pages};
pub use poll::{epoll_data, epoll_wait, interest, poll, poll_once, set_timer, wait_for};
pub use process::{BEFORE_FORK, IN_CHILD, PerProcess, Process, forks_made};
pub use rustix::param::page_size;
pub use sleep::sleep;
pub(crate) use thread_state::thread_state;
pub use time::Time;
pub use view::View;

use std::io;

/// Tells the compiler that a branch is rarely taken.
#[cold]
#[inline]
pub const fn cold_path() {}

/// Turns a system call's negative result into its errno.
pub fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
}

pub fn set_errno(errno: libc::c_int) {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
}

/// Whether a system call may have been refused by a seccomp filter.
pub fn is_refused(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS | libc::EACCES))
}

/// Bytes from the kernel's generator, fit for secrets.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

/// A number that is unlikely to have been used lately, as for an xid.
pub fn fresh_number() -> u32 {
    let now = || (Time::now() - Time::ZERO).as_nanos() as u32;
    random()
        .map_or_else(|_| now().wrapping_mul(0x9e37_79b1) ^ std::process::id(), u32::from_ne_bytes)
}

pub fn is_privileged() -> bool {
    // SAFETY: the call has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// An environment variable. Programs that run with raised privileges see none.
pub fn environment(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|_| !is_privileged())?;
    Some(value.to_string_lossy().into_owned())
}

/// The names that [`environment`] has values for.
pub fn environment_names() -> impl Iterator<Item = String> {
    environment_names_even_if_privileged().filter(|_| !is_privileged())
}

pub fn environment_names_even_if_privileged() -> impl Iterator<Item = String> {
    std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned())
}

/// How often this thread has lost its core while it could have run, as by a yield.
pub fn preemptions() -> libc::c_long {
    // SAFETY: the structure is plain data, which the call fills.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    }
}

/// Differs from that of every other thread that is running.
#[inline]
pub fn this_thread() -> usize {
    #[cfg(test)]
    if let Some(thread) = model::this_thread() {
        return thread;
    }
    std::ptr::from_ref(&*guard::CANCELLATION).addr()
}

/// How many processors this process may run on.
pub fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

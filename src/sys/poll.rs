//! Sleeping on descriptors. Every wait for a peer goes through [`poll`].

use super::guard::{CANCELLATION, Cancellation};
use libc::{c_int, c_short, pollfd};
use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};
use smallvec::SmallVec;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

unsafe extern "C" {
    fn rdmarpc_cancellable_poll(
        fds: *mut pollfd,
        count: libc::nfds_t,
        timeout: *const libc::timespec,
    ) -> c_int;
}

pub fn interest(fd: RawFd, events: c_short) -> pollfd {
    pollfd { fd, events, revents: 0 }
}

/// Returns how many of `fds` are ready: none once `deadline` has passed. Signals do not end the
/// wait. Fails with `ECANCELED` if the thread is cancelled, now and in every later wait.
pub fn poll(fds: &mut [pollfd], deadline: Option<Instant>) -> io::Result<usize> {
    loop {
        match poll_once(fds, deadline) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// Like [`poll`], but a signal ends the wait with `EINTR`.
fn poll_once(fds: &mut [pollfd], deadline: Option<Instant>) -> io::Result<usize> {
    let timeout = deadline.map(|deadline| {
        let left = deadline.saturating_duration_since(Instant::now());
        libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos() as _ }
    });
    let timeout = timeout.as_ref().map_or(std::ptr::null(), |t| t);
    let (start, count) = (fds.as_mut_ptr(), fds.len() as libc::nfds_t);
    let ready = super::check(match CANCELLATION.get() {
        Cancellation::Caught => return Err(io::Error::from_raw_os_error(libc::ECANCELED)),
        // SAFETY: the pointers are valid for the call, and the guard has disabled cancellation.
        Cancellation::Allowed => unsafe { rdmarpc_cancellable_poll(start, count, timeout) },
        // SAFETY: the pointers are valid for the call.
        _ => unsafe { libc::ppoll(start, count, timeout, std::ptr::null()) },
    });
    if matches!(&ready, Err(error) if error.raw_os_error() == Some(libc::ECANCELED)) {
        CANCELLATION.set(Cancellation::Caught);
    }
    ready.map(|ready| ready as usize)
}

/// Waits for `events` on one descriptor; false once `deadline` has passed.
pub fn wait_for(fd: RawFd, events: c_short, deadline: Option<Instant>) -> io::Result<bool> {
    Ok(poll(&mut [interest(fd, events)], deadline)? > 0)
}

/// Has a `timerfd` become readable once, `after` from now. Zero stops it.
pub fn set_timer(timer: &OwnedFd, after: Duration) {
    let it_value = Timespec { tv_sec: after.as_secs() as _, tv_nsec: after.subsec_nanos().into() };
    let setting = Itimerspec { it_interval: Timespec::default(), it_value };
    timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting).expect("the time is valid");
}

/// The descriptors that an epoll set has ready now, given that its events carry them.
pub fn ready_in(epoll: &OwnedFd) -> SmallVec<[RawFd; 16]> {
    const MOST: usize = 64;
    let mut events = MaybeUninit::<[libc::epoll_event; MOST]>::uninit();
    let events = events.as_mut_ptr().cast::<libc::epoll_event>();
    // SAFETY: the array is as long as stated, and the call fills as many as it says. rustix's
    // call leaves an argument unset, which valgrind reports.
    unsafe {
        let ready = libc::epoll_pwait(epoll.as_raw_fd(), events, MOST as _, 0, std::ptr::null());
        (0..ready).map(|index| events.offset(index as _).read().u64 as RawFd).collect()
    }
}

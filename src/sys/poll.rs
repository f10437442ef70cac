//! Sleeping on descriptors. Every wait for a peer goes through this module.

use super::Descriptor;
use super::guard::{CANCELLATION, Cancellation};
use libc::{c_int, c_short, pollfd};
use rustix::event::epoll::{EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

/// A wait of more milliseconds than this is rounded up to whole ones.
const EXACT_BELOW: c_int = 20;

unsafe extern "C" {
    fn rdmarpc_cancellable_wait(
        epoll: c_int,
        list: *mut libc::c_void,
        count: c_int,
        timeout: *const libc::timespec,
        milliseconds: c_int,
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
            // The longest wait of the system call is under a month.
            Ok(0) if deadline.is_some_and(|deadline| Instant::now() < deadline) => {}
            result => return result,
        }
    }
}

/// Like [`poll`], but a signal ends the wait with `EINTR`.
pub fn poll_once(fds: &mut [pollfd], deadline: Option<Instant>) -> io::Result<usize> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let exact = left.map(|left| libc::timespec {
        tv_sec: left.as_secs() as _,
        tv_nsec: left.subsec_nanos() as _,
    });
    let (start, count, rounded) = (fds.as_mut_ptr(), fds.len(), milliseconds(left));
    let poll = |exact: *const libc::timespec| {
        // SAFETY: the pointers are valid for the call, and the guard has disabled cancellation.
        wait(|cancellable| unsafe {
            match cancellable {
                true => rdmarpc_cancellable_wait(-1, start.cast(), count as _, exact, rounded),
                false if exact.is_null() => libc::poll(start, count as _, rounded),
                false => libc::ppoll(start, count as _, exact, std::ptr::null()),
            }
        })
    };
    // Only `poll` is a call that libtirpc makes.
    match exact.filter(|_| (1..=EXACT_BELOW).contains(&rounded)).map(|exact| poll(&exact)) {
        Some(Err(error)) if super::is_refused(&error) => poll(std::ptr::null()),
        Some(result) => result,
        None => poll(std::ptr::null()),
    }
}

fn milliseconds(timeout: Option<Duration>) -> c_int {
    timeout.map_or(-1, |timeout| {
        let whole = timeout.as_secs().saturating_mul(1000);
        whole.saturating_add(timeout.subsec_nanos().div_ceil(1_000_000).into()).min(c_int::MAX as _)
            as _
    })
}

/// Makes a system call, which is told whether the thread may be cancelled in it.
pub(super) fn wait(call: impl FnOnce(bool) -> c_int) -> io::Result<usize> {
    let ready = super::check(match CANCELLATION.get() {
        Cancellation::Caught => return Err(io::Error::from_raw_os_error(libc::ECANCELED)),
        cancellation => call(cancellation == Cancellation::Allowed),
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
pub fn set_timer(timer: &Descriptor, after: Duration) -> io::Result<()> {
    let it_value = Timespec { tv_sec: after.as_secs() as _, tv_nsec: after.subsec_nanos().into() };
    let setting = Itimerspec { it_interval: Timespec::default(), it_value };
    timerfd_settime(&*timer.get()?, TimerfdTimerFlags::empty(), &setting)?;
    Ok(())
}

/// What an epoll set is to report `fd` with, for [`epoll_wait`].
pub fn epoll_data(fd: RawFd, events: EventFlags) -> EventData {
    EventData::new_u64(fd as u64 | u64::from((events & EventFlags::ET).bits()) << 32)
}

/// Tells `found` of the descriptors that an epoll set has ready, with `ET` for those that it watches so. A signal
/// ends the wait with none, and cancellation as it does [`poll`].
#[inline(always)]
pub fn epoll_wait(
    epoll: &Descriptor,
    timeout: Option<Duration>,
    mut found: impl FnMut(RawFd, EventFlags),
) -> io::Result<()> {
    const MOST: c_int = 64;
    let mut events = MaybeUninit::<[libc::epoll_event; MOST as usize]>::uninit();
    let (epoll, events) =
        (epoll.get()?.as_raw_fd(), events.as_mut_ptr().cast::<libc::epoll_event>());
    #[cfg(test)]
    let timeout = super::model::wait_readable(epoll, timeout).then(Duration::default).or(timeout);
    let timeout = milliseconds(timeout);
    // SAFETY: the array is as long as stated. rustix's call leaves an argument unset, which
    // valgrind reports.
    let ready = wait(|cancellable| unsafe {
        match cancellable {
            true => rdmarpc_cancellable_wait(epoll, events.cast(), MOST, std::ptr::null(), timeout),
            false => libc::epoll_pwait(epoll, events, MOST, timeout, std::ptr::null()),
        }
    });
    let ready = match ready {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
        ready => ready?,
    };
    // SAFETY: the call has filled that many.
    for event in (0..ready).map(|index| unsafe { events.add(index).read() }) {
        found(
            event.u64 as RawFd,
            EventFlags::from_bits_retain(event.events | (event.u64 >> 32) as u32),
        );
    }
    Ok(())
}

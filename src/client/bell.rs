//! The one descriptor that a program's event loop watches for its asynchronous calls.

use super::calls::Due;
use libc::pollfd;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{TimerfdClockId, TimerfdFlags};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use crate::sys::socket::Borrowed;

/// An epoll set of the channel's descriptors, which change as it upgrades, and of a timer that
/// stands for finished calls and for deadlines.
pub struct Bell {
    epoll: OwnedFd,
    timer: OwnedFd,
    watched: Vec<(RawFd, i16)>,
    due: Option<Due>,
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &timer, EventData::new_u64(0), EventFlags::IN)?;
        Ok(Self { epoll, timer, watched: Vec::new(), due: None })
    }

    pub fn fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// If a descriptor cannot be watched the bell rings at once: the program polls, but never hangs.
    pub fn set(&mut self, fds: &[pollfd], mut due: Option<Due>) {
        let wanted = fds.iter().filter(|fd| fd.fd >= 0).map(|fd| (fd.fd, fd.events));
        if !self.watched.iter().copied().eq(wanted.clone()) {
            for (fd, _) in self.watched.drain(..) {
                // One that has been closed has left the set by itself.
                let _ = epoll::delete(&self.epoll, &*Borrowed::new(fd));
            }
            for (fd, events) in wanted {
                // poll and epoll number these events alike.
                let flags = EventFlags::from_bits_retain(events as u32);
                match epoll::add(&self.epoll, &*Borrowed::new(fd), EventData::new_u64(0), flags) {
                    Ok(()) => self.watched.push((fd, events)),
                    Err(_) => due = Some(Due::Now),
                }
            }
        }
        if std::mem::replace(&mut self.due, due) != due {
            // Zero stops the timer, and setting it clears an earlier expiry.
            let soonest = Duration::from_nanos(1);
            let left = due.map_or(Duration::ZERO, |due| match due {
                Due::Now => soonest,
                Due::At(time) => time.saturating_duration_since(Instant::now()).max(soonest),
            });
            crate::sys::set_timer(&self.timer, left);
        }
    }
}

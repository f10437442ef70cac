//! The one descriptor that a program's event loop watches for its asynchronous calls.
//!
//! While replies come sooner than a sleep would end, the link is not armed. The descriptor is simply
//! readable, and the look that the program then takes polls for the reply.

use super::deadlines::Deadlines;
use crate::proto::client::PendingCalls;
use crate::sys::limits::Descriptors;
use crate::sys::socket::Borrowed;
use crate::sys::sync::replace_inherited;
use crate::sys::{self, Descriptor, Time};
use crate::wire::rpc::Xid;
use libc::pollfd;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{TimerfdClockId, TimerfdFlags};
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

/// How often it looks whether the program has put another socket under a watched descriptor.
const CHECK_INTERVAL: Duration = Duration::from_millis(2);

/// An epoll set of the channel's descriptors, which change as it upgrades, and of a timer that
/// stands for finished calls and for deadlines.
pub struct EventFd {
    epoll: Descriptor,
    timer: Descriptor,
    watched: Vec<(RawFd, i16)>,
    next_check: Time,
    due: Option<Time>,
    /// Of every unanswered asynchronous call.
    deadlines: Deadlines,
    /// An eventfd in the set, from the first time that it [stays readable](Self::stay_readable).
    signal: Option<Descriptor>,
    is_signalled: bool,
    /// The program has looked since, so an edge-triggered loop has used the signal up.
    pub was_seen: bool,
    /// How many calls had ended when the timer was last set.
    ended: u64,
    /// Until then, replies are expected to come soon.
    pub quick_until: Time,
}

fn new_timer(epoll: &Descriptor) -> io::Result<Descriptor> {
    let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
    epoll::add(&*epoll.get()?, &timer, EventData::new_u64(0), EventFlags::IN)?;
    Descriptor::new(timer)
}

/// poll and epoll number these events alike.
fn flags_of(events: i16) -> EventFlags {
    EventFlags::from_bits_retain(events as u32)
}

impl EventFd {
    pub fn new(calls: &PendingCalls) -> io::Result<Self> {
        let epoll = Descriptor::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        let timer = new_timer(&epoll)?;
        let deadlines = calls.asynchronous_deadlines().collect();
        let (watched, due, signal, is_signalled, was_seen, quick_until) = Default::default();
        Ok(Self {
            epoll,
            timer,
            watched,
            next_check: Time::ZERO,
            due,
            deadlines,
            signal,
            is_signalled,
            was_seen,
            ended: 0,
            quick_until,
        })
    }

    /// Gives a forked child a set and a timer of its own, under the number that the program knows.
    /// `intact` is as for [`Inherit`](crate::sys::sync::Inherit); the set's number never changes.
    pub fn renew(&mut self, calls: &PendingCalls, intact: bool) -> io::Result<()> {
        let mut new = Self::new(calls)?;
        self.epoll.replace(&*new.epoll.get()?)?;
        std::mem::swap(&mut self.timer, &mut new.timer);
        replace_inherited(&mut self.watched, new.watched, intact);
        replace_inherited(&mut self.deadlines, new.deadlines, intact);
        replace_inherited(&mut self.signal, None, intact);
        (self.due, self.is_signalled) = (None, false);
        Ok(())
    }

    pub fn fd(&self) -> RawFd {
        self.epoll.number()
    }

    /// Notes a new asynchronous call.
    pub fn add(&mut self, xid: Xid, calls: &PendingCalls) {
        if self.deadlines.is_stale(calls.slots.capacity()) {
            self.deadlines = calls.asynchronous_deadlines().collect();
        } else {
            self.deadlines.add(xid, calls);
        }
    }

    /// Must come before a watched descriptor is closed.
    pub fn unwatch(&mut self) {
        for (fd, _) in self.watched.drain(..) {
            let _ = self.epoll.get().map(|epoll| epoll::delete(&*epoll, &*Borrowed::new(fd)));
        }
    }

    /// An epoll set watches files, and knows nothing of another that has taken a descriptor.
    fn has_lost_a_file(&mut self, now: Time) -> bool {
        if now < self.next_check {
            return false;
        }
        self.next_check = now + CHECK_INTERVAL;
        let Ok(set) = self.epoll.get() else { return false };
        let is_lost = |&(fd, events): &(RawFd, i16)| {
            epoll::modify(&*set, &*Borrowed::new(fd), EventData::new_u64(0), flags_of(events))
                .is_err()
        };
        self.watched.iter().any(is_lost)
    }

    pub fn is_signalled(&self) -> bool {
        self.is_signalled
    }

    /// Makes the descriptor readable until the next [`update`](Self::update); false if it cannot.
    pub fn stay_readable(&mut self) -> bool {
        if self.is_signalled && !self.was_seen {
            return true;
        }
        if self.signal.is_none() {
            self.signal = self.new_signal().ok();
        }
        let signal = self.signal.as_ref().and_then(|signal| signal.get().ok());
        let written = signal.is_some_and(|it| rustix::io::write(&*it, &1u64.to_ne_bytes()).is_ok());
        (self.is_signalled, self.was_seen) = (written, false);
        self.signal.take_if(|_| !written);
        written
    }

    fn new_signal(&self) -> io::Result<Descriptor> {
        Descriptors::FiveEighths.check()?;
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&*self.epoll.get()?, &signal, EventData::new_u64(0), EventFlags::IN)?;
        Descriptor::new(signal)
    }

    /// Has the descriptor readable when one of `fds` is ready, at `timer`, and when an asynchronous
    /// call can be collected. If one cannot be watched it is so at once: the program then polls,
    /// but never hangs. A socket that `has_unread` bytes gives no new edge, so the timer must.
    pub fn update(
        &mut self,
        fds: &[pollfd],
        timer: Option<Time>,
        has_unread: bool,
        calls: &PendingCalls,
    ) {
        if let Some(signal) =
            self.signal.as_ref().filter(|_| std::mem::take(&mut self.is_signalled))
        {
            let _ = signal.get().map(|signal| rustix::io::read(&*signal, &mut [0; 8]));
        }
        let mut at_once = has_unread || calls.asynchronous().1 > 0;
        let wanted = fds.iter().filter(|fd| fd.fd >= 0).map(|fd| (fd.fd, fd.events));
        if !self.watched.iter().copied().eq(wanted.clone()) || self.has_lost_a_file(calls.now) {
            self.unwatch();
            for (fd, events) in wanted {
                let (data, flags) = (EventData::new_u64(0), flags_of(events));
                match self.epoll.get().map(|it| epoll::add(&*it, &*Borrowed::new(fd), data, flags))
                {
                    Ok(Ok(())) => self.watched.push((fd, events)),
                    _ => at_once = true,
                }
            }
        }
        let due = match at_once {
            true => Some(Time::ZERO),
            false => self.deadlines.first(calls).into_iter().chain(timer).min(),
        };
        let ended = calls.made() - calls.unanswered() as u64;
        let needs_edge = at_once && self.was_seen && (has_unread || self.ended != ended);
        if std::mem::replace(&mut self.due, due) != due || needs_edge {
            (self.ended, self.was_seen) = (ended, false);
            // Zero stops the timer, and setting it clears an earlier expiry.
            let left = due.map(|due| (due - Time::now()).max(Duration::from_nanos(1)));
            let set = |timer: &Descriptor| sys::set_timer(timer, left.unwrap_or_default());
            if set(&self.timer).is_err()
                && let Ok(timer) = new_timer(&self.epoll)
                && set(&timer).is_ok()
            {
                self.timer = timer;
            }
        }
    }
}

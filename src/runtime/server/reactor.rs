//! A set of endpoints that one thread serves.

mod driver;
mod turn;

pub use driver::{Driver, Schedule};
pub use turn::{Role, Served, serve, serve_socket};

use super::{Dispatcher, Endpoint, Listing, Next, Service};
use crate::fabric::poller::{Poller, Ready, Snapshot};
use crate::sys::sync::Mutex;
use crate::sys::{self, Descriptor, PerProcess, Time, thread_state};
use rustix::event::epoll::EventFlags;
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use std::cell::Cell;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

pub type Timer = (Time, Arc<Endpoint>, fn(&Arc<Endpoint>));

// On lines of its own, like all that a reactor writes.
#[repr(align(128))]
pub struct Reactor {
    pub poller: Poller<Endpoint>,
    /// How many a worker's reactor owns.
    pub endpoints: AtomicUsize,
    /// The rest is for the program's reactor.
    timerfd: Option<Descriptor>,
    timers: Mutex<Vec<Timer>>,
    holds: Mutex<usize>,
    watches_listed: AtomicBool,
}

thread_state! {
    static ROUND: Cell<Time>;
    static IS_ASLEEP: Cell<bool>;
}

/// For a signal handler: whether it has found this thread's reactor asleep, and so holding no lock.
pub fn is_asleep() -> bool {
    IS_ASLEEP.get()
}

/// When this thread began its present look for calls, or woke. Those that it finds have waited since
/// then at least, or have only just come. It is now on a thread that serves in no loop of ours.
#[inline]
pub fn round() -> Time {
    Some(ROUND.get()).filter(|&round| round != Time::ZERO).unwrap_or_else(Time::now)
}

/// Zero ends the rounds.
#[inline]
pub fn set_round(began: Time) {
    ROUND.set(began);
}

static MAIN: PerProcess<Reactor> = PerProcess::new();

impl Reactor {
    pub fn new() -> io::Result<Self> {
        let (endpoints, timerfd, timers, holds, watches_listed) = Default::default();
        Ok(Self { poller: Poller::new()?, endpoints, timerfd, timers, holds, watches_listed })
    }

    /// The reactor that `svc_run` or the program's own loop drives.
    pub fn main() -> io::Result<&'static Self> {
        MAIN.get_or_try(|| {
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            let (reactor, timerfd) =
                (Self::new()?, Descriptor::new(timerfd_create(TimerfdClockId::Monotonic, flags)?)?);
            reactor.poller.add(timerfd.number(), EventFlags::IN)?;
            // A filter may allow some of the calls and not these.
            sys::set_timer(&timerfd, Duration::ZERO)?;
            reactor.poller.wait(Some(Duration::ZERO))?;
            super::event_loop::linger_at_exit();
            Ok(Self { timerfd: Some(timerfd), ..reactor })
        })
    }

    pub fn existing_main() -> Option<&'static Self> {
        MAIN.get()
    }

    /// Gives up the program's reactor, which is not sound, and returns the timers that it had. `None`
    /// if another thread has been first.
    pub fn abandon(&self) -> Option<Vec<Timer>> {
        MAIN.forget(self).then(|| {
            self.poller.close();
            if let Some(timerfd) = &self.timerfd {
                timerfd.close();
            }
            std::mem::take(&mut *self.timers.lock())
        })
    }

    /// Whether the sockets in the program's lists are to be watched too, for `svc_run`.
    pub fn watches_listed() -> bool {
        MAIN.get().is_some_and(|main| main.watches_listed.load(SeqCst))
    }

    /// False if they were already.
    pub fn watch_listed(&self) -> bool {
        !self.watches_listed.swap(true, SeqCst)
    }

    /// Counts the endpoints that need its descriptor in the program's lists.
    pub fn hold(&self, held: bool, service: &dyn Service) {
        let mut holds = self.holds.lock();
        *holds = if held { *holds + 1 } else { holds.saturating_sub(1) };
        match (*holds, held) {
            (1, true) => service.list(self.poller.descriptor(), Listing::Reactor),
            (0, _) => service.list(self.poller.descriptor(), Listing::Unlisted),
            _ => {}
        }
    }

    /// Stops polling an endpoint; false if it has work after all.
    #[inline(never)]
    fn arm(&self, endpoint: &Arc<Endpoint>) -> bool {
        self.poller.stop_polling(endpoint);
        let has_work =
            !endpoint.source.arm(endpoint) && (endpoint.is_registered() || endpoint.is_internal());
        if has_work {
            endpoint.start_polling();
        }
        !has_work
    }

    /// Takes the edges out of what a wait has found, and has their links polled. No later wait would show
    /// them, so this cannot be left until a handler has run. False if there were none.
    #[inline(always)]
    fn take_edges(&self, ready: &mut Ready) -> bool {
        let any = ready.descriptors.iter().any(|(_, events)| events.contains(EventFlags::ET));
        if any {
            ready.descriptors.retain(|&mut (fd, events)| !self.take_edge(fd, events));
        }
        any
    }

    #[inline(never)]
    fn take_edge(&self, fd: RawFd, events: EventFlags) -> bool {
        let is_edge = events.contains(EventFlags::ET);
        if is_edge
            && let Some(endpoint) = self.poller.watcher(fd)
            && endpoint.source.event(&endpoint, fd, events)
        {
            endpoint.start_polling();
        }
        is_edge
    }

    /// For its thread, while that is in a handler of `own`. Timers can wait.
    pub fn has_work_besides(&self, own: &Arc<Endpoint>) -> bool {
        let (mut polled, is_other) = (Snapshot::default(), |it: &Arc<_>| !Arc::ptr_eq(it, own));
        let Ok(mut ready) = self.poller.wait(Some(Duration::ZERO)) else { return true };
        let any_edge = self.take_edges(&mut ready);
        self.poller.refresh(&mut polled);
        let has_work = |(fd, events): (RawFd, EventFlags)| match self.poller.watcher(fd) {
            // A group's news may be all of `own`.
            Some(group) if own.group().is_some_and(|it| Arc::ptr_eq(&it, &group)) => {
                group.source.event(&group, fd, events) && !self.arm_for(&group, own)
            }
            watcher => watcher.is_some_and(|it| is_other(&it)),
        };
        let found = ready.descriptors.into_iter().any(has_work)
            || polled.items.iter().any(|it| is_other(it) && !self.arm_for(it, own));
        // A loop of the program's would not learn of what has been taken from a descriptor.
        if found || any_edge || own.is_grouped() {
            self.poller.wake_again();
        }
        found
    }

    /// Like [`arm`](Self::arm), but a group's news of `own` is no work.
    fn arm_for(&self, endpoint: &Arc<Endpoint>, own: &Arc<Endpoint>) -> bool {
        while !self.arm(endpoint) {
            match endpoint.is_internal().then(|| endpoint.source.next(endpoint, Dispatcher::Peek)) {
                Some(Next::Member { member, .. }) => {
                    member.start_polling();
                    if !Arc::ptr_eq(&member, own) && !self.arm(&member) {
                        return false;
                    }
                }
                _ => return self.arm(endpoint),
            }
        }
        true
    }

    pub fn after(&self, delay: Duration, endpoint: Arc<Endpoint>, action: fn(&Arc<Endpoint>)) {
        let mut timers = self.timers.lock();
        timers.push((Time::now() + delay, endpoint, action));
        self.set_timer(&timers);
    }

    fn set_timer(&self, timers: &[Timer]) {
        // Zero stops the timer, and setting it clears an earlier expiry.
        let first = timers.iter().map(|(due, ..)| *due).min();
        let left = first.map(|due| (due - Time::now()).max(Duration::from_nanos(1)));
        if self.timerfd.iter().any(|it| sys::set_timer(it, left.unwrap_or_default()).is_err()) {
            self.poller.fail();
        }
    }

    fn run_timers(&self) {
        let (mut timers, now) = (self.timers.lock(), Time::now());
        let due: Vec<_> = timers.extract_if(.., |(due, ..)| *due <= now).collect();
        self.set_timer(&timers);
        drop(timers);
        due.iter().for_each(|(_, endpoint, action)| action(endpoint));
    }
}

#[cfg(test)]
mod tests;

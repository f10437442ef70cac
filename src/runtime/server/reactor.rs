//! A set of endpoints that one thread serves, and the loop that it does so in.

use super::{Dispatcher, Endpoint, Incoming, Listing, Next, Service, new_sockets};
use crate::config::{Polling, config};
use crate::fabric::poller::{Poller, Ready, Snapshot};
use crate::runtime::spin::{BURST, PollStatus, Spinner};
use crate::stats;
use crate::sys::limits::DescriptorChecks;
use crate::sys::sync::Mutex;
use crate::sys::{self, Descriptor, PerProcess, Time, thread_state};
use rustix::event::epoll::EventFlags;
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use std::cell::Cell;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

/// While links are polled, descriptors are checked at intervals that double from the first of these
/// to the second for as long as none is ready.
const CHECK: [Duration; 2] = [Duration::from_micros(15), Duration::from_millis(1)];
/// A link that has had no call for this long is armed, and no longer polled.
const SWEEP: Duration = Duration::from_millis(2);
/// An endpoint's turn ends after this many calls, or at the kernel's next tick.
const BATCH: usize = 16;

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

/// What a thread that drives a reactor does with the calls that it finds.
pub trait Role {
    /// Whether this is one of the program's threads. Only those close and unwrap transports.
    const IS_PROGRAM: bool = false;

    fn dispatcher(&self) -> Dispatcher;

    fn run(&mut self, endpoint: &Arc<Endpoint>, call: &mut Incoming);

    /// Sees that other threads run `calls` more of the endpoint's; false if there are none to.
    fn hand_off(&mut self, endpoint: &Arc<Endpoint>, calls: usize) -> bool;

    /// Whether a loop of the program's reports the sockets in its lists.
    fn leaves_listed(&self) -> bool {
        false
    }

    /// Does work that is not of this reactor, such as a call on offer; false if there is none.
    fn run_offered(&mut self) -> bool {
        false
    }

    /// The thread has waited this long for work.
    fn note_idle(&mut self, _idle: Duration, _now: Time) {}

    fn is_over(&self) -> bool {
        false
    }
}

/// How an endpoint's turn ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Served {
    /// It has nothing more.
    Idle(PollStatus),
    Over(PollStatus),
    /// It may have more calls.
    Cut,
}

impl Served {
    fn found(self) -> PollStatus {
        if let Self::Idle(found) | Self::Over(found) = self { found } else { PollStatus::Done }
    }
}

/// When a thread next looks at what it does not poll.
#[derive(Clone, Copy)]
pub struct Schedule {
    interval: Duration,
    next_check: Time,
    next_sweep: Time,
    next_socket_look: Time,
    descriptors: DescriptorChecks,
}

impl Default for Schedule {
    fn default() -> Self {
        let (next_check, next_sweep, next_socket_look, descriptors) = Default::default();
        Self { interval: CHECK[0], next_check, next_sweep, next_socket_look, descriptors }
    }
}

/// A thread's work on a reactor. It holds no lock while a handler runs, so another can step in.
pub struct Driver<'a, R> {
    reactor: &'a Reactor,
    pub role: R,
    pub schedule: Schedule,
    polled: Snapshot<Endpoint>,
    woken: bool,
    failure: Option<io::Error>,
}

/// Runs some of an endpoint's calls.
#[inline(never)]
pub fn serve<R: Role>(role: &mut R, endpoint: &Arc<Endpoint>) -> Served {
    take_turn(role, endpoint, None)
}

/// The same. If the reactor is going to poll the endpoint anyway, it may do so up to `polls` times
/// for the first call.
#[inline(always)]
fn take_turn<R: Role>(role: &mut R, endpoint: &Arc<Endpoint>, polls: Option<u32>) -> Served {
    let mut next = ask(endpoint, role.dispatcher(), polls.unwrap_or(1));
    match &mut next {
        Next::Call(call) if call.more.is_last(polls.is_some()) => {
            role.run(endpoint, call);
            // All that it held has been taken.
            std::mem::forget(next);
            Served::Idle(PollStatus::Done)
        }
        Next::Member { more: false, .. } => {
            let Next::Member { member, .. } = next else {
                unreachable!("it has just been matched")
            };
            Served::Over(serve_member(role, &member).found().max(PollStatus::Progress))
        }
        Next::Idle => Served::Idle(PollStatus::Nothing),
        _ => go_on_with_turn(role, endpoint, polls.is_some(), &mut next),
    }
}

#[inline(always)]
fn ask(endpoint: &Arc<Endpoint>, dispatcher: Dispatcher, polls: u32) -> Next {
    if endpoint.is_registered() && !endpoint.service.is_wrapped() {
        return endpoint.source.next_within(endpoint, dispatcher, polls);
    }
    (*endpoint.source).next_within(endpoint, Dispatcher::Peek, polls)
}

/// For a turn that the endpoint's first answer, in `next`, has not ended.
#[inline(never)]
fn go_on_with_turn<R: Role>(
    role: &mut R,
    endpoint: &Arc<Endpoint>,
    is_polled: bool,
    next: &mut Next,
) -> Served {
    let (mut found, mut tick, mut dispatcher) = (PollStatus::Nothing, None, role.dispatcher());
    for round in 0..BATCH {
        if round > 0 {
            *next = ask(endpoint, dispatcher, 1);
        }
        match *next {
            Next::Call(ref mut call) => {
                let is_last = call.more.is_last(is_polled);
                if !is_last && tick.is_none() {
                    tick = Some(Time::last_tick());
                }
                role.run(endpoint, call);
                if role.is_over() {
                    return Served::Cut;
                } else if is_last {
                    return Served::Idle(PollStatus::Done);
                } else if tick != Some(Time::last_tick()) {
                    return Served::Cut;
                }
                (found, dispatcher) = (PollStatus::Done, role.dispatcher());
            }
            Next::Member { ref member, more } => {
                let began = more.then(|| *tick.get_or_insert_with(Time::last_tick));
                let served = serve_member(role, member);
                found = found.max(served.found()).max(PollStatus::Progress);
                // A handler's child must not ask its parent's group.
                if served == Served::Cut
                    || began.is_none_or(|began| began != Time::last_tick())
                    || role.is_over()
                {
                    return Served::Over(found);
                }
            }
            Next::Progress if endpoint.is_grouped() => found = found.max(PollStatus::Progress),
            Next::Progress => return Served::Over(found.max(PollStatus::Progress)),
            Next::Idle => return Served::Idle(found),
            _ if !endpoint.is_registered() => return Served::Over(found),
            Next::Held(_) | Next::Closed if endpoint.service.is_wrapped() => {
                return serve_wrapped::<R>(endpoint);
            }
            Next::Held(calls) if role.hand_off(endpoint, calls) => return Served::Over(found),
            Next::Held(_) => dispatcher = Dispatcher::Any,
            Next::Closed => {
                if R::IS_PROGRAM {
                    endpoint.service.destroy(endpoint)
                } else {
                    endpoint.move_to(None)
                }
                return Served::Over(PollStatus::Done);
            }
        }
    }
    Served::Cut
}

/// Serves an endpoint that its group has named, which will not name it again for the same news.
#[inline(never)]
fn serve_member<R: Role>(role: &mut R, member: &Arc<Endpoint>) -> Served {
    let served = take_turn(role, member, None);
    if !matches!(served, Served::Idle(_)) {
        member.start_polling();
    }
    served
}

/// Runs a call through the program's own operations.
fn serve_wrapped<R: Role>(endpoint: &Arc<Endpoint>) -> Served {
    if !R::IS_PROGRAM {
        endpoint.move_to(None);
    } else if endpoint.service.run_wrapped(endpoint) {
        return Served::Cut;
    }
    Served::Over(PollStatus::Done)
}

/// Serves an endpoint whose own socket is ready.
pub fn serve_socket<R: Role>(role: &mut R, endpoint: &Arc<Endpoint>, events: EventFlags) -> Served {
    if endpoint.service.is_wrapped() && endpoint.is_registered() && events != EventFlags::OUT {
        let mut served = serve_wrapped::<R>(endpoint);
        // Only the program's own receive may read, and only the library's own transports write.
        endpoint.source.event(endpoint, endpoint.fd, events & EventFlags::OUT);
        while served == Served::Cut && !endpoint.source.may_postpone() && !role.is_over() {
            served = serve_wrapped::<R>(endpoint);
        }
        return served;
    }
    if !endpoint.is_registered() {
        endpoint.refresh();
    }
    let events = if endpoint.is_registered() { events } else { events & EventFlags::OUT };
    endpoint.source.event(endpoint, endpoint.fd, events);
    serve(role, endpoint)
}

impl<'a, R: Role> Driver<'a, R> {
    pub fn new(reactor: &'a Reactor, role: R) -> Self {
        let (schedule, polled, woken, failure) = Default::default();
        Self { reactor, role, schedule, polled, woken, failure }
    }

    #[inline]
    fn is_over(&self) -> bool {
        self.role.is_over() || self.failure.is_some()
    }

    pub fn polls_any(&mut self) -> bool {
        self.reactor.poller.refresh(&mut self.polled);
        !self.polled.items.is_empty()
    }

    /// Waits for descriptors and attends to them; false if none was ready.
    pub fn check(&mut self, timeout: Option<Duration>) -> bool {
        let began = (timeout != Some(Duration::ZERO)).then(Time::now);
        IS_ASLEEP.set(true);
        let mut ready =
            self.reactor.poller.wait(timeout).map_err(|error| self.failure = Some(error));
        IS_ASLEEP.set(false);
        if let Some(began) = began {
            let now = Time::now();
            set_round(now);
            self.role.note_idle(now - began, now);
            self.schedule.next_check = now + self.schedule.interval;
        }
        let Ok(ready) = &mut ready else { return false };
        self.woken |= ready.woken;
        let any_edge = self.reactor.take_edges(ready);
        for &(fd, mut events) in &ready.descriptors {
            if self.role.is_over() {
                break;
            }
            match self.reactor.poller.watcher(fd) {
                None => self.reactor.run_timers(),
                Some(endpoint) if fd != endpoint.fd => {
                    if endpoint.source.event(&endpoint, fd, events) {
                        endpoint.start_polling();
                    }
                }
                Some(endpoint) => {
                    if self.role.leaves_listed() && Reactor::watches_listed() {
                        events -= EventFlags::IN;
                    }
                    if !events.is_empty()
                        && serve_socket(&mut self.role, &endpoint, events) == Served::Cut
                    {
                        endpoint.start_polling();
                    }
                    self.schedule.interval = CHECK[0];
                    self.schedule.descriptors.note_call();
                }
            }
        }
        any_edge || !ready.descriptors.is_empty()
    }

    /// Gives each polled endpoint a turn.
    #[inline(never)]
    pub fn poll(&mut self) -> PollStatus {
        self.reactor.poller.refresh(&mut self.polled);
        let mut found = PollStatus::Nothing;
        for index in 0..self.polled.items.len() {
            if found != PollStatus::Nothing && self.role.is_over() {
                break;
            }
            found = found.max(self.poll_endpoint(index, 1));
        }
        found
    }

    /// The same. If there is only one, it is polled a few times.
    #[inline(always)]
    fn poll_patiently(&mut self) -> PollStatus {
        self.reactor.poller.refresh(&mut self.polled);
        if self.polled.items.len() == 1 { self.poll_endpoint(0, BURST) } else { self.poll() }
    }

    #[inline(always)]
    fn poll_endpoint(&mut self, index: usize, polls: u32) -> PollStatus {
        let endpoint = &self.polled.items[index];
        let found = take_turn(&mut self.role, endpoint, Some(polls)).found();
        if found != PollStatus::Nothing {
            endpoint.active.store(true, Relaxed);
            self.schedule.descriptors.note_call();
        } else if endpoint.is_grouped() && !self.reactor.arm(endpoint) {
            return PollStatus::Progress;
        }
        found
    }

    /// One round: the descriptors if it is time, the polled endpoints, and a call on offer.
    #[inline]
    pub fn look(&mut self, now: Time) -> PollStatus {
        let mut found = PollStatus::Nothing;
        set_round(now);
        if now >= self.schedule.next_check || self.polled.items.is_empty() {
            found = self.check_on_schedule(now);
        }
        if !self.is_over() {
            found = found.max(self.poll());
        }
        if self.is_over() || self.role.run_offered() { PollStatus::Done } else { found }
    }

    #[inline(never)]
    fn check_on_schedule(&mut self, now: Time) -> PollStatus {
        let any = self.check(Some(Duration::ZERO));
        let schedule = &mut self.schedule;
        schedule.next_check = now + schedule.interval;
        schedule.interval = if any { CHECK[0] } else { CHECK[1].min(schedule.interval * 2) };
        new_sockets::look(&mut schedule.next_socket_look, now);
        // Told to poll always, a server arms its links only when it sleeps.
        if now >= schedule.next_sweep && config().polling != Polling::Always && !self.is_over() {
            self.schedule.next_sweep = now + SWEEP;
            if self.schedule.descriptors.take_due(now) {
                super::upkeep::check_descriptors();
            }
            self.arm(|endpoint| !endpoint.active.swap(false, Relaxed));
        }
        if any { PollStatus::Done } else { PollStatus::Nothing }
    }

    /// Stops polling the endpoints that are `idle`; false if one had work after all.
    fn arm(&mut self, idle: impl Fn(&Endpoint) -> bool) -> bool {
        self.reactor.poller.refresh(&mut self.polled);
        let idle = self.polled.items.iter().filter(|endpoint| idle(endpoint));
        idle.filter(|endpoint| !self.reactor.arm(endpoint)).count() == 0
    }

    /// Arms every endpoint, so that all work shows on the reactor's descriptor; false if there is
    /// some now.
    pub fn arm_all(&mut self) -> bool {
        self.reactor.poller.reset(std::mem::take(&mut self.woken));
        self.arm(|_| true) && !self.polls_any()
    }

    /// Serves until the role is over, or the thread is cancelled.
    pub fn run(&mut self) -> io::Result<()> {
        let mut spinner = Spinner::new();
        while !self.is_over() {
            if !(spinner.is_eager() && self.serve_quick_calls(&mut spinner)) {
                let now = Time::now();
                set_round(now);
                self.wait(&mut spinner, now);
            }
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Most calls come within a few polls. Serves those until it is time for a check, and tells whether
    /// the role is over.
    #[inline(never)]
    fn serve_quick_calls(&mut self, spinner: &mut Spinner) -> bool {
        loop {
            let now = Time::now();
            set_round(now);
            if now >= self.schedule.next_check || self.poll_patiently() != PollStatus::Done {
                return self.role.is_over();
            }
            spinner.note_quick_wait();
            if self.role.is_over() || self.role.run_offered() && self.role.is_over() {
                return true;
            }
            self.role.note_idle(Duration::ZERO, now);
        }
    }

    /// Polls until there has been work, or sleeps once.
    #[inline(never)]
    fn wait(&mut self, spinner: &mut Spinner, now: Time) {
        let (mut last_look, cheap) = (now, self.polls_any());
        let found = spinner.spin(now, None, cheap, |now| {
            last_look = now;
            self.look(now)
        });
        self.role.note_idle(last_look - now, last_look);
        if found {
            return;
        }
        if !self.arm_all() || self.is_over() || self.role.run_offered() {
            self.look(Time::now());
            return;
        }
        stats::SLEEPS.add(1);
        loop {
            let timeout = new_sockets::look(&mut self.schedule.next_socket_look, Time::now());
            if self.check(timeout) || timeout.is_none() || self.woken || self.is_over() {
                break;
            }
        }
        if !self.is_over() {
            self.poll();
        }
    }
}

#[cfg(test)]
mod tests;

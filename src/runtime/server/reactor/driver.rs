//! The loop in which a thread serves a reactor.

use super::turn::{Role, Served, serve_member, serve_socket, take_turn};
use super::{IS_ASLEEP, ROUND, Reactor, set_round};
use crate::config::{Polling, config};
use crate::fabric::poller::Snapshot;
use crate::runtime::server::{Endpoint, new_sockets, upkeep};
use crate::runtime::spin::{BURST, PollStatus, Spinner};
use crate::stats;
use crate::sys::Time;
use crate::sys::limits::DescriptorChecks;
use rustix::event::epoll::EventFlags;
use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// While links are polled, descriptors are checked at intervals that double from the first of these
/// to the second for as long as none is ready.
const CHECK: [Duration; 2] = [Duration::from_micros(15), Duration::from_millis(1)];
/// A link that has had no call for this long is armed, and no longer polled.
const SWEEP: Duration = Duration::from_millis(2);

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
            found = found.max(self.poll_endpoint(index));
        }
        found
    }

    #[inline(always)]
    fn poll_endpoint(&mut self, index: usize) -> PollStatus {
        let endpoint = &self.polled.items[index];
        let found = take_turn(&mut self.role, endpoint, Some(1)).found();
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
                upkeep::check_descriptors();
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
    fn serve_quick_calls(&mut self, spinner: &mut Spinner) -> bool {
        loop {
            self.reactor.poller.refresh(&mut self.polled);
            let is_quick = match &self.polled.items[..] {
                [only] => self.serve_only(&only.clone(), spinner),
                _ => {
                    self.begin_quick_round(&ROUND)
                        && self.poll() == PollStatus::Done
                        && self.end_quick_round(spinner)
                }
            };
            if !is_quick {
                return self.role.is_over();
            }
        }
    }

    /// False if it is time for a check.
    #[inline(always)]
    fn begin_quick_round(&self, round: &Cell<Time>) -> bool {
        round.set(Time::now());
        round.get() < self.schedule.next_check
    }

    /// The round has had a call. False if the role is over.
    #[inline(always)]
    fn end_quick_round(&mut self, spinner: &mut Spinner) -> bool {
        spinner.note_quick_wait();
        !(self.role.is_over() || self.role.run_offered() && self.role.is_over())
    }

    /// Makes such rounds for as long as no other endpoint is polled. If it is a group with one busy member, that
    /// is polled in its place, which spares each call the way through a mailbox.
    #[inline(never)]
    fn serve_only(&mut self, only: &Arc<Endpoint>, spinner: &mut Spinner) -> bool {
        static NO_NEWS: AtomicBool = AtomicBool::new(false);
        let member = only.source.busy_member(only);
        let (endpoint, other_news) =
            member.as_ref().map_or((only, &NO_NEWS), |(member, news)| (member, news));
        let (mut calls, done, round) = (0, Served::Idle(PollStatus::Done), &*ROUND);
        let (is_quick, last) = loop {
            if !self.begin_quick_round(round) {
                break (false, done);
            }
            let served = take_turn(&mut self.role, endpoint, Some(BURST));
            if served != done && (member.is_some() || served.found() != PollStatus::Done) {
                calls += u32::from(served.found() != PollStatus::Nothing);
                let has_served = served.found() == PollStatus::Done;
                break (has_served && self.end_quick_round(spinner), served);
            }
            calls += 1;
            if !self.end_quick_round(spinner) {
                break (false, done);
            } else if !self.reactor.poller.is_fresh(&self.polled) || other_news.load(Relaxed) {
                break (true, done);
            }
        };
        if calls > 0 {
            only.active.store(true, Relaxed);
            self.schedule.descriptors.note_calls(calls);
        }
        if self.role.is_over() {
            return false;
        }
        match last {
            Served::Idle(PollStatus::Nothing) if only.is_grouped() => _ = self.reactor.arm(only),
            Served::Idle(PollStatus::Nothing) => {}
            _ if member.is_some() => _ = serve_member(&mut self.role, endpoint),
            _ => {}
        }
        is_quick && !self.role.is_over()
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

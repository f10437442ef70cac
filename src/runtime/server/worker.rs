//! A worker's loop: its reactor's calls, and those on offer.

use super::activity::{Activity, HandlerState};
use super::load::{self, Load, LoadMeter};
use super::reactor::{Driver, Reactor, Role};
use super::standby::Standby;
use super::workers::WorkerPool;
use super::{Dispatcher, Endpoint, Incoming, Next, history};
use crate::log;
use crate::sys::{Process, Time, catch_thread_exit};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

#[repr(align(128))]
pub struct Worker {
    pub reactor: Arc<Reactor>,
    pub activity: Activity,
    pub load: Load,
    thread: AtomicUsize,
}

impl Worker {
    pub fn new(reactor: Reactor) -> Self {
        let (activity, load, thread) = Default::default();
        Self { reactor: Arc::new(reactor), activity, load, thread }
    }

    pub fn owns(&self, endpoint: &Endpoint) -> bool {
        endpoint.worker().is_some_and(|owner| Arc::ptr_eq(&owner, &self.reactor))
    }

    pub fn has_room(&self, now: Time) -> bool {
        self.load.percent(now) < load::HAS_ROOM && !self.activity.now().is_lent()
    }

    pub fn is_this_thread(&self) -> bool {
        self.thread.load(Relaxed) == crate::sys::this_thread()
    }

    pub fn run(self: &Arc<Self>, pool: &Arc<WorkerPool>) {
        self.thread.store(crate::sys::this_thread(), Relaxed);
        let (process, meter) = (Process::current(), LoadMeter::new(Time::now()));
        let (standby, plan) = (pool.standby.wait(), Plan::Keep);
        let role = Owner {
            worker: self,
            pool,
            activity: &self.activity,
            standby,
            slow: history::slow(),
            process,
            meter,
            plan,
            has_exited: false,
        };
        let mut driver = Driver::new(&self.reactor, role);
        if let Err(error) = driver.run() {
            log::error!("a worker cannot wait: {error}");
            super::workers::dismiss_after_loss();
        } else if driver.role.has_exited {
            let worker = self.clone();
            pool.replace_thread(move |pool| worker.run(pool));
        }
    }
}

struct Owner<'a> {
    worker: &'a Arc<Worker>,
    pool: &'a Arc<WorkerPool>,
    /// Those of the worker and of the pool, one step nearer.
    activity: &'a Activity,
    standby: &'a Standby,
    /// See [`history::slow`].
    slow: Duration,
    process: Process,
    meter: LoadMeter,
    plan: Plan,
    /// A handler has called `pthread_exit`.
    has_exited: bool,
}

/// What becomes of the endpoints that have calls in this window.
enum Plan {
    Keep,
    /// The first stays with its group, and this many others move.
    Share {
        first: Option<usize>,
        left: usize,
    },
    Join(Arc<Reactor>),
}

impl Owner<'_> {
    #[inline(always)]
    fn run_handler(&mut self, endpoint: &Arc<Endpoint>, call: &mut Incoming) {
        self.standby.note_handler();
        if catch_thread_exit(|| endpoint.service.run(endpoint, call)) {
            self.has_exited = true;
        }
    }

    /// For a call that may be slow, and for some of the others.
    #[inline(never)]
    fn run_timed(&mut self, endpoint: &Arc<Endpoint>, call: &mut Incoming, entered: HandlerState) {
        let key = call.quick.unwrap_or_else(|| history::key(&call.message));
        let is_quick = call.quick.is_some() || history::is_quick(key);
        if !is_quick && self.pool.may_have_free_thread() {
            self.standby.take_over(self.pool, self.worker, entered);
        }
        let began = (!is_quick || entered.is_sampled()).then(Time::now);
        self.run_handler(endpoint, call);
        if !self.process.is_current() {
            return;
        }
        let mut was_quick = began.map(|began| Time::now() < began + self.slow);
        if !self.activity.leave_handler(entered) {
            self.reclaim(endpoint, entered);
            was_quick.get_or_insert(false);
        }
        if let Some(was_quick) = was_quick {
            history::record(key, was_quick);
        }
    }

    /// The reactor has been lent during a handler of `endpoint`.
    #[cold]
    fn reclaim(&self, endpoint: &Arc<Endpoint>, entered: HandlerState) {
        self.activity.reclaim(entered, || {
            self.standby.give_back(self.worker);
            if self.worker.owns(endpoint) {
                endpoint.start_polling();
                endpoint.source.disarm();
            }
        });
    }

    /// False if another thread has been first.
    #[inline(never)]
    fn take_offer(&mut self) -> bool {
        let Some(endpoint) = self.pool.queue.try_pop() else { return false };
        if let Some(call) = &mut take_offered(&endpoint) {
            self.run(&endpoint, call);
        }
        true
    }

    /// The reactor has been so busy in the last window.
    #[cold]
    fn make_plan(&mut self, percent: u64, now: Time) {
        self.worker.load.set(percent, now);
        let half = self.worker.reactor.endpoints.load(Relaxed) / 2;
        let earlier = self.pool.workers().take_while(|other| !Arc::ptr_eq(other, self.worker));
        let mut with_room = earlier.filter(|other| other.has_room(now));
        self.plan = match percent {
            load::BUSY.. if half > 0 => Plan::Share { first: None, left: half },
            ..load::QUIET => {
                with_room.next().map_or(Plan::Keep, |to| Plan::Join(to.reactor.clone()))
            }
            _ => Plan::Keep,
        };
    }

    #[cold]
    fn follow_plan(&mut self, endpoint: &Arc<Endpoint>) {
        let to = match &mut self.plan {
            _ if !self.process.is_current() || !self.worker.owns(endpoint) => return,
            Plan::Keep => return,
            Plan::Join(reactor) => Some(reactor.clone()),
            Plan::Share { first, left } => {
                let address = Arc::as_ptr(endpoint.group().as_ref().unwrap_or(endpoint)).addr();
                if *first.get_or_insert(address) == address {
                    return;
                }
                *left -= 1;
                let to = self.pool.reactor_with_room(Some(self.worker));
                if *left == 0 || to.is_none() {
                    self.plan = Plan::Keep;
                }
                to
            }
        };
        if let Some(to) = to {
            self.pool.transfer(endpoint, to);
        }
    }
}

impl Role for Owner<'_> {
    #[inline]
    fn dispatcher(&self) -> Dispatcher {
        // Calls on offer came first. A spare worker leaves this one free for its other endpoints.
        let shared = self.worker.reactor.endpoints.load(Relaxed) > 1 && self.pool.has_spares();
        Dispatcher::Owner { may_block: !shared && self.pool.queue.unclaimed() == 0 }
    }

    #[inline(always)]
    fn plain_dispatcher(&self) -> Dispatcher {
        Dispatcher::Owner { may_block: false }
    }

    #[inline(always)]
    fn run(&mut self, endpoint: &Arc<Endpoint>, call: &mut Incoming) {
        let entered = self.activity.enter_handler();
        match call.quick {
            Some(key) if !entered.is_sampled() => {
                self.run_handler(endpoint, call);
                if !self.activity.leave_handler(entered) && self.process.is_current() {
                    self.reclaim(endpoint, entered);
                    history::record(key, false);
                }
            }
            _ => self.run_timed(endpoint, call, entered),
        }
        if !matches!(self.plan, Plan::Keep) {
            self.follow_plan(endpoint);
        }
    }

    #[inline(always)]
    fn note_idle(&mut self, idle: Duration, now: Time) {
        if let Some(percent) = self.meter.add(idle, now) {
            self.make_plan(percent, now);
        }
    }

    fn hand_off(&mut self, endpoint: &Arc<Endpoint>, calls: usize) -> bool {
        self.pool.offer(endpoint, calls, 1);
        true
    }

    #[inline(always)]
    fn run_offered(&mut self) -> bool {
        self.pool.queue.unclaimed() > 0 && self.take_offer()
    }

    #[inline]
    fn is_over(&self) -> bool {
        self.pool.is_dismissed() || self.has_exited
    }
}

fn take_offered(endpoint: &Arc<Endpoint>) -> Option<Incoming> {
    let next =
        endpoint.is_registered().then(|| endpoint.source.next(endpoint, Dispatcher::Offered));
    if let Next::Call(call) = next? { Some(call) } else { None }
}

/// False if the handler has called `pthread_exit`.
pub fn run_as_spare(endpoint: &Arc<Endpoint>) -> bool {
    take_offered(endpoint).as_mut().is_none_or(|call| {
        let (key, began) = (history::key(&call.message), Time::now());
        let has_exited = catch_thread_exit(|| endpoint.service.run(endpoint, call));
        history::record(key, Time::now() < began + history::slow());
        !has_exited
    })
}

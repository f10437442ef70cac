//! A worker's loop: its reactor's calls, and those on offer.

use super::activity::Activity;
use super::reactor::{Driver, Reactor, Role};
use super::workers::WorkerPool;
use super::{Claim, Endpoint, Incoming, Next, history};
use crate::log;
use crate::sys::{Process, Time};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

#[repr(align(128))]
pub struct Worker {
    pub reactor: Arc<Reactor>,
    pub activity: Activity,
    thread: AtomicUsize,
}

impl Worker {
    pub fn new(reactor: Reactor) -> Self {
        Self { reactor: Arc::new(reactor), activity: Activity::default(), thread: 0.into() }
    }

    pub fn is_this_thread(&self) -> bool {
        self.thread.load(Relaxed) == crate::sys::this_thread()
    }

    pub fn run(self: &Arc<Self>, pool: &Arc<WorkerPool>) {
        self.thread.store(crate::sys::this_thread(), Relaxed);
        let role = Owner { worker: self, pool, process: Process::current() };
        if let Err(error) = Driver::new(&self.reactor, role).run() {
            log::error!("a worker cannot wait: {error}");
            super::workers::dismiss();
        }
    }
}

struct Owner<'a> {
    worker: &'a Arc<Worker>,
    pool: &'a Arc<WorkerPool>,
    process: Process,
}

impl Role for Owner<'_> {
    #[inline]
    fn claim(&self) -> Claim {
        // Calls on offer came first. A spare worker leaves this one free for its other endpoints.
        let shared = self.worker.reactor.endpoints.load(Relaxed) > 1 && self.pool.has_spares();
        Claim::Owner { may_block: !shared && self.pool.queue.unclaimed() == 0 }
    }

    #[inline]
    fn run(&mut self, endpoint: &Arc<Endpoint>, call: Incoming) {
        let Self { worker, pool, .. } = *self;
        let (key, standby) = (history::key(&call.message), pool.standby.wait());
        let (quick, entered) = (history::is_quick(key), worker.activity.enter_handler());
        if !quick && pool.may_have_free_thread() {
            standby.take_over(pool, worker, entered);
        }
        standby.note_handler();
        let began = (!quick || entered.is_sampled()).then(Time::now);
        endpoint.service.run(endpoint, call);
        if !self.process.is_current() {
            return;
        }
        let mut taken = began.map(|began| Time::now() - began);
        worker.activity.leave_handler(entered, || {
            standby.give_back(worker);
            taken.get_or_insert(Duration::MAX);
            if endpoint.worker().is_some_and(|owner| Arc::ptr_eq(&owner, &worker.reactor)) {
                endpoint.start_polling();
                endpoint.source.disarm();
            }
        });
        taken.into_iter().for_each(|taken| history::record(key, taken));
    }

    fn hand_off(&mut self, endpoint: &Arc<Endpoint>, calls: usize) -> bool {
        self.pool.offer(endpoint, calls, 1);
        true
    }

    #[inline]
    fn run_offered(&mut self) -> bool {
        let queue = &self.pool.queue;
        let Some(endpoint) = (queue.unclaimed() > 0).then(|| queue.try_pop()).flatten() else {
            return false;
        };
        take_offered(&endpoint).into_iter().for_each(|call| self.run(&endpoint, call));
        true
    }

    #[inline]
    fn is_over(&self) -> bool {
        self.pool.is_dismissed()
    }
}

fn take_offered(endpoint: &Arc<Endpoint>) -> Option<Incoming> {
    let next = endpoint.is_registered().then(|| endpoint.source.next(endpoint, Claim::Offered));
    if let Next::Call(call) = next? { Some(call) } else { None }
}

pub fn run_as_spare(endpoint: &Arc<Endpoint>) {
    if let Some(call) = take_offered(endpoint) {
        let (key, began) = (history::key(&call.message), Time::now());
        endpoint.service.run(endpoint, call);
        history::record(key, Time::now() - began);
    }
}

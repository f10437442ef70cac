//! The thread that receives for workers while they are in long handlers, and runs none itself.
//!
//! A worker lends it its reactor before a handler that has been slow. For one that is slow without
//! warning, it looks at the workers at intervals, as long as they are running handlers at all.

use super::activity::HandlerState;
use super::reactor::{Driver, Role};
use super::worker::Worker;
use super::workers::WorkerPool;
use super::{Dispatcher, Endpoint, Incoming};
use crate::fabric::poller::Poller;
use crate::log;
use crate::sys::Time;
use crate::sys::sync::atomic::{AtomicBool, Ordering::SeqCst};
use rustix::event::epoll::EventFlags;
use std::io;
use std::sync::Arc;
use std::time::Duration;

/// A worker that is in the same handler at two looks this far apart has its reactor taken over.
const TICK: Duration = Duration::from_millis(2);

pub struct Standby {
    /// Watches the reactors that are lent.
    poller: Poller<Worker>,
    /// It sleeps with no timer.
    parked: AtomicBool,
}

/// Offers every call to the workers.
struct Receiver<'a> {
    pool: &'a Arc<WorkerPool>,
    /// The handler has lasted, so endpoints that have calls are better off with another reactor.
    evacuates: bool,
}

impl Role for Receiver<'_> {
    fn dispatcher(&self) -> Dispatcher {
        Dispatcher::Standby
    }

    fn run(&mut self, _: &Arc<Endpoint>, _: &mut Incoming) {
        unreachable!("it is granted no call");
    }

    fn hand_off(&mut self, endpoint: &Arc<Endpoint>, calls: usize) -> bool {
        if let Some(to) = self.evacuates.then(|| self.pool.reactor_with_room(None)).flatten() {
            self.pool.transfer(endpoint, to);
        }
        self.pool.offer(endpoint, calls, 0);
        true
    }
}

/// Offers the calls that a lent reactor has, and leaves it so that the next show on its descriptor.
fn receive(role: Receiver, worker: &Worker, signalled: bool) {
    let (pool, mut driver) = (role.pool, Driver::new(&worker.reactor, role));
    if signalled {
        driver.check(Some(Duration::ZERO));
    }
    driver.poll();
    if !driver.arm_all() {
        worker.reactor.poller.wake();
    }
    if pool.queue.unclaimed() > 0 {
        pool.find_threads(0);
    }
}

impl Standby {
    pub fn new() -> io::Result<Self> {
        Ok(Self { poller: Poller::new()?, parked: false.into() })
    }

    pub fn wake(&self) {
        self.poller.wake();
    }

    /// A worker has entered a handler.
    #[inline(always)]
    pub fn note_handler(&self) {
        if self.parked.load(SeqCst) && self.parked.swap(false, SeqCst) {
            self.wake();
        }
    }

    /// Attends to a worker's reactor until the handler of `state` returns. The thread is woken
    /// only if work comes.
    pub fn take_over(&self, pool: &Arc<WorkerPool>, worker: &Arc<Worker>, state: HandlerState) {
        worker.activity.lend(state, || {
            receive(Receiver { pool, evacuates: false }, worker, false);
            let fd = worker.reactor.poller.descriptor();
            if let Err(error) = self.poller.watch(fd, EventFlags::IN, worker) {
                log::error!("calls wait for a slow handler: {error}");
            }
        });
    }

    pub fn give_back(&self, worker: &Worker) {
        self.poller.unwatch(worker.reactor.poller.descriptor(), worker);
    }

    pub fn run(&self, pool: &Arc<WorkerPool>) {
        let look = || pool.workers().map(|worker| worker.activity.now());
        let (mut seen, mut next_look) = (Vec::new(), Time::ZERO);
        while !pool.is_dismissed() {
            let timeout = (!self.parked.load(SeqCst)).then(|| next_look - Time::now());
            let Ok(ready) = self.poller.wait(timeout) else {
                return super::workers::dismiss_after_loss();
            };
            self.poller.reset(ready.woken);
            for worker in ready.descriptors.iter().filter_map(|(fd, _)| self.poller.watcher(*fd)) {
                let mut before =
                    pool.workers().zip(&seen).filter(|(it, _)| Arc::ptr_eq(it, &worker));
                let evacuates = before.any(|(_, before)| worker.activity.now() == *before);
                worker.activity.while_lent(|| receive(Receiver { pool, evacuates }, &worker, true));
            }
            if Time::now() < next_look {
                continue;
            }
            for (worker, before) in pool.workers().zip(&seen) {
                if worker.activity.now() == *before && before.is_unattended() {
                    self.take_over(pool, worker, *before);
                }
            }
            let is_quiet = |seen: &[HandlerState]| {
                look().eq(seen.iter().copied()) && !seen.iter().any(|state| state.is_unattended())
            };
            // Either this sees a worker's new handler, or the worker sees that this is parked.
            if is_quiet(&seen) {
                self.parked.store(true, SeqCst);
                self.parked.fetch_and(is_quiet(&seen), SeqCst);
            }
            seen.splice(.., look());
            next_look = Time::now() + TICK;
        }
    }
}

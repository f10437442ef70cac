//! The threads that run handlers, where the program or its user has asked for them.
//!
//! Up to one for each processor drives a reactor of its own, and runs the calls that it receives.
//! The rest are *spare*: they own nothing, and run calls that would hold others up. All start when
//! they are first needed.

use super::reactor::Reactor;
use super::run_queue::RunQueue;
use super::standby::Standby;
use super::worker::{self, Worker};
use super::{Dispatcher, Endpoint, Next, endpoints, groups};
use crate::config::config;
use crate::log;
use crate::sys::sync::Mutex;
use crate::sys::{self, PerProcess, Process, Time};
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

/// What handlers had on the main thread, under the usual `ulimit -s`.
const STACK: usize = 8 << 20;
const STANDBY_STACK: usize = 256 << 10;
const CLOSING_TIME: Duration = Duration::from_millis(100);
const UNSET: usize = usize::MAX;

static COUNT: AtomicUsize = AtomicUsize::new(UNSET);

/// How many workers there may be.
#[inline(always)]
pub fn count() -> usize {
    #[cold]
    fn from_settings() -> usize {
        let count = config().threads;
        COUNT.compare_exchange(UNSET, count, Relaxed, Relaxed).map_or_else(|set| set, |_| count)
    }
    match COUNT.load(Relaxed) {
        UNSET => from_settings(),
        count => count,
    }
}

/// How many reactors may serve at once.
pub(super) fn reactors() -> usize {
    count().min(sys::processors()).max(1)
}

/// Overrides `RDMARPC_THREADS`. Handlers that are running go on.
pub fn set_count(new: usize) {
    if COUNT.swap(new, Relaxed) != new {
        super::mode::note_change();
        crate::budget::set_workers(new);
        dismiss();
    }
}

#[derive(Default)]
struct Pools {
    current: Mutex<Option<Arc<WorkerPool>>>,
    dismissed: Mutex<Vec<JoinHandle<()>>>,
    /// Held by a thread that waits for those.
    joining: Mutex<()>,
}

static POOLS: PerProcess<Pools> = PerProcess::new();

/// Gives an endpoint of the program's reactor to the workers; false if there can be none.
pub(super) fn adopt(endpoint: &Arc<Endpoint>) -> bool {
    let mut current = POOLS.get_or(Pools::default).current.lock();
    if count() == 0 || endpoint.hold().is_err() {
        return false;
    }
    if endpoint.worker().is_some() {
        // Asking has made its offers void.
        endpoint.notify();
        return true;
    }
    let pool = current.get_or_insert_with(|| Arc::new(WorkerPool::new(count())));
    let with_fewest = || {
        let reactors = pool.workers().map(|worker| &worker.reactor);
        reactors.min_by_key(|reactor| reactor.endpoints.load(Relaxed)).cloned()
    };
    let of_group = endpoint.group().and_then(|group| group.worker());
    if let Some(reactor) = of_group.or_else(|| pool.reactor_with_room(None)).or_else(with_fewest) {
        pool.transfer(endpoint, reactor);
        return true;
    }
    // There are no descriptors for a reactor, so the program's receives for spare workers.
    if let Next::Held(calls) = endpoint.source.next(endpoint, Dispatcher::Standby) {
        pool.offer(endpoint, calls, 0);
    }
    pool.spares.load(Relaxed) > 0
}

/// Moves an endpoint to a worker's reactor, unless that worker has been dismissed.
pub(super) fn place(endpoint: &Arc<Endpoint>, to: Arc<Reactor>) {
    let current = POOLS.get_or(Pools::default).current.lock();
    let is_its = |pool: &&Arc<WorkerPool>| pool.workers().any(|it| Arc::ptr_eq(&it.reactor, &to));
    if let Some(pool) = current.as_ref().filter(is_its) {
        pool.transfer(endpoint, to);
    }
}

/// Whether calls wait because every worker is in a handler.
pub(super) fn has_unclaimed_calls() -> bool {
    let has_any = |pool: &Arc<WorkerPool>| pool.queue.unclaimed() > 0;
    POOLS.get().is_some_and(|pools| pools.current.lock().as_ref().is_some_and(has_any))
}

/// Gives every endpoint back to the program's reactor. The workers end as they fall idle.
pub(super) fn dismiss() {
    let Some(pools) = POOLS.get() else { return };
    let mut current = pools.current.lock();
    let Some(pool) = current.take() else { return };
    let mut threads = pool.threads.lock();
    pool.dismissed.store(true, SeqCst);
    let mut dismissed = pools.dismissed.lock();
    dismissed.retain(|thread| !thread.is_finished());
    dismissed.append(&mut threads);
    drop((dismissed, threads));
    let on_offer = pool.queue.close();
    endpoints::all().iter().chain(&groups::all()).for_each(|endpoint| endpoint.move_to(None));
    on_offer.iter().for_each(withdraw_offers);
    pool.workers().for_each(|worker| worker.reactor.poller.wake());
    if let Some(it) = pool.standby.get() {
        it.wake();
    }
}

/// No worker will take the endpoint's calls, so its reactor must not count on that.
fn withdraw_offers(endpoint: &Arc<Endpoint>) {
    endpoint.source.next(endpoint, Dispatcher::Peek);
    endpoint.notify();
}

/// For a thread that has lost its descriptors. A handler may still be closing or replacing them, and is
/// given time to finish: a number that is opened or written now may be the program's a moment later.
#[cold]
pub(super) fn dismiss_after_loss() {
    if POOLS.get().is_some_and(|pools| pools.current.lock().is_some()) {
        sys::sleep(CLOSING_TIME);
    }
    dismiss();
}

/// Returns when no handler runs on a worker, but for the caller's own.
pub(super) fn dismiss_and_join() {
    dismiss();
    if let Some(pools) = POOLS.get() {
        let _joining = pools.joining.lock();
        let threads = std::mem::take(&mut *pools.dismissed.lock());
        let others =
            threads.into_iter().filter(|it| it.thread().id() != std::thread::current().id());
        // A panic has been logged.
        others.for_each(|thread| _ = thread.join());
    }
}

pub struct WorkerPool {
    size: usize,
    /// Those that have a reactor, in the order started.
    workers: Box<[OnceLock<Arc<Worker>>]>,
    spares: AtomicUsize,
    pub(super) standby: OnceLock<Standby>,
    /// Its lock is held to start a thread.
    threads: Mutex<Vec<JoinHandle<()>>>,
    pub(super) queue: RunQueue<Endpoint>,
    dismissed: AtomicBool,
    process: Process,
}

impl WorkerPool {
    fn new(size: usize) -> Self {
        let workers = (0..size.min(sys::processors())).map(|_| OnceLock::new()).collect();
        let (spares, standby, threads, dismissed) = Default::default();
        let (queue, process) = (RunQueue::new(), Process::current());
        Self { size, workers, spares, standby, threads, queue, dismissed, process }
    }

    pub(super) fn workers(&self) -> impl Iterator<Item = &Arc<Worker>> {
        self.workers.iter().map_while(OnceLock::get)
    }

    /// Also in a child that a handler has forked.
    #[inline]
    pub(super) fn is_dismissed(&self) -> bool {
        self.dismissed.load(SeqCst) || !self.process.is_current()
    }

    #[inline]
    pub(super) fn has_spares(&self) -> bool {
        self.size > self.workers.len()
    }

    /// Whether a call that came now might find a thread.
    pub(super) fn may_have_free_thread(&self) -> bool {
        let is_free = |worker: &OnceLock<Arc<Worker>>| {
            worker.get().is_none_or(|worker| !worker.activity.now().is_in_handler())
        };
        self.has_spares() || self.workers.iter().any(is_free)
    }

    fn spawn(
        self: &Arc<Self>,
        threads: &mut Vec<JoinHandle<()>>,
        (name, stack): (&str, usize),
        body: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> io::Result<()> {
        let (pool, thread) = (self.clone(), std::thread::Builder::new().name(name.into()));
        threads.push(thread.stack_size(stack).spawn(move || sys::guard(|| (), || body(&pool)))?);
        Ok(())
    }

    /// Has a new thread go on for the caller, whose handler has called `pthread_exit`.
    pub(super) fn replace_thread(self: &Arc<Self>, body: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let mut threads = self.threads.lock();
        threads.retain(|thread| !thread.is_finished());
        if !self.is_dismissed()
            && let Err(error) = self.spawn(&mut threads, ("rdmarpc-worker", STACK), body)
        {
            drop(threads);
            log::error!("cannot start a worker thread: {error}");
            dismiss();
        }
    }

    /// See [`RunQueue::serve`].
    fn serve_as_spare(self: &Arc<Self>, has_claim: bool) {
        let mut goes_on = true;
        self.queue.serve(has_claim, |endpoint| {
            goes_on = worker::run_as_spare(&endpoint);
            goes_on && self.process.is_current()
        });
        if !goes_on {
            self.replace_thread(|pool| pool.serve_as_spare(false));
        }
    }

    /// Starts a worker with a reactor, if there is room for one.
    fn start_worker(self: &Arc<Self>) -> Option<&Arc<Worker>> {
        let mut threads = self.threads.lock();
        let started = self.workers().count();
        let room = !self.is_dismissed() && started + self.spares.load(Relaxed) < self.size;
        let place = self.workers.get(started).filter(|_| room)?;
        let mut start = || {
            let worker = Arc::new(Worker::new(Reactor::new()?));
            if self.standby.get().is_none() {
                let standby = Standby::new()?;
                self.spawn(&mut threads, ("rdmarpc-standby", STANDBY_STACK), |pool| {
                    pool.standby.wait().run(pool)
                })?;
                self.standby.get_or_init(|| standby);
            }
            let own = worker.clone();
            self.spawn(&mut threads, ("rdmarpc-worker", STACK), move |pool| own.run(pool))?;
            io::Result::Ok(place.get_or_init(|| worker))
        };
        start().inspect_err(|error| log::error!("cannot start a worker thread: {error}")).ok()
    }

    /// Starts a spare worker for an unclaimed call, if that leaves room for `reactors` others.
    fn start_spare(self: &Arc<Self>, reactors: usize) -> bool {
        let has_room = |reactors| reactors + self.spares.load(Relaxed) < self.size;
        has_room(reactors)
            && self.queue.add_spare(|| {
                let mut threads = self.threads.lock();
                let serve = |pool: &Arc<Self>| pool.serve_as_spare(true);
                has_room(reactors.max(self.workers().count()))
                    && !self.is_dismissed()
                    && (self.spawn(&mut threads, ("rdmarpc-worker", STACK), serve))
                        .map(|()| self.spares.fetch_add(1, Relaxed))
                        .inspect_err(|error| log::error!("cannot start a worker thread: {error}"))
                        .is_ok()
            })
    }

    /// The first reactor but `except`'s that has room for another endpoint, or else a new one.
    pub(super) fn reactor_with_room(
        self: &Arc<Self>,
        except: Option<&Arc<Worker>>,
    ) -> Option<Arc<Reactor>> {
        let now = Time::now();
        let others =
            || self.workers().filter(|worker| except.is_none_or(|it| !Arc::ptr_eq(it, worker)));
        let chosen = others().find(|worker| worker.has_room(now)).or_else(|| self.start_worker());
        Some(chosen?.reactor.clone())
    }

    /// Moves an endpoint to a worker's reactor, with its group. The other members follow as they have
    /// news.
    pub(super) fn transfer(&self, endpoint: &Arc<Endpoint>, to: Arc<Reactor>) {
        let is_elsewhere =
            |group: &Arc<Endpoint>| group.worker().is_none_or(|it| !Arc::ptr_eq(&it, &to));
        for endpoint in endpoint.group().filter(is_elsewhere).iter().chain([endpoint]) {
            endpoint.move_to(Some(to.clone()));
            // Either this sees that the workers are to end, or `dismiss` sees where the endpoint is.
            if self.is_dismissed() {
                endpoint.move_to(None);
            }
        }
    }

    /// Has any worker run `calls` more of the endpoint's. The caller is free to take `own` of them.
    pub(super) fn offer(self: &Arc<Self>, endpoint: &Arc<Endpoint>, calls: usize, own: usize) {
        if calls == 0 {
        } else if self.queue.push(endpoint, calls) {
            self.find_threads(own);
        } else {
            endpoint.move_to(None);
            withdraw_offers(endpoint);
        }
    }

    /// Finds threads for the unclaimed calls, of which the caller is free to take `own`.
    pub(super) fn find_threads(self: &Arc<Self>, own: usize) {
        while self.start_spare(self.workers.len()) {}
        let mut wanted = self.queue.unclaimed().saturating_sub(own);
        let is_free = |worker: &&Arc<Worker>| {
            !worker.activity.now().is_in_handler() && !worker.is_this_thread()
        };
        for worker in self.workers().filter(is_free).take(wanted) {
            worker.reactor.poller.wake();
            wanted -= 1;
        }
        // A reactor needs descriptors, and a spare worker does not.
        while wanted > 0
            && self.workers().count() + self.spares.load(Relaxed) < self.size
            && (self.start_worker().is_some() || self.start_spare(self.workers().count()))
        {
            wanted -= 1;
        }
    }
}

#[cfg(test)]
mod tests;

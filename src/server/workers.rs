//! The threads that run handlers, where the program or its user has asked for them.

use super::{Incoming, Xprt, dispatch};
use crate::config::config;
use crate::sys::{self, PerProcess, Process};
use crate::transport::spin::{Look, Spinner};
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// What handlers had on the main thread, under the usual `ulimit -s`.
const STACK: usize = 8 << 20;
const UNSET: usize = usize::MAX;

static COUNT: AtomicUsize = AtomicUsize::new(UNSET);

/// How many workers there may be. They start as calls need them.
#[inline]
pub fn count() -> usize {
    match COUNT.load(Ordering::Relaxed) {
        UNSET => config().threads,
        count => count,
    }
}

/// Overrides `RDMARPC_THREADS`. Surplus workers end as they fall idle.
pub fn set_count(count: usize) {
    COUNT.store(count, Ordering::Relaxed);
    if let Some(crew) = CREW.get() {
        let _state = crew.state.lock();
        crew.work.notify_all();
    }
}

#[derive(Default)]
struct State {
    queue: VecDeque<(Arc<Xprt>, Incoming)>,
    threads: usize,
    busy: usize,
    /// One idle worker polls the queue, which spares the next call a wake-up.
    polling: bool,
}

#[derive(Default)]
struct Crew {
    state: Mutex<State>,
    /// The queue's length, for the worker that polls.
    waiting: AtomicUsize,
    work: Condvar,
    idle: Condvar,
}

static CREW: PerProcess<Crew> = PerProcess::new();

pub fn submit(xprt: &Arc<Xprt>, call: Incoming) {
    let crew = CREW.get_or(Crew::default);
    xprt.jobs.fetch_add(1, Ordering::SeqCst);
    let mut state = crew.state.lock();
    if state.threads < count() && state.threads <= state.busy + state.queue.len() {
        let thread = std::thread::Builder::new().name("rdmarpc-worker".into()).stack_size(STACK);
        match thread.spawn(|| crew.work()) {
            Ok(_) => state.threads += 1,
            Err(error) => crate::log::error!("cannot start a worker thread: {error}"),
        }
    }
    if state.threads == 0 {
        drop(state);
        return run(xprt, call);
    }
    state.queue.push_back((xprt.clone(), call));
    crew.waiting.store(state.queue.len(), Ordering::Relaxed);
    let polled = state.polling && state.queue.len() == 1;
    drop(state);
    if !polled {
        crew.work.notify_one();
    }
}

/// Returns when every call that was submitted has been run.
pub fn wait_until_idle() {
    if let Some(crew) = CREW.get() {
        crew.idle.wait_while(&mut crew.state.lock(), |state| state.busy + state.queue.len() > 0);
    }
}

fn run(xprt: &Xprt, call: Incoming) {
    let twin = xprt.twin();
    // SAFETY: the twin is live, and only this thread has it.
    sys::guard(
        || (),
        || unsafe {
            dispatch::run_call(twin.c(), |header| twin.begin_call(twin.c(), call, header))
        },
    );
    twin.finish_call();
    xprt.retire(twin);
    xprt.jobs.fetch_sub(1, Ordering::SeqCst);
    xprt.close_if_doomed();
}

impl Crew {
    fn work(&self) {
        let (process, mut spinner) = (Process::current(), Spinner::new());
        let mut state = self.state.lock();
        loop {
            if let Some((xprt, call)) = state.queue.pop_front() {
                self.waiting.store(state.queue.len(), Ordering::Relaxed);
                state.busy += 1;
                drop(state);
                run(&xprt, call);
                drop(xprt);
                // The handler has forked, and this is the child.
                if !process.is_current() {
                    return;
                }
                state = self.state.lock();
                state.busy -= 1;
                self.idle.notify_all();
            } else if state.threads > count() {
                state.threads -= 1;
                return;
            } else if !self.poll(&mut state, &mut spinner) {
                self.work.wait(&mut state);
                spinner.woke();
            }
        }
    }

    /// Whether a call came while this worker polled.
    fn poll(&self, state: &mut MutexGuard<State>, spinner: &mut Spinner) -> bool {
        if !std::mem::replace(&mut state.polling, true) {
            let look = |_| {
                if self.waiting.load(Ordering::Relaxed) > 0 { Look::Done } else { Look::Nothing }
            };
            MutexGuard::unlocked(state, || spinner.spin(None, true, look));
            state.polling = false;
        }
        !state.queue.is_empty() || state.threads > count()
    }
}

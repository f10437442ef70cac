//! Ending a server without losing the calls that it has.

use super::{Endpoint, acceptor, connection, endpoints, event_loop};
use crate::sys::sync::Mutex;
use crate::sys::{PerProcess, Time};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// How often the connections are looked at. A reply that a device has been given leaves meanwhile.
const INTERVAL: Duration = Duration::from_millis(10);
const NONE: u64 = u64::MAX;
const UNTIMED: u64 = NONE - 1;

/// The deadline, in nanoseconds, of a drain that has been asked for and not begun.
static REQUESTED: AtomicU64 = AtomicU64::new(NONE);
static EXIT: OnceLock<fn()> = OnceLock::new();

struct Drain {
    /// A call of `svc_exit` ends it.
    exits: usize,
    deadline: Time,
    /// The transports that are no connections, and so have only been unregistered.
    others: Vec<Arc<Endpoint>>,
}

impl Drain {
    fn is_current(&self) -> bool {
        self.exits == endpoints::exits()
    }
}

static DRAIN: PerProcess<Mutex<Option<Drain>>> = PerProcess::new();

/// Begins a drain that ends in `exit`, after `milliseconds` at the latest unless those are negative. Safe
/// in a signal handler while `svc_run` runs.
pub fn request(milliseconds: i32, exit: fn()) {
    EXIT.get_or_init(|| exit);
    let now = (Time::now() - Time::ZERO).as_nanos() as u64;
    REQUESTED
        .fetch_min(u64::try_from(milliseconds).map_or(UNTIMED, |it| now + it * 1_000_000), SeqCst);
    if event_loop::is_in_svc_run() { event_loop::wake() } else { _ = begin_if_requested() }
}

#[inline(always)]
pub(super) fn begin_if_requested() -> bool {
    REQUESTED.load(SeqCst) != NONE && begin()
}

fn time_of(request: u64) -> Option<Time> {
    (request != NONE).then(|| Time::ZERO + Duration::from_nanos(request))
}

pub(super) fn is_on() -> bool {
    DRAIN.get().is_some_and(|drain| drain.lock().as_ref().is_some_and(Drain::is_current))
}

/// Whether no client is to be waited for any longer. The thread that serves may be held up by one, and not have
/// begun the drain. A signal handler that exits may have interrupted the lock's holder.
pub(super) fn is_late() -> bool {
    let begun = DRAIN.get().and_then(|drain| {
        drain.try_lock()?.as_ref().filter(|drain| drain.is_current()).map(|drain| drain.deadline)
    });
    begun.into_iter().chain(time_of(REQUESTED.load(SeqCst))).any(|it| Time::now() >= it)
}

/// A second request only brings the deadline forward.
#[cold]
fn begin() -> bool {
    let Some(deadline) = time_of(REQUESTED.swap(NONE, SeqCst)) else { return false };
    let mut drain = DRAIN.get_or(Mutex::default).lock();
    let is_timed = drain.is_some();
    drain.take_if(|drain| !drain.is_current());
    let current = drain.get_or_insert_with(|| Drain {
        exits: endpoints::exits(),
        deadline,
        others: Vec::new(),
    });
    current.deadline = current.deadline.min(deadline);
    drop(drain);
    if !is_timed {
        look(acceptor::endpoint());
    }
    true
}

fn look(timer: &Arc<Endpoint>) {
    let lock = DRAIN.get_or(Mutex::default);
    let Some((exits, deadline)) = lock.lock().as_ref().map(|it| (it.exits, it.deadline)) else {
        return;
    };
    if exits == endpoints::exits() {
        let is_late = Time::now() >= deadline;
        let (connections, others): (Vec<_>, Vec<_>) =
            endpoints::all().into_iter().partition(|it| connection::is_one(it));
        for endpoint in connections.iter().chain(&others) {
            // A loop of the program's must wait for the timer too.
            _ = endpoint.hold();
        }
        others.iter().for_each(Endpoint::unregister);
        connections.iter().for_each(|it| connection::drain(it, is_late));
        let mut drain = lock.lock();
        let Some(Drain { others: all_others, .. }) = &mut *drain else { return };
        all_others.extend(others);
        let is_owed = !is_late && all_others.iter().any(|it| it.has_deferred());
        if (!connections.is_empty() || is_owed) && timer.after(INTERVAL, look).is_ok() {
            return;
        }
    }
    let ended = lock.lock().take();
    ended.iter().flat_map(|drain| &drain.others).for_each(Endpoint::release);
    if exits == endpoints::exits() {
        EXIT.wait()();
    }
}

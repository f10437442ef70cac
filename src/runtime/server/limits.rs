//! How many connections a server has, and how long it keeps one that does nothing.

use super::{Endpoint, acceptor, connection, drain, endpoints, workers};
use crate::config::config;
use crate::runtime::stream::STALL;
use crate::sys::sync::Mutex;
use crate::sys::{PerProcess, Time};
use crate::{budget, stats};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// The process's memory limits are read again at a new connection, if this long has passed.
const LIMITS_AGE: Duration = Duration::from_secs(10);
/// Connections are looked at eight times within their timeout, and at least so often.
const LONGEST_INTERVAL: Duration = Duration::from_secs(2);
const UNSET: usize = usize::MAX;

/// A setting that the program can override.
pub struct Limit(AtomicUsize, fn() -> usize);

pub static MAX_CONNECTIONS: Limit = Limit(AtomicUsize::new(UNSET), || config().max_connections);
/// In seconds.
pub static IDLE_TIMEOUT: Limit = Limit(AtomicUsize::new(UNSET), || config().idle_timeout);

impl Limit {
    pub fn get(&self) -> usize {
        Some(self.0.load(Relaxed)).filter(|&value| value != UNSET).unwrap_or_else(self.1)
    }

    pub fn set(&self, value: usize) {
        self.0.store(value, Relaxed);
        endpoints::all().iter().filter(|it| connection::is_one(it)).for_each(watch_if_wanted);
    }
}

static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

/// Counts a connection for as long as it is open.
pub(super) struct Counted(());

impl Counted {
    pub fn new() -> Self {
        static READ: PerProcess<Mutex<Time>> = PerProcess::new();
        let (now, mut next) = (Time::now(), READ.get_or(Mutex::default).lock());
        if now >= *next {
            *next = now + LIMITS_AGE;
            budget::read_limits(workers::count());
        }
        CONNECTIONS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        CONNECTIONS.fetch_sub(1, Relaxed);
    }
}

/// Fails with the reason if a new connection is to be refused.
pub(super) fn admit() -> Result<(), String> {
    let refusal = match MAX_CONNECTIONS.get() {
        _ if drain::is_on() => "the server is draining".into(),
        most @ 1.. if CONNECTIONS.load(Relaxed) >= most => {
            format!("the server has its limit of {most} connections")
        }
        _ => return Ok(()),
    };
    stats::DROPPED_CONNECTIONS.add(1);
    Err(refusal)
}

static IS_TIMED: PerProcess<AtomicBool> = PerProcess::new();

/// For a new connection, and for one that holds memory. Sees that it is closed if it does nothing.
pub(super) fn watch_if_wanted(endpoint: &Arc<Endpoint>) {
    if is_wanted()
        && endpoint.hold().is_ok()
        && !IS_TIMED.get_or(AtomicBool::default).swap(true, Relaxed)
    {
        set_timer();
    }
}

fn is_wanted() -> bool {
    IDLE_TIMEOUT.get() > 0 || budget::is_short()
}

fn idle_timeout() -> Duration {
    Some(IDLE_TIMEOUT.get() as u64).filter(|&it| it > 0).map_or(Duration::MAX, Duration::from_secs)
}

fn set_timer() {
    let is_set = acceptor::endpoint().after(LONGEST_INTERVAL.min(idle_timeout() / 8), look).is_ok();
    IS_TIMED.get_or(AtomicBool::default).store(is_set, Relaxed);
}

fn look(_: &Arc<Endpoint>) {
    IS_TIMED.get_or(AtomicBool::default).store(false, Relaxed);
    let (now, idle) = (Time::now(), idle_timeout());
    for endpoint in endpoints::all().iter().filter(|it| connection::is_one(it)) {
        // libtirpc would have given up on such a client by now.
        let stalled = if budget::is_short() { STALL } else { Duration::MAX };
        connection::close_if_quiet(endpoint, now, idle, stalled);
        watch_if_wanted(endpoint);
    }
}

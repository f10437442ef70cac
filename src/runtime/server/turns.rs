//! Taking turns, while one client after another holds a thread up until it loses its connection.
//!
//! Each such client costs the thread its whole grace, so a round of a thousand would keep the others
//! waiting for minutes. Therefore the grace shrinks, and a connection waits for a turn before its next
//! call. One that survives its turn needs no other.

use super::{Endpoint, acceptor, connection, workers};
use crate::stats;
use crate::sys::sync::Mutex;
use crate::sys::{PerProcess, Time, fresh_number};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

/// How far a client may fall behind the minimum rate, after none, one, and more have been too slow.
const GRACE: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_millis(500), Duration::from_millis(250)];
/// Slow clients are forgotten when there has been none for this long.
const MEMORY: Duration = Duration::from_secs(10);
/// Turns are this far apart. After a slow client, those that have had theirs get the second to themselves.
const SPACING: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(100)];

/// Names the present spell of turns. Zero if there is none.
static SPELL: AtomicU32 = AtomicU32::new(0);

/// What a connection is known by when it begins to wait.
#[derive(Clone, Copy)]
pub struct Demand {
    /// The calls that it has made.
    pub served: u64,
    /// Its calls that wait, and then the bytes that do.
    pub queued: (usize, usize),
}

#[derive(Default)]
struct Queue {
    /// The slow clients that are remembered, and when the last was dropped.
    slow: usize,
    last_slow: Time,
    /// Oldest first.
    waiting: Vec<(Demand, Weak<Endpoint>)>,
    given: usize,
    is_timed: bool,
}

static QUEUE: PerProcess<Mutex<Queue>> = PerProcess::new();

impl Queue {
    fn recently_slow(&self) -> usize {
        if Time::now() < self.last_slow + MEMORY { self.slow } else { 0 }
    }

    fn is_over(&self) -> bool {
        self.recently_slow() == 0 && self.waiting.is_empty()
    }

    /// In rotation: the one that has been served most, the one that asks least, the newest, and the oldest. So
    /// a good client is soon found among a backlog of bad ones, and none waits for ever.
    fn next(&mut self) -> Option<Weak<Endpoint>> {
        let newest = self.waiting.len().checked_sub(1)?;
        self.given += 1;
        let index = match self.given % 4 {
            1 => (0..=newest).max_by_key(|&index| self.waiting[index].0.served)?,
            2 => (0..=newest).min_by_key(|&index| self.waiting[index].0.queued)?,
            3 => newest,
            _ => 0,
        };
        Some(self.waiting.remove(index).1)
    }

    fn set_timer(&mut self, delay: Duration) {
        self.is_timed = acceptor::endpoint().after(delay, give_turn).is_ok();
    }
}

/// A connection whose last turn was of another spell must [wait](wait) for one.
#[inline(always)]
pub fn spell() -> u32 {
    SPELL.load(Relaxed)
}

pub fn grace() -> Duration {
    GRACE[QUEUE.get().map_or(0, |queue| queue.lock().recently_slow()).min(GRACE.len() - 1)]
}

pub fn are_awaited() -> bool {
    spell() != 0 && QUEUE.get().is_some_and(|queue| !queue.lock().waiting.is_empty())
}

/// A client loses its connection for holding a thread up.
pub fn note_slow_client() {
    stats::DROPPED_CONNECTIONS.add(1);
    let queue = &mut *QUEUE.get_or(Mutex::default).lock();
    (queue.slow, queue.last_slow) = (queue.recently_slow() + 1, Time::now());
    if queue.slow >= GRACE.len() - 1
        && spell() == 0
        && acceptor::endpoint().after(MEMORY, end_spell).is_ok()
    {
        SPELL.store(fresh_number() | 1, Relaxed);
        super::mode::note_change();
    }
}

fn end_spell(timer: &Arc<Endpoint>) {
    let queue = QUEUE.get_or(Mutex::default).lock();
    if queue.is_over() || timer.after(MEMORY, end_spell).is_err() {
        SPELL.store(0, Relaxed);
    }
}

/// Queues a connection. False if it can go on at once.
pub fn wait(endpoint: &Arc<Endpoint>, demand: Demand) -> bool {
    let queue = &mut *QUEUE.get_or(Mutex::default).lock();
    // A forked child has the spell without its timer.
    if queue.is_over() {
        SPELL.store(0, Relaxed);
        return false;
    }
    if !queue.is_timed {
        queue.set_timer(SPACING[0]);
    }
    let waits = queue.is_timed && endpoint.hold().is_ok();
    queue.waiting.extend(waits.then(|| (demand, Arc::downgrade(endpoint))));
    waits
}

fn give_turn(_: &Arc<Endpoint>) {
    let is_busy = workers::has_unclaimed_calls();
    let mut queue = QUEUE.get_or(Mutex::default).lock();
    let rest = queue.last_slow + SPACING[1] - Time::now();
    let next = (rest.is_zero() && !is_busy).then(|| queue.next()).flatten();
    queue.is_timed = false;
    if !queue.waiting.is_empty() {
        queue.set_timer(rest.max(SPACING[0]));
    }
    drop(queue);
    if let Some(endpoint) = next.and_then(|next| next.upgrade()) {
        connection::give_turn(&endpoint);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_first_call_in_the_middle_of_a_backlog_has_its_turn_within_a_rotation() {
        for given in 0..4 {
            let waiter = |index: usize| {
                let queued =
                    [(64, 3000), (1, 9000), (1, 40)][if index == 500 { 2 } else { index % 2 }];
                (Demand { served: u64::from(index < 100), queued }, Weak::new())
            };
            let mut queue =
                Queue { waiting: (0..1000).map(waiter).collect(), given, ..Queue::default() };
            assert_eq!(std::iter::from_fn(|| queue.next()).take(4).count(), 4);
            assert!(queue.waiting.iter().all(|(demand, _)| demand.queued != (1, 40)));
        }
    }
}

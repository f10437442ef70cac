//! One doorbell for several Sends.
//!
//! While messages wait to be received, their answers will soon follow, so a Send may be held for
//! them. That is a bet, since the program runs in between. A thread posts what is held too long, and
//! a link that loses the bet makes it more and more rarely.

use super::queue_pair::{SendQueue, WorkRequest};
use crate::sys::Time;
use crate::sys::sync::Mutex;
use crate::sys::ticker::{Ticked, Ticker};
use std::io;
use std::sync::Arc;
use std::time::Duration;

/// The most Sends for one doorbell. They are also at most an eighth of the credits, so that the peer
/// has the rest to work on.
const MOST: usize = 8;
/// On an adapter, a batch that takes longer to gather is not worth its doorbells. Those of a software
/// device are system calls.
const PATIENCE: Duration = Duration::from_micros(50);
/// After a pause, so many chances pass unless a whole batch is in sight, since the thread has a cost.
const WARM_UP: u32 = 32;
/// The most chances that pass after a lost bet.
const MOST_SKIPPED: u32 = 4096;

static OVERDUE: Ticker<Held> = Ticker::new("rdmarpc-batch", Duration::from_millis(1));

struct Held(Mutex<State>);

struct State {
    /// Empty once the pair may be gone.
    chain: Vec<WorkRequest>,
    queue: SendQueue,
    /// Whether a batch has begun since the last tick.
    is_fresh: bool,
    is_ticked: bool,
}

// SAFETY: the requests point only at what the link keeps for them, and any thread may post them.
unsafe impl Send for State {}

impl State {
    fn post(&mut self) -> io::Result<()> {
        // SAFETY: the link empties the chain before it lets go of the pair, or of what is named.
        let posted = unsafe { self.queue.post(&mut self.chain) };
        self.chain.clear();
        posted
    }
}

impl Ticked for Held {
    fn tick(&self) -> bool {
        let state = &mut *self.0.lock();
        state.is_ticked = std::mem::take(&mut state.is_fresh);
        if !state.is_ticked && !state.chain.is_empty() && state.post().is_err() {
            // SAFETY: the pair was live, since there was a chain, and the lock keeps it so.
            unsafe { state.queue.fail() };
        }
        state.is_ticked
    }
}

pub struct Batch {
    held: Option<Arc<Held>>,
    queue: SendQueue,
    /// How many times requests have been held since the link's last doorbell, and the most times.
    count: usize,
    most: usize,
    began: Time,
    /// Zero if there can be no thread, and so no batch.
    patience: Duration,
    warming: u32,
    skipping: u32,
    next_skip: u32,
}

impl Batch {
    pub fn new(queue: SendQueue, is_software: bool) -> Self {
        let patience = if is_software { Duration::MAX } else { PATIENCE };
        let (held, count, most, began, warming, skipping) = Default::default();
        Self { held, queue, count, most, began, patience, warming, skipping, next_skip: 1 }
    }

    pub fn set_credits(&mut self, credits: usize) {
        if !self.patience.is_zero() {
            self.most = MOST.min(credits / 8).saturating_sub(1);
        }
    }

    /// Whether another Send could be held.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.count < self.most
    }

    #[inline(always)]
    pub fn is_holding(&self) -> bool {
        self.count > 0
    }

    /// Posts `chain` behind what is held. If some `more` Sends are to follow, it may hold this too.
    ///
    /// The pair must be live, and it and what the requests name must stay so until they finish, or
    /// until [`discard`](Self::discard).
    #[inline(always)]
    pub unsafe fn post(&mut self, chain: &mut [WorkRequest], more: usize) -> io::Result<()> {
        if more == 0 && !self.is_holding() {
            return self.queue.post(chain);
        }
        self.post_or_hold(chain, more)
    }

    #[inline(never)]
    unsafe fn post_or_hold(&mut self, chain: &mut [WorkRequest], more: usize) -> io::Result<()> {
        let hold = more > 0 && self.has_room();
        if !(self.is_holding() || hold && self.begin(more)) {
            return self.queue.post(chain);
        }
        let mut state = self.held.as_ref().expect("a batch has begun").0.lock();
        let is_overdue = self.is_holding() && state.chain.is_empty();
        state.chain.extend(chain.iter().map(|request| std::ptr::read(request)));
        // The thread may have given up on it since it began.
        if hold && !is_overdue && state.is_ticked {
            self.count += 1;
            return Ok(());
        }
        let posted = if state.chain.is_empty() { Ok(()) } else { state.post() };
        drop(state);
        self.count = 0;
        if is_overdue || Time::now() - self.began > self.patience {
            (self.skipping, self.next_skip) =
                (self.next_skip, MOST_SKIPPED.min(2 * self.next_skip));
        } else {
            self.next_skip = (self.next_skip / 2).max(1);
        }
        posted
    }

    /// False if this chance is to pass.
    fn begin(&mut self, more: usize) -> bool {
        if self.skipping > 0 {
            self.skipping -= 1;
            return false;
        }
        let new = || {
            let (chain, queue) = (Vec::new(), self.queue.clone());
            Held(Mutex::new(State { chain, queue, is_fresh: false, is_ticked: false }))
        };
        let held = self.held.get_or_insert_with(|| new().into());
        let state = &mut *held.0.lock();
        if !state.is_ticked {
            self.warming += 1;
            if self.warming < WARM_UP && more < MOST - 1 {
                return false;
            }
            OVERDUE.add(held);
            (self.warming, state.is_ticked) = (0, true);
            if !OVERDUE.start() {
                (self.most, self.patience) = (0, Duration::ZERO);
                return false;
            }
        }
        (state.is_fresh, self.began) = (true, Time::now());
        true
    }

    pub fn discard(&mut self) {
        self.count = 0;
        if let Some(held) = self.held.take() {
            held.0.lock().chain.clear();
        }
    }
}

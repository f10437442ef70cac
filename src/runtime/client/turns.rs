//! Taking turns on a channel, first come first served.
//!
//! Waking the next thread costs as much as dozens of quick calls. A thread that makes one call
//! after another may therefore take the turn back for a short while, without waking anybody. In
//! case it does not come back, one of the waiters sleeps with a timer.
//!
//! While no thread waits, one word says who has the turn, and the lock is not taken.

use crate::sys::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sys::sync::atomic::{AtomicBool, AtomicUsize};
use crate::sys::sync::{Event, Inherit, ProcessGuard, ProcessMutex, replace_inherited};
use crate::sys::{self, Process, Time, sanitizer, this_thread};
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// How long a thread may go on taking the turn back while others wait.
const QUANTUM: Duration = Duration::from_micros(20);
/// A thread that asked again this soon after its last turn is expected to do so again.
const PROMPT: Duration = Duration::from_micros(3);
/// How often the waiter with the timer looks.
const WATCH: Duration = Duration::from_millis(1);
/// Each time that it finds the turn unused, this many are passed on at once. Waking a thread that
/// often costs about what was lost.
const PENALTY: u32 = 1000;

/// Values of the word, beside a holder's [`name`]. With the second, the state says who has the turn.
const FREE: usize = 0;
const CONTENDED: usize = 1;
/// Addresses leave the bits from here on free.
const PROCESS_SHIFT: u32 = 48;

/// This thread's, which no thread of a child has.
#[inline(always)]
fn name() -> usize {
    this_thread() | process_bits()
}

#[inline(always)]
fn process_bits() -> usize {
    (Process::current().number() as usize + 1) << PROCESS_SHIFT
}

thread_local! {
    /// When this thread last ended a turn that others waited for.
    static RELEASED: Cell<Time> = const { Cell::new(Time::ZERO) };
}

struct Waiter {
    thread: usize,
    woken: Arc<Event>,
}

#[derive(Default)]
struct State {
    holder: Option<usize>,
    /// The thread that may take the turn back, and until when.
    quantum: Option<(usize, Time)>,
    queue: VecDeque<Waiter>,
    /// The waiter that sleeps with a timer.
    watcher: Option<usize>,
    /// The turns that others have waited for, and all that have ended under the lock.
    turns: u32,
    ended: u32,
    penalty: u32,
}

impl Inherit for State {
    fn inherit(&mut self, intact: bool) {
        replace_inherited(self, Self::default(), intact);
    }
}

impl State {
    /// Gives the turn to the first waiter, which is to be woken.
    fn pass_on(&mut self) -> Option<Arc<Event>> {
        let next = self.queue.pop_front();
        (self.holder, self.quantum) = (next.as_ref().map(|next| next.thread), None);
        self.watcher = self.watcher.filter(|_| self.watcher != self.holder);
        next.map(|next| next.woken)
    }

    /// A waiter gives up, though it may just have been given the turn, or be the one with the timer.
    fn withdraw(&mut self, thread: usize) {
        self.queue.retain(|waiter| waiter.thread != thread);
        self.watcher = self.watcher.filter(|watcher| *watcher != thread);
        if self.holder.is_none_or(|holder| holder == thread)
            && let Some(next) = self.pass_on()
        {
            next.signal();
        }
    }
}

pub struct Turns {
    word: AtomicUsize,
    state: ProcessMutex<State>,
    /// Nobody need wait. Changed under the lock.
    open: AtomicBool,
}

pub struct TimedOut;

pub struct Turn<'a> {
    turns: &'a Turns,
    /// What the word holds for it, unless it is contended.
    name: usize,
    prompt: bool,
}

impl Turns {
    pub fn new() -> Self {
        // ThreadSanitizer sees only the lock.
        let word = if sanitizer::is_present() { CONTENDED } else { FREE };
        Self { word: word.into(), state: ProcessMutex::new(State::default()), open: false.into() }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.open.load(Relaxed)
    }

    #[cold]
    pub fn set_open(&self, open: bool) {
        let mut state = self.state.lock();
        self.open.store(open, Relaxed);
        if open {
            state.watcher = None;
            state.queue.drain(..).for_each(|waiter| waiter.woken.signal());
        }
    }

    /// Has the state say who has the turn.
    fn lock(&self) -> ProcessGuard<'_, State> {
        let mut state = self.state.lock();
        if self.word.load(Relaxed) != CONTENDED {
            let word = self.word.swap(CONTENDED, AcqRel);
            state.holder = Some(word).filter(|word| (word ^ process_bits()) >> PROCESS_SHIFT == 0);
        }
        state
    }

    /// Has the word say it again, if nobody has the turn or waits.
    fn unlock(&self, state: ProcessGuard<State>) {
        if state.holder.is_none() && state.queue.is_empty() && !sanitizer::is_present() {
            self.word.store(FREE, Release);
        }
    }

    /// The turn, if one is needed and nobody has it or waits.
    #[inline(always)]
    pub fn try_take(&self) -> Option<Turn<'_>> {
        let name = name();
        if self.is_open() || self.word.compare_exchange(FREE, name, Acquire, Relaxed).is_err() {
            return None;
        }
        Some(Turn { turns: self, name, prompt: false })
    }

    /// `None` if no turn is needed, or this thread has it already. A thread that is cancelled while
    /// it waits must not go on to make its call, so it unwinds to the [guard](crate::sys::guard).
    #[inline]
    pub fn take(&self) -> Option<Turn<'_>> {
        if self.is_open() {
            None
        } else {
            self.try_take().or_else(|| self.contend(name(), None).ok()?)
        }
    }

    /// The same, but gives up at the deadline, if there is one.
    pub fn take_by(&self, deadline: Option<Time>) -> Result<Option<Turn<'_>>, TimedOut> {
        match self.try_take() {
            None if !self.is_open() => self.contend(name(), deadline),
            turn => Ok(turn),
        }
    }

    /// Returns when the thread that has the turn now, unless that is this one, no longer touches it.
    pub fn await_holder(&self) {
        let look = || {
            let state = self.lock();
            let seen = state.holder.filter(|&holder| holder != name()).map(|_| state.ended);
            self.unlock(state);
            seen
        };
        let (first, mut nap) = (look(), Duration::from_micros(20));
        while first.is_some() && look() == first {
            sys::sleep(nap);
            nap = (nap * 2).min(10 * WATCH);
        }
    }

    #[inline(never)]
    fn contend(&self, me: usize, deadline: Option<Time>) -> Result<Option<Turn<'_>>, TimedOut> {
        let prompt = Time::now() - RELEASED.get() < PROMPT;
        let mut state = self.lock();
        if self.is_open() || state.holder == Some(me) {
            self.unlock(state);
            return Ok(None);
        }
        let is_mine = state.quantum.is_some_and(|(thread, _)| thread == me);
        if state.holder.is_none() && (is_mine || state.queue.is_empty()) {
            state.holder = Some(me);
            return Ok(Some(Turn { turns: self, name: me, prompt }));
        }
        let woken = Arc::new(Event::default());
        state.queue.push_back(Waiter { thread: me, woken: woken.clone() });
        if prompt && state.penalty == 0 {
            state.watcher.get_or_insert(me);
        }
        loop {
            let (watching, turns) = (state.watcher == Some(me), state.turns);
            let until = watching.then(|| Time::now() + WATCH).into_iter().chain(deadline).min();
            let waited = state.unlocked(|| woken.wait_cancellably(until));
            let Ok(signalled) = waited else {
                state.withdraw(me);
                drop(state);
                std::panic::resume_unwind(Box::new(()));
            };
            if signalled {
                let is_mine = state.holder == Some(me);
                return Ok(is_mine.then(|| Turn { turns: self, name: me, prompt }));
            }
            if deadline.is_some_and(|deadline| deadline <= Time::now()) {
                state.withdraw(me);
                self.unlock(state);
                return Err(TimedOut);
            }
            if state.watcher == Some(me) && state.turns == turns {
                // Either calls are slow, so that a quantum gains nothing, or the turn lies unused.
                state.watcher = None;
                if state.holder.is_none() {
                    state.penalty = PENALTY;
                    if let Some(next) = state.pass_on() {
                        next.signal();
                    }
                }
            }
        }
    }
}

impl Drop for Turn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.turns.word.compare_exchange(self.name, FREE, Release, Relaxed).is_err() {
            self.turns.hand_over(self.name, self.prompt);
        }
    }
}

impl Turns {
    #[inline(never)]
    fn hand_over(&self, me: usize, prompt: bool) {
        let mut state = self.lock();
        state.ended = state.ended.wrapping_add(1);
        // A turn that was taken before a fork means nothing in the child.
        if state.holder.take_if(|holder| *holder == me).is_none() || state.queue.is_empty() {
            return self.unlock(state);
        }
        let now = Time::now();
        (state.turns, state.penalty) =
            (state.turns.wrapping_add(1), state.penalty.saturating_sub(1));
        let (_, end) = *state.quantum.get_or_insert((me, now + QUANTUM));
        if prompt && state.watcher.is_some() && now < end {
            return RELEASED.set(now);
        }
        let next = state.pass_on();
        drop(state);
        if let Some(next) = next {
            next.signal();
        }
        RELEASED.set(Time::now());
    }
}

#[cfg(test)]
mod tests;

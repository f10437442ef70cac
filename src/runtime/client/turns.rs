//! Taking turns on a channel, first come first served.
//!
//! Waking the next thread costs as much as dozens of quick calls. A thread that makes one call
//! after another may therefore take the turn back for a short while, without waking anybody. In
//! case it does not come back, one of the waiters sleeps with a timer.

use crate::sys::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sys::sync::{Event, Inherit, ProcessGuard, ProcessMutex, replace_inherited};
use crate::sys::{Time, this_thread};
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
    turns: u32,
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
    state: ProcessMutex<State>,
    /// Nobody need wait. Changed under the lock.
    open: AtomicBool,
}

pub struct Turn<'a> {
    turns: &'a Turns,
    prompt: bool,
}

impl Turns {
    pub fn new() -> Self {
        Self { state: ProcessMutex::new(State::default()), open: false.into() }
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

    /// `None` if no turn is needed, or this thread has it already. A thread that is cancelled while
    /// it waits must not go on to make its call, so it unwinds to the [guard](crate::sys::guard).
    #[inline]
    pub fn take(&self) -> Option<Turn<'_>> {
        if self.is_open() {
            return None;
        }
        let (me, mut state) = (this_thread(), self.state.lock());
        if state.holder.is_none() && state.queue.is_empty() {
            state.holder = Some(me);
            return Some(Turn { turns: self, prompt: false });
        }
        drop(state);
        self.contend(me)
    }

    #[inline(never)]
    fn contend(&self, me: usize) -> Option<Turn<'_>> {
        let prompt = Time::now() - RELEASED.get() < PROMPT;
        let mut state = self.state.lock();
        if self.is_open() || state.holder == Some(me) {
            return None;
        }
        let is_mine = state.quantum.is_some_and(|(thread, _)| thread == me);
        if state.holder.is_none() && (is_mine || state.queue.is_empty()) {
            state.holder = Some(me);
            return Some(Turn { turns: self, prompt });
        }
        let woken = Arc::new(Event::default());
        state.queue.push_back(Waiter { thread: me, woken: woken.clone() });
        if prompt && state.penalty == 0 {
            state.watcher.get_or_insert(me);
        }
        loop {
            let (watching, turns) = (state.watcher == Some(me), state.turns);
            let waited =
                state.unlocked(|| woken.wait_cancellably(watching.then(|| Time::now() + WATCH)));
            let Ok(signalled) = waited else {
                state.withdraw(me);
                drop(state);
                std::panic::resume_unwind(Box::new(()));
            };
            if signalled {
                return (state.holder == Some(me)).then(|| Turn { turns: self, prompt });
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
    #[inline]
    fn drop(&mut self) {
        let mut state = self.turns.state.lock();
        let holder = state.holder.take();
        if let Some(me) = holder.filter(|_| !state.queue.is_empty()) {
            self.hand_over(state, me);
        }
    }
}

impl Turn<'_> {
    #[inline(never)]
    fn hand_over(&self, mut state: ProcessGuard<State>, me: usize) {
        let now = Time::now();
        (state.turns, state.penalty) =
            (state.turns.wrapping_add(1), state.penalty.saturating_sub(1));
        let (_, end) = *state.quantum.get_or_insert((me, now + QUANTUM));
        if self.prompt && state.watcher.is_some() && now < end {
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

//! Calls on offer to any worker. Endpoints take turns, however many calls each has.

use crate::sys::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use crate::sys::sync::{Event, Mutex};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::Arc;

struct State<T> {
    turns: VecDeque<Arc<T>>,
    /// How many calls each of those has, by address.
    calls: FxHashMap<usize, usize>,
    total: usize,
    /// The spare workers that sleep, and how many have been woken or started for a call.
    idle: Vec<Arc<Event>>,
    coming: usize,
    closed: bool,
}

pub struct RunQueue<T> {
    state: Mutex<State<T>>,
    /// The calls that no spare worker is coming for. Reactors read it without the lock.
    unclaimed: AtomicUsize,
}

impl<T> State<T> {
    fn pop(&mut self) -> Option<Arc<T>> {
        let item = self.turns.pop_front()?;
        let key = Arc::as_ptr(&item).addr();
        if let Some(more @ 2..) = self.calls.remove(&key) {
            self.calls.insert(key, more - 1);
            self.turns.push_back(item.clone());
        }
        self.total -= 1;
        Some(item)
    }
}

impl<T> RunQueue<T> {
    pub fn new() -> Self {
        let (turns, calls, total, idle, coming, closed) = Default::default();
        let state = Mutex::new(State { turns, calls, total, idle, coming, closed });
        Self { state, unclaimed: 0.into() }
    }

    fn with<R>(&self, action: impl FnOnce(&mut State<T>) -> R) -> R {
        let state = &mut *self.state.lock();
        let result = action(state);
        self.unclaimed.store(state.total.saturating_sub(state.coming), SeqCst);
        result
    }

    #[inline]
    pub fn unclaimed(&self) -> usize {
        self.unclaimed.load(SeqCst)
    }

    /// Offers `calls` more of `item`, and wakes spare workers for them. False once it is closed.
    pub fn push(&self, item: &Arc<T>, calls: usize) -> bool {
        let woken = self.with(|state| {
            if state.closed {
                return None;
            }
            *state.calls.entry(Arc::as_ptr(item).addr()).or_insert_with(|| {
                state.turns.push_back(item.clone());
                0
            }) += calls;
            state.total += calls;
            let wanted = state.total.saturating_sub(state.coming).min(state.idle.len());
            state.coming += wanted;
            Some(state.idle.split_off(state.idle.len() - wanted))
        });
        woken.inspect(|woken| woken.iter().for_each(|spare| spare.signal())).is_some()
    }

    /// For a worker that has a reactor: a call that would otherwise wait.
    pub fn try_pop(&self) -> Option<Arc<T>> {
        self.with(|state| (state.total > state.coming).then(|| state.pop()).flatten())
    }

    /// If a call is unclaimed, claims it for a spare worker that `start` makes; false if it does not.
    pub fn add_spare(&self, start: impl FnOnce() -> bool) -> bool {
        let claim = |state: &mut State<T>| (state.total > state.coming).then(|| state.coming += 1);
        self.with(claim).is_some()
            && (start()
                || self.with(|state| {
                    state.coming -= 1;
                    false
                }))
    }

    /// The life of a spare worker, which `has_claim` if `add_spare` has started it. `run` tells whether
    /// to go on.
    pub fn serve(&self, has_claim: bool, mut run: impl FnMut(Arc<T>) -> bool) {
        let (woken, mut coming) = (Arc::new(Event::default()), has_claim);
        loop {
            let next = self.with(|state| {
                state.coming -= usize::from(coming);
                let item = state.pop();
                if item.is_none() && !state.closed {
                    state.idle.push(woken.clone());
                }
                (!state.closed).then_some(item)
            });
            coming = match next {
                Some(None) => woken.wait(None),
                Some(Some(item)) => match run(item) {
                    true => false,
                    false => return,
                },
                None => return,
            };
        }
    }

    /// Ends the spare workers as they fall idle. Returns the items that still had calls on offer.
    pub fn close(&self) -> VecDeque<Arc<T>> {
        self.with(|state| {
            (state.closed, state.total) = (true, 0);
            state.coming += state.idle.len();
            state.idle.drain(..).for_each(|spare| spare.signal());
            std::mem::take(&mut state.turns)
        })
    }
}

#[cfg(test)]
mod tests;

//! Polling before a sleep, within a budget.
//!
//! A wait that ends while polling earns what the sleep would have cost, and polling spends it. A
//! thread therefore never uses much more of a processor than if it always slept.

use crate::config::{Polling, config};
use crate::sys::{self, Time, thread_state};
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// What a sleep and its wake-up cost the two ends, where system calls are quick.
const SLEEP_COST: Duration = Duration::from_micros(12);
/// A system call that takes longer than this is emulated, and then a sleep costs this many,
const SLOW_SYSTEM_CALL: Duration = Duration::from_nanos(700);
const SLEEP_IN_SYSTEM_CALLS: u32 = 300;
/// up to this.
const DEAREST_SLEEP: Duration = Duration::from_micros(500);
/// Bytes that a socket would move in a microsecond. A long message earns that time too.
const BYTES_PER_MICROSECOND: usize = 4 << 10;

/// How long to poll before offering the core to another thread.
const TURN: Duration = Duration::from_micros(10);
/// A yield that is quicker than the first of these ran no other thread, and one that is slower
/// than the second counts as if it did. In between, the kernel is asked.
const SWITCHED: [Duration; 2] = [Duration::from_micros(1), Duration::from_micros(5)];
/// On a shared core a wait polls this long, which is enough if the peer is running on another,
const SHARED_TURN: Duration = Duration::from_micros(3);
/// and the thread keeps the core this long over several waits.
const SLICE: Duration = Duration::from_micros(30);
/// While such polls fail, more and more waits yield at once, up to this many for each that polls.
const MOST_SKIPPED: u8 = 64;
/// A yield that takes this long fed a thread that does not yield back. A sleeper would have been
/// woken ahead of it.
const STARVED: Duration = Duration::from_millis(1);
/// Then there is no yield for this many times as long.
const REST: u32 = 50;

/// After a sleep, so many waits in a row earn nothing if they end at their first look.
const UNEARNED: u8 = 8;

/// So many cheap polls are made between two readings of the clock.
pub const BURST: u32 = 16;

/// What one look found.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PollStatus {
    Nothing,
    /// Work towards the event, which starts the wait afresh.
    Progress,
    Done,
}

pub fn sleep_cost() -> Duration {
    static NANOSECONDS: AtomicU32 = AtomicU32::new(0);
    if NANOSECONDS.load(Relaxed) == 0 {
        let time_one = |_| {
            let before = Time::now();
            std::hint::black_box(std::process::id());
            Time::now() - before
        };
        let cost = match (0..3).map(time_one).min().unwrap_or_default() {
            call if call > SLOW_SYSTEM_CALL => DEAREST_SLEEP.min(call * SLEEP_IN_SYSTEM_CALLS),
            _ => SLEEP_COST,
        };
        NANOSECONDS.store(cost.as_nanos() as u32, Relaxed);
    }
    Duration::from_nanos(NANOSECONDS.load(Relaxed).into())
}

thread_state! {
    /// The bytes of long messages that this thread has handled since it last had to wait long.
    static MOVED: Cell<usize>;
}

/// Notes a message that this thread has sent or received.
#[inline]
pub fn note_message(len: usize) {
    if len >= BYTES_PER_MICROSECOND {
        MOVED.set(MOVED.get().saturating_add(len));
    }
}

/// In nanoseconds.
#[derive(Clone, Copy)]
struct Budget {
    sleep_cost: u64,
    balance: u64,
    /// The waits in a row that have ended in a sleep.
    sleeps: u32,
}

impl Budget {
    /// In sleeps: the most that is saved up, the most for one wait, and the least that is worth
    /// trying, since the peer may have to be woken first.
    const MOST: u64 = 100;
    const MOST_AT_ONCE: u64 = 10;
    const LEAST_AT_ONCE: u64 = 6;

    fn new(sleep_cost: Duration) -> Self {
        let sleep_cost = sleep_cost.as_nanos() as u64;
        Self { sleep_cost, sleeps: 0, balance: 2 * Self::MOST_AT_ONCE * sleep_cost }
    }

    /// A wait may poll this long for nothing, so that it notices a peer that is quick again.
    fn free(&self) -> u64 {
        self.sleep_cost / 6
    }

    /// How long the next wait may poll. It earns a little, so that there is a try now and then.
    #[inline]
    fn allowance(&mut self, earned: u64) -> u64 {
        self.balance =
            (self.balance + earned + self.sleep_cost / 16).min(Self::MOST * self.sleep_cost);
        match self.balance >= Self::LEAST_AT_ONCE * self.sleep_cost {
            true => self.balance.min(Self::MOST_AT_ONCE * self.sleep_cost + earned),
            // Where the peer shares the processor, even that is waste.
            false if self.sleeps < 8 || self.sleeps.is_multiple_of(4) => self.free(),
            false => 0,
        }
    }

    #[inline]
    fn settle(&mut self, polled: u64, succeeded: bool) {
        let earned = if succeeded { self.sleep_cost } else { 0 };
        self.sleeps = if succeeded { 0 } else { self.sleeps.wrapping_add(1) };
        let spent = if polled > 2 * self.free() { polled } else { 0 };
        self.balance = (self.balance + earned).saturating_sub(spent);
    }
}

/// What one waiter has learnt of its waits.
#[derive(Clone, Copy)]
pub struct Spinner {
    mode: Polling,
    budget: Budget,
    /// When the thread got the core back, if its last yield ran another.
    sharing_since: Option<Time>,
    /// How many more waits yield at once, and how many will after the next poll that fails.
    skipping: u8,
    next_skip: u8,
    /// The kernel's count of the thread's switches, when last asked.
    switches: libc::c_long,
    resting_until: Time,
    /// Whether a wait would begin with a [`BURST`], and how many have ended there since the last
    /// [`spin`](Self::spin). Those cost nothing, so they are accounted for late.
    is_eager: bool,
    quick_waits: u64,
    /// How many more waits that end at their first look earn nothing.
    unearned: u8,
}

impl Spinner {
    pub fn new() -> Self {
        Self {
            mode: config().polling,
            budget: Budget::new(sleep_cost()),
            sharing_since: None,
            skipping: 0,
            next_skip: 0,
            switches: 0,
            resting_until: Time::default(),
            is_eager: false,
            quick_waits: 0,
            unearned: 0,
        }
    }

    /// Whether a wait may begin with a burst of cheap polls, and need not [spin](Self::spin) if that ends it.
    #[inline(always)]
    pub fn is_eager(&self) -> bool {
        self.is_eager
    }

    /// How many polls that is.
    #[inline(always)]
    pub fn burst(&self) -> u32 {
        if self.is_eager { BURST } else { 1 }
    }

    /// For a waiter that has a way not to poll at all: whether its next wait should.
    pub fn is_worth_polling(&mut self) -> bool {
        self.mode != Polling::Never && self.budget.allowance(0) > self.budget.free()
    }

    /// Such a burst has ended a wait, or the one look that stands in for it.
    #[inline(always)]
    pub fn note_quick_wait(&mut self) {
        self.quick_waits += self.is_eager as u64;
    }

    /// Looks, with a recent time, until it is done, or until it is time to sleep, which is false.
    /// A `cheap` look makes no system call.
    #[inline]
    pub fn spin(
        &mut self,
        mut now: Time,
        deadline: Option<Time>,
        cheap: bool,
        mut look: impl FnMut(Time) -> PollStatus,
    ) -> bool {
        if self.mode == Polling::Never {
            return false;
        }
        if let quick @ 1.. = std::mem::take(&mut self.quick_waits) {
            self.budget.balance += quick.min(Budget::MOST) * self.budget.sleep_cost;
            (self.budget.sleeps, self.next_skip) = (0, self.next_skip >> (2 * quick).min(7));
        }
        self.is_eager = false;
        // A peer that shares the core runs as soon as it is woken. Its answer is then there without
        // any polling, and is no sign that polling pays.
        if self.unearned > 0 && cheap && look(now) == PollStatus::Done {
            self.unearned -= 1;
            return true;
        }
        self.unearned = UNEARNED;
        let earned = (MOVED.take() / BYTES_PER_MICROSECOND * 1000) as u64;
        let (allowance, always) = (self.budget.allowance(earned), self.mode == Polling::Always);
        let limit = match always {
            true => Duration::from_secs(1),
            false if allowance == 0 => {
                self.budget.settle(0, false);
                return false;
            }
            false => Duration::from_nanos(allowance),
        };
        let yields = !always && now >= self.resting_until;
        self.skipping = if yields { self.skipping.saturating_sub(1) } else { 0 };
        let (mut polled, mut turn_began, mut first_turn) = (Duration::ZERO, now, true);
        let done = 'polling: loop {
            let turn = if self.sharing_since.is_some() { SHARED_TURN } else { TURN };
            let in_vain = now - turn_began > turn;
            if in_vain && std::mem::take(&mut first_turn) {
                self.skipping = self.next_skip;
                self.next_skip = MOST_SKIPPED.min(self.next_skip * 2 + 1);
            }
            let greedy = self.sharing_since.is_some_and(|since| now - since > SLICE);
            if yields && (in_vain || greedy || self.skipping > 0) {
                turn_began = self.offer_core(now);
                // The time that other threads had is not this one's.
                polled += (turn_began - now).min(SWITCHED[0]);
                now = turn_began;
            }
            let mut progressed = false;
            for _ in 0..if cheap && self.skipping == 0 { BURST } else { 1 } {
                match look(now) {
                    PollStatus::Nothing => std::hint::spin_loop(),
                    PollStatus::Progress => progressed = true,
                    PollStatus::Done => break 'polling true,
                }
            }
            let before = std::mem::replace(&mut now, Time::now());
            if progressed {
                turn_began = now;
            } else {
                polled += now - before;
            }
            let starved = yields && now < self.resting_until;
            if polled > limit || starved || deadline.is_some_and(|deadline| deadline <= now) {
                break false;
            }
        };
        if done && first_turn && self.skipping == 0 {
            self.next_skip /= 4;
        }
        // What is over the limit is time in which the thread did not run.
        self.budget.settle(polled.min(limit).as_nanos() as u64, done);
        self.unearned *= !done as u8;
        self.is_eager = done && self.skipping == 0 && self.sharing_since.is_none();
        done
    }

    fn offer_core(&mut self, before: Time) -> Time {
        std::thread::yield_now();
        let now = Time::now();
        let switched = match now - before {
            taken if taken < SWITCHED[0] => false,
            taken if taken > SWITCHED[1] => true,
            _ => std::mem::replace(&mut self.switches, sys::preemptions()) != self.switches,
        };
        self.sharing_since = switched.then_some(now);
        if self.sharing_since.is_none() {
            (self.skipping, self.next_skip) = (0, 0);
        }
        if now - before > STARVED {
            self.resting_until = now + (now - before).min(20 * STARVED) * REST;
        }
        now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nanoseconds polled, and the waits that slept, when each event comes after `gap`.
    fn wait(budget: &mut Budget, waits: u64, gap: u64) -> (u64, u64) {
        (0..waits).fold((0, 0), |(total, sleeps), _| {
            let polled = budget.allowance(0).min(gap);
            budget.settle(polled, polled == gap);
            (total + polled, sleeps + u64::from(polled < gap))
        })
    }

    #[test]
    fn at_any_pace_polling_costs_about_what_sleeping_would() {
        let cost = SLEEP_COST.as_nanos() as u64;
        for gap in (1..400).map(|microseconds| microseconds * 1000) {
            let (polled, sleeps) = wait(&mut Budget::new(SLEEP_COST), 10_000, gap);
            assert!(polled + sleeps * cost <= 10_000 * cost * 5 / 4, "a gap of {gap} ns");
            assert!(gap > cost || sleeps == 0, "a gap of {gap} ns");
        }
    }

    #[test]
    fn polling_resumes_soon_after_an_idle_spell() {
        let mut budget = Budget::new(SLEEP_COST);
        wait(&mut budget, 1000, u64::MAX);
        assert!(wait(&mut budget, 1000, 8000).1 < 100);
    }
}

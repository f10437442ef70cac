//! Polling for a short time before a sleep, for as long as that pays.

use crate::config::{Polling, config};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A longer wait is better spent asleep. It lies between these, since a sleep costs more where
/// system calls are slow, as under emulation.
const PATIENCE: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(1)];
const PATIENCE_IN_SYSTEM_CALLS: u32 = 500;
/// How long to poll before offering the core to another thread.
const TURN: Duration = Duration::from_micros(10);
/// A yield that is quicker than the first of these ran no other thread, and one that is slower
/// than the second counts as if it did. In between, the kernel is asked.
const SWITCHED: [Duration; 2] = [Duration::from_micros(1), Duration::from_micros(5)];
/// On a shared core a wait polls this long, which is enough if the peer is running on another,
const GLANCE: Duration = Duration::from_micros(3);
/// and the thread keeps the core this long over several waits.
const SLICE: Duration = Duration::from_micros(30);
/// While such polls fail, more and more waits yield at once, up to this many for each that polls.
const MOST_SKIPPED: u8 = 64;
/// A yield that takes this long fed a thread that does not yield back. A sleeper would have been
/// woken ahead of it.
const STARVED: Duration = Duration::from_millis(1);
/// Polling rests this many times as long as it was starved.
const REST: u32 = 20;

/// What one look found.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Look {
    Nothing,
    /// Work towards the event, which starts the wait afresh.
    Progress,
    Done,
}

fn patience() -> Duration {
    static NANOSECONDS: AtomicU32 = AtomicU32::new(0);
    if NANOSECONDS.load(Relaxed) == 0 {
        let time_one = |_| {
            let before = Instant::now();
            std::hint::black_box(std::process::id());
            before.elapsed()
        };
        let quickest = (0..3).map(time_one).min().unwrap_or_default();
        let patience = (quickest * PATIENCE_IN_SYSTEM_CALLS).clamp(PATIENCE[0], PATIENCE[1]);
        NANOSECONDS.store(patience.as_nanos() as u32, Relaxed);
    }
    Duration::from_nanos(NANOSECONDS.load(Relaxed).into())
}

/// Whether polling has paid lately. Short waits raise the level and long ones lower it.
#[derive(Clone, Copy)]
struct Trust {
    /// There is polling above zero.
    level: i16,
    /// How far below zero the next fall goes. If the peer cannot run while we poll, as on virtual
    /// processors that share a core, waits are short only until polling starts again.
    doubt: u8,
}

impl Trust {
    const FULL: i16 = 8;
    const INITIAL: Self = Self { level: Self::FULL / 2, doubt: 0 };

    fn allows_polling(self) -> bool {
        self.level > 0
    }

    fn polled_with_success(&mut self) {
        self.slept_briefly();
        if self.level == Self::FULL {
            self.doubt = 0;
        }
    }

    fn slept_briefly(&mut self) {
        self.level = Self::FULL.min(self.level + 1);
    }

    fn waited_long(&mut self) {
        if self.level > 2 {
            self.level -= 2;
        } else if self.allows_polling() {
            self.level = -i16::from(self.doubt);
            self.doubt = self.doubt << 1 | 1;
        }
    }
}

/// What one waiter has learnt of its waits.
#[derive(Clone, Copy)]
pub struct Spinner {
    mode: Polling,
    trust: Trust,
    /// When the thread got the core back, if its last yield ran another.
    sharing_since: Option<Instant>,
    /// How many more waits yield at once, and how many will after the next poll that fails.
    skipping: u8,
    next_skip: u8,
    /// The kernel's count of the thread's switches, when last asked.
    switches: libc::c_long,
    resting_until: Option<Instant>,
    began: Option<Instant>,
}

impl Spinner {
    pub fn new() -> Self {
        Self {
            mode: config().polling,
            trust: Trust::INITIAL,
            sharing_since: None,
            skipping: 0,
            next_skip: 0,
            switches: 0,
            resting_until: None,
            began: None,
        }
    }

    /// Looks, with a recent time, until it is done, or until it is time to sleep, which is false.
    /// A `cheap` look makes no system call. After a sleep, call [`woke`](Self::woke).
    #[inline]
    pub fn spin(
        &mut self,
        deadline: Option<Instant>,
        cheap: bool,
        mut look: impl FnMut(Instant) -> Look,
    ) -> bool {
        let mut now = Instant::now();
        self.began = Some(now);
        let worthwhile =
            self.trust.allows_polling() && self.resting_until.is_none_or(|until| until < now);
        let always = self.mode == Polling::Always;
        if self.mode == Polling::Never || !(worthwhile || always) {
            return false;
        }
        self.skipping = self.skipping.saturating_sub(1);
        let (mut quiet_since, mut turn_began, mut first_turn) = (now, now, true);
        loop {
            let turn = if self.sharing_since.is_some() { GLANCE } else { TURN };
            let in_vain = now - turn_began > turn;
            if in_vain && std::mem::take(&mut first_turn) {
                self.skipping = self.next_skip;
                self.next_skip = MOST_SKIPPED.min(self.next_skip * 2 + 1);
            }
            let greedy = self.sharing_since.is_some_and(|since| now - since > SLICE);
            if !always && (in_vain || greedy || self.skipping > 0) {
                turn_began = self.offer_core(now);
            }
            let mut progressed = false;
            for _ in 0..if cheap && self.skipping == 0 { 16 } else { 1 } {
                match look(now) {
                    Look::Nothing => std::hint::spin_loop(),
                    Look::Progress => progressed = true,
                    Look::Done => {
                        self.trust.polled_with_success();
                        self.began = None;
                        if first_turn && self.skipping == 0 {
                            self.next_skip /= 4;
                        }
                        return true;
                    }
                }
            }
            now = Instant::now();
            if progressed {
                (quiet_since, turn_began, self.began) = (now, now, Some(now));
            }
            let patience = if always { Duration::from_secs(1) } else { patience() };
            if now - quiet_since > patience || deadline.is_some_and(|deadline| deadline <= now) {
                return false;
            }
        }
    }

    fn offer_core(&mut self, before: Instant) -> Instant {
        std::thread::yield_now();
        let now = Instant::now();
        let switched = match now - before {
            taken if taken < SWITCHED[0] => false,
            taken if taken > SWITCHED[1] => true,
            _ => std::mem::replace(&mut self.switches, crate::sys::preemptions()) != self.switches,
        };
        self.sharing_since = switched.then_some(now);
        if self.sharing_since.is_none() {
            (self.skipping, self.next_skip) = (0, 0);
        }
        if now - before > STARVED {
            self.resting_until = Some(now + (now - before).min(50 * STARVED) * REST);
        }
        now
    }

    /// Learns from the last wait, if it ended in a sleep.
    pub fn woke(&mut self) {
        if let Some(began) = self.began.take() {
            crate::stats::SLEEPS.add(1);
            match began.elapsed() < patience() {
                true => self.trust.slept_briefly(),
                false => self.trust.waited_long(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Trust;

    /// How many of `waits` poll, when a sleep is brief and a poll has the given result.
    fn polls(trust: &mut Trust, waits: usize, result: fn(&mut Trust)) -> usize {
        let wait = |_: &usize| {
            let polling = trust.allows_polling();
            if polling {
                result(trust)
            } else {
                trust.slept_briefly()
            }
            polling
        };
        (0..waits).filter(wait).count()
    }

    #[test]
    fn polls_that_keep_the_peer_from_running_become_rare() {
        let mut trust = Trust::INITIAL;
        assert!(polls(&mut trust, 10_000, Trust::waited_long) < 50);
        assert!(polls(&mut trust, 1000, Trust::polled_with_success) >= 1000 - 256);
    }

    #[test]
    fn an_idle_spell_costs_a_busy_waiter_one_poll() {
        let mut trust = Trust::INITIAL;
        for _ in 0..20 {
            (0..100).for_each(|_| trust.waited_long());
            assert_eq!(polls(&mut trust, 10, Trust::polled_with_success), 9);
        }
    }
}

//! When each call's timeout starts.
//!
//! Had the calls taken turns, none would have begun before every earlier one was answered. So an
//! answer restarts the timeouts of all later calls. Calls are numbered in the order made.

use crate::queue::Queue;
use crate::sys::Time;
use crate::wire::rpc::Xid;

/// How many calls that timed out are remembered, for their late replies.
const OVERDUE: usize = 64;

#[derive(Default)]
pub struct Restarts {
    all: Time,
    /// Answers that came while other calls had none. Numbers and times both rise.
    answers: Vec<(u64, Time)>,
    overdue: Queue<(Xid, u64)>,
}

impl Restarts {
    #[inline]
    pub fn of(&self, number: u64) -> Time {
        let earlier = self.answers.partition_point(|&(answered, _)| answered < number);
        self.answers[..earlier].last().map_or(self.all, |&(_, at)| at)
    }

    #[inline]
    pub fn restart_all(&mut self, now: Time) {
        self.all = now;
        self.answers.clear();
    }

    /// The same as [`note_answer`](Self::note_answer), if the last answer was to the call before. False does nothing.
    #[inline(always)]
    pub fn note_next_answer(&mut self, number: u64, now: Time) -> bool {
        let last = self.answers.last_mut().filter(|(answered, _)| answered + 1 == number);
        last.map(|last| *last = (number, now)).is_some()
    }

    pub fn note_answer(&mut self, number: u64, now: Time) {
        while self.answers.pop_if(|(answered, _)| *answered >= number).is_some() {}
        self.answers.push((number, now));
    }

    pub fn note_timeout(&mut self, xid: Xid, number: u64) {
        if self.overdue.len() == OVERDUE {
            self.overdue.pop_front();
        }
        self.overdue.push_back((xid, number));
    }

    /// The number of a call that has timed out, and has now been answered.
    pub fn take_overdue(&mut self, xid: Xid) -> Option<u64> {
        self.overdue.take_first(|&(overdue, _)| overdue == xid).map(|(_, number)| number)
    }

    pub fn len(&self) -> usize {
        self.answers.len()
    }

    /// Every unanswered call has taken its time from [`of`](Self::of).
    pub fn forget_answers(&mut self) {
        self.answers.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn an_open_call_restarts_at_the_last_answer_to_an_earlier_one() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut restarts, mut now) = (Restarts::default(), Time::ZERO);
            let mut open: Vec<_> = (1..40).map(|number| (number, now)).collect();
            while !open.is_empty() {
                let index = if random.bool() { 0 } else { random.usize(..open.len()) };
                let (number, _) = open.remove(index);
                now = now + Duration::from_secs(1);
                if !restarts.note_next_answer(number, now) {
                    restarts.note_answer(number, now);
                }
                open[index..].iter_mut().for_each(|(_, restarted)| *restarted = now);
                assert!(open.iter().all(|&(it, at)| restarts.of(it) == at), "seed {seed}");
            }
        }
    }
}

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

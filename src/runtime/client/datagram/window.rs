//! How many calls may be on their way, so that neither end's socket overflows.
//!
//! Nothing tells when the server has read a call. It is taken to have once that call or a later one
//! is answered, or after a while, since the server may have deferred them all.

use crate::sys::Time;
use crate::wire::rpc::Xid;
use std::collections::VecDeque;
use std::time::Duration;

const CALLS: usize = 32;
/// A third of a default receive buffer, which other clients fill too.
const BYTES: usize = 64 << 10;
/// How long a full window waits for a reply. The server may instead have stalled, so this doubles
/// each time that none comes.
const PATIENCE: Duration = Duration::from_millis(10);
const MOST_DOUBLINGS: u32 = 4;

#[derive(Default)]
pub struct Window {
    /// In the order sent, with their costs.
    calls: VecDeque<(Xid, usize)>,
    bytes: usize,
    last_sent: Time,
    /// The length of the last reply, which the next are expected to have.
    reply_len: usize,
    doublings: u32,
}

impl Window {
    /// Counts a call of `len` bytes as sent, unless it must wait.
    pub fn admit(&mut self, xid: Xid, len: usize, now: Time) -> bool {
        // The kernel rounds a buffer up to a power of two, and charges for its bookkeeping.
        let cost = 2 * len.max(self.reply_len) + 1024;
        if self.calls.len() == CALLS || !self.calls.is_empty() && self.bytes + cost > BYTES {
            if now < self.opens() {
                return false;
            }
            self.release(0..self.calls.len());
            self.doublings = MOST_DOUBLINGS.min(self.doublings + 1);
        }
        self.calls.push_back((xid, cost));
        (self.bytes, self.last_sent) = (self.bytes + cost, now);
        true
    }

    /// When a call is admitted at the latest.
    pub fn opens(&self) -> Time {
        self.last_sent + PATIENCE * (1 << self.doublings)
    }

    pub fn note_reply(&mut self, xid: Xid, len: usize) {
        (self.reply_len, self.doublings) = (len, 0);
        if let Some(place) = self.place(xid) {
            self.release(0..place + 1);
        }
    }

    pub fn remove(&mut self, xid: Xid) {
        if let Some(place) = self.place(xid) {
            self.release(place..place + 1);
        }
    }

    fn place(&self, xid: Xid) -> Option<usize> {
        self.calls.iter().position(|(sent, _)| *sent == xid)
    }

    fn release(&mut self, places: std::ops::Range<usize>) {
        self.bytes -= self.calls.drain(places).map(|(_, cost)| cost).sum::<usize>();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers calls from `first` on, and tells how many were admitted.
    fn fill(window: &mut Window, first: u32, len: usize, now: Time) -> usize {
        (first..).take_while(|&xid| window.admit(Xid(xid), len, now)).count()
    }

    #[test]
    fn it_is_limited_in_calls_and_in_bytes() {
        for (len, admitted) in [(40, CALLS), (8000, 3), (65_000, 1)] {
            assert_eq!(fill(&mut Window::default(), 0, len, Time::ZERO), admitted);
        }
    }

    #[test]
    fn a_reply_releases_earlier_calls_and_predicts_later_replies() {
        let mut window = Window::default();
        fill(&mut window, 0, 8000, Time::ZERO);
        window.note_reply(Xid(1), 8000);
        assert_eq!(fill(&mut window, 3, 40, Time::ZERO), 2);
    }

    #[test]
    fn silence_opens_it_ever_more_slowly() {
        let (mut window, mut now) = (Window::default(), Time::ZERO);
        for wait in [10, 20, 40, 80, 160, 160] {
            assert_eq!(fill(&mut window, 0, 8000, now), 3);
            now = now + Duration::from_millis(wait);
            assert_eq!(window.opens(), now);
        }
    }
}

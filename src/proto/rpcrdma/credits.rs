//! The requester's flow control (RFC 8166, section 3.3.1).

use crate::fabric::{FIRST_RECEIVES, Link, MAX_RECEIVES};

/// The right to one Send, and a receive for its answer. A call keeps it until its last answer.
#[must_use]
pub struct Credit(());

pub struct Credits {
    granted: usize,
    /// The receives that we have posted for answers, and for calls in the reverse direction.
    posted: usize,
    reserved: usize,
    spent: usize,
    /// Whether to ask for as many, or for one. Each takes memory of the server's.
    pub wants_several: bool,
}

impl Credits {
    pub fn new(link: &mut dyn Link, granted: usize, wants_several: bool) -> Self {
        let posted = link.ensure_receives(FIRST_RECEIVES);
        Self { granted, posted, reserved: 0, spent: 0, wants_several }
    }

    #[inline(always)]
    pub fn has_one(&mut self, link: &mut dyn Link) -> bool {
        // At least one is granted.
        self.spent == 0 && self.posted > 1 || self.has_another(link)
    }

    #[inline(always)]
    fn has_another(&mut self, link: &mut dyn Link) -> bool {
        self.wants_several |= self.spent > 0;
        // The call that takes the last asks for more, since all the others may be held for long.
        if self.spent + 1 >= self.posted && self.posted + self.reserved < MAX_RECEIVES {
            self.post_more(link);
        }
        self.spent < self.granted.min(self.posted)
    }

    #[cold]
    fn post_more(&mut self, link: &mut dyn Link) {
        let wanted = MAX_RECEIVES.min(self.posted * 2 + self.reserved);
        self.posted = link.ensure_receives(wanted) - self.reserved;
    }

    /// Sets receives aside for good; false if there are too few, or calls have them.
    pub fn reserve(&mut self, link: &mut dyn Link, count: usize) -> bool {
        let all = link.ensure_receives(MAX_RECEIVES.min(self.posted + count));
        let has_room = self.spent.max(1) + count <= all;
        if has_room {
            (self.posted, self.reserved) = (all - count, count);
        }
        has_room
    }

    /// There must be [one](Self::has_one).
    #[inline]
    pub fn take(&mut self) -> Credit {
        debug_assert!(self.spent < self.granted.min(self.posted));
        self.spent += 1;
        Credit(())
    }

    #[inline]
    pub fn restore(&mut self, Credit(()): Credit) {
        self.spent -= 1;
    }

    /// A grant of zero would stop the connection for good, so it counts as one.
    #[inline]
    pub fn grant(&mut self, credits: u32) {
        self.granted = (credits as usize).max(1);
    }

    pub fn granted(&self) -> usize {
        self.granted
    }

    #[inline]
    pub fn requested(&self) -> u32 {
        if self.wants_several { self.posted as u32 } else { 1 }
    }
}

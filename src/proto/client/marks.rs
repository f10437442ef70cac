//! Which of a client's calls to one server get a [`Mark`].

use crate::wire::mark::Mark;
use crate::wire::rpc::Xid;

/// Of so many marks in a row, one is taken to have been seen.
const MOST_UNCONFIRMED: u8 = 16;

/// What bears on the mark of a call that is about to be made.
#[derive(Clone, Copy)]
pub struct Occasion {
    pub one_way: bool,
    /// An earlier call is in flight, or has timed out and may yet be answered.
    pub follows_unanswered: bool,
    /// Later calls may be made while this one is in flight.
    pub may_be_overlapped: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Marks {
    last: Option<Xid>,
    confirmed: Option<Mark>,
    unconfirmed: u8,
}

impl Marks {
    /// Whether the server has been shown all that a mark can say.
    pub fn are_over(&self) -> bool {
        self.confirmed == Some(Mark::Overlaps)
    }

    /// The mark and the xid of the next call, if it is to have one. It will follow the call that is
    /// `queued` last, or else the last that was sent.
    pub fn next(&self, queued: Option<Xid>, occasion: Occasion) -> Option<(Mark, Xid)> {
        let mark = match occasion {
            Occasion { follows_unanswered: true, .. } => Mark::Overlaps,
            // The notice would lie unread, and closing the socket would then lose the last calls.
            Occasion { one_way: true, .. } => return None,
            Occasion { may_be_overlapped: true, .. } => Mark::Overlaps,
            _ => Mark::TakesTurns,
        };
        let previous = queued.or(self.last)?;
        (self.confirmed < Some(mark)).then(|| (mark, mark.after(previous)))
    }

    /// Returns the call's mark, and the xid that the server must have had just before to see it.
    #[inline]
    pub fn note_sent(&mut self, xid: Xid) -> Option<(Mark, Xid)> {
        let previous = self.last.replace(xid)?;
        let mark = Mark::between(previous, xid)?;
        self.unconfirmed += 1;
        if self.unconfirmed == MOST_UNCONFIRMED {
            self.confirm(mark);
        }
        Some((mark, previous))
    }

    /// Another process may have made calls since the last.
    pub fn forget_last(&mut self) {
        self.last = None;
    }

    pub fn last(&self) -> Option<Xid> {
        self.last
    }

    pub fn is_last(&self, xid: Xid) -> bool {
        self.last == Some(xid)
    }

    /// The server has seen this mark, or will.
    pub fn confirm(&mut self, mark: Mark) {
        if self.confirmed < Some(mark) {
            self.confirmed = Some(mark);
        }
        self.unconfirmed = 0;
    }

    /// A datagram has been lost, or its server has forgotten us.
    pub fn begin_again(&mut self) {
        *self = Self { last: self.last, ..Self::default() };
    }
}

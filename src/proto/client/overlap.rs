//! Whether a connection's calls may overlap, and what each end has told the other of it.

use super::marks::{Marks, Occasion};
use super::upgrade::Peer;
use crate::sys::Time;
use crate::wire::mark::{Mark, is_counted};
use crate::wire::rpc::Xid;
use crate::wire::upgrade::Unable;
use std::time::Duration;

/// A server that executes itself anew forgets what it was told, and its stream does not show that. So
/// it is told again after this time, in which no program starts.
const REMINDER_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Default, PartialEq)]
enum Server {
    /// It has said nothing, and may not be rdmarpc.
    #[default]
    Unknown,
    Unable(Unable),
    Serial,
    WithWorkers,
}

/// What the server knows of us.
#[derive(Clone, Copy, Default, PartialEq)]
enum Told {
    /// It takes a new call to mean that we are done with the last.
    #[default]
    OneAtATime,
    /// As that, but a call has timed out, and its reply may yet be made.
    Overdue,
    Overlapping,
}

#[derive(Clone, Copy, Default)]
pub struct Overlap {
    server: Server,
    /// The server has said so on this connection.
    is_heard: bool,
    told: Told,
    /// When the stream last said that calls overlap, and whether one has timed out since.
    reminded: Time,
    has_timed_out: bool,
    marks: Marks,
    /// That of the first call with a mark. An rdmarpc server's notice comes before its reply.
    first_mark: Option<Xid>,
    /// The program chooses the xids, so there are no marks.
    pub has_own_xids: bool,
    /// The program has asked for it.
    pub requested: bool,
}

impl Overlap {
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.requested || self.server_has_workers()
    }

    #[inline]
    pub fn server_has_workers(&self) -> bool {
        self.server == Server::WithWorkers
    }

    /// Whether the server knows our control calls. Another may close the connection at one.
    #[inline]
    pub fn server_is_rdmarpc(&self) -> bool {
        matches!(self.server, Server::Serial | Server::WithWorkers)
    }

    pub fn peer(&self) -> Peer {
        match self.server {
            Server::Unknown if self.has_own_xids && self.first_mark.is_none() => {
                Peer::Unfit("the program sets its own xids, so the server cannot be recognised")
            }
            Server::Unknown => Peer::Unheard,
            Server::Unable(Unable::OtherLibrary) => Peer::Unfit(super::upgrade::NOT_RDMARPC),
            // One of another version is asked too, so that both ends can name the reason.
            _ => Peer::Rdmarpc,
        }
    }

    /// Whether some later call on the stream may need a mark.
    #[inline]
    pub fn is_marking(&self) -> bool {
        !self.is_heard && !self.marks.are_over()
    }

    /// See [`Marks::next`]. The call is made `beside` others, or not.
    pub fn next_mark(
        &self,
        queued: Option<Xid>,
        one_way: bool,
        asynchronous: bool,
        beside: bool,
    ) -> Option<(Mark, Xid)> {
        let occasion = Occasion {
            one_way,
            follows_unanswered: beside || self.told == Told::Overdue,
            may_be_overlapped: asynchronous || self.is_allowed(),
        };
        self.marks.next(queued, occasion).filter(|_| !self.has_own_xids)
    }

    /// The last call that has been sent, for as long as that is noted.
    pub fn last_call(&self) -> Option<Xid> {
        self.marks.last().filter(|_| self.is_marking())
    }

    /// The stream is shared with another process, whose calls may come before the next.
    pub fn note_fork(&mut self) {
        if self.told == Told::OneAtATime {
            self.marks.forget_last();
        }
    }

    /// A call of the program's has been given to the stream.
    #[inline]
    pub fn note_streamed(&mut self, xid: Xid) {
        if self.is_marking()
            && let Some((mark, _)) = self.marks.note_sent(xid)
        {
            self.marks.confirm(mark);
            self.first_mark.get_or_insert(xid);
            if mark == Mark::Overlaps {
                self.told = Told::Overlapping;
            }
        }
    }

    /// The xids after a mark count on from it.
    #[inline]
    pub fn note_reply(&mut self, xid: Xid) {
        let is_marked = |first| is_counted(first, xid) || self.marks.is_last(xid);
        if !self.is_heard && self.first_mark.is_some_and(is_marked) {
            self.hear(Err(Unable::OtherLibrary));
        }
    }

    /// The server has said whether it has workers, or has shown that it cannot.
    pub fn hear(&mut self, workers: Result<bool, Unable>) {
        self.is_heard = true;
        self.server = match workers {
            Ok(workers) => {
                if workers {
                    Server::WithWorkers
                } else {
                    Server::Serial
                }
            }
            Err(unable) => Server::Unable(unable),
        };
    }

    /// For the next connection to the same server. The calls that wait for it have no marks, so it is
    /// taken to be rdmarpc again, unless that is `in_doubt`.
    pub fn renew(&mut self, in_doubt: bool) {
        let is_known = self.server_is_rdmarpc() && !in_doubt;
        let server = if is_known { Server::Serial } else { Server::Unknown };
        let Self { requested, has_own_xids, .. } = *self;
        *self = Self { server, requested, has_own_xids, ..Self::default() };
    }

    /// Whether the server is to be told before any call, since several are about to be sent.
    pub fn must_announce_first(&mut self) -> bool {
        if self.server_is_rdmarpc() {
            self.told = Told::Overlapping;
        }
        self.server_is_rdmarpc()
    }

    /// Whether a server that can be told again has been told.
    #[inline]
    pub fn is_announced(&self) -> bool {
        self.told == Told::Overlapping && self.server_is_rdmarpc()
    }

    pub fn note_reminder(&mut self, now: Time) {
        (self.reminded, self.has_timed_out) = (now, false);
    }

    /// Whether to tell it again before a call on the stream, which may be made `beside` others.
    pub fn needs_reminder(&self, beside: bool, now: Time) -> bool {
        (beside || self.has_timed_out) && self.reminded + REMINDER_INTERVAL <= now
    }

    pub fn note_timeout(&mut self) {
        self.has_timed_out = true;
        if self.told == Told::OneAtATime {
            self.told = Told::Overdue;
        }
    }

    /// Whether a call has timed out, and the server has not been told.
    pub fn is_overdue(&self) -> bool {
        self.told == Told::Overdue && self.server_is_rdmarpc()
    }

    /// A call is about to be made, maybe `beside` others. Tells whether the server must first be
    /// told, so that it keeps the calls apart.
    #[inline(always)]
    pub fn must_announce(&mut self, beside: bool) -> bool {
        let due = match self.told {
            Told::OneAtATime => beside && self.server_is_rdmarpc(),
            Told::Overdue => self.server_is_rdmarpc(),
            Told::Overlapping => false,
        };
        if due {
            self.told = Told::Overlapping;
        }
        due
    }
}

//! Who may start an endpoint's next call.

use super::history;
use crate::message::Message;

/// Who asks for a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Dispatcher {
    /// A thread that runs whatever comes.
    Any,
    /// One that only wants to know whether there is a call.
    Peek,
    /// The worker that owns the endpoint. It takes a quick call, and a slow one only if `may_block`
    /// and no other waits behind it.
    Owner { may_block: bool },
    /// A thread that receives for a worker that is in a handler.
    Standby,
    /// A worker that has taken up an offer of one call.
    Offered,
}

impl Dispatcher {
    /// `Some` if it is sure to get the call `first`, while none has been offered. That has the call's procedure if
    /// it gets it for being quick.
    #[inline(always)]
    pub fn grant<'a>(self, first: impl FnOnce() -> &'a Message) -> Option<Option<history::Key>> {
        match self {
            Self::Any | Self::Offered => Some(None),
            Self::Owner { .. } => {
                Some(history::key(first())).filter(|&key| history::is_quick(key)).map(Some)
            }
            Self::Peek | Self::Standby => None,
        }
    }
}

/// Calls stay with their endpoint until they start, also when they have been offered to workers.
#[derive(Default)]
pub struct Admission {
    /// How many of the ready calls have been offered.
    offered: usize,
    /// A reactor has left the endpoint because no call could start.
    blocked: bool,
}

impl Admission {
    /// Whether `dispatcher` is sure to get the call `first`, however many are behind it.
    #[inline(always)]
    pub fn is_granted<'a>(
        &self,
        dispatcher: Dispatcher,
        first: impl FnOnce() -> &'a Message,
    ) -> bool {
        let is_behind_offers = self.offered > 0 && matches!(dispatcher, Dispatcher::Owner { .. });
        !is_behind_offers && dispatcher.grant(first).is_some()
    }

    /// For a dispatcher that was not granted one outright. An error is how many more of the `ready` calls
    /// are to be offered.
    pub fn decide(&mut self, dispatcher: Dispatcher, ready: usize) -> Result<(), usize> {
        self.blocked = false;
        match dispatcher {
            Dispatcher::Owner { may_block: true } if self.offered == 0 && ready == 1 => Ok(()),
            // The endpoint is about to move, and the offers may have been to workers that have gone.
            Dispatcher::Peek => {
                self.offered = 0;
                Err(0)
            }
            _ => Err(ready - std::mem::replace(&mut self.offered, ready)),
        }
    }

    /// A call has started, and `ready` are left.
    #[inline]
    pub fn started(&mut self, dispatcher: Dispatcher, ready: usize) {
        self.offered = match dispatcher {
            // The workers that had the offers have gone.
            _ if self.offered == 0 || dispatcher == Dispatcher::Any => 0,
            _ => self.offered.saturating_sub((dispatcher == Dispatcher::Offered).into()).min(ready),
        };
        self.blocked = false;
    }

    /// No call can start. The offers are void, since workers may find that they cannot take them.
    #[inline]
    pub fn none_can_start(&mut self, blocked: bool) {
        (self.offered, self.blocked) = (0, blocked);
    }

    /// Whether the reactor is not about to start the ready calls itself.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.blocked || self.offered > 0
    }

    /// Whether a reactor that had left for lack of anything to do should come back.
    #[inline]
    pub fn take_blocked(&mut self) -> bool {
        std::mem::take(&mut self.blocked)
    }

    /// Whether some of the `ready` calls would be overlooked if the reactor left.
    #[inline]
    pub fn has_unoffered(&self, ready: usize) -> bool {
        ready > self.offered
    }
}

//! Replies that may still be leaving after they have been given to the link.

use super::{Leaving, Life, Replied, ServerSession, Ticket};
use crate::message::Message;
use crate::proto::LinkSlot;
use crate::proto::rpcrdma::Delivery;
use std::io;

impl ServerSession {
    #[cold]
    pub(super) fn reply_with_chunks(
        &mut self,
        link: &mut LinkSlot,
        ticket: &Ticket,
        message: Message,
    ) -> Replied {
        let delivery = match self.responder_of(link, ticket.link()) {
            Some((responder, link)) => responder.reply(link, ticket.call(), message),
            None => Delivery::Returned(message),
        };
        match delivery {
            Delivery::Sent if self.is_short_of_memory(link) => Replied::AwaitsMemory,
            Delivery::Sent => Replied::Sent,
            Delivery::Borrowing(serial) => {
                Replied::Leaving(Leaving::Borrowed(ticket.link(), serial))
            }
            Delivery::Backlogged(serial) => {
                Replied::Leaving(Leaving::Backlogged(ticket.link(), serial))
            }
            Delivery::Held(xid) => Replied::Leaving(Leaving::Outgrown(ticket.link(), xid)),
            Delivery::Returned(message) if self.backlog.is_some() => Replied::Diverted(message),
            Delivery::Returned(_) => Replied::Lost,
        }
    }

    /// If the link has ended, the stream has a copy.
    pub fn has_left(&self, link: &LinkSlot, reply: Leaving) -> bool {
        let Some(((responder, id), link)) = self.responder.as_ref().zip(link.as_deref()) else {
            return true;
        };
        match reply {
            Leaving::Borrowed(by, serial) | Leaving::Backlogged(by, serial) => {
                by != *id || serial <= link.finished()
            }
            Leaving::Outgrown(by, xid) => by != *id || !responder.holds(xid),
            Leaving::Piece(by) => by != *id || !responder.awaits_piece(),
            Leaving::Posted => !responder.owes_replies(link.finished()),
            Leaving::All => !responder.owes_replies(link.acknowledged()),
        }
    }

    /// A handler waits no longer for its reply to leave.
    pub fn stop_waiting(&mut self, link: &mut LinkSlot, reply: Leaving) {
        match reply {
            _ if self.has_left(link, reply) => {}
            Leaving::Borrowed(..) => {
                self.end_link(link, Some(&io::Error::other("the client takes no replies")))
            }
            Leaving::Backlogged(..) => {}
            _ => self.is_slow_to_fetch = true,
        }
        // The handler may never return to read a `RESEND`.
        self.send_unconfirmed(None);
    }

    /// The process may end: moves the replies that the link may lose to the stream, and the callbacks that
    /// wait for its credits.
    pub fn secure_replies(&mut self, link: &mut LinkSlot) {
        if let Some(callbacks) = &mut self.callbacks {
            callbacks.count_as_sent();
            self.advance_callbacks(link);
        }
        if self.backlog.is_some() && !self.has_left(link, Leaving::All) {
            self.end_link(link, None);
        }
        if self.life == Life::Open {
            self.send_unconfirmed(None);
        }
    }
}

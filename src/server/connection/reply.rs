//! Sending a connection's replies: on the link that the call came by, or else on the stream.

use super::{Connection, Life};
use crate::config::config;
use crate::log;
use crate::message::{Encoder, Message, Sink};
use crate::server::fast::{self, LOAN_PATIENCE, Leaving, ReplySink, Ticket};
use crate::server::{Outgoing, Route, run};
use crate::sys::View;
use crate::transport::rpcrdma::{Delivery, Responder};
use crate::transport::spin::Look;
use crate::transport::stream::{Outbox, Pace, Record};
use crate::wire::control::LinkId;
use std::io;
use std::time::Duration;

/// How long a reply that no event loop will finish waits for a client that takes none of it.
const STALL: Duration = Duration::from_secs(35);
/// How long a handler waits for each 4 MiB of a reply that outgrew its offer. The handler may go
/// on to other work, and the client should not have to wait for that.
const FETCH_PATIENCE: Duration = Duration::from_millis(100);

impl Sink for Record<'_> {
    fn drain(&self, slices: &[View]) -> bool {
        self.send_fragments(slices)
    }
}

#[inline(always)]
fn encode(sink: &dyn Sink, reply: &mut Outgoing) -> Option<Message> {
    let message = Encoder::run(sink, config().max_message, |xdrs| (reply.encode)(xdrs, reply.xid));
    message
        .inspect_err(|cause| {
            cause.iter().for_each(|cause| log::error!("cannot encode a reply: {cause}"))
        })
        .ok()
}

impl Connection {
    #[inline]
    pub(super) fn send_reply(&self, mut reply: Outgoing) -> bool {
        if !reply.process.is_current() {
            // A child touches neither its parent's link nor its locks.
            let outbox = Outbox::new(self.outbox.fd());
            let record = outbox.record();
            let sent = encode(&record, &mut reply).map(|rest| record.finish(&[], &rest, Pace::Now));
            return sent.is_some_and(|sent| {
                sent.and_then(|()| outbox.flush_down_to(0, Some(STALL))).is_ok()
            });
        }
        let Route::Link(ticket) = std::mem::replace(reply.route, Route::Stream) else {
            let record = self.outbox.record();
            let rest = encode(&record, &mut reply);
            return self.finish_on_stream(record, rest, reply.in_handler);
        };
        let staging = || {
            self.lock()
                .fast
                .as_ref()
                .filter(|fast| fast.id == ticket.link)
                .map(|fast| fast.responder.staging())
        };
        let Some(message) = encode(&ReplySink::new(&ticket, staging), &mut reply) else {
            *reply.route = Route::Link(ticket);
            return false;
        };
        match self.send_on_link(&ticket, message) {
            Ok(()) => true,
            Err(message) => {
                self.finish_on_stream(self.outbox.record(), Some(message), reply.in_handler)
            }
        }
    }

    /// `rest` is `None` if the reply could not be encoded.
    fn finish_on_stream(&self, record: Record, rest: Option<Message>, in_handler: bool) -> bool {
        let mut sent = rest.as_ref().map_or(Ok(()), |rest| record.finish(&[], rest, Pace::Now));
        drop(record);
        if sent.is_ok() && !in_handler && self.outbox.backlog() > 0 && !run::is_looping() {
            sent = self.outbox.flush_down_to(0, Some(STALL));
        }
        if sent.is_err() || self.outbox.backlog() > 0 {
            let state = &mut *self.lock();
            match &sent {
                _ if state.life == Life::Dead => {}
                Ok(()) => self.watch_backlog(state),
                Err(error) => self.fail(state, error),
            }
        }
        rest.is_some() && sent.is_ok()
    }

    /// Gives the message back if the link will not carry it.
    #[inline]
    fn send_on_link(&self, ticket: &Ticket, message: Message) -> Result<(), Message> {
        let mut state = self.lock();
        let (slow, fetches) = (state.slow, 1 + (message.len() >> 22) as u32);
        let Some(fast) = state.fast.as_mut().filter(|fast| fast.id == ticket.link) else {
            return Err(message);
        };
        let delivery = fast.responder.reply(ticket.number, message);
        if fast.responder.is_short_of_memory() {
            self.heat(&mut state);
        }
        drop(state);
        match delivery {
            Delivery::Sent => {}
            Delivery::Borrowing(serial) => {
                let left = |responder: &mut Responder| serial <= responder.link().finished();
                if !self.see_off(ticket.link, LOAN_PATIENCE, left) {
                    let state = &mut *self.lock();
                    if state.fast.as_ref().is_some_and(|fast| fast.id == ticket.link) {
                        self.end_link(
                            state,
                            Some(&io::Error::other("the client takes no replies")),
                        );
                    }
                }
            }
            Delivery::Held(_) if slow => {}
            Delivery::Held(xid) => {
                let fetched = self.see_off(ticket.link, FETCH_PATIENCE * fetches, |responder| {
                    !responder.holds(xid)
                });
                self.lock().slow = !fetched;
            }
            Delivery::Returned(message) => return Err(message),
        }
        Ok(())
    }

    /// Polls the link until a reply is `gone`. If the link ends first, the stream has a copy.
    fn see_off(
        &self,
        link: LinkId,
        patience: Duration,
        gone: impl Fn(&mut Responder) -> bool,
    ) -> bool {
        let seen_off = fast::see_off(patience, |sleepy| {
            let state = &mut *self.lock();
            if let Some(fast) = state.fast.as_mut().filter(|_| sleepy) {
                fast.responder.link().acknowledge();
                // If it fails, so does the poll.
                let _ = fast.responder.link().arm();
            }
            let look = self.poll_link(state);
            let Some(fast) = state.fast.as_mut().filter(|fast| fast.id == link) else {
                return Leaving::Gone;
            };
            match look {
                _ if gone(&mut fast.responder) => Leaving::Gone,
                Look::Nothing => Leaving::Stuck(fast.responder.link().descriptors()),
                _ => Leaving::Moving,
            }
        });
        // Calls may have come meanwhile, and we may have taken their wake-up.
        let state = &mut *self.lock();
        if state.life != Life::Dead {
            // The handler may never return to read a `RESEND`.
            self.send_unconfirmed(state);
            self.heat(state);
        }
        seen_off
    }
}

//! The control program on a connection: making its link, and ending it without losing a call.

use super::{Connection, Life, State};
use crate::config::{Transport, config};
use crate::fabric::Link;
use crate::message::Message;
use crate::server::acceptor::{self, Offerer};
use crate::server::fast::Fast;
use crate::server::{Incoming, Route};
use crate::stats;
use crate::transport::rpcrdma::Terms;
use crate::transport::stream::Pace;
use crate::wire::control::{CallNumber, Ended, LinkId, Request};
use crate::wire::rpc::{CallHeader, Xid};
use crate::wire::{Malformed, Reader};
use std::io;
use std::sync::Arc;

/// How many ended links a connection remembers. Each process that shares its socket may have had one.
const REMEMBERED: usize = 64;

impl Connection {
    /// Queues a call from the stream, or acts on it if it is for us.
    pub(super) fn take_record(&self, state: &mut State, mut record: Message) -> io::Result<()> {
        let reader = &mut Reader::new(record.head());
        let header = CallHeader::read(reader).ok();
        match header.and_then(|header| Some((header.xid, Request::read(&header, reader)?))) {
            Some((xid, Request::Upgrade { shm, rdma })) => {
                return self.make_offer(state, xid, [shm, rdma]);
            }
            Some((xid, Request::Rsocket)) => return self.offer_rsocket(state, xid),
            Some((_, Request::Resend { link, number })) => {
                let prefix_len = record.head().len() - reader.rest().len();
                let first_unaccepted = self.first_unaccepted(state, link);
                self.send_unconfirmed(state);
                if record.len() == prefix_len || number < first_unaccepted? {
                    return Ok(());
                }
                record.skip(prefix_len);
            }
            None => {}
        }
        state.ready.push_back(Incoming { message: record, route: Route::Stream });
        Ok(())
    }

    fn make_offer(&self, state: &mut State, xid: Xid, asked: [bool; 2]) -> io::Result<()> {
        state.unconfirmed.clear();
        state.links_offered = state.links_offered.wrapping_add(1);
        let (link, hub) = (LinkId(state.links_offered), self.hub(state));
        let (offer, standing) = acceptor::offer(hub, self.ends, asked, self.this.clone(), link);
        state.offer = Some(standing);
        if let (Err(shm), Err(rdma)) = (&offer.shm, &offer.rdma) {
            let (fabric, reason) =
                if asked[0] { (Transport::Shm, shm) } else { (Transport::Rdma, rdma) };
            self.report(state, Transport::Tcp, format_args!("no {fabric}: {reason}"));
        }
        self.outbox.send(offer.write(xid).bytes(), &Message::default(), Pace::Now)?;
        self.watch_backlog(state);
        Ok(())
    }

    /// Ends `link` if it lives, so that the answer cannot change.
    fn first_unaccepted(&self, state: &mut State, link: LinkId) -> io::Result<CallNumber> {
        if state.fast.as_ref().is_some_and(|fast| fast.id == link) {
            self.end_link(state, Some(&io::Error::other("the client has given it up")));
        }
        let known = state.ended_links.iter().find(|(id, _)| *id == link);
        Ok(known.ok_or(Malformed("it resends a call of an unknown link"))?.1)
    }

    pub(super) fn send_unconfirmed(&self, state: &mut State) {
        for reply in std::mem::take(&mut state.unconfirmed) {
            // If the stream has failed too, reading it will tell.
            let _ = self.outbox.send(&[], &reply, Pace::Now);
        }
        self.watch_backlog(state);
    }

    /// The replies that the client may lack are left to the stream, where the rest will go too.
    pub(super) fn end_link(&self, state: &mut State, cause: Option<&io::Error>) {
        let Some(mut fast) = state.fast.take() else { return };
        let (id, fabric) = (fast.id, fast.responder.link().transport());
        let (accepted, replies) = fast.close();
        if state.ended_links.len() >= REMEMBERED {
            state.ended_links.pop_front();
        }
        state.ended_links.push_back((id, accepted));
        state.unconfirmed.extend(replies);
        let by_client = cause.is_some_and(|error| error.kind() == io::ErrorKind::ConnectionReset);
        // They may wait for long, so not in the program's memory or the pool's.
        let copy =
            |reply: &mut Message| Message::copy_of(&reply.to_vec()).map(|copy| *reply = copy);
        if !by_client || state.unconfirmed.iter_mut().try_for_each(copy).is_err() {
            self.send_unconfirmed(state);
        }
        // A client that leaves ends its link first, and needs neither word nor a line in the log.
        if let Some(error) = cause.filter(|_| !by_client) {
            stats::FAILOVERS.add(1);
            self.report(state, Transport::Tcp, format_args!("{fabric} failed: {error}"));
            let _ = self.outbox.send(Ended(id).write().bytes(), &Message::default(), Pace::Now);
        } else {
            self.describe(state, Transport::Tcp, format_args!("the {fabric} link has ended"));
        }
        self.watch_backlog(state);
    }
}

impl Offerer for Connection {
    fn take_link(self: Arc<Self>, link: io::Result<Box<dyn Link>>, id: LinkId) {
        let state = &mut *self.lock();
        if state.life != Life::Open {
            return;
        }
        let fast = link.and_then(|link| {
            let terms = Terms {
                max_message: self.max_call,
                first_credits: acceptor::first_credits(link.transport()),
                ..Terms::extended(link.memory().largest_chunk())
            };
            Fast::new(link, terms, id, self.hub(state)?, self.clone())
        });
        let mut fast = match fast {
            Ok(fast) => fast,
            Err(error) => {
                // The client may think that it has a link, and send its calls again.
                state.ended_links.truncate(REMEMBERED);
                state.ended_links.push_back((id, CallNumber(0)));
                return self.report(
                    state,
                    Transport::Tcp,
                    format_args!("the upgrade failed: {error}"),
                );
            }
        };
        self.end_link(state, None);
        let fabric = fast.responder.link().transport();
        match (config().transport, fabric) {
            (Some(named), _) => {
                self.report(state, fabric, format_args!("RDMARPC_TRANSPORT={named}"))
            }
            (_, Transport::Shm) => {
                self.report(state, fabric, format_args!("the client is on this host"))
            }
            _ => self.report(state, fabric, format_args!("both hosts have RDMA")),
        }
        stats::UPGRADES.add(1);
        state.fast = Some(fast);
        self.heat(state);
    }
}

//! Offering a connection a link, taking it on, and watching it.

use super::{Connection, State};
use crate::config::{Transport, Waiver, config};
use crate::direct::Egress;
use crate::proto::rpcrdma::Terms;
use crate::proto::server::Guesses;
use crate::proto::{Record, check_named};
use crate::runtime::server::groups::Accepted;
use crate::runtime::server::{Endpoint, acceptor, event_loop, upkeep};
use crate::sys::{Time, inherited_mutex, socket::Borrowed};
use crate::wire::control::LinkId;
use crate::wire::rpc::Xid;
use crate::wire::upgrade::{Answer, Offer, Question};
use crate::{log, stats};
use rustix::event::epoll::EventFlags;
use std::io;
use std::sync::Arc;

inherited_mutex! {
    fn guesses() -> Guesses = Guesses::new();
}

/// A link raises no SIGIO, so a program that asks for that would miss its calls.
pub(super) fn check_signals(endpoint: &Endpoint) -> io::Result<()> {
    match rustix::fs::fcntl_getfl(&*Borrowed::new(endpoint.fd)) {
        Ok(flags) if flags.bits() & libc::O_ASYNC as u32 != 0 => {
            Err(io::Error::other("the program has set O_ASYNC on the socket"))
        }
        _ => Ok(()),
    }
}

impl Connection {
    pub(super) fn answer(
        &self,
        endpoint: &Arc<Endpoint>,
        state: &mut State,
        (xid, link): (Xid, LinkId),
        question: &Question,
    ) {
        (state.offer, state.longest_reply) = (None, question.longest_reply);
        let offer = self.offer(endpoint, state, link, question);
        if let Err(reason) = &offer {
            self.report(state, Transport::Tcp, format_args!("no {}: {reason}", question.fabric));
        }
        let (workers, has_own_loop) = (endpoint.takes_overlap(), event_loop::is_in_own_loop());
        let answer = Answer { workers, has_own_loop, offer };
        self.send(endpoint, state, Record::control(answer.write(xid)));
    }

    fn offer(
        &self,
        endpoint: &Arc<Endpoint>,
        state: &mut State,
        link: LinkId,
        question: &Question,
    ) -> Result<Offer, String> {
        let fabric = question.fabric;
        check_named(fabric, config().transport)?;
        if self.stream_transport != Transport::Tcp {
            return Err("the stream is not TCP".into());
        }
        if fabric == Transport::Rsocket && self.tls.get().is_some() {
            return Err("TLS cannot protect an rsocket".into());
        }
        check_signals(endpoint).map_err(|error| error.to_string())?;
        let egress = self.check_direct(endpoint, state, question)?;
        let offer = match fabric {
            Transport::Rsocket => self.offer_rsocket(endpoint, state, link),
            _ => acceptor::offer(endpoint, (fabric, link), self.ends.local, egress).and_then(
                |(offer, open)| {
                    self.derive_secrets(state, question, &offer)?;
                    state.offer = Some(open);
                    Ok(offer)
                },
            ),
        };
        offer.map_err(|error| error.to_string())
    }

    /// Fails unless both ends find the connection direct. `None` if both waive every check.
    fn check_direct(
        &self,
        endpoint: &Endpoint,
        state: &mut State,
        question: &Question,
    ) -> Result<Option<Egress>, String> {
        let (waiver, now) = (config().waiver.min(question.waiver), Time::now());
        state.comparison.check(&self.ends, question, waiver, (&mut guesses(), now))?;
        self.ends.allow(question.fabric, waiver)?;
        if waiver == Waiver::Any {
            return Ok(None);
        }
        match (Egress::of(endpoint.fd), &question.doubt) {
            (Egress::Indirect(cause), _) => Err(cause),
            (_, Some(doubt)) => Err(format!("the client finds that {}", log::printable(doubt))),
            (egress, None) => Ok(Some(egress)),
        }
    }

    /// Has the reactor poll a new link, and wake for it or for its `group`.
    pub(super) fn watch_link(
        &self,
        endpoint: &Arc<Endpoint>,
        state: &mut State,
        group: Option<Arc<Endpoint>>,
    ) {
        endpoint.set_group(group);
        if endpoint.is_grouped() {
            if let Some(link) = &mut state.link {
                link.set_owner(endpoint.clone());
            }
            return endpoint.notify();
        }
        let events = match state.link.as_ref().is_some_and(|link| link.has_edges()) {
            true => EventFlags::IN | EventFlags::RDHUP | EventFlags::ET,
            false => EventFlags::IN,
        };
        let mut fds = state.link.iter().flat_map(|link| link.descriptors()).filter(|&fd| fd >= 0);
        if let Err(error) = fds.try_for_each(|fd| endpoint.watch(fd, events)) {
            drop(fds);
            state.session.end_link(&mut state.link, Some(&error));
            self.perform(endpoint, state);
        }
        endpoint.notify();
    }

    /// Consumes what made the link's descriptors readable.
    pub(super) fn acknowledge(&self, endpoint: &Arc<Endpoint>, state: &mut State) {
        if let Some(link) = &mut state.link
            && link.acknowledge()
        {
            link.descriptors().into_iter().for_each(|fd| endpoint.unwatch(fd));
            self.watch_link(endpoint, state, None);
        }
    }
}

/// [Probes](crate::fabric::Link::probe) a connection's link.
pub fn probe(endpoint: &Arc<Endpoint>) {
    if let Some(link) = &mut Connection::of(endpoint).state.lock().link {
        link.probe(1);
    }
    endpoint.notify();
}

/// [Trims](crate::fabric::Link::trim) a connection's link, if it has one of shared memory.
pub fn trim(endpoint: &Endpoint) -> Option<bool> {
    let link = &mut Connection::of(endpoint).state.lock().link;
    link.as_mut().filter(|link| link.transport() == Transport::Shm).map(|link| link.trim())
}

/// Has a connection go on over its stream.
pub fn end_link(endpoint: &Arc<Endpoint>, cause: &io::Error) {
    Connection::of(endpoint).outside(endpoint, |session, link| session.give_link_up(link, cause));
    endpoint.notify();
}

/// The client has taken up the offer of the link `id`, which has been `made` or not.
pub fn attach_link(endpoint: &Arc<Endpoint>, made: io::Result<Accepted>, id: LinkId) {
    let connection = Connection::of(endpoint);
    let state = &mut *connection.state.lock();
    let made =
        made.and_then(|Accepted { link, group }| Ok((connection.seal(state, link, id)?, group)));
    let (made, group) = match made {
        Ok(made) => made,
        Err(error) => {
            state.session.attach_failed(id);
            return connection.report(
                state,
                Transport::Tcp,
                format_args!("the upgrade failed: {error}"),
            );
        }
    };
    let fabric = made.transport();
    // A link of a group has what it has told the client of.
    let first_credits = if group.is_some() { 1 } else { acceptor::first_credits(fabric) };
    let terms = Terms { first_credits, ..Terms::extended(made.memory().largest_chunk()) };
    if !state.session.attach(&mut state.link, made, id, terms) {
        return;
    }
    connection.perform(endpoint, state);
    let reason = match (config().transport, fabric) {
        (Some(named), _) => &format!("RDMARPC_TRANSPORT={named}"),
        (_, Transport::Shm) => "the client is on this host",
        _ => "both hosts have RDMA",
    };
    connection.report(state, fabric, format_args!("{reason}"));
    stats::UPGRADES.add(1);
    connection.watch_link(endpoint, state, group);
    if fabric == Transport::Shm {
        upkeep::add(endpoint);
    }
}

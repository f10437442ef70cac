//! A connection as the server's limits see it: its turn, whether it is idle, and its end in a drain.

use super::{Connection, State};
use crate::fabric::MAX_RECEIVES;
use crate::proto::server::Status;
use crate::runtime::server::any_source::AnySource;
use crate::runtime::server::{Endpoint, turns};
use crate::sys::{self, Time};
use crate::{log, stats};
use std::sync::Arc;
use std::time::Duration;

/// How long a drain lets long replies finish on a link, before it sends them again on the stream. A client
/// that has one already would not read it there.
const LINK_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Turn {
    #[default]
    None,
    Awaited,
    /// In this [spell](turns::spell).
    Had(u32),
}

/// What had moved on a connection at the last look, and since when that has been so.
#[derive(Default)]
pub(super) struct Quiet(Option<([u64; 5], Time)>);

pub fn is_one(endpoint: &Endpoint) -> bool {
    matches!(endpoint.source, AnySource::Connection(_))
}

impl Connection {
    /// While connections take turns. `None` if this one may go on; else whether its link had news.
    #[cold]
    pub(super) fn await_turn(endpoint: &Arc<Endpoint>, state: &mut State) -> Option<bool> {
        if state.turn == Turn::Had(turns::spell()) {
            return None;
        }
        let moved = state.session.poll_link(&mut state.link);
        if state.turn != Turn::Awaited
            && state.session.status() == Status::Ready
            && turns::wait(endpoint, Self::demand(endpoint, state))
        {
            state.turn = Turn::Awaited;
            state.session.pause(true);
        }
        Some(moved)
    }

    fn demand(endpoint: &Endpoint, state: &State) -> turns::Demand {
        let State { session, inbox, .. } = state;
        let unread = rustix::io::ioctl_fionread(&*crate::sys::socket::Borrowed::new(endpoint.fd));
        let bytes = session.streamed_bytes() + inbox.received() + unread.unwrap_or(0) as usize;
        turns::Demand { served: session.started(), queued: (session.ready().len(), bytes) }
    }
}

pub fn give_turn(endpoint: &Arc<Endpoint>) {
    let state = &mut *Connection::of(endpoint).state.lock();
    state.turn = Turn::Had(turns::spell());
    state.session.pause(false);
    endpoint.notify();
}

/// For a timer. Closes a connection on which nothing has moved for `idle`, or for `stalled` if it holds
/// some of the memory budget. Not one that waits for the server.
pub fn close_if_quiet(endpoint: &Arc<Endpoint>, now: Time, idle: Duration, stalled: Duration) {
    let connection = Connection::of(endpoint);
    let state = &mut *connection.state.lock();
    let State { session, inbox, quiet, .. } = state;
    let written = connection.outbox.as_ref().map_or(0, |outbox| outbox.progress().0);
    let moved = [
        session.started(),
        (inbox.received() + session.pieces_received()) as u64,
        written,
        session.unsent() as u64,
        // A full socket is reported as writable only when a third of it is free.
        sys::stream::unsent(endpoint.fd).into(),
    ];
    let is_servers_turn = session.running() > 0
        || session.status() == Status::Ready
        || session.awaits_callbacks()
        || state.turn == Turn::Awaited
        || state.rsocket.strong_count() > 0;
    let holds_memory = inbox.is_charged() || session.unsent() > 0 || session.pieces_received() > 0;
    let patience = match endpoint.has_deferred() {
        _ if holds_memory => idle.min(stalled),
        true => Duration::MAX,
        false => idle,
    };
    let Some((_, since)) = quiet.0.filter(|(seen, _)| *seen == moved && !is_servers_turn) else {
        quiet.0 = (!is_servers_turn).then_some((moved, now));
        return;
    };
    if now - since >= patience && session.status() != Status::Closed {
        let cause = if now - since >= idle { "been idle" } else { "held memory without progress" };
        let (client, seconds) = (connection.ends.peer_name(), patience.as_secs());
        log::info!("closed the connection of {client}: it has {cause} for {seconds} s");
        stats::DROPPED_CONNECTIONS.add(1);
        session.close(&mut state.link);
        connection.perform(endpoint, state);
        endpoint.notify();
    }
}

/// For each look of a drain. The first takes the calls that have arrived. Later ones close the connection
/// once those have been answered, or if it `is_late`.
pub fn drain(endpoint: &Arc<Endpoint>, is_late: bool) {
    let connection = Connection::of(endpoint);
    let state = &mut *connection.state.lock();
    let lacks_call = |state: &State| state.inbox.is_in_record() && !state.inbox.has_tail();
    if !state.session.is_draining() {
        (0..MAX_RECEIVES).take_while(|_| state.session.poll_link(&mut state.link)).for_each(drop);
        if state.wants_records() && !endpoint.is_wrapped() {
            connection.read_stream(endpoint, state);
        }
        state.session.drain(lacks_call(state).into());
    }
    let is_idle = state.session.is_idle(&state.link)
        && (state.session.is_drained() || !lacks_call(state))
        && state.rsocket.strong_count() == 0
        && !endpoint.has_deferred();
    let now = Time::now();
    state.idle_since = is_idle.then(|| state.idle_since.unwrap_or(now));
    let is_done = state.idle_since.is_some_and(|since| {
        is_late || state.session.unsent() == 0 || now - since >= LINK_PATIENCE
    });
    if is_done {
        state.session.secure_replies(&mut state.link);
        connection.flush(endpoint, state);
    }
    // Closing a socket that has unread calls discards what it has not sent.
    let is_sent = || connection.outbox.is_none() || !sys::stream::has_unsent(endpoint.fd);
    if is_late || std::mem::replace(&mut state.was_drained, is_done) && is_done && is_sent() {
        state.session.close(&mut state.link);
    }
    connection.perform(endpoint, state);
    endpoint.notify();
}

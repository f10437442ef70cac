//! Sending a connection's replies: on the link that the call came by, or else on the stream.

use super::link_sink::LinkSink;
use super::notices::Notices;
use super::{Connection, room};
use crate::abi::Xdr;
use crate::log;
use crate::message::{Encoder, Failure, Message, Sink};
use crate::pool::Heap;
use crate::proto::server::{Leaving, MemoryStatus, PlainCall, Replied, Status, Ticket};
use crate::runtime::server::request::{Reply, Request, Route, Unsent, UnsentReply};
use crate::runtime::server::slow_client::{LINGER, flush_last_replies};
use crate::runtime::server::{Endpoint, Parting, drain, event_loop, lingering, slow_client};
use crate::runtime::spin::{self, PollStatus, Spinner};
use crate::runtime::stream::{Outbox, RecordWriter, STALL};
use crate::sys::{self, Time, View};
use crate::wire::rpc::Xid;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

/// How long a handler waits to get its buffer back, before the link is ended to free it. A dead
/// path is noticed sooner; this is for a peer that posts no receives.
pub const LOAN_PATIENCE: Duration = Duration::from_secs(4);
/// How long a handler waits for each 4 MiB of a reply that leaves in steps, even if others have work.
const FETCH_PATIENCE: Duration = Duration::from_millis(100);
/// How long a closing connection waits for the last replies to leave a link that has no stream beside it.
const LINK_LINGER: Duration = Duration::from_millis(20);

impl Sink for RecordWriter<'_> {
    fn drain(&self, slices: &[View]) -> bool {
        let len = slices.iter().map(|slice| slice.len()).sum();
        let open = self.open_within_limit(len);
        if open {
            spin::note_message(len);
            self.send_fragments(slices);
        }
        open
    }
}

#[inline(always)]
fn encode(
    sink: &impl Sink,
    mut write: impl FnMut(*mut Xdr, Xid) -> bool,
    xid: Xid,
) -> Result<Message, Unsent> {
    #[cold]
    fn report(cause: Failure) -> Unsent {
        if let Some(cause) = &cause {
            log::error!("cannot encode a reply: {cause}");
        }
        Unsent::Unencodable
    }
    Encoder::run(
        sink,
        #[inline(always)]
        |xdrs| write(xdrs, xid),
    )
    .map_err(report)
}

/// A child touches neither its parent's link nor its locks.
fn reply_from_child(outbox: Outbox, reply: &mut Reply) -> Result<(), Unsent> {
    let record = outbox.record();
    let sent = encode(&record, &mut *reply.encode, reply.xid).map(|rest| record.finish(&rest));
    drop(record);
    let flushed = outbox.flush_all(STALL);
    sent?.and(flushed).map_err(|_| Unsent::Failed)
}

impl Connection {
    /// `route` must be that of a link.
    #[inline(always)]
    pub fn reply_on_link(
        &self,
        endpoint: &Arc<Endpoint>,
        (xid, route): (Xid, &mut Route),
        in_handler: bool,
        write: impl FnMut(*mut Xdr, Xid) -> bool,
    ) -> Result<(), Unsent> {
        let Route::Link(ticket) = &*route else { return Err(Unsent::Failed) };
        let sink = LinkSink::new(self, endpoint, ticket);
        let encoded = encode(&sink, write, xid);
        let record = sink.into_record();
        self.deliver(endpoint, route, record, encoded, in_handler)
    }

    /// The same from its handler, for a call that has no request. Returns the reply's length.
    #[inline(always)]
    pub fn reply_to_plain(
        &self,
        endpoint: &Arc<Endpoint>,
        call: PlainCall,
        write: impl FnMut(*mut Xdr, Xid) -> bool,
    ) -> Result<usize, Box<UnsentReply>> {
        /// Gives the call up if its encoding panics.
        struct Open<'a>(&'a Arc<Endpoint>, PlainCall);
        impl Drop for Open<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.source.decline(self.0, Route::Link(Ticket::Plain(self.1)));
            }
        }
        let (open, ticket) = (Open(endpoint, call), ManuallyDrop::new(Ticket::Plain(call)));
        let sink = LinkSink::new(self, endpoint, &ticket);
        let encoded = encode(&sink, write, call.xid());
        std::mem::forget(open);
        let message = match encoded {
            Ok(message) if !sink.is_used() => message,
            encoded => {
                let streamed = (sink.drained(), sink.into_record());
                return self.deliver_to_plain(endpoint, call, streamed, encoded);
            }
        };
        // It has nothing to drop.
        std::mem::forget(sink);
        let len = message.len();
        spin::note_message(len);
        let (mut state, is_steady) = self.state.lock_and_tell();
        let super::State { session, link, .. } = &mut *state;
        match session.reply_plain(link, call, message) {
            Ok(MemoryStatus::Enough) => state.unlock_as(is_steady),
            Ok(MemoryStatus::Short) => {
                drop(state);
                endpoint.notify();
            }
            Err(message) => {
                state.unlock_as(is_steady);
                return self.deliver_to_plain(endpoint, call, (0, None), Ok(message));
            }
        }
        Ok(len)
    }

    /// For such a reply that is not simply one Send.
    #[cold]
    fn deliver_to_plain(
        &self,
        endpoint: &Arc<Endpoint>,
        call: PlainCall,
        (drained, record): (usize, Option<RecordWriter>),
        encoded: Result<Message, Unsent>,
    ) -> Result<usize, Box<UnsentReply>> {
        let mut route = Route::Link(Ticket::Plain(call));
        let len = drained + encoded.as_ref().map_or(0, Message::len);
        let delivered = self.deliver(endpoint, &mut route, record, encoded, true);
        delivered
            .map(|()| len)
            .map_err(|cause| Box::new((cause, Request::new(endpoint, call.xid(), route))))
    }

    /// Sends what has been `encoded`, which is the rest of the `record` if there is one.
    #[inline(always)]
    fn deliver(
        &self,
        endpoint: &Arc<Endpoint>,
        route: &mut Route,
        record: Option<RecordWriter>,
        encoded: Result<Message, Unsent>,
        in_handler: bool,
    ) -> Result<(), Unsent> {
        let Route::Link(ticket) = &*route else { return Err(Unsent::Failed) };
        if let Some(record) = record {
            sys::cold_path();
            *route = Route::Stream;
            return self.finish_on_stream(endpoint, record, None, in_handler, encoded);
        }
        let message = encoded?;
        let (len, (mut state, is_steady)) = (message.len(), self.state.lock_and_tell());
        spin::note_message(len);
        let super::State { session, link, .. } = &mut *state;
        match session.reply(link, ticket, message) {
            Replied::Sent => {
                state.unlock_as(is_steady);
                route.use_up();
                Ok(())
            }
            replied => {
                drop(state);
                route.use_up();
                self.see_reply_off(endpoint, replied, len, in_handler)
            }
        }
    }

    /// For a reply that the link has not simply taken.
    #[cold]
    fn see_reply_off(
        &self,
        endpoint: &Arc<Endpoint>,
        replied: Replied,
        len: usize,
        in_handler: bool,
    ) -> Result<(), Unsent> {
        // A link that has failed says so when it is polled.
        endpoint.notify();
        match replied {
            Replied::Sent | Replied::AwaitsMemory => Ok(()),
            Replied::Leaving(leaving) => self.await_reply(endpoint, leaving, len, in_handler),
            Replied::Diverted(message) => {
                let outbox = self.outbox.as_ref().ok_or(Unsent::Failed)?;
                let (record, before) = (outbox.record(), outbox.unwritten());
                self.finish_on_stream(endpoint, record, Some(before), in_handler, Ok(message))
            }
            Replied::Lost => {
                let caller = self.ends.peer_name();
                if self.state.lock().link.is_some() {
                    log::error!(
                        "no room for a reply of {len} bytes in the chunks of {caller}, or in locked memory"
                    );
                }
                Err(Unsent::Failed)
            }
        }
    }

    pub(super) fn reply_on_stream(
        &self,
        endpoint: &Arc<Endpoint>,
        reply: &mut Reply,
    ) -> Result<(), Unsent> {
        reply.route.use_up();
        let outbox = self.outbox.as_ref().ok_or(Unsent::Failed)?;
        if reply.forked {
            return reply_from_child(
                self.outbox_for_child(outbox.fd()).ok_or(Unsent::Failed)?,
                reply,
            );
        }
        let (record, before) = (outbox.record(), outbox.unwritten());
        let rest = encode(&record, &mut *reply.encode, reply.xid);
        self.finish_on_stream(endpoint, record, Some(before), reply.in_handler, rest)
    }

    /// `before` is how many bytes the stream had yet to write when the record was begun, if known.
    fn finish_on_stream(
        &self,
        endpoint: &Arc<Endpoint>,
        record: RecordWriter,
        before: Option<usize>,
        in_handler: bool,
        rest: Result<Message, Unsent>,
    ) -> Result<(), Unsent> {
        let outbox = self.outbox.as_ref().ok_or(Unsent::Failed)?;
        let mut sent = rest.as_ref().map_or(Ok(()), |rest| record.finish_within_limit(rest));
        let had_stream = record.had_stream();
        let is_long = had_stream || rest.as_ref().is_ok_and(|rest| rest.len() > Heap::SMALL);
        drop(record);
        // No event loop is sure to finish it. Without workers, a handler's own thread is looping.
        if outbox.backlog() > 0
            && !(in_handler && endpoint.has_workers())
            && !event_loop::is_looping()
            && endpoint.worker().is_none()
        {
            sent = sent.and_then(|()| outbox.flush_all(STALL));
        }
        if outbox.backlog() > 0 {
            sent = sent.and_then(|()| self.await_reader(endpoint, outbox, in_handler));
            sent = sent.and_then(|()| if is_long { room::await_room(outbox, 0) } else { Ok(()) });
        }
        let failed = sent.is_err();
        if failed || had_stream || before != Some(0) || outbox.unwritten() > 0 {
            let state = &mut *self.state.lock();
            self.note_written(endpoint, state, sent);
            self.perform(endpoint, state);
            self.notify_if_needed(endpoint, state);
        }
        rest.and(if failed { Err(Unsent::Failed) } else { Ok(()) })
    }

    /// Writes the backlog for as long as a [slow client](slow_client) is waited for.
    #[cold]
    fn await_reader(
        &self,
        endpoint: &Arc<Endpoint>,
        outbox: &Outbox,
        in_handler: bool,
    ) -> io::Result<()> {
        let mut wait = slow_client::Wait::new(endpoint, in_handler);
        let (mut written, end) = outbox.progress();
        while written < end && outbox.backlog() > 0 && !outbox.is_locked_out() {
            let Some(until) = wait.next_look().filter(|_| !self.has_later_call(endpoint)) else {
                break;
            };
            // A cancellation ends the next look.
            let _ = sys::wait_for(outbox.fd(), libc::POLLOUT, Some(until.instant()));
            outbox.flush()?;
            if std::mem::replace(&mut written, outbox.progress().0) != written {
                wait.note_progress();
            }
        }
        Ok(())
    }

    /// Whether the client itself has more for this thread. It may read nothing until that is taken.
    fn has_later_call(&self, endpoint: &Arc<Endpoint>) -> bool {
        if !event_loop::is_this_thread_looping() {
            return false;
        }
        let state = &mut *self.state.lock();
        let is_unread = if state.wants_records() && !endpoint.is_wrapped() {
            self.read_stream(endpoint, state);
            false
        } else {
            self.outbox.is_some()
                && state.session.is_open()
                && sys::stream::is_readable(endpoint.fd)
        };
        state.session.poll_link(&mut state.link);
        self.perform(endpoint, state);
        let has_call = !state.session.ready().is_empty();
        if has_call || !state.session.is_open() {
            endpoint.notify();
        }
        has_call || is_unread
    }

    #[inline(never)]
    fn await_reply(
        &self,
        endpoint: &Arc<Endpoint>,
        reply: Leaving,
        len: usize,
        in_handler: bool,
    ) -> Result<(), Unsent> {
        let is_kept = matches!(reply, Leaving::Outgrown(..) | Leaving::Backlogged(..));
        let patience = match reply {
            Leaving::Outgrown(..) if self.state.lock().session.is_slow_to_fetch => Duration::ZERO,
            _ if is_kept => FETCH_PATIENCE * (1 + (len >> 22) as u32),
            _ => LOAN_PATIENCE,
        };
        let mut left = self.poll_until_left(endpoint, reply, patience);
        if is_kept && !left {
            let mut wait = slow_client::Wait::new(endpoint, in_handler);
            while !left
                && !self.has_later_call(endpoint)
                && let Some(until) = wait.next_look()
            {
                match self.sleep_until_left(endpoint, reply, until) {
                    PollStatus::Done => left = true,
                    PollStatus::Progress => wait.note_progress(),
                    PollStatus::Nothing => {}
                }
            }
            left = left
                || self.await_room_on_link(endpoint, reply).map_err(|error| {
                    self.outside(endpoint, |session, link| session.fail(link, &error));
                    Unsent::Failed
                })?;
            // The last piece has only been posted.
            if left {
                self.poll_until_left(endpoint, Leaving::Posted, FETCH_PATIENCE);
            }
            endpoint.notify();
        }
        self.outside(endpoint, |session, link| {
            session.stop_waiting(link, reply);
            // With a stream, the reply has a second way.
            let goes_on = self.outbox.is_some() || matches!(reply, Leaving::Backlogged(..));
            if left || goes_on { Ok(()) } else { Err(Unsent::Failed) }
        })?;
        // The link may have ended, and left the reply to the stream.
        let Some(outbox) = self.outbox.as_ref().filter(|it| it.backlog() > 0) else {
            return Ok(());
        };
        let written = self
            .await_reader(endpoint, outbox, in_handler)
            .and_then(|()| room::await_room(outbox, 0));
        let (state, failed) = (&mut *self.state.lock(), written.is_err());
        self.note_written(endpoint, state, written);
        self.perform(endpoint, state);
        self.notify_if_needed(endpoint, state);
        if failed { Err(Unsent::Failed) } else { Ok(()) }
    }

    /// Polls the link until a reply has left; false if that outlasts `patience`. Progress earns no
    /// more time, or a peer could keep a handler for ever, a byte at a time.
    pub(super) fn poll_until_left(
        &self,
        endpoint: &Arc<Endpoint>,
        reply: Leaving,
        patience: Duration,
    ) -> bool {
        let now = Time::now();
        let (deadline, look) = (now + patience, |_| self.look_at_link(endpoint, reply, false).0);
        let left = Spinner::new().spin(now, Some(deadline), true, look)
            || self.sleep_until_left(endpoint, reply, deadline) == PollStatus::Done;
        // Calls may have come meanwhile, and we may have taken their wake-up.
        endpoint.notify();
        left
    }

    fn sleep_until_left(
        &self,
        endpoint: &Arc<Endpoint>,
        reply: Leaving,
        deadline: Time,
    ) -> PollStatus {
        // Brief, because the reactor may take the wake-up.
        const TICK: Duration = Duration::from_millis(1);
        let mut found = PollStatus::Nothing;
        while Time::now() < deadline {
            match self.look_at_link(endpoint, reply, true) {
                (PollStatus::Done, _) => return PollStatus::Done,
                (PollStatus::Progress, _) => found = PollStatus::Progress,
                (PollStatus::Nothing, fds) => {
                    let mut fds = fds.map(|fd| sys::interest(fd, libc::POLLIN));
                    // The program's memory may be in use, so not even a cancelled thread can leave.
                    if sys::poll(&mut fds, Some((Time::now() + TICK).instant())).is_err() {
                        sys::sleep(TICK);
                    }
                }
            }
        }
        found
    }

    /// Also returns the descriptors to sleep on, if it `arms` the link.
    fn look_at_link(
        &self,
        endpoint: &Arc<Endpoint>,
        reply: Leaving,
        arms: bool,
    ) -> (PollStatus, [RawFd; 3]) {
        let state = &mut *self.state.lock();
        if arms {
            self.acknowledge(endpoint, state);
            // If it fails, so does the poll.
            let _ = state.link.as_mut().map(|link| link.arm());
        }
        let moved = state.session.poll_link(&mut state.link);
        self.perform(endpoint, state);
        let fds = state.link.as_ref().map_or([-1; 3], |link| link.descriptors());
        match moved {
            _ if state.session.has_left(&state.link, reply) => (PollStatus::Done, fds),
            true => (PollStatus::Progress, fds),
            false => (PollStatus::Nothing, fds),
        }
    }

    /// The process may end, or the connection is about to be closed.
    pub(super) fn await_last_replies(
        &self,
        endpoint: &Arc<Endpoint>,
        since: Time,
        parting: Parting,
    ) {
        let (ends_process, interrupted) =
            (parting != Parting::Transport, parting == Parting::InterruptedProcess);
        // The lock may be this thread's own, if a signal handler exits.
        let Some(mut state) = self.state.try_lock_briefly() else { return };
        if state.session.status() == Status::Closed {
            return;
        }
        while !interrupted && self.relay.get().is_some() && self.relay_replies(endpoint, &mut state)
        {
        }
        let super::State { session, link, .. } = &mut *state;
        let had_link = session.has_offered_a_link();
        if !interrupted {
            session.secure_replies(link);
            self.perform(endpoint, &mut state);
        }
        let holds_any = state.notices != Notices::Prompt;
        drop(state);
        match &self.outbox {
            Some(outbox) => {
                let is_written = outbox.backlog() == 0 && !holds_any
                    || flush_last_replies(outbox, since, || {
                        slow_client::may_linger_long(endpoint, ends_process)
                    });
                // Keepalives, and the client's answer to the end of its link, will not be read.
                if is_written && had_link {
                    sys::stream::await_sent(outbox.fd(), LINGER);
                }
                if endpoint.is_closed()
                    && (outbox.backlog() > 0 || had_link && sys::stream::has_unsent(outbox.fd()))
                    && !drain::is_late()
                    && let Err(error) = lingering::adopt(endpoint, outbox)
                {
                    log::error!("lost a reply to {}: {error}", self.ends.peer_name());
                }
            }
            None if interrupted => {}
            None => _ = self.poll_until_left(endpoint, Leaving::All, LINK_LINGER),
        }
    }
}

//! A client's stream, and the link that it may have been upgraded to.

mod control;
mod reply;
mod tunnel;

use super::acceptor::Standing;
use super::fast::Fast;
use super::hub::{Hold, Hot, Hub, Watcher};
use super::{Incoming, Origin, Outgoing, Route, Xprt, dispatch, registry, workers};
use crate::abi::{XPRT_DIED, XPRT_IDLE, XPRT_MOREREQS};
use crate::config::{Transport, config};
use crate::log;
use crate::message::Message;
use crate::rpcbind::socket::Kind;
use crate::stats::Row;
use crate::sys::{Process, socket::Borrowed};
use crate::transport::spin::Look;
use crate::transport::stream::{Inbox, Outbox};
use crate::transport::upgrade::Ends;
use crate::wire::Malformed;
use crate::wire::control::{CallNumber, LinkId, Request};
use parking_lot::{Mutex, MutexGuard};
use rustix::event::epoll::EventFlags;
use socket2::SockAddr;
use std::collections::VecDeque;
use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// A connection's calls wait while it has this many bytes of replies unread, or this many calls
/// with workers.
const MAX_BACKLOG: usize = 1 << 20;
const MAX_RUNNING: usize = 128;
/// The most calls to take from a link before other connections have their turn.
const BATCH: usize = 16;
/// How long a closing connection waits for a client that takes none of its last bytes.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Open,
    /// The client has sent its last call, and may still read.
    Ending,
    Dead,
}

struct State {
    inbox: Inbox,
    ready: VecDeque<Incoming>,
    /// Calls whose handlers have not returned.
    running: usize,
    life: Life,
    /// The socket is off the lists, and it is watched for room to write.
    paused: bool,
    flushing: bool,
    hold: Option<Hold>,
    fast: Option<Fast>,
    offer: Option<Standing>,
    links_offered: u32,
    /// The end of its latest rsocket, and whether it is itself the stream of one.
    rsocket: Weak<socket2::Socket>,
    tunnelled: bool,
    /// The latest links that have ended, each with the first call that it did not accept.
    ended_links: VecDeque<(LinkId, CallNumber)>,
    /// Replies that a client may have lacked when it closed its link. It has them unless it fails
    /// over, and the socket may be put to another use, so they wait for a `RESEND`.
    unconfirmed: Vec<Message>,
    /// It has kept a handler waiting once, and will not again.
    slow: bool,
    logged: bool,
    row: Row,
    process: Process,
}

struct Connection {
    this: Weak<Self>,
    xprt: Weak<Xprt>,
    outbox: Outbox,
    ends: Ends,
    max_call: usize,
    state: Mutex<State>,
}

/// `svc_fd_create`.
pub fn open_connection(fd: RawFd) -> io::Result<Arc<Xprt>> {
    let socket = Borrowed::new(fd);
    let (kind, local) = Kind::of_socket(&socket)?;
    let xprt = adopt_connection(fd, kind.netid(), Some(&local), Some(&socket.peer_addr()?), None);
    xprt.register();
    Ok(xprt)
}

/// A transport for a connected stream, not yet registered.
pub fn adopt_connection(
    fd: RawFd,
    netid: Option<&CStr>,
    local: Option<&SockAddr>,
    peer: Option<&SockAddr>,
    max_call: Option<usize>,
) -> Arc<Xprt> {
    let max_call = max_call.unwrap_or(usize::MAX).min(config().max_message);
    let state = State {
        inbox: Inbox::new(max_call + Request::MAX_LEN),
        ready: VecDeque::new(),
        running: 0,
        life: Life::Open,
        paused: false,
        flushing: false,
        hold: None,
        fast: None,
        offer: None,
        links_offered: 0,
        rsocket: Weak::new(),
        tunnelled: false,
        ended_links: VecDeque::new(),
        unconfirmed: Vec::new(),
        slow: false,
        logged: false,
        row: Row::default(),
        process: Process::current(),
    };
    let (outbox, ends, state) = (Outbox::new(fd), Ends::between(local, peer), Mutex::new(state));
    let xprt = Xprt::new(fd, None, |xprt| {
        Arc::new_cyclic(|this| Connection {
            this: this.clone(),
            xprt: xprt.clone(),
            outbox,
            ends,
            max_call,
            state,
        })
    });
    xprt.describe(netid, local, peer);
    xprt
}

impl Connection {
    fn arc(&self) -> Arc<Self> {
        self.this.upgrade().expect("somebody holds it")
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if !state.process.is_current() {
            self.forked(&mut state);
        }
        state
    }

    /// The link, the hub and the workers stay with the parent.
    #[cold]
    fn forked(&self, state: &mut State) {
        if let Some(fast) = state.fast.take() {
            state.ended_links.push_back((fast.id, fast.responder.accepted()));
        }
        (state.hold, state.offer, state.flushing, state.running, state.logged) =
            (None, None, false, 0, true);
        (state.row, state.process) = (Row::default(), Process::current());
        state.unconfirmed.clear();
    }

    /// The hub, listed for the program's loop from now on.
    fn hub(&self, state: &mut State) -> io::Result<&'static Hub> {
        if state.hold.is_none() {
            state.hold = Some(Hub::get()?.hold());
        }
        Ok(state.hold.as_ref().expect("just made").0)
    }

    /// Has the thread that serves look at this connection.
    fn heat(&self, state: &mut State) {
        if let Ok(hub) = self.hub(state) {
            hub.heat(self.arc());
        }
    }

    #[cold]
    fn fail(&self, state: &mut State, error: &io::Error) {
        if state.life != Life::Dead
            && !matches!(error.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET))
        {
            log::error!("dropped the connection of {}: {error}", self.ends.peer_name());
        }
        state.life = Life::Dead;
    }

    #[inline]
    fn is_throttled(&self, state: &State) -> bool {
        self.outbox.backlog() > MAX_BACKLOG || state.running >= MAX_RUNNING
    }

    #[inline]
    fn verdict(&self, state: &State) -> libc::c_int {
        match state.life {
            Life::Dead => XPRT_DIED,
            _ if !state.ready.is_empty() && !self.is_throttled(state) => XPRT_MOREREQS,
            Life::Ending
                if state.ready.is_empty() && state.running == 0 && self.outbox.backlog() == 0 =>
            {
                XPRT_DIED
            }
            _ => XPRT_IDLE,
        }
    }

    #[inline]
    fn wants_pause(&self, state: &State) -> bool {
        state.life == Life::Ending || self.is_throttled(state)
    }

    /// Whether the thread that serves has something to do here.
    #[inline]
    fn needs_service(&self, state: &State) -> bool {
        self.verdict(state) != XPRT_IDLE || state.paused != self.wants_pause(state)
    }

    fn read_stream(&self, state: &mut State) {
        let mut records = smallvec::SmallVec::<[_; 2]>::new();
        let read = state.inbox.read(self.outbox.fd(), |record| records.push(record));
        let taken = records.into_iter().try_for_each(|record| self.take_record(state, record));
        match taken.and(read) {
            Ok(_) => {}
            Err(error) if error.raw_os_error() == Some(libc::ECONNRESET) => {
                // One-way calls may be waiting on the link. The credits bound their number.
                for _ in 0..crate::fabric::MAX_RECEIVES {
                    self.poll_link(state);
                }
                state.life = Life::Ending;
            }
            Err(error) => self.fail(state, &error),
        }
    }

    #[inline]
    fn poll_link(&self, state: &mut State) -> Look {
        let State { fast: Some(fast), ready, .. } = state else { return Look::Nothing };
        fast.poll(|call| ready.push_back(call)).unwrap_or_else(|error| {
            self.end_link(state, Some(&error));
            Look::Progress
        })
    }

    /// Has the hub flush the backlog as the socket takes it.
    fn watch_backlog(&self, state: &mut State) {
        let wanted = self.outbox.backlog() > 0;
        if wanted != state.flushing {
            let watched = self.hub(state).and_then(|hub| match wanted {
                true => hub.watch(self.outbox.fd(), EventFlags::OUT, self.arc()),
                false => {
                    hub.unwatch(self.outbox.fd());
                    Ok(())
                }
            });
            state.flushing = wanted && watched.is_ok();
            if let Err(error) = watched {
                self.fail(state, &error);
            }
        }
    }

    fn describe(&self, state: &mut State, transport: Transport, reason: impl std::fmt::Display) {
        state.row.describe("server", &self.ends.peer_name(), transport, reason);
    }

    fn report(&self, state: &mut State, transport: Transport, reason: std::fmt::Arguments) {
        state.logged = true;
        self.describe(state, transport, reason);
        log::info!("server for {}: {transport} ({reason})", self.ends.peer_name());
    }
}

impl Origin for Connection {
    #[inline]
    fn next(&self) -> Option<Incoming> {
        let state = &mut *self.lock();
        if state.ready.is_empty() && state.life == Life::Open && !self.is_throttled(state) {
            self.read_stream(state);
        }
        if self.verdict(state) != XPRT_MOREREQS {
            return None;
        }
        let call = state.ready.pop_front()?;
        if call.message.len() > self.max_call {
            self.fail(state, &Malformed("a call is longer than the server's limit").into());
            return None;
        }
        // A worker may need the hub, and cannot change the list that the program already waits on.
        if state.hold.is_none() && workers::count() > 0 {
            let _ = self.hub(state);
        }
        if !state.row.is_described() {
            self.describe(state, Transport::Tcp, "the client asked for no upgrade");
        }
        state.row.start((state.running == 0).then_some(0));
        state.running += 1;
        Some(call)
    }

    #[inline]
    fn status(&self) -> libc::c_int {
        let state = &mut *self.lock();
        let verdict = self.verdict(state);
        if verdict == XPRT_IDLE && state.paused != self.wants_pause(state) {
            state.paused = !state.paused;
            registry::pause(self.outbox.fd(), state.paused);
        }
        verdict
    }

    fn reject(&self) {
        self.fail(&mut self.lock(), &Malformed("a call's RPC header cannot be decoded").into());
    }

    #[inline]
    unsafe fn reply(&self, reply: Outgoing) -> bool {
        self.send_reply(reply)
    }

    #[inline]
    fn finish(&self, route: &mut Route) {
        if !matches!(route, Route::Stream) {
            self.release(route);
        }
        let state = &mut *self.lock();
        state.running = state.running.saturating_sub(1);
        state.row.finish(0, true);
        if (state.paused || state.life == Life::Dead)
            && state.hold.is_some()
            && self.needs_service(state)
        {
            self.heat(state);
        }
    }

    #[inline]
    fn release(&self, route: &mut Route) {
        let Route::Link(ticket) = std::mem::replace(route, Route::Stream) else { return };
        let state = &mut *self.lock();
        if let Some(fast) = state.fast.as_mut().filter(|fast| fast.id == ticket.link) {
            fast.responder.decline(ticket.number);
            if fast.responder.is_short_of_memory() {
                self.heat(state);
            }
        }
    }

    fn resume(&self) {
        let state = &mut *self.lock();
        if state.fast.is_some() || self.needs_service(state) {
            self.heat(state);
        }
    }

    fn linger(&self) {
        // The lock may be this thread's own, if a signal handler exits.
        let Some(mut state) = self.state.try_lock_for(Duration::from_millis(10)) else { return };
        if state.process.is_current() && state.life != Life::Dead {
            if state.fast.as_ref().is_some_and(|fast| fast.responder.owes_replies()) {
                self.end_link(&mut state, None);
            }
            if state.life == Life::Open {
                self.send_unconfirmed(&mut state);
            }
            if self.outbox.backlog() > 0 {
                let _ = self.outbox.flush_down_to(0, Some(LINGER));
            }
        }
    }

    fn close(&self) {
        self.linger();
        let state = &mut *self.lock();
        self.outbox.close();
        self.end_link(state, None);
        self.watch_backlog(state);
        if !state.logged {
            self.report(state, Transport::Tcp, format_args!("the client asked for no upgrade"));
        }
        state.ready.clear();
        state.row = Row::default();
        (state.life, state.offer, state.hold) = (Life::Dead, None, None);
    }

    fn transport(&self, route: &Route) -> &'static CStr {
        if self.lock().tunnelled {
            return Transport::Rsocket.name();
        }
        self.lock()
            .fast
            .as_mut()
            .filter(|_| matches!(route, Route::Link(_)))
            .map_or(Transport::Tcp, |fast| fast.responder.link().transport())
            .name()
    }
}

impl Watcher for Connection {
    fn ready(self: Arc<Self>, fd: RawFd, hub: &'static Hub) {
        let mut state = self.lock();
        if fd == self.outbox.fd() {
            if let Err(error) = self.outbox.flush() {
                self.fail(&mut state, &error);
            }
            self.watch_backlog(&mut state);
        } else if let Some(fast) = &mut state.fast {
            fast.responder.link().acknowledge();
        }
        hub.heat(self.clone());
    }
}

impl Hot for Connection {
    #[inline]
    fn poll(&self) -> Look {
        let mut state = self.lock();
        let look = self.poll_link(&mut state);
        // Calls that have come together are served together.
        for _ in 0..if state.ready.is_empty() { 0 } else { BATCH } {
            if self.poll_link(&mut state) == Look::Nothing {
                break;
            }
        }
        if !self.needs_service(&state) {
            return look;
        }
        drop(state);
        let Some(xprt) = self.xprt.upgrade().filter(|xprt| xprt.is_registered()) else {
            return look;
        };
        dispatch::serve(&xprt);
        Look::Done
    }

    fn cool(&self) -> bool {
        let state = &mut *self.lock();
        if let Some(Err(error)) = state.fast.as_mut().map(|fast| fast.responder.link().arm()) {
            self.end_link(state, Some(&error));
        }
        let served = self.xprt.upgrade().is_some_and(|xprt| xprt.is_registered());
        self.poll_link(state) == Look::Nothing && !(served && self.needs_service(state))
    }
}

//! The connection of a standard client: a link with no stream beside it.

use crate::abi::{XPRT_DIED, XPRT_IDLE, XPRT_MOREREQS};
use crate::config::{Transport, config};
use crate::fabric::verbs::Request;
use crate::log;
use crate::message::Encoder;
use crate::server::fast::{self, Fast, Leaving, ReplySink};
use crate::server::hub::{Hot, Hub, Watcher};
use crate::server::{Incoming, MAX_RECORD, Origin, Outgoing, Route, Xprt, dispatch, registry};
use crate::stats::Row;
use crate::sys::Process;
use crate::transport::rpcrdma::{self, Delivery, Responder, Terms};
use crate::transport::spin::Look;
use crate::wire::Malformed;
use crate::wire::control::LinkId;
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use std::collections::VecDeque;
use std::ffi::CStr;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// How long a connection that is closing waits for its last replies to leave.
const LINGER: Duration = Duration::from_millis(20);

#[derive(Default)]
struct State {
    /// `None` once the connection has ended.
    fast: Option<Fast>,
    ready: VecDeque<Incoming>,
    /// Calls whose handlers have not returned.
    running: usize,
    row: Row,
}

struct Peer {
    this: Weak<Self>,
    xprt: Weak<Xprt>,
    caller: SocketAddr,
    hub: &'static Hub,
    process: Process,
    state: Mutex<State>,
}

pub fn accept(request: Request, hub: &'static Hub) -> io::Result<()> {
    let (caller, local) = (request.peer(), request.local());
    let mut terms = Terms::standard(request.private_data());
    if let Ok(limit @ 1..) = usize::try_from(MAX_RECORD.load(Relaxed)) {
        terms.max_message = terms.max_message.min(limit);
    }
    // Programs ask `xp_fd` what kind of socket it is. It is never connected, so never listed.
    let socket = Socket::new(Domain::for_address(caller), Type::STREAM, None)?;
    let link = request.accept(rpcrdma::private_data(None).bytes())?;
    let (fd, process, state) = (socket.into_raw_fd(), Process::current(), Mutex::default());
    let mut made = None;
    let xprt = Xprt::new(fd, None, |xprt| {
        let xprt = xprt.clone();
        made.insert(Arc::new_cyclic(|this| Peer {
            this: this.clone(),
            xprt,
            caller,
            hub,
            process,
            state,
        }))
        .clone()
    });
    let peer = made.expect("the closure has run");
    let netid = if caller.is_ipv4() { c"tcp" } else { c"tcp6" };
    xprt.describe(Some(netid), Some(&local.into()), Some(&caller.into()));
    let mut state = peer.state.lock();
    state.row.describe("server", &caller.to_string(), Transport::Rdma, "a standard client");
    let fast =
        Fast::new(link, terms, LinkId(0), hub, peer.clone()).map(|fast| state.fast = Some(fast));
    xprt.register();
    registry::pause(fd, true);
    hub.heat(peer.clone());
    fast
}

impl Peer {
    fn heat(&self) {
        self.hub.heat(self.this.upgrade().expect("somebody holds it"));
    }

    fn fail(&self, state: &mut State, error: &io::Error) {
        if state.fast.take().is_some() && error.kind() != io::ErrorKind::ConnectionReset {
            log::error!("dropped the connection of {}: {error}", self.caller);
        }
    }

    fn poll_link(&self, state: &mut State) -> Look {
        let State { fast: Some(fast), ready, .. } = state else { return Look::Nothing };
        fast.poll(|call| ready.push_back(call)).unwrap_or_else(|error| {
            self.fail(state, &error);
            Look::Progress
        })
    }

    /// The transport, if it has calls or is to be destroyed.
    fn needs_service(&self, state: &State) -> Option<Arc<Xprt>> {
        let needed = state.fast.is_none() || !state.ready.is_empty();
        needed.then(|| self.xprt.upgrade()).flatten().filter(|xprt| xprt.is_registered())
    }

    /// Polls the link until a reply is `gone`, or the link is; false if `patience` ends first.
    fn see_off(&self, patience: Duration, gone: impl Fn(&mut Responder) -> bool) -> bool {
        let seen_off = fast::see_off(patience, |sleepy| {
            let state = &mut *self.state.lock();
            if let Some(fast) = state.fast.as_mut().filter(|_| sleepy) {
                fast.responder.link().acknowledge();
                // If it fails, so does the poll.
                let _ = fast.responder.link().arm();
            }
            self.poll_link(state);
            let responder = state.fast.as_mut().map(|fast| &mut fast.responder);
            let stuck = responder
                .and_then(|responder| (!gone(responder)).then(|| responder.link().descriptors()));
            stuck.map_or(Leaving::Gone, Leaving::Stuck)
        });
        // Calls may have come meanwhile, and we may have taken their wake-up.
        self.heat();
        seen_off
    }
}

/// A call stays open when its handler returns, because a later reply has no other way to go. The
/// client's credits bound how many do.
impl Origin for Peer {
    fn next(&self) -> Option<Incoming> {
        let state = &mut *self.state.lock();
        let call = state.ready.pop_front()?;
        state.row.start((state.running == 0).then_some(0));
        state.running += 1;
        Some(call)
    }

    fn finish(&self, _: &mut Route) {
        if self.process.is_current() {
            let state = &mut *self.state.lock();
            state.running = state.running.saturating_sub(1);
            state.row.finish(0, true);
        }
    }

    fn status(&self) -> libc::c_int {
        let state = self.state.lock();
        match &state.fast {
            None => XPRT_DIED,
            Some(_) if state.ready.is_empty() => XPRT_IDLE,
            Some(_) => XPRT_MOREREQS,
        }
    }

    fn reject(&self) {
        self.fail(
            &mut self.state.lock(),
            &Malformed("a call's RPC header cannot be decoded").into(),
        );
        self.heat();
    }

    unsafe fn reply(&self, reply: Outgoing) -> bool {
        let (Route::Link(ticket), true) = (&*reply.route, self.process.is_current()) else {
            return false;
        };
        let staging = || self.state.lock().fast.as_ref().map(|fast| fast.responder.staging());
        let encode = |xdrs| (reply.encode)(xdrs, reply.xid);
        let Ok(message) =
            Encoder::run(&ReplySink::new(ticket, staging), config().max_message, encode)
        else {
            return false;
        };
        let number = ticket.number;
        *reply.route = Route::Stream;
        let mut state = self.state.lock();
        let Some(Fast { responder, .. }) = &mut state.fast else { return false };
        let delivery = responder.reply(number, message);
        if responder.is_short_of_memory() {
            self.heat();
        }
        drop(state);
        match delivery {
            Delivery::Borrowing(serial) => {
                if !self
                    .see_off(fast::LOAN_PATIENCE, |responder| serial <= responder.link().finished())
                {
                    self.fail(&mut self.state.lock(), &io::Error::other("it takes no replies"));
                    self.heat();
                    return false;
                }
            }
            Delivery::Returned(message) => {
                let (len, caller) = (message.len(), self.caller);
                log::error!(
                    "no room for a reply of {len} bytes in the chunks of {caller}, or in locked memory"
                );
                return false;
            }
            Delivery::Sent | Delivery::Held(_) => {}
        }
        true
    }

    fn resume(&self) {
        if self.process.is_current() {
            self.heat();
        } else if let Some(xprt) = self.xprt.upgrade() {
            xprt.destroy();
        }
    }

    fn linger(&self) {
        // The lock may be this thread's own, if a signal handler exits.
        if self.process.is_current()
            && self.state.try_lock_for(LINGER).is_some_and(|state| state.fast.is_some())
        {
            self.see_off(LINGER, |responder| !responder.owes_replies());
        }
    }

    fn close(&self) {
        self.linger();
        // In a child, the lock may belong to a thread that stayed behind.
        let state =
            if self.process.is_current() { Some(self.state.lock()) } else { self.state.try_lock() };
        if let Some(mut state) = state {
            *state = State::default();
        }
    }

    fn transport(&self, _: &Route) -> &'static CStr {
        c"rdma"
    }
}

impl Watcher for Peer {
    fn ready(self: Arc<Self>, _: RawFd, _: &'static Hub) {
        if let Some(fast) = &mut self.state.lock().fast {
            fast.responder.link().acknowledge();
        }
        self.heat();
    }
}

impl Hot for Peer {
    fn poll(&self) -> Look {
        let mut state = self.state.lock();
        let look = self.poll_link(&mut state);
        let Some(xprt) = self.needs_service(&state) else { return look };
        drop(state);
        dispatch::serve(&xprt);
        Look::Done
    }

    fn cool(&self) -> bool {
        let state = &mut *self.state.lock();
        if let Some(Err(error)) = state.fast.as_mut().map(|fast| fast.responder.link().arm()) {
            self.fail(state, &error);
        }
        self.poll_link(state) == Look::Nothing && self.needs_service(state).is_none()
    }
}

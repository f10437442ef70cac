//! Serving: reactors, the endpoints that they own, and the calls that come from those.
//!
//! An [`Endpoint`] is a transport: a [`Source`] of calls, and the [`Service`] that runs them. It
//! belongs to one [`reactor`]: the program's, or with [`workers`], one of theirs. The thread that
//! drives the reactor receives a call as a [`Request`], and as a rule runs it too.

mod acceptor;
mod activity;
mod admission;
mod any_source;
#[cfg(test)]
mod bad_links;
mod cache;
mod connection;
mod datagram;
mod datagram_clients;
pub mod drain;
mod endpoint;
pub mod endpoints;
pub mod event_loop;
mod groups;
mod history;
pub mod limits;
mod lingering;
mod listener;
mod load;
#[cfg(test)]
pub mod mock;
pub mod mode;
mod new_sockets;
pub mod plain_calls;
mod ports;
pub mod raw;
mod reactor;
mod request;
pub mod reverse;
mod run_queue;
mod slow_client;
pub mod standard;
mod standby;
mod turns;
mod upkeep;
mod worker;
pub mod workers;

pub use admission::Dispatcher;
pub use connection::{Peer, is_one as is_connection, open_connection, tls_session};
pub use datagram::{DatagramSocket, open_datagram};
pub use endpoint::Endpoint;
pub use listener::{Listener, MAX_RECORD, open_listener};
pub use request::{Request, Route, Unsent, UnsentReply, reply_to_plain};

use crate::message::Message;
use crate::sys::Time;
use crate::tls::Policy;
use request::Reply;
use rustix::event::epoll::EventFlags;
use socket2::SockAddr;
use std::any::Any;
use std::ffi::CStr;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// A call whose handler is about to run. Its route must become a [`Request`], and [`Source::finish`] must
/// follow.
pub struct Incoming {
    pub message: Message,
    pub route: Route,
    pub concurrency: Concurrency,
    pub more: More,
    /// When the [round](reactor::round) began that found it. Zero for the present one.
    noticed: Time,
    /// Its procedure, if that has just been found to be quick.
    quick: Option<history::Key>,
}

impl Incoming {
    fn new(message: Message, route: Route, concurrency: Concurrency) -> Self {
        Self { message, route, concurrency, more: More::Likely, noticed: Time::ZERO, quick: None }
    }

    /// One that no reactor has found.
    fn direct(message: Message) -> Self {
        Self { noticed: Time::now(), ..Self::new(message, Route::Stream, Concurrency::Running) }
    }

    pub fn noticed(&self) -> Time {
        if self.noticed == Time::ZERO { reactor::round() } else { self.noticed }
    }
}

/// Whether another call of its endpoint is likely to be there when a call's handler returns.
#[derive(Clone, Copy, PartialEq)]
pub enum More {
    /// None that its descriptors or its group will not tell of.
    No,
    /// It is worth asking only if the endpoint is not being polled.
    Unlikely,
    Likely,
}

impl More {
    #[inline(always)]
    fn is_last(self, is_polled: bool) -> bool {
        if is_polled { self != Self::Likely } else { self == Self::No }
    }
}

/// What other calls of its endpoint a call must be kept apart from.
#[derive(Clone, Copy, PartialEq)]
pub enum Concurrency {
    /// None: its client is done with any earlier one.
    Alone,
    /// Earlier ones that have had no reply.
    Deferred,
    /// Any, since handlers run side by side.
    Running,
}

pub enum Next {
    Call(Incoming),
    /// There are calls, but not for this dispatcher. This many are to be offered to the workers.
    Held(usize),
    /// The source is a group, and this endpoint may have calls. So may others, if there are `more`.
    Member {
        member: Arc<Endpoint>,
        more: bool,
    },
    /// A long message is on its way.
    Progress,
    Idle,
    Closed,
}

/// What is about to end.
#[derive(Clone, Copy, PartialEq)]
pub enum Parting {
    /// The service of one transport, while that of others goes on.
    Transport,
    Process,
    /// The same, from a signal handler that has interrupted a reactor. That may hold any lock of a device's or its
    /// own, so links are left alone.
    InterruptedProcess,
}

/// Where an endpoint's calls come from. Each method is given the endpoint, and none runs a handler.
pub trait Source: Any + Send + Sync {
    /// A watched descriptor is ready. Tells whether to poll the source from now on.
    fn event(&self, _endpoint: &Arc<Endpoint>, _fd: RawFd, _events: EventFlags) -> bool {
        false
    }

    fn next(&self, _endpoint: &Arc<Endpoint>, _claim: Dispatcher) -> Next {
        Next::Idle
    }

    /// The same, for a thread that has nothing else to poll. It may poll up to so many times.
    fn next_within(&self, endpoint: &Arc<Endpoint>, dispatcher: Dispatcher, _polls: u32) -> Next {
        self.next(endpoint, dispatcher)
    }

    /// For a group: the member that has had all its news since this was last asked, and a flag that rises
    /// when there is news which polling that member would not find.
    fn busy_member(&self, _endpoint: &Arc<Endpoint>) -> Option<(Arc<Endpoint>, Arc<AtomicBool>)> {
        None
    }

    /// Prepares not to be polled; false if there is work after all.
    fn arm(&self, _endpoint: &Arc<Endpoint>) -> bool {
        true
    }

    /// It is polled again, by the only thread that may arm it.
    fn disarm(&self) {}

    /// Whether its calls can be left for later. The descriptor that would announce them is one
    /// that a loop written for libtirpc need not know of.
    fn may_postpone(&self) -> bool {
        false
    }

    /// Runs the program's routines, so no lock may be held around it.
    fn reply(&self, _endpoint: &Arc<Endpoint>, _reply: &mut Reply) -> Result<(), Unsent> {
        Err(Unsent::Failed)
    }

    /// A handler has returned without a reply, which may still come by `route`.
    fn defer(&self, _endpoint: &Arc<Endpoint>, _route: &mut Route) {}

    /// The program has promised a reply. Tells whether the call can stay as it is until then.
    fn may_keep_open(&self, _endpoint: &Arc<Endpoint>, _route: &Route) -> bool {
        false
    }

    /// See [`Request::keep_memory`]. Any reply then takes the stream.
    fn keep_memory(&self, _endpoint: &Arc<Endpoint>, _route: &mut Route) -> bool {
        false
    }

    /// No reply will come.
    fn decline(&self, _endpoint: &Arc<Endpoint>, _route: Route) {}

    /// The handler of a call from `next` has returned.
    fn finish(&self, _endpoint: &Arc<Endpoint>) {}

    /// A handler is about to fork.
    fn before_fork(&self, _endpoint: &Arc<Endpoint>) {}

    /// Has its clients, or later ones, keep to `policy`. The error is an errno.
    fn set_tls(
        &self,
        _endpoint: &Endpoint,
        _policy: Option<Arc<Policy>>,
    ) -> Result<(), libc::c_int> {
        Err(libc::EINVAL)
    }

    /// A call's RPC header could not be decoded.
    fn reject(&self, _endpoint: &Arc<Endpoint>) {}

    /// It is to be served again: by a new child, or after it was unregistered.
    fn resume(&self, _endpoint: &Arc<Endpoint>) {}

    /// Lets go of all that needs its reactor, which has failed. It is [resumed](Self::resume) later.
    fn suspend(&self, _endpoint: &Arc<Endpoint>) {}

    /// Its descriptor has become another file. True if that is a socket which it can serve.
    fn take_new_socket(&self, _fd: RawFd) -> bool {
        false
    }

    /// Sees that replies already made will arrive. Slow clients have been waited for `since` then.
    fn linger(&self, _endpoint: &Arc<Endpoint>, _since: Time, _parting: Parting) {}

    /// Whether replies that have been made wait for the client.
    fn has_queued_replies(&self) -> bool {
        false
    }

    /// Lets go of everything. `socket` is closed once no handler could take it for another's.
    fn close(&self, _endpoint: &Arc<Endpoint>, _socket: Option<OwnedFd>) {}

    /// What carried a call.
    fn transport(&self, _on_link: bool) -> &'static CStr {
        c"tcp"
    }
}

/// What a new endpoint looks like to the program.
#[derive(Default)]
pub struct Description<'a> {
    pub fd: RawFd,
    pub netid: Option<&'a CStr>,
    pub local: Option<&'a SockAddr>,
    pub peer: Option<&'a SockAddr>,
    /// The longest datagram, for a datagram socket.
    pub datagram_size: Option<usize>,
    pub listens: bool,
    /// It belongs to the same client as the endpoint that it is derived from.
    pub is_second_stream: bool,
}

/// Makes the service of a new endpoint.
pub type NewService<'a> = &'a dyn Fn(&Description) -> Box<dyn Service>;

#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    Unlisted,
    Socket,
    /// The descriptor that stands for all else that the program's reactor waits for.
    Reactor,
}

/// Tells whether the program has put in operations of its own, which must see every call.
#[derive(Clone, Copy)]
pub struct Wrapping {
    /// The address of the transport's operations, and that of the library's.
    pub present: &'static AtomicUsize,
    pub original: usize,
}

static NO_OPERATIONS: AtomicUsize = AtomicUsize::new(0);

impl Wrapping {
    pub const NEVER: Self = Self { present: &NO_OPERATIONS, original: 0 };
    pub const ALWAYS: Self = Self { present: &NO_OPERATIONS, original: 1 };

    #[inline(always)]
    pub fn is_wrapped(self) -> bool {
        self.present.load(Relaxed) != self.original
    }
}

/// The program's side of an endpoint.
pub trait Service: Any + Send + Sync {
    /// The endpoint has been made.
    fn attach(&self, _endpoint: &Arc<Endpoint>) {}

    /// The service of a connection that has come through this endpoint.
    fn derive(&self, _description: &Description) -> Box<dyn Service> {
        Box::new(())
    }

    /// Takes a call's message and route, runs its handler, and then [finishes](Source::finish) it.
    fn run(&self, endpoint: &Arc<Endpoint>, call: &mut Incoming) {
        endpoint.source.decline(endpoint, std::mem::take(&mut call.route));
        call.message = Message::default();
        endpoint.source.finish(endpoint);
    }

    /// Whether this thread is in a handler, of any endpoint.
    fn is_in_handler(&self) -> bool {
        false
    }

    /// Whether that handler's call is being answered.
    fn is_in_reply(&self) -> bool {
        false
    }

    /// It is asked once.
    fn wrapping(&self) -> Wrapping {
        Wrapping::NEVER
    }

    /// Receives and runs a call through those, and tells whether more wait.
    fn run_wrapped(&self, _endpoint: &Arc<Endpoint>) -> bool {
        false
    }

    /// The source has closed.
    fn destroy(&self, _endpoint: &Arc<Endpoint>) {}

    /// A connection has been closed, and its last handler has returned. No lock is held.
    fn ended(&self) {}

    /// Changes the descriptors that the program's own loop waits on.
    fn list(&self, _fd: RawFd, _listing: Listing) {}
}

/// For an endpoint that the program never sees.
impl Service for () {}

/// For a transport that the program has made itself.
impl Source for () {}

//! The listener for standard RPC-over-RDMA clients, which have no TCP connection.
//!
//! RDMA state does not survive a fork, and servers daemonize after they have made their transports.
//! So nothing is bound at first. A descriptor that can be read once is listed instead, and
//! the process whose loop reads it is the one that listens.

mod peer;

use super::hub::{Hold, Hub, Watcher};
use super::{Incoming, Origin, Route, Xprt, registry};
use crate::config::config;
use crate::fabric::verbs;
use crate::log;
use crate::sys::Process;
use crate::transport::rpcrdma::STANDARD_PORT;
use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use std::ffi::CStr;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Weak};

/// A port that is in use is tried again for five seconds: its last owner may be on its way out.
const TRIES: u32 = 50;

static OPENED: Mutex<bool> = Mutex::new(false);

struct Listening {
    listener: verbs::Listener,
    _hold: Hold,
    process: Process,
}

struct Standard {
    this: Weak<Self>,
    address: SocketAddr,
    starter: OwnedFd,
    listening: Mutex<Option<Listening>>,
}

fn open(address: SocketAddr, check: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let mut opened = OPENED.lock();
    if !*opened {
        check()?;
        let starter = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (fd, listening) = (starter.as_raw_fd(), Mutex::default());
        let standard =
            Arc::new_cyclic(|this| Standard { this: this.clone(), address, starter, listening });
        Xprt::new(fd, None, |_| standard).register();
        *opened = true;
    }
    Ok(())
}

/// For the nettype "rdma". The caller learns now whether the address can be had.
pub fn open_for_nettype() -> io::Result<()> {
    let address = config().listen.unwrap_or((Ipv6Addr::UNSPECIFIED, STANDARD_PORT).into());
    open(address, || verbs::Listener::bind(address).map(drop))
}

/// For `RDMARPC_LISTEN`. The program goes on serving TCP whatever happens.
pub(super) fn open_if_set() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    if let Some(address) = config().listen {
        ONCE.call_once(|| {
            open(address, verbs::check_host).unwrap_or_else(|error| complain(address, &error))
        });
    }
}

/// The user has asked for the listener, and the program cannot know that there is none.
fn complain(address: SocketAddr, error: &io::Error) {
    log::line(format_args!("not listening for RPC-over-RDMA at {address}: {error}"));
}

impl Standard {
    fn listen(&self, tries: u32) {
        let this = self.this.upgrade().expect("its transport is never destroyed");
        let listening = Hub::get().and_then(|hub| match verbs::Listener::bind(self.address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries > 1 => {
                hub.retry_later(move || this.listen(tries - 1));
                Ok(())
            }
            listener => {
                let (listener, mut listening) = (listener?, self.listening.lock());
                hub.watch(listener.descriptor(), EventFlags::IN, this)?;
                *listening =
                    Some(Listening { listener, _hold: hub.hold(), process: Process::current() });
                log::info!("listening for RPC-over-RDMA at {}", self.address);
                Ok(())
            }
        });
        listening.unwrap_or_else(|error| complain(self.address, &error));
    }
}

impl Origin for Standard {
    fn next(&self) -> Option<Incoming> {
        let ours = rustix::io::read(&self.starter, &mut [0; 8]).is_ok();
        registry::pause(self.starter.as_raw_fd(), true);
        if ours {
            self.listen(TRIES);
        }
        None
    }

    /// A child that serves takes over, if its parent leaves.
    fn resume(&self) {
        let inherited = self.listening.lock().take_if(|listening| !listening.process.is_current());
        if inherited.map(drop).is_some() {
            self.listen(TRIES);
        }
    }

    fn transport(&self, _: &Route) -> &'static CStr {
        c"rdma"
    }
}

impl Watcher for Standard {
    fn ready(self: Arc<Self>, _: RawFd, hub: &'static Hub) {
        let next = || self.listening.lock().as_mut()?.listener.next();
        while let Some(request) = next() {
            let caller = request.peer();
            match peer::accept(request, hub) {
                Ok(()) => log::info!("server for {caller}: rdma (a standard client)"),
                Err(error) => log::error!("refused the RDMA connection of {caller}: {error}"),
            }
        }
    }
}

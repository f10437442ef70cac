//! The listener for standard RPC-over-RDMA clients, which have no TCP connection.
//!
//! RDMA state does not survive a fork, and servers daemonize after they have made their transports.
//! So nothing is bound at first. A descriptor that can be read once is listed instead, and
//! the process whose loop reads it is the one that listens.

use super::connection::{accept_standard, probe};
use super::listener::RETRY;
use super::{Description, Endpoint, NewService, Source};
use crate::config::config;
use crate::fabric::verbs;
use crate::log;
use crate::proto::rpcrdma::STANDARD_PORT;
use crate::sys::Descriptor;
use crate::sys::sync::{Inherit, Mutex, ProcessMutex, replace_inherited};
use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use std::any::Any;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// A port that is in use is tried this often before that is reported: its last owner may be on its
/// way out.
const QUIET_TRIES: u32 = 50;
/// After that, and while there is no device or address, it is tried at this interval.
const LONG_RETRY: Duration = Duration::from_secs(1);
/// An idle link sends nothing, so only a probe finds a client that has crashed.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);

static OPENED: Mutex<bool> = Mutex::new(false);

#[derive(Default)]
enum Phase {
    #[default]
    Unbound,
    /// With the tries that have failed.
    Binding(u32),
    Listening(verbs::Listener),
    /// The parent of this process listened, and may have left; or its own reactor has failed.
    Inherited,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// Whether the user was last told that there is no listener.
    has_complained: bool,
    /// While there are any, a timer runs to probe them.
    clients: Vec<Weak<Endpoint>>,
}

impl Inherit for State {
    fn inherit(&mut self, intact: bool) {
        if !matches!(self.phase, Phase::Unbound) {
            let (phase, has_complained) = (Phase::Inherited, self.has_complained);
            replace_inherited(self, Self { phase, has_complained, clients: Vec::new() }, intact);
        }
    }
}

struct StandardListener {
    address: SocketAddr,
    starter: Descriptor,
    state: ProcessMutex<State>,
}

/// `check` tells whether it has complained.
fn open(
    address: SocketAddr,
    service: NewService,
    check: impl FnOnce() -> io::Result<bool>,
) -> io::Result<()> {
    let mut opened = OPENED.lock();
    if !*opened {
        let state = ProcessMutex::new(State { has_complained: check()?, ..State::default() });
        let starter = Descriptor::new(eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?;
        let description = Description { fd: starter.number(), ..Description::default() };
        Endpoint::new(&description, StandardListener { address, starter, state }, service)
            .register();
        *opened = true;
    }
    Ok(())
}

/// For the nettype "rdma". The caller learns now whether the address can be had.
pub fn open_for_nettype(service: NewService) -> io::Result<()> {
    let address = config().listen.unwrap_or((Ipv6Addr::UNSPECIFIED, STANDARD_PORT).into());
    let check = || verbs::Listener::bind(address).map(|_| false);
    // `RDMARPC_LISTEN` may have opened one that waits for a device.
    crate::tls::admit_standard_rdma()?;
    verbs::check_host().and_then(|()| open(address, service, check))
}

/// For `RDMARPC_LISTEN`. The program goes on serving TCP whatever happens.
pub(super) fn open_if_set(service: NewService) {
    static ONCE: std::sync::Once = std::sync::Once::new();
    if let Some(address) = config().listen {
        let complain = |error: &io::Error| complain(address, error);
        let check = || Ok(verbs::check_host().inspect_err(complain).is_err());
        let open =
            || crate::tls::admit_standard_rdma().and_then(|()| open(address, service, check));
        ONCE.call_once(|| _ = open().inspect_err(complain));
    }
}

/// The user has asked for the listener, and the program cannot know that there is none.
fn complain(address: SocketAddr, error: &io::Error) {
    log::line(format_args!("not listening for RPC-over-RDMA at {address}: {error}"));
}

impl StandardListener {
    fn of(endpoint: &Endpoint) -> &Self {
        (&*endpoint.source as &dyn Any).downcast_ref().expect("only its own endpoint is given")
    }

    fn listen(endpoint: &Arc<Endpoint>) {
        let this = Self::of(endpoint);
        let state = &mut *this.state.lock();
        let tries = if let Phase::Binding(tries) = state.phase { tries } else { 0 };
        let bound = verbs::Listener::bind(this.address).and_then(|listener| {
            endpoint.hold()?;
            endpoint.watch(listener.descriptor(), EventFlags::IN).map(|()| listener)
        });
        state.phase = match bound {
            Ok(listener) => {
                match std::mem::take(&mut state.has_complained) {
                    true => log::line(format_args!(
                        "now listening for RPC-over-RDMA at {}",
                        this.address
                    )),
                    false => log::info!("listening for RPC-over-RDMA at {}", this.address),
                }
                Phase::Listening(listener)
            }
            Err(error) => {
                let is_quiet = error.kind() == io::ErrorKind::AddrInUse && tries < QUIET_TRIES;
                if !is_quiet && !std::mem::replace(&mut state.has_complained, true) {
                    complain(this.address, &error);
                }
                match endpoint.after(if is_quiet { RETRY } else { LONG_RETRY }, Self::listen) {
                    Ok(()) => Phase::Binding(tries.saturating_add(1)),
                    Err(_) => Phase::Unbound,
                }
            }
        };
    }

    fn probe_clients(endpoint: &Arc<Endpoint>) {
        let clients = &mut Self::of(endpoint).state.lock().clients;
        let is_open = |client: &Arc<Endpoint>| !client.is_closed();
        clients.retain(|client| client.upgrade().filter(is_open).inspect(probe).is_some());
        if !clients.is_empty() {
            let _ = endpoint.after(PROBE_INTERVAL, Self::probe_clients);
        }
    }

    /// Fails if the listener is to be replaced.
    fn accept_all(&self, endpoint: &Arc<Endpoint>) -> io::Result<()> {
        let State { phase, clients, .. } = &mut *self.state.lock();
        let Phase::Listening(listener) = phase else { return Ok(()) };
        let error = loop {
            let request = match listener.next() {
                Ok(Some(request)) => request,
                Ok(None) => return Ok(()),
                Err(error) => break error,
            };
            let caller = request.peer();
            match accept_standard(request, &|new| endpoint.service.derive(new)) {
                Ok(client) => {
                    log::info!("server for {caller}: rdma (a standard client)");
                    if clients.is_empty() {
                        let _ = endpoint.after(PROBE_INTERVAL, Self::probe_clients);
                    }
                    clients.push(Arc::downgrade(&client));
                }
                Err(error) => log::error!("refused the RDMA connection of {caller}: {error}"),
            }
        };
        endpoint.unwatch(listener.descriptor());
        *phase = Phase::Binding(0);
        Err(error)
    }
}

impl Source for StandardListener {
    fn event(&self, endpoint: &Arc<Endpoint>, fd: RawFd, _: EventFlags) -> bool {
        if fd == endpoint.fd {
            let ours =
                self.starter.get().map_or(true, |it| rustix::io::read(&*it, &mut [0; 8]).is_ok());
            endpoint.set_reading(false);
            if ours {
                Self::listen(endpoint);
            }
        } else if let Err(error) = self.accept_all(endpoint) {
            log::info!("the listener for RPC-over-RDMA at {} has ended: {error}", self.address);
            // The kernel is still taking the device or the old listener apart.
            let _ = endpoint.after(RETRY, Self::listen);
        }
        false
    }

    fn suspend(&self, _: &Arc<Endpoint>) {
        let state = &mut *self.state.lock();
        if let Phase::Listening(_) = state.phase {
            state.phase = Phase::Inherited;
        }
    }

    /// A child that serves takes over, if its parent leaves.
    fn resume(&self, endpoint: &Arc<Endpoint>) {
        if matches!(self.state.lock().phase, Phase::Inherited) {
            Self::listen(endpoint);
        }
    }
}

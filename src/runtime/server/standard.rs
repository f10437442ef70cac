//! The listener for standard RPC-over-RDMA clients, which have no TCP connection.
//!
//! RDMA state does not survive a fork, and servers daemonize after they have made their transports.
//! So nothing is bound at first. A descriptor that can be read once is listed instead, and
//! the process whose loop reads it is the one that listens.

use super::connection::accept_standard;
use super::listener::RETRY;
use super::{Description, Endpoint, NewService, Source};
use crate::config::config;
use crate::fabric::verbs;
use crate::log;
use crate::proto::rpcrdma::STANDARD_PORT;
use crate::sys::sync::{Inherit, Mutex, ProcessMutex, replace_inherited};
use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use std::any::Any;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

/// A port that is in use is tried again for five seconds: its last owner may be on its way out.
const TRIES: u32 = 50;

static OPENED: Mutex<bool> = Mutex::new(false);

enum Phase {
    Unbound,
    /// With the tries that are left.
    Binding(u32),
    Listening(verbs::Listener),
    /// The parent of this process listened, and may have left.
    Inherited,
}

impl Inherit for Phase {
    fn inherit(&mut self, intact: bool) {
        if !matches!(self, Self::Unbound) {
            replace_inherited(self, Self::Inherited, intact);
        }
    }
}

struct StandardListener {
    address: SocketAddr,
    starter: OwnedFd,
    phase: ProcessMutex<Phase>,
}

fn open(
    address: SocketAddr,
    service: NewService,
    check: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let mut opened = OPENED.lock();
    if !*opened {
        check()?;
        let starter = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let description = Description { fd: starter.as_raw_fd(), ..Description::default() };
        let listener =
            StandardListener { address, starter, phase: ProcessMutex::new(Phase::Unbound) };
        Endpoint::new(&description, listener, service).register();
        *opened = true;
    }
    Ok(())
}

/// For the nettype "rdma". The caller learns now whether the address can be had.
pub fn open_for_nettype(service: NewService) -> io::Result<()> {
    let address = config().listen.unwrap_or((Ipv6Addr::UNSPECIFIED, STANDARD_PORT).into());
    open(address, service, || verbs::Listener::bind(address).map(drop))
}

/// For `RDMARPC_LISTEN`. The program goes on serving TCP whatever happens.
pub(super) fn open_if_set(service: NewService) {
    static ONCE: std::sync::Once = std::sync::Once::new();
    if let Some(address) = config().listen {
        ONCE.call_once(|| {
            open(address, service, verbs::check_host)
                .unwrap_or_else(|error| complain(address, &error))
        });
    }
}

/// The user has asked for the listener, and the program cannot know that there is none.
fn complain(address: SocketAddr, error: &io::Error) {
    log::line(format_args!("not listening for RPC-over-RDMA at {address}: {error}"));
}

fn listen(endpoint: &Arc<Endpoint>) {
    let source: &dyn Any = &*endpoint.source;
    let this: &StandardListener = source.downcast_ref().expect("only its own endpoint is given");
    let mut phase = this.phase.lock();
    let tries = if let Phase::Binding(tries) = *phase { tries } else { TRIES };
    let bound = match verbs::Listener::bind(this.address) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries > 1 => {
            endpoint.after(RETRY, listen).map(|()| Phase::Binding(tries - 1))
        }
        listener => listener.and_then(|listener| {
            endpoint.hold()?;
            endpoint.watch(listener.descriptor(), EventFlags::IN)?;
            log::info!("listening for RPC-over-RDMA at {}", this.address);
            Ok(Phase::Listening(listener))
        }),
    };
    *phase = bound.unwrap_or_else(|error| {
        complain(this.address, &error);
        endpoint.release();
        Phase::Unbound
    });
}

impl Source for StandardListener {
    fn event(&self, endpoint: &Arc<Endpoint>, fd: RawFd, _: EventFlags) -> bool {
        if fd == endpoint.fd {
            let ours = rustix::io::read(&self.starter, &mut [0; 8]).is_ok();
            endpoint.set_reading(false);
            if ours {
                listen(endpoint);
            }
        } else if let Phase::Listening(listener) = &mut *self.phase.lock() {
            while let Some(request) = listener.next() {
                let caller = request.peer();
                match accept_standard(request, &|new| endpoint.service.derive(new)) {
                    Ok(()) => log::info!("server for {caller}: rdma (a standard client)"),
                    Err(error) => log::error!("refused the RDMA connection of {caller}: {error}"),
                }
            }
        }
        false
    }

    /// A child that serves takes over, if its parent leaves.
    fn resume(&self, endpoint: &Arc<Endpoint>) {
        if matches!(*self.phase.lock(), Phase::Inherited) {
            listen(endpoint);
        }
    }
}

//! A listening stream socket.

use super::connection::{adopt_connection, usual_policy};
use super::{Description, Endpoint, NewService, Source};
use crate::proto::Ends;
use crate::rpcbind::socket::Kind;
use crate::sys::socket::Borrowed;
use crate::sys::sync::Mutex;
use crate::tls::Policy;
use crate::{log, sys};
use rustix::event::epoll::EventFlags;
use std::io;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long a listener that has run out of descriptors or memory waits before it tries again.
pub(super) const RETRY: Duration = Duration::from_millis(100);

/// `RPC_SVC_CONNMAXREC_SET`: the longest call on the connections of later listeners, if not zero.
pub static MAX_RECORD: AtomicI32 = AtomicI32::new(0);

pub struct Listener {
    kind: Kind,
    pub max_record: AtomicI32,
    policy: Mutex<Option<Arc<Policy>>>,
}

/// `svc_vc_create`
pub fn open_listener(fd: RawFd, service: NewService) -> io::Result<Arc<Endpoint>> {
    let socket = Borrowed::new(fd);
    let (kind, address) = Kind::of_socket(&socket)?;
    // Of several processes that share the socket, only one gets each connection.
    let _ = socket.set_nonblocking(true);
    let description =
        Description { fd, local: Some(&address), listens: true, ..Default::default() };
    let policy = usual_policy(&address)?.into();
    let listener = Listener { kind, max_record: MAX_RECORD.load(Relaxed).into(), policy };
    let endpoint = Endpoint::new(&description, listener, service);
    endpoint.register();
    if kind.protocol == libc::IPPROTO_TCP {
        super::standard::open_if_set(service);
    }
    Ok(endpoint)
}

impl Listener {
    fn accept(&self, endpoint: &Endpoint) -> io::Result<()> {
        super::upkeep::check_descriptors();
        sys::check_heap()?;
        let (socket, peer) = Borrowed::new(endpoint.fd).accept_raw()?;
        if let Err(refusal) = super::limits::admit() {
            log::info!(
                "refused the connection of {}: {refusal}",
                Ends::between(None, Some(&peer)).peer_name()
            );
            return Ok(());
        }
        if self.kind.protocol == libc::IPPROTO_TCP {
            let _ = socket.set_tcp_nodelay(true);
        }
        let local = socket.local_addr()?;
        let limit = usize::try_from(self.max_record.load(Relaxed)).ok().filter(|&limit| limit > 0);
        let description = Description {
            fd: socket.into_raw_fd(),
            netid: self.kind.netid(),
            local: Some(&local),
            peer: Some(&peer),
            ..Description::default()
        };
        let policy = self.policy.lock().clone();
        adopt_connection(&description, limit, policy, &|new| endpoint.service.derive(new))
            .register();
        Ok(())
    }
}

/// The connection stays in the kernel's queue, which keeps the socket readable.
fn pause(endpoint: &Arc<Endpoint>) {
    let resume = |endpoint: &Arc<Endpoint>| {
        endpoint.set_reading(true);
        endpoint.release();
    };
    endpoint.set_reading(false);
    if endpoint.after(RETRY, resume).is_err() {
        let _ = sys::poll(&mut [], Some(Instant::now() + RETRY / 10));
        resume(endpoint);
    }
}

impl Source for Listener {
    fn event(&self, endpoint: &Arc<Endpoint>, _: RawFd, events: EventFlags) -> bool {
        if !events.is_empty()
            && let Err(error) = self.accept(endpoint)
            && !matches!(
                error.raw_os_error(),
                Some(libc::EAGAIN | libc::EINTR | libc::ECONNABORTED)
            )
        {
            log::error!("cannot accept a connection: {error}");
            pause(endpoint);
        }
        false
    }

    fn take_new_socket(&self, fd: RawFd) -> bool {
        let socket = Borrowed::new(fd);
        socket.is_listener().unwrap_or(false) && socket.set_nonblocking(true).is_ok()
    }

    fn set_tls(&self, _: &Endpoint, policy: Option<Arc<Policy>>) -> Result<(), libc::c_int> {
        *self.policy.lock() = policy;
        Ok(())
    }

    /// Its timer may have stayed with a parent.
    fn resume(&self, endpoint: &Arc<Endpoint>) {
        endpoint.set_reading(true);
    }
}

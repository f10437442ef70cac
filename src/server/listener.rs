//! A listening stream socket.

use super::connection::adopt_connection;
use super::hub::Hub;
use super::{Incoming, Origin, Route, Xprt, registry};
use crate::rpcbind::socket::Kind;
use crate::sys::socket::Borrowed;
use crate::{log, sys};
use libc::{c_int, c_uint, c_void};
use std::ffi::CStr;
use std::io;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const SVCGET_CONNMAXREC: c_uint = 3;
const SVCSET_CONNMAXREC: c_uint = 4;

/// `RPC_SVC_CONNMAXREC_SET`: the longest call on the connections of later listeners, if not zero.
pub static MAX_RECORD: AtomicI32 = AtomicI32::new(0);

struct Listener {
    fd: RawFd,
    xprt: Weak<Xprt>,
    kind: Kind,
    max_record: AtomicI32,
}

/// `svc_vc_create`
pub fn open_listener(fd: RawFd) -> io::Result<Arc<Xprt>> {
    let socket = Borrowed::new(fd);
    let (kind, address) = Kind::of_socket(&socket)?;
    // Of several processes that share the socket, only one gets each connection.
    socket.set_nonblocking(true)?;
    let max_record = MAX_RECORD.load(Relaxed).into();
    let xprt =
        Xprt::new(fd, None, |xprt| Arc::new(Listener { fd, xprt: xprt.clone(), kind, max_record }));
    xprt.describe(None, Some(&address), None);
    // SAFETY: the structure is live. This port is how libtirpc marks a listener.
    unsafe { (*xprt.c()).xp_port = u16::MAX };
    xprt.register();
    if kind.protocol == libc::IPPROTO_TCP {
        super::standard::open_if_set();
    }
    Ok(xprt)
}

impl Listener {
    fn accept(&self) -> io::Result<()> {
        let (socket, peer) = Borrowed::new(self.fd).accept_raw()?;
        if self.kind.protocol == libc::IPPROTO_TCP {
            socket.set_tcp_nodelay(true)?;
        }
        let (local, limit) =
            (socket.local_addr()?, usize::try_from(self.max_record.load(Relaxed)).ok());
        let connection = adopt_connection(
            socket.into_raw_fd(),
            self.kind.netid(),
            Some(&local),
            Some(&peer),
            limit.filter(|&limit| limit > 0),
        );
        connection.lend.store(
            self.xprt.upgrade().is_some_and(|listener| listener.lend.load(Relaxed)),
            Relaxed,
        );
        connection.register();
        Ok(())
    }

    /// The connection stays in the kernel's queue, which keeps the socket readable.
    fn rest(&self) {
        let (fd, xprt) = (self.fd, self.xprt.clone());
        match Hub::get() {
            Ok(hub) => {
                registry::pause(fd, true);
                hub.retry_later(move || {
                    if xprt.upgrade().is_some_and(|xprt| xprt.is_registered()) {
                        registry::pause(fd, false);
                    }
                });
            }
            Err(_) => _ = sys::poll(&mut [], Some(Instant::now() + Duration::from_millis(10))),
        }
    }
}

impl Origin for Listener {
    fn next(&self) -> Option<Incoming> {
        if let Err(error) = self.accept()
            && !matches!(
                error.raw_os_error(),
                Some(libc::EAGAIN | libc::EINTR | libc::ECONNABORTED)
            )
        {
            log::error!("cannot accept a connection: {error}");
            self.rest();
        }
        None
    }

    unsafe fn control(&self, request: c_uint, info: *mut c_void) -> bool {
        match request {
            SVCGET_CONNMAXREC => *info.cast::<c_int>() = self.max_record.load(Relaxed),
            SVCSET_CONNMAXREC => self.max_record.store(*info.cast(), Relaxed),
            _ => return false,
        }
        true
    }

    fn transport(&self, _: &Route) -> &'static CStr {
        c"tcp"
    }
}

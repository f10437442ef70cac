//! `rpc/svc.h`: transports on a socket that the caller has made, services, replies and event loops.

use super::binding::convert::old_service;
use super::binding::pmap_clnt::{pmap_set, pmap_unset};
use super::binding::rpc_com::buffer_size;
use super::binding::rpcb_clnt::{rpcb_set, rpcb_unset};
use super::binding::svc_create::serving;
use super::ext::*;
use super::server::{Foreign, SlotRef, Xprt, dispatch, fdset, lasting_endpoint_of, services};
use crate::abi::c_memory::{new_string, text};
use crate::abi::*;
use crate::config::MAX_THREADS;
use crate::rpcbind::Service;
use crate::rpcbind::socket::Kind;
use crate::runtime::server::{
    self, DatagramSocket, Endpoint, endpoints, event_loop, limits, workers,
};
use crate::sys::guard_handlers;
use crate::sys::socket::Borrowed;
use crate::{log, sys};
use libc::{c_int, c_uint, c_ulong, c_void, fd_set, pollfd};
use std::any::Any;
use std::io;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const RPC_SVC_CONNMAXREC_SET: c_int = 0;
const RPC_SVC_CONNMAXREC_GET: c_int = 1;
/// After this long, `svc_run` tries again to make a reactor.
const POLLED_SPELL: Duration = Duration::from_secs(1);

fn create(name: &str, open: impl FnOnce() -> io::Result<Arc<Endpoint>>) -> *mut SvcXprt {
    serving(name, || Ok(Xprt::c_of(&*open()?))).unwrap_or_default()
}

fn serve_descriptors(ready: impl Iterator<Item = c_int>) {
    guard_handlers(|| ready.for_each(event_loop::serve_descriptor));
}

/// `svc_getreq_poll`, for the entries that have events.
fn serve_polled(ready: &[pollfd]) {
    for closed in ready.iter().filter(|slot| slot.revents & libc::POLLNVAL != 0) {
        if let Some(endpoint) = endpoints::find(closed.fd) {
            endpoint.unregister();
        }
        fdset::set(closed.fd, server::Listing::Unlisted);
        event_loop::note_closed(closed.fd);
    }
    ready.iter().for_each(|slot| event_loop::serve_descriptor(slot.fd));
}

/// Serves for a while with no reactor, and no system call that libtirpc would not make.
fn poll_lists(exits: usize) -> io::Result<()> {
    let deadline = Instant::now() + POLLED_SPELL;
    while endpoints::exits() == exits && Instant::now() < deadline {
        let mut fds = fdset::copy();
        match sys::poll_once(&mut fds, Some(deadline)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => fds.retain(|slot| slot.revents != 0),
        }
        serve_polled(&fds);
    }
    Ok(())
}

fn run() -> io::Result<()> {
    let exits = endpoints::exits();
    // A child that a handler has forked goes round again, to serve with a reactor of its own.
    while endpoints::exits() == exits && !fdset::is_void() {
        if !event_loop::run(exits)? {
            poll_lists(exits)?;
        }
    }
    event_loop::finish();
    Ok(())
}

export! { "TIRPC_0.3.0":
    /// Buffers follow the messages, so the sizes are not needed.
    fn svc_vc_create(fd: c_int, _send: c_uint, _receive: c_uint) -> *mut SvcXprt, or null_mut(), {
        create("svc_vc_create", || server::open_listener(fd, &Xprt::service))
    }

    fn svc_fd_create(fd: c_int, _send: c_uint, _receive: c_uint) -> *mut SvcXprt, or null_mut(), {
        create("svc_fd_create", || server::open_connection(fd, &Xprt::service))
    }

    fn svc_dg_create(fd: c_int, send: c_uint, receive: c_uint) -> *mut SvcXprt, or null_mut(), {
        create("svc_dg_create", || {
            let (kind, _) = Kind::of_socket(&Borrowed::new(fd))?;
            let size = buffer_size(kind.protocol, send).max(buffer_size(kind.protocol, receive));
            server::open_datagram(fd, size.next_multiple_of(4) as usize, &Xprt::service)
        })
    }

    fn svc_raw_create() -> *mut SvcXprt, or null_mut(), {
        Xprt::c_of(server::raw::open(&Xprt::service))
    }

    fn svc_dg_enablecache(xprt: *mut SvcXprt, size: c_uint) -> c_int, or 0, {
        let endpoint = SlotRef::endpoint_of(xprt);
        let socket = endpoint.as_ref().and_then(|endpoint| (&*endpoint.source as &dyn Any).downcast_ref::<DatagramSocket>());
        socket.is_some_and(|socket| socket.enable_cache(size as usize)).into()
    }

    fn xprt_register(xprt: *mut SvcXprt) {
        if !SlotRef::is_ours(xprt) {
            Foreign::register(xprt);
        } else if let Some(endpoint) = lasting_endpoint_of(xprt) {
            endpoint.register();
            endpoint.source.resume(&endpoint);
        }
    }

    fn xprt_unregister(xprt: *mut SvcXprt) {
        if !SlotRef::is_ours(xprt) {
            Foreign::unregister(xprt);
        } else if let Some(endpoint) = lasting_endpoint_of(xprt) {
            endpoint.hand_back();
        }
    }

    fn svc_reg(xprt: *mut SvcXprt, program: u32, version: u32, dispatch: Dispatch, nconf: *const Netconfig) -> Bool, or FALSE, {
        let netid = text((*xprt).xp_netid)
            .or_else(|| text(nconf.as_ref()?.nc_netid))
            .or_else(|| Kind::of_socket(&Borrowed::new((*xprt).xp_fd)).ok()?.0.netid());
        if !services::register_on(xprt, Service { program, version }, netid, dispatch) {
            return FALSE;
        }
        if let Some(netid) = netid.filter(|_| (*xprt).xp_netid.is_null()) {
            (*xprt).xp_netid = new_string(netid.to_bytes());
        }
        if nconf.is_null() { TRUE } else { rpcb_set(program, version, nconf, &raw mut (*xprt).xp_ltaddr) }
    }

    fn svc_unreg(program: u32, version: u32) {
        rpcb_unset(program, version, null());
        services::unregister(Service { program, version });
    }

    fn svc_register(xprt: *mut SvcXprt, program: c_ulong, version: c_ulong, dispatch: Dispatch, protocol: c_int) -> Bool, or FALSE, {
        match services::register_on(xprt, old_service(program, version), None, dispatch) {
            true if protocol != 0 => pmap_set(program, version, protocol, (*xprt).xp_port.into()),
            registered => registered.into(),
        }
    }

    fn svc_unregister(program: c_ulong, version: c_ulong) {
        if services::unregister(old_service(program, version)) {
            pmap_unset(program, version);
        }
    }

    fn svcerr_noprog(xprt: *mut SvcXprt) {
        dispatch::accept(xprt, PROG_UNAVAIL, AcceptedDetail::default());
    }

    fn svcerr_progvers(xprt: *mut SvcXprt, low: u32, high: u32) {
        dispatch::accept(xprt, PROG_MISMATCH, AcceptedDetail { AR_versions: [low, high] });
    }

    fn svcerr_noproc(xprt: *mut SvcXprt) {
        dispatch::accept(xprt, PROC_UNAVAIL, AcceptedDetail::default());
    }

    fn svcerr_decode(xprt: *mut SvcXprt) {
        dispatch::accept(xprt, GARBAGE_ARGS, AcceptedDetail::default());
    }

    fn svcerr_systemerr(xprt: *mut SvcXprt) {
        dispatch::accept(xprt, SYSTEM_ERR, AcceptedDetail::default());
    }

    fn svcerr_auth(xprt: *mut SvcXprt, why: AuthStat) {
        dispatch::deny(xprt, why);
    }

    fn svcerr_weakauth(xprt: *mut SvcXprt) {
        dispatch::deny(xprt, AUTH_TOOWEAK);
    }

    fn svc_exit() {
        fdset::exit();
        event_loop::exit();
    }

    fn rpc_control(request: c_int, info: *mut c_void) -> Bool, or FALSE, {
        let Some(value) = info.cast::<c_int>().as_mut() else { return FALSE };
        match request {
            RPC_SVC_CONNMAXREC_SET if *value > 0 => server::MAX_RECORD.store(*value, Relaxed),
            RPC_SVC_CONNMAXREC_GET => *value = server::MAX_RECORD.load(Relaxed),
            RDMARPC_SVC_THREADS_SET if (0..=MAX_THREADS as c_int).contains(value) => workers::set_count(*value as usize),
            RDMARPC_SVC_OVERLAP_SET => server::mode::set_overlap_consent(*value != 0),
            RDMARPC_SVC_THREADS_GET => *value = workers::count() as c_int,
            RDMARPC_SVC_MAX_CONNECTIONS_SET if *value >= 0 => limits::MAX_CONNECTIONS.set(*value as usize),
            RDMARPC_SVC_MAX_CONNECTIONS_GET => *value = limits::MAX_CONNECTIONS.get() as c_int,
            RDMARPC_SVC_IDLE_TIMEOUT_SET if *value >= 0 => limits::IDLE_TIMEOUT.set(*value as usize),
            RDMARPC_SVC_IDLE_TIMEOUT_GET => *value = limits::IDLE_TIMEOUT.get() as c_int,
            _ => return FALSE,
        }
        TRUE
    }

    fn __rpc_get_local_uid(xprt: *mut SvcXprt, uid: *mut libc::uid_t) -> c_int, or -1, {
        let socket = Borrowed::new((*xprt).xp_fd);
        if !socket.local_addr().is_ok_and(|address| address.is_unix()) {
            return -1;
        }
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let result = libc::getsockopt((*xprt).xp_fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len);
        if result == 0 {
            *uid = peer.uid;
        }
        result
    }
}

export! { "TIRPC_PRIVATE":
    /// Closes nothing, as in Debian's libtirpc.
    fn __svc_clean_idle(_fds: *mut fd_set, _timeout: c_int, _blocking: Bool) -> Bool, or FALSE, {
        FALSE
    }
}

export! { "TIRPC_0.3.0":
    unguarded fn svc_sendreply(xprt: *mut SvcXprt, routine: XdrProc, results: *mut c_void) -> Bool {
        dispatch::succeed(xprt, Results { r#where: results, proc: routine })
    }

    unguarded fn svc_run() {
        guard_handlers(|| {
            if let Err(error) = run() && !sys::cancelled() {
                log::error!("svc_run: {error}");
            }
        });
    }

    unguarded fn svc_getreq_common(fd: c_int) {
        serve_descriptors([fd].into_iter());
    }

    unguarded fn svc_getreq(ready: c_int) {
        serve_descriptors((0..c_int::BITS as c_int).filter(|fd| ready >> fd & 1 != 0));
    }

    unguarded fn svc_getreqset(ready: *mut fd_set) {
        // A copy, because programs pass `svc_fdset` itself.
        let ready = *ready;
        serve_descriptors((0..libc::FD_SETSIZE as c_int).filter(|&fd| libc::FD_ISSET(fd, &ready)));
    }

    unguarded fn svc_getreq_poll(fds: *mut pollfd, count: c_int) {
        guard_handlers(|| {
            let ready = (0..fdset::slots_used()).map(|slot| *fds.add(slot)).filter(|slot| slot.fd >= 0 && slot.revents != 0);
            let ready: smallvec::SmallVec<[pollfd; 16]> = ready.take(count.max(0) as usize).collect();
            serve_polled(&ready);
        });
    }
}

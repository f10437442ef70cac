//! Replies that were still queued when the program destroyed their transport.
//!
//! Like a kernel after `close`, the library keeps the socket until the client has taken them, or has stalled.

use super::reactor::Reactor;
use super::{Endpoint, drain, slow_client};
use crate::runtime::stream::{Outbox, STALL};
use crate::sys::socket::Borrowed;
use crate::sys::sync::Mutex;
use crate::sys::{self, PerProcess, Time};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::time::Duration;

/// The least and the most time between writes. It is as long as the client has been silent.
const INTERVAL: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];

struct Lingering {
    endpoint: Arc<Endpoint>,
    /// It has a descriptor of its own, which the program may yet close and use again.
    outbox: Outbox,
    inode: u64,
    /// What was left in the outbox and in the socket at the last look, and since when.
    unsent: ((usize, u32), Time),
    /// The one that it keeps in the program's lists.
    reactor: &'static Reactor,
}

/// By the addresses of their endpoints.
static ALL: PerProcess<Mutex<BTreeMap<usize, Lingering>>> = PerProcess::new();

/// Takes over the backlog of a connection that is being closed.
pub(super) fn adopt(endpoint: &Arc<Endpoint>, outbox: &Outbox) -> io::Result<()> {
    let reactor = Reactor::main()?;
    let socket = rustix::io::fcntl_dupfd_cloexec(&*Borrowed::new(outbox.fd()), 3)?;
    let inode = rustix::fs::fstat(&socket)?.st_ino;
    let (outbox, unsent) = (outbox.hand_over(socket.into_raw_fd()), ((0, 0), Time::now()));
    reactor.hold(true, &*endpoint.service);
    Lingering { endpoint: endpoint.clone(), outbox, inode, unsent, reactor }.keep();
    Ok(())
}

fn write_more(endpoint: &Arc<Endpoint>) {
    let found = ALL.get().and_then(|all| all.lock().remove(&Arc::as_ptr(endpoint).addr()));
    if let Some(mut lingering) = found
        && lingering.write()
    {
        lingering.keep();
    }
}

/// The process may end. Slow clients have been waited for `since` then.
pub(super) fn finish(since: Time) {
    // The lock may be this thread's own, if a signal handler exits.
    let all = ALL.get().and_then(|all| Some(std::mem::take(&mut *all.try_lock()?)));
    for lingering in all.into_iter().flat_map(BTreeMap::into_values) {
        let Lingering { endpoint, outbox, .. } = &lingering;
        let is_patient = || slow_client::is_in_handler(endpoint);
        if lingering.has_socket() && slow_client::flush_last_replies(outbox, since, is_patient) {
            sys::stream::await_sent(outbox.fd(), slow_client::LINGER);
        }
    }
}

impl Lingering {
    fn has_socket(&self) -> bool {
        rustix::fs::fstat(&*Borrowed::new(self.outbox.fd())).is_ok_and(|it| it.st_ino == self.inode)
    }

    /// False if there is no more to wait for.
    fn write(&mut self) -> bool {
        if !self.has_socket() || self.outbox.flush().is_err() {
            return false;
        }
        let unsent = (self.outbox.backlog(), sys::stream::unsent(self.outbox.fd()));
        if unsent != self.unsent.0 {
            self.unsent = (unsent, Time::now());
        }
        unsent != (0, 0) && Time::now() < self.unsent.1 + STALL && !drain::is_late()
    }

    fn keep(mut self) {
        let Ok(reactor) = Reactor::main() else { return };
        if !std::ptr::eq(self.reactor, reactor) {
            self.reactor = reactor;
            reactor.hold(true, &*self.endpoint.service);
        }
        let (endpoint, silent) = (self.endpoint.clone(), Time::now() - self.unsent.1);
        ALL.get_or(Mutex::default).lock().insert(Arc::as_ptr(&endpoint).addr(), self);
        reactor.after(silent.clamp(INTERVAL[0], INTERVAL[1]), endpoint, write_more);
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if Reactor::existing_main().is_some_and(|main| std::ptr::eq(main, self.reactor)) {
            self.reactor.hold(false, &*self.endpoint.service);
        }
        if self.has_socket() {
            self.outbox.end();
            // SAFETY: the descriptor is still the one that `adopt` has made, and is not used again.
            unsafe { libc::close(self.outbox.fd()) };
        }
    }
}

//! Waiting until a call would survive the end of its process, as it has when libtirpc's `write` returns.

use super::connection::{ENCODING_NAP, PATIENCE};
use super::transports::Transports;
use crate::abi::RPC_CANTSEND;
use crate::abi::error::RpcError;
use crate::runtime::stream::Outbox;
use crate::sys::Time;
use crate::sys::socket::Borrowed;
use std::cell::{Cell, OnceCell};
use std::net::Shutdown;
use std::time::Duration;

const NAP: Duration = Duration::from_secs(2);
/// How long the copy of a call waits for a server that takes nothing. That may be stuck in its handler,
/// and with libtirpc the call would then have timed out.
const COPY_PATIENCE: Duration = Duration::from_millis(500);

/// It waits for the server as long as that takes, unless the socket has `SO_SNDTIMEO`.
#[derive(Default)]
pub struct Departure {
    /// The bytes that had entered the stream's backlog once the call had.
    end: OnceCell<u64>,
    /// One more than had left it at the last look, and since when. Zero until the socket is found full.
    progress: Cell<u64>,
    since: Cell<Time>,
    patience: OnceCell<Option<Duration>>,
    is_copy: bool,
}

impl Departure {
    /// For a call that may have reached the server by a link.
    pub fn of_copy() -> Self {
        Self { patience: Some(COPY_PATIENCE).into(), is_copy: true, ..Self::default() }
    }

    /// Otherwise it waits for all that the stream has been given.
    pub fn set_end(&self, end: impl FnOnce() -> u64) {
        self.end.get_or_init(end);
    }

    /// Whether a full socket has kept the call from the server.
    pub fn was_delayed(&self) -> bool {
        self.progress.get() > 0 && !self.is_copy
    }

    /// When to look again, or `None` if the call has left or the connection has failed.
    pub fn next_look(&self, source: &mut Transports, is_queued: bool) -> Option<Time> {
        let now = Time::now();
        // Nothing wakes this thread when another's encoding ends.
        let mut next = now + if source.session.calls.is_held() { ENCODING_NAP } else { NAP };
        let Some(outbox) = source.outbox().filter(|outbox| outbox.backlog() > 0) else {
            return (is_queued && !source.session.has_failed()).then_some(next);
        };
        let (written, accepted) = outbox.progress();
        if source.session.has_failed()
            || !is_queued && written >= *self.end.get_or_init(|| accepted)
        {
            return None;
        }
        if let Some(deadline) = self.deadline(outbox, written, now) {
            if deadline <= now {
                if !self.is_copy {
                    give_up(source);
                }
                return None;
            }
            next = next.min(deadline);
        }
        Some(next)
    }

    fn deadline(&self, outbox: &Outbox, written: u64, now: Time) -> Option<Time> {
        if self.progress.replace(written + 1) != written + 1 {
            self.since.set(now);
        }
        let patience = self.patience.get_or_init(|| send_timeout(outbox));
        Some(self.since.get() + patience.or_else(|| outbox.is_handshaking().then_some(PATIENCE))?)
    }
}

/// The socket's `SO_SNDTIMEO`, if it has one.
pub fn send_timeout(outbox: &Outbox) -> Option<Duration> {
    Borrowed::new(outbox.fd()).write_timeout().ok()?
}

/// A record may be half written, so nothing can follow it.
#[cold]
fn give_up(source: &mut Transports) {
    if let Some(outbox) = source.outbox() {
        outbox.close();
        // That wakes a leader too.
        let _ = Borrowed::new(outbox.fd()).shutdown(Shutdown::Both);
    }
    let error = RpcError::with(RPC_CANTSEND, libc::EAGAIN);
    source.event(|session, link| session.fail(link, error));
}

//! A link in a server: watched by the hub, and with replies encoded straight into its memory.

use super::hub::{Hub, Watcher};
use super::{Incoming, Route};
use crate::fabric::Link;
use crate::message::{Message, Sink};
use crate::pool::{self, Span};
use crate::sys::View;
use crate::sys::{self, Process};
use crate::transport::rpcrdma::{Arrived, Responder, Staging, Terms};
use crate::transport::spin::{Look, Spinner};
use crate::wire::control::{CallNumber, LinkId};
use rustix::event::epoll::EventFlags;
use std::cell::LazyCell;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a handler waits to get its buffer back, before the link is ended to free it. A dead
/// path is noticed sooner; this is for a peer that posts no receives.
pub const LOAN_PATIENCE: Duration = Duration::from_secs(4);

/// Names an open call of a link.
pub struct Ticket {
    pub link: LinkId,
    pub number: CallNumber,
    place: Option<Box<Span>>,
}

/// Takes a link's descriptors out of the hub, before the link closes them.
struct Watch {
    hub: &'static Hub,
    fds: [RawFd; 2],
    process: Process,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.fds
            .iter()
            .filter(|&&fd| fd >= 0 && self.process.is_current())
            .for_each(|&fd| self.hub.unwatch(fd));
    }
}

pub struct Fast {
    watch: Watch,
    pub id: LinkId,
    pub responder: Responder,
}

impl Fast {
    /// The link is not armed yet, so heat its owner.
    pub fn new(
        link: Box<dyn Link>,
        terms: Terms,
        id: LinkId,
        hub: &'static Hub,
        watcher: Arc<dyn Watcher>,
    ) -> io::Result<Self> {
        let watch = Watch { hub, fds: link.descriptors(), process: Process::current() };
        let fast = Self { watch, id, responder: Responder::new(link, terms) };
        for fd in fast.watch.fds.into_iter().filter(|&fd| fd >= 0) {
            hub.watch(fd, EventFlags::IN, watcher.clone())?;
        }
        Ok(fast)
    }

    /// Delivers the calls that the next Send, if there is one, completes.
    #[inline]
    pub fn poll(&mut self, mut deliver: impl FnMut(Incoming)) -> io::Result<Look> {
        let link = self.id;
        let received = self.responder.poll(|Arrived { number, message, reply_place: place }| {
            deliver(Incoming { message, route: Route::Link(Ticket { link, number, place }) });
        })?;
        Ok(if received || self.responder.link().is_receiving() {
            Look::Progress
        } else {
            Look::Nothing
        })
    }

    /// See [`Responder::close`].
    pub fn close(self) -> (CallNumber, Vec<Message>) {
        drop(self.watch);
        self.responder.close()
    }
}

/// What a thread that waits for a reply to leave is told.
pub enum Leaving {
    Gone,
    Moving,
    /// With the descriptors of the link, if it has been armed.
    Stuck([RawFd; 2]),
}

/// Waits until `step` says that a reply has gone; false if that outlasts `patience`. `step` polls
/// the link, and if its argument is true, first acknowledges and arms it.
pub fn see_off(patience: Duration, mut step: impl FnMut(bool) -> Leaving) -> bool {
    // Progress earns no more time, or a peer could keep a handler for ever, a byte at a time.
    let deadline = Instant::now() + patience;
    let look = |leaving| match leaving {
        Leaving::Gone => Look::Done,
        Leaving::Moving => Look::Progress,
        Leaving::Stuck(_) => Look::Nothing,
    };
    if Spinner::new().spin(Some(deadline), true, |_| look(step(false))) {
        return true;
    }
    loop {
        match step(true) {
            Leaving::Gone => return true,
            _ if Instant::now() > deadline => return false,
            Leaving::Moving => {}
            // Briefly, because the thread that serves may take the wake-up. The program's memory
            // is in use, so not even a cancelled thread can leave.
            Leaving::Stuck(fds) => {
                let tick = Duration::from_millis(1);
                if sys::poll(
                    &mut fds.map(|fd| sys::interest(fd, libc::POLLIN)),
                    Some(Instant::now() + tick),
                )
                .is_err()
                {
                    std::thread::sleep(tick);
                }
            }
        }
    }
}

/// Where a long reply to a link's call is encoded to. A short one never asks for the staging.
pub struct ReplySink<'a, F> {
    ticket: &'a Ticket,
    staging: LazyCell<Option<Staging>, F>,
}

impl<'a, F: FnOnce() -> Option<Staging>> ReplySink<'a, F> {
    pub fn new(ticket: &'a Ticket, staging: F) -> Self {
        Self { ticket, staging: LazyCell::new(staging) }
    }
}

impl<F: FnOnce() -> Option<Staging>> Sink for ReplySink<'_, F> {
    fn stage(&self, position: usize, len: usize) -> Option<Span> {
        let staging = self.staging.as_ref()?;
        match &self.ticket.place {
            Some(place) if position + 4 <= place.len() => {
                Some(place.slice(position..place.len().min(position + len)))
            }
            _ => staging.stage(position, len),
        }
    }

    fn admit(&self, bytes: View) -> Option<Span> {
        pool::borrow_back(bytes)
            .filter(|span| self.staging.as_ref().is_some_and(|staging| staging.memory.admit(span)))
    }

    fn fill(&self, span: &mut Span, bytes: View) {
        self.staging.as_ref().expect("the span was staged there").memory.fill(span, bytes)
    }
}

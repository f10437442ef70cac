//! Where threads wait for their replies.
//!
//! One waiter at a time polls the source, on its own thread, and files what comes for the others.
//! When it leaves, another takes over. A lone caller therefore meets no other thread.

use super::bell::Bell;
use super::calls::{Calls, Due};
use super::deadline::Deadline;
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_TIMEDOUT};
use crate::message::Message;
use crate::sys::{self, Process};
use crate::transport::spin::{Look, Spinner};
use crate::wire::rpc::{CallHeader, Xid};
use libc::pollfd;
use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;
use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

/// The longest sleep of the poller. Another thread may have left bytes to be flushed meanwhile.
const NAP: Duration = Duration::from_secs(1);
/// How often a waiter that does not poll flushes its bytes.
const FLUSH_TICK: Duration = Duration::from_millis(1);

/// What to sleep on.
#[derive(Default)]
pub struct Interests {
    pub fds: SmallVec<[pollfd; 4]>,
    pub timer: Option<Instant>,
}

/// Where a channel's replies come from. No method blocks.
pub trait Source: Send {
    /// Looks in the likeliest place, and files what it finds.
    fn look(&mut self, calls: &mut Calls) -> Look;

    /// Looks, if that takes no system call.
    fn glance(&mut self, calls: &mut Calls) {
        if self.is_cheap() {
            self.look(calls);
        }
    }

    /// Whether `look` makes no system call.
    fn is_cheap(&self) -> bool {
        false
    }

    /// Prepares for a sleep, which a last `look` may still call off.
    fn arm(&mut self, calls: &mut Calls) -> Interests;

    /// Attends to the descriptors that were found ready, and to timers.
    fn attend(&mut self, fds: &[pollfd], calls: &mut Calls);

    /// Writes what waits to be written, and tells whether more does.
    fn flush(&mut self, _calls: &mut Calls) -> bool {
        false
    }

    /// The caller has gone, with a reply of this length or with none.
    fn leave(&mut self, header: &CallHeader, reply_len: Option<usize>, calls: &mut Calls);

    /// Drops what belongs to the parent of this process.
    fn forked(&mut self) {}

    /// The name of the transport, and why it is that one.
    fn status(&self) -> (&'static CStr, String);
}

pub struct Seat<S: ?Sized> {
    pub calls: Calls,
    polling: bool,
    spinner: Spinner,
    bell: Option<Bell>,
    process: Process,
    pub source: S,
}

pub struct Desk<S: ?Sized> {
    changed: Condvar,
    seat: Mutex<Seat<S>>,
}

pub type Guard<'a, S> = MutexGuard<'a, Seat<S>>;

impl<S: Source> Desk<S> {
    pub fn new(source: S) -> Self {
        let (calls, spinner, process) = (Calls::default(), Spinner::new(), Process::current());
        Self {
            changed: Condvar::new(),
            seat: Mutex::new(Seat { calls, polling: false, spinner, bell: None, process, source }),
        }
    }
}

impl<S: Source + ?Sized> Desk<S> {
    #[inline]
    pub fn lock(&self) -> Guard<'_, S> {
        let mut seat = self.seat.lock();
        if !seat.process.is_current() {
            seat.forked();
        }
        seat
    }

    /// Whether a thread that a fork left behind holds the lock, given that no other can.
    pub fn is_orphaned(&self) -> bool {
        self.seat.is_locked()
    }

    /// Tells other waiters, and the program's event loop, of what has changed.
    #[inline]
    pub fn publish(&self, seat: &mut Seat<S>) {
        if seat.bell.is_some() {
            seat.set_bell();
        }
        if std::mem::take(&mut seat.calls.news) {
            self.changed.notify_all();
        }
    }

    /// Waits until `pending` returns `None`, which is true, or the deadline that it returns passes.
    #[inline]
    pub fn wait(
        &self,
        seat: &mut Guard<S>,
        pending: impl Fn(&Seat<S>) -> Option<Instant>,
    ) -> io::Result<bool> {
        let result = loop {
            let Some(deadline) = pending(seat) else { break Ok(true) };
            if seat.polling {
                let Seat { source, calls, .. } = &mut **seat;
                let tick = source.flush(calls).then(|| Instant::now() + FLUSH_TICK);
                self.changed.wait_until(seat, tick.map_or(deadline, |tick| tick.min(deadline)));
            } else {
                seat.polling = true;
                let polled = self.poll_until(seat, deadline, &pending);
                seat.polling = false;
                // Whoever waits may have a reply now, or must take over.
                self.changed.notify_all();
                if let Err(error) = polled {
                    break Err(error);
                }
            }
            if pending(seat).is_some_and(|deadline| deadline <= Instant::now()) {
                break Ok(false);
            }
        };
        self.publish(seat);
        result
    }

    /// Polls, and then sleeps at most once.
    #[inline]
    fn poll_until(
        &self,
        seat: &mut Guard<S>,
        deadline: Instant,
        pending: impl Fn(&Seat<S>) -> Option<Instant>,
    ) -> io::Result<()> {
        let look = |seat: &mut Seat<S>| match seat.source.look(&mut seat.calls) {
            _ if pending(seat).is_none() => Look::Done,
            Look::Nothing => Look::Nothing,
            _ => {
                if std::mem::take(&mut seat.calls.news) {
                    self.changed.notify_all();
                }
                Look::Progress
            }
        };
        let (mut spinner, cheap) = (seat.spinner, seat.source.is_cheap());
        let done = MutexGuard::unlocked(seat, || {
            spinner.spin(Some(deadline), cheap, |_| look(&mut self.seat.lock()))
        });
        if !done {
            let Interests { mut fds, timer } = seat.arm();
            // Only a link needs another look: a descriptor stays readable.
            if pending(seat).is_some() && (!seat.source.is_cheap() || look(seat) == Look::Nothing) {
                let wake = deadline.min(timer.unwrap_or(deadline)).min(Instant::now() + NAP);
                MutexGuard::unlocked(seat, || sys::poll(&mut fds, Some(wake)))?;
                spinner.woke();
                seat.attend(&fds);
            }
        }
        seat.spinner = spinner;
        Ok(())
    }

    /// Waits for a call's outcome.
    #[inline]
    pub fn finish(&self, xid: Xid) -> Result<Message, RpcError> {
        let mut seat = self.lock();
        if !seat.polling && seat.calls.deadline(xid).is_some() {
            // With several calls in flight, the reply has often come.
            let Seat { source, calls, .. } = &mut *seat;
            source.glance(calls);
        }
        if seat.calls.deadline(xid).is_some() {
            self.await_outcome(&mut seat, xid)?;
        }
        self.collect(&mut seat, xid)
    }

    /// An error has ended the call.
    #[inline(never)]
    fn await_outcome(&self, seat: &mut Guard<S>, xid: Xid) -> Result<(), RpcError> {
        self.wait(seat, |seat| seat.calls.deadline(xid).map(Deadline::get)).map(drop).map_err(
            |error| {
                let _ = self.collect(seat, xid);
                RpcError::io(RPC_CANTRECV, &error)
            },
        )
    }

    /// A call's outcome, if it has one or has timed out.
    pub fn try_finish(&self, xid: Xid) -> Option<Result<Message, RpcError>> {
        let mut seat = self.lock();
        let unanswered = |seat: &Seat<S>| seat.calls.deadline(xid).map(Deadline::get);
        if unanswered(&seat).is_some() && !seat.polling {
            seat.drain();
            if unanswered(&seat).is_some() {
                let mut fds = seat.arm().fds;
                if sys::poll(&mut fds, Some(Instant::now())).is_ok() {
                    seat.attend(&fds);
                }
            }
        }
        if unanswered(&seat).is_some_and(|deadline| Instant::now() < deadline) {
            self.publish(&mut seat);
            return None;
        }
        Some(self.collect(&mut seat, xid))
    }

    /// Ends a call, with whatever outcome it has by now.
    #[inline(always)]
    pub fn collect(&self, seat: &mut Seat<S>, xid: Xid) -> Result<Message, RpcError> {
        let entry =
            seat.calls.remove(xid).ok_or_else(|| RpcError::with(RPC_CANTRECV, libc::ECANCELED))?;
        let outcome = entry.outcome.unwrap_or_else(|| Err(RpcError::new(RPC_TIMEDOUT)));
        seat.source.leave(&entry.header, outcome.as_ref().ok().map(Message::len), &mut seat.calls);
        self.publish(seat);
        outcome
    }

    /// A descriptor that is readable when some call should be polled.
    pub fn descriptor(&self) -> io::Result<RawFd> {
        let mut seat = self.lock();
        let bell = seat.bell.take().map_or_else(Bell::new, Ok)?;
        let fd = seat.bell.insert(bell).fd();
        self.publish(&mut seat);
        Ok(fd)
    }
}

impl<S: Source + ?Sized> Seat<S> {
    #[cold]
    fn forked(&mut self) {
        (self.calls, self.polling, self.bell, self.process) =
            (Calls::default(), false, None, Process::current());
        self.source.forked();
    }

    fn arm(&mut self) -> Interests {
        self.source.arm(&mut self.calls)
    }

    fn attend(&mut self, fds: &[pollfd]) {
        self.source.attend(fds, &mut self.calls);
    }

    /// Files what a link holds.
    fn drain(&mut self) {
        while self.source.is_cheap() && self.source.look(&mut self.calls) != Look::Nothing {}
    }

    #[cold]
    fn set_bell(&mut self) {
        let mut interests = Interests::default();
        if self.calls.next_due().is_some() {
            interests = self.arm();
            if !self.polling {
                self.drain();
            }
        }
        let due = self.calls.next_due().into_iter().chain(interests.timer.map(Due::At)).min();
        if let Some(bell) = &mut self.bell {
            bell.set(&interests.fds, due);
        }
    }
}

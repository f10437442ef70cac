//! Writing records, from any number of threads, without waiting for a slow reader.
//!
//! Bytes go from their owner's memory straight to the socket. What the socket does not take is
//! copied to a backlog, which the owner of the outbox flushes when the socket is writable.

use super::backlog::Backlog;
use super::record::RecordWriter;
use crate::budget::Charge;
use crate::message::Message;
use crate::proto::Pace;
use crate::sys::sync::{Inherit, ProcessMutex, replace_inherited};
use crate::sys::{self, View};
use crate::tls::Session;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A writer waits this long for a full socket, and as long again for each megabyte that it has
/// written. A reader that keeps up is so spared the backlog's copy.
const GRACE: Duration = Duration::from_millis(5);
/// Held records are written once there are this many bytes of them.
const BATCH: usize = 64 << 10;
/// How often a writer looks again when another thread or process is in its way.
const RETRY: Duration = Duration::from_micros(500);

/// Whether other processes write to the socket too, as the children of a server that forks do. Each
/// then holds the socket's record lock from the first byte of a record to the last.
#[derive(Clone, Copy)]
enum Sharing {
    Never,
    /// Once this process has made more than `forks` children, or at any time if it `has_threads`.
    Parent {
        forks: u32,
        has_threads: fn() -> bool,
    },
    Child,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Lock {
    #[default]
    Unneeded,
    Held,
    /// Another process has it.
    Refused,
}

#[derive(Default)]
pub(super) struct State {
    pub backlog: Backlog,
    /// Whether the backlog is only held records, for which the socket has not been tried.
    held: bool,
    /// While one record is being written in fragments, the others wait here.
    pub behind: Option<Backlog>,
    /// The bytes of records that are being encoded into memory meanwhile.
    pub reserved: usize,
    lock: Lock,
    /// The errno that ended the stream.
    failure: Option<i32>,
    is_servers: bool,
    /// For a server's backlogs.
    charge: Charge,
    /// It has every byte that is written.
    tls: Option<Arc<Session>>,
}

impl State {
    /// Whether the backlog waits for something else than room in the socket.
    fn is_locked_out(&self) -> bool {
        self.lock == Lock::Refused || self.is_handshaking()
    }

    fn is_handshaking(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.is_handshaking())
    }
}

/// Flushes until the memory budget has room for so many bytes more, or the backlog is too short to
/// matter. Fails if the reader is too slow for that.
pub type AwaitRoom = fn(&Outbox, usize) -> io::Result<()>;

impl Inherit for State {
    /// A server's parent finishes its own replies. A client's calls stay, as in libtirpc's buffer,
    /// for the program that batches some and then becomes a daemon.
    fn inherit(&mut self, intact: bool) {
        let mut new =
            Self { failure: self.failure, is_servers: self.is_servers, ..Self::default() };
        match intact {
            true => new.tls = self.tls.clone(),
            // Nothing may go in the clear.
            false if self.tls.is_some() => new.failure = Some(libc::ENOTCONN),
            false => {}
        }
        if intact && !self.is_servers && self.behind.is_none() {
            (new.backlog, new.held) = (std::mem::take(&mut self.backlog), self.held);
        }
        replace_inherited(self, new, intact);
    }
}

pub struct Outbox {
    fd: RawFd,
    sharing: Sharing,
    state: ProcessMutex<State>,
    /// The bytes that wait for the socket to be writable.
    stuck: AtomicUsize,
    /// The bytes that wait for a record in fragments to end.
    behind: AtomicUsize,
    nagle_disabled: AtomicBool,
    /// There is this if its backlog is to stay within the memory budget.
    pub(super) await_room: Option<AwaitRoom>,
}

impl Outbox {
    pub fn new(fd: RawFd) -> Self {
        Self::shared(fd, Sharing::Never)
    }

    fn shared(fd: RawFd, sharing: Sharing) -> Self {
        let (stuck, behind, nagle_disabled) = Default::default();
        let state = State { is_servers: !matches!(sharing, Sharing::Never), ..State::default() };
        Self {
            fd,
            sharing,
            state: ProcessMutex::new(state),
            stuck,
            behind,
            nagle_disabled,
            await_room: None,
        }
    }

    /// `has_threads` tells whether one thread may fork while another writes.
    pub fn for_server(fd: RawFd, has_threads: fn() -> bool, await_room: AwaitRoom) -> Self {
        let sharing = Sharing::Parent { forks: sys::forks_made(), has_threads };
        Self { await_room: Some(await_room), ..Self::shared(fd, sharing) }
    }

    /// For a reply from a forked child, which waits for its turn on the socket.
    pub fn for_child(fd: RawFd) -> Self {
        let await_room: AwaitRoom = |outbox, _| outbox.flush_all(super::STALL);
        Self { await_room: Some(await_room), ..Self::shared(fd, Sharing::Child) }
    }

    pub fn fd(&self) -> RawFd {
        self.fd
    }

    #[inline]
    pub fn backlog(&self) -> usize {
        self.stuck.load(Relaxed)
    }

    #[inline]
    pub fn unwritten(&self) -> usize {
        self.backlog() + self.behind.load(Relaxed)
    }

    /// How many bytes have ever left the backlog, and how many have entered it.
    pub fn progress(&self) -> (u64, u64) {
        let backlog = &self.state.lock().backlog;
        (backlog.written(), backlog.written() + backlog.len() as u64)
    }

    pub fn disable_nagle(&self) {
        if !self.nagle_disabled.load(Relaxed) {
            self.nagle_disabled.store(true, Relaxed);
            // Only TCP has the option.
            let _ = sys::socket::Borrowed::new(self.fd).set_tcp_nodelay(true);
        }
    }

    /// Whether the backlog waits for another process or for a handshake, rather than for room.
    pub fn is_locked_out(&self) -> bool {
        self.state.lock().is_locked_out()
    }

    pub fn is_handshaking(&self) -> bool {
        self.state.lock().is_handshaking()
    }

    /// From now on everything is written through `tls`. False, and no change, if some bytes wait.
    pub fn set_tls(&self, tls: Option<Arc<Session>>) -> bool {
        let state = &mut *self.state.lock();
        let is_empty = state.backlog.len() == 0 && state.behind.is_none();
        if is_empty {
            state.tls = tls;
        }
        is_empty
    }

    /// Takes the records that are held for a batch, to [restore](Self::restore_batch) them on a new stream.
    pub fn take_batch(&self) -> Option<Backlog> {
        let state = &mut *self.state.lock();
        state.held.then(|| std::mem::take(&mut state.backlog))
    }

    pub fn restore_batch(&self, batch: Backlog) {
        let state = &mut *self.state.lock();
        state.held |= state.backlog.len() == 0;
        state.backlog.append(batch);
    }

    /// Sends `prefix` and `message` as one record, and never waits.
    pub fn send(&self, prefix: &[u8], message: &Message, pace: Pace) -> io::Result<()> {
        self.record().send_last(prefix, message, pace, false)
    }

    /// Begins a record, whose bytes may be sent as they are made.
    pub fn record(&self) -> RecordWriter<'_> {
        RecordWriter::new(self)
    }

    /// Writes as much of the backlog as the socket takes.
    pub fn flush(&self) -> io::Result<()> {
        self.with(|state| self.write_backlog(state))
    }

    /// Flushes until nothing is left, or the reader has taken nothing for `stall`.
    pub fn flush_all(&self, stall: Duration) -> io::Result<()> {
        self.flush_until(stall, |state| state.backlog.len() == 0)
    }

    /// Flushes until nothing is left, which is true, or until the caller may wait no longer for a reader that has
    /// been silent for so long, counted from `since` at the earliest.
    pub fn flush_while(&self, since: Instant, may_wait: impl Fn(Duration) -> bool) -> bool {
        self.flush_patiently(since, may_wait, |state| state.backlog.len() == 0).is_ok()
    }

    /// Flushes until `done`, or until the reader has taken nothing for `stall`.
    pub(super) fn flush_until(
        &self,
        stall: Duration,
        done: impl FnMut(&mut State) -> bool,
    ) -> io::Result<()> {
        self.flush_patiently(Instant::now(), |stalled| stalled <= stall, done)
    }

    fn flush_patiently(
        &self,
        since: Instant,
        may_wait: impl Fn(Duration) -> bool,
        mut done: impl FnMut(&mut State) -> bool,
    ) -> io::Result<()> {
        let mut progress = (self.progress().0, since);
        loop {
            let (done, stuck, written) = self.with(|state| {
                self.write_backlog(state)?;
                let stuck = state.backlog.len() > 0 && !state.is_locked_out();
                Ok((done(state), stuck, state.backlog.written()))
            })?;
            let now = Instant::now();
            if done {
                return Ok(());
            } else if written != progress.0 || self.backlog() == 0 {
                progress = (written, now);
            } else if !may_wait(now - progress.1) {
                return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
            }
            // Not for long, since another thread may close the outbox.
            let (fd, nap) = if stuck { (self.fd, 200 * RETRY) } else { (-1, RETRY) };
            sys::wait_for(fd, libc::POLLOUT, Some(now + nap))?;
        }
    }

    /// Moves the backlog to a new outbox on `fd`, which is another descriptor of the same socket.
    pub fn hand_over(&self, fd: RawFd) -> Self {
        let new = Self::shared(fd, self.sharing);
        let _ = self.with(|old| {
            let state = &mut *new.state.lock();
            (state.backlog, state.tls) = (std::mem::take(&mut old.backlog), old.tls.clone());
            std::mem::swap(&mut state.charge, &mut old.charge);
            new.stuck.store(state.backlog.len(), Relaxed);
            Err::<(), _>(io::Error::from_raw_os_error(libc::EPIPE))
        });
        new
    }

    /// [Closes](Self::close) it, and tells a TLS peer that nothing follows, if all has been written.
    pub fn end(&self) {
        let _ = self.with(|state| {
            if let Some(tls) = state.tls.as_ref().filter(|_| self.unwritten() == 0) {
                tls.close(self.fd);
            }
            Err::<(), _>(io::Error::from_raw_os_error(libc::EPIPE))
        });
    }

    /// After this the descriptor is not touched, so it may be closed and its number reused.
    pub fn close(&self) {
        self.fail(io::Error::from_raw_os_error(libc::EPIPE));
    }

    /// The descriptor of a client's closed outbox has become a new stream.
    pub fn reopen(&self, tls: Option<Arc<Session>>) {
        *self.state.lock() = State { tls, ..State::default() };
        self.nagle_disabled.store(false, Relaxed);
    }

    pub(super) fn fail(&self, error: io::Error) {
        let _ = self.with(|_| Err::<(), _>(error));
    }

    /// Any error leaves a record half written, and so ends the stream.
    pub(super) fn with<T>(
        &self,
        action: impl FnOnce(&mut State) -> io::Result<T>,
    ) -> io::Result<T> {
        let state = &mut *self.state.lock();
        if let Some(errno) = state.failure {
            return Err(io::Error::from_raw_os_error(errno));
        }
        let result = action(state);
        if let Err(error) = &result {
            let other =
                if error.kind() == io::ErrorKind::TimedOut { libc::ETIMEDOUT } else { libc::EIO };
            let failure = Some(error.raw_os_error().unwrap_or(other));
            *state = State {
                failure,
                lock: state.lock,
                is_servers: state.is_servers,
                ..State::default()
            };
        }
        let stuck = if state.held { 0 } else { state.backlog.len() };
        self.stuck.store(stuck, Relaxed);
        self.behind.store(state.behind.as_ref().map_or(0, Backlog::len), Relaxed);
        if state.is_servers {
            let behind = state.behind.as_ref().map_or(0, Backlog::capacity);
            state.charge.set(state.backlog.capacity() + behind);
        }
        // A record may be half written, and a fork may come before the rest is.
        if stuck > 0 || state.behind.is_some() {
            self.may_write(state, true);
        } else if std::mem::take(&mut state.lock) == Lock::Held {
            sys::stream::unlock(self.fd);
        }
        result
    }

    /// Takes the record lock if it may be needed, or is `wanted`; false if another process has it.
    fn may_write(&self, state: &mut State, wanted: bool) -> bool {
        state.lock = match self.sharing {
            _ if state.lock == Lock::Held => return true,
            Sharing::Never => return true,
            Sharing::Parent { forks, has_threads }
                if !wanted && forks == sys::forks_made() && !has_threads() =>
            {
                return true;
            }
            Sharing::Parent { .. } if !sys::stream::lock(self.fd, false) => Lock::Refused,
            Sharing::Parent { .. } => Lock::Held,
            Sharing::Child => {
                sys::stream::lock(self.fd, true);
                Lock::Held
            }
        };
        state.lock == Lock::Held
    }

    pub(super) fn write_backlog(&self, state: &mut State) -> io::Result<()> {
        state.held = false;
        match state.backlog.len() == 0 || self.may_write(state, false) {
            true => state.backlog.write(self.fd, state.tls.as_deref()),
            false => Ok(()),
        }
    }

    /// Unless `patient`, what the socket does not take at once goes to the backlog.
    pub(super) fn write(
        &self,
        state: &mut State,
        mut slices: &mut [View],
        pace: Pace,
        patient: bool,
    ) -> io::Result<()> {
        let (len, queued) =
            (slices.iter().map(|slice| slice.len()).sum::<usize>(), state.backlog.len());
        if (pace == Pace::Held || queued > 0) && queued + len < BATCH {
            state.held = pace == Pace::Held && (state.held || queued == 0);
            state.backlog.push(slices)?;
            return if state.held { Ok(()) } else { self.write_backlog(state) };
        }
        state.held = false;
        if queued > 0 {
            self.write_backlog(state)?;
        }
        if state.backlog.len() > 0 || !self.may_write(state, false) {
            return state.backlog.push(slices);
        }
        let (mut written, mut began) = (0, None);
        loop {
            let step = super::write(self.fd, state.tls.as_deref(), slices)?;
            written += step;
            if written == len {
                return Ok(());
            }
            View::advance(&mut slices, step);
            self.may_write(state, true);
            let deadline =
                *began.get_or_insert_with(Instant::now) + GRACE * (1 + (written >> 20) as u32);
            // A cancelled thread leaves the rest in the backlog too.
            if !patient
                || state.is_handshaking()
                || Instant::now() >= deadline
                || !sys::wait_for(self.fd, libc::POLLOUT, Some(deadline)).unwrap_or(false)
            {
                return state.backlog.push(slices);
            }
        }
    }
}

//! Writing records, from any number of threads, without waiting for a slow reader.
//!
//! Bytes go from their owner's memory straight to the socket. What the socket does not take is
//! copied to a backlog, which the owner of the outbox flushes when the socket is writable.

use super::LAST_FRAGMENT;
use crate::message::Message;
use crate::pool::Heap;
use crate::sys::{self, View};
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// A writer waits this long for a full socket, and as long again for each megabyte that it has
/// written. A reader that keeps up is so spared the backlog's copy.
const GRACE: Duration = Duration::from_millis(5);
/// Held records are written once there are this many bytes of them.
const BATCH: usize = 64 << 10;
/// Up to this size, gathering the bytes costs less than having the kernel do it.
const GATHERED: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Now,
    /// With a later record: a batched call.
    Held,
}

#[derive(Default)]
struct Queue {
    buffers: VecDeque<Heap>,
    /// The bytes of the first buffer that have been written.
    written: usize,
    len: usize,
}

impl Queue {
    fn push(&mut self, slices: &[View]) -> io::Result<()> {
        for &slice in slices {
            match self.buffers.back_mut() {
                Some(last) if last.capacity() - last.len() >= slice.len() => last.extend(slice)?,
                _ => {
                    let mut buffer = Heap::with_capacity(slice.len().max(Heap::MEDIUM))?;
                    buffer.extend(slice)?;
                    self.buffers.push_back(buffer);
                }
            }
            self.len += slice.len();
        }
        Ok(())
    }

    /// Writes what the socket takes.
    fn write(&mut self, fd: RawFd) -> io::Result<()> {
        while let Some(first) = self.buffers.front() {
            let len = sys::stream::write(fd, &[View::from(&first[self.written..])])?;
            (self.written, self.len) = (self.written + len, self.len - len);
            if self.written < first.len() {
                break;
            }
            self.buffers.pop_front();
            self.written = 0;
        }
        Ok(())
    }
}

#[derive(Default)]
struct State {
    backlog: Queue,
    /// Whether the backlog is only held records, for which the socket has not been tried.
    held: bool,
    /// While one record is being written in fragments, the others wait here.
    behind: Option<Queue>,
    undelayed: bool,
    /// The errno that ended the stream.
    failure: Option<i32>,
}

pub struct Outbox {
    fd: RawFd,
    state: Mutex<State>,
    /// The bytes that wait for the socket to be writable.
    stuck: AtomicUsize,
}

impl Outbox {
    pub fn new(fd: RawFd) -> Self {
        Self { fd, state: Mutex::default(), stuck: AtomicUsize::new(0) }
    }

    pub fn fd(&self) -> RawFd {
        self.fd
    }

    #[inline]
    pub fn backlog(&self) -> usize {
        self.stuck.load(Ordering::Relaxed)
    }

    /// Sends `prefix` and `message` as one record.
    pub fn send(&self, prefix: &[u8], message: &Message, pace: Pace) -> io::Result<()> {
        self.record().finish(prefix, message, pace)
    }

    /// Begins a record, whose bytes may be sent as they are made.
    pub fn record(&self) -> Record<'_> {
        Record { outbox: self, open: Cell::new(false) }
    }

    /// Writes as much of the backlog as the socket takes.
    pub fn flush(&self) -> io::Result<()> {
        self.with(|state| {
            state.held = false;
            state.backlog.write(self.fd)
        })
    }

    /// Flushes until no more than `most` bytes are left, or the reader has taken none for `stall`.
    pub fn flush_down_to(&self, most: usize, stall: Option<Duration>) -> io::Result<()> {
        loop {
            self.flush()?;
            if self.backlog() <= most {
                return Ok(());
            }
            if !sys::wait_for(self.fd, libc::POLLOUT, stall.map(|stall| Instant::now() + stall))? {
                return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
            }
        }
    }

    /// After this the descriptor is not touched, so it may be closed and its number reused.
    pub fn close(&self) {
        let _ = self.with(|_| Err(io::Error::from_raw_os_error(libc::EPIPE)));
    }

    /// Any error leaves a record half written, and so ends the stream.
    fn with(&self, action: impl FnOnce(&mut State) -> io::Result<()>) -> io::Result<()> {
        let mut state = self.state.lock();
        if let Some(errno) = state.failure {
            return Err(io::Error::from_raw_os_error(errno));
        }
        let result = action(&mut state);
        if let Err(error) = &result {
            *state = State {
                failure: Some(error.raw_os_error().unwrap_or(libc::EIO)),
                ..State::default()
            };
        }
        self.stuck.store(if state.held { 0 } else { state.backlog.len }, Ordering::Relaxed);
        result
    }

    fn write(&self, state: &mut State, mut slices: &mut [View], pace: Pace) -> io::Result<()> {
        let len: usize = slices.iter().map(|slice| slice.len()).sum();
        if (pace == Pace::Held || state.backlog.len > 0) && state.backlog.len + len < BATCH {
            state.held = pace == Pace::Held && (state.held || state.backlog.len == 0);
            state.backlog.push(slices)?;
            return if state.held { Ok(()) } else { state.backlog.write(self.fd) };
        }
        state.held = false;
        state.backlog.write(self.fd)?;
        if state.backlog.len > 0 {
            return state.backlog.push(slices);
        }
        let (mut written, mut began) = (0, None);
        loop {
            let step = sys::stream::write(self.fd, slices)?;
            written += step;
            if written == len {
                return Ok(());
            }
            View::advance(&mut slices, step);
            let deadline =
                *began.get_or_insert_with(Instant::now) + GRACE * (1 + (written >> 20) as u32);
            // A cancelled thread leaves the rest in the backlog too.
            if Instant::now() >= deadline
                || !sys::wait_for(self.fd, libc::POLLOUT, Some(deadline)).unwrap_or(false)
            {
                break;
            }
        }
        state.backlog.push(slices)
    }
}

/// Dropping a record that has begun to leave ends it short, as libtirpc does when encoding fails.
pub struct Record<'a> {
    outbox: &'a Outbox,
    open: Cell<bool>,
}

impl Record<'_> {
    /// Whether some of it has been sent, so that the rest must follow on this stream.
    pub fn is_open(&self) -> bool {
        self.open.get()
    }

    /// Sends each slice as a fragment; false if another record is in the way. An error is kept for
    /// [`finish`](Self::finish).
    pub fn send_fragments(&self, slices: &[View]) -> bool {
        let slices = slices.iter().filter(|slice| !slice.is_empty());
        let headers: Vec<_> =
            slices.clone().map(|slice| (slice.len() as u32).to_be_bytes()).collect();
        let mut all: Vec<_> = headers
            .iter()
            .zip(slices)
            .flat_map(|(header, slice)| [View::from(header), *slice])
            .collect();
        let _ = self.outbox.with(|state| {
            if !self.is_open() && state.behind.is_some() {
                return Ok(());
            }
            if !std::mem::replace(&mut state.undelayed, true) {
                // Nagle's rule would hold the last fragment for a delayed ACK. Only TCP has the option.
                let _ = sys::socket::Borrowed::new(self.outbox.fd).set_tcp_nodelay(true);
            }
            state.behind.get_or_insert_default();
            self.open.set(true);
            self.outbox.write(state, &mut all, Pace::Now)
        });
        self.is_open()
    }

    /// Sends `prefix` and `rest` as the last fragment.
    pub fn finish(&self, prefix: &[u8], rest: &Message, pace: Pace) -> io::Result<()> {
        let header = ((prefix.len() + rest.len()) as u32 | LAST_FRAGMENT).to_be_bytes();
        let mut gathered;
        let mut pieces = [View::from(&header), prefix.into()]
            .into_iter()
            .chain(rest.all_slices())
            .filter(|piece| !piece.is_empty());
        let mut slices = SmallVec::<[View; 4]>::new();
        if header.len() + prefix.len() + rest.len() <= GATHERED {
            gathered = Heap::with_capacity(Heap::SMALL)?;
            pieces.try_for_each(|piece| gathered.extend(piece))?;
            slices.push(View::from(&gathered));
        } else {
            slices.extend(pieces);
        }
        let was_open = self.open.replace(false);
        self.outbox.with(|state| match &mut state.behind {
            Some(behind) if !was_open => behind.push(&slices),
            None => self.outbox.write(state, &mut slices, pace),
            Some(_) => {
                self.outbox.write(state, &mut slices, Pace::Now)?;
                let behind = state.behind.take().unwrap_or_default();
                state.backlog.len += behind.len;
                state.backlog.buffers.extend(behind.buffers);
                state.backlog.write(self.outbox.fd)
            }
        })
    }
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        if self.is_open() {
            // One byte: libtirpc takes no empty fragment, and no XDR item can mistake it for a word.
            let _ = self.finish(&[0], &Message::default(), Pace::Now);
        }
    }
}

//! One record on its way into an outbox, whole or in fragments as it is encoded.

use super::STALL;
use super::backlog::Backlog;
use super::outbox::{Outbox, State};
use crate::budget::{self, Term};
use crate::message::Message;
use crate::proto::Pace;
use crate::sys::{self, View};
use crate::wire::rpc::LAST_FRAGMENT;
use smallvec::SmallVec;
use std::cell::Cell;
use std::io;
use std::mem::MaybeUninit;

/// Up to this size, gathering the bytes costs less than having the kernel do it.
const GATHERED: usize = 512;
/// While this many bytes are unwritten, the writer of a reply waits before it adds to them.
const MAX_UNWRITTEN: usize = 16 << 20;
/// What the memory budget has no room for is written in steps of at most this size.
const STEP: usize = 1 << 20;
const LONG: usize = 64 << 10;

/// Dropping a record that has begun to leave ends it short, as libtirpc does when encoding fails.
pub struct RecordWriter<'a> {
    outbox: &'a Outbox,
    open: Cell<bool>,
    reserved: Cell<usize>,
    had_stream: Cell<bool>,
    /// Whether it may wait briefly for a full socket, to spare a copy.
    pub is_patient: bool,
}

impl<'a> RecordWriter<'a> {
    pub(super) fn new(outbox: &'a Outbox) -> Self {
        Self {
            outbox,
            open: Cell::new(false),
            reserved: Cell::new(0),
            had_stream: Cell::new(false),
            is_patient: true,
        }
    }

    /// Takes the stream for fragments; false if another record has it. If the stream has failed,
    /// they are discarded, and the error is kept for [`finish`](Self::finish).
    pub fn open(&self) -> bool {
        self.open.set(self.outbox.with(|state| Ok(self.take_stream(state))).unwrap_or(true));
        self.open.get()
    }

    fn take_stream(&self, state: &mut State) -> bool {
        if state.behind.is_some() {
            return false;
        }
        // Nagle's rule would hold the last fragment for a delayed ACK.
        self.outbox.disable_nagle();
        state.behind = Some(Backlog::default());
        self.had_stream.set(true);
        true
    }

    /// Whether other records may have had to wait for this one.
    pub fn had_stream(&self) -> bool {
        self.had_stream.get()
    }

    /// Like [`open`](Self::open), for a record of `len` bytes so far, but waits until those can be
    /// written, or kept within the memory budget. A reader that takes nothing meanwhile loses the stream.
    pub fn open_within_limit(&self, len: usize) -> bool {
        if self.open.get() {
            return true;
        }
        let await_room = self.outbox.await_room.filter(|_| self.outbox.backlog() > MAX_UNWRITTEN);
        let waited =
            await_room.map_or(Ok(()), |await_room| await_room(self.outbox, budget::limit()));
        let waited = waited.and_then(|()| {
            self.outbox.flush_until(STALL, |state| {
                let unwritten = state.backlog.len() + state.behind.as_ref().map_or(0, Backlog::len);
                let others = state.reserved - self.reserved.get();
                self.open.set(unwritten <= MAX_UNWRITTEN && self.take_stream(state));
                let kept = !self.open.get()
                    && unwritten + others + len <= MAX_UNWRITTEN
                    && budget::has_room(others + len, Term::Lasting);
                if kept {
                    self.reserved.set(len);
                    state.reserved = others + len;
                }
                kept || self.open.get()
            })
        });
        // A cancelled thread cannot wait, and its reply is kept.
        if let Some(error) = waited.err().filter(|_| !sys::cancelled()) {
            self.outbox.fail(error);
            self.open.set(true);
        }
        self.open.get()
    }

    /// Sends each slice as a fragment. The record must be open.
    pub fn send_fragments(&self, slices: &[View]) {
        let slices = slices.iter().filter(|slice| !slice.is_empty());
        let headers: Vec<_> =
            slices.clone().map(|slice| (slice.len() as u32).to_be_bytes()).collect();
        let mut all: Vec<_> = headers
            .iter()
            .zip(slices)
            .flat_map(|(header, slice)| [View::from(header), *slice])
            .collect();
        let rest = self.write_in_steps(&mut all);
        let _ =
            self.outbox.with(|state| self.outbox.write(state, rest, Pace::Now, self.is_patient));
    }

    /// Writes the first of `slices`, until the others could wait in the backlog. Returns those. The record
    /// must be open.
    fn write_in_steps<'s, 'v>(&self, mut slices: &'s mut [View<'v>]) -> &'s mut [View<'v>] {
        let Some(await_room) = self.outbox.await_room else { return slices };
        let (mut left, step) =
            (slices.iter().map(|slice| slice.len()).sum::<usize>(), STEP.min(budget::limit() / 16));
        let mut write = || {
            await_room(self.outbox, left.min(step))?;
            while left > step && !budget::has_room(left, Term::Lasting) && !sys::cancelled() {
                let mut wanted = step;
                let some = slices.iter().map_while(|slice| {
                    let part = (wanted > 0).then(|| slice.slice(0..slice.len().min(wanted)))?;
                    wanted -= part.len();
                    Some(part)
                });
                let mut some: SmallVec<[View; 8]> = some.collect();
                self.outbox.with(|state| self.outbox.write(state, &mut some, Pace::Now, true))?;
                View::advance(&mut slices, step);
                left -= step;
                await_room(self.outbox, left)?;
            }
            Ok(())
        };
        if let Err(error) = write() {
            self.outbox.fail(error);
        }
        slices
    }

    /// Sends `rest` as the last fragment.
    pub fn finish(&self, rest: &Message) -> io::Result<()> {
        let is_long = rest.len() >= LONG || self.open.get();
        self.send_last(&[], rest, Pace::Now, self.is_patient && is_long)
    }

    pub fn finish_within_limit(&self, rest: &Message) -> io::Result<()> {
        if rest.len() >= LONG || self.outbox.unwritten() > MAX_UNWRITTEN {
            self.open_within_limit(rest.len());
        }
        self.finish(rest)
    }

    pub(super) fn send_last(
        &self,
        prefix: &[u8],
        rest: &Message,
        pace: Pace,
        patient: bool,
    ) -> io::Result<()> {
        let header = ((prefix.len() + rest.len()) as u32 | LAST_FRAGMENT).to_be_bytes();
        let (mut gathered, mut one, mut several) =
            (MaybeUninit::<[u8; GATHERED]>::uninit(), None, SmallVec::<[View; 4]>::new());
        let slices: &mut [View] = match rest.head() {
            bytes
                if bytes.len() == rest.len()
                    && header.len() + prefix.len() + bytes.len() <= GATHERED =>
            {
                let (start, mut len) = (gathered.as_mut_ptr().cast::<u8>(), 0);
                for piece in [&header, prefix, bytes] {
                    if !piece.is_empty() {
                        // SAFETY: there is room for all of them.
                        unsafe {
                            start.add(len).copy_from_nonoverlapping(piece.as_ptr(), piece.len())
                        };
                        len += piece.len();
                    }
                }
                // SAFETY: so many bytes have been written.
                one.insert([unsafe { View::new(start, len) }])
            }
            _ => {
                let pieces =
                    [View::from(&header), prefix.into()].into_iter().chain(rest.all_slices());
                several.extend(pieces.filter(|piece| !piece.is_empty()));
                &mut several
            }
        };
        let was_open = self.open.replace(false);
        let slices = if was_open && patient { self.write_in_steps(slices) } else { slices };
        self.outbox.with(|state| match &mut state.behind {
            Some(behind) if !was_open => behind.push(slices),
            None => self.outbox.write(state, slices, pace, patient),
            Some(_) => {
                self.outbox.write(state, slices, Pace::Now, patient)?;
                state.backlog.append(state.behind.take().unwrap_or_default());
                self.outbox.write_backlog(state)
            }
        })
    }
}

impl Drop for RecordWriter<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.open.get() {
            // One byte: libtirpc takes no empty fragment, and no XDR item can mistake it for a word.
            let _ = self.send_last(&[0], &Message::default(), Pace::Now, false);
        }
        if self.reserved.get() > 0 {
            let _ = self.outbox.with(|state| {
                state.reserved -= self.reserved.get();
                Ok(())
            });
        }
    }
}

//! A link's send queue: work requests in flight, and behind them those that wait for a slot.

use super::batch::Batch;
use super::domain::Domain;
use super::probe::Probe;
use super::queue_pair::{Capacity, QueuePair, WorkRequest};
use super::send_buffers::SendBuffers;
use super::work::{self, Work};
use crate::fabric::rdma_core::ibverbs::*;
use crate::fabric::{INLINE_SIZE, MAX_RECEIVES, Serial};
use crate::pool::Heap;
use crate::sys::copy_payload;
use rdma_sys::ibv_wr_opcode::*;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

/// One work request in this many asks for a completion, which frees the slots of those before it.
const SIGNAL_INTERVAL: usize = 16;
/// A Send that holds a buffer counts as several, so that an idle link keeps few buffers.
const BUFFER_WEIGHT: usize = 4;
/// The identifier of a piece of a transfer. Any other work request has its serial, or zero if its
/// completion says nothing.
const PIECE: u64 = 1 << 62;

type Chain = SmallVec<[WorkRequest; 20]>;

struct Entry {
    work: Work,
    prompt: bool,
    /// The peer's handle that a Send is to invalidate.
    invalidates: Option<u32>,
}

pub struct Sends {
    /// The first follows `posted`.
    waiting: VecDeque<Entry>,
    /// The work in flight that may have memory of its own, with its serial.
    holding: VecDeque<(u64, Work)>,
    posted: u64,
    finished: u64,
    /// The weight of the work posted since the last that asked for a completion, and the most.
    unsignalled: usize,
    signal_interval: usize,
    /// Entries are due, but wait for a slot or a buffer.
    backlogged: bool,
    /// For the next Send.
    pub invalidates: Option<u32>,
    /// On iWARP the side that connected sends first (RFC 5044 section 7.1.2).
    pub awaits_first_send: bool,
    pub batch: Batch,
    buffers: SendBuffers,
    probe: Probe,
    capacity: Capacity,
    is_iwarp: bool,
    domain: Arc<Domain>,
}

impl Sends {
    /// Before `pair` is dropped, the batch must be discarded, and nothing may be posted after that.
    pub unsafe fn new(
        domain: Arc<Domain>,
        pair: &QueuePair,
        capacity: Capacity,
    ) -> io::Result<Self> {
        let mut sends = Self {
            waiting: VecDeque::new(),
            holding: VecDeque::with_capacity(capacity.spare_buffers),
            posted: 0,
            finished: 0,
            unsignalled: 0,
            signal_interval: 0,
            backlogged: false,
            invalidates: None,
            awaits_first_send: false,
            batch: Batch::new(pair.send_queue(&domain.device), domain.device.is_software),
            buffers: SendBuffers::new(&domain, capacity)?,
            probe: Probe::EmptyWrite,
            capacity,
            is_iwarp: domain.device.iwarp,
            domain,
        };
        sends.set_probe(Probe::EmptyWrite);
        Ok(sends)
    }

    /// With memory to read, a probe asks for each completion from now on, and takes a slot too.
    pub fn set_probe(&mut self, probe: Probe) {
        self.probe = probe;
        if self.confirms_by_reads() {
            self.capacity.sends = (self.capacity.sends / 2).max(1);
        }
        self.signal_interval = SIGNAL_INTERVAL.min(self.short_slots() / 2);
    }

    /// Whether a probe's completion comes from an iWARP peer.
    pub fn probes_by_reads(&self) -> bool {
        !matches!(self.probe, Probe::EmptyWrite)
    }

    #[inline]
    pub fn confirms_by_reads(&self) -> bool {
        matches!(self.probe, Probe::Read(..))
    }

    pub fn finished(&self) -> Serial {
        Serial(self.finished)
    }

    pub fn last(&self) -> Serial {
        Serial(self.posted + self.waiting.len() as u64)
    }

    #[inline(always)]
    fn in_flight(&self) -> usize {
        (self.posted - self.finished) as usize
    }

    /// A short Send can be posted while fewer than this are in flight.
    #[inline(always)]
    fn short_slots(&self) -> usize {
        self.capacity.short_slots.min(self.capacity.sends)
    }

    pub fn is_backlogged(&self) -> bool {
        self.backlogged
    }

    /// Whether a poll may have something to post.
    #[inline(always)]
    pub fn has_unposted(&self) -> bool {
        self.backlogged || self.awaits_first_send || self.batch.is_holding()
    }

    /// Whether the work can go no further, and no completion may change that.
    #[inline]
    pub fn is_short_of_memory(&self) -> bool {
        self.backlogged
            && match self.waiting.front().map(|first| &first.work) {
                Some(Work::Pieces(pieces)) => pieces.in_flight() == 0,
                Some(Work::Message(message)) => {
                    self.capacity.spare_buffers == 0 && message.len() > self.capacity.short_len
                }
                _ => false,
            }
    }

    /// Whether to look for completions before a Send of `len` bytes.
    #[inline(always)]
    pub fn is_crowded(&self, len: usize) -> bool {
        let Capacity { short_len, spare_buffers, .. } = self.capacity;
        self.in_flight() + 1 >= self.short_slots()
            || len > short_len
                && (self.holding.len() >= spare_buffers || self.buffers.spares.is_empty())
    }

    pub fn push(&mut self, work: Work, prompt: bool) {
        // It may need the memory of the work before it, and the buffer that a later Send would take.
        if matches!(work, Work::Pieces(_)) {
            self.prompt_last();
            self.backlogged = true;
        }
        self.waiting.push_back(Entry { work, prompt, invalidates: None });
    }

    pub fn ends_with_pieces(&self) -> bool {
        matches!(self.waiting.back(), Some(Entry { work: Work::Pieces(_), .. }))
    }

    /// Asks for a completion of the last entry, unless it has been posted.
    pub fn prompt_last(&mut self) {
        if let Some(last) = self.waiting.back_mut() {
            last.prompt = true;
        }
    }

    /// Whether a Send of `len` bytes can be posted at once, from a slot, and leave another free.
    #[inline(always)]
    pub fn takes_short(&self, len: usize) -> bool {
        self.waiting.is_empty()
            && len <= self.capacity.short_len
            && self.in_flight() + 1 < self.short_slots()
            && self.invalidates.is_none()
            && !self.is_iwarp
    }

    /// Posts such a Send, which `fill` must write. If some `more` will soon follow, its doorbell may wait
    /// for theirs.
    #[inline(always)]
    pub fn send_short(
        &mut self,
        len: usize,
        fill: impl FnOnce(*mut u8),
        prompt: bool,
        more: usize,
    ) -> io::Result<Serial> {
        let serial = self.posted + 1;
        let mut chain = [self.buffers.short(len, serial, fill)];
        (self.posted, self.unsignalled) = (serial, self.unsignalled + 1);
        if prompt || self.unsignalled >= self.signal_interval {
            chain[0].0.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            self.unsignalled = 0;
        }
        // SAFETY: the slot is not used again until the request has finished.
        unsafe { self.batch.post(&mut chain, more) }.map(|()| Serial(serial))
    }

    /// Posts any Send of `len` bytes behind what waits, as far as there is room.
    pub fn send(
        &mut self,
        pieces: &[&[u8]],
        len: usize,
        prompt: bool,
        more: usize,
    ) -> io::Result<()> {
        if self.takes_short(len) {
            // SAFETY: the slot has room for all the pieces.
            let append = |to, piece: &&[u8]| unsafe {
                copy_payload(to, piece.as_ptr(), piece.len());
                to.add(piece.len())
            };
            return self
                .send_short(len, |to| _ = pieces.iter().fold(to, append), prompt, more)
                .map(drop);
        }
        assert!(len <= INLINE_SIZE);
        // Credits bound the Sends that can wait here, unless the peer calls on without receiving.
        let waiting = self.waiting.iter().filter(|entry| matches!(entry.work, Work::Message(_)));
        if waiting.count() > MAX_RECEIVES {
            let cause = "the RDMA peer takes no messages";
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, cause));
        }
        // The blocks of Writes are too large to leave until some later Send.
        let follows_write = (self.waiting.back())
            .is_some_and(|last| matches!(last.work, Work::Write(..) | Work::Pieces(_)));
        let is_long = len > self.capacity.short_len && !self.backlogged;
        let work = match is_long.then(|| self.buffers.long(&self.domain, pieces, len)).flatten() {
            Some(buffer) => Work::Buffered(buffer),
            None => {
                let mut message = Heap::with_capacity(INLINE_SIZE)?;
                pieces.iter().try_for_each(|piece| message.extend(piece))?;
                Work::Message(message)
            }
        };
        let more = if self.waiting.is_empty() { more } else { 0 };
        let (prompt, invalidates) = (prompt || follows_write, self.invalidates.take());
        self.waiting.push_back(Entry { work, prompt, invalidates });
        self.post(more)
    }

    /// The first entry, if there is a slot for it, and any buffer that it waits for.
    fn next_ready(&mut self) -> Option<Entry> {
        let (in_flight, short_slots) = (self.in_flight(), self.short_slots());
        let first = self.waiting.front_mut().filter(|_| in_flight < self.capacity.sends)?;
        match &first.work {
            Work::Pieces(_) => return None,
            Work::Message(message) if message.len() <= self.capacity.short_len => {
                (in_flight < short_slots).then_some(())?
            }
            Work::Message(message) => {
                let buffer = self.buffers.long(&self.domain, &[message], message.len())?;
                first.work = Work::Buffered(buffer);
            }
            _ => {}
        }
        self.waiting.pop_front()
    }

    /// Posts all that fits, with one doorbell, which may wait if there will soon be `more`.
    pub fn post(&mut self, more: usize) -> io::Result<()> {
        if self.awaits_first_send {
            return Ok(());
        }
        let mut chain = Chain::new();
        while let Some(Entry { work, mut prompt, invalidates }) = self.next_ready() {
            self.posted += 1;
            let mut request = match &work {
                Work::Message(message) => self.buffers.short_copy(message, self.posted),
                Work::Probe => self.probe(self.posted),
                work => work.describe(self.posted),
            };
            if let Some(handle) = invalidates {
                work::with_invalidate(&mut request, handle);
            }
            chain.push(request);
            self.unsignalled += 1;
            if matches!(work, Work::Buffered(_)) {
                self.unsignalled += BUFFER_WEIGHT - 1;
                prompt |= self.buffers.spares.is_empty();
            }
            if !matches!(work, Work::Message(_)) {
                self.holding.push_back((self.posted, work));
            }
            if prompt || self.unsignalled >= self.signal_interval {
                self.signal(&mut chain);
            }
        }
        let room = self.capacity.sends - self.in_flight();
        while let Some(Entry { work: Work::Pieces(pieces), .. }) = self.waiting.front_mut()
            && pieces.in_flight() < room
            && let Some(piece) = pieces.next(&self.domain, &mut self.buffers.spares)
        {
            chain.push(piece.describe(PIECE));
            self.signal(&mut chain);
        }
        self.backlogged = !self.waiting.is_empty();
        if self.is_iwarp {
            chain.iter_mut().for_each(|request| self.adapt_to_iwarp(request));
        }
        if chain.is_empty() && !self.batch.is_holding() {
            return Ok(());
        }
        // SAFETY: what the requests name is kept until they finish or the pair is gone.
        unsafe { self.batch.post(&mut chain, if self.backlogged { 0 } else { more }) }
    }

    fn probe(&self, id: u64) -> WorkRequest {
        self.probe.describe(id, self.buffers.element())
    }

    fn adapt_to_iwarp(&self, (request, element): &mut WorkRequest) {
        if self.domain.device.is_software
            && request.opcode == IBV_WR_RDMA_WRITE
            && (1..=work::SIW_SHORT_PAYLOAD.min(self.capacity.inline))
                .contains(&(element.length as usize))
        {
            request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        if request.opcode == IBV_WR_RDMA_READ {
            // Its completion stands for those of earlier Reads, so it must not pass them.
        } else if request.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0 {
            request.send_flags |= ibv_send_flags::IBV_SEND_FENCE.0;
        // Unless it is signalled, siw leaves the very pages with TCP, beyond the link's life.
        } else if self.domain.device.is_software
            && element.length as usize > self.capacity.short_len
        {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            request.wr_id = 0;
        }
    }

    /// Has the last request of `chain` ask for a completion.
    fn signal(&mut self, chain: &mut Chain) {
        if self.confirms_by_reads()
            && let Some((last, _)) =
                chain.last_mut().filter(|(last, _)| last.opcode != IBV_WR_RDMA_READ)
        {
            let id = std::mem::take(&mut last.wr_id);
            chain.push(self.probe(id));
        }
        let (last, _) = chain.last_mut().expect("it has just been added");
        last.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        self.unsignalled = 0;
    }

    /// The work request with this identifier has succeeded, and so have all before it.
    pub fn complete(&mut self, id: u64) {
        self.finished = self.finished.max(id.min(self.posted));
        while self.holding.front().is_some_and(|(serial, _)| *serial <= self.finished) {
            if let Some((_, Work::Buffered(buffer))) = self.holding.pop_front() {
                self.buffers.give_back(buffer);
            }
        }
        if id == PIECE
            && let Some(Entry { work: Work::Pieces(pieces), .. }) = self.waiting.front_mut()
            && pieces.complete(&mut self.buffers.spares)
        {
            self.waiting.pop_front();
            (self.posted, self.finished) = (self.posted + 1, self.posted + 1);
        }
    }

    /// Releases everything, once the queue pair is gone.
    pub fn clear(&mut self) {
        self.waiting.clear();
        self.holding.clear();
        self.buffers.spares.clear();
        self.backlogged = false;
    }
}

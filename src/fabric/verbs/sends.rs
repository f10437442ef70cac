//! A link's send queue: work requests in flight, and behind them those that wait for a slot.

use super::domain::{Buffer, Domain, Exposure};
use super::pieces::{Piece, Pieces};
use super::probe::Probe;
use super::queue_pair::{Capacity, INLINE, QueuePair};
use crate::fabric::{INLINE_SIZE, MAX_RECEIVES, Serial};
use crate::pool::Heap;
use crate::stats;
use crate::sys::thread::without_sigpipe;
use crate::wire::rpcrdma::Segment;
use rdma_sys::ibv_wr_opcode::*;
use rdma_sys::*;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::io;
use std::mem::zeroed;
use std::ptr::null_mut;
use std::sync::Arc;

/// One work request in this many asks for a completion, which frees the slots of those before it.
const SIGNAL_INTERVAL: usize = 16;
/// A Send that holds a buffer counts as several, so that an idle link keeps few buffers.
const BUFFER_WEIGHT: usize = 4;
const SPARE_BUFFERS: usize = 8;
/// How many short Sends one buffer holds.
const SHORT_SLOTS: usize = INLINE_SIZE / INLINE;
/// The identifier of a piece of a transfer. Any other work request has its serial, or zero if its
/// completion says nothing.
const PIECE: u64 = 1 << 62;

type Chain = SmallVec<[(ibv_send_wr, ibv_sge); 20]>;

pub enum Work {
    /// A Send that is short, or that waits for a buffer.
    Message(Heap),
    Buffered(Buffer),
    Write(Buffer, Segment),
    /// iWARP delivers a Read's data as a Write, which needs a registration that allows one.
    Read {
        _open: Option<Exposure>,
        into: Buffer,
        from: Segment,
    },
    /// A Write or a Read that is posted a piece at a time. Later work waits for it.
    Pieces(Box<Pieces>),
    /// The peer's device answers it by itself.
    Probe,
    Bind(bind_mw_t),
    Invalidate(u32),
}

// SAFETY: the pointers of a bind are to objects of libibverbs, which any thread may use.
unsafe impl Send for Work {}

struct Entry {
    work: Work,
    prompt: bool,
}

pub struct Sends {
    /// The first follows `finished`.
    entries: VecDeque<Entry>,
    /// How many of the entries the device has.
    posted: usize,
    finished: Serial,
    /// The weight of the work posted since the last that asked for a completion.
    unsignalled: usize,
    /// Entries are due, but wait for a slot or a buffer.
    backlogged: bool,
    /// While this is empty, a Send that will return a buffer has asked for a completion.
    spares: Vec<Buffer>,
    /// Short Sends are posted from here, in turn, because a driver may ignore the wish to inline
    /// them and read them later by their key.
    short: Buffer,
    /// The part of the first entry that is not posted, which the device has.
    piece: Option<Piece>,
    probe: Probe,
    capacity: Capacity,
    domain: Arc<Domain>,
}

impl Sends {
    pub fn new(domain: Arc<Domain>, capacity: Capacity) -> io::Result<Self> {
        // How far these grow depends on when completions come, and a call should not allocate.
        let mut spares = Vec::with_capacity(SPARE_BUFFERS);
        spares.push(domain.message_buffer()?);
        Ok(Self {
            entries: VecDeque::with_capacity(2 * SIGNAL_INTERVAL),
            posted: 0,
            finished: Serial(0),
            unsignalled: 0,
            backlogged: false,
            spares,
            short: domain.message_buffer()?,
            piece: None,
            probe: Probe::EmptyWrite,
            capacity,
            domain,
        })
    }

    /// With a word to read, a probe asks for each completion from now on, and takes a slot too.
    pub fn set_probe(&mut self, probe: Probe) {
        self.probe = probe;
        if self.confirms_by_reads() {
            self.capacity.sends = (self.capacity.sends / 2).max(1);
        }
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
        self.finished
    }

    pub fn last(&self) -> Serial {
        Serial(self.finished.0 + self.entries.len() as u64)
    }

    pub fn is_backlogged(&self) -> bool {
        self.backlogged
    }

    /// Whether a transfer can go no further, and no completion will change that.
    pub fn is_short_of_memory(&self) -> bool {
        self.piece.is_none()
            && matches!(self.entries.get(self.posted), Some(Entry { work: Work::Pieces(_), .. }))
    }

    pub fn is_crowded(&self) -> bool {
        self.posted >= SPARE_BUFFERS.min(self.capacity.sends / 2) || self.spares.is_empty()
    }

    pub fn push(&mut self, work: Work, prompt: bool) {
        // It may need the memory of the work before it, and the buffer that a later Send would take.
        if matches!(work, Work::Pieces(_)) {
            self.prompt_last();
            self.backlogged = true;
        }
        self.entries.push_back(Entry { work, prompt });
    }

    pub fn ends_with_pieces(&self) -> bool {
        matches!(self.entries.back(), Some(Entry { work: Work::Pieces(_), .. }))
    }

    pub fn push_probe(&mut self) {
        self.push(Work::Probe, true);
    }

    /// Asks for a completion of the last entry, unless it has been posted.
    pub fn prompt_last(&mut self) {
        if let Some(last) = self.entries.back_mut() {
            last.prompt = true;
        }
    }

    pub fn push_message(&mut self, pieces: &[&[u8]], prompt: bool) -> io::Result<()> {
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        assert!(len <= INLINE_SIZE);
        // Credits bound the Sends that can wait here, unless the peer calls on without receiving.
        let waiting = self.entries.range(self.posted..);
        if waiting.filter(|entry| matches!(entry.work, Work::Message(_))).count() > MAX_RECEIVES {
            let cause = "the RDMA peer takes no messages";
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, cause));
        }
        // The blocks of Writes are too large to leave until some later Send.
        let prompt = prompt
            || self
                .entries
                .back()
                .is_some_and(|last| matches!(last.work, Work::Write(..) | Work::Pieces(_)));
        if len > INLINE
            && !self.backlogged
            && let Some(buffered) = buffered(&mut self.spares, &self.domain, pieces, prompt)
        {
            self.entries.push_back(buffered);
            return Ok(());
        }
        let mut message = Heap::with_capacity(INLINE_SIZE)?;
        pieces.iter().try_for_each(|piece| message.extend(piece))?;
        self.push(Work::Message(message), prompt);
        Ok(())
    }

    /// Gives an entry the buffer that it waits for; false if there is none.
    fn ready(&mut self, index: usize) -> bool {
        match &self.entries[index] {
            Entry { work: Work::Message(message), .. } if message.len() <= INLINE => {
                index < SHORT_SLOTS
            }
            Entry { work: Work::Message(message), prompt } => {
                let entry = buffered(&mut self.spares, &self.domain, &[message], *prompt);
                entry.map(|entry| self.entries[index] = entry).is_some()
            }
            entry => !matches!(entry.work, Work::Pieces(_)),
        }
    }

    /// Posts all that fits, in one call.
    pub fn post(&mut self, pair: &QueuePair) -> io::Result<()> {
        let mut chain = Chain::new();
        while self.posted < self.entries.len().min(self.capacity.sends) && self.ready(self.posted) {
            let entry = &self.entries[self.posted];
            self.posted += 1;
            let serial = self.finished.0 + self.posted as u64;
            chain.push(self.describe(&entry.work, serial));
            self.unsignalled += match entry.work {
                Work::Buffered(_) => BUFFER_WEIGHT,
                _ => 1,
            };
            if entry.prompt || self.unsignalled >= SIGNAL_INTERVAL.min(self.capacity.sends / 2) {
                self.signal(&mut chain);
            }
        }
        if self.piece.is_none()
            && self.posted < self.capacity.sends
            && let Some(Entry { work: Work::Pieces(pieces), .. }) =
                self.entries.get_mut(self.posted)
            && let Some(piece) = pieces.next(&self.domain, &mut self.spares)
        {
            chain.push(self.describe(&piece.work, PIECE));
            self.signal(&mut chain);
            self.piece = Some(piece);
        }
        self.backlogged = self.posted < self.entries.len();
        let mut first = null_mut();
        for (request, element) in chain.iter_mut().rev() {
            if self.domain.device.iwarp && request.opcode != IBV_WR_RDMA_READ {
                self.adapt_to_iwarp(request, element);
            }
            (request.sg_list, request.next) = (element, first);
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        stats::POSTS.add(1);
        // SAFETY: the entries keep what the requests name until they finish or the pair is gone.
        let post = || unsafe { pair.post_send(first, self.domain.device.iwarp) };
        if self.domain.device.is_siw() { without_sigpipe(post) } else { post() }
    }

    fn adapt_to_iwarp(&self, request: &mut ibv_send_wr, element: &ibv_sge) {
        // Its completion stands for those of earlier Reads, so it must not pass them.
        if request.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0 {
            request.send_flags |= ibv_send_flags::IBV_SEND_FENCE.0;
        // Unless it is signalled, siw leaves the very pages with TCP, beyond the link's life.
        } else if self.domain.device.is_software && element.length as usize > INLINE {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            request.wr_id = 0;
        }
    }

    /// Has the last request of `chain` ask for a completion.
    #[inline]
    fn signal(&mut self, chain: &mut Chain) {
        if self.confirms_by_reads()
            && let Some((last, _)) =
                chain.last_mut().filter(|(last, _)| last.opcode != IBV_WR_RDMA_READ)
        {
            let id = std::mem::take(&mut last.wr_id);
            chain.push(self.describe(&Work::Probe, id));
        }
        let (last, _) = chain.last_mut().expect("it has just been added");
        last.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        self.unsignalled = 0;
    }

    /// The work request with this identifier has succeeded, and so have all before it.
    pub fn complete(&mut self, id: u64) {
        if id != PIECE {
            return self.release(id.saturating_sub(self.finished.0) as usize);
        }
        self.release(self.posted);
        if let Some(Entry { work: Work::Pieces(pieces), .. }) = self.entries.front_mut()
            && self.piece.take().is_some_and(|piece| pieces.complete(piece, &mut self.spares))
        {
            self.posted = 1;
            self.release(1);
        }
    }

    /// Releases what the first `count` entries held.
    #[inline]
    fn release(&mut self, count: usize) {
        for entry in self.entries.drain(..count) {
            if let Work::Buffered(buffer) = entry.work
                && self.spares.len() < SPARE_BUFFERS
            {
                self.spares.push(buffer);
            }
        }
        self.posted -= count;
        self.finished.0 += count as u64;
    }

    /// Releases everything, once the queue pair is gone.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.spares.clear();
        (self.posted, self.backlogged, self.piece) = (0, false, None);
    }

    /// The work request for `work`, and the element that it is to point to.
    #[inline]
    fn describe(&self, work: &Work, id: u64) -> (ibv_send_wr, ibv_sge) {
        // SAFETY: both structures are plain data.
        let (mut request, mut element): (ibv_send_wr, ibv_sge) = unsafe { zeroed() };
        let remote =
            |segment: &Segment| rdma_t { remote_addr: segment.offset, rkey: segment.handle };
        match work {
            Work::Message(message) => {
                stats::SENDS.add(1);
                let slot = id as usize % SHORT_SLOTS * INLINE;
                self.short.span.write(slot, &message[..]);
                (request.opcode, element) = (IBV_WR_SEND, self.short.element());
                (element.addr, element.length) = (element.addr + slot as u64, message.len() as u32);
                if message.len() <= self.capacity.inline {
                    request.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
                }
            }
            Work::Buffered(buffer) => {
                stats::SENDS.add(1);
                (request.opcode, element) = (IBV_WR_SEND, buffer.element());
            }
            Work::Write(from, to) => {
                stats::WRITES.add(1);
                (request.opcode, request.wr.rdma, element) =
                    (IBV_WR_RDMA_WRITE, remote(to), from.element());
            }
            Work::Read { into, from, .. } => {
                stats::READS.add(1);
                (request.opcode, request.wr.rdma, element) =
                    (IBV_WR_RDMA_READ, remote(from), into.element());
            }
            Work::Probe => {
                element = self.short.element();
                self.probe.describe(&mut request, &mut element);
            }
            Work::Pieces(_) => unreachable!("its pieces are posted"),
            Work::Bind(bind) => {
                (request.opcode, request.bind_mw_tso_union.bind_mw) = (IBV_WR_BIND_MW, *bind);
            }
            Work::Invalidate(key) => {
                request.opcode = IBV_WR_LOCAL_INV;
                request.imm_data_invalidated_rkey_union.invalidated_rkey = *key;
            }
        }
        // Some devices take an element of no length to mean 2 GiB.
        request.num_sge |= i32::from(element.length > 0);
        request.wr_id = id;
        (request, element)
    }
}

/// A Send of `pieces` from one of `spares`, if there is one.
fn buffered(
    spares: &mut Vec<Buffer>,
    domain: &Domain,
    pieces: &[&[u8]],
    prompt: bool,
) -> Option<Entry> {
    let mut buffer = spares.pop()?;
    if spares.is_empty() {
        spares.extend(domain.message_buffer());
    }
    buffer.span.set_len(0);
    for piece in pieces {
        let at = buffer.span.len();
        buffer.span.set_len(at + piece.len());
        buffer.span.write(at, piece);
    }
    Some(Entry { work: Work::Buffered(buffer), prompt: prompt || spares.is_empty() })
}

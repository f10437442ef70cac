//! A link's send queue: work requests in flight, and behind them those that wait for a slot.

use super::domain::{Buffer, Domain, Exposure};
use super::queue_pair::{Capacity, QueuePair};
use super::status;
use crate::fabric::{INLINE_SIZE, MAX_RECEIVES, Serial};
use crate::pool::Heap;
use crate::stats;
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

pub enum Work {
    /// A Send that is short enough to go inside its work request, or that waits for a buffer.
    Message(Heap),
    Buffered(Buffer),
    Write(Buffer, Segment),
    /// iWARP delivers a Read's data as a Write, which needs a registration that allows one.
    Read {
        _open: Option<Exposure>,
        into: Buffer,
        from: Segment,
    },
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
            capacity,
            domain,
        })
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

    pub fn is_crowded(&self) -> bool {
        self.posted >= SPARE_BUFFERS.min(self.capacity.sends / 2) || self.spares.is_empty()
    }

    pub fn push(&mut self, work: Work, prompt: bool) {
        self.entries.push_back(Entry { work, prompt });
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
        let prompt =
            prompt || self.entries.back().is_some_and(|last| matches!(last.work, Work::Write(..)));
        if len > self.capacity.inline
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
        let Entry { work: Work::Message(message), prompt } = &self.entries[index] else {
            return true;
        };
        if message.len() > self.capacity.inline {
            let entry = buffered(&mut self.spares, &self.domain, &[message], *prompt);
            let Some(entry) = entry else { return false };
            self.entries[index] = entry;
        }
        true
    }

    /// Posts all that fits, in one call.
    pub fn post(&mut self, pair: &QueuePair) -> io::Result<()> {
        let mut chain = SmallVec::<[(ibv_send_wr, ibv_sge); 20]>::new();
        while self.posted < self.entries.len().min(self.capacity.sends) && self.ready(self.posted) {
            let entry = &self.entries[self.posted];
            self.posted += 1;
            let (mut request, element) = describe(&entry.work);
            request.wr_id = self.finished.0 + self.posted as u64;
            self.unsignalled += match entry.work {
                Work::Buffered(_) => BUFFER_WEIGHT,
                _ => 1,
            };
            if entry.prompt || self.unsignalled >= SIGNAL_INTERVAL.min(self.capacity.sends / 2) {
                request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
                self.unsignalled = 0;
            }
            chain.push((request, element));
        }
        self.backlogged = self.posted < self.entries.len();
        let mut first = null_mut();
        for (request, element) in chain.iter_mut().rev() {
            (request.sg_list, request.next) = (element, first);
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        stats::POSTS.add(1);
        // SAFETY: the entries keep what the requests name until they finish or the pair is gone.
        let result = unsafe { ibv_post_send(pair.raw(), first, &mut null_mut()) };
        status("cannot post to the RDMA device", result)
    }

    /// Releases what was held by the work up to `serial`, which has succeeded.
    pub fn complete(&mut self, serial: Serial) {
        let count = serial.0.saturating_sub(self.finished.0) as usize;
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
        (self.posted, self.backlogged) = (0, false);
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

/// The work request for `work`, and the element that it is to point to.
#[inline]
fn describe(work: &Work) -> (ibv_send_wr, ibv_sge) {
    // SAFETY: both structures are plain data.
    let (mut request, mut element): (ibv_send_wr, ibv_sge) = unsafe { zeroed() };
    let remote = |segment: &Segment| rdma_t { remote_addr: segment.offset, rkey: segment.handle };
    match work {
        Work::Message(message) => {
            stats::SENDS.add(1);
            (request.opcode, request.send_flags) = (IBV_WR_SEND, ibv_send_flags::IBV_SEND_INLINE.0);
            (element.addr, element.length) = (message.start() as u64, message.len() as u32);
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
        Work::Bind(bind) => {
            (request.opcode, request.bind_mw_tso_union.bind_mw) = (IBV_WR_BIND_MW, *bind);
        }
        Work::Invalidate(key) => {
            request.opcode = IBV_WR_LOCAL_INV;
            request.imm_data_invalidated_rkey_union.invalidated_rkey = *key;
        }
    }
    // Some devices take an element of no length to mean 2 GiB.
    request.num_sge = (element.length > 0).into();
    (request, element)
}

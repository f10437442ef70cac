//! A simulated reliable connection, which does nothing until it is told to take a step.
//!
//! It keeps to the letter of [`Link`], and panics where a NIC would end the connection: at a Send
//! that finds no receive, or a transfer outside a lease.

use crate::config::Transport;
use crate::fabric::{Access, FIRST_RECEIVES, Lease, Link, Memory, Serial};
use crate::message::Message;
use crate::pool::{BlockOwner, Span};
use crate::sys::Mapping;
use crate::wire::rpcrdma::Segment;
use parking_lot::{Mutex, MutexGuard};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;
const SIGNAL_INTERVAL: u64 = 16;

thread_local!(static SPACE: [Arc<Mapping>; 2] =
    [(); 2].map(|()| Arc::new(Mapping::private(64 << 20).unwrap())));

#[derive(Default)]
pub struct Ledger {
    next: usize,
    pub in_use: usize,
    pub budget: usize,
    pub refusals: usize,
}

/// Spoils each block that comes back, and never reuses it, so a late access finds wrong bytes.
#[derive(Default)]
pub struct Blocks(pub Mutex<Ledger>);

impl BlockOwner for Blocks {
    fn take_back(&self, mapping: &Arc<Mapping>, block: Range<usize>) {
        self.0.lock().in_use -= block.len();
        spoil(&Span::shared(mapping.clone(), block, None));
    }
}

pub fn spoil(span: &Span) {
    span.write(0, &vec![0xdd; span.len()]);
}

#[derive(Clone)]
pub struct Pinned {
    side: usize,
    largest_chunk: usize,
    pub blocks: Arc<Blocks>,
}

impl Pinned {
    pub fn new(side: usize, largest_chunk: usize, budget: usize) -> Self {
        let blocks = Arc::new(Blocks(Mutex::new(Ledger { budget, ..Ledger::default() })));
        Self { side, largest_chunk, blocks }
    }
}

impl Memory for Pinned {
    fn stage(&self, len: usize) -> io::Result<Span> {
        let (mut ledger, capacity) = (self.blocks.0.lock(), len.next_multiple_of(4));
        if ledger.in_use + capacity > ledger.budget {
            ledger.refusals += 1;
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let block = ledger.next..ledger.next + capacity;
        (ledger.next, ledger.in_use) = (block.end, ledger.in_use + capacity);
        let mapping = SPACE.with(|space| space[self.side].clone());
        Ok(Span::shared(mapping, block, Some(self.blocks.clone())).with_len(len))
    }

    fn admit(&self, _: &Span) -> bool {
        true
    }

    fn admit_sink(&self, _: &Span) -> bool {
        true
    }

    fn largest_chunk(&self) -> usize {
        self.largest_chunk
    }
}

enum Work {
    Send(Vec<u8>),
    Write(Span, Segment),
    Read(Span, Segment),
}

#[derive(Default)]
pub struct End {
    /// What follows `finished`, each with whether it is prompt.
    queue: VecDeque<(Work, bool)>,
    /// How far the work has been posted, carried out, completed, and seen to be complete.
    posted: u64,
    executed: u64,
    completed: u64,
    finished: u64,
    receives: usize,
    arrived: VecDeque<Vec<u8>>,
    pub leases: BTreeMap<u32, (Span, Access)>,
    keys: u32,
    dead: bool,
    /// It died of the news that its peer had gone.
    reset: bool,
    /// Its descriptors are readable.
    pub woken: bool,
}

impl End {
    pub fn die(&mut self) {
        (self.dead, self.woken) = (true, true);
        self.queue.clear();
        self.leases.clear();
    }

    /// Whether it would wake now. One that would not is never polled, so a lost wake-up shows.
    pub fn wakes(&mut self) -> bool {
        std::mem::take(&mut self.woken) || !self.arrived.is_empty() || self.dead
    }

    fn leased(&self, segment: Segment, access: Access) -> Span {
        let (span, allowed) = self.leases.get(&segment.handle).expect("the lease is current");
        let range = segment.offset as usize..segment.offset as usize + segment.length as usize;
        assert!(*allowed == access && range.end <= span.len(), "a transfer exceeds its lease");
        span.slice(range)
    }

    fn push(&mut self, work: Work, prompt: bool) -> io::Result<Serial> {
        if self.dead {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let posts = !matches!(work, Work::Write(..));
        self.queue.push_back((work, prompt));
        let serial = self.finished + self.queue.len() as u64;
        if posts {
            self.posted = serial;
        }
        Ok(Serial(serial))
    }
}

pub struct Wire {
    pub ends: [End; 2],
    /// No packet passes, not even one that says that an end has gone.
    pub cut: bool,
    most_receives: usize,
    acknowledged: [u64; 2],
}

impl Wire {
    /// Carries out the next work request of `side`; false if there is none.
    pub fn execute(&mut self, side: usize) -> bool {
        let [this, peer] = self.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        if this.dead || this.executed == this.posted {
            return false;
        }
        if self.cut || peer.dead {
            this.die();
            return true;
        }
        match &this.queue[(this.executed - this.finished) as usize].0 {
            Work::Send(bytes) => {
                assert!(peer.arrived.len() < peer.receives, "a Send found no receive");
                peer.arrived.push_back(bytes.clone());
                peer.woken = true;
            }
            Work::Write(from, to) => peer.leased(*to, Access::Write).write(0, from.view()),
            Work::Read(into, from) => into.write(0, peer.leased(*from, Access::Read).view()),
        }
        this.executed += 1;
        true
    }

    /// Brings `side` its next acknowledgement, or the news that its peer has gone.
    pub fn acknowledge(&mut self, side: usize) -> bool {
        let (peer_dead, acknowledged) = (self.ends[1 - side].dead, &mut self.acknowledged[side]);
        let this = &mut self.ends[side];
        let awaited = *acknowledged < this.executed;
        if this.dead || !(awaited || peer_dead && !self.cut) {
            return false;
        }
        if self.cut || !awaited {
            this.reset = !self.cut;
            this.die();
            return true;
        }
        let prompt = this.queue[(*acknowledged - this.finished) as usize].1;
        *acknowledged += 1;
        if prompt || acknowledged.is_multiple_of(SIGNAL_INTERVAL) {
            (this.completed, this.woken) = (*acknowledged, true);
        }
        true
    }
}

pub type LinkOnWire = (Box<dyn Link>, Arc<Mutex<Wire>>);

pub struct Simulated {
    wire: Arc<Mutex<Wire>>,
    memory: Pinned,
}

pub fn connect(
    memory: &[Pinned; 2],
    most_receives: usize,
) -> (Arc<Mutex<Wire>>, [Box<dyn Link>; 2]) {
    let ends = [(); 2].map(|()| End { receives: FIRST_RECEIVES, ..End::default() });
    let wire = Arc::new(Mutex::new(Wire { ends, cut: false, most_receives, acknowledged: [0; 2] }));
    let links =
        memory.clone().map(|memory| Box::new(Simulated { wire: wire.clone(), memory }) as _);
    (wire, links)
}

impl Simulated {
    fn end(&self) -> parking_lot::MappedMutexGuard<'_, End> {
        MutexGuard::map(self.wire.lock(), |wire| &mut wire.ends[self.memory.side])
    }
}

impl Link for Simulated {
    fn transport(&self) -> Transport {
        Transport::Rdma
    }

    fn memory(&self) -> Arc<dyn Memory> {
        Arc::new(self.memory.clone())
    }

    fn ensure_receives(&mut self, wanted: usize) -> usize {
        let wanted = wanted.min(self.wire.lock().most_receives);
        let mut end = self.end();
        end.receives = end.receives.max(wanted);
        end.receives
    }

    fn receive(&mut self) -> io::Result<Option<Message>> {
        let end = &mut *self.end();
        end.queue.drain(..end.queue.len().min((end.completed - end.finished) as usize));
        end.finished = end.completed;
        match end.arrived.pop_front() {
            Some(bytes) => Message::copy_of(&bytes).map(Some),
            None if end.reset => Err(io::ErrorKind::ConnectionReset.into()),
            None if end.dead => Err(io::ErrorKind::ConnectionAborted.into()),
            None => Ok(None),
        }
    }

    fn send(&mut self, pieces: &[&[u8]], prompt: bool) -> io::Result<Serial> {
        let bytes = pieces.concat();
        assert!(bytes.len() <= super::INLINE, "a Send is longer than was agreed");
        self.end().push(Work::Send(bytes), prompt)
    }

    fn write(&mut self, from: Span, to: Segment) -> io::Result<()> {
        self.end().push(Work::Write(from, to), false).map(drop)
    }

    fn read(&mut self, transfers: &[(Span, Segment)]) -> io::Result<Serial> {
        let (mut end, mut serial) = (self.end(), Serial::default());
        for (index, (into, from)) in transfers.iter().enumerate() {
            serial = end.push(Work::Read(into.clone(), *from), index + 1 == transfers.len())?;
        }
        Ok(serial)
    }

    fn finished(&self) -> Serial {
        Serial(self.end().finished)
    }

    fn expose(&mut self, span: Span, access: Access) -> io::Result<Lease> {
        let mut end = self.end();
        if end.dead {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        end.keys += 1;
        let segment = Segment { handle: end.keys, length: span.len() as u32, offset: 0 };
        end.leases.insert(segment.handle, (span, access));
        Ok(Lease { segment })
    }

    fn revoke(&mut self, leases: Vec<Lease>) {
        let mut end = self.end();
        for Lease { segment } in leases {
            assert!(end.leases.remove(&segment.handle).is_some() || end.dead);
        }
    }

    fn descriptors(&self) -> [RawFd; 3] {
        [-1; 3]
    }

    fn arm(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn acknowledge(&mut self) -> bool {
        self.end().woken = false;
        false
    }

    fn abort(&mut self) {
        self.end().die();
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.abort();
    }
}

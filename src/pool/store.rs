//! The process's regions, and the blocks that wait for reuse.

use super::class::{LARGEST_SHARED, capacity_for};
use super::pins::{DomainId, Keys, Pin, Registrar};
use super::span::{Home, Span};
use crate::stats;
use crate::sys::{Mapping, inherited_mutex, physical_memory};
use once_cell::sync::Lazy;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The size of a region that is cut into small blocks.
const SLAB: usize = 32 << 10;
/// Unused regions beyond this many bytes go back to the kernel.
const IDLE_LIMIT: usize = 128 << 20;

struct Region {
    pins: Vec<Pin>,
    mapping: Arc<Mapping>,
    capacity: usize,
    blocks_out: usize,
    /// The peer whose bytes alone its one block holds, in this use and in the last.
    peer: Option<PeerId>,
    last_peer: Option<PeerId>,
}

struct Store {
    /// By start address.
    regions: BTreeMap<usize, Region>,
    /// The addresses of free blocks by capacity, the last freed at the end.
    free: BTreeMap<usize, Vec<usize>>,
    /// The size of the regions with no block out.
    idle: usize,
}

inherited_mutex! {
    fn store() -> Store = Store { regions: BTreeMap::new(), free: BTreeMap::new(), idle: 0 };
}

impl Store {
    fn grow(&mut self, capacity: usize) -> io::Result<()> {
        let len = if capacity <= LARGEST_SHARED { SLAB } else { capacity };
        if stats::POOL_BYTES.get() as usize + len > *MEMORY {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let mapping = Arc::new(Mapping::private(len)?);
        let start = mapping.start() as usize;
        self.free.entry(capacity).or_default().extend((start..start + len).step_by(capacity));
        let (pins, blocks_out, peer, last_peer) = Default::default();
        self.regions.insert(start, Region { pins, mapping, capacity, blocks_out, peer, last_peer });
        self.idle += len;
        stats::POOL_BYTES.add(len);
        Ok(())
    }

    fn take(&mut self, capacity: usize) -> Option<(Arc<Mapping>, usize)> {
        let address = self.free.get_mut(&capacity)?.pop()?;
        let (start, region) = self.regions.range_mut(..=address).next_back()?;
        if region.blocks_out == 0 {
            self.idle -= region.mapping.len();
        }
        region.blocks_out += 1;
        region.last_peer = region.peer.take();
        Some((region.mapping.clone(), address - start))
    }

    fn region(&mut self, mapping: &Mapping) -> Option<&mut Region> {
        self.regions.get_mut(&(mapping.start() as usize))
    }

    /// Unmaps the largest unused region that `wanted` accepts; false if there is none.
    fn evict(&mut self, wanted: impl Fn(&Region) -> bool) -> bool {
        let unused =
            self.regions.iter().filter(|(_, region)| region.blocks_out == 0 && wanted(region));
        let Some((&start, _)) = unused.max_by_key(|(_, region)| region.mapping.len()) else {
            return false;
        };
        let region = self.regions.remove(&start).expect("just found");
        let addresses = start..start + region.mapping.len();
        self.free.entry(region.capacity).or_default().retain(|block| !addresses.contains(block));
        self.idle -= addresses.len();
        stats::POOL_BYTES.subtract(addresses.len());
        true
    }
}

struct Pool;

impl Home for Pool {
    fn take_back(&self, mapping: &Arc<Mapping>, block: Range<usize>) {
        let mut store = store();
        store.free.entry(block.len()).or_default().push(mapping.start() as usize + block.start);
        let region = store.region(mapping).expect("a region outlives its blocks");
        region.blocks_out -= 1;
        if region.blocks_out == 0 {
            store.idle += mapping.len();
        }
        while store.idle > IDLE_LIMIT && store.evict(|_| true) {}
    }
}

static POOL: Lazy<Arc<dyn Home>> = Lazy::new(|| Arc::new(Pool));
/// The pool never grows past the machine's memory.
static MEMORY: Lazy<usize> = Lazy::new(physical_memory);

/// `len` bytes of private memory with unspecified contents; page-aligned if longer than 2 KiB.
pub fn allocate(len: usize) -> io::Result<Span> {
    let exhausted = || io::Error::from_raw_os_error(libc::ENOMEM);
    if len > *MEMORY {
        return Err(exhausted());
    }
    let capacity = capacity_for(len);
    let mut store = store();
    let (mapping, offset) = loop {
        if let Some(block) = store.take(capacity) {
            break block;
        }
        if store.grow(capacity).is_err() && !store.evict(|_| true) {
            return Err(exhausted());
        }
    };
    Ok(Span::private(mapping, offset..offset + capacity, POOL.clone()).with_len(len))
}

/// The keys of `span` in a domain, registering its region if this is its first use there.
pub fn register(span: &Span, registrar: &dyn Registrar) -> io::Result<Keys> {
    let mapping = span.mapping();
    let mut store = store();
    let region = store.region(mapping).ok_or_else(|| io::Error::other("not pool memory"))?;
    if let Some(pin) = region.pins.iter().find(|pin| pin.domain == registrar.id()) {
        return Ok(pin.keys);
    }
    store.regions.values_mut().for_each(|region| region.pins.retain(|pin| !pin.is_inherited()));
    let pin = loop {
        match Pin::new(registrar, mapping) {
            Err(error)
                if error.kind() == io::ErrorKind::OutOfMemory
                    && store.evict(|region| !region.pins.is_empty()) => {}
            pin => break pin?,
        }
    };
    let keys = pin.keys;
    store.region(mapping).expect("the span holds it").pins.push(pin);
    Ok(keys)
}

/// Names the peer of one link.
#[derive(Clone, Copy, PartialEq)]
pub struct PeerId(u64);

impl Default for PeerId {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Notes that `span` is about to be opened to `peer`. A peer can claim to have written what it has
/// not, so a block that is `for_writing` is cleared, unless it last served the same peer.
pub fn dedicate(span: &Span, peer: PeerId, for_writing: bool) {
    let mut store = store();
    let region = store.region(span.mapping()).filter(|region| region.capacity > LARGEST_SHARED);
    let known = region.is_some_and(|region| {
        let known = region.last_peer == Some(peer);
        region.peer = (known || for_writing).then_some(peer);
        known
    });
    drop(store);
    if for_writing && !known {
        span.clear_room();
    }
}

/// Ends every registration in a domain that is about to be destroyed.
pub fn forget_domain(domain: DomainId) {
    store().regions.values_mut().for_each(|region| region.pins.retain(|pin| pin.domain != domain));
}

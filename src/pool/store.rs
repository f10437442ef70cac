//! The process's regions, and the free blocks that no thread's [cache](super::cache) holds.

use super::cache;
use super::class::LARGEST_SHARED;
use super::pins::{DomainId, Keys, Pin, Registrar};
use super::regions::{REGIONS, Region};
use super::span::{FreeBlock, Span};
use crate::stats;
use crate::sys::{Mapping, Process, inherited_mutex, physical_memory};
use smallvec::SmallVec;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

/// The size of a region that is cut into small blocks.
pub(super) const SLAB: usize = 32 << 10;
/// Unused regions beyond this many bytes go back to the kernel.
const IDLE_LIMIT: usize = 128 << 20;

struct Usage {
    len: usize,
    capacity: usize,
    /// The last freed is at the end.
    free: SmallVec<[FreeBlock; 1]>,
    /// When that was, by the store's count.
    freed_at: u64,
    /// In use, or in a cache.
    blocks_out: usize,
    /// Whether unmapping it may make room for a registration.
    registered: bool,
}

/// Which unused regions may be unmapped.
#[derive(Clone, Copy, PartialEq)]
enum Evict {
    Any,
    Registered,
    Unregistered,
}

struct Store {
    /// By start address.
    regions: BTreeMap<usize, Usage>,
    /// The starts of those that have free blocks, by capacity and then by `freed_at`.
    with_room: BTreeMap<(usize, u64), usize>,
    frees: u64,
    /// The length and start of those with no block out: the unregistered, and the registered.
    unused: [BTreeSet<(usize, usize)>; 2],
    /// The sum of their lengths.
    idle: usize,
    /// The process that last registered anything.
    registrant: Option<Process>,
}

inherited_mutex! {
    fn store() -> Store = Store {
        regions: BTreeMap::new(),
        with_room: BTreeMap::new(),
        frees: 0,
        unused: [BTreeSet::new(), BTreeSet::new()],
        idle: 0,
        registrant: None,
    };
}

impl Store {
    fn grow(&mut self, capacity: usize) -> io::Result<()> {
        let len = if capacity <= LARGEST_SHARED { SLAB } else { capacity };
        if stats::POOL_BYTES.get() as usize + len > physical_memory() {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let mapping = Arc::new(Mapping::private(len)?);
        let (start, region) = (mapping.start().addr(), Region::new(&mapping, capacity));
        REGIONS.write(|regions| regions.pooled.insert(start, region));
        let (free, blocks_out) = (SmallVec::new(), len / capacity);
        let usage = Usage { len, capacity, free, freed_at: 0, blocks_out, registered: false };
        self.regions.insert(start, usage);
        let block =
            |at| FreeBlock { mapping: mapping.clone(), range: at..at + capacity, peer: None };
        self.put((0..=len - capacity).step_by(capacity).map(block));
        stats::POOL_BYTES.add(len);
        Ok(())
    }

    fn usage(&mut self, mapping: &Mapping) -> &mut Usage {
        self.regions.get_mut(&mapping.start().addr()).expect("a region outlives its blocks")
    }

    fn take(&mut self, capacity: usize) -> Option<FreeBlock> {
        let (&key, &start) = self.with_room.range((capacity, 0)..(capacity + 1, 0)).next_back()?;
        let usage = self.regions.get_mut(&start).expect("a region outlives its blocks");
        if usage.free.len() == 1 {
            self.with_room.remove(&key);
        }
        usage.blocks_out += 1;
        if usage.blocks_out == 1 {
            self.unused[usage.registered as usize].remove(&(usage.len, start));
            self.idle -= usage.len;
        }
        usage.free.pop()
    }

    fn put(&mut self, blocks: impl IntoIterator<Item = FreeBlock>) {
        for block in blocks {
            let start = block.mapping.start().addr();
            let usage = self.regions.get_mut(&start).expect("a region outlives its blocks");
            self.with_room.remove(&(usage.capacity, usage.freed_at));
            self.frees += 1;
            self.with_room.insert((usage.capacity, self.frees), start);
            usage.free.push(block);
            (usage.freed_at, usage.blocks_out) = (self.frees, usage.blocks_out - 1);
            if usage.blocks_out == 0 {
                self.unused[usage.registered as usize].insert((usage.len, start));
                self.idle += usage.len;
            }
        }
    }

    fn trim(&mut self) {
        while self.idle > IDLE_LIMIT.min(crate::budget::most_spare()) && self.evict(Evict::Any) {}
    }

    /// Unmaps the largest unused region of a kind; false if there is none.
    fn evict(&mut self, kind: Evict) -> bool {
        let sets = self.unused.iter_mut().zip([Evict::Unregistered, Evict::Registered]);
        let sets = sets.filter(|(_, its)| kind == Evict::Any || kind == *its).map(|(set, _)| set);
        let largest = sets.max_by_key(|set| set.last().copied()).and_then(BTreeSet::pop_last);
        let Some((len, start)) = largest else { return false };
        let usage = self.regions.remove(&start).expect("it is listed as unused");
        drop(REGIONS.write(|regions| regions.pooled.remove(&start)));
        self.with_room.remove(&(usage.capacity, usage.freed_at));
        self.idle -= len;
        stats::POOL_BYTES.subtract(len);
        true
    }

    /// Like `evict`, but takes the threads' cached blocks back sooner than fail.
    fn make_room(&mut self, kind: Evict) -> bool {
        self.evict(kind) || {
            self.put(cache::drain_all());
            let evicted = self.evict(kind);
            self.trim();
            evicted
        }
    }
}

pub(super) fn take(capacity: usize) -> io::Result<FreeBlock> {
    let exhausted = || io::Error::from_raw_os_error(libc::ENOMEM);
    let mut store = store();
    loop {
        if let Some(block) = store.take(capacity) {
            return Ok(block);
        }
        if capacity > physical_memory() {
            return Err(exhausted());
        }
        if store.grow(capacity).is_err() && !store.make_room(Evict::Any) {
            // A cache may have given back a block of a slab that is still in use.
            return store.take(capacity).ok_or_else(exhausted);
        }
    }
}

pub(super) fn put(blocks: impl IntoIterator<Item = FreeBlock>) {
    let mut store = store();
    store.put(blocks);
    store.trim();
}

/// Unmaps the unused regions that cost nothing but a mapping to make again.
pub fn release_unused() {
    let mut store = store();
    while store.make_room(Evict::Unregistered) {}
}

/// The keys of `span` in a domain, registering its region if this is its first use there.
pub fn register(span: &Span, registrar: &dyn Registrar) -> io::Result<Keys> {
    if span.is_programs() {
        return super::program::keys(span, registrar);
    }
    let (mapping, domain) = (span.mapping(), registrar.id());
    let start = mapping.start().addr();
    let known = || {
        let keys = REGIONS.read(|regions| Some(regions.pooled.get(&start)?.keys(domain)));
        keys.ok_or_else(|| io::Error::other("not pool memory"))
    };
    if let Some(keys) = known()? {
        return Ok(keys);
    }
    let process = Process::current();
    let mut store = store();
    // Another thread may have a block of the same region.
    if let Some(keys) = known()? {
        return Ok(keys);
    }
    if store.registrant.replace(process).is_some_and(|last| last != process) {
        drop(REGIONS.write(|regions| regions.remove_pins(Pin::is_inherited)));
    }
    let pin = loop {
        match Pin::new(registrar, mapping) {
            Err(error)
                if error.kind() == io::ErrorKind::OutOfMemory
                    && store.make_room(Evict::Registered) => {}
            pin => break pin?,
        }
    };
    let keys = pin.keys;
    store.usage(mapping).registered = true;
    REGIONS.write(|regions| regions.pooled.get_mut(&start).expect("it is in use").pins.push(pin));
    Ok(keys)
}

/// Repeats an attempt that finds no locked memory, while there are unused registrations to end.
pub fn with_room<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match attempt() {
            Err(error)
                if error.kind() == io::ErrorKind::OutOfMemory
                    && store().make_room(Evict::Registered) => {}
            result => return result,
        }
    }
}

/// Ends every registration in a domain that is about to be destroyed.
pub fn forget_domain(domain: DomainId) {
    // An eviction that has taken one of them out of the table must finish first.
    let _store = store();
    drop(REGIONS.write(|regions| regions.remove_pins(|pin| pin.domain == domain)));
}

#[cfg(test)]
pub(super) fn while_locked<T>(action: impl FnOnce() -> T) -> T {
    let _store = store();
    action()
}

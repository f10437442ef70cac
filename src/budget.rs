//! The process's one budget for the memory that peers can make it hold.
//!
//! Whoever keeps bytes for a peer asks whether there is room, and then holds a [`Charge`] for as long
//! as the bytes. Messages that could be a Send are not counted, so the usual call never comes here.

use crate::config::config;
use crate::stats::{BUDGET_BYTES, HELD_BYTES};
use crate::sys::limits;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// The default has this much, and the second for each worker up to the third.
const DEFAULT: [usize; 3] = [48 << 20, 8 << 20, 512 << 20];
/// It takes no more than one part in so many of the process's limits.
const PART_OF_LIMITS: usize = 4;

static WORKERS: AtomicUsize = AtomicUsize::new(0);
/// The memory limits of the control group and of `ulimit -v`, as last read.
static CGROUP: AtomicUsize = AtomicUsize::new(usize::MAX);
static ADDRESS_SPACE: AtomicUsize = AtomicUsize::new(usize::MAX);
static LIMIT: AtomicUsize = AtomicUsize::new(0);
/// The part of what is held that is shared memory.
static MAPPED: AtomicUsize = AtomicUsize::new(0);
static IS_OVERDRAWN: AtomicBool = AtomicBool::new(false);

/// How soon memory will be free again. Each kind leaves room for those after it.
#[derive(Clone, Copy, PartialEq)]
pub enum Term {
    /// When a peer pleases, as with half a call or an unread reply.
    Lasting,
    /// When a handler has had it, or a peer does what it has done before.
    Brief,
}

/// What the setting or the process's limits allow, if there are any.
fn ceiling() -> Option<usize> {
    let lowest = CGROUP.load(Relaxed).min(ADDRESS_SPACE.load(Relaxed));
    config().memory.or((lowest != usize::MAX).then_some(lowest / PART_OF_LIMITS))
}

#[cold]
fn update() -> usize {
    let default = (DEFAULT[0] + WORKERS.load(Relaxed) * DEFAULT[1]).min(DEFAULT[2]);
    let new = config().memory.unwrap_or(default.min(ceiling().unwrap_or(usize::MAX))).max(1);
    BUDGET_BYTES.add(new.wrapping_sub(LIMIT.swap(new, Relaxed)));
    new
}

pub fn limit() -> usize {
    match LIMIT.load(Relaxed) {
        // Unit tests share the process, and must not depend on each other.
        _ if cfg!(any(test, fuzzing)) => usize::MAX / 16,
        0 => update(),
        known => known,
    }
}

/// For a server, which has so many `workers`. Reads several files.
pub fn read_limits(workers: usize) {
    if config().memory.is_none() {
        ADDRESS_SPACE.store(limits::address_space(), Relaxed);
        if let Some(limit) = limits::cgroup_memory() {
            CGROUP.store(limit, Relaxed);
        }
    }
    WORKERS.store(workers, Relaxed);
    update();
}

pub fn set_workers(workers: usize) {
    WORKERS.store(workers, Relaxed);
    if LIMIT.load(Relaxed) != 0 {
        update();
    }
}

/// The most that is kept unused, or copied for one reply, where nothing else bounds that.
pub fn most_spare() -> usize {
    ceiling().map_or(usize::MAX, |ceiling| ceiling / 2)
}

/// The most for the rings of shared memory, which are a link's whatever it sends.
pub fn most_for_rings() -> usize {
    CGROUP.load(Relaxed) / PART_OF_LIMITS
}

fn held() -> usize {
    HELD_BYTES.get() as usize
}

pub fn has_room(len: usize, term: Term) -> bool {
    #[cfg(test)]
    if len > tests::LARGEST.get() {
        return false;
    }
    let (all, limit) = (held() + len, limit());
    all <= limit
        && (term == Term::Brief || all.saturating_sub(MAPPED.load(Relaxed)) <= limit / 8 * 3)
}

/// The most that one call is given before its handler starts.
pub fn share(term: Term) -> usize {
    limit() / 4 * if term == Term::Brief { 3 } else { 1 }
}

/// Whether nothing more is to be kept that can wait in a peer.
#[inline]
pub fn is_short() -> bool {
    (cfg!(test) || held() > 0) && !has_room(limit() / 16, Term::Lasting)
}

/// Bytes that count against the budget until this is dropped.
#[derive(Default)]
pub struct Charge(usize);

/// The bit of a charge that makes it the one overdraft.
const OVERDRAFT: usize = 1 << (usize::BITS - 1);

impl Charge {
    pub const NONE: Self = Self(0);

    pub fn new(len: usize, term: Term) -> Option<Self> {
        has_room(len, term).then(|| Self::regardless(len))
    }

    /// For memory that is in use already.
    pub fn regardless(len: usize) -> Self {
        let mut charge = Self::NONE;
        charge.set(len);
        charge
    }

    /// For a call that can be neither left in its sender nor decoded as it arrives. One at a time may
    /// go past the budget, so that they all get their turn.
    pub fn or_overdraft(len: usize) -> Option<Self> {
        Self::new(len, Term::Brief).or_else(|| {
            let mut charge = (!IS_OVERDRAWN.swap(true, Relaxed)).then(|| Self::regardless(len))?;
            charge.0 |= OVERDRAFT;
            Some(charge)
        })
    }

    #[inline(always)]
    pub fn is_none(&self) -> bool {
        self.0 == 0
    }

    pub fn len(&self) -> usize {
        self.0 & !OVERDRAFT
    }

    /// The memory that it stands for has grown or shrunk.
    #[inline]
    pub fn set(&mut self, len: usize) {
        if len != self.len() {
            HELD_BYTES.add(len.wrapping_sub(self.len()));
            self.0 = self.0 & OVERDRAFT | len;
        }
    }

    pub fn add(&mut self, mut other: Self) {
        let other = std::mem::take(&mut other.0);
        self.0 = (self.len() + (other & !OVERDRAFT)) | (self.0 | other) & OVERDRAFT;
    }

    #[cold]
    fn release(&mut self) {
        self.set(0);
        if self.0 & OVERDRAFT != 0 {
            IS_OVERDRAWN.store(false, Relaxed);
        }
    }
}

impl Drop for Charge {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.is_none() {
            self.release();
        }
    }
}

/// The pages of one link's shared memory that a server has touched. They stay for the link's next calls.
#[derive(Default)]
pub struct MappedCharge(Charge);

impl MappedCharge {
    /// All links share half of the budget, but one may have more while the others need little.
    pub fn has_room(&self, len: usize, term: Term) -> bool {
        let (all, own, limit) = (MAPPED.load(Relaxed) + len, self.0.len() + len, limit());
        len == 0
            || has_room(len, Term::Brief)
                && (term == Term::Brief
                    || all <= limit / 2
                    || all.saturating_sub(own) <= limit / 8 && own <= share(Term::Brief))
    }

    pub fn set(&mut self, len: usize) {
        MAPPED.fetch_add(len.wrapping_sub(self.0.len()), Relaxed);
        self.0.set(len);
    }
}

impl Drop for MappedCharge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use std::cell::Cell;

    thread_local! {
        /// This thread finds no room for more.
        pub static LARGEST: Cell<usize> = const { Cell::new(usize::MAX) };
    }

    #[test]
    fn a_sum_of_charges_keeps_the_overdraft_and_gives_it_back() {
        crate::fabric::tests::in_child(|| {
            IS_OVERDRAWN.store(false, Relaxed);
            LARGEST.set(10);
            let before = held();
            let mut sum = Charge::or_overdraft(10).unwrap();
            sum.add(Charge::or_overdraft(11).unwrap());
            assert!(Charge::or_overdraft(11).is_none() && Charge::or_overdraft(10).is_some());
            assert_eq!((sum.len(), held() - before), (21, 21));
            drop(sum);
            assert!(held() == before && Charge::or_overdraft(11).is_some());
        });
    }
}

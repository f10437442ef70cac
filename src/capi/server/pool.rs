//! The handles of single calls, and what is kept for those that have had no reply.

use super::Xprt;
use super::arena::{self, Place};
use super::handle::{Closed, Handle, Parts};
use super::places::{self, Places};
use super::slot::CallStatus;
use crate::sys::{inherited_mutex, thread_state};
use rustc_hash::FxHashMap;
use std::cell::Cell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

/// The address of a destroyed transport is kept from this many later transports.
const OWN_QUARANTINE: usize = 256;
/// A thread keeps this many unanswered calls, and this many bytes of their unread arguments. A
/// one-way call cannot be told from a deferred one, so the procedure that has most gives way.
const MAX_UNANSWERED: usize = 8192;
const MAX_ARGUMENTS: usize = 16 << 20;
/// The fewest calls that are deferred between two sweeps.
const SWEEP_INTERVAL: usize = 256;

/// The oldest give way before the memory budget would refuse the newest.
fn most_arguments() -> usize {
    MAX_ARGUMENTS.min(crate::budget::limit() / 3)
}

struct Unanswered {
    handle: Handle,
    procedure: [u32; 3],
    /// The memory of its arguments, as last seen.
    bytes: usize,
    /// It had its reply at the last sweep. The program may have gone on reading the structure.
    answered: bool,
}

#[derive(Default)]
pub struct HandlePool {
    unused: Vec<Place>,
    /// Those of destroyed transports.
    quarantine: VecDeque<Place>,
    #[expect(clippy::vec_box, reason = "each moves into a handle and back for every call")]
    parts: Vec<Box<Parts>>,
    /// Oldest first.
    unanswered: Vec<Unanswered>,
    bytes: usize,
    next_sweep: usize,
}

inherited_mutex! {
    /// That of the transports' own handles.
    fn shared() -> Option<HandlePool> = None;
}

inherited_mutex! {
    /// Those of threads that have ended. Their calls may still be answered.
    fn left() -> Vec<HandlePool> = Vec::new();
}

thread_state! {
    /// Empty while it is in use.
    static HANDLE_POOL: Cell<Option<ManuallyDrop<Box<HandlePool>>>>;
}

/// Has `action`, which must not call the program, use this thread's pool.
#[inline(always)]
pub fn with_local<T>(action: impl FnOnce(&mut HandlePool) -> T) -> T {
    let own = &*HANDLE_POOL;
    let Some(mut pool) = own.take() else { return with_another(action) };
    let result = action(&mut pool);
    if let Some(nested) = own.replace(Some(pool)) {
        leave(nested);
    }
    result
}

#[cold]
fn with_another<T>(action: impl FnOnce(&mut HandlePool) -> T) -> T {
    struct Destructor;
    impl Drop for Destructor {
        fn drop(&mut self) {
            if let Some(pool) = HANDLE_POOL.take() {
                leave(pool);
            }
        }
    }
    thread_local! {
        static DESTRUCTOR: Destructor = const { Destructor };
    }
    let mut pool = ManuallyDrop::new(Box::new(left().pop().unwrap_or_default()));
    let result = action(&mut pool);
    let unwanted = if DESTRUCTOR.try_with(|_| ()).is_ok() {
        HANDLE_POOL.replace(Some(pool))
    } else {
        Some(pool)
    };
    if let Some(pool) = unwanted {
        leave(pool);
    }
    result
}

#[cold]
fn leave(pool: ManuallyDrop<Box<HandlePool>>) {
    left().push(*ManuallyDrop::into_inner(pool));
}

inherited_mutex! {
    /// That of the handles which one thread defers, and any may release.
    fn deferred() -> Option<HandlePool> = None;
}

pub fn take_deferred(places: &Places) -> (Place, Box<Parts>) {
    let place = places.reuse();
    deferred().get_or_insert_default().take(place)
}

pub fn release_deferred(handle: Handle) {
    let closed = handle.close();
    if let Some(endpoint) = &closed.endpoint {
        endpoint.count_deferred(-1);
    }
    let parts = retire(closed);
    deferred().get_or_insert_default().parts.push(parts);
}

pub fn take_own() -> (Place, Box<Parts>) {
    let mut pool = shared();
    let pool = pool.get_or_insert_default();
    let place = (pool.quarantine.len() > OWN_QUARANTINE).then(|| pool.quarantine.pop_front());
    pool.take(place.flatten())
}

/// For a transport's [ring](super::ring).
pub fn take_parts() -> Box<Parts> {
    shared().get_or_insert_default().parts.pop().unwrap_or_else(Parts::new)
}

pub fn release_parts(parts: Box<Parts>) {
    shared().get_or_insert_default().parts.push(parts);
}

pub fn release_own(handle: Handle) {
    let Closed { place, parts, is_owed, .. } = handle.close();
    let mut pool = shared();
    let pool = pool.get_or_insert_default();
    pool.parts.push(parts);
    match is_owed {
        // SAFETY: the handle has been closed.
        true => unsafe { arena::retire(place) },
        false => pool.quarantine.push_back(place),
    }
}

/// For the closed handle of a single call. Its address stays with its transport, unless the program may
/// yet reply there.
#[inline(always)]
fn retire(Closed { place, parts, is_owed, endpoint }: Closed) -> Box<Parts> {
    match endpoint.as_deref().and_then(Xprt::of) {
        Some(xprt) if !is_owed => xprt.places.keep(place),
        // SAFETY: the handle has been closed.
        _ => unsafe { places::retire(place) },
    }
    parts
}

impl HandlePool {
    /// With a new address, unless there is one to be `reused`.
    #[inline(always)]
    pub fn take(&mut self, reused: Option<Place>) -> (Place, Box<Parts>) {
        if reused.is_none() && self.unused.is_empty() {
            self.unused.extend(arena::take().rev());
        }
        let place = reused.or_else(|| self.unused.pop()).expect("there is one");
        (place, self.parts.pop().unwrap_or_else(Parts::new))
    }

    #[inline(always)]
    pub fn release(&mut self, handle: Handle) {
        self.parts.push(retire(handle.close()));
    }

    /// Keeps the handle of a call of `len` bytes, whose handler has returned without a reply.
    #[inline(never)]
    pub fn defer(&mut self, handle: Handle, len: usize) {
        let procedure = handle.slot().procedure();
        let has_arguments =
            handle.slot().status() == CallStatus::Unanswered { has_arguments: true };
        let bytes = if has_arguments { len } else { 0 };
        if self.unanswered.len() >= self.next_sweep
            || bytes > 0 && self.bytes + bytes > most_arguments()
        {
            self.sweep(MAX_UNANSWERED, bytes);
        }
        self.bytes += bytes;
        self.unanswered.push(Unanswered { handle, procedure, bytes, answered: false });
    }

    /// Releases what has been answered, keeps `limit` calls that have not, and makes room for one
    /// with `bytes` of arguments.
    fn sweep(&mut self, limit: usize, bytes: usize) {
        let (mut calls, mut memory) = (Shares::default(), Shares::default());
        let is_done = |call: &mut Unanswered| {
            let status = call.handle.slot().status();
            if status != (CallStatus::Unanswered { has_arguments: true }) {
                call.bytes = 0;
            }
            if let CallStatus::Unanswered { .. } = status {
                calls.add(call.procedure, 1);
                memory.add(call.procedure, call.bytes);
            }
            let answered = status == CallStatus::Answered;
            std::mem::replace(&mut call.answered, answered) && answered
                || status == CallStatus::Orphaned
        };
        let mut done: Vec<_> = self.unanswered.extract_if(.., is_done).collect();
        calls.keep_excess(limit);
        // Below the limit, so that the next sweep is not due at once.
        memory.keep_excess((most_arguments() / 8 * 7).saturating_sub(bytes));
        done.extend(self.unanswered.extract_if(.., |call| {
            if call.bytes > 0 && memory.take(call.procedure, call.bytes) {
                call.handle.slot().drop_arguments();
                call.bytes = 0;
            }
            calls.has(call.procedure)
                && call.handle.slot().revoke()
                && calls.take(call.procedure, 1)
        }));
        done.into_iter().for_each(|call| self.release(call.handle));
        self.bytes = self.unanswered.iter().map(|call| call.bytes).sum();
        self.next_sweep = self.unanswered.len() + SWEEP_INTERVAL.max(self.unanswered.len() / 8);
    }
}

/// How much of something each procedure has.
#[derive(Default)]
struct Shares(FxHashMap<[u32; 3], usize>);

impl Shares {
    fn add(&mut self, procedure: [u32; 3], amount: usize) {
        *self.0.entry(procedure).or_default() += amount;
    }

    /// Leaves what each must give up for the sum to be `limit`: those that have most are cut to
    /// one level.
    fn keep_excess(&mut self, mut limit: usize) {
        let mut shares: Vec<_> = self.0.values_mut().collect();
        shares.sort_unstable();
        for (left, share) in (1..=shares.len()).rev().zip(shares) {
            let kept = (*share).min(limit.div_ceil(left));
            (*share, limit) = (*share - kept, limit - kept);
        }
    }

    fn has(&self, procedure: [u32; 3]) -> bool {
        self.0.get(&procedure).is_some_and(|share| *share > 0)
    }

    /// False if it had none left.
    fn take(&mut self, procedure: [u32; 3], amount: usize) -> bool {
        let had = self.has(procedure);
        self.0.entry(procedure).and_modify(|share| *share = share.saturating_sub(amount));
        had
    }
}

#[cfg(test)]
mod tests {
    use super::Shares;

    #[test]
    fn only_the_largest_shares_are_cut() {
        let mut shares = Shares::default();
        for (number, amount) in [(1, 1), (2, 500), (3, 40), (4, 9)] {
            shares.add([0, 0, number], amount);
        }
        shares.keep_excess(70);
        assert_eq!([1, 2, 3, 4].map(|number| shares.0[&[0, 0, number]]), [0, 470, 10, 0]);
    }
}

#[cfg(test)]
mod deferral_tests;

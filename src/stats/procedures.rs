//! Calls, errors, bytes and times for each procedure.

use super::layout::{self, header, procedure::*};
use super::page::{self, StatsPage};
use crate::config::config;
use crate::sys::{Time, cold_path, inherited_mutex, shard, thread_state};
use crate::wire::rpc::Procedure;
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

/// Reading the clock would slow calls that come closer together than this,
const FREQUENT: Duration = Duration::from_micros(20);
/// so one in this many is timed, and stands for the others.
const SAMPLE_EVERY: u64 = 61;

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Role {
    Client = CLIENT as u32,
    Server = SERVER as u32,
}

type Entry = &'static [AtomicU64; LEN];
/// The page's address, which a fork changes, the role with the procedure, and the program with the version.
type Key = [u64; 3];

inherited_mutex! {
    /// By key and shard, so that a new thread takes over the entries of one that has ended.
    fn entries() -> BTreeMap<(Key, usize), usize> = BTreeMap::new();
}

/// The entry that a thread has used last, unless other threads write to that too.
#[derive(Clone, Copy)]
struct Last {
    key: [u64; 2],
    /// With the page's word that tells of a trace.
    found: Option<(Entry, &'static AtomicU64)>,
}

thread_state! {
    static LAST_PROCEDURE: Cell<Last>;
}

/// For a child, whose page is not its parent's.
pub(super) fn forget_last() {
    LAST_PROCEDURE.set(Last { key: [0; 2], found: None });
}

thread_local! {
    static KNOWN: RefCell<FxHashMap<Key, Entry>> = RefCell::default();
}

#[inline(never)]
fn find(role_and_number: u64, service: u64) -> Option<Meter> {
    let page = page::get().filter(|_| config().stats)?;
    let key = [page.as_ptr().addr() as u64, role_and_number, service];
    let known = |known: &RefCell<FxHashMap<Key, Entry>>| {
        let mut known = known.try_borrow_mut().ok()?;
        if known.len() > layout::PROCEDURES {
            known.clear();
        }
        Some(*known.entry(key).or_insert_with(|| claim(page, key)))
    };
    let entry = KNOWN.try_with(known).ok()??;
    let is_common = entry[ROLE].load(Relaxed) == OTHER || shard::own().is_none();
    let trace = &page[header::TRACE_UNTIL];
    if !is_common {
        LAST_PROCEDURE.set(Last { key: [role_and_number, service], found: Some((entry, trace)) });
    }
    let is_traced = trace.load(Relaxed) != 0;
    Some(Meter { entry, rare: (is_common as u64 * IS_COMMON) | (is_traced as u64 * IS_TRACED) })
}

#[cold]
fn claim(page: &'static StatsPage, key: Key) -> Entry {
    shard::current();
    let (shard, mut entries) = (shard::own().unwrap_or(shard::COMMON), entries());
    if entries.first_key_value().is_some_and(|(([address, ..], _), _)| *address != key[0]) {
        entries.clear();
    }
    let (next, last) = (entries.len(), layout::PROCEDURES - 1);
    let index = entries.get(&(key, shard)).copied().unwrap_or(next);
    let entry = page[layout::procedure_start(index)..].first_chunk().expect("it is in the page");
    if index == last {
        entry[ROLE].store(OTHER, Relaxed);
    } else if entries.insert((key, shard), index).is_none() {
        entry[KEY.start].store(key[2], Relaxed);
        entry[KEY.start + 1].store(key[1] as u32 as u64, Relaxed);
        entry[ROLE].store(key[1] >> 32, Release);
    }
    page[header::PROCEDURES_USED].fetch_max(index as u64 + 1, Relaxed);
    entry
}

/// What is known of one call. Most of its work is left until a message has been sent.
///
/// It counts in an entry of the thread that started it. Any other must [take it over](Self::take_over).
#[derive(Clone, Copy)]
pub struct Meter {
    entry: Entry,
    /// Zero for most calls.
    rare: u64,
}

/// No call counts in it.
static UNUSED: [AtomicU64; LEN] = [const { AtomicU64::new(0) }; LEN];

/// The low bits of [`Meter::rare`]. Above them are, for a call that is timed, how many calls it stands
/// for, and then the low bits of the time when its present stage began.
const IS_COMMON: u64 = 1;
const IS_TRACED: u64 = 2;
const IS_OFF: u64 = 4;
const WEIGHT_SHIFT: u32 = 3;
const TIME_SHIFT: u32 = 9;
const _: () = assert!(SAMPLE_EVERY < 1 << (TIME_SHIFT - WEIGHT_SHIFT));

#[inline(always)]
fn key_of(role: Role, Procedure { program, version, number }: Procedure) -> [u64; 2] {
    let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    [pair(role as u32, number), pair(program, version)]
}

fn nanoseconds(time: Time) -> u64 {
    (time - Time::ZERO).as_nanos() as u64
}

impl Default for Meter {
    fn default() -> Self {
        Self::OFF
    }
}

impl Meter {
    /// It counts nothing.
    pub const OFF: Self = Self { entry: &UNUSED, rare: IS_OFF };

    /// It is off until the process has a page.
    #[inline(always)]
    pub fn start(role: Role, procedure: Procedure) -> Self {
        let [role_and_number, service] = key_of(role, procedure);
        Self::start_if_plain(role, procedure)
            .unwrap_or_else(|| Self::start_anew(role_and_number, service))
    }

    /// The same, if the thread's last call was of that procedure and this one is [plain](Self::is_plain).
    #[inline(always)]
    pub fn start_if_plain(role: Role, procedure: Procedure) -> Option<Self> {
        let [role_and_number, service] = key_of(role, procedure);
        Self::last(role_and_number, service).filter(|meter| !meter.is_due())
    }

    #[inline(never)]
    fn start_anew(role_and_number: u64, service: u64) -> Self {
        match Self::of(role_and_number, service) {
            Some(meter) if meter.is_due() => meter.sample(),
            meter => meter.unwrap_or(Self::OFF),
        }
    }

    #[inline(always)]
    fn is_due(self) -> bool {
        self.entry[CALLS].load(Relaxed) >= self.entry[NEXT_SAMPLE].load(Relaxed)
    }

    #[inline(always)]
    fn last(role_and_number: u64, service: u64) -> Option<Self> {
        let Last { key, found } = LAST_PROCEDURE.get();
        let (entry, trace) = found.filter(|_| key[0] == role_and_number && key[1] == service)?;
        (trace.load(Relaxed) == 0).then_some(Self { entry, rare: 0 })
    }

    #[inline(always)]
    fn of(role_and_number: u64, service: u64) -> Option<Self> {
        Self::last(role_and_number, service).or_else(|| find(role_and_number, service))
    }

    /// The same, for the calling thread to go on with.
    #[inline(always)]
    pub fn take_over(self) -> Self {
        match LAST_PROCEDURE.get().found {
            Some((entry, _)) if std::ptr::eq(entry, self.entry) => self,
            _ => self.move_to_own_entry(),
        }
    }

    #[inline(never)]
    fn move_to_own_entry(self) -> Self {
        if self.rare & (IS_COMMON | IS_OFF) != 0 {
            return self;
        }
        let word = |index: usize| self.entry[index].load(Relaxed);
        // A child has its parent's entries as zeros.
        let role = Some(word(ROLE)).filter(|&role| role != 0);
        let own = role.and_then(|role| Self::of(role << 32 | word(KEY.start + 1), word(KEY.start)));
        own.map_or(Self::OFF, |own| Self { rare: self.rare | own.rare & IS_COMMON, ..own })
    }

    #[cold]
    fn sample(self) -> Self {
        let Self { entry, rare } = self;
        let (now, calls) = (nanoseconds(Time::now()), entry[CALLS].load(Relaxed) + 1);
        let weight =
            calls.saturating_sub(entry[LAST_SAMPLE].swap(calls, Relaxed)).clamp(1, SAMPLE_EVERY);
        let elapsed = now.wrapping_sub(entry[LAST_SAMPLE_TIME].swap(now, Relaxed));
        let is_frequent = calls > SAMPLE_EVERY && elapsed / weight < FREQUENT.as_nanos() as u64;
        entry[NEXT_SAMPLE].store(if is_frequent { calls + SAMPLE_EVERY - 1 } else { 0 }, Relaxed);
        Self { entry, rare: rare | weight << WEIGHT_SHIFT | now << TIME_SHIFT }
    }

    /// Ends a stage of a call that is timed, and begins the next.
    #[cold]
    fn record(self, histogram: usize, since: Option<Time>) -> Self {
        let Self { entry, rare } = self;
        let low = rare & ((1 << TIME_SHIFT) - 1);
        let weight @ 1.. = low >> WEIGHT_SHIFT else { return self };
        let now = nanoseconds(Time::now()) << TIME_SHIFT;
        let since = since.map_or(rare - low, |since| nanoseconds(since) << TIME_SHIFT);
        let taken = now.wrapping_sub(since) >> TIME_SHIFT;
        entry[histogram].fetch_add(taken * weight, Relaxed);
        entry[histogram + 1 + bucket(taken)].fetch_add(weight, Relaxed);
        Self { entry, rare: now | low }
    }

    #[inline(always)]
    fn is_timed(self) -> bool {
        self.rare >> WEIGHT_SHIFT != 0
    }

    #[inline(always)]
    pub fn is_traced(self) -> bool {
        self.rare & IS_TRACED != 0
    }

    #[inline(always)]
    fn add<const N: usize>(self, amounts: [(usize, usize); N]) {
        for (index, amount) in amounts {
            let word = &self.entry[index];
            if self.rare & (IS_COMMON | IS_OFF) == 0 {
                word.store(word.load(Relaxed).wrapping_add(amount as u64), Relaxed);
            } else {
                cold_path();
                if self.rare & IS_OFF == 0 {
                    word.fetch_add(amount as u64, Relaxed);
                }
            }
        }
    }

    /// The call waits no longer. It has done so `since` then, or else since it was started.
    #[inline(always)]
    pub fn dequeue(self, since: impl FnOnce() -> Option<Time>) -> Self {
        if self.is_timed() { self.record(QUEUE, since()) } else { self }
    }

    /// Whether the call is only counted: not timed, nor traced.
    #[inline(always)]
    pub fn is_plain(self) -> bool {
        self.rare == 0
    }

    #[inline(always)]
    pub fn count_call(self, len: usize) {
        self.add([(CALLS, 1), (CALL_BYTES, len)]);
    }

    #[inline(always)]
    pub fn count_reply(self, len: usize) {
        if self.is_plain() { self.add([(REPLY_BYTES, len)]) } else { self.count_rare_reply(len) }
    }

    #[inline(never)]
    fn count_rare_reply(self, len: usize) {
        self.add([(REPLY_BYTES, len)]);
        if self.is_timed() {
            self.record(LATENCY, None);
        }
    }

    /// For what came of a reply after it was counted.
    pub fn count_rest_of_reply(self, len: usize) {
        self.add([(REPLY_BYTES, len)]);
    }

    #[cold]
    pub fn count_error(self) {
        if self.rare & IS_OFF == 0 {
            self.entry[ERRORS].fetch_add(1, Relaxed);
        }
    }
}

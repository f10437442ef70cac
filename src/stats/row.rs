//! A connection's line in `rdmarpc stat`.

use super::layout::{self, header, slot};
use super::page;
use crate::config::Transport;
use crate::log;
use crate::sys::{Process, Time, inherited_mutex};
use std::fmt::Display;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

/// After a transport's first calls, one in this many is timed. It is prime, so that a program's
/// cycle of procedures does not always show the same one.
const SAMPLE_EVERY: u64 = 61;
const FIRST_SAMPLES: u32 = 8;

struct PageRows {
    /// The process that has tried to make a page, and that the rest is about.
    process: Option<Process>,
    free: Vec<usize>,
    used: usize,
    claims: u64,
}

impl PageRows {
    const NONE: Self = Self { process: None, free: Vec::new(), used: 0, claims: 0 };
}

inherited_mutex! {
    fn slots() -> PageRows = PageRows::NONE;
}

struct PageRow {
    words: &'static [AtomicU64; slot::LEN],
    index: usize,
    id: u64,
}

impl PageRow {
    fn claim(process: Process) -> Option<Self> {
        page::watch_forks();
        let mut slots = slots();
        if slots.process != Some(process) {
            *slots = PageRows { process: Some(process), ..PageRows::NONE };
            if let Err(error) = page::make() {
                log::error!("`rdmarpc stat` will not see this process: {error}");
            }
        }
        let page = page::get()?;
        let index = slots.free.pop().or(Some(slots.used).filter(|&next| next < layout::SLOTS))?;
        (slots.used, slots.claims) = (slots.used.max(index + 1), slots.claims + 1);
        page[header::SLOTS_USED].store(slots.used as u64, Relaxed);
        Some(Self {
            words: page[layout::slot_start(index)..].first_chunk()?,
            index,
            id: slots.claims,
        })
    }

    fn rewrite(&self, id: u64, calls: u64, text: &str) {
        let version = self.words[slot::VERSION].load(Relaxed) | 1;
        self.words[slot::VERSION].store(version, Relaxed);
        fence(Release);
        self.words[slot::ID].store(id, Relaxed);
        self.words[slot::CALLS].store(calls, Relaxed);
        self.words[slot::LATENCY].store(0, Relaxed);
        page::write_bytes(&self.words[slot::TEXT], text.as_bytes());
        self.words[slot::VERSION].store(version.wrapping_add(1), Release);
    }
}

/// One word of each slot. That of a free slot is zero.
fn column(word: usize) -> impl Iterator<Item = u64> {
    page::get().into_iter().flat_map(move |page| {
        let used = page[header::SLOTS_USED].load(Relaxed) as usize;
        (0..used).map(move |index| page[layout::slot_start(index) + word].load(Relaxed))
    })
}

pub fn calls() -> u64 {
    super::CLOSED_CALLS.get() + column(slot::CALLS).sum::<u64>()
}

/// The mean over the connections that have a sample.
pub fn latency() -> u64 {
    let sampled = column(slot::LATENCY).filter(|&latency| latency > 0);
    let (count, sum) = sampled.fold((0, 0), |(count, sum), latency| (count + 1, sum + latency));
    sum / u64::max(count, 1)
}

/// It costs nothing until it is described. A forked child replaces the rows that it goes on using.
#[derive(Default)]
pub struct Row {
    described_by: Option<Process>,
    slot: Option<PageRow>,
    calls: u64,
    next_sample: u64,
    samples: u32,
    timing: Option<(u32, Time)>,
    /// A moving mean, in nanoseconds.
    latency: u64,
}

impl Row {
    #[inline]
    pub fn is_described(&self) -> bool {
        self.described_by.is_some()
    }

    /// Says what carries the connection from now on.
    #[cold]
    pub fn describe(&mut self, role: &str, peer: &str, transport: Transport, reason: impl Display) {
        if self.described_by.is_none() {
            self.slot = PageRow::claim(*self.described_by.insert(Process::current()));
            super::CONNECTIONS.add(1);
        }
        (self.next_sample, self.samples, self.timing) = (0, 0, None);
        if let Some(slot) = &self.slot {
            slot.rewrite(slot.id, self.calls, &format!("{role}\0{peer}\0{transport}\0{reason}\0"));
        }
    }

    /// Counts a call, and may time it until `finish` has the same key. One without a key cannot be
    /// told from the others, and spoils the timing under way.
    #[inline(always)]
    pub fn start(&mut self, key: impl FnOnce() -> Option<u32>) {
        let calls = self.calls + 1;
        self.calls = calls;
        let Some(slot) = &self.slot else { return };
        slot.words[slot::CALLS].store(calls, Relaxed);
        if calls >= self.next_sample {
            self.start_timing(key());
        }
    }

    #[cold]
    fn start_timing(&mut self, key: Option<u32>) {
        if self.timing.is_none() || key.is_none() {
            self.timing = key.map(|key| (key, Time::now()));
        }
    }

    #[inline(always)]
    pub fn is_timing(&self) -> bool {
        self.timing.is_some()
    }

    #[inline(always)]
    pub fn finish(&mut self, key: u32, answered: bool) {
        if self.timing.is_some() {
            self.end_timing(key, answered);
        }
    }

    #[cold]
    fn end_timing(&mut self, key: u32, answered: bool) {
        if let Some((_, started)) = self.timing.take_if(|(timed, _)| *timed == key)
            && answered
        {
            self.sample(started);
        }
    }

    fn sample(&mut self, started: Time) {
        let taken = (Time::now() - started).as_nanos() as u64;
        self.samples = FIRST_SAMPLES.min(self.samples + 1);
        let weight = u64::from(self.samples);
        self.latency = (self.latency * (weight - 1) + taken) / weight;
        if self.samples == FIRST_SAMPLES {
            self.next_sample = self.calls + SAMPLE_EVERY;
        }
        if let Some(slot) = &self.slot {
            slot.words[slot::LATENCY].store(self.latency, Relaxed);
        }
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        let Some(process) = self.described_by else { return };
        super::CONNECTIONS.subtract(1);
        if process.is_current() {
            if let Some(slot) = &self.slot {
                slot.rewrite(0, 0, "");
                slots().free.push(slot.index);
            }
            super::CLOSED_CALLS.add(self.calls as usize);
        }
    }
}

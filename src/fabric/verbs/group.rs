//! What the links that one thread serves have in common: a completion queue, a shared receive queue,
//! and a channel of the connection manager.
//!
//! Whoever polls sorts what it finds into the links' mailboxes, and lists those links as *ready*. A
//! poll therefore costs the same however many links there are.
//!
//! A completion queue is never resized: few drivers can, and bnxt_re's may wait for seconds and does not
//! fail safely. Once a group is full, a larger one is made beside it.

mod member;

pub use member::{Member, Received};

use super::channel::Channel;
use super::completions::{BATCH, Batch, Completions};
use super::domain::Domain;
use super::outcome::{Completion, End};
use super::shared_receives::{SHARED, SharedReceives};
use crate::fabric::{CALL_INLINE, MAX_RECEIVES, Owner};
use crate::message::Message;
use crate::queue::Queue;
use crate::sys::lockable_memory;
use crate::sys::sync::Mutex;
use rdma_sys::{ibv_wc, ibv_wc_status};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The sizes of queues are one less than a power of two, since NICs add an entry and round up.
const FIRST_ENTRIES: [usize; 2] = [255, 4095];
const SHARED_RECEIVES: [usize; 2] = [127, 16383];
/// The completions that a new link may need room for.
const LINK_ENTRIES: usize = 3 * MAX_RECEIVES;
/// The first queues lock a sixty-fourth of the limit, at 64 bytes for an entry.
const LOCKABLE_PER_ENTRY: usize = 64 * 64;

#[derive(Default)]
struct Mailbox {
    owner: Option<Owner>,
    /// From the shared receive queue, where it has `credits`.
    messages: Queue<Message>,
    credits: usize,
    completions: Vec<Completion>,
    end: Option<End>,
    is_listed: bool,
}

impl Mailbox {
    /// After one is lost, no later one may be taken for the next.
    #[inline(always)]
    fn has_lost_message(&self) -> bool {
        matches!(self.end, Some(End::Overdrawn | End::NoMemory))
    }

    #[inline(always)]
    fn takes_message(&self) -> bool {
        self.messages.len() < self.credits && !self.has_lost_message()
    }

    /// A shared receive has completed with no message that it takes.
    #[cold]
    fn lose(&mut self, received: Option<io::Result<Message>>, status: ibv_wc_status::Type) {
        match received {
            Some(_) if self.has_lost_message() => {}
            Some(Ok(_)) => self.end = Some(End::Overdrawn),
            Some(Err(_)) => self.end = Some(End::NoMemory),
            None => _ = self.end.get_or_insert(End::Transfer(status)),
        }
    }
}

struct State {
    mailboxes: Slab<Mailbox>,
    /// By the number of the queue pair.
    indices: FxHashMap<u32, usize>,
    /// The one of those that was looked up last.
    latest: Option<(u32, usize)>,
    /// Whether there has been no other since a [busy member](Group::busy_member) was last sought.
    is_latest_alone: bool,
    ready: Queue<usize>,
    /// Whether a link has been listed there since then.
    any_listed: Arc<AtomicBool>,
    receives: Option<SharedReceives>,
    /// The size of that, and zero if there can be none.
    most_receives: usize,
    /// The completion queue's entries, and those that the links' own queues may fill.
    entries: usize,
    reserved: usize,
    has_failed: bool,
}

pub struct Group {
    state: Mutex<State>,
    completions: Completions,
    channel: Arc<Channel>,
    domain: Arc<Domain>,
}

/// What a group has for the thread that serves it.
pub enum Poll {
    Idle,
    /// A link has news. Others may have too, if there are `more`.
    Ready {
        owner: Owner,
        more: bool,
    },
}

impl State {
    #[inline(always)]
    fn list(&mut self, index: usize) {
        if !std::mem::replace(&mut self.mailboxes[index].is_listed, true) {
            self.ready.push_back(index);
            self.any_listed.store(true, Relaxed);
        }
    }

    #[cold]
    fn end(&mut self, index: usize, end: End) {
        self.mailboxes[index].end.get_or_insert(end);
        self.list(index);
    }

    #[cold]
    fn fail(&mut self, end: End) {
        self.has_failed = true;
        let all: Vec<_> = self.indices.values().copied().collect();
        all.into_iter().for_each(|index| self.end(index, end));
    }

    /// Sorts all that has completed. The link `polling` is about to look, and is not listed.
    #[inline(always)]
    fn sort(&mut self, completions: &Completions, polling: Option<usize>) {
        match completions.poll(&mut Batch::uninit()) {
            Ok([]) => {}
            Ok(polled) => self.sort_from(polled, completions, polling),
            Err(end) => self.fail(end),
        }
    }

    /// The same, once some have been `polled`.
    #[inline(always)]
    fn sort_from(&mut self, polled: &[ibv_wc], completions: &Completions, polling: Option<usize>) {
        let sorted = match polled {
            [only] => {
                self.file(only, polling);
                Ok(())
            }
            several => self.sort_several(several, completions, polling),
        };
        if sorted.is_err()
            || self.receives.as_mut().is_some_and(|receives| receives.replenish().is_err())
        {
            self.fail(End::DeviceFailed);
        }
    }

    #[inline(never)]
    fn sort_several(
        &mut self,
        polled: &[ibv_wc],
        completions: &Completions,
        polling: Option<usize>,
    ) -> Result<(), End> {
        let mut file = |found: &ibv_wc| self.file(found, polling);
        polled.iter().for_each(&mut file);
        if polled.len() == BATCH { completions.drain(file) } else { Ok(()) }
    }

    #[inline(always)]
    fn index_of(&mut self, pair: u32) -> Option<usize> {
        if self.latest.is_none_or(|(latest, _)| latest != pair) {
            self.look_up(pair);
        }
        self.latest.map(|(_, index)| index)
    }

    #[cold]
    fn look_up(&mut self, pair: u32) {
        self.latest = self.indices.get(&pair).map(|&index| (pair, index));
        self.is_latest_alone = false;
    }

    #[inline(always)]
    fn file(&mut self, found: &ibv_wc, polling: Option<usize>) {
        let (completion, index) = (Completion::of(found), self.index_of(found.qp_num));
        let shared = self.receives.as_mut().filter(|_| completion.id & SHARED != 0);
        let Some(index) = index else {
            return drop(shared.and_then(|shared| shared.complete(completion.id, None)));
        };
        let mailbox = &mut self.mailboxes[index];
        match shared.map(|shared| shared.complete(completion.id, completion.received())) {
            Some(Some(Ok(message))) if mailbox.takes_message() => {
                mailbox.messages.push_back(message)
            }
            Some(received) => mailbox.lose(received, completion.status),
            None => mailbox.completions.push(Completion::of(found)),
        }
        if polling != Some(index) && !std::mem::replace(&mut mailbox.is_listed, true) {
            self.ready.push_back(index);
            self.any_listed.store(true, Relaxed);
        }
    }

    /// Fails unless the completion queue has room for `more` entries, and for `credits` more.
    fn check_room(&self, more: usize, credits: usize) -> io::Result<()> {
        let shared = self.receives.as_ref().map_or(0, |receives| receives.entries(credits));
        match self.reserved + shared + more <= self.entries {
            true => Ok(()),
            false => Err(io::Error::other("the RDMA completion queue is full")),
        }
    }
}

impl Group {
    pub(super) fn new(domain: Arc<Domain>, count: usize, full: Option<&Self>) -> io::Result<Self> {
        let device = &domain.device;
        let [least, most] = FIRST_ENTRIES;
        let first = (lockable_memory() / LOCKABLE_PER_ENTRY / count).next_power_of_two() - 1;
        let wanted =
            full.map_or(first.clamp(least, most), |full| 4 * full.state.lock().entries + 3);
        let mut entries = wanted.min(device.completions);
        let completions = loop {
            match Completions::new(device, entries) {
                Err(_) if entries > least => entries = least.max(entries / 2),
                made => break made?,
            }
        };
        let receives = (lockable_memory() / CALL_INLINE / count).next_power_of_two() - 1;
        let state = State {
            mailboxes: Slab::new(),
            indices: FxHashMap::default(),
            latest: None,
            is_latest_alone: false,
            ready: Queue::default(),
            any_listed: Arc::default(),
            receives: None,
            most_receives: (receives.clamp(SHARED_RECEIVES[0], SHARED_RECEIVES[1]))
                .min(device.shared_queue),
            entries,
            reserved: 0,
            has_failed: false,
        };
        let channel = Channel::open()?.into();
        completions.error.set_channel(&channel);
        Ok(Self { state: state.into(), completions, channel, domain })
    }

    pub(super) fn is_on(&self, domain: &Arc<Domain>) -> bool {
        Arc::ptr_eq(&self.domain, domain)
    }

    pub(super) fn has_queue_error(&self) -> bool {
        self.completions.error.has_occurred()
    }

    pub fn links(&self) -> usize {
        self.state.lock().mailboxes.len()
    }

    /// Whether it can take another link. An eighth of its queue is left for its links' later credits.
    pub fn has_room(&self) -> bool {
        let state = self.state.lock();
        !state.has_failed
            && !self.has_queue_error()
            && state.receives.as_ref().is_none_or(|receives| receives.room() >= MAX_RECEIVES)
            && state.check_room(LINK_ENTRIES.max(state.entries / 8), 0).is_ok()
    }

    /// Makes no system call.
    #[inline(always)]
    pub fn poll(&self) -> Poll {
        let state = &mut *self.state.lock();
        if state.ready.is_empty() {
            state.sort(&self.completions, None);
        }
        while let Some(index) = state.ready.pop_front() {
            let mailbox = &mut state.mailboxes[index];
            mailbox.is_listed = false;
            if let Some(owner) = mailbox.owner.clone() {
                return Poll::Ready { owner, more: !state.ready.is_empty() };
            }
        }
        Poll::Idle
    }

    /// The owner of a link that shares the receives, and has had every completion since this was last asked. It
    /// may be polled in the group's place until the flag rises.
    pub fn busy_member(&self) -> Option<(Owner, Arc<AtomicBool>)> {
        let state = &mut *self.state.lock();
        if !std::mem::replace(&mut state.is_latest_alone, true) || !state.ready.is_empty() {
            return None;
        }
        let mailbox = Some(&state.mailboxes[state.latest?.1]).filter(|it| it.credits > 0)?;
        state.any_listed.store(false, Relaxed);
        Some((mailbox.owner.clone()?, state.any_listed.clone()))
    }

    /// Readable when an armed group has news. The second may [move](Self::take_moved).
    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.completions.descriptor(), self.channel.descriptor()]
    }

    /// See [`Channel::take_moved`].
    #[inline]
    pub fn take_moved(&self) -> bool {
        self.channel.take_moved()
    }

    /// Asks for a wake-up at the next news; false if there is some already.
    pub fn arm(&self) -> bool {
        let (armed, state) = (self.completions.arm(), &mut *self.state.lock());
        if armed.is_err() && !state.has_failed {
            state.fail(End::DeviceFailed);
        }
        state.sort(&self.completions, None);
        state.ready.is_empty()
    }

    /// Consumes what made a descriptor readable.
    pub fn acknowledge(&self, fd: RawFd) {
        let taken = match fd == self.completions.descriptor() {
            true => self.completions.acknowledge(|| self.domain.device.is_removed()),
            false => self.take_events(),
        };
        if taken.is_err() {
            self.state.lock().fail(End::DeviceRemoved);
        }
    }

    fn take_events(&self) -> io::Result<()> {
        while let Some(event) = self.channel.next_event()? {
            let state = &mut *self.state.lock();
            if let Some(end) = End::of_event(event.event)
                && let Some(&index) = state.indices.get(&(event.uid as u32))
            {
                state.end(index, end);
            }
        }
        Ok(())
    }
}

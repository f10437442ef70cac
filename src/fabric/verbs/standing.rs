//! Standing buffers: memory that stays open to one rdmarpc peer from call to call, so that a call
//! costs no bind, registration or invalidation.
//!
//! A buffer is cleared before it is opened, and then holds only that connection's messages. Since
//! the peer can reach it at any time, its spans are [shared](Span::is_shared): they are copied from,
//! and never given to the program. It is closed when it has been idle, or when locked memory is short.

use super::domain::Domain;
use super::leases::Handle;
use super::work::Work;
use crate::fabric::MAX_RECEIVES;
use crate::pool::{self, BlockOwner, PeerId, Span};
use crate::stats;
use crate::sys::sync::Mutex;
use crate::sys::ticker::{Ticked, Ticker};
use crate::sys::{Mapping, Process};
use rdma_sys::ibv_access_flags;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// A call and a reply for each credit.
const MOST_BUFFERS: usize = 2 * MAX_RECEIVES;
/// A program with one thread stays so until its buffers hold this much. Until then, only a shortage or
/// the end of the link closes them.
const WORTH_A_THREAD: u64 = 1 << 20;

/// A buffer is closed when it has not been used from one tick to the next.
static IDLE: Ticker<Standing> = Ticker::new("rdmarpc-idle", Duration::from_secs(1));

/// Repeats an attempt that finds no locked memory, once the unused standing buffers are closed.
pub fn with_release<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let release = || IDLE.all().iter().map(|it| it.release(|_| true)).sum::<usize>();
    match attempt() {
        Err(error) if error.kind() == io::ErrorKind::OutOfMemory && release() > 0 => attempt(),
        result => result,
    }
}

/// [`pool::with_room`], which also takes room from standing buffers.
pub fn with_room<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    with_release(|| pool::with_room(&mut attempt))
}

struct Buffer {
    // Before the block, so that it shuts before the memory is reused. `None` once the link has ended.
    handle: Option<Handle>,
    block: Span,
    is_bound: bool,
    is_in_use: bool,
    was_used: bool,
}

#[derive(Default)]
struct State {
    buffers: Vec<Buffer>,
    is_ticked: bool,
    is_closed: bool,
}

pub struct Standing {
    state: Mutex<State>,
    domain: Arc<Domain>,
    access: ibv_access_flags,
    /// Whether its domain is shared, so that it needs a window.
    uses_windows: bool,
    peer: PeerId,
    /// The program uses large items where they arrive, which these buffers do not allow.
    in_place: AtomicBool,
    process: Process,
}

/// How the device names a buffer.
#[derive(Clone, Copy)]
pub struct Keys {
    pub local: u32,
    pub remote: u32,
}

impl State {
    fn holding(&mut self, mapping: &Arc<Mapping>) -> Option<&mut Buffer> {
        self.buffers.iter_mut().find(|buffer| Arc::ptr_eq(buffer.block.mapping(), mapping))
    }
}

impl Standing {
    /// `domain` must be private, or have windows.
    pub fn new(domain: Arc<Domain>, peer: PeerId, access: ibv_access_flags) -> Arc<Self> {
        let (state, in_place, process) = (Mutex::default(), false.into(), Process::current());
        let uses_windows = !domain.is_private();
        Arc::new(Self { state, domain, access, uses_windows, peer, in_place, process })
    }

    pub fn use_in_place(&self, in_place: bool) {
        self.in_place.store(in_place, Relaxed);
    }

    /// `len` bytes of a buffer, unless the caller is to use other memory.
    pub fn take(self: &Arc<Self>, len: usize) -> Option<Span> {
        if self.in_place.load(Relaxed) || !self.process.is_current() {
            return None;
        }
        // Smaller blocks share a mapping, by which a buffer is found.
        let capacity = pool::capacity_for(len.max(pool::LARGEST_SHARED + 1));
        let lend = |buffer: &mut Buffer| {
            (buffer.is_in_use, buffer.was_used) = (true, true);
            let (mapping, owner) = (buffer.block.mapping().clone(), self.clone());
            Span::shared(mapping, 0..capacity, Some(owner)).with_len(len)
        };
        let mut state = self.state.lock();
        if state.is_closed {
            return None;
        }
        let free =
            state.buffers.iter_mut().filter(|it| !it.is_in_use && it.block.len() >= capacity);
        if let Some(buffer) = free.min_by_key(|buffer| buffer.block.len()) {
            return Some(lend(buffer));
        }
        if state.buffers.len() >= MOST_BUFFERS {
            return None;
        }
        // Making room for it may close others.
        drop(state);
        let mut buffer = self.open(capacity).ok()?;
        let mut state = self.state.lock();
        if state.is_closed {
            return None;
        }
        if !std::mem::replace(&mut state.is_ticked, true) {
            IDLE.add(self);
        }
        let span = lend(&mut buffer);
        state.buffers.push(buffer);
        stats::STANDING_BYTES.add(capacity);
        if stats::STANDING_BYTES.get() >= WORTH_A_THREAD {
            IDLE.start();
        }
        Some(span)
    }

    fn open(&self, capacity: usize) -> io::Result<Buffer> {
        if !self.uses_windows {
            with_room(|| pool::check_headroom(capacity))?;
        }
        let block = pool::allocate(capacity)?;
        let window = self.uses_windows.then(|| Handle::window(&self.domain, &block, None));
        let window = window.transpose()?;
        block.dedicate(self.peer, true);
        let handle =
            window.map_or_else(|| Handle::region(&self.domain, &block, self.access), Ok)?;
        let (handle, is_bound) = (Some(handle), !self.uses_windows);
        Ok(Buffer { handle, block, is_bound, is_in_use: false, was_used: false })
    }

    /// `None` unless `span` is of one of these buffers.
    pub fn keys(&self, span: &Span) -> Option<Keys> {
        Some(self.state.lock().holding(span.mapping())?.handle.as_ref()?.keys())
    }

    /// The key by which the peer reaches `span`, and any work that must be done first.
    pub fn expose(&self, span: &Span) -> Option<(u32, Option<Work>)> {
        let mut state = self.state.lock();
        let buffer = state.holding(span.mapping())?;
        let (handle, was_bound) =
            (buffer.handle.as_ref()?, std::mem::replace(&mut buffer.is_bound, true));
        // The span keeps the buffer in use, and so the window alive, while the work names it.
        let bind =
            (!was_bound).then(|| handle.bind(&buffer.block, self.access, Some(span.clone())));
        Some((handle.keys().remote, bind.flatten()))
    }

    /// Closes the buffers that are not in use and that `is_unwanted`. Returns how many.
    fn release(&self, mut is_unwanted: impl FnMut(&mut Buffer) -> bool) -> usize {
        // Under the lock, since the queue pair cannot be destroyed until the windows are.
        let buffers = &mut self.state.lock().buffers;
        let released = buffers.extract_if(.., |buffer| !buffer.is_in_use && is_unwanted(buffer));
        released.inspect(|buffer| stats::STANDING_BYTES.subtract(buffer.block.len())).count()
    }

    /// Shuts the peer out of them all, for good.
    pub fn close(&self) {
        if self.process.is_current() {
            let mut state = self.state.lock();
            state.is_closed = true;
            state.buffers.iter_mut().for_each(|buffer| buffer.handle = None);
            drop(state);
            self.release(|_| true);
        }
    }
}

impl BlockOwner for Standing {
    fn take_back(&self, mapping: &Arc<Mapping>, _: Range<usize>) {
        // In a child, the lock may be held by a thread that is not there.
        if !self.process.is_current() {
            return;
        }
        let mut state = self.state.lock();
        if let Some(buffer) = state.holding(mapping) {
            buffer.is_in_use = false;
        }
        if state.is_closed {
            drop(state);
            self.release(|_| true);
        }
    }

    /// A program that would keep this item will want the next too, which can then go elsewhere.
    fn can_spare(&self, _: &Range<usize>) -> bool {
        self.use_in_place(true);
        false
    }
}

impl Ticked for Standing {
    fn tick(&self) -> bool {
        self.release(|buffer| !std::mem::take(&mut buffer.was_used));
        let state = &mut *self.state.lock();
        state.is_ticked = !state.buffers.is_empty();
        state.is_ticked
    }
}

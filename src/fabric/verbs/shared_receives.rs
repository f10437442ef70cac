//! A shared receive queue, which has a receive posted for every credit of its links.

use super::domain::Domain;
use super::owned::Owned;
use super::queue_error::QueueError;
use super::receives::{Receive, posted};
use super::standing::with_room;
use crate::fabric::CALL_INLINE;
use crate::fabric::rdma_core::ibverbs::*;
use crate::message::Message;
use slab::Slab;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

/// Marks the identifier of a receive of a shared queue; the rest is the buffer's index.
pub const SHARED: u64 = 1 << 61;
/// The most receives beyond the credits. So many can be used up before any is posted again.
const SLACK: usize = 7;

pub struct SharedReceives {
    // Before the buffers, so that the device lets go of them first.
    queue: Owned<ibv_srq>,
    buffers: Slab<Receive>,
    /// Those that are not posted.
    consumed: Vec<usize>,
    credits: usize,
    size: usize,
}

impl SharedReceives {
    /// `error` must outlive it.
    pub unsafe fn new(domain: &Domain, size: usize, error: &Arc<QueueError>) -> io::Result<Self> {
        let attr = ibv_srq_attr { max_wr: size as u32, max_sge: 1, srq_limit: 0 };
        // SAFETY: the domain is live, and the call returns a new object or null.
        let queue = with_room(|| unsafe {
            let mut wanted = ibv_srq_init_attr { srq_context: error.as_context(), attr };
            let attempt = "cannot make a shared RDMA receive queue";
            Owned::locking(attempt, || ibv_create_srq(domain.pd.raw(), &mut wanted))
        })?;
        Ok(Self { queue, buffers: Slab::new(), consumed: Vec::new(), credits: 0, size })
    }

    pub fn raw(&self) -> *mut ibv_srq {
        self.queue.raw()
    }

    /// How many more credits it can back.
    pub fn room(&self) -> usize {
        self.size.saturating_sub(self.credits + SLACK)
    }

    /// The most completions that it can cause before they are polled, with `more` credits.
    pub fn entries(&self, more: usize) -> usize {
        self.buffers.len().max(self.credits + more + SLACK)
    }

    /// Backs one more credit, for which there must be [room](Self::room).
    pub fn add_credit(&mut self, domain: &Domain) -> io::Result<()> {
        let needed = self.credits + 1;
        while self.buffers.len() < needed + SLACK.min(needed / 4) {
            match domain.message_buffer(CALL_INLINE) {
                Ok(buffer) => {
                    let receive = Receive::new(buffer, SHARED | self.buffers.vacant_key() as u64);
                    self.consumed.push(self.buffers.insert(receive));
                }
                Err(error) if self.buffers.len() < needed => return Err(error),
                Err(_) => break,
            }
        }
        self.credits = needed;
        self.post().inspect_err(|_| self.credits -= 1)
    }

    /// A posted receive cannot be withdrawn, so their buffers are given back as they are used.
    pub fn remove_credits(&mut self, credits: usize) {
        self.credits -= credits;
    }

    /// A receive has completed. Returns a copy of the message of `len` bytes, if it has one.
    #[inline(always)]
    pub fn complete(&mut self, id: u64, len: Option<usize>) -> Option<io::Result<Message>> {
        let index = (id & !SHARED) as usize;
        self.consumed.push(index);
        len.map(|len| self.buffers[index].message(len))
    }

    /// Takes the message of a receive that has completed, and posts its buffer again. `None` does nothing.
    #[inline(always)]
    pub fn take_at_once(&mut self, id: u64, len: usize) -> Option<Message> {
        if self.buffers.len() > self.credits + SLACK {
            return None;
        }
        let receive = self.buffers.get_mut((id & !SHARED) as usize)?;
        let message = receive.message(len).ok()?;
        let request = receive.before(null_mut());
        // SAFETY: the buffer is registered, and outlives the queue.
        (unsafe { ibv_post_srq_recv(self.queue.raw(), request, &mut null_mut()) } == 0)
            .then_some(message)
    }

    /// Must follow completions, before any of their messages is answered.
    #[inline(always)]
    pub fn replenish(&mut self) -> io::Result<()> {
        let slack = SLACK.min(self.buffers.len() - self.credits);
        if self.consumed.len() > slack { self.post() } else { Ok(()) }
    }

    #[inline(never)]
    fn post(&mut self) -> io::Result<()> {
        while self.buffers.len() > self.credits + SLACK
            && let Some(index) = self.consumed.pop()
        {
            self.buffers.remove(index);
        }
        let before = |next, &index: &usize| self.buffers[index].before(next);
        let first = self.consumed.iter().rfold(null_mut(), before);
        self.consumed.clear();
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the buffers are registered, and outlive the queue.
        posted(unsafe { ibv_post_srq_recv(self.queue.raw(), first, &mut null_mut()) })
    }
}

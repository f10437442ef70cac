//! A link's own receive buffers. Each is either posted, or holds a message that has not been taken.

use super::domain::{Buffer, Domain};
use super::queue_pair::QueuePair;
use super::status;
use crate::fabric::CALL_INLINE;
use crate::fabric::rdma_core::ibverbs::*;
use crate::message::Message;
use crate::queue::Queue;
use crate::sys::{TINY, View};
use std::io;
use std::ptr::null_mut;

/// Marks the identifier of a receive; the rest is the buffer's index.
pub const RECEIVE: u64 = 1 << 63;

/// A buffer, and the work request that posts it.
pub struct Receive {
    request: ibv_recv_wr,
    element: ibv_sge,
    _buffer: Buffer,
}

// SAFETY: the request's pointers mean something only while it is being posted.
unsafe impl Send for Receive {}

impl Receive {
    pub fn new(buffer: Buffer, id: u64) -> Self {
        let request = ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: null_mut(), num_sge: 1 };
        Self { request, element: buffer.element(), _buffer: buffer }
    }

    /// Its request, at the head of the chain `next`. It must not move before that has been posted.
    #[inline(always)]
    pub fn before(&mut self, next: *mut ibv_recv_wr) -> *mut ibv_recv_wr {
        (self.request.sg_list, self.request.next) = (&raw mut self.element, next);
        &raw mut self.request
    }

    /// A copy of the message that it has received.
    #[inline(always)]
    pub fn message(&self, len: usize) -> io::Result<Message> {
        const { assert!(CALL_INLINE >= TINY) };
        // SAFETY: they begin the buffer, and none is shorter than that.
        match unsafe { Message::short_copy_of_send(self.bytes(len)) } {
            Some(message) => Ok(message),
            None => Message::any_copy_of(self.bytes(len)),
        }
    }

    #[inline(always)]
    fn bytes(&self, len: usize) -> View<'_> {
        // Only a Write With Immediate, which no peer should send, can claim more than the buffer.
        let len = if len <= self.element.length as usize { len } else { 0 };
        // SAFETY: the element is that of the buffer.
        unsafe { View::new(std::ptr::with_exposed_provenance(self.element.addr as usize), len) }
    }
}

#[inline(always)]
pub fn posted(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { status("cannot post an RDMA receive", result) }
}

/// Posts a chain of receives that outlive `pair`.
#[inline(always)]
unsafe fn post(pair: &QueuePair, first: *mut ibv_recv_wr) -> libc::c_int {
    ibv_post_recv(pair.raw(), first, &mut null_mut())
}

#[derive(Default)]
pub struct Receives {
    buffers: Vec<Receive>,
    /// The index and length of each message that is in its buffer, oldest first.
    arrived: Vec<(usize, usize)>,
    /// Older still, whose buffers have been posted again.
    copied: Queue<Message>,
    posted: usize,
}

impl Receives {
    pub fn any_posted(&self) -> bool {
        self.posted > 0
    }

    #[inline]
    pub fn arrivals(&self) -> usize {
        self.arrived.len() + self.copied.len()
    }

    pub fn add(&mut self, len: usize, domain: &Domain, pair: &QueuePair) -> io::Result<()> {
        let mut receive =
            Receive::new(domain.message_buffer(len)?, RECEIVE | self.buffers.len() as u64);
        // SAFETY: the buffer is kept from now on.
        posted(unsafe { post(pair, receive.before(null_mut())) })?;
        self.buffers.push(receive);
        self.posted += 1;
        Ok(())
    }

    /// Takes the message of a receive that has completed while none waits, and posts its buffer again. `None`
    /// does nothing.
    #[inline(always)]
    pub fn take_at_once(&mut self, id: u64, len: usize, pair: &QueuePair) -> Option<Message> {
        let receive = self.buffers.get_mut((id & !RECEIVE) as usize)?;
        let message = receive.message(len).ok()?;
        // SAFETY: the buffers outlive the pair.
        (unsafe { post(pair, receive.before(null_mut())) } == 0).then_some(message)
    }

    /// A receive has completed; with a message of `len` bytes, unless it has failed.
    #[inline(always)]
    pub fn complete(&mut self, id: u64, len: Option<usize>) {
        self.posted -= 1;
        if let Some(len) = len {
            self.arrived.push(((id & !RECEIVE) as usize, len));
        }
    }

    /// The oldest message, whose buffer has been posted again if there is a `pair`. After an error,
    /// messages may still be taken.
    pub fn take(&mut self, pair: Option<&QueuePair>) -> io::Result<Option<Message>> {
        if self.copied.is_empty() && !self.arrived.is_empty() {
            for &(index, len) in &self.arrived {
                let message = self.buffers[index].message(len);
                let message = message.inspect_err(|_| self.copied = Queue::default())?;
                self.copied.push_back(message);
            }
            let buffers = self.buffers.as_mut_ptr();
            // SAFETY: each index has just been used, and occurs once.
            let before = |next, (index, _)| unsafe { (*buffers.add(index)).before(next) };
            let first = self.arrived.drain(..).rfold(null_mut(), before);
            if let Some(pair) = pair {
                // SAFETY: the buffers outlive the pair.
                posted(unsafe { post(pair, first) })?;
                self.posted += self.copied.len();
            }
        }
        Ok(self.copied.pop_front())
    }
}

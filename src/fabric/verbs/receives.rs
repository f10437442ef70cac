//! A link's receive buffers. Each is either posted, or holds a message that has not been taken.

use super::domain::{Buffer, Domain};
use super::queue_pair::QueuePair;
use super::status;
use crate::message::Message;
use rdma_sys::*;
use std::collections::VecDeque;
use std::io;
use std::ptr::null_mut;

/// Marks the identifier of a receive; the rest is the buffer's index.
pub const RECEIVE: u64 = 1 << 63;

#[derive(Default)]
pub struct Receives {
    buffers: Vec<Buffer>,
    /// The index and length of each message, oldest first.
    arrived: VecDeque<(usize, usize)>,
    posted: usize,
}

impl Receives {
    pub fn count(&self) -> usize {
        self.buffers.len()
    }

    pub fn any_posted(&self) -> bool {
        self.posted > 0
    }

    pub fn any_arrived(&self) -> bool {
        !self.arrived.is_empty()
    }

    pub fn grow_to(&mut self, count: usize, domain: &Domain, pair: &QueuePair) -> io::Result<()> {
        while self.count() < count {
            self.buffers.push(domain.message_buffer()?);
            self.post(self.count() - 1, pair).inspect_err(|_| drop(self.buffers.pop()))?;
        }
        Ok(())
    }

    pub fn post(&mut self, index: usize, pair: &QueuePair) -> io::Result<()> {
        let mut element = self.buffers[index].element();
        let wr_id = RECEIVE | index as u64;
        let mut request =
            ibv_recv_wr { wr_id, next: null_mut(), sg_list: &mut element, num_sge: 1 };
        // SAFETY: the buffer is registered, and outlives the queue pair.
        let result = unsafe { ibv_post_recv(pair.raw(), &mut request, &mut null_mut()) };
        status("cannot post an RDMA receive", result)?;
        self.posted += 1;
        Ok(())
    }

    pub fn complete(&mut self, completion: &ibv_wc) {
        self.posted -= 1;
        if completion.status == ibv_wc_status::IBV_WC_SUCCESS {
            let index = (completion.wr_id & !RECEIVE) as usize;
            self.arrived.push_back((index, completion.byte_len as usize));
        }
    }

    /// A copy of the oldest message, and the index of the buffer to post again.
    pub fn take(&mut self) -> io::Result<Option<(Message, usize)>> {
        let Some(&(index, len)) = self.arrived.front() else { return Ok(None) };
        // Only a Write With Immediate, which no peer should send, can claim more than the buffer.
        let buffer = self.buffers[index].span.view();
        let message = Message::copy_of(buffer.slice(0..if len <= buffer.len() { len } else { 0 }))?;
        self.arrived.pop_front();
        Ok(Some((message, index)))
    }
}

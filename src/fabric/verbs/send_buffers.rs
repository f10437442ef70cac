//! The memory that a link's Sends are posted from.

use super::domain::{Buffer, Domain};
use super::queue_pair::{Capacity, WorkRequest};
use super::work;
use crate::fabric::INLINE_SIZE;
use crate::fabric::rdma_core::ibverbs::*;
use crate::pool;
use crate::sys::copy_payload;
use std::io;

pub struct SendBuffers {
    /// Short Sends are posted from here, in turn, because a driver may ignore the wish to inline
    /// them and read them later by their key.
    _short: Buffer,
    element: ibv_sge,
    /// Of [`INLINE_SIZE`]. While a link that keeps any has none, a Send that will return one has asked
    /// for a completion.
    pub spares: Vec<Buffer>,
    capacity: Capacity,
}

impl SendBuffers {
    pub fn new(domain: &Domain, capacity: Capacity) -> io::Result<Self> {
        // How far it grows depends on when completions come, and a call should not allocate.
        let mut spares = Vec::with_capacity(capacity.spare_buffers);
        if capacity.spare_buffers > 0 {
            spares.push(domain.message_buffer(INLINE_SIZE)?);
        }
        let short = domain.message_buffer(capacity.short_slots * capacity.short_len)?;
        Ok(Self { element: short.element(), _short: short, spares, capacity })
    }

    /// Any valid one.
    pub fn element(&self) -> ibv_sge {
        self.element
    }

    /// The request for a short Send of `len` bytes, which `fill` must write. The slot of its serial must be free.
    #[inline(always)]
    pub fn short(&self, len: usize, serial: u64, fill: impl FnOnce(*mut u8)) -> WorkRequest {
        let Capacity { short_slots, short_len, inline, .. } = self.capacity;
        assert!(len <= short_len);
        let ibv_sge { addr, lkey, .. } = self.element;
        let addr = addr + (serial & (short_slots as u64 - 1)) * short_len as u64;
        fill(std::ptr::with_exposed_provenance_mut(addr as usize));
        let mut made = work::send(serial, ibv_sge { addr, length: len as u32, lkey });
        if len <= inline {
            made.0.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
        }
        made
    }

    /// The same for a copy of `message`.
    pub fn short_copy(&self, message: &[u8], serial: u64) -> WorkRequest {
        // SAFETY: the slot has room for it.
        let fill = |to| unsafe { copy_payload(to, message.as_ptr(), message.len()) };
        self.short(message.len(), serial, fill)
    }

    /// A copy of a longer Send, if there is a buffer.
    pub fn long(&mut self, domain: &Domain, pieces: &[&[u8]], len: usize) -> Option<Buffer> {
        let mut buffer = match self.capacity.spare_buffers {
            0 => domain.buffer(pool::allocate(len).ok()?).ok()?,
            _ => {
                let spare = self.spares.pop()?;
                if self.spares.is_empty() {
                    self.spares.extend(domain.message_buffer(INLINE_SIZE));
                }
                spare
            }
        };
        buffer.span.set_len(len);
        pieces.iter().fold(0, |at, piece| {
            buffer.span.write(at, *piece);
            at + piece.len()
        });
        Some(buffer)
    }

    pub fn give_back(&mut self, buffer: Buffer) {
        if self.spares.len() < self.capacity.spare_buffers {
            self.spares.push(buffer);
        }
    }
}

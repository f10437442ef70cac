//! Sends, through the rings. Credits keep a sender from overtaking its receiver.

use super::layout::{CELL_BYTES, CELLS, LINE, Shared};
use crate::fabric::INLINE_SIZE;
use crate::message::Message;
use crate::sys::{self, View};
use crate::wire::Malformed;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[derive(Default)]
pub struct Rings {
    sent: u32,
    received: u32,
    /// How many of our Sends the peer says it has read.
    acknowledged: u32,
    /// The sequence number of the last Send in each slot.
    slots: [u32; CELLS],
}

impl Rings {
    /// The first free slot, so that few pages are ever touched and those stay in the cache.
    fn take_slot(&mut self) -> usize {
        let unread = self.sent.wrapping_sub(self.acknowledged);
        let free = self.slots.iter().position(|last| self.sent.wrapping_sub(*last) >= unread);
        let slot = free.unwrap_or(0);
        self.slots[slot] = self.sent.wrapping_add(1);
        slot
    }

    #[inline]
    pub fn send(&mut self, shared: &Shared, pieces: &[&[u8]], confirmed: u32) {
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        assert!(len <= INLINE_SIZE);
        let cell = &shared.outgoing().cells[self.sent as usize % CELLS];
        let slot = (len > CELL_BYTES).then(|| self.take_slot());
        let start = slot.map_or(cell.bytes.get().cast(), |slot| shared.outgoing_slot(slot));
        // From the end, so that the line which the receiver polls is written last and all at once.
        let mut at = len;
        for piece in pieces.iter().rev() {
            at -= piece.len();
            // SAFETY: the cell or the slot has room for all the pieces.
            unsafe { sys::copy_payload(start.add(at), piece.as_ptr(), piece.len()) };
        }
        self.sent = self.sent.wrapping_add(1);
        cell.place.store((slot.unwrap_or(0) << 16 | len) as u32, Relaxed);
        cell.consumed.store(self.received, Relaxed);
        cell.confirmed.store(confirmed, Relaxed);
        cell.sequence.store(self.sent, Release);
        // A receiver that is behind is not polling the next cell, so it can be claimed early.
        if self.sent.wrapping_sub(self.acknowledged) > 1 {
            let next = &raw const shared.outgoing().cells[self.sent as usize % CELLS];
            sys::prepare_to_write(next);
            sys::prepare_to_write(next.wrapping_byte_add(LINE));
        }
    }

    /// The next Send, and the number of the early copy that it confirms.
    #[inline]
    pub fn receive(&mut self, shared: &Shared) -> io::Result<Option<(Message, u32)>> {
        let cell = &shared.incoming().cells[self.received as usize % CELLS];
        // Most Sends reach into the second line, which should be on its way with the first.
        sys::prepare_to_read(std::ptr::from_ref(cell).wrapping_byte_add(LINE));
        if cell.sequence.load(Acquire) != self.received.wrapping_add(1) {
            return Ok(None);
        }
        let place = cell.place.load(Relaxed) as usize;
        let len = place & 0xffff;
        let from = match len {
            ..=CELL_BYTES => Some(cell.bytes.get().cast()),
            _ => shared.incoming_slot(place >> 16).filter(|_| len <= INLINE_SIZE),
        };
        let from = from.ok_or(Malformed("a Send lies outside its ring"))?;
        // SAFETY: the cell or the slot holds `len` bytes.
        let message = Message::copy_of(unsafe { View::new(from, len) })?;
        self.acknowledged = cell.consumed.load(Relaxed);
        self.received = self.received.wrapping_add(1);
        // A sender that is ahead has filled the next cell, which can come while this one is handled.
        let next = &raw const shared.incoming().cells[self.received as usize % CELLS];
        sys::prepare_to_read(next);
        sys::prepare_to_read(next.wrapping_byte_add(LINE));
        Ok(Some((message, cell.confirmed.load(Relaxed))))
    }
}

//! Sends, through the rings. Credits keep a sender from overtaking its receiver.

use super::layout::{CELL_BYTES, CELLS, Cell, Direction, LINE, Shared};
use crate::fabric::INLINE_SIZE;
use crate::message::Message;
use crate::sys::{self, View};
use crate::wire::Malformed;
use crate::wire::rpcrdma::Header;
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

    #[inline(always)]
    pub fn send(
        &mut self,
        outgoing: &Direction,
        shared: &Shared,
        pieces: &[&[u8]],
        confirmed: u32,
    ) {
        let cell = &outgoing.cells[self.sent as usize % CELLS];
        let place = match pieces {
            // Most Sends are a header with no chunks, and a short message.
            [header, message]
                if header.len() == Header::MIN_LEN
                    && message.len() <= CELL_BYTES - header.len() =>
            {
                let start = cell.bytes.get().cast::<u8>();
                // SAFETY: the cell has room for both.
                unsafe {
                    sys::copy_payload(start.add(header.len()), message.as_ptr(), message.len());
                    start.copy_from_nonoverlapping(header.as_ptr(), header.len());
                }
                header.len() + message.len()
            }
            _ => self.write(shared, cell, pieces),
        };
        self.sent = self.sent.wrapping_add(1);
        cell.place.store(place as u32, Relaxed);
        cell.consumed.store(self.received, Relaxed);
        cell.confirmed.store(confirmed, Relaxed);
        cell.sequence.store(self.sent, Release);
        // A receiver that is behind is not polling the next cell, so it can be claimed early.
        if self.sent.wrapping_sub(self.acknowledged) > 1 {
            let next = &raw const outgoing.cells[self.sent as usize % CELLS];
            sys::prepare_to_write(next);
            sys::prepare_to_write(next.wrapping_byte_add(LINE));
        }
    }

    pub fn unread(&self, outgoing: &Direction) -> usize {
        self.sent.wrapping_sub(outgoing.read.0.load(Relaxed)) as usize
    }

    /// Copies a Send to its cell or to a slot, and returns its [`Cell::place`].
    #[inline(never)]
    fn write(&mut self, shared: &Shared, cell: &Cell, pieces: &[&[u8]]) -> usize {
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        assert!(len <= INLINE_SIZE);
        let slot = (len > CELL_BYTES).then(|| self.take_slot());
        let start = slot.map_or(cell.bytes.get().cast(), |slot| shared.outgoing_slot(slot));
        // From the end, so that the line which the receiver polls is written last and all at once.
        let mut at = len;
        for piece in pieces.iter().rev() {
            at -= piece.len();
            // SAFETY: the cell or the slot has room for all the pieces.
            unsafe { sys::copy_payload(start.add(at), piece.as_ptr(), piece.len()) };
        }
        slot.unwrap_or(0) << 16 | len
    }

    #[inline(always)]
    pub fn next_cell<'a>(&self, incoming: &'a Direction) -> &'a Cell {
        &incoming.cells[self.received as usize % CELLS]
    }

    /// Whether the next Send has come.
    #[inline(always)]
    pub fn has_arrived(&self, incoming: &Direction) -> bool {
        let cell = self.next_cell(incoming);
        // Most Sends reach into the second line, which should be on its way with the first.
        sys::prepare_to_read(std::ptr::from_ref(cell).wrapping_byte_add(LINE));
        cell.sequence.load(Acquire) == self.received.wrapping_add(1)
    }

    /// Takes that Send, from the next cell.
    #[inline(always)]
    pub fn receive(
        &mut self,
        incoming: &Direction,
        shared: &Shared,
        cell: &Cell,
    ) -> io::Result<Message> {
        let place = cell.place.load(Relaxed) as usize;
        let message = match place {
            // SAFETY: the cell holds so many bytes.
            ..=CELL_BYTES => Message::copy_of(unsafe { View::new(cell.bytes.get().cast(), place) }),
            _ => Self::read_slot(shared, place),
        }?;
        self.acknowledged = cell.consumed.load(Relaxed);
        self.received = self.received.wrapping_add(1);
        incoming.read.0.store(self.received, Relaxed);
        // A sender that is ahead has filled the next cell, which can come while this one is handled.
        let next = &raw const incoming.cells[self.received as usize % CELLS];
        sys::prepare_to_read(next);
        sys::prepare_to_read(next.wrapping_byte_add(LINE));
        Ok(message)
    }

    #[inline(never)]
    fn read_slot(shared: &Shared, place: usize) -> io::Result<Message> {
        let len = place & 0xffff;
        let from = shared.incoming_slot(place >> 16).filter(|_| len <= INLINE_SIZE);
        let from = from.ok_or(Malformed("a Send lies outside its ring"))?;
        // SAFETY: the slot holds `len` bytes.
        Message::copy_of(unsafe { View::new(from, len) })
    }
}

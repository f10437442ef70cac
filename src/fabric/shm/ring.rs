//! Sends, through the rings. Credits keep a sender from overtaking its receiver.

use super::layout::{CELL_BYTES, CELLS, Cell, Direction, LINE, Shared};
use crate::fabric::{INLINE_SIZE, write_plain};
use crate::message::Message;
use crate::sys::{self, View};
use crate::wire::Malformed;
use crate::wire::rpc::Xid;
use crate::wire::rpcrdma::Header;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[derive(Default)]
pub struct Rings {
    sent: u32,
    received: u32,
    /// How many of our Sends the peer says it has read.
    acknowledged: u32,
    /// The sequence number of the last Send in each slot.
    slots: [u32; CELLS],
    /// The slot that the next long Send is to have, unless the last Send has taken it,
    next_slot: usize,
    /// and the length of that one if so.
    taken_len: usize,
}

/// The next Send from the peer.
#[derive(Clone, Copy)]
pub struct NextSend<'a> {
    pub cell: &'a Cell,
    sequence: u32,
}

impl NextSend<'_> {
    #[inline(always)]
    pub fn has_arrived(self) -> bool {
        // Most Sends reach into the second line, which should be on its way with the first.
        sys::prepare_to_read(std::ptr::from_ref(self.cell).wrapping_byte_add(LINE));
        self.cell.sequence.load(Acquire) == self.sequence
    }
}

impl Rings {
    /// The first free slot, so that few pages are ever touched and those stay in the cache.
    fn free_slot(&self) -> Option<usize> {
        (0..CELLS).find(|&slot| self.is_free(slot))
    }

    fn is_free(&self, slot: usize) -> bool {
        self.sent.wrapping_sub(self.slots[slot]) >= self.sent.wrapping_sub(self.acknowledged)
    }

    fn take_slot(&mut self, len: usize) -> usize {
        let next = Some(self.next_slot).filter(|&slot| self.is_free(slot));
        let slot = next.or_else(|| self.free_slot()).unwrap_or(0);
        (self.slots[slot], self.taken_len) = (self.sent.wrapping_add(1), len);
        slot
    }

    /// After a long Send, takes the lines for the next from the peer's cache, while that reads this one.
    #[inline]
    pub fn prepare_next_slot(&mut self, shared: &Shared) {
        if let len @ 1.. = std::mem::take(&mut self.taken_len)
            && let Some(slot) = self.free_slot()
        {
            self.next_slot = slot;
            let start = shared.outgoing_slot(slot);
            for block in 0..len.div_ceil(4 * LINE) {
                (0..4).for_each(|line| {
                    sys::prepare_to_write(start.wrapping_add((4 * block + line) * LINE))
                });
            }
        }
    }

    #[inline(always)]
    fn next_free<'a>(&self, outgoing: &'a Direction) -> &'a Cell {
        &outgoing.cells[self.sent as usize % CELLS]
    }

    pub fn send(
        &mut self,
        outgoing: &Direction,
        shared: &Shared,
        pieces: &[&[u8]],
        confirmed: u32,
    ) {
        let place = self.write(shared, self.next_free(outgoing), pieces);
        self.publish(outgoing, place, confirmed);
    }

    /// Sends a message behind a plain header, if both fit in a cell. False does nothing.
    #[inline(always)]
    pub fn send_plain(
        &mut self,
        outgoing: &Direction,
        xid: Xid,
        credits: u32,
        message: &[u8],
    ) -> bool {
        let fits = (*sys::SHORT.start()..=CELL_BYTES - Header::MIN_LEN).contains(&message.len());
        if fits {
            // SAFETY: the cell has room for both.
            unsafe {
                write_plain(self.next_free(outgoing).bytes.get().cast(), xid, credits, message)
            };
            self.publish(outgoing, Header::MIN_LEN + message.len(), 0);
        }
        fits
    }

    #[inline(always)]
    fn publish(&mut self, outgoing: &Direction, place: usize, confirmed: u32) {
        let cell = self.next_free(outgoing);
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
    fn write(&mut self, shared: &Shared, cell: &Cell, pieces: &[&[u8]]) -> usize {
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        assert!(len <= INLINE_SIZE);
        let slot = (len > CELL_BYTES).then(|| self.take_slot(len));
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
    pub fn next_send<'a>(&self, incoming: &'a Direction) -> NextSend<'a> {
        let cell = &incoming.cells[self.received as usize % CELLS];
        NextSend { cell, sequence: self.received.wrapping_add(1) }
    }

    /// The bytes of a Send, if they are in its cell.
    #[inline(always)]
    pub fn in_cell(cell: &Cell) -> Option<View<'_>> {
        let place = cell.place.load(Relaxed) as usize;
        // SAFETY: the cell holds so many bytes.
        (place <= CELL_BYTES).then(|| unsafe { View::new(cell.bytes.get().cast(), place) })
    }

    /// A copy of them, if that needs no call.
    #[inline(always)]
    pub fn copy_from_cell(cell: &Cell) -> Option<Message> {
        const { assert!(CELL_BYTES >= sys::TINY) };
        // SAFETY: they begin the cell's bytes.
        unsafe { Message::short_copy_of_send(Self::in_cell(cell)?) }
    }

    /// The bytes of a Send that is in its slot.
    pub fn in_slot<'a>(shared: &'a Shared, cell: &Cell) -> Result<View<'a>, Malformed> {
        let place = cell.place.load(Relaxed) as usize;
        let len = place & 0xffff;
        let from = shared.incoming_slot(place >> 16).filter(|_| len <= INLINE_SIZE);
        // SAFETY: the slot holds `len` bytes.
        from.map(|from| unsafe { View::new(from, len) })
            .ok_or(Malformed("a Send lies outside its ring"))
    }

    /// The next Send has been copied out.
    #[inline(always)]
    pub fn release(&mut self, incoming: &Direction, NextSend { cell, sequence }: NextSend) {
        self.acknowledged = cell.consumed.load(Relaxed);
        self.received = sequence;
        incoming.read.0.store(self.received, Relaxed);
        // A sender that is ahead has filled the next cell, which can come while this one is handled.
        let next = &raw const incoming.cells[self.received as usize % CELLS];
        sys::prepare_to_read(next);
        sys::prepare_to_read(next.wrapping_byte_add(LINE));
    }
}

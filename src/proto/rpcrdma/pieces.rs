//! A call that comes in several pieces, because it is longer than one chunk may be.

use crate::budget::{self, Term};
use crate::message::{Message, Part, TailBuffer, TailWriter, count_copy};
use crate::pool::Heap;
use crate::wire::Malformed;
use crate::wire::control::CallNumber;
use std::io;

#[derive(Default)]
pub struct Pieces {
    /// What has come, unless the call has been accepted early.
    bytes: Message,
    pub len: usize,
    pub early: Option<Early>,
}

/// A call that was accepted before its last piece, for lack of memory. It opens with that piece, which
/// has its credit and its chunks for the reply.
pub struct Early {
    pub number: CallNumber,
    tail: TailWriter,
    pub answer: Answer,
}

/// What has become of such a call meanwhile.
pub enum Answer {
    NotYet,
    Declined,
    Reply(Message),
}

impl Pieces {
    pub fn add(&mut self, piece: &Message, limit: usize) -> io::Result<()> {
        self.len += piece.len();
        if self.len > limit {
            return Err(Malformed("a call is longer than RDMARPC_MAX_MESSAGE").into());
        }
        for slice in piece.all_slices() {
            count_copy(slice.len());
            match &self.early {
                Some(early) => early.tail.write(slice)?,
                None => self.bytes.push(Part::Heap(Heap::copy_of(slice)?)),
            }
        }
        self.bytes.charge_in_full();
        Ok(())
    }

    /// Whether the call is to be accepted now, since the memory budget has no room for `next` bytes more.
    pub fn is_full(&self, next: usize) -> bool {
        self.early.is_none()
            && (self.len + next > budget::share(Term::Lasting)
                || !budget::has_room(next, Term::Lasting))
    }

    /// Takes what has come, as the call `number`.
    pub fn take_start(&mut self, number: CallNumber) -> (Message, TailBuffer) {
        let tail = TailBuffer::default();
        self.early = Some(Early { number, tail: tail.writer(true), answer: Answer::NotYet });
        (std::mem::take(&mut self.bytes), tail)
    }

    /// Whether the next piece must wait until the last has been decoded.
    pub fn waits_for_decoder(&self) -> bool {
        self.early.as_ref().is_some_and(|early| early.tail.waiting() > Some(0))
    }

    /// The whole call, or else the number that it was accepted with and what has become of it.
    pub fn finish(self) -> Result<Message, (CallNumber, Answer)> {
        let Some(Early { number, tail, answer }) = self.early else { return Ok(self.bytes) };
        tail.finish();
        Err((number, answer))
    }
}

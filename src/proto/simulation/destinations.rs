//! The program's memory that a call names for its reply's large item, as `rdmarpc_clnt_place` does.

use super::content;
use super::coverage::Path;
use super::scenario::{LARGEST_REPLY, pick};
use super::wire::{CLIENT, Pinned};
use super::world::World;
use crate::fabric::{INLINE_SIZE, Memory};
use crate::message::Message;
use crate::pool::Span;
use fastrand::Rng;

/// A Write chunk has no more segments.
const MOST_PIECES: usize = 16;

/// About `room` bytes in one piece or several, or none if memory is short.
pub fn allocate(random: &mut Rng, memory: &Pinned, room: usize) -> Vec<Span> {
    if room == 0 {
        return Vec::new();
    }
    let pieces = pick(random, &[1, 1, 2, 3, MOST_PIECES, MOST_PIECES + 1]);
    let spans = (0..pieces).map(|_| memory.stage(room.div_ceil(pieces).next_multiple_of(4)));
    spans.collect::<Result<_, _>>().unwrap_or_default()
}

fn room(destination: &[Span]) -> usize {
    destination.iter().map(Span::len).sum()
}

impl World {
    /// Whether the link is to write the reply's large item into the call's destination.
    pub fn fits_destination(&self, index: usize) -> bool {
        let call = &self.calls[index];
        let item = content::item(call.plan.reply_len).len();
        call.destination.len() <= MOST_PIECES
            && (INLINE_SIZE..=room(&call.destination)).contains(&item)
    }

    /// Whether a standard server may find that the reply does not fit the call's chunks.
    pub fn may_outgrow_chunks(&self, index: usize) -> bool {
        let plan = self.calls[index].plan;
        plan.reply_len > LARGEST_REPLY
            || (1..content::item(plan.reply_len).len()).contains(&plan.room)
    }

    pub fn check_placement(&mut self, index: usize, reply: &Message) {
        let (call, standard) = (&self.calls[index], !self.scenario.terms.extended);
        let (placed, pieces) = (reply.borrows(), call.destination.len());
        let due = call.must_be_placed && !self.disturbed && !self.has_lacked_memory();
        assert!(placed || !due, "reply {index} is not in its destination");
        if placed {
            let item = content::item(call.plan.reply_len);
            let found = Message::lent(call.destination.iter().cloned()).to_vec();
            let words = item.len() & !3;
            assert!(found[..words] == reply.to_vec()[item][..words], "item {index} is misplaced");
        }
        self.reached.note_if(placed, if standard { Path::StandardPlaced } else { Path::Placed });
        self.reached.note_if(placed && pieces > 1, Path::PlacedInSegments);
        let outgrew =
            pieces > 0 && content::item(call.plan.reply_len).len() > room(&call.destination);
        self.reached.note_if(outgrew, Path::DestinationOutgrown);
    }

    /// Whether a server could reach some of this memory of the client's.
    pub fn is_leased(&self, spans: &[Span]) -> bool {
        let overlap = |one: &Span, other: &Span| {
            one.offset() < other.offset() + other.len() && other.offset() < one.offset() + one.len()
        };
        spans.iter().any(|span| {
            self.wires.iter().any(|wire| {
                wire.lock().ends[CLIENT].leases.values().any(|(leased, _)| overlap(leased, span))
            })
        })
    }
}

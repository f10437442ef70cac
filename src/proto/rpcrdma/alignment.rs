//! Where in its Reply chunk a reply to an rdmarpc peer begins: so far in that its first large item is
//! aligned for `O_DIRECT`. The segment that is returned says how far.

use crate::fabric::Memory;
use crate::message::Message;
use crate::pool::{DIRECT_ALIGNMENT, Span};
use crate::wire::rpcrdma::Segment;

/// The bytes to leave unused before a reply of `len` bytes with an item at `position`, in a chunk of
/// `room`. Chunks begin on a page.
pub fn reply_start(position: usize, len: usize, room: usize) -> usize {
    let start = (position & !3).wrapping_neg() % DIRECT_ALIGNMENT;
    if start + len <= room { start } else { 0 }
}

/// The part of `chunk` that is for `reply`.
pub fn place_reply(memory: &dyn Memory, reply: &Message, chunk: Segment) -> Segment {
    let room = chunk.length as usize;
    let start = start_in_place(memory, reply, chunk).unwrap_or_else(|| {
        reply.item().map_or(0, |item| reply_start(item.start, reply.len(), room))
    });
    chunk.slice(start, room - start)
}

/// Where the reply begins, if some of it was encoded into the chunk itself.
fn start_in_place(memory: &dyn Memory, reply: &Message, chunk: Segment) -> Option<usize> {
    let (place, mut position) = (memory.map(chunk)?, 0);
    for (part, range) in reply.pieces(0..reply.len()) {
        if let Some(span) = part.span().filter(|span| span.is_shared()) {
            return Some(span.offset() + range.start - position - place.offset());
        }
        position += range.len();
    }
    None
}

/// The reply of `len` bytes in `offered`, which the responder knows as `chunk`. An rdmarpc peer has
/// `returned` the segment that it used.
pub fn find_reply(
    offered: Span,
    chunk: Segment,
    returned: Option<&Segment>,
    len: usize,
) -> Option<Span> {
    let start = returned.map_or(0, |used| used.offset.wrapping_sub(chunk.offset) as usize);
    let end = start.checked_add(len).filter(|&end| len > 0 && end <= offered.len())?;
    Some(offered.slice(start..end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_must_lie_within_the_chunk_that_was_offered() {
        let offered = crate::pool::allocate(10_000).unwrap();
        let chunk = Segment { handle: 1, length: 10_000, offset: 1 << 20 };
        let start_of = |offset, len| {
            let reply = find_reply(offered.clone(), chunk, Some(&Segment { offset, ..chunk }), len);
            reply.map(|reply| reply.offset() - offered.offset())
        };
        assert_eq!(start_of(chunk.offset + 4000, 6000), Some(4000));
        assert_eq!(start_of(chunk.offset + 4000, 6001), None);
        assert_eq!(start_of(chunk.offset - 4, 8), None);
        assert_eq!(start_of(chunk.offset, 0), None);
    }
}

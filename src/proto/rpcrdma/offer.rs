//! The requester's side of chunks: choosing which bytes of a call to expose, and where.

use super::Terms;
use crate::fabric::Memory;
use crate::message::{Message, Part, count_copy};
use crate::pool::Span;
use crate::wire::rpcrdma::{Chunk, Segment};
use std::io;
use std::ops::Range;

/// The most segments in a Read list or a Write chunk. Linux's client uses as many.
pub const MAX_SEGMENTS: usize = 16;
/// A Read segment's length in the header.
const READ_SEGMENT_LEN: usize = 24;
/// Smaller pieces are not worth their round trips.
const SMALLEST_PIECE: usize = 16 << 10;

/// NFS-Ganesha asserts that no segment of a Write chunk or a Reply chunk is longer.
const LONGEST_STANDARD_SEGMENT: usize = 1 << 20;

/// The Write chunk or Reply chunk that offers `whole`. A standard peer gets shorter segments, unless
/// they would be too many.
pub fn chunk(terms: &Terms, whole: Chunk) -> Chunk {
    const LONGEST: usize = LONGEST_STANDARD_SEGMENT;
    let starts = |segment: &Segment| (0..segment.length.max(1) as usize).step_by(LONGEST);
    if terms.extended || whole.iter().map(|it| starts(it).len()).sum::<usize>() > MAX_SEGMENTS {
        return whole;
    }
    let cut =
        |it: Segment| starts(&it).map(move |at| it.slice(at, LONGEST.min(it.length as usize - at)));
    whole.into_iter().flat_map(cut).collect()
}

/// A chunk that takes as much of a header as the one for `spans` will.
pub fn placeholder(terms: &Terms, spans: &[Span]) -> Chunk {
    let segment = |span: &Span| Segment { length: span.len() as u32, ..Segment::default() };
    chunk(terms, spans.iter().map(segment).collect())
}

/// Stages up to `len` bytes, or fewer if memory is short.
pub fn stage_some(memory: &dyn Memory, mut len: usize) -> io::Result<Span> {
    loop {
        match memory.stage(len) {
            Err(_) if len > SMALLEST_PIECE => len = (len / 2).next_multiple_of(4),
            staged => return staged,
        }
    }
}

fn in_place<'a>(memory: &dyn Memory, part: &'a Part) -> Option<&'a Span> {
    part.span().filter(|span| memory.admit(span))
}

/// Between rdmarpc peers every large item is eligible for direct placement. Returns the items with
/// their positions, if the rest fits inline beside a header of `header_len`.
pub fn items(
    memory: &dyn Memory,
    terms: &Terms,
    message: &Message,
    header_len: usize,
) -> Option<Vec<(usize, Span)>> {
    let (mut items, mut position, mut inline) = (Vec::new(), 0, header_len);
    for (part, range) in message.pieces(0..message.len()) {
        match part {
            Part::Heap(_) => inline += range.len(),
            _ if position == 0 => return None,
            _ => {
                items.push((position, in_place(memory, part)?.clone()));
                inline += READ_SEGMENT_LEN;
            }
        }
        position += range.len();
    }
    let fits = inline <= terms.send_inline
        && items.len() <= MAX_SEGMENTS
        && position <= terms.largest_chunk;
    fits.then_some(items)
}

/// The segments of a position-zero chunk that holds `range` of the message. They hold only a start
/// of it if memory is short.
pub fn segments(
    memory: &dyn Memory,
    message: &Message,
    range: Range<usize>,
) -> io::Result<Vec<Span>> {
    let mut spans = Vec::new();
    let scattered = message.pieces(range.clone()).count() > MAX_SEGMENTS;
    let mut position = range.start;
    while position < range.end {
        let mut pieces = message
            .pieces(position..range.end)
            .map(|(part, range)| (in_place(memory, part), range));
        let span = match pieces.next() {
            Some((Some(span), range)) if !scattered => span.slice(range),
            first => {
                let copied = first
                    .into_iter()
                    .chain(pieces)
                    .take_while(|(span, _)| scattered || span.is_none());
                let wanted = copied.map(|(_, range)| range.len()).sum();
                let span = match stage_some(memory, wanted) {
                    Err(_) if !spans.is_empty() => break,
                    staged => staged?,
                };
                let mut filled = 0;
                for slice in message.slices(position..position + span.len()) {
                    span.write(filled, slice);
                    filled += slice.len();
                }
                count_copy(filled);
                if filled < wanted {
                    spans.push(span);
                    break;
                }
                span
            }
        };
        position += span.len();
        spans.push(span);
    }
    Ok(spans)
}

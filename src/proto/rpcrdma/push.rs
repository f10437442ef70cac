//! Writing a reply into the chunks that the requester offered (RFC 8166, section 3.4.6).

use crate::fabric::{Link, Memory};
use crate::message::{Message, count_copy};
use crate::wire::rpcrdma::Segment;
use std::io;
use std::ops::Range;

/// Writes `ranges` of `message` into `chunk`, which must have room, and leaves each of its segments
/// with the length used. The Writes go out with the link's next Send.
pub fn push(
    link: &mut dyn Link,
    memory: &dyn Memory,
    message: &Message,
    ranges: &[Range<usize>],
    chunk: &mut [Segment],
) -> io::Result<()> {
    let mut pieces = ranges.iter().flat_map(|range| message.pieces(range.clone()));
    let mut piece = pieces.next();
    for segment in chunk {
        let mapped = piece.as_ref().and_then(|_| memory.map(*segment));
        let mut used = 0;
        while let Some((part, range)) = piece.as_mut().filter(|_| used < segment.length as usize) {
            let len = range.len().min(segment.length as usize - used).min(memory.largest_chunk());
            let now = range.start..range.start + len;
            let bytes = part.view().slice(now.clone());
            match (&mapped, part.span()) {
                (_, Some(span)) if memory.admit(span) => {
                    link.write(span.slice(now), segment.slice(used, len))?
                }
                (Some(remote), _) => {
                    count_copy(len);
                    remote.write(used, bytes);
                }
                (None, _) => {
                    let staged = memory.stage_unexposed(len)?;
                    count_copy(len);
                    staged.write(0, bytes);
                    link.write(staged, segment.slice(used, len))?;
                }
            }
            used += len;
            range.start += len;
            if range.start == range.end {
                piece = pieces.next();
            }
        }
        segment.length = used as u32;
    }
    Ok(())
}

//! Writing a reply into the chunks that the requester offered (RFC 8166, section 3.4.6).

use crate::budget::Term;
use crate::fabric::{Link, Memory};
use crate::message::{Message, count_copy};
use crate::pool::Span;
use crate::wire::rpcrdma::Segment;
use smallvec::SmallVec;
use std::io;
use std::ops::Range;

/// The RDMA Writes of one answer. None is posted until there is memory for all: a reply that takes
/// the stream instead could overtake them, and the requester would revoke their chunk.
#[derive(Default)]
pub struct Writes(SmallVec<[(Span, Segment); 4]>);

impl Writes {
    /// They go out with the link's next Send.
    pub fn post(self, link: &mut dyn Link) -> io::Result<()> {
        self.0.into_iter().try_for_each(|(from, to)| link.write(from, to))
    }
}

/// Adds the `writes` that put `ranges` of `message` into `chunk`, which must have room, and leaves
/// each of its segments with the length used. A chunk that is mapped is written at once.
pub fn push(
    link: &mut dyn Link,
    Writes(writes): &mut Writes,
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
            if mapped
                .as_ref()
                .is_some_and(|remote| !memory.touch(&remote.slice(used..used + len), Term::Brief))
            {
                return Err(io::Error::new(
                    io::ErrorKind::OutOfMemory,
                    "the memory budget is used up",
                ));
            }
            match (&mapped, part.span()) {
                (Some(_), Some(span)) if memory.admit(span) => {
                    link.write(span.slice(now), segment.slice(used, len))?
                }
                (None, Some(span)) if memory.admit(span) => {
                    writes.push((span.slice(now), segment.slice(used, len)))
                }
                (Some(remote), _) => {
                    count_copy(len);
                    remote.write(used, bytes);
                }
                (None, _) => {
                    let staged = memory.stage_unexposed(len)?;
                    count_copy(len);
                    staged.write(0, bytes);
                    writes.push((staged, segment.slice(used, len)));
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

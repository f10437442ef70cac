//! Fetching a call's Read chunks, and putting the call back together (RFC 8166, section 3.4.5).

use crate::fabric::{Link, Memory, Serial};
use crate::message::{ITEM_TAIL, Message, Part};
use crate::pool::Span;
use crate::wire::Malformed;
use crate::wire::rpcrdma::{Header, Kind, ReadSegment};
use std::io;

/// The segments of each Read chunk.
fn chunks(reads: &[ReadSegment]) -> impl Iterator<Item = &[ReadSegment]> {
    reads.chunk_by(|one, next| one.position == next.position)
}

pub fn chunk_len(chunk: &[ReadSegment]) -> usize {
    chunk.iter().map(|segment| segment.target.length as usize).sum()
}

/// Checks that every chunk has a place in the call, and that together they hold at most `limit`.
pub fn check(header: &Header, inline_len: usize, limit: usize) -> Result<(), Malformed> {
    if chunk_len(&header.reads) > limit {
        return Err(Malformed("its Read chunks are too long"));
    }
    let mut chunks = chunks(&header.reads).peekable();
    let mut left = match (header.kind, chunks.next_if(|chunk| chunk[0].position == 0)) {
        (Kind::Msg, None) => inline_len,
        (Kind::NoMsg | Kind::Piece, Some(whole)) => chunk_len(whole),
        _ => return Err(Malformed("its position-zero chunk does not suit its procedure")),
    };
    let mut end = 0;
    for chunk in chunks {
        let position = chunk[0].position as usize;
        let gap = position.checked_sub(end).filter(|_| position > 0 && position.is_multiple_of(4));
        left = gap
            .and_then(|gap| left.checked_sub(gap))
            .ok_or(Malformed("a Read chunk has no place in its call"))?;
        end = position + chunk_len(chunk).next_multiple_of(4);
    }
    Ok(())
}

/// A call whose chunks stay with the client until the program decodes them.
pub struct Unread {
    pub(super) reads: Vec<ReadSegment>,
    pub(super) inline: Message,
}

impl Unread {
    /// Where in the call the first chunk begins.
    pub fn start(&self) -> usize {
        self.reads[0].position as usize
    }

    /// Where the call ends.
    pub fn end(&self) -> usize {
        let padded = chunks(&self.reads).map(|chunk| chunk_len(chunk).next_multiple_of(4));
        self.inline.len() + padded.sum::<usize>()
    }

    /// The whole call.
    pub fn assemble(self, pull: Pull) -> io::Result<Message> {
        pull.assemble(self.inline)
    }
}

/// Read chunks on their way.
#[derive(Default)]
pub struct Pull {
    chunks: Vec<(usize, Message)>,
    /// They have arrived when the link has finished this.
    pub serial: Serial,
}

impl Pull {
    /// `reads` must have passed [`check`]. Nothing is posted unless there is memory for all, which
    /// must be locked memory unless it `is_next` to be accepted. `destination` is for the call's
    /// bytes from the first chunk on, as far as it reaches.
    pub(super) fn start(
        link: &mut dyn Link,
        memory: &dyn Memory,
        reads: &[ReadSegment],
        is_next: bool,
        destination: &Message,
    ) -> io::Result<Self> {
        let (mut pulled, mut transfers) = (Vec::new(), Vec::new());
        for chunk in chunks(reads) {
            let mut bytes = Message::default();
            let mapped: Option<Vec<Span>> =
                chunk.iter().map(|segment| memory.map_to_read(segment.target)).collect();
            if let Some(spans) = mapped {
                spans.into_iter().for_each(|span| link.take_chunk(span, &mut bytes));
            } else {
                let (offset, len) =
                    ((chunk[0].position - reads[0].position) as usize, chunk_len(chunk));
                bytes.append(destination, offset..offset + len)?;
                if let left @ 1.. = len - bytes.len() {
                    let block = memory.stage_sink(left + ITEM_TAIL, is_next)?;
                    bytes.push(Part::Staged(block.with_len(left)));
                }
                let mut start = 0;
                for ReadSegment { target, .. } in chunk {
                    let mut done = 0;
                    for (part, range) in bytes.pieces(start..start + target.length as usize) {
                        let (sink, len) = (part.span().expect("none is a heap"), range.len());
                        transfers.push((sink.slice(range), target.slice(done, len)));
                        done += len;
                    }
                    start += done;
                }
            }
            pulled.push((chunk[0].position as usize, bytes));
        }
        let serial = if transfers.is_empty() { Serial::default() } else { link.read(&transfers)? };
        Ok(Self { chunks: pulled, serial })
    }

    /// The whole call, from the chunks and the bytes that came inline.
    pub(super) fn assemble(self, inline: Message) -> io::Result<Message> {
        let mut chunks = self.chunks.into_iter().peekable();
        let reduced =
            chunks.next_if(|(position, _)| *position == 0).map_or(inline, |(_, whole)| whole);
        if chunks.peek().is_none() {
            return Ok(reduced);
        }
        let (mut call, mut taken) = (Message::default(), 0);
        for (position, chunk) in chunks {
            let gap = position - call.len();
            call.append(&reduced, taken..taken + gap)?;
            taken += gap;
            call.extend(chunk)?;
            call.pad()?;
        }
        call.append(&reduced, taken..reduced.len())?;
        Ok(call)
    }
}

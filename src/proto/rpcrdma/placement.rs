//! Dividing a reply between its Send and the chunks that its call offered.

use super::alignment::place_reply;
use super::binding::Binding;
use super::push::{Writes, push};
use super::{Terms, encoded, send};
use crate::fabric::{Link, Memory, Serial};
use crate::message::Message;
use crate::wire::rpc::Xid;
use crate::wire::rpcrdma::{Chunk, Header, Kind, ReadSegment, chunk_len};
use smallvec::SmallVec;
use std::io;
use std::ops::Range;

/// The chunks that a call offers for its reply.
#[derive(Default)]
pub struct Offered {
    pub writes: Vec<Chunk>,
    /// What may go in those, for a standard peer. An rdmarpc peer gets the first large item there.
    pub binding: Option<Binding>,
    pub reply: Option<Chunk>,
    /// The reply may invalidate it (RFC 8797, section 4.1).
    pub sole_handle: Option<u32>,
}

impl Offered {
    /// Sends a reply. `None` if it does not fit what was offered.
    pub fn transmit(
        self,
        link: &mut dyn Link,
        memory: &dyn Memory,
        terms: &Terms,
        (xid, credits): (Xid, u32),
        message: &Message,
    ) -> io::Result<Option<Serial>> {
        let mut eligible = self.binding.map(|binding| binding.items(message)).unwrap_or_default();
        let mut reads = Vec::new();
        if let Some((chunk, item)) = self.writes.first().zip(message.item())
            && terms.extended
            && item.len() <= chunk_len(chunk)
        {
            // An empty Read chunk tells where it belongs.
            reads.push(ReadSegment { position: item.start as u32, target: Default::default() });
            eligible.push(item);
        }
        let mut header = Header {
            reads,
            writes: self.writes,
            reply: self.reply,
            ..Header::new(xid, credits, Kind::Msg)
        };
        // What is left when the placed items and their padding are taken out.
        let (mut rest, mut start) = (SmallVec::<[Range<usize>; 2]>::new(), 0);
        for (item, chunk) in
            eligible.iter().zip(&header.writes).filter(|(_, chunk)| !chunk.is_empty())
        {
            if item.len() > chunk_len(chunk) {
                return Ok(None);
            }
            rest.push(start..item.start);
            start = item.end.next_multiple_of(4).min(message.len());
        }
        rest.push(start..message.len());
        let rest_len: usize = rest.iter().map(Range::len).sum();
        let mut head = encoded(&header);
        let inline = head.bytes().len() + rest_len <= terms.send_inline;
        if !inline
            && terms.extended
            && header.writes.is_empty()
            && let Some([only]) = header.reply.as_deref_mut()
        {
            *only = place_reply(memory, message, *only);
        }
        if !inline && header.reply.as_deref().is_none_or(|chunk| chunk_len(chunk) < rest_len) {
            return Ok(None);
        }
        if header.reply.is_some() || !header.writes.is_empty() {
            let mut writes = Writes::default();
            for (index, chunk) in header.writes.iter_mut().enumerate() {
                push(
                    link,
                    &mut writes,
                    memory,
                    message,
                    eligible.get(index..=index).unwrap_or_default(),
                    chunk,
                )?;
            }
            if let Some(chunk) = &mut header.reply {
                push(link, &mut writes, memory, message, if inline { &[] } else { &rest }, chunk)?;
            }
            writes.post(link)?;
            if !inline {
                header.kind = Kind::NoMsg;
                rest.clear();
            }
            head = encoded(&header);
        }
        let holds_memory = !inline || !header.writes.is_empty() || message.borrows();
        let slices = rest.iter().flat_map(|range| message.slices(range.clone()));
        if let Some(handle) = self.sole_handle {
            link.invalidate_remotely(handle);
        }
        send(link, &head, slices, holds_memory).map(Some)
    }
}

//! The requester's side of a Write chunk in the program's memory (RFC 8166, section 3.4.6).

use super::Terms;
use super::binding::Binding;
use super::offer::MAX_SEGMENTS;
use crate::fabric::{INLINE_SIZE, Memory};
use crate::message::Message;
use crate::pool::Span;
use crate::wire::Malformed;
use crate::wire::rpcrdma::{Header, chunk_len};
use std::io;

pub fn room(destination: &[Span]) -> usize {
    destination.iter().map(Span::len).sum()
}

/// Whether `destination` is to be offered as a Write chunk with `call`.
pub fn can_offer(memory: &dyn Memory, terms: &Terms, call: &Message, destination: &[Span]) -> bool {
    (terms.extended || Binding::of(call).is_some())
        && destination.len() <= MAX_SEGMENTS
        && (INLINE_SIZE..=terms.max_message).contains(&room(destination))
        && destination.iter().all(|span| memory.admit_sink(span))
}

/// The whole reply to `call`, from the `reduced` one and what `header` says is in `destination`.
pub fn restore(
    call: &Message,
    header: &Header,
    reduced: Message,
    destination: Vec<Span>,
) -> io::Result<Message> {
    let written = header.writes.first().map_or(0, |chunk| chunk_len(chunk));
    if written == 0 {
        return Ok(reduced);
    }
    let destination = Message::lent(destination);
    let item = match header.reads.first() {
        Some(only) => Some(only.position as usize..only.position as usize + written),
        // The binding finds an item by what comes before it, if the reply is long enough to hold it.
        None => {
            let mut padded = reduced.slice(0..reduced.len())?;
            padded.append(&destination, 0..destination.len())?;
            padded.pad()?;
            Binding::of(call).and_then(|binding| binding.items(&padded).first().cloned())
        }
    };
    let fits = |item: &std::ops::Range<usize>| {
        (4..=reduced.len()).contains(&item.start) && item.len() <= written.min(destination.len())
    };
    let item = item.filter(fits).ok_or(Malformed("a Write chunk has no place in its reply"))?;
    let mut reply = reduced.slice(0..item.start)?;
    reply.append(&destination, 0..item.len())?;
    reply.pad()?;
    reply.append(&reduced, item.start..reduced.len())?;
    Ok(reply)
}

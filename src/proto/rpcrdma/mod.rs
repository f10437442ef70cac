//! RPC-over-RDMA version 1 (RFC 8166) on any fabric.
//!
//! [`Requester`] and [`Responder`] are state machines. They borrow the link for each event, so that
//! one link can carry both. An error from either means that the link must be given up.

mod alignment;
pub mod binding;
mod credits;
mod destination;
mod exchanges;
mod offer;
mod pieces;
mod placement;
mod pull;
mod push;
mod requester;
mod responder;
mod reverse;
mod staging;
#[cfg(test)]
mod tests;
mod unconfirmed;

pub use alignment::reply_start;
pub use pull::Pull;
pub use requester::{Outcome, Requester, Transfer};
pub use responder::{Arrived, Delivery, Missing, OpenCall, Responder};
pub use reverse::{Answer, REVERSE_CREDITS, ReverseRequester, ReverseResponder};
pub use staging::Staging;

use crate::fabric::{FIRST_RECEIVES, INLINE_SIZE, Link, MAX_RECEIVES, Serial};
use crate::message::Message;
use crate::pool::Heap;
use crate::sys::View;
use crate::wire::Writer;
use crate::wire::private_data::PrivateData;
use crate::wire::rpc::Xid;
use crate::wire::rpcrdma::Header;
use std::io;

/// Where standard servers listen (RFC 8267, section 9).
pub const STANDARD_PORT: u16 = 20049;

/// What the two ends of a link have agreed.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The longest Send to make, and to expect.
    pub send_inline: usize,
    pub receive_inline: usize,
    /// The peer is rdmarpc, and has a TCP connection beside the link.
    pub extended: bool,
    /// The most that the responder pulls for one Send.
    pub largest_chunk: usize,
    pub max_message: usize,
    /// The credits that hold until the first reply.
    pub first_credits: usize,
    /// The most credits that the responder grants.
    pub most_credits: usize,
    /// The most pieces of one message that the requester has in flight.
    pub most_pieces: usize,
}

impl Terms {
    /// Between two rdmarpc peers.
    pub fn extended(largest_chunk: usize) -> Self {
        let max_message = crate::config::config().max_message;
        Self {
            send_inline: INLINE_SIZE,
            receive_inline: INLINE_SIZE,
            extended: true,
            first_credits: FIRST_RECEIVES,
            largest_chunk,
            max_message,
            most_credits: MAX_RECEIVES,
            // One travels while each end copies another.
            most_pieces: 3,
        }
    }

    /// What is left of them for the engine on `link`.
    fn on(self, link: &dyn Link) -> Self {
        let [send_inline, receive_inline] =
            [self.send_inline, self.receive_inline].map(|it| it - link.overhead());
        Self { send_inline, receive_inline, ..self }
    }

    /// Pure RFC 8166, with a peer that has said this.
    pub fn standard(peer: PrivateData) -> Self {
        Self {
            send_inline: peer.receive_size.min(INLINE_SIZE),
            receive_inline: peer.send_size.min(INLINE_SIZE),
            extended: false,
            first_credits: 1,
            // There is no other way for a reply, so each call must be able to lock a mebibyte for it.
            most_credits: (crate::sys::lockable_memory() >> 21)
                .clamp(FIRST_RECEIVES, MAX_RECEIVES - REVERSE_CREDITS),
            ..Self::extended(crate::pool::LARGEST_CHUNK)
        }
    }
}

/// Sends a message with no chunks, if it is in one piece and fits. `None` does nothing.
#[inline(always)]
fn send_plain(
    link: &mut dyn Link,
    terms: &Terms,
    (xid, credits): (Xid, u32),
    message: &Message,
    prompt: bool,
) -> Option<io::Result<Serial>> {
    let bytes = message.in_one_piece()?;
    if Header::MIN_LEN + bytes.len() > terms.send_inline {
        return None;
    }
    Some(link.send_plain(xid, credits, bytes, prompt))
}

fn encoded(header: &Header) -> Writer {
    let mut bytes = Writer::default();
    header.write(&mut bytes);
    bytes
}

/// Sends `header` and the bytes of a message that are in no chunk.
fn send<'a>(
    link: &mut dyn Link,
    header: &Writer,
    mut inline: impl Iterator<Item = View<'a>>,
    prompt: bool,
) -> io::Result<Serial> {
    let mut gathered = Heap::with_capacity(INLINE_SIZE)?;
    inline.try_for_each(|piece| gathered.extend(piece))?;
    link.send(&[header.bytes(), &gathered], prompt)
}

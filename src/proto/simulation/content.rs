//! The bytes of calls and replies, and the shapes that encoders give them.

use super::wire::Pinned;
use crate::fabric::Memory;
use crate::message::{Message, Part};
use crate::pool::{Heap, Span};
use crate::wire::Writer;
use crate::wire::rpc::{self, CallHeader, Xid};
use fastrand::Rng;
use once_cell::sync::Lazy;
use std::ops::Range;

/// The shortest message, and the longest.
pub const LENGTHS: [usize; 2] = [32, if cfg!(miri) { 48 << 10 } else { 400 << 10 }];
/// After a reply's header and the item's length.
const ITEM_START: usize = 28;

/// `head`, and then bytes that differ from those of every other message.
fn fill(head: &Writer, xid: Xid, len: usize) -> Vec<u8> {
    static NOISE: Lazy<Vec<u8>> =
        Lazy::new(|| crate::fabric::tests::pattern(LENGTHS[1] + (8 << 10), 0));
    let start = xid.0 as usize % 64 * 101 + len % 997;
    [head.bytes(), &NOISE[start..][..len - head.bytes().len()]].concat()
}

pub fn call(header: CallHeader, len: usize) -> Vec<u8> {
    fill(Writer::default().words(header.words()), header.xid, len)
}

/// Where a reply of this length has its one opaque item, which padding and other results may follow.
pub fn item(len: usize) -> Range<usize> {
    let after = if len > 100 { [0, 4, 40][len / 4 % 3] } else { 0 };
    ITEM_START..len - after - len / 4 % 4
}

pub fn reply(xid: Xid, len: usize) -> Vec<u8> {
    let item = item(len);
    let mut bytes = fill(rpc::accepted(xid, 0).words([item.len() as u32]), xid, len);
    bytes[item.end..item.end.next_multiple_of(4)].fill(0);
    bytes
}

/// Notes a reply's item as the encoder does, if it is large.
pub fn note_item(reply: &mut Message) {
    let item = item(reply.len());
    if item.len() >= Heap::SMALL {
        reply.set_item(item.start..item.end & !3);
    }
}

/// `bytes` in parts of every kind, as an encoder might leave them, and the parts that are lent.
pub fn scatter(
    random: &mut Rng,
    memory: &Pinned,
    bytes: &[u8],
    lends: bool,
) -> (Message, Vec<Span>) {
    let (mut message, mut lent) = (Message::default(), Vec::new());
    let parts = [1, 2, 3, 20][random.usize(..4)];
    while message.len() < bytes.len() {
        let rest = &bytes[message.len()..];
        let most = if message.len() == 0 { 64 } else { 2 * bytes.len() / parts };
        let piece = &rest[..rest.len().min(random.usize(..=most) / 4 * 4 + 4)];
        let span = (message.len() > 0 && random.u8(..4) > 0).then(|| memory.stage(piece.len()));
        let span = span.and_then(Result::ok).inspect(|span| span.write(0, piece));
        message.push(match span {
            Some(span) if lends && random.bool() => {
                lent.push(span.clone());
                Part::Lent(span)
            }
            Some(span) => Part::Staged(span),
            None => Part::Heap(Heap::copy_of(piece).unwrap()),
        });
    }
    (message, lent)
}

//! Replies that the requester may not have, to be sent over TCP if the link fails.

use crate::fabric::{INLINE_SIZE, Serial};
use crate::message::Message;
use std::collections::VecDeque;

/// Room for this many of each kind is made at once, so that a late completion causes no allocation.
const USUAL: usize = 20;
/// A lean link confirms only longer replies at once, so these must not keep their buffers.
const SHORT: usize = 36;
/// No reply is shorter (RFC 5531, section 9).
const SHORTEST: usize = 20;

#[derive(Clone, Copy)]
struct ShortReply {
    serial: Serial,
    len: u32,
    bytes: [u8; SHORT],
}

#[derive(Default)]
pub struct Unconfirmed {
    /// They are confirmed only when their room is needed.
    short: VecDeque<ShortReply>,
    whole: VecDeque<(Serial, Message)>,
}

impl Unconfirmed {
    #[inline(always)]
    pub fn has_buffers(&self) -> bool {
        !self.whole.is_empty()
    }

    pub fn any_after(&self, finished: Serial) -> bool {
        self.short.back().is_some_and(|reply| reply.serial > finished)
            || self.whole.back().is_some_and(|(serial, _)| *serial > finished)
    }

    pub fn any_longer_than(&self, len: usize) -> bool {
        self.whole.iter().any(|(_, reply)| reply.len() > len)
    }

    /// Of those that did not go inline.
    pub fn long_bytes(&self) -> usize {
        self.whole.iter().map(|(_, reply)| reply.len()).filter(|&len| len > INLINE_SIZE).sum()
    }

    /// Keeps a reply, when all up to `finished` have arrived.
    #[inline(never)]
    pub fn push(&mut self, serial: Serial, reply: Message, finished: Serial) {
        let Some(bytes) = reply.plain().filter(|it| (SHORTEST..=SHORT).contains(&it.len())) else {
            return self.push_whole(serial, reply);
        };
        if self.short.len() == self.short.capacity() {
            self.make_room(finished);
        }
        self.short.push_back(ShortReply { serial, len: bytes.len() as u32, bytes: [0; SHORT] });
        if let Some(ShortReply { bytes: copy, .. }) = self.short.back_mut() {
            let rest = bytes.len() - SHORTEST;
            copy[rest..][..SHORTEST].copy_from_slice(&bytes[rest..]);
            copy[..SHORTEST].copy_from_slice(&bytes[..SHORTEST]);
        }
        reply.recycle();
    }

    #[inline(never)]
    fn push_whole(&mut self, serial: Serial, reply: Message) {
        if self.whole.capacity() == 0 {
            self.whole.reserve_exact(USUAL);
        }
        self.whole.push_back((serial, reply));
    }

    #[cold]
    fn make_room(&mut self, finished: Serial) {
        self.short.drain(..self.short.partition_point(|reply| reply.serial <= finished));
        if self.short.capacity() == 0 {
            self.short.reserve_exact(USUAL);
        }
    }

    /// Frees the buffers of those that have arrived.
    #[inline(never)]
    pub fn confirm(&mut self, finished: Serial) {
        while self.whole.front().is_some_and(|(serial, _)| *serial <= finished) {
            self.whole.pop_front();
        }
    }

    /// In order. Without those for which there is no memory, whose calls then time out.
    pub fn into_replies(self, finished: Serial) -> impl Iterator<Item = Message> {
        let copy = |ShortReply { serial, len, bytes }| {
            Some((serial, Message::copy_of(&bytes[..len as usize]).ok()?))
        };
        let short = self.short.into_iter().filter(|it| it.serial > finished).filter_map(copy);
        let mut all: Vec<_> = short.chain(self.whole).filter(|it| it.0 > finished).collect();
        all.sort_by_key(|(serial, _)| serial.0);
        all.into_iter().map(|(_, reply)| reply)
    }
}

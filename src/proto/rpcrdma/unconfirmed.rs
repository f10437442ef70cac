//! Replies that the requester may not have, to be sent over TCP if the link fails.

use crate::fabric::{INLINE_SIZE, Link, Serial};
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
    /// Its first bytes and its last, which may overlap.
    start: [u8; SHORTEST],
    end: [u8; SHORT - SHORTEST],
}

impl ShortReply {
    #[inline(always)]
    fn of(serial: Serial, bytes: &[u8]) -> Option<Self> {
        let (len, (start, end)) = (bytes.len() as u32, (bytes.first_chunk()?, bytes.last_chunk()?));
        (bytes.len() <= SHORT).then_some(Self { serial, len, start: *start, end: *end })
    }

    fn message(&self) -> Option<Message> {
        let (mut bytes, len) = ([0; SHORT], self.len as usize);
        bytes[..SHORTEST].copy_from_slice(&self.start);
        bytes[len - self.end.len()..len].copy_from_slice(&self.end);
        Message::copy_of(&bytes[..len]).ok()
    }
}

#[derive(Default)]
pub struct Unconfirmed {
    /// They are confirmed only when their room is needed.
    short: Vec<ShortReply>,
    whole: VecDeque<(Serial, Message)>,
}

impl Unconfirmed {
    #[inline(always)]
    pub fn has_buffers(&self) -> bool {
        !self.whole.is_empty()
    }

    pub fn any_after(&self, finished: Serial) -> bool {
        self.short.last().is_some_and(|reply| reply.serial > finished)
            || self.whole.back().is_some_and(|(serial, _)| *serial > finished)
    }

    pub fn any_longer_than(&self, len: usize) -> bool {
        self.whole.iter().any(|(_, reply)| reply.len() > len)
    }

    /// Of those that did not go inline.
    pub fn long_bytes(&self) -> usize {
        self.whole.iter().map(|(_, reply)| reply.len()).filter(|&len| len > INLINE_SIZE).sum()
    }

    /// Keeps a reply that `link` has sent.
    #[inline(always)]
    pub fn push(&mut self, serial: Serial, reply: Message, link: &dyn Link) {
        if self.short.len() < self.short.capacity()
            && let Some(short) = reply.plain().and_then(|bytes| ShortReply::of(serial, bytes))
        {
            self.short.push(short);
            return reply.recycle();
        }
        self.push_any(serial, reply, link);
    }

    #[inline(never)]
    fn push_any(&mut self, serial: Serial, reply: Message, link: &dyn Link) {
        match reply.plain().and_then(|bytes| ShortReply::of(serial, bytes)) {
            Some(short) => {
                self.make_room(link.acknowledged());
                self.short.push(short);
            }
            None => self.push_whole(serial, reply),
        }
    }

    fn push_whole(&mut self, serial: Serial, reply: Message) {
        if self.whole.capacity() == 0 {
            self.whole.reserve_exact(USUAL);
        }
        self.whole.push_back((serial, reply));
    }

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
        let copy = |short: ShortReply| Some((short.serial, short.message()?));
        let short = self.short.into_iter().filter(|it| it.serial > finished).filter_map(copy);
        let mut all: Vec<_> = short.chain(self.whole).filter(|it| it.0 > finished).collect();
        all.sort_by_key(|(serial, _)| serial.0);
        all.into_iter().map(|(_, reply)| reply)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_reply_is_kept_whole_at_each_length() {
        let bytes: Vec<u8> = (1..=2 * SHORT as u8).collect();
        for len in 0..bytes.len() {
            let kept = ShortReply::of(Serial(1), &bytes[..len]).map(|it| it.message().unwrap());
            let wanted = (SHORTEST..=SHORT).contains(&len).then(|| bytes[..len].to_vec());
            assert_eq!(kept.map(|message| message.to_vec()), wanted);
        }
    }
}

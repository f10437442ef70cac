//! Replies that the requester may not have, to be sent over TCP if the link fails.

use crate::fabric::Serial;
use crate::message::Message;
use std::collections::VecDeque;

/// Room for this many is made at once, so that a late completion causes no allocation.
const USUAL: usize = 20;
/// A lean link confirms only longer replies at once, so these must not keep their buffers.
const SHORT: usize = 39;

enum Kept {
    Short(u8, [u8; SHORT]),
    Whole(Message),
}

#[derive(Default)]
pub struct Unconfirmed(VecDeque<(Serial, Kept)>);

impl Unconfirmed {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any_after(&self, finished: Serial) -> bool {
        self.0.back().is_some_and(|(serial, _)| *serial > finished)
    }

    pub fn any_longer_than(&self, len: usize) -> bool {
        self.0.iter().any(|(_, kept)| matches!(kept, Kept::Whole(reply) if reply.len() > len))
    }

    /// Of those that did not go inline.
    pub fn long_bytes(&self) -> usize {
        let len =
            |(_, kept): &(_, Kept)| if let Kept::Whole(reply) = kept { reply.len() } else { 0 };
        self.0.iter().map(len).filter(|&len| len > crate::fabric::INLINE_SIZE).sum()
    }

    #[inline(always)]
    pub fn push(&mut self, serial: Serial, reply: Message) {
        if self.0.capacity() == 0 {
            self.0.reserve_exact(USUAL);
        }
        let kept = match reply.in_one_piece().filter(|bytes| bytes.len() <= SHORT) {
            Some(bytes) => {
                let mut copy = [0; SHORT];
                copy[..bytes.len()].copy_from_slice(bytes);
                Kept::Short(bytes.len() as u8, copy)
            }
            None => Kept::Whole(reply),
        };
        self.0.push_back((serial, kept));
    }

    #[inline(always)]
    pub fn confirm(&mut self, finished: Serial) {
        while self.0.front().is_some_and(|(serial, _)| *serial <= finished) {
            self.0.pop_front();
        }
    }

    /// Without those for which there is no memory, whose calls then time out.
    pub fn into_replies(self) -> impl Iterator<Item = Message> {
        self.0.into_iter().filter_map(|(_, kept)| match kept {
            Kept::Short(len, bytes) => Message::copy_of(&bytes[..len.into()]).ok(),
            Kept::Whole(reply) => Some(reply),
        })
    }
}

//! What a message carries so that a large item can arrive in the program's own memory.

use super::body::Direct;
use super::{Message, Part};
use crate::pool::{Heap, Span};
use std::io;
use std::ops::Range;

/// The rest of a call, which is still in the client's memory.
pub trait Remainder: Send {
    fn len(&self) -> usize;

    /// Waits for the bytes. The first of them go to `destination`, if they can.
    fn fetch(self: Box<Self>, destination: Vec<Span>) -> io::Result<Message>;
}

impl Message {
    /// The program's memory, as a message.
    pub fn lent(spans: impl IntoIterator<Item = Span>) -> Self {
        let mut message = Self::default();
        spans.into_iter().for_each(|span| message.push(Part::Lent(span)));
        message
    }

    /// Adds zeros up to a whole word.
    pub fn pad(&mut self) -> io::Result<()> {
        if !self.len().is_multiple_of(4) {
            self.push(Part::Heap(Heap::copy_of(&[0; 4][self.len() % 4..])?));
        }
        Ok(())
    }

    /// Where its first large item is, but for any bytes after the last whole word.
    pub fn item(&self) -> Option<Range<usize>> {
        let item = self.item.start as usize..self.item.end as usize;
        (!item.is_empty() && item.end <= self.len()).then_some(item)
    }

    /// As the encoder does, for tests that may not use `unsafe`.
    #[cfg(test)]
    pub fn set_item(&mut self, item: Range<usize>) {
        self.item = item.start as u32..item.end as u32;
    }

    pub fn set_destination(&mut self, spans: Vec<Span>) {
        self.direct = (!spans.is_empty()).then(|| Direct::Destination(spans).into());
    }

    /// For a client's call.
    #[inline(always)]
    pub fn has_destination(&self) -> bool {
        self.direct.is_some()
    }

    pub fn take_destination(&mut self) -> Option<Vec<Span>> {
        self.direct.as_ref()?;
        let Direct::Destination(spans) = *self.direct.take()? else { return None };
        Some(spans)
    }

    pub fn set_remainder(&mut self, remainder: Box<dyn Remainder>) {
        self.direct = Some(Direct::Remainder(remainder).into());
    }

    pub(super) fn take_remainder(&mut self) -> Option<Box<dyn Remainder>> {
        match *self.direct.take_if(|it| matches!(**it, Direct::Remainder(_)))? {
            Direct::Remainder(remainder) => Some(remainder),
            _ => None,
        }
    }

    /// With its remainder.
    #[inline(always)]
    pub fn whole_len(&self) -> usize {
        self.len() + self.remainder_len()
    }

    #[inline]
    pub(super) fn remainder_len(&self) -> usize {
        if let Some(Direct::Remainder(rest)) = self.direct.as_deref() { rest.len() } else { 0 }
    }
}

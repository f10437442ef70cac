//! A link's memory, as an encoder uses it.

use crate::fabric::Memory;
use crate::pool::Span;
use std::sync::Arc;

#[derive(Clone)]
pub struct Staging {
    pub memory: Arc<dyn Memory>,
    /// A longer message travels in pieces, and is better kept in ordinary memory meanwhile.
    pub longest: usize,
}

impl Staging {
    /// Whether a message that has come to `len` bytes is better off on the stream.
    pub fn prefers_stream(&self, len: usize) -> bool {
        len > self.memory.longest_message(self.longest)
    }

    /// Memory for up to `len` bytes at `position` in a message.
    pub fn stage(&self, position: usize, len: usize) -> Option<Span> {
        (position + len <= self.longest).then(|| self.memory.stage(len).ok())?
    }
}

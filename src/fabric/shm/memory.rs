//! The part of a link that needs no lock: its memory and its socket.

use super::arena::Arena;
use super::early_copy::Writer;
use super::layout::{ARENA, Shared, Side, in_arena};
use crate::budget::Term;
use crate::fabric::Memory;
use crate::message::Content;
use crate::pool::{self, Span};
use crate::sys::Descriptor;
use crate::wire::rpcrdma::Segment;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub struct ShmMemory {
    pub shared: Arc<Shared>,
    pub socket: Descriptor,
    /// The peer could not be woken.
    pub has_failed: AtomicBool,
    pub arena: Arc<Arena>,
    early_copies: Writer,
    largest_chunk: usize,
}

impl ShmMemory {
    pub fn new(shared: Shared, socket: Descriptor) -> Self {
        let (shared, (has_failed, early_copies)) = (Arc::new(shared), Default::default());
        let (arena, largest_chunk) = (Arena::new(shared.clone()), super::largest_chunk());
        Self { arena, shared, socket, has_failed, early_copies, largest_chunk }
    }
}

impl Memory for ShmMemory {
    fn stage(&self, len: usize) -> io::Result<Span> {
        match self.shared.side {
            Side::Client => self.arena.allocate(len),
            Side::Server => pool::allocate(len),
        }
    }

    fn admit(&self, span: &Span) -> bool {
        self.shared.holds(span)
    }

    fn largest_chunk(&self) -> usize {
        self.largest_chunk
    }

    fn longest_message(&self, largest_chunk: usize) -> usize {
        largest_chunk.min(super::LONGEST_MESSAGE)
    }

    fn is_mapped(&self) -> bool {
        true
    }

    fn map_to_read(&self, segment: Segment) -> Option<Span> {
        let range = in_arena(segment.offset, segment.length)?;
        // The view must exist, for the pages to be given back through it.
        let usual = self.shared.reaching(range.end).ok()?;
        let has_room = self.shared.touch(range.clone(), Term::Lasting);
        let mapping = if has_room { usual } else { self.shared.separate(range.end).ok()? };
        Some(Span::shared(mapping, range, None))
    }

    fn touch(&self, span: &Span, term: Term) -> bool {
        self.shared.touch(span.offset()..span.offset() + span.len(), term)
    }

    fn may_write(&self, place: Option<&Span>, len: usize) -> bool {
        // The client may fetch it into any pages, so it is taken to need those that are used last.
        let fresh = ARENA.end.saturating_sub(len);
        let start = place.filter(|place| place.len() >= len).map_or(fresh, Span::offset);
        self.shared.may_touch(start..start + len)
    }

    fn map(&self, segment: Segment) -> Option<Span> {
        let range = in_arena(segment.offset, segment.length)?;
        Some(Span::shared(self.shared.reaching(range.end).ok()?, range, None))
    }

    fn fill(&self, span: &mut Span, content: &mut dyn Content) {
        match self.admit(span) {
            true => {
                let progress = &self.shared.outgoing().early_copy.0;
                self.early_copies
                    .fill(progress, span, content, || self.wake_peer(self.shared.outgoing()));
            }
            false => content.write_all_to(span),
        }
    }
}

//! The part of a link that needs no lock: its memory and its socket.

use super::arena::Arena;
use super::early_copy::Writer;
use super::layout::{Shared, Side, in_arena};
use crate::fabric::Memory;
use crate::pool::{self, Span};
use crate::sys::View;
use crate::wire::rpcrdma::Segment;
use rustix::net::{SendFlags, send};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

pub struct ShmMemory {
    pub shared: Shared,
    pub socket: OwnedFd,
    pub arena: Arc<Arena>,
    early_copies: Writer,
}

impl ShmMemory {
    pub fn new(shared: Shared, socket: OwnedFd) -> Self {
        Self { shared, socket, arena: Arena::new(), early_copies: Writer::default() }
    }

    /// Wakes the peer if it sleeps.
    #[inline]
    pub fn wake_peer(&self) {
        // Pairs with the fence in `arm`: either the peer sees our news or we see its flag.
        fence(Ordering::SeqCst);
        let asleep = &self.shared.outgoing().asleep.0;
        if asleep.load(Ordering::Relaxed) != 0 && asleep.swap(0, Ordering::Relaxed) != 0 {
            // A full socket is readable already, and a closed one is noticed when we read.
            let _ = send(&self.socket, &[0], SendFlags::NOSIGNAL);
        }
    }
}

impl Memory for ShmMemory {
    fn stage(&self, len: usize) -> io::Result<Span> {
        match self.shared.side {
            Side::Client => self.arena.allocate(&self.shared.mapping, len),
            Side::Server => pool::allocate(len),
        }
    }

    fn admit(&self, span: &Span) -> bool {
        Arc::ptr_eq(span.mapping(), &self.shared.mapping)
    }

    fn largest_chunk(&self) -> usize {
        super::LARGEST_CHUNK
    }

    fn map(&self, segment: Segment) -> Option<Span> {
        Some(Span::shared(
            self.shared.mapping.clone(),
            in_arena(segment.offset, segment.length)?,
            None,
        ))
    }

    fn fill(&self, span: &mut Span, bytes: View) {
        match self.admit(span) {
            true => {
                let progress = &self.shared.outgoing().early_copy.0;
                self.early_copies.fill(progress, span, bytes, || self.wake_peer());
            }
            false => span.write(0, bytes),
        }
    }
}

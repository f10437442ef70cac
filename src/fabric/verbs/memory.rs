//! A domain as one link uses it.

use super::domain::Domain;
use super::standing::{Standing, with_room};
use crate::fabric::Memory;
use crate::pool::{self, Span};
use std::io;
use std::sync::Arc;

/// Calls clone the `Arc` of this, not the one that all links share.
#[repr(align(128))]
pub struct LinkMemory {
    domain: Arc<Domain>,
    standing: Option<Arc<Standing>>,
    /// Whether this end offers chunks.
    exposes: bool,
    /// Worked out once, since it takes system calls that lock the whole process's limits.
    largest_chunk: usize,
}

impl LinkMemory {
    pub fn new(domain: Arc<Domain>, standing: Option<Arc<Standing>>, exposes: bool) -> Self {
        Self { domain, standing, exposes, largest_chunk: pool::largest_chunk() }
    }

    /// If so, nothing is locked in advance.
    fn registers_each_lease(&self) -> bool {
        self.exposes && self.domain.is_private()
    }

    fn standing(&self, len: usize) -> Option<Span> {
        self.standing.as_ref()?.take(len)
    }
}

impl Memory for LinkMemory {
    fn stage(&self, len: usize) -> io::Result<Span> {
        if let Some(span) = self.exposes.then(|| self.standing(len)).flatten() {
            return Ok(span);
        }
        let span = pool::allocate(len)?;
        if !self.registers_each_lease() {
            self.domain.keys(&span)?;
        }
        Ok(span)
    }

    fn stage_unexposed(&self, len: usize) -> io::Result<Span> {
        pool::allocate(len)
    }

    fn stage_sink(&self, len: usize, in_pieces: bool) -> io::Result<Span> {
        match self.standing(len) {
            Some(span) => Ok(span),
            None if in_pieces => pool::allocate(len),
            None if self.domain.device.iwarp => {
                with_room(|| pool::check_headroom(len)).and_then(|()| pool::allocate(len))
            }
            None => self.stage(len),
        }
    }

    fn admit(&self, span: &Span) -> bool {
        if span.is_shared() {
            self.exposes && self.standing.as_ref().is_some_and(|it| it.keys(span).is_some())
        } else if self.exposes && span.is_programs() {
            let keys = (!self.registers_each_lease()).then(|| self.domain.keys(span));
            let is_bindable = matches!(keys, Some(Ok(keys)) if !keys.is_read_only);
            if !is_bindable {
                pool::program::note_copied(
                    span,
                    "a client needs writable memory, and an adapter that enforces memory windows",
                );
            }
            is_bindable
        } else if self.registers_each_lease() {
            span.len() <= self.largest_chunk
        } else {
            self.domain.keys(span).is_ok()
        }
    }

    fn admit_sink(&self, span: &Span) -> bool {
        let is_writable = || self.domain.keys(span).is_ok_and(|keys| !keys.is_read_only);
        self.admit(span) && (!span.is_programs() || is_writable())
    }

    fn largest_chunk(&self) -> usize {
        self.largest_chunk
    }
}

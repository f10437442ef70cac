//! Where the bytes of a large item come from.

use crate::pool::Span;
use crate::sys::View;

/// An item that is about to be put into a span of its length, from the start on.
pub trait Content {
    /// Writes the `step` bytes that belong at `at`, or more if that is quicker. Returns how many,
    /// which is fewer only if the item has come to an early end.
    fn write_to(&mut self, span: &Span, at: usize, step: usize) -> usize;

    fn write_all_to(&mut self, span: &Span) {
        self.write_to(span, 0, span.len());
    }
}

impl Content for View<'_> {
    fn write_to(&mut self, span: &Span, at: usize, step: usize) -> usize {
        span.write(at, self.slice(at..at + step));
        step
    }
}

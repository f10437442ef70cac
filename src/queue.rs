//! Queues whose entries mostly leave in the order they came.

use std::collections::VecDeque;

pub trait Queue<T> {
    /// Brings the first entry that is `wanted` to the front.
    fn find_first(&mut self, wanted: impl Fn(&T) -> bool) -> Option<&T>;

    /// Removes it.
    fn take_first(&mut self, wanted: impl Fn(&T) -> bool) -> Option<T>;
}

impl<T> Queue<T> for VecDeque<T> {
    #[inline(always)]
    fn find_first(&mut self, wanted: impl Fn(&T) -> bool) -> Option<&T> {
        if !wanted(self.front()?) {
            crate::sys::cold_path();
            bring_to_front(self, self.iter().position(wanted)?);
        }
        self.front()
    }

    #[inline(always)]
    fn take_first(&mut self, wanted: impl Fn(&T) -> bool) -> Option<T> {
        self.find_first(wanted)?;
        self.pop_front()
    }
}

#[inline(never)]
fn bring_to_front<T>(queue: &mut VecDeque<T>, position: usize) {
    if let Some(entry) = queue.remove(position) {
        queue.push_front(entry);
    }
}

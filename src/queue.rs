//! Queues whose entries mostly leave in the order they came.

use std::collections::VecDeque;

pub trait Queue<T> {
    /// Removes the first entry that is `wanted`.
    fn take_first(&mut self, wanted: impl Fn(&T) -> bool) -> Option<T>;
}

impl<T> Queue<T> for VecDeque<T> {
    #[inline(always)]
    fn take_first(&mut self, wanted: impl Fn(&T) -> bool) -> Option<T> {
        if !wanted(self.front()?) {
            bring_to_front(self, wanted)?;
        }
        self.pop_front()
    }
}

#[inline(never)]
fn bring_to_front<T>(queue: &mut VecDeque<T>, wanted: impl Fn(&T) -> bool) -> Option<()> {
    let entry = queue.remove(queue.iter().position(wanted)?)?;
    queue.push_front(entry);
    Some(())
}

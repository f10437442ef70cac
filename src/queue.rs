//! A queue that mostly has one entry, and whose entries mostly leave in the order they came.

use std::collections::{VecDeque, vec_deque};
use std::iter::Chain;
use std::option;

pub struct Queue<T> {
    first: Option<T>,
    /// Empty if there is no first.
    rest: VecDeque<T>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { first: None, rest: VecDeque::new() }
    }
}

impl<T> Queue<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.first.as_ref()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.first.iter().chain(&self.rest)
    }

    #[inline(always)]
    pub fn push_back(&mut self, entry: T) {
        match &mut self.first {
            none @ None => std::mem::forget(none.replace(entry)),
            Some(_) => self.push_behind(entry),
        }
    }

    #[inline(never)]
    fn push_behind(&mut self, entry: T) {
        self.rest.push_back(entry);
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        let first = self.first.take();
        if !self.rest.is_empty() {
            self.move_up();
        }
        first
    }

    #[inline(never)]
    fn move_up(&mut self) {
        self.first = self.rest.pop_front();
    }

    /// Removes the first entry that is `wanted`.
    #[inline(always)]
    pub fn take_first(&mut self, wanted: impl Fn(&T) -> bool) -> Option<T> {
        if wanted(self.front()?) { self.pop_front() } else { self.take_behind(wanted) }
    }

    #[inline(never)]
    fn take_behind(&mut self, wanted: impl Fn(&T) -> bool) -> Option<T> {
        self.rest.remove(self.rest.iter().position(wanted)?)
    }
}

impl<T> IntoIterator for Queue<T> {
    type Item = T;
    type IntoIter = Chain<option::IntoIter<T>, vec_deque::IntoIter<T>>;

    fn into_iter(self) -> Self::IntoIter {
        self.first.into_iter().chain(self.rest)
    }
}

#[test]
fn it_keeps_the_order_that_a_list_does() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut queue, mut list) = (Queue::default(), Vec::new());
    for _ in 0..5000 {
        let entry = random.u8(..4);
        match random.u8(..4) {
            0 => assert_eq!(queue.pop_front(), (!list.is_empty()).then(|| list.remove(0))),
            1 => {
                let taken = list.iter().position(|&it| it == entry).map(|at| list.remove(at));
                assert_eq!(queue.take_first(|&it| it == entry), taken);
            }
            _ => (queue.push_back(entry), list.push(entry)).0,
        }
        assert!(queue.iter().eq(&list));
        assert_eq!(queue.len(), list.len());
    }
}

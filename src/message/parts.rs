//! The parts of a message. Most messages are one buffer, which one comparison recognises.

use super::Part;
use crate::pool::Heap;
use std::ops::{Deref, DerefMut};

pub enum Parts {
    One([Part; 1]),
    /// None, or more than one.
    Several(Vec<Part>),
}

impl Parts {
    pub const NONE: Self = Self::Several(Vec::new());

    /// The only part, if that is in ordinary memory.
    #[inline(always)]
    pub fn buffer(&self) -> Option<&Heap> {
        if let Self::One([Part::Heap(heap)]) = self { Some(heap) } else { None }
    }

    #[inline(always)]
    pub fn buffer_mut(&mut self) -> Option<&mut Heap> {
        if let Self::One([Part::Heap(heap)]) = self { Some(heap) } else { None }
    }

    pub fn push(&mut self, part: Part) {
        match self {
            Self::Several(parts) if parts.is_empty() => *self = Self::One([part]),
            Self::Several(parts) => parts.push(part),
            Self::One(_) => self.change(|parts| parts.push(part)),
        }
    }

    /// Has `change` work on them as a vector.
    pub fn change<T>(&mut self, change: impl FnOnce(&mut Vec<Part>) -> T) -> T {
        let mut parts = match std::mem::replace(self, Self::NONE) {
            Self::One([only]) => {
                let mut parts = Vec::with_capacity(4);
                parts.push(only);
                parts
            }
            Self::Several(parts) => parts,
        };
        let result = change(&mut parts);
        *self = parts.try_into().map_or_else(Self::Several, Self::One);
        result
    }
}

impl Deref for Parts {
    type Target = [Part];

    #[inline(always)]
    fn deref(&self) -> &[Part] {
        match self {
            Self::One(only) => only,
            Self::Several(parts) => parts,
        }
    }
}

impl DerefMut for Parts {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Part] {
        match self {
            Self::One(only) => only,
            Self::Several(parts) => parts,
        }
    }
}

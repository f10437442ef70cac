//! The end of a message that is decoded as it arrives: a long reply, or a call that the memory budget has no
//! room for.

use super::body::Direct;
use super::{Message, Part};
use crate::pool::Heap;
use crate::sys::View;
use crate::sys::sync::Mutex;
use std::io;
use std::mem::MaybeUninit;
use std::sync::{Arc, Weak};

/// Where a decoder gets those bytes. What it has not taken when this is dropped is skipped.
pub trait Tail: Send {
    /// Waits for more. Some may go straight to the start of `to`.
    fn next(&mut self, to: &mut [MaybeUninit<u8>]) -> io::Result<More>;
}

pub enum More {
    /// So many bytes have been filled.
    Filled(usize),
    Parts(Message),
    End,
}

#[derive(Default)]
struct Arrived {
    bytes: Message,
    is_complete: bool,
}

/// The bytes of a tail that have come and have not been decoded.
#[derive(Default)]
pub struct TailBuffer(Arc<Mutex<Arrived>>);

/// The transport's end of that.
pub struct TailWriter {
    arrived: Weak<Mutex<Arrived>>,
    is_charged: bool,
}

impl TailBuffer {
    /// What it writes `is_charged` to the memory budget, or not.
    pub fn writer(&self, is_charged: bool) -> TailWriter {
        TailWriter { arrived: Arc::downgrade(&self.0), is_charged }
    }

    /// Whether [`take`](Self::take) would give something.
    pub fn is_ready(&self) -> bool {
        let arrived = self.0.lock();
        arrived.bytes.len() > 0 || arrived.is_complete
    }

    /// `None` if more has yet to come.
    pub fn take(&self) -> Option<More> {
        let arrived = &mut *self.0.lock();
        match arrived.bytes.len() {
            0 => arrived.is_complete.then_some(More::End),
            _ => Some(More::Parts(std::mem::take(&mut arrived.bytes))),
        }
    }
}

impl TailWriter {
    /// How many bytes wait for the decoder; `None` if that wants no more.
    pub fn waiting(&self) -> Option<usize> {
        Some(self.arrived.upgrade()?.lock().bytes.len())
    }

    pub fn write(&self, bytes: View) -> io::Result<()> {
        if self.arrived.strong_count() > 0 {
            self.push(Heap::copy_of(bytes)?);
        }
        Ok(())
    }

    pub fn push(&self, part: Heap) {
        if let Some(arrived) = self.arrived.upgrade() {
            let waiting = &mut arrived.lock().bytes;
            waiting.push(Part::Heap(part));
            if self.is_charged {
                waiting.charge_in_full();
            }
        }
    }

    pub fn finish(self) {
        if let Some(arrived) = self.arrived.upgrade() {
            arrived.lock().is_complete = true;
        }
    }
}

impl Message {
    pub fn set_tail(&mut self, tail: Box<dyn Tail>) {
        self.direct = Some(Direct::Tail(tail).into());
    }

    #[inline]
    pub fn has_tail(&self) -> bool {
        matches!(self.direct.as_deref(), Some(Direct::Tail(_)))
    }

    pub fn take_tail(&mut self) -> Option<Box<dyn Tail>> {
        match *self.direct.take_if(|it| matches!(**it, Direct::Tail(_)))? {
            Direct::Tail(tail) => Some(tail),
            _ => None,
        }
    }

    /// Waits for more of its tail. After the end or an error, it has none.
    pub(super) fn read_tail(&mut self, to: &mut [MaybeUninit<u8>]) -> io::Result<More> {
        let Some(Direct::Tail(tail)) = self.direct.as_deref_mut() else { return Ok(More::End) };
        let more = tail.next(to);
        if matches!(more, Ok(More::End) | Err(_)) {
            self.direct = None;
        }
        more
    }

    /// Adds its tail to its parts, until those have at least `len` bytes.
    pub fn receive_tail(&mut self, len: usize) -> io::Result<()> {
        while self.len() < len
            && let More::Parts(more) = self.read_tail(&mut [])?
        {
            self.extend(more)?;
        }
        Ok(())
    }
}

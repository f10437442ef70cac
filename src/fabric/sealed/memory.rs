//! The memory of a sealed link: private blocks for plain bytes, which never reach the device.

use super::keys::{Key, Position, TAG};
use crate::fabric::Memory;
use crate::message::count_copy;
use crate::pool::{self, Span};
use crate::sys::View;
use std::io;
use std::sync::Arc;

pub struct SealedMemory {
    /// For sealed bytes.
    pub inner: Arc<dyn Memory>,
    pub exposes: bool,
}

impl Memory for SealedMemory {
    /// A client's fails if its sealed copy could not be locked, since exposing may not. It may be a few
    /// bytes short, to keep that copy and its tag in the same size of block.
    fn stage(&self, mut len: usize) -> io::Result<Span> {
        if self.exposes {
            if len > pool::Heap::SMALL && pool::capacity_for(len + TAG) > pool::capacity_for(len) {
                len -= TAG;
            }
            self.inner.stage(len + TAG)?;
        }
        pool::allocate(len)
    }

    fn admit(&self, _: &Span) -> bool {
        true
    }

    fn largest_chunk(&self) -> usize {
        self.inner.largest_chunk() - 2 * TAG
    }

    fn is_sealed(&self) -> bool {
        true
    }
}

/// No device, peer or other thread may be using the span.
unsafe fn bytes_of(span: &mut Span) -> &mut [u8] {
    std::slice::from_raw_parts_mut(span.start(), span.len())
}

/// Fills `to`, which is new and has room for `plain` and a tag, with those sealed.
pub fn seal_into<'a>(
    key: &Key,
    position: Position,
    plain: impl Iterator<Item = View<'a>>,
    to: &mut Span,
) -> io::Result<()> {
    let mut private = to.is_shared().then(|| pool::allocate(to.len())).transpose()?;
    let (work, mut filled) = (private.as_mut().unwrap_or(to), 0);
    for bytes in plain {
        work.write(filled, bytes);
        filled += bytes.len();
    }
    count_copy(filled);
    // SAFETY: the block is new, is not open to the peer, and has not been given to the device.
    key.seal(position, unsafe { bytes_of(work) });
    if let Some(private) = private {
        to.write(0, private.view());
    }
    Ok(())
}

/// Copies `sealed`, which is as long as `to` and a tag, to that private span and opens it there.
pub fn open_into(key: &Key, position: Position, sealed: View, to: &mut Span) -> io::Result<()> {
    let ((text, tag_there), mut tag) = (sealed.split_at(to.len()), [0; TAG]);
    tag_there.copy_to(&mut tag);
    to.write(0, text);
    count_copy(text.len());
    // SAFETY: the span came from `stage`, and its owner reads it only once this has succeeded.
    key.open(position, unsafe { bytes_of(to) }, tag)
}

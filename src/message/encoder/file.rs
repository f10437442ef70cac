//! A file's bytes as counted opaque data, on any stream.
//!
//! The bytes are read before their length is written, so a file that ends early gives a shorter item,
//! and one that cannot be read leaves the stream where it was.

use super::{Encoder, FEW_PARTS, MOST_PARTS, OPS, STREAMED, encoder};
use crate::abi::xdr::{self, put_bytes, put_u32};
use crate::abi::{Xdr, memory, sizing};
use crate::budget;
use crate::message::Part;
use crate::message::file_reader::{FileContent, FileReader};
use crate::pool::{Heap, Span};
use crate::sys::{View, guard};
use std::io;
use std::os::fd::RawFd;

/// The bounds of [`longest_piece`].
const PIECES: [usize; 2] = [1 << 20, 64 << 20];
/// A longer item is better off on a stream than in shared memory, and no device stages it.
const LONGEST_STAGED: usize = 32 << 20;

/// No longer item is held at once. Its length is written first, so the file must not shrink.
fn longest_piece() -> usize {
    budget::most_spare().clamp(PIECES[0], PIECES[1]).next_multiple_of(PIECES[0])
}

/// Why an item was not encoded: the library's cause, or none if the stream failed.
type Failure = Option<io::Error>;

/// Encodes up to `most` bytes of a file, and returns how many. `xdrs` must be an initialised stream
/// that encodes. A failure leaves `errno` set, unless it was the stream's.
pub unsafe fn put_file(xdrs: *mut Xdr, fd: RawFd, offset: libc::off_t, most: u32) -> Option<u32> {
    let file = guarded(|| FileReader::new(fd, offset, most as usize));
    match file.and_then(|mut file| put(xdrs, &mut file)) {
        Ok(len) => Some(len as u32),
        Err(None) => None,
        Err(Some(error)) => {
            let errno = error.raw_os_error().unwrap_or(libc::EMSGSIZE);
            if is_ours(xdrs) {
                encoder(xdrs).report(Err(error));
            }
            crate::sys::set_errno(errno);
            None
        }
    }
}

/// XDR routines have no guard, and the operations of a program's own stream must not run under one.
fn guarded<T>(action: impl FnOnce() -> io::Result<T>) -> Result<T, Failure> {
    guard(|| Err(io::Error::from_raw_os_error(libc::EIO)), action).map_err(Some)
}

fn written(is_written: bool) -> Result<(), Failure> {
    is_written.then_some(()).ok_or(None)
}

unsafe fn is_ours(xdrs: *mut Xdr) -> bool {
    std::ptr::eq((*xdrs).x_ops, &OPS)
}

unsafe fn put(xdrs: *mut Xdr, file: &mut FileReader) -> Result<usize, Failure> {
    let (most, is_ours) = (file.left(), is_ours(xdrs));
    let fits_window = (is_ours && most < Heap::SMALL || memory::is_memory(xdrs))
        && 4 + most.next_multiple_of(4) <= (*xdrs).x_handy as usize;
    let len = if fits_window {
        let len = guarded(|| file.read((*xdrs).x_private.add(4), most))?;
        written(put_u32(xdrs, len as u32) && xdr::advance(xdrs, len as u32).is_some())?;
        len
    } else if sizing::is_sizing(xdrs) && file.is_sized() && most >= STREAMED {
        // Shorter files may be the kernel's, which state a page whatever they hold.
        written(put_u32(xdrs, 0) && sizing::count(xdrs, most as u32))?;
        most
    } else if is_ours && let Some(len) = encoder(xdrs).stage_file(&mut *xdrs, file)? {
        len
    } else {
        put_pieces(xdrs, file)?
    };
    let padding = (len as u32).wrapping_neg() % 4;
    written(padding == 0 || put_bytes(xdrs, [0; 3].as_ptr(), padding))?;
    Ok(len)
}

/// By way of private memory. Without the padding.
unsafe fn put_pieces(xdrs: *mut Xdr, file: &mut FileReader) -> Result<usize, Failure> {
    let most = if file.is_sized() { longest_piece() } else { usize::MAX };
    let mut piece = guarded(|| file.read_part(most))?;
    let len = piece.len() + file.left();
    if is_ours(xdrs) {
        encoder(xdrs).begin_item(&mut *xdrs, len)?;
    } else {
        written(put_u32(xdrs, len as u32))?;
    }
    loop {
        match piece {
            Part::Heap(heap) if is_ours(xdrs) => encoder(xdrs).put_buffer(&mut *xdrs, heap)?,
            other => {
                let bytes = other.view();
                written(bytes.is_empty() || put_bytes(xdrs, bytes.start(), bytes.len() as u32))?;
            }
        }
        let expected = file.left().min(most);
        if expected == 0 {
            return Ok(len);
        }
        piece = guarded(|| file.read_part(expected))?;
        if piece.len() < expected {
            return Err(Some(io::Error::from_raw_os_error(libc::ENODATA)));
        }
    }
}

impl Encoder<'_> {
    /// Whether an item of `len` bytes at the cursor can be a part of its own, and one of `most_parts`.
    fn takes_part(&mut self, xdrs: &Xdr, len: usize, most_parts: usize) -> bool {
        self.settle(xdrs).is_multiple_of(4)
            && self.at_last_part()
            && self.offset(xdrs) == self.part().len()
            && len >= Heap::SMALL
            && self.message.parts.len() < most_parts
    }

    /// Writes an item's length.
    fn begin_item(&mut self, xdrs: &mut Xdr, len: usize) -> io::Result<()> {
        let start = self.settle(xdrs) + 4;
        self.check_length(start + len)?;
        self.put(xdrs, View::from(&(len as u32).to_be_bytes()))?;
        self.settle(xdrs);
        self.note_item(start, len);
        Ok(())
    }

    /// Reads the item straight into the transport's memory, if that has some for it. Without the padding.
    fn stage_file(
        &mut self,
        xdrs: &mut Xdr,
        file: &mut FileReader,
    ) -> Result<Option<usize>, Failure> {
        let start = self.settle(xdrs) + 4;
        if file.is_sized() && file.left() >= STREAMED {
            self.check_length(start + file.left())?;
        }
        // One byte more shows that the item is too long.
        file.limit_to(self.limit().saturating_sub(start) + 1);
        // Parts end on whole words, so that no chunk needs padding.
        let words = file.left() & !3;
        // With a new window for the length, the message could leave the transport whose memory has the item.
        if xdrs.x_handy < 4
            || words > LONGEST_STAGED.min(longest_piece())
            || !self.takes_part(xdrs, words, FEW_PARTS)
        {
            return Ok(None);
        }
        let Some(mut span) = self.sink.stage(start, words).filter(|span| span.len() == words)
        else {
            return Ok(None);
        };
        let mut tail = [0; 3];
        let tail_len = self.fill_from(file, &mut span, &mut tail)?;
        let len = span.len() + tail_len;
        self.begin_item(xdrs, len)?;
        if span.len() > 0 {
            self.append_item(xdrs, Part::Staged(span))?;
        }
        self.put(xdrs, View::from(&tail[..tail_len]))?;
        Ok(Some(len))
    }

    /// Leaves `span` with the whole words that the file had. Returns how many bytes followed them.
    fn fill_from(
        &self,
        file: &mut FileReader,
        span: &mut Span,
        tail: &mut [u8; 3],
    ) -> io::Result<usize> {
        let mut content = FileContent::new(file);
        // A program that has asked for its position goes back to a count, and not into the item.
        self.fill(span, &mut content, false);
        let read = content.outcome?;
        if read == span.len() {
            // SAFETY: the array has that length.
            return unsafe { file.read(tail.as_mut_ptr(), tail.len()) };
        }
        span.view().slice(read & !3..read).copy_to(tail);
        span.set_len(read & !3);
        Ok(read % 4)
    }

    /// Like [`put`](Self::put), but keeps the buffer in place of a copy.
    fn put_buffer(&mut self, xdrs: &mut Xdr, mut buffer: Heap) -> io::Result<()> {
        if !self.takes_part(xdrs, buffer.len(), MOST_PARTS) {
            return self.put(xdrs, buffer.view());
        }
        if let Some(sent) = self.drain_item(xdrs, buffer.view())? {
            return self.put(xdrs, buffer.view().split_at(sent).1);
        }
        let words = buffer.len() & !3;
        let tail = buffer[words..].to_vec();
        // SAFETY: it only gets shorter.
        unsafe { buffer.set_len(words) };
        self.append_item(xdrs, Part::Heap(buffer))?;
        self.put(xdrs, View::from(&tail))
    }
}

//! Reading a range of a file, in order, into whatever memory a message has for it.
//!
//! Bytes are always read, so they are those of that moment. A mapping would raise SIGBUS when the file
//! shrinks, and `sendfile` or `splice` would leave the file's pages in the socket, where a later write
//! or truncation changes them.

use super::{Content, Part, count_copy};
use crate::pool::{self, DIRECT_ALIGNMENT, Heap, Span};
use crate::sys::{Time, copy_payload, file};
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

/// For a shorter range, asking about the file costs more than it could save.
const WORTH_ASKING: usize = Heap::SMALL;
/// The first guess at the length of a file that states none.
const FIRST_GUESS: usize = 1 << 20;
/// A system call for each of the receiver's steps would cost more than the overlap gains.
const SHORTEST_STEP: usize = 64 << 10;
/// A step that takes this long has waited for a disk, which is quicker with one long read.
const SLOW_STEP: Duration = Duration::from_micros(100);
/// The largest block that a device or a file system may demand of `O_DIRECT`.
const LARGEST_BLOCK: usize = 64 << 10;
/// The most that is read at once for a destination that `O_DIRECT` cannot take.
const LONGEST_BOUNCE: usize = 4 << 20;

pub struct FileReader {
    fd: RawFd,
    offset: u64,
    /// The most that is still to be read.
    left: usize,
    is_sized: bool,
    /// Under `O_DIRECT`, what offsets and lengths must be multiples of.
    block: Option<usize>,
}

impl FileReader {
    /// For up to `most` bytes from `offset` on.
    pub fn new(fd: RawFd, offset: libc::off_t, most: usize) -> io::Result<Self> {
        let start =
            u64::try_from(offset).map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))?;
        let asks = most >= WORTH_ASKING;
        let stated = asks.then(|| file::stated_len(fd)).flatten();
        let end = stated.unwrap_or(libc::off_t::MAX as u64);
        let left = most.min(end.saturating_sub(start) as usize);
        let block = (asks && file::is_direct(fd)).then_some(DIRECT_ALIGNMENT);
        Ok(Self { fd, offset: start, left, is_sized: stated.is_some(), block })
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// Whether the file has said that it holds all that is [left](Self::left).
    pub fn is_sized(&self) -> bool {
        self.is_sized
    }

    pub fn limit_to(&mut self, most: usize) {
        self.left = self.left.min(most);
    }

    /// Reads the next `len` bytes, or as many as there are. `to` must have room for them.
    pub unsafe fn read(&mut self, to: *mut u8, len: usize) -> io::Result<usize> {
        let (len, mut done) = (len.min(self.left), 0);
        while done < len {
            match self.read_some(to.add(done), len - done) {
                Ok(0) => {
                    self.left = 0;
                    break;
                }
                Ok(step) => {
                    done += step;
                    (self.offset, self.left) = (self.offset + step as u64, self.left - step);
                }
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) && self.align_more() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(done)
    }

    /// After a read was refused. False if its alignment cannot have been the cause.
    fn align_more(&mut self) -> bool {
        self.block = match self.block {
            None if file::is_direct(self.fd) => Some(DIRECT_ALIGNMENT),
            Some(DIRECT_ALIGNMENT) => Some(LARGEST_BLOCK),
            _ => return false,
        };
        true
    }

    /// Zero at the end of the file. `to` must have room for `len` bytes.
    unsafe fn read_some(&self, to: *mut u8, len: usize) -> io::Result<usize> {
        let Some(block) = self.block else { return file::read_at(self.fd, to, len, self.offset) };
        let before = self.offset as usize % block;
        if before == 0 && len >= block && to.addr().is_multiple_of(DIRECT_ALIGNMENT) {
            return file::read_at(self.fd, to, len - len % block, self.offset);
        }
        let bounce = pool::allocate((before + len).min(LONGEST_BOUNCE).next_multiple_of(block))?;
        let read =
            file::read_at(self.fd, bounce.start(), bounce.len(), self.offset - before as u64)?;
        let len = len.min(read.saturating_sub(before));
        count_copy(len);
        copy_payload(to, bounce.start().add(before), len);
        Ok(len)
    }

    /// The next `len` bytes, or as many as there are, in private memory.
    pub(super) fn read_part(&mut self, len: usize) -> io::Result<Part> {
        let len = len.min(self.left);
        if self.block.is_some() {
            let span = pool::allocate(len)?;
            // SAFETY: the span has that length.
            let read = unsafe { self.read(span.start(), len) }?;
            return Ok(Part::Staged(span.with_len(read)));
        }
        let mut heap = Heap::with_capacity(if self.is_sized { len } else { len.min(FIRST_GUESS) })?;
        loop {
            let room = heap.unfilled();
            // SAFETY: the read stays within the room, and the length covers what it has written.
            unsafe {
                let read = self.read(room.as_mut_ptr().cast(), room.len())?;
                heap.set_len(heap.len() + read);
            }
            if heap.len() == len || self.left == 0 {
                return Ok(Part::Heap(heap));
            }
            heap.grow_to(len.min(2 * heap.capacity()))?;
        }
    }
}

/// A reader's next bytes, as a fabric takes them.
pub(super) struct FileContent<'a> {
    reader: &'a mut FileReader,
    is_slow: bool,
    /// How many have been written.
    pub outcome: io::Result<usize>,
}

impl<'a> FileContent<'a> {
    pub fn new(reader: &'a mut FileReader) -> Self {
        Self { is_slow: reader.block.is_some(), reader, outcome: Ok(0) }
    }
}

impl Content for FileContent<'_> {
    fn write_to(&mut self, span: &Span, at: usize, step: usize) -> usize {
        let rest = span.view().split_at(at).1.len();
        let len = if self.is_slow { rest } else { step.max(SHORTEST_STEP).min(rest) };
        let began = Time::now();
        // SAFETY: the span has `rest` bytes from `at` on.
        let read = unsafe { self.reader.read(span.start().add(at), len) };
        self.is_slow = Time::now() - began >= SLOW_STEP;
        let written = *read.as_ref().unwrap_or(&0);
        self.outcome = read.map(|read| at + read);
        written
    }
}

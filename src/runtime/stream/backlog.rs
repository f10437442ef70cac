//! Bytes that wait to be written.

use crate::budget;
use crate::pool::Heap;
use crate::sys::View;
use crate::tls::Session;
use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;

#[derive(Default)]
pub struct Backlog {
    buffers: VecDeque<Heap>,
    /// How many bytes of the first buffer have been written.
    start: usize,
    len: usize,
    capacity: usize,
    written: u64,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The memory that it takes.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many bytes have ever left it.
    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn push(&mut self, slices: &[View]) -> io::Result<()> {
        for &slice in slices {
            match self.buffers.back_mut() {
                Some(last) if self.len > 0 && last.capacity() - last.len() >= slice.len() => {
                    last.extend(slice)?
                }
                _ => {
                    let least =
                        if budget::is_short() { self.len.min(Heap::MEDIUM) } else { Heap::MEDIUM };
                    let mut buffer = Heap::with_capacity(slice.len().max(least))?;
                    self.capacity += buffer.capacity();
                    buffer.extend(slice)?;
                    self.buffers.push_back(buffer);
                }
            }
            self.len += slice.len();
        }
        Ok(())
    }

    /// Nothing of `later` may have been written.
    pub fn append(&mut self, later: Self) {
        (self.len, self.capacity) = (self.len + later.len, self.capacity + later.capacity);
        self.buffers.extend(later.buffers);
    }

    /// Writes what the socket takes.
    #[inline]
    pub fn write(&mut self, fd: RawFd, tls: Option<&Session>) -> io::Result<()> {
        while let Some(first) = self.buffers.front() {
            let len = super::write(fd, tls, &[View::from(&first[self.start..])])?;
            (self.start, self.len) = (self.start + len, self.len - len);
            self.written += len as u64;
            if self.start < first.len() {
                break;
            }
            self.capacity -= first.capacity();
            self.buffers.pop_front();
            self.start = 0;
        }
        Ok(())
    }
}

//! Putting records together from the bytes that arrive.

use super::LAST_FRAGMENT;
use crate::message::{ITEM_TAIL, Message, Part};
use crate::pool::Heap;
use crate::sys;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;

/// A fragment of this size gets a buffer of its own, and is read straight into it. A sender that
/// makes one of each large item lets `xdr_bytes` hand that buffer to the program.
const LARGE: usize = 32 << 10;
/// The most to read at once of bytes that are then copied.
const SCRATCH: usize = 12 << 10;
/// The most to read before other connections have their turn.
const TURN: usize = 4 << 20;

pub struct Inbox {
    /// The last read may have left bytes in the socket.
    pub may_have_more: bool,
    limit: usize,
    /// The part of a fragment's header that has come.
    header: [u8; 4],
    header_len: usize,
    /// What the fragment still lacks, and whether it ends the record.
    missing: usize,
    last: bool,
    /// Whether `buffer` is the fragment's own.
    large: bool,
    record: Message,
    buffer: Option<Heap>,
    /// The most that one buffer has held. A claim gets no more memory than this in advance.
    proven: usize,
}

impl Inbox {
    /// Records longer than `limit` are refused.
    pub fn new(limit: usize) -> Self {
        let (record, proven) = (Message::default(), Heap::MEDIUM);
        Self {
            limit,
            may_have_more: false,
            header: [0; 4],
            header_len: 0,
            missing: 0,
            last: false,
            large: false,
            record,
            buffer: None,
            proven,
        }
    }

    /// Reads what has arrived and delivers each whole record; false if nothing had. The end of the
    /// stream is `ECONNRESET`.
    pub fn read(&mut self, fd: RawFd, mut deliver: impl FnMut(Message)) -> io::Result<bool> {
        // A thread's whole stack may be smaller.
        let mut spare = Heap::with_capacity(Heap::MEDIUM)?;
        let scratch = &mut spare.unfilled()[..SCRATCH];
        let mut total = 0;
        loop {
            let missing = self.missing;
            let direct = self.large && missing > scratch.len();
            let room = if direct { self.room()? } else { &mut *scratch };
            let wanted = if direct { room.len().min(missing) } else { room.len() };
            let bytes = match sys::stream::read(fd, &mut room[..wanted])? {
                None => {
                    self.may_have_more = false;
                    return Ok(total > 0);
                }
                Some([]) => return Err(io::Error::from_raw_os_error(libc::ECONNRESET)),
                Some(bytes) => bytes,
            };
            let len = bytes.len();
            total += len;
            if direct {
                let buffer = self.buffer.as_mut().expect("`room` made it");
                // SAFETY: the read has just filled these bytes.
                unsafe { buffer.set_len(buffer.len() + len) };
                self.missing -= len;
                self.feed(&[], &mut deliver)?;
            } else {
                // SAFETY: as above.
                let bytes = unsafe { std::slice::from_raw_parts(scratch.as_ptr().cast(), len) };
                self.feed(bytes, &mut deliver)?;
            }
            // Only one record is read on and on, so that small ones cannot pile up.
            self.may_have_more = len == wanted;
            if len < wanted || total >= TURN || !(direct || self.large) {
                return Ok(true);
            }
        }
    }

    /// Takes the next bytes of the stream.
    pub fn feed(&mut self, mut bytes: &[u8], deliver: &mut impl FnMut(Message)) -> io::Result<()> {
        // Most reads bring one short record.
        if self.header_len == 0
            && self.buffer.is_none()
            && self.record.len() == 0
            && let Some((header, record)) = bytes.split_first_chunk()
            && record.len() <= self.limit.min(Heap::SMALL)
            && u32::from_be_bytes(*header) == record.len() as u32 | LAST_FRAGMENT
        {
            deliver(Message::copy_of(record)?);
            return Ok(());
        }
        loop {
            if self.header_len < 4 {
                let (some, rest) = bytes.split_at(bytes.len().min(4 - self.header_len));
                self.header[self.header_len..][..some.len()].copy_from_slice(some);
                self.header_len += some.len();
                bytes = rest;
                if self.header_len < 4 {
                    return Ok(());
                }
                self.begin_fragment()?;
            }
            while self.missing > 0 && !bytes.is_empty() {
                let step = self.room()?.len().min(self.missing).min(bytes.len());
                self.buffer.as_mut().expect("`room` made it").extend(&bytes[..step])?;
                self.missing -= step;
                bytes = &bytes[step..];
            }
            if self.missing > 0 {
                return Ok(());
            }
            self.header_len = 0;
            if std::mem::take(&mut self.large) || self.last {
                self.close_buffer();
            }
            if self.last {
                deliver(std::mem::take(&mut self.record));
            }
        }
    }

    fn begin_fragment(&mut self) -> io::Result<()> {
        let header = u32::from_be_bytes(self.header);
        (self.missing, self.last) =
            ((header & !LAST_FRAGMENT) as usize, header & LAST_FRAGMENT != 0);
        let len = self.record.len()
            + self.buffer.as_ref().map_or(0, |buffer| buffer.len())
            + self.missing;
        if len > self.limit {
            let cause =
                format!("a record of {len} bytes or more is over the limit of {}", self.limit);
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        self.large = self.missing >= LARGE;
        if self.large {
            self.close_buffer();
        }
        Ok(())
    }

    fn close_buffer(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.proven = self.proven.max(buffer.len() + ITEM_TAIL);
            self.record.push(Part::Heap(buffer));
        }
    }

    /// Where the fragment's next bytes go.
    fn room(&mut self) -> io::Result<&mut [MaybeUninit<u8>]> {
        let spare = if self.large { ITEM_TAIL } else { 0 };
        let buffer = match self.buffer.take() {
            Some(mut buffer) if buffer.len() == buffer.capacity() => {
                let most = if self.large { self.missing + spare } else { usize::MAX };
                buffer
                    .grow_to(buffer.len() + buffer.len().max(LARGE.min(self.missing)).min(most))?;
                buffer
            }
            Some(buffer) => buffer,
            None if self.large => {
                Heap::with_capacity((self.missing + spare).clamp(Heap::MEDIUM, self.proven))?
            }
            None => Heap::with_capacity(self.missing)?,
        };
        Ok(self.buffer.insert(buffer).unfilled())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_survive_any_fragments_and_any_reads() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut stream, mut sent) = (Vec::new(), Vec::new());
            for _ in 0..5 {
                let mut record = Vec::new();
                for left in (0..random.u32(1..5)).rev() {
                    let mut fragment = vec![0; random.usize(..200_000) >> random.u32(..18)];
                    random.fill(&mut fragment);
                    let last = if left == 0 { LAST_FRAGMENT } else { 0 };
                    stream.extend((fragment.len() as u32 | last).to_be_bytes());
                    stream.extend(&fragment);
                    record.extend(fragment);
                }
                sent.push(record);
            }
            let (mut inbox, mut received, mut rest) =
                (Inbox::new(1 << 20), Vec::new(), &stream[..]);
            while !rest.is_empty() {
                let (now, later) =
                    rest.split_at((random.usize(..50_000) >> random.u32(..16)).min(rest.len()));
                inbox.feed(now, &mut |record| received.push(record.to_vec())).unwrap();
                rest = later;
            }
            assert!(received == sent, "seed {seed}");
        }
    }

    #[test]
    fn a_claim_gets_little_memory_and_one_over_the_limit_none() {
        let mut inbox = Inbox::new(1 << 30);
        inbox.feed(&[0xbf, 0xff, 0xff, 0xff, 1], &mut |_| unreachable!()).unwrap();
        assert_eq!(inbox.buffer.unwrap().capacity(), Heap::MEDIUM);
        let error = Inbox::new(1000).feed(&[0x80, 0, 4, 0], &mut |_| unreachable!()).unwrap_err();
        assert!(error.to_string().contains("over the limit of 1000"));
    }
}

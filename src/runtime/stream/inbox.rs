//! Putting records together from the bytes that arrive.

use crate::budget::{self, Charge, Term};
use crate::message::{ITEM_TAIL, Message, Part, TailBuffer, TailWriter};
use crate::pool::Heap;
use crate::sys;
use crate::tls::Session;
use crate::wire::rpc::LAST_FRAGMENT;
use smallvec::SmallVec;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;

/// A fragment of this size gets a buffer of its own, and is read straight into it. A sender that
/// makes one of each large item lets `xdr_bytes` hand that buffer to the program.
const LARGE: usize = 32 << 10;
/// The most to read at once of bytes that are then copied.
const SCRATCH: usize = 12 << 10;
/// The most to read before other connections have their turn.
const TURN: usize = 4 << 20;
/// A record with more than this is better decoded as it arrives. Its largest fragment may become an item's
/// memory, and so has a limit of its own: from there on, `malloc` gives fresh pages anyway.
pub const LONG_RECORD: usize = (1 << 20) + Heap::MEDIUM;
const LONG_FRAGMENT: usize = 32 << 20;
/// So much of a record is always taken: it holds any RPC header.
const HEAD: usize = 1 << 10;

pub struct Inbox {
    /// The last read may have left bytes in the socket.
    pub may_have_more: bool,
    /// The last read has stopped because the record needs more of the memory budget than it can have.
    pub is_full: bool,
    limit: usize,
    /// The part of a fragment's header that has come.
    header: [u8; 4],
    header_len: usize,
    /// What the fragment still lacks, and whether it ends the record.
    missing: usize,
    last: bool,
    /// Whether `buffer` is the fragment's own.
    large: bool,
    /// The length of the record's fragments so far, with what this one lacks, and that of the largest.
    claimed: usize,
    largest: usize,
    record: Message,
    buffer: Option<Heap>,
    /// The most that one buffer has held. A claim gets no more memory than this in advance.
    proven: usize,
    /// How much of this record the process's limits allow to be gathered.
    most_gathered: usize,
    /// The longest record that has come whole.
    longest: usize,
    /// For the record so far, if the inbox keeps to the memory budget.
    charge: Option<Charge>,
    /// Where the record's other bytes go, once its start has been [taken](Self::take_start).
    tail: Option<TailWriter>,
    /// It has every byte that is read.
    pub tls: Option<Arc<Session>>,
}

impl Inbox {
    /// Records longer than `limit` are refused.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            may_have_more: false,
            is_full: false,
            header: [0; 4],
            header_len: 0,
            missing: 0,
            last: false,
            large: false,
            claimed: 0,
            largest: 0,
            record: Message::default(),
            buffer: None,
            proven: Heap::MEDIUM,
            most_gathered: usize::MAX,
            longest: 0,
            charge: None,
            tail: None,
            tls: None,
        }
    }

    /// The same, for records that nobody has asked for. Its owner must see when it [is full](Self::is_full).
    pub fn within_budget(limit: usize) -> Self {
        Self { charge: Some(Charge::NONE), ..Self::new(limit) }
    }

    /// Whether some of a record has come, and not all.
    pub fn is_in_record(&self) -> bool {
        self.header_len > 0 || self.claimed > 0
    }

    /// How many bytes of that record have come.
    pub fn received(&self) -> usize {
        self.claimed - self.missing
    }

    /// Whether its start had better be [taken](Self::take_start), though there is room for more.
    pub fn is_long(&self) -> bool {
        let is_too_long = self.largest > LONG_FRAGMENT || self.claimed > self.most_gathered;
        // The largest fragment may not have come whole.
        let others = (self.claimed - self.largest).min(self.received());
        self.tail.is_none() && (others > LONG_RECORD || is_too_long && self.received() >= HEAD)
    }

    /// A word of such a record.
    pub fn word(&self, position: usize) -> Option<u32> {
        let Some(offset) = position.checked_sub(self.record.len()) else {
            return self.record.word(position);
        };
        self.buffer.as_ref()?.get(offset..)?.first_chunk().copied().map(u32::from_be_bytes)
    }

    /// Whether those count against the memory budget.
    pub fn is_charged(&self) -> bool {
        self.charge.as_ref().is_some_and(|charge| !charge.is_none())
    }

    /// Whether the start of that record has been [taken](Self::take_start).
    pub fn has_tail(&self) -> bool {
        self.tail.is_some()
    }

    /// How many bytes of a tail wait for its decoder, if one is to read the stream.
    #[inline]
    pub fn tail_waiting(&self) -> Option<usize> {
        self.tail.as_ref()?.waiting()
    }

    /// Takes what has come of the record. The rest goes to the buffer as it is read.
    pub fn take_start(&mut self) -> (Message, TailBuffer) {
        let tail = TailBuffer::default();
        let writer = tail.writer(self.charge.is_some());
        self.close_buffer();
        (self.tail, self.large, self.is_full) = (Some(writer), false, false);
        (self.take_record(), tail)
    }

    /// Reads the next bytes of a tail straight to `to`, where that is worth a system call. None may be
    /// waiting in its buffer. `None` does nothing.
    pub fn read_tail(
        &mut self,
        fd: RawFd,
        to: &mut [MaybeUninit<u8>],
    ) -> Option<io::Result<usize>> {
        let wanted = to.len().min(self.missing);
        (self.tail.is_some() && wanted > SCRATCH && self.tls.is_none()).then(|| {
            let len = sys::stream::read(fd, &mut to[..wanted])?.len();
            self.missing -= len;
            self.feed(&[], &mut |_| unreachable!("there are no bytes for another record"))?;
            Ok(len)
        })
    }

    /// Reads what has arrived and delivers each whole record; false if nothing had. The end of the
    /// stream is `ECONNRESET`.
    pub fn read(&mut self, fd: RawFd, mut deliver: impl FnMut(Message)) -> io::Result<bool> {
        // A thread's whole stack may be smaller.
        let mut spare = Heap::with_capacity(Heap::MEDIUM)?;
        if self.tail_waiting() == Some(0) && self.missing > SCRATCH && self.tls.is_none() {
            return self.read_part_of_tail(fd, spare, &mut deliver);
        }
        let (scratch, mut total) = (spare.unfilled(), 0);
        if self.tls.is_some()
            && let Some(read) = self.read_through_tls(fd, scratch, &mut deliver)
        {
            return read;
        }
        loop {
            let missing = self.missing;
            let direct = self.large && missing > SCRATCH;
            if self.stops_for_room() {
                return Ok(total > 0);
            }
            let room = match direct {
                true => self.room(HEAD)?,
                false => &mut scratch[..self.read_size()],
            };
            let wanted = if direct { room.len().min(missing) } else { room.len() };
            let len = sys::stream::read(fd, &mut room[..wanted])?.len();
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
            self.may_have_more = len == wanted;
            if !self.reads_on(total, direct) {
                return Ok(total > 0);
            }
        }
    }

    /// The tail's decoder is given `part` itself, which saves a copy.
    #[inline(never)]
    fn read_part_of_tail(
        &mut self,
        fd: RawFd,
        mut part: Heap,
        deliver: &mut impl FnMut(Message),
    ) -> io::Result<bool> {
        let wanted = self.read_size();
        let bytes = sys::stream::read(fd, &mut part.unfilled()[..wanted])?;
        let (len, own) = (bytes.len(), bytes.len().min(self.missing));
        let beyond = SmallVec::<[u8; HEAD]>::from_slice(&bytes[own..]);
        (self.missing, self.may_have_more) = (self.missing - own, len == wanted);
        if let Some(tail) = self.tail.as_ref().filter(|_| own > 0) {
            // SAFETY: the read has just filled these bytes.
            unsafe { part.set_len(own) };
            tail.push(part);
        }
        self.feed(&beyond, deliver).map(|()| len > 0)
    }

    /// `None` if the stream has turned out to be plain.
    #[inline(never)]
    fn read_through_tls(
        &mut self,
        fd: RawFd,
        scratch: &mut [MaybeUninit<u8>],
        deliver: &mut impl FnMut(Message),
    ) -> Option<io::Result<bool>> {
        self.tls.take_if(|tls| tls.is_plain());
        let (tls, mut total) = (self.tls.clone()?, 0);
        loop {
            if self.stops_for_room() {
                return Some(Ok(total > 0));
            }
            let wanted = if self.large { scratch.len() } else { self.read_size() };
            let len = match tls.read(fd, &mut scratch[..wanted], |bytes| self.feed(bytes, deliver))
            {
                Ok(len) => len,
                Err(error) => return Some(Err(error)),
            };
            (total, self.may_have_more) = (total + len, len == wanted);
            if !self.reads_on(total, false) {
                return Some(Ok(total > 0));
            }
        }
    }

    /// Notes it if the record needs more of the memory budget than it can have.
    #[inline(always)]
    fn stops_for_room(&mut self) -> bool {
        let stops = self.claimed > 0 && self.lacks_room();
        if stops {
            (self.is_full, self.may_have_more) = (true, true);
        }
        stops
    }

    /// Only one record is read on and on, so that small ones cannot pile up.
    #[inline(always)]
    fn reads_on(&self, total: usize, was_large: bool) -> bool {
        self.may_have_more
            && total < TURN
            && (was_large || self.large || self.is_skipping())
            && (self.charge.is_some() || !self.is_long())
    }

    fn is_skipping(&self) -> bool {
        self.tail.as_ref().is_some_and(|tail| tail.waiting().is_none())
    }

    #[inline]
    fn read_size(&self) -> usize {
        match () {
            () if self.tail.is_some() => (self.missing + HEAD).min(Heap::MEDIUM),
            // Short calls take several times their size while they wait.
            () if self.charge.is_some() && budget::is_short() => {
                self.missing.clamp(HEAD, Heap::SMALL)
            }
            () => SCRATCH,
        }
    }

    /// Takes the next bytes of the stream.
    #[inline(always)]
    pub fn feed(&mut self, bytes: &[u8], deliver: &mut impl FnMut(Message)) -> io::Result<()> {
        // Most reads bring one short record.
        if !self.is_in_record()
            && let Some((header, record)) = bytes.split_first_chunk()
            && record.len() <= self.limit.min(Heap::SMALL)
            && u32::from_be_bytes(*header) == record.len() as u32 | LAST_FRAGMENT
        {
            deliver(Message::copy_of(record)?);
            return Ok(());
        }
        self.feed_fragments(bytes, deliver)
    }

    #[inline(never)]
    fn feed_fragments(
        &mut self,
        mut bytes: &[u8],
        deliver: &mut impl FnMut(Message),
    ) -> io::Result<()> {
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
                let mut step = self.missing.min(bytes.len());
                if let Some(tail) = &self.tail {
                    tail.write(bytes[..step].into())?;
                } else {
                    step = self.room(step)?.len().min(step);
                    self.buffer.as_mut().expect("`room` made it").extend(&bytes[..step])?;
                }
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
                self.longest = self.longest.max(std::mem::take(&mut self.claimed));
                self.largest = 0;
                match self.tail.take() {
                    Some(tail) => tail.finish(),
                    None => deliver(self.take_record()),
                }
            }
        }
    }

    fn begin_fragment(&mut self) -> io::Result<()> {
        let header = u32::from_be_bytes(self.header);
        (self.missing, self.last) =
            ((header & !LAST_FRAGMENT) as usize, header & LAST_FRAGMENT != 0);
        // No library begins with a fragment of these 350 MB or more that is not the last.
        if self.claimed == 0 && matches!(self.header, [0x15..=0x17, 3, 1..=3, _]) {
            let cause = "it sends TLS records, and this process has no session with it";
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        if self.claimed <= LONG_RECORD {
            self.most_gathered = match self.claimed + self.missing {
                ..=LONG_RECORD => usize::MAX,
                _ => sys::limits::most_to_gather(),
            };
        }
        self.largest = self.largest.max(self.missing);
        self.claimed += self.missing;
        if self.claimed > self.limit {
            let Self { claimed, limit, .. } = self;
            let cause = format!("a record of {claimed} bytes or more is over the limit of {limit}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        self.large = self.missing >= LARGE && self.tail.is_none();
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

    fn take_record(&mut self) -> Message {
        if let Some(charge) = self.charge.as_mut().filter(|it| !it.is_none()) {
            self.record.set_charge(std::mem::take(charge));
        }
        std::mem::take(&mut self.record)
    }

    /// The capacity that the buffer should have, now that it is full or there is none.
    fn next_capacity(&self) -> usize {
        let most = if self.large { self.missing + ITEM_TAIL } else { usize::MAX };
        match self.buffer.as_ref().map(|buffer| buffer.len()) {
            Some(len) if self.last && self.claimed <= Heap::SMALL => len + self.missing,
            Some(len) => len + len.max(LARGE.min(self.missing)).min(most),
            None if self.large => most.clamp(Heap::MEDIUM, self.proven),
            None => self.missing,
        }
    }

    /// Whether the memory budget lets the buffer have `capacity`. A peer that has sent as long a record
    /// before is likely to finish this one, and may use what is kept from the others.
    fn may_have(&self, capacity: usize) -> bool {
        let Some(charge) = &self.charge else { return true };
        let term =
            if self.claimed <= self.longest + Heap::SMALL { Term::Brief } else { Term::Lasting };
        let all = self.record.len() + capacity;
        all <= Heap::SMALL
            || self.claimed <= self.most_gathered
                && all.max(if term == Term::Brief { self.claimed } else { 0 })
                    <= budget::share(term)
                && budget::has_room(all.saturating_sub(charge.len()), term)
    }

    fn lacks_room(&self) -> bool {
        self.tail.is_none()
            && self.received() >= HEAD
            && self.buffer.as_ref().is_none_or(|buffer| buffer.len() == buffer.capacity())
            && !self.may_have(self.next_capacity())
    }

    /// Where the fragment's next bytes go. If the memory budget is short, there is room for only `least`.
    fn room(&mut self, least: usize) -> io::Result<&mut [MaybeUninit<u8>]> {
        let len = self.buffer.as_ref().map_or(0, |buffer| buffer.len());
        if self.buffer.as_ref().is_none_or(|buffer| len == buffer.capacity()) {
            let wanted = self.next_capacity();
            let capacity = if self.may_have(wanted) { wanted } else { len + least };
            match &mut self.buffer {
                Some(buffer) => buffer.grow_to(capacity)?,
                None => self.buffer = Some(Heap::with_capacity(capacity)?),
            }
            let all = self.record.len() + capacity;
            if let Some(charge) = self.charge.as_mut().filter(|_| all > Heap::SMALL) {
                charge.set(all);
            }
        }
        Ok(self.buffer.as_mut().expect("just made").unfilled())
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

    /// Its buffer is to be given to the program, which needs the item's last word from the next fragment.
    #[test]
    fn one_large_item_does_not_make_a_record_long() {
        let is_long_after = |fragments: &[(usize, usize)]| {
            let mut inbox = Inbox::new(1 << 30);
            for &(claimed, sent) in fragments {
                let bytes = [&(claimed as u32).to_be_bytes()[..], &vec![0; sent]].concat();
                inbox.feed(&bytes, &mut |_| panic!("no fragment is the last")).unwrap();
            }
            inbox.is_long()
        };
        let (head, item) = ((32, 32), (2 * LONG_RECORD, 2 * LONG_RECORD));
        assert!(!is_long_after(&[head, item]) && !is_long_after(&[head, item, (4, 0)]));
        assert!(is_long_after(&[head, item, item]) && is_long_after(&[(LARGE, LARGE); 40]));
        assert!(is_long_after(&[head, (LONG_FRAGMENT + 1, HEAD)]));
    }

    #[test]
    fn records_survive_being_decoded_as_they_arrive() {
        use crate::message::More;
        use std::io::Write;
        use std::os::fd::AsRawFd;
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            budget::tests::LARGEST.set(random.usize(..100_000));
            let (mut near, far) = std::os::unix::net::UnixStream::pair().unwrap();
            let (mut inbox, mut received) = (Inbox::within_budget(1 << 20), Vec::<Vec<u8>>::new());
            let (mut sent, mut tail) = (Vec::new(), None::<(usize, TailBuffer)>);
            for _ in 0..4 {
                let mut record = Vec::new();
                for left in (0..random.u32(1..5)).rev() {
                    let mut fragment = vec![0; random.usize(..100_000) >> random.u32(..8)];
                    random.fill(&mut fragment);
                    let last = if left == 0 { LAST_FRAGMENT } else { 0 };
                    near.write_all(&(fragment.len() as u32 | last).to_be_bytes()).unwrap();
                    near.write_all(&fragment).unwrap();
                    record.extend(fragment);
                    while sys::stream::is_readable(far.as_raw_fd()) {
                        inbox.read(far.as_raw_fd(), |it| received.push(it.to_vec())).unwrap();
                        if let Some((index, buffer)) = &tail
                            && let Some(More::Parts(more)) = buffer.take()
                        {
                            received[*index].extend(more.to_vec());
                        }
                        if inbox.is_full {
                            let (start, buffer) = inbox.take_start();
                            assert!(start.len() >= HEAD);
                            tail = Some((received.len(), buffer));
                            received.push(start.to_vec());
                        }
                    }
                }
                sent.push(record);
            }
            assert!(received == sent && !inbox.is_charged(), "seed {seed}");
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

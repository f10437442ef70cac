//! One end of a shared-memory connection.

use super::early_copy::{EarlyCopy, Reader};
use super::layout::{CELLS, DROPPED, Directions, ENDED, ON_FUTEX, ON_SOCKET, Shared, Side};
use super::memory::ShmMemory;
use super::ring::{NextSend, Rings};
use crate::config::Transport;
use crate::fabric::{Access, Lease, Link, Memory, Serial, Sleeper};
use crate::message::{Message, Part, count_copy};
use crate::pool::Span;
use crate::sys::{Burst, Descriptor, Process, stream};
use crate::wire::Malformed;
use crate::wire::rpc::Xid;
use crate::wire::rpcrdma::{Header, Segment};
use rustix::io::Errno;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use std::io;
use std::num::NonZeroU32;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

/// A server empties its socket after so many wake-ups. The default buffer holds over 200.
const UNREAD_WAKE_UPS: u8 = 32;

pub struct ShmLink {
    memory: Arc<ShmMemory>,
    directions: Directions,
    rings: Rings,
    /// Every operation is finished when it returns.
    serial: Serial,
    exposed: Vec<Span>,
    /// The early copy that the next Send confirms.
    to_confirm: Option<NonZeroU32>,
    reader: Reader,
    /// The one that the last Send received has confirmed.
    confirmed: Option<EarlyCopy>,
    in_place: bool,
    receiving: bool,
    closed: bool,
    /// The most that the socket may hold.
    wake_ups: u8,
    /// The process that has aborted it.
    aborted_in: Option<Process>,
}

impl ShmLink {
    /// `socket` must not block.
    pub fn new(shared: Shared, socket: Descriptor) -> Self {
        Self {
            directions: Directions::of(&shared),
            memory: Arc::new(ShmMemory::new(shared, socket)),
            rings: Rings::default(),
            serial: Serial::default(),
            exposed: Vec::new(),
            to_confirm: None,
            reader: Reader::default(),
            confirmed: None,
            in_place: false,
            receiving: false,
            closed: false,
            wake_ups: 0,
            aborted_in: None,
        }
    }

    #[inline(always)]
    fn check_open(&self) -> io::Result<()> {
        if self.closed { Err(self.error()) } else { Ok(()) }
    }

    #[cold]
    fn error(&self) -> io::Error {
        match self.memory.socket.is_intact() {
            true => {
                io::Error::new(io::ErrorKind::ConnectionReset, "the peer closed the shared memory")
            }
            false => Descriptor::lost(),
        }
    }

    #[inline(always)]
    fn poll(&mut self, mut burst: Burst) -> io::Result<Option<Message>> {
        let incoming = self.directions.incoming();
        let next = self.rings.next_send(incoming);
        while !next.has_arrived() {
            if self.closed || !self.reader.is_idle(&incoming.early_copy.0) {
                return self.copy_early(burst);
            } else if !burst.pause() {
                self.receiving = false;
                return Ok(None);
            }
        }
        if next.cell.confirmed.load(Ordering::Relaxed) == 0
            && self.confirmed.is_none()
            && let Some(message) = Rings::copy_from_cell(next.cell)
        {
            self.rings.release(incoming, next);
            return Ok(Some(message));
        }
        self.take_send()
    }

    /// Any Send that has arrived.
    #[inline(never)]
    fn take_send(&mut self) -> io::Result<Option<Message>> {
        let (incoming, shared) = (self.directions.incoming(), &self.memory.shared);
        let next @ NextSend { cell, .. } = self.rings.next_send(incoming);
        let number = cell.confirmed.load(Ordering::Relaxed);
        let bytes = Rings::in_cell(cell).map_or_else(|| Rings::in_slot(shared, cell), Ok)?;
        let message = Message::copy_of(bytes)?;
        self.rings.release(incoming, next);
        if number != 0 || self.confirmed.is_some() {
            self.confirmed = (number != 0).then(|| self.reader.finish(number)).flatten();
        }
        Ok(Some(message))
    }

    /// Must follow each Send.
    #[inline(always)]
    fn announce(&mut self) -> io::Result<Serial> {
        // Pairs with the fence in `arm`: either the peer's last look finds the Send or we find its flags.
        fence(Ordering::SeqCst);
        let outgoing = self.directions.outgoing();
        if outgoing.asleep.0.load(Ordering::Relaxed) | outgoing.gone.0.load(Ordering::Relaxed) != 0
            || self.memory.has_failed.load(Ordering::Relaxed)
        {
            return self.wake_peer();
        }
        Ok(Serial::FINISHED)
    }

    #[cold]
    fn wake_peer(&mut self) -> io::Result<Serial> {
        let outgoing = self.directions.outgoing();
        self.memory.wake_peer(outgoing);
        self.closed |= outgoing.gone.0.load(Ordering::Relaxed) != 0
            || self.memory.has_failed.load(Ordering::Relaxed);
        self.check_open().map(|()| Serial::FINISHED)
    }

    #[inline(never)]
    fn send_behind_header(&mut self, xid: Xid, credits: u32, message: &[u8]) -> io::Result<Serial> {
        self.send(&[Header::plain(xid, credits).as_flattened(), message], false)?;
        Ok(Serial::FINISHED)
    }

    #[cold]
    fn copy_early(&mut self, mut burst: Burst) -> io::Result<Option<Message>> {
        loop {
            self.check_open()?;
            self.receiving = !self.in_place && self.reader.advance(&self.memory.shared);
            if !burst.pause() {
                return Ok(None);
            } else if self.rings.next_send(self.directions.incoming()).has_arrived() {
                return self.take_send();
            }
        }
    }

    fn next_serial(&mut self) -> Serial {
        self.serial.0 += 1;
        self.serial
    }

    fn remote(&self, segment: Segment) -> io::Result<Span> {
        self.check_open()?;
        Ok(self
            .memory
            .map(segment)
            .ok_or(Malformed("a chunk cannot be mapped from the shared memory"))?)
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        if self.aborted_in.is_some_and(Process::is_current) {
            self.memory.shared.incoming().gone.0.store(DROPPED, Ordering::Release);
        }
        self.memory.arena.close();
    }
}

impl Link for ShmLink {
    fn transport(&self) -> Transport {
        Transport::Shm
    }

    fn memory(&self) -> Arc<dyn Memory> {
        self.memory.clone()
    }

    fn ensure_receives(&mut self, _wanted: usize) -> usize {
        CELLS
    }

    fn most_receives(&self) -> usize {
        CELLS
    }

    fn receive(&mut self) -> io::Result<Option<Message>> {
        self.poll(Burst::ONE)
    }

    fn receive_within(&mut self, burst: Burst) -> io::Result<Option<Message>> {
        self.poll(burst)
    }

    fn send(&mut self, pieces: &[&[u8]], _prompt: bool) -> io::Result<Serial> {
        self.check_open()?;
        let confirmed = self.to_confirm.take().map_or(0, NonZeroU32::get);
        self.rings.send(self.directions.outgoing(), &self.memory.shared, pieces, confirmed);
        let serial = self.announce().map(|_| self.next_serial());
        self.rings.prepare_next_slot(&self.memory.shared);
        serial
    }

    fn send_plain(
        &mut self,
        xid: Xid,
        credits: u32,
        message: &[u8],
        _: bool,
    ) -> io::Result<Serial> {
        if !self.closed
            && self.to_confirm.is_none()
            && self.rings.send_plain(self.directions.outgoing(), xid, credits, message)
        {
            return self.announce();
        }
        self.send_behind_header(xid, credits, message)
    }

    fn write(&mut self, from: Span, to: Segment) -> io::Result<()> {
        if self.memory.admit(&from) && from.offset() as u64 == to.offset {
            // It was encoded in place.
            self.to_confirm = from.tag.or(self.to_confirm);
        } else {
            count_copy(from.len());
            self.remote(to)?.write(0, from.view());
        }
        Ok(())
    }

    fn read(&mut self, transfers: &[(Span, Segment)]) -> io::Result<Serial> {
        for (to, from) in transfers {
            to.write(0, self.remote(*from)?.view());
        }
        Ok(self.next_serial())
    }

    fn finished(&self) -> Serial {
        self.serial
    }

    fn expose(&mut self, span: Span, _access: Access) -> io::Result<Lease> {
        assert!(self.memory.admit(&span));
        let segment =
            Segment { handle: 0, length: span.len() as u32, offset: span.offset() as u64 };
        self.to_confirm = span.tag.or(self.to_confirm);
        self.exposed.push(span);
        Ok(Lease { segment })
    }

    /// The peer keeps the arena mapped, but it only ever holds this connection's messages.
    fn revoke(&mut self, leases: Vec<Lease>) {
        for Lease { segment } in leases {
            self.reader.set_destination(segment, None);
            let index = self.exposed.iter().position(|span| span.offset() as u64 == segment.offset);
            self.exposed.swap_remove(index.expect("a lease is revoked once"));
        }
    }

    fn descriptors(&self) -> [RawFd; 3] {
        [self.memory.socket.number(), -1, -1]
    }

    fn arm(&mut self) -> io::Result<()> {
        // A client sleeps on the number, where a server's epoll set has the file.
        if self.memory.shared.side == Side::Client {
            self.memory.socket.get()?;
        } else if self.wake_ups >= UNREAD_WAKE_UPS {
            self.acknowledge();
        }
        let was_armed = self.memory.shared.incoming().asleep.0.swap(ON_SOCKET, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.wake_ups = self.wake_ups.saturating_add((was_armed != ON_SOCKET).into());
        Ok(())
    }

    fn arm_briefly(&mut self) -> Option<Arc<dyn Sleeper>> {
        self.memory.shared.incoming().asleep.0.store(ON_FUTEX, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        Some(self.memory.clone())
    }

    fn has_edges(&self) -> bool {
        true
    }

    fn disarm(&mut self) {
        // The peer reads this line at every Send, so it is written only to change it.
        let asleep = &self.memory.shared.incoming().asleep.0;
        if asleep.load(Ordering::Relaxed) != 0 {
            asleep.store(0, Ordering::Relaxed);
        }
    }

    fn acknowledge(&mut self) -> bool {
        self.wake_ups = 0;
        // A server gets no second edge for a hang-up behind the bytes.
        for _ in 0..if self.memory.shared.side == Side::Server { 2 } else { 1 } {
            let socket = self.memory.socket.get();
            match socket.map(|socket| recv(&*socket, &mut [0; 256], RecvFlags::empty())) {
                Ok(Ok((1.., _))) => continue,
                Ok(Err(Errno::AGAIN | Errno::INTR)) => {}
                _ => self.closed = true,
            }
            break;
        }
        false
    }

    fn sends_unread(&self) -> usize {
        let (outgoing, socket) = (self.directions.outgoing(), &self.memory.socket);
        let has_ended = socket.is_intact() && stream::has_ended(socket.number());
        let has_gone = match outgoing.gone.0.load(Ordering::Acquire) {
            0 => has_ended,
            gone => gone == DROPPED,
        };
        if has_gone { self.rings.unread(outgoing) } else { 0 }
    }

    fn may_have_unread_sends(&self) -> bool {
        self.rings.unread(self.directions.outgoing()) > 0
    }

    fn abort(&mut self) {
        (self.closed, self.aborted_in) = (true, Some(Process::current()));
        self.reader.clear();
        self.memory.arena.close();
        self.memory.shared.incoming().gone.0.store(ENDED, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        // It fails only if the peer has gone already.
        let _ = self.memory.socket.get().map(|socket| shutdown(&*socket, Shutdown::Both));
        for direction in [self.directions.outgoing(), self.directions.incoming()] {
            if direction.asleep.0.load(Ordering::Relaxed) == ON_FUTEX {
                self.memory.wake_peer(direction);
            }
        }
    }

    fn take_chunk(&mut self, span: Span, message: &mut Message) {
        match self.confirmed.take_if(|copy| self.memory.admit(&span) && copy.is_within(&span)) {
            Some(copy) => copy.replace_in(&span).into_iter().for_each(|part| message.push(part)),
            None => message.push(Part::Staged(span)),
        }
    }

    fn use_in_place(&mut self, in_place: bool) {
        self.in_place = in_place;
    }

    fn set_destination(&mut self, chunk: Segment, destination: Option<Span>) {
        self.reader.set_destination(chunk, destination);
    }

    fn trim(&mut self) -> bool {
        let has_trimmed = self.memory.shared.trim();
        if has_trimmed {
            self.reader.clear();
            self.confirmed = None;
        }
        has_trimmed
    }

    fn is_receiving(&self) -> bool {
        self.receiving
    }
}

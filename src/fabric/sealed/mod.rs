//! A link whose Sends and bulk data are encrypted and authenticated, over one that is not.
//!
//! docs/protocol.md specifies it. The engine above sees only plain bytes in private memory, and the
//! device below only sealed ones. A Send is sealed under its number. A *piece* of bulk data is sealed under
//! the number of the Send that names it and its place among those, which binds it to its call and position.

mod keys;
mod memory;
#[cfg(test)]
mod tests;

use super::{Access, Lease, Link, Memory, Owner, Serial};
use crate::config::Transport;
use crate::message::Message;
use crate::pool::{PeerId, Span};
use crate::tls::LinkSecrets;
use crate::wire::rpcrdma::{Header, Segment};
use crate::wire::{Malformed, Reader};
use keys::{Key, Keys, Position, TAG, forged};
use memory::{SealedMemory, open_into, seal_into};
use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

/// What follows a Send's bytes, before its tag: how many Sends its sender has received, how many pieces
/// it has sealed for this one, the length of its padding, and flags.
const TRAILER: usize = 8;
/// A Send is padded to whole blocks, which saves the AEAD a pass.
const BLOCK: usize = 16;
/// The server keeps a long reply until it is acknowledged, and has a receive to spare for that.
const ACKNOWLEDGE: u8 = 1;
/// Pieces whose calls were never read are forgotten beyond this many.
const MOST_UNREAD: usize = 2 * super::MAX_RECEIVES * 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Client,
    Server,
}

/// A piece that waits in the client's memory.
struct Piece {
    segment: Segment,
    key: Arc<Key>,
    position: Position,
}

/// A piece that the device is reading into `sealed`, for `sink`.
struct Reading {
    serial: Serial,
    piece: Piece,
    sealed: Span,
    sink: Span,
}

/// Room for a reply: the server writes to `sealed`, and the engine reads `plain`.
struct Offered {
    segment: Segment,
    sealed: Span,
    plain: Span,
}

struct SealedLink {
    inner: Box<dyn Link>,
    memory: Arc<SealedMemory>,
    sending: Keys,
    receiving: Keys,
    /// Where a Send is put together.
    buffer: Vec<u8>,
    /// How many pieces have been sealed for the next Send.
    pieces: u32,
    /// The serials of the Sends that the peer has yet to acknowledge, and that of the last which it has.
    unacknowledged: VecDeque<Serial>,
    acknowledged: Serial,
    has_failed: bool,
    /// A client's: its Sends less the answers, and whether the server awaits an acknowledgement.
    outstanding: i64,
    owes_acknowledgement: bool,
    offered: Vec<Offered>,
    peer: PeerId,
    /// A server's: the receives that the engine knows of, and whether there is one more.
    receives: usize,
    has_spare_receive: bool,
    writes: Vec<(Span, Segment)>,
    unread: VecDeque<Piece>,
    reading: VecDeque<Reading>,
}

pub fn seal(mut inner: Box<dyn Link>, secrets: &LinkSecrets, side: Side) -> Box<dyn Link> {
    let (buffer, unacknowledged, acknowledged, offered, peer, writes, unread, reading) =
        Default::default();
    // The client has been told of these.
    let receives = inner.ensure_receives(0);
    Box::new(SealedLink {
        memory: SealedMemory { inner: inner.memory(), exposes: side == Side::Client }.into(),
        inner,
        sending: Keys::new(secrets.aead, secrets.sending),
        receiving: Keys::new(secrets.aead, secrets.receiving),
        buffer,
        pieces: 0,
        unacknowledged,
        acknowledged,
        has_failed: false,
        outstanding: 0,
        owes_acknowledgement: false,
        offered,
        peer,
        receives,
        has_spare_receive: false,
        writes,
        unread,
        reading,
    })
}

fn with_tag(segment: Segment) -> Segment {
    Segment { length: segment.length.saturating_add(TAG as u32), ..segment }
}

fn is_same_place(one: Segment, other: Segment) -> bool {
    (one.handle, one.offset) == (other.handle, other.offset)
}

impl SealedLink {
    fn is_client(&self) -> bool {
        self.memory.exposes
    }

    fn next_piece(&mut self) -> io::Result<Position> {
        self.pieces += 1;
        u16::try_from(self.pieces).map_err(|_| io::Error::other("a Send has too many pieces"))?;
        Ok(self.sending.position(self.pieces))
    }

    /// The writes of one Send are one run of bytes, since only a Reply chunk is offered.
    #[inline(never)]
    fn seal_writes(&mut self) -> io::Result<()> {
        let writes = std::mem::take(&mut self.writes);
        let (first, mut len) = (writes[0].1, 0);
        for (from, to) in &writes {
            if !is_same_place(
                *to,
                Segment { offset: first.offset.wrapping_add(len as u64), ..first },
            ) {
                return Err(Malformed("a sealed link takes one segment for a reply").into());
            }
            len += from.len();
        }
        let mut sealed = self.memory.inner.stage_unexposed(len + TAG)?;
        let position = self.next_piece()?;
        seal_into(
            &self.sending.key,
            position,
            writes.iter().map(|(from, _)| from.view()),
            &mut sealed,
        )?;
        self.inner.write(sealed, with_tag(Segment { length: len as u32, ..first }))
    }

    #[inline(always)]
    fn seal_and_send(&mut self, parts: &[&[u8]], flags: u8, prompt: bool) -> io::Result<Serial> {
        self.buffer.clear();
        parts.iter().for_each(|part| self.buffer.extend_from_slice(part));
        let (len, received) = (self.buffer.len(), self.receiving.sends as u32);
        let padding = (len + TRAILER).wrapping_neg() % BLOCK;
        self.buffer.extend_from_slice(&[0; BLOCK + TRAILER + TAG]);
        self.buffer.truncate(len + padding + TRAILER + TAG);
        let trailer = u64::from(received) << 32
            | u64::from(self.pieces) << 16
            | (padding as u64) << 8
            | u64::from(flags);
        self.buffer[len + padding..][..TRAILER].copy_from_slice(&trailer.to_be_bytes());
        self.sending.key.seal(self.sending.position(0), &mut self.buffer);
        // Its number is spent even if it does not leave, and the peer then finds the gap.
        self.sending.note_send(std::mem::take(&mut self.pieces));
        self.owes_acknowledgement = false;
        let serial = self.inner.send(&[&self.buffer], prompt)?;
        self.unacknowledged.push_back(serial);
        Ok(serial)
    }

    /// `None` for a Send that only acknowledges.
    #[inline(always)]
    fn open(&mut self, mut send: Message) -> io::Result<Option<Message>> {
        let bytes = send.bytes_mut().ok_or_else(forged)?;
        let (text, tag) = bytes.split_last_chunk_mut::<TAG>().ok_or_else(forged)?;
        self.receiving.key.open(self.receiving.position(0), text, *tag)?;
        let (plain, trailer) = text.split_last_chunk::<TRAILER>().ok_or_else(forged)?;
        let [a, b, c, d, e, f, padding, flags] = *trailer;
        let pieces = u16::from_be_bytes([e, f]).into();
        let plain = &plain[..plain.len().checked_sub(padding.into()).ok_or_else(forged)?];
        let unacknowledged =
            (self.sending.sends as u32).wrapping_sub(u32::from_be_bytes([a, b, c, d]));
        while self.unacknowledged.len() > unacknowledged as usize {
            self.acknowledged = self.unacknowledged.pop_front().unwrap_or_default();
        }
        if pieces > 0 {
            self.take_pieces(plain, pieces)?;
        }
        self.receiving.note_send(pieces);
        let len = plain.len();
        if len == 0 {
            return Ok(None);
        }
        self.outstanding -= 1;
        self.owes_acknowledgement |= flags & ACKNOWLEDGE != 0 && self.is_client();
        // While other calls are out, a later Send will do it. If this fails, so will that.
        if self.owes_acknowledgement && self.outstanding == 0 {
            let _ = self.seal_and_send(&[], 0, false);
        }
        send.truncate(len);
        Ok(Some(send))
    }

    /// Opens the piece that a server's Send names, or notes those of a client's for when they are read.
    /// They are the last of the `pieces` that were sealed for it.
    #[inline(never)]
    fn take_pieces(&mut self, send: &[u8], pieces: u32) -> io::Result<()> {
        let header = Header::read(&mut Reader::new(send)).map_err(|rejected| rejected.why)?;
        let (key, last) = (&self.receiving.key, self.receiving.position(pieces));
        if !self.is_client() {
            let first =
                (pieces + 1).checked_sub(header.reads.len() as u32).filter(|&first| first > 0);
            for (read, piece) in header.reads.iter().zip(first.ok_or_else(forged)?..) {
                self.unread.retain(|earlier| !is_same_place(earlier.segment, read.target));
                self.unread.push_back(Piece {
                    segment: read.target,
                    key: key.clone(),
                    position: Position { piece, ..last },
                });
            }
            self.unread.drain(..self.unread.len().saturating_sub(MOST_UNREAD));
        } else if let Some(&[written]) = header.reply.as_deref() {
            let start = |it: &Offered| {
                let start = written.offset.checked_sub(it.segment.offset)?;
                let fits = start.checked_add(written.length.into())? <= it.segment.length.into();
                (fits && written.handle == it.segment.handle).then_some(start as usize)
            };
            let found = self.offered.iter().find_map(|it| Some((it, start(it)?)));
            let (offered, start) = found.ok_or(Malformed("a reply is not in the chunk offered"))?;
            let end = start + written.length as usize;
            open_into(
                key,
                last,
                offered.sealed.view().slice(start..end + TAG),
                &mut offered.plain.slice(start..end),
            )?;
        }
        Ok(())
    }

    /// Opens the pieces that the device has read. One that fails stays, and so never counts as finished.
    #[inline(never)]
    fn open_read_pieces(&mut self) -> io::Result<()> {
        let finished = self.inner.finished();
        while let Some(Reading { piece, sealed, sink, .. }) =
            self.reading.front_mut().filter(|it| it.serial <= finished)
        {
            open_into(&piece.key, piece.position, sealed.view(), sink)?;
            self.reading.pop_front();
        }
        Ok(())
    }

    #[cold]
    fn fail(&mut self, error: io::Error) -> io::Result<Option<Message>> {
        self.has_failed = true;
        self.inner.abort();
        Err(error)
    }
}

impl Link for SealedLink {
    fn transport(&self) -> Transport {
        self.inner.transport()
    }

    fn memory(&self) -> Arc<dyn Memory> {
        self.memory.clone()
    }

    fn overhead(&self) -> usize {
        BLOCK + TRAILER + TAG
    }

    fn ensure_receives(&mut self, wanted: usize) -> usize {
        if self.is_client() {
            return self.inner.ensure_receives(wanted);
        }
        let wanted = wanted.max(self.receives);
        let posted = self.inner.ensure_receives(wanted + 1);
        self.has_spare_receive |= posted > wanted;
        self.receives = posted - usize::from(self.has_spare_receive);
        self.receives
    }

    fn most_receives(&self) -> usize {
        self.inner.most_receives() - usize::from(!self.is_client())
    }

    fn receive(&mut self) -> io::Result<Option<Message>> {
        if self.has_failed {
            return Err(forged());
        }
        loop {
            let received = self.inner.receive()?;
            if !self.reading.is_empty()
                && let Err(error) = self.open_read_pieces()
            {
                return self.fail(error);
            }
            let Some(send) = received else { return Ok(None) };
            match self.open(send) {
                Ok(None) => {}
                Ok(send) => return Ok(send),
                Err(error) => return self.fail(error),
            }
        }
    }

    fn send(&mut self, parts: &[&[u8]], prompt: bool) -> io::Result<Serial> {
        let has_writes = !self.writes.is_empty();
        if has_writes {
            self.seal_writes()?;
        }
        self.outstanding += 1;
        self.seal_and_send(
            parts,
            if has_writes && self.has_spare_receive { ACKNOWLEDGE } else { 0 },
            prompt,
        )
    }

    fn write(&mut self, from: Span, to: Segment) -> io::Result<()> {
        self.writes.push((from, to));
        Ok(())
    }

    fn read(&mut self, transfers: &[(Span, Segment)]) -> io::Result<Serial> {
        let stage = |(sink, from): &(Span, Segment)| {
            self.unread
                .iter()
                .find(|piece| piece.segment == *from)
                .ok_or(Malformed("a chunk has not been sealed"))?;
            Ok((self.memory.inner.stage_sink(sink.len() + TAG, true)?, with_tag(*from)))
        };
        let staged = transfers.iter().map(stage).collect::<io::Result<Vec<_>>>()?;
        let serial = self.inner.read(&staged)?;
        for ((sealed, _), (sink, from)) in staged.into_iter().zip(transfers) {
            let index = self.unread.iter().position(|piece| piece.segment == *from);
            let piece = index
                .and_then(|index| self.unread.remove(index))
                .ok_or(Malformed("a chunk is named twice"))?;
            self.reading.push_back(Reading { serial, piece, sealed, sink: sink.clone() });
        }
        Ok(serial)
    }

    fn finished(&self) -> Serial {
        let finished = self.inner.finished();
        match self.reading.front() {
            Some(next) if next.serial <= finished => Serial(next.serial.0 - 1),
            _ => finished,
        }
    }

    fn acknowledged(&self) -> Serial {
        self.acknowledged
    }

    fn expose(&mut self, plain: Span, access: Access) -> io::Result<Lease> {
        let mut sealed = self.memory.inner.stage(plain.len() + TAG)?;
        if access == Access::Read {
            let position = self.next_piece()?;
            seal_into(&self.sending.key, position, [plain.view()].into_iter(), &mut sealed)?;
        }
        let segment = self.inner.expose(sealed.clone(), access)?.segment.slice(0, plain.len());
        if access == Access::Write {
            // The server can name bytes that it has not written.
            plain.dedicate(self.peer, true);
            self.offered.push(Offered { segment, sealed, plain });
        }
        Ok(Lease { segment })
    }

    fn revoke(&mut self, mut leases: Vec<Lease>) {
        for Lease { segment } in &mut leases {
            self.offered.retain(|offered| offered.segment != *segment);
            *segment = with_tag(*segment);
        }
        self.inner.revoke(leases);
    }

    fn descriptors(&self) -> [RawFd; 3] {
        self.inner.descriptors()
    }

    fn arm(&mut self) -> io::Result<()> {
        self.inner.arm()
    }

    fn disarm(&mut self) {
        self.inner.disarm();
    }

    fn acknowledge(&mut self) -> bool {
        self.inner.acknowledge()
    }

    fn set_owner(&mut self, owner: Owner) {
        self.inner.set_owner(owner);
    }

    fn is_backlogged(&self) -> bool {
        self.inner.is_backlogged()
    }

    fn is_short_of_memory(&self) -> bool {
        self.inner.is_short_of_memory()
    }

    fn needs_probes(&self) -> bool {
        self.inner.needs_probes()
    }

    fn probe(&mut self, patience: u32) {
        self.inner.probe(patience);
    }

    fn abort(&mut self) {
        self.inner.abort();
    }

    fn is_receiving(&self) -> bool {
        self.inner.is_receiving()
    }
}

//! A Write or a Read whose memory cannot be locked. It travels a piece at a time, through whatever
//! memory can be, so that a shortage costs speed and nothing else.

use super::domain::{Buffer, Domain};
use super::sends::Work;
use crate::message::count_copy;
use crate::pool::{self, Span};
use crate::wire::rpcrdma::Segment;
use std::io;

/// The lengths that are tried for a piece.
const LENGTHS: [usize; 3] = [256 << 10, 64 << 10, 16 << 10];
const PAGE: usize = 4 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Write,
    Read,
}

/// What is left of the transfer.
pub struct Pieces {
    direction: Direction,
    local: Span,
    remote: Segment,
    /// Locked memory that it keeps between pieces.
    bounce: Option<Buffer>,
}

/// A piece that the device has.
pub struct Piece {
    pub work: Work,
    /// Its buffer is one of the link's own, for Sends.
    is_borrowed: bool,
}

/// The work for a whole transfer, in place.
fn in_place(
    domain: &Domain,
    direction: Direction,
    span: Span,
    remote: Segment,
) -> io::Result<Work> {
    Ok(match direction {
        Direction::Write => Work::Write(domain.buffer(span)?, remote),
        Direction::Read if domain.device.iwarp => {
            let open = domain.open_sink(&span)?;
            let into = Buffer { span, lkey: open.region.lkey };
            Work::Read { into, _open: Some(open), from: remote }
        }
        Direction::Read => Work::Read { _open: None, into: domain.buffer(span)?, from: remote },
    })
}

/// The work for a transfer: in place if its memory can be locked, and otherwise in pieces.
pub fn work(
    domain: &Domain,
    direction: Direction,
    local: Span,
    remote: Segment,
) -> io::Result<Work> {
    match in_place(domain, direction, local.clone(), remote) {
        Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
            Ok(in_pieces(direction, local, remote))
        }
        work => work,
    }
}

pub fn in_pieces(direction: Direction, local: Span, remote: Segment) -> Work {
    Work::Pieces(Box::new(Pieces { direction, local, remote, bounce: None }))
}

impl Pieces {
    /// The next piece, unless there is no memory at all. The last resort is one of `spares`.
    pub fn next(&mut self, domain: &Domain, spares: &mut Vec<Buffer>) -> Option<Piece> {
        let left = self.local.len();
        // Any sink would need a registration of its own, so it may as well be the destination.
        if self.direction == Direction::Read && domain.device.iwarp {
            let work = LENGTHS.into_iter().chain([PAGE]).find_map(|len| {
                let (span, from) =
                    (self.local.slice(0..len.min(left)), self.remote.slice(0, len.min(left)));
                in_place(domain, self.direction, span, from).ok()
            });
            return work.map(|work| Piece { work, is_borrowed: false });
        }
        let lock = |len: usize| domain.buffer(pool::allocate(len.min(left)).ok()?).ok();
        let own = self.bounce.take().or_else(|| LENGTHS.into_iter().find_map(lock));
        let (is_borrowed, mut buffer) = (own.is_none(), own.or_else(|| spares.pop())?);
        let len = if is_borrowed { buffer.span.room() } else { buffer.span.len() }.min(left);
        buffer.span.set_len(len);
        let remote = self.remote.slice(0, len);
        count_copy(len);
        let work = match self.direction {
            Direction::Write => {
                buffer.span.write(0, self.local.view().slice(0..len));
                Work::Write(buffer, remote)
            }
            Direction::Read => Work::Read { _open: None, into: buffer, from: remote },
        };
        Some(Piece { work, is_borrowed })
    }

    /// The device has finished `piece`. True if that was the last.
    pub fn complete(&mut self, piece: Piece, spares: &mut Vec<Buffer>) -> bool {
        let (len, bounce) = match piece.work {
            Work::Read { _open: Some(_), into, .. } => (into.span.len(), None),
            Work::Read { into, .. } => {
                self.local.write(0, into.span.view());
                (into.span.len(), Some(into))
            }
            Work::Write(from, _) => (from.span.len(), Some(from)),
            _ => unreachable!("a piece is a Read or a Write"),
        };
        if piece.is_borrowed {
            spares.extend(bounce);
        } else {
            self.bounce = bounce;
        }
        let left = self.local.len() - len;
        (self.local, self.remote) =
            (self.local.slice(len..len + left), self.remote.slice(len, left));
        left == 0
    }
}

//! One end of a shared-memory connection.

use super::layout::{CELLS, Shared};
use super::memory::ShmMemory;
use super::preview::Follower;
use super::ring::Rings;
use crate::config::Transport;
use crate::fabric::{Access, Lease, Link, Memory, Serial};
use crate::message::{Message, Preview, Stamp};
use crate::pool::Span;
use crate::wire::Malformed;
use crate::wire::rpcrdma::Segment;
use rustix::io::Errno;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

pub struct ShmLink {
    memory: Arc<ShmMemory>,
    rings: Rings,
    /// Every operation is finished when it returns.
    serial: Serial,
    exposed: Vec<Span>,
    vouched: Option<Stamp>,
    follower: Follower,
    wants_previews: bool,
    following: bool,
    preview: Option<Preview>,
    closed: bool,
}

impl ShmLink {
    /// `socket` must not block.
    pub fn new(shared: Shared, socket: OwnedFd) -> Self {
        Self {
            memory: Arc::new(ShmMemory::new(shared, socket)),
            rings: Rings::default(),
            serial: Serial::default(),
            exposed: Vec::new(),
            vouched: None,
            follower: Follower::default(),
            wants_previews: true,
            following: false,
            preview: None,
            closed: false,
        }
    }

    fn check_open(&self) -> io::Result<()> {
        match self.closed {
            true => Err(io::Error::new(
                io::ErrorKind::ConnectionReset,
                "the peer closed the shared memory",
            )),
            false => Ok(()),
        }
    }

    fn next_serial(&mut self) -> Serial {
        self.serial.0 += 1;
        self.serial
    }

    fn remote(&self, segment: Segment) -> io::Result<Span> {
        self.check_open()?;
        Ok(self.memory.map(segment).ok_or(Malformed("a chunk lies outside the shared memory"))?)
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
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

    fn receive(&mut self) -> io::Result<Option<Message>> {
        let shared = &self.memory.shared;
        let Some((message, stamp)) = self.rings.receive(shared)? else {
            self.check_open()?;
            self.following = self.wants_previews && self.follower.follow(shared);
            return Ok(None);
        };
        if stamp != 0 || self.preview.is_some() {
            self.preview = (stamp != 0).then(|| self.follower.finish(shared, stamp)).flatten();
        }
        Ok(Some(message))
    }

    fn send(&mut self, pieces: &[&[u8]], _prompt: bool) -> io::Result<Serial> {
        self.check_open()?;
        let stamp = self.vouched.take().map_or(0, |Stamp(stamp)| stamp.get());
        self.rings.send(&self.memory.shared, pieces, stamp);
        self.memory.ring();
        // After the fence in `ring`: either the peer's last look finds the Send or we find its flag.
        self.closed = self.memory.shared.outgoing().gone.0.load(Ordering::Relaxed) != 0;
        self.check_open()?;
        Ok(self.next_serial())
    }

    fn write(&mut self, from: Span, to: Segment) -> io::Result<()> {
        self.remote(to)?.write(0, from.bytes());
        Ok(())
    }

    fn read(&mut self, transfers: &[(Span, Segment)]) -> io::Result<Serial> {
        for (to, from) in transfers {
            to.write(0, self.remote(*from)?.bytes());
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
        self.exposed.push(span);
        Ok(Lease { segment })
    }

    /// The peer keeps the arena mapped, but it only ever holds this connection's messages.
    fn revoke(&mut self, leases: Vec<Lease>) {
        for Lease { segment } in leases {
            let index = self.exposed.iter().position(|span| span.offset() as u64 == segment.offset);
            self.exposed.swap_remove(index.expect("a lease is revoked once"));
        }
    }

    fn descriptors(&self) -> [RawFd; 2] {
        [self.memory.socket.as_raw_fd(), -1]
    }

    fn arm(&mut self) -> io::Result<()> {
        self.memory.shared.incoming().asleep.0.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        Ok(())
    }

    fn acknowledge(&mut self) {
        match recv(&self.memory.socket, &mut [0; 256], RecvFlags::empty()) {
            Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.closed = true,
        }
    }

    fn abort(&mut self) {
        self.closed = true;
        self.memory.arena.close();
        self.memory.shared.incoming().gone.0.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        // It fails only if the peer has gone already.
        let _ = shutdown(&self.memory.socket, Shutdown::Both);
    }

    fn vouch(&mut self, stamp: Stamp) {
        self.vouched = Some(stamp);
    }

    fn want_previews(&mut self, wanted: bool) {
        self.wants_previews = wanted;
    }

    fn take_preview(&mut self) -> Option<Preview> {
        self.preview.take()
    }

    fn is_previewing(&self) -> bool {
        self.following
    }
}

//! What RPC-over-RDMA needs of a fabric, and the two fabrics that provide it.

pub mod poller;
pub mod rdma_core;
pub mod rsocket;
pub mod sealed;
pub mod shm;
#[cfg(test)]
pub mod tests;
pub mod verbs;

use crate::budget::Term;
use crate::config::Transport;
use crate::message::{Content, Message, Part};
use crate::pool::{Heap, Span};
use crate::sys::Burst;
use crate::wire::rpc::Xid;
use crate::wire::rpcrdma::{Header, Segment};
use std::any::Any;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

/// The longest Send that either fabric takes: a 4 KiB payload travels inline with its headers.
pub const INLINE_SIZE: usize = Heap::SMALL;
/// The longest call that a server on a device takes inline from a client that can be told so.
pub const CALL_INLINE: usize = 5 << 10;
/// The receives that each end of a new link has posted, unless a server has many links.
pub const FIRST_RECEIVES: usize = 4;
/// The most receives that a link posts.
pub const MAX_RECEIVES: usize = 64;

/// Numbers the operations of a link in the order posted, which is the order they finish in.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Serial(pub u64);

impl Serial {
    /// That of an operation which has finished by the time that it is posted.
    pub const FINISHED: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// The peer's right to reach one span. The link holds the span until the lease is revoked or the
/// link is dropped, so exposed memory is never recycled.
#[must_use]
#[derive(Debug)]
pub struct Lease {
    pub segment: Segment,
}

/// Writes a plain header, and then a message whose length is [`SHORT`](crate::sys::SHORT). `to` must have room.
#[inline(always)]
unsafe fn write_plain(to: *mut u8, xid: Xid, credits: u32, message: &[u8]) {
    crate::sys::copy_short(to.add(Header::MIN_LEN), message.as_ptr(), message.len());
    to.cast::<[[u8; 4]; 7]>().write(Header::plain(xid, credits));
}

/// What a link of a [group](verbs::Group) is known by, when it has news.
pub type Owner = Arc<dyn Any + Send + Sync>;

/// The memory side of a link. Encoders use it without holding the link.
pub trait Memory: Any + Send + Sync {
    /// `len` bytes that the link can transfer, and on the connecting side expose.
    fn stage(&self, len: usize) -> io::Result<Span>;

    /// `len` bytes that the link is only to write from, which it may do in pieces.
    fn stage_unexposed(&self, len: usize) -> io::Result<Span> {
        self.stage(len)
    }

    /// `len` bytes that the link is to read into. If they cannot be locked, this fails unless
    /// the Read may go `in_pieces`.
    fn stage_sink(&self, len: usize, _in_pieces: bool) -> io::Result<Span> {
        self.stage(len)
    }

    /// Readies a span of the pool for transfer in place; false if it has to be staged instead.
    fn admit(&self, span: &Span) -> bool;

    /// Readies the program's memory for the device to write into; false if it has to be copied to.
    fn admit_sink(&self, _span: &Span) -> bool {
        false
    }

    /// The most to stage at once.
    fn largest_chunk(&self) -> usize;

    /// A longer message is quicker on a socket, which needs no buffer of its size.
    fn longest_message(&self, _largest_chunk: usize) -> usize {
        usize::MAX
    }

    /// Whether its link encrypts, and so copies, all that it is given.
    fn is_sealed(&self) -> bool {
        false
    }

    /// Whether the peer's memory is mapped here.
    fn is_mapped(&self) -> bool {
        false
    }

    /// The peer's memory itself, on such a fabric.
    fn map(&self, _segment: Segment) -> Option<Span> {
        None
    }

    /// The same, for a call's bytes. If the memory budget has no room for their pages, those are mapped
    /// only for as long as the span lives.
    fn map_to_read(&self, segment: Segment) -> Option<Span> {
        self.map(segment)
    }

    /// Must come before mapped memory is written. False if the memory budget has no room for its pages.
    fn touch(&self, _span: &Span, _term: Term) -> bool {
        true
    }

    /// Whether it would have room for a reply of `len` bytes, at `place` if that is long enough.
    fn may_write(&self, _place: Option<&Span>, _len: usize) -> bool {
        true
    }

    /// Puts an item into staged or mapped memory, which is then to be exposed or written whole.
    /// The fabric may leave itself a [tag](Span::tag) for that moment.
    fn fill(&self, span: &mut Span, content: &mut dyn Content) {
        content.write_all_to(span);
    }
}

/// What a thread sleeps on, without its link's lock.
pub trait Sleeper {
    /// It may return early.
    fn sleep(&self, until: crate::sys::Time);
}

/// One end of a reliable connection. No method waits for the peer, and none fails because a queue
/// is full. After an error the link is dead, and every later `receive` fails once what had arrived
/// has been returned.
///
/// Dropping a link ends it and revokes its leases. In a forked child, dropping only closes the
/// child's descriptors; nothing else may be called there.
pub trait Link: Send {
    fn transport(&self) -> Transport;

    fn memory(&self) -> Arc<dyn Memory>;

    /// Posts receives until there are `wanted`, or no more can be had. Returns how many there are.
    fn ensure_receives(&mut self, wanted: usize) -> usize;

    /// No link on its fabric has more.
    fn most_receives(&self) -> usize {
        MAX_RECEIVES
    }

    /// Returns the next Send from the peer, whose receive has been posted again, and notes finished
    /// operations. Makes no system call and, in a steady stream, no allocation.
    fn receive(&mut self) -> io::Result<Option<Message>>;

    /// The same, until there is something or the `burst` is over.
    fn receive_within(&mut self, mut burst: Burst) -> io::Result<Option<Message>> {
        loop {
            match self.receive() {
                Ok(None) if burst.pause() => {}
                received => return received,
            }
        }
    }

    /// Sends a copy of `pieces`, [`INLINE_SIZE`] bytes at most. Earlier exposures and writes are
    /// posted with it, at once. Unless `prompt`, [`finished`](Self::finished) may reach it only
    /// some sends later, and while messages wait to be received it may wait for their answers,
    /// for two milliseconds at most.
    fn send(&mut self, pieces: &[&[u8]], prompt: bool) -> io::Result<Serial>;

    /// The same for a message behind a [plain](Header::plain) header, as most are. One that has arrived
    /// already may be given [`Serial::FINISHED`].
    fn send_plain(
        &mut self,
        xid: Xid,
        credits: u32,
        message: &[u8],
        prompt: bool,
    ) -> io::Result<Serial> {
        self.send(&[Header::plain(xid, credits).as_flattened(), message], prompt)
    }

    /// Has the next `send` end the peer's lease of `handle`, if the peer allows that.
    fn invalidate_remotely(&mut self, _handle: u32) {}

    /// Queues an RDMA Write of staged or admitted memory, to be posted with the next `send`.
    fn write(&mut self, from: Span, to: Segment) -> io::Result<()>;

    /// Posts RDMA Reads into staged memory. Returns the serial of the last, which is prompt.
    fn read(&mut self, transfers: &[(Span, Segment)]) -> io::Result<Serial>;

    /// The last operation known to have succeeded, as of the last `receive`. The link holds the
    /// spans of later ones.
    fn finished(&self) -> Serial;

    /// The last Send that the peer is known to have. On a sealed link, a completion is no proof of that.
    fn acknowledged(&self) -> Serial {
        self.finished()
    }

    /// How much longer it makes each Send.
    fn overhead(&self) -> usize {
        0
    }

    /// Lets the peer reach staged or admitted memory, from the next `send` on.
    fn expose(&mut self, span: Span, access: Access) -> io::Result<Lease>;

    /// Ends the leases. When this returns, a device no longer lets the peer reach their memory,
    /// unless that is [shared](Span::is_shared).
    fn revoke(&mut self, leases: Vec<Lease>);

    /// Descriptors that become readable when an armed link has news; -1 for none.
    fn descriptors(&self) -> [RawFd; 3];

    /// Asks for a wake-up at the next Send, prompt completion or failure. Call `receive` again
    /// before sleeping, for what came just before.
    fn arm(&mut self) -> io::Result<()>;

    /// The same for a thread that waits for nothing else, if there is a cheaper way than descriptors. It may
    /// miss a failure, so the sleep must be brief.
    fn arm_briefly(&mut self) -> Option<Arc<dyn Sleeper>> {
        None
    }

    /// Whether a server may wait for edges of its descriptors, and acknowledge only their hang-up.
    fn has_edges(&self) -> bool {
        false
    }

    /// Withdraws an [`arm`](Self::arm) where that is free, to spare the peer a needless wake-up.
    fn disarm(&mut self) {}

    /// Consumes what made the descriptors readable. If that is the end of the link, `receive` says so.
    /// True if a descriptor has become another file, which an epoll set must be given anew.
    fn acknowledge(&mut self) -> bool;

    /// Has its group report its news under this name.
    fn set_owner(&mut self, _owner: Owner) {}

    /// Whether some work will be posted only by later polls.
    fn is_backlogged(&self) -> bool {
        false
    }

    /// Whether a transfer waits for memory. Nothing will announce that there is some, so poll again.
    fn is_short_of_memory(&self) -> bool {
        false
    }

    /// Whether only [probes](Self::probe) find a dead path in good time.
    fn needs_probes(&self) -> bool {
        false
    }

    /// For a timer. Tests a peer that has been silent since the last call, and ends the link if
    /// `patience` more calls find no answer.
    fn probe(&mut self, _patience: u32) {}

    /// If the peer has gone or dropped the link, how many of the last Sends it is known not to have
    /// read. Must come before `abort`.
    fn sends_unread(&self) -> usize {
        0
    }

    /// False if the peer is known to have read every Send.
    fn may_have_unread_sends(&self) -> bool {
        true
    }

    /// Ends the link and wakes whoever sleeps on it, here and at the peer. When this returns, the
    /// device touches none of its memory.
    fn abort(&mut self);

    /// Adds to `message` what the peer has put in `span`, a chunk of the Send last received.
    fn take_chunk(&mut self, span: Span, message: &mut Message) {
        message.push(Part::Staged(span));
    }

    /// Says whether the program will use large items where they arrive, or wants its own copy.
    fn use_in_place(&mut self, _in_place: bool) {}

    /// Says where the program wants the large item that is to arrive in `chunk`, which is exposed. A
    /// fabric that copies it may use that, until it is told `None` or the chunk is revoked.
    fn set_destination(&mut self, _chunk: Segment, _destination: Option<Span>) {}

    /// For a server's timer. Gives back memory that has not been used since the last call, which is true.
    fn trim(&mut self) -> bool {
        false
    }

    /// Whether the last `receive` made progress on a long message, so that more polling will pay.
    fn is_receiving(&self) -> bool {
        false
    }
}

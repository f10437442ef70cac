//! Giving a caller a long reply from the stream while that arrives, so that only a little of it is in memory.

use super::Transports;
use crate::abi::RPC_CANTRECV;
use crate::abi::error::RpcError;
use crate::message::{More, Tail, TailBuffer};
use crate::proto::client::{Call, Expect};
use crate::runtime::client::connection::Connection;
use crate::sys::Time;
use crate::wire::rpc::{REPLY, Xid};
use std::io;
use std::mem::MaybeUninit;
use std::sync::Weak;

/// It fails with `TimedOut` if the call's time is up. Any other error is the connection's.
struct ReplyTail {
    connection: Weak<Connection>,
    generation: u64,
    buffer: TailBuffer,
    call: Call,
    /// How many bytes of the reply have been handed over.
    len: usize,
}

impl Transports {
    /// Ends a call with what has come of its reply, if the record is one. The rest of a reply that nobody
    /// waits for is skipped.
    #[cold]
    pub(super) fn take_start_of_reply(&mut self) {
        let Self { session, link, stream: Some(stream), .. } = self else { return };
        let (Some(xid), Some(REPLY)) = (stream.inbox.word(0), stream.inbox.word(4)) else { return };
        let slots = &session.calls.slots;
        let call = slots.find(Xid(xid)).map(|slot| slots[slot].call);
        // Nobody may come for the one soon, and the other is made again if its reply breaks off.
        if call.is_some_and(|call| call.asynchronous || call.idempotent) {
            return;
        }
        let (mut start, buffer) = stream.inbox.take_start();
        if let Some(call) = call {
            let (connection, generation) = (stream.connection.clone(), self.generation);
            let len = start.len();
            start.set_tail(Box::new(ReplyTail { connection, generation, buffer, call, len }));
        }
        session.take_record(link, start);
    }

    /// Reads more of a tail, and returns how many bytes have gone straight to `to`.
    fn read_tail(&mut self, to: &mut [MaybeUninit<u8>]) -> usize {
        let Some(stream) = &mut self.stream else { return 0 };
        match stream.inbox.read_tail(stream.outbox.fd(), to) {
            Some(Ok(len)) => return len,
            Some(Err(error)) => {
                self.session.fail(&mut self.link, RpcError::io(RPC_CANTRECV, &error))
            }
            None => _ = self.read_stream(),
        }
        self.perform();
        0
    }
}

impl ReplyTail {
    fn is_lost(&self, source: &Transports) -> bool {
        source.generation != self.generation
            || source.session.has_failed()
            || source.session.is_disconnected()
    }

    /// As with libtirpc, an ordinary timeout starts again whenever bytes have come.
    fn deadline(&self, now: Time) -> Time {
        match self.call.expect {
            Expect::Reply(timeout) => now + timeout,
            Expect::ReplyBy(deadline) => deadline,
            Expect::Nothing | Expect::Batched => now,
        }
    }
}

impl Tail for ReplyTail {
    fn next(&mut self, to: &mut [MaybeUninit<u8>]) -> io::Result<More> {
        let connection = self.connection.upgrade().ok_or(io::ErrorKind::ConnectionReset)?;
        let mut shared = connection.waiters.lock_now();
        let began = shared.source.session.calls.now;
        if matches!(self.call.expect, Expect::ReplyBy(deadline) if deadline <= began) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        if !self.buffer.is_ready() && !self.is_lost(&shared.source) && !shared.has_leader() {
            let len = shared.source.read_tail(to);
            if len > 0 {
                self.len += len;
                shared.source.session.calls.note_progress();
                return Ok(More::Filled(len));
            }
        }
        connection.waiters.wait_until(&mut shared, |source| {
            let is_coming = !self.buffer.is_ready() && !self.is_lost(source);
            is_coming.then(|| self.deadline(began.max(source.session.last_read)))
        })?;
        let more = self.buffer.take().ok_or(match self.is_lost(&shared.source) {
            true => io::ErrorKind::ConnectionReset,
            false => io::ErrorKind::TimedOut,
        })?;
        match &more {
            More::Parts(parts) => self.len += parts.len(),
            _ => shared.source.session.note_reply_len(&self.call, self.len),
        }
        Ok(more)
    }
}

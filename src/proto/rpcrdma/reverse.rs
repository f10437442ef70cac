//! Calls from the server to the client on the same link (RFC 8167). They have credits of their own,
//! and no chunks.
//!
//! A failed Send is not reported here, since the link's next poll does that.

use super::{Terms, encoded, send_plain};
use crate::fabric::Link;
use crate::message::Message;
use crate::queue::Queue;
use crate::wire::control::CallNumber;
use crate::wire::rpc::{CALL, REPLY, Xid};
use crate::wire::rpcrdma::{ERR_CHUNK, Header, Kind};
use crate::wire::{Malformed, Reader};
use std::io;

/// What a client grants, and a server asks for.
pub const REVERSE_CREDITS: usize = 4;

/// A Send's header, its length, and the direction of the RPC message that follows it.
fn read(send: &Message) -> Option<(Header, usize, Option<u32>)> {
    let reader = &mut Reader::new(send.head());
    let header = Header::read(reader).ok()?;
    let len = send.len() - reader.rest().len();
    let direction = send.word(len + 4).filter(|_| header.kind == Kind::Msg);
    Some((header, len, direction))
}

pub enum Answer {
    Reply(Message),
    /// Any reply will come over TCP.
    Taken,
    Refused,
}

/// The server's end.
pub struct ReverseRequester {
    /// Those that have been posted for answers.
    pub receives: usize,
    granted: usize,
    next_number: CallNumber,
    /// The unanswered calls below this have been sent on the stream too.
    duplicated: CallNumber,
    pub unanswered: Queue<(CallNumber, Xid, Message)>,
    pub answers: Vec<(Xid, Answer)>,
}

impl ReverseRequester {
    pub fn new(receives: usize, terms: &Terms) -> Self {
        let (next_number, duplicated, unanswered, answers) = Default::default();
        let granted = if terms.extended { REVERSE_CREDITS } else { 1 };
        Self { receives, granted, next_number, duplicated, unanswered, answers }
    }

    pub fn has_credit(&self) -> bool {
        self.unanswered.len() < self.granted.min(self.receives)
    }

    /// There must be a credit, and the call must fit in a Send.
    pub fn call(&mut self, link: &mut dyn Link, xid: Xid, message: Message) {
        let header = Header::plain(xid, self.receives as u32);
        let _ = link.send(&[header.as_flattened(), &message.to_vec()], true);
        self.unanswered.push_back((self.next_number, xid, message));
        self.next_number.0 += 1;
    }

    /// Copies of the calls that the client may have yet to get, and that have not been copied before.
    pub fn duplicate(&mut self) -> io::Result<Vec<(CallNumber, Xid, Message)>> {
        let new = self.unanswered.iter().filter(|(number, ..)| *number >= self.duplicated);
        let copies = new.map(|(number, xid, call)| Ok((*number, *xid, call.private_copy()?)));
        copies.collect::<io::Result<_>>().inspect(|_| self.duplicated = self.next_number)
    }

    /// Gives the Send back if it is of the forward direction.
    #[inline(never)]
    pub fn take(&mut self, mut send: Message) -> Option<Message> {
        let Some((header, len, direction)) = read(&send) else { return Some(send) };
        let answer = match header.kind {
            _ if direction == Some(REPLY) => {
                self.granted = (header.credits as usize).max(1);
                send.skip(len);
                Answer::Reply(send)
            }
            Kind::ReverseTaken => Answer::Taken,
            Kind::Error(_) => Answer::Refused,
            _ => return Some(send),
        };
        self.unanswered.take_first(|(_, xid, _)| *xid == header.xid)?;
        self.answers.push((header.xid, answer));
        None
    }
}

/// The client's end.
#[derive(Default)]
pub struct ReverseResponder {
    pub arrived: Vec<Message>,
    /// How many calls have come by the link, and how many by either way.
    received: CallNumber,
    accepted: CallNumber,
    open: Queue<(CallNumber, Xid)>,
    /// The latest, which are all that the server can lack if the link fails.
    replies: Queue<(CallNumber, Message)>,
}

impl ReverseResponder {
    /// Gives the Send back if it is of the forward direction.
    #[inline(never)]
    pub fn take(
        &mut self,
        link: &mut dyn Link,
        mut send: Message,
    ) -> Result<Option<Message>, Malformed> {
        let Some((header, len, Some(CALL))) = read(&send) else { return Ok(Some(send)) };
        if self.open.len() >= REVERSE_CREDITS {
            return Err(Malformed("the server has sent more calls than it has credits"));
        }
        if len > Header::MIN_LEN {
            Self::tell(link, header.xid, Kind::Error(ERR_CHUNK));
            return Ok(None);
        }
        let number = self.received;
        self.received.0 += 1;
        if self.accept(number) {
            send.skip(len);
            self.open.push_back((number, header.xid));
            self.arrived.push(send);
        } else {
            Self::tell(link, header.xid, Kind::ReverseTaken);
        }
        Ok(None)
    }

    fn tell(link: &mut dyn Link, xid: Xid, kind: Kind) {
        let header = encoded(&Header::new(xid, REVERSE_CREDITS as u32, kind));
        let _ = link.send(&[header.bytes()], true);
    }

    /// Answers a call, or with no `reply`, returns its credit if the peer has a way to be told. Gives
    /// back a reply that the link does not carry.
    pub fn answer(
        &mut self,
        link: &mut dyn Link,
        terms: &Terms,
        xid: Xid,
        reply: Option<Message>,
    ) -> Option<Message> {
        let closes = reply.is_some() || terms.extended;
        let Some((number, _)) = self.open.take_first(|(_, open)| closes && *open == xid) else {
            return reply;
        };
        let start = (xid, REVERSE_CREDITS as u32);
        if reply.as_ref().and_then(|reply| send_plain(link, terms, start, reply, true)).is_none() {
            let kind = if terms.extended { Kind::ReverseTaken } else { Kind::Error(ERR_CHUNK) };
            Self::tell(link, xid, kind);
            return reply;
        }
        if self.replies.len() == REVERSE_CREDITS {
            self.replies.pop_front();
        }
        if let Some(kept) = reply.map(|reply| (number, reply.compacted())) {
            self.replies.push_back(kept);
        }
        None
    }

    /// False if the call has come before, by either way.
    pub fn accept(&mut self, number: CallNumber) -> bool {
        let is_new = number >= self.accepted;
        if is_new {
            self.accepted = CallNumber(number.0.saturating_add(1));
        }
        is_new
    }

    pub fn take_reply(&mut self, number: CallNumber) -> Option<Message> {
        self.replies.take_first(|(kept, _)| *kept == number).map(|(_, reply)| reply)
    }
}

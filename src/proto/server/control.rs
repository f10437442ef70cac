//! The control program: making a connection's link, and ending it without losing a call.

use super::{Action, Life, ServerSession};
use crate::fabric::Link;
use crate::message::Message;
use crate::proto::rpcrdma::{Responder, Terms};
use crate::proto::{LinkSlot, Pace, Record};
use crate::wire::Malformed;
use crate::wire::control::{self, CallNumber, ControlCall, LinkId, Notice};
use crate::wire::mark::Mark;
use crate::wire::rpc::{self, Xid};
use std::io;

/// How many ended links a connection remembers. Each process that shares its socket may have had one.
const REMEMBERED: usize = 64;
/// The stream is read past its backlog for a callback's reply, so control calls need a limit of their own.
const MOST_UNREAD_ANSWERS: usize = 4096;

impl ServerSession {
    /// Queues a call from the stream, or acts on it if it is for us.
    pub fn take_record(&mut self, link: &mut LinkSlot, mut record: Message) {
        if self.life == Life::Dead {
            return;
        }
        if self.callbacks.is_some() && record.word(4) == Some(rpc::REPLY) {
            return self.take_callback_reply(link, record);
        }
        let request = ControlCall::read(record.head());
        // These go beside a link, and may be read after the client has closed that.
        use ControlCall::{Callbacks, Credits, KeepAlive};
        if !matches!(request, Some((_, KeepAlive | Callbacks(_) | Credits(_), _))) {
            self.stranded.clear();
        }
        if self.is_backlogged && request.as_ref().is_some_and(|(_, it, _)| it.may_be_answered()) {
            self.unread_answers += 1;
            if self.unread_answers > MOST_UNREAD_ANSWERS {
                let error = Malformed("it makes control calls, and reads no answers");
                return self.fail(link, &error.into());
            }
        }
        match request {
            None => self.look_for_mark(record.xid().unwrap_or_default()),
            Some((_, ControlCall::KeepAlive | ControlCall::Duplicate { .. }, _)) => return,
            Some((xid, ControlCall::Upgrade(question), _)) => {
                self.note_told();
                self.unconfirmed.clear();
                self.links_offered = self.links_offered.wrapping_add(1);
                let link = self.latest_link();
                return self.actions.push_back(Action::Offer { xid, link, question });
            }
            Some((xid, ControlCall::OtherVersion(version), _)) => {
                self.actions.push_back(Action::OtherVersion(version));
                return self.send(Record::control(control::version_mismatch(xid)));
            }
            Some((xid, ControlCall::Fence, _)) => {
                return self.send(Record::control(rpc::accepted(xid, 0)));
            }
            Some((_, ControlCall::Credits(wanted), _)) => {
                let both = self.responder.as_mut().zip(link.as_deref_mut());
                if let Some(((responder, _), link)) = both {
                    _ = responder.grant(link, wanted);
                }
                return self.tell_of_credits();
            }
            Some((_, ControlCall::Overlap, _)) => return self.overlaps = true,
            Some((_, ControlCall::Callbacks(id), _)) => return self.callback_link = Some(id),
            Some((xid, ControlCall::Resend { link: id, number, is_unread }, prefix_len)) => {
                // An unknown link is one of the program that this process ran before an `exec`.
                let first_unaccepted = match self.first_unaccepted(link, id) {
                    Some(known) => known,
                    None if is_unread || record.len() == prefix_len => number,
                    None if record.word(prefix_len + 4) != Some(rpc::CALL) => {
                        return self
                            .fail(link, &Malformed("what it sends again is no call").into());
                    }
                    None => return self.send(Record::control(Notice::Lost(xid).write())),
                };
                self.stranded.clear();
                self.send_unconfirmed(Some(id));
                self.on_demand.note_resent(id, number, &mut record, prefix_len);
                if record.len() <= prefix_len || number < first_unaccepted {
                    return;
                }
                record.skip(prefix_len);
                if ControlCall::is_overlap(record.head()) {
                    return self.overlaps = true;
                }
            }
        }
        self.keep_streamed(record);
    }

    #[inline]
    fn look_for_mark(&mut self, xid: Xid) {
        if let Some(mark) = self.marks.examine(xid) {
            self.overlaps |= mark == Mark::Overlaps;
            self.tell_of_workers();
        }
    }

    /// The client is rdmarpc, and has been told in some other way whether calls may overlap.
    pub fn note_told(&mut self) {
        self.told = Some(self.takes_overlap());
    }

    pub fn send(&mut self, record: Record) {
        if self.backlog.is_some() && self.life != Life::Dead {
            self.actions.push_back(Action::Send(record));
        }
    }

    /// That calls must take turns changes nothing yet, and can share a packet with the reply.
    #[cold]
    pub(super) fn tell_of_workers(&mut self) {
        let overlap = self.takes_overlap();
        (self.told, self.holds_notice) = (Some(overlap), !overlap);
        let pace = if overlap { Pace::Now } else { Pace::Held };
        self.send(Record { pace, ..Record::control(Notice::Workers(overlap).write()) });
    }

    fn tell_of_credits(&mut self) {
        if let Some(count) = self.responder.as_mut().map(|(responder, _)| responder.announce()) {
            self.send(Record::control(Notice::Credits(count).write()));
        }
    }

    /// Whether a call may keep its credit until the program answers it. The client must have
    /// another, since the answer may depend on a later call. Else it is to be [deferred](Self::defer).
    pub fn may_keep_open(&mut self, link: &mut LinkSlot, ticket: &super::Ticket) -> bool {
        let has_stream = self.backlog.is_some();
        let Some((responder, link)) = self.responder_of(link, ticket.link()) else { return false };
        if !has_stream || responder.has_announced_spare() {
            return true;
        }
        let granted = responder.grant_spare(link);
        if granted {
            self.tell_of_credits();
        }
        granted
    }

    /// The client has taken up the offer of the link `id`. It replaces any other, unless the
    /// connection is ending or the client has already given it up, which is false.
    pub fn attach(
        &mut self,
        link: &mut LinkSlot,
        made: Box<dyn Link>,
        id: LinkId,
        terms: Terms,
    ) -> bool {
        if self.life != Life::Open || self.ended(id).is_some() {
            return false;
        }
        self.end_link(link, None);
        let terms = Terms { max_message: self.max_call, ..terms };
        self.responder = Some((Responder::new(&mut **link.insert(made), terms), id));
        self.update_blocked();
        true
    }

    /// The link `id` could not be made. The client may think that it was, and send its calls again.
    pub fn attach_failed(&mut self, id: LinkId) {
        self.remember(id, CallNumber(0));
    }

    fn remember(&mut self, id: LinkId, first_unaccepted: CallNumber) {
        if self.ended_links.len() >= REMEMBERED {
            self.ended_links.pop_front();
        }
        self.ended_links.push_back((id, first_unaccepted));
    }

    /// Ends the link `id` if it lives, so that the answer cannot change.
    fn first_unaccepted(&mut self, link: &mut LinkSlot, id: LinkId) -> Option<CallNumber> {
        if self.responder.as_ref().is_some_and(|(_, live)| *live == id) {
            self.end_link(link, Some(&io::Error::other("the client has given it up")));
        }
        // Another thread may have accepted the latest link, and not yet attached it.
        if self.links_offered > 0 && id == self.latest_link() && self.ended(id).is_none() {
            self.attach_failed(id);
        }
        self.ended(id)
    }

    fn latest_link(&self) -> LinkId {
        LinkId(self.link_base.wrapping_add(self.links_offered))
    }

    fn ended(&self, id: LinkId) -> Option<CallNumber> {
        self.ended_links.iter().find(|(ended, _)| *ended == id).map(|(_, number)| *number)
    }

    /// Those of one link, or of all.
    pub(super) fn send_unconfirmed(&mut self, link: Option<LinkId>) {
        let of_link = |(its, _): &mut (LinkId, Message)| link.is_none_or(|link| link == *its);
        for (_, reply) in self.unconfirmed.extract_if(.., of_link).collect::<Vec<_>>() {
            self.send(Record::of(reply));
        }
    }

    /// The replies that the client may lack are left to the stream, where the rest will go too.
    /// With no stream, the connection ends.
    #[cold]
    pub fn end_link(&mut self, link: &mut LinkSlot, cause: Option<&io::Error>) {
        if let Some(error) = cause.filter(|_| self.backlog.is_none() && self.responder.is_some()) {
            return self.fail(link, error);
        }
        let Some(((mut responder, id), mut link)) = self.responder.take().zip(link.take()) else {
            return;
        };
        self.stranded = responder.take_stranded(&mut *link);
        let reverse = responder.reverse.take();
        let (accepted, replies) = responder.close(&mut *link);
        self.remember(id, accepted);
        self.unconfirmed.extend(replies.into_iter().map(|reply| (id, reply)));
        let by_client = cause.is_some_and(|error| error.kind() == io::ErrorKind::ConnectionReset);
        // They may wait for long, so not in the program's memory or the pool's.
        let copy = |(_, reply): &mut (LinkId, Message)| {
            *reply = reply.private_copy()?;
            reply.charge_in_full();
            io::Result::Ok(())
        };
        if !by_client || self.unconfirmed.iter_mut().try_for_each(copy).is_err() {
            self.send_unconfirmed(Some(id));
        }
        // A client that leaves ends its link first, and needs neither word nor a line in the log.
        let cause = cause.filter(|_| !by_client);
        if cause.is_some() {
            self.send(Record::control(Notice::LinkEnded(id).write()));
        }
        self.actions.push_back(Action::Close(link, cause.map(ToString::to_string)));
        if let Some(reverse) = reverse {
            self.resend_callbacks(id, *reverse);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_client_that_reads_no_answers_is_dropped_for_its_control_calls() {
        let fences = |session: &mut ServerSession, count| {
            for _ in 0..count {
                let fence = ControlCall::Fence.write(control::FENCE_XID);
                session.take_record(&mut None, Message::copy_of(fence.bytes()).unwrap());
            }
            session.is_open()
        };
        let session = &mut ServerSession::new(1000);
        for _ in 0..2 {
            session.stream_written(0);
            assert!(fences(session, 2 * MOST_UNREAD_ANSWERS));
            session.stream_written(usize::MAX);
            assert!(fences(session, MOST_UNREAD_ANSWERS));
        }
        assert!(!fences(session, 1));
    }
}

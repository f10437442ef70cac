//! Giving up: a call, the link, or the whole connection.

use super::replies::file;
use super::{Action, ClientSession, Fence, Location, SlotIndex, Way};
use crate::abi::RPC_CANTRECV;
use crate::abi::error::RpcError;
use crate::message::Message;
use crate::proto::{LinkSlot, Pace, Record};
use crate::wire::control::{CallNumber, ControlCall, LinkId, Notice};
use crate::wire::rpc::{CALL, Xid};
use rustc_hash::FxHashSet;
use std::time::Duration;

/// A call that has timed out keeps its memory until the server answers. Beyond this many bytes of
/// such calls, the link is ended to free them.
const MAX_ABANDONED: usize = 64 << 20;

/// Long enough for a server to read a disk. The other calls would lose their link for as long.
pub const CANCEL_PATIENCE: Duration = Duration::from_millis(500);

/// A call that a failed link leaves behind.
pub struct Unfinished {
    link: LinkId,
    number: CallNumber,
    xid: Xid,
    message: Message,
    one_way: bool,
    has_timed_out: bool,
    is_unread: bool,
}

impl Unfinished {
    /// With its number, so that the server can leave it out if it has accepted it.
    #[cold]
    pub fn into_record(self) -> Record {
        let Self { link, number, is_unread, .. } = self;
        let prefix = ControlCall::Resend { link, number, is_unread }.write(self.xid);
        Record { prefix, ..Record::of(self.message) }
    }
}

pub(super) fn may_have_run() -> RpcError {
    RpcError::with(RPC_CANTRECV, libc::ECONNRESET)
        .because("the connection ended, and the call may have run")
}

impl ClientSession {
    /// A call has timed out. If its caller is patient and the link cannot be left with it, it takes the stream,
    /// after those before it. Tells whether it is still queued; `None` if it is not for the stream to write.
    #[cold]
    pub fn move_overdue(&mut self, link: &mut LinkSlot, xid: Xid) -> Option<bool> {
        let (index, slots) = (self.calls.slots.find(xid)?, &self.calls.slots);
        if self.backlog.is_none() || self.is_disconnected() || !slots[index].call.is_patient() {
            return None;
        }
        if self.queue.holds(slots, index) {
            return None;
        }
        let must_move = match (slots[index].location()?, &self.requester) {
            (Location::Queued, _) => self.way() == Way::Link,
            (Location::OnLink, Some((requester, _))) => {
                slots[index].is_partly_sent()
                    || slots[index].is_lent()
                    || requester.abandoned_bytes(slots, index) > MAX_ABANDONED
            }
            _ => false,
        };
        if must_move {
            self.fail_over(link, "a call timed out that could not be left on the link");
        }
        match self.calls.location(xid)? {
            Location::Queued => Some(true),
            Location::OnSocket => Some(false),
            Location::OnLink | Location::Taken => None,
        }
    }

    /// Whether giving the call up now would end the link, as the only way to take the program's memory
    /// back. A cancel waits up to [`CANCEL_PATIENCE`] for that to pass.
    pub fn holds_programs_memory(&self, xid: Xid) -> bool {
        let slot = self.calls.slots.find(xid).map(|index| &self.calls.slots[index]);
        slot.is_some_and(|slot| slot.location() == Some(Location::OnLink) && slot.is_lent())
    }

    pub fn is_whole_on_link(&self, xid: Xid) -> bool {
        let slot = self.calls.slots.find(xid).map(|index| &self.calls.slots[index]);
        slot.is_some_and(|slot| slot.location() == Some(Location::OnLink) && !slot.is_partly_sent())
    }

    /// The caller has left without an outcome. If it was patient, the call counts as sent.
    #[cold]
    pub(super) fn abandon(&mut self, link: &mut LinkSlot, index: SlotIndex, location: Location) {
        self.queue.remove(&mut self.calls.slots, index);
        self.calls.slots.release(index);
        match location {
            Location::Queued => return,
            Location::Taken => {}
            // The fence that is raised is behind it.
            Location::OnSocket if self.fence == Fence::Raised => {}
            // The server has it. Later calls on the stream would overtake those on the link.
            Location::OnSocket
                if self.fence == Fence::Clear && self.overlap.server_is_rdmarpc() => {}
            Location::OnSocket => self.fence = Fence::Needed,
            Location::OnLink => {
                if let (Some((requester, _)), Some(open)) =
                    (&mut self.requester, link.as_deref_mut())
                {
                    let slots = &mut self.calls.slots;
                    let holds_too_much = requester.abandoned_bytes(slots, index) > MAX_ABANDONED;
                    match requester.abandon(open, &mut slots[index]) {
                        Err(error) => self.fail_over(link, &error.to_string()),
                        Ok(()) if holds_too_much && self.backlog.is_some() => {
                            self.fail_over(link, "calls that timed out held too much memory")
                        }
                        Ok(()) => {}
                    }
                }
            }
        }
        self.overlap.note_timeout();
    }

    /// Ends the link, files what had arrived on it, and returns the calls that it leaves behind.
    fn end_link(&mut self, link: &mut LinkSlot) -> Option<(LinkId, Vec<Unfinished>)> {
        let ((mut requester, id), mut link) = self.requester.take().zip(link.take())?;
        let first_unread = requester.first_unread(&*link, &self.calls.slots);
        link.abort();
        // An answer that needs another Send fails here, but leaves its call with the requester.
        for _ in 0..requester.most_answers() {
            if let Ok(Some(send)) = link.receive() {
                let ended = requester.take(&mut *link, &mut self.calls.slots, send);
                file(&mut self.calls, ended.unwrap_or_default());
            }
        }
        let mut unfinished = Vec::new();
        while let Some((index, left)) = requester.take_oldest(&mut self.calls.slots) {
            let slot = &mut self.calls.slots[index];
            let (xid, one_way) = (slot.xid(), slot.call.is_one_way());
            let (message, has_timed_out) =
                (std::mem::take(&mut slot.message), !left.wanted && !one_way);
            if left.must_arrive {
                unfinished.push(Unfinished {
                    link: id,
                    number: left.number,
                    xid,
                    message,
                    one_way,
                    has_timed_out,
                    is_unread: left.number >= first_unread,
                });
            }
            // It is sent there, unless the connection ends.
            self.calls.relocate(index, Location::OnSocket);
            self.calls.slots.release(index);
        }
        if let Some(reverse) = requester.reverse {
            self.end_reverse(id, reverse);
        }
        self.actions.push_back(Action::Close(link));
        Some((id, unfinished))
    }

    /// Ends the link and sends its calls again on the stream. With no stream, every call fails.
    #[cold]
    pub fn fail_over(&mut self, link: &mut LinkSlot, why: &str) {
        if self.backlog.is_none() {
            return self.fail(link, RpcError::with(RPC_CANTRECV, libc::ECONNRESET).because(why));
        }
        let Some((id, unfinished)) = self.end_link(link) else { return };
        self.upgrade.link_failed(why, self.calls.now, &mut self.actions);
        if self.fence == Fence::Raised {
            self.fence = Fence::Unsure;
        }
        // The server may have executed itself anew.
        if self.overlap.is_announced() {
            self.write_overlap(Pace::Held);
        }
        for call in unfinished {
            // Its reply would be taken for that of the call which has its xid now.
            if call.has_timed_out && self.calls.contains(call.xid) {
                continue;
            }
            self.note_written(call.xid, call.one_way || call.has_timed_out, call.message.len());
            self.actions.push_back(Action::Resend(call.into()));
        }
        // A call that was cancelled may still be on the link, and must not run after later ones.
        let end = ControlCall::Resend { link: id, number: CallNumber(u64::MAX), is_unread: false };
        self.actions.push_back(Action::Send(Record::control(end.write(Notice::XID))));
        self.send_queued(link);
    }

    /// The program has made the stream another connection. The calls that have not left take that, and
    /// the others fail.
    #[cold]
    pub fn stream_replaced(&mut self, link: &mut LinkSlot) {
        self.fail_over(link, "the program has replaced the socket");
        // The link may also have ended just before, with its calls yet to be written.
        let mut unsent = Vec::new();
        for action in std::mem::take(&mut self.actions) {
            match action {
                Action::Send(Record { message, .. }) => unsent.push(message),
                Action::Resend(call) if call.is_unread => unsent.push(call.message),
                Action::Close(_) | Action::Notify(_) => self.actions.push_back(action),
                _ => {}
            }
        }
        unsent.retain(|it| it.word(4) == Some(CALL) && !ControlCall::is_overlap(it.head()));
        let kept: FxHashSet<_> = unsent.iter().filter_map(Message::xid).collect();
        for index in self.calls.in_order() {
            let slot = &self.calls.slots[index];
            if slot.location() != Some(Location::Queued) && !kept.contains(&slot.xid()) {
                self.calls.answer(index, Err(may_have_run().into()));
            }
        }
        self.forget_server(true);
        (self.failure, self.backlog) = (None, Some(0));
        self.actions.push_back(Action::Describe);
        for message in unsent {
            let xid = message.xid().unwrap_or_default();
            self.write(xid, !self.calls.contains(xid), Record::of(message));
        }
        self.send_queued(link);
    }

    /// For a new connection. See [`Overlap::renew`](super::Overlap::renew).
    pub(super) fn forget_server(&mut self, in_doubt: bool) {
        self.overlap.renew(in_doubt);
        self.awaits_link = None;
        (self.upgrade, self.fence, self.credits_owed) = (self.upgrade.anew(), Fence::Clear, None);
        if let Some(callbacks) = &mut self.callbacks {
            **callbacks = callbacks.anew();
        }
    }

    /// Ends the connection. Every call fails, now and later, unless there is to be another.
    #[cold]
    pub fn fail(&mut self, link: &mut LinkSlot, error: RpcError) {
        if self.is_disconnected() {
            return;
        }
        // A server that has gone closes both the link and the stream. That is no fail-over.
        self.actions.retain(|action| {
            matches!(action, Action::Close(_) | Action::CalledBack | Action::Notify(_))
        });
        // A server that replies and exits has still replied.
        self.end_link(link);
        if self.reconnection.is_some() {
            self.disconnect(error);
            return self.reconnect_if_due();
        }
        for index in self.queue.take_all(&mut self.calls.slots) {
            self.calls.slots.release(index);
        }
        self.calls.fail_all(self.failure.get_or_insert(error));
    }
}

//! Calls whose large arguments are read when the program decodes them: into memory of its choice, or
//! because the memory budget has no room for them.
//!
//! Such a call has been accepted, so if its link fails first, the copy that the client sends over the
//! stream is not run. The arguments are taken from it.

use super::{Leaving, ServerSession};
use crate::message::Message;
use crate::pool::Span;
use crate::proto::LinkSlot;
use crate::proto::rpcrdma::{Missing, Pull};
use crate::sys::sync::Mutex;
use crate::wire::control::{CallNumber, LinkId};
use std::sync::{Arc, Weak};

#[derive(Default)]
pub enum Resent {
    #[default]
    NotYet,
    Whole(Message),
    /// The client has given the call up.
    Never,
}

pub struct OnDemand {
    pub missing: Missing,
    link: LinkId,
    number: CallNumber,
    resent: Arc<Mutex<Resent>>,
}

impl OnDemand {
    /// What to poll the link for, if the call comes in pieces.
    pub fn next_piece(&self) -> Leaving {
        Leaving::Piece(self.link)
    }

    pub fn take_resent(&self) -> Resent {
        std::mem::take(&mut self.resent.lock())
    }
}

#[derive(Default)]
pub struct Calls(Vec<(LinkId, CallNumber, Weak<Mutex<Resent>>)>);

impl Calls {
    pub fn add(&mut self, link: LinkId, number: CallNumber, missing: Missing) -> Box<OnDemand> {
        let resent = Arc::default();
        self.0.retain(|(.., resent)| resent.strong_count() > 0);
        self.0.push((link, number, Arc::downgrade(&resent)));
        OnDemand { missing, link, number, resent }.into()
    }

    /// The client has sent `record`, which has a call of `link` from `start` on. They come in order. The
    /// record is taken if one of these is that call.
    pub fn note_resent(
        &mut self,
        link: LinkId,
        number: CallNumber,
        record: &mut Message,
        start: usize,
    ) {
        let has_call = record.len() > start;
        let is_reached = |its_number| its_number < number || its_number == number && has_call;
        let reached =
            self.0.extract_if(.., |(of, its_number, _)| *of == link && is_reached(*its_number));
        for (_, its_number, resent) in reached {
            let Some(resent) = resent.upgrade() else { continue };
            let call = (its_number == number).then(|| std::mem::take(record));
            *resent.lock() = call.map_or(Resent::Never, |mut call| {
                call.skip(start);
                Resent::Whole(call)
            });
        }
    }
}

impl ServerSession {
    /// Starts on a call's chunks. The link is to be polled as for a reply that is leaving.
    pub fn pull(
        &mut self,
        link: &mut LinkSlot,
        call: &OnDemand,
        destination: Vec<Span>,
    ) -> Option<(Pull, Leaving)> {
        let (responder, open) = self.responder_of(link, call.link)?;
        let Missing::Chunks(unread) = &call.missing else { return None };
        let pull = responder.pull(open, call.number, unread, destination)?;
        let pull = pull.map_err(|error| self.end_link(link, Some(&error))).ok()?;
        let leaving = Leaving::Borrowed(call.link, pull.serial);
        Some((pull, leaving))
    }

    pub fn has_link_of(&self, call: &OnDemand) -> bool {
        self.responder.as_ref().is_some_and(|(_, id)| *id == call.link)
    }
}

//! A call that stays in a slot after its handler has returned without a reply.

use super::{Slot, SlotRef, State};
use crate::budget::Charge;
use crate::capi::server::handle::Handle;
use crate::message::Decoder;
use crate::runtime::server::{Endpoint, Request};
use crate::stats::Meter;
use crate::sys::Process;
use std::sync::Arc;

/// An unanswered call on its way from one slot to another.
pub struct MovedCall {
    pub endpoint: Arc<Endpoint>,
    request: Request,
    arguments: Option<Decoder>,
    meter: Meter,
}

/// What an unanswered call's slot holds now.
#[derive(Clone, Copy, PartialEq)]
pub enum CallStatus {
    Answered,
    Replying,
    Unanswered {
        has_arguments: bool,
    },
    /// Its connection has gone.
    Orphaned,
}

impl Slot {
    /// Takes a call that stays until the program [releases](SlotRef::take_deferred) `handle`, whose
    /// slot this is.
    pub fn hold(
        &self,
        MovedCall { mut request, mut arguments, meter, .. }: MovedCall,
        handle: Handle,
    ) {
        let last = Some((request.xid(), Process::current()));
        let on_link = request.may_keep_open();
        // The client may reuse the arguments' memory once the call is off the link. Even before that,
        // it may be released while a forked child has yet to read them.
        let copy = if on_link { Decoder::unshare } else { Decoder::make_private };
        arguments
            .take_if(|it| it.is_finished() || it.receive_tail().and_then(|()| copy(it)).is_err());
        // The program has chosen to keep them, and its answer may depend on calls that need the room.
        if let Some(arguments) = &mut arguments {
            arguments.set_charge(Charge::NONE);
        }
        if !on_link {
            if let Some(arguments) = &mut arguments {
                arguments.compact();
            }
            request.defer();
        }
        let state = &mut *self.lock();
        (state.last, state.on_link, state.deferred) = (last, on_link, Some(handle.into()));
        (state.request, state.arguments, state.meter) = (Some(request), arguments, meter);
    }

    #[inline]
    pub fn status(&self) -> CallStatus {
        let mut state = self.state.lock();
        if state.steady.is_over() {
            return CallStatus::Answered;
        } else if state.steady.is_some() {
            state.enter_in_full();
        }
        match &state.endpoint {
            _ if self.is_replying() => CallStatus::Replying,
            _ if state.request.is_none() => CallStatus::Answered,
            Some(endpoint) if !endpoint.is_closed() => {
                CallStatus::Unanswered { has_arguments: state.arguments.is_some() }
            }
            _ => CallStatus::Orphaned,
        }
    }

    /// If the call is unanswered and no reply has begun, sees that none will. False otherwise.
    pub fn revoke(&self) -> bool {
        let mut state = self.lock();
        let revoked = !self.is_replying() && state.request.is_some();
        state.generation = state.generation.wrapping_add(revoked.into());
        revoked
    }

    /// If its call's connection has gone. It may have another's call by now.
    pub fn drop_orphaned_arguments(&self) {
        let state = &mut *self.lock();
        let is_orphaned = state.endpoint.as_ref().is_some_and(|it| it.is_closed());
        if is_orphaned && !state.in_handler && state.reader.is_none() && state.deferred.is_none() {
            state.arguments = None;
        }
    }

    /// The length of the call, while it has the arguments.
    pub fn arguments_len(&self) -> usize {
        self.lock().arguments.as_ref().map_or(0, |it| it.message().whole_len())
    }

    pub fn drop_arguments(&self) {
        self.lock().arguments = None;
    }
}

impl SlotRef {
    /// Takes the unanswered call away from the handler that this thread is in.
    pub fn take_call(self) -> Option<MovedCall> {
        let mut state =
            self.lock().filter(|it| self.slot.is_handled_here() && it.reader.is_none())?;
        let (endpoint, request) = (state.endpoint.clone()?, state.request.take()?);
        state.has_moved = true;
        Some(MovedCall {
            endpoint,
            request,
            arguments: state.arguments.take(),
            meter: std::mem::take(&mut state.meter),
        })
    }

    /// Gives up a call that the slot [holds](Slot::hold), unless it has been answered.
    pub fn take_deferred(self) -> Option<Handle> {
        let mut state = self.lock()?;
        let handle = state.deferred.take()?;
        let (arguments, request) = (state.arguments.take(), state.request.take());
        drop(state);
        drop((arguments, request));
        Some(*handle)
    }
}

impl State {
    /// The handler has returned without a reply.
    #[inline(never)]
    pub(super) fn keep_for_later(&mut self) {
        self.provide_for_late_reader();
        // The client may now reuse the memory that the arguments are in.
        self.arguments.take_if(|arguments| arguments.is_read() || !arguments.keep_within_budget());
        if let Some(arguments) = self.arguments.as_mut().filter(|_| !self.is_own) {
            arguments.compact();
        }
        self.defer_if_unused();
        self.was_deferred = true;
    }

    /// Lets the client reuse the memory of an unanswered call, unless that may still be read.
    pub(super) fn defer_if_unused(&mut self) {
        if !self.in_handler
            && self.reader.is_none()
            && self.deferred.is_none()
            && let Some(request) = &mut self.request
        {
            request.defer();
        }
    }
}

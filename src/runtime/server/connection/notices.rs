//! When the library's own records go to a client that is far ahead with its calls.
//!
//! Such a client may have closed its socket already. Whatever reaches that resets the connection, and
//! the calls that the socket still holds are lost. So these records wait for a reply, which would do
//! the same with libtirpc, or until the server has caught up.

use super::{Connection, State};
use crate::proto::Pace;
use crate::proto::server::Action;
use crate::runtime::server::Endpoint;
use crate::sys;
use crate::wire::rpc;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

/// Where so many calls have come at once, more may wait in the client: TCP starts with ten segments.
const FAR_AHEAD: usize = 4;
/// The server has caught up when little has come for this long.
const QUIET: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Notices {
    #[default]
    Prompt,
    /// A timer is set. Since then, much `was_read` at once, or not.
    Held { was_read: bool },
}

impl Notices {
    #[inline]
    pub fn note_read(&mut self) {
        if let Self::Held { was_read } = self {
            *was_read = true;
        }
    }
}

/// A client that has gone does not miss them, and the calls that it has sent must still run. Reading
/// finds the end of its stream.
pub(super) fn unless_gone(written: io::Result<()>) -> io::Result<()> {
    match written {
        Err(error)
            if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
        {
            Ok(())
        }
        written => written,
    }
}

impl Connection {
    /// Decides for a record that is about to be sent.
    pub(super) fn holds_notice(endpoint: &Arc<Endpoint>, state: &mut State) -> bool {
        let is_far_ahead = state.session.streamed() >= FAR_AHEAD
            || state.inbox.may_have_more && sys::stream::is_readable(endpoint.fd);
        if !is_far_ahead {
            return false;
        }
        if state.notices == Notices::Prompt {
            Self::hold_notices(endpoint, state);
        }
        state.notices != Notices::Prompt
    }

    /// Records have been read. The replies that they have sent again count as the library's own: as a
    /// rule, their client has had them by the link.
    #[cold]
    pub(super) fn hold_resent_replies(endpoint: &Arc<Endpoint>, state: &mut State) {
        if Self::holds_notice(endpoint, state) {
            for action in &mut state.session.actions {
                if let Action::Send(record) = action
                    && record.message.word(4) == Some(rpc::REPLY)
                {
                    record.pace = Pace::Held;
                }
            }
        }
    }

    fn hold_notices(endpoint: &Arc<Endpoint>, state: &mut State) {
        if endpoint.after(QUIET, Self::release_notices).is_ok() {
            state.notices = Notices::Held { was_read: false };
        }
    }

    fn release_notices(endpoint: &Arc<Endpoint>) {
        let this = Self::of(endpoint);
        let state = &mut *this.state.lock();
        let Notices::Held { was_read } = std::mem::take(&mut state.notices) else { return };
        if state.session.is_open() && (was_read || sys::stream::is_readable(endpoint.fd)) {
            Self::hold_notices(endpoint, state);
        }
        if state.notices == Notices::Prompt {
            this.flush(endpoint, state);
            this.perform(endpoint, state);
            this.notify_if_needed(endpoint, state);
        }
    }
}

//! Records on a byte stream (RFC 5531, section 11). Nothing here changes the descriptor's flags.

mod backlog;
mod inbox;
mod outbox;
mod record;

pub use backlog::Backlog;
pub use inbox::{Inbox, LONG_RECORD};
pub use outbox::Outbox;
pub use record::RecordWriter;

use crate::sys::{self, View};
use crate::tls::Session;
use std::io;
use std::os::fd::RawFd;

/// How long a reply that cannot be left to an event loop waits for a client that takes none of it.
pub const STALL: std::time::Duration = std::time::Duration::from_secs(35);

/// How many bytes were written. The others must be the next to be offered.
#[inline(always)]
fn write(fd: RawFd, tls: Option<&Session>, views: &[View]) -> io::Result<usize> {
    match tls {
        None => sys::stream::write(fd, views),
        Some(session) => session.write(fd, views),
    }
}

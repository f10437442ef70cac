//! Records on a byte stream (RFC 5531, section 11). Nothing here changes the descriptor's flags.

mod inbox;
mod outbox;

pub use inbox::Inbox;
pub use outbox::{Outbox, Pace, Record};

/// The bit of a fragment's header that ends the record. The rest is the fragment's length.
const LAST_FRAGMENT: u32 = 1 << 31;

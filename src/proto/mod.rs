//! The protocol of a connection, as state machines that take events and the time, and leave actions.
//!
//! Nothing here waits, reads a clock, touches a socket or calls the program, so the simulation runs
//! the code that ships. A session borrows its link for each event.
#![forbid(unsafe_code)]

pub mod client;
mod ends;
pub mod rpcrdma;
pub mod server;
#[cfg(test)]
mod simulation;
pub mod slots;

pub use ends::{Ends, check_named};

use crate::fabric::Link;
use crate::message::Message;
use crate::wire::Writer;

/// Where a connection keeps its link, if it has one.
pub type LinkSlot = Option<Box<dyn Link>>;

/// While the stream has this many bytes unwritten, no more calls are sent, or started.
const MAX_BACKLOG: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    Now,
    /// With a later record, such as the call that ends a batch.
    Held,
}

/// A record to be written to the stream: `prefix`, and then `message`.
pub struct Record {
    pub prefix: Writer,
    pub message: Message,
    pub pace: Pace,
}

impl Record {
    pub fn control(prefix: Writer) -> Self {
        Self { prefix, message: Message::default(), pace: Pace::Now }
    }

    pub fn of(message: Message) -> Self {
        Self { prefix: Writer::default(), message, pace: Pace::Now }
    }
}

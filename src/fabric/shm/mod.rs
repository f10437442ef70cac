//! The fabric between two processes of one host: a sealed `memfd` that the client makes, and a
//! local socket for wake-ups.
//!
//! The mapping holds a ring of Sends for each direction, and an arena that stands for the client's
//! registered memory. It belongs to one connection, so a peer can reach nothing else. The peer may
//! change any byte of it at any time: values are read once and checked, and Sends are copied out.

mod arena;
mod early_copy;
mod handshake;
mod layout;
mod link;
mod memory;
mod resident;
mod ring;
#[cfg(test)]
pub mod tests;
mod wake_up;

pub use early_copy::LENDS_ARGUMENTS;
pub use handshake::{ConnectRequest, Connector, Listener};
pub use layout::{CELLS as CREDITS, check_rings};

/// A longer message travels in pieces, or by the stream.
pub fn largest_chunk() -> usize {
    // A call and its reply are mapped in addition to the program's copies.
    (crate::sys::limits::address_space() / 16).clamp(64 << 10, 64 << 20) + crate::pool::SLACK
}

/// From there on each message needs fresh pages, and those of the stream are huge ones.
const LONGEST_MESSAGE: usize = 32 << 20;

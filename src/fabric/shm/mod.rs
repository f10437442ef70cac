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
mod ring;
#[cfg(test)]
pub mod tests;

pub use handshake::{ConnectRequest, Connector, Listener};
pub use layout::CELLS as CREDITS;

/// A longer message travels in pieces, or by the stream.
pub const LARGEST_CHUNK: usize = (64 << 20) + crate::pool::SLACK;

//! What C sees: structure layouts, XDR streams, and calls back into the program.

pub mod constants;
pub mod error;
mod layout;
pub mod xdr;

pub use constants::*;
pub use layout::*;

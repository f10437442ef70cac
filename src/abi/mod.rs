//! What C sees: structure layouts, XDR streams, and calls back into the program.

pub mod c_memory;
pub mod composite;
pub mod constants;
pub mod error;
pub mod growing;
mod layout;
pub mod memory;
mod nesting;
pub mod opaque;
pub mod record;
pub mod rpc_msg;
pub mod scalar;
pub mod sizing;
pub mod stdio;
pub mod xdr;

pub use constants::*;
pub use layout::security::*;
pub use layout::*;

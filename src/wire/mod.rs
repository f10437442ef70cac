//! Headers as they travel. Everything here works on plain bytes.
#![forbid(unsafe_code)]

pub mod control;
pub mod mark;
pub mod private_data;
pub mod rpc;
pub mod rpcrdma;
pub mod starttls;
pub mod upgrade;
mod words;

pub use words::{Malformed, Reader, Writer};

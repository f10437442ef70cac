//! How messages travel: over a byte stream, or over a fabric that the stream was upgraded to.

pub mod rpcrdma;
pub mod spin;
pub mod stream;
pub mod upgrade;

//! The runtime's channels as C sees them: the `CLIENT`, and what it does with a call.

mod callbacks;
mod deadline;
mod features;
mod handle;
mod ops;
mod reconnection;
mod xids;

pub use callbacks::Callbacks;
pub use handle::{Handle, Pending};
pub use ops::{into_client, private_of, read_duration};

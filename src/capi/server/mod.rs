//! The runtime's endpoints and requests as C sees them: `SVCXPRT`, dispatch routines, `svc_fdset`.

mod arena;
mod context;
pub mod deferred;
pub mod dispatch;
pub mod fdset;
mod handle;
mod late_readers;
mod ops;
mod places;
mod pool;
mod ring;
mod serial;
pub mod services;
mod slot;
mod xprt;

pub use serial::{endpoint_even_if_closed, lasting_endpoint_of};
pub use slot::SlotRef;
pub use xprt::{ANY_LENDS, Foreign, LEND_ALL, Xprt};

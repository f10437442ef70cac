//! The calls that a server runs in the clear, where TLS is required.

use crate::proto::client::RPCBIND;
use crate::wire::rpc::Procedure;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_REQUIRED_ANYWHERE: AtomicBool = AtomicBool::new(false);

/// Calls to rpcbind come before any other, and its clients have no TLS.
pub fn is_exempt(procedure: Procedure) -> bool {
    procedure.program == RPCBIND
}

/// The program requires TLS of some transport.
pub fn note_required() {
    IS_REQUIRED_ANYWHERE.store(true, Relaxed);
}

/// A standard RDMA client has no TLS, and reaches every service of the process.
pub fn admit_standard() -> std::io::Result<()> {
    const WHAT: &str = "standard RPC-over-RDMA";
    match IS_REQUIRED_ANYWHERE.load(Relaxed) {
        true => Err(crate::tls::unprotected(WHAT)),
        false => crate::tls::refuse_if_required(WHAT),
    }
}

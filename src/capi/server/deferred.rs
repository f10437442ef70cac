//! Calls that a handler has put off, each behind an `SVCXPRT` that the program releases.
//!
//! The functions need null or a transport.

use super::handle::Handle;
use super::{SlotRef, Xprt, pool};
use crate::abi::*;
use crate::auth::body;
use crate::auth::server::{set_verifier, svc_auth};

/// Moves the call of the handler that this thread is in from `from` to a handle of its own.
pub unsafe fn defer(from: *mut SvcXprt) -> Option<*mut SvcXprt> {
    let call = SlotRef::is_ours(from).then(|| SlotRef::of(from))??.take_call()?;
    let xprt = Xprt::of(&call.endpoint)?;
    let (place, parts) = pool::take_deferred(&xprt.places);
    let handle = Handle::copied(place, parts, from, xprt.serial());
    let (to, slot) = (handle.c(), handle.slot());
    (*to).xp_p1 = slot.open(&call.endpoint, false);
    set_verifier(to, (*from).xp_verf.oa_flavor, body(&(*from).xp_verf));
    *svc_auth(to) = *svc_auth(from);
    if let Some(datagram) = (*to).xp_p2.cast::<SvcDgData>().as_mut() {
        datagram.su_xid = (*(*from).xp_p2.cast::<SvcDgData>()).su_xid;
    }
    call.endpoint.count_deferred(1);
    slot.hold(call, handle);
    Some(to)
}

/// `None` if `xprt` is not from [`defer`], or has been released.
pub unsafe fn release(xprt: *mut SvcXprt) -> Option<()> {
    let handle = SlotRef::is_ours(xprt).then(|| SlotRef::of(xprt))??.take_deferred()?;
    pool::release_deferred(handle);
    Some(())
}

//! How the `SVCXPRT` of an answered call still names its transport.
//!
//! A serial is a weak reference that costs a call nothing to copy, and needs no release.

use super::SlotRef;
use crate::abi::SvcXprt;
use crate::runtime::server::Endpoint;
use crate::sys::inherited_mutex;
use libc::c_void;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

inherited_mutex! {
    fn transports() -> BTreeMap<usize, Weak<Endpoint>> = BTreeMap::new();
}

/// Never used twice. It is odd, which tells it from the address of a slot in `xp_p1`.
#[derive(Clone, Copy)]
pub struct Serial(usize);

impl Serial {
    pub fn next() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        Self(NEXT.fetch_add(2, Relaxed))
    }

    pub fn bind(self, endpoint: &Arc<Endpoint>) {
        transports().insert(self.0, Arc::downgrade(endpoint));
    }

    pub fn unbind(self) {
        transports().remove(&self.0);
    }

    #[inline]
    pub fn to_p1(self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.0)
    }

    #[inline]
    pub fn from_p1(xp_p1: *mut c_void) -> Option<Self> {
        (xp_p1.addr() & 1 == 1).then_some(Self(xp_p1.addr()))
    }
}

/// The endpoint of `c`, which must be one of ours, if that is the handle of an answered call.
///
/// To be asked once [`SlotRef::endpoint_of`] has found nothing: a handle gets its serial before its
/// slot closes, so one of the two succeeds even while the handler returns.
pub unsafe fn endpoint_of_answered(c: *mut SvcXprt) -> Option<Arc<Endpoint>> {
    named_by(c).filter(|endpoint| !endpoint.is_closed())
}

unsafe fn named_by(c: *mut SvcXprt) -> Option<Arc<Endpoint>> {
    let Serial(serial) = Serial::from_p1((&raw const (*c).xp_p1).read_volatile())?;
    transports().get(&serial)?.upgrade()
}

/// The endpoint of `c`, which must be null or a transport, for as long as any handler of it runs. The
/// error is an errno.
pub unsafe fn endpoint_even_if_closed(c: *mut SvcXprt) -> Result<Arc<Endpoint>, libc::c_int> {
    if !SlotRef::is_ours(c) {
        return Err(libc::EINVAL);
    }
    let of_slot = SlotRef::of(c).and_then(SlotRef::last_endpoint);
    of_slot.or_else(|| named_by(c)).ok_or(libc::ENOTCONN)
}

/// The endpoint of `c`, which must be one of ours, whether or not its call is over.
pub unsafe fn lasting_endpoint_of(c: *mut SvcXprt) -> Option<Arc<Endpoint>> {
    SlotRef::endpoint_of(c).or_else(|| endpoint_of_answered(c))
}

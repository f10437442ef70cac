//! The memory that a link has opened to its peer.

use super::domain::{Domain, Exposure};
use super::owned::Owned;
use super::sends::{Sends, Work};
use crate::fabric::{Access, Lease};
use crate::pool::{PeerId, Span};
use crate::wire::rpcrdma::Segment;
use rdma_sys::*;
use std::collections::VecDeque;
use std::io;
use std::ptr::null_mut;

/// Dropping either kind shuts the peer out.
enum Handle {
    Window(Owned<ibv_mw>),
    Region { _open: Exposure },
}

struct Grant {
    // Before the span, so that it shuts before the memory is reused.
    handle: Handle,
    key: u32,
    _span: Span,
}

#[derive(Default)]
pub struct Leases {
    peer: PeerId,
    grants: Vec<Grant>,
    /// Used in turn, since a window has only 256 keys.
    spare_windows: VecDeque<Owned<ibv_mw>>,
}

impl Leases {
    pub fn grant(
        &mut self,
        span: Span,
        access: Access,
        domain: &Domain,
        sends: &mut Sends,
    ) -> io::Result<Lease> {
        span.dedicate(self.peer, access == Access::Write);
        let access = match access {
            Access::Read => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
            Access::Write => ibv_access_flags::IBV_ACCESS_REMOTE_WRITE,
        };
        let (offset, length) = (span.start() as u64, span.len() as u32);
        // A window cannot be bound to no bytes.
        let (handle, key) = if domain.device.windows && length > 0 {
            let mr = domain.keys(&span)?.handle as *mut ibv_mr;
            let window = self.window(domain)?;
            // SAFETY: the function only does arithmetic.
            let rkey = unsafe { ibv_inc_rkey(window.rkey) };
            let bind_info = ibv_mw_bind_info {
                mr,
                addr: offset,
                length: length.into(),
                mw_access_flags: access.0,
            };
            sends.push(Work::Bind(bind_mw_t { mw: window.raw(), rkey, bind_info }), false);
            (Handle::Window(window), rkey)
        } else {
            let open = domain.open(&span, access)?;
            let key = open.region.rkey;
            (Handle::Region { _open: open }, key)
        };
        self.grants.push(Grant { handle, key, _span: span });
        Ok(Lease { segment: Segment { handle: key, length, offset } })
    }

    fn window(&mut self, domain: &Domain) -> io::Result<Owned<ibv_mw>> {
        if let Some(window) = self.spare_windows.pop_front() {
            return Ok(window);
        }
        // SAFETY: the domain is live, and the call returns a new window or null.
        unsafe {
            let window = ibv_alloc_mw(domain.pd.raw(), ibv_mw_type::IBV_MW_TYPE_2);
            Owned::new("cannot make an RDMA memory window", window.unwrap_or(null_mut()))
        }
    }

    fn index(&self, lease: &Lease) -> Option<usize> {
        self.grants.iter().position(|grant| grant.key == lease.segment.handle)
    }

    /// The work that ends a lease and leaves its window fit for reuse.
    pub fn invalidation(&self, lease: &Lease) -> Option<Work> {
        let grant = &self.grants[self.index(lease)?];
        matches!(grant.handle, Handle::Window(_)).then_some(Work::Invalidate(grant.key))
    }

    /// Shuts a lease. Its window is kept if it has been `invalidated`, and otherwise destroyed.
    pub fn end(&mut self, lease: Lease, invalidated: bool) {
        let Some(grant) = self.index(&lease).map(|index| self.grants.swap_remove(index)) else {
            return;
        };
        if let (Handle::Window(window), true) = (grant.handle, invalidated) {
            // SAFETY: the window is ours, and libibverbs leaves this field to its owner.
            unsafe { (*window.raw()).rkey = grant.key };
            self.spare_windows.push_back(window);
        }
    }
}

//! The memory that a link has opened to its peer.

use super::domain::{Domain, Exposure};
use super::owned::Owned;
use super::sends::Sends;
use super::standing::{Keys, Standing};
use super::work::Work;
use crate::fabric::rdma_core::ibverbs::*;
use crate::fabric::{Access, Lease};
use crate::pool::{self, PeerId, Span};
use crate::wire::rpcrdma::Segment;
use std::collections::VecDeque;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

/// Dropping either kind shuts the peer out.
pub enum Handle {
    /// With the region that it is to be bound in, and the key that it then has. Some providers write
    /// that key into the window at the bind, and others do not.
    Window(Owned<ibv_mw>, pool::Keys, u32),
    Region(Exposure),
}

impl Handle {
    /// A window for `span`, which a `spare` one may be.
    pub fn window(domain: &Domain, span: &Span, spare: Option<Owned<ibv_mw>>) -> io::Result<Self> {
        let region = domain.keys(span)?;
        // SAFETY: the domain is live, and the call returns a new window or null.
        let allocate = || unsafe {
            domain.pd.check()?;
            let window = ibv_alloc_mw(domain.pd.raw(), ibv_mw_type::IBV_MW_TYPE_2);
            Owned::new("cannot make an RDMA memory window", window.unwrap_or(null_mut()))
        };
        let window = spare.map_or_else(allocate, Ok)?;
        // SAFETY: the function only does arithmetic.
        let key = unsafe { ibv_inc_rkey(window.rkey) };
        Ok(Self::Window(window, region, key))
    }

    pub fn region(domain: &Domain, span: &Span, access: ibv_access_flags) -> io::Result<Self> {
        domain.open(span, access).map(Self::Region)
    }

    /// A window's are those that it has once it is bound.
    pub fn keys(&self) -> Keys {
        match self {
            Self::Window(_, region, key) => Keys { local: region.lkey, remote: *key },
            Self::Region(open) => Keys { local: open.region.lkey, remote: open.region.rkey },
        }
    }

    /// The work that opens `span` through a window. It keeps `held` until it has finished.
    pub fn bind(&self, span: &Span, access: ibv_access_flags, held: Option<Span>) -> Option<Work> {
        let Self::Window(window, region, key) = self else { return None };
        let bind_info = ibv_mw_bind_info {
            mr: region.handle as *mut ibv_mr,
            addr: span.start() as u64,
            length: span.len() as u64,
            mw_access_flags: access.0,
        };
        let bind = bind_mw_t { mw: window.raw(), rkey: *key, bind_info };
        Some(Work::Bind { bind, _held: held })
    }
}

struct Grant {
    /// `None` for a standing buffer. Before the span, so that it shuts before the memory is reused.
    handle: Option<Handle>,
    segment: Segment,
    /// By the peer's Send With Invalidate.
    is_invalidated: bool,
    _span: Span,
}

#[derive(Default)]
pub struct Leases {
    peer: PeerId,
    grants: Vec<Grant>,
    /// Used in turn, since a window has only 256 keys.
    spare_windows: VecDeque<Owned<ibv_mw>>,
    pub standing: Option<Arc<Standing>>,
}

impl Leases {
    pub fn keep_standing(&mut self, domain: &Arc<Domain>, access: ibv_access_flags) {
        self.standing = Some(Standing::new(domain.clone(), self.peer, access));
    }

    pub fn grant(
        &mut self,
        span: Span,
        access: Access,
        domain: &Domain,
        sends: &mut Sends,
    ) -> io::Result<Lease> {
        let (handle, key) = match self.standing.as_ref().and_then(|it| it.expose(&span)) {
            Some((key, bind)) => {
                if let Some(bind) = bind {
                    sends.push(bind, true);
                }
                (None, key)
            }
            None => {
                let handle = self.open(&span, access, domain, sends)?;
                let key = handle.keys().remote;
                (Some(handle), key)
            }
        };
        let segment =
            Segment { handle: key, length: span.len() as u32, offset: span.start() as u64 };
        self.grants.push(Grant { handle, segment, is_invalidated: false, _span: span });
        Ok(Lease { segment })
    }

    fn open(
        &mut self,
        span: &Span,
        access: Access,
        domain: &Domain,
        sends: &mut Sends,
    ) -> io::Result<Handle> {
        span.dedicate(self.peer, access == Access::Write);
        let access = match access {
            Access::Read => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
            Access::Write => ibv_access_flags::IBV_ACCESS_REMOTE_WRITE,
        };
        // A window cannot be bound to no bytes.
        if !domain.device.windows || span.len() == 0 {
            return Handle::region(domain, span, access);
        }
        let handle = Handle::window(domain, span, self.spare_windows.pop_front())?;
        if let Some(bind) = handle.bind(span, access, None) {
            sends.push(bind, false);
        }
        Ok(handle)
    }

    fn index(&self, lease: &Lease) -> Option<usize> {
        self.grants.iter().position(|grant| grant.segment == lease.segment)
    }

    #[cold]
    pub fn note_invalidated(&mut self, key: u32) {
        let named = self.grants.iter_mut().filter(|grant| grant.segment.handle == key);
        named.for_each(|grant| grant.is_invalidated = true);
    }

    /// The work that ends a lease and leaves its window fit for reuse.
    pub fn invalidation(&self, lease: &Lease) -> Option<Work> {
        let grant = &self.grants[self.index(lease)?];
        let is_needed = matches!(grant.handle, Some(Handle::Window(..))) && !grant.is_invalidated;
        is_needed.then_some(Work::Invalidate(grant.segment.handle))
    }

    /// Shuts a lease. Its window is kept if it has been `invalidated`, and otherwise destroyed.
    pub fn end(&mut self, lease: Lease, invalidated: bool) {
        let Some(grant) = self.index(&lease).map(|index| self.grants.swap_remove(index)) else {
            return;
        };
        if let (Some(Handle::Window(window, ..)), true) = (grant.handle, invalidated) {
            // SAFETY: the window is ours, and libibverbs leaves this field to its owner.
            unsafe { (*window.raw()).rkey = grant.segment.handle };
            self.spare_windows.push_back(window);
        }
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        if let Some(standing) = &self.standing {
            standing.close();
        }
    }
}

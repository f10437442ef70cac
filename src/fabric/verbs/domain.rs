//! Protection domains, and the pool's memory in them.
//!
//! Pool regions are registered for local access only. A peer reaches memory through a window, or
//! through a registration of its own in a domain that no other peer is in.

use super::cm::Id;
use super::device::{self, Device};
use super::owned::Owned;
use super::probe::ProbeMemory;
use super::standing::{self, with_room};
use crate::fabric::rdma_core::ibverbs::*;
use crate::fabric::rdma_core::newer::{self, IBV_ACCESS_RELAXED_ORDERING};
use crate::pool::{self, DomainId, Keys, Registrar, Registration, Span};
use crate::stats;
use crate::sys::sync::Mutex;
use crate::sys::{Mapping, PerProcess};
use once_cell::sync::OnceCell;
use std::io;
use std::sync::{Arc, Weak};

/// Pool memory with its key.
pub struct Buffer {
    pub span: Span,
    pub lkey: u32,
}

impl Buffer {
    #[inline]
    pub fn element(&self) -> ibv_sge {
        ibv_sge { addr: self.span.start() as u64, length: self.span.len() as u32, lkey: self.lkey }
    }
}

/// A registration that lets the peer reach one span, which it keeps from being reused.
pub struct Exposure {
    // Before the span, so that it ends first.
    pub region: Owned<ibv_mr>,
    _span: Span,
}

pub struct Domain {
    // Before the domain, so that its registrations end first.
    probe_memory: OnceCell<ProbeMemory>,
    pub pd: Owned<ibv_pd>,
    pub device: Arc<Device>,
    id: DomainId,
    /// The shared domain, if this one serves one link.
    parent: Option<Arc<Domain>>,
}

struct Shared {
    domain: Weak<Domain>,
    /// An adapter is slow to open, so it stays open. A software device is closed with its last user,
    /// since its removal would wait for the process to end.
    _kept: Option<Arc<Domain>>,
}

impl Domain {
    fn new(device: Arc<Device>, parent: Option<Arc<Self>>) -> io::Result<Arc<Self>> {
        let attempt = "cannot make an RDMA protection domain";
        device.context.check()?;
        // SAFETY: the context is live, and the call returns a new domain or null.
        let pd = unsafe { Owned::new(attempt, ibv_alloc_pd(device.context.raw()))? };
        Ok(Arc::new(Self {
            probe_memory: OnceCell::new(),
            pd,
            device,
            id: DomainId::unique(),
            parent,
        }))
    }

    /// The domain that the process's links share on the device of `id`.
    pub fn shared(id: &Id) -> io::Result<Arc<Self>> {
        static SHARED: PerProcess<Mutex<Vec<Shared>>> = PerProcess::new();
        device::check_allowed(id)?;
        let (wanted, mut shared) = (device::of(id)?, SHARED.get_or(Mutex::default).lock());
        shared.retain(|shared| {
            shared.domain.upgrade().is_some_and(|domain| !domain.device.is_removed())
        });
        let mut open = shared.iter().filter_map(|shared| shared.domain.upgrade());
        if let Some(domain) = open.find(|domain| domain.device.id == wanted) {
            return Ok(domain);
        }
        let domain = Self::new(Arc::new(Device::open(wanted)?), None)?;
        let kept = (!domain.device.is_software).then(|| domain.clone());
        shared.push(Shared { domain: Arc::downgrade(&domain), _kept: kept });
        Ok(domain)
    }

    /// The domain for a link that exposes memory. A registration's key works on every connection
    /// of its domain, so without windows the link needs one to itself.
    pub fn for_exposing(id: &Id) -> io::Result<Arc<Self>> {
        let shared = Self::shared(id)?;
        if shared.device.windows { Ok(shared) } else { Self::private(shared) }
    }

    /// A domain for one link.
    pub fn private(shared: Arc<Self>) -> io::Result<Arc<Self>> {
        Self::new(shared.device.clone(), Some(shared))
    }

    pub fn is_private(&self) -> bool {
        self.parent.is_some()
    }

    pub fn probe_memory(&self) -> io::Result<&ProbeMemory> {
        self.probe_memory.get_or_try_init(|| ProbeMemory::new(self))
    }

    pub fn keys(&self, span: &Span) -> io::Result<Keys> {
        standing::with_release(|| pool::register(span, self))
    }

    pub fn buffer(&self, span: Span) -> io::Result<Buffer> {
        Ok(Buffer { lkey: self.keys(&span)?.lkey, span })
    }

    /// `len` is one of the few lengths that links keep buffers of.
    pub fn message_buffer(&self, len: usize) -> io::Result<Buffer> {
        self.buffer(pool::allocate_exactly(len)?)
    }

    /// Opens exactly `span` to the peer, until the result is dropped.
    pub fn open(&self, span: &Span, access: ibv_access_flags) -> io::Result<Exposure> {
        stats::REGISTRATIONS.add(1);
        let access = if span.len() > 0 { access } else { ibv_access_flags(0) };
        // SAFETY: the exposure holds the span. An empty one is registered without remote access.
        let region = with_room(|| unsafe { self.region(span.start(), span.len().max(1), access) })?;
        Ok(Exposure { region, _span: span.clone() })
    }

    /// Opens the destination of an iWARP Read, unless that would leave new links no locked memory.
    pub fn open_sink(&self, span: &Span) -> io::Result<Exposure> {
        with_room(|| pool::check_headroom(span.len()))?;
        self.open(span, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)
    }

    /// The device may write the range while the result lives, so it must be memory of spans.
    unsafe fn region(
        &self,
        start: *mut u8,
        len: usize,
        access: ibv_access_flags,
    ) -> io::Result<Owned<ibv_mr>> {
        self.pin(start, len, access | ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)
    }

    /// As [`region`](Self::region), with no more than `access`.
    ///
    /// The device may reorder its accesses on the bus. That is safe because no byte is looked at
    /// before a completion, which stays behind them.
    unsafe fn pin(
        &self,
        start: *mut u8,
        len: usize,
        access: ibv_access_flags,
    ) -> io::Result<Owned<ibv_mr>> {
        self.pd.check()?;
        let (pd, relaxed) = (self.pd.raw(), access.0 | IBV_ACCESS_RELAXED_ORDERING);
        let is_short = || io::Error::last_os_error().kind() == io::ErrorKind::OutOfMemory;
        let register =
            || match newer::ibv_reg_mr_iova2(pd, start.cast(), len, start as u64, relaxed) {
                Some(region) if !region.is_null() || is_short() => region,
                _ => ibv_reg_mr(pd, start.cast(), len, access.0 as _),
            };
        Owned::locking("cannot register memory for RDMA", register)
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        pool::forget_domain(self.id);
    }
}

impl Registration for Owned<ibv_mr> {
    fn keys(&self) -> Keys {
        Keys { lkey: self.lkey, handle: self.raw() as usize, is_read_only: false }
    }
}

impl Registrar for Domain {
    fn id(&self) -> DomainId {
        self.id
    }

    unsafe fn register(&self, mapping: &Mapping) -> io::Result<Box<dyn Registration>> {
        let access = match self.device.windows {
            true => ibv_access_flags::IBV_ACCESS_MW_BIND,
            false => ibv_access_flags(0),
        };
        let (start, len) = (mapping.start(), mapping.len());
        match self.region(start, len, access) {
            Ok(region) => Ok(Box::new(region)),
            Err(error) if !mapping.is_programs() || error.kind() == io::ErrorKind::OutOfMemory => {
                Err(error)
            }
            // It may be read-only.
            Err(_) => Ok(Box::new(ReadOnly(self.pin(start, len, ibv_access_flags(0))?))),
        }
    }
}

/// The kernel counts the right to bind a window as one to write, so it has none.
struct ReadOnly(Owned<ibv_mr>);

impl Registration for ReadOnly {
    fn keys(&self) -> Keys {
        Keys { is_read_only: true, ..self.0.keys() }
    }
}

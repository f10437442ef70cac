//! RDMA devices, opened once in each process, and their limits.

use super::cm::{DeviceId, Id};
use super::group::Member;
use super::owned::Owned;
use super::queue_error::QueueError;
use super::vendor::KnownVerbs;
use super::{channel, fork, status};
use crate::config::config;
use crate::fabric::rdma_core::ibverbs::*;
use crate::fabric::rdma_core::newer;
use crate::log;
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

const SYSFS: &str = "/sys/class/infiniband";
/// libibverbs prints a warning when an ordinary user can lock no more than this.
const WARNING_MEMLOCK: libc::rlim_t = 32 << 10;

/// Fails if RDMA cannot work here, before the libraries can complain or open anything.
pub fn check_host() -> io::Result<()> {
    let devices = std::fs::read_dir(SYSFS);
    if !devices.is_ok_and(|mut devices| devices.next().is_some()) {
        let cause = "no RDMA device: load its driver, or ask `rdmarpc info` what is missing";
        return Err(io::Error::new(ErrorKind::NotFound, cause));
    }
    if !Path::new(channel::PATH).exists() {
        let cause = "no RDMA device file /dev/infiniband/rdma_cm: load the rdma_ucm module";
        return Err(io::Error::new(ErrorKind::NotFound, cause));
    }
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid to write.
    let ordinary = unsafe {
        libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit);
        libc::geteuid() != 0
    };
    if ordinary && limit.rlim_cur <= WARNING_MEMLOCK {
        let cause = format!(
            "the locked-memory limit of {} KiB is too low for RDMA: \
             raise it with ulimit -l or LimitMEMLOCK",
            limit.rlim_cur >> 10
        );
        return Err(io::Error::new(ErrorKind::OutOfMemory, cause));
    }
    IBVERBS.load()
}

/// libibverbs has large frames, and nothing says how large.
pub fn check_stack() -> io::Result<()> {
    crate::sys::stack::check_room(48 << 10)
}

fn name(device: &ibv_device) -> String {
    // SAFETY: libibverbs terminates the name.
    unsafe { CStr::from_ptr(device.name.as_ptr()) }.to_string_lossy().into_owned()
}

/// Has `with` see libibverbs' record of a device.
fn find<T>(wanted: DeviceId, with: impl FnOnce(*mut ibv_device) -> io::Result<T>) -> io::Result<T> {
    let mut count = 0;
    // SAFETY: the list holds that many devices, which live until it is freed.
    unsafe {
        let list = ibv_get_device_list(&mut count);
        if list.is_null() {
            return Err(super::explain("cannot list RDMA devices", io::Error::last_os_error()));
        }
        let devices = std::slice::from_raw_parts(list, count as usize).iter().copied();
        let alike = devices.filter(|&device| ibv_get_device_guid(device) == wanted.guid);
        let index = wanted.index.unwrap_or(0) as i32;
        let found = alike.min_by_key(|&device| newer::ibv_get_device_index(device) != Some(index));
        let cause = "libibverbs has no provider for the RDMA device: install ibverbs-providers";
        let result = found.ok_or_else(|| io::Error::new(ErrorKind::NotFound, cause)).and_then(with);
        ibv_free_device_list(list);
        result
    }
}

pub fn of(id: &Id) -> io::Result<DeviceId> {
    id.device().ok_or_else(|| io::Error::other("no RDMA device"))
}

/// Fails unless `id` is on a device, and on the one that `RDMARPC_DEVICE` may name.
pub fn check_allowed(id: &Id) -> io::Result<()> {
    let (device, Some(wanted)) = (of(id)?, &config().device) else { return Ok(()) };
    // SAFETY: the device is live.
    match find(device, |device| Ok(name(unsafe { &*device })))? {
        name if name == *wanted => Ok(()),
        name => {
            Err(io::Error::other(format!("the route uses {name}, but RDMARPC_DEVICE is {wanted}")))
        }
    }
}

pub struct Device {
    pub context: Owned<ibv_context>,
    pub id: DeviceId,
    /// It has no adapter behind it. Removing it waits for every process to close it.
    pub is_software: bool,
    pub iwarp: bool,
    /// Whether it has memory windows of type 2, which belong to one queue pair, and enforces their bounds.
    pub windows: bool,
    /// Whether it can Send With Invalidate. The first refusal ends that.
    pub invalidates: Arc<AtomicBool>,
    /// The most work requests in one queue, and in a shared receive queue that is fit for use.
    pub queue: usize,
    pub shared_queue: usize,
    /// The most entries in a completion queue.
    pub completions: usize,
    /// The RDMA Reads that a queue pair can serve at once, and can have in flight.
    pub reads_in: u8,
    pub reads_out: u8,
    next_vector: AtomicU32,
}

fn attributes(context: &Owned<ibv_context>) -> io::Result<ibv_device_attr> {
    // SAFETY: the structure is plain data, and the context is live.
    unsafe {
        let mut attributes = zeroed();
        status("cannot query the RDMA device", ibv_query_device(context.raw(), &mut attributes))?;
        Ok(attributes)
    }
}

/// Some drivers advertise windows that their providers cannot make.
fn makes_windows(context: &Owned<ibv_context>) -> bool {
    // SAFETY: the context and the domain are live, and each call returns a new object or null.
    unsafe {
        Owned::new("", ibv_alloc_pd(context.raw())).is_ok_and(|domain| {
            let window = ibv_alloc_mw(domain.raw(), ibv_mw_type::IBV_MW_TYPE_2);
            window.is_some_and(|window| Owned::new("", window).is_ok())
        })
    }
}

impl Device {
    pub fn open(id: DeviceId) -> io::Result<Self> {
        // SAFETY: the device is live, and the call returns a new context or null, which keeps it so.
        let (context, device) = find(id, |device| unsafe {
            fork::check_safe()?;
            let attempt = format!("cannot open RDMA device {}", name(&*device));
            Ok((Owned::new(&attempt, ibv_open_device(device))?, &*device))
        })?;
        let (has, lowered) = (attributes(&context)?, &config().device_limits);
        let windows = ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A
            | ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let reads = |most: libc::c_int| (most as usize).min(lowered.reads).min(16) as u8;
        let extensions = ibv_device_cap_flags::IBV_DEVICE_MEM_MGT_EXTENSIONS;
        let iwarp = device.transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP;
        let known = KnownVerbs::of(has.vendor_id);
        let invalidates = known.send_with_invalidate && has.device_cap_flags & extensions.0 != 0;
        // iWARP has no retries, so a peer that overdrew its credits would end others' links.
        let shares = known.shared_receives && !iwarp && has.max_srq > 0;
        Ok(Self {
            id,
            is_software: !Path::new(SYSFS).join(name(device)).join("device").exists(),
            iwarp,
            invalidates: Arc::new(invalidates.into()),
            windows: lowered.windows
                && known.windows
                && has.device_cap_flags & windows.0 != 0
                && makes_windows(&context),
            // One completion queue serves both of a link's work queues.
            queue: (has.max_qp_wr.min(has.max_cqe / 2) as usize).min(lowered.queue),
            shared_queue: if shares { has.max_srq_wr as usize } else { 0 },
            completions: has.max_cqe as usize,
            reads_in: reads(has.max_qp_rd_atom),
            reads_out: reads(has.max_qp_init_rd_atom),
            next_vector: std::process::id().into(),
            context,
        })
    }

    /// For a new completion queue. Each vector has its own interrupt, so the reactors' queues take
    /// them in turn, and processes begin at different ones.
    pub fn next_completion_vector(&self) -> libc::c_int {
        let vectors = self.context.num_comp_vectors.max(1) as u32;
        (self.next_vector.fetch_add(1, Relaxed) % vectors) as _
    }

    pub fn is_siw(&self) -> bool {
        self.iwarp && self.is_software
    }

    pub fn is_removed(&self) -> bool {
        self.context.check().is_err() || attributes(&self.context).is_err()
    }

    /// Readable when [`take_events`](Self::take_events) has work.
    pub fn events_descriptor(&self) -> RawFd {
        self.context.async_fd
    }

    /// Reads the asynchronous events, and fails if the device has. A queue pair's failure reaches
    /// its link as completions, but some providers make those only when they see the event.
    pub fn take_events(&self) -> io::Result<()> {
        const CQ_ERR: u32 = ibv_event_type::IBV_EVENT_CQ_ERR as u32;
        const SRQ_ERR: u32 = ibv_event_type::IBV_EVENT_SRQ_ERR as u32;
        const DEVICE_FATAL: u32 = ibv_event_type::IBV_EVENT_DEVICE_FATAL as u32;
        const LAST_WQE_REACHED: u32 = ibv_event_type::IBV_EVENT_QP_LAST_WQE_REACHED as u32;
        let gone = || {
            io::Error::new(
                ErrorKind::ConnectionAborted,
                "the RDMA device has failed or was removed",
            )
        };
        self.context.check()?;
        loop {
            let mut event = MaybeUninit::<ibv_async_event>::zeroed();
            // SAFETY: the context is live. The type is read as the integer that it is, since the
            // binding's enumeration may lack it. A queue lives until its event is acknowledged.
            let (kind, failed) = unsafe {
                if ibv_get_async_event(self.context.raw(), event.as_mut_ptr()) != 0 {
                    let is_empty = io::Error::last_os_error().kind() == ErrorKind::WouldBlock;
                    return if is_empty { Ok(()) } else { Err(gone()) };
                }
                let kind = (&raw const (*event.as_ptr()).event_type).cast::<u32>().read();
                let element = &(*event.as_ptr()).element;
                if kind == LAST_WQE_REACHED {
                    Member::note_last_wqe(element.qp);
                }
                let failed = match kind {
                    CQ_ERR => Some(((*element.cq).cq_context, "completion queue")),
                    SRQ_ERR => Some(((*element.srq).srq_context, "shared receive queue")),
                    _ => None,
                };
                let failed =
                    failed.map(|(context, queue)| (QueueError::of_context(context), queue));
                ibv_ack_async_event(event.as_mut_ptr());
                (kind, failed)
            };
            if let Some((error, queue)) = failed {
                error.report(queue);
            }
            if kind == DEVICE_FATAL {
                log::error!("an RDMA device has failed");
                return Err(gone());
            }
        }
    }

    /// The most bytes in one work request on the port that `id` uses.
    pub fn longest_transfer(&self, id: &Id) -> io::Result<usize> {
        self.context.check()?;
        // SAFETY: the structure is plain data, and begins as the older one that the call fills.
        let port = unsafe {
            let mut port: ibv_port_attr = zeroed();
            let result =
                ibv_query_port(self.context.raw(), id.port_number(), (&raw mut port).cast());
            status("cannot query the RDMA port", result)?;
            port
        };
        // Some iWARP drivers leave it unset.
        let most = if port.max_msg_sz == 0 { 1 << 30 } else { port.max_msg_sz as usize };
        Ok(most.min(config().device_limits.transfer))
    }
}

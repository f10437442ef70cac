//! RDMA devices, opened once in each process, and their limits.

use super::cm::Id;
use super::owned::Owned;
use super::status;
use crate::config::config;
use rdma_sys::*;
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::mem::zeroed;
use std::path::Path;

/// libibverbs prints a warning when an ordinary user can lock no more than this.
const WARNING_MEMLOCK: libc::rlim_t = 32 << 10;

/// Fails if RDMA cannot work here, before the libraries can complain or open anything.
pub fn check_host() -> io::Result<()> {
    let devices = std::fs::read_dir("/sys/class/infiniband");
    if !devices.is_ok_and(|mut devices| devices.next().is_some()) {
        let cause = "no RDMA device: load its driver, or ask `rdmarpc info` what is missing";
        return Err(io::Error::new(ErrorKind::NotFound, cause));
    }
    if !Path::new("/dev/infiniband/rdma_cm").exists() {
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
    Ok(())
}

pub fn name(device: &ibv_device) -> String {
    // SAFETY: libibverbs terminates the name.
    unsafe { CStr::from_ptr(device.name.as_ptr()) }.to_string_lossy().into_owned()
}

pub struct Device {
    pub context: Owned<ibv_context>,
    pub iwarp: bool,
    /// Whether it has memory windows of type 2, which belong to one queue pair.
    pub windows: bool,
    /// The most work requests in one queue.
    pub queue: usize,
    /// The RDMA Reads that a queue pair can serve at once, and can have in flight.
    pub reads_in: u8,
    pub reads_out: u8,
}

fn attributes(context: &Owned<ibv_context>) -> io::Result<ibv_device_attr> {
    // SAFETY: the structure is plain data, and the context is live.
    unsafe {
        let mut attributes = zeroed();
        status("cannot query the RDMA device", ibv_query_device(context.raw(), &mut attributes))?;
        Ok(attributes)
    }
}

impl Device {
    pub fn open(device: &ibv_device) -> io::Result<Self> {
        // ibv_fork_init would hide the pool from children, so that choice is the user's.
        // SAFETY: the call has no preconditions.
        if unsafe { ibv_is_fork_initialized() } == IBV_FORK_DISABLED {
            let cause = "this kernel lets fork corrupt RDMA transfers: use Linux 5.13 or later, \
                         or set RDMAV_FORK_SAFE=1 if the program's children make no RPC calls";
            return Err(io::Error::new(ErrorKind::Unsupported, cause));
        }
        let attempt = format!("cannot open RDMA device {}", name(device));
        // SAFETY: the device is live, and the call returns a new context or null.
        let context =
            unsafe { Owned::new(&attempt, ibv_open_device((&raw const *device).cast_mut()))? };
        let (has, lowered) = (attributes(&context)?, &config().device_limits);
        let windows = ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A
            | ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let reads = |most: libc::c_int| (most as usize).min(lowered.reads).min(16) as u8;
        Ok(Self {
            iwarp: device.transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP,
            windows: lowered.windows
                && has.device_cap_flags & windows.0 != 0
                && context.ops.alloc_mw.is_some(),
            // One completion queue serves both of a link's work queues.
            queue: (has.max_qp_wr.min(has.max_cqe / 2) as usize).min(lowered.queue),
            reads_in: reads(has.max_qp_rd_atom),
            reads_out: reads(has.max_qp_init_rd_atom),
            context,
        })
    }

    pub fn is_removed(&self) -> bool {
        attributes(&self.context).is_err()
    }

    /// The most bytes in one work request on the port that `id` uses.
    pub fn longest_transfer(&self, id: &Id) -> io::Result<usize> {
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

//! Whether `fork` leaves registered memory intact.

use crate::fabric::rdma_core::newer::{IBV_FORK_DISABLED, ibv_is_fork_initialized};
use std::ffi::CStr;
use std::io::{self, ErrorKind};

/// From this release on, a child gets its own copy of each pinned page at once.
const COPIES_ON_FORK: [u32; 2] = [5, 13];

fn kernel_release() -> Vec<u32> {
    // SAFETY: the structure is plain data. Its release is a C string, and empty if the call fails.
    let release = unsafe {
        let mut system: libc::utsname = std::mem::zeroed();
        libc::uname(&mut system);
        CStr::from_ptr(system.release.as_ptr()).to_string_lossy().into_owned()
    };
    release.split(['.', '-']).map_while(|number| number.parse().ok()).collect()
}

/// `ibv_fork_init` would hide the pool from children, so that choice is the user's. libibverbs reads it
/// when it first lists the devices, which must come before this.
pub fn check_safe() -> io::Result<()> {
    let is_set = |name| std::env::var_os(name).is_some();
    // SAFETY: the call has no preconditions.
    let is_safe = match unsafe { ibv_is_fork_initialized() } {
        Some(status) => status != IBV_FORK_DISABLED,
        None => {
            is_set("RDMAV_FORK_SAFE")
                || is_set("IBV_FORK_SAFE")
                || kernel_release()[..] >= COPIES_ON_FORK[..]
        }
    };
    let cause = "this kernel lets fork corrupt RDMA transfers: use Linux 5.13 or later, \
                 or set RDMAV_FORK_SAFE=1 if the program's children make no RPC calls";
    is_safe.then_some(()).ok_or_else(|| io::Error::new(ErrorKind::Unsupported, cause))
}

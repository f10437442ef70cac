//! What the device and the connection manager report of a link.

use crate::fabric::rdma_core::ibverbs::*;
use rdma_sys::rdma_cm_event_type::*;
use std::ffi::CStr;
use std::io::{self, ErrorKind};

#[derive(Clone, Copy)]
pub struct Completion {
    pub id: u64,
    pub status: ibv_wc_status::Type,
    len: u32,
    flags: u32,
    key: u32,
}

impl Completion {
    #[inline(always)]
    pub fn of(found: &ibv_wc) -> Self {
        // SAFETY: both members are plain data.
        let key = unsafe { found.imm_data_invalidated_rkey_union.invalidated_rkey };
        let (status, len, flags) = (found.status, found.byte_len, found.wc_flags);
        Self { id: found.wr_id, status, len, flags, key }
    }

    /// The key that a message has invalidated. Soft-RoCE passes on the kernel's own flag for that,
    /// which verbs take for a datagram's, and crashes if the window is invalidated again.
    #[inline(always)]
    pub fn invalidated(&self, is_software: bool) -> Option<u32> {
        let of_kernel = u32::from(is_software) * ibv_wc_flags::IBV_WC_IP_CSUM_OK.0;
        let flag = ibv_wc_flags::IBV_WC_WITH_INV.0 | of_kernel;
        (self.flags & flag != 0 && self.succeeded()).then_some(self.key)
    }

    /// The length of the message, if this is of a receive that has the `mark`, and says no more.
    #[inline(always)]
    pub fn plain_receive(&self, mark: u64) -> Option<usize> {
        (self.id & mark != 0 && self.status | self.flags == 0).then_some(self.len as usize)
    }

    #[inline(always)]
    pub fn succeeded(&self) -> bool {
        self.status == ibv_wc_status::IBV_WC_SUCCESS
    }

    /// The length of a receive's message, unless it has failed.
    #[inline(always)]
    pub fn received(&self) -> Option<usize> {
        self.succeeded().then_some(self.len as usize)
    }
}

/// Why a link ends.
#[derive(Clone, Copy)]
pub enum End {
    Closed,
    Transfer(ibv_wc_status::Type),
    DeviceRemoved,
    DeviceFailed,
    /// The peer has used shared receives that it had no credits for.
    Overdrawn,
    NoMemory,
}

impl End {
    pub fn of_event(kind: rdma_cm_event_type::Type) -> Option<Self> {
        match kind {
            RDMA_CM_EVENT_ESTABLISHED | RDMA_CM_EVENT_TIMEWAIT_EXIT => None,
            RDMA_CM_EVENT_DEVICE_REMOVAL => Some(Self::DeviceRemoved),
            _ => Some(Self::Closed),
        }
    }

    #[cold]
    pub fn error(self, iwarp: bool) -> io::Error {
        let cause = match self {
            // Only on iWARP does the peer's disconnect flush our queues.
            Self::Transfer(ibv_wc_status::IBV_WC_WR_FLUSH_ERR) if iwarp => {
                return Self::Closed.error(iwarp);
            }
            Self::Closed => {
                return io::Error::new(
                    ErrorKind::ConnectionReset,
                    "the RDMA connection was closed",
                );
            }
            Self::NoMemory => return io::Error::from_raw_os_error(libc::ENOMEM),
            Self::Transfer(ibv_wc_status::IBV_WC_WR_FLUSH_ERR) => {
                "the RDMA device closed the connection"
            }
            Self::Transfer(ibv_wc_status::IBV_WC_RETRY_EXC_ERR) => {
                "the RDMA path to the peer is dead"
            }
            Self::Transfer(status) => {
                // SAFETY: the call returns a static string for any status.
                let words = unsafe { CStr::from_ptr(ibv_wc_status_str(status)) }.to_string_lossy();
                &format!("an RDMA transfer failed: {words}")
            }
            Self::DeviceRemoved => "the RDMA device was removed",
            Self::DeviceFailed => "the RDMA completion queue failed",
            Self::Overdrawn => "the client has sent more calls than it has credits",
        };
        io::Error::new(ErrorKind::ConnectionAborted, cause)
    }
}

//! A queue pair, and the states that it goes through.

use super::cm::Id;
use super::device::Device;
use super::domain::Domain;
use super::owned::{Files, Owned};
use super::standing::with_room;
use super::{doorbell, explain, status};
use crate::config::config;
use crate::fabric::MAX_RECEIVES;
use crate::fabric::rdma_core::ibverbs::*;
use crate::stats;
use crate::sys::thread::without_sigpipe;
use rdma_sys::ibv_qp_state::*;
use std::io;
use std::mem::zeroed;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Six tries of 4.096 µs × 2¹⁷ give up on a dead path after 3.2 seconds. Soft-RoCE takes a retry
/// count of 7 to mean for ever.
const ACK_TIMEOUT: u8 = 17;
pub const RETRIES: u8 = 5;
/// A peer that is alive but has no receive posted is waited for, 0.64 ms at a time.
pub const RNR_RETRIES: u8 = 7;
const RNR_TIMER: u8 = 12;

#[derive(Clone, Copy)]
pub struct Capacity {
    pub sends: usize,
    pub receives: usize,
    /// Each slot of the send queue grows by this much, and NICs lock that memory.
    pub inline: usize,
    /// How many short Sends may be in flight, and how long one is. Both are powers of two.
    pub short_slots: usize,
    pub short_len: usize,
    /// The most buffers to keep for longer Sends.
    pub spare_buffers: usize,
}

impl Capacity {
    pub fn full(device: &Device) -> Self {
        Self {
            sends: device.queue.min(64),
            receives: device.queue.min(MAX_RECEIVES),
            inline: config().device_limits.inline.min(256),
            short_slots: 32,
            short_len: 256,
            spare_buffers: 8,
        }
    }

    /// For one of many links. Its send queue fits a page on most NICs, and inlines a bare reply.
    pub fn lean(device: &Device) -> Self {
        let full = Self::full(device);
        let (sends, inline) = (full.sends.min(16), full.inline.min(60));
        Self { sends, inline, short_slots: 8, short_len: 64, spare_buffers: 0, ..full }
    }
}

/// What a queue pair is made on.
#[derive(Clone, Copy)]
pub struct Queues {
    pub completions: *mut ibv_cq,
    /// Null if it is to have its own.
    pub receives: *mut ibv_srq,
}

pub struct QueuePair(Owned<ibv_qp>);

impl QueuePair {
    /// A queue pair that is ready for receives, and how much of `capacity` it has.
    /// `queues` must outlive it.
    pub unsafe fn new(
        id: &Id,
        domain: &Domain,
        queues: Queues,
        mut capacity: Capacity,
    ) -> io::Result<(Self, Capacity)> {
        // A device tells how much it can inline only by refusing more, or by granting less.
        let pair = loop {
            match with_room(|| Self::create(domain, queues, &mut capacity)) {
                Err(_) if capacity.inline > 0 => {
                    capacity.inline = capacity.inline.saturating_sub(32)
                }
                pair => break pair?,
            }
        };
        pair.enter(id, IBV_QPS_INIT, |_| {})?;
        Ok((pair, capacity))
    }

    fn create(domain: &Domain, queues: Queues, capacity: &mut Capacity) -> io::Result<Self> {
        let has_receives = queues.receives.is_null();
        let mut wanted = ibv_qp_init_attr {
            qp_context: null_mut(),
            send_cq: queues.completions,
            recv_cq: queues.completions,
            srq: queues.receives,
            cap: ibv_qp_cap {
                max_send_wr: capacity.sends as u32,
                max_recv_wr: if has_receives { capacity.receives as u32 } else { 0 },
                // One element is what every device allows, for Reads on iWARP too.
                max_send_sge: 1,
                max_recv_sge: has_receives.into(),
                max_inline_data: capacity.inline as u32,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the domain and the queue are live, and the call returns a new object or null.
        let pair = unsafe {
            let attempt = "cannot make a reliable RDMA queue pair";
            Owned::locking(attempt, || ibv_create_qp(domain.pd.raw(), &mut wanted))?
        };
        capacity.inline = capacity.inline.min(wanted.cap.max_inline_data as usize);
        capacity.sends = capacity.sends.min(wanted.cap.max_send_wr as usize);
        if has_receives {
            capacity.receives = capacity.receives.min(wanted.cap.max_recv_wr as usize);
        }
        Ok(Self(pair))
    }

    pub fn raw(&self) -> *mut ibv_qp {
        self.0.raw()
    }

    pub fn number(&self) -> u32 {
        self.0.qp_num
    }

    /// Moves to `state`, with the attributes that the connection manager has worked out.
    fn enter(&self, id: &Id, state: Type, adjust: impl FnOnce(&mut ibv_qp_attr)) -> io::Result<()> {
        let attempt = "cannot set up an RDMA queue pair";
        let (mut attributes, mask) =
            id.pair_attributes(state).map_err(|error| explain(attempt, error))?;
        adjust(&mut attributes);
        self.0.check()?;
        // SAFETY: the queue pair is live.
        status(attempt, unsafe { ibv_modify_qp(self.raw(), &mut attributes, mask) })
    }

    /// Joins the peer's queue pair, once the handshake has named it.
    pub fn start(&self, id: &Id, reads_in: u8, reads_out: u8) -> io::Result<()> {
        // The access rights are known only now.
        self.enter(id, IBV_QPS_INIT, |_| {})?;
        self.enter(id, IBV_QPS_RTR, |attributes| {
            attributes.max_dest_rd_atomic = reads_in;
            attributes.min_rnr_timer = RNR_TIMER;
        })?;
        self.enter(id, IBV_QPS_RTS, |attributes| {
            attributes.max_rd_atomic = reads_out;
            attributes.timeout = ACK_TIMEOUT;
            attributes.retry_cnt = RETRIES;
            attributes.rnr_retry = RNR_RETRIES;
        })
    }

    /// Valid while the pair lives.
    pub fn send_queue(&self, device: &Device) -> SendQueue {
        let files = device.is_software.then(|| self.0.files());
        let (iwarp, is_siw, invalidates) =
            (device.iwarp, device.is_siw(), device.invalidates.clone());
        SendQueue { pair: self.raw(), files, iwarp, is_siw, invalidates }
    }

    /// Makes the device give back every work request. False if the device is gone.
    pub fn flush(&self) -> bool {
        // SAFETY: the queue pair is live.
        self.0.check().is_ok() && unsafe { flush(self.raw()) }
    }
}

unsafe fn flush(pair: *mut ibv_qp) -> bool {
    without_sigpipe(|| {
        let mut attributes = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..zeroed() };
        ibv_modify_qp(pair, &mut attributes, ibv_qp_attr_mask::IBV_QP_STATE.0 as _) == 0
    })
}

/// A work request, and the element that it is to point to.
pub type WorkRequest = (ibv_send_wr, ibv_sge);

#[derive(Clone)]
pub struct SendQueue {
    pair: *mut ibv_qp,
    /// Where the doorbell is a system call.
    files: Option<Files>,
    iwarp: bool,
    is_siw: bool,
    /// The device's.
    invalidates: Arc<AtomicBool>,
}

// SAFETY: libibverbs may be called from any thread.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// Posts a chain, with one doorbell. The pair must be live, and what the requests name must live
    /// until they finish or the pair is gone.
    #[inline(always)]
    pub unsafe fn post(&self, chain: &mut [WorkRequest]) -> io::Result<()> {
        let (mut first, mut sends) = (null_mut(), 0);
        for (request, element) in chain.iter_mut().rev() {
            use ibv_wr_opcode::{IBV_WR_SEND, IBV_WR_SEND_WITH_INV};
            sends += usize::from(matches!(request.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_INV));
            (request.sg_list, request.next) = (element, first);
            first = request;
        }
        if let Some(files) = &self.files {
            files.check()?;
        }
        stats::add_to_both((&stats::POSTS, 1), (&stats::SENDS, sends));
        if self.is_siw { self.post_on_siw(first) } else { self.ring(first) }
    }

    #[inline(never)]
    unsafe fn post_on_siw(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        without_sigpipe(|| self.ring(first))
    }

    #[inline(always)]
    unsafe fn ring(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        let mut refused = null_mut();
        match ibv_post_send(self.pair, first, &mut refused) {
            0 => Ok(()),
            result => self.recover(result, refused),
        }
    }

    /// `refused` is null, or the first request of the chain that the provider has not taken.
    #[cold]
    unsafe fn recover(&self, result: libc::c_int, refused: *mut ibv_send_wr) -> io::Result<()> {
        let invalidates = |it: &ibv_send_wr| it.opcode == ibv_wr_opcode::IBV_WR_SEND_WITH_INV;
        match status("cannot post to the RDMA device", result) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                doorbell::ring(self.pair, self.iwarp).map_err(|_| error)
            }
            // After a plain Send the peer invalidates its key itself (RFC 8797, section 4.1).
            Err(_) if refused.as_ref().is_some_and(invalidates) => {
                self.invalidates.store(false, Relaxed);
                stats::REMOTE_INVALIDATIONS.take_back_one();
                (*refused).opcode = ibv_wr_opcode::IBV_WR_SEND;
                let mut next = null_mut();
                let result = ibv_post_send(self.pair, refused, &mut next);
                self.recover(result, next)
            }
            result => result,
        }
    }

    /// Fails the pair, which must be live.
    pub unsafe fn fail(&self) {
        if self.files.iter().all(|files| files.check().is_ok()) {
            flush(self.pair);
        }
    }
}

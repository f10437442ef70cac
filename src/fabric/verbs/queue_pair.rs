//! A queue pair, its completion queue, and the states that it goes through.

use super::cm::Id;
use super::domain::Domain;
use super::owned::Owned;
use super::{doorbell, explain, status};
use crate::config::config;
use crate::fabric::MAX_RECEIVES;
use crate::sys::thread::without_sigpipe;
use rdma_sys::ibv_qp_state::*;
use rdma_sys::*;
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::RawFd;
use std::ptr::null_mut;

const SEND_DEPTH: usize = 64;
/// Each slot of the send queue grows by this much, and NICs lock that memory.
pub const INLINE: usize = 256;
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
    pub inline: usize,
}

impl Capacity {
    pub fn wanted(domain: &Domain) -> Self {
        Self {
            sends: SEND_DEPTH.min(domain.device.queue),
            receives: MAX_RECEIVES.min(domain.device.queue),
            inline: INLINE.min(config().device_limits.inline),
        }
    }
}

pub struct Completions {
    queue: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
}

impl Completions {
    pub fn new(domain: &Domain, capacity: Capacity) -> io::Result<Self> {
        // Every work request may complete at once, when the queue pair fails.
        let entries = capacity.sends + capacity.receives;
        let (context, attempt) =
            (domain.device.context.raw(), "cannot make an RDMA completion queue");
        // SAFETY: the context is live, and each call returns a new object or null.
        unsafe {
            let channel = Owned::new(attempt, ibv_create_comp_channel(context))?;
            let make = || ibv_create_cq(context, entries as _, null_mut(), channel.raw(), 0);
            Ok(Self { queue: crate::pool::with_room(|| Owned::new(attempt, make()))?, channel })
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.channel.fd
    }

    #[inline]
    pub fn poll<'a>(&self, batch: &'a mut [MaybeUninit<ibv_wc>]) -> io::Result<&'a [ibv_wc]> {
        let start = batch.as_mut_ptr().cast();
        // SAFETY: the device fills as many entries as it says, and no more than there are.
        unsafe {
            let count = usize::try_from(ibv_poll_cq(self.queue.raw(), batch.len() as _, start));
            let count = count.map_err(|_| io::Error::other("the RDMA completion queue failed"))?;
            Ok(std::slice::from_raw_parts(start, count))
        }
    }

    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        status("cannot wait for the RDMA device", unsafe { ibv_req_notify_cq(self.queue.raw(), 0) })
    }

    /// Takes a wake-up from a descriptor that is readable.
    pub fn acknowledge(&self) -> io::Result<()> {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is live, and has this one queue.
        unsafe {
            let result = ibv_get_cq_event(self.channel.raw(), &mut queue, &mut context);
            status("the RDMA device was removed", result)?;
            ibv_ack_cq_events(queue, 1);
        }
        Ok(())
    }
}

pub struct QueuePair(Owned<ibv_qp>);

impl QueuePair {
    /// A queue pair that is ready for receives, and how much of `capacity` it has.
    pub fn new(
        id: &Id,
        domain: &Domain,
        completions: &Completions,
        mut capacity: Capacity,
    ) -> io::Result<(Self, Capacity)> {
        // A device tells how much it can inline only by refusing more, or by granting less.
        let pair = loop {
            match crate::pool::with_room(|| Self::create(domain, completions, &mut capacity)) {
                Err(_) if capacity.inline > 0 => {
                    capacity.inline = capacity.inline.saturating_sub(32)
                }
                pair => break pair?,
            }
        };
        pair.enter(id, IBV_QPS_INIT, |_| {})?;
        Ok((pair, capacity))
    }

    fn create(
        domain: &Domain,
        completions: &Completions,
        capacity: &mut Capacity,
    ) -> io::Result<Self> {
        let mut wanted = ibv_qp_init_attr {
            qp_context: null_mut(),
            send_cq: completions.queue.raw(),
            recv_cq: completions.queue.raw(),
            srq: null_mut(),
            cap: ibv_qp_cap {
                max_send_wr: capacity.sends as u32,
                max_recv_wr: capacity.receives as u32,
                // One element is what every device allows, for Reads on iWARP too.
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: capacity.inline as u32,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the domain and the queue are live, and the call returns a new object or null.
        let pair = unsafe {
            let attempt = "cannot make a reliable RDMA queue pair";
            Owned::new(attempt, ibv_create_qp(domain.pd.raw(), &mut wanted))?
        };
        capacity.inline = capacity.inline.min(wanted.cap.max_inline_data as usize);
        capacity.sends = capacity.sends.min(wanted.cap.max_send_wr as usize);
        capacity.receives = capacity.receives.min(wanted.cap.max_recv_wr as usize);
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

    /// What the requests name must live until they finish or the pair is gone.
    #[inline]
    pub unsafe fn post_send(&self, first: *mut ibv_send_wr, iwarp: bool) -> io::Result<()> {
        match status(
            "cannot post to the RDMA device",
            ibv_post_send(self.raw(), first, &mut null_mut()),
        ) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                doorbell::ring(self.raw(), iwarp).map_err(|_| error)
            }
            result => result,
        }
    }

    /// Makes the device give back every work request. False if the device is gone.
    pub fn flush(&self) -> bool {
        // SAFETY: the structure is plain data, and the queue pair is live.
        without_sigpipe(|| unsafe {
            let mut attributes = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..zeroed() };
            ibv_modify_qp(self.raw(), &mut attributes, ibv_qp_attr_mask::IBV_QP_STATE.0 as _) == 0
        })
    }
}

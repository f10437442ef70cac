//! What a send queue is asked to do, and the work requests for it.

use super::domain::{Buffer, Exposure};
use super::pieces::Pieces;
use super::queue_pair::WorkRequest;
use crate::fabric::rdma_core::ibverbs::*;
use crate::pool::{Heap, Span};
use crate::stats;
use crate::wire::rpcrdma::Segment;
use rdma_sys::ibv_wr_opcode::*;

/// siw fetches a payload of up to this length by its address while a doorbell's system call lasts. If
/// its own thread takes the work in that time, the fetch fails and ends the link (`siw_try_1seg`).
pub const SIW_SHORT_PAYLOAD: usize = 32;

pub enum Work {
    /// A Send that waits for a slot or a buffer.
    Message(Heap),
    Buffered(Buffer),
    Write(Buffer, Segment),
    /// iWARP delivers a Read's data as a Write, which needs a registration that allows one.
    Read {
        _open: Option<Exposure>,
        into: Buffer,
        from: Segment,
    },
    /// A Write or a Read that is posted in pieces. Later work waits for it.
    Pieces(Box<Pieces>),
    /// The peer's device answers it by itself.
    Probe,
    Bind {
        bind: bind_mw_t,
        _held: Option<Span>,
    },
    Invalidate(u32),
}

// SAFETY: the pointers of a bind are to objects of libibverbs, which any thread may use.
unsafe impl Send for Work {}

#[inline(always)]
pub fn request(opcode: Type, id: u64, element: ibv_sge) -> WorkRequest {
    // SAFETY: the structure is plain data.
    let mut made = (unsafe { std::mem::zeroed::<ibv_send_wr>() }, element);
    // Some devices take an element of no length to mean 2 GiB.
    (made.0.wr_id, made.0.opcode, made.0.num_sge) = (id, opcode, (element.length > 0).into());
    made
}

#[inline(always)]
pub fn send(id: u64, element: ibv_sge) -> WorkRequest {
    request(IBV_WR_SEND, id, element)
}

pub fn with_invalidate((request, _): &mut WorkRequest, handle: u32) {
    stats::REMOTE_INVALIDATIONS.add(1);
    request.opcode = IBV_WR_SEND_WITH_INV;
    // Soft-iWARP's provider takes the key from here, which others ignore in a Send.
    request.wr.rdma = rdma_t { remote_addr: 0, rkey: handle };
    request.imm_data_invalidated_rkey_union.invalidated_rkey = handle;
}

fn transfer(opcode: Type, id: u64, local: &Buffer, remote: &Segment) -> WorkRequest {
    let mut made = request(opcode, id, local.element());
    made.0.wr.rdma = rdma_t { remote_addr: remote.offset, rkey: remote.handle };
    made
}

impl Work {
    /// For work that has its own memory, or needs none.
    pub fn describe(&self, id: u64) -> WorkRequest {
        let bare = |opcode| request(opcode, id, ibv_sge { addr: 0, length: 0, lkey: 0 });
        match self {
            Self::Buffered(buffer) => send(id, buffer.element()),
            Self::Write(from, to) => {
                stats::WRITES.add(1);
                transfer(IBV_WR_RDMA_WRITE, id, from, to)
            }
            Self::Read { into, from, .. } => {
                stats::READS.add(1);
                transfer(IBV_WR_RDMA_READ, id, into, from)
            }
            Self::Bind { bind, .. } => {
                stats::BINDS.add(1);
                let mut made = bare(IBV_WR_BIND_MW);
                made.0.bind_mw_tso_union.bind_mw = *bind;
                made
            }
            Self::Invalidate(key) => {
                stats::INVALIDATIONS.add(1);
                let mut made = bare(IBV_WR_LOCAL_INV);
                made.0.imm_data_invalidated_rkey_union.invalidated_rkey = *key;
                made
            }
            Self::Message(_) | Self::Pieces(_) | Self::Probe => {
                unreachable!("the send queue has the memory for it")
            }
        }
    }
}

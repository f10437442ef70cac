//! Transfers that only show that the peer is there, and has all that was posted before.
//!
//! On iWARP a Send or a Write is complete once TCP has it, which may be before an earlier Read is.
//! Only a Read tells of the peer. A busy siw answers one of no bytes with an error, so rdmarpc
//! peers give each other a few bytes to read.

use super::domain::{Domain, Exposure};
use super::queue_pair::WorkRequest;
use super::work::{SIW_SHORT_PAYLOAD, request};
use crate::fabric::rdma_core::ibverbs::*;
use crate::pool;
use crate::wire::private_data::ProbeTarget;
use std::io;

const LEN: usize = 64;
const _: () = assert!(LEN > SIW_SHORT_PAYLOAD);

/// Zeros that peers may read, and as many bytes for our own Reads to land in.
pub struct ProbeMemory {
    source: Exposure,
    sink: Exposure,
}

impl ProbeMemory {
    pub fn new(domain: &Domain) -> io::Result<Self> {
        let expose = |access| {
            let span = pool::allocate(LEN)?;
            span.write(0, &[0; LEN]);
            domain.open(&span, access)
        };
        Ok(Self {
            source: expose(ibv_access_flags::IBV_ACCESS_REMOTE_READ)?,
            sink: expose(ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)?,
        })
    }

    pub fn target(&self) -> ProbeTarget {
        ProbeTarget { key: self.source.region.rkey, address: self.source.region.addr as u64 }
    }
}

#[derive(Clone, Copy)]
pub enum Probe {
    /// Where a completion comes from the peer, or no Read is allowed.
    EmptyWrite,
    /// For a standard iWARP peer that is idle.
    EmptyRead,
    Read(ProbeTarget, ibv_sge),
}

impl Probe {
    pub fn read(target: ProbeTarget, memory: &ProbeMemory) -> Self {
        let sink = &memory.sink.region;
        Self::Read(target, ibv_sge { addr: sink.addr as u64, length: LEN as u32, lkey: sink.lkey })
    }

    /// `any` is an element with a valid key.
    pub fn describe(self, id: u64, any: ibv_sge) -> WorkRequest {
        let empty = ibv_sge { length: 0, ..any };
        match self {
            Self::EmptyWrite => request(ibv_wr_opcode::IBV_WR_RDMA_WRITE, id, empty),
            Self::EmptyRead => {
                let mut read = request(ibv_wr_opcode::IBV_WR_RDMA_READ, id, empty);
                // siw takes no Read without an element.
                read.0.num_sge = 1;
                read
            }
            Self::Read(ProbeTarget { key, address }, sink) => {
                let mut read = request(ibv_wr_opcode::IBV_WR_RDMA_READ, id, sink);
                read.0.wr.rdma = rdma_t { remote_addr: address, rkey: key };
                read
            }
        }
    }
}

//! Finding services: the netconfig database, addresses, and rpcbind (RFC 1833).

pub mod address;
pub mod broadcast;
mod channel;
pub mod lookup;
mod message;
pub mod netconfig;
pub mod nettype;
pub mod register;
pub mod reserved;
pub mod socket;

use crate::abi::error::RpcError;
use crate::abi::{ClntStat, RPC_RPCBFAILURE, RPC_SYSTEMERROR};
use crate::wire::Malformed;
use std::io;

pub const PORT: u16 = 111;

/// One version of one program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Service {
    pub program: u32,
    pub version: u32,
}

/// The two halves of an `rpc_createerr`.
#[derive(Debug)]
pub struct Failure {
    pub status: ClntStat,
    pub error: RpcError,
}

impl Failure {
    /// The portmapper could not be asked, because of `error`.
    fn portmapper(error: RpcError) -> Self {
        Self { status: RPC_RPCBFAILURE, error }
    }
}

impl From<RpcError> for Failure {
    fn from(error: RpcError) -> Self {
        Self { status: error.status, error }
    }
}

impl From<ClntStat> for Failure {
    fn from(status: ClntStat) -> Self {
        RpcError::new(status).into()
    }
}

impl From<Malformed> for Failure {
    fn from(malformed: Malformed) -> Self {
        message::undecodable(malformed).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        RpcError::io(RPC_SYSTEMERROR, &error).into()
    }
}

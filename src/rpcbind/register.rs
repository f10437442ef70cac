//! Telling this host's rpcbind where services are.
//!
//! Servers unregister from signal handlers, so nothing here takes a lock, not even `malloc`'s.

use super::Service;
use super::channel::{Channel, DEFAULT_TIMEOUT};
use super::message::{self, SET, UNSET};
use crate::abi::error::RpcError;
use crate::wire::Reader;
use std::io::Write;

/// False if the service already has an address on that netid.
pub fn set(service: Service, netid: &[u8], universal: &[u8]) -> Result<bool, RpcError> {
    change(&mut Channel::to_this_host(DEFAULT_TIMEOUT)?, SET, service, netid, universal)
}

/// True if rpcbind agreed for any of `netids`. An empty netid means all.
pub fn unset(service: Service, netids: &[&[u8]]) -> Result<bool, RpcError> {
    let mut channel = Channel::to_this_host(DEFAULT_TIMEOUT)?;
    netids
        .iter()
        .try_fold(false, |any, netid| Ok(change(&mut channel, UNSET, service, netid, b"")? || any))
}

fn change(
    channel: &mut Channel,
    procedure: u32,
    service: Service,
    netid: &[u8],
    universal: &[u8],
) -> Result<bool, RpcError> {
    let mut owner = std::io::Cursor::new([0; 10]);
    // SAFETY: the call has no preconditions.
    write!(owner, "{}", unsafe { libc::geteuid() }).expect("a uid has at most ten digits");
    let owner = &owner.get_ref()[..owner.position() as usize];
    let results =
        channel.call(3, procedure, message::mapping(service, netid, universal, owner).bytes())?;
    Ok(Reader::new(&results).u32().map_err(message::undecodable)? != 0)
}

//! Questions for a host's rpcbind, or for its portmapper.

pub use super::channel::DEFAULT_TIMEOUT;
use super::channel::{Bytes, Channel, is_other_version};
use super::message::*;
use super::socket::Kind;
use super::{Failure, PORT, Service, address};
use crate::abi::error::RpcError;
use crate::abi::*;
use crate::sys::socket::address_bytes;
use crate::wire::{Malformed, Reader, Writer};
use libc::AF_INET;
use socket2::SockAddr;
use std::ffi::CStr;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

/// Where `service` listens. Like rpcbind, settles for another version of the program.
pub fn find(
    service: Service,
    netid: &CStr,
    kind: Kind,
    host: &CStr,
    timeout: Duration,
) -> Result<SockAddr, Failure> {
    let mut channel = Channel::to_host(kind, host, timeout)?;
    let has_portmapper = kind.family == AF_INET;
    if has_portmapper && std::env::var_os("RPCB_V2FIRST").is_some() {
        match find_by_portmapper(&mut channel, service, kind) {
            Err(failure) if is_other_version(&failure.error) => {}
            outcome => return outcome,
        }
    }
    // A host with several addresses answers with the one nearest to this.
    let asked =
        address::to_universal(channel.server.family().into(), address_bytes(&channel.server));
    let question = mapping(service, netid.to_bytes(), &asked.unwrap_or_default(), b"");
    let results = match channel.call_newest(GETADDR, question.bytes()) {
        Err(error) if has_portmapper && is_other_version(&error) => {
            return find_by_portmapper(&mut channel, service, kind);
        }
        outcome => outcome?,
    };
    match Reader::new(&results).opaque()? {
        b"" => Err(RPC_PROGNOTREGISTERED.into()),
        universal => Ok(answered(kind, universal, &channel.server)?),
    }
}

fn answered(kind: Kind, universal: &[u8], source: &SockAddr) -> Result<SockAddr, RpcError> {
    let address = address::from_universal(kind.family, universal);
    Ok(address::as_seen_from(address.ok_or(RpcError::new(RPC_N2AXLATEFAILURE))?, source))
}

fn find_by_portmapper(
    channel: &mut Channel,
    service: Service,
    kind: Kind,
) -> Result<SockAddr, Failure> {
    let port = ask_port(channel, service, kind.protocol as u32)?;
    Ok(on_port(&channel.server, port))
}

fn on_port(server: &SockAddr, port: u16) -> SockAddr {
    let host = server.as_socket_ipv4().map_or(Ipv4Addr::UNSPECIFIED, |server| *server.ip());
    SocketAddr::from((host, port)).into()
}

fn ask_port(channel: &mut Channel, service: Service, protocol: u32) -> Result<u16, Failure> {
    let question = [service.program, service.version, protocol, 0].map(u32::to_be_bytes);
    let results = channel.call(PORTMAP, GETADDR, question.as_flattened());
    match results.and_then(|results| read_port(&mut Reader::new(&results)).map_err(undecodable)) {
        Ok(0) => Err(RPC_PROGNOTREGISTERED.into()),
        outcome => outcome.map_err(Failure::portmapper),
    }
}

fn read_port(reader: &mut Reader) -> Result<u16, Malformed> {
    reader.u32()?.try_into().or(Err(Malformed("a port is too large")))
}

fn portmapper(kind: Kind, host: Ipv4Addr, timeout: Duration) -> Result<Channel, RpcError> {
    Channel::open(kind, SocketAddr::from((host, PORT)).into(), timeout, false)
}

pub fn port(host: Ipv4Addr, service: Service, protocol: u32) -> Result<u16, Failure> {
    ask_port(&mut portmapper(Kind::UDP, host, DEFAULT_TIMEOUT)?, service, protocol)
}

/// An encoded `rpcblist`.
pub fn mappings(kind: Kind, host: &CStr) -> Result<Bytes, Failure> {
    let mut channel = Channel::to_host(kind, host, DEFAULT_TIMEOUT)?;
    channel.call_newest(DUMP, &[]).map_err(Failure::portmapper)
}

/// An encoded `pmaplist`.
pub fn ports(host: Ipv4Addr) -> Result<Bytes, Failure> {
    let mut channel = portmapper(Kind::TCP, host, DEFAULT_TIMEOUT)?;
    channel.call(PORTMAP, DUMP, &[]).map_err(Failure::portmapper)
}

/// Seconds since 1970.
pub fn time(kind: Kind, host: &CStr) -> Result<u32, Failure> {
    let mut channel = Channel::to_host(kind, host, DEFAULT_TIMEOUT)?;
    Ok(Reader::new(&channel.call_newest(GETTIME, &[])?).u32()?)
}

/// Has this host's rpcbind translate a `struct sockaddr`.
pub fn to_universal(address: &[u8]) -> Result<Vec<u8>, Failure> {
    let mut netbuf = Writer::default();
    netbuf.words([address.len() as u32]).opaque(address);
    let results = Channel::to_this_host(DEFAULT_TIMEOUT)?.call(3, TADDR2UADDR, netbuf.bytes())?;
    Ok(Reader::new(&results).opaque()?.to_vec())
}

/// Has this host's rpcbind translate a universal address.
pub fn from_universal(universal: &[u8]) -> Result<Vec<u8>, Failure> {
    let results = Channel::to_this_host(DEFAULT_TIMEOUT)?.call(
        3,
        UADDR2TADDR,
        Writer::default().opaque(universal).bytes(),
    )?;
    let mut netbuf = Reader::new(&results);
    let _capacity = netbuf.u32()?;
    Ok(netbuf.opaque()?.to_vec())
}

/// A call for rpcbind to pass on.
pub struct RemoteCall {
    pub service: Service,
    pub procedure: u32,
    pub arguments: Vec<u8>,
}

pub struct RemoteReply {
    pub server: SockAddr,
    pub results: Vec<u8>,
}

impl RemoteCall {
    pub(super) fn encode(&self) -> Writer {
        let Service { program, version } = self.service;
        let mut call = Writer::default();
        call.words([program, version, self.procedure]).opaque(&self.arguments);
        call
    }

    pub fn through_rpcbind(
        &self,
        kind: Kind,
        host: &CStr,
        timeout: Duration,
    ) -> Result<RemoteReply, Failure> {
        let mut channel = Channel::to_host(kind, host, timeout).map_err(Failure::portmapper)?;
        channel.retry = Duration::from_secs(15);
        let results = channel.call_newest(CALLIT, self.encode().bytes())?;
        RemoteReply::decode(3, kind, &results, &channel.server)
    }

    pub fn through_portmapper(
        &self,
        host: Ipv4Addr,
        timeout: Duration,
    ) -> Result<RemoteReply, Failure> {
        let mut channel = portmapper(Kind::UDP, host, timeout).map_err(Failure::portmapper)?;
        channel.retry = Duration::from_secs(3);
        let results = channel.call(PORTMAP, CALLIT, self.encode().bytes())?;
        RemoteReply::decode(PORTMAP, Kind::UDP, &results, &channel.server)
    }
}

impl RemoteReply {
    pub(super) fn decode(
        version: u32,
        kind: Kind,
        results: &[u8],
        source: &SockAddr,
    ) -> Result<Self, Failure> {
        let mut reader = Reader::new(results);
        let server = match version {
            PORTMAP => on_port(source, read_port(&mut reader)?),
            _ => answered(kind, reader.opaque()?, source)?,
        };
        Ok(Self { server, results: reader.opaque()?.to_vec() })
    }
}

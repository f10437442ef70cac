//! A call to the rpcbind of every host on the attached networks.

use super::PORT;
use super::channel::MAX_DATAGRAM;
use super::lookup::{RemoteCall, RemoteReply};
use super::message::{self, CALLIT, PORTMAP};
use super::netconfig::Entry;
use super::socket::Kind;
use crate::abi::*;
use crate::sys::network::{InterfaceFlags, interface_addresses};
use crate::wire::Writer;
use crate::{log, sys};
use libc::{AF_INET, AF_INET6, c_int};
use socket2::Socket;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

/// The group that rpcbind joins on each IPv6 link.
const GROUP: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x202);

struct Network {
    entry: Entry,
    kind: Kind,
    socket: UdpSocket,
    targets: Vec<SocketAddr>,
}

impl Network {
    fn open(entry: Entry) -> Option<Self> {
        let kind = Kind::of_entry(&entry).filter(|kind| kind.protocol == libc::IPPROTO_UDP)?;
        let targets = Some(targets(kind.family)).filter(|targets| !targets.is_empty())?;
        let socket: Socket = kind.open(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK).ok()?;
        socket.set_broadcast(true).ok()?;
        Some(Self { entry, kind, socket: socket.into(), targets })
    }

    /// Some IPv4 hosts have only a portmapper. The others answer twice.
    fn versions(&self) -> &'static [u32] {
        if self.kind.family == AF_INET { &[3, PORTMAP] } else { &[3] }
    }
}

/// One address for each interface that is up and can reach all its neighbours.
fn targets(family: c_int) -> Vec<SocketAddr> {
    let mut targets: Vec<_> = (interface_addresses().into_iter().flatten())
        .filter(|own| own.flags.contains(InterfaceFlags::UP))
        .filter_map(|own| match (family, own.address) {
            (AF_INET, SocketAddr::V4(_)) => Some(SocketAddr::new(own.broadcast?, PORT)),
            (AF_INET6, SocketAddr::V6(_)) if own.flags.contains(InterfaceFlags::MULTICAST) => {
                Some(SocketAddrV6::new(GROUP, PORT, 0, own.index).into())
            }
            _ => None,
        })
        .collect();
    targets.sort();
    targets.dedup();
    targets
}

pub struct Broadcast {
    networks: Vec<Network>,
    /// Each version's xid is this plus the version.
    xid: u32,
    credentials: Vec<u8>,
    call: Writer,
}

impl Broadcast {
    /// `credentials` are an encoded credential and verifier.
    pub fn new(
        entries: Vec<Entry>,
        credentials: Vec<u8>,
        call: &RemoteCall,
    ) -> Result<Self, ClntStat> {
        let networks: Vec<_> = entries.into_iter().filter_map(Network::open).collect();
        if networks.is_empty() {
            return Err(RPC_UNKNOWNPROTO);
        }
        let xid = sys::fresh_number() >> 1;
        Ok(Self { networks, xid, credentials, call: call.encode() })
    }

    /// Succeeds if the call left on any interface.
    pub fn send(&self) -> Result<(), ClntStat> {
        let mut outcome = Err(RPC_CANTSEND);
        for network in &self.networks {
            for &version in network.versions() {
                let call = message::call(
                    self.xid + version,
                    version,
                    CALLIT,
                    &self.credentials,
                    self.call.bytes(),
                );
                for target in &network.targets {
                    match network.socket.send_to(call.bytes(), target) {
                        Ok(_) => outcome = Ok(()),
                        Err(error) => log::error!("cannot broadcast to {target}: {error}"),
                    }
                }
            }
        }
        outcome
    }

    /// Sends again after each of `waits`, which double, until a reply is `enough`.
    pub fn collect(
        &self,
        waits: RangeInclusive<Duration>,
        mut enough: impl FnMut(&Entry, RemoteReply) -> bool,
    ) -> Result<(), ClntStat> {
        let interest = |network: &Network| sys::interest(network.socket.as_raw_fd(), libc::POLLIN);
        let mut fds: Vec<_> = self.networks.iter().map(interest).collect();
        let mut buffer = vec![0; MAX_DATAGRAM];
        let mut wait = *waits.start();
        while wait <= *waits.end() {
            self.send()?;
            let deadline = Instant::now() + wait;
            while Instant::now() < deadline {
                sys::poll(&mut fds, Some(deadline)).or(Err(RPC_CANTRECV))?;
                for (network, _) in self.networks.iter().zip(&fds).filter(|(_, fd)| fd.revents != 0)
                {
                    let reply = self.receive(network, &mut buffer);
                    if reply.is_some_and(|reply| enough(&network.entry, reply)) {
                        return Ok(());
                    }
                }
            }
            wait = (wait * 2).max(Duration::from_millis(1));
        }
        Err(RPC_TIMEDOUT)
    }

    fn receive(&self, network: &Network, buffer: &mut [u8]) -> Option<RemoteReply> {
        let (len, source) = network.socket.recv_from(buffer).ok()?;
        let reply = &buffer[..len];
        let mut versions = network.versions().iter();
        let &version = versions.find(|&version| message::is_reply_to(self.xid + version, reply))?;
        RemoteReply::decode(version, network.kind, message::results(reply).ok()?, &source.into())
            .ok()
    }
}

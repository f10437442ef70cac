//! The connection manager's identifiers. Each begins with a channel of its own.

use super::channel::Channel;
use super::{check_host, ece, explain};
use crate::abi::rdma::*;
use crate::config::config;
use crate::fabric::rdma_core::ibverbs::ibv_copy_qp_attr_from_kern;
use crate::sys::Process;
use crate::sys::socket::{address_bytes, address_from};
use crate::sys::thread::{without_signals, without_sigpipe};
use rdma_sys::{ibv_qp_attr, ibv_qp_state, ibv_qp_type, rdma_cm_event_type};
use std::fmt::Display;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;

/// The kernel reports no event of an identifier whose user value is zero.
const UID: u64 = 1;
const BACKLOG: u32 = 1024;
const RESOLVE_MILLISECONDS: u32 = 4000;

/// What one side says in its half of the handshake.
#[derive(Default)]
pub struct ConnectionParameters {
    pub private_data: Vec<u8>,
    /// The RDMA Reads that this side is to serve at once, and may have in flight.
    pub reads_in: u8,
    pub reads_out: u8,
    pub ece: ece::Options,
}

pub struct Event {
    pub kind: rdma_cm_event_type::Type,
    /// A negative errno, or the reason for a rejection.
    pub status: i32,
    pub parameters: ConnectionParameters,
    /// For a connection request: the new connection, unless it has had to be refused.
    pub connection: Option<Id>,
}

/// Names a device. Kernels before 5.8 give no index.
#[derive(Clone, Copy, PartialEq)]
pub struct DeviceId {
    pub guid: u64,
    pub index: Option<u32>,
}

pub struct Id {
    channel: Arc<Channel>,
    handle: u32,
    process: Process,
    route: Box<Route>,
}

fn kernel_address(address: SocketAddr) -> Address {
    let mut bytes = [0; size_of::<Address>()];
    let address = address.into();
    let given = address_bytes(&address);
    bytes[..given.len()].copy_from_slice(given);
    std::array::from_fn(|index| u32::from_ne_bytes(bytes.as_chunks().0[index]))
}

fn socket_address(address: Address) -> SocketAddr {
    let address = address_from(address.map(u32::to_ne_bytes).as_flattened());
    address.and_then(|address| address.as_socket()).unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())
}

impl Id {
    pub fn new() -> io::Result<Self> {
        check_host()?;
        let (ps, qp_type) = (RDMA_PS_TCP as u16, ibv_qp_type::IBV_QPT_RC as u8);
        let command = |response| CreateId { uid: UID, response, ps, qp_type, reserved: [0; 5] };
        let channel = Channel::open()?;
        let handle = channel.create_id(command);
        let id =
            Self::of(channel, handle.map_err(|it| explain("cannot make an RDMA endpoint", it))?);
        if let Some(tos) = config().tos {
            id.set_option("cannot apply RDMARPC_TOS", RDMA_OPTION_ID_TOS, tos)?;
        }
        Ok(id)
    }

    fn of(channel: Channel, handle: u32) -> Self {
        Self { channel: channel.into(), handle, process: Process::current(), route: Box::default() }
    }

    /// For a command that has no response, and holds no address. siw connects inside it, and a signal
    /// would abandon the attempt.
    fn order<C: Copy>(&self, attempt: impl Display, code: u32, command: C) -> io::Result<()> {
        // SAFETY: the kernel reads at most the command's size, and writes nothing.
        let run = || unsafe { self.channel.run(code, |_| command) };
        without_sigpipe(|| without_signals(run)).map_err(|error| explain(attempt, error))
    }

    pub fn channel(&self) -> &Arc<Channel> {
        &self.channel
    }

    pub fn descriptor(&self) -> RawFd {
        self.channel.descriptor()
    }

    /// Gives up its own channel for one that is shared.
    pub fn move_to(&mut self, channel: &Arc<Channel>) -> io::Result<()> {
        let moved = channel.adopt(self.handle, &self.channel);
        moved.map_err(|error| explain("cannot share an RDMA event channel", error))?;
        self.channel = channel.clone();
        Ok(())
    }

    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    /// Learns the addresses and the device.
    pub fn query(&mut self) -> io::Result<()> {
        let command = |response| Query { response, id: self.handle, option: 0 };
        // SAFETY: the response is a route.
        let route = unsafe { self.channel.run(RDMA_USER_CM_CMD_QUERY_ROUTE, command) };
        *self.route = route.map_err(|error| explain("cannot query an RDMA endpoint", error))?;
        Ok(())
    }

    /// The device that the address or the request led to.
    pub fn device(&self) -> Option<DeviceId> {
        // The index 0 cannot be told from none.
        let index = Some(self.route.ibdev_index).filter(|&index| index != 0);
        (self.port_number() != 0).then_some(DeviceId { guid: self.route.node_guid, index })
    }

    pub fn port_number(&self) -> u8 {
        self.route.port_num
    }

    pub fn local(&self) -> SocketAddr {
        socket_address(self.route.src_addr)
    }

    pub fn peer(&self) -> SocketAddr {
        socket_address(self.route.dst_addr)
    }

    fn set_option<T>(&self, attempt: &str, optname: u32, value: T) -> io::Result<()> {
        let (optval, optlen) = ((&raw const value).expose_provenance() as u64, size_of::<T>() as _);
        let command = SetOption { optval, id: self.handle, level: RDMA_OPTION_ID, optname, optlen };
        // SAFETY: the value is as long as stated, and there is no response.
        unsafe { self.channel.run(RDMA_USER_CM_CMD_SET_OPTION, |_| command) }
            .map_err(|error| explain(attempt, error))
    }

    pub fn bind(&mut self, address: SocketAddr) -> io::Result<()> {
        let attempt = format!("cannot use {address} for RDMA");
        if address.is_ipv6() && address.ip().is_unspecified() {
            self.set_option(&attempt, RDMA_OPTION_ID_AFONLY, 1i32)?;
        }
        let command = BindIp { response: 0, addr: kernel_address(address), id: self.handle };
        self.order(attempt, RDMA_USER_CM_CMD_BIND_IP, command)?;
        self.query()
    }

    pub fn listen(&mut self) -> io::Result<()> {
        self.channel.expect_requests();
        let attempt = format_args!("cannot listen for RDMA at {}", self.local());
        self.order(attempt, RDMA_USER_CM_CMD_LISTEN, Listen { id: self.handle, backlog: BACKLOG })
    }

    pub fn resolve_address(&self, peer: SocketAddr) -> io::Result<()> {
        let (src_addr, dst_addr) = (Address::default(), kernel_address(peer));
        let command =
            ResolveIp { src_addr, dst_addr, id: self.handle, timeout_ms: RESOLVE_MILLISECONDS };
        let attempt = format_args!("no RDMA route to {}", peer.ip());
        self.order(attempt, RDMA_USER_CM_CMD_RESOLVE_IP, command)
    }

    pub fn resolve_route(&self, attempt: &str) -> io::Result<()> {
        let command = ResolveRoute { id: self.handle, timeout_ms: RESOLVE_MILLISECONDS };
        self.order(attempt, RDMA_USER_CM_CMD_RESOLVE_ROUTE, command)
    }

    pub fn connect(
        &self,
        attempt: &str,
        conn_param: ConnParam,
        ece: ece::Options,
    ) -> io::Result<()> {
        let command = Connect { conn_param, id: self.handle, ece, ..Connect::default() };
        self.order(attempt, RDMA_USER_CM_CMD_CONNECT, command)
    }

    /// Answers a request; or, with parameters that are not valid, the response to ours. The events
    /// of an accepted request have the number of its queue pair as the low half of their `uid`.
    pub fn accept(
        &self,
        attempt: &str,
        conn_param: ConnParam,
        ece: ece::Options,
    ) -> io::Result<()> {
        let uid = UID << 32 | u64::from(conn_param.qp_num);
        let command = Accept { uid, conn_param, id: self.handle, ece, ..Accept::default() };
        self.order(attempt, RDMA_USER_CM_CMD_ACCEPT, command)
    }

    /// If this fails, dropping the identifier refuses too.
    pub fn reject(&self, private_data: &[u8]) {
        let private_data_len = private_data.len() as u8;
        let mut command = Reject { id: self.handle, private_data_len, ..Reject::default() };
        command.private_data[..private_data.len()].copy_from_slice(private_data);
        let _ = self.order("", RDMA_USER_CM_CMD_REJECT, command);
    }

    /// It fails harmlessly if there is no connection.
    pub fn disconnect(&self) {
        let _ = self.order("", RDMA_USER_CM_CMD_DISCONNECT, Disconnect { id: self.handle });
    }

    /// What the connection manager has worked out for a queue pair's move to `state`, with its mask.
    pub fn pair_attributes(&self, state: ibv_qp_state::Type) -> io::Result<(ibv_qp_attr, i32)> {
        let command = |response| InitQpAttr { response, id: self.handle, qp_state: state };
        // SAFETY: the response is the kernel's form of the attributes, which are plain data.
        unsafe {
            let given: QpAttr = self.channel.run(RDMA_USER_CM_CMD_INIT_QP_ATTR, command)?;
            let mut attributes = ibv_qp_attr { qp_state: state, ..std::mem::zeroed() };
            ibv_copy_qp_attr_from_kern(&mut attributes, &given);
            Ok((attributes, given.qp_attr_mask as i32))
        }
    }

    pub fn next_event(&self) -> io::Result<Option<Event>> {
        let Some(event) = self.channel.next_event()? else { return Ok(None) };
        // SAFETY: both members are plain data.
        let said = unsafe { event.param.conn };
        let parameters = ConnectionParameters {
            private_data: said.private_data[..said.private_data_len.into()].to_vec(),
            reads_in: said.responder_resources,
            reads_out: said.initiator_depth,
            ece: event.ece,
        };
        let requested = event.event == rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_REQUEST;
        let connection = requested.then(|| self.take_request(event.id)).flatten();
        Ok(Some(Event { kind: event.event, status: event.status, parameters, connection }))
    }

    /// Gives the identifier that a request has brought a channel of its own, or refuses it.
    fn take_request(&self, handle: u32) -> Option<Self> {
        let taken = Channel::open().and_then(|new| new.adopt(handle, &self.channel).map(|()| new));
        let mut id = Self::of(taken.inspect_err(|_| self.channel.destroy_id(handle)).ok()?, handle);
        id.query().ok().map(|()| id)
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if self.is_inherited() {
            self.channel.close()
        } else {
            self.channel.destroy_id(self.handle)
        }
    }
}

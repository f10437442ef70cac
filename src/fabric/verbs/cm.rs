//! librdmacm's identifiers, each with an event channel of its own.

use super::owned::Owned;
use super::{check_host, explain, status};
use crate::config::config;
use crate::sys::socket::address_from;
use libc::{c_int, sockaddr_storage};
use rdma_sys::*;
use socket2::SockAddr;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::ptr::null_mut;

const LEVEL_ID: c_int = 0;
const OPTION_TOS: c_int = 0;
const OPTION_AFONLY: c_int = 2;

/// What a peer said in its half of the handshake.
#[derive(Default)]
pub struct ConnectionParameters {
    pub private_data: Vec<u8>,
    /// The RDMA Reads that it may have in flight, and that it can serve at once.
    pub reads_in: u8,
    pub reads_out: u8,
}

pub struct Event {
    pub kind: rdma_cm_event_type::Type,
    /// A negative errno, or the reason for a rejection.
    pub status: c_int,
    pub parameters: ConnectionParameters,
    /// For a connection request: the new connection, unless there was no descriptor for it.
    pub connection: Option<Id>,
}

pub struct Id {
    id: Owned<rdma_cm_id>,
    channel: Owned<rdma_event_channel>,
}

fn new_channel() -> io::Result<Owned<rdma_event_channel>> {
    // SAFETY: the call returns a new channel or null.
    unsafe { Owned::new("cannot open /dev/infiniband/rdma_cm", rdma_create_event_channel()) }
}

fn socket_address(storage: &sockaddr_storage) -> SocketAddr {
    // SAFETY: librdmacm zeroes the storage before it fills it.
    let bytes = unsafe {
        std::slice::from_raw_parts((&raw const *storage).cast(), size_of::<sockaddr_storage>())
    };
    let address = address_from(bytes).and_then(|address| address.as_socket());
    address.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())
}

impl Id {
    pub fn new() -> io::Result<Self> {
        check_host()?;
        let channel = new_channel()?;
        let (mut id, attempt) = (null_mut(), "cannot make an RDMA endpoint");
        // SAFETY: the channel is live, and on success `id` is a new identifier.
        let id = unsafe {
            let space = rdma_port_space::RDMA_PS_TCP;
            status(attempt, rdma_create_id(channel.raw(), &mut id, null_mut(), space))?;
            Owned::new(attempt, id)?
        };
        let id = Self { id, channel };
        if let Some(tos) = config().tos {
            id.set_option("cannot apply RDMARPC_TOS", OPTION_TOS, tos)?;
        }
        Ok(id)
    }

    pub fn raw(&self) -> *mut rdma_cm_id {
        self.id.raw()
    }

    pub fn descriptor(&self) -> RawFd {
        self.channel.fd
    }

    pub fn is_inherited(&self) -> bool {
        self.id.is_inherited()
    }

    /// The device that the address or the request led to.
    pub fn device(&self) -> Option<&ibv_device> {
        // SAFETY: librdmacm keeps the device open for as long as an identifier uses it.
        unsafe { self.id.verbs.as_ref()?.device.as_ref() }
    }

    pub fn port_number(&self) -> u8 {
        self.id.port_num
    }

    pub fn local(&self) -> SocketAddr {
        // SAFETY: every member of the union is plain bytes.
        socket_address(unsafe { &self.id.route.addr.src_addr_union.src_storage })
    }

    pub fn peer(&self) -> SocketAddr {
        // SAFETY: every member of the union is plain bytes.
        socket_address(unsafe { &self.id.route.addr.dst_addr_union.dst_storage })
    }

    fn set_option<T>(&self, attempt: &str, name: c_int, mut value: T) -> io::Result<()> {
        // SAFETY: the value is as long as stated.
        status(attempt, unsafe {
            rdma_set_option(self.raw(), LEVEL_ID, name, (&raw mut value).cast(), size_of::<T>())
        })
    }

    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let attempt = format!("cannot use {address} for RDMA");
        if address.is_ipv6() && address.ip().is_unspecified() {
            self.set_option::<c_int>(&attempt, OPTION_AFONLY, 0)?;
        }
        let address = SockAddr::from(address);
        // SAFETY: the address is only read.
        status(attempt, unsafe { rdma_bind_addr(self.raw(), address.as_ptr() as *mut _) })
    }

    /// Moves to a new channel, with any events that wait. The kernel refuses a channel to a
    /// process whose credentials have changed since it was opened.
    pub fn reopen(&mut self) -> io::Result<()> {
        self.channel = migrate(&self.id)?;
        Ok(())
    }

    pub fn next_event(&self) -> io::Result<Option<Event>> {
        let mut raw = null_mut();
        // SAFETY: the channel is live.
        if unsafe { rdma_get_cm_event(self.channel.raw(), &mut raw) } != 0 {
            return match io::Error::last_os_error() {
                error if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
                error => Err(explain("cannot read RDMA connection events", error)),
            };
        }
        // SAFETY: the event and its private data live until acknowledged. A request brings a new
        // identifier, which is ours to destroy.
        unsafe {
            let (kind, status, id, said) =
                ((*raw).event, (*raw).status, (*raw).id, (*raw).param.conn);
            let private_data = match said.private_data.is_null() {
                true => &[][..],
                false => std::slice::from_raw_parts(
                    said.private_data.cast(),
                    said.private_data_len.into(),
                ),
            };
            let parameters = ConnectionParameters {
                private_data: private_data.to_vec(),
                reads_in: said.responder_resources,
                reads_out: said.initiator_depth,
            };
            rdma_ack_cm_event(raw);
            let requested = kind == rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_REQUEST;
            let connection = requested.then(|| {
                let id = Owned::new("no connection", id).ok()?;
                Some(Self { channel: migrate(&id).ok()?, id })
            });
            Ok(Some(Event { kind, status, parameters, connection: connection.flatten() }))
        }
    }
}

fn migrate(id: &Owned<rdma_cm_id>) -> io::Result<Owned<rdma_event_channel>> {
    let channel = new_channel()?;
    // SAFETY: both are live, and every event taken so far has been acknowledged.
    status("cannot move an RDMA endpoint", unsafe { rdma_migrate_id(id.raw(), channel.raw()) })?;
    Ok(channel)
}

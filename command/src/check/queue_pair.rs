//! One reliable connection, made with librdmacm and none of the library's code.
//!
//! Only workers use it. Their time limit bounds its waits, and their end releases its objects.

use crate::Outcome;
use libc::c_int;
use rdma_sys::rdma_cm_event_type::*;
use rdmarpc::tool::rdmacm::*;
use socket2::SockAddr;
use std::ffi::CStr;
use std::io;
use std::mem::zeroed;
use std::net::{IpAddr, SocketAddr};
use std::ptr::{null, null_mut};
use std::time::Duration;

const RESOLVE_MILLISECONDS: c_int = 1500;
/// siw sends its MPA reply before it watches the socket, and can miss a Send that comes at once.
const SETTLING: Duration = Duration::from_millis(100);
/// The most work requests in the send queue.
pub const DEPTH: usize = 4;
const MESSAGE_LEN: usize = size_of::<Message>();

pub type Message = [u64; 8];

/// For a call that returns zero, an errno, or -1 with `errno` set.
fn status(call: &str, result: c_int) -> Outcome {
    match result {
        0 => Ok(()),
        ..0 => Err(format!("{call}: {}", io::Error::last_os_error()).into()),
        errno => Err(format!("{call}: {}", io::Error::from_raw_os_error(errno)).into()),
    }
}

fn made<T>(call: &str, object: *mut T) -> Outcome<*mut T> {
    status(call, -c_int::from(object.is_null())).map(|()| object)
}

/// An identifier of the connection manager.
pub struct Id(*mut rdma_cm_id);

impl Id {
    fn new() -> Outcome<Self> {
        let mut id = null_mut();
        // SAFETY: the channel is live, and `id` is valid to write.
        unsafe {
            let channel = made("rdma_create_event_channel", rdma_create_event_channel())?;
            let space = rdma_port_space::RDMA_PS_TCP;
            status("rdma_create_id", rdma_create_id(channel, &mut id, null_mut(), space))?;
        }
        Ok(Self(id))
    }

    /// The identifier that the next event is about.
    fn expect(&self, wanted: rdma_cm_event_type::Type) -> Outcome<Self> {
        let mut event = null_mut();
        // SAFETY: the channel is live, the event is read before it is acknowledged, and the names
        // of events are static C strings.
        unsafe {
            status("rdma_get_cm_event", rdma_get_cm_event((*self.0).channel, &mut event))?;
            let (kind, code, id) = ((*event).event, (*event).status, (*event).id);
            rdma_ack_cm_event(event);
            let name = CStr::from_ptr(rdma_event_str(kind)).to_string_lossy();
            if kind == wanted { Ok(Self(id)) } else { Err(format!("{name}, status {code}").into()) }
        }
    }

    pub fn resolve(source: Option<IpAddr>, peer: SocketAddr) -> Outcome<Self> {
        let (id, peer) = (Self::new()?, SockAddr::from(peer));
        let source = source.map(|source| SockAddr::from(SocketAddr::new(source, 0)));
        let from = source.as_ref().map_or(null(), SockAddr::as_ptr);
        // SAFETY: the identifier is live, the option is one byte, and the addresses are only read.
        unsafe {
            if let Some(mut tos) = rdmarpc::tool::config().tos {
                // RDMA_OPTION_ID and RDMA_OPTION_ID_TOS.
                status("rdma_set_option", rdma_set_option(id.0, 0, 0, (&raw mut tos).cast(), 1))?;
            }
            let (from, to) = (from as *mut _, peer.as_ptr() as *mut _);
            status("rdma_resolve_addr", rdma_resolve_addr(id.0, from, to, RESOLVE_MILLISECONDS))?;
            id.expect(RDMA_CM_EVENT_ADDR_RESOLVED)?;
            status("rdma_resolve_route", rdma_resolve_route(id.0, RESOLVE_MILLISECONDS))?;
        }
        id.expect(RDMA_CM_EVENT_ROUTE_RESOLVED)
    }

    /// The device that the route leaves by.
    pub fn device(&self) -> Option<String> {
        // SAFETY: librdmacm keeps the device open, and its name is a C string.
        let name =
            unsafe { CStr::from_ptr((*self.0).verbs.as_ref()?.device.as_ref()?.name.as_ptr()) };
        Some(name.to_string_lossy().into_owned())
    }

    /// Returns the port too.
    pub fn listen(address: IpAddr) -> Outcome<(Self, u16)> {
        let (id, address) = (Self::new()?, SockAddr::from(SocketAddr::new(address, 0)));
        // SAFETY: the identifier is live, and the address is only read.
        let port = unsafe {
            status("rdma_bind_addr", rdma_bind_addr(id.0, address.as_ptr() as *mut _))?;
            status("rdma_listen", rdma_listen(id.0, 1))?;
            rdma_get_src_port(id.0)
        };
        Ok((id, u16::from_be(port)))
    }
}

/// Registered memory, which is never freed.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: *mut u8,
    pub rkey: u32,
    mr: *mut ibv_mr,
}

pub struct QueuePair {
    id: Id,
    /// The message to receive, and then the one to send.
    messages: Region,
    send_flags: ibv_send_flags,
}

fn register(id: &Id, bytes: Vec<u8>, access: ibv_access_flags) -> Outcome<Region> {
    let (len, start) = (bytes.len(), bytes.leak().as_mut_ptr());
    let access = access | ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
    // SAFETY: an identifier with a queue pair has a domain, and the memory lasts for good.
    unsafe {
        let mr = made("ibv_reg_mr", ibv_reg_mr((*id.0).pd, start.cast(), len, access.0 as _))?;
        Ok(Region { start, rkey: (*mr).rkey, mr })
    }
}

/// `queue` is live.
unsafe fn complete(queue: *mut ibv_cq) -> Outcome {
    let mut completion: ibv_wc = zeroed();
    loop {
        for _ in 0..256 {
            match ibv_poll_cq(queue, 1, &mut completion) {
                0 => {}
                ..0 => return Err("ibv_poll_cq failed".into()),
                _ if completion.status == ibv_wc_status::IBV_WC_SUCCESS => return Ok(()),
                _ => {
                    let text = CStr::from_ptr(ibv_wc_status_str(completion.status));
                    let (text, vendor) = (text.to_string_lossy(), completion.vendor_err);
                    return Err(format!("{text} (vendor error {vendor:#x})").into());
                }
            }
        }
        // A software device's kernel thread may need this core.
        std::thread::yield_now();
    }
}

impl QueuePair {
    fn new(id: Id) -> Outcome<Self> {
        let create = |inline: usize| {
            // SAFETY: the attributes are plain data. For what is null in them, and for the domain,
            // librdmacm makes its own.
            unsafe {
                let mut wanted: ibv_qp_init_attr = zeroed();
                wanted.qp_type = ibv_qp_type::IBV_QPT_RC;
                wanted.cap = ibv_qp_cap {
                    max_send_wr: DEPTH as u32,
                    max_recv_wr: 2,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: inline as u32,
                };
                let result = rdma_create_qp(id.0, null_mut(), &mut wanted);
                status("rdma_create_qp", result).map(|()| wanted.cap.max_inline_data as usize)
            }
        };
        // Some devices refuse an inline size, and others lower it.
        let send_flags = match create(MESSAGE_LEN).or_else(|_| create(0))? {
            ..MESSAGE_LEN => ibv_send_flags::IBV_SEND_SIGNALED,
            _ => ibv_send_flags::IBV_SEND_SIGNALED | ibv_send_flags::IBV_SEND_INLINE,
        };
        let messages = register(&id, vec![0; 2 * MESSAGE_LEN], ibv_access_flags(0))?;
        let pair = Self { id, messages, send_flags };
        pair.post_receive().map(|()| pair)
    }

    /// `call` is `rdma_connect` or `rdma_accept`.
    fn establish(
        self,
        name: &str,
        call: unsafe fn(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int,
    ) -> Outcome<Self> {
        // SAFETY: the parameters are plain data, and the identifier is live.
        status(name, unsafe {
            let mut parameters: rdma_conn_param = zeroed();
            (parameters.responder_resources, parameters.initiator_depth) = (1, 1);
            (parameters.retry_count, parameters.rnr_retry_count) = (7, 7);
            call(self.id.0, &mut parameters)
        })?;
        self.id.expect(RDMA_CM_EVENT_ESTABLISHED).map(|_| self)
    }

    pub fn connect(resolved: Id) -> Outcome<Self> {
        let pair = Self::new(resolved)?.establish("rdma_connect", rdma_connect)?;
        std::thread::sleep(SETTLING);
        Ok(pair)
    }

    pub fn accept(listener: &Id) -> Outcome<Self> {
        let request = listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST)?;
        Self::new(request)?.establish("rdma_accept", rdma_accept)
    }

    pub fn register(&self, bytes: Vec<u8>, access: ibv_access_flags) -> Outcome<Region> {
        register(&self.id, bytes, access)
    }

    fn post_receive(&self) -> Outcome {
        let Region { start, mr, .. } = self.messages;
        // SAFETY: the region holds a message there, which is not read until it has completed.
        status("ibv_post_recv", unsafe {
            rdma_post_recv(self.id.0, null_mut(), start.cast(), MESSAGE_LEN, mr)
        })
    }

    /// Posts the receive again, so the ends have to send in turn.
    pub fn receive(&self) -> Outcome<Message> {
        // SAFETY: the queue is live, and the device is done with a message that has completed.
        let message = unsafe {
            complete((*self.id.0).recv_cq)?;
            self.messages.start.cast::<Message>().read_unaligned()
        };
        self.post_receive().map(|()| message.map(u64::from_be))
    }

    /// The last Send must have been [finished](Self::finish).
    pub fn send(&self, message: Message) -> Outcome {
        let (Region { start, mr, .. }, flags) = (self.messages, self.send_flags.0 as c_int);
        // SAFETY: the region holds a second message, which only this function writes.
        status("ibv_post_send", unsafe {
            let place = start.add(MESSAGE_LEN);
            place.cast::<Message>().write_unaligned(message.map(u64::to_be));
            rdma_post_send(self.id.0, null_mut(), place.cast(), MESSAGE_LEN, mr, flags)
        })
    }

    /// Posts an RDMA Write of `len` bytes from `offset` on, to the peer's address and key.
    pub fn write(&self, from: Region, offset: usize, len: usize, to: (u64, u32)) -> Outcome {
        let start = from.start.wrapping_add(offset).cast();
        let flags = ibv_send_flags::IBV_SEND_SIGNALED.0 as c_int;
        // SAFETY: the device only reads, and only within the region.
        status("ibv_post_send", unsafe {
            rdma_post_write(self.id.0, null_mut(), start, len, from.mr, flags, to.0, to.1)
        })
    }

    /// Waits for the oldest Send or Write.
    pub fn finish(&self) -> Outcome {
        // SAFETY: the queue is live.
        unsafe { complete((*self.id.0).send_cq) }
    }
}

//! One reliable connection, made with librdmacm and none of the library's code.
//!
//! Only workers use it. Their time limit bounds its waits, and their end releases its objects.

use crate::Outcome;
use libc::c_int;
use rdma_sys::rdma_cm_event_type::*;
use rdmarpc::tool::newer;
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
const EVENT_MILLISECONDS: c_int = 1000;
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

/// The verbs that not every device has.
impl QueuePair {
    /// What the device says of itself, and how many completion vectors it has.
    pub fn device(&self) -> Outcome<(ibv_device_attr, c_int)> {
        // SAFETY: the context is live, and the attributes are plain data.
        unsafe {
            let (context, mut has) = ((*self.id.0).verbs, zeroed());
            status("ibv_query_device", ibv_query_device(context, &mut has))?;
            Ok((has, (*context).num_comp_vectors))
        }
    }

    /// `describe` must name only memory that lasts.
    unsafe fn post(
        &self,
        opcode: ibv_wr_opcode::Type,
        describe: impl FnOnce(&mut ibv_send_wr),
    ) -> Outcome {
        let mut request =
            ibv_send_wr { opcode, send_flags: ibv_send_flags::IBV_SEND_SIGNALED.0, ..zeroed() };
        describe(&mut request);
        status("ibv_post_send", ibv_post_send((*self.id.0).qp, &mut request, &mut null_mut()))
    }

    /// Binds a window of type 2 to `len` new bytes, which the peer may write. Returns its key.
    pub fn bind_window(&self, len: usize) -> Outcome<u32> {
        // SAFETY: the domain is live, and the window and the region last for good.
        let key = unsafe {
            let mw = ibv_alloc_mw((*self.id.0).pd, ibv_mw_type::IBV_MW_TYPE_2);
            let mw = made("ibv_alloc_mw", mw.unwrap_or(null_mut()))?;
            let region = self.register(vec![0; len], ibv_access_flags::IBV_ACCESS_MW_BIND)?;
            let bind_info = ibv_mw_bind_info {
                mr: region.mr,
                addr: region.start as u64,
                length: len as u64,
                mw_access_flags: ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0,
            };
            let rkey = ibv_inc_rkey((*mw).rkey);
            self.post(ibv_wr_opcode::IBV_WR_BIND_MW, |request| {
                request.bind_mw_tso_union.bind_mw = bind_mw_t { mw, rkey, bind_info }
            })?;
            rkey
        };
        self.finish().map(|()| key)
    }

    pub fn invalidate(&self, key: u32) -> Outcome {
        // SAFETY: the request names no memory.
        unsafe {
            self.post(ibv_wr_opcode::IBV_WR_LOCAL_INV, |request| {
                request.imm_data_invalidated_rkey_union.invalidated_rkey = key
            })?
        };
        self.finish()
    }

    /// Like [`send`](Self::send), and invalidates a key of the peer's.
    pub fn send_with_invalidate(&self, message: Message, key: u32) -> Outcome {
        // SAFETY: as in `send`. The element is read before the call returns.
        unsafe {
            let place = self.messages.start.add(MESSAGE_LEN);
            place.cast::<Message>().write_unaligned(message.map(u64::to_be));
            let lkey = (*self.messages.mr).lkey;
            let mut element = ibv_sge { addr: place as u64, length: MESSAGE_LEN as u32, lkey };
            self.post(ibv_wr_opcode::IBV_WR_SEND_WITH_INV, |request| {
                (request.sg_list, request.num_sge) = (&raw mut element, 1);
                request.imm_data_invalidated_rkey_union.invalidated_rkey = key;
            })
        }
    }

    /// Makes another queue pair on a shared receive queue, fails it, and waits for its last-WQE event.
    pub fn await_last_wqe(&self) -> Outcome {
        const LAST_WQE_REACHED: u32 = ibv_event_type::IBV_EVENT_QP_LAST_WQE_REACHED as u32;
        // SAFETY: the identifier's objects are live, and the structures are plain data. The event's
        // type is read as an integer, since the binding's enumeration may lack it.
        unsafe {
            let rdma_cm_id { verbs, pd, send_cq, recv_cq, port_num, .. } = *self.id.0;
            let attr = ibv_srq_attr { max_wr: DEPTH as u32, max_sge: 1, srq_limit: 0 };
            let srq = ibv_create_srq(pd, &mut ibv_srq_init_attr { srq_context: null_mut(), attr });
            let (srq, qp_type) = (made("ibv_create_srq", srq)?, ibv_qp_type::IBV_QPT_RC);
            let cap = ibv_qp_cap { max_send_wr: 1, max_send_sge: 1, ..zeroed() };
            let mut wanted = ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, ..zeroed() };
            let pair = made("ibv_create_qp", ibv_create_qp(pd, &mut wanted))?;
            let first = ibv_qp_attr_mask::IBV_QP_STATE
                | ibv_qp_attr_mask::IBV_QP_PKEY_INDEX
                | ibv_qp_attr_mask::IBV_QP_PORT
                | ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS;
            for (qp_state, mask) in [
                (ibv_qp_state::IBV_QPS_INIT, first),
                (ibv_qp_state::IBV_QPS_ERR, ibv_qp_attr_mask::IBV_QP_STATE),
            ] {
                let mut attributes = ibv_qp_attr { qp_state, port_num, ..zeroed() };
                status("ibv_modify_qp", ibv_modify_qp(pair, &mut attributes, mask.0 as _))?;
            }
            status("fcntl", libc::fcntl((*verbs).async_fd, libc::F_SETFL, libc::O_NONBLOCK))?;
            let mut events =
                libc::pollfd { fd: (*verbs).async_fd, events: libc::POLLIN, revents: 0 };
            let mut event = std::mem::MaybeUninit::<ibv_async_event>::zeroed();
            while libc::poll(&mut events, 1, EVENT_MILLISECONDS) == 1
                && ibv_get_async_event(verbs, event.as_mut_ptr()) == 0
            {
                ibv_ack_async_event(event.as_mut_ptr());
                if (&raw const (*event.as_ptr()).event_type).cast::<u32>().read()
                    == LAST_WQE_REACHED
                {
                    return Ok(());
                }
            }
        }
        Err("no last-WQE event came".into())
    }

    pub fn register_relaxed(&self) -> Outcome {
        let (start, access) = (self.messages.start, newer::IBV_ACCESS_RELAXED_ORDERING);
        // SAFETY: the domain is live, and the memory lasts for good.
        let region = unsafe {
            newer::ibv_reg_mr_iova2(
                (*self.id.0).pd,
                start.cast(),
                MESSAGE_LEN,
                start as u64,
                access,
            )
        };
        made("ibv_reg_mr_iova2", region.ok_or("libibverbs is too old")?).map(drop)
    }

    /// The options that enhanced connection establishment has given the pair.
    pub fn vendor_options(&self) -> Outcome<u32> {
        let mut ece = newer::Ece::default();
        // SAFETY: the pair is live, and `ece` is valid to write.
        let result = unsafe { newer::ibv_query_ece((*self.id.0).qp, &mut ece) };
        status("ibv_query_ece", result.ok_or("libibverbs is too old")?).map(|()| ece.options)
    }
}

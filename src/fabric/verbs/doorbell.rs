//! The doorbell of a software device, for a thread whose credentials have changed.
//!
//! Its provider queues the work, and then tells the kernel by a `write`, which only the credentials
//! that opened the device may make. The same command is open to any by `ioctl`. A hardware doorbell
//! is a store to memory, and never fails.

use crate::abi::rdma::*;
use crate::sys::check;
use rdma_sys::ibv_qp;
use std::io;

/// `sizeof (struct ib_uverbs_send_wr)`, which the kernel checks although there is no such request.
const REQUEST_SIZE: u32 = 56;

#[repr(C)]
struct Invocation(IoctlHeader, [IoctlAttribute; 3]);

/// Has the kernel look at the send queue. `pair` must be live.
#[cold]
pub unsafe fn ring(pair: *mut ibv_qp, iwarp: bool) -> io::Result<()> {
    let command =
        PostSend { qp_handle: (*pair).handle, wqe_size: REQUEST_SIZE, ..PostSend::default() };
    let mut response = 0u32;
    let attribute = |id: u32, len: usize, data: usize| IoctlAttribute {
        attr_id: id as u16,
        len: len as u16,
        flags: UVERBS_ATTR_F_MANDATORY as u16,
        attr_data: 0,
        data: data as u64,
    };
    let header = IoctlHeader {
        length: size_of::<Invocation>() as u16,
        object_id: UVERBS_OBJECT_DEVICE as u16,
        method_id: UVERBS_METHOD_INVOKE_WRITE as u16,
        num_attrs: 3,
        driver_id: if iwarp { RDMA_DRIVER_SIW } else { RDMA_DRIVER_RXE },
        ..IoctlHeader::default()
    };
    let attributes = [
        attribute(UVERBS_ATTR_WRITE_CMD, size_of::<u64>(), IB_USER_VERBS_CMD_POST_SEND as usize),
        attribute(
            UVERBS_ATTR_CORE_IN,
            size_of_val(&command),
            (&raw const command).expose_provenance(),
        ),
        attribute(
            UVERBS_ATTR_CORE_OUT,
            size_of_val(&response),
            (&raw mut response).expose_provenance(),
        ),
    ];
    let request = libc::_IOWR::<IoctlHeader>(RDMA_IOCTL_MAGIC, 1);
    check(libc::ioctl((*(*pair).context).cmd_fd, request, &mut Invocation(header, attributes)))
        .map(drop)
}

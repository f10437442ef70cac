//! Standard RPC-over-RDMA, for peers such as Linux's NFS.

use crate::abi::c_memory::text;
use crate::abi::{Client, RPC_UNKNOWNHOST};
use crate::capi::binding::clnt_create::creating;
use crate::capi::binding::rdma;
use crate::proto::rpcrdma::binding;
use crate::rpcbind::Service;
use crate::sys::{guard, set_errno};
use crate::wire::rpc::Procedure;
use libc::{c_char, c_int};

symbol_version!("RDMARPC_0.1": rdmarpc_clnt_create, rdmarpc_svc_eligible);

/// Like clnt_create with the nettype "rdma", but to the given port (0 is 20049), and with room for
/// replies of largest_reply bytes, headers included (0 is 1 MiB of data). A longer reply fails its
/// call, which is not made again. Returns NULL and sets rpc_createerr on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_create(
    host: *const c_char,
    port: u16,
    program: u32,
    version: u32,
    largest_reply: usize,
) -> *mut Client {
    guard(std::ptr::null_mut, || {
        creating(|| {
            let host = text(host).ok_or(RPC_UNKNOWNHOST)?;
            rdma::connect(host, port, Service { program, version }, largest_reply, None)
        })
    })
}

/// Lets count strings or variable-length opaque items in a procedure's results go straight into the
/// Write chunks of standard clients. gaps[i] is the number of encoded bytes before item i, from the
/// start of the results or the end of the item before. NFS needs no such call. Returns 0, or -1
/// with errno EINVAL if there are no gaps or one is not a multiple of four.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_eligible(
    program: u32,
    version: u32,
    procedure: u32,
    gaps: *const u32,
    count: usize,
) -> c_int {
    guard(
        || -1,
        || {
            let gaps = if gaps.is_null() { &[] } else { std::slice::from_raw_parts(gaps, count) };
            if gaps.is_empty() || gaps.iter().any(|gap| gap % 4 != 0) {
                set_errno(libc::EINVAL);
                return -1;
            }
            binding::declare(Procedure { program, version, number: procedure }, gaps);
            0
        },
    )
}

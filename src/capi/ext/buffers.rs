//! Memory that is sent and received in place.

use crate::abi::{Client, SvcXprt};
use crate::capi::client;
use crate::capi::server::{LEND_ALL, SlotRef, Xprt};
use crate::pool;
use crate::sys::{guard, set_errno};
use libc::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

symbol_version!("RDMARPC_0.1": rdma_buf_alloc, rdma_buf_free, rdmarpc_clnt_lend, rdmarpc_svc_lend);

/// Allocates memory that xdr_bytes and xdr_opaque send over RDMA without a copy. Leave it unchanged
/// from when it is encoded until the call or svc_sendreply returns. It is ordinary memory on other
/// transports, and where there is no device. Returns NULL with errno ENOMEM if there is none left.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdma_buf_alloc(size: usize) -> *mut c_void {
    guard(|| None, || pool::allocate(size).ok().map(pool::lend)).map_or_else(
        || {
            set_errno(libc::ENOMEM);
            null_mut()
        },
        <*mut u8>::cast,
    )
}

/// Frees memory from rdma_buf_alloc, or data that xdr_bytes has allocated. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_buf_free(buffer: *mut c_void) {
    guard(|| (), || pool::release(buffer.cast()));
}

fn switch(flag: Option<&AtomicBool>, on: c_int) -> c_int {
    let Some(flag) = flag else {
        set_errno(libc::EINVAL);
        return -1;
    };
    flag.store(on != 0, Ordering::Relaxed);
    0
}

/// While on, xdr_bytes does not copy large results that came over RDMA or shared memory: where it
/// would have called malloc, it returns the memory that they arrived in. Release such results with
/// clnt_freeres, xdr_free or rdma_buf_free, never with free. Returns 0, or -1 with errno EINVAL.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_lend(client: *mut Client, on: c_int) -> c_int {
    switch(client::private_of(client).map(|private| &private.handle.lend), on)
}

/// Like rdmarpc_clnt_lend, for arguments that came over RDMA, which svc_freeargs releases.
/// A listener passes the choice on to its later connections. NULL stands for every transport.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_lend(xprt: *mut SvcXprt, on: c_int) -> c_int {
    let endpoint = SlotRef::endpoint_of(xprt);
    let own = endpoint.as_deref().and_then(Xprt::of).map(|xprt| &xprt.lend);
    switch(if xprt.is_null() { Some(&LEND_ALL) } else { own }, on)
}

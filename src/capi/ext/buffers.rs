//! Memory that is sent and received in place.

use super::fail_with;
use crate::abi::{Client, SvcXprt};
use crate::capi::client;
use crate::capi::server::{ANY_LENDS, LEND_ALL, SlotRef, Xprt};
use crate::fabric::shm;
use crate::pool;
use crate::sys::{guard, set_errno};
use libc::{c_char, c_int, c_void};
use std::cell::RefCell;
use std::ffi::CString;
use std::io;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};

symbol_version!("RDMARPC_0.1": rdma_buf_alloc, rdma_buf_free, rdmarpc_clnt_lend, rdmarpc_svc_lend);
symbol_version!("RDMARPC_0.2": rdmarpc_buf_register, rdmarpc_buf_deregister, rdmarpc_buf_reason);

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

fn status(action: impl FnOnce() -> io::Result<()>) -> c_int {
    let Err(error) = guard(|| Err(io::ErrorKind::Other.into()), action) else { return 0 };
    fail_with(error.raw_os_error().unwrap_or(libc::EIO))
}

/// Has XDR send items in this range of the program's own memory as it does those from
/// rdma_buf_alloc. Keep it mapped until it has been deregistered. Returns 0, or -1 with errno EINVAL
/// for an empty range, ENOMEM for one that is not mapped, or EEXIST for one that overlaps another.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_buf_register(start: *mut c_void, size: usize) -> c_int {
    status(|| pool::program::register(start.cast(), size))
}

/// Undoes rdmarpc_buf_register. Returns 0, or -1 with errno EINVAL if no range has that start, or
/// EBUSY while a call or a reply is using it.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdmarpc_buf_deregister(start: *mut c_void) -> c_int {
    status(|| pool::program::deregister(start.cast()))
}

/// Why data at this address is copied although it goes over RDMA, or NULL if it is in a registered
/// range and no cause has been found. The text lasts until the thread asks again.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdmarpc_buf_reason(address: *const c_void) -> *const c_char {
    thread_local! {
        static TEXT: RefCell<CString> = RefCell::default();
    }
    let reason = || {
        let text = CString::new(pool::program::reason(address.addr())?).ok()?;
        TEXT.set(text);
        Some(TEXT.with_borrow(|text| text.as_ptr()))
    };
    guard(|| None, reason).unwrap_or(null())
}

fn switch(flag: Option<&AtomicBool>, on: c_int) -> c_int {
    let Some(flag) = flag else { return fail_with(libc::EINVAL) };
    flag.store(on != 0, Ordering::Relaxed);
    0
}

/// While on, xdr_bytes does not copy large results that came over RDMA or shared memory: where it
/// would have called malloc, it returns the memory that they arrived in. On any transport, items of
/// 4 KiB or more are then aligned for O_DIRECT. Release results with clnt_freeres, xdr_free or
/// rdma_buf_free, never with free. Returns 0, or -1 with errno EINVAL.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_lend(client: *mut Client, on: c_int) -> c_int {
    switch(client::private_of(client).map(|private| &private.handle.lend), on)
}

/// Like rdmarpc_clnt_lend, for arguments, which svc_freeargs releases.
/// A listener passes the choice on to its later connections. NULL stands for every transport.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_lend(xprt: *mut SvcXprt, on: c_int) -> c_int {
    let endpoint = SlotRef::endpoint_of(xprt);
    let own = endpoint.as_deref().and_then(Xprt::of).map(|xprt| &xprt.lend);
    let flag = if xprt.is_null() { Some(&LEND_ALL) } else { own };
    let status = switch(flag, on);
    if flag.is_some() {
        ANY_LENDS.fetch_or(on != 0, Ordering::Relaxed);
        shm::LENDS_ARGUMENTS.store(on != 0 || LEND_ALL.load(Ordering::Relaxed), Ordering::Relaxed);
    }
    status
}

//! Asking what carries the calls, and what it has cost.

use crate::abi::c_memory::text;
use crate::abi::{Client, SvcXprt};
use crate::capi::client;
use crate::capi::server::SlotRef;
use crate::stats;
use crate::sys::{guard, set_errno};
use libc::c_char;
use std::ptr::null;

symbol_version!("RDMARPC_0.1": rdmarpc_clnt_transport, rdmarpc_clnt_reason, rdmarpc_svc_transport);
symbol_version!("RDMARPC_0.1": rdmarpc_counter, rdmarpc_counter_name);

/// What carries a handle's calls now: "rdma", "shm", "rsocket", "tcp" (also for a local socket),
/// "udp" or "raw". Returns NULL for a handle that this library did not make.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_transport(client: *mut Client) -> *const c_char {
    guard(null, || {
        client::private_of(client)
            .map_or(null(), |private| private.handle.channel.calls().status().0.as_ptr())
    })
}

/// Why it is that transport, as one line for people to read. The handle owns the text.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_reason(client: *mut Client) -> *const c_char {
    guard(null, || {
        client::private_of(client)
            .map_or(null(), |private| private.text(&private.handle.channel.calls().status().1))
    })
}

/// What carried the current call of a transport, named as by rdmarpc_clnt_transport.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_svc_transport(xprt: *mut SvcXprt) -> *const c_char {
    let slot = SlotRef::is_ours(xprt).then(|| SlotRef::of(xprt)).flatten();
    guard(null, || slot.and_then(SlotRef::transport).map_or(null(), |name| name.as_ptr()))
}

/// A counter of this process, such as "registrations" or "copied_bytes". Returns UINT64_MAX with
/// errno EINVAL if there is none of that name.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_counter(name: *const c_char) -> u64 {
    let Some((_, value)) = stats::readings().find(|(known, _)| Some(*known) == text(name)) else {
        set_errno(libc::EINVAL);
        return u64::MAX;
    };
    value
}

/// The name of each counter from index 0 on, and then NULL.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdmarpc_counter_name(index: usize) -> *const c_char {
    stats::readings().nth(index).map_or(null(), |(name, _)| name.as_ptr())
}

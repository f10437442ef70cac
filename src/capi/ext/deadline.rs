//! Calls that end by a time which nothing moves.

use super::fail_with;
use crate::abi::Client;
use crate::capi::client;
use crate::sys::{Time, guard};
use libc::{c_int, timespec};
use std::time::Duration;

symbol_version!("RDMARPC_0.3": rdmarpc_clnt_deadline);

/// Has this thread's next call on the handle time out at this time of CLOCK_MONOTONIC, whatever it is
/// waiting for then, in place of its timeout. NULL withdraws that. Returns 0, or -1 with errno EINVAL.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdmarpc_clnt_deadline(
    client: *mut Client,
    deadline: *const timespec,
) -> c_int {
    let set = || {
        let time = match deadline.as_ref() {
            None => None,
            Some(&timespec { tv_sec: seconds @ 0.., tv_nsec: nanoseconds @ 0..1_000_000_000 }) => {
                let seconds = u32::try_from(seconds).unwrap_or(u32::MAX);
                Some(Time::ZERO + Duration::new(seconds.into(), nanoseconds as u32))
            }
            Some(_) => return None,
        };
        client::private_of(client)?.handle.set_deadline(time);
        Some(0)
    };
    guard(|| None, set).unwrap_or_else(|| fail_with(libc::EINVAL))
}

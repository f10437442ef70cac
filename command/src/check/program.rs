//! The RPC program of the check, and what its client and its server share.

use super::measure;
use crate::Outcome;
use libc::{c_char, c_int, c_uint, c_void};
use rdmarpc::tool;
use std::ffi::CStr;
use std::{env, io};

/// From the range for users. It is never registered with rpcbind.
pub const PROGRAM: u32 = 0x2052_4443;
pub const VERSION: u32 = 1;

/// Checks the call's data, and returns as much as it asks for.
pub const EXCHANGE: u32 = 1;
/// Returns the server's [`COUNTED`], as hypers.
pub const COUNTERS: u32 = 2;
/// Keeps the server busy for a moment.
pub const PAUSE: u32 = 3;
pub const CHANGE_CREDENTIALS: u32 = 4;

/// Longer than the longest chunk, so that a message of this length travels in pieces.
pub const LONGEST_DATA: usize = 17 << 20;

pub const COUNTED: [&CStr; 9] = [
    c"upgrades",
    c"failovers",
    c"sends",
    c"reads",
    c"writes",
    c"registrations",
    c"outgrown_replies",
    c"copied_bytes",
    c"sleeps",
];

pub type XdrRoutine = unsafe extern "C-unwind" fn(*mut c_void, *mut Body) -> c_int;

unsafe extern "C-unwind" {
    fn xdr_u_int(xdrs: *mut c_void, value: *mut c_uint) -> c_int;
    fn xdr_bytes(xdrs: *mut c_void, data: *mut *mut u8, len: *mut c_uint, most: c_uint) -> c_int;
    fn rdma_buf_alloc(size: usize) -> *mut u8;
    fn rdma_buf_free(buffer: *mut u8);
    fn rdmarpc_counter(name: *const c_char) -> u64;
}

/// The arguments and the results of every procedure.
#[repr(C)]
pub struct Body {
    /// Where in the pattern the data starts.
    pub offset: u32,
    pub reply_len: u32,
    /// In a call, whether to compare every byte. In a reply, whether the call's were right.
    pub flag: u32,
    data: *mut u8,
    len: c_uint,
    decoded: bool,
}

impl Body {
    /// To encode, while `data` lasts.
    pub fn of(data: &[u8], offset: u32, reply_len: u32, flag: bool) -> Self {
        let (data, len) = (data.as_ptr().cast_mut(), data.len() as c_uint);
        Self { offset, reply_len, flag: flag.into(), data, len, decoded: false }
    }

    /// To decode into.
    pub fn empty() -> Self {
        Self { offset: 0, reply_len: 0, flag: 0, data: std::ptr::null_mut(), len: 0, decoded: true }
    }

    /// What has been decoded.
    pub fn data(&self) -> &[u8] {
        match self.decoded && !self.data.is_null() {
            // SAFETY: `xdr_bytes` has allocated that many bytes, which last until the drop.
            true => unsafe { std::slice::from_raw_parts(self.data, self.len as usize) },
            false => &[],
        }
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        if self.decoded {
            // SAFETY: it is null, or what `xdr_bytes` has allocated or lent.
            unsafe { rdma_buf_free(self.data) };
        }
    }
}

/// `xdrs` is a stream, and `body` is valid.
pub unsafe extern "C-unwind" fn xdr_body(xdrs: *mut c_void, body: *mut Body) -> c_int {
    let Body { offset, reply_len, flag, data, len, .. } = &mut *body;
    let words = [offset, reply_len, flag].into_iter().all(|word| xdr_u_int(xdrs, word) != 0);
    (words && xdr_bytes(xdrs, data, len, LONGEST_DATA as c_uint) != 0).into()
}

/// How both ends of a step are set up.
#[derive(Clone, Copy, Default)]
pub struct Setup {
    /// The longest data in a call or a reply.
    pub len: usize,
    pub never_poll: bool,
    /// Data is sent from `rdma_buf_alloc` memory, and is lent where it arrives.
    pub in_place: bool,
}

impl Setup {
    /// For a worker that has not called the library yet. Returns the pattern, which lasts for good.
    pub fn apply(&self, listen: Option<String>) -> Outcome<&'static [u8]> {
        let settings = [
            ("RDMARPC_TRANSPORT", "rdma".into()),
            ("RDMARPC_THREADS", "0".into()),
            ("RDMARPC_MAX_MESSAGE", (self.len + (1 << 16)).to_string()),
            ("RDMARPC_LISTEN", listen.unwrap_or_default()),
        ];
        // The survey has warned of misspelt names, and every worker would do so again.
        let misspelt = env::vars_os().map(|(name, _)| name).filter(|name| {
            let name = name.to_string_lossy();
            name.starts_with("RDMARPC_") && tool::setting_names().all(|known| known != name)
        });
        // SAFETY: the worker has started no thread.
        unsafe {
            misspelt.for_each(|name| env::remove_var(name));
            settings.into_iter().for_each(|(name, value)| env::set_var(name, value));
            if self.never_poll {
                env::set_var("RDMARPC_POLL", "never");
            }
        }
        let pattern = measure::pattern(self.len);
        if !self.in_place {
            return Ok(pattern.leak());
        }
        // SAFETY: the buffer is null or as long as the pattern, and is never freed.
        unsafe {
            let buffer = rdma_buf_alloc(pattern.len());
            if buffer.is_null() {
                return Err(format!("rdma_buf_alloc: {}", io::Error::last_os_error()).into());
            }
            buffer.copy_from(pattern.as_ptr(), pattern.len());
            Ok(std::slice::from_raw_parts(buffer, pattern.len()))
        }
    }
}

pub fn counter(name: &CStr) -> u64 {
    // SAFETY: the name is a C string.
    unsafe { rdmarpc_counter(name.as_ptr()) }
}

/// Gives the thread new credentials, as `seteuid` would, but needs no privilege. The kernel then
/// refuses writes to the RDMA descriptors that were opened before.
pub fn change_credentials() -> bool {
    rustix::thread::set_keep_capabilities(false).is_ok()
}

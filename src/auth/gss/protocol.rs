//! What RPCSEC_GSS puts on the wire (RFC 2203, section 5).
//!
//! Every function that takes a stream needs an initialised one, and valid pointers.

use super::api::{Buffer, Context, Status};
use crate::abi::scalar::word;
use crate::abi::*;
use crate::log;
use libc::{c_int, c_uint, c_void};

pub const VERSION: u32 = 1;
/// Sequence numbers stay below this.
pub const MAX_SEQUENCE: u32 = 1 << 31;

// `rpc_gss_proc_t`
pub const DATA: c_int = 0;
pub const INIT: c_int = 1;
pub const CONTINUE_INIT: c_int = 2;
pub const DESTROY: c_int = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    None = 1,
    Integrity = 2,
    Privacy = 3,
}

impl Service {
    pub const ALL: [Self; 3] = [Self::None, Self::Integrity, Self::Privacy];

    pub fn from_c(service: c_int) -> Option<Self> {
        Self::ALL.into_iter().find(|&known| known as c_int == service)
    }

    pub fn index(self) -> usize {
        self as usize - 1
    }
}

/// Opaque data of at most `max` bytes. It is always decoded into `malloc` memory.
pub unsafe fn buffer(xdrs: *mut Xdr, buffer: *mut GssBuffer, max: u32) -> bool {
    let slot = (&raw mut (*buffer).value).cast::<*mut u8>();
    if (*xdrs).x_op == XDR_FREE {
        libc::free(buffer.replace(GssBuffer::default()).value);
        return true;
    }
    let length = if (*xdrs).x_op == XDR_ENCODE { (*buffer).length } else { 0 };
    let Ok(mut len) = u32::try_from(length) else { return false };
    let done = word(xdrs, &mut len)
        && len <= max
        && match (*xdrs).x_op == XDR_DECODE && len > 0 && (*slot).is_null() {
            true => opaque::get_new(xdrs, len, 0).map(|bytes| *slot = bytes).is_some(),
            false => opaque::fixed(xdrs, *slot, len),
        };
    if done {
        (*buffer).length = len as usize;
    }
    done
}

pub unsafe fn credential(xdrs: *mut Xdr, credential: *mut GssCred) -> bool {
    word(xdrs, &raw mut (*credential).gc_v)
        && word(xdrs, &raw mut (*credential).gc_proc)
        && word(xdrs, &raw mut (*credential).gc_seq)
        && word(xdrs, &raw mut (*credential).gc_svc)
        && buffer(xdrs, &raw mut (*credential).gc_ctx, MAX_HANDLE as u32)
}

/// The longest context handle that fits in a credential.
pub const MAX_HANDLE: usize = MAX_AUTH_BYTES - 20;

/// The XDR routine of a `gss_buffer_desc`.
pub unsafe extern "C-unwind" fn init_args(xdrs: *mut Xdr, token: *mut c_void, _: c_uint) -> Bool {
    buffer(xdrs, token.cast(), u32::MAX).into()
}

/// The XDR routine of a `struct rpc_gss_init_res`.
pub unsafe extern "C-unwind" fn init_res(xdrs: *mut Xdr, result: *mut c_void, _: c_uint) -> Bool {
    let result = result.cast::<GssInitRes>();
    (buffer(xdrs, &raw mut (*result).gr_ctx, MAX_HANDLE as u32)
        && word(xdrs, &raw mut (*result).gr_major)
        && word(xdrs, &raw mut (*result).gr_minor)
        && word(xdrs, &raw mut (*result).gr_win)
        && buffer(xdrs, &raw mut (*result).gr_token, u32::MAX))
    .into()
}

/// The XDR routine of `void`.
pub unsafe extern "C-unwind" fn void(_: *mut Xdr, _: *mut c_void, _: c_uint) -> Bool {
    TRUE
}

pub(super) unsafe fn put(xdrs: *mut Xdr, bytes: &[u8]) -> bool {
    buffer(xdrs, &mut super::api::lend(bytes), u32::MAX)
}

unsafe fn get(xdrs: *mut Xdr) -> Option<Buffer> {
    let mut bytes = Buffer::default();
    buffer(xdrs, &mut bytes.0, u32::MAX).then_some(bytes)
}

/// Logs a failure that the C interface has no way to explain.
pub(super) fn logged<T>(action: &str, result: Result<T, Status>) -> Option<T> {
    result.inspect_err(|status| log::error!("RPCSEC_GSS cannot {action}: {status}")).ok()
}

/// How the arguments and results of one call are protected (section 5.3.2).
pub struct Protection<'a> {
    pub context: &'a Context,
    pub service: Service,
    pub qop: u32,
    pub sequence: u32,
}

impl Protection<'_> {
    /// Encodes, decodes or frees `object`. `routine` runs at most once, and never on data that has
    /// not been verified.
    pub unsafe fn run(&self, xdrs: *mut Xdr, routine: XdrProc, object: *mut c_void) -> bool {
        match (*xdrs).x_op {
            _ if self.service == Service::None => xdr::run(routine, xdrs, object),
            XDR_ENCODE => self.encode(xdrs, routine, object).unwrap_or(false),
            XDR_DECODE => self.decode(xdrs, routine, object).unwrap_or(false),
            _ => xdr::run(routine, xdrs, object),
        }
    }

    unsafe fn encode(&self, xdrs: *mut Xdr, routine: XdrProc, object: *mut c_void) -> Option<bool> {
        let data = growing::encode(&self.sequence.to_be_bytes(), routine, object)?;
        if self.service == Service::Privacy {
            return Some(put(xdrs, &logged("encrypt", self.context.encrypt(self.qop, &data))?));
        }
        let mic = logged("sign data", self.context.sign(self.qop, &data))?;
        Some(put(xdrs, &data) && put(xdrs, &mic))
    }

    unsafe fn decode(&self, xdrs: *mut Xdr, routine: XdrProc, object: *mut c_void) -> Option<bool> {
        let mut data = get(xdrs)?;
        match self.service {
            Service::Privacy => data = logged("decrypt", self.context.decrypt(&data))?,
            _ => logged("verify data", self.context.verify(&data, &get(xdrs)?))?,
        }
        let mut inner = memory::stream(data.0.value.cast(), data.len() as u32, XDR_DECODE);
        inner.x_public = (*xdrs).x_public;
        Some(xdr::get_u32(&mut inner)? == self.sequence && xdr::run(routine, &mut inner, object))
    }

    /// The longest arguments or results that fit in `limit` bytes; zero if that is not known.
    pub fn longest_data(&self, limit: c_int) -> c_int {
        if self.service == Service::None {
            return limit;
        }
        let secret = self.service == Service::Privacy;
        self.context.longest_data(secret, self.qop, limit.max(0) as u32).unwrap_or(0) as c_int
    }
}

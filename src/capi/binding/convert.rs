//! Between C's values and those of [`crate::rpcbind`].
//!
//! Every pointer given here must be null or valid, and stay so while a result borrows from it.

pub use crate::abi::c_memory::*;
use crate::abi::error::{RpcError, set_create_error};
use crate::abi::*;
use crate::rpcbind::lookup::RemoteCall;
use crate::rpcbind::netconfig::Entry;
use crate::rpcbind::socket::Kind;
use crate::rpcbind::{Failure, Service};
use crate::sys::socket::address_bytes;
use libc::{c_char, c_ulong, c_void, timeval};
use socket2::SockAddr;
use std::ffi::CStr;
use std::ptr;
use std::time::Duration;

/// `RPC_ANYSOCK`
pub const ANY_SOCKET: libc::c_int = -1;

/// No datagram holds more, and rpcbind passes calls on only as datagrams.
const MAX_REMOTE_ARGUMENTS: usize = 65_000;

/// The interfaces older than TI-RPC pass these numbers as `u_long`.
pub fn old_service(program: c_ulong, version: c_ulong) -> Service {
    Service { program: program as u32, version: version as u32 }
}

/// A negative time is none.
pub fn duration(time: &timeval) -> Option<Duration> {
    let seconds = Duration::from_secs(u64::try_from(time.tv_sec).ok()?.min(u32::MAX.into()));
    Some(seconds + Duration::from_micros(u32::try_from(time.tv_usec).ok()?.into()))
}

/// Lends `address` to C, to read.
pub fn as_netbuf(address: &SockAddr) -> Netbuf {
    Netbuf { maxlen: address.len(), len: address.len(), buf: address.as_ptr().cast_mut().cast() }
}

/// Copies `address` into the program's buffer.
pub unsafe fn fill_netbuf(netbuf: *mut Netbuf, address: &SockAddr) -> Result<(), Failure> {
    let bytes = address_bytes(address);
    let netbuf = netbuf.as_mut().filter(|to| !to.buf.is_null() && to.maxlen >= address.len());
    let netbuf = netbuf.ok_or(RPC_FAILED)?;
    netbuf.buf.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
    netbuf.len = address.len();
    Ok(())
}

/// A `struct netconfig` of three `malloc` blocks: itself, its strings from `nc_netid` on, and the
/// array of libraries.
pub struct OwnedNetconfig(*mut Netconfig);

impl OwnedNetconfig {
    pub fn new(entry: &Entry) -> Self {
        let named = [&entry.netid, &entry.family, &entry.protocol, &entry.device];
        let strings =
            named.into_iter().chain(&entry.libraries).map(|text| text.as_bytes_with_nul());
        let mut at = new_string(&strings.clone().collect::<Vec<_>>().concat());
        let mut starts = strings.map(|text| {
            let next = at.wrapping_add(text.len());
            std::mem::replace(&mut at, next)
        });
        let [nc_netid, nc_protofmly, nc_proto, nc_device] =
            named.map(|_| starts.next().unwrap_or_default());
        let count = entry.libraries.len();
        let nc_lookups = if count == 0 { ptr::null_mut() } else { allocate::<*mut c_char>(count) };
        let nconf = allocate::<Netconfig>(1);
        // SAFETY: the memory is new, and `count` strings are left.
        unsafe {
            starts.enumerate().for_each(|(index, start)| nc_lookups.add(index).write(start));
            nconf.write(Netconfig {
                nc_netid,
                nc_semantics: entry.semantics,
                nc_flag: entry.flags,
                nc_protofmly,
                nc_proto,
                nc_device,
                nc_nlookups: count as _,
                nc_lookups,
                ..Netconfig::default()
            });
        }
        Self(nconf)
    }

    pub fn as_ptr(&self) -> *mut Netconfig {
        self.0
    }

    pub fn into_raw(self) -> *mut Netconfig {
        std::mem::ManuallyDrop::new(self).0
    }

    /// `nconf` must come from [`Self::into_raw`].
    pub unsafe fn from_raw(nconf: *mut Netconfig) -> Self {
        Self(nconf)
    }
}

impl Drop for OwnedNetconfig {
    fn drop(&mut self) {
        // SAFETY: these are the blocks that `new` allocated.
        unsafe {
            libc::free((*self.0).nc_netid.cast());
            libc::free((*self.0).nc_lookups.cast());
            libc::free(self.0.cast());
        }
    }
}

/// What creating a socket and a handle needs from a netconfig entry.
#[derive(Clone, Copy)]
pub struct Transport<'a> {
    pub netid: &'a CStr,
    pub device: &'a CStr,
    pub kind: Kind,
}

impl<'a> Transport<'a> {
    pub fn of_entry(entry: &'a Entry) -> Result<Self, Failure> {
        let kind = Kind::of_entry(entry).ok_or(RPC_UNKNOWNPROTO)?;
        Ok(Self { netid: &entry.netid, device: &entry.device, kind })
    }

    pub unsafe fn from_c(nconf: *const Netconfig) -> Result<Self, Failure> {
        let nconf = nconf.as_ref().ok_or(RPC_UNKNOWNPROTO)?;
        let netid = text(nconf.nc_netid).unwrap_or_default();
        let kind = Kind::named(netid, nconf.nc_semantics).ok_or(RPC_UNKNOWNPROTO)?;
        Ok(Self { netid, device: text(nconf.nc_device).unwrap_or_default(), kind })
    }
}

/// Runs `body`, and leaves its failure in `rpc_createerr`.
pub fn reporting<T>(body: impl FnOnce() -> Result<T, Failure>) -> Option<T> {
    body().map_err(|failure| set_create_error(failure.status, failure.error)).ok()
}

/// Nothing is created while a setting is bad.
pub fn check_settings() -> Result<(), Failure> {
    match &crate::config::config().error {
        Some(cause) => Err(RpcError::with(RPC_SYSTEMERROR, libc::EINVAL).because(cause).into()),
        None => Ok(()),
    }
}

/// What TLS does not allow, or cannot be set up for.
pub fn refusal(cause: std::io::Error) -> Failure {
    RpcError::with(RPC_SYSTEMERROR, libc::EACCES).because(cause).into()
}

/// The bytes that `write` puts on a stream, if they fit in `limit`.
pub fn encoded(limit: usize, write: impl FnOnce(*mut Xdr) -> bool) -> Result<Vec<u8>, ClntStat> {
    let mut bytes = vec![0; limit];
    let mut xdrs = memory::stream(bytes.as_mut_ptr(), limit as u32, XDR_ENCODE);
    write(&mut xdrs).then_some(()).ok_or(RPC_CANTENCODEARGS)?;
    bytes.truncate(limit - xdrs.x_handy as usize);
    Ok(bytes)
}

pub unsafe fn remote_call(
    service: Service,
    procedure: u32,
    encode: XdrProc,
    arguments: *mut c_void,
) -> Result<RemoteCall, ClntStat> {
    // rpcbind would carry the arguments in the clear.
    let settings =
        crate::tls::refuse_if_required("a call through rpcbind").map_err(|error| error.to_string());
    if let Some(cause) = crate::config::config().error.as_ref().or(settings.as_ref().err()) {
        crate::log::error!("{cause}");
        return Err(RPC_CANTSEND);
    }
    let arguments = encoded(MAX_REMOTE_ARGUMENTS, |xdrs| xdr::run(encode, xdrs, arguments))?;
    Ok(RemoteCall { service, procedure, arguments })
}

/// Runs `read` on a stream of `bytes`.
pub fn decoding(bytes: &mut [u8], read: impl FnOnce(*mut Xdr) -> bool) -> Result<(), ClntStat> {
    let mut xdrs = memory::stream(bytes.as_mut_ptr(), bytes.len() as u32, XDR_DECODE);
    read(&mut xdrs).then_some(()).ok_or(RPC_CANTDECODERES)
}

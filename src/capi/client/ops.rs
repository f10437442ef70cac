//! A [`Handle`] as C sees it: the `CLIENT` and its operations.
//!
//! The operations need a client from [`into_client`], and the pointers that `rpc/clnt.h` describes.

use super::callbacks::Callbacks;
use super::features::Feature;
use super::handle::Handle;
use crate::abi::c_memory::netbuf_bytes;
use crate::abi::*;
use crate::capi::ext::{
    RDMARPC_CLGET_OVERLAP, RDMARPC_CLSET_IDEMPOTENT, RDMARPC_CLSET_OVERLAP,
    RDMARPC_CLSET_QUEUE_LIMIT, RDMARPC_CLSET_RECONNECT, RDMARPC_CLSET_SILENCE,
};
use crate::sys::socket::{address_bytes, address_from};
use crate::sys::sync::{Mutex, MutexGuard, Users};
use crate::sys::{cancelled, guard, test_cancel};
use libc::{c_char, c_int, c_uint, c_void, timeval};
use std::ffi::CString;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

const CLSET_TIMEOUT: c_uint = 1;
const CLGET_TIMEOUT: c_uint = 2;
const CLGET_SERVER_ADDR: c_uint = 3;
const CLSET_RETRY_TIMEOUT: c_uint = 4;
const CLGET_RETRY_TIMEOUT: c_uint = 5;
const CLGET_FD: c_uint = 6;
const CLGET_SVC_ADDR: c_uint = 7;
const CLSET_FD_CLOSE: c_uint = 8;
const CLSET_FD_NCLOSE: c_uint = 9;
const CLGET_XID: c_uint = 10;
const CLSET_XID: c_uint = 11;
const CLGET_VERS: c_uint = 12;
const CLSET_VERS: c_uint = 13;
const CLGET_PROG: c_uint = 14;
const CLSET_PROG: c_uint = 15;
const CLSET_SVC_ADDR: c_uint = 16;
const CLSET_ASYNC: c_uint = 19;
const CLSET_CONNECT: c_uint = 20;
/// Stores a pointer to the [`Private`]. It reaches us through tables that a program has wrapped.
const CLGET_PRIVATE: c_uint = CLGET_CAUSE + 1;

/// What `cl_private` points to.
pub struct Private {
    pub handle: Handle,
    /// The server's `struct sockaddr`, with room for any other.
    address: Mutex<Vec<u8>>,
    closes: AtomicBool,
    /// `clnt_destroy` waits for the threads in `clnt_call`, as libtirpc's does. These are all but one
    /// that has found the turn free.
    pub callers: Users,
    pub callbacks: OnceLock<Callbacks>,
    /// The texts that the program has been given, which stay valid while the handle lives.
    texts: Mutex<Vec<CString>>,
}

impl Private {
    /// It stays in the same memory, which the program may have been given.
    fn address(&self) -> MutexGuard<'_, Vec<u8>> {
        let (followed, mut address) = (self.handle.followed_server(), self.address.lock());
        if let Some(followed) = followed.filter(|it| address_bytes(it) != &address[..]) {
            address.splice(.., address_bytes(&followed).iter().copied());
        }
        address
    }

    pub fn server(&self) -> Option<socket2::SockAddr> {
        address_from(&self.address())
    }

    /// Switches reconnection on. `None` if the handle cannot have that.
    pub fn reconnect(&self) -> Option<()> {
        self.handle.reconnect_to(Some(self.server()?))
    }

    pub fn text(&self, text: &str) -> *const c_char {
        let text = CString::new(crate::log::printable(text)).expect("NUL has been escaped");
        let mut texts = self.texts.lock();
        if !texts.contains(&text) {
            // A peer can vary its reasons without end.
            if texts.len() == 64 {
                texts.remove(0);
            }
            texts.push(text.clone());
        }
        texts.iter().find(|known| **known == text).expect("just added").as_ptr()
    }
}

static OPS: ClntOps = ClntOps {
    cl_call: Some(call),
    cl_abort: Some(abort),
    cl_geterr: Some(get_error),
    cl_freeres: Some(free_results),
    cl_destroy: Some(destroy),
    cl_control: Some(control),
};

pub fn into_client(mut handle: Handle, address: &[u8]) -> *mut Client {
    handle.server = address_from(address).and_then(|address| address.as_socket());
    let mut stored = Vec::with_capacity(size_of::<libc::sockaddr_storage>());
    stored.extend(address);
    let private = Private {
        handle,
        address: Mutex::new(stored),
        closes: false.into(),
        callers: Users::default(),
        callbacks: OnceLock::new(),
        texts: Mutex::default(),
    };
    let cl_private = Box::into_raw(Box::new(private)).cast();
    Box::into_raw(Box::new(Client {
        cl_auth: crate::auth::none(),
        cl_ops: &OPS,
        cl_private,
        ..Client::default()
    }))
}

/// Our part of `client`, which may be null or a program's own kind of handle.
#[inline]
pub unsafe fn private_of<'a>(client: *mut Client) -> Option<&'a Private> {
    let ops = client.as_ref()?.cl_ops;
    if std::ptr::eq(ops, &OPS) {
        return Some(private(client));
    }
    let mut found = std::ptr::null::<Private>();
    (*ops).cl_control?(client, CLGET_PRIVATE, (&raw mut found).cast());
    found.as_ref()
}

#[inline]
unsafe fn private<'a>(client: *mut Client) -> &'a Private {
    &*(*client).cl_private.cast()
}

/// `None` for a time that libtirpc does not accept.
#[inline]
pub unsafe fn read_duration(time: *const timeval) -> Option<Duration> {
    let timeval { tv_sec, tv_usec } = time.read_unaligned();
    match (tv_sec, tv_usec) {
        (0..=100_000_000, 0..1_000_000) => {
            Some(Duration::new(tv_sec as u64, tv_usec as u32 * 1000))
        }
        _ => {
            crate::sys::cold_path();
            let is_valid = (0..=100_000_000).contains(&tv_sec) && tv_usec == 1_000_000;
            is_valid.then(|| Duration::from_secs(tv_sec as u64 + 1))
        }
    }
}

/// `None` is written as -1 and -1.
unsafe fn write_duration(to: *mut timeval, time: Option<Duration>) {
    let (tv_sec, tv_usec) =
        time.map_or((-1, -1), |time| (time.as_secs() as _, time.subsec_micros() as _));
    to.write_unaligned(timeval { tv_sec, tv_usec });
}

unsafe extern "C-unwind" fn call(
    client: *mut Client,
    number: u32,
    encode: XdrProc,
    arguments: *mut c_void,
    decode: XdrProc,
    results: *mut c_void,
    timeout: timeval,
) -> ClntStat {
    test_cancel();
    let Private { handle, callers, .. } = private(client);
    guard(
        || {
            if cancelled() {
                return RPC_CANTSEND;
            }
            handle
                .record(Err(error::RpcError::new(RPC_FAILED)
                    .because("a bug in rdmarpc: see RDMARPC_LOG=error")))
        },
        #[inline(always)]
        move || {
            let (auth, asked) = ((*client).cl_auth, read_duration(&timeout));
            handle.call(callers, auth, number, (encode, arguments), (decode, results), asked)
        },
    )
}

unsafe extern "C-unwind" fn abort(_: *mut Client) {}

unsafe extern "C-unwind" fn get_error(client: *mut Client, error: *mut RpcErr) {
    *error = private(client).handle.error().to_c();
}

unsafe extern "C-unwind" fn free_results(
    _: *mut Client,
    routine: XdrProc,
    results: *mut c_void,
) -> Bool {
    xdr::free(routine, results).into()
}

unsafe extern "C-unwind" fn destroy(client: *mut Client) {
    guard(Default::default, || {
        private(client).handle.stop_observing();
        private(client).callers.wait();
        private(client).handle.channel.calls().turns().await_holder();
        let client = Box::from_raw(client);
        let private = Box::from_raw(client.cl_private.cast::<Private>());
        if let Some(connection) = private.handle.channel.connection()
            && private.callbacks.get().is_some()
        {
            connection.stop_serving(private.handle.id);
        }
        let owned = private.handle.channel.fd().filter(|_| private.closes.load(Relaxed));
        if owned.is_none() {
            private.handle.channel.leave_socket();
        }
        drop(private);
        if let Some(fd) = owned {
            crate::tls::sockets::close(fd);
            libc::close(fd);
        }
        libc::free(client.cl_netid.cast());
        libc::free(client.cl_tp.cast());
    });
}

unsafe extern "C-unwind" fn control(
    client: *mut Client,
    request: c_uint,
    info: *mut c_void,
) -> Bool {
    let private = private(client);
    guard(Default::default, || match request {
        CLSET_FD_CLOSE | CLSET_FD_NCLOSE => {
            private.closes.store(request == CLSET_FD_CLOSE, Relaxed);
            true
        }
        _ => !info.is_null() && control_with(private, request, info).is_some(),
    })
    .into()
}

unsafe fn control_with(private: &Private, request: c_uint, info: *mut c_void) -> Option<()> {
    let handle = &private.handle;
    let get = |word: &AtomicU32| info.cast::<u32>().write_unaligned(word.load(Relaxed));
    let given = || info.cast::<u32>().read_unaligned();
    let datagram = || handle.channel.as_datagram();
    if matches!(request, CLSET_ASYNC | CLSET_XID) {
        handle.channel.calls().stop_marking();
    }
    match request {
        CLSET_TIMEOUT
            if handle.is_datagram && info.cast::<timeval>().read_unaligned().tv_usec == -1 =>
        {
            handle.timeout_is_set.store(false, Relaxed);
        }
        CLSET_TIMEOUT => {
            handle.timeout.store(read_duration(info.cast())?.as_nanos() as u64, Relaxed);
            handle.timeout_is_set.store(true, Relaxed);
        }
        CLGET_TIMEOUT => {
            let known = handle.timeout_is_set.load(Relaxed) || !handle.is_datagram;
            write_duration(
                info.cast(),
                known.then(|| Duration::from_nanos(handle.timeout.load(Relaxed))),
            );
        }
        CLGET_FD => info.cast::<c_int>().write_unaligned(handle.channel.fd()?),
        CLGET_SERVER_ADDR => {
            let address = private.address();
            info.cast::<u8>().copy_from(address.as_ptr(), address.len());
        }
        CLGET_SVC_ADDR => {
            let mut address = private.address();
            let (maxlen, len) = (address.capacity() as c_uint, address.len() as c_uint);
            *info.cast() = Netbuf { maxlen, len, buf: address.as_mut_ptr().cast() };
        }
        CLSET_SVC_ADDR => {
            let new = netbuf_bytes(info.cast())?.to_vec();
            datagram()?.set_server(address_from(&new)?);
            private.address.lock().splice(.., new);
        }
        CLGET_XID => info.cast::<u32>().write_unaligned(handle.xids.get()),
        CLSET_XID => handle.xids.set(given()),
        CLGET_VERS => get(&handle.version),
        CLSET_VERS => handle.version.store(given(), Relaxed),
        CLGET_PROG => get(&handle.program),
        CLSET_PROG if handle.would_escape_tls(given()) => return None,
        CLSET_PROG => handle.program.store(given(), Relaxed),
        CLSET_ASYNC if handle.is_datagram => handle.features.set(Feature::Splits, given() != 0),
        CLGET_CAUSE => *info.cast() = private.text(&handle.error().cause?),
        CLGET_PRIVATE => *info.cast() = std::ptr::from_ref(private),
        CLSET_RETRY_TIMEOUT => datagram()?.set_retry(read_duration(info.cast())?),
        CLGET_RETRY_TIMEOUT => write_duration(info.cast(), Some(datagram()?.retry())),
        CLSET_CONNECT => datagram()?.set_connect(given() != 0),
        RDMARPC_CLSET_OVERLAP => _ = handle.channel.calls().overlap(Some(given() != 0)),
        RDMARPC_CLGET_OVERLAP => {
            info.cast::<c_int>().write_unaligned(handle.channel.calls().overlap(None).into())
        }
        RDMARPC_CLSET_RECONNECT if given() == 0 => handle.reconnect_to(None)?,
        RDMARPC_CLSET_RECONNECT => private.reconnect()?,
        RDMARPC_CLSET_SILENCE => {
            let (connection, limit) = (handle.reconnectable()?, read_duration(info.cast())?);
            private.reconnect()?;
            connection.set_silence(limit);
        }
        RDMARPC_CLSET_IDEMPOTENT => _ = handle.reconnection.idempotent.lock().insert(given()),
        RDMARPC_CLSET_QUEUE_LIMIT => handle.queue_limit.set(given()),
        _ => return None,
    }
    Some(())
}

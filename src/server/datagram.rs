//! A datagram socket.

use super::cache::{Cache, Key, Seen};
use super::xprt::set_caller;
use super::{Incoming, Origin, Outgoing, Route, Xprt};
use crate::abi::c_memory::netbuf_bytes;
use crate::abi::{SvcDgData, SvcXprt};
use crate::message::{Encoder, HeapOnly, Message};
use crate::pool::Heap;
use crate::sys::datagram;
use crate::sys::socket::{Borrowed, address_bytes, address_from};
use crate::wire::rpc::Xid;
use parking_lot::Mutex;
use socket2::SockAddr;
use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

/// While workers have this many of its calls, more are dropped, and their clients will try again.
const MAX_JOBS: usize = 4096;

pub struct Sender {
    address: SockAddr,
    /// The control message that makes a reply come from the address that was called.
    control: Vec<u8>,
    key: Option<Key>,
}

pub struct DatagramSocket {
    fd: RawFd,
    size: usize,
    xprt: Weak<Xprt>,
    cache: Mutex<Option<Cache>>,
}

/// `svc_dg_create`. Calls and replies are at most `size` bytes long.
pub fn open_datagram(fd: RawFd, size: usize) -> io::Result<Arc<Xprt>> {
    let address = Borrowed::new(fd).local_addr()?;
    datagram::report_destinations(fd);
    let xprt = Xprt::new(fd, Some(size), |xprt| {
        Arc::new(DatagramSocket { fd, size, xprt: xprt.clone(), cache: Mutex::new(None) })
    });
    xprt.describe(None, Some(&address), None);
    xprt.register();
    Ok(xprt)
}

impl DatagramSocket {
    /// False if it has a cache already.
    pub fn enable_cache(&self, capacity: usize) -> bool {
        let mut cache = self.cache.lock();
        cache.is_none() && cache.replace(Cache::new(capacity)).is_none()
    }
}

unsafe fn xid_of(xprt: *mut SvcXprt) -> *mut u32 {
    &raw mut (*(*xprt).xp_p2.cast::<SvcDgData>()).su_xid
}

impl Origin for DatagramSocket {
    fn next(&self) -> Option<Incoming> {
        let (mut bytes, mut control) = (Heap::with_capacity(self.size).ok()?, [0u64; 8]);
        let received = datagram::receive(self.fd, bytes.unfilled(), &mut control).ok()??;
        // SAFETY: the kernel has written that many bytes.
        unsafe { bytes.set_len(received.len) };
        let header = *bytes.first_chunk().filter(|_| {
            self.xprt.upgrade().is_some_and(|xprt| xprt.jobs.load(Ordering::Relaxed) < MAX_JOBS)
        })?;
        let control = control.map(u64::to_ne_bytes).as_flattened()[..received.control_len].to_vec();
        let mut sender = Sender { address: received.from, control, key: None };
        if let Some(cache) = &mut *self.cache.lock() {
            match cache
                .look_up(sender.key.insert((header, address_bytes(&sender.address).to_vec())))
            {
                Seen::Never => {}
                Seen::Running => return None,
                Seen::Answered(reply) => {
                    // If it is lost, the client asks again.
                    let _ = datagram::send(
                        self.fd,
                        &[(&reply).into()],
                        Some(&sender.address),
                        &sender.control,
                    );
                    return None;
                }
            }
        }
        Some(Incoming { message: Message::from(bytes), route: Route::Datagram(Box::new(sender)) })
    }

    unsafe fn show_caller(&self, xprt: *mut SvcXprt, call: &Incoming) {
        if let Route::Datagram(sender) = &call.route {
            set_caller(xprt, &sender.address);
            *xid_of(xprt) = call.message.xid().unwrap_or_default().0;
        }
    }

    /// The xid and the address are those of the C structures, where rpcbind puts an earlier call's.
    unsafe fn reply(&self, reply: Outgoing) -> bool {
        let xid = Xid(*xid_of(reply.xprt));
        let Some(address) = netbuf_bytes(&raw const (*reply.xprt).xp_rtaddr).and_then(address_from)
        else {
            return false;
        };
        let Ok(message) = Encoder::run(&HeapOnly, self.size, |xdrs| (reply.encode)(xdrs, xid))
        else {
            return false;
        };
        let sender = match reply.route {
            Route::Datagram(sender)
                if xid == reply.xid
                    && address_bytes(&sender.address) == address_bytes(&address) =>
            {
                Some(sender)
            }
            _ => None,
        };
        if let Some(key) = sender
            .as_ref()
            .and_then(|sender| sender.key.as_ref())
            .filter(|_| reply.process.is_current())
            && let Some(cache) = &mut *self.cache.lock()
        {
            cache.store(key, message.to_vec().into());
        }
        let slices: Vec<_> = message.all_slices().collect();
        datagram::send(
            self.fd,
            &slices,
            Some(&address),
            sender.map_or(&[], |sender| &sender.control),
        )
        .is_ok()
    }

    fn finish(&self, route: &mut Route) {
        if let Route::Datagram(sender) = route
            && let Some(key) = &sender.key
            && let Some(cache) = &mut *self.cache.lock()
        {
            cache.finish(key);
        }
    }

    fn transport(&self, _: &Route) -> &'static CStr {
        c"udp"
    }
}

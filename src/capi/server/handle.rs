//! An `SVCXPRT` in use, and the memory that it points to.

use super::arena::Place;
use super::ops::{self, OPS, OPS2};
use super::serial::Serial;
use super::slot::Slot;
use crate::abi::c_memory::{netbuf_bytes, new_string, set_netbuf, text};
use crate::abi::*;
use crate::runtime::server::{Description, Endpoint};
use crate::sys::socket::address_bytes;
use libc::c_char;
use socket2::SockAddr;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

/// What is kept from one use to the next. It is never freed.
pub struct Parts {
    pub slot: &'static Slot,
    datagram: *mut SvcDgData,
    /// `malloc` memory, which programs may free and replace: `xp_netid` and `xp_tp`, and
    /// `xp_ltaddr` and `xp_rtaddr`.
    names: [*mut c_char; 2],
    addresses: [Netbuf; 2],
}

// SAFETY: it owns what it points to.
unsafe impl Send for Parts {}

impl Parts {
    pub fn new() -> Box<Self> {
        let (slot, addresses) = (Slot::leak(), Default::default());
        Box::new(Self { slot, datagram: null_mut(), names: [null_mut(); 2], addresses })
    }
}

pub struct Handle {
    place: Place,
    parts: Box<Parts>,
    /// That of its transport.
    pub serial: Serial,
}

/// What is left of a handle.
pub struct Closed {
    pub place: Place,
    pub parts: Box<Parts>,
    /// The program may still think that it owes a reply. If not, the structure names its transport.
    pub is_owed: bool,
    pub endpoint: Option<Arc<Endpoint>>,
}

// SAFETY: the structure is used by the one thread that has its call, as libtirpc's are.
unsafe impl Sync for Handle {}

/// `to` must hold null or `malloc` memory.
#[inline(never)]
unsafe fn set_name(to: &mut *mut c_char, name: Option<&CStr>) {
    if text(*to) != name {
        libc::free(
            std::mem::replace(to, name.map_or(null_mut(), |name| new_string(name.to_bytes())))
                .cast(),
        );
    }
}

/// As [`set_name`]. It is nearly always the name that is there already.
#[inline(always)]
unsafe fn copy_name(to: &mut *mut c_char, name: *const c_char) {
    let is_same = match (to.is_null(), name.is_null()) {
        (false, false) => libc::strcmp(*to, name) == 0,
        (had_none, has_none) => had_none == has_none,
    };
    if !is_same {
        set_name(to, text(name));
    }
}

/// As [`set_name`].
#[inline(always)]
unsafe fn set_address(to: &mut Netbuf, address: Option<&[u8]>) {
    const IPV4: usize = size_of::<libc::sockaddr_in>();
    match address {
        Some(address)
            if address.len() == IPV4 && to.maxlen as usize >= IPV4 && !to.buf.is_null() =>
        {
            to.buf.cast::<u8>().copy_from(address.as_ptr(), IPV4);
            to.len = IPV4 as _;
        }
        Some(address) => set_netbuf(to, address),
        None => libc::free(std::mem::take(to).buf),
    }
}

/// Sets both forms of the caller's address. No other thread may be using the structure.
pub unsafe fn set_caller(c: *mut SvcXprt, address: &SockAddr) {
    let bytes = address_bytes(address);
    set_netbuf(&raw mut (*c).xp_rtaddr, bytes);
    let len = bytes.len().min(size_of::<libc::sockaddr_in6>());
    (&raw mut (*c).xp_raddr).cast::<u8>().copy_from(bytes.as_ptr(), len);
    (*c).xp_addrlen = len as _;
}

impl Parts {
    /// A structure that points to them, and is otherwise `like` another. Its `xp_p1` is left for the slot to give.
    #[inline(always)]
    fn structure(&mut self, like: SvcXprt, datagram_size: Option<usize>) -> SvcXprt {
        let slot = self.slot;
        let xp_p2 = datagram_size.map_or(null_mut(), |su_iosz| {
            if self.datagram.is_null() {
                self.datagram = Box::into_raw(Box::default());
            }
            // SAFETY: the memory is the parts' own.
            unsafe { (*self.datagram).su_iosz = su_iosz };
            self.datagram.cast()
        });
        let ([xp_netid, xp_tp], [xp_ltaddr, xp_rtaddr]) = (self.names, self.addresses);
        let xp_verf = OpaqueAuth { oa_base: slot.verifier.cast(), ..crate::auth::NO_AUTH };
        let (xp_p1, xp_p3) = (null_mut(), slot.extension.get().cast());
        let (xp_ops, xp_ops2) = (&raw const OPS, &raw const OPS2);
        // SAFETY: the slot is in no other use.
        unsafe {
            slot.extension.get().write(SvcXprtExt { flags: 0, xp_auth: crate::auth::server::PLAIN })
        };
        SvcXprt {
            xp_ops,
            xp_ops2,
            xp_netid,
            xp_tp,
            xp_ltaddr,
            xp_rtaddr,
            xp_verf,
            xp_p1,
            xp_p2,
            xp_p3,
            ..like
        }
    }

    /// The same with copies of the names and addresses of `like`, which must be live.
    #[inline(always)]
    pub unsafe fn copy_of(&mut self, like: *const SvcXprt) -> SvcXprt {
        copy_name(&mut self.names[0], (*like).xp_netid);
        copy_name(&mut self.names[1], (*like).xp_tp);
        set_address(&mut self.addresses[0], netbuf_bytes(&raw const (*like).xp_ltaddr));
        set_address(&mut self.addresses[1], netbuf_bytes(&raw const (*like).xp_rtaddr));
        let datagram_size = (*like).xp_p2.cast::<SvcDgData>().as_ref().map(|data| data.su_iosz);
        self.structure(like.read(), datagram_size)
    }

    /// From the last structure that they were made into, where the program may have replaced them.
    #[inline(always)]
    pub fn take_buffers(&mut self, c: &SvcXprt) {
        (self.names, self.addresses) = ([c.xp_netid, c.xp_tp], [c.xp_ltaddr, c.xp_rtaddr]);
    }
}

impl Handle {
    /// `place` must hold a structure that `parts` have been made into.
    pub unsafe fn at(place: Place, parts: Box<Parts>, serial: Serial) -> Self {
        Self { place, parts, serial }
    }

    /// A transport's own.
    pub fn described(place: Place, mut parts: Box<Parts>, description: &Description) -> Self {
        // This port is how libtirpc marks a listener.
        let xp_port = if description.listens { u16::MAX } else { 0 };
        let like = SvcXprt { xp_fd: description.fd, xp_port, ..SvcXprt::default() };
        // SAFETY: the parts hold null or `malloc` memory, and the structure is live.
        unsafe {
            set_name(&mut parts.names[0], description.netid);
            set_name(&mut parts.names[1], None);
            parts.addresses.iter_mut().for_each(|address| set_address(address, None));
            set_address(&mut parts.addresses[0], description.local.map(address_bytes));
            place.0.write(parts.structure(like, description.datagram_size));
            let handle = Self::at(place, parts, Serial::next());
            if let Some(peer) = description.peer {
                set_caller(handle.c(), peer);
            }
            handle
        }
    }

    /// For one call, and looking like `like`, which is a live one of the transport `serial`.
    #[inline(always)]
    pub unsafe fn copied(
        place: Place,
        mut parts: Box<Parts>,
        like: *const SvcXprt,
        serial: Serial,
    ) -> Self {
        place.0.write(parts.copy_of(like));
        Self::at(place, parts, serial)
    }

    #[inline]
    pub fn c(&self) -> *mut SvcXprt {
        self.place.0
    }

    #[inline]
    pub fn slot(&self) -> &'static Slot {
        self.parts.slot
    }

    #[inline]
    pub fn view(&self) -> (*mut SvcXprt, &'static Slot) {
        (self.c(), self.slot())
    }

    /// From now on every operation on its call fails.
    #[inline(always)]
    pub fn close(self) -> Closed {
        let Self { place, mut parts, serial } = self;
        // SAFETY: the structure is live.
        unsafe { (&raw mut (*place.0).xp_p1).write_volatile(serial.to_p1()) };
        let (is_owed, endpoint) = parts.slot.close();
        let xp_p1 = if is_owed { null_mut() } else { serial.to_p1() };
        // SAFETY: the structure is live, and its buffers are null or `malloc` memory.
        let c = unsafe { place.0.replace(SvcXprt { xp_p1, ..ops::dead() }) };
        parts.take_buffers(&c);
        Closed { place, parts, is_owed, endpoint }
    }
}

//! With workers, the `SVCXPRT`s of a connection's calls while those come one at a time.
//!
//! Each call has an address of its own, so that the handle of an answered one fails. All else is kept from one
//! call to the next.

use super::arena::{self, Place};
use super::handle::{Handle, Parts};
use super::places::{self, Places, QUARANTINE};
use super::serial::Serial;
use super::slot::Slot;
use super::{ops, pool};
use crate::abi::SvcXprt;
use crate::runtime::server::Endpoint;
use crate::sys::sanitizer;
use std::mem::{ManuallyDrop, MaybeUninit, offset_of};
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::AcqRel, Ordering::Release};

/// The names and the addresses of an `SVCXPRT`.
const BUFFERS: Range<usize> = offset_of!(SvcXprt, xp_tp)..offset_of!(SvcXprt, xp_verf);

/// In halves, since the compiler would call `memcpy` for the whole.
#[inline(always)]
unsafe fn copy(to: *mut SvcXprt, from: *const SvcXprt) {
    type Half = MaybeUninit<[u8; size_of::<SvcXprt>() / 2]>;
    let (to, from) = (to.cast::<Half>(), from.cast::<Half>());
    to.write(from.read());
    std::sync::atomic::compiler_fence(AcqRel);
    to.add(1).write(from.add(1).read());
}

pub struct HandleRing {
    /// What the next call's structure holds.
    next: SvcXprt,
    /// The `xp_netid` of the transport's own, when that was copied. `svc_reg` may change it.
    netid: *mut libc::c_char,
    /// Its slot stays open.
    parts: ManuallyDrop<Box<Parts>>,
    places: Vec<Place>,
    /// How many of those have been used since the first.
    used: usize,
    /// How many have been [granted](places::take_extra).
    extra: usize,
}

impl HandleRing {
    /// Has it look like `own`. Its slot must be closed.
    #[cold]
    unsafe fn describe(&mut self, own: &Handle, endpoint: &Arc<Endpoint>) {
        (self.next, self.netid) = (self.parts.copy_of(own.c()), (*own.c()).xp_netid);
        self.next.xp_p1 = self.parts.slot.open(endpoint, false);
    }

    /// The next call's handle. `own` must be that of `endpoint`.
    #[inline(always)]
    pub unsafe fn begin(
        &mut self,
        own: &Handle,
        endpoint: &Arc<Endpoint>,
    ) -> (*mut SvcXprt, &'static Slot) {
        let place = match self.places.get(self.used) {
            Some(&place) if (*own.c()).xp_netid == self.netid => place,
            _ => self.prepare(own, endpoint),
        };
        self.used += 1;
        copy(place.0, &self.next);
        let slot = self.parts.slot;
        (*slot.extension.get()).flags = 0;
        (place.0, slot)
    }

    /// Returns the next place.
    #[inline(never)]
    unsafe fn prepare(&mut self, own: &Handle, endpoint: &Arc<Endpoint>) -> Place {
        if (*own.c()).xp_netid != self.netid {
            self.parts.slot.close();
            self.parts.take_buffers(&self.next);
            self.describe(own, endpoint);
        }
        if self.used == self.places.len() {
            let more = arena::per_page();
            let is_needed = self.used <= QUARANTINE[0];
            if is_needed || self.used + more <= QUARANTINE[1] && places::take_extra(more) {
                self.extra += if is_needed { 0 } else { more };
                self.places.extend(arena::take());
            } else {
                self.used = 0;
            }
        }
        self.places[self.used]
    }

    /// The handler that was given `c` has returned. False if the call is not simply over, and then
    /// [`detach`](Self::detach) must follow.
    #[inline(always)]
    pub unsafe fn finish(&mut self, c: *mut SvcXprt, slot: &Slot, serial: Serial) -> bool {
        let name_transport = || (&raw mut (*c).xp_p1).write_volatile(serial.to_p1());
        let Some(xp_p1) = slot.finish_and_reopen(name_transport) else { return false };
        // The handler may have replaced them.
        let buffers =
            |c: *mut SvcXprt| c.byte_add(BUFFERS.start).cast::<[u8; BUFFERS.end - BUFFERS.start]>();
        buffers(&raw mut self.next).write(buffers(c).read());
        self.next.xp_p1 = xp_p1;
        // What stays is the caller's address, and pointers to memory that is never freed.
        let dead = &ops::DEAD.0;
        buffers(c).write(buffers(std::ptr::from_ref(dead).cast_mut()).read());
        ((*c).xp_fd, (*c).xp_p3) = (-1, dead.xp_p3);
        true
    }

    /// Gives the last call's handle away, and goes on with a place of `others`.
    #[cold]
    pub unsafe fn detach(
        &mut self,
        own: &Handle,
        endpoint: &Arc<Endpoint>,
        others: &Places,
    ) -> Handle {
        let reused = others.reuse();
        let (place, parts) = pool::with_local(|pool| pool.take(reused));
        let place = std::mem::replace(&mut self.places[self.used - 1], place);
        let parts = std::mem::replace(&mut *self.parts, parts);
        self.describe(own, endpoint);
        Handle::at(place, parts, own.serial)
    }
}

impl Drop for HandleRing {
    fn drop(&mut self) {
        places::give_back_extra(self.extra);
        self.parts.take_buffers(&self.next);
        // SAFETY: this is the only drop. No call has any of the places, and their transport has gone.
        unsafe {
            pool::release_parts(ManuallyDrop::take(&mut self.parts));
            self.places.drain(..).for_each(|place| places::retire(place));
        }
    }
}

/// A transport's ring, which one thread has at a time.
#[derive(Default)]
pub struct SharedRing {
    /// Null while it is in use.
    idle: AtomicPtr<HandleRing>,
    is_made: AtomicBool,
}

impl SharedRing {
    /// It must be [put back](Self::put_back). `own` must be that of `endpoint`.
    #[inline(always)]
    pub unsafe fn take(
        &self,
        own: &Handle,
        endpoint: &Arc<Endpoint>,
    ) -> Option<NonNull<HandleRing>> {
        self.take_idle().or_else(|| self.make(own, endpoint))
    }

    #[inline(always)]
    fn take_idle(&self) -> Option<NonNull<HandleRing>> {
        NonNull::new(self.idle.swap(null_mut(), AcqRel))
    }

    /// ThreadSanitizer would not see the ring change hands.
    #[inline(never)]
    unsafe fn make(&self, own: &Handle, endpoint: &Arc<Endpoint>) -> Option<NonNull<HandleRing>> {
        if sanitizer::is_present() || self.is_made.swap(true, AcqRel) {
            return None;
        }
        let (parts, (next, places, used, extra)) = (pool::take_parts(), Default::default());
        let parts = ManuallyDrop::new(parts);
        let mut ring = Box::new(HandleRing { next, netid: null_mut(), parts, places, used, extra });
        ring.describe(own, endpoint);
        Some(Box::leak(ring).into())
    }

    /// `ring` must have been taken from here.
    #[inline(always)]
    pub unsafe fn put_back(&self, ring: NonNull<HandleRing>) {
        self.idle.store(ring.as_ptr(), Release);
    }

    /// Must follow the last handler of a closed connection, which the ring's slot would keep for ever.
    pub fn close(&self) {
        if let Some(ring) = self.take_idle() {
            // SAFETY: it is this thread's until it is put back.
            unsafe {
                let _closed = ring.as_ref().parts.slot.close();
                self.put_back(ring);
            }
        }
    }
}

impl Drop for SharedRing {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and nobody else has it.
        drop(self.take_idle().map(|ring| unsafe { Box::from_raw(ring.as_ptr()) }));
    }
}

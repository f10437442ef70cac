//! A message's storage. It is behind one pointer, so that a message is cheap to hand on, and a thread
//! reuses it together with its first buffer.
//!
//! Most messages are *plain*: they are one buffer of [`Heap::SMALL`], and have nothing else. One word says so,
//! and whatever might change that clears it.

use super::parts::Parts;
use super::{Part, Remainder, Tail};
use crate::budget::Charge;
use crate::pool::{Heap, Span};
use crate::sys::{TINY, View, cold_path, copy_payload, copy_short, copy_tiny, thread_state};
use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

const MOST_SPARES: u32 = 96;

/// It owns its body, unless that is [`EMPTY`].
pub struct Message(NonNull<Body>);

// SAFETY: only a spare body has a next one, and spares stay with their thread.
unsafe impl Send for Message {}

pub struct Body {
    /// Where a plain message begins. Null for any other.
    plain: *mut u8,
    pub(super) parts: Parts,
    /// The bytes of the first part that come before the message.
    pub(super) skipped: usize,
    pub(super) len: usize,
    /// The whole words of the first large item that was encoded.
    pub(super) item: Range<u32>,
    pub(super) direct: Option<Box<Direct>>,
    pub(super) charge: Charge,
    next_spare: *mut Body,
}

struct Empty(Body);

// SAFETY: it has no parts, and is never changed.
unsafe impl Sync for Empty {}

static EMPTY: Empty = Empty(Body::EMPTY);

/// What a message has beside its parts.
pub(super) enum Direct {
    /// At the client: the program's memory for the reply's first large item.
    Destination(Vec<Span>),
    /// At the server: what follows the parts.
    Remainder(Box<dyn Remainder>),
    /// The same, where that is still arriving.
    Tail(Box<dyn Tail>),
}

/// The bodies of plain messages that a thread keeps.
struct SpareBodies {
    first: Cell<*mut Body>,
    /// How many more it takes.
    room: Cell<u32>,
    /// Set while the list changes, in case a signal handler makes a call.
    is_busy: Cell<bool>,
    /// Whether the thread's end frees them, or has.
    has_destructor: Cell<bool>,
}

thread_state! {
    static SPARE_BODIES: SpareBodies;
}

impl SpareBodies {
    /// `None` if a signal has interrupted another change.
    #[inline(always)]
    fn change<T>(&self, change: impl FnOnce() -> Option<T>) -> Option<T> {
        if self.is_busy.get() {
            cold_path();
            return None;
        }
        self.is_busy.set(true);
        compiler_fence(SeqCst);
        let result = change();
        compiler_fence(SeqCst);
        self.is_busy.set(false);
        result
    }

    #[inline(always)]
    fn take(&self) -> Option<NonNull<Body>> {
        self.change(|| {
            let body = NonNull::new(self.first.get())?;
            // SAFETY: the list owns its bodies.
            self.first.set(unsafe { body.as_ref() }.next_spare);
            self.room.update(|room| room + 1);
            Some(body)
        })
    }

    /// `body` must be that of a plain message. If this is true, the list owns it.
    #[inline(always)]
    unsafe fn keep(&self, body: NonNull<Body>) -> bool {
        let keep = || {
            self.room.set(self.room.get().checked_sub(1)?);
            (*body.as_ptr()).next_spare = self.first.replace(body.as_ptr());
            Some(())
        };
        self.change(keep).is_some()
    }

    #[cold]
    fn open(&self) {
        struct Destructor;
        impl Drop for Destructor {
            fn drop(&mut self) {
                while let Some(body) = SPARE_BODIES.take() {
                    // SAFETY: it came from a box, and the list has let go of it.
                    drop(unsafe { Box::from_raw(body.as_ptr()) });
                }
                SPARE_BODIES.room.set(0);
            }
        }
        thread_local! {
            static DESTRUCTOR: Destructor = const { Destructor };
        }
        if !self.has_destructor.replace(true) && DESTRUCTOR.try_with(|_| ()).is_ok() {
            self.room.set(MOST_SPARES);
        }
    }
}

impl Body {
    const EMPTY: Self = Self {
        plain: null_mut(),
        parts: Parts::NONE,
        skipped: 0,
        len: 0,
        item: 0..0,
        direct: None,
        charge: Charge::NONE,
        next_spare: null_mut(),
    };

    #[cold]
    fn with_new_buffer() -> Option<NonNull<Self>> {
        let parts = Parts::One([Part::Heap(Heap::with_capacity(Heap::SMALL).ok()?)]);
        Some(Box::leak(Box::new(Self { parts, ..Self::EMPTY })).into())
    }

    /// It must be that of a plain message, or a spare.
    #[inline(always)]
    unsafe fn buffer(&mut self) -> &mut Heap {
        let heap = self.parts.buffer_mut().unwrap_unchecked();
        std::hint::assert_unchecked(heap.capacity() == Heap::SMALL);
        heap
    }
}

fn exhausted() -> io::Error {
    io::Error::from_raw_os_error(libc::ENOMEM)
}

impl Message {
    /// A plain one, and its buffer. `len` bytes, which must fit, must be written there before any is read.
    #[inline(always)]
    pub(super) unsafe fn unfilled(len: usize) -> io::Result<(Self, *mut u8)> {
        let body = SPARE_BODIES.take().or_else(Body::with_new_buffer);
        Ok(Self::in_spare(body.ok_or_else(exhausted)?, len))
    }

    #[inline(always)]
    unsafe fn in_spare(spare: NonNull<Body>, len: usize) -> (Self, *mut u8) {
        let body = &mut *spare.as_ptr();
        std::hint::assert_unchecked(len <= Heap::SMALL);
        body.buffer().set_len(len);
        (body.plain, body.skipped, body.len) = (body.buffer().start(), 0, len);
        (Self(spare), body.plain)
    }

    /// It must be plain, with nothing skipped, and its buffer must have been given `len` bytes.
    #[inline(always)]
    pub(super) unsafe fn set_filled(&mut self, len: usize) {
        let body = self.0.as_mut();
        std::hint::assert_unchecked(len <= Heap::SMALL);
        body.buffer().set_len(len);
        body.len = len;
    }

    /// In one buffer, which is a reused one if the bytes could be a Send.
    #[inline(always)]
    pub fn copy_of<'a>(bytes: impl Into<View<'a>>) -> io::Result<Self> {
        let bytes = bytes.into();
        Self::short_copy_of(bytes).map_or_else(|| Self::any_copy_of(bytes), Ok)
    }

    /// The same with no call, if the bytes are few and the thread has a buffer.
    #[inline(always)]
    pub fn short_copy_of(bytes: View) -> Option<Self> {
        if !crate::sys::SHORT.contains(&bytes.len()) {
            return None;
        }
        // SAFETY: the buffer has room for the bytes, and gets them.
        unsafe {
            let (message, start) = Self::in_spare(SPARE_BODIES.take()?, bytes.len());
            copy_short(start, bytes.start(), bytes.len());
            Some(message)
        }
    }

    /// The same for a Send. It must lie at the start of [`TINY`] bytes that can be read.
    #[inline(always)]
    pub unsafe fn short_copy_of_send(send: View) -> Option<Self> {
        if send.len() > TINY {
            return Self::short_copy_of(send);
        }
        let (message, start) = Self::in_spare(SPARE_BODIES.take()?, send.len());
        copy_tiny(start, send.start());
        Some(message)
    }

    #[inline(never)]
    pub fn any_copy_of(bytes: View) -> io::Result<Self> {
        if bytes.len() > Heap::SMALL {
            return Heap::copy_of(bytes).map(Self::from);
        }
        // SAFETY: the buffer has room for the bytes, and gets them.
        unsafe {
            let (message, start) = Self::unfilled(bytes.len())?;
            copy_payload(start, bytes.start(), bytes.len());
            Ok(message)
        }
    }

    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        !self.plain.is_null()
    }

    /// All of it, if it is plain.
    #[inline(always)]
    pub fn plain(&self) -> Option<&[u8]> {
        // SAFETY: its buffer has those bytes.
        self.is_plain().then(|| unsafe { std::slice::from_raw_parts(self.plain, self.len) })
    }

    /// Unlike that slice's, this pointer is good for the whole buffer.
    #[inline(always)]
    pub(super) fn plain_end(&self) -> Option<*const u8> {
        self.is_plain().then(|| self.plain.wrapping_add(self.len).cast_const())
    }

    /// The whole message, to be changed, if it is one buffer of ordinary memory.
    #[inline(always)]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        if self.is_plain() {
            // SAFETY: its buffer has those bytes, and is its own.
            return Some(unsafe { std::slice::from_raw_parts_mut(self.plain, self.len) });
        }
        let body = &mut **self;
        body.parts.buffer_mut()?.filled_mut().get_mut(body.skipped..)
    }

    /// Drops `len` bytes of the first part: a transport's header.
    #[inline(always)]
    pub fn skip(&mut self, len: usize) {
        assert!(len <= self.first_len());
        // SAFETY: a plain message owns its body, and stays plain.
        let body = if self.is_plain() { unsafe { self.0.as_mut() } } else { &mut **self };
        if !body.plain.is_null() {
            body.plain = body.plain.wrapping_add(len);
        }
        (body.skipped, body.len) = (body.skipped + len, body.len - len);
    }

    /// Keeps the first `len` bytes of a message that is in one piece.
    #[inline(always)]
    pub fn truncate(&mut self, len: usize) {
        // SAFETY: as above.
        let body = if self.is_plain() { unsafe { self.0.as_mut() } } else { &mut **self };
        body.parts.buffer_mut().expect("it is in one piece").truncate(body.skipped + len);
        body.len = body.len.min(len);
    }

    /// Drops it, with no call if it is plain.
    #[inline(always)]
    pub fn recycle(self) {
        let this = ManuallyDrop::new(self);
        // SAFETY: the body is given to the list or to `free`, and not used again.
        unsafe {
            if !(this.is_plain() && SPARE_BODIES.keep(this.0)) {
                free(this.0);
            }
        }
    }

    #[inline(always)]
    fn has_body(&self) -> bool {
        !std::ptr::eq(self.0.as_ptr(), &EMPTY.0)
    }
}

impl Default for Message {
    #[inline(always)]
    fn default() -> Self {
        Self(NonNull::from(&EMPTY.0))
    }
}

impl Deref for Message {
    type Target = Body;

    #[inline(always)]
    fn deref(&self) -> &Body {
        // SAFETY: the body is its own, or lives for ever.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Message {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Body {
        #[cold]
        fn empty() -> NonNull<Body> {
            Box::leak(Box::new(Body::EMPTY)).into()
        }
        if !self.has_body() {
            self.0 = empty();
        }
        // SAFETY: the body is its own.
        let body = unsafe { self.0.as_mut() };
        body.plain = null_mut();
        body
    }
}

impl Drop for Message {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn recycle(message: Message) {
            message.recycle();
        }
        if self.has_body() {
            recycle(Self(self.0));
        }
    }
}

/// `body` must be that of a message which is not used again.
#[inline(never)]
unsafe fn free(body: NonNull<Body>) {
    if std::ptr::eq(body.as_ptr(), &EMPTY.0) {
        return;
    }
    let Body { parts, direct, charge, item, .. } = &mut *body.as_ptr();
    if parts.buffer().is_some_and(|heap| heap.capacity() == Heap::SMALL)
        && direct.is_none()
        && charge.is_none()
    {
        *item = 0..0;
        if !SPARE_BODIES.has_destructor.get() {
            SPARE_BODIES.open();
        }
        if SPARE_BODIES.keep(body) {
            return;
        }
    }
    drop(Box::from_raw(body.as_ptr()));
}

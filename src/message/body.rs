//! A message's storage. It is behind one pointer, so that a message is cheap to hand on, and a thread
//! reuses it together with its first buffer.

use super::parts::Parts;
use super::{Message, Part, Remainder, Tail};
use crate::budget::Charge;
use crate::pool::{Heap, Span};
use crate::sys::{View, copy_payload, thread_state};
use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::null_mut;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

const MOST_SPARES: u32 = 96;

pub struct Body {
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

// SAFETY: only a spare has a next one, and spares stay with their thread.
unsafe impl Send for Body {}

/// What a message has beside its parts.
pub(super) enum Direct {
    /// At the client: the program's memory for the reply's first large item.
    Destination(Vec<Span>),
    /// At the server: what follows the parts.
    Remainder(Box<dyn Remainder>),
    /// The same, where that is still arriving.
    Tail(Box<dyn Tail>),
}

/// The bodies that a thread keeps. Each has one part, a buffer of [`Heap::SMALL`].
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
    #[inline(always)]
    fn change<T>(&self, change: impl FnOnce() -> T) -> T {
        self.is_busy.set(true);
        compiler_fence(SeqCst);
        let result = change();
        compiler_fence(SeqCst);
        self.is_busy.set(false);
        result
    }

    #[inline(always)]
    fn take(&self) -> Option<Box<Body>> {
        if self.is_busy.get() {
            return None;
        }
        self.change(|| {
            // SAFETY: the list owns its first body, which came from a box.
            let body = unsafe { Box::from_raw(self.first.get().as_mut()?) };
            self.first.set(body.next_spare);
            self.room.update(|room| room + 1);
            Some(body)
        })
    }

    #[inline(always)]
    fn takes(&self, body: &Body) -> bool {
        body.parts.buffer().is_some_and(|heap| heap.capacity() == Heap::SMALL)
            && body.direct.is_none()
            && body.charge.is_none()
            && self.room.get() > 0
            && !self.is_busy.get()
    }

    #[inline(always)]
    fn keep(&self, mut body: Box<Body>) {
        self.change(|| {
            body.next_spare = self.first.get();
            self.first.set(Box::into_raw(body));
            self.room.update(|room| room.wrapping_sub(1));
        });
    }

    /// For a body that it did not take.
    #[cold]
    fn open_and_keep(&self, body: Box<Body>) {
        struct Destructor;
        impl Drop for Destructor {
            fn drop(&mut self) {
                while SPARE_BODIES.take().is_some() {}
                SPARE_BODIES.room.set(0);
            }
        }
        thread_local! {
            static DESTRUCTOR: Destructor = const { Destructor };
        }
        if !self.has_destructor.replace(true) && DESTRUCTOR.try_with(|_| ()).is_ok() {
            self.room.set(MOST_SPARES);
        }
        if self.takes(&body) {
            self.keep(body);
        }
    }
}

impl Body {
    const EMPTY: Self = Self {
        parts: Parts::NONE,
        skipped: 0,
        len: 0,
        item: 0..0,
        direct: None,
        charge: Charge::NONE,
        next_spare: null_mut(),
    };

    #[cold]
    fn with_new_buffer() -> io::Result<Box<Self>> {
        let parts = Parts::One([Part::Heap(Heap::with_capacity(Heap::SMALL)?)]);
        Ok(Box::new(Self { parts, ..Self::EMPTY }))
    }

    /// It has one buffer of [`Heap::SMALL`], of which `len` bytes must be written before any is read.
    #[inline(always)]
    pub(super) unsafe fn small(len: usize) -> io::Result<(Box<Self>, *mut u8)> {
        let mut body = match SPARE_BODIES.take() {
            Some(body) => body,
            None => Self::with_new_buffer()?,
        };
        (body.skipped, body.len, body.item) = (0, len, 0..0);
        // A spare is kept only with such a buffer.
        let heap = body.parts.buffer_mut().unwrap_unchecked();
        std::hint::assert_unchecked(heap.capacity() == Heap::SMALL);
        heap.set_len(len);
        let start = heap.start();
        Ok((body, start))
    }
}

impl Message {
    #[inline(always)]
    pub(super) fn of(body: Box<Body>) -> Self {
        Self(ManuallyDrop::new(Some(body)))
    }

    /// In one buffer, which is a reused one if the bytes could be a Send.
    #[inline(always)]
    pub fn copy_of<'a>(bytes: impl Into<View<'a>>) -> io::Result<Self> {
        let bytes = bytes.into();
        if bytes.len() > Heap::SMALL {
            return Self::long_copy_of(bytes);
        }
        // SAFETY: the buffer has room for the bytes, and gets them.
        unsafe {
            let (body, start) = Body::small(bytes.len())?;
            copy_payload(start, bytes.start(), bytes.len());
            Ok(Self::of(body))
        }
    }

    #[cold]
    fn long_copy_of(bytes: View) -> io::Result<Self> {
        Heap::copy_of(bytes).map(Self::from)
    }
}

impl Deref for Message {
    type Target = Body;

    #[inline(always)]
    fn deref(&self) -> &Body {
        struct Shared(Body);
        // SAFETY: it has no parts, and is never changed.
        unsafe impl Sync for Shared {}
        static EMPTY: Shared = Shared(Body::EMPTY);
        self.0.as_deref().unwrap_or_else(|| {
            crate::sys::cold_path();
            &EMPTY.0
        })
    }
}

impl DerefMut for Message {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Body {
        #[cold]
        fn empty() -> Box<Body> {
            Box::new(Body::EMPTY)
        }
        self.0.get_or_insert_with(empty)
    }
}

impl Drop for Message {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(body) = self.0.take() {
            recycle(body);
        }
    }
}

#[inline(never)]
fn recycle(body: Box<Body>) {
    let spares = &*SPARE_BODIES;
    if spares.takes(&body) { spares.keep(body) } else { spares.open_and_keep(body) }
}

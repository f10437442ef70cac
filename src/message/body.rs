//! A message's storage. It is behind one pointer, since a call moves its messages a dozen times,
//! and it is reused together with its first buffer.

use super::{Message, Part, Remainder};
use crate::pool::{Heap, Span, Spares};
use crate::sys::View;
use smallvec::SmallVec;
use std::io;
use std::ops::{Deref, DerefMut, Range};

pub struct Body {
    pub(super) parts: SmallVec<[Part; 1]>,
    /// The bytes of the first part that come before the message.
    pub(super) skipped: usize,
    pub(super) len: usize,
    /// The whole words of the first large item that was encoded.
    pub(super) item: Range<u32>,
    pub(super) direct: Option<Box<Direct>>,
}

/// What a call has for direct placement.
pub(super) enum Direct {
    /// At the client: the program's memory for the reply's first large item.
    Destination(Vec<Span>),
    /// At the server: what follows the parts.
    Remainder(Box<dyn Remainder>),
}

thread_local! {
    /// Each is empty, but may have a part: a cleared buffer of [`Heap::SMALL`].
    static SPARES: Spares<Box<Body>> = const { Spares::up_to(96) };
}

impl Body {
    const EMPTY: Self =
        Self { parts: SmallVec::new_const(), skipped: 0, len: 0, item: 0..0, direct: None };

    #[inline(never)]
    fn without_parts() -> Box<Self> {
        let mut body = Spares::take(&SPARES).unwrap_or_else(|| Box::new(Self::EMPTY));
        body.parts.clear();
        body
    }

    #[cold]
    fn with_new_buffer(body: Option<Box<Self>>) -> io::Result<Box<Self>> {
        let mut body = body.unwrap_or_else(|| Box::new(Self::EMPTY));
        body.parts.push(Part::Heap(Heap::with_capacity(Heap::SMALL)?));
        Ok(body)
    }
}

impl Message {
    /// An empty message whose one part is a buffer of [`Heap::SMALL`], and where that starts.
    #[inline(always)]
    pub(super) fn small() -> io::Result<(Self, *mut u8)> {
        let body = match Spares::take(&SPARES) {
            Some(body) if !body.parts.is_empty() => body,
            bare => Body::with_new_buffer(bare)?,
        };
        let Part::Heap(heap) = &body.parts[0] else { unreachable!("only a buffer is kept") };
        let start = heap.start();
        Ok((Self(Some(body)), start))
    }

    /// In one buffer, which is a reused one if the bytes could be a Send.
    #[inline(always)]
    pub fn copy_of<'a>(bytes: impl Into<View<'a>>) -> io::Result<Self> {
        let bytes = bytes.into();
        let (mut message, _) = Self::small()?;
        let Body { parts, len, .. } = &mut *message;
        if let Part::Heap(heap) = &mut parts[0] {
            heap.extend(bytes)?;
            *len = bytes.len();
        }
        Ok(message)
    }
}

impl Deref for Message {
    type Target = Body;

    #[inline]
    fn deref(&self) -> &Body {
        struct Shared(Body);
        // SAFETY: it has no parts, and is never changed.
        unsafe impl Sync for Shared {}
        static EMPTY: Shared = Shared(Body::EMPTY);
        self.0.as_deref().unwrap_or(&EMPTY.0)
    }
}

impl DerefMut for Message {
    #[inline]
    fn deref_mut(&mut self) -> &mut Body {
        self.0.get_or_insert_with(Body::without_parts)
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        if let Some(body) = self.0.take() {
            recycle(body);
        }
    }
}

fn recycle(mut body: Box<Body>) {
    #[cold]
    fn empty(body: &mut Body) {
        *body = Body::EMPTY;
    }
    match &mut *body.parts {
        [Part::Heap(heap)] if heap.capacity() == Heap::SMALL && body.direct.is_none() => {
            heap.clear()
        }
        _ => empty(&mut body),
    }
    (body.skipped, body.len, body.item) = (0, 0, 0..0);
    Spares::keep(&SPARES, body);
}

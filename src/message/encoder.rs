//! The XDR stream that writes a message.
//!
//! It is windowed (see [`crate::abi::xdr`]), and keeps its state behind `x_base`. The operations
//! need a stream that [`Encoder::run`] made.

mod file;

pub use file::put_file;

use super::parts::Parts;
use super::{Content, Message, Part, count_copy};
use crate::abi::xdr::{CONTROL_ITEM, advance, window_getlong, window_putlong};
use crate::abi::{Bool, FALSE, XDR_ENCODE, Xdr, XdrOps};
use crate::config::config;
use crate::pool::{Heap, Span};
use crate::stats::trace;
use crate::sys::{View, copy_payload};
use libc::{c_char, c_int, c_uint, c_void};
use std::io;
use std::mem::ManuallyDrop;

/// An item of this size that does not fit the window gets a part of its own,
const LARGE_ITEM: usize = 4 << 10;
/// as long as the message has fewer parts than this,
const FEW_PARTS: usize = 8;
/// or than this if the item stays in the program's memory: 16 spans and the parts around them.
const MOST_PARTS: usize = 18;
/// A stream gets bytes early only from this size on, where libtirpc would fragment too.
const STREAMED: usize = 64 << 10;
const LARGEST_WINDOW: usize = 16 << 20;

/// Where a message that outgrows its first buffer is bound. Each method may decline.
pub trait Sink {
    /// The longest message, if that is not the process's.
    fn limit(&self) -> Option<usize> {
        None
    }

    /// Memory that the transport can send from, for up to `len` bytes at `position`.
    fn stage(&self, _position: usize, _len: usize) -> Option<Span> {
        None
    }

    /// The span of the program's `bytes`, if they can be sent in place.
    fn admit(&self, _bytes: View) -> Option<Span> {
        None
    }

    /// Puts an item into staged memory: see [`Memory::fill`](crate::fabric::Memory::fill).
    fn fill(&self, span: &mut Span, content: &mut dyn Content) {
        content.write_all_to(span);
    }

    /// Sends the message so far at once. The last slice is an item that is still the program's, or empty.
    /// More will follow.
    fn drain(&self, _slices: &[View]) -> bool {
        false
    }
}

/// Keeps the whole message in ordinary memory.
pub struct HeapOnly;

impl Sink for HeapOnly {}

/// The same for a message of up to so many bytes.
pub struct Bounded(pub usize);

impl Sink for Bounded {
    #[inline]
    fn limit(&self) -> Option<usize> {
        Some(self.0)
    }
}

pub struct Encoder<'a> {
    sink: &'a dyn Sink,
    message: Message,
    /// The part under the cursor, and its position in the message.
    index: usize,
    base: usize,
    /// The bytes that have been drained.
    gone: usize,
    /// The program has asked for its position, and so may come back: nothing leaves early.
    marked: bool,
    notes: Option<Box<Notes>>,
}

#[derive(Default)]
struct Notes {
    /// The first of the bytes that have been drained, during a trace.
    head: Vec<u8>,
    error: Option<io::Error>,
}

static OPS: XdrOps = XdrOps {
    x_getlong: Some(window_getlong),
    x_putlong: Some(window_putlong),
    x_getbytes: None,
    x_putbytes: Some(put_bytes),
    x_getpostn: Some(get_position),
    x_setpostn: Some(set_position),
    x_inline: Some(inline),
    x_destroy: None,
    x_control: Some(control),
};

/// Why a message was not encoded: the library's cause, or none if the program's routine failed.
pub type Failure = Option<io::Error>;

impl<'a> Encoder<'a> {
    /// Has `encode` write a message. Returns what was not drained.
    #[inline(always)]
    pub fn run(
        sink: &'a impl Sink,
        mut encode: impl FnMut(*mut Xdr) -> bool,
    ) -> Result<Message, Failure> {
        // SAFETY: it is empty.
        let (message, start) = unsafe { Message::unfilled(0) }?;
        let mut encoder =
            Self { sink, message, index: 0, base: 0, gone: 0, marked: false, notes: None };
        let mut xdrs = Xdr { x_op: XDR_ENCODE, x_ops: &OPS, ..Xdr::default() };
        (xdrs.x_private, xdrs.x_handy) = (start, Heap::SMALL as c_uint);
        xdrs.x_base = (&raw mut encoder).cast();
        let is_encoded = encode(&mut xdrs);
        let len = xdrs.x_private.addr().wrapping_sub(start.addr());
        // The process's limit is above any plain message.
        if is_encoded && encoder.message.is_plain() && sink.limit().is_none_or(|most| len <= most) {
            debug_assert!(encoder.notes.is_none());
            let mut encoder = ManuallyDrop::new(encoder);
            // SAFETY: the cursor has passed these bytes, and the encoder has nothing else to drop.
            unsafe {
                encoder.message.set_filled(len);
                return Ok(std::ptr::read(&encoder.message));
            }
        }
        crate::sys::cold_path();
        encoder.finish(&xdrs, is_encoded)
    }

    /// How long the message is that `xdrs`, from [`run`](Self::run), has been given so far.
    #[inline(always)]
    pub unsafe fn len_of(xdrs: *mut Xdr) -> usize {
        let encoder = encoder(xdrs);
        if encoder.message.is_plain() {
            return Heap::SMALL - (*xdrs).x_handy as usize;
        }
        crate::sys::cold_path();
        encoder.base + encoder.offset(&*xdrs)
    }

    /// The same message's start, for a trace.
    pub unsafe fn head_of(xdrs: *mut Xdr) -> Vec<u8> {
        let encoder = encoder(xdrs);
        let len = encoder.settle(&*xdrs);
        match encoder.gone {
            0 => trace::head(encoder.message.slices(0..len)),
            _ => std::mem::take(&mut encoder.notes().head),
        }
    }

    /// The message ends at the cursor, as it does on libtirpc's streams.
    #[cold]
    fn finish(mut self, xdrs: &Xdr, is_encoded: bool) -> Result<Message, Failure> {
        if !is_encoded {
            return Err(self.notes.and_then(|notes| notes.error));
        }
        let offset = self.offset(xdrs);
        self.check_length(self.base + offset)?;
        self.set_part_len(offset);
        let kept = self.index + usize::from(offset > 0);
        if kept < self.message.parts.len() {
            self.message.parts.change(|parts| parts.truncate(kept));
        }
        self.message.len = self.base + offset - self.gone;
        Ok(self.message)
    }

    /// A message that has any is not plain.
    fn notes(&mut self) -> &mut Notes {
        let _ = &mut *self.message;
        self.notes.get_or_insert_default()
    }

    fn limit(&self) -> usize {
        self.sink.limit().unwrap_or_else(|| config().max_message)
    }

    fn check_length(&self, len: usize) -> io::Result<()> {
        if len <= self.limit() {
            return Ok(());
        }
        let cause = format!("the message is longer than the limit of {} bytes", self.limit());
        Err(io::Error::new(io::ErrorKind::FileTooLarge, cause))
    }

    #[inline]
    fn part(&self) -> &Part {
        &self.message.parts[self.index]
    }

    #[inline]
    fn at_last_part(&self) -> bool {
        self.index + 1 == self.message.parts.len()
    }

    /// How far the cursor is into its part.
    #[inline(never)]
    fn offset(&self, xdrs: &Xdr) -> usize {
        xdrs.x_private.addr() - self.part().view().start().addr()
    }

    #[inline]
    fn set_part_len(&mut self, len: usize) {
        match &mut self.message.parts[self.index] {
            // SAFETY: the cursor has passed these bytes.
            Part::Heap(heap) => unsafe { heap.set_len(len) },
            Part::Staged(span) | Part::Lent(span) => span.set_len(len),
        }
    }

    /// Notes what has been written through the window, and returns the cursor's position.
    fn settle(&mut self, xdrs: &Xdr) -> usize {
        let offset = self.offset(xdrs);
        self.set_part_len(offset.max(self.part().len()));
        self.base + offset
    }

    /// Only the last part can grow. It is never the program's, nor an item's own.
    #[inline]
    fn open_window(&self, xdrs: &mut Xdr, offset: usize) {
        let (start, end) = match self.part() {
            Part::Heap(heap) if self.at_last_part() => (heap.start(), heap.capacity()),
            Part::Heap(heap) => (heap.start(), heap.len()),
            Part::Staged(span) if self.at_last_part() => (span.start(), span.room() & !3),
            Part::Staged(span) | Part::Lent(span) => (span.start(), span.len()),
        };
        xdrs.x_private = start.wrapping_add(offset);
        xdrs.x_handy = (end - offset) as c_uint;
    }

    fn append(&mut self, part: Part) {
        self.base += self.part().len();
        self.message.parts.push(part);
        self.index += 1;
    }

    /// Moves the cursor into a part that exists, to write over it.
    fn revisit(&mut self, xdrs: &mut Xdr, index: usize, offset: usize) -> io::Result<()> {
        let parts = &mut self.message.parts;
        match &mut parts[index] {
            lent @ Part::Lent(_) => lent.make_private()?,
            Part::Staged(span) => span.tag = None,
            Part::Heap(_) => {}
        }
        self.base = self.gone + parts[..index].iter().map(|part| part.len()).sum::<usize>();
        self.index = index;
        self.open_window(xdrs, offset);
        Ok(())
    }

    /// Offers the sink every part, and then `item`.
    fn drain(&mut self, xdrs: &mut Xdr, item: View) -> io::Result<bool> {
        let end = self.base + self.part().len() + item.len();
        if self.marked || end - self.gone < STREAMED {
            return Ok(false);
        }
        let next = Heap::with_capacity(if item.is_empty() { Heap::MEDIUM } else { Heap::SMALL })?;
        if self.gone == 0 && trace::is_on() {
            let head = trace::head(self.message.parts.iter().map(Part::view).chain([item]));
            self.notes().head = head;
        }
        let slices: Vec<_> = self.message.parts.iter().map(Part::view).chain([item]).collect();
        if !self.sink.drain(&slices) {
            return Ok(false);
        }
        self.message.parts = Parts::One([Part::Heap(next)]);
        (self.index, self.base, self.gone) = (0, end, end);
        self.open_window(xdrs, 0);
        Ok(true)
    }

    /// Offers the sink the message up to the last few bytes of an item. Returns how many of those left.
    fn drain_item(&mut self, xdrs: &mut Xdr, item: View) -> io::Result<Option<usize>> {
        // A record's last fragment must not be empty, so a stream leaves a word for it.
        let most = item.len() - 4;
        Ok((item.len() >= STREAMED && self.drain(xdrs, item.slice(0..most))?).then_some(most))
    }

    /// Takes all but the last few bytes of an item without a window, and returns how many.
    fn put_item(&mut self, xdrs: &mut Xdr, position: usize, item: View) -> io::Result<usize> {
        if let Some(sent) = self.drain_item(xdrs, item)? {
            return Ok(sent);
        }
        // Parts end on whole words, so that no chunk needs padding.
        let body = item.slice(0..item.len() & !3);
        if !position.is_multiple_of(4) || self.message.parts.len() >= MOST_PARTS {
            return Ok(0);
        }
        let part = if let Some(span) = self.sink.admit(body) {
            Part::Lent(span)
        } else if self.message.parts.len() < FEW_PARTS
            && let Some(mut span) =
                self.sink.stage(position, body.len()).filter(|span| span.len() == body.len())
        {
            count_copy(body.len());
            self.fill(&mut span, &mut { body }, self.marked);
            Part::Staged(span)
        } else {
            return Ok(0);
        };
        self.append_item(xdrs, part)?;
        Ok(body.len())
    }

    fn fill(&self, span: &mut Span, content: &mut dyn Content, may_be_patched: bool) {
        // A tag is wasted on an item that is patched, and a Send takes only one.
        let mut spans = self.message.parts.iter().filter_map(Part::span);
        match may_be_patched || spans.any(|span| span.tag.is_some()) {
            true => content.write_all_to(span),
            false => self.sink.fill(span, content),
        }
    }

    /// Adds an item's own part, and moves the cursor behind it.
    fn append_item(&mut self, xdrs: &mut Xdr, part: Part) -> io::Result<()> {
        let tail = match self.part() {
            Part::Heap(unused) if unused.is_empty() && self.index > 0 => {
                self.index -= 1;
                self.base -= self.part().len();
                self.message.parts.change(|parts| parts.remove(self.index + 1))
            }
            _ => Part::Heap(Heap::with_capacity(Heap::SMALL)?),
        };
        self.append(part);
        self.append(tail);
        self.open_window(xdrs, 0);
        Ok(())
    }

    fn note_item(&mut self, position: usize, len: usize) {
        if len >= Heap::SMALL && position.is_multiple_of(4) && self.message.item.is_empty() {
            self.message.item = position as u32..(position + (len & !3)) as u32;
        }
    }

    /// Moves on from a full window, with at least `wanted` bytes still to write.
    fn next_window(&mut self, xdrs: &mut Xdr, wanted: usize) -> io::Result<()> {
        let position = self.settle(xdrs);
        if !self.at_last_part() {
            return self.revisit(xdrs, self.index + 1, 0);
        }
        if self.drain(xdrs, View::EMPTY)? {
            return Ok(());
        }
        let len = (position - self.gone)
            .clamp(Heap::MEDIUM, LARGEST_WINDOW)
            .max(wanted)
            .next_multiple_of(4);
        self.append(match self.sink.stage(position, len).filter(|span| span.len() >= 4) {
            // The memory budget has been asked only for that much of a Reply chunk.
            Some(span) => Part::Staged(span.confined().with_len(0)),
            None => Part::Heap(Heap::with_capacity(len)?),
        });
        self.open_window(xdrs, 0);
        Ok(())
    }

    fn put(&mut self, xdrs: &mut Xdr, mut bytes: View) -> io::Result<()> {
        let position = self.settle(xdrs);
        self.check_length(position + bytes.len())?;
        let appending = self.at_last_part() && self.offset(xdrs) == self.part().len();
        if appending && bytes.len() >= LARGE_ITEM {
            self.note_item(position, bytes.len());
            bytes = bytes.split_at(self.put_item(xdrs, position, bytes)?).1;
        }
        count_copy(bytes.len());
        loop {
            let (now, later) = bytes.split_at(bytes.len().min(xdrs.x_handy as usize));
            // SAFETY: the window has room for `now`.
            unsafe { copy_to_window(xdrs, now) };
            if later.is_empty() {
                return Ok(());
            }
            self.next_window(xdrs, later.len())?;
            bytes = later;
        }
    }

    fn seek(&mut self, xdrs: &mut Xdr, target: usize) -> io::Result<()> {
        self.settle(xdrs);
        let mut offset = target
            .checked_sub(self.gone)
            .ok_or_else(|| io::Error::other("xdr_setpos went back to bytes that have been sent"))?;
        self.check_length(target)?;
        let last = self.message.parts.len() - 1;
        let mut index = 0;
        while index < last && offset >= self.message.parts[index].len() {
            offset -= self.message.parts[index].len();
            index += 1;
        }
        let written = offset.min(self.message.parts[index].len());
        self.marked = true;
        self.revisit(xdrs, index, written)?;
        // What is skipped is zeroed, not left as the buffer's last use had it.
        let zeros = [0; 256];
        (written..offset)
            .step_by(zeros.len())
            .try_for_each(|at| self.put(xdrs, View::from(&zeros[..zeros.len().min(offset - at)])))
    }

    fn report(&mut self, result: io::Result<()>) -> Bool {
        result.map_err(|error| self.notes().error = Some(error)).is_ok().into()
    }
}

unsafe fn encoder<'a>(xdrs: *mut Xdr) -> &'a mut Encoder<'a> {
    &mut *(*xdrs).x_base.cast()
}

/// False if the window is too short.
#[inline]
unsafe fn copy_to_window(xdrs: *mut Xdr, bytes: View) -> bool {
    advance(xdrs, bytes.len() as c_uint)
        .map(|at| copy_payload(at, bytes.start(), bytes.len()))
        .is_some()
}

unsafe extern "C-unwind" fn put_bytes(xdrs: *mut Xdr, from: *const c_char, len: c_uint) -> Bool {
    if len == 0 || from.is_null() {
        return if len == 0 { true.into() } else { FALSE };
    }
    let bytes = View::new(from.cast(), len as usize);
    if bytes.len() < Heap::SMALL && copy_to_window(xdrs, bytes) {
        count_copy(bytes.len());
        return true.into();
    }
    let result = encoder(xdrs).put(&mut *xdrs, bytes);
    encoder(xdrs).report(result)
}

unsafe extern "C-unwind" fn get_position(xdrs: *mut Xdr) -> c_uint {
    encoder(xdrs).marked = true;
    encoder(xdrs).settle(&*xdrs) as c_uint
}

unsafe extern "C-unwind" fn set_position(xdrs: *mut Xdr, position: c_uint) -> Bool {
    let result = encoder(xdrs).seek(&mut *xdrs, position as usize);
    encoder(xdrs).report(result)
}

unsafe extern "C-unwind" fn control(xdrs: *mut Xdr, request: c_int, argument: *mut c_void) -> Bool {
    if request == CONTROL_ITEM {
        let len = (*argument.cast::<&[View]>()).iter().map(|view| view.len()).sum();
        let position = encoder(xdrs).settle(&*xdrs);
        encoder(xdrs).note_item(position, len);
    }
    (request == CONTROL_ITEM).into()
}

/// Words of the window, if it has them and is aligned.
pub(super) unsafe extern "C-unwind" fn inline(xdrs: *mut Xdr, len: c_uint) -> *mut i32 {
    if !(*xdrs).x_private.cast::<i32>().is_aligned() {
        return std::ptr::null_mut();
    }
    advance(xdrs, len).unwrap_or_default().cast()
}

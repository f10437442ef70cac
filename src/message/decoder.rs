//! The XDR stream that reads a message.
//!
//! It is windowed (see [`crate::abi::xdr`]), and keeps its state behind `x_base`. The operations
//! need a stream that [`Decoder::run`] made.

use super::parts::Parts;
use super::{ITEM_TAIL, Message, More, Part, count_copy};
use crate::abi::xdr::{self, Adoption, window_getlong, window_putlong};
use crate::abi::{Bool, FALSE, XDR_DECODE, Xdr, XdrOps};
use crate::budget::{self, Charge, Term};
use crate::config::config;
use crate::pool::{self, DIRECT_ALIGNMENT, Heap};
use crate::sys::View;
use libc::{c_char, c_int, c_long, c_uint, c_void};
use std::io;

pub struct Decoder {
    message: Message,
    /// Whether large items may be handed to the program in pool memory, and must be aligned.
    pub lend: bool,
    /// The part under the cursor, the bytes of it that were left when the last run ended, and the
    /// bytes of the parts after it. A message is shorter than 4 GiB.
    index: u32,
    left: u32,
    later: usize,
    /// Bytes before this position may have been given away.
    floor: u32,
    /// The program has been given pointers into the message.
    is_inlined: bool,
    /// Why the rest of its tail has not come.
    pub tail_error: Option<io::ErrorKind>,
}

static OPS: XdrOps = XdrOps {
    x_getlong: Some(window_getlong),
    x_putlong: Some(window_putlong),
    x_getbytes: Some(get_bytes),
    x_putbytes: None,
    x_getpostn: Some(get_position),
    x_setpostn: Some(set_position),
    x_inline: Some(inline),
    x_destroy: None,
    x_control: Some(control),
};

/// For a message that lies partly in the program's memory, which may be decoded into before that
/// part has been read. With no window, every copy is seen.
static PLACED_OPS: XdrOps = XdrOps {
    x_getlong: Some(get_long_placed),
    x_getbytes: Some(get_bytes_placed),
    x_inline: Some(no_inline),
    ..OPS
};

impl Decoder {
    #[inline(always)]
    pub fn new(message: Message, lend: bool) -> Self {
        if message.is_plain() {
            return Self { lend, ..Self::after(message, 0) };
        }
        let left = message.first_len();
        let (left, later) = (left as u32, message.len - left);
        Self { message, lend, index: 0, left, later, floor: 0, is_inlined: false, tail_error: None }
    }

    /// For a message in one piece whose first `read` bytes have been read.
    #[inline(always)]
    pub fn after(message: Message, read: usize) -> Self {
        let left = (message.len - read) as u32;
        Self {
            message,
            lend: false,
            index: 0,
            left,
            later: 0,
            floor: 0,
            is_inlined: false,
            tail_error: None,
        }
    }

    /// Has `decode` read on from where the last run stopped.
    #[inline(always)]
    pub fn run<T>(&mut self, decode: impl FnOnce(*mut Xdr) -> T) -> T {
        let mut xdrs = Xdr { x_op: XDR_DECODE, x_ops: &OPS, x_handy: self.left, ..Xdr::default() };
        let end = match self.message.plain_end() {
            Some(end) => end,
            None => {
                crate::sys::cold_path();
                if self.later > 0 && self.message.borrows() {
                    xdrs.x_ops = &PLACED_OPS;
                }
                self.part().start().wrapping_add(self.part().len())
            }
        };
        xdrs.x_private = end.wrapping_sub(self.left as usize).cast_mut();
        xdrs.x_base = (&raw mut *self).cast();
        let result = decode(&mut xdrs);
        self.left = xdrs.x_handy;
        result
    }

    #[inline]
    pub fn message(&self) -> &Message {
        &self.message
    }

    #[inline(always)]
    pub fn is_one_buffer(&self) -> bool {
        self.message.is_plain()
            || self.message.parts.buffer().is_some() && self.message.direct.is_none()
    }

    /// Whether the program can have no more use for it.
    #[inline]
    pub fn is_finished(&self) -> bool {
        !self.is_inlined && self.is_read()
    }

    #[inline]
    pub fn is_read(&self) -> bool {
        self.later == 0 && self.left == 0 && self.message.direct.is_none()
    }

    /// Whether some of what is still to be read lies in the peer's memory.
    pub fn has_unread_shared(&self) -> bool {
        let mut unread =
            self.message.parts.iter().skip(self.index as usize + usize::from(self.left == 0));
        unread.any(|part| part.span().is_some_and(pool::Span::is_shared))
    }

    #[inline]
    pub fn is_inlined(&self) -> bool {
        self.is_inlined
    }

    /// Drops it, with no call if its message is plain.
    #[inline(always)]
    pub fn recycle(self) {
        self.message.recycle();
    }

    /// What must stay for the pointers that `XDR_INLINE` has returned.
    #[inline]
    pub fn into_inlined(mut self) -> Option<Message> {
        self.is_inlined.then(|| {
            self.drop_spans();
            self.message
        })
    }

    /// The peer may reuse its memory from now on. If more was to be read there, nothing more can be.
    #[inline(always)]
    pub fn forfeit(&mut self) {
        if !self.is_one_buffer() {
            self.forfeit_parts();
        }
    }

    #[inline(never)]
    fn forfeit_parts(&mut self) {
        let is_shared = |part: &Part| part.span().is_some_and(pool::Span::is_shared);
        if self.message.remainder_len() > 0 || self.has_unread_shared() {
            self.drop_spans();
        } else if self.message.parts.iter().any(is_shared) {
            self.floor =
                self.floor.max((self.message.len - self.later - self.left as usize) as u32);
        }
    }

    /// Leaves the cursor at the end.
    #[cold]
    fn drop_spans(&mut self) {
        if self.message.parts.buffer().is_none() {
            self.message.parts.change(|parts| parts.retain(|part| matches!(part, Part::Heap(_))));
        }
        (self.index, self.left, self.later) = (self.message.parts.len() as u32, 0, 0);
        (self.floor, self.message.direct) = (u32::MAX, None);
    }

    /// Copies what is still to be read out of the peer's memory.
    pub fn make_private(&mut self) -> io::Result<()> {
        self.fetch(&[]).and_then(|()| self.unshare())
    }

    /// The same for what has arrived.
    pub fn unshare(&mut self) -> io::Result<()> {
        if self.is_read() {
            self.forfeit();
        }
        // The program may go back, but not into what is left shared.
        let unread = self.later + self.part().len();
        self.floor = self.floor.max(self.message.len.saturating_sub(unread) as u32);
        self.message.parts.iter_mut().skip(self.index as usize).try_for_each(Part::make_private)
    }

    pub fn set_charge(&mut self, charge: Charge) {
        self.message.set_charge(charge);
    }

    /// Waits for as much of a [tail](super::Tail) as the memory budget could ever hold.
    pub fn receive_tail(&mut self) -> io::Result<()> {
        self.receive_tail_within(budget::limit())
    }

    fn receive_tail_within(&mut self, room: usize) -> io::Result<()> {
        let (before, had_part) = (self.message.len, self.message.parts.len() > self.index as usize);
        let received = self.message.receive_tail(before + room);
        self.later += self.message.len - before;
        if !had_part {
            self.left = self.part().len() as u32;
            self.later -= self.left as usize;
        }
        received
    }

    /// Makes what is still to be read private, for as long as the peer stays. False if the memory
    /// budget has no room for that.
    pub fn keep_within_budget(&mut self) -> bool {
        while self.message.has_tail() {
            if !budget::has_room(Heap::MEDIUM, Term::Brief) || self.receive_tail_within(1).is_err()
            {
                return false;
            }
        }
        let len =
            self.message.parts.iter().map(Part::len).sum::<usize>() + self.message.remainder_len();
        self.set_charge(Charge::NONE);
        let charge =
            if len > Heap::SMALL { Charge::new(len, Term::Brief) } else { Some(Charge::NONE) };
        let is_kept = charge.is_some() && !self.is_read() && self.make_private().is_ok();
        self.set_charge(charge.unwrap_or_default());
        is_kept
    }

    /// Lets go of the parts, which must have been read, and waits for more of the tail. Returns how many
    /// bytes have gone straight to `to`, which must have room for `len`.
    unsafe fn next_of_tail(&mut self, xdrs: &mut Xdr, to: *mut u8, len: usize) -> Option<usize> {
        let message = &mut self.message;
        (message.parts, message.skipped, message.charge) = (Parts::NONE, 0, Charge::NONE);
        let more = message.read_tail(std::slice::from_raw_parts_mut(to.cast(), len));
        self.tail_error = more.as_ref().err().map(io::Error::kind);
        let (before, filled) =
            (message.len, if let Ok(More::Filled(len)) = more { len } else { 0 });
        message.len += filled;
        (self.index, self.floor) = (0, message.len as u32);
        if let Ok(More::Parts(parts)) = more {
            // Without memory for them, the message ends here.
            if message.extend(parts).is_err() {
                message.direct = None;
            }
        }
        self.open_window(xdrs, 0);
        self.later = self.message.len - self.floor as usize - self.part().len();
        (self.message.len > before).then_some(filled)
    }

    /// Waits for the end of its tail, if it has one, and drops that unread.
    pub fn skip_tail(&mut self) {
        while self.message.has_tail() {
            // SAFETY: nothing is to be filled.
            unsafe { self.next_of_tail(&mut Xdr::default(), std::ptr::dangling_mut(), 0) };
        }
    }

    /// Reads from a message that may have a tail. `to` must have room for `len` bytes.
    #[cold]
    unsafe fn copy_out_arriving(&mut self, xdrs: &mut Xdr, to: *mut u8, len: usize) -> Option<()> {
        let mut done = 0;
        loop {
            let step = self.remaining(xdrs).min(len - done);
            self.copy_out(xdrs, to.add(done), step);
            done += step;
            if done == len {
                return Some(());
            }
            done += self.next_of_tail(xdrs, to.add(done), len - done)?;
        }
    }

    /// Adds the remainder, if there is one. It begins with what is to be decoded into `destination`.
    fn fetch(&mut self, destination: &[View]) -> io::Result<()> {
        if let Some(remainder) = self.message.take_remainder() {
            let rest = remainder.fetch(pool::borrow_all(destination))?;
            self.later += rest.len();
            self.message.extend(rest)?;
        }
        Ok(())
    }

    /// Whether the next bytes are enough to fill `destination`, once they have been fetched.
    #[inline]
    fn prepare_for(&mut self, xdrs: &Xdr, destination: &[View]) -> bool {
        let (len, here) = (destination.iter().map(|view| view.len()).sum(), self.remaining(xdrs));
        here >= len
            || here + self.message.remainder_len() >= len
                && self.fetch(if here == 0 { destination } else { &[] }).is_ok()
    }

    /// Moves the unread bytes that a copy of the next ones to `to` would overwrite.
    fn make_way(&mut self, xdrs: &mut Xdr, to: View) -> io::Result<()> {
        let addresses = |view: View| view.start().addr()..view.start().addr() + view.len();
        let (to, offset) = (addresses(to), self.part().len() - xdrs.x_handy as usize);
        let (mut read, mut place) = (offset, to.start);
        for part in self.message.parts.iter_mut().skip(self.index as usize) {
            let unread = addresses(part.view().split_at(std::mem::take(&mut read)).1);
            if unread.start < to.end && to.start < unread.end && unread.start != place {
                part.make_private()?;
            }
            place += unread.len();
        }
        self.open_window(xdrs, offset);
        Ok(())
    }

    /// For a long wait. See [`Message::compacted`].
    pub fn compact(&mut self) {
        if self.message.in_one_piece().is_some()
            && !self.is_inlined
            && self.index == 0
            && self.floor == 0
        {
            self.message = std::mem::take(&mut self.message).compacted();
        }
    }

    #[inline]
    fn part(&self) -> View<'_> {
        self.message.parts.get(self.index as usize).map_or(View::EMPTY, Part::view)
    }

    #[inline]
    fn open_window(&self, xdrs: &mut Xdr, offset: usize) {
        let window = self.part().split_at(offset).1;
        xdrs.x_private = window.start().cast_mut();
        xdrs.x_handy = window.len() as c_uint;
    }

    fn remaining(&self, xdrs: &Xdr) -> usize {
        xdrs.x_handy as usize + self.later
    }

    /// Steps to the next part that has bytes, if the window is used up.
    fn refill(&mut self, xdrs: &mut Xdr) {
        while xdrs.x_handy == 0 && self.later > 0 {
            self.index += 1;
            self.later -= self.part().len();
            self.open_window(xdrs, 0);
        }
    }

    /// Moves on by `len` bytes, which must remain, and shows them to `take` with their offset.
    fn consume(
        &mut self,
        xdrs: &mut Xdr,
        len: usize,
        mut take: impl FnMut(usize, *const u8, usize),
    ) {
        let mut done = 0;
        while done < len {
            self.refill(xdrs);
            let step = (len - done).min(xdrs.x_handy as usize);
            take(done, xdrs.x_private, step);
            xdrs.x_private = xdrs.x_private.wrapping_add(step);
            xdrs.x_handy -= step as c_uint;
            done += step;
        }
    }

    /// `to` must have room for `len` bytes.
    unsafe fn copy_out(&mut self, xdrs: &mut Xdr, to: *mut u8, len: usize) {
        let mut in_place = 0;
        self.consume(xdrs, len, |done, from, step| match from == to.add(done) {
            true => in_place += step,
            false => crate::sys::copy_payload(to.add(done), from, step),
        });
        count_copy(len - in_place);
    }

    fn seek(&mut self, xdrs: &mut Xdr, target: usize) -> bool {
        while target > self.message.len && self.message.has_tail() {
            // SAFETY: nothing is to be filled.
            unsafe { self.next_of_tail(xdrs, std::ptr::dangling_mut(), 0) };
        }
        if target > self.message.len && self.fetch(&[]).is_err()
            || !(self.floor as usize..=self.message.len).contains(&target)
        {
            return false;
        }
        // Counted from the end, because earlier parts may be gone.
        let wanted = self.message.len - target;
        while self.part().len() + self.later < wanted {
            self.later += self.part().len();
            self.index -= 1;
        }
        self.open_window(xdrs, 0);
        self.consume(xdrs, self.remaining(xdrs) - wanted, |_, _, _| {});
        true
    }

    /// The next `len` bytes, in memory that is the program's from now on.
    fn adopt(&mut self, xdrs: &mut Xdr, len: usize) -> Option<*mut u8> {
        // Its buffer holds the header too, and is used again.
        if self.message.is_plain() && !self.lend {
            return None;
        }
        if len > self.remaining(xdrs) {
            self.fetch(&[]).ok()?;
        }
        self.refill(xdrs);
        let start = self.give_away(xdrs, len);
        if start.is_none() && self.lend { self.lend_copy(xdrs, len) } else { start }
    }

    #[inline(never)]
    fn lend_copy(&mut self, xdrs: &mut Xdr, len: usize) -> Option<*mut u8> {
        // Pages are touched only as the bytes of a tail arrive.
        let most =
            if self.message.has_tail() { config().max_message } else { self.remaining(xdrs) };
        let start = (len <= most).then(|| pool::lend_aligned(len))??;
        // SAFETY: the memory has that length, and nobody else has it.
        unsafe {
            let copied = self.copy_out_arriving(xdrs, start, len);
            copied.map(|()| start).or_else(|| {
                pool::release(start);
                None
            })
        }
    }

    /// Gives away the memory that holds the next `len` bytes, if it holds them but for a tail.
    fn give_away(&mut self, xdrs: &mut Xdr, len: usize) -> Option<*mut u8> {
        let here = len.min(xdrs.x_handy as usize);
        if len > self.remaining(xdrs) || len - here > ITEM_TAIL {
            return None;
        }
        if self.lend && !xdrs.x_private.addr().is_multiple_of(DIRECT_ALIGNMENT) {
            return None;
        }
        let offset = self.part().len() - xdrs.x_handy as usize;
        let start = match self.message.parts.get_mut(self.index as usize)? {
            Part::Heap(heap) if offset == 0 && here == heap.len() && len <= heap.capacity() => {
                std::mem::replace(heap, Heap::with_capacity(0).ok()?).into_raw()
            }
            // A span that has a tail to take in is a Read chunk, with a block of its own.
            Part::Staged(span)
                if self.lend
                    && span.is_lendable()
                    && (len == here || (offset == 0 && len <= span.room())) =>
            {
                pool::lend(span.slice(offset..offset + len))
            }
            _ => return None,
        };
        self.consume(xdrs, here, |_, _, _| {});
        // SAFETY: both arms have checked that the memory has room for `len` bytes.
        unsafe { self.copy_out(xdrs, start.add(here), len - here) };
        self.floor = (self.message.len - self.remaining(xdrs)) as u32;
        Some(start)
    }
}

unsafe fn decoder<'a>(xdrs: *mut Xdr) -> &'a mut Decoder {
    &mut *(*xdrs).x_base.cast()
}

unsafe extern "C-unwind" fn get_bytes(xdrs: *mut Xdr, to: *mut c_char, len: c_uint) -> Bool {
    let Some(from) = xdr::advance(xdrs, len).filter(|_| len > 0) else {
        return get_bytes_of_parts(xdrs, to, len);
    };
    if from != to.cast() {
        count_copy(len as usize);
        crate::sys::copy_payload(to.cast(), from, len as usize);
    }
    true.into()
}

#[inline(never)]
unsafe fn get_bytes_of_parts(xdrs: *mut Xdr, to: *mut c_char, len: c_uint) -> Bool {
    if decoder(xdrs).message.has_tail() {
        return decoder(xdrs)
            .copy_out_arriving(&mut *xdrs, to.cast(), len as usize)
            .is_some()
            .into();
    }
    let enough = decoder(xdrs).prepare_for(&*xdrs, &[View::new(to.cast(), len as usize)]);
    if enough {
        decoder(xdrs).copy_out(&mut *xdrs, to.cast(), len as usize);
    }
    enough.into()
}

unsafe extern "C-unwind" fn get_bytes_placed(xdrs: *mut Xdr, to: *mut c_char, len: c_uint) -> Bool {
    match decoder(xdrs).make_way(&mut *xdrs, View::new(to.cast(), len as usize)) {
        Ok(()) => get_bytes(xdrs, to, len),
        Err(_) => FALSE,
    }
}

unsafe extern "C-unwind" fn get_long_placed(xdrs: *mut Xdr, value: *mut c_long) -> Bool {
    let mut word = [0u8; 4];
    let got = get_bytes(xdrs, word.as_mut_ptr().cast(), 4);
    if got != FALSE {
        *value = u32::from_be_bytes(word) as c_long;
    }
    got
}

/// Only in ordinary memory, which stays as it is for as long as the message is kept.
unsafe extern "C-unwind" fn inline(xdrs: *mut Xdr, len: c_uint) -> *mut i32 {
    let decoder = decoder(xdrs);
    if !matches!(decoder.message.parts.get(decoder.index as usize), Some(Part::Heap(_)))
        || decoder.message.has_tail()
    {
        return std::ptr::null_mut();
    }
    let words = super::encoder::inline(xdrs, len);
    decoder.is_inlined |= !words.is_null();
    words
}

unsafe extern "C-unwind" fn no_inline(_: *mut Xdr, _: c_uint) -> *mut i32 {
    std::ptr::null_mut()
}

unsafe extern "C-unwind" fn get_position(xdrs: *mut Xdr) -> c_uint {
    (decoder(xdrs).message.len - decoder(xdrs).remaining(&*xdrs)) as c_uint
}

unsafe extern "C-unwind" fn set_position(xdrs: *mut Xdr, position: c_uint) -> Bool {
    decoder(xdrs).seek(&mut *xdrs, position as usize).into()
}

unsafe extern "C-unwind" fn control(xdrs: *mut Xdr, request: c_int, argument: *mut c_void) -> Bool {
    let done = match request {
        xdr::CONTROL_REMAINING => {
            let decoder = decoder(xdrs);
            *argument.cast() = decoder.remaining(&*xdrs) + decoder.message.remainder_len();
            !decoder.message.has_tail()
        }
        xdr::CONTROL_ITEM => decoder(xdrs).prepare_for(&*xdrs, *argument.cast::<&[View]>()),
        xdr::CONTROL_ADOPT => {
            let adoption = &mut *argument.cast::<Adoption>();
            let bytes = decoder(xdrs).adopt(&mut *xdrs, adoption.len);
            bytes.map(|bytes| adoption.bytes = bytes).is_some()
        }
        _ => false,
    };
    done.into()
}

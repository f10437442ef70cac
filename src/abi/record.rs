//! The XDR stream of `xdrrec_create`: record marking (RFC 5531, section 11) over the program's own
//! read and write functions. The library's transports do not use it.
//!
//! Every function here needs a stream from [`stream`] that has not been destroyed.

use super::{Bool, FALSE, TRUE, XDR_DECODE, XDR_ENCODE, Xdr, XdrOps};
use crate::wire::rpc::LAST_FRAGMENT;
use libc::{c_char, c_int, c_long, c_uint, c_void};
use std::cell::Cell;
use std::ptr;

/// Reads or writes bytes for a handle, like `read` and `write`.
pub type Transfer = Option<unsafe extern "C-unwind" fn(*mut c_void, *mut c_void, c_int) -> c_int>;

const MARK: usize = 4;

static OPS: XdrOps = XdrOps {
    x_getlong: Some(get_long),
    x_putlong: Some(put_long),
    x_getbytes: Some(get_bytes),
    x_putbytes: Some(put_bytes),
    x_getpostn: Some(position),
    x_setpostn: Some(set_position),
    x_inline: Some(inline),
    x_destroy: Some(destroy),
    x_control: None,
};

/// One direction's memory, and the function that fills or drains it.
struct Buffer {
    start: *mut u8,
    size: usize,
    cursor: Cell<usize>,
    handle: *mut c_void,
    transfer: Transfer,
}

impl Buffer {
    fn new(asked: c_uint, handle: *mut c_void, transfer: Transfer) -> Option<Self> {
        // Fragments are as long as the buffer, so libtirpc's default shows on the wire.
        let size = if asked < 100 { 4000 } else { asked.min(1 << 30).next_multiple_of(4) as usize };
        // SAFETY: the call has no preconditions.
        let start = unsafe { libc::calloc(1, size) }.cast::<u8>();
        (!start.is_null()).then(|| Self { start, size, cursor: Cell::new(0), handle, transfer })
    }

    /// Steps over `len` bytes, which must be inside the buffer, and returns their start.
    unsafe fn take(&self, len: usize) -> *mut u8 {
        self.start.add(self.cursor.replace(self.cursor.get() + len))
    }

    unsafe fn transfer(&self, offset: usize, len: usize) -> Option<usize> {
        let moved = self.transfer?(self.handle, self.start.add(offset).cast(), len as c_int);
        usize::try_from(moved).ok().filter(|moved| (1..=len).contains(moved))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the memory came from `calloc`.
        unsafe { libc::free(self.start.cast()) };
    }
}

struct Writer {
    buffer: Buffer,
    /// Where the open fragment's mark goes. Whole records may wait in front of it.
    mark: Cell<usize>,
    /// Whether part of the open record has been written.
    begun: Cell<bool>,
}

impl Writer {
    fn room(&self) -> usize {
        self.buffer.size - self.buffer.cursor.get()
    }

    unsafe fn close_fragment(&self, flags: u32) {
        let len = self.buffer.cursor.get() - self.mark.get() - MARK;
        let mark = self.buffer.start.add(self.mark.get());
        mark.cast::<[u8; MARK]>().write((len as u32 | flags).to_be_bytes());
    }

    unsafe fn flush(&self, last: bool) -> Option<()> {
        self.begun.set(!last);
        self.close_fragment(if last { LAST_FRAGMENT } else { 0 });
        let len = self.buffer.cursor.get();
        self.buffer.transfer(0, len).filter(|&written| written == len)?;
        self.mark.set(0);
        self.buffer.cursor.set(MARK);
        Some(())
    }

    unsafe fn word(&self, word: u32) -> Option<()> {
        if self.room() < 4 {
            self.flush(false)?;
        }
        self.buffer.take(4).cast::<[u8; 4]>().write(word.to_be_bytes());
        Some(())
    }

    unsafe fn bytes(&self, mut from: *const u8, mut len: usize) -> Option<()> {
        while len > 0 {
            let step = len.min(self.room());
            ptr::copy(from, self.buffer.take(step), step);
            (from, len) = (from.add(step), len - step);
            if self.room() == 0 {
                self.flush(false)?;
            }
        }
        Some(())
    }

    unsafe fn end_record(&self, send_now: bool) -> Option<()> {
        if send_now || self.begun.get() || self.room() <= MARK {
            return self.flush(true);
        }
        self.close_fragment(LAST_FRAGMENT);
        self.mark.set(self.buffer.cursor.get());
        self.buffer.take(MARK);
        Some(())
    }
}

struct Reader {
    buffer: Buffer,
    /// The end of the bytes received.
    end: Cell<usize>,
    /// What is left of the open fragment, received or not.
    fragment: Cell<usize>,
    last: Cell<bool>,
}

impl Reader {
    fn buffered(&self) -> usize {
        self.end.get() - self.buffer.cursor.get()
    }

    /// Takes `len` bytes without regard to fragments, and drops them if `to` is `None`.
    unsafe fn raw(&self, mut to: Option<*mut u8>, mut len: usize) -> Option<()> {
        while len > 0 {
            if self.buffered() == 0 {
                // Words stay aligned for `XDR_INLINE`.
                let offset = self.end.get() % 4;
                let received = self.buffer.transfer(offset, self.buffer.size - offset)?;
                self.buffer.cursor.set(offset);
                self.end.set(offset + received);
            }
            let step = len.min(self.buffered());
            let from = self.buffer.take(step);
            if let Some(to) = &mut to {
                ptr::copy(from, *to, step);
                *to = to.add(step);
            }
            len -= step;
        }
        Some(())
    }

    unsafe fn open_fragment(&self) -> Option<()> {
        let mut mark = [0; MARK];
        self.raw(Some(mark.as_mut_ptr()), MARK)?;
        let mark = u32::from_be_bytes(mark);
        self.last.set(mark & LAST_FRAGMENT != 0);
        self.fragment.set((mark & !LAST_FRAGMENT) as usize);
        // An endless run of zeros would otherwise be an endless record.
        (mark != 0).then_some(())
    }

    unsafe fn bytes(&self, mut to: *mut u8, mut len: usize) -> Option<()> {
        while len > 0 {
            let step = len.min(self.fragment.get());
            match step {
                0 if self.last.get() => return None,
                0 => self.open_fragment()?,
                _ => self.raw(Some(to), step)?,
            }
            self.fragment.update(|left| left - step);
            (to, len) = (to.add(step), len - step);
        }
        Some(())
    }

    unsafe fn inline(&self, len: usize) -> Option<*mut u8> {
        (len <= self.fragment.get().min(self.buffered())).then(|| {
            self.fragment.update(|left| left - len);
            self.buffer.take(len)
        })
    }

    unsafe fn finish_record(&self) -> Option<()> {
        loop {
            self.raw(None, self.fragment.get())?;
            self.fragment.set(0);
            if self.last.get() {
                return Some(());
            }
            self.open_fragment()?;
        }
    }
}

struct Records {
    writer: Writer,
    reader: Reader,
}

/// A stream whose `x_op` the program sets, and changes as it likes. `None` without memory.
pub fn stream(
    send_size: c_uint,
    receive_size: c_uint,
    handle: *mut c_void,
    read: Transfer,
    write: Transfer,
) -> Option<Xdr> {
    let buffer = Buffer::new(send_size, handle, write)?;
    buffer.cursor.set(MARK);
    let writer = Writer { buffer, mark: Cell::new(0), begun: Cell::new(false) };
    let buffer = Buffer::new(receive_size, handle, read)?;
    let end = Cell::new(buffer.size);
    buffer.cursor.set(buffer.size);
    let reader = Reader { buffer, end, fragment: Cell::new(0), last: Cell::new(true) };
    let records = Box::into_raw(Box::new(Records { writer, reader }));
    Some(Xdr { x_ops: &OPS, x_private: records.cast(), ..Xdr::default() })
}

unsafe fn records<'a>(xdrs: *mut Xdr) -> &'a Records {
    &*(*xdrs).x_private.cast()
}

/// Ends the record being written. It may wait in the buffer unless `send_now` is set.
pub unsafe fn end_record(xdrs: *mut Xdr, send_now: bool) -> bool {
    records(xdrs).writer.end_record(send_now).is_some()
}

/// Moves to the start of the next record. This comes before the first record too.
pub unsafe fn skip_record(xdrs: *mut Xdr) -> bool {
    let reader = &records(xdrs).reader;
    reader.finish_record().map(|()| reader.last.set(false)).is_some()
}

/// Drops the rest of the record, and says whether nothing more has been received.
pub unsafe fn at_end(xdrs: *mut Xdr) -> bool {
    let reader = &records(xdrs).reader;
    reader.finish_record().is_none() || reader.buffered() == 0
}

unsafe extern "C-unwind" fn get_long(xdrs: *mut Xdr, value: *mut c_long) -> Bool {
    let reader = &records(xdrs).reader;
    let mut word = [0; 4];
    match reader.inline(4) {
        Some(at) => word = at.cast::<[u8; 4]>().read(),
        None if reader.bytes(word.as_mut_ptr(), 4).is_some() => {}
        None => return FALSE,
    }
    *value = u32::from_be_bytes(word) as c_long;
    TRUE
}

unsafe extern "C-unwind" fn put_long(xdrs: *mut Xdr, value: *const c_long) -> Bool {
    records(xdrs).writer.word(*value as u32).is_some().into()
}

unsafe extern "C-unwind" fn get_bytes(xdrs: *mut Xdr, to: *mut c_char, len: c_uint) -> Bool {
    records(xdrs).reader.bytes(to.cast(), len as usize).is_some().into()
}

unsafe extern "C-unwind" fn put_bytes(xdrs: *mut Xdr, from: *const c_char, len: c_uint) -> Bool {
    records(xdrs).writer.bytes(from.cast(), len as usize).is_some().into()
}

/// Positions are relative to the buffer. While decoding they count down, as libtirpc's do.
unsafe extern "C-unwind" fn position(xdrs: *mut Xdr) -> c_uint {
    let Records { writer, reader } = records(xdrs);
    match (*xdrs).x_op {
        XDR_ENCODE => (writer.buffer.cursor.get() - MARK) as c_uint,
        XDR_DECODE => reader.buffered().wrapping_sub(MARK) as c_uint,
        _ => c_uint::MAX,
    }
}

/// Moves within the part of the open fragment that is in the buffer.
unsafe extern "C-unwind" fn set_position(xdrs: *mut Xdr, to: c_uint) -> Bool {
    let Records { writer, reader } = records(xdrs);
    let forward = to.wrapping_sub(position(xdrs)) as i32 as isize;
    let (buffer, allowed) = match (*xdrs).x_op {
        XDR_ENCODE => (&writer.buffer, writer.mark.get() + MARK..writer.buffer.size),
        XDR_DECODE if forward <= reader.fragment.get() as isize => {
            (&reader.buffer, 0..reader.end.get() + 1)
        }
        _ => return FALSE,
    };
    let cursor = buffer.cursor.get().wrapping_add_signed(forward);
    if !allowed.contains(&cursor) {
        return FALSE;
    }
    buffer.cursor.set(cursor);
    if (*xdrs).x_op == XDR_DECODE {
        reader.fragment.update(|left| left.wrapping_add_signed(-forward));
    }
    TRUE
}

unsafe extern "C-unwind" fn inline(xdrs: *mut Xdr, len: c_uint) -> *mut i32 {
    let Records { writer, reader } = records(xdrs);
    let len = len as usize;
    match (*xdrs).x_op {
        XDR_ENCODE if len <= writer.room() => writer.buffer.take(len).cast(),
        XDR_DECODE => reader.inline(len).unwrap_or_default().cast(),
        _ => ptr::null_mut(),
    }
}

unsafe extern "C-unwind" fn destroy(xdrs: *mut Xdr) {
    drop(Box::from_raw((*xdrs).x_private.cast::<Records>()));
}

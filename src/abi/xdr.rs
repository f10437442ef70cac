//! Calls into any XDR stream, with a short cut for streams that expose a window.
//!
//! A *windowed* stream keeps its cursor in `x_private` and the bytes left there in `x_handy`, and
//! uses [`window_getlong`] and [`window_putlong`] as its word operations. Memory streams and the
//! library's message streams are windowed.
//!
//! Every function here needs `xdrs` to point to an initialised stream.

use super::{Bool, FALSE, XDR_DECODE, XDR_ENCODE, XDR_FREE, Xdr, XdrProc};
use crate::sys::View;
use libc::{c_int, c_long, c_uint, c_void};

type GetLong = unsafe extern "C-unwind" fn(*mut Xdr, *mut c_long) -> Bool;
type PutLong = unsafe extern "C-unwind" fn(*mut Xdr, *const c_long) -> Bool;

/// `x_control` request of windowed streams: store the bytes left to decode in a `usize`.
pub const CONTROL_REMAINING: c_int = 0x5244_0001;
/// `x_control` request of windowed streams: see [`adopt`]. The argument is an [`Adoption`].
pub const CONTROL_ADOPT: c_int = 0x5244_0002;
/// `x_control` request of windowed streams: see [`announce_item`]. The argument is a `&[View]`.
pub const CONTROL_ITEM: c_int = 0x5244_0003;

#[repr(C)]
pub struct Adoption {
    pub len: usize,
    pub bytes: *mut u8,
}

/// Steps over `len` bytes of a windowed stream's window and returns their start.
#[inline(always)]
pub unsafe fn advance(xdrs: *mut Xdr, len: c_uint) -> Option<*mut u8> {
    (*xdrs).x_handy = (*xdrs).x_handy.checked_sub(len)?;
    let start = (*xdrs).x_private;
    (*xdrs).x_private = start.add(len as usize);
    Some(start)
}

#[inline(never)]
pub unsafe extern "C-unwind" fn window_getlong(xdrs: *mut Xdr, value: *mut c_long) -> Bool {
    let mut word = [0; 4];
    match advance(xdrs, 4) {
        Some(at) => word = at.cast::<[u8; 4]>().read(),
        None if get_bytes(xdrs, word.as_mut_ptr(), 4) => {}
        None => return FALSE,
    }
    *value = u32::from_be_bytes(word) as c_long;
    true.into()
}

#[inline(never)]
pub unsafe extern "C-unwind" fn window_putlong(xdrs: *mut Xdr, value: *const c_long) -> Bool {
    let word = (*value as u32).to_be_bytes();
    match advance(xdrs, 4) {
        Some(at) => at.cast::<[u8; 4]>().write(word),
        None => return put_bytes(xdrs, word.as_ptr(), 4).into(),
    }
    true.into()
}

/// Whether words may be read straight from the window.
#[inline(always)]
pub unsafe fn reads_window(xdrs: *mut Xdr) -> bool {
    let get = (*(*xdrs).x_ops).x_getlong;
    get.is_some_and(|get| std::ptr::fn_addr_eq(get, window_getlong as GetLong))
}

/// Whether words may be written straight to the window.
#[inline(always)]
pub unsafe fn writes_window(xdrs: *mut Xdr) -> bool {
    let put = (*(*xdrs).x_ops).x_putlong;
    put.is_some_and(|put| std::ptr::fn_addr_eq(put, window_putlong as PutLong))
}

#[inline(always)]
pub unsafe fn get_u32(xdrs: *mut Xdr) -> Option<u32> {
    if reads_window(xdrs)
        && let Some(at) = advance(xdrs, 4)
    {
        return Some(u32::from_be_bytes(at.cast::<[u8; 4]>().read()));
    }
    let mut value = 0;
    ((*(*xdrs).x_ops).x_getlong?(xdrs, &mut value) != FALSE).then_some(value as u32)
}

#[inline(always)]
pub unsafe fn put_u32(xdrs: *mut Xdr, value: u32) -> bool {
    if writes_window(xdrs)
        && let Some(at) = advance(xdrs, 4)
    {
        at.cast::<[u8; 4]>().write(value.to_be_bytes());
        return true;
    }
    let put = (*(*xdrs).x_ops).x_putlong;
    put.is_some_and(|put| put(xdrs, &(value as c_long)) != FALSE)
}

/// A short cut: decodes `N` words at once, if the window has them and they are as `expected`.
#[inline(always)]
pub unsafe fn take_words<const N: usize>(
    xdrs: *mut Xdr,
    expected: impl FnOnce([u32; N]) -> bool,
) -> Option<[u32; N]> {
    if (*xdrs).x_op != XDR_DECODE || !reads_window(xdrs) || (*xdrs).x_handy < 4 * N as c_uint {
        return None;
    }
    let words = (*xdrs).x_private.cast::<[u32; N]>().read_unaligned().map(u32::from_be);
    expected(words).then(|| advance(xdrs, 4 * N as c_uint))?.map(|_| words)
}

#[inline(always)]
pub unsafe fn put_words<const N: usize>(xdrs: *mut Xdr, words: [u32; N]) -> bool {
    #[cold]
    unsafe fn one_by_one<const N: usize>(xdrs: *mut Xdr, words: [u32; N]) -> bool {
        words.iter().all(|&word| put_u32(xdrs, word))
    }
    place_words(xdrs, || words) || one_by_one(xdrs, words)
}

/// A short cut: encodes the words at once, if the window has room. False does nothing.
#[inline(always)]
pub unsafe fn place_words<const N: usize>(
    xdrs: *mut Xdr,
    words: impl FnOnce() -> [u32; N],
) -> bool {
    (*xdrs).x_op == XDR_ENCODE
        && writes_window(xdrs)
        && advance(xdrs, 4 * N as c_uint)
            .map(|at| at.cast::<[u32; N]>().write_unaligned(words().map(u32::to_be)))
            .is_some()
}

/// Reads `len` bytes, without padding.
#[inline]
pub unsafe fn get_bytes(xdrs: *mut Xdr, to: *mut u8, len: c_uint) -> bool {
    let get = (*(*xdrs).x_ops).x_getbytes;
    get.is_some_and(|get| get(xdrs, to.cast(), len) != FALSE)
}

/// Writes `len` bytes, without padding.
#[inline]
pub unsafe fn put_bytes(xdrs: *mut Xdr, from: *const u8, len: c_uint) -> bool {
    let put = (*(*xdrs).x_ops).x_putbytes;
    put.is_some_and(|put| put(xdrs, from.cast(), len) != FALSE)
}

unsafe fn control<T>(xdrs: *mut Xdr, request: c_int, argument: &mut T) -> bool {
    // Programs' own streams often leave `x_control` unset, so only ours are asked.
    reads_window(xdrs)
        && (*(*xdrs).x_ops)
            .x_control
            .is_some_and(|control| control(xdrs, request, (&raw mut *argument).cast()) != FALSE)
}

/// The bytes left to decode, if the stream knows. A longer item is a lie and gets no memory.
pub unsafe fn remaining(xdrs: *mut Xdr) -> Option<usize> {
    let mut left = 0usize;
    control(xdrs, CONTROL_REMAINING, &mut left).then_some(left)
}

/// Takes the next `len` bytes, without padding, in memory that the stream gives away: `malloc`
/// memory, or `rdma_buf_alloc` memory where the program asked for that. `None` consumes nothing.
pub unsafe fn adopt(xdrs: *mut Xdr, len: c_uint) -> Option<*mut u8> {
    let mut adoption = Adoption { len: len as usize, bytes: std::ptr::null_mut() };
    control(xdrs, CONTROL_ADOPT, &mut adoption).then_some(adoption.bytes)
}

/// Tells the stream that the next bytes, which are in these pieces or go there, are one item.
pub unsafe fn announce_item(xdrs: *mut Xdr, mut pieces: &[View]) {
    control(xdrs, CONTROL_ITEM, &mut pieces);
}

/// Runs one of the program's XDR routines on `object`. A null routine fails.
#[inline]
pub unsafe fn run(routine: XdrProc, xdrs: *mut Xdr, object: *mut c_void) -> bool {
    routine.is_some_and(|routine| routine(xdrs, object, c_uint::MAX) != FALSE)
}

/// The routine for no data.
pub unsafe extern "C-unwind" fn nothing(_: *mut Xdr, _: *mut c_void, _: c_uint) -> Bool {
    true.into()
}

/// Frees what `routine` allocated when it decoded `object`.
pub unsafe fn free(routine: XdrProc, object: *mut c_void) -> bool {
    let mut xdrs = Xdr { x_op: XDR_FREE, ..Xdr::default() };
    run(routine, &mut xdrs, object)
}

/// A routine for one type, as the `xdrproc_t` that C would cast it to.
pub fn routine<T>(typed: unsafe extern "C-unwind" fn(*mut Xdr, *mut T) -> Bool) -> XdrProc {
    // SAFETY: in the C calling convention, a function ignores arguments beyond its own.
    unsafe { std::mem::transmute::<*const (), XdrProc>(typed as *const ()) }
}

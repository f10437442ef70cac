//! XDR's opaque data and strings (RFC 4506, sections 4.9 to 4.11).
//!
//! Every function here needs an initialised stream, and pointers as the `xdr_*` routine of the same
//! name does. A failed decode frees what it allocated.

use super::xdr::{self, advance, get_bytes, get_u32, put_bytes, put_u32};
use super::{XDR_DECODE, XDR_ENCODE, XDR_FREE, Xdr, scalar};
use crate::sys::{View, limits, prefer_huge_pages};
use std::ptr;

/// Longer data goes through the stream, which may have a better way to move it than a copy.
const SHORT: u32 = 1024;
/// From this length on, the stream is asked to give away its own memory.
const ADOPTED: u32 = 4096;
/// What is allocated on the word of a stream that cannot tell how much it holds.
pub(super) const ON_TRUST: usize = 1 << 20;

fn padding(len: u32) -> u32 {
    len.wrapping_neg() % 4
}

/// Writes `len` bytes and their padding.
#[inline]
pub unsafe fn put(xdrs: *mut Xdr, from: *const u8, len: u32) -> bool {
    if len == 0 {
        return true;
    }
    let pad = padding(len);
    if len <= SHORT
        && xdr::writes_window(xdrs)
        && let Some(at) = advance(xdrs, len + pad)
    {
        ptr::copy(from, at, len as usize);
        // Cases of fixed length spare a call to `memset`.
        let end = at.add(len as usize);
        match pad {
            0 => {}
            1 => end.write(0),
            2 => end.write_bytes(0, 2),
            _ => end.write_bytes(0, 3),
        }
        return true;
    }
    put_bytes(xdrs, from, len) && (pad == 0 || put_bytes(xdrs, [0; 3].as_ptr(), pad))
}

/// Steps over `len` bytes and their padding, if they are short and all in the window.
#[inline(always)]
unsafe fn in_window(xdrs: *mut Xdr, len: u32) -> Option<*mut u8> {
    if len > SHORT || !xdr::reads_window(xdrs) {
        return None;
    }
    advance(xdrs, len + padding(len))
}

unsafe fn skip_padding(xdrs: *mut Xdr, len: u32) -> bool {
    padding(len) == 0 || get_bytes(xdrs, [0; 3].as_mut_ptr(), padding(len))
}

/// Reads `len` bytes and their padding.
#[inline]
pub unsafe fn get(xdrs: *mut Xdr, to: *mut u8, len: u32) -> bool {
    if len == 0 {
        return true;
    }
    match in_window(xdrs, len) {
        Some(at) => ptr::copy(at, to, len as usize),
        None => return get_bytes(xdrs, to, len) && skip_padding(xdrs, len),
    }
    true
}

/// Reads `len` bytes and their padding into new `malloc` memory, with `spare` bytes after them.
#[inline]
pub unsafe fn get_new(xdrs: *mut Xdr, len: u32, spare: usize) -> Option<*mut u8> {
    let Some(at) = in_window(xdrs, len) else { return get_new_by_calls(xdrs, len, spare) };
    let bytes = ptr::NonNull::new(libc::malloc(len as usize + spare))?.as_ptr().cast();
    ptr::copy_nonoverlapping(at, bytes, len as usize);
    Some(bytes)
}

unsafe fn get_new_by_calls(xdrs: *mut Xdr, len: u32, spare: usize) -> Option<*mut u8> {
    let total = len as usize;
    let mut goal = match xdr::remaining(xdrs) {
        Some(left) if total > left => return None,
        Some(_) => total,
        None => total.min(ON_TRUST),
    };
    let (mut bytes, mut filled) = (ptr::null_mut::<u8>(), 0);
    loop {
        let grown = libc::realloc(bytes.cast(), goal.saturating_add(spare)).cast::<u8>();
        if grown.is_null() {
            break;
        }
        bytes = grown;
        prefer_huge_pages(bytes, goal);
        if goal > filled && !get_bytes(xdrs, bytes.add(filled), (goal - filled) as u32) {
            break;
        }
        if goal < total {
            // Each step may need the earlier blocks beside the new, for which a limit must leave room.
            let doubled = goal.saturating_mul(2);
            let has_room = doubled.saturating_mul(4).saturating_add(total) <= limits::memory_left();
            let next = if has_room { doubled } else { total };
            (filled, goal) = (goal, total.min(next));
        } else if skip_padding(xdrs, len) {
            return Some(bytes);
        } else {
            break;
        }
    }
    libc::free(bytes.cast());
    None
}

/// `xdr_opaque`
#[inline]
pub unsafe fn fixed(xdrs: *mut Xdr, bytes: *mut u8, len: u32) -> bool {
    match (*xdrs).x_op {
        XDR_ENCODE => put(xdrs, bytes, len),
        XDR_DECODE => get(xdrs, bytes, len),
        op => op == XDR_FREE || len == 0,
    }
}

/// `xdr_bytes`. `release` frees both `malloc` memory and what a stream gives away.
#[inline]
pub unsafe fn counted(
    xdrs: *mut Xdr,
    slot: *mut *mut u8,
    len: *mut u32,
    max: u32,
    release: unsafe fn(*mut u8),
) -> bool {
    if (*xdrs).x_op == XDR_FREE {
        if !(*slot).is_null() {
            release(slot.replace(ptr::null_mut()));
        }
        return true;
    }
    if !scalar::word(xdrs, len) || *len > max {
        return false;
    }
    let len = *len;
    if (*xdrs).x_op == XDR_ENCODE || len == 0 || !(*slot).is_null() {
        return fixed(xdrs, *slot, len);
    }
    if len >= ADOPTED
        && let Some(bytes) = xdr::adopt(xdrs, len)
    {
        let whole = skip_padding(xdrs, len);
        match whole {
            true => *slot = bytes,
            false => release(bytes),
        }
        return whole;
    }
    get_new(xdrs, len, 0).map(|bytes| *slot = bytes).is_some()
}

/// Counted data that lies in the first `len` bytes of `vector`, or is to go there.
pub unsafe fn scattered(xdrs: *mut Xdr, vector: &[View], len: *mut u32) -> bool {
    let room = vector.iter().fold(0, |sum, view| view.len().saturating_add(sum));
    match (*xdrs).x_op {
        XDR_ENCODE if *len as usize <= room && put_u32(xdrs, *len) => {}
        XDR_DECODE if scalar::word(xdrs, len) && *len as usize <= room => {}
        op => return op == XDR_FREE,
    }
    let (len, mut left) = (*len, *len as usize);
    let used = vector.iter().map(|view| {
        let used = view.slice(0..left.min(view.len()));
        left -= used.len();
        used
    });
    let pieces: Vec<_> = used.filter(|piece| !piece.is_empty()).collect();
    xdr::announce_item(xdrs, &pieces);
    if (*xdrs).x_op == XDR_DECODE {
        return pieces.iter().all(|to| get_bytes(xdrs, to.start().cast_mut(), to.len() as u32))
            && skip_padding(xdrs, len);
    }
    pieces.iter().all(|from| put_bytes(xdrs, from.start(), from.len() as u32))
        && (padding(len) == 0 || put_bytes(xdrs, [0; 3].as_ptr(), padding(len)))
}

/// `xdr_bytes` for data too short to be given away by a stream.
pub unsafe fn short<const MAX: u32>(xdrs: *mut Xdr, slot: *mut *mut u8, len: *mut u32) -> bool {
    const { assert!(MAX < ADOPTED) };
    counted(xdrs, slot, len, MAX, |bytes| libc::free(bytes.cast()))
}

/// `xdr_string`
#[inline]
pub unsafe fn string(xdrs: *mut Xdr, slot: *mut *mut u8, max: u32) -> bool {
    match (*xdrs).x_op {
        XDR_ENCODE if !(*slot).is_null() => {
            let Ok(len) = u32::try_from(libc::strlen((*slot).cast())) else { return false };
            put_u32(xdrs, len) && len <= max && put(xdrs, *slot, len)
        }
        XDR_DECODE => {
            let Some(len) = get_u32(xdrs).filter(|&len| len <= max && len < u32::MAX) else {
                return false;
            };
            if !(*slot).is_null() {
                (*slot).add(len as usize).write(0);
                return get(xdrs, *slot, len);
            }
            let Some(text) = get_new(xdrs, len, 1) else { return false };
            text.add(len as usize).write(0);
            *slot = text;
            true
        }
        XDR_FREE => {
            libc::free(slot.replace(ptr::null_mut()).cast());
            true
        }
        _ => false,
    }
}

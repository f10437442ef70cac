//! XDR's arrays and optional data (RFC 4506, sections 4.12, 4.13 and 4.19).
//!
//! Every function here needs an initialised stream, and pointers as the `xdr_*` routine of the same
//! name does. After a failed decode, the object is fit for `xdr_free`.

use super::nesting::Level;
use super::opaque::ON_TRUST;
use super::scalar::{self, Number, Truth};
use super::{Bool, FALSE, TRUE, XDR_DECODE, XDR_FREE, Xdr, XdrProc, xdr};
use std::cell::Cell;
use std::ptr;

/// What an array is made of.
#[derive(Clone, Copy)]
pub struct Element {
    size: usize,
    routine: XdrProc,
    number: Option<Number>,
}

impl Element {
    /// `number` says what `routine` converts, if that is known.
    #[inline]
    pub fn new(size: u32, routine: XdrProc, number: Option<Number>) -> Self {
        let size = size as usize;
        Self { size, routine, number: number.filter(|number| number.size_in_memory() == size) }
    }
}

/// `xdr_vector`
#[inline(always)]
pub unsafe fn vector(xdrs: *mut Xdr, start: *mut u8, count: usize, element: Element) -> bool {
    if let Some(number) = element.number {
        return numbers(xdrs, start, count, number, element.routine);
    }
    let Element { size, routine, .. } = element;
    (0..count).all(|index| xdr::run(routine, xdrs, start.wrapping_add(index * size).cast()))
}

#[inline(never)]
unsafe fn numbers(
    xdrs: *mut Xdr,
    start: *mut u8,
    count: usize,
    number: Number,
    routine: XdrProc,
) -> bool {
    let at = |index: usize| start.wrapping_add(index * number.size_in_memory());
    let mut done = 0;
    while done < count && (*xdrs).x_op != XDR_FREE {
        done += number.run(xdrs, at(done), count - done);
        // The element that does not fit makes the stream move its window.
        if done < count && !xdr::run(routine, xdrs, at(done).cast()) {
            return false;
        }
        done += 1;
    }
    true
}

/// Like `calloc`, which in glibc before 2.41 passes over the thread's cache of small blocks.
#[inline(never)]
unsafe fn zeroed(size: usize) -> *mut u8 {
    if size > 1024 {
        return libc::calloc(1, size).cast();
    }
    // The compiler would turn the pair of calls back into `calloc`.
    let bytes = std::hint::black_box(libc::malloc(size)).cast::<u8>();
    if !bytes.is_null() {
        bytes.write_bytes(0, size);
    }
    bytes
}

#[cold]
#[inline(never)]
fn too_deep() -> bool {
    crate::log::error!("XDR data nests deeper than RDMARPC_MAX_DEPTH or the thread's stack allows");
    false
}

/// `xdr_array`
#[inline(always)]
pub unsafe fn array(
    xdrs: *mut Xdr,
    slot: *mut *mut u8,
    count: *mut u32,
    max: u32,
    element: Element,
) -> Bool {
    if (*xdrs).x_op == XDR_FREE {
        return free(xdrs, slot, *count as usize, element).into();
    }
    let Element { size, routine, number } = element;
    let Some(total) = array_len(xdrs, slot, count, max, size) else { return FALSE };
    if total == 0 {
        return TRUE;
    }
    if (*xdrs).x_op == XDR_DECODE && (*slot).is_null() {
        if !is_plausible(xdrs, total, size) {
            return decode_growing(xdrs, slot, count, size, routine).into();
        }
        *slot =
            if number.is_some() { libc::malloc(total * size).cast() } else { zeroed(total * size) };
        if (*slot).is_null() {
            return FALSE;
        }
    }
    match number {
        Some(number) => numbers(xdrs, *slot, total, number, routine).into(),
        None => nested(xdrs, *slot, total, size, routine),
    }
}

/// Elements that may hold more arrays. Reached by a tail call, its small frame replaces `array`'s.
#[inline(never)]
unsafe fn nested(
    xdrs: *mut Xdr,
    start: *mut u8,
    count: usize,
    size: usize,
    routine: XdrProc,
) -> Bool {
    let Some(_level) = Level::enter() else { return too_deep().into() };
    vector(xdrs, start, count, Element { size, routine, number: None }).into()
}

/// Encodes or decodes an array's length, and checks it.
#[inline(never)]
unsafe fn array_len(
    xdrs: *mut Xdr,
    slot: *mut *mut u8,
    count: *mut u32,
    max: u32,
    size: usize,
) -> Option<usize> {
    let mut len = *count;
    if !scalar::word(xdrs, &mut len) {
        return None;
    }
    let allowed = len <= max && len.checked_mul(size as u32).is_some();
    // A refused length beside the program's own array would send `xdr_free` past its end.
    if (*xdrs).x_op == XDR_DECODE && (allowed || (*slot).is_null()) {
        *count = len;
    }
    allowed.then_some(len as usize)
}

/// Whether an array is small, or the stream holds a word for each of its elements.
#[inline(never)]
unsafe fn is_plausible(xdrs: *mut Xdr, count: usize, size: usize) -> bool {
    match xdr::remaining(xdrs) {
        Some(left) => count <= left / 4 || count * size <= 4096,
        None => count * size <= ON_TRUST,
    }
}

/// Decodes an array whose length may be a lie, into memory that grows as elements arrive. On
/// failure `count` becomes the number of elements allocated.
#[inline(never)]
unsafe fn decode_growing(
    xdrs: *mut Xdr,
    slot: *mut *mut u8,
    count: *mut u32,
    size: usize,
    routine: XdrProc,
) -> bool {
    let (total, mut done) = (*count as usize, 0);
    while done < total {
        let step = done.max(1).min(total - done);
        let grown = libc::realloc((*slot).cast(), (done + step) * size).cast::<u8>();
        if grown.is_null() {
            break;
        }
        *slot = grown;
        let fresh = grown.add(done * size);
        fresh.write_bytes(0, step * size);
        done += step;
        if nested(xdrs, fresh, step, size, routine) == FALSE {
            break;
        }
        if done == total {
            return true;
        }
    }
    *count = done as u32;
    false
}

/// `xdr_reference`
#[inline(always)]
pub unsafe fn reference(xdrs: *mut Xdr, slot: *mut *mut u8, size: u32, routine: XdrProc) -> bool {
    if (*xdrs).x_op == XDR_FREE {
        return free(xdrs, slot, 1, Element::new(0, routine, None));
    }
    let Some(_level) = Level::enter() else { return too_deep() };
    if (*xdrs).x_op == XDR_DECODE && (*slot).is_null() {
        *slot = zeroed(size as usize);
        if (*slot).is_null() {
            return false;
        }
    }
    xdr::run(routine, xdrs, (*slot).cast())
}

/// `xdr_pointer`
#[inline(always)]
pub unsafe fn pointer(xdrs: *mut Xdr, slot: *mut *mut u8, size: u32, routine: XdrProc) -> bool {
    if (*xdrs).x_op == XDR_FREE {
        return reference(xdrs, slot, size, routine);
    }
    match is_present(xdrs, slot) {
        Some(true) => reference(xdrs, slot, size, routine),
        answer => answer.is_some(),
    }
}

#[inline(never)]
unsafe fn is_present(xdrs: *mut Xdr, slot: *mut *mut u8) -> Option<bool> {
    let mut present = Truth((!(*slot).is_null()).into());
    if !scalar::word(xdrs, &mut present) {
        return None;
    }
    if present.0 == 0 && (*xdrs).x_op == XDR_DECODE {
        *slot = ptr::null_mut();
    }
    Some(present.0 != 0)
}

/// Frees `count` elements and the memory that holds them, however deep they nest.
#[inline(always)]
unsafe fn free(xdrs: *mut Xdr, slot: *mut *mut u8, count: usize, element: Element) -> bool {
    if (*slot).is_null() {
        return true;
    }
    let Some(_level) = Level::enter() else {
        return free_flat(xdrs, slot, count, element.size, element.routine);
    };
    let freed = vector(xdrs, *slot, count, element);
    libc::free(slot.replace(ptr::null_mut()).cast());
    freed
}

/// At the limit of nesting, the first caller frees in a loop what deeper callers hand to it.
#[cold]
#[inline(never)]
unsafe fn free_flat(
    xdrs: *mut Xdr,
    slot: *mut *mut u8,
    count: usize,
    size: usize,
    routine: XdrProc,
) -> bool {
    type Backlog = Vec<(*mut u8, usize, Element)>;
    thread_local! {
        static BACKLOG: Cell<*mut Backlog> = const { Cell::new(ptr::null_mut()) };
    }
    struct Draining;
    impl Drop for Draining {
        fn drop(&mut self) {
            // SAFETY: the list was boxed below, by the frame that owns this value.
            drop(unsafe { Box::from_raw(BACKLOG.replace(ptr::null_mut())) });
        }
    }

    let item = (slot.replace(ptr::null_mut()), count, Element { size, routine, number: None });
    if let Some(backlog) = BACKLOG.get().as_mut() {
        backlog.push(item);
        return true;
    }
    BACKLOG.set(Box::into_raw(Box::new(vec![item])));
    let _draining = Draining;
    let mut freed = true;
    while let Some((start, count, element)) = (*BACKLOG.get()).pop() {
        freed &= vector(xdrs, start, count, element);
        libc::free(start.cast());
    }
    freed
}

//! Bytes that somebody else may be writing.

use super::copy_payload;
use std::marker::PhantomData;
use std::ops::Range;

/// Readable bytes that a device, a peer or the program may change at any time. A `&[u8]` would
/// promise that they stay as they are, so these can only be copied, or given to the kernel.
///
/// It has the layout of an `iovec`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct View<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<View>() == size_of::<libc::iovec>());
    assert!(offset_of!(View, len) == offset_of!(libc::iovec, iov_len));
};

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for View<'a> {
    #[inline(always)]
    fn from(bytes: &'a T) -> Self {
        let bytes = bytes.as_ref();
        Self { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

impl View<'_> {
    pub const EMPTY: Self = Self { start: std::ptr::dangling(), len: 0, memory: PhantomData };

    /// The range must stay readable for the view's lifetime.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline(always)]
    pub fn start(self) -> *const u8 {
        self.start
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.end - range.start, ..self }
    }

    #[inline(always)]
    pub fn split_at(self, at: usize) -> (Self, Self) {
        (self.slice(0..at), self.slice(at..self.len))
    }

    /// Drops the first `len` bytes of `views`, as after a write that took so many.
    pub fn advance(views: &mut &mut [Self], mut len: usize) {
        while let Some(first) = views.first_mut() {
            if len < first.len {
                return *first = first.split_at(len).1;
            }
            len -= first.len;
            views.split_off_first_mut();
        }
    }

    /// Copies to the start of `to`, which must have room.
    #[inline]
    pub fn copy_to(self, to: &mut [u8]) {
        // SAFETY: the view is readable, and the slice is as long.
        unsafe { copy_payload(to[..self.len].as_mut_ptr(), self.start, self.len) };
    }

    #[cfg(test)]
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.copy_to(&mut bytes);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advancing_leaves_the_rest() {
        for len in 0..=6 {
            let mut views = &mut ["ab", "", "cde", "f"].map(View::from)[..];
            View::advance(&mut views, len);
            let rest: Vec<u8> = views.iter().flat_map(|view| view.to_vec()).collect();
            assert_eq!(rest, b"abcdef"[len..]);
        }
    }
}

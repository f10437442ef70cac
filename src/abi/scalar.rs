//! XDR's numbers (RFC 4506, sections 4.1 to 4.7), one at a time and in runs.
//!
//! Every function here needs an initialised stream, and pointers to as many values as it is told.

use super::xdr::{advance, get_u32, put_u32, reads_window, writes_window};
use super::{FALSE, XDR_DECODE, XDR_ENCODE, XDR_FREE, Xdr};
use libc::{c_int, c_long};

/// A C type that travels as one word. Streams take and give words as a `long`.
pub trait Word: Copy {
    fn to_long(self) -> c_long;
    fn from_long(long: c_long) -> Self;
}

macro_rules! words {
    ($($type:ty),+) => {$(
        impl Word for $type {
            #[inline(always)]
            fn to_long(self) -> c_long {
                self as c_long
            }
            #[inline(always)]
            fn from_long(long: c_long) -> Self {
                long as Self
            }
        }
    )+};
}
words!(i8, u8, i16, u16, i32, u32, c_long);

/// A `bool_t`: anything but zero is true.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Truth(pub c_int);

impl Word for Truth {
    #[inline(always)]
    fn to_long(self) -> c_long {
        (self.0 != 0).into()
    }
    #[inline(always)]
    fn from_long(long: c_long) -> Self {
        Self((long != 0).into())
    }
}

/// Encodes, decodes or frees a value of one word.
#[inline(always)]
pub unsafe fn word<T: Word>(xdrs: *mut Xdr, value: *mut T) -> bool {
    match (*xdrs).x_op {
        XDR_ENCODE if writes_window(xdrs) && (*xdrs).x_handy >= 4 => {
            let at = advance(xdrs, 4).unwrap_unchecked();
            let word = value.read_unaligned().to_long() as u32;
            at.cast::<[u8; 4]>().write(word.to_be_bytes());
            true
        }
        XDR_DECODE if reads_window(xdrs) && (*xdrs).x_handy >= 4 => {
            let at = advance(xdrs, 4).unwrap_unchecked();
            let word = u32::from_be_bytes(at.cast::<[u8; 4]>().read());
            value.write_unaligned(T::from_long(word as c_long));
            true
        }
        XDR_FREE => true,
        _ => word_by_call(xdrs, value),
    }
}

/// Kept apart so that the short cut needs no stack frame.
#[inline(never)]
unsafe fn word_by_call<T: Word>(xdrs: *mut Xdr, value: *mut T) -> bool {
    match (*xdrs).x_op {
        XDR_ENCODE => {
            let put = (*(*xdrs).x_ops).x_putlong;
            put.is_some_and(|put| put(xdrs, &value.read_unaligned().to_long()) != FALSE)
        }
        XDR_DECODE => {
            let mut long = 0;
            let got = (*(*xdrs).x_ops).x_getlong.is_some_and(|get| get(xdrs, &mut long) != FALSE);
            got.then(|| value.write_unaligned(T::from_long(long))).is_some()
        }
        _ => false,
    }
}

/// Encodes, decodes or frees a value of two words.
#[inline(always)]
pub unsafe fn hyper(xdrs: *mut Xdr, value: *mut u64) -> bool {
    match (*xdrs).x_op {
        XDR_ENCODE if writes_window(xdrs) && (*xdrs).x_handy >= 8 => {
            let at = advance(xdrs, 8).unwrap_unchecked();
            at.cast::<[u8; 8]>().write(value.read_unaligned().to_be_bytes());
            true
        }
        XDR_DECODE if reads_window(xdrs) && (*xdrs).x_handy >= 8 => {
            let at = advance(xdrs, 8).unwrap_unchecked();
            value.write_unaligned(u64::from_be_bytes(at.cast::<[u8; 8]>().read()));
            true
        }
        XDR_FREE => true,
        _ => hyper_by_words(xdrs, value),
    }
}

#[inline(never)]
unsafe fn hyper_by_words(xdrs: *mut Xdr, value: *mut u64) -> bool {
    match (*xdrs).x_op {
        XDR_ENCODE => {
            let value = value.read_unaligned();
            put_u32(xdrs, (value >> 32) as u32) && put_u32(xdrs, value as u32)
        }
        XDR_DECODE => {
            let Some(high) = get_u32(xdrs) else { return false };
            let whole = get_u32(xdrs).map(|low| u64::from(high) << 32 | u64::from(low));
            whole.map(|whole| value.write_unaligned(whole)).is_some()
        }
        _ => false,
    }
}

/// A kind of number that arrays convert in runs, with no call for each element.
#[derive(Clone, Copy)]
pub enum Number {
    Word,
    Long,
    Hyper,
}

impl Number {
    pub fn size_in_memory(self) -> usize {
        match self {
            Self::Word => 4,
            Self::Long => size_of::<c_long>(),
            Self::Hyper => 8,
        }
    }

    pub fn size_on_wire(self) -> usize {
        match self {
            Self::Word | Self::Long => 4,
            Self::Hyper => 8,
        }
    }

    /// Encodes or decodes as many of `count` values as the stream's window has room for, and
    /// returns how many that was.
    pub unsafe fn run(self, xdrs: *mut Xdr, values: *mut u8, count: usize) -> usize {
        let encode = match (*xdrs).x_op {
            XDR_ENCODE if writes_window(xdrs) => true,
            XDR_DECODE if reads_window(xdrs) => false,
            _ => return 0,
        };
        let count = count.min((*xdrs).x_handy as usize / self.size_on_wire());
        let Some(wire) = advance(xdrs, (count * self.size_on_wire()) as u32) else { return 0 };
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            self.convert_with_avx2(encode, values, wire, count);
            return count;
        }
        self.convert(encode, values, wire, count);
        count
    }

    /// The x86-64 baseline has no byte shuffle.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn convert_with_avx2(self, encode: bool, values: *mut u8, wire: *mut u8, count: usize) {
        self.convert(encode, values, wire, count);
    }

    #[inline(always)]
    unsafe fn convert(self, encode: bool, values: *mut u8, wire: *mut u8, count: usize) {
        let (from, to) = if encode { (values, wire) } else { (wire, values) };
        match self {
            Self::Word => map(from, to, count, u32::to_be),
            Self::Hyper => map(from, to, count, u64::to_be),
            Self::Long if encode => map(from, to, count, |long: c_long| (long as u32).to_be()),
            Self::Long => map(from, to, count, |word| u32::from_be(word) as c_long),
        }
    }
}

#[inline(always)]
unsafe fn map<A, B>(from: *const u8, to: *mut u8, count: usize, convert: impl Fn(A) -> B) {
    for index in 0..count {
        let value = from.cast::<A>().add(index).read_unaligned();
        to.cast::<B>().add(index).write_unaligned(convert(value));
    }
}

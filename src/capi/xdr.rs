//! `rpc/xdr.h`

use crate::abi::composite::{self, Element};
use crate::abi::scalar::{self, Number, Truth};
use crate::abi::*;
use crate::pool;
use libc::{FILE, c_char, c_int, c_long, c_uint, c_ulong, c_void};

/// `RPC_MAXDATASIZE`, the longest string of `xdr_wrapstring`.
const MAX_WRAPPED_STRING: c_uint = 9000;
const MAX_NETOBJ: c_uint = 1024;

/// Defines the routines for numbers: for each way to convert, the routines and their C types.
macro_rules! numbers {
    ($($convert:ident: $($name:ident($type:ty)),+;)+) => {
        export! { "TIRPC_0.3.0": $($(
            unguarded fn $name(xdrs: *mut Xdr, value: *mut $type) -> Bool {
                scalar::$convert(xdrs, value).into()
            }
        )+)+ }
    };
}

numbers! {
    word: xdr_char(c_char), xdr_int8_t(i8), xdr_u_char(u8), xdr_u_int8_t(u8), xdr_uint8_t(u8);
    word: xdr_short(i16), xdr_int16_t(i16), xdr_u_short(u16), xdr_u_int16_t(u16), xdr_uint16_t(u16);
    word: xdr_int(i32), xdr_int32_t(i32), xdr_u_int(u32), xdr_u_int32_t(u32), xdr_uint32_t(u32);
    word: xdr_long(c_long), xdr_u_long(c_long), xdr_enum(i32), xdr_bool(Truth), xdr_float(i32);
    hyper: xdr_hyper(u64), xdr_longlong_t(u64), xdr_quad_t(u64), xdr_int64_t(u64), xdr_double(u64);
    hyper: xdr_u_hyper(u64), xdr_u_longlong_t(u64), xdr_u_quad_t(u64);
    hyper: xdr_u_int64_t(u64), xdr_uint64_t(u64);
}

/// What `routine` converts, if it is one of ours that arrays can do in runs.
#[inline(never)]
fn number(routine: XdrProc) -> Option<Number> {
    let address = routine? as *const ();
    macro_rules! is_any {
        ($($name:ident)+) => { $(address == $name as *const ())||+ };
    }
    if is_any!(xdr_int xdr_u_int xdr_int32_t xdr_u_int32_t xdr_uint32_t xdr_enum xdr_float) {
        Some(Number::Word)
    } else if is_any!(xdr_long xdr_u_long) {
        Some(Number::Long)
    } else if is_any!(xdr_hyper xdr_longlong_t xdr_quad_t xdr_int64_t xdr_double)
        || is_any!(xdr_u_hyper xdr_u_longlong_t xdr_u_quad_t xdr_u_int64_t xdr_uint64_t)
    {
        Some(Number::Hyper)
    } else {
        None
    }
}

/// Stream constructors leave `x_public` to the program.
unsafe fn install(xdrs: *mut Xdr, stream: Xdr) {
    (*xdrs).x_op = stream.x_op;
    (*xdrs).x_ops = stream.x_ops;
    (*xdrs).x_private = stream.x_private;
    (*xdrs).x_base = stream.x_base;
    (*xdrs).x_handy = stream.x_handy;
}

export! { "TIRPC_0.3.0":
    unguarded fn xdr_void() -> Bool {
        TRUE
    }

    unguarded fn xdr_free(routine: XdrProc, object: *mut c_void) {
        xdr::free(routine, object);
    }

    unguarded fn xdr_opaque(xdrs: *mut Xdr, bytes: *mut c_char, len: c_uint) -> Bool {
        opaque::fixed(xdrs, bytes.cast(), len).into()
    }

    unguarded fn xdr_bytes(
        xdrs: *mut Xdr,
        bytes: *mut *mut c_char,
        len: *mut c_uint,
        max: c_uint,
    ) -> Bool {
        opaque::counted(xdrs, bytes.cast(), len, max, pool::release).into()
    }

    unguarded fn xdr_netobj(xdrs: *mut Xdr, object: *mut Netobj) -> Bool {
        let (bytes, len) = (&raw mut (*object).n_bytes, &raw mut (*object).n_len);
        xdr_bytes(xdrs, bytes, len, MAX_NETOBJ)
    }

    unguarded fn xdr_string(xdrs: *mut Xdr, text: *mut *mut c_char, max: c_uint) -> Bool {
        opaque::string(xdrs, text.cast(), max).into()
    }

    unguarded fn xdr_wrapstring(xdrs: *mut Xdr, text: *mut *mut c_char) -> Bool {
        xdr_string(xdrs, text, MAX_WRAPPED_STRING)
    }

    unguarded fn xdr_array(
        xdrs: *mut Xdr,
        elements: *mut *mut c_char,
        count: *mut c_uint,
        max: c_uint,
        size: c_uint,
        routine: XdrProc,
    ) -> Bool {
        let element = Element::new(size, routine, number(routine));
        composite::array(xdrs, elements.cast(), count, max, element)
    }

    unguarded fn xdr_vector(
        xdrs: *mut Xdr,
        elements: *mut c_char,
        count: c_uint,
        size: c_uint,
        routine: XdrProc,
    ) -> Bool {
        let element = Element::new(size, routine, number(routine));
        composite::vector(xdrs, elements.cast(), count as usize, element).into()
    }

    unguarded fn xdr_reference(
        xdrs: *mut Xdr,
        object: *mut *mut c_char,
        size: c_uint,
        routine: XdrProc,
    ) -> Bool {
        composite::reference(xdrs, object.cast(), size, routine).into()
    }

    unguarded fn xdr_pointer(
        xdrs: *mut Xdr,
        object: *mut *mut c_char,
        size: c_uint,
        routine: XdrProc,
    ) -> Bool {
        composite::pointer(xdrs, object.cast(), size, routine).into()
    }

    unguarded fn xdr_union(
        xdrs: *mut Xdr,
        discriminant: *mut c_int,
        object: *mut c_char,
        arms: *const XdrDiscrim,
        default: XdrProc,
    ) -> Bool {
        if !scalar::word(xdrs, discriminant) {
            return FALSE;
        }
        let mut arm = arms;
        while (*arm).proc.is_some() && (*arm).value != *discriminant {
            arm = arm.add(1);
        }
        xdr::run((*arm).proc.or(default), xdrs, object.cast()).into()
    }

    unguarded fn xdrmem_create(xdrs: *mut Xdr, start: *mut c_char, len: c_uint, op: c_int) {
        install(xdrs, memory::stream(start.cast(), len, op));
    }

    unguarded fn xdrstdio_create(xdrs: *mut Xdr, file: *mut FILE, op: c_int) {
        install(xdrs, stdio::stream(file, op));
    }

    /// Without memory, the stream is left as it was.
    unguarded fn xdrrec_create(
        xdrs: *mut Xdr,
        send_size: c_uint,
        receive_size: c_uint,
        handle: *mut c_void,
        read: record::Transfer,
        write: record::Transfer,
    ) {
        match record::stream(send_size, receive_size, handle, read, write) {
            Some(stream) => ((*xdrs).x_ops, (*xdrs).x_private) = (stream.x_ops, stream.x_private),
            None => crate::log::error!("xdrrec_create: out of memory"),
        }
    }

    unguarded fn xdrrec_endofrecord(xdrs: *mut Xdr, send_now: Bool) -> Bool {
        record::end_record(xdrs, send_now != FALSE).into()
    }

    unguarded fn xdrrec_skiprecord(xdrs: *mut Xdr) -> Bool {
        record::skip_record(xdrs).into()
    }

    unguarded fn xdrrec_eof(xdrs: *mut Xdr) -> Bool {
        record::at_end(xdrs).into()
    }
}

export! { "TIRPC_0.3.3":
    unguarded fn xdr_sizeof(routine: XdrProc, object: *mut c_void) -> c_ulong {
        sizing::encoded_len(routine, object).unwrap_or(0).into()
    }
}

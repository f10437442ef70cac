//! `rpc/rpcb_prot.h`, `rpc/pmap_prot.h` and `rpc/pmap_rmt.h`: the XDR routines of RFC 1833.
//!
//! Every function here needs an initialised stream and a valid object.

use crate::abi::scalar::word;
use crate::abi::*;
use crate::capi::xdr::{xdr_bytes, xdr_wrapstring};
use libc::{c_char, c_int, c_long, c_void};
use std::ptr::null_mut;

/// `RPC_MAXDATASIZE`
const MAX_NETBUF: u32 = 9000;

/// A node of a linked list.
pub trait Node: Sized {
    /// Converts all but the link.
    unsafe fn item(xdrs: *mut Xdr, node: *mut Self) -> bool;
    unsafe fn link(node: *mut Self) -> *mut *mut Self;
}

/// Converts a list in a loop, so that its length costs no stack.
pub unsafe fn list<T: Node>(xdrs: *mut Xdr, mut link: *mut *mut T) -> bool {
    if (*xdrs).x_op == XDR_FREE {
        while !(*link).is_null() {
            let node = link.replace(*T::link(*link));
            T::item(xdrs, node);
            libc::free(node.cast());
        }
        return true;
    }
    loop {
        let mut more = c_int::from((*xdrs).x_op == XDR_ENCODE && !(*link).is_null());
        if !word(xdrs, &raw mut more) {
            return false;
        }
        if more == FALSE {
            if (*xdrs).x_op == XDR_DECODE {
                *link = null_mut();
            }
            return true;
        }
        if (*link).is_null() {
            *link = libc::calloc(1, size_of::<T>()).cast();
        }
        if (*link).is_null() || !T::item(xdrs, *link) {
            return false;
        }
        link = T::link(*link);
    }
}

unsafe fn string(xdrs: *mut Xdr, text: *mut *mut c_char) -> bool {
    xdr_wrapstring(xdrs, text) != FALSE
}

unsafe fn words<T: scalar::Word, const N: usize>(xdrs: *mut Xdr, array: *mut [T; N]) -> bool {
    (0..N).all(|index| word(xdrs, array.cast::<T>().add(index)))
}

/// Converts fields of `*object` in turn, each with its function.
macro_rules! fields {
    ($xdrs:ident, $object:ident: $($convert:ident($($field:ident),+))+) => {
        $($($convert($xdrs, &raw mut (*$object).$field))&&+)&&+
    };
}

macro_rules! nodes {
    ($($type:ident by $link:ident: $($convert:ident($($field:ident),+))+;)+) => {$(
        impl Node for $type {
            unsafe fn item(xdrs: *mut Xdr, node: *mut Self) -> bool {
                fields!(xdrs, node: $($convert($($field),+))+)
            }

            unsafe fn link(node: *mut Self) -> *mut *mut Self {
                &raw mut (*node).$link
            }
        }
    )+};
}

nodes! {
    PmapList by pml_next: words(pml_map);
    RpcbList by rpcb_next: mapping(rpcb_map);
    RpcbEntryList by rpcb_entry_next: entry(rpcb_entry_map);
    RpcbLookupStat by next: word(prog, vers, success, failure) string(netid);
    RpcbCallStat by next: word(prog, vers, proc, success, failure, indirect) string(netid);
}

unsafe fn mapping(xdrs: *mut Xdr, map: *mut Rpcb) -> bool {
    fields!(xdrs, map: word(r_prog, r_vers) string(r_netid, r_addr, r_owner))
}

unsafe fn entry(xdrs: *mut Xdr, entry: *mut RpcbEntry) -> bool {
    fields!(xdrs, entry: string(r_maddr, r_nc_netid) word(r_nc_semantics))
        && fields!(xdrs, entry: string(r_nc_protofmly, r_nc_proto))
}

/// A node that is held by value, and the list behind it.
unsafe fn head<T: Node>(xdrs: *mut Xdr, node: *mut T) -> bool {
    T::item(xdrs, node) && list(xdrs, T::link(node))
}

/// A length and then an object. Encoding measures the object and goes back to write the length.
unsafe fn measured(xdrs: *mut Xdr, len: &mut u32, routine: XdrProc, object: *mut c_void) -> bool {
    if (*xdrs).x_op != XDR_ENCODE {
        return word(xdrs, len) && xdr::run(routine, xdrs, object);
    }
    let ops = *(*xdrs).x_ops;
    let (Some(position), Some(seek)) = (ops.x_getpostn, ops.x_setpostn) else { return false };
    let start = position(xdrs);
    if !(xdr::put_u32(xdrs, 0) && xdr::run(routine, xdrs, object)) {
        return false;
    }
    let end = position(xdrs);
    *len = end.wrapping_sub(start).wrapping_sub(4);
    // A stream that cannot go back, such as that of `xdr_sizeof`, keeps the zero.
    seek(xdrs, start) == FALSE || (xdr::put_u32(xdrs, *len) && seek(xdrs, end) != FALSE)
}

export! { "TIRPC_0.3.0":
    unguarded fn xdr_pmap(xdrs: *mut Xdr, map: *mut [c_long; 4]) -> Bool {
        words(xdrs, map).into()
    }

    unguarded fn xdr_pmaplist(xdrs: *mut Xdr, link: *mut *mut PmapList) -> Bool {
        list(xdrs, link).into()
    }

    /// Takes the address of a pointer, whatever the header declares.
    unguarded fn xdr_pmaplist_ptr(xdrs: *mut Xdr, link: *mut *mut PmapList) -> Bool {
        list(xdrs, link).into()
    }

    unguarded fn xdr_rmtcall_args(xdrs: *mut Xdr, call: *mut PmapCallArgs) -> Bool {
        let mut len = 0;
        let done = fields!(xdrs, call: word(prog, vers, proc))
            && measured(xdrs, &mut len, (*call).xdr_args, (*call).args_ptr);
        (*call).arglen = len as c_long;
        done.into()
    }

    unguarded fn xdr_rmtcallres(xdrs: *mut Xdr, reply: *mut PmapCallRes) -> Bool {
        let mut unwanted = 0;
        let port = (*reply).port_ptr.as_mut().unwrap_or(&mut unwanted);
        let header = word(xdrs, port) && fields!(xdrs, reply: word(resultslen));
        (header && xdr::run((*reply).xdr_results, xdrs, (*reply).results_ptr)).into()
    }

    unguarded fn xdr_rpcb(xdrs: *mut Xdr, map: *mut Rpcb) -> Bool {
        mapping(xdrs, map).into()
    }

    unguarded fn xdr_rpcblist(xdrs: *mut Xdr, link: *mut *mut RpcbList) -> Bool {
        list(xdrs, link).into()
    }

    unguarded fn xdr_rpcblist_ptr(xdrs: *mut Xdr, link: *mut *mut RpcbList) -> Bool {
        list(xdrs, link).into()
    }

    unguarded fn xdr_rpcb_entry(xdrs: *mut Xdr, object: *mut RpcbEntry) -> Bool {
        entry(xdrs, object).into()
    }

    unguarded fn xdr_rpcb_entry_list_ptr(xdrs: *mut Xdr, link: *mut *mut RpcbEntryList) -> Bool {
        list(xdrs, link).into()
    }

    /// Takes a `struct r_rpcb_rmtcallargs`, whatever the header declares.
    unguarded fn xdr_rpcb_rmtcallargs(xdrs: *mut Xdr, call: *mut RpcbCallArgs) -> Bool {
        let mut len = 0;
        let done = fields!(xdrs, call: word(prog, vers, proc))
            && measured(xdrs, &mut len, (*call).xdr_args, (*call).args.args_val);
        (*call).args.args_len = len;
        done.into()
    }

    /// Takes a `struct r_rpcb_rmtcallres`, whatever the header declares.
    unguarded fn xdr_rpcb_rmtcallres(xdrs: *mut Xdr, reply: *mut RpcbCallRes) -> Bool {
        let results = &raw mut (*reply).results;
        let header = fields!(xdrs, reply: string(addr)) && fields!(xdrs, results: word(args_len));
        (header && xdr::run((*reply).xdr_res, xdrs, (*results).args_val)).into()
    }

    unguarded fn xdr_rpcbs_addrlist(xdrs: *mut Xdr, node: *mut RpcbLookupStat) -> Bool {
        head(xdrs, node).into()
    }

    unguarded fn xdr_rpcbs_addrlist_ptr(xdrs: *mut Xdr, link: *mut *mut RpcbLookupStat) -> Bool {
        list(xdrs, link).into()
    }

    unguarded fn xdr_rpcbs_rmtcalllist(xdrs: *mut Xdr, node: *mut RpcbCallStat) -> Bool {
        head(xdrs, node).into()
    }

    unguarded fn xdr_rpcbs_rmtcalllist_ptr(xdrs: *mut Xdr, link: *mut *mut RpcbCallStat) -> Bool {
        list(xdrs, link).into()
    }

    unguarded fn xdr_rpcbs_proc(xdrs: *mut Xdr, counts: *mut [c_int; 13]) -> Bool {
        words(xdrs, counts).into()
    }

    unguarded fn xdr_rpcb_stat(xdrs: *mut Xdr, stat: *mut RpcbStat) -> Bool {
        fields!(xdrs, stat: words(info) word(setinfo, unsetinfo) list(addrinfo, rmtinfo)).into()
    }

    /// Converts the statistics of versions 2, 3 and 4.
    unguarded fn xdr_rpcb_stat_byvers(xdrs: *mut Xdr, stats: *mut RpcbStat) -> Bool {
        (0..3).all(|index| xdr_rpcb_stat(xdrs, stats.add(index)) != FALSE).into()
    }

    unguarded fn xdr_netbuf(xdrs: *mut Xdr, netbuf: *mut Netbuf) -> Bool {
        let limit = if (*xdrs).x_op == XDR_FREE { u32::MAX } else { MAX_NETBUF };
        if !fields!(xdrs, netbuf: word(maxlen)) || (*netbuf).maxlen > limit {
            return FALSE;
        }
        xdr_bytes(xdrs, (&raw mut (*netbuf).buf).cast(), &raw mut (*netbuf).len, (*netbuf).maxlen)
    }
}

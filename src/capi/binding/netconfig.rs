//! `netconfig.h` and `rpc/nettype.h`

use super::convert::{OwnedNetconfig, text};
use crate::abi::Netconfig;
use crate::rpcbind::netconfig::{self, Database, Entry, Error};
use crate::rpcbind::nettype;
use libc::{c_char, c_int};
use std::cell::Cell;
use std::ptr::null_mut;

const MAX_MESSAGE: usize = 256;

thread_local! {
    static MESSAGE: Cell<[u8; MAX_MESSAGE]> = const { Cell::new([0; MAX_MESSAGE]) };
}

/// Leaves `error` for `nc_sperror`.
fn remember(error: &Error) {
    let mut message = [0; MAX_MESSAGE];
    let room = message[..MAX_MESSAGE - 1].iter_mut();
    room.zip(error.to_string().bytes()).for_each(|(to, byte)| *to = byte);
    MESSAGE.set(message);
}

pub(super) fn give(entry: Result<Entry, Error>) -> *mut Netconfig {
    entry.inspect_err(remember).map_or(null_mut(), |entry| OwnedNetconfig::new(&entry).into_raw())
}

/// The handle of all three kinds of walk. Its entries last as long as it does.
pub struct Walk {
    entries: Vec<OwnedNetconfig>,
    next: usize,
    fault: Option<Error>,
}

fn start(select: impl FnOnce(&Database) -> Option<Vec<Entry>>) -> *mut Walk {
    let Ok(database) = Database::load().inspect_err(remember) else { return null_mut() };
    let Some(entries) = select(&database) else { return null_mut() };
    let entries = entries.iter().map(OwnedNetconfig::new).collect();
    Box::into_raw(Box::new(Walk { entries, next: 0, fault: database.fault }))
}

/// `walk` must be null or live.
unsafe fn step(walk: *mut Walk) -> *mut Netconfig {
    let Some(walk) = walk.as_mut() else {
        remember(&Error::NoHandle);
        return null_mut();
    };
    let Some(entry) = walk.entries.get(walk.next) else {
        if let Some(fault) = &walk.fault {
            remember(fault);
        }
        return null_mut();
    };
    walk.next += 1;
    entry.as_ptr()
}

/// `walk` must be null or live.
unsafe fn end(walk: *mut Walk) -> c_int {
    if walk.is_null() {
        remember(&Error::NoHandle);
        return -1;
    }
    drop(Box::from_raw(walk));
    0
}

unsafe extern "C" {
    static stderr: *mut libc::FILE;
}

export! { "TIRPC_0.3.0":
    fn setnetconfig() -> *mut Walk, or null_mut(), {
        start(|database| Some(database.entries.clone()))
    }

    fn getnetconfig(walk: *mut Walk) -> *mut Netconfig, or null_mut(), {
        step(walk)
    }

    fn endnetconfig(walk: *mut Walk) -> c_int, or -1, {
        end(walk)
    }

    fn setnetpath() -> *mut Walk, or null_mut(), {
        start(|database| Some(nettype::netpath(database)))
    }

    fn getnetpath(walk: *mut Walk) -> *mut Netconfig, or null_mut(), {
        step(walk)
    }

    fn endnetpath(walk: *mut Walk) -> c_int, or -1, {
        end(walk)
    }

    fn __rpc_setconf(class: *const c_char) -> *mut Walk, or null_mut(), {
        start(|database| nettype::select(database, text(class).unwrap_or_default().to_bytes()))
    }

    fn __rpc_getconf(walk: *mut Walk) -> *mut Netconfig, or null_mut(), {
        step(walk)
    }

    fn __rpc_endconf(walk: *mut Walk) {
        end(walk);
    }

    fn getnetconfigent(netid: *const c_char) -> *mut Netconfig, or null_mut(), {
        give(netconfig::by_netid(text(netid).unwrap_or_default()))
    }

    fn __rpc_getconfip(protocol: *const c_char) -> *mut Netconfig, or null_mut(), {
        give(netconfig::by_ipv4_protocol(text(protocol).unwrap_or_default()))
    }

    fn freenetconfigent(nconf: *mut Netconfig) {
        if !nconf.is_null() {
            drop(OwnedNetconfig::from_raw(nconf));
        }
    }

    fn nc_sperror() -> *const c_char, or std::ptr::null(), {
        match MESSAGE.get()[0] {
            0 => c"Unknown network selection error".as_ptr(),
            _ => MESSAGE.with(Cell::as_ptr).cast(),
        }
    }

    fn nc_perror(prefix: *const c_char) {
        libc::fprintf(stderr, c"%s: %s\n".as_ptr(), prefix, nc_sperror());
    }
}

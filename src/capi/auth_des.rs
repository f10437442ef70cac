//! `rpc/auth_des.h`, and the network names and public keys of `rpc/auth.h`.
//!
//! AUTH_DES itself is left out, as in Debian's libtirpc: its keys are too short to protect anything.

use crate::abi::*;
use crate::auth::{self, netname};
use crate::sys::{self, identity};
use libc::{c_char, c_int, gid_t, sockaddr_in, timeval, uid_t};
use std::ffi::CStr;
use std::net::SocketAddrV4;
use std::ptr;
use std::time::{Duration, Instant};

/// The room that callers of `getpublicandprivatekey` are expected to have.
const MAX_KEY_PAIR: usize = 1024;

type KeyLookUp = Option<unsafe extern "C-unwind" fn(*const c_char, *mut c_char) -> c_int>;

unsafe fn text<'a>(text: *const c_char) -> Option<&'a [u8]> {
    (!text.is_null()).then(|| CStr::from_ptr(text).to_bytes())
}

/// Stores as much of `text` as fits in `room` bytes with its terminator. False if there is no text.
unsafe fn store(to: *mut c_char, room: usize, text: Option<Vec<u8>>) -> Bool {
    let Some(mut text) = text.filter(|_| room > 0 && !to.is_null()) else { return FALSE };
    text.truncate(room - 1);
    text.push(0);
    to.copy_from(text.as_ptr().cast(), text.len());
    TRUE
}

export! { "TIRPC_0.3.0":
    fn authdes_create() -> *mut Auth, or ptr::null_mut(), {
        unsupported()
    }

    fn authdes_seccreate() -> *mut Auth, or ptr::null_mut(), {
        unsupported()
    }
}

export! { "TIRPC_0.3.3":
    fn authdes_pk_create() -> *mut Auth, or ptr::null_mut(), {
        unsupported()
    }
}

fn unsupported() -> *mut Auth {
    crate::log::error!("AUTH_DES is not supported: use RPCSEC_GSS");
    ptr::null_mut()
}

export! { "TIRPC_0.3.3":
    /// Lets a program that is itself the source of keys answer `getpublickey`.
    static __getpublickey_LOCAL: KeyLookUp = None;
}

export! { "TIRPC_0.3.2":
    fn getnetname(name: *mut c_char) -> Bool, or FALSE, {
        match libc::geteuid() {
            0 => host2netname(name, ptr::null(), ptr::null()),
            uid => user2netname(name, uid, ptr::null()),
        }
    }

    fn host2netname(name: *mut c_char, host: *const c_char, domain: *const c_char) -> Bool, or FALSE, {
        let host = text(host).map(Vec::from).or_else(|| identity::host_name().ok());
        let composed = host.and_then(|host| netname::compose(&host, text(domain)));
        store(name, netname::MAX_NETNAME + 1, composed)
    }

    fn user2netname(name: *mut c_char, uid: uid_t, domain: *const c_char) -> Bool, or FALSE, {
        let composed = netname::compose(uid.to_string().as_bytes(), text(domain));
        store(name, netname::MAX_NETNAME + 1, composed)
    }

    /// The host is stored even if the result is false because it is of another domain.
    fn netname2host(name: *const c_char, host: *mut c_char, room: c_int) -> Bool, or FALSE, {
        let Some((found, believed)) = text(name).and_then(netname::host) else { return FALSE };
        store(host, room.max(0) as usize, Some(found)) & Bool::from(believed)
    }

    fn netname2user(
        name: *const c_char,
        uid: *mut uid_t,
        gid: *mut gid_t,
        count: *mut c_int,
        groups: *mut gid_t,
    ) -> Bool, or FALSE, {
        let Some(user) = text(name).and_then(netname::user) else { return FALSE };
        (*uid, *gid, *count) = (user.uid, user.gid, user.groups.len() as c_int);
        groups.copy_from(user.groups.as_ptr(), user.groups.len());
        TRUE
    }

    fn getpublickey(name: *const c_char, key: *mut c_char) -> Bool, or FALSE, {
        match __getpublickey_LOCAL {
            Some(look_up) => look_up(name, key),
            None => store(key, size_of::<KeyBuf>() + 1, text(name).and_then(netname::public_key)),
        }
    }

    fn getpublicandprivatekey(name: *const c_char, keys: *mut c_char) -> Bool, or FALSE, {
        store(keys, MAX_KEY_PAIR, text(name).and_then(netname::key_pair))
    }

    /// Sets the family and port of `server`.
    fn rtime(server: *mut sockaddr_in, time: *mut timeval, timeout: *const timeval) -> c_int, or -1, {
        (*server).sin_family = libc::AF_INET as _;
        (*server).sin_port = auth::rtime::PORT.to_be();
        let host = u32::from_be((*server).sin_addr.s_addr).into();
        let deadline = timeout.as_ref().map(|timeout| {
            let seconds = Duration::from_secs(timeout.tv_sec.clamp(0, i32::MAX.into()) as u64);
            Instant::now() + seconds + Duration::from_micros(timeout.tv_usec.max(0) as u64)
        });
        match auth::rtime::ask(SocketAddrV4::new(host, auth::rtime::PORT), deadline) {
            Ok(seconds) => {
                time.write(timeval { tv_sec: seconds.into(), tv_usec: 0 });
                0
            }
            Err(error) => {
                sys::set_errno(error.raw_os_error().unwrap_or(libc::EIO));
                -1
            }
        }
    }
}

//! The calls of `rpc/auth.h` to this host's key server, keyserv.

use super::auth::xdr_des_block;
use super::binding::clnt_create::clnt_tp_create;
use super::binding::netconfig::{freenetconfigent, getnetconfigent};
use super::key_prot::*;
use crate::abi::*;
use crate::auth;
use libc::{c_char, c_int, c_void, uid_t};
use std::ptr;

const KEY_PROG: u32 = 100029;
const TIMEOUT: libc::timeval = libc::timeval { tv_sec: 30, tv_usec: 0 };

/// Those from `EncryptPk` on need version 2 of the program.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Procedure {
    Set = 1,
    Encrypt = 2,
    Decrypt = 3,
    Generate = 4,
    EncryptPk = 6,
    DecryptPk = 7,
    NetPut = 8,
    NetGet = 9,
    GetConversation = 10,
}

type Routine<T> = unsafe extern "C-unwind" fn(*mut Xdr, *mut T) -> Bool;
/// Lets the key server answer its own calls.
type Local<T> = Option<unsafe extern "C-unwind" fn(uid_t, *mut c_void) -> *mut T>;

unsafe extern "C-unwind" fn nothing(_: *mut Xdr, _: *mut ()) -> Bool {
    TRUE
}

/// Makes one call on a connection of its own, since the server goes by who made the connection.
unsafe fn call<A, R: Default>(
    procedure: Procedure,
    (encode, argument): (Routine<A>, *mut A),
    decode: Routine<R>,
) -> Option<R> {
    let local = ptr::NonNull::new(getnetconfigent(c"local".as_ptr()))?.as_ptr();
    let version = if procedure >= Procedure::EncryptPk { 2 } else { 1 };
    let client = clnt_tp_create(c"localhost".as_ptr(), KEY_PROG, version, local);
    freenetconfigent(local);
    let ops = *client.as_ref()?.cl_ops;
    let identity = auth::sys::create(b"", libc::geteuid(), 0, &[]);
    (*client).cl_auth = identity;

    let mut result = R::default();
    let (encode, decode, to) = (xdr::routine(encode), xdr::routine(decode), &raw mut result);
    let status =
        ops.cl_call?(client, procedure as u32, encode, argument.cast(), decode, to.cast(), TIMEOUT);
    ops.cl_destroy?(client);
    (*(*identity).ah_ops).ah_destroy?(identity);
    (status == RPC_SUCCESS).then_some(result)
}

/// Stores the key of a successful reply. Returns 0, or -1.
unsafe fn store(reply: Option<CryptKeyRes>, key: *mut DesBlock) -> c_int {
    let reply = reply.filter(|reply| reply.status == KEY_SUCCESS);
    reply.map(|reply| key.write_unaligned(reply.cryptkeyres_u)).map_or(-1, |()| 0)
}

unsafe fn crypt(procedure: Procedure, remotename: *mut c_char, key: *mut DesBlock) -> c_int {
    let mut argument = CryptKeyArg { remotename, deskey: key.read_unaligned() };
    store(call(procedure, (xdr_cryptkeyarg, &mut argument), xdr_cryptkeyres), key)
}

unsafe fn crypt_with_key(
    procedure: Procedure,
    local: Local<CryptKeyRes>,
    remotename: *mut c_char,
    public: *mut Netobj,
    key: *mut DesBlock,
) -> c_int {
    let mut argument =
        CryptKeyArg2 { remotename, remotekey: *public, deskey: key.read_unaligned() };
    let reply = match local {
        Some(local) => local(libc::geteuid(), (&raw mut argument).cast()).as_ref().copied(),
        None => call(procedure, (xdr_cryptkeyarg2, &mut argument), xdr_cryptkeyres),
    };
    store(reply, key)
}

export! { "TIRPC_0.3.3":
    static __key_encryptsession_pk_LOCAL: Local<CryptKeyRes> = None;
    static __key_decryptsession_pk_LOCAL: Local<CryptKeyRes> = None;
    static __key_gendes_LOCAL: Local<DesBlock> = None;
}

export! { "TIRPC_0.3.2":
    fn key_setsecret(secret: *mut KeyBuf) -> c_int, or -1, {
        let status = call(Procedure::Set, (xdr_keybuf, secret), xdr_keystatus);
        if status == Some(KEY_SUCCESS) { 0 } else { -1 }
    }

    /// Unlike its relatives, this returns 1 for success.
    fn key_setnet(keys: *mut KeyNetstArg) -> c_int, or -1, {
        let status = call(Procedure::NetPut, (xdr_key_netstarg, keys), xdr_keystatus);
        if status == Some(KEY_SUCCESS) { 1 } else { -1 }
    }

    fn key_secretkey_is_set() -> Bool, or FALSE, {
        let Some(mut reply) = call(Procedure::NetGet, (nothing, &mut ()), xdr_key_netstres) else {
            return FALSE;
        };
        let is_set = reply.status == KEY_SUCCESS && reply.key_netstres_u.st_priv_key[0] != 0;
        libc::explicit_bzero((&raw mut reply.key_netstres_u.st_priv_key).cast(), size_of::<KeyBuf>());
        libc::free(reply.key_netstres_u.st_netname.cast());
        is_set.into()
    }

    fn key_encryptsession(name: *mut c_char, key: *mut DesBlock) -> c_int, or -1, {
        crypt(Procedure::Encrypt, name, key)
    }

    fn key_decryptsession(name: *mut c_char, key: *mut DesBlock) -> c_int, or -1, {
        crypt(Procedure::Decrypt, name, key)
    }

    fn key_encryptsession_pk(name: *mut c_char, public: *mut Netobj, key: *mut DesBlock) -> c_int, or -1, {
        crypt_with_key(Procedure::EncryptPk, __key_encryptsession_pk_LOCAL, name, public, key)
    }

    fn key_decryptsession_pk(name: *mut c_char, public: *mut Netobj, key: *mut DesBlock) -> c_int, or -1, {
        crypt_with_key(Procedure::DecryptPk, __key_decryptsession_pk_LOCAL, name, public, key)
    }

    fn key_get_conv(public: *mut KeyBuf, key: *mut DesBlock) -> c_int, or -1, {
        store(call(Procedure::GetConversation, (xdr_keybuf, public), xdr_cryptkeyres), key)
    }

    fn key_gendes(key: *mut DesBlock) -> c_int, or -1, {
        let made = match __key_gendes_LOCAL {
            Some(local) => local(libc::geteuid(), ptr::null_mut()).as_ref().copied(),
            None => call(Procedure::Generate, (nothing, &mut ()), xdr_des_block),
        };
        store(made.map(|cryptkeyres_u| CryptKeyRes { status: KEY_SUCCESS, cryptkeyres_u }), key)
    }
}

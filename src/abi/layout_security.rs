//! The structures of RPCSEC_GSS and of the key server, checked like those of `layout.rs`.

use super::{Bool, DesBlock, Layout, Netobj, SvcReq};
use libc::{c_char, c_int, c_uint, c_void};

/// `keybuf`: a key in hexadecimal.
pub type KeyBuf = [c_char; 48];

c_types! {
    struct GssBuffer = "gss_buffer_desc" {
        length: usize,
        value: *mut c_void,
    }
    struct GssOid = "gss_OID_desc" {
        length: u32,
        elements: *mut c_void,
    }
    struct GssSec = "struct rpc_gss_sec" {
        mech: *const GssOid,
        qop: u32,
        svc: c_int,
        cred: *mut c_void,
        req_flags: c_uint,
    }
    struct GssPrivateData = "struct authgss_private_data" {
        pd_ctx: *mut c_void,
        pd_ctx_hndl: GssBuffer,
        pd_seq_win: c_uint,
    }
    struct GssCred = "struct rpc_gss_cred" {
        gc_v: c_uint,
        gc_proc: c_int,
        gc_seq: c_uint,
        gc_svc: c_int,
        gc_ctx: GssBuffer,
    }
    struct GssInitRes = "struct rpc_gss_init_res" {
        gr_ctx: GssBuffer,
        gr_major: c_uint,
        gr_minor: c_uint,
        gr_win: c_uint,
        gr_token: GssBuffer,
    }
    struct GssPrincipal = "__typeof__(*(rpc_gss_principal_t)0)" {
        len: c_int,
        name: [c_char; 1],
    }
    struct GssOptionsReq = "rpc_gss_options_req_t" {
        req_flags: c_int,
        time_req: c_int,
        my_cred: *mut c_void,
        input_channel_bindings: *mut c_void,
    }
    struct GssOptionsRet = "rpc_gss_options_ret_t" {
        major_status: c_int,
        minor_status: c_int,
        rpcsec_version: c_uint,
        ret_flags: c_int,
        time_ret: c_int,
        gss_context: *mut c_void,
        actual_mechanism: [c_char; 128],
    }
    struct GssRawCred = "rpc_gss_rawcred_t" {
        version: c_uint,
        mechanism: *const c_char,
        qop: *const c_char,
        client_principal: *mut GssPrincipal,
        svc_principal: *const c_char,
        service: c_int,
    }
    struct GssUcred = "rpc_gss_ucred_t" {
        uid: libc::uid_t,
        gid: libc::gid_t,
        gidlen: libc::c_short,
        gidlist: *mut libc::gid_t,
    }
    struct GssLock = "rpc_gss_lock_t" {
        locked: Bool,
        raw_cred: *mut GssRawCred,
    }
    struct GssCallback = "rpc_gss_callback_t" {
        program: c_uint,
        version: c_uint,
        callback: callback!((*mut SvcReq, *mut c_void, *mut c_void, *mut GssLock, *mut *mut c_void) -> Bool),
    }
    struct GssError = "rpc_gss_error_t" {
        rpc_gss_error: c_int,
        system_error: c_int,
    }

    struct CryptKeyArg = "cryptkeyarg" {
        remotename: *mut c_char,
        deskey: DesBlock,
    }
    struct CryptKeyArg2 = "cryptkeyarg2" {
        remotename: *mut c_char,
        remotekey: Netobj,
        deskey: DesBlock,
    }
    struct CryptKeyRes = "cryptkeyres" {
        status: c_int,
        cryptkeyres_u: DesBlock,
    }
    struct UnixGroups = "__typeof__(((unixcred *)0)->gids)" {
        gids_len: c_uint,
        gids_val: *mut c_uint,
    }
    struct UnixCred = "unixcred" {
        uid: c_uint,
        gid: c_uint,
        gids: UnixGroups,
    }
    struct GetCredRes = "getcredres" {
        status: c_int,
        getcredres_u: UnixCred,
    }
    struct KeyNetstArg = "key_netstarg" {
        st_priv_key: KeyBuf,
        st_pub_key: KeyBuf,
        st_netname: *mut c_char,
    }
    struct KeyNetstRes = "key_netstres" {
        status: c_int,
        key_netstres_u: KeyNetstArg,
    }
}

//! RPC messages (RFC 5531, section 9) as C structures, on any XDR stream.
//!
//! Every function here needs an initialised stream and a valid structure.

use super::scalar::word;
use super::*;

const RPC_VERSION: u32 = 2;

#[inline]
pub unsafe fn opaque_auth(xdrs: *mut Xdr, auth: *mut OpaqueAuth) -> bool {
    let Some([flavour, _]) = xdr::take_words(xdrs, |[_, len]| len == 0) else {
        return any_auth(xdrs, auth);
    };
    ((*auth).oa_flavor, (*auth).oa_length) = (flavour as _, 0);
    true
}

#[inline(never)]
unsafe fn any_auth(xdrs: *mut Xdr, auth: *mut OpaqueAuth) -> bool {
    let (body, len) = (&raw mut (*auth).oa_base, &raw mut (*auth).oa_length);
    word(xdrs, &raw mut (*auth).oa_flavor)
        && opaque::short::<{ MAX_AUTH_BYTES as u32 }>(xdrs, body.cast(), len)
}

/// A call up to its version number.
unsafe fn call_start(xdrs: *mut Xdr, message: *mut RpcMsg) -> bool {
    let call = &raw mut (*message).ru.RM_cmb;
    word(xdrs, &raw mut (*message).rm_xid)
        && word(xdrs, &raw mut (*message).rm_direction)
        && (*message).rm_direction == CALL
        && word(xdrs, &raw mut (*call).cb_rpcvers)
        && (*call).cb_rpcvers == RPC_VERSION
        && word(xdrs, &raw mut (*call).cb_prog)
        && word(xdrs, &raw mut (*call).cb_vers)
}

/// Encodes the part of a call that is the same for every procedure.
pub unsafe fn call_header(xdrs: *mut Xdr, message: *mut RpcMsg) -> bool {
    (*message).rm_direction = CALL;
    (*message).ru.RM_cmb.cb_rpcvers = RPC_VERSION;
    (*xdrs).x_op == XDR_ENCODE && call_start(xdrs, message)
}

#[inline(never)]
pub unsafe fn call(xdrs: *mut Xdr, message: *mut RpcMsg) -> bool {
    let call = &raw mut (*message).ru.RM_cmb;
    call_start(xdrs, message)
        && word(xdrs, &raw mut (*call).cb_proc)
        && opaque_auth(xdrs, &raw mut (*call).cb_cred)
        && opaque_auth(xdrs, &raw mut (*call).cb_verf)
}

/// Decodes a call's header, if `bytes` begin with a whole and valid one, and returns its length. The
/// credential and the verifier must have room for their bodies.
#[inline(always)]
pub unsafe fn read_call(bytes: &[u8], message: *mut RpcMsg) -> Option<usize> {
    let call = &raw mut (*message).ru.RM_cmb;
    let ([xid, direction, rpc_version, program, version, procedure, flavour, len], rest) =
        words(bytes)?;
    if direction != CALL as u32 || rpc_version != RPC_VERSION {
        return None;
    }
    ((*message).rm_xid, (*message).rm_direction) = (xid, CALL);
    ((*call).cb_rpcvers, (*call).cb_prog) = (RPC_VERSION, program);
    ((*call).cb_vers, (*call).cb_proc) = (version, procedure);
    let (verifier, rest) = words(read_body(rest, [flavour, len], &raw mut (*call).cb_cred)?)?;
    Some(bytes.len() - read_body(rest, verifier, &raw mut (*call).cb_verf)?.len())
}

/// The same for the commonest calls: under AUTH_NONE or AUTH_SYS, with an empty verifier. It sets the procedure and
/// the credential of `request`, which must have room for the credential's body.
#[inline(always)]
pub unsafe fn read_plain_call(bytes: &[u8], request: *mut SvcReq) -> Option<usize> {
    let ([_, direction, rpc_version, program, version, procedure], rest) = words(bytes)?;
    if direction != CALL as u32 || rpc_version != RPC_VERSION {
        return None;
    }
    ((*request).rq_prog, (*request).rq_vers, (*request).rq_proc) = (program, version, procedure);
    let credential = &raw mut (*request).rq_cred;
    if *rest.first_chunk()? == [0; 16] {
        ((*credential).oa_flavor, (*credential).oa_length) = (AUTH_NONE, 0);
        return Some(bytes.len() - rest.len() + 16);
    }
    let (start, rest) = words(rest).filter(|([flavour, _], _)| *flavour == AUTH_SYS as u32)?;
    let (verifier, rest) = read_body(rest, start, credential)?.split_first_chunk()?;
    (*verifier == [0; 8]).then_some(bytes.len() - rest.len())
}

#[inline(always)]
fn words<const N: usize>(from: &[u8]) -> Option<([u32; N], &[u8])> {
    let (words, rest) = from.split_at_checked(4 * N)?;
    Some((std::array::from_fn(|index| u32::from_be_bytes(words.as_chunks().0[index])), rest))
}

/// Decodes a credential or a verifier, from just after its flavour and length.
#[inline(always)]
unsafe fn read_body(from: &[u8], [flavour, len]: [u32; 2], auth: *mut OpaqueAuth) -> Option<&[u8]> {
    ((*auth).oa_flavor, (*auth).oa_length) = (flavour as _, len);
    if len == 0 {
        return Some(from);
    } else if len as usize > MAX_AUTH_BYTES || (*auth).oa_base.is_null() {
        return None;
    }
    let (body, rest) = from.split_at_checked(len.next_multiple_of(4) as usize)?;
    (*auth).oa_base.cast::<u8>().copy_from_nonoverlapping(body.as_ptr(), len as usize);
    Some(rest)
}

unsafe fn versions(xdrs: *mut Xdr, range: *mut [u32; 2]) -> bool {
    word(xdrs, &raw mut (*range)[0]) && word(xdrs, &raw mut (*range)[1])
}

pub unsafe fn accepted_reply(xdrs: *mut Xdr, reply: *mut AcceptedReply) -> bool {
    opaque_auth(xdrs, &raw mut (*reply).ar_verf)
        && word(xdrs, &raw mut (*reply).ar_stat)
        && match (*reply).ar_stat {
            SUCCESS => {
                let results = (*reply).ru.AR_results;
                xdr::run(results.proc, xdrs, results.r#where)
            }
            PROG_MISMATCH => versions(xdrs, &raw mut (*reply).ru.AR_versions),
            _ => true,
        }
}

pub unsafe fn rejected_reply(xdrs: *mut Xdr, reply: *mut RejectedReply) -> bool {
    word(xdrs, &raw mut (*reply).rj_stat)
        && match (*reply).rj_stat {
            RPC_MISMATCH => versions(xdrs, &raw mut (*reply).ru),
            AUTH_ERROR => word(xdrs, &raw mut (*reply).ru[0]),
            _ => false,
        }
}

/// The header of the commonest reply: a success with an empty verifier.
#[inline(always)]
fn success(xid: u32) -> [u32; 6] {
    [xid, REPLY as u32, MSG_ACCEPTED as u32, AUTH_NONE as u32, 0, SUCCESS as u32]
}

/// The length of that header, if a reply starts with it.
#[inline(always)]
pub fn success_len(reply: &[u8]) -> Option<usize> {
    let header = success(0).map(u32::to_be_bytes);
    (reply.first_chunk::<24>()?[4..] == header.as_flattened()[4..]).then_some(24)
}

/// Steps over that header, if it comes next and is easy to see.
#[inline(always)]
pub unsafe fn take_success(xdrs: *mut Xdr) -> bool {
    xdr::take_words(xdrs, |words: [u32; 6]| {
        words.iter().zip(success(words[0])).all(|(&word, wanted)| word == wanted)
    })
    .is_some()
}

/// Writes that header.
#[inline(always)]
pub unsafe fn put_success(xdrs: *mut Xdr, xid: u32) -> bool {
    xdr::put_words(xdrs, success(xid))
}

pub unsafe fn reply(xdrs: *mut Xdr, message: *mut RpcMsg) -> bool {
    let reply = &raw mut (*message).ru.RM_rmb;
    word(xdrs, &raw mut (*message).rm_xid)
        && word(xdrs, &raw mut (*message).rm_direction)
        && (*message).rm_direction == REPLY
        && word(xdrs, &raw mut (*reply).rp_stat)
        && match (*reply).rp_stat {
            MSG_ACCEPTED => accepted_reply(xdrs, &raw mut (*reply).ru.RP_ar),
            MSG_DENIED => rejected_reply(xdrs, &raw mut (*reply).ru.RP_dr),
            _ => false,
        }
}

/// Stores what a reply means to a client. Details that do not apply are left as they were.
pub unsafe fn reply_error(message: *const RpcMsg, error: *mut RpcErr) {
    let reply = &raw const (*message).ru.RM_rmb;
    let (accepted, rejected) = (&raw const (*reply).ru.RP_ar, &raw const (*reply).ru.RP_dr);
    let set = |status, detail: &[u32]| {
        (*error).re_status = status;
        for (index, &value) in detail.iter().enumerate() {
            (*error).ru[index] = value as _;
        }
    };
    match (*reply).rp_stat {
        MSG_ACCEPTED => match (*accepted).ar_stat {
            SUCCESS => set(RPC_SUCCESS, &[]),
            PROG_UNAVAIL => set(RPC_PROGUNAVAIL, &[]),
            PROG_MISMATCH => set(RPC_PROGVERSMISMATCH, &(*accepted).ru.AR_versions),
            PROC_UNAVAIL => set(RPC_PROCUNAVAIL, &[]),
            GARBAGE_ARGS => set(RPC_CANTDECODEARGS, &[]),
            SYSTEM_ERR => set(RPC_SYSTEMERROR, &[]),
            other => set(RPC_FAILED, &[MSG_ACCEPTED as u32, other as u32]),
        },
        MSG_DENIED => match (*rejected).rj_stat {
            RPC_MISMATCH => set(RPC_VERSMISMATCH, &(*rejected).ru),
            AUTH_ERROR => set(RPC_AUTHERROR, &[(*rejected).ru[0]]),
            other => set(RPC_FAILED, &[MSG_DENIED as u32, other as u32]),
        },
        other => set(RPC_FAILED, &[other as u32]),
    }
}

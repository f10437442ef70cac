//! The enumerations of libtirpc's headers, as integers: C may store any value in them.

use super::{AuthStat, Bool, ClntStat};
use libc::c_int;

// `bool_t`
pub const FALSE: Bool = 0;
pub const TRUE: Bool = 1;

// `enum xdr_op`
pub const XDR_ENCODE: c_int = 0;
pub const XDR_DECODE: c_int = 1;
pub const XDR_FREE: c_int = 2;

// `enum clnt_stat`
pub const RPC_SUCCESS: ClntStat = 0;
pub const RPC_CANTENCODEARGS: ClntStat = 1;
pub const RPC_CANTDECODERES: ClntStat = 2;
pub const RPC_CANTSEND: ClntStat = 3;
pub const RPC_CANTRECV: ClntStat = 4;
pub const RPC_TIMEDOUT: ClntStat = 5;
pub const RPC_VERSMISMATCH: ClntStat = 6;
pub const RPC_AUTHERROR: ClntStat = 7;
pub const RPC_PROGUNAVAIL: ClntStat = 8;
pub const RPC_PROGVERSMISMATCH: ClntStat = 9;
pub const RPC_PROCUNAVAIL: ClntStat = 10;
pub const RPC_CANTDECODEARGS: ClntStat = 11;
pub const RPC_SYSTEMERROR: ClntStat = 12;
pub const RPC_UNKNOWNHOST: ClntStat = 13;
pub const RPC_RPCBFAILURE: ClntStat = 14;
pub const RPC_PROGNOTREGISTERED: ClntStat = 15;
pub const RPC_FAILED: ClntStat = 16;
pub const RPC_UNKNOWNPROTO: ClntStat = 17;
pub const RPC_UNKNOWNADDR: ClntStat = 19;
pub const RPC_TLIERROR: ClntStat = 20;
pub const RPC_N2AXLATEFAILURE: ClntStat = 22;
pub const RPC_INPROGRESS: ClntStat = 24;

// `enum auth_stat`
pub const AUTH_OK: AuthStat = 0;
pub const AUTH_BADCRED: AuthStat = 1;
pub const AUTH_REJECTEDCRED: AuthStat = 2;
pub const AUTH_TOOWEAK: AuthStat = 5;
pub const AUTH_INVALIDRESP: AuthStat = 6;
pub const AUTH_FAILED: AuthStat = 7;
pub const RPCSEC_GSS_CREDPROBLEM: AuthStat = 13;
pub const RPCSEC_GSS_CTXPROBLEM: AuthStat = 14;

/// `cl_control` request: store in a `const char *` the cause of the last error, if it has one.
pub const CLGET_CAUSE: libc::c_uint = 0x5244_0001;

// Authentication flavours
pub const AUTH_NONE: c_int = 0;
pub const AUTH_SYS: c_int = 1;
pub const AUTH_SHORT: c_int = 2;
pub const AUTH_DES: c_int = 3;
pub const RPCSEC_GSS: c_int = 6;

// `enum msg_type`
pub const CALL: c_int = 0;
pub const REPLY: c_int = 1;

// `enum reply_stat`
pub const MSG_ACCEPTED: c_int = 0;
pub const MSG_DENIED: c_int = 1;

// `enum accept_stat`
pub const SUCCESS: c_int = 0;
pub const PROG_UNAVAIL: c_int = 1;
pub const PROG_MISMATCH: c_int = 2;
pub const PROC_UNAVAIL: c_int = 3;
pub const GARBAGE_ARGS: c_int = 4;
pub const SYSTEM_ERR: c_int = 5;

// `enum reject_stat`
pub const RPC_MISMATCH: c_int = 0;
pub const AUTH_ERROR: c_int = 1;

// `enum xprt_stat`
pub const XPRT_DIED: c_int = 0;
pub const XPRT_MOREREQS: c_int = 1;
pub const XPRT_IDLE: c_int = 2;

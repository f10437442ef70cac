//! `rpc/rpc_msg.h`

use crate::abi::*;

export! { "TIRPC_0.3.0":
    unguarded fn xdr_callmsg(xdrs: *mut Xdr, message: *mut RpcMsg) -> Bool {
        rpc_msg::call(xdrs, message).into()
    }

    unguarded fn xdr_callhdr(xdrs: *mut Xdr, message: *mut RpcMsg) -> Bool {
        rpc_msg::call_header(xdrs, message).into()
    }

    unguarded fn xdr_replymsg(xdrs: *mut Xdr, message: *mut RpcMsg) -> Bool {
        rpc_msg::reply(xdrs, message).into()
    }

    unguarded fn xdr_accepted_reply(xdrs: *mut Xdr, reply: *mut AcceptedReply) -> Bool {
        rpc_msg::accepted_reply(xdrs, reply).into()
    }

    unguarded fn xdr_rejected_reply(xdrs: *mut Xdr, reply: *mut RejectedReply) -> Bool {
        rpc_msg::rejected_reply(xdrs, reply).into()
    }

    unguarded fn _seterr_reply(message: *const RpcMsg, error: *mut RpcErr) {
        rpc_msg::reply_error(message, error);
    }
}

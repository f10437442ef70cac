//! `rdmarpc.h`, which is generated from these files: the doc comments are written for C.
#![allow(clippy::missing_safety_doc)]

mod asynchronous;
mod buffers;
mod callbacks;
mod connections;
mod deadline;
mod deferred;
mod files;
mod placement;
mod reconnection;
mod standard;
mod status;
mod tls;

use libc::{c_int, c_uint};

/// rpc_control request: run handlers on this many worker threads, or with 0, one at a time on the
/// thread that serves. The argument is an int *. It overrides RDMARPC_THREADS.
pub const RDMARPC_SVC_THREADS_SET: c_int = 0x52440001;
/// rpc_control request: store the number of worker threads in an int.
pub const RDMARPC_SVC_THREADS_GET: c_int = 0x52440002;
/// rpc_control request: with a nonzero int, tell clients that their calls may overlap, as a server
/// with workers does. It is for one that uses rdmarpc_svc_defer.
pub const RDMARPC_SVC_OVERLAP_SET: c_int = 0x52440003;
/// rpc_control request: close new connections while there are as many as an int says. 0 is no limit. It
/// overrides RDMARPC_MAX_CONNECTIONS.
pub const RDMARPC_SVC_MAX_CONNECTIONS_SET: c_int = 0x52440004;
/// rpc_control request: store that limit in an int.
pub const RDMARPC_SVC_MAX_CONNECTIONS_GET: c_int = 0x52440005;
/// rpc_control request: close a connection that has been idle for as many seconds as an int says. 0 is
/// never. It overrides RDMARPC_IDLE_TIMEOUT.
pub const RDMARPC_SVC_IDLE_TIMEOUT_SET: c_int = 0x52440006;
/// rpc_control request: store those seconds in an int.
pub const RDMARPC_SVC_IDLE_TIMEOUT_GET: c_int = 0x52440007;

/// clnt_control request: with a nonzero int, calls of several threads on the handle overlap, although
/// the server has not said that it runs them side by side. Zero withdraws that.
pub const RDMARPC_CLSET_OVERLAP: c_uint = 0x52440010;
/// clnt_control request: store in an int whether calls on the handle overlap now, or take turns.
pub const RDMARPC_CLGET_OVERLAP: c_uint = 0x52440011;
/// clnt_control request: with a nonzero int, the handle makes a new connection when its last has
/// ended. A call that was in flight fails with RPC_CANTRECV, and may have run.
pub const RDMARPC_CLSET_RECONNECT: c_uint = 0x52440012;
/// clnt_control request: calls of the procedure in an rpcproc_t may run twice, so one that was in
/// flight is sent again on the new connection.
pub const RDMARPC_CLSET_IDEMPOTENT: c_uint = 0x52440013;
/// clnt_control request: rdmarpc_submit fails with RPC_CANTSEND and EAGAIN while the handle has as many
/// unfinished calls as a u_int says. With 0 there is no limit.
pub const RDMARPC_CLSET_QUEUE_LIMIT: c_uint = 0x52440014;
/// clnt_control request: switches reconnection on, and gives a connection up when calls have timed out
/// for as long as a struct timeval says while nothing has arrived. Zero never does. The default is 10 s.
pub const RDMARPC_CLSET_SILENCE: c_uint = 0x52440015;

/// What a function that returns an int does when it fails.
fn fail_with(errno: c_int) -> c_int {
    crate::sys::set_errno(errno);
    -1
}

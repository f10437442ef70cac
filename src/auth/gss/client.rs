//! RPCSEC_GSS for clients.
//!
//! A handle remembers the sequence number of its last call, so calls that overlap each keep a
//! [`Sent`]. The operations need the pointers that `struct auth_ops` describes, and a handle from [`create`].

use super::api::{self, Buffer, Context, ContextRequest, Name, Status};
use super::protocol::{self, Protection, Service, logged};
use crate::abi::error::RpcError;
use crate::abi::*;
use crate::auth::none::nothing;
use crate::auth::{NO_AUTH, body};
use crate::sys::sync::Mutex;
use crate::sys::{Process, guard};
use libc::{c_int, c_void};
use std::sync::Arc;
use std::{mem, ptr};

/// For the calls that create and destroy a context.
const TIMEOUT: libc::timeval = libc::timeval { tv_sec: 25, tv_usec: 0 };

static OPS: AuthOps = AuthOps {
    ah_nextverf: Some(nothing),
    ah_marshal: Some(marshal),
    ah_validate: Some(validate),
    ah_refresh: Some(refresh),
    ah_destroy: Some(destroy),
    ah_wrap: Some(protect),
    ah_unwrap: Some(protect),
};

/// Why there is no context.
pub enum Failure {
    Gss(Status),
    /// The server's mechanism refused the context.
    Refused(Status),
    Call(RpcErr),
}

impl From<Failure> for RpcError {
    fn from(failure: Failure) -> Self {
        let refusal = |why| Self::with(RPC_AUTHERROR, why);
        match failure {
            Failure::Gss(status) => refusal(AUTH_FAILED).because(status),
            // A minor status means nothing outside the process that gave it.
            Failure::Refused(status) => refusal(AUTH_REJECTEDCRED)
                .because(format_args!("the server says: {}", Status { minor: 0, ..status })),
            Failure::Call(RpcErr { re_status: RPC_AUTHERROR, ru: [why, _] }) => {
                refusal(why).because(format_args!("the server refuses with auth_stat {why}"))
            }
            Failure::Call(error) => error.into(),
        }
    }
}

/// What the mechanism granted.
pub struct Granted {
    pub flags: u32,
    pub lifetime: u32,
    pub context: api::Handle,
}

struct State {
    context: Arc<Context>,
    /// The server's name for the context.
    handle: Buffer,
    procedure: c_int,
    sequence: u32,
    window: u32,
    service: Service,
    qop: u32,
    /// Of the last reply during creation. Only the finished context can check it.
    verifier: Vec<u8>,
}

impl State {
    fn is_creating(&self) -> bool {
        matches!(self.procedure, protocol::INIT | protocol::CONTINUE_INIT)
    }
}

/// What `ah_private` points to.
pub struct Security {
    auth: *mut Auth,
    client: *mut Client,
    target: Name,
    request: ContextRequest,
    owner: Process,
    state: Mutex<State>,
}

/// Makes a context with the server of `client`, which must outlive the result, as must what
/// `request` points to. `cl_auth` is left as it was.
pub unsafe fn create(
    client: *mut Client,
    target: Name,
    request: ContextRequest,
    service: Service,
    qop: u32,
) -> Result<(*mut Auth, Granted), Failure> {
    let state = Mutex::new(State {
        context: Arc::default(),
        handle: Buffer::default(),
        procedure: protocol::INIT,
        sequence: 0,
        window: 0,
        service,
        qop,
        verifier: Vec::new(),
    });
    let ah_cred = OpaqueAuth { oa_flavor: RPCSEC_GSS, ..NO_AUTH };
    let auth = Box::into_raw(Box::new(Auth { ah_cred, ah_ops: &OPS, ..Auth::default() }));
    let security = Security { auth, client, target, request, owner: Process::current(), state };
    (*auth).ah_private = Box::into_raw(Box::new(security)).cast();
    let granted = of(auth).establish();
    granted.map(|granted| (auth, granted)).inspect_err(|_| destroy(auth))
}

unsafe fn of<'a>(auth: *mut Auth) -> &'a Security {
    &*(*auth).ah_private.cast()
}

impl Security {
    /// `None` for null, and for handles of other flavours.
    pub unsafe fn of<'a>(auth: *mut Auth) -> Option<&'a Self> {
        (!auth.is_null() && ptr::eq((*auth).ah_ops, &OPS)).then(|| of(auth))
    }

    pub fn set_protection(&self, service: Service, qop: Option<u32>) {
        let mut state = self.state.lock();
        state.service = service;
        state.qop = qop.unwrap_or(state.qop);
    }

    pub fn with_protection<T>(&self, run: impl FnOnce(Protection) -> T) -> T {
        let state = self.state.lock();
        let service = if state.is_creating() { Service::None } else { state.service };
        let (context, qop, sequence) = (state.context.clone(), state.qop, state.sequence);
        drop(state);
        run(Protection { context: &context, service, qop, sequence })
    }

    /// False while its context is being made or destroyed.
    pub fn is_established(&self) -> bool {
        self.state.lock().procedure == protocol::DATA
    }

    pub fn last_sent(&self) -> Box<Sent> {
        let State { ref context, service, qop, sequence, .. } = *self.state.lock();
        Box::new(Sent { context: context.clone(), service, qop, sequence })
    }

    /// Hands the context over, as to the kernel. The server then keeps its end.
    pub fn surrender(&self) -> GssPrivateData {
        let mut state = self.state.lock();
        let pd_ctx_hndl = mem::take(&mut state.handle).into_raw();
        GssPrivateData { pd_ctx: state.context.take(), pd_ctx_hndl, pd_seq_win: state.window }
    }

    /// Calls the null procedure with this credential, whatever `cl_auth` is.
    unsafe fn call(
        &self,
        (encode, arguments): (XdrProc, *mut c_void),
        (decode, results): (XdrProc, *mut c_void),
    ) -> Result<(), Failure> {
        let (client, ops) = (self.client, *(*self.client).cl_ops);
        let usual = (&raw mut (*client).cl_auth).replace(self.auth);
        let re_status = ops.cl_call.map_or(RPC_FAILED, |call| {
            call(client, 0, encode, arguments, decode, results, TIMEOUT)
        });
        (*client).cl_auth = usual;
        if re_status == RPC_SUCCESS {
            return Ok(());
        }
        let mut error = RpcErr { re_status, ru: [0; 2] };
        if let Some(get_error) = ops.cl_geterr {
            get_error(client, &mut error);
        }
        Err(Failure::Call(error))
    }

    /// Sends one token, and returns the server's.
    unsafe fn exchange(&self, token: &[u8]) -> Result<Buffer, Failure> {
        let (mut token, mut result) = (api::lend(token), GssInitRes::default());
        let called = self.call(
            (Some(protocol::init_args), (&raw mut token).cast()),
            (Some(protocol::init_res), (&raw mut result).cast()),
        );
        let (handle, token) = (Buffer::from_raw(result.gr_ctx), Buffer::from_raw(result.gr_token));
        called?;
        let status = Status { major: result.gr_major, minor: result.gr_minor };
        if status.is_error() {
            return Err(Failure::Refused(status));
        }
        let mut state = self.state.lock();
        state.procedure = protocol::CONTINUE_INIT;
        state.window = result.gr_win;
        if !handle.is_empty() {
            state.handle = handle;
        }
        Ok(token)
    }

    /// Replaces the context with a new one (RFC 2203, section 5.2).
    unsafe fn establish(&self) -> Result<Granted, Failure> {
        let context = Arc::<Context>::default();
        let mut state = self.state.lock();
        let old = (
            mem::replace(&mut state.context, context.clone()),
            mem::take(&mut state.handle),
            mem::take(&mut state.sequence),
        );
        state.procedure = protocol::INIT;
        drop(state);

        let granted = self.negotiate(&context);
        let mut state = self.state.lock();
        state.procedure = protocol::DATA;
        let verifier = mem::take(&mut state.verifier);
        let checked = granted.and_then(|granted| {
            context.verify(&state.window.to_be_bytes(), &verifier).map_err(Failure::Gss)?;
            Ok(granted)
        });
        if checked.is_err() {
            // The next call is refused in its turn, which brings another attempt.
            (state.context, state.handle, state.sequence) = old;
        }
        checked
    }

    unsafe fn negotiate(&self, context: &Context) -> Result<Granted, Failure> {
        let mut received = Buffer::default();
        loop {
            let step = context.initiate(&self.target, self.request, &received);
            if step.status.is_error() {
                return Err(Failure::Gss(step.status));
            }
            received = match step.token.is_empty() {
                true => Buffer::default(),
                false => self.exchange(&step.token)?,
            };
            if !step.status.continues() {
                let (flags, lifetime) = (step.flags, step.lifetime);
                return Ok(Granted { flags, lifetime, context: context.raw() });
            }
            if received.is_empty() {
                return Err(Failure::Refused(Status::FAILED));
            }
        }
    }
}

/// How one call was protected, and so how its reply is.
pub struct Sent {
    context: Arc<Context>,
    service: Service,
    qop: u32,
    sequence: u32,
}

impl Sent {
    /// A handle that can only check and decode the reply, while `self` lives.
    pub fn auth(&self) -> Auth {
        unsafe extern "C-unwind" fn validate(auth: *mut Auth, verifier: *mut OpaqueAuth) -> Bool {
            let sent = &*(*auth).ah_private.cast::<Sent>();
            verify_reply(&sent.context, sent.sequence, body(&*verifier))
        }
        unsafe extern "C-unwind" fn unwrap(
            auth: *mut Auth,
            xdrs: *mut Xdr,
            routine: XdrProc,
            object: *mut c_void,
        ) -> Bool {
            let Sent { ref context, service, qop, sequence } = *(*auth).ah_private.cast();
            Protection { context, service, qop, sequence }.run(xdrs, routine, object).into()
        }
        static REPLY_OPS: AuthOps = AuthOps {
            ah_nextverf: None,
            ah_marshal: None,
            ah_validate: Some(validate),
            ah_refresh: None,
            ah_destroy: None,
            ah_wrap: None,
            ah_unwrap: Some(unwrap),
        };
        let ah_private = ptr::from_ref(self).cast_mut().cast();
        Auth { ah_ops: &REPLY_OPS, ah_private, ..Auth::default() }
    }

    pub fn is_context_lost(error: &RpcErr) -> bool {
        error.re_status == RPC_AUTHERROR
            && matches!(error.ru[0], RPCSEC_GSS_CREDPROBLEM | RPCSEC_GSS_CTXPROBLEM)
    }

    /// Gives the handle that made the call a new context, unless it has had one since.
    pub unsafe fn renew_context(&self, auth: *mut Auth) {
        if Arc::ptr_eq(&self.context, &of(auth).state.lock().context) {
            refresh(auth, ptr::null_mut());
        }
    }
}

fn verify_reply(context: &Context, sequence: u32, mic: &[u8]) -> Bool {
    logged("verify a reply", context.verify(&sequence.to_be_bytes(), mic)).is_some().into()
}

/// Appends the credential to the header in `xdrs`, then the signature of both.
unsafe extern "C-unwind" fn marshal(auth: *mut Auth, xdrs: *mut Xdr) -> Bool {
    let mut bytes = [0u8; MAX_AUTH_BYTES];
    let mut inner = memory::stream(bytes.as_mut_ptr(), bytes.len() as u32, XDR_ENCODE);
    let mut state = of(auth).state.lock();
    let creating = state.is_creating();
    if !creating {
        // At the limit the server refuses the call, and `refresh` starts over.
        state.sequence = protocol::MAX_SEQUENCE.min(state.sequence + 1);
    }
    let mut credential = GssCred {
        gc_v: protocol::VERSION,
        gc_proc: state.procedure,
        gc_seq: state.sequence,
        gc_svc: state.service as c_int,
        gc_ctx: api::lend(&state.handle),
    };
    let encoded = protocol::credential(&mut inner, &mut credential);
    drop(state);

    let body = &bytes[..bytes.len() - inner.x_handy as usize];
    if !(encoded && xdr::put_u32(xdrs, RPCSEC_GSS as u32) && protocol::put(xdrs, body)) {
        return FALSE;
    }
    if creating {
        return rpc_msg::opaque_auth(xdrs, &mut { NO_AUTH }).into();
    }
    let mic = written(xdrs).and_then(|header| {
        logged("sign a call", of(auth).with_protection(|with| with.context.sign(with.qop, header)))
    });
    mic.is_some_and(|mic| xdr::put_u32(xdrs, RPCSEC_GSS as u32) && protocol::put(xdrs, &mic)).into()
}

/// Everything that has been encoded so far. It is valid until the stream is next used.
unsafe fn written<'a>(xdrs: *mut Xdr) -> Option<&'a [u8]> {
    let ops = *(*xdrs).x_ops;
    let len = ops.x_getpostn?(xdrs);
    if ops.x_setpostn?(xdrs, 0) == FALSE {
        return None;
    }
    let start = ops.x_inline?(xdrs, len);
    (!start.is_null()).then(|| std::slice::from_raw_parts(start.cast(), len as usize))
}

unsafe extern "C-unwind" fn validate(auth: *mut Auth, verifier: *mut OpaqueAuth) -> Bool {
    let mic = body(&*verifier);
    let mut state = of(auth).state.lock();
    if state.is_creating() {
        state.verifier = mic.into();
        return TRUE;
    }
    verify_reply(&state.context, state.sequence, mic)
}

unsafe extern "C-unwind" fn protect(
    auth: *mut Auth,
    xdrs: *mut Xdr,
    routine: XdrProc,
    object: *mut c_void,
) -> Bool {
    of(auth).with_protection(|protection| protection.run(xdrs, routine, object)).into()
}

/// Makes a new context if `reply` says that the server no longer has ours (section 5.3.3.3).
unsafe extern "C-unwind" fn refresh(auth: *mut Auth, reply: *mut c_void) -> Bool {
    let mut error = RpcErr { re_status: RPC_AUTHERROR, ru: [RPCSEC_GSS_CTXPROBLEM, 0] };
    if !reply.is_null() {
        rpc_msg::reply_error(reply.cast(), &mut error);
    }
    let lost = Sent::is_context_lost(&error);
    let in_use = of(auth).state.lock().procedure == protocol::DATA;
    (lost && in_use && guard(|| false, || of(auth).establish().is_ok())).into()
}

/// Tells the server to forget the context (section 5.4), unless it is a parent process's.
unsafe extern "C-unwind" fn destroy(auth: *mut Auth) {
    let forget = || {
        let security = of(auth);
        let mut state = security.state.lock();
        state.procedure = protocol::DESTROY;
        let known = !state.handle.is_empty();
        drop(state);
        if known && security.owner.is_current() {
            let nothing = (Some(protocol::void as _), ptr::null_mut());
            // The server drops idle contexts by itself when it runs short.
            let _ = security.call(nothing, nothing);
        }
        drop(Box::from_raw(Box::from_raw(auth).ah_private.cast::<Security>()));
    };
    guard(|| (), forget);
}

//! The system's GSS-API (RFC 2744), with owners for its objects.

use crate::abi::{GssBuffer, GssOid};
use crate::auth::bytes;
use crate::sys::sync::Mutex;
use libc::{c_int, c_void, uid_t};
use std::ops::Deref;
use std::ptr::{null, null_mut};
use std::{fmt, mem};

/// A name, a credential or a context.
pub type Handle = *mut c_void;

const CONTINUE_NEEDED: u32 = 1;
const FAILURE: u32 = 13 << 16;
const UNAVAILABLE: u32 = 16 << 16;
pub const MUTUAL_FLAG: u32 = 2;
const ACCEPT: c_int = 2;

/// The object identifiers of RFC 1964 and RFC 2743.
pub static KERBEROS: Oid = Oid::new(b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x02");
static HOSTBASED_SERVICE: Oid = Oid::new(b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x01\x04");
static USER_NAME: Oid = Oid::new(b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x01\x01");

crate::sys::library::library! {
    GSSAPI = c"libgssapi_krb5.so.2", global: false, missing: UNAVAILABLE;

    fn gss_release_buffer(minor: &mut u32, buffer: &mut GssBuffer) -> u32;
    fn gss_release_name(minor: &mut u32, name: &mut Handle) -> u32;
    fn gss_release_cred(minor: &mut u32, credential: &mut Handle) -> u32;
    fn gss_delete_sec_context(minor: &mut u32, context: &mut Handle, token: *mut GssBuffer) -> u32;
    fn gss_display_status(minor: &mut u32, code: u32, kind: c_int, mechanism: *const GssOid,
        more: &mut u32, text: &mut GssBuffer) -> u32;
    fn gss_import_name(minor: &mut u32, text: &GssBuffer, kind: *const GssOid,
        name: &mut Handle) -> u32;
    fn gss_duplicate_name(minor: &mut u32, name: Handle, copy: &mut Handle) -> u32;
    fn gss_canonicalize_name(minor: &mut u32, name: Handle, mechanism: *const GssOid,
        canonical: &mut Handle) -> u32;
    fn gss_display_name(minor: &mut u32, name: Handle, text: &mut GssBuffer,
        kind: *mut *const GssOid) -> u32;
    fn gss_export_name(minor: &mut u32, name: Handle, exported: &mut GssBuffer) -> u32;
    fn gss_pname_to_uid(minor: &mut u32, name: Handle, mechanism: *const GssOid,
        uid: &mut uid_t) -> u32;
    fn gss_acquire_cred(minor: &mut u32, name: Handle, lifetime: u32, mechanisms: *const c_void,
        usage: c_int, credential: &mut Handle, actual: *mut c_void, granted: *mut u32) -> u32;
    fn gss_init_sec_context(minor: &mut u32, credential: Handle, context: &mut Handle,
        target: Handle, mechanism: *const GssOid, flags: u32, lifetime: u32, bindings: *mut c_void,
        input: *const GssBuffer, actual: *mut *const GssOid, output: &mut GssBuffer,
        granted_flags: &mut u32, granted_lifetime: &mut u32) -> u32;
    fn gss_accept_sec_context(minor: &mut u32, context: &mut Handle, credential: Handle,
        input: &GssBuffer, bindings: *mut c_void, client: &mut Handle,
        mechanism: *mut *const GssOid, output: &mut GssBuffer, flags: &mut u32,
        lifetime: &mut u32, delegated: &mut Handle) -> u32;
    fn gss_get_mic(minor: &mut u32, context: Handle, qop: u32, message: &GssBuffer,
        mic: &mut GssBuffer) -> u32;
    fn gss_verify_mic(minor: &mut u32, context: Handle, message: &GssBuffer, mic: &GssBuffer,
        qop: *mut u32) -> u32;
    fn gss_wrap(minor: &mut u32, context: Handle, secret: c_int, qop: u32, plain: &GssBuffer,
        was_secret: &mut c_int, wrapped: &mut GssBuffer) -> u32;
    fn gss_unwrap(minor: &mut u32, context: Handle, wrapped: &GssBuffer, plain: &mut GssBuffer,
        was_secret: &mut c_int, qop: *mut u32) -> u32;
    fn gss_wrap_size_limit(minor: &mut u32, context: Handle, secret: c_int, qop: u32,
        wrapped: u32, plain: &mut u32) -> u32;
}

pub struct Oid(pub GssOid);

impl Oid {
    const fn new(bytes: &'static [u8]) -> Self {
        Self(GssOid { length: bytes.len() as u32, elements: bytes.as_ptr().cast_mut().cast() })
    }
}

// SAFETY: nothing writes to it.
unsafe impl Sync for Oid {}

#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    pub major: u32,
    pub minor: u32,
}

impl Status {
    pub const FAILED: Self = Self { major: FAILURE, minor: 0 };

    fn of(call: impl FnOnce(&mut u32) -> u32) -> Self {
        let mut minor = 0;
        Self { major: call(&mut minor), minor }
    }

    /// The low half of a major status only informs.
    pub fn is_error(self) -> bool {
        self.major >> 16 != 0
    }

    pub fn continues(self) -> bool {
        !self.is_error() && self.major & CONTINUE_NEEDED != 0
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Err(error) = GSSAPI.load() {
            return error.fmt(f);
        }
        let words = |code, kind| {
            let mut text = Buffer::default();
            // SAFETY: the outputs are valid to write.
            unsafe { gss_display_status(&mut 0, code, kind, null(), &mut 0, &mut text.0) };
            String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned()
        };
        match self.minor {
            0 => f.write_str(&words(self.major, 1)),
            minor => write!(f, "{} - {}", words(self.major, 1), words(minor, 2)),
        }
    }
}

/// Returns what `call` has filled in.
fn make<T: Default>(call: impl FnOnce(&mut u32, &mut T) -> u32) -> Result<T, Status> {
    let mut made = T::default();
    let status = Status::of(|minor| call(minor, &mut made));
    if status.is_error() { Err(status) } else { Ok(made) }
}

/// A buffer for the library to read.
pub fn lend(bytes: &[u8]) -> GssBuffer {
    GssBuffer { length: bytes.len(), value: bytes.as_ptr().cast_mut().cast() }
}

/// Bytes from the library, or from `malloc`, which is where it gets them.
#[derive(Default)]
#[repr(transparent)]
pub struct Buffer(pub(super) GssBuffer);

impl Buffer {
    pub fn into_raw(mut self) -> GssBuffer {
        mem::take(&mut self.0)
    }

    /// The buffer must be empty or own its bytes.
    pub unsafe fn from_raw(buffer: GssBuffer) -> Self {
        Self(buffer)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the buffer owns its bytes.
        unsafe { bytes(self.0.value.cast(), self.0.length) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the buffer owns its bytes.
        unsafe { gss_release_buffer(&mut 0, &mut self.0) };
    }
}

macro_rules! owner {
    ($name:ident, $release:expr) => {
        /// Null is no object.
        #[derive(Default)]
        pub struct $name(Handle);

        // SAFETY: the library's objects belong to no thread.
        unsafe impl Send for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                if !self.0.is_null() {
                    // SAFETY: the object is ours.
                    unsafe { $release(&mut 0, &mut self.0) };
                }
            }
        }
    };
}
owner!(Name, gss_release_name);
owner!(Credential, gss_release_cred);
owner!(RawContext, |minor, context| gss_delete_sec_context(minor, context, null_mut()));

impl Name {
    /// `kind` must be one of the library's constants.
    unsafe fn import(text: &[u8], kind: *const GssOid) -> Result<Self, Status> {
        make(|minor, name: &mut Self| gss_import_name(minor, &lend(text), kind, &mut name.0))
    }

    /// From `service` or `service@host`.
    pub fn service(text: &[u8]) -> Result<Self, Status> {
        // SAFETY: nothing writes to the constant.
        unsafe { Self::import(text, &HOSTBASED_SERVICE.0) }
    }

    /// From `name/instance@REALM`, as Kerberos understands it.
    pub fn kerberos_user(text: &[u8]) -> Result<Self, Status> {
        // SAFETY: nothing writes to the constant.
        let name = unsafe { Self::import(text, &USER_NAME.0) }?;
        // SAFETY: the name is valid.
        make(|minor, canonical: &mut Self| unsafe {
            gss_canonicalize_name(minor, name.0, &KERBEROS.0, &mut canonical.0)
        })
    }

    /// `name` must be a name or null.
    pub unsafe fn copy_of(name: Handle) -> Result<Self, Status> {
        make(|minor, copy: &mut Self| gss_duplicate_name(minor, name, &mut copy.0))
    }

    pub fn raw(&self) -> Handle {
        self.0
    }

    pub fn text(&self) -> Result<Buffer, Status> {
        // SAFETY: the name is valid.
        make(|minor, text: &mut Buffer| unsafe {
            gss_display_name(minor, self.0, &mut text.0, null_mut())
        })
    }

    /// The form that is compared byte by byte.
    pub fn export(&self) -> Result<Buffer, Status> {
        // SAFETY: the name is valid.
        make(|minor, bytes: &mut Buffer| unsafe { gss_export_name(minor, self.0, &mut bytes.0) })
    }

    pub fn local_user(&self) -> Result<uid_t, Status> {
        // SAFETY: the name is valid.
        make(|minor, uid| unsafe { gss_pname_to_uid(minor, self.0, null(), uid) })
    }
}

impl Credential {
    /// The keys of a service. A lifetime of zero is the mechanism's default.
    pub fn to_accept(name: &Name, lifetime: u32) -> Result<Self, Status> {
        // SAFETY: the name is valid, and the null outputs are optional.
        make(|minor, made: &mut Self| unsafe {
            let (mechanisms, granted) = (null_mut(), null_mut());
            gss_acquire_cred(
                minor,
                name.0,
                lifetime,
                null(),
                ACCEPT,
                &mut made.0,
                mechanisms,
                granted,
            )
        })
    }

    pub fn raw(&self) -> Handle {
        self.0
    }
}

/// What a client asks of a context. The pointers are the program's, and null means the default.
#[derive(Clone, Copy)]
pub struct ContextRequest {
    pub mechanism: *const GssOid,
    pub credential: Handle,
    pub flags: u32,
    pub lifetime: u32,
    pub bindings: *mut c_void,
}

/// The result of one step towards a context.
#[derive(Default)]
pub struct Step {
    pub status: Status,
    /// For the peer, unless empty.
    pub token: Buffer,
    pub flags: u32,
    pub lifetime: u32,
    /// These two are set for a server, by its last step.
    pub client: Name,
    pub delegated: Credential,
}

/// A security context. The library lets only one thread at a time use it.
#[derive(Default)]
pub struct Context(Mutex<RawContext>);

impl Context {
    /// Becomes the owner of `context`, which must be a context or null.
    pub unsafe fn from_raw(context: Handle) -> Self {
        Self(Mutex::new(RawContext(context)))
    }

    pub fn raw(&self) -> Handle {
        self.0.lock().0
    }

    /// Gives the context away, and is left with none.
    pub fn take(&self) -> Handle {
        mem::take(&mut self.0.lock().0)
    }

    /// The pointers in `request` must be valid.
    pub unsafe fn initiate(&self, target: &Name, request: ContextRequest, token: &[u8]) -> Step {
        let ContextRequest { mechanism, credential, flags, lifetime, bindings } = request;
        let mut step = Step::default();
        let input = lend(token);
        step.status = Status::of(|minor| {
            gss_init_sec_context(
                minor,
                credential,
                &mut self.0.lock().0,
                target.0,
                mechanism,
                flags,
                lifetime,
                bindings,
                if token.is_empty() { null() } else { &input },
                null_mut(),
                &mut step.token.0,
                &mut step.flags,
                &mut step.lifetime,
            )
        });
        step
    }

    pub fn accept(&self, credential: &Credential, token: &[u8]) -> Step {
        let mut step = Step::default();
        // SAFETY: the objects are valid, and the null arguments are optional.
        step.status = Status::of(|minor| unsafe {
            gss_accept_sec_context(
                minor,
                &mut self.0.lock().0,
                credential.0,
                &lend(token),
                null_mut(),
                &mut step.client.0,
                null_mut(),
                &mut step.token.0,
                &mut step.flags,
                &mut step.lifetime,
                &mut step.delegated.0,
            )
        });
        step
    }

    pub fn sign(&self, qop: u32, message: &[u8]) -> Result<Buffer, Status> {
        // SAFETY: the context is valid or null.
        make(|minor, mic: &mut Buffer| unsafe {
            gss_get_mic(minor, self.0.lock().0, qop, &lend(message), &mut mic.0)
        })
    }

    pub fn verify(&self, message: &[u8], mic: &[u8]) -> Result<(), Status> {
        // SAFETY: the context is valid or null.
        make(|minor, ()| unsafe {
            gss_verify_mic(minor, self.0.lock().0, &lend(message), &lend(mic), null_mut())
        })
    }

    pub fn encrypt(&self, qop: u32, plain: &[u8]) -> Result<Buffer, Status> {
        // SAFETY: the context is valid or null.
        let (secret, wrapped) = make(|minor, (secret, wrapped): &mut (c_int, Buffer)| unsafe {
            gss_wrap(minor, self.0.lock().0, 1, qop, &lend(plain), secret, &mut wrapped.0)
        })?;
        if secret == 0 { Err(Status::FAILED) } else { Ok(wrapped) }
    }

    pub fn decrypt(&self, wrapped: &[u8]) -> Result<Buffer, Status> {
        // SAFETY: the context is valid or null.
        let (secret, plain) = make(|minor, (secret, plain): &mut (c_int, Buffer)| unsafe {
            gss_unwrap(minor, self.0.lock().0, &lend(wrapped), &mut plain.0, secret, null_mut())
        })?;
        if secret == 0 { Err(Status::FAILED) } else { Ok(plain) }
    }

    /// The longest data that is at most `limit` bytes once it is protected.
    pub fn longest_data(&self, secret: bool, qop: u32, limit: u32) -> Result<u32, Status> {
        // SAFETY: the context is valid or null.
        make(|minor, longest| unsafe {
            gss_wrap_size_limit(minor, self.0.lock().0, secret.into(), qop, limit, longest)
        })
    }
}

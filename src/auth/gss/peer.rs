//! Who is at each end of a server's context, and whether the program admits the client.

use super::api::{self, Credential, Name, Status};
use super::protocol::{self, Service};
use crate::abi::*;
use crate::sys::shard::ReadMostly;
use crate::sys::sync::Mutex;
use libc::{c_int, c_void, gid_t};
use std::ffi::{CStr, CString};
use std::sync::{Arc, OnceLock};
use std::{mem, ptr};

/// The local user and group of a principal that has none.
const NOBODY: u32 = 65534;

/// A program number and a version.
pub type Program = (u32, u32);

struct Principal {
    program: Option<Program>,
    name: Name,
    lifetime: u32,
}

static PRINCIPALS: Mutex<Vec<Principal>> = Mutex::new(Vec::new());
static CALLBACKS: ReadMostly<Vec<GssCallback>> = ReadMostly::new(Vec::new());

/// Sets the name that `program` is served under. Programs with no name use the one set last.
pub fn set_principal(program: Option<Program>, name: Name, lifetime: u32) {
    let mut principals = PRINCIPALS.lock();
    principals.retain(|known| known.program != program);
    principals.push(Principal { program, name, lifetime });
}

/// The keys that `program` is served with, and their name. They are looked up for each context, so
/// a new keytab needs no restart.
pub(super) fn keys(program: Program) -> Result<(Credential, CString), Status> {
    let principals = PRINCIPALS.lock();
    let own = principals.iter().find(|known| known.program == Some(program));
    let (name, lifetime) = match own.or(principals.last()) {
        // SAFETY: the name is valid.
        Some(known) => (unsafe { Name::copy_of(known.name.raw()) }?, known.lifetime),
        None => (Name::service(b"nfs")?, 0),
    };
    drop(principals);
    Ok((Credential::to_accept(&name, lifetime)?, c_string(&name.text()?)))
}

fn c_string(text: &[u8]) -> CString {
    CString::new(text.strip_suffix(b"\0").unwrap_or(text)).unwrap_or_default()
}

pub fn set_callback(callback: GssCallback) {
    CALLBACKS.write(|all| all.push(callback));
}

/// Copies a name into a `rpc_gss_principal_t` from `malloc`. Null without memory.
pub fn principal(name: &[u8]) -> *mut GssPrincipal {
    // SAFETY: the block has room for the structure and the name that runs on from it.
    unsafe {
        let size = size_of::<GssPrincipal>() + name.len();
        let principal = libc::calloc(1, size).cast::<GssPrincipal>();
        if !principal.is_null() {
            (*principal).len = name.len() as c_int;
            ptr::copy(name.as_ptr(), (&raw mut (*principal).name).cast(), name.len());
        }
        principal
    }
}

/// What a program's callback said about a context.
#[derive(Clone, Copy)]
struct Verdict {
    admitted: bool,
    /// The only service that calls may use.
    locked: Option<Service>,
    cookie: *mut c_void,
}

/// A client that has proved its name.
pub struct Peer {
    name: Mutex<Name>,
    text: CString,
    /// What `raw` points to.
    _server: CString,
    /// For each service.
    raw: [GssRawCred; 3],
    local: OnceLock<(GssUcred, Vec<gid_t>)>,
    /// Goes to the first callback that is asked.
    delegated: Mutex<Credential>,
    verdicts: Mutex<Vec<(Program, Arc<OnceLock<Verdict>>)>>,
}

// SAFETY: the pointers lead to the peer's own constant data, or are the program's cookies.
unsafe impl Send for Peer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Peer {}

impl Peer {
    pub(super) fn new(name: Name, delegated: Credential, server: CString) -> Result<Self, Status> {
        let text = c_string(&name.text()?);
        // libtirpc's manual promises the exported form, but programs get the text.
        let client_principal = principal(text.as_bytes());
        if client_principal.is_null() {
            return Err(Status::FAILED);
        }
        let raw = Service::ALL.map(|service| GssRawCred {
            version: protocol::VERSION,
            mechanism: super::MECHANISM.as_ptr(),
            qop: super::QOP.as_ptr(),
            client_principal,
            svc_principal: server.as_ptr(),
            service: service as c_int,
        });
        let (name, delegated) = (Mutex::new(name), Mutex::new(delegated));
        let (local, verdicts) = Default::default();
        Ok(Self { name, text, _server: server, raw, local, delegated, verdicts })
    }

    pub(super) fn name(&self) -> api::Handle {
        self.name.lock().raw()
    }

    pub fn text(&self) -> &CStr {
        &self.text
    }

    pub fn raw_credential(&self, service: Service) -> *mut GssRawCred {
        ptr::from_ref(&self.raw[service.index()]).cast_mut()
    }

    /// The local user that the mechanism maps the name to, or else nobody.
    pub fn local_credential(&self) -> *mut GssUcred {
        let (credential, _) = self.local.get_or_init(|| {
            let uid = self.name.lock().local_user().ok();
            let known = uid.and_then(|uid| Some((uid, crate::sys::identity::groups_of(uid)?)));
            let (uid, (gid, mut groups)) = known.unwrap_or((NOBODY, (NOBODY, Vec::new())));
            let gidlen = groups.len().try_into().unwrap_or(i16::MAX);
            (GssUcred { uid, gid, gidlen, gidlist: groups.as_mut_ptr() }, groups)
        });
        ptr::from_ref(credential).cast_mut()
    }

    /// What the program's callback stored.
    pub fn cookie(&self, program: Program) -> *mut c_void {
        let verdicts = self.verdicts.lock();
        let found = verdicts.iter().find(|(known, _)| *known == program);
        found.and_then(|(_, verdict)| verdict.get()).map_or(ptr::null_mut(), |said| said.cookie)
    }

    /// Asks the callback of the valid `request`'s program, on the context's first call to it.
    pub(super) unsafe fn admit(
        &self,
        request: *mut SvcReq,
        program: Program,
        context: api::Handle,
        service: Service,
    ) -> Result<(), AuthStat> {
        let is_ours = |known: &&GssCallback| (known.program, known.version) == program;
        let callback = CALLBACKS.read(|all| all.iter().rfind(is_ours)?.callback);
        let Some(callback) = callback else { return Ok(()) };

        let mut verdicts = self.verdicts.lock();
        let known = verdicts.iter().position(|(known, _)| *known == program);
        let index = known.unwrap_or_else(|| {
            verdicts.push((program, Arc::default()));
            verdicts.len() - 1
        });
        let verdict = verdicts[index].1.clone();
        drop(verdicts);

        // Other calls of this context wait here, as none may run before the answer.
        let verdict = verdict.get_or_init(|| {
            let delegated = mem::take(&mut *self.delegated.lock());
            let mut lock = GssLock { locked: FALSE, raw_cred: self.raw_credential(service) };
            let mut cookie = ptr::null_mut();
            let admitted =
                callback(request, delegated.raw(), context, &mut lock, &mut cookie) != FALSE;
            if admitted {
                // It is the program's from now on.
                mem::forget(delegated);
            }
            Verdict { admitted, locked: (lock.locked != FALSE).then_some(service), cookie }
        });
        match *verdict {
            Verdict { admitted: false, .. } => Err(AUTH_REJECTEDCRED),
            Verdict { locked: Some(only), .. } if only != service => Err(AUTH_FAILED),
            _ => Ok(()),
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // SAFETY: the three credentials share one block from `principal`.
        unsafe { libc::free(self.raw[0].client_principal.cast()) };
    }
}

//! `CAP_IPC_LOCK`, which lifts the locked-memory limit.
//!
//! The kernel looks at a thread's effective set each time that it pins memory. A root server that calls
//! `seteuid` for each request has the capability only now and then, but it stays permitted. So it is
//! raised for the calls that need it, and the server's budget does not come and go.

use super::thread::with_fixed_credentials;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const IPC_LOCK: CapabilitySet = CapabilitySet::IPC_LOCK;
/// `PROC_USER_INIT_INO`
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

/// A filter or a security module has refused to raise it.
static IS_REFUSED: AtomicBool = AtomicBool::new(false);

/// The capability counts nowhere else. Without `/proc`, the last answer holds.
fn in_first_user_namespace() -> bool {
    static LAST: AtomicBool = AtomicBool::new(true);
    if let Ok(namespace) = rustix::fs::stat(c"/proc/self/ns/user") {
        LAST.store(namespace.st_ino == FIRST_USER_NAMESPACE, Relaxed);
    }
    LAST.load(Relaxed)
}

/// Whether this thread can pin any amount, if need be by [`with_ipc_lock`].
pub fn has_ipc_lock() -> bool {
    capabilities(None).is_ok_and(|sets| {
        let usable = if IS_REFUSED.load(Relaxed) { sets.effective } else { sets.permitted };
        usable.contains(IPC_LOCK) && in_first_user_namespace()
    })
}

/// Runs `action` with the capability, unless this thread has it already or cannot raise it. No signal
/// handler runs meanwhile.
pub fn with_ipc_lock<T>(action: impl FnOnce() -> T) -> Option<T> {
    has_ipc_lock().then_some(())?;
    with_fixed_credentials(|| {
        let before = capabilities(None).ok().filter(|sets| !sets.effective.contains(IPC_LOCK))?;
        let mut raised = before;
        raised.effective |= IPC_LOCK;
        set_capabilities(None, raised).inspect_err(|_| IS_REFUSED.store(true, Relaxed)).ok()?;
        let result = action();
        // What could be raised can be lowered.
        let _ = set_capabilities(None, before);
        Some(result)
    })
}

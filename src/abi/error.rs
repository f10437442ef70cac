//! A client's errors, and `rpc_createerr`.

use super::{ClntStat, CreateErr, RpcErr};
use std::cell::{Cell, UnsafeCell};
use std::io;

/// An `rpc_err`, with the cause in words where its codes cannot name it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RpcError {
    pub status: ClntStat,
    /// The errno, the `AuthStat`, or the lowest and highest version.
    pub detail: [libc::c_int; 2],
    pub cause: Option<Box<str>>,
}

impl RpcError {
    pub fn new(status: ClntStat) -> Self {
        Self::with(status, 0)
    }

    /// An error with its errno or `AuthStat`.
    pub fn with(status: ClntStat, detail: libc::c_int) -> Self {
        Self { status, detail: [detail, 0], cause: None }
    }

    /// Keeps the errno of a system error, and the words of any other.
    pub fn io(status: ClntStat, error: &io::Error) -> Self {
        match error.raw_os_error() {
            Some(errno) => Self::with(status, errno),
            None => Self::with(status, libc::EPROTO).because(error),
        }
    }

    pub fn because(mut self, cause: impl ToString) -> Self {
        self.cause = Some(cause.to_string().into());
        self
    }

    pub fn to_c(&self) -> RpcErr {
        RpcErr { re_status: self.status, ru: self.detail }
    }
}

impl From<RpcErr> for RpcError {
    fn from(error: RpcErr) -> Self {
        Self { status: error.re_status, detail: error.ru, cause: None }
    }
}

thread_local! {
    static CREATE_ERROR: UnsafeCell<CreateErr> = UnsafeCell::default();
    static CREATE_CAUSE: Cell<Option<(ClntStat, Box<str>)>> = const { Cell::new(None) };
}

/// This thread's `rpc_createerr`, which programs both read and write.
pub fn create_error() -> *mut CreateErr {
    CREATE_ERROR.with(UnsafeCell::get)
}

/// Sets `cf_stat` to `status` and `cf_error` to `error`.
pub fn set_create_error(status: ClntStat, error: RpcError) {
    let value = CreateErr { cf_stat: status, cf_error: error.to_c() };
    // SAFETY: the cell is this thread's own, and no reference to it is ever made.
    unsafe { create_error().write(value) };
    // Programs unregister from `atexit`, after thread-local destructors have run.
    let _ = CREATE_CAUSE.try_with(|slot| slot.set(error.cause.map(|cause| (status, cause))));
}

/// The cause that goes with `rpc_createerr`, unless its status has been changed since.
pub fn create_cause() -> Option<Box<str>> {
    let stored = CREATE_CAUSE.try_with(|slot| {
        let stored = slot.take();
        slot.set(stored.clone());
        stored
    });
    let (status, cause) = stored.ok()??;
    // SAFETY: as in `set_create_error`.
    (status == unsafe { (*create_error()).cf_stat }).then_some(cause)
}

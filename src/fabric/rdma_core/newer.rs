//! Functions that an older libibverbs lacks. Each returns `None` if it is missing.

use super::ibverbs::{IBVERBS, ibv_device, ibv_mr, ibv_pd, ibv_qp};
use libc::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Of `enum ibv_fork_status`.
pub const IBV_FORK_DISABLED: c_int = 0;
/// A driver that cannot order its accesses so ignores it.
pub const IBV_ACCESS_RELAXED_ORDERING: c_uint = 1 << 20;

/// `struct ibv_ece`
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Ece {
    pub vendor_id: u32,
    pub options: u32,
    pub comp_mask: u32,
}

/// `name` ends with a zero. `known` is null until it has been looked for, and dangling if it is missing.
fn find(name: &str, known: &AtomicPtr<c_void>) -> Option<*mut c_void> {
    let missing = std::ptr::dangling_mut();
    if known.load(Relaxed).is_null() {
        IBVERBS.load().ok()?;
        // SAFETY: the name is a C string.
        let found = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast()) };
        known.store(if found.is_null() { missing } else { found }, Relaxed);
    }
    Some(known.load(Relaxed)).filter(|&address| address != missing)
}

macro_rules! optional {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {$(
        /// # Safety
        /// As for libibverbs' own.
        pub unsafe fn $name($($argument: $type),*) -> Option<$result> {
            static KNOWN: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            let address = find(concat!(stringify!($name), "\0"), &KNOWN)?;
            Some(std::mem::transmute::<*mut c_void, Function>(address)($($argument),*))
        }
    )+};
}

optional! {
    fn ibv_get_device_index(device: *mut ibv_device) -> c_int;
    fn ibv_is_fork_initialized() -> c_int;
    fn ibv_query_ece(qp: *mut ibv_qp, ece: *mut Ece) -> c_int;
    fn ibv_set_ece(qp: *mut ibv_qp, ece: *mut Ece) -> c_int;
    fn ibv_reg_mr_iova2(pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64,
        access: c_uint) -> *mut ibv_mr;
}

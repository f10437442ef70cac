//! Memory for a program that is lent an item which did not arrive where it could be.

use super::{DIRECT_ALIGNMENT, allocate, lend};

/// From this size on, `malloc` would map an aligned block afresh each time. Below it, a program that
/// keeps many blocks of the pool would run out of mappings.
const POOLED: usize = 64 << 10;

/// `len` bytes that are aligned for `O_DIRECT`, until they are [released](super::release).
pub fn lend_aligned(len: usize) -> Option<*mut u8> {
    if len >= POOLED
        && let Ok(span) = allocate(len)
    {
        return Some(lend(span));
    }
    let mut start = std::ptr::null_mut();
    // SAFETY: `start` is valid to write, and the alignment is a power of two.
    let error = unsafe { libc::posix_memalign(&mut start, DIRECT_ALIGNMENT, len) };
    (error == 0).then_some(start.cast())
}

//! Registered memory.

/// Frees `bytes`, whether the pool lent them to the program or `malloc` did.
pub unsafe fn release(bytes: *mut u8) {
    libc::free(bytes.cast());
}

//! Copying the bytes of messages, which lie at any alignment and often in another core's cache.

use libc::c_void;

/// Below this, `memcpy` is as good.
#[cfg(target_arch = "x86_64")]
const WORTHWHILE: usize = 2 << 10;

/// Like `memcpy`, which for long copies uses `rep movsb`. That does not fetch ahead from another
/// core's cache, and on AMD Zen 3 it is very slow between buffers that are 16 bytes out of step.
///
/// Both ranges must be valid. If they overlap, or somebody else writes either meanwhile, the bytes
/// written are unspecified and nothing worse happens: the compiler does not see the accesses, so
/// it can neither assume that they do not race nor read the source again in place of the copy.
#[inline]
pub unsafe fn copy_payload(to: *mut u8, from: *const u8, len: usize) {
    if cfg!(miri) {
        return to.copy_from(from, len);
    }
    #[cfg(target_arch = "x86_64")]
    if len >= WORTHWHILE && is_x86_feature_detected!("avx2") {
        return copy_with_avx2(to, from, len);
    }
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        libc::memmove;
    (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len);
}

/// The size of [`copy_tiny`]. It holds a call or a reply with little or nothing in it.
pub const TINY: usize = 80;

/// The same for so many bytes.
#[inline(always)]
pub unsafe fn copy_tiny(to: *mut u8, from: *const u8) {
    #[cfg(any(not(target_arch = "x86_64"), miri))]
    copy_payload(to, from, TINY);
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    std::arch::asm!(
        ".irp at, 0, 16, 32, 48, 64",
        r"movups {bytes}, [{from} + \at]",
        r"movups [{to} + \at], {bytes}",
        ".endr",
        from = in(reg) from,
        to = in(reg) to,
        bytes = out(xmm_reg) _,
        options(nostack, preserves_flags),
    );
}

/// The lengths that [`copy_short`] takes. Most calls and replies have one.
pub const SHORT: std::ops::RangeInclusive<usize> = 16..=240;

/// The same with no call, for a length in [`SHORT`].
#[inline(always)]
pub unsafe fn copy_short(to: *mut u8, from: *const u8, len: usize) {
    #[cfg(any(not(target_arch = "x86_64"), miri))]
    copy_payload(to, from, len);
    // From the end, so that a line which a peer polls at the start is written last.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    std::arch::asm!(
        "2:",
        "movups {bytes}, [{from} + {left} - 16]",
        "movups [{to} + {left} - 16], {bytes}",
        "sub {left}, 16",
        "cmp {left}, 16",
        "ja 2b",
        "movups {bytes}, [{from}]",
        "movups [{to}], {bytes}",
        from = in(reg) from,
        to = in(reg) to,
        left = inout(reg) len => _,
        bytes = out(xmm_reg) _,
        options(nostack),
    );
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_with_avx2(to: *mut u8, from: *const u8, len: usize) {
    const LINE: usize = 64;
    const AHEAD: usize = WORTHWHILE / 2;
    const BLOCK: usize = 4 * LINE;
    // Copies the line at each of `offsets` from `at`, after the instructions `first`.
    macro_rules! copy_lines {
        ($offsets:literal, $at:expr $(, $first:literal)*) => {
            std::arch::asm!(
                concat!(".irp line, ", $offsets),
                $($first,)*
                r"vmovdqu {low}, [{from} + \line]",
                r"vmovdqu {high}, [{from} + \line + 32]",
                r"vmovdqu [{to} + \line], {low}",
                r"vmovdqu [{to} + \line + 32], {high}",
                ".endr /* {ahead} */",
                from = in(reg) from.add($at),
                to = in(reg) to.add($at),
                ahead = const AHEAD,
                low = out(ymm_reg) _,
                high = out(ymm_reg) _,
                options(nostack, preserves_flags),
            )
        };
    }
    for line in 0..AHEAD / LINE {
        prepare_to_read(from.wrapping_add(line * LINE));
        prepare_to_write(to.wrapping_add(line * LINE));
    }
    // The first line and the last block overlap their neighbours, so that the rest are stored whole.
    copy_lines!("0", 0);
    let mut at = to.addr().wrapping_neg() % LINE;
    while at < len - AHEAD {
        copy_lines!(
            "0, 64, 128, 192",
            at,
            r"prefetcht0 [{from} + \line + {ahead}]",
            r"prefetchw [{to} + \line + {ahead}]"
        );
        at += BLOCK;
    }
    while at < len - BLOCK {
        copy_lines!("0, 64, 128, 192", at);
        at += BLOCK;
    }
    copy_lines!("0, 64, 128, 192", len - BLOCK);
    // The compiler does not know to do this after assembly, and SSE code would run slowly.
    std::arch::x86_64::_mm256_zeroupper();
}

/// Asks for the cache line at `address` to be fetched. Any address will do.
#[inline(always)]
pub fn prepare_to_read<T>(address: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch does not fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// Asks for the cache line at `address` to be taken from other cores. Any address will do.
#[inline(always)]
pub fn prepare_to_write<T>(address: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch does not fault, and x86-64 processors without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nostack, preserves_flags, readonly));
    }
    let _ = address;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_copies_exactly_its_range_at_any_alignment() {
        let mut random = fastrand::Rng::with_seed(1);
        let from: Vec<u8> = (0..9000).map(|_| random.u8(1..)).collect();
        for _ in 0..2000 {
            let (source, target, len) =
                (random.usize(..100), random.usize(..100), random.usize(..8800));
            let (mut to, mut expected) = (vec![0; 9000], vec![0; 9000]);
            expected[target..][..len].copy_from_slice(&from[source..][..len]);
            // SAFETY: both ranges are inside their vectors.
            unsafe { copy_payload(to.as_mut_ptr().add(target), from.as_ptr().add(source), len) };
            assert!(to == expected);
        }
    }

    #[test]
    fn a_short_copy_is_exact_at_each_length() {
        let from: Vec<u8> = (1..=255).collect();
        for len in SHORT {
            let (mut to, mut expected) = ([0; 256], [0; 256]);
            expected[5..][..len].copy_from_slice(&from[3..][..len]);
            // SAFETY: both ranges are inside their arrays.
            unsafe { copy_short(to.as_mut_ptr().add(5), from.as_ptr().add(3), len) };
            assert!(to == expected, "{len} bytes");
        }
    }
}

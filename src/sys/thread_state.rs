//! Thread-local values for the path of a call.
//!
//! On x86-64, `thread_local!` in a shared library calls `__tls_get_addr`. A TLS descriptor takes a third
//! of the instructions, and unlike the initial-exec model it cannot make a `dlopen` fail. All these values
//! share one, so a function uses it once. Other architectures have descriptors by default.

/// Defines a static that dereferences to the calling thread's value. That starts as all zeros, is never
/// dropped, and must not be `Sync`.
macro_rules! thread_state {
    ($($(#[$meta:meta])* $visibility:vis static $name:ident: $type:ty;)+) => {$(
        $(#[$meta])*
        #[allow(clippy::upper_case_acronyms, non_camel_case_types)]
        $visibility struct $name;

        impl std::ops::Deref for $name {
            type Target = $type;

            #[inline(always)]
            fn deref(&self) -> &$type {
                thread_local! {
                    // SAFETY: the compiler refuses a constant that is not a valid value.
                    static VALUE: $type = const { unsafe { std::mem::zeroed() } };
                }
                #[cfg(any(not(target_arch = "x86_64"), miri))]
                let address = VALUE.with(std::ptr::from_ref);
                #[cfg(all(target_arch = "x86_64", not(miri)))]
                let address = $crate::sys::thread_state::address!($name);
                // SAFETY: it lives as long as the thread, which a reference to it cannot leave.
                unsafe { &*address }
            }
        }

        #[cfg(all(target_arch = "x86_64", not(miri)))]
        std::arch::global_asm!(
            ".pushsection .tbss,\"awT\",@nobits",
            ".balign {align}",
            concat!(".globl rdmarpc_", stringify!($name)),
            concat!(".hidden rdmarpc_", stringify!($name)),
            concat!("rdmarpc_", stringify!($name), ": .zero {size}"),
            ".popsection",
            align = const align_of::<$type>(),
            size = const size_of::<$type>(),
        );
    )+};
}
pub(crate) use thread_state;

/// Where this thread's values begin.
#[cfg(all(target_arch = "x86_64", not(miri)))]
#[inline(always)]
pub fn module_base() -> *const () {
    let base;
    // SAFETY: this is the ABI's sequence. In a library that was loaded late, glibc before 2.40 may
    // change the vector registers.
    unsafe {
        std::arch::asm!(
            "leaq _TLS_MODULE_BASE_@tlsdesc(%rip), %rax",
            "call *_TLS_MODULE_BASE_@tlscall(%rax)",
            "addq %fs:0, %rax",
            out("rax") base,
            out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,
            out("xmm4") _, out("xmm5") _, out("xmm6") _, out("xmm7") _,
            out("xmm8") _, out("xmm9") _, out("xmm10") _, out("xmm11") _,
            out("xmm12") _, out("xmm13") _, out("xmm14") _, out("xmm15") _,
            options(att_syntax, pure, nomem),
        );
    }
    base
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
macro_rules! address {
    ($name:ident) => {{
        let (base, address): (_, *const ());
        base = $crate::sys::thread_state::module_base();
        // SAFETY: it only adds the offset that the linker has given the value.
        unsafe {
            std::arch::asm!(
                concat!("leaq rdmarpc_", stringify!($name), "@dtpoff({base}), {address}"),
                base = in(reg) base.expose_provenance(),
                address = lateout(reg) address,
                options(att_syntax, pure, nomem, nostack, preserves_flags),
            );
        }
        address.cast()
    }};
}
#[cfg(all(target_arch = "x86_64", not(miri)))]
pub(crate) use address;

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    thread_state! {
        static TEST_COUNT: Cell<u64>;
    }

    #[test]
    fn each_thread_has_its_own_and_starts_at_zero() {
        TEST_COUNT.set(7);
        assert_eq!(std::thread::spawn(|| TEST_COUNT.replace(9)).join().unwrap(), 0);
        assert_eq!(TEST_COUNT.get(), 7);
    }
}

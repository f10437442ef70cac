//! The macros that define exports, each with its symbol version.

/// Gives the symbols defined in this module a version. A version script alone cannot: rustc passes
/// one of its own, which leaves them unversioned.
macro_rules! symbol_version {
    ($version:literal: $($name:ident),+) => {
        $(
            #[cfg(not(test))]
            std::arch::global_asm!(concat!(
                ".symver ", stringify!($name), ", ", stringify!($name), "@@", $version
            ));
        )+
    };
}

/// Defines exported functions or data of one symbol version.
///
/// - `fn name(..) -> T, or FAILURE, { .. }` runs its body under [`crate::sys::guard`], and returns
///   `FAILURE` if it panics. A function with no result has no `or`.
/// - `unguarded fn` is for XDR routines, which are too short to bear a guard. They do not panic,
///   and hold nothing that a cancelled thread would have to release. Event loops bring a guard of
///   their own, and a transport's operations bring one for `svc_sendreply`.
/// - `static name: T = value;` is data. C reads and writes it, so reach it with `&raw mut`.
macro_rules! export {
    ($version:literal: $(
        $(#[$meta:meta])*
        fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty, or $failure:expr,)? $body:block
    )+) => {
        $(
            $(#[$meta])*
            #[unsafe(no_mangle)]
            pub unsafe extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? {
                crate::sys::guard(|| { $($failure)? }, || $body)
            }
            symbol_version!($version: $name);
        )+
    };
    ($version:literal: $(
        $(#[$meta:meta])*
        unguarded fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block
    )+) => {
        $(
            $(#[$meta])*
            #[unsafe(no_mangle)]
            pub unsafe extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? $body
            symbol_version!($version: $name);
        )+
    };
    ($version:literal: $($(#[$meta:meta])* static $name:ident: $type:ty = $value:expr;)+) => {
        $(
            $(#[$meta])*
            #[unsafe(no_mangle)]
            #[allow(non_upper_case_globals)]
            pub static mut $name: $type = $value;
            symbol_version!($version: $name);
        )+
    };
}

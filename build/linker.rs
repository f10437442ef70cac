//! The choice of linker, which the library and the command must each make for themselves.

use std::env;
use std::path::Path;
use std::process::Command;

/// GNU ld refuses our version script beside rustc's own, and versioned names in the command, so
/// link with lld: the one that rustup ships, or else the system's.
pub fn choose() {
    let rustc = env::var_os("RUSTC").expect("cargo sets RUSTC");
    let printed = Command::new(rustc).arg("--print=target-libdir").output().expect("rustc runs");
    let libraries = String::from_utf8_lossy(&printed.stdout);
    let bundled = Path::new(libraries.trim_end()).with_file_name("bin/gcc-ld");
    if bundled.join("ld.lld").exists() {
        println!("cargo::rustc-link-arg=-B{}", bundled.display());
    } else if Command::new("ld.lld").arg("--version").output().is_err() {
        println!("cargo::error=symbol versions need the linker lld: install the package lld");
    }
    println!("cargo::rustc-link-arg=-fuse-ld=lld");
}

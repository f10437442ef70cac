//! Checks our C layouts against libtirpc's headers, builds the few lines of C, generates our
//! header, and sets how the shared library is linked.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

#[path = "build/header.rs"]
mod header;
#[allow(dead_code)]
#[path = "src/abi/layout.rs"]
mod layout;
#[path = "build/linker.rs"]
mod linker;

/// A libtirpc that was configured without GSS-API does not install these.
const GSS_HEADERS: [&str; 2] = ["rpc/auth_gss.h", "rpc/rpcsec_gss.h"];

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    compile_c(&out);
    header::generate(&out);
    linker::choose();
    link();
}

/// One `_Static_assert` for the size of each structure and for the place of each field.
fn layout_assertions(has_gss: bool) -> String {
    let mut c = String::from("#include <stddef.h>\n");
    for header in layout::HEADERS.iter().chain(GSS_HEADERS.iter().filter(|_| has_gss)) {
        writeln!(c, "#include <{header}>").unwrap();
    }
    // The header turns this name into a call, which hides the structure of the same name.
    c.push_str("#undef rpc_createerr\n");
    for (name, size, fields) in
        [layout::LAYOUTS, layout::security::LAYOUTS, layout::rdma::LAYOUTS].concat()
    {
        if !has_gss && name.contains("gss") {
            continue;
        }
        writeln!(c, "_Static_assert(sizeof({name}) == {size}, \"{name}\");").unwrap();
        for (field, offset) in fields {
            let field = field.trim_start_matches("r#");
            let claim = format!("offsetof({name}, {field}) == {offset}");
            writeln!(c, "_Static_assert({claim}, \"{name}: {field}\");").unwrap();
        }
    }
    for (name, value) in layout::rdma::CONSTANTS {
        writeln!(c, "_Static_assert({name} == {value}, \"{name}\");").unwrap();
    }
    c
}

fn compile_c(out: &Path) {
    let tirpc = pkg_config::Config::new()
        .cargo_metadata(false)
        .env_metadata(true)
        .probe("libtirpc")
        .expect("libtirpc's headers define the ABI: install libtirpc-dev");
    let has_gss = tirpc.include_paths.iter().any(|path| path.join(GSS_HEADERS[0]).exists());
    if !has_gss {
        println!(
            "cargo::warning=libtirpc has no RPCSEC_GSS headers, so those layouts are not checked"
        );
    }
    let version: Vec<u32> = tirpc.version.split('.').map_while(|part| part.parse().ok()).collect();
    println!("cargo::rustc-check-cfg=cfg(tirpc_after_1_3_4)");
    if version > vec![1, 3, 4] {
        println!("cargo::rustc-cfg=tirpc_after_1_3_4");
    }
    let assertions = out.join("layout.c");
    fs::write(&assertions, layout_assertions(has_gss)).expect("OUT_DIR is writable");
    println!("cargo::rerun-if-changed=src/abi/layout.rs");
    println!("cargo::rerun-if-changed=src/abi/layout_rdma.rs");
    println!("cargo::rerun-if-changed=src/abi/layout_security.rs");
    println!("cargo::rerun-if-changed=src/sys/cancel.c");
    println!("cargo::rerun-if-changed=src/sys/destructors.c");
    println!("cargo::rerun-if-changed=src/sys/sanitizer.c");
    println!("cargo::rerun-if-changed=src/sys/unwind.c");
    println!("cargo::rerun-if-changed=src/capi/variadic.c");
    cc::Build::new()
        .includes(tirpc.include_paths)
        .file(assertions)
        .file("src/sys/cancel.c")
        .file("src/sys/destructors.c")
        .file("src/sys/sanitizer.c")
        .file("src/sys/unwind.c")
        .flag("-fasynchronous-unwind-tables")
        .flag("-fno-lto")
        .file("src/capi/variadic.c")
        .warnings_into_errors(true)
        .compile("rdmarpc_c");
}

fn link() {
    let root = env::var("CARGO_MANIFEST_DIR").expect("cargo sets CARGO_MANIFEST_DIR");
    println!("cargo::rerun-if-changed=build/versions.map");
    for argument in [
        &format!("--version-script={root}/build/versions.map"),
        "-soname,librdmarpc.so.0",
        "--wrap=__cxa_thread_atexit_impl,--undefined=__wrap___cxa_thread_atexit_impl",
        // glibc exports old versions of many of our names; our own calls must not land there.
        "-Bsymbolic-functions",
        // Worker threads and fork handlers outlive a dlclose.
        "-z,nodelete",
    ] {
        println!("cargo::rustc-cdylib-link-arg=-Wl,{argument}");
    }
}

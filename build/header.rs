//! Generates `rdmarpc.h` from the extensions' signatures and doc comments. `make header` copies it
//! to `include/`.

use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};
use std::path::Path;

const SOURCE: &str = "src/capi/ext";

const BANNER: &str = "\
/* What librdmarpc adds to TI-RPC. Programs that use only <rpc/rpc.h> do not need this file.
 * Generated from src/capi/ext by `make header`. */";

/// Our names for the types that the included headers declare.
const C_NAMES: &[(&str, &str)] = &[
    ("Bool", "bool_t"),
    ("Client", "CLIENT"),
    ("ClntStat", "enum clnt_stat"),
    ("SvcReq", "struct svc_req"),
    ("SvcXprt", "SVCXPRT"),
    ("Xdr", "XDR"),
    ("XdrProc", "xdrproc_t"),
    ("iovec", "struct iovec"),
    ("timespec", "struct timespec"),
    ("timeval", "struct timeval"),
];

pub fn generate(out: &Path) {
    let mut config = Config {
        language: Language::C,
        style: Style::Both,
        cpp_compat: true,
        usize_is_size_t: true,
        documentation_style: DocumentationStyle::Doxy,
        header: Some(BANNER.into()),
        include_guard: Some("RDMARPC_H".into()),
        no_includes: true,
        // Strict C99 has no such type.
        after_includes: Some("\nstruct timespec;".into()),
        sys_includes: [
            "rpc/rpc.h",
            "rpc/rpc_com.h",
            "stddef.h",
            "stdint.h",
            "sys/types.h",
            "sys/uio.h",
        ]
        .map(String::from)
        .into(),
        ..Config::default()
    };
    config.export.rename = C_NAMES.iter().map(|&(rust, c)| (rust.into(), c.into())).collect();
    println!("cargo::rerun-if-changed={SOURCE}");
    let builder = Builder::new().with_config(config).with_src(Path::new(SOURCE).join("mod.rs"));
    // A syntax error is left for rustc, which explains it better.
    match builder.generate() {
        Ok(header) => _ = header.write_to_file(out.join("rdmarpc.h")),
        Err(error) => println!("cargo::warning=rdmarpc.h was not generated: {error}"),
    }
}

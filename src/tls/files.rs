//! Certificates and keys, as people save them.

use super::failure;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// A system's store of authorities is a few hundred KiB.
const LONGEST: u64 = 8 << 20;
/// The parser's own words would quote the text, which may be a key.
const DAMAGED: &str = "its PEM text is damaged: lines have been joined, changed or lost";
/// Where Debian, Fedora, SUSE and Alpine keep theirs.
const SYSTEM_STORES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Changes when a file is written or replaced.
pub type Version = [i64; 4];

/// Fails if the file could not be read.
pub fn version(path: &Path) -> io::Result<Version> {
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    file.metadata().map(|it| [it.ino() as i64, it.size() as i64, it.ctime(), it.ctime_nsec()])
}

pub fn system_store() -> PathBuf {
    let usual = || {
        SYSTEM_STORES.into_iter().find(|path| Path::new(path).exists()).unwrap_or(SYSTEM_STORES[0])
    };
    crate::sys::environment("SSL_CERT_FILE")
        .filter(|it| !it.is_empty())
        .unwrap_or_else(|| usual().into())
        .into()
}

pub fn problem(path: &Path, cause: impl std::fmt::Display) -> io::Error {
    match is_pem_text(&path.to_string_lossy()) {
        true => failure("a setting holds PEM text, where it must name a file"),
        false => failure(format_args!("{}: {cause}", path.display())),
    }
}

/// Such a value may be a key, and must not be shown.
pub fn is_pem_text(setting: &str) -> bool {
    setting.contains("-----BEGIN")
}

fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, String>) -> io::Result<T> {
    if path.metadata().is_ok_and(|it| it.file_type().is_fifo()) {
        return Err(problem(path, "it is a pipe, which cannot be read again for each connection"));
    }
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(LONGEST + 1).read_to_end(&mut bytes));
    match read.map_err(|error| problem(path, error))? as u64 {
        ..=LONGEST => parse(&bytes).map_err(|cause| problem(path, cause)),
        _ => Err(problem(path, format_args!("it is longer than {} MiB", LONGEST >> 20))),
    }
}

/// Without a byte-order mark, and without the spaces that pasting leaves around lines.
fn tidy(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes)
        .replace('\u{feff}', "")
        .replace("----------", "-----\n-----");
    text.split(['\n', '\r']).flat_map(|line| [line.trim(), "\n"]).collect()
}

pub fn certificates_in(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let text = tidy(bytes);
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() && text.contains("BEGIN TRUSTED CERTIFICATE") => {
            Err("it has OpenSSL's trust settings: remove those with openssl x509 -clrtrust".into())
        }
        Ok(all) if all.is_empty() => {
            Err("it holds no certificate in PEM form, as plain text".into())
        }
        all => all.map_err(|_| DAMAGED.into()),
    }
}

pub fn key_in(bytes: &[u8]) -> Result<PrivateKeyDer<'static>, String> {
    let text = tidy(bytes);
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        _ if text.contains("ENCRYPTED") => {
            "the key has a passphrase: remove that with openssl pkey".into()
        }
        rustls::pki_types::pem::Error::NoItemsFound => {
            "it holds no private key in PEM form, as plain text".into()
        }
        _ => DAMAGED.into(),
    })
}

pub fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    read(path, certificates_in)
}

pub fn key(path: &Path) -> io::Result<PrivateKeyDer<'static>> {
    read(path, key_in)
}

//! The peer in words: its name, its certificate's subject, and why a handshake with it has failed.

use super::failure;
use crate::sys::socket::Borrowed;
use rustls::pki_types::ServerName;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::RawFd;
use x509_cert::der::Decode;

/// `name` is the content of a certificate's subject.
pub fn subject(name: &[u8]) -> io::Result<CString> {
    use x509_cert::der::{Encode, Tag, asn1::AnyRef};
    let whole = AnyRef::new(Tag::Sequence, name).and_then(|it| it.to_der());
    let name = whole.and_then(|whole| x509_cert::name::Name::from_der(&whole)).map_err(failure)?;
    CString::new(name.to_string()).map_err(failure)
}

/// An alert has only a name, so the likely ones get their cause in words.
pub fn explain(error: &rustls::Error) -> String {
    use rustls::{AlertDescription as Alert, CertificateError, Error};
    match error {
        Error::AlertReceived(Alert::CertificateRequired) => {
            "the server requires a certificate: set RDMARPC_TLS_CERT".into()
        }
        Error::AlertReceived(Alert::CertificateExpired) => {
            "the peer finds this end's certificate expired, or not valid yet".into()
        }
        Error::AlertReceived(Alert::UnknownCA) => {
            "the peer does not trust the issuer of this end's certificate".into()
        }
        Error::AlertReceived(
            alert @ (Alert::BadCertificate | Alert::CertificateUnknown | Alert::DecryptError),
        ) => {
            format!("the peer refuses this end's certificate ({alert:?})")
        }
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            "the issuer of the peer's certificate is not trusted: see RDMARPC_TLS_CA".into()
        }
        Error::InvalidCertificate(
            CertificateError::Expired | CertificateError::ExpiredContext { .. },
        ) => "the peer's certificate has expired".into(),
        Error::InvalidCertificate(
            CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        ) => "the peer's certificate must be signed by RSA with SHA-2, by Ed25519, or by P-256 or P-384 with SHA-256 or SHA-384".into(),
        error => error.to_string(),
    }
}

pub fn server_name(fd: RawFd, host: Option<&CStr>) -> io::Result<ServerName<'static>> {
    let Some(host) = host.map(CStr::to_string_lossy) else {
        let peer = Borrowed::new(fd)
            .peer_addr()?
            .as_socket()
            .ok_or_else(|| failure("the server has no IP address"))?;
        return Ok(peer.ip().to_canonical().into());
    };
    let name = host.split('%').next().unwrap_or_default().trim_end_matches('.');
    ServerName::try_from(name.to_owned())
        .map_err(|_| failure(format_args!("no certificate can be for the name {host:?}")))
}

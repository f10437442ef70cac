//! What a handle or a listener asks of TLS, and the configurations that its files give.

use super::failure;
use super::files::{self, Version, problem};
use super::pinned::Pinned;
use crate::config::{TlsMode, TlsSettings, config};
use crate::log;
use crate::sys::stack;
use crate::sys::sync::{Inherit, ProcessMutex, replace_inherited};
use once_cell::race::OnceBox;
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::CertificateDer;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::io;
use std::path::Path;
use std::sync::Arc;

const ALPN: &[u8] = b"sunrpc";
/// Reading keys and making a handshake take about half of this.
const STACK: usize = 96 << 10;

/// A configuration, and the versions of the files that it was made from.
struct Loaded<T>(Option<(Vec<Option<Version>>, Arc<T>)>);

impl<T> Inherit for Loaded<T> {
    fn inherit(&mut self, intact: bool) {
        if !intact {
            replace_inherited(&mut self.0, None, intact);
        }
    }
}

pub struct Policy {
    settings: TlsSettings,
    client: ProcessMutex<Loaded<ClientConfig>>,
    server: ProcessMutex<Loaded<ServerConfig>>,
}

impl Policy {
    /// `None` if TLS is off.
    pub fn new(settings: TlsSettings) -> Option<Arc<Self>> {
        let (client, server) = (ProcessMutex::new(Loaded(None)), ProcessMutex::new(Loaded(None)));
        (settings.mode != TlsMode::Off).then(|| Self { settings, client, server }.into())
    }

    /// That of the environment.
    #[inline]
    pub fn usual() -> Option<Arc<Self>> {
        static USUAL: OnceBox<Option<Arc<Policy>>> = OnceBox::new();
        let settings = Some(&config().tls).filter(|it| it.mode != TlsMode::Off)?;
        USUAL.get_or_init(|| Self::new(settings.clone()).into()).clone()
    }

    pub fn is_required(&self) -> bool {
        self.settings.mode == TlsMode::Require
    }

    /// Whether a client that has TLS by the `other` policy has been verified as this one asks.
    pub fn admits(&self, other: &Self) -> bool {
        self.settings.authorities.is_none()
            || self.settings.authorities == other.settings.authorities
    }

    /// Fails if there is a policy, and a client cannot use its files.
    pub fn check_for_client(policy: Option<&Self>) -> io::Result<()> {
        policy.map_or(Ok(()), |policy| policy.client().map(drop))
    }

    pub fn client(&self) -> io::Result<Arc<ClientConfig>> {
        let store = self.settings.authorities.clone().unwrap_or_else(files::system_store);
        self.load(&self.client, Some(&store), || {
            let (authorities, roots) = authorities(&store)?;
            let usual = WebPkiServerVerifier::builder_with_provider(roots, provider())
                .build()
                .map_err(failure)?;
            let builder =
                ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
            let builder = (builder.map_err(failure)?.dangerous())
                .with_custom_certificate_verifier(Arc::new(Pinned { usual, authorities }));
            let mut made = match self.own_certificate()? {
                Some(own) => builder.with_client_cert_resolver(own),
                None => builder.with_no_client_auth(),
            };
            (made.alpn_protocols, made.resumption) = (vec![ALPN.into()], Resumption::disabled());
            Ok(made)
        })
    }

    pub fn server(&self) -> io::Result<Arc<ServerConfig>> {
        let store = self.settings.authorities.as_deref();
        self.load(&self.server, store, || {
            let own = self.own_certificate()?;
            let own =
                own.ok_or_else(|| failure("a server needs a certificate: set RDMARPC_TLS_CERT"))?;
            let builder =
                ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
            let builder = builder.map_err(failure)?;
            let builder = match store.map(authorities).transpose()? {
                Some((authorities, roots)) => {
                    let usual =
                        WebPkiClientVerifier::builder_with_provider(roots, provider()).build();
                    builder.with_client_cert_verifier(Arc::new(Pinned {
                        usual: usual.map_err(failure)?,
                        authorities,
                    }))
                }
                None => builder.with_no_client_auth(),
            };
            let mut made = builder.with_cert_resolver(own);
            // A ticket that a client leaves unread would make its close discard its last calls.
            (made.send_tls13_tickets, made.session_storage) =
                (0, Arc::new(NoServerSessionStorage {}));
            (made.alpn_protocols, made.ignore_client_order) = (vec![ALPN.into()], true);
            Ok(made)
        })
    }

    /// The last configuration, unless a file has changed. A daemon that has given up its privileges may
    /// no longer read them, and then keeps what it has. A fault is always logged, as a bad setting is.
    fn load<T>(
        &self,
        loaded: &ProcessMutex<Loaded<T>>,
        store: Option<&Path>,
        make: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<Arc<T>> {
        let Loaded(last) = &mut *loaded.lock();
        let paths = [self.settings.certificate.as_deref(), self.settings.key.as_deref(), store];
        let versions: Vec<_> = paths.into_iter().flatten().map(files::version).collect();
        let is_denied = versions.iter().any(|it| {
            it.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
        });
        if let Some((_, made)) = last.as_ref().filter(|_| is_denied) {
            return stack::check_room(STACK).map(|()| made.clone()).map_err(failure);
        }
        let versions: Vec<_> = versions.into_iter().map(Result::ok).collect();
        let made = stack::check_room(STACK).map_err(failure).and_then(|()| match last.as_ref() {
            Some((known, made)) if *known == versions => Ok(made.clone()),
            _ => make().map(Arc::new),
        });
        let made = made.inspect_err(|error| log::line(format_args!("{error}")))?;
        Ok(last.insert((versions, made)).1.clone())
    }

    /// The key may be in the certificate's file, and the chain in any order.
    fn own_certificate(&self) -> io::Result<Option<Arc<SingleCertAndKey>>> {
        let TlsSettings { certificate, key, .. } = &self.settings;
        let Some(certificate) = certificate else {
            return key.as_ref().map_or(Ok(None), |key| {
                Err(problem(key, "a key needs its certificate: set RDMARPC_TLS_CERT"))
            });
        };
        let (mut chain, key) =
            (files::certificates(certificate)?, key.as_ref().unwrap_or(certificate));
        let signer = provider().key_provider.load_private_key(files::key(key)?);
        let signer = signer.map_err(|_| {
            let kinds = "RSA of 2048 bits or more, Ed25519, or P-256 or P-384 with its public part";
            problem(key, format_args!("the key must be {kinds}"))
        })?;
        let verdict = |it: &CertificateDer<'static>| {
            CertifiedKey::new(vec![it.clone()], signer.clone()).keys_match()
        };
        let Some(own) = chain.iter().position(|it| verdict(it).is_ok()) else {
            return Err(match verdict(&chain[0]) {
                Err(error @ rustls::Error::InvalidCertificate(_)) => problem(
                    certificate,
                    format_args!("it must be an X.509 version 3 certificate: {error}"),
                ),
                _ => problem(key, format_args!("it is not the key of {}", certificate.display())),
            });
        };
        chain[..=own].rotate_right(1);
        Ok(Some(Arc::new(CertifiedKey::new(chain, signer).into())))
    }
}

/// AES-128 is the quickest, and every implementation of TLS 1.3 has it.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, which docs/tls.md says")]
fn provider() -> Arc<CryptoProvider> {
    use ring::cipher_suite::*;
    let cipher_suites =
        vec![TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256];
    CryptoProvider { cipher_suites, ..ring::default_provider() }.into()
}

fn authorities(path: &Path) -> io::Result<(Vec<CertificateDer<'static>>, Arc<RootCertStore>)> {
    let (all, mut roots) = (files::certificates(path)?, RootCertStore::empty());
    match roots.add_parsable_certificates(all.iter().cloned()) {
        (0, _) => Err(problem(path, "none of its certificates can be used")),
        _ => Ok((all, roots.into())),
    }
}

//! One connection's TLS: a client's probe, the handshake, and records in both directions.
//!
//! It stands in for the socket, and never waits for the peer. A session belongs to the process that made
//! it. A forked child's copy would use the same keys and nonces again, so every use of that fails.

use super::peer::{explain, server_name, subject};
use super::records::{flush, read_answer, seal};
use super::{Policy, failure};
use crate::config::config;
use crate::log;
use crate::pool::Heap;
use crate::stats::trace;
use crate::sys::socket::Borrowed;
use crate::sys::sync::{Mutex, MutexGuard};
use crate::sys::{self, Process, View};
use crate::wire::rpc::{LAST_FRAGMENT, Procedure, Xid};
use crate::wire::starttls;
use ring::aead;
use rustls::{CipherSuite, ClientConnection, Connection, ServerConnection};
use std::ffi::{CStr, CString};
use std::io::{self, BufRead};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// How long the messages of a handshake wait for room in the socket, which as a rule is empty.
const HANDSHAKE_PATIENCE: Duration = Duration::from_millis(250);

type Take<'a> = &'a mut dyn FnMut(&[u8]) -> io::Result<()>;

enum Phase {
    Unasked,
    /// With as much of a reply's record as has come.
    Probing(Xid, Vec<u8>),
    Secure(Box<Connection>),
    /// The server has no TLS, and it is not required.
    Plain,
    Failed(String),
}

struct State {
    phase: Phase,
    /// What the program has called the server. Without that, its address is checked.
    host: Option<CString>,
    /// So many of the bytes that the writer will offer next have been sealed already.
    sealed: usize,
}

/// What a handshake has shown.
struct Established {
    cipher: &'static CStr,
    aead: &'static aead::Algorithm,
    /// The peer's verified certificate, and its subject.
    peer: Option<(Vec<u8>, CString)>,
}

pub struct Session {
    pub policy: Arc<Policy>,
    /// What a client probes. A server has none.
    service: Option<Procedure>,
    process: Process,
    forks: u32,
    state: ManuallyDrop<Mutex<State>>,
    established: OnceLock<Established>,
    is_plain: AtomicBool,
}

/// What a link is sealed with: the secret for sending, and that for receiving.
pub struct LinkSecrets {
    pub aead: &'static aead::Algorithm,
    pub sending: [u8; 32],
    pub receiving: [u8; 32],
}

impl Session {
    fn new(
        policy: Arc<Policy>,
        service: Option<Procedure>,
        phase: Phase,
        host: Option<CString>,
    ) -> Arc<Self> {
        if !config().traces_tls {
            trace::withhold_payloads();
        }
        let state = ManuallyDrop::new(Mutex::new(State { phase, host, sealed: 0 }));
        let (process, forks, (established, is_plain)) =
            (Process::current(), sys::forks_made(), Default::default());
        Self { policy, service, process, forks, state, established, is_plain }.into()
    }

    /// It probes the server at the first write.
    pub fn client(policy: Arc<Policy>, service: Procedure, host: Option<CString>) -> Arc<Self> {
        Self::new(policy, Some(service), Phase::Unasked, host)
    }

    /// For a client whose probe is about to be answered.
    pub fn server(policy: Arc<Policy>) -> io::Result<Arc<Self>> {
        let connection = ServerConnection::new(policy.server()?).map_err(failure)?;
        Ok(Self::new(policy, None, Phase::secure(connection.into()), None))
    }

    /// A client's, for another connection to the same server or to `host`.
    pub fn anew(&self, host: Option<CString>) -> Arc<Self> {
        Self::client(self.policy.clone(), self.service.unwrap_or_default(), host)
    }

    pub fn set_host(&self, host: &CStr) {
        if let Ok(mut state) = self.lock() {
            state.host = Some(host.into());
        }
    }

    /// Whether it has touched the socket.
    pub fn has_begun(&self) -> bool {
        self.lock().map_or(true, |state| !matches!(state.phase, Phase::Unasked))
    }

    /// Whether writes wait for the peer's bytes, and not for room in the socket.
    pub fn is_handshaking(&self) -> bool {
        self.established.get().is_none() && !self.is_plain()
    }

    pub fn is_plain(&self) -> bool {
        self.is_plain.load(Relaxed)
    }

    /// Whether this process would need a connection of its own.
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current() && !self.is_plain()
    }

    pub fn cipher(&self) -> Option<&'static CStr> {
        Some(self.established.get()?.cipher)
    }

    /// The peer's verified certificate, and its subject as RFC 4514 writes that.
    pub fn peer(&self) -> Option<(&[u8], &CStr)> {
        self.established
            .get()?
            .peer
            .as_ref()
            .map(|(certificate, subject)| (&certificate[..], &**subject))
    }

    /// What to add to the reason for a transport.
    pub fn describe(session: Option<&Arc<Self>>) -> String {
        let cipher = session.and_then(|session| session.cipher());
        cipher
            .map(|cipher| format!("; TLS 1.3 with {}", cipher.to_string_lossy()))
            .unwrap_or_default()
    }

    fn lock(&self) -> io::Result<MutexGuard<'_, State>> {
        let cause = "a session stays with the process that began it";
        if self.process.is_current() { Ok(self.state.lock()) } else { Err(failure(cause)) }
    }

    /// A fault of TLS's ends the session for good, and every later use repeats its cause.
    fn with<T>(
        &self,
        fd: RawFd,
        action: impl FnOnce(&mut State) -> io::Result<T>,
    ) -> io::Result<T> {
        let state = &mut *self.lock()?;
        if let Phase::Failed(cause) = &state.phase {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause.clone()));
        }
        action(state).inspect_err(|error| {
            if error.kind() == io::ErrorKind::PermissionDenied {
                state.phase = Phase::Failed(error.to_string());
                if self.service.is_some() {
                    log::error!("{error}");
                    // That wakes a thread which sleeps on it.
                    let _ = Borrowed::new(fd).shutdown(std::net::Shutdown::Both);
                }
            }
        })
    }

    /// As [`sys::stream::write`]. Bytes count as written once their record is in the socket, so those that
    /// do not must be offered again.
    pub fn write(&self, fd: RawFd, views: &[View]) -> io::Result<usize> {
        if self.is_plain() {
            return sys::stream::write(fd, views);
        }
        self.with(fd, |state| {
            if self.service.is_some() && self.is_handshaking() {
                self.advance_client(fd, state)?;
            }
            match &mut state.phase {
                Phase::Plain => sys::stream::write(fd, views),
                Phase::Secure(connection) if !self.is_handshaking() => {
                    seal(fd, connection, &mut state.sealed, views)
                }
                _ => Ok(0),
            }
        })
    }

    /// Reads once into `scratch`, and gives `take` all that can be opened, so that nothing is left which the
    /// socket would not announce. Returns how many bytes have come. The end of the stream is `ECONNRESET`.
    pub fn read(
        &self,
        fd: RawFd,
        scratch: &mut [MaybeUninit<u8>],
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<usize> {
        self.with(fd, |state| match &mut state.phase {
            Phase::Secure(connection) => self.receive(fd, connection, scratch, Some(&mut take)),
            // Nothing is expected, but the end must be noticed.
            Phase::Unasked => sys::stream::read(fd, scratch).map(|bytes| bytes.len()),
            _ => self.advance_client(fd, state).map(|()| 0),
        })
    }

    /// Takes the probe and the handshake as far as the server's bytes allow.
    fn advance_client(&self, fd: RawFd, state: &mut State) -> io::Result<()> {
        if let Phase::Unasked = state.phase {
            self.policy.client()?;
            let xid = Xid(sys::fresh_number());
            let probe = starttls::probe(xid, self.service.unwrap_or_default());
            let mark = (probe.bytes().len() as u32 | LAST_FRAGMENT).to_be_bytes();
            if sys::stream::write(fd, &[(&mark).into(), probe.bytes().into()])?
                < mark.len() + probe.bytes().len()
            {
                return Err(failure("the socket has no room for the probe"));
            }
            state.phase = Phase::Probing(xid, Vec::new());
        }
        if let Phase::Probing(xid, record) = &mut state.phase {
            state.phase = match read_answer(fd, *xid, record)? {
                None => return Ok(()),
                Some(true) => {
                    let name = server_name(fd, state.host.as_deref())?;
                    Phase::secure(
                        ClientConnection::new(self.policy.client()?, name).map_err(failure)?.into(),
                    )
                }
                Some(false) if self.policy.is_required() => {
                    return Err(failure("it is required, and the server does not offer it"));
                }
                Some(false) => Phase::Plain,
            };
            self.is_plain.store(matches!(state.phase, Phase::Plain), Relaxed);
        }
        if let Phase::Secure(connection) = &mut state.phase {
            let mut scratch = Heap::with_capacity(Heap::SMALL)?;
            while self.is_handshaking()
                && self.receive(fd, connection, scratch.unfilled(), None)? > 0
            {}
        }
        Ok(())
    }

    fn receive(
        &self,
        fd: RawFd,
        connection: &mut Connection,
        scratch: &mut [MaybeUninit<u8>],
        mut take: Option<Take>,
    ) -> io::Result<usize> {
        let mut bytes = sys::stream::read(fd, scratch).map_err(|error| {
            match self.is_handshaking() && self.service.is_some() {
                true => failure(format_args!("the server has ended the handshake: {error}")),
                false => error,
            }
        })?;
        let len = bytes.len();
        while !bytes.is_empty() {
            let has_closed = connection.read_tls(&mut bytes).map_err(failure)? == 0;
            if let Err(error) = connection.process_new_packets() {
                // The peer is told why.
                let _ = flush(fd, connection);
                return Err(failure(explain(&error)));
            }
            if self.is_handshaking() && !connection.is_handshaking() {
                self.note_established(fd, connection)?;
            }
            while let Some(take) = &mut take
                && let reader = &mut connection.reader()
                && let Ok(plain) = reader.fill_buf()
            {
                match plain.len() {
                    0 => return Err(io::Error::from_raw_os_error(libc::ECONNRESET)),
                    len => take(plain).map(|()| reader.consume(len))?,
                }
            }
            if has_closed {
                return Err(io::Error::from_raw_os_error(libc::ECONNRESET));
            }
        }
        if connection.wants_write() && !flush(fd, connection)? && self.is_handshaking() {
            let deadline = Instant::now() + HANDSHAKE_PATIENCE;
            while !flush(fd, connection)? {
                if !sys::wait_for(fd, libc::POLLOUT, Some(deadline))? {
                    return Err(failure("the peer does not take the handshake"));
                }
            }
        }
        Ok(len)
    }

    #[cold]
    fn note_established(&self, fd: RawFd, connection: &Connection) -> io::Result<()> {
        let (cipher, aead) = match connection.negotiated_cipher_suite().map(|suite| suite.suite()) {
            Some(CipherSuite::TLS13_AES_128_GCM_SHA256) => {
                (c"TLS_AES_128_GCM_SHA256", &aead::AES_128_GCM)
            }
            Some(CipherSuite::TLS13_AES_256_GCM_SHA384) => {
                (c"TLS_AES_256_GCM_SHA384", &aead::AES_256_GCM)
            }
            _ => (c"TLS_CHACHA20_POLY1305_SHA256", &aead::CHACHA20_POLY1305),
        };
        let peer = connection.peer_certificates().and_then(<[_]>::first).map(|certificate| {
            let name = webpki::EndEntityCert::try_from(certificate).map_err(failure)?;
            io::Result::Ok((certificate.to_vec(), subject(name.subject())?))
        });
        let established = Established { cipher, aead, peer: peer.transpose()? };
        if log::enabled(log::Level::Info) {
            let role = if self.service.is_some() { "client of" } else { "server for" };
            let address = Borrowed::new(fd).peer_addr().ok().and_then(|it| it.as_socket());
            let address = address.map_or("an unknown peer".into(), |it| it.to_string());
            let peer = established.peer.as_ref().map_or(c"no certificate", |(_, subject)| subject);
            log::info!(
                "{role} {address}: TLS 1.3 with {} ({})",
                cipher.to_string_lossy(),
                peer.to_string_lossy()
            );
        }
        self.established.get_or_init(|| established);
        Ok(())
    }

    /// The secrets of a link, which `context` must tell from every other of the session's.
    pub fn link_secrets(&self, context: &[u8]) -> io::Result<LinkSecrets> {
        const LABELS: [&[u8]; 2] =
            [b"EXPERIMENTAL rdmarpc link client", b"EXPERIMENTAL rdmarpc link server"];
        let (Phase::Secure(connection), Some(established)) =
            (&self.lock()?.phase, self.established.get())
        else {
            return Err(failure("there is no session to seal a link with"));
        };
        let export = |label| {
            connection.export_keying_material([0; 32], label, Some(context)).map_err(failure)
        };
        let (client, server) = (export(LABELS[0])?, export(LABELS[1])?);
        let (sending, receiving) =
            if self.service.is_some() { (client, server) } else { (server, client) };
        Ok(LinkSecrets { aead: established.aead, sending, receiving })
    }

    /// Tells the peer that nothing follows. Not after a fork, which may have left a child with replies to send.
    pub fn close(&self, fd: RawFd) {
        if let Ok(mut state) = self.lock()
            && self.forks == sys::forks_made()
            && !self.is_handshaking()
            && let Phase::Secure(connection) = &mut state.phase
        {
            connection.send_close_notify();
            let _ = flush(fd, connection);
        }
    }
}

impl Phase {
    fn secure(mut connection: Connection) -> Self {
        connection.set_buffer_limit(None);
        Self::Secure(connection.into())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // In a child, a thread that stayed behind may have been changing it.
        if self.process.is_current() {
            // SAFETY: this is the only drop, and the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.state) };
        }
    }
}

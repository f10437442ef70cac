//! Making a connection by the first of several paths that works.
//!
//! A dead path cannot be told from a busy server, so a slow attempt is not given up. The next
//! starts beside it, as in RFC 8305, and the server takes whichever reaches it first.

use super::attempt::Attempt;
use super::paths::{self, Path, Stream};
use crate::fabric::Link;
use crate::sys::Time;
use crate::wire::control::Token;
use crate::wire::private_data::PrivateData;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

/// How long an attempt has the field to itself.
const HEAD_START: Duration = Duration::from_secs(2);

pub struct Connector {
    untried: VecDeque<Path>,
    attempts: Vec<Attempt>,
    next_start: Time,
    /// Each peer to which a path within a subnet has been tried. Its routed ones are the same again.
    tried: Vec<SocketAddr>,
    failures: Vec<io::Error>,
    /// Those of the offer that it takes up.
    secrets: Option<Secrets>,
    /// What limits the paths.
    stream: Option<Stream>,
    /// When the attempts under way count as unanswered, since the server has refused a later one.
    last_wait: Option<Time>,
}

#[derive(Clone, Copy)]
pub struct Secrets {
    pub token: Token,
    /// What the server must show, since its addresses may be other hosts' from here.
    pub proof: Token,
}

pub struct Connected {
    pub link: Box<dyn Link>,
    /// The peer's.
    pub private_data: PrivateData,
    pub path: Path,
}

impl Connector {
    /// To a standard server.
    pub fn start(peer: SocketAddr) -> io::Result<Self> {
        Self::to_any(&[peer], None, None, None)
    }

    /// `peers` are the addresses of one server, and there must be one. `failed` is the path of the
    /// last link to it.
    pub fn to_any(
        peers: &[SocketAddr],
        failed: Option<Path>,
        secrets: Option<Secrets>,
        stream: Option<Stream>,
    ) -> io::Result<Self> {
        super::check_stack().and_then(|()| super::check_host())?;
        let mut peers = peers.to_vec();
        peers.iter_mut().for_each(|peer| peer.set_ip(peer.ip().to_canonical()));
        let (attempts, next_start, tried, failures) = Default::default();
        let untried = paths::paths_to(&peers, failed)?.into();
        let mut connector = Self {
            untried,
            attempts,
            next_start,
            tried,
            failures,
            secrets,
            stream,
            last_wait: None,
        };
        connector.start_next();
        match connector.attempts.is_empty() {
            true => Err(connector.failure().unwrap_or_else(|| paths::none_to(peers[0].ip()))),
            false => Ok(connector),
        }
    }

    fn start_next(&mut self) {
        while let Some(path) = self.untried.pop_front() {
            if path.is_routed && self.tried.contains(&path.peer) {
                continue;
            }
            let allowed = self.stream.as_ref().map_or(Ok(()), |stream| stream.check(&path));
            match allowed.and_then(|()| Attempt::start(path)) {
                Ok(None) => {}
                Ok(Some(attempt)) => {
                    self.tried.extend((!path.is_routed).then_some(path.peer));
                    self.next_start = Time::now() + HEAD_START;
                    return self.attempts.push(attempt);
                }
                Err(error) => self.failures.push(error),
            }
        }
    }

    /// The first failure, with the words of the others.
    fn failure(&self) -> Option<io::Error> {
        let mut causes: Vec<_> = self.failures.iter().map(io::Error::to_string).collect();
        causes.dedup();
        Some(io::Error::new(self.failures.first()?.kind(), causes.join(", and ")))
    }

    /// One is readable when [`advance`](Self::advance) has work, which may replace any of them.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.attempts.iter().map(Attempt::descriptor)
    }

    /// When [`advance`](Self::advance) has work in any case.
    pub fn timer(&self) -> Option<Time> {
        let next = self.untried.front().map(|_| self.next_start);
        self.attempts.iter().filter_map(Attempt::timer).chain(next).chain(self.last_wait).min()
    }

    /// A path that carries nothing back. The server has taken its request, and with it the token,
    /// so only a new offer can help.
    pub fn one_way_path(&self) -> Option<Path> {
        self.last_wait.filter(|&until| until <= Time::now())?;
        self.attempts.first().map(|attempt| attempt.path)
    }

    /// Returns the link once it is made, and until then `None`.
    pub fn advance(&mut self) -> io::Result<Option<Connected>> {
        for mut attempt in std::mem::take(&mut self.attempts) {
            let (path, peer) = (attempt.path, attempt.path.peer);
            let made = attempt.advance(self.secrets.map(|secrets| secrets.token));
            match made.map(|made| made.map(|(link, data)| (link, PrivateData::read(&data)))) {
                Ok(None) => {
                    self.attempts.push(attempt);
                    continue;
                }
                Ok(Some((link, private_data)))
                    if self.secrets.is_none_or(|secrets| {
                        private_data
                            .upgrade
                            .is_some_and(|greeting| greeting.secret == secrets.proof)
                    }) =>
                {
                    return Ok(Some(Connected { link, private_data, path }));
                }
                Ok(Some(_)) => {
                    self.failures.push(io::Error::other(format!("{peer} is not the server")))
                }
                Err(error) => {
                    let is_overtaken = !self.attempts.is_empty() && self.secrets.is_some();
                    if is_overtaken && attempt.is_refused {
                        self.last_wait.get_or_insert(Time::now() + HEAD_START);
                    }
                    self.failures.push(error)
                }
            }
            self.next_start = Time::ZERO;
        }
        if self.next_start <= Time::now() {
            self.start_next();
        }
        match self.attempts.is_empty() {
            true => Err(self.failure().unwrap_or_else(|| io::ErrorKind::NotConnected.into())),
            false => Ok(None),
        }
    }
}

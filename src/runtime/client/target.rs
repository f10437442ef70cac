//! Finding a server again.

use crate::rpcbind::socket::Kind;
use crate::rpcbind::{Service, address, lookup};
use libc::c_int;
use socket2::SockAddr;
use std::ffi::CString;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

/// For rpcbind's answer, and then for the server's.
pub const TIMEOUT: Duration = Duration::from_secs(5);

/// How the program has named a server. The default stands for the address that it had.
#[derive(Clone, Default)]
pub struct ServerName {
    pub host: Option<CString>,
    /// The host's addresses of every family count, not only those like the last.
    pub is_any_family: bool,
    pub port: Port,
}

#[derive(Clone, Copy, Default)]
pub enum Port {
    #[default]
    Same,
    Given(u16),
    /// rpcbind knows it.
    Of(Service),
}

#[derive(Clone)]
pub struct Target {
    /// Where it was last.
    pub address: SockAddr,
    pub name: ServerName,
    /// That address is another server's.
    pub has_moved: bool,
}

impl Target {
    /// The addresses of its host. If the name is not known now, the last must do.
    fn hosts(&self, last: SocketAddr) -> Vec<SocketAddr> {
        let port = if let Port::Given(port) = self.name.port { port } else { last.port() };
        let family =
            if self.name.is_any_family { libc::AF_UNSPEC } else { self.address.family().into() };
        let mut hosts = match &self.name.host {
            Some(host) => address::resolve(host, family, port),
            None => Vec::new(),
        };
        hosts.sort_by_key(|host| (host.ip() != last.ip(), host.is_ipv4() != last.is_ipv4()));
        if hosts.is_empty() && !self.has_moved {
            hosts.push(last);
        }
        hosts
    }

    /// Where the server on `host` takes sockets of this style.
    fn on_host(&self, host: SocketAddr, style: c_int) -> io::Result<SockAddr> {
        let kind = Kind::new(SockAddr::from(host).family().into(), style);
        let (Port::Of(service), Some(netid)) = (self.name.port, kind.netid()) else {
            return Ok(host.into());
        };
        let host = CString::new(match host {
            SocketAddr::V6(it) if it.scope_id() != 0 => format!("{}%{}", it.ip(), it.scope_id()),
            _ => host.ip().to_string(),
        })?;
        let found = lookup::find(service, netid, kind, &host, TIMEOUT);
        found.map_err(|_| io::Error::new(io::ErrorKind::ConnectionRefused, "rpcbind gives no port"))
    }

    /// Has `reach` try each address at which it may now take sockets of this style, until one works.
    pub fn try_each<T>(
        &self,
        style: c_int,
        reach: impl Fn(&SockAddr) -> io::Result<T>,
    ) -> io::Result<(T, SockAddr)> {
        let reach = |address: SockAddr| Ok((reach(&address)?, address));
        let Some(last) = self.address.as_socket() else { return reach(self.address.clone()) };
        let mut first_failure = None;
        for host in self.hosts(last) {
            match self.on_host(host, style).and_then(reach) {
                Ok(reached) => return Ok(reached),
                Err(error) => _ = first_failure.get_or_insert(error),
            }
        }
        Err(first_failure.unwrap_or_else(|| io::Error::other("the host's name is unknown")))
    }
}

//! What a new socket takes over from the one that it replaces: its source, and its options.

use crate::rpcbind::reserved;
use crate::rpcbind::socket::{self, Kind};
use crate::sys::{self, socket::Borrowed};
use libc::*;
use socket2::{SockAddr, Socket, TcpKeepalive};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

const FIRST_UNRESERVED: u16 = 1024;
/// Tells which buffer sizes have been set, from Linux 5.14 on. The others must stay free to grow.
const SO_BUF_LOCK: c_int = 72;

/// These decide which way packets take, so a connection is not made without them.
const ROUTING: [(c_int, c_int); 2] = [(SOL_SOCKET, SO_BINDTODEVICE), (SOL_SOCKET, SO_MARK)];
/// `IP_TOS` also sets the priority, so it comes first.
const OTHERS: [(c_int, &[c_int]); 4] = [
    (IPPROTO_IP, &[IP_TOS, IP_TTL, IP_MINTTL, IP_MTU_DISCOVER, IP_FREEBIND, IP_TRANSPARENT]),
    (
        IPPROTO_IPV6,
        &[IPV6_V6ONLY, IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_MINHOPCOUNT, IPV6_MTU_DISCOVER],
    ),
    (
        SOL_SOCKET,
        &[
            SO_KEEPALIVE,
            SO_LINGER,
            SO_SNDTIMEO,
            SO_RCVTIMEO,
            SO_PRIORITY,
            SO_DONTROUTE,
            SO_BUSY_POLL,
            SO_MAX_PACING_RATE,
            SO_PASSCRED,
        ],
    ),
    (
        IPPROTO_TCP,
        &[
            TCP_KEEPIDLE,
            TCP_KEEPINTVL,
            TCP_KEEPCNT,
            TCP_USER_TIMEOUT,
            TCP_CONGESTION,
            TCP_SYNCNT,
            TCP_NOTSENT_LOWAT,
        ],
    ),
];

/// Enough for a name or a `struct timeval`.
type Value = [u8; 16];

/// Where a connection comes from.
#[derive(Clone, Copy, Default)]
pub struct Source {
    /// With no port. `None` if it is the kernel's choice.
    address: Option<SocketAddr>,
    reserved_port: Option<u16>,
}

impl Source {
    /// That of `fd`, which is or was connected to `server`.
    pub fn of(fd: RawFd, server: &SockAddr) -> Self {
        let own = |socket: &Socket| socket.local_addr().ok()?.as_socket();
        let Some(mut address) = own(&Borrowed::new(fd)) else { return Self::default() };
        let reserved_port =
            Some(address.port()).filter(|port| (1..FIRST_UNRESERVED).contains(port));
        // Connecting a datagram socket sends nothing.
        let probe = Kind::new(server.family().into(), SOCK_DGRAM).open(SOCK_CLOEXEC);
        let usual =
            probe.ok().filter(|probe| probe.connect(server).is_ok()).and_then(|it| own(&it));
        let is_chosen = usual.is_none_or(|usual| usual.ip() != address.ip());
        address.set_port(0);
        Self { address: is_chosen.then_some(address), reserved_port }
    }

    /// A new socket has taken the place of the last.
    pub fn follow(&mut self, new: &Socket) {
        let port = new.local_addr().ok().and_then(|own| own.as_socket()).map(|own| own.port());
        if let Some(port) = port.filter(|&port| port < FIRST_UNRESERVED) {
            self.reserved_port = Some(port);
        }
    }
}

pub struct SocketSettings {
    source: Source,
    options: Vec<((c_int, c_int), Value)>,
    /// For sending and receiving.
    buffers: [Option<usize>; 2],
}

impl SocketSettings {
    /// Reads those of `fd`, whose connection has ended, and lets another socket have its port.
    pub fn take_from(fd: RawFd, source: Source) -> Self {
        let old = Borrowed::new(fd);
        if source.reserved_port.is_some() {
            let _ = old.set_reuse_address(true);
        }
        let others =
            OTHERS.iter().flat_map(|&(level, names)| names.iter().map(move |&it| (level, it)));
        let read =
            |(level, name)| Some(((level, name), sys::socket::option(&old, level, name).ok()?));
        let options = ROUTING.into_iter().chain(others).filter_map(read).collect();
        let locks =
            sys::socket::option(&old, SOL_SOCKET, SO_BUF_LOCK).map_or(0, u32::from_ne_bytes);
        // The kernel doubles what it is given.
        let buffers = [(1, old.send_buffer_size()), (2, old.recv_buffer_size())]
            .map(|(lock, size)| size.ok().filter(|_| locks & lock != 0).map(|size| size / 2));
        Self { source, options, buffers }
    }

    fn open(&self, family: c_int) -> io::Result<Socket> {
        let new = Kind::new(family, SOCK_STREAM).open(SOCK_CLOEXEC | SOCK_NONBLOCK)?;
        for &((level, name), value) in &self.options {
            // Setting even the default may need a privilege.
            if sys::socket::option(&new, level, name).is_ok_and(|default: Value| default != value) {
                let (start, len) = (value.as_ptr().cast(), value.len() as socklen_t);
                // SAFETY: the kernel reads no more than the value's length.
                let set =
                    sys::check(unsafe { setsockopt(new.as_raw_fd(), level, name, start, len) });
                if ROUTING.contains(&(level, name)) {
                    set?;
                }
            }
        }
        if let Some(size) = self.buffers[0] {
            let _ = new.set_send_buffer_size(size);
        }
        if let Some(size) = self.buffers[1] {
            let _ = new.set_recv_buffer_size(size);
        }
        // Only TCP has the option.
        let _ = new.set_tcp_nodelay(true);
        Ok(new)
    }

    /// The source address for a server of `family`, unless this host no longer has it.
    fn local_address(&self, family: c_int) -> Option<SocketAddr> {
        let is_usable = |address: &SocketAddr| {
            self.open(family).and_then(|probe| probe.bind(&(*address).into())).is_ok()
        };
        self.source.address.filter(is_usable).or_else(|| socket::wildcard(family))
    }

    pub fn connect(&self, server: &SockAddr, deadline: Instant) -> io::Result<Socket> {
        let family = server.family().into();
        let connect =
            |new: Socket| socket::connect_nonblocking(&new, server, Some(deadline)).map(|()| new);
        let Some(local) = self.local_address(family) else { return connect(self.open(family)?) };
        // A reply cache knows its clients by their ports.
        if let Some(port) = self.source.reserved_port {
            let (new, mut same) = (self.open(family)?, local);
            same.set_port(port);
            if new.set_reuse_address(true).and_then(|()| new.bind(&same.into())).is_ok() {
                match connect(new) {
                    // The last connection has not quite gone.
                    Err(error) if error.raw_os_error() == Some(EADDRNOTAVAIL) => {}
                    connected => return connected,
                }
            }
        }
        let new = self.open(family)?;
        let is_bound = self.source.reserved_port.is_some() && reserved::bind(&new, local).is_ok();
        if !is_bound && !local.ip().is_unspecified() {
            new.bind(&local.into())?;
        }
        connect(new)
    }
}

/// Has TCP probe a connection that has been idle for `silence`, and end it after as long again. Zero
/// switches that off. Only TCP has the options.
pub fn set_keepalive(fd: RawFd, silence: Duration) {
    const PROBES: u32 = 5;
    let in_range = |time: Duration| Duration::from_secs(time.as_secs().clamp(1, i16::MAX as u64));
    let keepalive = TcpKeepalive::new()
        .with_time(in_range(silence))
        .with_interval(in_range(silence / PROBES))
        .with_retries(PROBES);
    let _ = match silence.is_zero() {
        true => Borrowed::new(fd).set_keepalive(false),
        false => Borrowed::new(fd).set_tcp_keepalive(&keepalive),
    };
}

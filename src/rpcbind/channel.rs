//! A short conversation with one rpcbind.
//!
//! This is not a `CLIENT`: it is never upgraded, costs few system calls, and on a stream takes no
//! lock, as [`super::register`] needs.

use super::message::{self, ANONYMOUS};
use super::socket::{Kind, connect_nonblocking};
use super::{PORT, address, reserved};
use crate::abi::error::RpcError;
use crate::abi::*;
use crate::sys;
use crate::wire::Writer;
use crate::wire::rpc::LAST_FRAGMENT;
use libc::{AF_INET, AF_UNIX, POLLIN, POLLOUT, c_short};
use smallvec::SmallVec;
use socket2::{SockAddr, Socket};
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

const LOCAL_SOCKET: &str = "/var/run/rpcbind.sock";
/// It belongs to the network namespace, so it leads to the right rpcbind wherever `/run` is from.
const ABSTRACT_SOCKET: &str = "\0/run/rpcbind.sock";
/// Room for about a million registrations.
const MAX_REPLY: usize = 64 << 20;
pub const MAX_DATAGRAM: usize = 1 << 16;
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// The reply to a change fits without the heap.
pub type Bytes = SmallVec<[u8; 64]>;

pub struct Channel {
    socket: Socket,
    kind: Kind,
    xid: u32,
    deadline: Instant,
    pub server: SockAddr,
    /// How long a datagram goes unanswered before it is sent again.
    pub retry: Duration,
}

impl Channel {
    /// `timeout` covers the connection and every call. Only changes need a `privileged` port.
    pub fn open(
        kind: Kind,
        server: SockAddr,
        timeout: Duration,
        privileged: bool,
    ) -> Result<Self, RpcError> {
        let deadline = Instant::now() + timeout;
        let open = || {
            let socket = kind.open(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
            if privileged {
                reserved::bind_if_allowed(&socket, kind.family);
            }
            match kind.is_stream() {
                true => connect_nonblocking(&socket, &server, Some(deadline))?,
                false => _ = report_icmp_errors(&socket, kind),
            }
            Ok(socket)
        };
        let socket = open().map_err(|error| RpcError::io(RPC_SYSTEMERROR, &error))?;
        let xid = if kind.is_stream() { 0 } else { sys::fresh_number() };
        Ok(Self { socket, kind, xid, deadline, server, retry: Duration::from_secs(5) })
    }

    /// The local socket tells rpcbind who is calling; a container may reach it over loopback alone.
    pub fn to_this_host(timeout: Duration) -> Result<Self, RpcError> {
        let local = SockAddr::unix(LOCAL_SOCKET).expect("the path is short");
        if let Some(channel) = Self::to_abstract_socket(timeout) {
            return Ok(channel);
        }
        let loopback = |kind, host: IpAddr| {
            Self::open(kind, SocketAddr::new(host, PORT).into(), timeout, true)
        };
        Self::open(Kind::LOCAL, local, timeout, false)
            .or_else(|_| loopback(Kind::TCP, Ipv4Addr::LOCALHOST.into()))
            .or_else(|error| loopback(Kind::TCP6, Ipv6Addr::LOCALHOST.into()).or(Err(error)))
    }

    /// Where rpcbind leaves that name free, any user can take it. So it must be root's or our own, and
    /// is not waited for.
    fn to_abstract_socket(timeout: Duration) -> Option<Self> {
        let (name, deadline) = (SockAddr::unix(ABSTRACT_SOCKET).ok()?, Instant::now() + timeout);
        let channel = Self::open(Kind::LOCAL, name, Duration::ZERO, false).ok()?;
        // rustix would refuse the process number 0, which is that of one in another namespace.
        const LEN: usize = size_of::<libc::ucred>();
        let peer = sys::socket::option::<LEN>(&channel.socket, libc::SOL_SOCKET, libc::SO_PEERCRED)
            .ok()?;
        let user = peer[std::mem::offset_of!(libc::ucred, uid)..].first_chunk()?;
        let is_trusted =
            [0, rustix::process::geteuid().as_raw()].contains(&u32::from_ne_bytes(*user));
        is_trusted.then_some(Self { deadline, ..channel })
    }

    /// Tries each address of `host`.
    pub fn to_host(kind: Kind, host: &CStr, timeout: Duration) -> Result<Self, RpcError> {
        if kind.family == AF_UNIX {
            return Self::to_this_host(timeout);
        }
        let mut outcome = Err(RpcError::new(RPC_UNKNOWNHOST));
        for server in address::resolve(host, kind.family, PORT) {
            outcome = Self::open(kind, server.into(), timeout, false);
            if outcome.is_ok() || sys::cancelled() {
                break;
            }
        }
        outcome
    }

    /// Returns the results.
    pub fn call(
        &mut self,
        version: u32,
        procedure: u32,
        arguments: &[u8],
    ) -> Result<Bytes, RpcError> {
        self.xid = self.xid.wrapping_add(1);
        let call = message::call(self.xid, version, procedure, ANONYMOUS, arguments);
        let reply = match self.kind.is_stream() {
            true => self.exchange_records(call.bytes(), (version, procedure))?,
            false => self.exchange_datagrams(call.bytes())?,
        };
        message::results(&reply).map(Bytes::from_slice)
    }

    /// Calls version 4, and version 3 if the server is older.
    pub fn call_newest(&mut self, procedure: u32, arguments: &[u8]) -> Result<Bytes, RpcError> {
        match self.call(4, procedure, arguments) {
            Err(error) if is_other_version(&error) => self.call(3, procedure, arguments),
            outcome => outcome,
        }
    }

    fn exchange_datagrams(&self, call: &[u8]) -> Result<Bytes, RpcError> {
        let mut reply = vec![0; MAX_DATAGRAM];
        loop {
            let sent = self.socket.send_to(call, &self.server);
            sent.map_err(|error| failure(RPC_CANTSEND, error))?;
            let resend = self.deadline.min(Instant::now() + self.retry);
            loop {
                match self.when_ready(POLLIN, resend, |socket| read(socket, &mut reply)) {
                    Ok(len) if message::is_reply_to(self.xid, &reply[..len]) => {
                        return Ok(Bytes::from_slice(&reply[..len]));
                    }
                    Ok(_) => {}
                    Err(error) if error.kind() == ErrorKind::TimedOut && resend < self.deadline => {
                        break;
                    }
                    Err(error) => return Err(failure(RPC_CANTRECV, error)),
                }
            }
        }
    }

    fn exchange_records(&self, call: &[u8], asked: (u32, u32)) -> Result<Bytes, RpcError> {
        let mut record = Writer::default();
        record.words([LAST_FRAGMENT | call.len() as u32]).raw(call);
        self.send_all(record.bytes()).map_err(|error| failure(RPC_CANTSEND, error))?;
        loop {
            let reply = self.receive_record(asked).map_err(|error| failure(RPC_CANTRECV, error))?;
            if message::is_reply_to(self.xid, &reply) {
                return Ok(reply);
            }
        }
    }

    fn send_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send =
                |socket: &Socket| match sys::stream::write(socket.as_raw_fd(), &[bytes.into()])? {
                    0 => Err(ErrorKind::WouldBlock.into()),
                    len => Ok(len),
                };
            bytes = &bytes[self.when_ready(POLLOUT, self.deadline, send)?..];
        }
        Ok(())
    }

    /// Some portmappers mark no fragment as the last, which libtirpc never notices.
    fn receive_record(&self, asked: (u32, u32)) -> io::Result<Bytes> {
        let mut record = Bytes::new();
        loop {
            let mut mark = [0; 4];
            self.receive_exactly(&mut mark)?;
            let mark = u32::from_be_bytes(mark);
            let end = record.len() + (mark & !LAST_FRAGMENT) as usize;
            if end > MAX_REPLY {
                return Err(io::Error::from_raw_os_error(libc::EMSGSIZE));
            }
            while record.len() < end {
                let start = record.len();
                record.resize(end.min(start + MAX_DATAGRAM), 0);
                self.receive_exactly(&mut record[start..])?;
            }
            if mark & LAST_FRAGMENT != 0 || !self.has_more() && message::is_whole(&record, asked) {
                return Ok(record);
            }
        }
    }

    fn has_more(&self) -> bool {
        let byte = &mut [std::mem::MaybeUninit::uninit()];
        self.socket.peek(byte).is_ok_and(|len| len > 0)
    }

    fn receive_exactly(&self, mut into: &mut [u8]) -> io::Result<()> {
        while !into.is_empty() {
            match self.when_ready(POLLIN, self.deadline, |socket| read(socket, into))? {
                0 => return Err(io::Error::from_raw_os_error(libc::ECONNRESET)),
                len => into = &mut into[len..],
            }
        }
        Ok(())
    }

    /// Repeats `attempt` while it would block. A peer that never stops talking still times out.
    fn when_ready(
        &self,
        events: c_short,
        deadline: Instant,
        mut attempt: impl FnMut(&Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        while Instant::now() < deadline {
            match attempt(&self.socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            sys::wait_for(self.socket.as_raw_fd(), events, Some(deadline))?;
        }
        Err(ErrorKind::TimedOut.into())
    }
}

/// By the system call that libtirpc makes.
fn read(socket: &Socket, into: &mut [u8]) -> io::Result<usize> {
    Ok(rustix::io::read(socket, into)?)
}

pub fn is_other_version(error: &RpcError) -> bool {
    matches!(error.status, RPC_PROGVERSMISMATCH | RPC_PROGUNAVAIL)
}

fn failure(status: ClntStat, error: io::Error) -> RpcError {
    match error.kind() {
        ErrorKind::TimedOut => RpcError::new(RPC_TIMEDOUT),
        _ => RpcError::io(status, &error),
    }
}

/// Connecting would do this too, but would drop the reply of a host that answers from another of
/// its addresses.
fn report_icmp_errors(socket: &Socket, kind: Kind) -> io::Result<()> {
    let (level, name) = match kind.family {
        AF_INET => (libc::IPPROTO_IP, libc::IP_RECVERR),
        _ => (libc::IPPROTO_IPV6, libc::IPV6_RECVERR),
    };
    let on: libc::c_int = 1;
    let (value, len) = ((&raw const on).cast(), size_of_val(&on) as _);
    // SAFETY: the value is as long as stated.
    sys::check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) }).map(drop)
}

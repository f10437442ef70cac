//! Questions to the kernel, as netlink(7) frames them. None needs privileges, and none waits.

use crate::sys::socket::option;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use socket2::Socket;
use std::io;

const HEADER: usize = size_of::<libc::nlmsghdr>();
/// The most that the kernel puts in one part of a dump.
const LONGEST_PART: usize = 32 << 10;
const SO_NETNS_COOKIE: libc::c_int = 71;

pub struct Netlink(Socket);

/// A request's fixed part and its attributes.
pub struct Question(pub Vec<u8>);

impl Question {
    pub fn attribute(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.0.extend([4 + value.len() as u16, kind].map(u16::to_ne_bytes).as_flattened());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the kernel's answer is incomplete")
}

/// The bytes of a field at `offset`.
pub fn field<const N: usize>(bytes: &[u8], offset: usize) -> io::Result<[u8; N]> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or_else(malformed)
}

/// The value of the attribute `wanted` in a list of them.
pub fn attribute(mut list: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let [len, kind] = [0, 2].map(|offset| field(list, offset).ok().map(u16::from_ne_bytes));
        let value = list.get(4..len?.into())?;
        if kind? & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        list = list.get(usize::from(len?).next_multiple_of(4)..)?;
    }
}

pub fn number(list: &[u8], wanted: u16) -> Option<u32> {
    field(attribute(list, wanted)?, 0).ok().map(u32::from_ne_bytes)
}

/// Up to the first NUL.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

impl Netlink {
    /// `None` is `NETLINK_ROUTE`.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)
            .map(|socket| Self(socket.into()))
            .map_err(|error| io::Error::other(format!("no netlink socket: {error}")))
    }

    /// For questions about `socket`, which must be of this thread's network namespace. Linux tells
    /// that from 5.14 on.
    pub fn beside(socket: &Socket, protocol: Option<Protocol>) -> io::Result<Self> {
        let netlink = Self::open(protocol)?;
        let namespace = |socket| option::<8>(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE).ok();
        if namespace(socket) != namespace(&netlink.0) {
            return Err(io::Error::other("the socket is of another network namespace"));
        }
        Ok(netlink)
    }

    /// The body of the answer.
    pub fn ask(&self, kind: u16, question: &Question) -> io::Result<Vec<u8>> {
        self.exchange(kind, 0, question)?.pop().ok_or_else(malformed)
    }

    /// The bodies of all answers.
    pub fn dump(&self, kind: u16, question: &Question) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(kind, libc::NLM_F_DUMP, question)
    }

    fn exchange(&self, kind: u16, flags: i32, question: &Question) -> io::Result<Vec<Vec<u8>>> {
        let mut request = ((HEADER + question.0.len()) as u32).to_ne_bytes().to_vec();
        let flags = (libc::NLM_F_REQUEST | flags) as u16;
        request.extend([kind, flags].map(u16::to_ne_bytes).as_flattened());
        request.resize(HEADER, 0);
        request.extend(&question.0);
        net::send(&self.0, &request, SendFlags::DONTWAIT)?;

        let (mut part, mut bodies) = (vec![0; LONGEST_PART], Vec::new());
        loop {
            let (len, _) = net::recv(&self.0, &mut part[..], RecvFlags::DONTWAIT)?;
            let mut rest = &part[..len];
            while !rest.is_empty() {
                let len = u32::from_ne_bytes(field(rest, 0)?) as usize;
                let kind = i32::from(u16::from_ne_bytes(field(rest, 4)?));
                let flags = i32::from(u16::from_ne_bytes(field(rest, 6)?));
                let body = rest.get(HEADER..len).ok_or_else(malformed)?;
                if matches!(kind, libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    return match i32::from_ne_bytes(field(body, 0)?) {
                        error @ ..0 => Err(io::Error::from_raw_os_error(-error)),
                        _ => Ok(bodies),
                    };
                }
                bodies.push(body.to_vec());
                if flags & libc::NLM_F_MULTI == 0 {
                    return Ok(bodies);
                }
                rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

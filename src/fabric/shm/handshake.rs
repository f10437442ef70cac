//! Making a link: the client passes its token, its `memfd` and the [name](crate::direct::peer_socket)
//! of its stream over an abstract local socket. The server answers with a zero byte and its proof, or with why it
//! refuses. Nothing here blocks.

use super::layout::{SIZE, Shared, Side};
use super::link::ShmLink;
use crate::direct::peer_socket::Inode;
use crate::fabric::Link;
use crate::log;
use crate::sys::{self, Descriptor};
use crate::wire::control::Token;
use crate::wire::{Malformed, Reader};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

const NAME_PREFIX: &str = "rdmarpc-";
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const LONGEST_REFUSAL: usize = 200;
const ACCEPTANCE: usize = 1 + size_of::<Token>();

fn local_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(net::AddressFamily::UNIX, net::SocketType::STREAM, FLAGS, None)?)
}

fn address(name: &str) -> io::Result<SocketAddrUnix> {
    // The server names the socket, and must not be able to point us at any other service.
    if !name.starts_with(NAME_PREFIX) {
        return Err(Malformed("the offered socket is not rdmarpc's").into());
    }
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn sealed_file() -> io::Result<OwnedFd> {
    // Growing a file past this limit raises SIGXFSZ.
    if sys::limits::file_size() < SIZE as u64 {
        return Err(io::Error::other(format!(
            "the file size limit (ulimit -f) is under {} MiB",
            SIZE >> 20
        )));
    }
    let file = fs::memfd_create("rdmarpc", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, SIZE as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// With the proof that the server is to show.
pub struct Connector(Option<(Shared, Descriptor)>, Token);

impl Connector {
    pub fn start(
        name: &str,
        [token, proof]: [Token; 2],
        stream: Option<BorrowedFd>,
    ) -> io::Result<Self> {
        let socket = local_socket()?;
        net::connect(&socket, &address(name)?)?;
        let file = sealed_file()?;
        let shared = Shared::map(file.as_fd(), Side::Client)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let files: Vec<_> = [file.as_fd()].into_iter().chain(stream).collect();
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&socket, &[IoSlice::new(&token.0)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(Self(Some((shared, Descriptor::new(socket)?)), proof))
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_ref().map_or(-1, |(_, socket)| socket.number())
    }

    /// The link, once the server has accepted it.
    pub fn advance(&mut self) -> io::Result<Option<Box<dyn Link>>> {
        let socket = self.0.as_ref().ok_or(io::ErrorKind::NotConnected)?.1.get()?;
        let mut answer = [0; LONGEST_REFUSAL];
        // What follows the proof is the link's to read.
        match net::recv(&*socket, &mut answer, RecvFlags::PEEK) {
            Ok((len @ 1.., _)) if answer[0] != 0 => {
                let why = log::printable(&String::from_utf8_lossy(&answer[..len]));
                Err(io::Error::new(
                    io::ErrorKind::PermissionDenied,
                    format!("at the server, {why}"),
                ))
            }
            Ok((len @ 1.., _)) if len < ACCEPTANCE || answer[1..ACCEPTANCE] != self.1.0 => {
                Err(io::Error::new(
                    io::ErrorKind::PermissionDenied,
                    "another process than the server has answered",
                ))
            }
            Ok((1.., _))
                if net::recv(&*socket, &mut [0; ACCEPTANCE], RecvFlags::empty()).is_ok() =>
            {
                Ok(self
                    .0
                    .take()
                    .map(|(shared, socket)| Box::new(ShmLink::new(shared, socket)) as _))
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            _ => Err(io::Error::new(
                io::ErrorKind::ConnectionRefused,
                "the server refused the shared memory",
            )),
        }
    }
}

pub struct Listener {
    socket: Descriptor,
    name: String,
}

impl Listener {
    pub fn bind() -> io::Result<Self> {
        let name = format!("{NAME_PREFIX}{:032x}", u128::from_ne_bytes(sys::random()?));
        let socket = local_socket()?;
        net::bind(&socket, &address(&name)?)?;
        net::listen(&socket, libc::SOMAXCONN)?;
        Ok(Self { socket: Descriptor::new(socket)?, name })
    }

    /// `None` if the program has closed it.
    pub fn name(&self) -> Option<&str> {
        self.socket.is_intact().then_some(&self.name)
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.number()
    }

    pub fn next(&self) -> io::Result<Option<ConnectRequest>> {
        match net::accept_with(&*self.socket.get()?, FLAGS) {
            Ok(socket) => {
                Ok(Some(ConnectRequest { socket: Descriptor::new(socket)?, files: Vec::new() }))
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

/// A client that has connected. Dropping it refuses the link.
pub struct ConnectRequest {
    socket: Descriptor,
    files: Vec<OwnedFd>,
}

impl ConnectRequest {
    pub fn descriptor(&self) -> RawFd {
        self.socket.number()
    }

    /// The client's token, once it has come.
    pub fn read_token(&mut self) -> io::Result<Option<Token>> {
        let mut hello = [0; size_of::<Token>()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut hello)];
        let len = match net::recvmsg(
            &*self.socket.get()?,
            buffers,
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        ) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            received => received?.bytes,
        };
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files.extend(files);
            }
        }
        Ok(Some(Token(Reader::new(&hello[..len]).array()?)))
    }

    /// The client must have shown that it holds the socket `holds`, if there is that.
    pub fn accept(self, holds: Option<Inode>, proof: Token) -> io::Result<Box<dyn Link>> {
        let file = self.files.first().ok_or(Malformed("it came without shared memory"))?;
        if holds.is_some() && holds != self.files.get(1).and_then(|it| Inode::of(it.as_fd()).ok()) {
            let why = "the client does not hold the socket's other end, so a relay is in the path";
            // Closing the socket refuses in any case.
            let _ = net::send(&*self.socket.get()?, why.as_bytes(), SendFlags::NOSIGNAL);
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        // A file that can shrink, or one of huge pages, could raise SIGBUS in this process.
        let safe = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK)
            && fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC
            && fs::fstat(file)?.st_size == SIZE as i64;
        if !safe {
            return Err(
                Malformed("its shared memory is not a sealed memfd of the right size").into()
            );
        }
        let shared = Shared::map(file.as_fd(), Side::Server)?;
        net::send(&*self.socket.get()?, &[&[0][..], &proof.0].concat(), SendFlags::NOSIGNAL)?;
        Ok(Box::new(ShmLink::new(shared, self.socket)))
    }
}

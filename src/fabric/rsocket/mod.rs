//! Byte streams over RDMA, by librdmacm's rsockets.
//!
//! No program's event loop can wait on an rsocket. Each therefore has a thread, which copies
//! between it and a local socket that the rest of the library treats as any other stream.

mod permits;
mod socket;

use crate::wire::control::Token;
use crate::{log, sys};
use libc::{POLLIN, POLLOUT};
use permits::AcceptPermit;
use smallvec::SmallVec;
use socket::{Rsocket, poll};
use socket2::Socket;
use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// How long either end waits for the other to connect.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(25);
/// The size of an rsocket's own buffers.
const BUFFER: usize = 128 << 10;

/// A stream for RPC records, and the end of it that is to be joined to an rsocket.
pub fn pair() -> io::Result<(Socket, Arc<Socket>)> {
    let (near, far) = Socket::pair(socket2::Domain::UNIX, socket2::Type::STREAM, None)?;
    far.set_nonblocking(true)?;
    Ok((near, Arc::new(far)))
}

/// Joins `far` to the first rsocket that connects to the returned port and shows `token`.
pub fn listen(mut local: SocketAddr, token: Token, far: Arc<Socket>) -> io::Result<u16> {
    local.set_port(0);
    let (port, _) = spawn(far, None, Some(AcceptPermit::take()?), move |far, report| {
        let (listener, port) = Rsocket::listen(local)?;
        report(port);
        admit(&listener, token, far)
    })?;
    Ok(port)
}

/// The TCP connection that a client's rsocket stands in for.
pub struct Beside {
    /// An rsocket that only waits is not told of its server's death, so it ends with this too.
    pub tcp: Socket,
    /// Comes before each write of the relay's. After an error, nothing more is sent.
    pub on_traffic: Box<dyn FnMut() -> io::Result<()> + Send>,
}

/// Joins `far` to an rsocket connected to `peer`. The result ends when the last byte has left.
pub fn connect(
    peer: SocketAddr,
    token: Token,
    far: Arc<Socket>,
    beside: Beside,
) -> io::Result<Relay> {
    let ((), relay) = spawn(far, Some(beside), None, move |_, report| {
        let remote = Rsocket::connect(peer)?;
        remote.send(&token.0)?;
        report(());
        Ok(remote)
    })?;
    Ok(relay)
}

/// The thread of an rsocket.
pub struct Relay(mpsc::Receiver<()>);

impl Relay {
    pub fn await_end(&self, patience: Duration) {
        // The thread never sends, so either error is an answer.
        let _ = self.0.recv_timeout(patience);
    }
}

/// Starts a thread that opens an rsocket and relays it. Returns what `open` reports on its way.
fn spawn<T: Send + 'static>(
    far: Arc<Socket>,
    beside: Option<Beside>,
    permit: Option<AcceptPermit>,
    open: impl FnOnce(&Socket, &dyn Fn(T)) -> io::Result<Rsocket> + Send + 'static,
) -> io::Result<(T, Relay)> {
    let ((reporter, reports), (running, ended)) = (mpsc::channel(), mpsc::channel());
    crate::sys::thread::spawn("rdmarpc-rsocket", move || {
        let _held = (running, permit);
        let opened = open(&far, &|report| drop(reporter.send(Ok(report))));
        let remote = opened.map_err(|error| drop(reporter.send(Err(error))));
        if let Ok(Err(error)) = remote.as_ref().map(|remote| relay(remote, &far, beside))
            && !matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
        {
            log::error!("an rsocket failed: {error}");
        }
        // Before the rsocket is closed, which waits long for a peer that has died.
        let _ = far.shutdown(Shutdown::Both);
    })?;
    let report = reports.recv_timeout(CONNECT_TIMEOUT).map_err(|_| ErrorKind::TimedOut)??;
    Ok((report, Relay(ended)))
}

/// `None` if the operation would have had to wait.
fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

/// Only the first to connect is heard, so a stranger can spoil an offer but not take it up.
fn admit(listener: &Rsocket, token: Token, far: &Socket) -> io::Result<Rsocket> {
    // `rpoll` misses a listener's connection if librdmacm's own thread has seen it first, so this
    // naps instead, for longer as the client fails to come.
    let start = Instant::now();
    let wait = || {
        let nap = (start.elapsed() / 8).max(Duration::from_micros(200));
        let closed = sys::wait_for(far.as_raw_fd(), POLLIN, Some(Instant::now() + nap))?;
        let given_up = closed || start.elapsed() > CONNECT_TIMEOUT;
        if given_up { Err(io::Error::from(ErrorKind::TimedOut)) } else { Ok(()) }
    };
    let remote = loop {
        wait()?;
        if let Some(remote) = unless_blocked(listener.accept())? {
            break remote;
        }
    };
    let (mut shown, mut len) = (Token([0; 16]), 0);
    while len < shown.0.len() {
        match unless_blocked(remote.receive(&mut shown.0[len..]))? {
            Some(0) => return Err(ErrorKind::ConnectionReset.into()),
            Some(more) => len += more,
            None => wait()?,
        }
    }
    if shown != token {
        log::error!("refused an rsocket whose token is not valid");
        return Err(ErrorKind::PermissionDenied.into());
    }
    Ok(remote)
}

/// One direction of a relay.
struct Direction {
    bytes: Vec<u8>,
    held: Range<usize>,
}

impl Direction {
    /// Moves bytes on; false if none could be. The end of the source is `ConnectionReset`.
    fn step(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
        write: impl FnOnce(&[u8]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        if self.held.is_empty() {
            match unless_blocked(read(&mut self.bytes))? {
                Some(0) => return Err(ErrorKind::ConnectionReset.into()),
                Some(len) => self.held = 0..len,
                None => return Ok(false),
            }
        }
        let written = unless_blocked(write(&self.bytes[self.held.clone()]))?;
        Ok(written.map(|len| self.held.start += len).is_some())
    }

    /// What to wait for at its source, and at its destination.
    fn needs(&self) -> (libc::c_short, libc::c_short) {
        if self.held.is_empty() { (POLLIN, 0) } else { (0, POLLOUT) }
    }
}

/// Copies both ways until either side ends, or the connection `beside` has and nothing more has come.
fn relay(remote: &Rsocket, mut far: &Socket, mut beside: Option<Beside>) -> io::Result<()> {
    let mut tcp = beside.as_ref().map(|it| sys::interest(it.tcp.as_raw_fd(), libc::POLLRDHUP));
    let mut cut = false;
    let [mut out, mut back] = [(); 2].map(|()| Direction { bytes: vec![0; BUFFER], held: 0..0 });
    loop {
        let mut on_traffic = || beside.as_mut().map_or(Ok(()), |beside| (beside.on_traffic)());
        let send = |bytes: &[u8]| on_traffic().and_then(|()| remote.send(bytes));
        let sent = out.step(|bytes| far.read(bytes), send)?;
        let deliver = |bytes: &[u8]| {
            // A server that has replied and gone has still replied.
            let _ = on_traffic();
            far.send_with_flags(bytes, libc::MSG_NOSIGNAL)
        };
        if !(back.step(|bytes| remote.receive(bytes), deliver)? || sent) {
            let (out, back) = (out.needs(), back.needs());
            if cut && back.0 == POLLIN {
                return Ok(());
            }
            // A hang-up is always reported, so an end that is not needed is not watched.
            let ends =
                [sys::interest(far.as_raw_fd(), out.0 | back.1), remote.interest(back.0 | out.1)];
            let needed = ends.into_iter().filter(|end| end.events != 0);
            let mut fds: SmallVec<[_; 3]> = tcp.into_iter().chain(needed).collect();
            poll(&mut fds)?;
            cut |= tcp.take_if(|_| fds[0].revents != 0).is_some();
        }
    }
}

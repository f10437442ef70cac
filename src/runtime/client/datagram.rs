//! Calls on a datagram socket, sent again until they are answered.

mod search;
mod window;

use super::waiters::{Interests, Source, Waiters};
use super::{Calls, Channel, Encode, Marking, Turn, unencodable};
use crate::abi::error::RpcError;
use crate::abi::{RPC_CANTRECV, RPC_CANTSEND};
use crate::message::{Bounded, Encoder, Message};
use crate::pool::Heap;
use crate::proto::client::{self, Call, Location, Marks, Occasion, Outcome, Overlap, PendingCalls};
use crate::sys::socket::Borrowed;
use crate::sys::sync::{Inherit, ProcessMutex, replace_inherited};
use crate::sys::{self, Time, datagram, inherited_mutex};
use crate::wire::control::Notice;
use crate::wire::mark::Mark;
use crate::wire::rpc::Xid;
use libc::pollfd;
use rustc_hash::FxHashMap;
use search::Search;
use socket2::SockAddr;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::Duration;
use window::Window;

const DEFAULT_RETRY: Duration = Duration::from_secs(15);
/// A socket that calls more servers than this begins its marks anew.
const MOST_SERVERS: usize = 64;

/// What the program has set on a handle. A call keeps those that it was made with.
#[derive(Clone)]
struct Settings {
    server: SockAddr,
    receive_size: usize,
    retry: Duration,
    /// The socket is to be connected.
    connect: bool,
    /// What this finds takes the place of `server`. Calls wait for it.
    search: Option<Search>,
}

impl Settings {
    fn is_searching(&self) -> bool {
        self.search.as_ref().is_some_and(Search::is_under_way)
    }
}

/// A call that is to be sent, or sent again.
struct Kept {
    bytes: Vec<u8>,
    settings: Arc<Settings>,
    /// When it is sent again; `None` until it has been sent.
    due: Option<Time>,
    /// With the xid before it.
    mark: Option<(Mark, Xid)>,
}

/// What one server has been shown. No control call goes by UDP, so marks are all that it learns.
#[derive(Default)]
struct Shown {
    marks: Marks,
    /// A call has timed out, and its reply may yet be made.
    is_overdue: bool,
    last_answered: Option<Xid>,
}

#[derive(Default)]
struct Outgoing {
    calls: FxHashMap<Xid, Kept>,
    schedule: BTreeSet<(Time, Xid)>,
    /// The calls that wait for the window, in the order made, and some that have ended.
    waiting: VecDeque<Xid>,
    window: Window,
}

impl Outgoing {
    fn add(&mut self, xid: Xid, call: Kept) {
        match call.due {
            Some(due) => _ = self.schedule.insert((due, xid)),
            None => self.waiting.push_back(xid),
        }
        self.calls.insert(xid, call);
    }

    fn remove(&mut self, xid: Xid) -> Option<Kept> {
        self.window.remove(xid);
        let call = self.calls.remove(&xid)?;
        if let Some(due) = call.due {
            self.schedule.remove(&(due, xid));
        }
        Some(call)
    }

    /// When there will be something to send.
    fn timer(&self) -> Option<Time> {
        let opens = self.waiting.front().map(|xid| match self.calls.get(xid) {
            Some(call) if call.settings.is_searching() => Time::now() + search::NAP,
            _ => self.window.opens(),
        });
        self.schedule.first().map(|(due, _)| *due).into_iter().chain(opens).min()
    }
}

struct Exchange {
    fd: RawFd,
    /// The largest of the handles'.
    receive_size: usize,
    /// The server of every handle, unless they have differed. Only its consent to overlap counts.
    sole_server: Option<SockAddr>,
    /// Whom the socket has been connected to.
    peer: Option<SockAddr>,
    calls: PendingCalls,
    overlap: Overlap,
    shown: FxHashMap<SockAddr, Shown>,
    outgoing: Outgoing,
}

inherited_mutex! {
    /// By descriptor, with the socket's inode. Handles on one socket share its waiters, so that none
    /// takes another's replies.
    fn sockets() -> BTreeMap<RawFd, (u64, Weak<Waiters<Exchange>>)> = BTreeMap::new();
}

/// A handle's share in a socket.
pub struct Datagram {
    fd: RawFd,
    send_size: usize,
    settings: ProcessMutex<Arc<Settings>>,
    waiters: Arc<Waiters<Exchange>>,
}

impl Inherit for Arc<Settings> {
    /// They are replaced whole, and so are never found half changed.
    fn inherit(&mut self, _: bool) {}
}

impl Datagram {
    pub fn new(fd: RawFd, server: SockAddr, send_size: usize, receive_size: usize) -> Self {
        datagram::report_errors(fd);
        // As libtirpc does; programs that share the socket see it.
        let _ = Borrowed::new(fd).set_nonblocking(true);
        let waiters = Self::waiters_of(fd, &server);
        let mut shared = waiters.lock();
        shared.source.receive_size = shared.source.receive_size.max(receive_size);
        drop(shared);
        let settings = Settings {
            server: server.clone(),
            receive_size,
            retry: DEFAULT_RETRY,
            connect: false,
            search: None,
        };
        let handle = Self { fd, send_size, settings: ProcessMutex::new(settings.into()), waiters };
        handle.note_server(server);
        handle
    }

    fn waiters_of(fd: RawFd, server: &SockAddr) -> Arc<Waiters<Exchange>> {
        // A bad descriptor fails the first call.
        let inode = rustix::fs::fstat(&*Borrowed::new(fd)).map_or(0, |status| status.st_ino);
        let mut sockets = sockets();
        let known = sockets.get(&fd).filter(|(known, _)| *known == inode);
        let waiters = known.and_then(|(_, shared)| shared.upgrade()).unwrap_or_else(|| {
            Arc::new(Waiters::new(Exchange {
                fd,
                receive_size: 0,
                sole_server: Some(server.clone()),
                peer: None,
                calls: PendingCalls::default(),
                overlap: Overlap::default(),
                shown: FxHashMap::default(),
                outgoing: Outgoing::default(),
            }))
        });
        sockets.insert(fd, (inode, Arc::downgrade(&waiters)));
        waiters
    }

    /// Withdraws a consent to overlap that was another server's.
    fn note_server(&self, server: SockAddr) {
        let mut shared = self.waiters.lock();
        if shared.source.sole_server.as_ref() != Some(&server) {
            shared.source.sole_server = (Arc::strong_count(&self.waiters) == 1).then_some(server);
            shared.source.overlap.hear(Ok(false));
            drop(shared);
            // This has the next call wait for its turn.
            self.waiters.overlap(None);
        }
    }

    fn change(&self, change: impl FnOnce(&mut Settings)) {
        let mut settings = self.settings.lock();
        let mut changed = Settings::clone(&settings);
        change(&mut changed);
        drop(std::mem::replace(&mut *settings, changed.into()));
    }

    pub fn retry(&self) -> Duration {
        self.settings.lock().retry
    }

    pub fn set_retry(&self, retry: Duration) {
        self.change(|settings| settings.retry = retry);
    }

    pub fn set_connect(&self, connect: bool) {
        self.change(|settings| settings.connect = connect);
    }

    pub fn set_server(&self, server: SockAddr) {
        self.note_server(server.clone());
        self.change(|settings| (settings.server, settings.search) = (server, None));
    }

    pub fn server(&self) -> SockAddr {
        self.settings().server.clone()
    }

    /// Has calls wait for the address that `find` gives on another thread. Without one they keep the old.
    pub fn search(&self, find: impl FnOnce() -> Option<SockAddr> + Send + 'static) {
        if !self.settings().is_searching() {
            let search = Search::start(find).ok();
            self.change(|settings| settings.search = search);
        }
    }

    /// With what a search has found by now.
    fn settings(&self) -> Arc<Settings> {
        let settings = self.settings.lock().clone();
        let Some(ended) = settings.search.as_ref().filter(|search| !search.is_under_way()) else {
            return settings;
        };
        self.set_server(ended.found().unwrap_or_else(|| settings.server.clone()));
        self.settings.lock().clone()
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let mut sockets = sockets();
        if sockets.get(&self.fd).is_some_and(|(_, shared)| shared.strong_count() == 0) {
            sockets.remove(&self.fd);
        }
    }
}

impl Exchange {
    fn shown_to(&mut self, server: &SockAddr) -> &mut Shown {
        if self.shown.len() >= MOST_SERVERS && !self.shown.contains_key(server) {
            self.shown.clear();
        }
        self.shown.entry(server.clone()).or_default()
    }

    /// Sends a new call, or has it wait for the window. Nothing would take a one-way call out of
    /// that, so it leaves at once.
    fn submit(&mut self, call: &Call, kept: Kept) -> io::Result<()> {
        let (xid, Outgoing { waiting, window, .. }) = (call.header.xid, &mut self.outgoing);
        if call.is_one_way() {
            self.transmit(&kept)
        } else if waiting.is_empty()
            && kept.settings.search.is_none()
            && window.admit(xid, kept.bytes.len(), self.calls.now)
        {
            self.send(xid, kept)
        } else {
            self.outgoing.add(xid, kept);
            self.send_waiting();
            Ok(())
        }
    }

    fn send_waiting(&mut self) {
        while let Some(&xid) = self.outgoing.waiting.front() {
            let Outgoing { calls, waiting, window, .. } = &mut self.outgoing;
            let is_unsent = |call: &&Kept| call.due.is_none() && self.calls.location(xid).is_some();
            let Some(call) = calls.get(&xid).filter(is_unsent) else {
                waiting.pop_front();
                continue;
            };
            // Collecting a reply does not read the clock.
            self.calls.now = self.calls.now.max(Time::now());
            if call.settings.is_searching() || !window.admit(xid, call.bytes.len(), self.calls.now)
            {
                return;
            }
            waiting.pop_front();
            let mut call = calls.remove(&xid).expect("just found");
            if let Some(server) = call.settings.search.as_ref().and_then(Search::found) {
                Arc::make_mut(&mut call.settings).server = server;
            }
            self.send_or_fail(xid, call);
        }
    }

    fn send_or_fail(&mut self, xid: Xid, call: Kept) {
        if let Err(error) = self.send(xid, call) {
            self.outgoing.window.remove(xid);
            self.calls.deliver(xid, Err(RpcError::io(RPC_CANTSEND, &error).into()));
        }
    }

    /// Sends a call, and again in due time.
    fn send(&mut self, xid: Xid, mut call: Kept) -> io::Result<()> {
        self.transmit(&call)?;
        // Zero would never let the caller sleep.
        call.due = Some(self.calls.now + call.settings.retry.max(Duration::from_millis(1)));
        self.outgoing.add(xid, call);
        Ok(())
    }

    fn transmit(&mut self, call: &Kept) -> io::Result<()> {
        let Settings { server, connect, .. } = &*call.settings;
        // A retransmission must not take the socket back from a later call's server.
        if *connect && call.due.is_none() && self.peer.as_ref() != Some(server) {
            Borrowed::new(self.fd).connect(server)?;
            self.peer = Some(server.clone());
        }
        let to = Some(server).filter(|_| !connect || self.peer.as_ref() != Some(server));
        datagram::send(self.fd, &[call.bytes[..].into()], to, &[]).or_else(|error| {
            // A send too reports what became of an earlier datagram.
            let unreachable = datagram::take_errors(self.fd);
            if unreachable.is_empty() || is_among(server, &unreachable) {
                return Err(error);
            }
            self.fail_calls_to(&unreachable, &error);
            datagram::send(self.fd, &[call.bytes[..].into()], to, &[])
        })
    }

    /// An error that names no server is the socket's, and fails every call.
    fn fail_calls_to(&mut self, unreachable: &[SockAddr], error: &io::Error) {
        let error = RpcError::io(RPC_CANTRECV, error);
        let is_hit = |call: &Kept| is_among(&call.settings.server, unreachable);
        if unreachable.is_empty() || self.outgoing.calls.values().all(is_hit) {
            return self.calls.fail_all(&error);
        }
        for (&xid, _) in self.outgoing.calls.iter().filter(|(_, call)| is_hit(call)) {
            self.calls.deliver(xid, Err(error.clone().into()));
        }
    }

    fn receive(&mut self) -> io::Result<bool> {
        let mut reply = Heap::with_capacity(self.receive_size)?;
        let Some(received) = datagram::receive(self.fd, reply.unfilled(), &mut [])? else {
            return Ok(false);
        };
        // SAFETY: the kernel has written that many bytes.
        unsafe { reply.set_len(received.len) };
        let xid = reply.first_chunk().map(|xid| Xid(u32::from_be_bytes(*xid)));
        if let Some(call) = xid.and_then(|xid| self.outgoing.calls.get(&xid)) {
            // SAFETY: it is no longer than before.
            unsafe { reply.set_len(received.len.min(call.settings.receive_size)) };
        }
        let reply = Message::from(reply);
        match (Notice::read(reply.head()), reply.xid()) {
            (Some(Notice::Workers(workers)), _) => {
                self.overlap.hear(Ok(workers && self.sole_server.is_some()))
            }
            (_, Some(xid)) => {
                // Either datagram of a mark may be lost or overtaken, unless both are answered in turn.
                if let Some(Kept { mark, settings, .. }) = self.outgoing.calls.get(&xid)
                    && let Some(shown) = self.shown.get_mut(&settings.server)
                    && let Some(answered) = shown.last_answered.replace(xid)
                    && let Some((mark, _)) = mark.filter(|(_, previous)| *previous == answered)
                {
                    shown.marks.confirm(mark);
                }
                self.outgoing.window.note_reply(xid, reply.len());
                self.calls.deliver(xid, Ok(reply));
                self.send_waiting();
            }
            _ => {}
        }
        Ok(true)
    }
}

/// The kernel sends to this host what is addressed to no host.
fn is_among(server: &SockAddr, destinations: &[SockAddr]) -> bool {
    let parts =
        |address: &SockAddr| address.as_socket().map(|at| (at.ip().to_canonical(), at.port()));
    destinations.iter().any(|destination| match (parts(server), parts(destination)) {
        (Some((ip, port)), Some(to)) => port == to.1 && (ip == to.0 || ip.is_unspecified()),
        _ => true,
    })
}

impl Inherit for Exchange {
    fn inherit(&mut self, intact: bool) {
        replace_inherited(&mut self.calls, PendingCalls::default(), intact);
        replace_inherited(&mut self.outgoing, Outgoing::default(), intact);
        if !intact {
            replace_inherited(&mut self.shown, FxHashMap::default(), intact);
        }
    }
}

impl Source for Exchange {
    fn calls(&mut self) -> &mut PendingCalls {
        &mut self.calls
    }

    fn overlap(&mut self) -> &mut Overlap {
        &mut self.overlap
    }

    fn poll(&mut self) -> bool {
        self.receive().unwrap_or_else(|error| {
            self.fail_calls_to(&datagram::take_errors(self.fd), &error);
            true
        })
    }

    fn arm(&mut self) -> Interests {
        let timer = self.outgoing.timer();
        Interests { fds: [sys::interest(self.fd, libc::POLLIN)][..].into(), timer }
    }

    fn attend(&mut self, fds: &[pollfd]) {
        if fds[0].revents != 0 && !self.poll() {
            datagram::take_errors(self.fd);
        }
        self.write();
    }

    fn write(&mut self) -> Option<Time> {
        while let Some(&(due, xid)) = self.outgoing.schedule.first()
            && due <= self.calls.now
        {
            self.outgoing.schedule.pop_first();
            if self.calls.deadline(xid).is_some_and(|deadline| self.calls.now < deadline)
                && let Some(call) = self.outgoing.calls.remove(&xid)
            {
                self.send_or_fail(xid, call);
            }
        }
        self.send_waiting();
        self.outgoing.timer()
    }

    fn finish(&mut self, slot: client::SlotIndex) -> Outcome {
        let call = self.calls.slots[slot].call;
        let kept = self.outgoing.remove(call.header.xid);
        let removed = self.calls.remove(slot);
        if let Some(kept) = kept.filter(|_| removed.abandoned.is_some()) {
            // To its caller, a timeout means that it has been sent.
            if call.is_patient() && kept.due.is_none() && kept.settings.search.is_none() {
                let _ = self.transmit(&kept);
            }
            let shown = self.shown_to(&kept.settings.server);
            shown.is_overdue = true;
            shown.marks.begin_again();
        }
        self.send_waiting();
        removed.outcome
    }

    fn status(&self) -> (&'static CStr, String) {
        (c"udp", "datagram handles are not upgraded".into())
    }
}

impl Channel for Datagram {
    fn next_mark(&self, one_way: bool, asynchronous: bool) -> Option<Marking<'_>> {
        let (turn, settings) = (self.waiters.marking.take(), self.settings.lock().clone());
        let Exchange { calls, overlap, shown, .. } = &self.waiters.lock().source;
        let mark = shown.get(&settings.server).and_then(|shown| {
            let occasion = Occasion {
                one_way,
                follows_unanswered: shown.is_overdue || calls.any_unanswered(),
                may_be_overlapped: asynchronous || overlap.is_allowed(),
            };
            shown.marks.next(None, occasion)
        });
        (!overlap.has_own_xids).then_some(Marking { mark, turn })
    }

    fn start(&self, call: &Call, encode: Encode, _marking: Option<Turn>) -> Result<(), RpcError> {
        let message =
            Encoder::run(&Bounded(self.send_size), encode).map_err(|_| unencodable(None))?;
        let settings = self.settings();
        let (xid, mut shared) = (call.header.xid, self.waiters.lock_now());
        if !shared.source.calls.add(call, Location::OnSocket) {
            return Err(client::duplicate_xid());
        }
        let mark = shared.source.shown_to(&settings.server).marks.note_sent(xid);
        let kept = Kept { bytes: message.to_vec(), settings, due: None, mark };
        if let Err(error) = shared.source.submit(call, kept) {
            let _ = shared.source.calls.slots.find(xid).map(|slot| shared.source.finish(slot));
            return Err(RpcError::io(RPC_CANTSEND, &error));
        }
        self.waiters.started(&mut shared, call);
        Ok(())
    }

    fn calls(&self) -> &dyn Calls {
        &*self.waiters
    }

    fn fd(&self) -> Option<RawFd> {
        Some(self.fd)
    }

    fn as_datagram(&self) -> Option<&Datagram> {
        Some(self)
    }
}

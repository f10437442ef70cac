//! Looking, before a call, whether the server has gone or the program has replaced the socket.

use super::Transports;
use crate::config::Transport;
use crate::runtime::client::connection::{note_new_socket, try_inode_of};
use crate::sys::{self, Time};
use libc::POLLIN;
use std::time::Duration;

/// A connection that has been heard from this lately is not checked before a call. No server restarts
/// so fast.
const TRUSTED: Duration = Duration::from_micros(200);
/// How often the calls on a link look whether the program has put another socket under the descriptor.
const SOCKET_INTERVAL: Duration = Duration::from_millis(2);

impl Transports {
    /// Looks whether a call would still reach the socket's server by the link. `reads` is false if another
    /// thread waits on that.
    pub fn check_socket(&mut self, reads: bool) {
        let now = self.session.calls.now;
        if now < self.next_socket_check || !self.may_miss_new_socket() {
            return;
        }
        // Only shared memory can tell afterwards whether a server that has gone had read a call.
        if !self.follow_socket()
            && reads
            && self.stream.is_some()
            && self.session.last_answer + SOCKET_INTERVAL < now
            && let Some(link) = self.link.as_mut().filter(|it| it.transport() == Transport::Rdma)
        {
            let mut fds = link.descriptors().map(|fd| sys::interest(fd, POLLIN));
            if sys::poll(&mut fds, Some(now.instant())).is_ok_and(|ready| ready > 0) {
                self.read_link();
            }
        }
        self.next_socket_check = Time::now() + SOCKET_INTERVAL;
        self.event(|_, _| ());
    }

    /// Starts afresh if the program has put another socket under the descriptor, which is true.
    #[cold]
    pub(super) fn follow_socket(&mut self) -> bool {
        let Some(stream) = self.stream.as_deref_mut().filter(|_| !self.session.is_disconnected())
        else {
            return false;
        };
        let inode = try_inode_of(stream.outbox.fd()).unwrap_or(stream.inode);
        if std::mem::replace(&mut stream.inode, inode) == inode {
            return false;
        }
        note_new_socket(stream.outbox.fd());
        self.forget_stream();
        if let Some(stream) = &mut self.stream {
            stream.reopen(None);
        }
        self.session.stream_replaced(&mut self.link);
        true
    }

    /// Looks whether the server has gone, so that the next call is not lost with the connection.
    /// `reads` is false if another thread waits on the link, and will notice.
    pub fn check_connection(&mut self, reads: bool) {
        let now = self.session.calls.now;
        let Some(recovery) = self.recovery.as_mut().filter(|it| it.checked + TRUSTED < now) else {
            return;
        };
        recovery.checked = now;
        if self.session.is_disconnected() {
        } else if self.has_stream_ended() {
            while self.read_stream() {}
        } else if reads && self.stream.is_none() {
            self.read_link();
        }
        self.event(|_, _| ());
    }

    /// Takes all that the link holds, and the news of its end.
    fn read_link(&mut self) {
        self.acknowledge_link();
        while self.session.poll_link(&mut self.link) {}
    }
}

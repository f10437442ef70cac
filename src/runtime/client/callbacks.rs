//! Waiting for calls from the server, and answering them.
//!
//! A thread that waits for callbacks reads the connection only while no call is being made. Otherwise
//! each reply would have to be handed from it to its caller.

use super::SharedConnection;
use super::connection::{Connection, ENCODING_NAP};
use super::transports::Transports;
use super::waiters::Guard;
use crate::abi::RPC_CANTRECV;
use crate::abi::error::RpcError;
use crate::message::Message;
use crate::proto::client::HandleId;
use crate::rpcbind::Service;
use crate::runtime::server::reverse::Caller;
use crate::runtime::stream::STALL;
use crate::sys::Time;
use crate::sys::sync::Event;
use crate::wire::rpc::Xid;
use std::ffi::CStr;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// While calls are being made, it looks this often whether they have stopped.
const WATCH: Duration = Duration::from_millis(1);
/// And this often whether one has made a new connection.
const WATCH_DISCONNECTED: Duration = Duration::from_millis(20);

pub struct Callback {
    pub message: Message,
    /// Of the connection that it came by.
    pub generation: u64,
}

impl SharedConnection {
    /// Accepts callbacks, and says whether `handle` runs those of `service`.
    pub fn set_served(&self, handle: HandleId, service: Service, is_served: bool) {
        let mut shared = self.connection.waiters.lock_now();
        shared.source.event(|session, link| {
            session.accept_callbacks(link);
            session.set_served(handle, (service.program, service.version), is_served);
        });
        self.connection.waiters.publish(&mut shared);
    }

    pub fn stop_serving(&self, handle: HandleId) {
        let mut shared = self.connection.waiters.lock_now();
        shared.source.event(|session, _| session.stop_serving(handle));
        self.connection.waiters.publish(&mut shared);
    }

    /// `None` if there is none for `handle` by the deadline.
    pub fn next_callback(
        &self,
        handle: HandleId,
        deadline: Time,
    ) -> Result<Option<Callback>, RpcError> {
        let waiters = &self.connection.waiters;
        let (mut shared, failure) =
            (waiters.lock_now(), |error| RpcError::io(RPC_CANTRECV, &error));
        let mut made = None;
        loop {
            if !shared.source.session.has_callback_for(handle) && !shared.has_leader() {
                shared.drain();
                if !shared.source.session.has_callback_for(handle) {
                    shared.poll_descriptors();
                }
            }
            let Transports { session, generation, .. } = &mut shared.source;
            let next = session
                .next_callback(handle)
                .map(|message| Callback { message, generation: *generation });
            waiters.publish(&mut shared);
            let session = &shared.source.session;
            if next.is_some() || deadline <= Time::now() && !session.has_failed() {
                return Ok(next);
            }
            session.check()?;
            let is_quiet = made.replace(session.calls.made()) == made && !session.is_disconnected();
            if is_quiet && !shared.has_leader() {
                let pending = |Transports { session, .. }: &mut Transports| {
                    let is_up = !session.has_failed() && !session.is_disconnected();
                    let is_idle =
                        !session.has_callback_for(handle) && made == Some(session.calls.made());
                    (is_up && is_idle).then_some(deadline)
                };
                waiters.wait_until(&mut shared, pending).map_err(failure)?;
            } else if !session.has_callback_for(handle) {
                let nap = if session.is_disconnected() { WATCH_DISCONNECTED } else { WATCH };
                let (woken, until) = (Arc::new(Event::default()), deadline.min(Time::now() + nap));
                shared.source.listeners.push(woken.clone());
                let waited = shared.unlocked(|| woken.wait_cancellably(Some(until)));
                shared.source.listeners.retain(|listener| !Arc::ptr_eq(listener, &woken));
                waited.map_err(failure)?;
            }
        }
    }

    /// The way back for the callbacks of one generation.
    pub fn caller(&self, generation: u64) -> Box<dyn Caller> {
        Box::new(Server { connection: Arc::downgrade(&self.connection), generation })
    }
}

struct Server {
    connection: Weak<Connection>,
    generation: u64,
}

impl Server {
    /// Waits until the stream has taken its first `end` bytes. It reads meanwhile, because a server
    /// reads no more from a client that leaves replies unread.
    fn await_written(
        &self,
        connection: &Connection,
        shared: &mut Guard<Transports>,
        end: u64,
    ) -> io::Result<()> {
        let written = || connection.outbox.as_ref().map_or(end, |outbox| outbox.progress().0);
        let mut progress = (written(), Time::now());
        loop {
            // Nothing wakes this thread when another has written the bytes.
            let until = Time::now() + ENCODING_NAP;
            let pending = |source: &mut Transports| {
                let is_up = source.generation == self.generation && !source.session.has_failed();
                (is_up && source.backlog() > 0 && written() < end).then_some(until)
            };
            // A thread that has been cancelled leaves the rest to the next.
            if connection.waiters.wait_until(shared, pending).unwrap_or(true) {
                return Ok(());
            } else if written() != progress.0 || shared.source.session.calls.is_held() {
                progress = (written(), Time::now());
            } else if Time::now() > progress.1 + STALL {
                return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
            }
        }
    }
}

impl Caller for Server {
    fn answer(&self, xid: Xid, reply: Option<Message>) -> bool {
        let Some(connection) = self.connection.upgrade() else { return false };
        let mut shared = connection.waiters.lock_now();
        let accepted = || connection.outbox.as_ref().map(|outbox| outbox.progress().1);
        let before = accepted();
        let is_sent = shared.source.generation == self.generation
            && shared.source.event(|session, link| session.answer_callback(link, xid, reply));
        // No thread is sure to finish it.
        if let Some(end) = accepted().filter(|&end| Some(end) != before)
            && let Err(error) = self.await_written(&connection, &mut shared, end)
            && shared.source.generation == self.generation
        {
            shared.source.note_written(Err(error));
            shared.source.event(|_, _| ());
        }
        connection.waiters.publish(&mut shared);
        is_sent
            && shared.source.generation == self.generation
            && !shared.source.session.has_failed()
    }

    fn transport(&self) -> &'static CStr {
        let connection = self.connection.upgrade();
        connection.map_or(c"tcp", |it| it.waiters.lock().source.session.upgrade.transport().name())
    }
}

//! Going from a connection that has ended to the next: the attempts, and the program's routines.

use super::Transports;
use crate::proto::client::{Action, ConnectionEvent, DEFAULT_SILENCE, HandleId};
use crate::runtime::client::background::Background;
use crate::runtime::client::connection::{inode_of, note_new_socket};
use crate::runtime::client::reconnect::{self, Connected};
use crate::runtime::client::socket_settings::{SocketSettings, Source, set_keepalive};
use crate::runtime::client::{Observer, ServerName, Target};
use crate::runtime::stream::Backlog;
use crate::sys::Time;
use crate::sys::socket::Borrowed;
use crate::{log, stats};
use socket2::SockAddr;
use std::io;
use std::net::Shutdown;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

type Outcome = io::Result<(Connected, SockAddr)>;

enum Task {
    Attempt(Background<Outcome>),
    /// It tells whether the program accepts the connection.
    Notification(Background<bool>),
}

pub struct Recovery {
    target: Target,
    source: Source,
    silence: Duration,
    /// The program has not asked TCP for keep-alive probes itself.
    sets_keepalive: bool,
    observers: Vec<Arc<Observer>>,
    task: Option<Task>,
    /// When the connection was last checked.
    pub checked: Time,
    /// Calls that a forked child could not send on its parent's connection.
    pub batch: Option<Backlog>,
}

impl Recovery {
    pub fn for_child(&self) -> Self {
        Self {
            target: self.target.clone(),
            observers: self.observers.clone(),
            task: None,
            batch: None,
            ..*self
        }
    }

    /// It is readable when work in the background has ended.
    pub fn descriptor(&self) -> Option<RawFd> {
        Some(match self.task.as_ref()? {
            Task::Attempt(attempt) => attempt.descriptor(),
            Task::Notification(notification) => notification.descriptor(),
        })
    }
}

impl Transports {
    fn fd(&self) -> Option<RawFd> {
        self.stream.as_ref().map(|stream| stream.outbox.fd())
    }

    /// Has it go on with a new connection whenever the last has ended. The first `target` holds.
    pub fn start_reconnecting(&mut self, target: Target) {
        let fd = self.fd();
        let recovery = self.recovery.get_or_insert_with(|| {
            let has_keepalive = |fd| Borrowed::new(fd).keepalive().unwrap_or(true);
            Box::new(Recovery {
                source: fd.map(|fd| Source::of(fd, &target.address)).unwrap_or_default(),
                target,
                silence: DEFAULT_SILENCE,
                sets_keepalive: fd.is_some_and(|fd| !has_keepalive(fd)),
                observers: Vec::new(),
                task: None,
                checked: Time::ZERO,
                batch: None,
            })
        });
        if self.session.is_reconnecting() {
            return;
        }
        let (silence, notifies) = (recovery.silence, !recovery.observers.is_empty());
        self.set_keepalive(silence);
        self.event(|session, link| {
            session.set_reconnecting(link, true);
            session.set_silence_limit(silence);
            session.set_notifying(notifies);
        });
    }

    pub fn stop_reconnecting(&mut self) {
        self.set_keepalive(Duration::ZERO);
        self.event(|session, link| session.set_reconnecting(link, false));
    }

    pub fn set_silence(&mut self, limit: Duration) {
        if let Some(recovery) = &mut self.recovery {
            recovery.silence = limit;
        }
        self.set_keepalive(limit);
        self.session.set_silence_limit(limit);
    }

    fn set_keepalive(&self, silence: Duration) {
        if let Some(fd) =
            self.fd().filter(|_| self.recovery.as_ref().is_some_and(|it| it.sets_keepalive))
        {
            set_keepalive(fd, silence);
        }
    }

    /// Later attempts go there.
    pub fn redirect(&mut self, name: ServerName) {
        if let Some(recovery) = &mut self.recovery {
            (recovery.target.name, recovery.target.has_moved) = (name, true);
        }
    }

    /// That of the latest connection, if there has been reconnection to change it.
    pub fn server(&self) -> Option<SockAddr> {
        self.recovery.as_ref().map(|recovery| recovery.target.address.clone())
    }

    /// Returns the observer that `handle` had before.
    pub fn set_observer(
        &mut self,
        handle: HandleId,
        new: Option<Observer>,
    ) -> Option<Arc<Observer>> {
        let observers = &mut self.recovery.as_mut()?.observers;
        let old = observers.extract_if(.., |observer| observer.handle == handle).last();
        observers.extend(new.map(Arc::new));
        self.session.set_notifying(!observers.is_empty());
        old
    }

    /// Whether this thread is running the program's routines for this connection.
    pub fn is_in_notification(&self) -> bool {
        let task = self.recovery.as_ref().and_then(|recovery| recovery.task.as_ref());
        matches!(task, Some(Task::Notification(notification)) if notification.is_this_thread())
    }

    #[cold]
    pub(super) fn disconnect(&mut self) {
        log::info!("client of {}: disconnected", self.session.upgrade.ends.peer_name());
        self.forget_stream();
        if let Some(fd) = self.fd() {
            // That wakes a leader.
            let _ = Borrowed::new(fd).shutdown(Shutdown::Both);
        }
    }

    /// Performs a child's actions. If it is disconnected, the parent may yet go on with the socket.
    pub(super) fn leave_parents_socket(&mut self) {
        if self.session.is_disconnected() {
            self.session.actions.retain(|action| !matches!(action, Action::Disconnected));
            self.forget_stream();
        }
        self.perform();
    }

    /// For a new connection that the program has accepted, before its other calls.
    fn send_batch(&mut self) {
        let batch = self.recovery.as_mut().and_then(|recovery| recovery.batch.take());
        if let Some((stream, batch)) = self.stream.as_ref().zip(batch) {
            stream.outbox.restore_batch(batch);
            self.flush();
        }
    }

    fn set_task(&mut self, task: Option<Task>) {
        let old = self.recovery.as_mut().and_then(|it| std::mem::replace(&mut it.task, task));
        self.closed.extend(old.map(|old| Box::new(old) as _));
    }

    #[cold]
    pub(super) fn reconnect(&mut self) {
        let Some(recovery) = &self.recovery else { return };
        let target = recovery.target.clone();
        let settings = self.fd().map(|fd| SocketSettings::take_from(fd, recovery.source));
        let connect = move || reconnect::connect(&target, settings.as_ref());
        match Background::start("rdmarpc-connect", connect) {
            Ok(attempt) => self.set_task(Some(Task::Attempt(attempt))),
            Err(error) => self.session.reconnect_failed(reconnect::failure(error)),
        }
    }

    #[cold]
    pub(super) fn notify(&mut self, event: ConnectionEvent) {
        let Some(recovery) = &self.recovery else { return };
        let observers = recovery.observers.clone();
        // Each is told, even after one has refused.
        let tell = move || observers.iter().filter(|observer| !observer.tell(event)).count() == 0;
        match Background::start("rdmarpc-notify", tell) {
            Ok(notification) => self.set_task(Some(Task::Notification(notification))),
            Err(_) => self.session.notification_failed(),
        }
    }

    #[inline(never)]
    pub(super) fn advance_recovery(&mut self) {
        match self.recovery.as_ref().and_then(|recovery| recovery.task.as_ref()) {
            Some(Task::Attempt(attempt)) => {
                if let Some(outcome) = attempt.outcome() {
                    self.set_task(None);
                    self.finish_attempt(outcome);
                }
            }
            Some(Task::Notification(notification)) => {
                if let Some(accepts) = notification.outcome() {
                    self.set_task(None);
                    if accepts && !self.session.is_disconnected() {
                        self.send_batch();
                    }
                    self.session.notified(&mut self.link, accepts);
                }
            }
            None => {}
        }
        self.event(|session, _| session.reconnect_if_due());
    }

    fn finish_attempt(&mut self, outcome: Outcome) {
        let Some(recovery) = self.recovery.as_mut().filter(|_| self.session.is_disconnected())
        else {
            return;
        };
        let made = outcome.and_then(|(connected, address)| {
            let made = match (connected, self.stream.as_deref_mut()) {
                (Connected::Standard(link, terms), _) => Some((link, terms)),
                (Connected::Stream(new), Some(stream)) => {
                    let fd = stream.outbox.fd();
                    reconnect::replace_socket(fd, &new)?;
                    note_new_socket(fd);
                    stream.inode = inode_of(fd);
                    stream.reopen(
                        recovery.target.name.host.as_ref().filter(|_| recovery.target.has_moved),
                    );
                    recovery.source.follow(&new);
                    None
                }
                (Connected::Stream(_), None) => unreachable!("only a stream has settings for one"),
            };
            self.session.upgrade.ends.peer = address.as_socket();
            (recovery.target.address, recovery.target.has_moved) = (address, false);
            Ok(made)
        });
        match made {
            Ok(made) => {
                stats::RECONNECTIONS.add(1);
                self.inherited = false;
                self.session.reconnected(&mut self.link, made);
                if self.recovery.as_ref().is_some_and(|recovery| recovery.observers.is_empty()) {
                    self.send_batch();
                }
            }
            Err(error) => self.session.reconnect_failed(reconnect::failure(error)),
        }
    }
}

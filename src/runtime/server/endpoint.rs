//! A transport, and where its descriptors are watched.

use super::any_source::AnySource;
use super::reactor::Reactor;
use super::{
    DatagramSocket, Description, Listing, NewService, Parting, Service, Source, Wrapping,
    endpoints, workers,
};
use crate::log;
use crate::sys::Time;
use crate::sys::sync::{Inherit, ProcessMutex, replace_inherited};
use rustix::event::epoll::EventFlags;
use smallvec::SmallVec;
use std::any::Any;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

const UNREGISTERED: usize = usize::MAX;

#[derive(Default)]
struct Placement {
    /// The worker's reactor that has it, if the program's does not.
    worker: Option<Arc<Reactor>>,
    /// What its socket is wanted for, and what the reactor watches it for.
    reads: bool,
    writes: bool,
    watched: Option<EventFlags>,
    /// Its socket is in the program's lists.
    listed: bool,
    others: SmallVec<[(RawFd, EventFlags); 2]>,
    /// It keeps the descriptor of the program's reactor in those lists.
    holds: bool,
    /// That of its link.
    group: Option<Arc<Endpoint>>,
}

impl Inherit for Placement {
    /// The reactors stay with the parent.
    fn inherit(&mut self, intact: bool) {
        let inherited = Self { reads: self.reads, listed: self.listed, ..Self::default() };
        replace_inherited(self, inherited, intact);
    }
}

impl Placement {
    fn reactor(&self) -> io::Result<&Reactor> {
        self.worker.as_deref().map_or_else(|| Reactor::main(), Ok)
    }
}

// On lines of its own, since two reactors' endpoints may be allocated side by side.
#[repr(align(128))]
pub struct Endpoint {
    pub fd: RawFd,
    pub source: AnySource,
    pub service: Box<dyn Service>,
    wrapping: Wrapping,
    /// It has had work since its reactor last asked.
    pub(super) active: AtomicBool,
    /// The count of `svc_exit` calls when it was registered. Another unregisters it.
    registered: AtomicUsize,
    closed: AtomicBool,
    /// The calls that the program has promised to answer, and has not released.
    deferred: AtomicUsize,
    /// What its placement says, for a look without the lock: whether it has a group, and the address
    /// of its worker's reactor.
    grouped: AtomicBool,
    reactor: AtomicUsize,
    placement: ProcessMutex<Placement>,
    pub(super) services: crate::sys::sync::Mutex<Option<Box<super::plain_calls::Registered>>>,
}

impl Endpoint {
    /// It is not registered yet.
    pub fn new(description: &Description, source: impl Source, service: NewService) -> Arc<Self> {
        let service = service(description);
        let endpoint = Arc::new(Self {
            fd: description.fd,
            source: AnySource::new(source),
            wrapping: service.wrapping(),
            service,
            active: false.into(),
            registered: UNREGISTERED.into(),
            closed: false.into(),
            deferred: 0.into(),
            grouped: false.into(),
            reactor: 0.into(),
            placement: ProcessMutex::new(Placement { reads: true, ..Placement::default() }),
            services: Default::default(),
        });
        endpoint.service.attach(&endpoint);
        endpoint
    }

    #[inline]
    pub fn is_registered(&self) -> bool {
        self.registered.load(Acquire) == endpoints::exits()
    }

    /// See [`Wrapping`].
    #[inline]
    pub fn is_wrapped(&self) -> bool {
        self.wrapping.is_wrapped()
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    pub fn count_deferred(&self, change: isize) {
        self.deferred.fetch_add(change as usize, Release);
    }

    pub(super) fn has_deferred(&self) -> bool {
        self.deferred.load(Acquire) > 0
    }

    /// Whether it is the library's own. It then needs no registration, and keeps no loop waiting.
    pub(super) fn is_internal(&self) -> bool {
        self.fd < 0
    }

    /// Whether a [group](super::groups) tells when its link has news.
    #[inline]
    pub(super) fn is_grouped(&self) -> bool {
        self.grouped.load(Relaxed)
    }

    pub(super) fn group(&self) -> Option<Arc<Self>> {
        self.placement.lock().group.clone()
    }

    pub(super) fn set_group(self: &Arc<Self>, mut group: Option<Arc<Self>>) {
        self.change(|placement| std::mem::swap(&mut placement.group, &mut group));
    }

    #[inline]
    pub(super) fn shares_reactor_with(&self, other: &Self) -> bool {
        self.reactor.load(Relaxed) == other.reactor.load(Relaxed)
    }

    /// Ends an internal one, which its reactor may be keeping in its sleep.
    pub(super) fn retire(self: &Arc<Self>) {
        self.closed.store(true, Relaxed);
        if let Ok(reactor) = self.placement.lock().reactor() {
            reactor.poller.stop_polling(self);
            reactor.poller.wake();
        }
    }

    /// Whether its handlers run side by side.
    #[inline]
    pub(super) fn has_workers(&self) -> bool {
        workers::count() > 0 && !self.is_wrapped()
    }

    /// Whether its clients are told that their calls may overlap.
    pub(super) fn takes_overlap(&self) -> bool {
        self.has_workers() || super::mode::consents_to_overlap()
    }

    /// Has it served, in place of whatever had its descriptor.
    pub fn register(self: &Arc<Self>) {
        if self.fd >= 0 && !self.is_closed() {
            if let Some(replaced) = endpoints::insert(self) {
                replaced.unregister();
            }
            self.registered.store(endpoints::exits(), Release);
            self.change(|placement| placement.listed = false);
        }
    }

    pub fn unregister(self: &Arc<Self>) {
        self.registered.store(UNREGISTERED, Release);
        endpoints::remove(self);
        self.move_to(None);
    }

    /// Unregisters it for the program, which may go on to close the socket or to write on it.
    pub fn hand_back(self: &Arc<Self>) {
        if self.is_registered() && self.source.has_queued_replies() {
            self.source.linger(self, Time::now(), Parting::Transport);
        }
        self.unregister();
    }

    /// Ends it. `socket` is its own, unless the program keeps that.
    pub fn close(self: &Arc<Self>, socket: Option<OwnedFd>) {
        self.closed.store(true, Relaxed);
        self.source.linger(self, Time::now(), Parting::Transport);
        self.unregister();
        self.source.close(self, socket);
        self.release();
    }

    /// Brings the program's lists and the reactor up to date.
    pub(super) fn refresh(self: &Arc<Self>) {
        self.change(|_| {});
    }

    /// Its reactor has been abandoned, and its link ended.
    pub(super) fn forget_reactor(self: &Arc<Self>) {
        self.change(|placement| {
            (placement.watched, placement.holds, placement.writes) = (None, false, false);
            placement.others.clear();
        });
    }

    /// Puts its socket back in the program's lists, with no system call and no lock of its source.
    pub(super) fn list_in_child(&self) {
        let mut placement = self.placement.lock();
        // One that has paused for the parent's workers is resumed when the child first serves.
        let reads = placement.reads || (&*self.source as &dyn Any).is::<DatagramSocket>();
        if reads && self.is_registered() && !std::mem::replace(&mut placement.listed, true) {
            self.service.list(self.fd, Listing::Socket);
        }
    }

    fn change(self: &Arc<Self>, change: impl FnOnce(&mut Placement)) {
        let placement = &mut *self.placement.lock();
        change(placement);
        self.grouped.store(placement.group.is_some(), Relaxed);
        let reactor = placement.worker.as_ref().map_or(0, |it| Arc::as_ptr(it).addr());
        self.reactor.store(reactor, Relaxed);
        if let Err(error) = self.apply(placement) {
            log::error!("cannot wait on descriptor {}: {error}", self.fd);
        }
    }

    fn apply(self: &Arc<Self>, placement: &mut Placement) -> io::Result<()> {
        let reads = placement.reads && self.is_registered();
        let listed = reads && placement.worker.is_none();
        if std::mem::replace(&mut placement.listed, listed) != listed {
            self.service.list(self.fd, if listed { Listing::Socket } else { Listing::Unlisted });
        }
        let mut events = EventFlags::empty();
        events.set(EventFlags::IN, reads && (!listed || Reactor::watches_listed()));
        events.set(EventFlags::OUT, placement.writes && !self.is_closed());
        // A socket that has hung up is reported whatever it is watched for.
        let wanted = (!events.is_empty()).then_some(events);
        if wanted != placement.watched {
            let poller = &placement.reactor()?.poller;
            match wanted {
                Some(events) => poller.watch(self.fd, events, self)?,
                None => poller.unwatch(self.fd, self),
            }
            placement.watched = wanted;
        }
        Ok(())
    }

    pub(super) fn set_reading(self: &Arc<Self>, reads: bool) {
        self.change(|placement| placement.reads = reads);
    }

    /// Whether to have events for room in its socket.
    pub(super) fn set_writing(self: &Arc<Self>, writes: bool) -> io::Result<()> {
        if writes {
            self.hold()?;
        }
        let placement = &mut *self.placement.lock();
        placement.writes = writes;
        self.apply(placement)
    }

    /// Has events for another descriptor.
    pub(super) fn watch(self: &Arc<Self>, fd: RawFd, events: EventFlags) -> io::Result<()> {
        let placement = &mut *self.placement.lock();
        placement.reactor()?.poller.watch(fd, events, self)?;
        placement.others.push((fd, events));
        Ok(())
    }

    /// A descriptor that it has events for has become another file.
    pub(super) fn watch_anew(self: &Arc<Self>, fd: RawFd) -> io::Result<()> {
        let placement = &mut *self.placement.lock();
        let Some(&(_, events)) = placement.others.iter().find(|(other, _)| *other == fd) else {
            return Ok(());
        };
        placement.reactor()?.poller.watch(fd, events, self)
    }

    /// Has its reactor watch the socket that the program has put under its descriptor, if it has.
    pub(super) fn follow_socket(self: &Arc<Self>) {
        let placement = self.placement.lock();
        if let (Some(events), Ok(Reactor { poller, .. })) = (placement.watched, placement.reactor())
            && poller.has_lost(self.fd, events, self)
            && self.source.take_new_socket(self.fd)
            && let Err(error) = poller.add(self.fd, events)
        {
            log::error!("cannot wait on descriptor {}: {error}", self.fd);
        }
    }

    /// Must come before the descriptor is closed.
    pub(super) fn unwatch(&self, fd: RawFd) {
        let placement = &mut *self.placement.lock();
        if let Some(index) = placement.others.iter().position(|(other, _)| *other == fd) {
            placement.others.swap_remove(index);
            if let Ok(reactor) = placement.reactor() {
                reactor.poller.unwatch(fd, self);
            }
        }
    }

    /// Has the program's loop wait on its reactor too, until [`release`](Self::release). An idle
    /// server lists nothing extra.
    pub(super) fn hold(&self) -> io::Result<()> {
        let mut placement = self.placement.lock();
        if !placement.holds && !self.is_closed() && !self.is_internal() {
            Reactor::main()?.hold(true, &*self.service);
            placement.holds = true;
        }
        Ok(())
    }

    pub(super) fn release(self: &Arc<Self>) {
        let mut placement = self.placement.lock();
        if let Some(main) = Reactor::existing_main() {
            main.poller.stop_polling(self);
            if std::mem::take(&mut placement.holds) {
                main.hold(false, &*self.service);
            }
        }
    }

    /// Has its reactor poll it. For the thread that drives that reactor.
    pub(super) fn start_polling(self: &Arc<Self>) {
        self.poll_and(|_| {});
    }

    /// Has its reactor poll it, from any thread.
    pub fn notify(self: &Arc<Self>) {
        if self.hold().is_ok() {
            self.poll_and(|reactor| reactor.poller.wake());
        }
    }

    fn poll_and(self: &Arc<Self>, then: impl FnOnce(&Reactor)) {
        let placement = self.placement.lock();
        if !self.is_closed()
            && let Ok(reactor) = placement.reactor()
        {
            self.active.store(true, Relaxed);
            reactor.poller.start_polling(self);
            then(reactor);
        }
    }

    /// Runs `action` on the program's reactor, a while from now.
    pub(super) fn after(
        self: &Arc<Self>,
        delay: Duration,
        action: fn(&Arc<Self>),
    ) -> io::Result<()> {
        self.hold()?;
        Reactor::main().map(|main| main.after(delay, self.clone(), action))
    }

    /// The worker's reactor that has it.
    pub(super) fn worker(&self) -> Option<Arc<Reactor>> {
        self.placement.lock().worker.clone()
    }

    /// Gives it to a worker's reactor, or back to the program's.
    pub(super) fn move_to(self: &Arc<Self>, worker: Option<Arc<Reactor>>) {
        let mut moved = false;
        self.change(|placement| {
            let worker = worker.filter(|_| self.is_registered() || self.is_internal());
            moved = placement.worker.is_some() || worker.is_some();
            if !moved {
                return;
            }
            if let Ok(from) = placement.reactor() {
                let others = placement.others.iter().map(|(fd, _)| *fd);
                others
                    .chain(placement.watched.map(|_| self.fd))
                    .for_each(|fd| from.poller.unwatch(fd, self));
                from.poller.stop_polling(self);
            }
            let count = usize::from(!self.is_internal());
            if let Some(from) = &placement.worker {
                _ = from.endpoints.fetch_sub(count, Relaxed);
            }
            if let Some(to) = &worker {
                _ = to.endpoints.fetch_add(count, Relaxed);
            }
            (placement.worker, placement.watched) = (worker, None);
            for &(fd, events) in &placement.others {
                if let Err(error) =
                    placement.reactor().and_then(|to| to.poller.watch(fd, events, self))
                {
                    log::error!("cannot wait on descriptor {fd}: {error}");
                }
            }
        });
        if moved {
            self.notify();
        }
    }
}

//! The program's threads on its reactor: in `svc_run`, or in a loop of its own.

use super::reactor::{self, Driver, Reactor, Role, Schedule, Served};
use super::{
    Dispatcher, Endpoint, Incoming, Listing, Parting, acceptor, drain, endpoints, workers,
};
use crate::log;
use crate::runtime::spin::{PollStatus, Spinner};
use crate::sys::{self, PerProcess, Process, Time};
use rustix::event::epoll::EventFlags;
use std::cell::Cell;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Once};
use std::time::Duration;

/// The longest that the descriptors of a program's own loop wait while links are polled.
const LONGEST_POLL: Duration = Duration::from_millis(1);

/// The threads that are in `svc_run`.
static RUNNING: PerProcess<AtomicUsize> = PerProcess::new();

thread_local! {
    /// This thread is serving a descriptor for a loop of the program's.
    static SERVING: Cell<bool> = const { Cell::new(false) };
    static IN_SVC_RUN: Cell<bool> = const { Cell::new(false) };
}

/// Whether the program's reactor waits for this thread.
pub fn is_this_thread_looping() -> bool {
    SERVING.get() || IN_SVC_RUN.get()
}

/// Whether some event loop is sure to look at the program's reactor soon.
pub(super) fn is_looping() -> bool {
    SERVING.get() || is_in_svc_run()
}

/// Whether any thread is.
pub(super) fn is_in_svc_run() -> bool {
    RUNNING.get().is_some_and(|threads| threads.load(SeqCst) > 0)
}

/// Whether this thread is in a loop of the program's.
pub(super) fn is_in_own_loop() -> bool {
    SERVING.get()
}

struct Program {
    exits: usize,
    process: Process,
    /// The threads in `svc_run`, for one of them.
    running: Option<&'static AtomicUsize>,
}

impl Program {
    fn new(running: Option<&'static AtomicUsize>) -> Self {
        Self { exits: endpoints::exits(), process: Process::current(), running }
    }
}

impl Role for Program {
    const IS_PROGRAM: bool = true;

    #[inline]
    fn dispatcher(&self) -> Dispatcher {
        if workers::count() > 0 { Dispatcher::Peek } else { Dispatcher::Any }
    }

    #[inline(always)]
    fn run(&mut self, endpoint: &Arc<Endpoint>, call: &mut Incoming) {
        // Another thread must poll the links meanwhile.
        if self.running.is_some_and(|threads| threads.load(Relaxed) > 1) {
            wake();
        }
        endpoint.service.run(endpoint, call);
    }

    fn hand_off(&mut self, endpoint: &Arc<Endpoint>, _: usize) -> bool {
        if self.running.is_none() {
            sys::IN_CHILD.set(list_sockets);
        }
        workers::adopt(endpoint)
    }

    fn leaves_listed(&self) -> bool {
        self.running.is_none()
    }

    #[inline(always)]
    fn run_offered(&mut self) -> bool {
        drain::begin_if_requested()
    }

    #[inline]
    fn is_over(&self) -> bool {
        endpoints::exits() != self.exits || !self.process.is_current()
    }
}

pub(super) fn wake() {
    if let Some(main) = Reactor::existing_main() {
        main.poller.wake();
    }
}

/// A child has no workers, and a loop of the program's waits on the lists before it calls the
/// library. The rest is left to [`adopt_endpoints`], since most children never serve.
fn list_sockets() {
    endpoints::all().iter().for_each(|endpoint| endpoint.list_in_child());
}

/// In a new child, drops what only the parent can serve.
fn adopt_endpoints() {
    static ADOPTED: PerProcess<()> = PerProcess::new();
    ADOPTED.get_or(|| {
        for endpoint in endpoints::all() {
            endpoint.refresh();
            endpoint.source.resume(&endpoint);
        }
    });
}

/// Starts afresh if the program's reactor is not sound. Links end, and their calls go on over TCP.
fn replace_failed_reactor() {
    if let Some(main) = Reactor::existing_main().filter(|main| !main.poller.is_sound()) {
        replace_reactor(main);
    }
}

#[cold]
fn replace_reactor(failed: &Reactor) {
    workers::dismiss_after_loss();
    let all = endpoints::all();
    all.iter().for_each(|endpoint| endpoint.source.suspend(endpoint));
    acceptor::reset();
    let fd = failed.poller.descriptor();
    let Some(timers) = failed.abandon() else { return };
    log::error!("the server's descriptors were closed or refused, so it starts afresh");
    if endpoints::find(fd).is_none() {
        all.iter().for_each(|endpoint| endpoint.service.list(fd, Listing::Unlisted));
    }
    all.iter().for_each(Endpoint::forget_reactor);
    all.iter().for_each(|endpoint| endpoint.source.resume(endpoint));
    timers.iter().for_each(|(_, endpoint, action)| action(endpoint));
}

/// `svc_run`. It returns after `svc_exit`, which the count `exits` precedes, in a new child, or when
/// its reactor has failed. False if there can be no reactor, and so the caller must wait on the lists.
pub fn run(exits: usize) -> io::Result<bool> {
    adopt_endpoints();
    replace_failed_reactor();
    let Ok(main) = Reactor::main() else { return Ok(false) };
    if main.watch_listed() {
        endpoints::all().iter().for_each(Endpoint::refresh);
    }
    let running = RUNNING.get_or(AtomicUsize::default);
    running.fetch_add(1, SeqCst);
    let outer = IN_SVC_RUN.replace(true);
    let leave = || {
        IN_SVC_RUN.set(outer);
        running.fetch_sub(1, SeqCst);
        reactor::set_round(Time::ZERO);
        // The next thread may have slept through the exit, or have links to poll.
        wake();
    };
    let role = Program { exits, ..Program::new(Some(running)) };
    let ended = sys::on_longjmp(leave, || Driver::new(main, role).run());
    leave();
    match ended {
        Err(_) if !sys::cancelled() && !main.poller.is_sound() => Ok(true),
        ended => ended.map(|()| true).inspect_err(|_| workers::dismiss()),
    }
}

/// Waits for the last handler, and for the last replies to leave.
pub fn finish() {
    workers::dismiss_and_join();
    last_steps().for_each(|step| step());
}

/// `svc_exit`. Safe in a signal handler.
pub fn exit() {
    endpoints::exit();
    wake();
}

/// The program's own loop has found that a descriptor in its lists is not open.
pub fn note_closed(fd: RawFd) {
    if let Some(main) = Reactor::existing_main().filter(|main| main.poller.descriptor() == fd) {
        main.poller.fail();
        replace_failed_reactor();
    }
}

/// `svc_getreq_common`
pub fn serve_descriptor(fd: RawFd) {
    adopt_endpoints();
    let outer = SERVING.replace(true);
    let left_by_jump = || {
        SERVING.set(outer);
        reactor::set_round(Time::ZERO);
        wake();
    };
    sys::on_longjmp(left_by_jump, || serve_listed(fd));
    SERVING.set(outer);
    if !outer {
        replace_failed_reactor();
    }
}

fn serve_listed(fd: RawFd) {
    let (endpoint, role) = (endpoints::find(fd), &mut Program::new(None));
    if let Some(main) = Reactor::existing_main().filter(|main| main.poller.descriptor() == fd) {
        // A transport has its number if the program has closed it.
        if endpoint.is_some() { main.poller.fail() } else { serve_reactor(main) }
    }
    if let Some(endpoint) = endpoint {
        let mut served = reactor::serve_socket(role, &endpoint, EventFlags::IN);
        while served == Served::Cut && !endpoint.source.may_postpone() && !role.is_over() {
            served = reactor::serve(role, &endpoint);
        }
        if served == Served::Cut {
            endpoint.notify();
        }
    }
}

/// Polls until there have been calls, or it is time for the program to sleep. While links are
/// polled, or anything else is left, the descriptor becomes readable anew. So the program's next wait
/// returns at once, even if it is edge-triggered.
fn serve_reactor(main: &'static Reactor) {
    thread_local! {
        static KEPT: Cell<Option<(Spinner, Schedule)>> = const { Cell::new(None) };
    }
    let (mut spinner, schedule) =
        KEPT.get().unwrap_or_else(|| (Spinner::new(), Schedule::default()));
    let (mut driver, now) = (Driver::new(main, Program::new(None)), Time::now());
    driver.schedule = schedule;
    driver.polls_any();
    let busy = driver.look(now) == PollStatus::Done
        || driver.polls_any()
            && spinner.spin(now, Some(now + LONGEST_POLL), true, |now| driver.look(now));
    // In a new child the reactor is the parent's.
    if driver.role.process.is_current()
        && (busy && driver.polls_any() || !driver.arm_all() || driver.check(Some(Duration::ZERO)))
        && driver.role.process.is_current()
    {
        main.poller.wake_again();
    }
    KEPT.set(Some((spinner, driver.schedule)));
    reactor::set_round(Time::ZERO);
}

/// Each waits for the last replies of one endpoint, and the final one for those that have outlasted theirs.
fn last_steps() -> impl Iterator<Item = impl FnOnce()> {
    let (all, began) = (endpoints::all(), Time::now());
    let interrupted = is_this_thread_looping()
        && !reactor::is_asleep()
        && !all.iter().any(|endpoint| endpoint.service.is_in_handler());
    let parting = if interrupted { Parting::InterruptedProcess } else { Parting::Process };
    all.into_iter().map(Some).chain([None]).map(move |endpoint| {
        move || match endpoint {
            Some(endpoint) => endpoint.source.linger(&endpoint, began, parting),
            None if interrupted => {}
            None => super::lingering::finish(began),
        }
    })
}

/// A handler may reply and exit, and libtirpc would have had the reply in the socket by then.
pub(super) fn linger_at_exit() {
    extern "C" fn at_exit() {
        // A child has nothing of its own to send. The exit may come from a signal handler that
        // interrupted the holder of the table's lock.
        if Reactor::existing_main().is_some() && endpoints::is_unlocked() {
            sys::guard(|| (), || sys::run_at_exit(last_steps()));
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: the library is never unloaded.
    ONCE.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

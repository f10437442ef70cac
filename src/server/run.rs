//! The event loops: `svc_run`, and our share of a program's own.

use super::dispatch;
use super::hub::{Hot, Hub};
use super::registry::{self, Member};
use super::workers;
use crate::config::{Polling, config};
use crate::sys::{self, PerProcess, Process};
use crate::transport::spin::{Look, Spinner};
use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

/// While links are polled, descriptors are checked at intervals that double from the first of these
/// to the second for as long as none is ready.
const CHECK: [Duration; 2] = [Duration::from_micros(15), Duration::from_millis(1)];
/// A link that has had no call for this long is no longer polled.
const SWEEP: Duration = Duration::from_millis(2);

/// The threads that are in `svc_run`.
static RUNNING: PerProcess<AtomicUsize> = PerProcess::new();

thread_local! {
    /// This thread is serving a descriptor for an event loop.
    static SERVING: Cell<bool> = const { Cell::new(false) };
}

/// Whether some event loop is sure to look at the hub soon.
pub fn is_looping() -> bool {
    SERVING.get() || RUNNING.get().is_some_and(|threads| threads.load(Ordering::SeqCst) > 0)
}

/// One thread's copy of the hot list, and whether each item has had work since the last sweep.
struct Poller {
    hub: &'static Hub,
    seen: Option<usize>,
    hot: Vec<(Arc<dyn Hot>, bool)>,
}

impl Poller {
    fn new(hub: &'static Hub) -> Self {
        Self { hub, seen: None, hot: Vec::new() }
    }

    #[inline]
    fn refresh(&mut self) {
        if let Some(hot) = self.hub.hot_since(&mut self.seen) {
            let was_idle = |item: &Arc<dyn Hot>| {
                self.hot.iter().any(|(known, busy)| Arc::ptr_eq(known, item) && !busy)
            };
            self.hot = hot
                .into_iter()
                .map(|item| (was_idle(&item), item))
                .map(|(idle, item)| (item, !idle))
                .collect();
        }
    }

    #[inline]
    fn poll(&mut self) -> Look {
        self.refresh();
        let mut found = Look::Nothing;
        for (item, busy) in &mut self.hot {
            let look = item.poll();
            *busy |= look != Look::Nothing;
            found = found.max(look);
        }
        found
    }

    fn sweep(&mut self) {
        for (item, busy) in &mut self.hot {
            if !std::mem::take(busy) {
                self.hub.cool(item);
            }
        }
    }

    /// Arms every link, so that the thread may sleep.
    fn cool_all(&mut self) {
        self.refresh();
        for (item, _) in self.hot.drain(..) {
            self.hub.cool(&item);
        }
        self.hub.hush();
    }
}

struct Loop {
    poller: Poller,
    sockets: Arc<OwnedFd>,
    exits: usize,
    process: Process,
    cancelled: bool,
    check_interval: Duration,
    next_check: Instant,
    next_sweep: Instant,
}

impl Loop {
    #[inline]
    fn is_over(&self) -> bool {
        registry::exits() != self.exits || !self.process.is_current() || self.cancelled
    }

    fn serve_sockets(&self) -> bool {
        let ready = sys::ready_in(&self.sockets);
        ready.iter().take_while(|_| !self.is_over()).for_each(|&fd| serve_descriptor(fd));
        !ready.is_empty()
    }

    #[inline]
    fn look(&mut self, now: Instant) -> Look {
        let mut found = self.poller.poll();
        if self.is_over() {
            return Look::Done;
        }
        let due = now >= self.next_check;
        if (due || self.poller.hot.is_empty()) && self.serve_sockets() {
            (found, self.check_interval) = (Look::Done, CHECK[0]);
            self.next_check = self.next_check.min(now + CHECK[0]);
        }
        if due && !self.is_over() {
            if self.poller.hub.attend() {
                (found, self.check_interval) = (Look::Done, CHECK[0]);
            }
            self.next_check = now + self.check_interval;
            self.check_interval = CHECK[1].min(self.check_interval * 2);
            if now >= self.next_sweep {
                // Told to poll always, a server lets its links cool only when it sleeps.
                if config().polling != Polling::Always {
                    self.poller.sweep();
                }
                self.next_sweep = now + SWEEP;
                // A busy server must be as easy to cancel as one that sleeps.
                self.cancelled = sys::poll(&mut [], Some(now)).is_err();
            }
        }
        found
    }

    fn run(&mut self) -> io::Result<()> {
        let mut spinner = Spinner::new();
        while !self.is_over() {
            if spinner.spin(None, !self.poller.hot.is_empty(), |now| self.look(now)) {
                continue;
            }
            self.poller.cool_all();
            if self.is_over() {
                break;
            }
            let mut fds = [self.sockets.as_raw_fd(), self.poller.hub.fd()]
                .map(|fd| sys::interest(fd, libc::POLLIN));
            sys::poll(&mut fds, None)?;
            spinner.woke();
            if fds[1].revents != 0 {
                self.poller.hub.attend();
                self.poller.poll();
            }
            if fds[0].revents != 0 && !self.is_over() {
                self.serve_sockets();
            }
        }
        if self.cancelled { Err(io::Error::from_raw_os_error(libc::ECANCELED)) } else { Ok(()) }
    }
}

/// In a new child, drops what only the parent can serve.
pub fn adopt_transports() {
    static ADOPTED: PerProcess<()> = PerProcess::new();
    ADOPTED.get_or(|| {
        for (fd, member) in registry::members() {
            match member {
                Member::Hub if Hub::existing().is_none_or(|hub| hub.fd() != fd) => {
                    _ = registry::remove(fd, |_| true)
                }
                Member::Ours(xprt) => xprt.origin.resume(),
                _ => {}
            }
        }
    });
}

/// `svc_run`
pub fn run() -> io::Result<()> {
    let exits = registry::exits();
    while registry::exits() == exits && !registry::is_void() {
        adopt_transports();
        let (hub, sockets, now) = (Hub::get()?, registry::epoll_set()?, Instant::now());
        let (poller, process) = (Poller::new(hub), Process::current());
        let running = RUNNING.get_or(AtomicUsize::default);
        running.fetch_add(1, Ordering::SeqCst);
        let ended = Loop {
            poller,
            sockets,
            exits,
            process,
            cancelled: false,
            check_interval: CHECK[0],
            next_check: now,
            next_sweep: now,
        }
        .run();
        running.fetch_sub(1, Ordering::SeqCst);
        ended?;
        // The next thread in `svc_run` may have slept through the exit.
        hub.wake();
    }
    workers::wait_until_idle();
    linger();
    Ok(())
}

/// `svc_exit`. Safe in a signal handler.
pub fn exit() {
    registry::exit();
    if let Some(hub) = Hub::existing() {
        hub.wake();
    }
}

/// `svc_getreq_common`
pub fn serve_descriptor(fd: RawFd) {
    let outer = SERVING.replace(true);
    match registry::find(fd) {
        Some(Member::Ours(xprt)) => dispatch::serve(&xprt),
        // SAFETY: the program has registered it.
        Some(Member::Foreign(xprt)) => unsafe { dispatch::serve_foreign(fd, xprt) },
        Some(Member::Hub) => Hub::existing().into_iter().for_each(serve_hub),
        None => {}
    }
    SERVING.set(outer);
}

/// Polls until there have been calls, or it is time for the program to sleep. Links stay hot after
/// a call, so the program's next wait returns at once and comes back here.
fn serve_hub(hub: &'static Hub) {
    thread_local! {
        static SPINNER: Cell<Option<(Spinner, Instant)>> = const { Cell::new(None) };
    }
    let (mut spinner, mut next_attend) =
        SPINNER.get().unwrap_or_else(|| (Spinner::new(), Instant::now()));
    let mut poller = Poller::new(hub);
    spinner.woke();
    poller.refresh();
    if poller.hot.is_empty() || Instant::now() >= next_attend {
        hub.attend();
        next_attend = Instant::now() + CHECK[0] * 4;
    }
    // The program's own descriptors wait meanwhile.
    let deadline = Instant::now() + CHECK[1];
    if poller.poll() != Look::Done
        && (poller.hot.is_empty() || !spinner.spin(Some(deadline), true, |_| poller.poll()))
    {
        poller.cool_all();
    } else if poller.hot.len() > 4 {
        poller.hot.iter().filter(|(_, busy)| !busy).for_each(|(item, _)| _ = hub.cool(item));
    }
    SPINNER.set(Some((spinner, next_attend)));
}

fn linger() {
    for (_, member) in registry::members() {
        if let Member::Ours(xprt) = member {
            xprt.origin.linger();
        }
    }
}

/// A handler may reply and exit, and libtirpc would have had the reply in the socket by then.
pub fn linger_at_exit() {
    extern "C" fn at_exit() {
        // A child has nothing of its own to send. The exit may come from a signal handler that
        // interrupted the holder of the registry's lock.
        if Hub::existing().is_some() && registry::is_unlocked() {
            sys::guard(|| (), linger);
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: the library is never unloaded.
    ONCE.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

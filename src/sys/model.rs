//! Running the library's threads in many seeded orders, with shuttle and a virtual clock.
//!
//! In a unit test's build, the locks, events and [atomics](super::sync::atomic) of this module's
//! parent call in here, as do the clock and `epoll_wait`. Outside [`check`] that does nothing.
//! Shuttle runs one thread at a time, so memory is sequentially consistent: an ordering that is too
//! weak goes unnoticed. Its threads also share their `thread_local!` values.

use super::Time;
use shuttle::scheduler::{self, PctScheduler, RandomScheduler, Schedule, Task, TaskId};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

pub use shuttle::thread::spawn;

/// A timeout that must not be what ends a wait.
pub const FOR_EVER: Duration = Duration::from_secs(3600);
/// Now and then the running threads are held up for as long as this, so that a timer overtakes them.
const LONGEST_PREEMPTION: Duration = Duration::from_millis(10);
const KERNEL_TICK: Duration = Duration::from_millis(4);
/// More steps than this are a thread that spins.
const MOST_STEPS: usize = 100_000;

struct Wait {
    is_over: *const dyn Fn() -> bool,
    deadline: Option<Time>,
}

thread_local! {
    /// Whether one of shuttle's threads is running.
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    static NOW: Cell<Time> = const { Cell::new(Time::ZERO) };
    static PACE: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static WAITS: RefCell<BTreeMap<TaskId, Wait>> = const { RefCell::new(BTreeMap::new()) };
}

/// Runs `body` in `orders` orders, the same each time. It fails if a thread panics, spins, or
/// waits for what cannot come. `MODEL_SEED` selects other orders.
///
/// The calling test is run again in a process of its own, since the library's statics would
/// otherwise show it the threads of other tests.
pub fn check(orders: usize, body: fn()) {
    let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    if std::env::var("MODEL_TEST").as_ref() != Ok(&test) {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args([&test, "--exact", "--nocapture"]).env("MODEL_TEST", &test);
        let ended = again.output().unwrap();
        assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
        return assert!(String::from_utf8_lossy(&ended.stdout).contains(" 1 passed"));
    }
    // Unwinding would take locks, and a guard for C would hide the failure.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}\n{}", std::backtrace::Backtrace::capture());
        ACTIVE.set(false);
        std::process::exit(1);
    }));
    let seed = std::env::var("MODEL_SEED").map_or(0, |seed| seed.parse().unwrap());
    fastrand::seed(seed);
    // Random choice finds what takes many switches, and PCT what takes a few long delays.
    explore(RandomScheduler::new_from_seed(seed, orders / 2), body);
    for depth in [3, 6] {
        explore(PctScheduler::new_from_seed(seed, depth, orders / 4), body);
    }
}

fn explore(scheduler: impl scheduler::Scheduler + 'static, body: fn()) {
    let mut config = shuttle::Config::new();
    (config.stack_size, config.max_steps) = (1 << 20, shuttle::MaxSteps::FailAfter(MOST_STEPS));
    config.failure_persistence = shuttle::FailurePersistence::None;
    shuttle::Runner::new(SkipWaiting(scheduler), config).run(move || {
        PACE.set(Duration::from_nanos(100));
        body();
    });
    ACTIVE.set(false);
}

/// Hides the threads that wait from a scheduler, and moves the clock when all do.
struct SkipWaiting<S>(S);

impl<S: scheduler::Scheduler> scheduler::Scheduler for SkipWaiting<S> {
    fn new_execution(&mut self) -> Option<Schedule> {
        self.0.new_execution()
    }

    fn next_task(&mut self, tasks: &[&Task], last: Option<TaskId>, yields: bool) -> Option<TaskId> {
        ACTIVE.set(false);
        let ready = WAITS.with_borrow(|waits| {
            let is_ready = |task: &&Task| {
                waits.get(&task.id()).is_none_or(|wait| {
                    // SAFETY: the closure is on the stack of a thread that is in `wait_until`.
                    wait.deadline.is_some_and(|due| due <= NOW.get())
                        || unsafe { (*wait.is_over)() }
                })
            };
            let ready = || tasks.iter().copied().filter(is_ready).collect::<Vec<_>>();
            let (at_once, now) = (ready(), NOW.get());
            let most = match at_once.is_empty() {
                true => FOR_EVER / 2,
                false if fastrand::u8(..64) == 0 => LONGEST_PREEMPTION,
                false => return at_once,
            };
            let timers = waits.values().filter_map(|wait| wait.deadline);
            NOW.set(timers.filter(|&due| now < due && due - now < most).min().unwrap_or(now));
            ready()
        });
        assert!(!ready.is_empty(), "threads wait for ever: {:?}", ids(tasks));
        let next = self.0.next_task(&ready, last, yields);
        ACTIVE.set(true);
        next
    }

    fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }
}

fn ids(tasks: &[&Task]) -> Vec<usize> {
    tasks.iter().map(|task| task.id().into()).collect()
}

/// Any other thread may run here.
#[inline]
pub fn step() {
    if ACTIVE.get() {
        shuttle::thread::sleep(Duration::ZERO);
    }
}

/// A [`step`] that lasts until `is_over`, which must not wait, or `deadline`. False outside a check.
#[inline]
pub fn wait_until(deadline: Option<Time>, is_over: impl Fn() -> bool) -> bool {
    if !ACTIVE.get() {
        return false;
    }
    // SAFETY: only the lifetime changes, and the pointer is removed below.
    let is_over: &'static dyn Fn() -> bool =
        unsafe { std::mem::transmute(&is_over as &dyn Fn() -> bool) };
    let me = shuttle::current::me();
    WAITS.with_borrow_mut(|waits| waits.insert(me, Wait { is_over, deadline }));
    step();
    WAITS.with_borrow_mut(|waits| waits.remove(&me));
    true
}

pub fn sleep(time: Duration) {
    wait_until(Some(NOW.get() + time), || false);
}

/// Waits until `fd` is readable. False outside a check.
pub(super) fn wait_readable(fd: libc::c_int, timeout: Option<Duration>) -> bool {
    // SAFETY: the list has the one entry.
    let is_readable = || unsafe { libc::poll(&mut super::interest(fd, libc::POLLIN), 1, 0) > 0 };
    wait_until(timeout.map(|timeout| NOW.get() + timeout), is_readable)
}

/// Sets how much time each reading of the clock takes.
pub fn set_pace(pace: Duration) {
    PACE.set(pace);
}

#[inline]
pub(super) fn now(coarse: bool) -> Option<Time> {
    ACTIVE.get().then(|| {
        NOW.set(NOW.get() + PACE.get());
        let ticks = (NOW.get() - Time::ZERO).div_duration_f64(KERNEL_TICK) as u32;
        if coarse { Time::ZERO + KERNEL_TICK * ticks } else { NOW.get() }
    })
}

pub(super) fn this_thread() -> Option<usize> {
    ACTIVE.get().then(|| usize::from(shuttle::current::me()) + 1)
}

/// Atomics with a [`step`] before each operation. Those that are paired with system calls have one
/// after it too.
pub mod atomic {
    use super::step;
    pub use std::sync::atomic::Ordering;

    macro_rules! atomics {
        ($($name:ident($value:ty)),+) => {$(
            #[derive(Default)]
            pub struct $name(std::sync::atomic::$name);

            impl From<$value> for $name {
                fn from(value: $value) -> Self {
                    Self(value.into())
                }
            }

            impl std::ops::Deref for $name {
                type Target = std::sync::atomic::$name;

                fn deref(&self) -> &Self::Target {
                    step();
                    &self.0
                }
            }
        )+};
    }
    atomics!(AtomicBool(bool), AtomicU64(u64), AtomicUsize(usize));

    impl AtomicBool {
        pub fn swap(&self, value: bool, order: Ordering) -> bool {
            let old = (**self).swap(value, order);
            step();
            old
        }
    }
}

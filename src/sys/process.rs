//! Telling a forked child from its parent, without a system call.

use super::{futex, inherited, page_size, sanitizer};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
static FORKS_MADE: AtomicU32 = AtomicU32::new(0);

/// Runs on the forking thread, before the fork takes any lock.
pub static BEFORE_FORK: ForkHook = ForkHook::new();
/// Runs in the child, once the locks are free again.
pub static IN_CHILD: ForkHook = ForkHook::new();

/// Work that a higher module has for each fork. Unlike `pthread_atfork`, setting it takes no lock.
pub struct ForkHook(AtomicPtr<()>);

impl ForkHook {
    const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    /// Each hook has one user.
    pub fn set(&self, action: fn()) {
        if self.0.load(Ordering::Relaxed).is_null() {
            self.0.store(action as *mut (), Ordering::Release);
        }
    }

    fn run(&self) {
        let action = self.0.load(Ordering::Acquire);
        // SAFETY: it is null, or the function that `set` was given.
        if let Some(action) = unsafe { std::mem::transmute::<*mut (), Option<fn()>>(action) } {
            _ = std::panic::catch_unwind(action);
        }
    }
}

/// Runs when the library is loaded. The handlers are thus inside the program's own, which may call
/// the library, or take a lock that another thread holds while it does. Miri has no fork.
#[used]
#[cfg_attr(not(miri), unsafe(link_section = ".init_array"))]
static WATCH_FORKS: extern "C" fn() = {
    extern "C" fn before() {
        notice_fork();
        BEFORE_FORK.run();
        FORKS_MADE.fetch_add(1, Ordering::SeqCst);
        inherited::hold_all();
    }
    unsafe extern "C" fn in_parent() {
        inherited::release_all();
    }
    unsafe extern "C" fn in_child() {
        count_fork();
        fork_mark().store(SET, Ordering::Release);
        inherited::release_all();
        IN_CHILD.run();
    }
    extern "C" fn watch() {
        place_fork_mark();
        futex::note_new_process();
        // SAFETY: either of the last two follows the first, and the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
    watch
};

/// A word that the kernel clears in each child. It shows the forks that run no handlers, such as `_Fork`.
static FORK_MARK: AtomicPtr<AtomicU32> = AtomicPtr::new((&raw const NEVER_CLEARED).cast_mut());
static NEVER_CLEARED: AtomicU32 = AtomicU32::new(SET);
const CLEARED: u32 = 0;
const BEING_SET: u32 = 1;
const SET: u32 = 2;

fn place_fork_mark() {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the page is new, and is never unmapped.
    unsafe {
        let page = libc::mmap(null_mut(), page_size(), access, flags, -1, 0);
        if page != libc::MAP_FAILED && libc::madvise(page, page_size(), libc::MADV_WIPEONFORK) == 0
        {
            page.cast::<u32>().write(SET);
            FORK_MARK.store(page.cast(), Ordering::Release);
        }
    }
}

#[inline(always)]
fn fork_mark() -> &'static AtomicU32 {
    // SAFETY: both words that it may point to live for ever.
    unsafe { &*FORK_MARK.load(Ordering::Relaxed) }
}

fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    futex::note_new_process();
}

/// Must come whenever the program's code has run.
#[inline(always)]
pub(super) fn notice_fork() {
    #[cold]
    fn adopt(mark: &AtomicU32) {
        if mark.compare_exchange(CLEARED, BEING_SET, Ordering::Acquire, Ordering::Acquire).is_ok() {
            count_fork();
            mark.store(SET, Ordering::Release);
            IN_CHILD.run();
        }
        while mark.load(Ordering::Acquire) != SET {
            std::thread::yield_now();
        }
    }
    let mark = fork_mark();
    if mark.load(Ordering::Acquire) != SET {
        adopt(mark);
    }
}

/// Changes just before each fork.
#[inline]
pub fn forks_made() -> u32 {
    FORKS_MADE.load(Ordering::Relaxed)
}

/// The process that made something. Threads, verbs objects and locks do not survive a fork, and
/// shared memory and epoll sets stay the parent's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Process(u32);

impl Process {
    #[inline]
    pub fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self == Self::current()
    }

    /// How many forks lie between the first process and it.
    #[inline]
    pub fn number(self) -> u32 {
        self.0
    }
}

/// A static made on first use in each process. A child leaves its parent's value untouched.
pub struct PerProcess<T>(AtomicPtr<Made<T>>, PhantomData<T>);

/// The last is the parent's, which a leak checker would otherwise count as lost.
type Made<T> = (Process, T, *mut ());

super::inherited_mutex! {
    /// So would these be.
    fn forgotten() -> Vec<AtomicPtr<()>> = Vec::new();
}

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()), PhantomData)
    }

    /// This process's value, if it has been made.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: a stored value is never freed.
        let (process, value, _) = unsafe { self.0.load(Ordering::Acquire).as_ref() }?;
        sanitizer::acquire(self);
        process.is_current().then_some(value)
    }

    /// Threads that race each run `make`, and all but one result is dropped.
    pub fn get_or_try<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let seen = self.0.load(Ordering::Acquire);
        if let Some(value) = self.get() {
            return Ok(value);
        }
        let made = Box::into_raw(Box::new((Process::current(), make()?, seen.cast())));
        sanitizer::release(self);
        let stored = self.0.compare_exchange(seen, made, Ordering::AcqRel, Ordering::Acquire);
        sanitizer::acquire(self);
        // SAFETY: the loser's box was never shared, and the winner's is never freed.
        unsafe {
            let winner = stored.map_or_else(
                |winner| {
                    drop(Box::from_raw(made));
                    winner
                },
                |_| made,
            );
            Ok(&(*winner).1)
        }
    }

    /// Has the next use make another, if `value` is still this process's. That one is never freed.
    pub fn forget(&self, value: &T) -> bool {
        let seen = self.0.load(Ordering::Acquire);
        // SAFETY: a stored value is never freed.
        let is_forgotten = unsafe { seen.as_ref() }.is_some_and(|it| std::ptr::eq(&it.1, value))
            && self
                .0
                .compare_exchange(seen, null_mut(), Ordering::AcqRel, Ordering::Acquire)
                .is_ok();
        if is_forgotten {
            forgotten().push(AtomicPtr::new(seen.cast()));
        }
        is_forgotten
    }

    #[inline]
    pub fn get_or(&self, make: impl FnOnce() -> T) -> &T {
        let Ok(value) = self.get_or_try(|| Ok::<_, std::convert::Infallible>(make()));
        value
    }
}

//! Threads and their signal masks. The library's own leave signals to the program's.

use libc::c_void;
use std::io;
use std::mem::MaybeUninit;

/// Room for the program's thread-local variables too, which glibc takes from it.
const SMALL_STACK: usize = 512 << 10;

/// Threads that start meanwhile inherit the mask.
fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    let [mut all, mut before] = [MaybeUninit::uninit(); 2];
    // SAFETY: the first call fills the set that the second reads.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let started = start();
    // SAFETY: the set has been filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    started
}

/// glibc has each thread follow a `seteuid` by sending it a signal, which it keeps programs from
/// blocking. This makes another thread's change wait until `action`, which must be brief, is done.
pub fn with_fixed_credentials<T>(action: impl FnOnce() -> T) -> T {
    let set_mask = |mask: u64| {
        let mut before = 0u64;
        // SAFETY: both are signal sets as the kernel has them.
        unsafe {
            libc::syscall(
                libc::SYS_rt_sigprocmask,
                libc::SIG_SETMASK,
                &mask,
                &mut before,
                size_of::<u64>(),
            )
        };
        before
    };
    let before = set_mask(u64::MAX);
    let result = action();
    set_mask(before);
    result
}

/// For a system call that writes to a socket of the kernel's own, as siw's do, and raises SIGPIPE
/// in the calling thread if that has been closed.
pub fn without_sigpipe<T>(action: impl FnOnce() -> T) -> T {
    let [mut only, mut before] = [MaybeUninit::uninit(); 2];
    // SAFETY: each set is filled before it is read. The wait does not sleep.
    unsafe {
        libc::sigemptyset(only.as_mut_ptr());
        libc::sigaddset(only.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, only.as_ptr(), before.as_mut_ptr());
        let result = action();
        if libc::sigismember(before.as_ptr(), libc::SIGPIPE) == 0 {
            libc::sigtimedwait(only.as_ptr(), std::ptr::null_mut(), &std::mem::zeroed());
            libc::pthread_sigmask(libc::SIG_UNBLOCK, only.as_ptr(), std::ptr::null_mut());
        }
        result
    }
}

pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    without_signals(|| std::thread::Builder::new().name(name.into()).spawn(body)).map(drop)
}

/// Unlike a thread of Rust's, this one calls `malloc` or `free` only if `body` does.
pub fn spawn_without_heap(body: fn()) -> io::Result<()> {
    extern "C" fn start(body: *mut c_void) -> *mut c_void {
        // SAFETY: it was cast from this type below.
        let _ = std::panic::catch_unwind(unsafe { std::mem::transmute::<*mut c_void, fn()>(body) });
        std::ptr::null_mut()
    }
    let (mut thread, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the attributes are initialised before their use, and destroyed after it.
    let errno = without_signals(|| unsafe {
        let attributes = attributes.as_mut_ptr();
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setstacksize(attributes, SMALL_STACK);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        let errno =
            libc::pthread_create(thread.as_mut_ptr(), attributes, start, body as *mut c_void);
        libc::pthread_attr_destroy(attributes);
        errno
    });
    if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) }
}

//! Threads and their signal masks. The library's own leave signals to the program's.

use std::io;
use std::mem::MaybeUninit;

/// Threads that start meanwhile inherit the mask.
pub fn without_signals<T>(start: impl FnOnce() -> T) -> T {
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

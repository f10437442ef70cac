//! The limit on how deep XDR routines recurse: `RDMARPC_MAX_DEPTH`, and the thread's own stack.

use crate::config::config;
use std::cell::Cell;
use std::mem::MaybeUninit;

/// Nesting this shallow is always allowed, so most threads never look up their stack.
const SHALLOW: usize = 16;
/// The most stack that is kept for the innermost routine, its stream and signal handlers.
const RESERVE: usize = 64 << 10;

#[derive(Clone, Copy)]
struct Limits {
    depth: usize,
    stack_bottom: usize,
    reserve: usize,
}

struct Nesting {
    depth: Cell<usize>,
    limits: Cell<Limits>,
}

const UNKNOWN: Limits = Limits { depth: 0, stack_bottom: 0, reserve: 0 };

thread_local! {
    static NESTING: Nesting = const { Nesting { depth: Cell::new(0), limits: Cell::new(UNKNOWN) } };
}

/// One level of nesting, left when this is dropped.
pub struct Level(*const Cell<usize>);

impl Level {
    /// `None` at the limit. Never inlined, since the caller's frame is repeated at every level.
    #[inline(never)]
    pub fn enter() -> Option<Self> {
        NESTING.with(|nesting| {
            let depth = nesting.depth.get();
            if depth >= SHALLOW {
                if nesting.limits.get().depth == UNKNOWN.depth {
                    nesting.limits.set(find_limits());
                }
                let limits = nesting.limits.get();
                // A coroutine's stack is elsewhere, and only the depth limits it.
                let stack_left = (&raw const depth).addr().wrapping_sub(limits.stack_bottom);
                if depth >= limits.depth || stack_left < limits.reserve {
                    return None;
                }
            }
            nesting.depth.set(depth + 1);
            Some(Self(&nesting.depth))
        })
    }
}

impl Drop for Level {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the cell is this thread's own, and has no destructor.
        unsafe { (*self.0).update(|depth| depth.wrapping_sub(1)) };
    }
}

#[cold]
#[inline(never)]
fn find_limits() -> Limits {
    let (stack_bottom, size) = thread_stack().or_else(first_stack).unwrap_or_default();
    Limits { depth: config().max_depth, stack_bottom, reserve: RESERVE.min(size / 4) }
}

/// The lowest address of this thread's stack, and its size.
fn thread_stack() -> Option<(usize, usize)> {
    let mut attributes = MaybeUninit::uninit();
    let (mut bottom, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are used only once they have been filled in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut bottom, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some((bottom.addr(), size))
}

/// The same for the first thread where /proc is out of reach. The kernel puts the program's name
/// at the top of that stack.
fn first_stack() -> Option<(usize, usize)> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid to write.
    let top = unsafe {
        libc::getrlimit(libc::RLIMIT_STACK, &mut limit);
        libc::getauxval(libc::AT_EXECFN) as usize
    };
    let size = usize::try_from(limit.rlim_cur).ok()?;
    Some((top.checked_sub(size)?, size))
}

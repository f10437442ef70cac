//! Sleeping for the peer's next Send, and waking a peer that does.
//!
//! A server sleeps on many links, so it is woken through the socket. A client that expects a reply soon sleeps
//! on the flag itself, as a futex, which takes one system call at each end and no descriptor.

use super::layout::{Direction, ON_FUTEX, Side};
use super::memory::ShmMemory;
use crate::fabric::Sleeper;
use crate::sys::Time;
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use rustix::thread::futex::{self, Flags, Timespec};
use std::sync::atomic::{Ordering, fence};

impl ShmMemory {
    /// Wakes the peer if it sleeps.
    #[inline(always)]
    pub fn wake_peer(&self, outgoing: &Direction) {
        // Pairs with the fence in `arm`: either the peer sees our news or we see its flag.
        fence(Ordering::SeqCst);
        if outgoing.asleep.0.load(Ordering::Relaxed) != 0 {
            self.wake_sleeper(outgoing);
        }
    }

    #[cold]
    fn wake_sleeper(&self, outgoing: &Direction) {
        let is_woken = match outgoing.asleep.0.swap(0, Ordering::Relaxed) {
            0 => true,
            ON_FUTEX => futex::wake(&outgoing.asleep.0, Flags::empty(), 1).is_ok(),
            _ => self.socket.get().is_ok_and(|socket| {
                match send(&*socket, &[0], SendFlags::NOSIGNAL) {
                    // A closed socket is noticed when we read.
                    Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => true,
                    // A full one is readable already, but a server waits for an edge.
                    Err(errno) => errno == Errno::AGAIN && self.shared.side == Side::Server,
                }
            }),
        };
        self.has_failed.fetch_or(!is_woken, Ordering::Relaxed);
    }
}

impl Sleeper for ShmMemory {
    fn sleep(&self, until: Time) {
        let left = Timespec::try_from(until - Time::now()).unwrap_or_default();
        // Whatever ends it, the caller looks again.
        let _ =
            futex::wait(&self.shared.incoming().asleep.0, Flags::empty(), ON_FUTEX, Some(&left));
    }
}

//! The routine with which the program hears of a connection's end, and of the next.

use super::Turns;
use crate::proto::client::{ConnectionEvent, HandleId};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct Observer {
    pub handle: HandleId,
    /// False refuses a new connection.
    routine: Box<dyn Fn(ConnectionEvent) -> bool + Send + Sync>,
    /// Held while that runs. A forked child finds it free.
    running: Turns,
    is_stopped: AtomicBool,
}

impl Observer {
    pub fn new(
        handle: HandleId,
        routine: impl Fn(ConnectionEvent) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { handle, routine: Box::new(routine), running: Turns::new(), is_stopped: false.into() }
    }

    pub(super) fn tell(&self, event: ConnectionEvent) -> bool {
        let _turn = self.running.take();
        self.is_stopped.load(Relaxed) || (self.routine)(event)
    }

    /// When this returns the routine no longer runs, unless it is the caller.
    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        self.running.await_holder();
    }
}

//! Whether a worker is in a handler, and whether the standby thread has its reactor meanwhile.

use crate::sys::sync::Mutex;
use crate::sys::sync::atomic::{AtomicU64, Ordering::SeqCst};

const IN_HANDLER: u64 = 1;
const LENT: u64 = 2;
/// Above those bits, the handlers are counted.
const STEP: u64 = 4;

#[derive(Default)]
pub struct Activity {
    word: AtomicU64,
    /// Held while the reactor is lent, driven by another, or taken back.
    loan: Mutex<()>,
}

/// Equal only within one handler, or between the same two.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct HandlerState(u64);

impl HandlerState {
    pub fn is_in_handler(self) -> bool {
        self.0 & IN_HANDLER != 0
    }

    pub fn is_lent(self) -> bool {
        self.0 & LENT != 0
    }

    /// Whether nobody attends to the worker's reactor.
    pub fn is_unattended(self) -> bool {
        self.0 & (IN_HANDLER | LENT) == IN_HANDLER
    }

    /// True for one handler in sixteen.
    pub fn is_sampled(self) -> bool {
        (self.0 / STEP).is_multiple_of(16)
    }
}

impl Activity {
    pub fn now(&self) -> HandlerState {
        HandlerState(self.word.load(SeqCst))
    }

    /// For the worker.
    #[inline]
    pub fn enter_handler(&self) -> HandlerState {
        HandlerState(self.word.fetch_add(STEP + IN_HANDLER, SeqCst) + STEP + IN_HANDLER)
    }

    /// For the worker. False if its reactor was lent, and then it must be [reclaimed](Self::reclaim).
    #[inline(always)]
    pub fn leave_handler(&self, entered: HandlerState) -> bool {
        self.word.compare_exchange(entered.0, entered.0 - IN_HANDLER, SeqCst, SeqCst).is_ok()
    }

    /// Runs `reclaim` once nobody else drives the reactor.
    pub fn reclaim(&self, entered: HandlerState, reclaim: impl FnOnce()) {
        // Under the lock, or the standby would spin on a reactor that it may not drive.
        let _loan = self.loan.lock();
        self.word.store(entered.0 - IN_HANDLER, SeqCst);
        reclaim();
    }

    /// Runs `lend` if the worker is still in the handler of `state`, and its reactor not yet lent.
    pub fn lend(&self, state: HandlerState, lend: impl FnOnce()) {
        let _loan = self.loan.lock();
        if state.is_unattended()
            && self.word.compare_exchange(state.0, state.0 | LENT, SeqCst, SeqCst).is_ok()
        {
            lend();
        }
    }

    /// Runs `drive` if the reactor is lent. It stays so until that returns.
    pub fn while_lent(&self, drive: impl FnOnce()) {
        let _loan = self.loan.lock();
        if self.word.load(SeqCst) & LENT != 0 {
            drive();
        }
    }
}

#[cfg(test)]
mod tests;

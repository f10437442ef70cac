//! A thread that looks at things at intervals, for work that no caller may come back to do. It runs
//! only while there are such things.

use super::PerProcess;
use super::sync::{Mutex, MutexGuard};
use std::sync::{Arc, Weak};
use std::time::Duration;

/// The thread outlasts its last item by about this long, since another may soon come.
const LINGER: Duration = Duration::from_millis(20);

pub trait Ticked: Send + Sync + 'static {
    /// False if it needs no more ticks, until it is added again.
    fn tick(&self) -> bool;
}

struct State<T> {
    items: Vec<Weak<T>>,
    is_running: bool,
}

pub struct Ticker<T> {
    name: &'static str,
    interval: Duration,
    state: PerProcess<Mutex<State<T>>>,
}

impl<T: Ticked> Ticker<T> {
    pub const fn new(name: &'static str, interval: Duration) -> Self {
        Self { name, interval, state: PerProcess::new() }
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.state.get_or(|| Mutex::new(State { items: Vec::new(), is_running: false })).lock()
    }

    /// It is ticked once the thread has been [started](Self::start).
    pub fn add(&self, item: &Arc<T>) {
        let items = &mut self.state().items;
        if items.len() == items.capacity() {
            items.retain(|item| item.strong_count() > 0);
        }
        items.push(Arc::downgrade(item));
    }

    /// False if there can be no thread. There is none under `ulimit -v`, since malloc may reserve
    /// 64 MiB for it.
    pub fn start(&'static self) -> bool {
        let is_running = &mut self.state().is_running;
        *is_running = *is_running
            || super::limits::address_space() == usize::MAX
                && super::thread::spawn(self.name, || self.run()).is_ok();
        *is_running
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.state().items.iter().filter_map(Weak::upgrade).collect()
    }

    fn run(&self) {
        let (mut ticked, mut done, mut idle) = (Vec::new(), Vec::new(), Duration::ZERO);
        loop {
            super::sleep(self.interval);
            // An item may be added under its own lock, so it is ticked outside this one.
            ticked.extend(self.state().items.iter().cloned());
            done.extend(ticked.drain(..).filter(|it| !it.upgrade().is_some_and(|it| it.tick())));
            let State { items, is_running } = &mut *self.state();
            for item in done.drain(..) {
                items.iter().position(|it| it.ptr_eq(&item)).map(|index| items.swap_remove(index));
            }
            idle = if items.is_empty() { idle + self.interval } else { Duration::ZERO };
            if idle >= LINGER {
                return *is_running = false;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    impl Ticked for AtomicU32 {
        fn tick(&self) -> bool {
            self.fetch_sub(1, SeqCst) > 1
        }
    }

    #[test]
    fn the_thread_ticks_until_it_is_not_wanted_and_starts_again() {
        static TICKER: Ticker<AtomicU32> = Ticker::new("test", Duration::from_millis(1));
        for _ in 0..2 {
            let left = Arc::new(AtomicU32::new(3));
            TICKER.add(&left);
            assert!(TICKER.start());
            while TICKER.state().is_running {
                std::thread::sleep(TICKER.interval);
            }
            assert_eq!(left.load(SeqCst), 0);
        }
    }
}

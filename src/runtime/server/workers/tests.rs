use super::*;
use crate::runtime::server::mock::{self, Mock};
use crate::runtime::server::{Description, Incoming, Service, history};
use crate::sys::model;
use rustix::event::epoll::EventFlags;
use std::os::fd::AsRawFd;
use std::time::Duration;

const WORKERS: usize = 2;
const CALLS: u32 = 4;

/// One handler returns only when all the others have run.
#[derive(Clone)]
struct Handlers {
    blocking: u32,
    /// A bit for each call.
    started: Arc<AtomicUsize>,
}

impl Handlers {
    fn await_all(&self) {
        model::wait_until(None, || self.started.load(SeqCst).count_ones() == CALLS);
    }
}

impl Service for Handlers {
    fn run(&self, _: &Arc<Endpoint>, call: &mut Incoming) {
        let number = std::mem::take(&mut call.message).xid().unwrap().0;
        assert!(self.started.fetch_or(1 << number, SeqCst) & 1 << number == 0);
        if number == self.blocking {
            self.await_all();
        } else if fastrand::u8(..4) == 0 {
            model::sleep(Duration::from_millis(5));
        }
    }
}

/// A pool that has all its threads, so that it starts none of the system's.
fn start_pool() -> (Arc<WorkerPool>, Vec<shuttle::thread::JoinHandle<()>>) {
    let worker = |_| OnceLock::from(Arc::new(Worker::new(Reactor::new().unwrap())));
    let (workers, standby) = ((0..WORKERS).map(worker).collect(), Standby::new().unwrap().into());
    let pool = Arc::new(WorkerPool { workers, standby, ..WorkerPool::new(WORKERS) });
    *POOLS.get_or(Pools::default).current.lock() = Some(pool.clone());
    let start = |worker: Option<Arc<Worker>>| {
        let pool = pool.clone();
        model::spawn(move || match worker {
            Some(worker) => worker.run(&pool),
            None => pool.standby.wait().run(&pool),
        })
    };
    let threads = pool.workers().cloned().map(Some).chain([None]).map(start).collect();
    (pool, threads)
}

#[test]
fn a_blocked_handler_holds_up_no_call() {
    model::check(3000, || {
        // A worker soon stops polling.
        model::set_pace(Duration::from_micros(200));
        for number in 0..CALLS {
            let is_quick = fastrand::u8(..3) > 0;
            (0..8).for_each(|_| history::record(history::key(&mock::message(number)), is_quick));
        }
        let (pool, threads) = start_pool();
        let reactors: Vec<_> = pool.workers().map(|worker| &worker.reactor).collect();
        let handlers = Handlers { blocking: fastrand::u32(..CALLS - 1), started: Arc::default() };
        let sockets = [mock::descriptor(), mock::descriptor()];
        let endpoints = sockets.each_ref().map(|socket| {
            let reactor = fastrand::choice(&reactors).unwrap();
            let description = Description { fd: socket.as_raw_fd(), ..Description::default() };
            let source = Mock::new();
            let endpoint = Endpoint::new(&description, source, &|_| Box::new(handlers.clone()));
            endpoint.register();
            endpoint.watch(Mock::of(&endpoint).completions.as_raw_fd(), EventFlags::IN).unwrap();
            endpoint.move_to(Some(Arc::clone(reactor)));
            endpoint
        });
        for number in 0..CALLS {
            // The longest pause lets the standby park.
            model::sleep(Duration::from_millis(fastrand::choice([0, 0, 2, 4, 20]).unwrap()));
            Mock::of(fastrand::choice(&endpoints).unwrap()).receive(number);
        }
        handlers.await_all();
        dismiss();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        for endpoint in endpoints {
            endpoint.unwatch(Mock::of(&endpoint).completions.as_raw_fd());
            endpoint.close(None);
        }
    });
}

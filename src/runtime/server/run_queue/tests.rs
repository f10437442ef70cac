use super::*;
use crate::sys::model;

/// An endpoint, as the number of its calls that have been run.
type Item = AtomicUsize;

#[derive(Clone)]
struct Pool {
    queue: Arc<RunQueue<Item>>,
    spares: Arc<Mutex<Vec<shuttle::thread::JoinHandle<()>>>>,
}

impl Pool {
    fn new() -> Self {
        Self { queue: Arc::new(RunQueue::new()), spares: Arc::default() }
    }

    /// As a worker does, with room for two spare ones. False if the queue has been closed.
    fn offer(&self, item: &Arc<Item>, calls: usize, run: fn(&Item)) -> bool {
        let start = || {
            let (mut spares, queue) = (self.spares.lock(), self.queue.clone());
            let serve = move || queue.serve(true, |item| (run(&item), true).1);
            (spares.len() < 2).then(|| spares.push(model::spawn(serve))).is_some()
        };
        let offered = self.queue.push(item, calls);
        while self.queue.add_spare(start) {}
        offered
    }

    fn join(&self) {
        let spares = std::mem::take(&mut *self.spares.lock());
        spares.into_iter().for_each(|spare| spare.join().unwrap());
    }
}

fn count(item: &Item) {
    item.fetch_add(1, SeqCst);
}

#[test]
fn every_call_on_offer_is_run_once() {
    model::check(9000, || {
        let pool = Pool::new();
        let workers = [pool.clone(), pool.clone()].map(|pool| {
            model::spawn(move || {
                let item = Arc::default();
                for calls in [1, 2] {
                    assert!(pool.offer(&item, calls, count));
                    if fastrand::bool()
                        && pool.queue.unclaimed() > 0
                        && let Some(item) = pool.queue.try_pop()
                    {
                        count(&item);
                    }
                }
                model::wait_until(None, || item.load(SeqCst) >= 3);
                item
            })
        });
        let items = workers.map(|worker| worker.join().unwrap());
        assert!(pool.queue.close().is_empty());
        pool.join();
        assert!(items.iter().all(|item| item.load(SeqCst) == 3));
    });
}

#[test]
fn a_call_does_not_wait_while_a_spare_worker_sleeps() {
    fn meet_another(item: &Item) {
        let pair = item.fetch_add(1, SeqCst) / 2;
        model::wait_until(None, || item.load(SeqCst) >= 2 * pair + 2);
    }
    model::check(6000, || {
        let (pool, item) = (Pool::new(), Arc::default());
        (0..4).for_each(|_| assert!(pool.offer(&item, 1, meet_another)));
        model::wait_until(None, || item.load(SeqCst) == 4);
        pool.queue.close();
        pool.join();
    });
}

#[test]
fn closing_ends_the_spare_workers_and_loses_no_endpoint() {
    model::check(6000, || {
        let (pool, item) = (Pool::new(), Arc::default());
        let queue = pool.queue.clone();
        let closing = model::spawn(move || queue.close());
        let offered = (0..3).filter(|_| pool.offer(&item, 1, count)).count();
        let left = closing.join().unwrap();
        pool.join();
        assert_eq!(left.len(), usize::from(item.load(SeqCst) < offered));
    });
}

#[test]
fn endpoints_take_turns() {
    let (queue, items) = (RunQueue::new(), ['a', 'b', 'c'].map(Arc::new));
    for (item, calls) in [(0, 2), (1, 1), (0, 2), (2, 2)] {
        queue.push(&items[item], calls);
    }
    let order: String = std::iter::from_fn(|| queue.try_pop()).map(|item| *item).collect();
    assert_eq!(order, "abcacaa");
}

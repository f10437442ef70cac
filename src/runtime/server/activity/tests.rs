use super::*;
use crate::sys::model;
use std::sync::Arc;

#[derive(Default)]
struct Worker {
    activity: Activity,
    /// Held by the thread that drives the reactor, which never has to wait for it.
    reactor: Mutex<()>,
    /// Whether the standby watches the reactor.
    watched: Mutex<bool>,
}

impl Worker {
    fn drive(&self) {
        let _driving = self.reactor.try_lock().expect("two threads drive one reactor");
        model::step();
    }

    fn lend(&self, state: HandlerState) {
        self.activity.lend(state, || {
            self.drive();
            assert!(!std::mem::replace(&mut *self.watched.lock(), true), "it is lent twice");
        });
    }
}

#[test]
fn a_worker_and_the_standby_never_drive_a_reactor_at_once() {
    model::check(8000, || {
        let worker = Arc::new(Worker::default());
        let watched = worker.clone();
        let standby = model::spawn(move || {
            for _ in 0..3 {
                watched.lend(watched.activity.now());
                watched.activity.while_lent(|| watched.drive());
            }
        });
        for _ in 0..3 {
            let entered = worker.activity.enter_handler();
            if fastrand::bool() {
                worker.lend(entered);
            }
            if !worker.activity.leave_handler(entered) {
                worker.activity.reclaim(entered, || *worker.watched.lock() = false);
            }
            assert!(!*worker.watched.lock(), "it has not been taken back");
            worker.drive();
        }
        standby.join().unwrap();
    });
}

use super::*;
use crate::sys::model;

/// Some threads take the turn again and again, at once or after a pause, and then stay away.
fn take_turns(turns: &Arc<Turns>, may_open: bool) {
    model::set_pace(Duration::from_nanos(fastrand::choice([100, 100, 2000]).unwrap()));
    let taken = Arc::new(AtomicBool::from(false));
    let caller = |_| {
        let (turns, taken) = (turns.clone(), taken.clone());
        model::spawn(move || {
            for _ in 0..fastrand::u8(1..6) {
                let Some(turn) = turns.take() else {
                    assert!(may_open, "a call has gone without its turn");
                    continue;
                };
                assert!(!taken.swap(true, Relaxed), "two threads have the turn");
                assert!(turns.take().is_none());
                if fastrand::u8(..8) == 0 {
                    model::sleep(3 * WATCH);
                }
                taken.store(false, Relaxed);
                drop(turn);
            }
        })
    };
    let callers: Vec<_> = (0..fastrand::u8(2..5)).map(caller).collect();
    callers.into_iter().for_each(|caller| caller.join().unwrap());
    let state = turns.state.lock();
    assert!(state.holder.is_none() && state.queue.is_empty() && state.watcher.is_none());
}

#[test]
fn one_thread_has_the_turn_and_every_thread_gets_it() {
    model::check(16_000, || take_turns(&Arc::new(Turns::new()), false));
}

#[test]
fn opening_and_closing_strands_nobody() {
    model::check(12_000, || {
        let turns = Arc::new(Turns::new());
        let switched = turns.clone();
        let switch = model::spawn(move || {
            for open in [true, false] {
                (0..fastrand::u8(..30)).for_each(|_| model::step());
                switched.set_open(open);
            }
        });
        take_turns(&turns, true);
        switch.join().unwrap();
    });
}

#[test]
fn once_open_nobody_waits_for_the_holder() {
    model::check(4000, || {
        let turns = Arc::new(Turns::new());
        let _held = turns.take();
        let callers = [turns.clone(), turns.clone()]
            .map(|turns| model::spawn(move || assert!(turns.take().is_none())));
        turns.set_open(true);
        callers.into_iter().for_each(|caller| caller.join().unwrap());
    });
}

//! The client's and the server's sessions under seeded schedules of delays and faults.
//!
//! `client` and `server` do what the runtime does: they perform actions and bring events, over a
//! simulated `stream` and `wire`. `callers` and `handlers` are the two programs, as `callbacks` and
//! `callback_handlers` are for the reverse direction. `checks` holds what must be true of every
//! call, and each feature's file has its own checks. `scripts/planted-faults` shows that they
//! can fail.

mod arguments;
mod callback_handlers;
mod callbacks;
mod callers;
mod checks;
mod client;
mod connect;
mod content;
mod coverage;
mod departure;
mod destinations;
mod drain;
mod handlers;
mod notifications;
mod reconnection;
mod scenario;
mod server;
mod silence;
mod stream;
mod wire;
mod world;

use crate::config::Transport;
use coverage::{Coverage, Path};
use scenario::{CallingBack, Scenario};
use wire::{CLIENT, SERVER};
use world::{Fault, World};

/// The longest Send, which is the least that RFC 8166 allows.
const INLINE: usize = 1024;

const FAULTS: [Fault; 7] = [
    Fault::Cut,
    Fault::Break(CLIENT),
    Fault::Break(SERVER),
    Fault::Timeout,
    Fault::Famine(CLIENT),
    Fault::Famine(SERVER),
    Fault::ToggleWorkers,
];

/// Runs a schedule with each fault before the step of its number. Returns how many steps it took.
fn run(seed: u64, faults: &[(usize, Fault)], coverage: &mut Coverage) -> usize {
    let schedule = || {
        let (mut world, mut steps) = (World::new(seed), 0);
        loop {
            let due = faults.iter().filter(|(step, _)| *step == steps);
            due.for_each(|(_, fault)| world.inject(*fault));
            if !world.step() {
                return (steps, world.check_end());
            }
            steps += 1;
            assert!(steps < 100_000, "it never comes to rest");
        }
    };
    let (steps, reached) = std::panic::catch_unwind(schedule)
        .unwrap_or_else(|_| panic!("in run({seed}, &{faults:?})"));
    coverage.add(&reached);
    steps
}

fn seeds(native: u64) -> std::ops::Range<u64> {
    0..if cfg!(miri) { 3 } else { native }
}

#[test]
fn delays_alone_never_end_the_link() {
    let mut coverage = Coverage::default();
    for seed in seeds(8_000) {
        run(seed, &[], &mut coverage);
    }
    coverage.require(&[Path::Upgraded, Path::CreditsCameBack, Path::TimedOutOnLink]);
    coverage.require(&[Path::CallbackOnLink, Path::CallInsideAwaitedCallback]);
    coverage.require(&[Path::Placed, Path::ArgumentsPlaced]);
}

#[test]
fn each_fault_at_every_step_loses_and_repeats_nothing() {
    let mut coverage = Coverage::default();
    let quick = |is_wanted: fn(&Scenario) -> bool, count| {
        let scenarios = (0..).map(|seed| (seed, World::new(seed).scenario));
        let wanted = scenarios.filter(move |(_, scenario)| !scenario.bulk && is_wanted(scenario));
        wanted.map(|(seed, _)| seed).take(if cfg!(miri) { 1 } else { count })
    };
    let calls_back =
        |it: &Scenario| it.callbacks != CallingBack::Never && it.named == Some(Transport::Rdma);
    let places = quick(|_| true, 1000).find(|&seed| {
        let mut coverage = Coverage::default();
        run(seed, &[], &mut coverage);
        coverage.has(Path::Placed)
    });
    for seed in quick(|_| true, 20).chain(quick(calls_back, 4)).chain(places) {
        let restart = World::new(seed).scenario.reconnects.then_some(Fault::Restart);
        for step in (0..run(seed, &[], &mut coverage)).step_by(if cfg!(miri) { 100 } else { 1 }) {
            for fault in FAULTS.into_iter().chain(restart) {
                run(seed, &[(step, fault)], &mut coverage);
            }
        }
    }
    coverage.require(&[Path::Resent, Path::UpgradedAgain, Path::StandardFailed]);
    coverage.require(&[Path::CallbackResent, Path::RanAgain, Path::Interrupted]);
    coverage.require(&[Path::Placed, Path::ArgumentsResent]);
}

#[test]
fn faults_together_reach_every_path_and_lose_and_repeat_nothing() {
    let (mut random, mut coverage) = (fastrand::Rng::with_seed(0), Coverage::default());
    for seed in seeds(15_000) {
        let faults = [(); 3].map(|()| (random.usize(..300), random.choice(FAULTS).unwrap()));
        let restarts = [(); 2].map(|()| (random.usize(..400), Fault::Restart));
        let vanishing = [(random.usize(..600), Fault::Vanish)];
        run(seed, &[&faults[..], &restarts, &vanishing].concat(), &mut coverage);
    }
    for seed in seeds(6_000) {
        let events = [Fault::Pause, Fault::Pause, Fault::Drain, random.choice(FAULTS).unwrap()];
        let events = events.map(|event| (random.usize(..300), event));
        run(seed, &events[..3 + seed as usize % 2], &mut coverage);
    }
    coverage.require(Path::ALL);
}

//! The engine under seeded schedules of delays and faults. Whatever happens, each call runs once
//! and in order, bytes arrive intact, credits are kept, and all memory comes back.

mod wire;
mod world;

use wire::{CLIENT, SERVER};
use world::{Fault, World};

/// The longest Send, which is the least that RFC 8166 allows.
const INLINE: usize = 1024;

const FAULTS: [Fault; 6] = [
    Fault::Cut,
    Fault::Break(CLIENT),
    Fault::Break(SERVER),
    Fault::Timeout,
    Fault::Famine(CLIENT),
    Fault::Famine(SERVER),
];

/// Runs a schedule with each fault before the step of its number. Returns how many steps it took,
/// and whether the link failed though it had memory.
fn run(seed: u64, faults: &[(usize, Fault)]) -> (usize, bool) {
    let schedule = || {
        let (mut world, mut steps) = (World::new(seed), 0);
        loop {
            let due = faults.iter().filter(|(step, _)| *step == steps);
            due.for_each(|(_, fault)| world.inject(*fault));
            if !world.step() {
                return (steps, world.check());
            }
            steps += 1;
            assert!(steps < 100_000, "it never comes to rest");
        }
    };
    std::panic::catch_unwind(schedule).unwrap_or_else(|_| panic!("in run({seed}, &{faults:?})"))
}

#[test]
fn delays_alone_never_end_the_link() {
    for seed in 0..2000 {
        assert!(!run(seed, &[]).1, "seed {seed}");
    }
}

#[test]
fn each_fault_at_every_step_loses_and_repeats_nothing() {
    let mut schedules = 0;
    for seed in 0..12 {
        for step in 0..run(seed, &[]).0 {
            schedules += FAULTS.map(|fault| run(seed, &[(step, fault)])).len();
        }
    }
    assert!(schedules > 4000, "{schedules}");
}

#[test]
fn several_faults_together_lose_and_repeat_nothing() {
    let mut random = fastrand::Rng::with_seed(0);
    for seed in 0..3000 {
        run(seed, &[(); 3].map(|()| (random.usize(..150), random.choice(FAULTS).unwrap())));
    }
}

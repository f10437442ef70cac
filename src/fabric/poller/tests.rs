use super::*;
use crate::sys::model;

#[test]
fn no_wake_up_is_lost_and_none_lasts() {
    const WAKE_UPS: usize = 4;
    model::check(12_000, || {
        let poller = Arc::new(Poller::new().unwrap());
        let wakers = [poller.clone(), poller.clone()].map(|poller| {
            model::spawn(move || {
                for _ in 0..WAKE_UPS / 2 {
                    poller.start_polling(&Arc::new(0));
                    poller.wake();
                }
            })
        });
        let (mut polled, mut waits) = (Snapshot::default(), 0);
        while polled.items.len() < WAKE_UPS {
            // A reactor also resets after polling, with no wait.
            let seen = fastrand::u8(..4) > 0 && poller.wait(None).unwrap().woken;
            waits += usize::from(seen);
            assert!(waits <= WAKE_UPS, "one wake-up has ended two waits");
            poller.reset(seen);
            poller.refresh(&mut polled);
        }
        wakers.into_iter().for_each(|waker| waker.join().unwrap());
        let is_woken = || poller.wait(Some(Duration::ZERO)).unwrap().woken;
        poller.reset(is_woken());
        assert!(!is_woken());
    });
}

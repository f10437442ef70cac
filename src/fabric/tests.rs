//! What every fabric must do. A fabric runs these with [`link_tests`].

use super::{Access, FIRST_RECEIVES, INLINE_SIZE, Link, Serial};
use crate::pool::Span;
use crate::sys::{interest, poll};
use std::io;
use std::time::{Duration, Instant};

pub type End = Box<dyn Link>;
/// Makes the connecting and the accepting end of a new link.
pub type Connect = fn() -> (End, End);

/// Makes a test of each check in this file, with the given attributes.
macro_rules! link_tests {
    ($connect:path $(, #[$attribute:meta])?) => {
        $crate::fabric::tests::link_tests!(@each $connect, cfg(test) $(, $attribute)?;
            sends_of_every_size_arrive_in_order
            a_full_queue_loses_nothing
            writes_land_before_their_send
            reads_fetch_exposed_memory
            a_sleeper_is_woken_once
            dropping_a_link_ends_its_peer
            aborting_wakes_both_ends
            a_child_leaves_the_link_alone);
    };
    (@each $connect:path, $($attribute:meta),*; $name:ident $($rest:ident)*) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            $crate::fabric::tests::$name($connect)
        }
        $crate::fabric::tests::link_tests!(@each $connect, $($attribute),*; $($rest)*);
    };
    (@each $connect:path, $($attribute:meta),*;) => {};
}
pub(crate) use link_tests;

pub fn deadline() -> Option<Instant> {
    Some(Instant::now() + Duration::from_secs(30))
}

pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn staged(end: &End, bytes: &[u8]) -> Span {
    let span = end.memory().stage(bytes.len()).unwrap();
    span.write(0, bytes);
    span
}

pub fn is_woken(end: &End, deadline: Option<Instant>) -> bool {
    poll(&mut end.descriptors().map(|fd| interest(fd, libc::POLLIN)), deadline).unwrap() > 0
}

/// Sleeps, as the contract says to, until `news` has some.
fn wait<T>(
    end: &mut End,
    mut news: impl FnMut(&mut End) -> io::Result<Option<T>>,
) -> io::Result<T> {
    let mut retries = 0..30_000;
    loop {
        end.arm()?;
        if let Some(news) = news(end)? {
            return Ok(news);
        }
        if end.is_short_of_memory() {
            retries.next().expect("the link gets memory");
            std::thread::sleep(Duration::from_millis(1));
        } else {
            assert!(is_woken(end, deadline()), "nothing woke the link");
        }
        end.acknowledge();
    }
}

pub fn next(end: &mut End) -> io::Result<Vec<u8>> {
    wait(end, |end| Ok(end.receive()?.map(|message| message.to_vec())))
}

pub fn finish(end: &mut End, serial: Serial) -> io::Result<()> {
    wait(end, |end| {
        assert!(end.receive()?.is_none());
        Ok((end.finished() >= serial).then_some(()))
    })
}

/// A message from one end, which the other takes.
pub fn pass(from: &mut End, to: &mut End, message: &[u8]) {
    let (head, tail) = message.split_at(message.len() / 3);
    from.send(&[head, tail], false).unwrap();
    assert!(next(to).unwrap() == message, "{} bytes", message.len());
}

pub fn sends_of_every_size_arrive_in_order(connect: Connect) {
    let (mut client, mut server) = connect();
    for len in (1..300).step_by(5).chain([255, 257, 4095, 4096, INLINE_SIZE - 1, INLINE_SIZE]) {
        pass(&mut client, &mut server, &pattern(len, 1));
        pass(&mut server, &mut client, &pattern(len, 2));
    }
}

pub fn a_full_queue_loses_nothing(connect: Connect) {
    let (mut client, mut server) = connect();
    let receives = server.ensure_receives(32);
    assert!(receives >= FIRST_RECEIVES);
    let messages: Vec<_> = (1..receives).map(|i| pattern([20, 5000][i % 2], i as u64)).collect();
    for message in &messages {
        client.send(&[message], false).unwrap();
    }
    let serial = client.send(&[], true).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| finish(&mut client, serial).unwrap());
        messages.iter().for_each(|message| assert!(next(&mut server).unwrap() == *message));
        assert_eq!(next(&mut server).unwrap(), []);
    });

    let bytes = pattern(500 * 100, 3);
    let (from, into) = (staged(&server, &bytes), staged(&client, &vec![0; bytes.len()]));
    let lease = client.expose(into.clone(), Access::Write).unwrap();
    pass(&mut client, &mut server, b"call");
    for at in (0..bytes.len()).step_by(100) {
        server.write(from.slice(at..at + 100), lease.segment.slice(at, 100)).unwrap();
    }
    let serial = server.send(&[b"reply"], true).unwrap();
    finish(&mut server, serial).unwrap();
    assert_eq!(next(&mut client).unwrap(), b"reply");
    assert!(into.view().to_vec() == bytes);
    client.revoke(vec![lease]);
}

pub fn writes_land_before_their_send(connect: Connect) {
    let (mut client, mut server) = connect();
    // More rounds than a memory window has keys.
    for len in (1..300).chain([300_001]) {
        let (bytes, into) = (pattern(len, 4), staged(&client, &vec![0; len]));
        let lease = client.expose(into.clone(), Access::Write).unwrap();
        pass(&mut client, &mut server, b"call");
        server.write(staged(&server, &bytes), lease.segment).unwrap();
        let serial = server.send(&[b"reply"], true).unwrap();
        finish(&mut server, serial).unwrap();
        assert_eq!(next(&mut client).unwrap(), b"reply");
        client.revoke(vec![lease]);
        assert!(into.view().to_vec() == bytes, "{len} bytes");
    }
}

pub fn reads_fetch_exposed_memory(connect: Connect) {
    let (mut client, mut server) = connect();
    let bytes = pattern(400_000, 5);
    let lease = client.expose(staged(&client, &bytes), Access::Read).unwrap();
    pass(&mut client, &mut server, b"call");
    for piece in [bytes.len(), 2000] {
        let into = staged(&server, &vec![0; bytes.len()]);
        let transfers: Vec<_> = (0..bytes.len())
            .step_by(piece)
            .map(|at| (into.slice(at..at + piece), lease.segment.slice(at, piece)))
            .collect();
        let serial = server.read(&transfers).unwrap();
        finish(&mut server, serial).unwrap();
        assert!(into.view().to_vec() == bytes);
    }
    client.revoke(vec![lease]);
}

pub fn a_sleeper_is_woken_once(connect: Connect) {
    let (mut client, mut server) = connect();
    pass(&mut client, &mut server, b"first");
    // A wake-up may come some time after its message.
    while is_woken(&server, Some(Instant::now() + Duration::from_millis(300))) {
        server.acknowledge();
    }
    server.arm().unwrap();
    assert!(!is_woken(&server, Some(Instant::now() + Duration::from_millis(50))));
    client.send(&[b"second"], false).unwrap();
    assert!(is_woken(&server, deadline()));
    server.acknowledge();
    assert!(!is_woken(&server, Some(Instant::now())));
    assert_eq!(server.receive().unwrap().unwrap().to_vec(), b"second");
}

pub fn dropping_a_link_ends_its_peer(connect: Connect) {
    let (mut client, mut server) = connect();
    let serial = client.send(&[b"last words"], true).unwrap();
    finish(&mut client, serial).unwrap();
    drop(client);
    assert_eq!(next(&mut server).unwrap(), b"last words");
    assert!(next(&mut server).is_err());
    assert!(server.receive().is_err());
}

pub fn aborting_wakes_both_ends(connect: Connect) {
    let (mut client, mut server) = connect();
    client.arm().unwrap();
    client.abort();
    assert!(is_woken(&client, deadline()));
    assert!(client.receive().is_err());
    assert!(next(&mut server).is_err());
}

/// Runs `body` in a forked child, which must not panic.
pub fn in_child(body: impl FnOnce()) {
    // SAFETY: the child never returns to the test harness.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            libc::_exit(outcome.is_err().into());
        }
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0, "the child failed");
    }
}

pub fn a_child_leaves_the_link_alone(connect: Connect) {
    let mut ends = Some(connect());
    in_child(|| {
        let (mut client, mut server) = connect();
        drop(ends.take());
        pass(&mut client, &mut server, &pattern(5000, 6));
    });
    let (mut client, mut server) = ends.unwrap();
    pass(&mut client, &mut server, &pattern(5000, 7));
    pass(&mut server, &mut client, &pattern(5000, 8));
}

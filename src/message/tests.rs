//! The streams against a plain vector, on seeded random scripts.

use super::*;
use crate::abi::{Xdr, xdr};
use crate::pool;
use fastrand::Rng;
use std::cell::RefCell;

const SEEDS: u64 = if cfg!(miri) { 6 } else { 300 };

#[derive(Default)]
struct TestSink {
    stages: bool,
    drained: Option<RefCell<Vec<u8>>>,
}

impl Sink for TestSink {
    fn stage(&self, _: usize, len: usize) -> Option<Span> {
        self.stages.then(|| pool::allocate(len).unwrap())
    }

    fn admit(&self, bytes: View) -> Option<Span> {
        pool::borrow_back(bytes).filter(|_| self.stages)
    }

    fn drain(&self, slices: &[View]) -> bool {
        self.drained
            .as_ref()
            .map(|sent| sent.borrow_mut().extend(slices.iter().flat_map(|slice| slice.to_vec())))
            .is_some()
    }
}

fn random_bytes(random: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

fn put(xdrs: *mut Xdr, bytes: View) -> bool {
    // SAFETY: the tests pass live streams.
    unsafe { xdr::put_bytes(xdrs, bytes.start(), bytes.len() as u32) }
}

fn get(xdrs: *mut Xdr, len: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len];
    // SAFETY: the tests pass live streams.
    unsafe { xdr::get_bytes(xdrs, bytes.as_mut_ptr(), len as u32) }.then_some(bytes)
}

fn position(xdrs: *mut Xdr) -> usize {
    // SAFETY: the tests pass live streams.
    unsafe { (*(*xdrs).x_ops).x_getpostn.unwrap()(xdrs) as usize }
}

fn seek(xdrs: *mut Xdr, position: usize) -> bool {
    // SAFETY: the tests pass live streams.
    unsafe { (*(*xdrs).x_ops).x_setpostn.unwrap()(xdrs, position as u32) != 0 }
}

/// With the address that they had.
fn adopt(xdrs: *mut Xdr, len: usize) -> Option<(Vec<u8>, usize)> {
    // SAFETY: the stream is live, and gives away `len` bytes for `release` to free.
    unsafe {
        let start = xdr::adopt(xdrs, len as u32)?;
        let bytes = std::slice::from_raw_parts(start, len).to_vec();
        pool::release(start);
        Some((bytes, start.addr()))
    }
}

#[test]
fn patched_messages_match_a_vector_and_leave_lent_memory_alone() {
    let original = random_bytes(&mut Rng::with_seed(0), 100_000);
    let lent = pool::allocate(original.len()).unwrap();
    lent.write(0, &original);
    pool::lend(lent.clone());
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let sink =
            TestSink { stages: seed % 3 == 1, drained: (seed % 3 == 2).then(RefCell::default) };
        let (mut model, mut cursor, mut marks) = (Vec::new(), 0, Vec::new());
        let message = Encoder::run(&sink, |xdrs| {
            for _ in 0..random.usize(..30) {
                let len = random.usize(..100_000) >> random.u32(..12)
                    & if random.bool() { !3 } else { !0 };
                let own = random_bytes(random, len);
                match random.u8(..12) {
                    0 => marks.push(position(xdrs)),
                    1 if !marks.is_empty() => {
                        cursor = marks[random.usize(..marks.len())] + random.usize(..600);
                        assert!(seek(xdrs, cursor), "seed {seed}");
                        model.resize(model.len().max(cursor), 0);
                    }
                    choice => {
                        let bytes =
                            if choice < 5 { lent.view().slice(0..len) } else { View::from(&own) };
                        assert!(put(xdrs, bytes));
                        model.resize(model.len().max(cursor + len), 0);
                        bytes.copy_to(&mut model[cursor..]);
                        cursor += len;
                    }
                }
            }
            true
        });
        let mut sent = sink.drained.unwrap_or_default().into_inner();
        sent.extend(message.unwrap().to_vec());
        assert!(sent == model[..cursor], "seed {seed}");
        assert!(lent.view().to_vec() == original);
    }
}

#[test]
#[cfg(not(miri))]
fn items_from_a_file_match_a_vector_wherever_they_fall() {
    use std::os::fd::AsRawFd;
    let contents = random_bytes(&mut Rng::with_seed(0), 200_000);
    let file = rustix::fs::memfd_create("items", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    assert_eq!(rustix::io::write(&file, &contents), Ok(contents.len()));
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let sink =
            TestSink { stages: seed % 3 == 1, drained: (seed % 3 == 2).then(RefCell::default) };
        let (mut model, mut cursor, mut marks) = (Vec::new(), 0, Vec::new());
        let message = Encoder::run(&sink, |xdrs| {
            for _ in 0..random.usize(..40) {
                let (offset, most) = (random.usize(..210_000), random.usize(..150_000));
                let (most, mut bytes) = (most >> random.u32(..8), Vec::new());
                match random.u8(..16) {
                    0 => marks.push(position(xdrs)),
                    1 if !marks.is_empty() => {
                        cursor = marks[random.usize(..marks.len())];
                        assert!(seek(xdrs, cursor), "seed {seed}");
                    }
                    choice @ ..6 => {
                        bytes = random_bytes(random, if choice == 2 { most } else { most & !3 });
                        assert!(put(xdrs, View::from(&bytes)));
                    }
                    _ => {
                        let [start, end] = [offset, offset + most].map(|at| at.min(contents.len()));
                        // SAFETY: the stream is live.
                        let len =
                            unsafe { put_file(xdrs, file.as_raw_fd(), offset as _, most as _) };
                        assert_eq!(len, Some((end - start) as u32), "seed {seed}");
                        bytes = [&len.unwrap().to_be_bytes(), &contents[start..end]].concat();
                        bytes.resize(bytes.len().next_multiple_of(4), 0);
                    }
                }
                model.resize(model.len().max(cursor + bytes.len()), 0);
                model[cursor..][..bytes.len()].copy_from_slice(&bytes);
                cursor += bytes.len();
            }
            true
        });
        let mut sent = sink.drained.unwrap_or_default().into_inner();
        sent.extend(message.unwrap().to_vec());
        assert!(sent == model[..cursor], "seed {seed}");
    }
}

#[test]
fn decoding_matches_a_vector_whatever_the_parts() {
    let mut adoptions = 0;
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let (mut message, mut model, mut ends) = (Message::default(), Vec::new(), Vec::new());
        for _ in 0..random.usize(1..6) {
            let len = random.usize(1..20_000);
            let bytes = random_bytes(random, len);
            message.push(if random.bool() {
                let mut heap = Heap::with_capacity(len + ITEM_TAIL).unwrap();
                heap.extend(&bytes).unwrap();
                Part::Heap(heap)
            } else {
                let span = pool::allocate(len + ITEM_TAIL).unwrap().with_len(len);
                span.write(0, &bytes);
                Part::Staged(span)
            });
            model.extend(bytes);
            ends.push(model.len());
        }
        let addresses: Vec<_> = message
            .all_slices()
            .flat_map(|it| it.start().addr()..it.start().addr() + it.len())
            .collect();
        let lends = seed % 2 == 0;
        let (mut decoder, mut cursor, mut floor) = (Decoder::new(message, lends), 0, 0);
        for _ in 0..30 {
            let to_end = ends.iter().find(|&&end| end > cursor).map_or(1, |end| end - cursor);
            let len = [to_end, to_end + 3, random.usize(1..9000)][random.usize(..3)];
            let expected = model.get(cursor..cursor + len);
            decoder.run(|xdrs| {
                assert_eq!(position(xdrs), cursor, "seed {seed}");
                if random.u8(..4) == 0 {
                    let target = random.usize(..model.len() + 100);
                    let possible = (floor..=model.len()).contains(&target);
                    assert_eq!(seek(xdrs, target), possible, "seed {seed}");
                    cursor = if possible { target } else { cursor };
                } else if let Some((bytes, address)) = adopt(xdrs, len) {
                    assert!(Some(&bytes[..]) == expected, "seed {seed}");
                    assert!(
                        !lends || address.is_multiple_of(pool::DIRECT_ALIGNMENT),
                        "seed {seed}"
                    );
                    if address == addresses[cursor] {
                        (floor, adoptions) = (cursor + len, adoptions + 1);
                    }
                    cursor += len;
                } else {
                    assert!(get(xdrs, len).as_deref() == expected, "seed {seed}");
                    cursor += expected.map_or(0, <[u8]>::len);
                }
            });
        }
    }
    assert!(adoptions > SEEDS / 3);
}

#[test]
fn a_message_over_the_limit_names_it() {
    for len in [2000, 200_000] {
        let failure = Encoder::run(&Bounded(1000), |xdrs| put(xdrs, View::from(&vec![0; len])))
            .err()
            .flatten();
        assert!(failure.unwrap().to_string().contains("limit of 1000 bytes"));
    }
}

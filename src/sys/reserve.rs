//! Memory for the library's own small needs while `malloc` fails. Rust would abort the process.
//!
//! Buffers for messages do not come here: those fail their call.

use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The size of the blocks in each row of 64.
const ROWS: [usize; 12] = [256, 256, 256, 256, 256, 256, 256, 256, 1024, 1024, 1024, 4096];
/// One row more has a few large blocks, for tables that grow.
const LARGE: (usize, usize) = (64 << 10, 4);
const LEN: usize = start_of(ROWS.len()) + LARGE.0 * LARGE.1;

/// Untouched, it takes no memory.
#[repr(align(256))]
struct Blocks(UnsafeCell<[u8; LEN]>);

// SAFETY: a block belongs to whoever has set its bit.
unsafe impl Sync for Blocks {}

static BLOCKS: Blocks = Blocks(UnsafeCell::new([0; LEN]));
static TAKEN: [AtomicU64; ROWS.len() + 1] = [const { AtomicU64::new(0) }; ROWS.len() + 1];

const fn start_of(row: usize) -> usize {
    if row == 0 { 0 } else { start_of(row - 1) + 64 * ROWS[row - 1] }
}

/// The size and the number of a row's blocks.
fn shape(row: usize) -> (usize, usize) {
    ROWS.get(row).map_or(LARGE, |&size| (size, 64))
}

/// Null if there is no such block.
#[cold]
pub fn take(len: usize) -> *mut u8 {
    for (row, taken) in TAKEN.iter().enumerate().filter(|&(row, _)| shape(row).0 >= len) {
        let (size, count) = shape(row);
        let set_next =
            |bits: u64| ((bits.trailing_ones() as usize) < count).then(|| bits | (bits + 1));
        if let Ok(bits) = taken.fetch_update(Acquire, Relaxed, set_next) {
            let offset = start_of(row) + bits.trailing_ones() as usize * size;
            return BLOCKS.0.get().cast::<u8>().wrapping_add(offset);
        }
    }
    null_mut()
}

#[inline(always)]
pub fn holds(block: *mut u8) -> bool {
    block.addr().wrapping_sub(BLOCKS.0.get().addr()) < LEN
}

/// `block` must have come from [`take`].
#[cold]
pub fn give_back(block: *mut u8) {
    let offset = block.addr() - BLOCKS.0.get().addr();
    let row = (0..TAKEN.len()).rfind(|&row| start_of(row) <= offset).unwrap_or(0);
    TAKEN[row].fetch_and(!(1 << ((offset - start_of(row)) / shape(row).0)), Release);
}

#[test]
fn blocks_do_not_overlap_and_come_back() {
    for len in [1, 257, 4096, 5000] {
        let mut blocks: Vec<_> =
            std::iter::repeat_with(|| take(len)).take_while(|it| !it.is_null()).collect();
        blocks.sort();
        assert!(
            blocks.len() >= 4 && blocks.windows(2).all(|two| two[0].addr() + len <= two[1].addr())
        );
        assert!(blocks.iter().all(|block| holds(*block) && holds(block.wrapping_add(len - 1))));
        blocks.into_iter().for_each(give_back);
        assert!(TAKEN.iter().all(|bits| bits.load(Relaxed) == 0));
    }
}

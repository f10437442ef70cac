//! Pool memory in the program's hands, recognised by address.

use super::regions::REGIONS;
use super::{Span, WeakSpan};
use crate::sys::View;
use crate::sys::shard::{self, Initial, PerShard, SHARDS};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

pub struct Loan {
    span: Span,
    /// A bit for each shard that has an alias of it.
    borrowers: u128,
}

const _: () = assert!(SHARDS <= u128::BITS as usize);

/// By start address.
pub type Loans = BTreeMap<usize, Loan>;

/// The loans that a thread has sent. Many threads may reply from one buffer, and through an alias
/// of their own they write neither its lock nor its count.
struct Aliases(BTreeMap<usize, Span>);

impl Initial for Aliases {
    const INITIAL: Self = Self(BTreeMap::new());
}

static ALIASES: PerShard<Aliases> = PerShard::new();

/// No loan has ever started below this address, so most of the program's memory needs no look-up.
static LOWEST: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Gives `span` to the program, until it is passed to [`release`].
pub fn lend(span: Span) -> *mut u8 {
    let (start, address) = (span.start(), span.start().addr());
    if address < LOWEST.load(Ordering::Relaxed) {
        LOWEST.fetch_min(address, Ordering::Relaxed);
    }
    if span.is_shared() && REGIONS.read(|regions| regions.loans_at(address).is_none()) {
        REGIONS.write(|regions| regions.add_foreign(span.mapping()));
    }
    // What this returns must not be dropped under the table's lock.
    let _replaced = REGIONS.read(|regions| {
        let loans = regions.loans_at(address).expect("a region outlives its blocks");
        loans.lock().insert(address, Loan { span, borrowers: 0 })
    });
    start
}

/// The span of `bytes`, if they all lie in one loan or one registered range. Not in shared memory,
/// where nothing could stop the peer from reading them after the program has them back.
pub fn borrow_back(bytes: View) -> Option<Span> {
    borrow_loan(bytes).or_else(|| super::program::borrow(bytes))
}

/// The spans of all the pieces, or else none. Pieces that adjoin share one.
pub fn borrow_all(pieces: &[View]) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for &piece in pieces.iter().filter(|piece| !piece.is_empty()) {
        let Some(span) = borrow_back(piece) else { return Vec::new() };
        match spans.last_mut() {
            Some(last)
                if last.start().wrapping_add(last.len()) == span.start()
                    && last.room() - last.len() >= span.len() =>
            {
                last.set_len(last.len() + span.len())
            }
            _ => spans.push(span),
        }
    }
    spans
}

/// All of the spans, or none if the program has freed or deregistered some since it named them.
pub fn borrow_again(named: &[WeakSpan]) -> Vec<Span> {
    // No range is deregistered while the table is read. No span may be dropped meanwhile.
    let spans: Vec<_> = REGIONS.read(|_| named.iter().map_while(WeakSpan::upgrade).collect());
    if spans.len() == named.len() { spans } else { Vec::new() }
}

fn borrow_loan(bytes: View) -> Option<Span> {
    let address = bytes.start().addr();
    if address < LOWEST.load(Ordering::Relaxed) {
        return None;
    }
    let shard = shard::current();
    let within = |span: &Span| {
        let offset = address - span.start().addr();
        Some(offset..offset + bytes.len()).filter(|range| range.end <= span.len())
    };
    let known = ALIASES.with(shard, |aliases| {
        let (_, alias) = aliases.0.range(..=address).next_back()?;
        Some(alias.slice(within(alias)?))
    });
    known.or_else(|| {
        let (alias, range) = REGIONS.read(|regions| {
            let mut loans = regions.loans_at(address)?.lock();
            let (_, loan) = loans.range_mut(..=address).next_back()?;
            let range = within(&loan.span).filter(|_| !loan.span.is_shared())?;
            loan.borrowers |= 1 << shard;
            Some((loan.span.alias(), range))
        })?;
        let span = alias.slice(range);
        let _replaced =
            ALIASES.with(shard, |aliases| aliases.0.insert(alias.start().addr(), alias));
        Some(span)
    })
}

/// Frees `bytes`, which [`lend`] or `malloc` returned, or which is null. No other thread may be
/// using them.
pub unsafe fn release(bytes: *mut u8) {
    let address = bytes.addr();
    let remove = || REGIONS.read(|regions| regions.loans_at(address)?.lock().remove(&address));
    let Some(mut loan) = (address >= LOWEST.load(Ordering::Relaxed)).then(remove).flatten() else {
        return libc::free(bytes.cast());
    };
    while loan.borrowers != 0 {
        let shard = loan.borrowers.trailing_zeros() as usize;
        loan.borrowers &= loan.borrowers - 1;
        drop(ALIASES.with(shard, |aliases| aliases.0.remove(&address)));
    }
}

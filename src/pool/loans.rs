//! Pool memory in the program's hands, recognised by address.

use super::Span;
use crate::sys::{View, inherited_mutex};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

inherited_mutex! {
    /// By start address.
    fn loans() -> BTreeMap<usize, Span> = BTreeMap::new();
}

/// No loan has ever started below this address, so most of the program's memory needs no look-up.
static LOWEST: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Gives `span` to the program, until it is passed to [`release`].
pub fn lend(span: Span) -> *mut u8 {
    let start = span.start();
    LOWEST.fetch_min(start as usize, Ordering::Relaxed);
    loans().insert(start as usize, span);
    start
}

/// The span of `bytes`, if they all lie in one loan. Not in shared memory, where nothing could stop
/// the peer from reading them after the program has them back.
pub fn borrow_back(bytes: View) -> Option<Span> {
    let address = bytes.start() as usize;
    if address < LOWEST.load(Ordering::Relaxed) {
        return None;
    }
    let loans = loans();
    let (start, span) = loans.range(..=address).next_back()?;
    let range = address - start..address - start + bytes.len();
    (range.end <= span.len() && !span.is_shared()).then(|| span.slice(range))
}

/// Frees `bytes`, which [`lend`] or `malloc` returned, or which is null.
pub unsafe fn release(bytes: *mut u8) {
    let address = bytes as usize;
    let loan = (address >= LOWEST.load(Ordering::Relaxed)).then(|| loans().remove(&address));
    if loan.flatten().is_none() {
        libc::free(bytes.cast());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::allocate;

    #[test]
    fn a_loan_is_recognised_inside_its_bounds_until_released() {
        let span = allocate(100_000).unwrap();
        let beyond = span.slice(99_000..100_001);
        let start = lend(span.clone());
        assert_eq!(
            borrow_back(span.view().slice(10..500)).unwrap().start(),
            start.wrapping_add(10)
        );
        assert!(borrow_back(beyond.view()).is_none());
        assert!(borrow_back(View::from(&[0; 64])).is_none());
        // SAFETY: `lend` returned it.
        unsafe { release(start) };
        assert!(borrow_back(span.view()).is_none());
    }
}

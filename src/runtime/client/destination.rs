//! The memory that a thread has named for the results of its next call on a handle. It is held only
//! from the start of that call, which may never come.

use crate::pool::{self, Span, WeakSpan};
use crate::proto::client::HandleId;
use crate::sys::View;
use std::cell::RefCell;

thread_local! {
    static NAMED: RefCell<Option<(HandleId, Vec<WeakSpan>)>> = RefCell::default();
}

pub fn set(handle: HandleId, pieces: &[View]) {
    NAMED.set(Some((handle, pool::borrow_all(pieces).iter().map(Span::downgrade).collect())));
}

pub fn is_set_for(handle: HandleId) -> bool {
    let is_set =
        |named: &RefCell<Option<_>>| matches!(*named.borrow(), Some((it, _)) if it == handle);
    NAMED.try_with(is_set).unwrap_or(false)
}

pub fn take() -> Vec<Span> {
    NAMED.take().map_or_else(Vec::new, |(_, named)| pool::borrow_again(&named))
}

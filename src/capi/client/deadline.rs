//! The deadlines that a thread has given to its next calls, one for each handle.

use crate::proto::client::HandleId;
use crate::sys::Time;
use std::cell::RefCell;
use std::collections::BTreeMap;

thread_local! {
    /// Each with whether its call has begun.
    static GIVEN: RefCell<BTreeMap<HandleId, (Time, bool)>> = RefCell::default();
}

pub fn set(handle: HandleId, time: Option<Time>) {
    // A handle may be destroyed after the thread's own storage.
    let _ = GIVEN.try_with(|given| match time {
        Some(time) => given.borrow_mut().insert(handle, (time, false)),
        None => given.borrow_mut().remove(&handle),
    });
}

/// That of a call which is under way. It also holds for the calls that renew its credentials.
pub struct Deadline {
    pub time: Time,
    /// The handle, unless the call is inside another.
    ends: Option<HandleId>,
}

impl Deadline {
    pub fn begin(handle: HandleId) -> Option<Self> {
        let begin = |given: &RefCell<BTreeMap<_, (Time, bool)>>| {
            let mut given = given.borrow_mut();
            let (time, has_begun) = given.get_mut(&handle)?;
            let is_outermost = !std::mem::replace(has_begun, true);
            Some(Self { time: *time, ends: is_outermost.then_some(handle) })
        };
        GIVEN.try_with(begin).ok()?
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        if let Some(handle) = self.ends {
            set(handle, None);
        }
    }
}

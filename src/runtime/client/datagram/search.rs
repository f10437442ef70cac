//! Looking a server up on a thread of its own, for calls that may not wait for that.

use crate::sys::{self, Time};
use socket2::SockAddr;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// How often a call that waits for a search looks whether it has ended.
pub const NAP: Duration = Duration::from_millis(2);
/// It counts as failed after this time. In a forked child it never ends otherwise.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Search {
    found: Arc<OnceLock<Option<SockAddr>>>,
    until: Time,
}

impl Search {
    pub fn start(find: impl FnOnce() -> Option<SockAddr> + Send + 'static) -> io::Result<Self> {
        let search = Self { found: Arc::default(), until: Time::now() + PATIENCE };
        let found = search.found.clone();
        sys::thread::spawn("rdmarpc-connect", move || _ = found.set(find()))?;
        Ok(search)
    }

    pub fn is_under_way(&self) -> bool {
        self.found.get().is_none() && Time::now() < self.until
    }

    pub fn found(&self) -> Option<SockAddr> {
        self.found.get()?.clone()
    }
}

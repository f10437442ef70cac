//! The contexts that a server holds. They belong to no connection (RFC 2203, section 5.3.3.3), so
//! a client may go on after it reconnects.

use super::api::Context;
use super::peer::Peer;
use super::window::Window;
use crate::sys::sync::Mutex;
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::{Arc, OnceLock};

/// Beyond this many, a new context replaces an unfinished one, or else the longest idle.
const MAX_SESSIONS: usize = 16384;

pub static SESSIONS: Mutex<Sessions> = Mutex::new(Sessions::new(MAX_SESSIONS));

/// The context handle on the wire. It is no secret: calls are signed.
pub type Id = [u8; 4];

#[derive(Default)]
pub struct Session {
    pub context: Context,
    /// Set once the context is complete.
    pub peer: OnceLock<Peer>,
    pub window: Mutex<Window>,
}

pub struct Sessions {
    /// With the time of their last use: zero if unfinished.
    all: BTreeMap<Id, (Arc<Session>, u64)>,
    clock: u64,
    limit: usize,
}

impl Sessions {
    const fn new(limit: usize) -> Self {
        Self { all: BTreeMap::new(), clock: 0, limit }
    }

    pub fn insert(&mut self, session: Arc<Session>) -> Id {
        if self.all.len() >= self.limit
            && let Some((&idle, _)) = self.all.iter().min_by_key(|(_, (_, used))| used)
        {
            self.remove(idle);
        }
        loop {
            let id = crate::sys::random();
            if let Entry::Vacant(place) = self.all.entry(id) {
                place.insert((session, 0));
                return id;
            }
        }
    }

    pub fn get(&self, id: Id) -> Option<Arc<Session>> {
        self.all.get(&id).map(|(session, _)| session.clone())
    }

    /// Notes that the client has proved itself just now.
    pub fn touch(&mut self, id: Id) {
        self.clock += 1;
        self.all.entry(id).and_modify(|(_, used)| *used = self.clock);
    }

    pub fn remove(&mut self, id: Id) {
        self.all.remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unfinished_contexts_make_room_first_then_idle_ones() {
        let mut sessions = Sessions::new(3);
        let [busy, idle, unfinished] = [(); 3].map(|()| sessions.insert(Arc::default()));
        sessions.touch(idle);
        sessions.touch(busy);
        let held =
            |sessions: &Sessions| [busy, idle, unfinished].map(|id| sessions.get(id).is_some());

        let [.., newest] = [(); 10].map(|()| sessions.insert(Arc::default()));
        assert_eq!(held(&sessions), [true, true, false]);
        sessions.touch(newest);
        sessions.insert(Arc::default());
        assert_eq!(held(&sessions), [true, false, false]);
    }
}

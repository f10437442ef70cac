//! The reply cache of a datagram transport, which keeps a repeated call from running again.

use crate::wire::rpc::CallHeader;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

/// A call's header and its sender's address.
pub type Key = ([u8; CallHeader::LEN], Vec<u8>);

pub enum Seen {
    Never,
    /// A worker has the first copy.
    Running,
    Answered(Arc<[u8]>),
}

pub struct Cache {
    capacity: usize,
    replies: HashMap<Key, Option<Arc<[u8]>>>,
    /// The answered calls, oldest first.
    order: VecDeque<Key>,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, replies: HashMap::new(), order: VecDeque::new() }
    }

    /// A call that has not been seen counts as running from now on.
    pub fn look_up(&mut self, key: &Key) -> Seen {
        match self.replies.get(key) {
            Some(Some(reply)) => Seen::Answered(reply.clone()),
            Some(None) => Seen::Running,
            None => {
                self.replies.insert(key.clone(), None);
                Seen::Never
            }
        }
    }

    pub fn store(&mut self, key: &Key, reply: Arc<[u8]>) {
        if self.replies.insert(key.clone(), Some(reply)).flatten().is_none() {
            self.order.push_back(key.clone());
        }
        if self.order.len() > self.capacity {
            self.order.pop_front().and_then(|oldest| self.replies.remove(&oldest));
        }
    }

    /// A handler that has not replied runs again for the next copy, as in libtirpc.
    pub fn finish(&mut self, key: &Key) {
        if matches!(self.replies.get(key), Some(None)) {
            self.replies.remove(key);
        }
    }
}

//! One direction of a simulated stream: the writer's backlog, and the socket behind it.

use crate::proto::Pace;
use std::collections::VecDeque;

/// Held records are written once there are this many bytes of them.
pub const BATCH: usize = 64 << 10;

#[derive(Default)]
pub struct Stream {
    unwritten: VecDeque<Vec<u8>>,
    /// Whether those are only held records, for which the socket has not been tried.
    held: bool,
    socket: VecDeque<Vec<u8>>,
    /// The socket takes records while it holds fewer bytes than this.
    capacity: usize,
    /// How many of its records have reached the reader.
    arrived: usize,
    /// The writer has closed it, and leaves the rest to be written.
    closed: bool,
}

fn bytes(records: &VecDeque<Vec<u8>>) -> usize {
    records.iter().map(Vec::len).sum()
}

impl Stream {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn send(&mut self, record: Vec<u8>, pace: Pace) {
        self.held = pace == Pace::Held && (self.held || self.unwritten.is_empty());
        self.unwritten.push_back(record);
        if !self.held || bytes(&self.unwritten) >= BATCH {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        self.held = false;
        while self.is_writable() {
            self.socket.extend(self.unwritten.pop_front());
        }
    }

    /// The bytes that wait for the socket to be writable.
    pub fn backlog(&self) -> usize {
        if self.held { 0 } else { bytes(&self.unwritten) }
    }

    /// Whether there is a backlog, and the socket would take some.
    pub fn is_writable(&self) -> bool {
        !self.held && !self.unwritten.is_empty() && bytes(&self.socket) < self.capacity
    }

    /// Brings the reader one more record; false if none is on its way.
    pub fn carry(&mut self) -> bool {
        if self.closed {
            self.flush();
        }
        let carried = self.arrived < self.socket.len();
        self.arrived += carried as usize;
        carried
    }

    pub fn read(&mut self, most: usize) -> Vec<Vec<u8>> {
        let count = most.min(self.arrived);
        self.arrived -= count;
        self.socket.drain(..count).collect()
    }

    pub fn close(&mut self) {
        self.closed = true;
        self.flush();
    }

    /// The writer's process has ended. Of the records on their way, only `kept` still arrive.
    pub fn abort(&mut self, kept: usize) {
        self.unwritten.clear();
        self.socket.truncate(self.arrived + kept);
        self.closed = true;
    }

    /// The path drops what has not arrived.
    pub fn lose_unread(&mut self) {
        self.unwritten.clear();
        self.socket.truncate(self.arrived);
    }

    /// For another connection.
    pub fn clear(&mut self) {
        *self = Self::new(self.capacity);
    }

    /// Whether only records that can be read now come before the end.
    pub fn has_end_arrived(&self) -> bool {
        self.closed && self.unwritten.is_empty() && self.arrived == self.socket.len()
    }

    pub fn has_ended(&self) -> bool {
        self.closed && self.unwritten.is_empty() && self.socket.is_empty()
    }
}

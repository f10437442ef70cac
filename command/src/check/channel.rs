//! Lines of JSON between the two hosts, and between a worker and its parent.

use crate::Outcome;
use serde_json::Value;
use socket2::Socket;
use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

/// Room for the description of a host with many devices.
const LONGEST_LINE: usize = 256 << 10;
const SEND_PATIENCE: Duration = Duration::from_secs(3);
const SILENCE: &str = "no answer within the time limit";

pub struct Channel {
    socket: Socket,
    unread: Vec<u8>,
}

impl Channel {
    pub fn new(socket: impl Into<Socket>) -> Self {
        Self { socket: socket.into(), unread: Vec::new() }
    }

    pub fn send(&mut self, message: &Value) -> Outcome {
        self.socket.set_write_timeout(Some(SEND_PATIENCE))?;
        Ok(self.socket.write_all(format!("{message}\n").as_bytes())?)
    }

    pub fn send_outcome(&mut self, outcome: Outcome<Value>) -> Outcome {
        self.send(&outcome.unwrap_or_else(|error| serde_json::json!({"error": error.to_string()})))
    }

    /// The next message, which may be an error that the other end has sent.
    pub fn receive(&mut self, deadline: Instant) -> Outcome<Value> {
        let message = self.next(deadline)?;
        match message["error"].as_str() {
            Some(error) => Err(error.into()),
            None => Ok(message),
        }
    }

    /// Fails only if the channel does.
    pub fn next(&mut self, deadline: Instant) -> Outcome<Value> {
        let mut block = [0; 4096];
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=end).collect();
                return serde_json::from_slice(&line).or(Err("it is not rdmarpc check".into()));
            } else if self.unread.len() > LONGEST_LINE {
                return Err("it is not rdmarpc check".into());
            }
            // A timeout of zero would be none at all.
            let left = deadline.saturating_duration_since(Instant::now());
            if left < Duration::from_millis(1) {
                return Err(SILENCE.into());
            }
            self.socket.set_read_timeout(Some(left))?;
            match self.socket.read(&mut block) {
                Ok(0) => return Err("it ended without an answer".into()),
                Ok(len) => self.unread.extend(&block[..len]),
                Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

/// The strings of an array.
pub fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

//! Bare verbs: what the device and the network do without the library.

use super::channel::Channel;
use super::measure::{self, OFFSETS};
use super::queue_pair::{DEPTH, Id, Message, QueuePair};
use crate::{Outcome, text};
use rdma_sys::ibv_access_flags;
use serde_json::{Value, json};
use std::net::IpAddr;

/// The first word of a message. Any other asks for an echo.
const WHERE_TO_WRITE: u64 = u64::MAX;
const COMPARE: u64 = u64::MAX - 1;

/// Serves one connection, whose peer may write `len` bytes.
pub fn serve(address: IpAddr, len: usize, parent: &mut Channel) -> Outcome<Value> {
    let (listener, port) = Id::listen(address)?;
    parent.send(&json!({"port": port}))?;
    let (pair, pattern) = (QueuePair::accept(&listener)?, measure::pattern(len));
    let target = pair.register(vec![0; len], ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)?;
    // The client's leaving flushes the queues, which is no fault of this end.
    while let Ok(mut message) = pair.receive() {
        match message[0] {
            WHERE_TO_WRITE => (message[1], message[2]) = (target.start as u64, target.rkey.into()),
            COMPARE => {
                let wanted = pattern[message[1] as usize % OFFSETS..].as_ptr();
                // SAFETY: both hold `len` bytes. No reference is made to those the peer can write.
                let order = unsafe { libc::memcmp(target.start.cast(), wanted.cast(), len) };
                message[1] = (order == 0).into();
            }
            _ => {}
        }
        pair.send(message)?;
        if pair.finish().is_err() {
            break;
        }
    }
    Ok(Value::Null)
}

fn ask(pair: &QueuePair, message: Message) -> Outcome<Message> {
    pair.send(message)?;
    pair.finish()?;
    pair.receive()
}

fn echo(pair: &QueuePair, serial: u64) -> Outcome {
    let message = std::array::from_fn(|index| serial * 8 + index as u64);
    if ask(pair, message)? == message { Ok(()) } else { Err("wrong bytes came back".into()) }
}

pub fn greet(pair: &QueuePair, _: usize) -> Outcome<Value> {
    echo(pair, 0).map(|()| Value::Null)
}

pub fn ping_pong(pair: &QueuePair, _: usize) -> Outcome<Value> {
    let mut serial = 0;
    let (count, median) = measure::repeat(|| {
        serial += 1;
        echo(pair, serial)
    })?;
    let detail = format!("{count} round trips of {} B", size_of::<Message>());
    Ok(json!({"detail": detail, "figure": text::duration(median)}))
}

pub fn write_stream(pair: &QueuePair, len: usize) -> Outcome<Value> {
    let source = pair.register(measure::pattern(len), ibv_access_flags(0))?;
    let [_, address, key, ..] = ask(pair, [WHERE_TO_WRITE; 8])?;
    let (burst, mut offset) = (DEPTH, 0);
    let (count, median) = measure::repeat(|| {
        for _ in 0..burst {
            // In whole cache lines, as a benchmark's buffers would be.
            offset = (offset + 64) % OFFSETS;
            pair.write(source, offset, len, (address, key as u32))?;
        }
        (0..burst).try_for_each(|_| pair.finish())
    })?;
    if ask(pair, [COMPARE, offset as u64, 0, 0, 0, 0, 0, 0])?[1] != 1 {
        return Err("wrong bytes arrived at the server".into());
    }
    let detail = format!("{} Writes of {}", count * burst as u64, text::bytes(len as u64));
    Ok(json!({"detail": detail, "figure": measure::bandwidth(burst * len, median)}))
}

//! Bare verbs: what the device and the network do without the library.

use super::channel::Channel;
use super::measure::{self, OFFSETS};
use super::queue_pair::{DEPTH, Id, Message, QueuePair};
use crate::{Outcome, text};
use rdma_sys::{ibv_access_flags, ibv_device_cap_flags};
use rdmarpc::tool::{KnownVerbs, config};
use serde_json::{Value, json};
use std::net::IpAddr;

/// The first word of a message. Any other asks for an echo.
const WHERE_TO_WRITE: u64 = u64::MAX;
const COMPARE: u64 = u64::MAX - 1;
/// The answer has 1 and the key of a new window, or 0.
const BIND_WINDOW: u64 = u64::MAX - 2;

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
            BIND_WINDOW => {
                let key = pair.bind_window(len).ok();
                (message[1], message[2]) = (key.is_some().into(), key.unwrap_or(0).into());
            }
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

/// A verb that does not work is a failure only if the library `relies` on it.
fn finding(tried: Outcome<&str>, relies: bool) -> Outcome<Value> {
    let detail = match (tried, relies) {
        (Ok(what), true) => format!("{what}; the library uses that"),
        (Ok(what), false) => format!("{what}; the library does not use that here"),
        (Err(error), false) => format!("absent ({error}); the library does without"),
        (Err(error), true) => return Err(error),
    };
    Ok(json!({"detail": detail}))
}

pub fn windows(pair: &QueuePair, len: usize) -> Outcome<Value> {
    let (has, _) = pair.device()?;
    let type_2 = ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A
        | ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    let relies = KnownVerbs::of(has.vendor_id).windows
        && has.device_cap_flags & type_2.0 != 0
        && config().device_limits.windows;
    let tried = pair.bind_window(len).and_then(|key| pair.invalidate(key));
    finding(tried.map(|()| "one of type 2 was bound and invalidated"), relies)
}

pub fn send_with_invalidate(pair: &QueuePair, _: usize) -> Outcome<Value> {
    let (has, _) = pair.device()?;
    let relies = KnownVerbs::of(has.vendor_id).send_with_invalidate
        && has.device_cap_flags & ibv_device_cap_flags::IBV_DEVICE_MEM_MGT_EXTENSIONS.0 != 0;
    let ([_, has_window, key, ..], message) = (ask(pair, [BIND_WINDOW; 8])?, [1; 8]);
    if let Err(error) = pair.send_with_invalidate(message, key as u32) {
        return finding(Err(error), false);
    }
    let tried = match has_window {
        0 => Ok("the provider took it, but the server has no window to try it on"),
        _ => pair.finish().and_then(|()| pair.receive()).and_then(|echo| match echo == message {
            true => Ok("the server took one for its window"),
            false => Err("wrong bytes came back".into()),
        }),
    };
    finding(tried, relies)
}

pub fn shared_receives(pair: &QueuePair, _: usize) -> Outcome<Value> {
    let (has, _) = pair.device()?;
    let relies = KnownVerbs::of(has.vendor_id).shared_receives && has.max_srq > 0;
    finding(pair.await_last_wqe().map(|()| "a queue pair on one sent its last-WQE event"), relies)
}

/// The library asks for each of these, and goes on without any that it does not get.
pub fn tuning(pair: &QueuePair, _: usize) -> Outcome<Value> {
    let relaxed = pair.register_relaxed().map(|()| "accepted".into());
    let options = pair.vendor_options().map(|options| format!("{options:#x}"));
    let [relaxed, options] =
        [relaxed, options].map(|found| found.unwrap_or_else(|error| format!("absent ({error})")));
    let vectors = pair.device()?.1;
    let detail =
        format!("relaxed ordering {relaxed}, ECE options {options}, {vectors} completion vectors");
    Ok(json!({"detail": detail}))
}

//! A trial of each of the library's mechanisms, with the counters that prove its use.

use super::client::{Client, Counts};
use super::measure;
use super::program::{self, Setup};
use super::worker::Worker;
use crate::{Outcome, text};
use serde_json::{Value, json};
use std::ffi::CStr;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

/// With its headers, it fits the inline size of any device that has one.
const TINY: usize = 8;
const PAGE: usize = 4096;
const IN_FLIGHT: usize = 32;
/// Calls that are compared in full before the timed ones. They also set the size of the offer.
const WARM_UP: usize = 3;
/// The standard listener is bound only once the server's loop runs.
const LISTENER_PATIENCE: Duration = Duration::from_secs(1);
const CHILD_LIMIT: Duration = Duration::from_secs(6);

/// What a trial has to work with, in its worker.
pub struct Bench {
    pub setup: Setup,
    pub pattern: &'static [u8],
    /// Connections to the server that no handle has yet.
    pub streams: Vec<TcpStream>,
}

impl Bench {
    fn client(&mut self) -> Outcome<Client> {
        let client = Client::over(self.streams.pop().expect("the step asks for it"), self.pattern)?;
        client.exchange([TINY; 2], true).map(|()| client)
    }

    fn size(&self) -> String {
        text::bytes(self.setup.len as u64)
    }

    /// Calls that need a Send, a Read and a Write.
    fn each_way(&self, client: &Client) -> Outcome {
        let len = self.setup.len;
        let all = [[TINY; 2], [PAGE; 2], [len, 0], [0, len], [0, len]];
        let used = Usage::of(client, || all.iter().try_for_each(|&l| client.exchange(l, true)))?.0;
        used.at_server(c"reads", 1)?;
        used.at_server(c"writes", 2).map(drop)
    }
}

/// How far the counters of the two ends have risen.
struct Usage {
    client: Counts,
    server: Counts,
    /// The client's. The counters that the two ends exchange are fixed by their protocol.
    binds: u64,
}

fn at_least(end: &str, counts: &Counts, name: &CStr, least: u64) -> Outcome<u64> {
    let (rise, name) = (counts.get(name), name.to_string_lossy());
    match rise >= least {
        true => Ok(rise),
        false => Err(format!("not used: the {end} counted {rise} {name}, not {least}").into()),
    }
}

impl Usage {
    fn of<T>(client: &Client, work: impl FnOnce() -> Outcome<T>) -> Outcome<(Self, T)> {
        let binds = program::counter(c"binds");
        let (before, result, after) = (client.counts()?, work()?, client.counts()?);
        let [client, server] = [0, 1].map(|end| after[end].since(&before[end]));
        Ok((Self { client, server, binds: program::counter(c"binds") - binds }, result))
    }

    /// Times calls of one size. Returns their number and their median too.
    fn timed(client: &Client, lens: [usize; 2]) -> Outcome<(Self, (u64, u64))> {
        (0..WARM_UP).try_for_each(|_| client.exchange(lens, true))?;
        Self::of(client, || measure::repeat(|| client.exchange(lens, false)))
    }

    fn at_client(&self, name: &CStr, least: u64) -> Outcome<u64> {
        at_least("client", &self.client, name, least)
    }

    fn at_server(&self, name: &CStr, least: u64) -> Outcome<u64> {
        at_least("server", &self.server, name, least)
    }

    /// How the client opened its memory. With windows, a warm pool needs no registration.
    fn exposure(&self, calls: u64) -> &'static str {
        if self.client.get(c"registrations") >= calls {
            "a registration for each call"
        } else if self.binds >= calls {
            "a memory window"
        } else {
            "standing buffers"
        }
    }
}

pub fn upgrade(bench: &mut Bench) -> Outcome<Value> {
    let [client, server] = bench.client()?.counts()?;
    at_least("client", &client, c"upgrades", 1)?;
    at_least("server", &server, c"upgrades", 1)?;
    Ok(json!({"detail": "the server took the token"}))
}

fn sends(bench: &mut Bench, len: usize) -> Outcome<Value> {
    let (used, (calls, median)) = Usage::timed(&bench.client()?, [len; 2])?;
    used.at_client(c"sends", calls)?;
    used.at_server(c"sends", calls)?;
    if used.server.get(c"reads") > 0 || used.server.get(c"writes") > 0 {
        return Err("not used: the data went in chunks".into());
    }
    let detail = format!("{calls} calls with {} each way", text::bytes(len as u64));
    Ok(json!({"detail": detail, "figure": text::duration(median)}))
}

pub fn inline_sends(bench: &mut Bench) -> Outcome<Value> {
    sends(bench, TINY)
}

pub fn buffered_sends(bench: &mut Bench) -> Outcome<Value> {
    sends(bench, PAGE)
}

fn chunks(bench: &mut Bench, lens: [usize; 2], counter: &CStr, verb: &str) -> Outcome<Value> {
    let (used, (calls, median)) = Usage::timed(&bench.client()?, lens)?;
    used.at_server(counter, calls)?;
    let detail = format!("{calls} of {} by {verb}, through {}", bench.size(), used.exposure(calls));
    Ok(json!({"detail": detail, "figure": measure::bandwidth(bench.setup.len, median)}))
}

pub fn large_calls(bench: &mut Bench) -> Outcome<Value> {
    chunks(bench, [bench.setup.len, 0], c"reads", "RDMA Read")
}

pub fn large_replies(bench: &mut Bench) -> Outcome<Value> {
    chunks(bench, [0, bench.setup.len], c"writes", "RDMA Write")
}

pub fn pieces(bench: &mut Bench) -> Outcome<Value> {
    let (client, len) = (bench.client()?, bench.setup.len);
    let mut sends = [0; 2];
    for (lens, sends) in [[len, 0], [0, len]].into_iter().zip(&mut sends) {
        let (used, ()) = Usage::of(&client, || client.exchange(lens, true))?;
        // One Send asks for the counters. A long reply takes its call, and then a fetch a piece.
        let (others, counter) = if lens[0] > 0 { (1, c"reads") } else { (2, c"writes") };
        *sends = used.at_client(c"sends", others + 2)? - others;
        used.at_server(counter, 2)?;
    }
    let [call, reply] = sends;
    Ok(json!({"detail": format!("{}: a call in {call} and a reply in {reply}", bench.size())}))
}

pub fn outgrown_replies(bench: &mut Bench) -> Outcome<Value> {
    let (client, len) = (bench.client()?, bench.setup.len);
    let (used, ()) = Usage::of(&client, || {
        // The first call offers nothing, and the second too little.
        [len / 4, len].into_iter().try_for_each(|len| client.exchange([0, len], true))
    })?;
    let count = used.at_client(c"outgrown_replies", 2)?;
    used.at_server(c"writes", 2)?;
    Ok(json!({"detail": format!("{count} held and fetched")}))
}

pub fn buffers(bench: &mut Bench) -> Outcome<Value> {
    let (client, len) = (bench.client()?, bench.setup.len);
    client.borrow_results();
    let in_place = |lens, counter| -> Outcome<(u64, &str)> {
        let (used, (calls, median)) = Usage::timed(&client, lens)?;
        used.at_server(counter, calls)?;
        match [&used.client, &used.server].map(|counts| counts.get(c"copied_bytes")) {
            [0, 0] => Ok((median, used.exposure(calls))),
            [here, there] => {
                Err(format!("not used: the client copied {here} bytes, the server {there}").into())
            }
        }
    };
    in_place([len, 0], c"reads")?;
    let (median, exposure) = in_place([0, len], c"writes")?;
    let detail = format!("{} each way, with no copy, through {exposure}", bench.size());
    Ok(json!({"detail": detail, "figure": measure::bandwidth(len, median)}))
}

pub fn in_flight(bench: &mut Bench) -> Outcome<Value> {
    let (client, chunk) = (bench.client()?, bench.setup.len.min(16 << 10));
    let sizes = [[TINY; 2], [PAGE; 2], [chunk, TINY], [TINY, chunk]];
    let mut most = 0;
    let (used, ()) = Usage::of(&client, || {
        // The server grants more credits as they are used.
        for _ in 0..4 {
            // While it pauses no credit returns, so each Send is another call in flight.
            let before = program::counter(c"sends");
            let mut calls = vec![client.submit(program::PAUSE, [0, 0], true)?];
            for &lens in sizes.iter().cycle().take(IN_FLIGHT - 1) {
                calls.push(client.submit(program::EXCHANGE, lens, true)?);
            }
            most = most.max(program::counter(c"sends") - before);
            calls.into_iter().rev().try_for_each(|call| client.finish(call))?;
        }
        Ok(())
    })?;
    used.at_server(c"sends", 4 * IN_FLIGHT as u64)?;
    if most < 2 {
        return Err("not used: the calls went one at a time".into());
    }
    Ok(json!({"detail": format!("{IN_FLIGHT} of mixed sizes, {most} of them posted at once")}))
}

pub fn sleeping(bench: &mut Bench) -> Outcome<Value> {
    let client = bench.client()?;
    let (used, (_, (_, median))) = Usage::of(&client, || {
        // However quick the other end is, each has to sleep once.
        client.ask(program::PAUSE)?;
        std::thread::sleep(Duration::from_millis(20));
        bench.each_way(&client)?;
        Usage::timed(&client, [TINY; 2])
    })?;
    let (here, there) = (used.at_client(c"sleeps", 1)?, used.at_server(c"sleeps", 1)?);
    let detail = format!("{here} sleeps at the client, {there} at the server");
    Ok(json!({"detail": detail, "figure": text::duration(median)}))
}

pub fn standard(bench: &mut Bench, server: SocketAddr) -> Outcome<Value> {
    let deadline = Instant::now() + LISTENER_PATIENCE;
    let client = loop {
        match Client::standard(server, bench.pattern) {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(50)),
            client => break client?,
        }
    };
    bench.each_way(&client)?;
    Ok(json!({"detail": format!("Sends, Read chunks and Reply chunks, to {server}")}))
}

pub fn credentials(bench: &mut Bench) -> Outcome<Value> {
    let client = bench.client()?;
    if client.ask(program::CHANGE_CREDENTIALS)?.flag == 0 || !program::change_credentials() {
        return Err("prctl(PR_SET_KEEPCAPS) is not allowed".into());
    }
    bench.each_way(&client)?;
    let later = bench.client()?;
    bench.each_way(&later)?;
    Ok(json!({"detail": "at both ends; the connection lasted, and a new one was made"}))
}

pub fn fork(bench: &mut Bench) -> Outcome<Value> {
    let client = bench.client()?;
    bench.each_way(&client)?;
    let mut child = Worker::start(CHILD_LIMIT, |_| {
        let own = bench.client()?;
        bench.each_way(&own).map(|()| Value::Null)
    })?;
    // Once while the child shares the registered pages, and once after it has gone.
    bench.each_way(&client)?;
    child.answer().map_err(|error| format!("in the child, {error}"))?;
    drop(child);
    bench.each_way(&client)?;
    Ok(json!({"detail": "the parent's connection lasted, and the child made its own"}))
}

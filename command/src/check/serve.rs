//! The server side, which starts a worker for each step of one client.
//!
//! The client is not authenticated. It gets this host's description, and a bounded number of
//! workers, one at a time, for a bounded time. It names no file, program or other host.

use super::channel::Channel;
use super::host::Host;
use super::measure::LARGE;
use super::program::{LONGEST_DATA, Setup};
use super::worker::Worker;
use super::{PROTOCOL, bare, service};
use crate::Outcome;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};
use std::io::ErrorKind;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

const CLIENT_LIMIT: Duration = Duration::from_secs(70);
const WORKER_LIMIT: Duration = Duration::from_secs(15);
/// For a greeting, and for a connection that the client has announced.
const PATIENCE: Duration = Duration::from_secs(3);
const MOST_REQUESTS: usize = 64;
const MOST_STREAMS: u64 = 2;

/// The next connection, if one comes in time. Those that are not `from` there are closed.
fn accept(
    listener: &TcpListener,
    from: Option<IpAddr>,
    deadline: Instant,
) -> Outcome<Option<(TcpStream, IpAddr)>> {
    listener.set_nonblocking(true)?;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        match listener.accept().map(|(stream, peer)| (stream, peer.ip().to_canonical())) {
            Ok((stream, peer)) if from.is_none_or(|from| from == peer) => {
                stream.set_nodelay(true)?;
                return Ok(Some((stream, peer)));
            }
            Ok(_) => {}
            Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {
                let timeout = Timespec::try_from(left)?;
                _ = poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&timeout));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(None)
}

pub struct Server<'a> {
    listener: &'a TcpListener,
    host: &'a Host,
    channel: Channel,
    pub client: IpAddr,
    worker: Option<Worker>,
}

impl<'a> Server<'a> {
    /// Waits for a client. Whatever else connects, such as a port scanner, does not count as one.
    pub fn await_client(
        listener: &'a TcpListener,
        host: &'a Host,
        from: Option<IpAddr>,
        deadline: Instant,
    ) -> Outcome<Self> {
        while let Some((stream, client)) = accept(listener, from, deadline)? {
            let mut channel = Channel::new(stream);
            let Ok(greeting) = channel.receive(Instant::now() + PATIENCE) else { continue };
            if greeting["check"] != PROTOCOL {
                let version = env!("CARGO_PKG_VERSION");
                _ = channel.send_outcome(Err(format!("it has another version, {version}").into()));
            } else if channel.send(&host.to_message()).is_ok() {
                return Ok(Self { listener, host, channel, client, worker: None });
            }
        }
        Err("no client came in time: start it again, or give it longer with --wait".into())
    }

    fn start(&mut self, request: &Value) -> Outcome<Value> {
        let number = |name, most| {
            let number = request[name].as_u64().filter(|&number| number <= most);
            number.ok_or_else(|| format!("{name} must be a number up to {most}"))
        };
        let address = request["address"].as_str().map(|text| {
            let own = text.parse().ok().filter(|address| self.host.addresses.contains(address));
            own.ok_or("that is not one of the server's RDMA addresses")
        });
        let address = address.transpose()?;
        let worker = if request["start"] == "bare" {
            let len = number("len", LARGE as u64)?.max(1) as usize;
            let address = address.ok_or("an address is needed")?;
            Worker::start(WORKER_LIMIT, |parent| bare::serve(address, len, parent))?
        } else {
            let setup = Setup {
                len: number("len", LONGEST_DATA as u64)? as usize,
                never_poll: request["never_poll"] == true,
                in_place: request["in_place"] == true,
            };
            let (deadline, mut streams) = (Instant::now() + PATIENCE, Vec::new());
            for _ in 0..number("streams", MOST_STREAMS)? {
                let stream = accept(self.listener, Some(self.client), deadline)?;
                streams.push(stream.ok_or("a TCP connection of the client did not arrive")?.0);
            }
            Worker::start(WORKER_LIMIT, |parent| service::serve(setup, streams, address, parent))?
        };
        self.worker.insert(worker).answer()
    }

    /// Returns how many steps the client says have not passed.
    pub fn serve(mut self) -> Outcome<u64> {
        let deadline = Instant::now() + CLIENT_LIMIT;
        for _ in 0..MOST_REQUESTS {
            let request = self.channel.next(deadline).map_err(|e| format!("the client: {e}"))?;
            // Any request ends the last step.
            let complaint = self.worker.take().and_then(|mut worker| worker.complaint());
            if let Some(failed) = request["failed"].as_u64() {
                return Ok(failed);
            }
            let answer = match request["start"].is_string() {
                true => self.start(&request),
                false => Ok(json!({"complaint": complaint})),
            };
            self.channel.send_outcome(answer).map_err(|error| format!("the client: {error}"))?;
        }
        Err("the client asked for too many steps".into())
    }
}

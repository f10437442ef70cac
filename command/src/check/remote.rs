//! The client's hold on the server side.
//!
//! The RPC connections go to the same TCP port as the requests, so a firewall needs only that open.

use super::PROTOCOL;
use super::channel::Channel;
use super::host::Host;
use crate::Outcome;
use serde_json::{Value, json};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(4);
/// A name may have many addresses, each of which can take the whole patience.
const MOST_TRIES: usize = 3;

pub struct Remote {
    pub address: SocketAddr,
    channel: Channel,
    /// After a request has gone unanswered, answers could be taken for those of later ones.
    pub lost: bool,
}

fn connect(address: SocketAddr) -> Outcome<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, PATIENCE);
    let stream = stream.map_err(|error| format!("no TCP connection to {address}: {error}"))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

impl Remote {
    pub fn greet(addresses: &[SocketAddr]) -> Outcome<(Self, Host)> {
        let mut stream = Err("the name has no address".into());
        for &address in addresses.iter().take(MOST_TRIES) {
            stream = stream.or_else(|_| connect(address));
        }
        let stream = stream?;
        let mut remote =
            Self { address: stream.peer_addr()?, channel: Channel::new(stream), lost: false };
        let host = Host::from_message(&remote.ask(&json!({"check": PROTOCOL}))?);
        Ok((remote, host.ok_or("the server side: it is not rdmarpc check")?))
    }

    fn ask(&mut self, request: &Value) -> Outcome<Value> {
        let sent = self.channel.send(request);
        let answer = sent.and_then(|()| self.channel.next(Instant::now() + PATIENCE));
        self.lost |= answer.is_err();
        let answer = answer.map_err(|error| format!("the server side: {error}"))?;
        match answer["error"].as_str() {
            Some(error) => Err(format!("at the server, {error}").into()),
            None => Ok(answer),
        }
    }

    /// Runs `step` while the server side does as `request` says. The step is given the connections
    /// that were asked for, and the RDMA port if there is one.
    pub fn during(
        &mut self,
        request: &Value,
        step: impl FnOnce(Vec<TcpStream>, u16) -> Outcome<Value>,
    ) -> Outcome<Value> {
        let count = request["streams"].as_u64().unwrap_or(0);
        let streams: Outcome<Vec<_>> = (0..count).map(|_| connect(self.address)).collect();
        self.lost |= streams.is_err();
        let (streams, started) = (streams?, self.ask(request)?);
        let outcome = step(streams, started["port"].as_u64().unwrap_or(0) as u16);
        let stopped = self.ask(&json!({"stop": true}));
        match (outcome, stopped.as_ref().map(|stopped| stopped["complaint"].as_str())) {
            (Err(error), Ok(Some(cause))) => Err(format!("{error}; at the server, {cause}").into()),
            (outcome, _) => outcome,
        }
    }

    pub fn leave(mut self, failed: usize) {
        // The results stand, whether or not it hears of them.
        _ = self.channel.send(&json!({"failed": failed}));
    }
}

//! The steps in their order, with what each needs of the earlier ones.

use super::host::{self, Host};
use super::measure::LARGE;
use super::mechanisms::{self, Bench};
use super::program::{LONGEST_DATA, Setup};
use super::queue_pair::{Id, QueuePair};
use super::remote::Remote;
use super::report::Report;
use super::worker::Worker;
use super::{advice, bare};
use crate::{Outcome, text};
use rdmarpc::tool::Config;
use serde_json::{Value, json};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

const ROUTE_LIMIT: Duration = Duration::from_secs(4);
const CONNECT_LIMIT: Duration = Duration::from_secs(4);
const STEP_LIMIT: Duration = Duration::from_secs(9);
/// A step with less time than this would fail for that reason alone.
const SHORTEST_LIMIT: Duration = Duration::from_secs(3);
const MOST_CONNECTS: usize = 4;
/// Linux's default. Less is a failure, but the transfers shrink to fit down to the second of these.
const AMPLE_MEMLOCK: usize = 8 << 20;
const LEAST_MEMLOCK: usize = 1 << 20;

type BareTrial = fn(&QueuePair, usize) -> Outcome<Value>;
type Trial = fn(&mut Bench) -> Outcome<Value>;

/// Records what one end has. Returns why no transfer can be tried, if that is so.
pub fn prerequisites(report: &mut Report, end: &str, host: &Host) -> Option<&'static str> {
    let devices = host.devices.clone().map(|names| format!("{names}, and rdma_cm"));
    let usable =
        report.record(&format!("device{end}"), devices.map_err(Into::into), advice::DEVICE);
    let memory = match (host::limit(host.lockable), host.lockable) {
        (limit, AMPLE_MEMLOCK..) => Ok(limit),
        (limit, _) => Err(format!("the limit is {limit}").into()),
    };
    report.record(&format!("locked memory{end}"), memory, advice::MEMORY);
    let starved = (host.lockable < LEAST_MEMLOCK).then_some("needs more locked memory");
    (!usable).then_some("needs a device").or(starved)
}

pub struct Steps<'a> {
    pub report: &'a mut Report,
    pub config: &'a Config,
    pub here: &'a Host,
    pub server: Option<(&'a mut Remote, &'a Host)>,
    /// Why no step can run.
    pub obstacle: Option<&'static str>,
    pub deadline: Instant,
}

impl Steps<'_> {
    fn limit(&self, wanted: Duration) -> Duration {
        wanted.min(self.deadline.saturating_duration_since(Instant::now()))
    }

    fn server(&mut self) -> (&mut Remote, &Host) {
        let (remote, host) = self.server.as_mut().expect("without it there is an obstacle");
        (remote, host)
    }

    /// Runs a step, unless something is `lacking`. Returns its findings if it has passed.
    fn step(
        &mut self,
        name: &str,
        lacking: Option<&str>,
        advice: &'static str,
        work: impl FnOnce(&mut Self) -> Outcome<Value>,
    ) -> Option<Value> {
        let lost = self.server.as_ref().is_some_and(|(remote, _)| remote.lost);
        let late = self.limit(STEP_LIMIT) < SHORTEST_LIMIT;
        let reasons = [
            self.obstacle,
            lacking,
            lost.then_some("the server side is gone"),
            late.then_some("the check's minute is used up"),
        ];
        if let Some(reason) = reasons.into_iter().flatten().next() {
            self.report.skip(name, reason);
            return None;
        }
        let mut findings = None;
        let detail =
            work(self).map(|found| findings.insert(found)["detail"].as_str().map(Into::into));
        self.report.record(name, detail.map(Option::unwrap_or_default), advice);
        findings
    }

    /// Puts in `routed` the server's addresses that an RDMA route leads to, the named one first.
    fn route(&mut self, routed: &mut Vec<IpAddr>) -> Outcome<Value> {
        let (here, config, limit) = (self.here, self.config, self.limit(ROUTE_LIMIT));
        let (remote, there) = self.server();
        let mut addresses = there.addresses.clone();
        addresses.sort_by_key(|&address| address != remote.address.ip());
        // Side by side, since each address that is out of reach takes seconds.
        let workers = addresses.iter().map(|&address| {
            Worker::start(limit, |_| {
                let id = Id::resolve(here.source(config, address), SocketAddr::new(address, 0))?;
                Ok(json!({"device": id.device()}))
            })
        });
        let (mut ways, mut faults) = (Vec::new(), Vec::new());
        for (mut worker, address) in
            workers.collect::<Outcome<Vec<_>>>()?.into_iter().zip(addresses)
        {
            match worker.answer() {
                Ok(found) => {
                    routed.push(address);
                    ways.push(format!("{address} by {}", found["device"].as_str().unwrap_or("-")));
                }
                Err(error) => faults.push(format!("{address} ({error})")),
            }
        }
        match ways.is_empty() {
            true => Err(format!("no RDMA route to {}", faults.join(", ")).into()),
            false => Ok(json!({"detail": ways.join(", ")})),
        }
    }

    fn bare(
        &mut self,
        to: IpAddr,
        len: usize,
        limit: Duration,
        trial: BareTrial,
    ) -> Outcome<Value> {
        let (source, limit) = (self.here.source(self.config, to), self.limit(limit));
        let request = json!({"start": "bare", "address": to, "len": len});
        self.server().0.during(&request, |_, port| {
            Worker::run(limit, || {
                trial(&QueuePair::connect(Id::resolve(source, SocketAddr::new(to, port))?)?, len)
            })
        })
    }

    /// Puts in `reached` the first of the addresses that takes a connection.
    fn connect(&mut self, routed: &[IpAddr], reached: &mut Option<IpAddr>) -> Outcome<Value> {
        let mut faults = Vec::new();
        for &address in routed.iter().take(MOST_CONNECTS) {
            match self.bare(address, 1, CONNECT_LIMIT, bare::greet) {
                Ok(_) => return Ok(json!({"detail": format!("to {}", reached.insert(address))})),
                Err(error) => faults.push(format!("{address}: {error}")),
            }
            if self.server().0.lost {
                break;
            }
        }
        Err(faults.join("; ").into())
    }

    /// Runs `trial` against a new server, with that many TCP connections or a standard listener.
    fn library(
        &mut self,
        setup: Setup,
        streams: usize,
        listen: Option<IpAddr>,
        trial: impl FnOnce(&mut Bench, u16) -> Outcome<Value>,
    ) -> Outcome<Value> {
        let request = json!({
            "start": "rpc",
            "len": setup.len,
            "never_poll": setup.never_poll,
            "in_place": setup.in_place,
            "streams": streams,
            "address": listen,
        });
        let limit = self.limit(STEP_LIMIT);
        self.server().0.during(&request, |streams, port| {
            Worker::run(limit, || {
                trial(&mut Bench { setup, pattern: setup.apply(None)?, streams }, port)
            })
        })
    }

    pub fn run(mut self) {
        let there = self.server.as_ref().map_or(self.here, |(_, host)| host);
        let chunks = [self.here.largest_chunk, there.largest_chunk];
        let len = LARGE.min(1 << chunks[0].min(chunks[1]).max(16 << 10).ilog2());

        let (mut routed, mut reached) = (Vec::new(), None);
        self.step("address and route", None, advice::ROUTE, |steps| steps.route(&mut routed));
        let lacking = routed.is_empty().then_some("needs a route");
        self.step("connecting", lacking, advice::PATH, |s| s.connect(&routed, &mut reached));
        self.report.software = !self.here.software.is_empty()
            || reached.map_or(!there.software.is_empty(), |to| there.software.contains(&to));

        let lacking = reached.is_none().then_some("needs a connection");
        let trials: [(_, BareTrial); 2] =
            [("bare Sends", bare::ping_pong), ("bare RDMA Writes", bare::write_stream)];
        let [bare_latency, bare_bandwidth] = trials.map(|(name, trial)| {
            self.step(name, lacking, advice::TRANSFER, |steps| {
                steps.bare(reached.expect("it is not lacking"), len, STEP_LIMIT, trial)
            })
        });

        // The library finds its own way to the server, so it is tried even if bare verbs found none.
        let plain = Setup { len, ..Setup::default() };
        let advice = if reached.is_some() { advice::LIBRARY } else { advice::PATH };
        let upgraded = self.step("upgrade from TCP", None, advice, |steps| {
            steps.library(plain, 1, None, |bench, _| mechanisms::upgrade(bench))
        });
        let unlinked = upgraded.is_none().then_some("needs the upgrade");
        let mut trial = |name, advice, setup, streams, trial: Trial| {
            self.step(name, unlinked, advice, |steps| {
                steps.library(setup, streams, None, |bench, _| trial(bench))
            })
        };
        // Each end cuts by its own limit, so only this is sure to be cut both ways.
        let huge = chunks[0].max(chunks[1]).saturating_add(64 << 10).min(LONGEST_DATA);
        let huge = Setup { len: huge, ..plain };
        let (in_place, never_poll) =
            (Setup { in_place: true, ..plain }, Setup { never_poll: true, ..plain });
        let inline = trial("inline Sends", advice::SENDS, plain, 1, mechanisms::inline_sends);
        let page = trial("buffered Sends", advice::TRANSFER, plain, 1, mechanisms::buffered_sends);
        let calls = trial("large calls", advice::CHUNKS, plain, 1, mechanisms::large_calls);
        let replies = trial("large replies", advice::CHUNKS, plain, 1, mechanisms::large_replies);
        trial("messages in pieces", advice::CHUNKS, huge, 1, mechanisms::pieces);
        trial("outgrown replies", advice::CHUNKS, plain, 1, mechanisms::outgrown_replies);
        let lent = trial("rdma_buf_alloc memory", advice::CHUNKS, in_place, 1, mechanisms::buffers);
        trial("many calls in flight", advice::QUEUES, plain, 1, mechanisms::in_flight);
        let asleep =
            trial("sleeping on completions", advice::SLEEPING, never_poll, 1, mechanisms::sleeping);
        trial("change of credentials", advice::LIBRARY, plain, 2, mechanisms::credentials);
        trial("fork", advice::LIBRARY, plain, 2, mechanisms::fork);
        self.step("standard RPC-over-RDMA", lacking, advice::LIBRARY, |steps| {
            steps.library(plain, 0, reached, |bench, port| {
                mechanisms::standard(
                    bench,
                    SocketAddr::new(reached.expect("it is not lacking"), port),
                )
            })
        });

        // Last, and each on a connection of its own, since a device that lacks one may end that.
        let optional: [(_, BareTrial); 4] = [
            ("memory windows", bare::windows),
            ("Send With Invalidate", bare::send_with_invalidate),
            ("shared receive queue", bare::shared_receives),
            ("tuning", bare::tuning),
        ];
        for (name, trial) in optional {
            self.step(name, lacking, advice::OPTIONAL, |steps| {
                steps.bare(reached.expect("it is not lacking"), 4096, CONNECT_LIMIT, trial)
            });
        }

        let size = text::bytes(len as u64);
        for (work, library, bare) in [
            ("Small round trip".into(), &inline, &bare_latency),
            ("Small round trip, sleeping".into(), &asleep, &None),
            ("4 KiB round trip".into(), &page, &None),
            (format!("{size} calls"), &calls, &bare_bandwidth),
            (format!("{size} replies"), &replies, &bare_bandwidth),
            (format!("{size} replies, rdma_buf_alloc"), &lent, &bare_bandwidth),
        ] {
            let [library, bare] = [library, bare].map(|found| found.as_ref()?["figure"].as_str());
            self.report.figure(work, library, bare);
        }
    }
}

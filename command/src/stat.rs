//! `rdmarpc stat`

use crate::stats_page::{self, Connection, Snapshot};
use crate::{Outcome, procedures, prometheus, text};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use serde_json::{Map, Value, json};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

/// A single report takes its rates over this time.
const GLANCE: Duration = Duration::from_millis(250);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

fn interval(word: &str) -> Result<Duration, &'static str> {
    let seconds = word.trim().parse().ok().filter(|seconds| (0.01..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give seconds, from 0.01 to 86400")
}

pub fn command() -> Command {
    let option = |name, short, help| Arg::new(name).short(short).long(name).help(help);
    Command::new("stat")
        .about("Show the connections, procedures and counters of running processes")
        .arg(
            Arg::new("PID")
                .help("One process [default: all that you may look into]")
                .value_parser(value_parser!(u32)),
        )
        .arg(option("json", 'j', "Print each report as a line of JSON").action(ArgAction::SetTrue))
        .arg(
            option("prometheus", 'p', "Print one report in Prometheus's text format")
                .action(ArgAction::SetTrue)
                .conflicts_with_all(["json", "interval"]),
        )
        .arg(
            option("interval", 'i', "Report again and again, this far apart")
                .value_name("SECONDS")
                .value_parser(interval),
        )
        .arg(
            option("count", 'c', "Stop after this many reports")
                .value_name("N")
                .requires("interval")
                .value_parser(value_parser!(u64).range(1..)),
        )
}

/// A process now, and at the reading before.
struct Change<'a> {
    now: &'a Snapshot,
    before: Option<&'a Snapshot>,
}

fn total_calls(process: &Snapshot) -> u64 {
    let closed = process.counters.iter().filter(|(name, _)| name == "closed_calls");
    let open = process.connections.iter().map(|connection| connection.calls);
    closed.map(|&(_, calls)| calls).chain(open).fold(0, u64::saturating_add)
}

impl Change<'_> {
    /// Calls a second; zero for a process that has only just been found.
    fn rate(&self, calls: impl Fn(&Snapshot) -> u64) -> u64 {
        self.before.map_or(0, |before| {
            let seconds = (self.now.taken - before.taken).as_secs_f64();
            (calls(self.now).saturating_sub(calls(before)) as f64 / seconds).round() as u64
        })
    }

    fn rate_of(&self, connection: &Connection) -> u64 {
        self.rate(|process| {
            let same = process.connections.iter().find(|other| other.id == connection.id);
            same.map_or(0, |same| same.calls)
        })
    }

    fn json(&self) -> Value {
        let connections = self.now.connections.iter().map(|connection| {
            json!({
                "id": connection.id,
                "role": connection.role,
                "peer": connection.peer,
                "transport": connection.transport,
                "reason": connection.reason,
                "calls": connection.calls,
                "calls_per_second": self.rate_of(connection),
                "latency_ns": connection.latency,
            })
        });
        let counters = self.now.counters.iter().map(|(name, value)| (name.clone(), json!(value)));
        json!({
            "pid": self.now.pid,
            "command": self.now.command,
            "calls": total_calls(self.now),
            "calls_per_second": self.rate(total_calls),
            "counters": counters.collect::<Map<_, _>>(),
            "connections": connections.collect::<Vec<_>>(),
            "procedures": self.now.procedures.iter().map(|it| it.json()).collect::<Vec<_>>(),
        })
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let Snapshot { pid, command, counters, connections, .. } = self.now;
        let (calls, rate) = (total_calls(self.now), self.rate(total_calls));
        writeln!(out, "{command} (pid {pid}): {calls} calls, {rate} a second")?;
        let counter = |(name, value): &(String, u64)| match name.ends_with("_bytes") {
            true => format!("{name} {}", text::bytes(*value)),
            false => format!("{name} {value}"),
        };
        for line in counters.chunks(5) {
            writeln!(out, "  {}", line.iter().map(counter).collect::<Vec<_>>().join(", "))?;
        }
        let row = |connection: &Connection| {
            [
                connection.role.clone(),
                connection.peer.clone(),
                connection.transport.clone(),
                connection.calls.to_string(),
                self.rate_of(connection).to_string(),
                connection.latency.map_or("-".into(), text::duration),
                connection.reason.clone(),
            ]
        };
        if !connections.is_empty() {
            let titles = ["ROLE", "PEER", "TRANSPORT", "CALLS", "CALLS/S", "LATENCY", "REASON"];
            text::table(out, titles, &connections.iter().map(row).collect::<Vec<_>>())?;
        }
        if !self.now.procedures.is_empty() {
            writeln!(out)?;
            procedures::print(out, &self.now.procedures)?;
        }
        if self.now.has_stats_off {
            writeln!(out, "  Procedures are not counted: RDMARPC_STATS=off")?;
        }
        writeln!(out)
    }
}

pub fn main(arguments: &ArgMatches) -> Outcome {
    let read = || -> Outcome<_> {
        Ok(match arguments.get_one("PID") {
            Some(&pid) => vec![stats_page::require(pid)?],
            None => stats_page::read_all()?,
        })
    };
    let interval = arguments.get_one::<Duration>("interval").copied();
    let reports = arguments.get_one("count").copied().unwrap_or(interval.map_or(1, |_| u64::MAX));
    let (mut before, out) = (read()?, &mut io::stdout().lock());
    if arguments.get_flag("prometheus") {
        return Ok(prometheus::print(out, &before)?);
    }
    for report in 0..reports {
        std::thread::sleep(interval.filter(|_| report > 0).unwrap_or(GLANCE));
        let now = read()?;
        let mut changes = now
            .iter()
            .map(|now| Change { now, before: before.iter().find(|old| old.pid == now.pid) });
        if arguments.get_flag("json") {
            writeln!(out, "{}", changes.map(|change| change.json()).collect::<Value>())?;
        } else {
            if interval.is_some() && out.is_terminal() {
                write!(out, "{CLEAR_SCREEN}")?;
            }
            if now.is_empty() {
                writeln!(
                    out,
                    "No process that you may look into has used a connection of rdmarpc."
                )?;
            }
            changes.try_for_each(|change| change.print(out))?;
        }
        before = now;
    }
    Ok(())
}

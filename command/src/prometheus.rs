//! A report in Prometheus's text format.

use crate::procedures::Procedure;
use crate::stats_page::Snapshot;
use rdmarpc::tool::counter_names;
use rdmarpc::tool::layout::procedure::*;
use std::collections::BTreeMap;
use std::io::{self, Write};

const GAUGES: [&str; 6] = [
    "connections",
    "registered_bytes",
    "pool_bytes",
    "standing_bytes",
    "held_bytes",
    "budget_bytes",
];

/// A metric's samples must stand together, so they are gathered: by name, with their type and help.
#[derive(Default)]
struct Metrics(BTreeMap<String, (&'static str, &'static str, Vec<String>)>);

impl Metrics {
    fn samples(&mut self, name: &str, kind: &'static str, help: &'static str) -> &mut Vec<String> {
        &mut self.0.entry(format!("rdmarpc_{name}")).or_insert((kind, help, Vec::new())).2
    }

    fn add_process(&mut self, process: &Snapshot) {
        let labels = format!("pid=\"{}\",command={}", process.pid, quoted(&process.command));
        // A process names its own counters, and must not spoil the report of the others.
        let value_of = |name| process.counters.iter().find(|(given, _)| given == name);
        for (name, value) in counter_names().filter_map(value_of) {
            let (suffix, kind) =
                if GAUGES.contains(&&**name) { ("", "gauge") } else { ("_total", "counter") };
            let samples = self.samples(&format!("{name}{suffix}"), kind, "See rdmarpc_counter(3).");
            samples.push(format!("{{{labels}}} {value}"));
        }
        let mut transports = BTreeMap::<_, usize>::new();
        for connection in &process.connections {
            *transports
                .entry((quoted(&connection.role), quoted(&connection.transport)))
                .or_default() += 1;
        }
        for ((role, transport), count) in transports {
            self.samples("transport_connections", "gauge", "Connections, by what carries them.")
                .push(format!("{{{labels},role={role},transport={transport}}} {count}"));
        }
        process.procedures.iter().for_each(|procedure| self.add_procedure(&labels, procedure));
    }

    fn add_procedure(&mut self, process: &str, procedure: &Procedure) {
        let Procedure { role, program, version, number, words } = procedure;
        let labels = format!(
            "{process},role=\"{role}\",program=\"{program}\",version=\"{version}\",procedure=\"{number}\""
        );
        for (name, word, help) in [
            ("calls_total", CALLS, "Calls made or served."),
            ("errors_total", ERRORS, "Calls that failed, or got an RPC error."),
            ("call_bytes_total", CALL_BYTES, "Bytes of calls."),
            ("reply_bytes_total", REPLY_BYTES, "Bytes of replies."),
        ] {
            self.samples(name, "counter", help).push(format!("{{{labels}}} {}", words[word]));
        }
        for (name, start, help) in [
            ("queue_seconds", QUEUE, "Time before a call is sent, or its handler starts."),
            ("latency_seconds", LATENCY, "Time from then until the reply."),
        ] {
            let (histogram, samples) =
                (procedure.histogram(start), self.samples(name, "histogram", help));
            let mut below = 0u64;
            for (index, count) in histogram.buckets[..BUCKETS - 1].iter().enumerate() {
                below = below.saturating_add(*count);
                if index % 2 == 0 {
                    let end = bucket_start(index + 1) as f64 / 1e9;
                    samples.push(format!("_bucket{{{labels},le=\"{end}\"}} {below}"));
                }
            }
            samples.push(format!("_bucket{{{labels},le=\"+Inf\"}} {}", histogram.count()));
            samples.push(format!("_sum{{{labels}}} {}", histogram.nanoseconds as f64 / 1e9));
            samples.push(format!("_count{{{labels}}} {}", histogram.count()));
        }
    }
}

/// `text` has no control characters.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

pub fn print(out: &mut impl Write, processes: &[Snapshot]) -> io::Result<()> {
    let mut metrics = Metrics::default();
    processes.iter().for_each(|process| metrics.add_process(process));
    for (name, (kind, help, samples)) in metrics.0 {
        writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
        samples.iter().try_for_each(|sample| writeln!(out, "{name}{sample}"))?;
    }
    Ok(())
}

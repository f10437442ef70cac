//! What a process has published of each procedure, with its threads' entries added up.

use crate::stats_page::words;
use crate::text;
use rdmarpc::tool::layout::{self, procedure::*};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};

const PERCENTILES: [u64; 3] = [50, 90, 99];

/// The times of calls.
pub struct Histogram<'a> {
    pub nanoseconds: u64,
    pub buckets: &'a [u64],
}

impl Histogram<'_> {
    pub fn count(&self) -> u64 {
        self.buckets.iter().fold(0, |sum, count| count.saturating_add(sum))
    }

    /// In nanoseconds, as if the times were spread evenly within each bucket.
    fn percentile(&self, percent: u64) -> Option<u64> {
        let mut rank = self.count() as f64 * percent as f64 / 100.0;
        self.buckets.iter().enumerate().find_map(|(index, &count)| {
            let (start, end) = (bucket_start(index), bucket_start(index + 1));
            let fraction = rank / count as f64;
            rank -= count as f64;
            (count > 0 && fraction <= 1.0).then(|| start + ((end - start) as f64 * fraction) as u64)
        })
    }

    fn json(&self) -> Value {
        let percentiles = PERCENTILES.map(|it| (format!("p{it}"), json!(self.percentile(it))));
        let mean = ("mean".into(), json!(self.nanoseconds.checked_div(self.count())));
        Value::Object(percentiles.into_iter().chain([mean]).collect())
    }
}

pub struct Procedure {
    /// "client", "server", or "other" for the calls that found no room.
    pub role: &'static str,
    pub program: u32,
    pub version: u32,
    pub number: u32,
    pub words: [u64; LEN],
}

impl Procedure {
    /// `start` is [`QUEUE`] or [`LATENCY`].
    pub fn histogram(&self, start: usize) -> Histogram<'_> {
        Histogram { nanoseconds: self.words[start], buckets: &self.words[start + 1..][..BUCKETS] }
    }

    pub fn json(&self) -> Value {
        json!({
            "role": self.role,
            "program": self.program,
            "version": self.version,
            "procedure": self.number,
            "calls": self.words[CALLS],
            "errors": self.words[ERRORS],
            "call_bytes": self.words[CALL_BYTES],
            "reply_bytes": self.words[REPLY_BYTES],
            "queue_ns": self.histogram(QUEUE).json(),
            "latency_ns": self.histogram(LATENCY).json(),
        })
    }

    fn row(&self) -> [String; 12] {
        let time = |start, percent| {
            self.histogram(start).percentile(percent).map_or("-".into(), text::duration)
        };
        [
            self.role.into(),
            self.program.to_string(),
            self.version.to_string(),
            self.number.to_string(),
            self.words[CALLS].to_string(),
            self.words[ERRORS].to_string(),
            text::bytes(self.words[CALL_BYTES]),
            text::bytes(self.words[REPLY_BYTES]),
            time(QUEUE, 50),
            time(QUEUE, 99),
            time(LATENCY, 50),
            time(LATENCY, 99),
        ]
    }
}

pub fn read(file: &File, used: u64) -> io::Result<Vec<Procedure>> {
    let mut all = BTreeMap::new();
    for index in 0..used.min(layout::PROCEDURES as u64) as usize {
        let entry = words::<LEN>(file, layout::procedure_start(index))?;
        let role = match entry[ROLE] {
            CLIENT => "client",
            SERVER => "server",
            OTHER => "other",
            _ => continue,
        };
        let (service, number) = (entry[KEY.start], entry[KEY.start + 1] as u32);
        let sums = all
            .entry((role, (service >> 32) as u32, service as u32, number))
            .or_insert([0u64; LEN]);
        sums.iter_mut().zip(entry).for_each(|(sum, share)| *sum = sum.saturating_add(share));
    }
    let procedure = |((role, program, version, number), words)| Procedure {
        role,
        program,
        version,
        number,
        words,
    };
    Ok(all.into_iter().map(procedure).collect())
}

pub fn print(out: &mut impl Write, procedures: &[Procedure]) -> io::Result<()> {
    let titles = [
        "ROLE",
        "PROGRAM",
        "VERS",
        "PROC",
        "CALLS",
        "ERRORS",
        "CALL BYTES",
        "REPLY BYTES",
        "QUEUE P50",
        "P99",
        "LATENCY P50",
        "P99",
    ];
    text::table(out, titles, &procedures.iter().map(Procedure::row).collect::<Vec<_>>())
}

#[test]
fn percentiles_fall_in_their_buckets() {
    let mut buckets = [0; BUCKETS];
    (buckets[bucket(1000)], buckets[bucket(1_000_000)]) = (98, 2);
    let histogram = Histogram { nanoseconds: 0, buckets: &buckets };
    assert_eq!(
        [50, 99].map(|it| bucket(histogram.percentile(it).unwrap())),
        [1000, 1_000_000].map(bucket)
    );
    assert_eq!(Histogram { nanoseconds: 0, buckets: &[0; BUCKETS] }.percentile(50), None);
}

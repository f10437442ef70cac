//! The results, as they are shown and as they are filed. All text passes through `printable` here.

use super::advice;
use super::host::Host;
use crate::{Outcome, text};
use rdmarpc::tool::printable;
use std::io::{self, Write};

#[derive(Default)]
pub struct Report {
    hosts: String,
    results: String,
    passed: usize,
    failed: usize,
    not_run: usize,
    /// The work, and its figure through the library and on bare verbs.
    figures: Vec<[String; 3]>,
    /// Whether a software device may have carried the work.
    pub software: bool,
}

impl Report {
    pub fn describe(&mut self, end: &str, host: &Host) {
        self.hosts += &format!("{end}\n");
        host.facts.iter().for_each(|fact| self.hosts += &format!("  {}\n", printable(fact)));
        self.hosts += "\n";
    }

    fn line(&mut self, line: &str) {
        let line = printable(line.trim_end()) + "\n";
        // The file is still wanted if nobody reads this.
        _ = io::stdout().write_all(line.as_bytes());
        self.results += &line;
    }

    fn result(&mut self, verdict: &str, step: &str, detail: &str) {
        self.line(&format!("{verdict:8} {step:26} {detail}"));
    }

    /// Returns whether the step has passed. `advice` is for an error that does not show its cause.
    pub fn record(&mut self, step: &str, outcome: Outcome<String>, advice: &'static str) -> bool {
        match outcome.as_ref().map_err(ToString::to_string) {
            Ok(detail) => {
                self.passed += 1;
                self.result("ok", step, detail);
            }
            Err(error) => {
                self.failed += 1;
                self.result("FAILED", step, &error);
                self.line(&format!("{:8} To do: {}", "", advice::after(&error, advice)));
            }
        }
        outcome.is_ok()
    }

    pub fn skip(&mut self, step: &str, reason: &str) {
        self.not_run += 1;
        self.result("not run", step, reason);
    }

    pub fn figure(&mut self, work: String, library: Option<&str>, bare: Option<&str>) {
        if library.or(bare).is_some() {
            self.figures.push([work, library.unwrap_or("-").into(), bare.unwrap_or("-").into()]);
        }
    }

    /// How many steps have not passed.
    pub fn shortfall(&self) -> usize {
        self.failed + self.not_run
    }

    /// Shows the figures and the totals. Returns the text of the file.
    pub fn conclude(&mut self) -> Outcome<String> {
        if !self.figures.is_empty() {
            let mut table = Vec::new();
            text::table(&mut table, ["MEDIAN", "RDMARPC", "BARE VERBS"], &self.figures)?;
            self.line("");
            String::from_utf8(table)?.lines().for_each(|line| self.line(line));
            self.line("Calls go one at a time. The bare bandwidth is of a stream of RDMA Writes.");
            if self.software {
                self.line("These figures are from a software device, and say nothing of hardware.");
            }
        }
        let Self { passed, failed, not_run, .. } = *self;
        self.line("");
        self.line(&format!("{passed} passed, {failed} failed, {not_run} not run"));
        Ok(format!("Report of rdmarpc check\n\n{}{}", self.hosts, self.results))
    }
}

//! How long each procedure's replies have been, which decides how much memory a call offers.

use crate::wire::rpc::Procedure;

/// An estimate falls after this many replies in a row of under a quarter of it.
const PATIENCE: u8 = 32;

/// A reply of this length travels inline with any peer.
const SHORT: usize = 256;

#[derive(Clone, Copy, Default)]
struct Estimate {
    len: u32,
    /// The run of much shorter replies, and the longest of them.
    run: u8,
    longest_of_run: u32,
}

#[derive(Clone, Default)]
pub struct Estimates {
    table: [Estimate; 32],
    /// For a server that has no other way for a reply, what every call offers.
    fixed: Option<usize>,
    /// Until a reply is longer than [`SHORT`], there is nothing to learn.
    any_long: bool,
}

impl Estimates {
    pub fn fixed(len: usize) -> Self {
        Self { fixed: Some(len), any_long: true, ..Self::default() }
    }

    fn index(&self, procedure: &Procedure) -> usize {
        procedure.number.wrapping_add(procedure.program) as usize % self.table.len()
    }

    #[inline(always)]
    pub fn get(&self, procedure: &Procedure, one_way: bool) -> usize {
        if !self.any_long {
            return 0;
        }
        let learnt = if one_way { 0 } else { self.table[self.index(procedure)].len };
        self.fixed.unwrap_or(learnt as usize)
    }

    #[inline(always)]
    pub fn learn(&mut self, procedure: &Procedure, len: usize) {
        if self.any_long || len > SHORT {
            self.change(self.index(procedure), len);
        }
    }

    #[inline(never)]
    fn change(&mut self, index: usize, len: usize) {
        self.any_long = true;
        let (estimate, len) = (&mut self.table[index], len as u32);
        let (run, longest_of_run) = (estimate.run + 1, estimate.longest_of_run.max(len));
        *estimate = match run {
            _ if len >= estimate.len / 4 => {
                Estimate { len: estimate.len.max(len), ..Estimate::default() }
            }
            PATIENCE => Estimate { len: longest_of_run, ..Estimate::default() },
            _ => Estimate { len: estimate.len, run, longest_of_run },
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rises_at_once_and_falls_after_a_run() {
        let (mut estimates, procedure) = (Estimates::default(), Procedure::default());
        estimates.learn(&procedure, 1 << 20);
        for _ in 0..PATIENCE {
            assert_eq!(estimates.get(&procedure, false), 1 << 20);
            estimates.learn(&procedure, 100);
        }
        assert_eq!(estimates.get(&procedure, false), 100);
    }
}

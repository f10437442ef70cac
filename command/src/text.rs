//! Tables and quantities for people to read.

use std::io::{self, Write};

/// Pads each column to its widest cell.
pub fn table<const N: usize>(
    out: &mut impl Write,
    titles: [&str; N],
    rows: &[[String; N]],
) -> io::Result<()> {
    let titles = titles.map(String::from);
    let lines = || std::iter::once(&titles).chain(rows);
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    lines().try_for_each(|line| {
        let cells = line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(out, "{}", cells.collect::<String>().trim_end())
    })
}

pub fn bytes(count: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|&(shift, _)| count >> shift > 0) {
        Some((shift, unit)) => {
            let number = format!("{:.1}", count as f64 / (1u64 << shift) as f64);
            format!("{} {unit}", number.trim_end_matches(".0"))
        }
        None => format!("{count} B"),
    }
}

pub fn duration(nanoseconds: u64) -> String {
    match nanoseconds as f64 {
        time @ ..1e6 => format!("{:.1} us", time / 1e3),
        time @ ..1e9 => format!("{:.1} ms", time / 1e6),
        time => format!("{:.1} s", time / 1e9),
    }
}

//! Lines on standard error, as `RDMARPC_LOG` asks.

use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicU8, Ordering};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Level {
    #[default]
    Off,
    Error,
    Info,
}

static LEVEL: AtomicU8 = AtomicU8::new(Level::Off as u8);

pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Ordering::Relaxed);
}

pub fn enabled(level: Level) -> bool {
    LEVEL.load(Ordering::Relaxed) >= level as u8
}

/// Escapes control characters, so that text from a peer cannot forge a line or drive a terminal.
pub fn printable(text: &str) -> String {
    let mut clean = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => clean.extend(character.escape_default()),
            false => clean.push(character),
        }
    }
    clean
}

/// Writes one line, whatever the level.
pub fn line(message: fmt::Arguments) {
    let text = printable(&message.to_string());
    let line = format!("rdmarpc[{}]: {text}\n", std::process::id());
    // There is nowhere to report that the log cannot be written.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

macro_rules! at_level {
    ($level:ident, $($message:tt)+) => {
        if $crate::log::enabled($crate::log::Level::$level) {
            $crate::log::line(format_args!($($message)+))
        }
    };
}

/// Something failed that the program may not report.
macro_rules! error {
    ($($message:tt)+) => { $crate::log::at_level!(Error, $($message)+) };
}

/// A connection's transport, and why.
macro_rules! info {
    ($($message:tt)+) => { $crate::log::at_level!(Info, $($message)+) };
}

pub(crate) use {at_level, error, info};

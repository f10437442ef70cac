//! `rdmarpc run`, and the options that stand for settings.

use crate::Outcome;
use clap::{Arg, ArgMatches, Command, value_parser};
use rdmarpc::tool::Config;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::{env, fmt, io, process};

const SONAME: &str = "librdmarpc.so.0";

/// Each option, the name of its value, and its help.
const SETTINGS: &[[&str; 3]] = &[
    ["transport", "NAME", "auto, rdma, shm, rsocket or tcp"],
    ["threads", "N", "Run handlers, which must be thread-safe, on N workers"],
    ["tls", "MODE", "Encrypt calls: off, allow or require"],
    ["tls-cert", "FILE", "This end's certificate"],
    ["tls-key", "FILE", "Its private key"],
    ["tls-ca", "FILE", "The authorities that are trusted"],
    ["tls-trace", "WHETHER", "Let a trace hold encrypted connections' payload: on or off"],
    ["memory", "BYTES", "A server's memory budget"],
    ["max-connections", "N", "The most connections that a server takes"],
    ["idle-timeout", "SECONDS", "Close a server's connections that are idle for so long"],
    ["overlap", "WHEN", "Let the calls of threads on one handle overlap: auto or always"],
    ["listen", "[ADDRESS:]PORT", "Also serve standard RPC-over-RDMA there"],
    ["log", "LEVEL", "off, error, or info for each connection's transport"],
    ["log-to", "PLACE", "stderr or syslog"],
    ["stats", "WHETHER", "Count calls by procedure, and allow a trace: on or off"],
    ["poll", "WHEN", "Poll before sleeping: adaptive, always or never"],
    ["max-message", "BYTES", "The longest RPC message"],
    ["max-depth", "N", "How deep XDR data may nest"],
    ["tos", "N", "The type of service of RDMA connections"],
    ["device", "NAME", "The only RDMA device to use"],
    ["interfaces", "LIST", "The only network interfaces to use for RDMA"],
    ["indirect", "WHICH", "Let connections that are not direct leave TCP: off, nat or any"],
    ["device-limits", "LIST", "Act as on a lesser device, for tests"],
];

fn variable(option: &str) -> String {
    format!("RDMARPC_{}", option.to_ascii_uppercase().replace('-', "_"))
}

pub fn setting_options(wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Arg> {
    SETTINGS.iter().filter(move |[option, ..]| wanted(option)).map(|&[option, value, help]| {
        Arg::new(option)
            .long(option)
            .value_name(value)
            .help(format!("{help} [{}]", variable(option)))
    })
}

/// Puts the options into the environment, and checks every setting that is then there.
pub fn apply_settings(arguments: &ArgMatches) -> Outcome<Config> {
    for [option, ..] in SETTINGS {
        if let Ok(Some(value)) = arguments.try_get_one::<String>(option) {
            // SAFETY: the command has started no thread.
            unsafe { env::set_var(variable(option), value) };
        }
    }
    let mut config = Config::parse(|name| Some(env::var_os(name)?.to_string_lossy().into_owned()));
    config.error.take().map_or(Ok(config), |error| Err(error.into()))
}

pub fn command() -> Command {
    Command::new("run")
        .about("Start a program with the library preloaded")
        .after_help("Example: rdmarpc run --log info rpc.mountd --foreground")
        .args(setting_options(|_| true))
        .arg(
            Arg::new("program")
                .value_name("PROGRAM")
                .help("The program and its arguments")
                .required(true)
                .num_args(1..)
                .trailing_var_arg(true)
                .value_parser(value_parser!(OsString)),
        )
}

#[derive(Debug)]
pub struct NotStarted(PathBuf, io::Error);

impl NotStarted {
    /// As a shell's.
    pub fn status(&self) -> u8 {
        if self.1.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

impl fmt::Display for NotStarted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "cannot run {}: {}", self.0.display(), self.1)
    }
}

impl std::error::Error for NotStarted {}

/// The library that came with this command: beside it in a build, and above it once installed.
fn library() -> Outcome<PathBuf> {
    let command = env::current_exe()?;
    let candidates = [
        command.with_file_name("librdmarpc.so"),
        command.parent().unwrap_or(&command).with_file_name(SONAME),
    ];
    candidates.into_iter().find(|path| path.exists()).ok_or_else(|| {
        format!("{SONAME} is not with {}: install it again", command.display()).into()
    })
}

/// `first`, and then whatever the variable already lists.
fn prepend(program: &mut process::Command, variable: &str, first: &OsStr) {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    let list: Vec<_> = std::iter::once(first).chain(rest.as_deref()).collect();
    program.env(variable, list.join(OsStr::new(":")));
}

/// The loader ignores LD_PRELOAD, in silence, for a program that gains privileges.
fn warn_if_set_id(name: &Path) {
    let search = env::var_os("PATH").filter(|_| !name.as_os_str().as_bytes().contains(&b'/'));
    let search = search.unwrap_or_default();
    let found = env::split_paths(&search).find_map(|place| place.join(name).metadata().ok());
    if found.is_some_and(|file| file.is_file() && file.permissions().mode() & 0o6000 != 0) {
        let name = rdmarpc::tool::printable(&name.to_string_lossy());
        eprintln!("rdmarpc: {name} is set-ID, and stays on libtirpc if it changes ID: relink it");
    }
}

pub fn main(arguments: &ArgMatches) -> Outcome {
    apply_settings(arguments)?;
    let mut words = arguments.get_many::<OsString>("program").expect("it is required");
    let name = Path::new(words.next().expect("it has a value"));
    let (mut program, library) = (process::Command::new(name), library()?);
    let holds = |byte| library.as_os_str().as_bytes().contains(&byte);
    if holds(b':') {
        return Err(format!("the loader splits {} at its colon: move it", library.display()).into());
    } else if holds(b' ') {
        // LD_PRELOAD is split at spaces too, but the search path is not.
        let (directory, file) = library.parent().zip(library.file_name()).expect("it is a file");
        prepend(&mut program, "LD_LIBRARY_PATH", directory.as_os_str());
        prepend(&mut program, "LD_PRELOAD", file);
    } else {
        prepend(&mut program, "LD_PRELOAD", library.as_os_str());
    }
    // AddressSanitizer refuses to start behind a preloaded library, lest that replace `malloc`.
    prepend(&mut program, "ASAN_OPTIONS", OsStr::new("verify_asan_link_order=0"));
    warn_if_set_id(name);
    Err(NotStarted(name.into(), program.args(words).exec()).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn the_options_are_the_settings() {
        let options: BTreeSet<_> = SETTINGS.iter().map(|[option, ..]| variable(option)).collect();
        assert_eq!(options, rdmarpc::tool::setting_names().map(String::from).collect());
    }
}

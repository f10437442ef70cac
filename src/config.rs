//! The `RDMARPC_*` settings, read once from the environment.

use crate::log::{self, Level};
use once_cell::race::OnceBox;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

pub const MAX_THREADS: usize = 4096;

/// What carries a connection's calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp,
    Shm,
    Rdma,
    Rsocket,
}

impl Transport {
    pub fn name(self) -> &'static std::ffi::CStr {
        match self {
            Self::Tcp => c"tcp",
            Self::Shm => c"shm",
            Self::Rdma => c"rdma",
            Self::Rsocket => c"rsocket",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name().to_string_lossy())
    }
}

/// Whether a waiting thread polls before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Polling {
    Adaptive,
    Always,
    Never,
}

/// Which checks for a direct connection `RDMARPC_INDIRECT` waives. The stricter end's holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Waiver {
    #[default]
    Nothing,
    /// The comparison of addresses.
    Nat,
    Any,
}

/// The stricter is the greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsMode {
    #[default]
    Off,
    Allow,
    Require,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TlsSettings {
    pub mode: TlsMode,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub authorities: Option<PathBuf>,
}

/// Daemons change their directory, and the files are read again for each connection.
pub fn absolute(path: impl AsRef<Path>) -> PathBuf {
    std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().into())
}

/// Ceilings on what an RDMA device is asked to do, to try a program as if on a lesser one.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceLimits {
    /// Bytes inside a work request.
    pub inline: usize,
    /// RDMA Reads in flight.
    pub reads: usize,
    /// Work requests in a queue.
    pub queue: usize,
    /// Bytes in one RDMA Read or Write.
    pub transfer: usize,
    pub windows: bool,
    /// Whether a server treats its first links as it does one of many.
    pub lean: bool,
}

impl DeviceLimits {
    const ANY: usize = i32::MAX as usize;
    const NONE: Self = Self {
        inline: Self::ANY,
        reads: Self::ANY,
        queue: Self::ANY,
        transfer: Self::ANY,
        windows: true,
        lean: false,
    };

    fn parse(list: &str) -> Result<Self, String> {
        let mut limits = Self::NONE;
        for item in list.split(',').filter(|item| !item.trim().is_empty()) {
            let (name, value) = item.split_once('=').unwrap_or((item, ""));
            let name = name.trim().to_ascii_lowercase();
            let within =
                |range| number(value.trim(), range).map_err(|any| format!("{any} for {name}"));
            match name.as_str() {
                "inline" => limits.inline = within(0..=Self::ANY)?,
                "reads" => limits.reads = within(1..=Self::ANY)?,
                "queue" => limits.queue = within(4..=Self::ANY)?,
                "transfer" => limits.transfer = within(8192..=Self::ANY)?,
                "windows" => limits.windows = within(0..=1)? == 1,
                "lean" => limits.lean = within(0..=1)? == 1,
                _ => {
                    return Err(
                        "a list like inline=0,reads=1,queue=16,transfer=65536,windows=0,lean=1"
                            .into(),
                    );
                }
            }
        }
        Ok(limits)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// `None` is `auto`.
    pub transport: Option<Transport>,
    pub waiver: Waiver,
    pub tls: TlsSettings,
    /// Whether a trace may hold the payload of encrypted connections.
    pub traces_tls: bool,
    /// Zero runs handlers on the thread that serves.
    pub threads: usize,
    pub listen: Option<SocketAddr>,
    pub log: Level,
    pub syslog: bool,
    /// Whether calls are counted by procedure, and can be traced.
    pub stats: bool,
    pub polling: Polling,
    /// Calls on a shared handle overlap, whatever the server says.
    pub overlap: bool,
    /// The longest RPC message that is sent or received, in bytes.
    pub max_message: usize,
    /// The memory budget in bytes, in place of the default.
    pub memory: Option<usize>,
    /// The most connections that a server has at once. Zero is no limit.
    pub max_connections: usize,
    /// A server closes a connection that has been idle for so many seconds. Zero is never.
    pub idle_timeout: usize,
    /// How deep XDR pointers and arrays may nest.
    pub max_depth: usize,
    /// The type of service of RDMA connections, which RoCE maps to a traffic class.
    pub tos: Option<u8>,
    /// The only RDMA device to use.
    pub device: Option<String>,
    /// The only network interfaces to use for RDMA, if there are any.
    pub interfaces: Vec<String>,
    pub device_limits: DeviceLimits,
    /// Why the settings cannot be used. No handle or transport is created while this is set.
    pub error: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            transport: None,
            waiver: Waiver::Nothing,
            tls: TlsSettings::default(),
            traces_tls: false,
            threads: 0,
            listen: None,
            log: Level::Off,
            syslog: false,
            stats: true,
            polling: Polling::Adaptive,
            overlap: false,
            max_message: (1 << 30) + (1 << 20),
            memory: None,
            max_connections: 0,
            idle_timeout: 0,
            max_depth: 1_000_000,
            tos: None,
            device: None,
            interfaces: Vec::new(),
            device_limits: DeviceLimits::NONE,
            error: None,
        }
    }
}

/// Stores a value, or says what the value should have been.
type Setter = fn(&mut Config, &str) -> Result<(), String>;

const SETTINGS: &[(&str, Setter)] = &[
    ("RDMARPC_TRANSPORT", |config, value| {
        let choices = [
            ("auto", None),
            ("rdma", Some(Transport::Rdma)),
            ("shm", Some(Transport::Shm)),
            ("rsocket", Some(Transport::Rsocket)),
            ("tcp", Some(Transport::Tcp)),
        ];
        one_of(value, &choices).map(|choice| config.transport = choice)
    }),
    ("RDMARPC_INDIRECT", |config, value| {
        let choices = [("off", Waiver::Nothing), ("nat", Waiver::Nat), ("any", Waiver::Any)];
        one_of(value, &choices).map(|waiver| config.waiver = waiver)
    }),
    ("RDMARPC_TLS", |config, value| {
        let choices =
            [("off", TlsMode::Off), ("allow", TlsMode::Allow), ("require", TlsMode::Require)];
        one_of(value, &choices).map(|mode| config.tls.mode = mode)
    }),
    ("RDMARPC_TLS_CERT", |config, value| {
        config.tls.certificate = Some(absolute(value));
        Ok(())
    }),
    ("RDMARPC_TLS_KEY", |config, value| {
        config.tls.key = Some(absolute(value));
        Ok(())
    }),
    ("RDMARPC_TLS_CA", |config, value| {
        config.tls.authorities = Some(absolute(value));
        Ok(())
    }),
    ("RDMARPC_TLS_TRACE", |config, value| {
        one_of(value, &[("off", false), ("on", true)]).map(|on| config.traces_tls = on)
    }),
    ("RDMARPC_THREADS", |config, value| {
        number(value, 0..=MAX_THREADS).map(|threads| config.threads = threads)
    }),
    ("RDMARPC_LISTEN", |config, value| {
        listen_address(value).map(|address| config.listen = Some(address))
    }),
    ("RDMARPC_LOG", |config, value| {
        let choices = [("off", Level::Off), ("error", Level::Error), ("info", Level::Info)];
        one_of(value, &choices).map(|level| config.log = level)
    }),
    ("RDMARPC_LOG_TO", |config, value| {
        one_of(value, &[("stderr", false), ("syslog", true)]).map(|syslog| config.syslog = syslog)
    }),
    ("RDMARPC_STATS", |config, value| {
        one_of(value, &[("on", true), ("off", false)]).map(|on| config.stats = on)
    }),
    ("RDMARPC_POLL", |config, value| {
        let choices = [
            ("adaptive", Polling::Adaptive),
            ("always", Polling::Always),
            ("never", Polling::Never),
        ];
        one_of(value, &choices).map(|polling| config.polling = polling)
    }),
    ("RDMARPC_OVERLAP", |config, value| {
        one_of(value, &[("auto", false), ("always", true)]).map(|always| config.overlap = always)
    }),
    ("RDMARPC_MAX_MESSAGE", |config, value| {
        size(value, 1 << 16..=i32::MAX as usize).map(|bytes| config.max_message = bytes)
    }),
    ("RDMARPC_MEMORY", |config, value| {
        size(value, 1 << 20..=1 << 40).map(|bytes| config.memory = Some(bytes))
    }),
    ("RDMARPC_MAX_CONNECTIONS", |config, value| {
        number(value, 0..=i32::MAX as usize).map(|count| config.max_connections = count)
    }),
    ("RDMARPC_IDLE_TIMEOUT", |config, value| {
        let seconds =
            number(value, 0..=i32::MAX as usize).map_err(|any| format!("seconds, as {any}"));
        seconds.map(|seconds| config.idle_timeout = seconds)
    }),
    ("RDMARPC_MAX_DEPTH", |config, value| {
        number(value, 16..=i32::MAX as usize).map(|depth| config.max_depth = depth)
    }),
    ("RDMARPC_TOS", |config, value| number(value, 0..=255).map(|tos| config.tos = Some(tos as u8))),
    ("RDMARPC_DEVICE_LIMITS", |config, value| {
        DeviceLimits::parse(value).map(|limits| config.device_limits = limits)
    }),
    ("RDMARPC_DEVICE", |config, value| {
        config.device = Some(value.to_owned());
        Ok(())
    }),
    ("RDMARPC_INTERFACES", |config, value| {
        let names = value.split(|letter: char| letter == ',' || letter.is_whitespace());
        config.interfaces = names.filter(|name| !name.is_empty()).map(String::from).collect();
        match config.interfaces.is_empty() {
            true => Err("names of network interfaces, such as ib0,ib1".into()),
            false => Ok(()),
        }
    }),
];

pub fn setting_names() -> impl Iterator<Item = &'static str> {
    SETTINGS.iter().map(|&(name, _)| name)
}

/// What to say of a variable that looks like a setting and is none.
fn misspelling(name: &str) -> Option<String> {
    let upper = name.to_ascii_uppercase();
    if !upper.starts_with("RDMARPC_")
        || upper.starts_with("RDMARPC_TLS")
        || setting_names().any(|known| known == name)
    {
        return None;
    }
    let likeness = |known: &&str| (strsim::jaro(&upper[8..], &known[8..]) * 1e6) as u32;
    let nearest = setting_names().max_by_key(likeness)?;
    Some(format!("{name} is not a setting, and is ignored: did you mean {nearest}?"))
}

/// A variable that asks for TLS, and would be ignored. That must never leave calls in the clear.
fn ignored_tls_setting() -> Option<String> {
    let is_for_tls = |name: &String| name.to_ascii_uppercase().starts_with("RDMARPC_TLS");
    crate::sys::environment_names_even_if_privileged().filter(is_for_tls).find_map(|name| {
        if !setting_names().any(|known| known == name) {
            return Some(format!("{name} is not a setting, so no connection is made: see rdmarpc(7)"));
        }
        let value = std::env::var_os(&name).filter(|_| name == "RDMARPC_TLS" && crate::sys::is_privileged())?;
        let asks = !["", "off"].contains(&value.to_string_lossy().trim().to_ascii_lowercase().as_str());
        asks.then(|| format!("{name} is not read by a program that has gained privileges, so no connection is made"))
    })
}

fn one_of<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("one of {}", names.join(", "))
    })
}

fn number(value: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let number = value.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
}

/// Bytes, or with a unit as in `64M`, `64 MB` and `64MiB`, which are all the same.
fn size(value: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let (digits, unit) = value.split_at(value.find(char::is_alphabetic).unwrap_or(value.len()));
    let shift = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let count = digits.trim().parse::<usize>().ok();
    let bytes = count.zip(shift).and_then(|(count, shift)| count.checked_mul(1 << shift));
    bytes.filter(|bytes| range.contains(bytes)).ok_or_else(|| {
        format!("a whole number from {} to {}, or one with K, M or G", range.start(), range.end())
    })
}

fn listen_address(value: &str) -> Result<SocketAddr, String> {
    let any = |port| SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), port);
    let address = value.parse().map(any).or_else(|_| value.parse()).ok();
    address
        .filter(|address| address.port() != 0)
        .ok_or_else(|| "a port or address:port, such as 20049 or [2001:db8::1]:20049".into())
}

impl Config {
    /// Reads each setting through `lookup`. Blank values count as unset.
    pub fn parse(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let mut config = Self::default();
        for (name, set) in SETTINGS {
            let value = lookup(name).unwrap_or_default();
            let value = value.trim();
            if !value.is_empty()
                && let Err(wanted) = set(&mut config, value)
            {
                config.error = Some(format!("{name}={value:?} is not valid: use {wanted}"));
            }
        }
        config
    }
}

/// The process's settings. A bad one is always logged, because many programs do not
/// print why a transport could not be created.
#[inline(always)]
pub fn config() -> &'static Config {
    CONFIG.get().unwrap_or_else(read_environment)
}

static CONFIG: OnceBox<Config> = OnceBox::new();

#[cold]
fn read_environment() -> &'static Config {
    CONFIG.get_or_init(|| {
        let mut config = Config::parse(crate::sys::environment);
        config.error = config.error.or_else(ignored_tls_setting);
        log::configure(config.log, config.syslog);
        if let Some(error) = &config.error {
            log::line(format_args!("{error}"));
        }
        for warning in crate::sys::environment_names().filter_map(|name| misspelling(&name)) {
            log::line(format_args!("{warning}"));
        }
        Box::new(config)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Config {
        Config::parse(|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        for value in ["shm", "SHM", " Shm\r\n"] {
            assert_eq!(with("RDMARPC_TRANSPORT", value).transport, Some(Transport::Shm));
        }
        assert_eq!(with("RDMARPC_INDIRECT", " NAT\r").waiver, Waiver::Nat);
        assert_eq!(with("RDMARPC_THREADS", " 16\r").threads, 16);
        assert_eq!(with("RDMARPC_TRANSPORT", "  "), Config::default());
    }

    #[test]
    fn an_unknown_name_is_pointed_to_the_nearest() {
        for (name, nearest) in [
            ("RDMARPC_TRANSPORTS", "RDMARPC_TRANSPORT?"),
            ("RDMARPC_LOGS", "RDMARPC_LOG?"),
            ("RDMARPC_DEV", "RDMARPC_DEVICE?"),
            ("rdmarpc_threads", "RDMARPC_THREADS?"),
        ] {
            assert!(misspelling(name).unwrap().ends_with(nearest), "{name}");
        }
        assert_eq!(["RDMARPC_LOG", "LIBRDMARPC"].map(misspelling), [None, None]);
    }

    #[test]
    fn listen_takes_a_port_or_an_address() {
        for (value, address) in
            [("20049", "[::]:20049"), ("192.0.2.1:7", "192.0.2.1:7"), ("[::1]:7", "[::1]:7")]
        {
            assert_eq!(with("RDMARPC_LISTEN", value).listen, address.parse().ok());
        }
    }

    #[test]
    fn a_bad_value_names_the_setting_and_the_fix() {
        for (name, value, fix) in [
            ("RDMARPC_TRANSPORT", "rmda", "auto, rdma, shm"),
            ("RDMARPC_INDIRECT", "yes", "off, nat, any"),
            ("RDMARPC_THREADS", "-1", "from 0 to 4096"),
            ("RDMARPC_LISTEN", "70000", "address:port"),
            ("RDMARPC_DEVICE_LIMITS", "inline=0, queue=1", "for queue"),
        ] {
            let error = with(name, value).error.unwrap();
            assert!([name, value, fix].iter().all(|part| error.contains(part)), "{error}");
        }
    }
}

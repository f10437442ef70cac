//! The list of transports, netconfig(5).

use crate::log;
use libc::c_ulong;
use std::ffi::{CStr, CString};
use std::{fmt, fs, io};

const PATH: &str = "/etc/netconfig";

// `nc_semantics`
pub const CONNECTIONLESS: c_ulong = 1;
pub const CONNECTED: c_ulong = 2;
pub const CONNECTED_ORDERLY: c_ulong = 3;
pub const RAW: c_ulong = 4;

// `nc_flag`
const VISIBLE: c_ulong = 1;
const BROADCAST: c_ulong = 2;

/// One line of the file.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub netid: CString,
    pub semantics: c_ulong,
    pub flags: c_ulong,
    pub family: CString,
    pub protocol: CString,
    pub device: CString,
    pub libraries: Vec<CString>,
}

impl Entry {
    pub fn is_visible(&self) -> bool {
        self.flags & VISIBLE != 0
    }

    fn parse(fields: &[&[u8]]) -> Result<Self, String> {
        let &[netid, semantics, flags, family, protocol, device, libraries, ..] = fields else {
            let names = "netid semantics flags family protocol device libraries";
            return Err(format!("expected 7 fields ({names}), found {}", fields.len()));
        };
        let text = |field: &[u8]| CString::new(field).map_err(|_| "it holds a NUL byte".to_owned());
        let libraries = libraries.split(|&byte| byte == b',').filter(|name| *name != b"-");
        Ok(Self {
            netid: text(usual_spelling(netid))?,
            semantics: parse_semantics(semantics)?,
            flags: parse_flags(flags)?,
            family: text(&family.to_ascii_lowercase())?,
            protocol: text(&protocol.to_ascii_lowercase())?,
            device: text(device)?,
            libraries: libraries.map(text).collect::<Result<_, _>>()?,
        })
    }
}

/// Other netids are the administrator's own names.
fn usual_spelling(netid: &[u8]) -> &[u8] {
    let usual = ["udp", "tcp", "udp6", "tcp6", "rawip", "local", "unix"].map(str::as_bytes);
    usual.into_iter().find(|usual| usual.eq_ignore_ascii_case(netid)).unwrap_or(netid)
}

fn parse_semantics(field: &[u8]) -> Result<c_ulong, String> {
    match &field.to_ascii_lowercase()[..] {
        b"tpi_clts" => Ok(CONNECTIONLESS),
        b"tpi_cots" => Ok(CONNECTED),
        b"tpi_cots_ord" => Ok(CONNECTED_ORDERLY),
        b"tpi_raw" => Ok(RAW),
        _ => Err(format!(
            "semantics {} is not tpi_clts, tpi_cots, tpi_cots_ord or tpi_raw",
            quoted(field)
        )),
    }
}

fn parse_flags(field: &[u8]) -> Result<c_ulong, String> {
    field.iter().try_fold(0, |flags, letter| match letter.to_ascii_lowercase() {
        b'-' => Ok(flags),
        b'v' => Ok(flags | VISIBLE),
        b'b' => Ok(flags | BROADCAST),
        _ => Err(format!("flags {} are not -, v or b", quoted(field))),
    })
}

fn quoted(field: &[u8]) -> String {
    format!("\"{}\"", field[..field.len().min(40)].escape_ascii())
}

/// Why there is no entry. The messages begin as libtirpc's do.
#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    Unreadable(io::ErrorKind),
    BadLine { number: usize, problem: String },
    Empty,
    NoSuchNetid,
    NoHandle,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unreadable(kind) => write!(f, "Netconfig database not found: {PATH}: {kind}"),
            Self::BadLine { number, problem } => {
                write!(f, "Netconfig database has invalid format: {PATH} line {number}: {problem}")
            }
            Self::Empty => {
                write!(f, "Netid not found in netconfig database: {PATH} has no entries")
            }
            Self::NoSuchNetid => f.write_str("Netid not found in netconfig database"),
            Self::NoHandle => f.write_str("Not initialized"),
        }
    }
}

/// The good lines stay usable beside a bad one, which is blamed when something is not found.
#[derive(Debug, Default, PartialEq)]
pub struct Database {
    pub entries: Vec<Entry>,
    /// The first bad line, or that there is no line.
    pub fault: Option<Error>,
}

impl Database {
    /// Reads the file afresh, so that a running program sees edits.
    pub fn load() -> Result<Self, Error> {
        let text = fs::read(PATH).map_err(|error| Error::Unreadable(error.kind()))?;
        let database = Self::parse(&text);
        if let Some(error) = &database.fault {
            log::error!("{error}");
        }
        Ok(database)
    }

    pub fn parse(text: &[u8]) -> Self {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let mut database = Self::default();
        let lines = text
            .split(|&byte| byte == b'\n')
            .flat_map(|line| line.trim_ascii_end().split(|&byte| byte == b'\r'));
        for (number, line) in (1..).zip(lines) {
            let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
            let fields: Vec<_> = words.take_while(|word| !word.starts_with(b"#")).collect();
            if fields.is_empty() {
                continue;
            }
            match Entry::parse(&fields) {
                Ok(entry) => database.entries.push(entry),
                Err(problem) => {
                    database.fault.get_or_insert(Error::BadLine { number, problem });
                }
            }
        }
        if database.entries.is_empty() {
            database.fault.get_or_insert(Error::Empty);
        }
        database
    }

    /// The first entry that is `wanted`.
    pub fn find(&self, wanted: impl Fn(&Entry) -> bool) -> Result<&Entry, Error> {
        let found = self.entries.iter().find(|entry| wanted(entry));
        found.ok_or_else(|| self.fault.clone().unwrap_or(Error::NoSuchNetid))
    }
}

pub fn by_netid(netid: &CStr) -> Result<Entry, Error> {
    Database::load()?.find(|entry| *entry.netid == *netid).cloned()
}

/// The IPv4 entry for `tcp` or `udp`, which the interfaces older than TI-RPC use.
pub fn by_ipv4_protocol(protocol: &CStr) -> Result<Entry, Error> {
    Database::load()?
        .find(|entry| *entry.family == *c"inet" && *entry.protocol == *protocol)
        .cloned()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "udp tpi_clts v inet udp - -\ntcp tpi_cots_ord v inet tcp - -\n";

    #[test]
    fn every_field_is_read() {
        let database = Database::parse(b"x tpi_cots vb inet6 sctp /dev/x a.so,b.so");
        let expected = Entry {
            netid: c"x".into(),
            semantics: CONNECTED,
            flags: VISIBLE | BROADCAST,
            family: c"inet6".into(),
            protocol: c"sctp".into(),
            device: c"/dev/x".into(),
            libraries: vec![c"a.so".into(), c"b.so".into()],
        };
        assert_eq!(database.entries, [expected]);
    }

    #[test]
    fn layout_does_not_matter() {
        let plain = Database::parse(PLAIN.as_bytes());
        assert_eq!(plain.entries.len(), 2);
        for edited in [
            PLAIN.replace(' ', "\t \t"),
            PLAIN.replace('\n', "\r\n"),
            PLAIN.replace('\n', " # why\n\n  \n  # and\n  "),
            PLAIN.to_uppercase(),
            PLAIN.trim_end().to_owned(),
            format!("\u{feff}{PLAIN}"),
        ] {
            assert_eq!(Database::parse(edited.as_bytes()), plain, "{edited:?}");
        }
    }

    #[test]
    fn a_bad_line_is_named_and_the_rest_is_kept() {
        for (line, problem) in [
            ("tcp6 tpi_cots_ord v inet6", "found 4"),
            ("tcp6 tpi_\x1bcots v inet6 tcp - -", r#""tpi_\x1bcots""#),
            ("tcp6 tpi_cots_ord yes inet6 tcp - -", "\"yes\""),
            ("tcp\x006 tpi_cots_ord v inet6 tcp - -", "NUL"),
        ] {
            let database = Database::parse(format!("# one\n\n{line}\n{PLAIN}junk").as_bytes());
            assert_eq!(database.entries.len(), 2);
            let message = database.find(|_| false).unwrap_err().to_string();
            assert!(message.contains("line 3: ") && message.contains(problem), "{message}");
        }
    }
}

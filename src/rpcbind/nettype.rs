//! Classes of transport, as rpc(3) names them, and `NETPATH`.

use super::Failure;
use super::netconfig::{self, CONNECTED, CONNECTED_ORDERLY, CONNECTIONLESS, Database, Entry};
use crate::abi::RPC_UNKNOWNPROTO;
use crate::abi::error::RpcError;

/// The entries that `NETPATH` names, in its order; the visible ones if it is unset.
pub fn netpath(database: &Database) -> Vec<Entry> {
    along(database, std::env::var_os("NETPATH").as_ref().map(|path| path.as_encoded_bytes()))
}

fn along(database: &Database, netpath: Option<&[u8]>) -> Vec<Entry> {
    let Some(mut rest) = netpath.map(<[u8]>::to_vec) else { return visible(database) };
    let mut entries = Vec::new();
    loop {
        let (netid, next) = split_escaped(&rest, b':');
        entries
            .extend(database.find(|entry| entry.netid.to_bytes() == netid.trim_ascii()).cloned());
        let Some(next) = next else { return entries };
        rest.drain(..next);
    }
}

fn visible(database: &Database) -> Vec<Entry> {
    database.entries.iter().filter(|entry| entry.is_visible()).cloned().collect()
}

/// The text before the first `separator`, and where the rest starts. A backslash makes the next
/// byte ordinary.
pub fn split_escaped(text: &[u8], separator: u8) -> (Vec<u8>, Option<usize>) {
    let mut first = Vec::new();
    let mut bytes = text.iter().enumerate();
    while let Some((at, &byte)) = bytes.next() {
        match byte {
            _ if byte == separator => return (first, Some(at + 1)),
            b'\\' => first.extend(bytes.next().map(|(_, escaped)| escaped)),
            _ => first.push(byte),
        }
    }
    (first, None)
}

/// The entries of a class in the order to try them, or `None` if there is no such class.
pub fn select(database: &Database, nettype: &[u8]) -> Option<Vec<Entry>> {
    let circuit = |entry: &Entry| matches!(entry.semantics, CONNECTED | CONNECTED_ORDERLY);
    let datagram = |entry: &Entry| entry.semantics == CONNECTIONLESS;
    let internet = |entry: &Entry, protocol: &[u8]| {
        matches!(entry.family.to_bytes(), b"inet" | b"inet6")
            && entry.protocol.to_bytes() == protocol
    };
    let either = |entry: &Entry| circuit(entry) || datagram(entry);
    let tcp = |entry: &Entry| circuit(entry) && internet(entry, b"tcp");
    let udp = |entry: &Entry| datagram(entry) && internet(entry, b"udp");
    let nettype = nettype.to_ascii_lowercase();
    let (mut entries, wanted): (_, &dyn Fn(&Entry) -> bool) = match &nettype[..] {
        b"" | b"netpath" => (netpath(database), &either),
        b"circuit_n" => (netpath(database), &circuit),
        b"datagram_n" => (netpath(database), &datagram),
        b"visible" => (visible(database), &either),
        b"circuit_v" => (visible(database), &circuit),
        b"datagram_v" => (visible(database), &datagram),
        b"tcp" => (database.entries.clone(), &tcp),
        b"udp" => (database.entries.clone(), &udp),
        _ => return None,
    };
    entries.retain(wanted);
    Some(entries)
}

/// The system's entries of a class, beside the fault that may explain a missing one. If there
/// are none, that is the error.
pub fn load(nettype: &[u8]) -> Result<Database, Failure> {
    let database = Database::load()?;
    let entries = select(&database, nettype).ok_or(RPC_UNKNOWNPROTO)?;
    match database.fault {
        Some(fault) if entries.is_empty() => Err(fault.into()),
        fault => Ok(Database { entries, fault }),
    }
}

impl From<netconfig::Error> for Failure {
    fn from(error: netconfig::Error) -> Self {
        RpcError::new(RPC_UNKNOWNPROTO).because(error).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn database() -> Database {
        Database::parse(
            b"udp tpi_clts v inet udp - -\ntcp tpi_cots_ord v inet tcp - -\n\
              tcp6 tpi_cots_ord - inet6 tcp - -\na:b tpi_cots v loopback - - -",
        )
    }

    fn netids(entries: Vec<Entry>) -> String {
        entries.iter().map(|entry| entry.netid.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn classes_filter_in_the_order_of_the_file() {
        for (class, expected) in [("TCP", "tcp tcp6"), ("circuit_v", "tcp a:b"), ("udp", "udp")] {
            assert_eq!(netids(select(&database(), class.as_bytes()).unwrap()), expected);
        }
        assert_eq!(select(&database(), b"tcp6"), None);
    }

    #[test]
    fn netpath_orders_and_skips() {
        assert_eq!(netids(along(&database(), None)), "udp tcp a:b");
        assert_eq!(netids(along(&database(), Some(br"tcp6 ::none:a\:b: udp"))), "tcp6 a:b udp");
        assert_eq!(netids(along(&database(), Some(b""))), "");
    }
}

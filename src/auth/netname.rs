//! Network names, such as `unix.1000@domain` (RFC 2695, section 2.1), and the files that map them
//! to users, hosts and public keys.

use crate::sys::identity;
use libc::{gid_t, uid_t};

pub const MAX_NETNAME: usize = 255;
const NETID: &str = "/etc/netid";
const PUBLIC_KEYS: &str = "/etc/publickey";

/// The netname of a host, or of a user's number. No domain means this host's.
pub fn compose(name: &[u8], domain: Option<&[u8]>) -> Option<Vec<u8>> {
    let domain = domain.map(Vec::from).or_else(own_domain)?;
    Some([b"unix.", name, b"@", &domain].concat()).filter(|netname| netname.len() <= MAX_NETNAME)
}

fn own_domain() -> Option<Vec<u8>> {
    identity::domain_name().ok().filter(|domain| !domain.is_empty())
}

fn split(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}

/// The host or user in a netname, and whether it is of this host's domain.
fn parse(netname: &[u8]) -> Option<(&[u8], bool)> {
    let (name, domain) = split(split(netname, b'.')?.1, b'@')?;
    Some((name, own_domain().is_some_and(|own| own == domain)))
}

/// The value of `key` in a table of lines `KEY VALUE`. Lines with `+` would defer to NIS.
fn find<'a>(table: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    table.split(|&byte| byte == b'\n').find_map(|line| {
        let mut fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
        fields.next().filter(|&first| first == key && !matches!(first[0], b'#' | b'+'))?;
        fields.next()
    })
}

fn look_up(path: &str, key: &[u8]) -> Option<Vec<u8>> {
    find(&std::fs::read(path).ok()?, key).map(Vec::from)
}

fn number(text: &[u8]) -> Option<u32> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// The host that a netname names, and whether that is to be believed.
pub fn host(netname: &[u8]) -> Option<(Vec<u8>, bool)> {
    if let Some(host) = look_up(NETID, netname).as_ref().and_then(|id| id.strip_prefix(b"0:")) {
        return Some((host.into(), true));
    }
    parse(netname).map(|(host, local)| (host.into(), local))
}

#[derive(Debug, PartialEq)]
pub struct User {
    pub uid: uid_t,
    pub gid: gid_t,
    pub groups: Vec<gid_t>,
}

/// From `UID:GID,GID...`, or `0:HOST` for a host's superuser.
fn listed_user(id: &[u8]) -> Option<User> {
    let (uid, groups) = split(id, b':')?;
    let uid = number(uid)?;
    let mut groups = groups.split(|&byte| byte == b',').map(number);
    let gid = groups.next()?.or((uid == 0).then_some(0))?;
    Some(User { uid, gid, groups: groups.collect::<Option<_>>()? })
}

/// The user that a netname names, with as many groups as a credential holds.
pub fn user(netname: &[u8]) -> Option<User> {
    let mut user = match look_up(NETID, netname) {
        Some(id) => listed_user(&id)?,
        None => {
            let uid = number(parse(netname).filter(|&(_, local)| local)?.0)?;
            let (gid, mut groups) = identity::groups_of(uid)?;
            groups.retain(|&group| group != gid);
            User { uid, gid, groups }
        }
    };
    user.groups.truncate(super::sys::MAX_GROUPS);
    Some(user)
}

/// `PUBLIC:SECRET`, where the secret key is encrypted.
pub fn key_pair(netname: &[u8]) -> Option<Vec<u8>> {
    look_up(PUBLIC_KEYS, netname)
}

pub fn public_key(netname: &[u8]) -> Option<Vec<u8>> {
    split(&key_pair(netname)?, b':').map(|(public, _)| public.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_are_read_as_people_type_them() {
        let table = b"# a 1\r\n\r\n+\r\nlonely\r\n  a \t 2:3\r\nb 4 # note";
        let found = [&b"a"[..], b"b", b"lonely", b"#", b""].map(|key| find(table, key));
        assert_eq!(found, [Some(&b"2:3"[..]), Some(b"4"), None, None, None]);
    }

    #[test]
    fn a_mistyped_entry_never_means_the_superuser() {
        for id in ["root:5", "5:wheel", "5:6,wheel", "5", ":"] {
            assert_eq!(listed_user(id.as_bytes()), None, "{id}");
        }
    }
}

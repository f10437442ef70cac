//! The binding of NFS (RFC 8267): the data of READ and the path of READLINK are eligible.

use super::{Cursor, Items};
use crate::wire::rpc::Procedure;

pub const PROGRAM: u32 = 100_003;
const OK: u32 = 0;

// Procedures.
const COMPOUND: u32 = 1;
const READLINK: u32 = 5;
const READ: u32 = 6;

// Lengths in words.
const FATTR2: u32 = 17;
const FATTR3: u32 = 21;
const STATEID: u32 = 4;
const CHANGE_INFO: u32 = 5;

pub fn find(procedure: Procedure, results: &mut Cursor, items: &mut Items) -> Option<()> {
    let status = results.word()?;
    let before = match (procedure.version, procedure.number) {
        (4, COMPOUND) => return compound(results, items),
        _ if status != OK => return None,
        (2, READLINK) => 0,
        (2, READ) => FATTR2,
        (3, READLINK) => results.word()?.min(1) * FATTR3,
        // The count and the end-of-file flag follow the attributes.
        (3, READ) => results.word()?.min(1) * FATTR3 + 2,
        _ => return None,
    };
    results.skip(before)?;
    items.push(results.opaque()?);
    Some(())
}

/// The operations of NFS version 4 (RFC 7530, RFC 8881) whose results can be stepped over.
mod op {
    pub const ACCESS: u32 = 3;
    pub const CLOSE: u32 = 4;
    pub const COMMIT: u32 = 5;
    pub const CREATE: u32 = 6;
    pub const DELEGPURGE: u32 = 7;
    pub const DELEGRETURN: u32 = 8;
    pub const GETATTR: u32 = 9;
    pub const GETFH: u32 = 10;
    pub const LINK: u32 = 11;
    pub const LOCK: u32 = 12;
    pub const LOCKT: u32 = 13;
    pub const LOCKU: u32 = 14;
    pub const LOOKUP: u32 = 15;
    pub const LOOKUPP: u32 = 16;
    pub const NVERIFY: u32 = 17;
    pub const OPEN: u32 = 18;
    pub const OPENATTR: u32 = 19;
    pub const OPEN_CONFIRM: u32 = 20;
    pub const OPEN_DOWNGRADE: u32 = 21;
    pub const PUTFH: u32 = 22;
    pub const PUTPUBFH: u32 = 23;
    pub const PUTROOTFH: u32 = 24;
    pub const READ: u32 = 25;
    pub const READDIR: u32 = 26;
    pub const READLINK: u32 = 27;
    pub const REMOVE: u32 = 28;
    pub const RENAME: u32 = 29;
    pub const RENEW: u32 = 30;
    pub const RESTOREFH: u32 = 31;
    pub const SAVEFH: u32 = 32;
    pub const SETATTR: u32 = 34;
    pub const VERIFY: u32 = 37;
    pub const WRITE: u32 = 38;
    pub const SEQUENCE: u32 = 53;
}

/// Each READ or READLINK takes the next Write chunk (section 6.4.1). A failed operation is the last.
fn compound(results: &mut Cursor, items: &mut Items) -> Option<()> {
    use op::*;
    let _tag = results.opaque()?;
    for _ in 0..results.word()? {
        let operation = results.word()?;
        results.expect(OK)?;
        match operation {
            READ => results.skip(1).and_then(|()| results.opaque()).map(|data| items.push(data)),
            READLINK => results.opaque().map(|path| items.push(path)),
            DELEGPURGE | DELEGRETURN | LOCKT | LOOKUP | LOOKUPP | NVERIFY | OPENATTR | PUTFH
            | PUTPUBFH | PUTROOTFH | RENEW | RESTOREFH | SAVEFH | VERIFY => Some(()),
            ACCESS | COMMIT => results.skip(2),
            CLOSE | LOCK | LOCKU | OPEN_CONFIRM | OPEN_DOWNGRADE => results.skip(STATEID),
            LINK | REMOVE => results.skip(CHANGE_INFO),
            RENAME => results.skip(2 * CHANGE_INFO),
            WRITE => results.skip(4),
            SEQUENCE => results.skip(9),
            CREATE => results.skip(CHANGE_INFO).and_then(|()| bitmap(results)),
            SETATTR => bitmap(results),
            GETATTR => attributes(results),
            GETFH => results.opaque().map(drop),
            OPEN => open(results),
            READDIR => directory(results),
            _ => None,
        }?;
    }
    Some(())
}

fn bitmap(results: &mut Cursor) -> Option<()> {
    let words = results.word()?;
    results.skip(words)
}

fn attributes(results: &mut Cursor) -> Option<()> {
    bitmap(results)?;
    results.opaque().map(drop)
}

fn directory(results: &mut Cursor) -> Option<()> {
    results.skip(2)?;
    while results.word()? != 0 {
        let _cookie_and_name = (results.skip(2)?, results.opaque()?);
        attributes(results)?;
    }
    results.skip(1)
}

fn open(results: &mut Cursor) -> Option<()> {
    results.skip(STATEID + CHANGE_INFO + 1)?;
    bitmap(results)?;
    let space_limit = match results.word()? {
        0 => return Some(()),
        1 => 0,
        2 => 3,
        // No delegation, and why: two of the reasons have a flag.
        3 => {
            let flagged = matches!(results.word()?, 1 | 2);
            return results.skip(flagged.into());
        }
        _ => return None,
    };
    // A delegation has a recall flag, and ends in an access-control entry.
    results.skip(STATEID + 1 + space_limit + 3)?;
    results.opaque().map(drop)
}

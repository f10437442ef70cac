//! The parts of the RPC header (RFC 5531) that transports look at.

use super::{Malformed, Reader, Writer};

/// Matches a reply to its call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Xid(pub u32);

pub const RPC_VERSION: u32 = 2;
pub const CALL: u32 = 0;
pub const REPLY: u32 = 1;
/// Values of `accept_stat`.
pub const SUCCESS: u32 = 0;
pub const PROG_MISMATCH: u32 = 2;
/// The bit of a fragment's header that ends the record. The rest is the fragment's length.
pub const LAST_FRAGMENT: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Procedure {
    pub program: u32,
    pub version: u32,
    pub number: u32,
}

/// A call's header as far as its credential.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallHeader {
    pub xid: Xid,
    pub procedure: Procedure,
}

impl CallHeader {
    pub const LEN: usize = 24;

    #[inline]
    pub fn words(&self) -> [u32; 6] {
        let Procedure { program, version, number } = self.procedure;
        [self.xid.0, CALL, RPC_VERSION, program, version, number]
    }

    #[inline]
    pub fn read(from: &mut Reader) -> Result<Self, Malformed> {
        let xid = Xid(from.u32()?);
        if [from.u32()?, from.u32()?] != [CALL, RPC_VERSION] {
            return Err(Malformed("it is not a call of RPC version 2"));
        }
        let procedure =
            Procedure { program: from.u32()?, version: from.u32()?, number: from.u32()? };
        Ok(Self { xid, procedure })
    }
}

/// Starts an accepted reply with no verifier. `status` is an `accept_stat`.
pub fn accepted(xid: Xid, status: u32) -> Writer {
    let mut reply = Writer::default();
    reply.words([xid.0, REPLY, 0, 0, 0, status]);
    reply
}

/// Reads a reply's header. `None` unless the call was accepted.
pub fn accept_status(from: &mut Reader) -> Result<Option<u32>, Malformed> {
    let [_xid, direction, denied] = [from.u32()?, from.u32()?, from.u32()?];
    if direction != REPLY || denied != 0 {
        return Ok(None);
    }
    let _verifier = (from.u32()?, from.opaque()?);
    from.u32().map(Some)
}

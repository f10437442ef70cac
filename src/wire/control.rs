//! The control program, by which two rdmarpc peers manage a fast link over their TCP connection.
//! Any other server answers it with `PROG_UNAVAIL`. docs/protocol.md is the specification.

use super::rpc::{self, CallHeader, Procedure, Xid};
use super::upgrade::Question;
use super::{Reader, Writer};

/// From the range that RFC 5531 leaves to local definition.
pub const PROGRAM: u32 = 0x3f52_444d;
/// Any change to what peers send each other, on the stream or on a link, takes a new one.
pub const VERSION: u32 = 2;
const UPGRADE: u32 = 1;
const RESEND: u32 = 2;
const KEEPALIVE: u32 = 3;
const OVERLAP: u32 = 4;
const FENCE: u32 = 5;
const CREDITS: u32 = 6;
const CALLBACKS: u32 = 7;
const RESEND_UNREAD: u32 = 8;
const DUPLICATE: u32 = 9;

/// A client has at most one of each in flight.
pub const UPGRADE_XID: Xid = Xid(PROGRAM + UPGRADE);
pub const OVERLAP_XID: Xid = Xid(PROGRAM + OVERLAP);
pub const FENCE_XID: Xid = Xid(PROGRAM + FENCE);
pub const CREDITS_XID: Xid = Xid(PROGRAM + CREDITS);

/// The one-time secret that binds a fast link to a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub [u8; 16]);

/// Names one of the links that a connection has had.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkId(pub u32);

/// Counts the calls of one link, from zero, in the order sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct CallNumber(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub enum ControlCall {
    /// Asks for a link, or for a second stream over an rsocket.
    Upgrade(Box<Question>),
    /// The rest of the record is a call that was sent on a link which has since failed. With no
    /// call, it ends the link, and says that no call of a lower number follows.
    Resend {
        link: LinkId,
        number: CallNumber,
        /// The link is known to have ended before its other end had read the call.
        is_unread: bool,
    },
    /// The rest of the record is a callback that is also on a link which lives. It runs once, by whichever way
    /// it comes first.
    Duplicate { link: LinkId, number: CallNumber },
    /// Shows whatever watches the stream that the connection is in use. It has no reply.
    KeepAlive,
    /// From now on, a call does not mean that the client is done with earlier ones. It has no reply.
    Overlap,
    /// Its reply shows that the peer has the calls before it.
    Fence,
    /// Asks for so many credits on the link, whose calls may all be long ones. A notice answers it.
    Credits(u32),
    /// The client has posted receives for calls from the server on this link. It has no reply.
    Callbacks(LinkId),
    /// Any request of this other version.
    OtherVersion(u32),
}

impl ControlCall {
    /// What a `Resend` puts in front of its call.
    pub const RESEND_LEN: usize = 52;
    /// No other request is longer.
    pub const MAX_LEN: usize = 40 + Question::MAX_LEN;

    pub fn write(&self, xid: Xid) -> Writer {
        let (version, number) = match *self {
            Self::Upgrade(_) => (VERSION, UPGRADE),
            Self::Resend { is_unread: false, .. } => (VERSION, RESEND),
            Self::Resend { is_unread: true, .. } => (VERSION, RESEND_UNREAD),
            Self::Duplicate { .. } => (VERSION, DUPLICATE),
            Self::KeepAlive => (VERSION, KEEPALIVE),
            Self::Overlap => (VERSION, OVERLAP),
            Self::Fence => (VERSION, FENCE),
            Self::Credits(_) => (VERSION, CREDITS),
            Self::Callbacks(_) => (VERSION, CALLBACKS),
            Self::OtherVersion(version) => (version, 0),
        };
        let procedure = Procedure { program: PROGRAM, version, number };
        let mut call = Writer::default();
        call.words(CallHeader { xid, procedure }.words()).words([0; 4]);
        match self {
            Self::Upgrade(question) => question.write(&mut call),
            Self::Resend { link, number, .. } | Self::Duplicate { link, number } => {
                _ = call.words([link.0]).u64(number.0)
            }
            Self::Credits(word) | Self::Callbacks(LinkId(word)) => _ = call.words([*word]),
            Self::KeepAlive | Self::Overlap | Self::Fence | Self::OtherVersion(_) => {}
        }
        call
    }

    /// The request that `record` starts with, its xid and its length. `None` is any other call.
    pub fn read(record: &[u8]) -> Option<(Xid, Self, usize)> {
        let from = &mut Reader::new(record);
        let CallHeader { xid, procedure } = CallHeader::read(from).ok()?;
        let Procedure { program: PROGRAM, version, number } = procedure else { return None };
        let _no_credential_or_verifier = from.array().ok().filter(|words| *words == [0; 16])?;
        let request = match number {
            _ if version != VERSION => Self::OtherVersion(version),
            UPGRADE => Self::Upgrade(Question::read(from).ok()?.into()),
            RESEND | RESEND_UNREAD => Self::Resend {
                is_unread: number == RESEND_UNREAD,
                link: LinkId(from.u32().ok()?),
                number: CallNumber(from.u64().ok()?),
            },
            DUPLICATE => Self::Duplicate {
                link: LinkId(from.u32().ok()?),
                number: CallNumber(from.u64().ok()?),
            },
            KEEPALIVE => Self::KeepAlive,
            OVERLAP => Self::Overlap,
            FENCE => Self::Fence,
            CREDITS => Self::Credits(from.u32().ok()?),
            CALLBACKS => Self::Callbacks(LinkId(from.u32().ok()?)),
            _ => return None,
        };
        Some((xid, request, record.len() - from.rest().len()))
    }

    pub fn may_be_answered(&self) -> bool {
        !matches!(self, Self::KeepAlive | Self::Overlap | Self::Callbacks(_))
    }

    #[inline(always)]
    pub fn is_overlap(call: &[u8]) -> bool {
        call.starts_with(&OVERLAP_XID.0.to_be_bytes())
            && matches!(Self::read(call), Some((_, Self::Overlap, _)))
    }
}

/// The reply to a request of another version.
pub fn version_mismatch(xid: Xid) -> Writer {
    let mut reply = rpc::accepted(xid, rpc::PROG_MISMATCH);
    reply.words([VERSION; 2]);
    reply
}

/// Why there is no link to a `peer`, the client or the server, that has this other version.
pub fn other_version(peer: &str, version: u32) -> String {
    format!("the {peer} has version {version} of rdmarpc's protocol, and this end has {VERSION}")
}

/// What a server says unasked, to a client that has shown itself to be rdmarpc. It has the form of a
/// reply to no call, and begins the same in every version.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notice {
    /// A client whose Sends were all acknowledged before the path died would never learn of it.
    LinkEnded(LinkId),
    /// Whether the server runs calls side by side.
    Workers(bool),
    /// Those that the link has now.
    Credits(u32),
    /// The call was sent again from a link that the server does not know, and may have run.
    Lost(Xid),
    /// Any notice of this other version.
    OtherVersion(u32),
}

impl Notice {
    pub const XID: Xid = Xid(PROGRAM);
    /// No real reply has such a flavour of verifier.
    const START: [u32; 6] = [Self::XID.0, rpc::REPLY, 0, PROGRAM, 0, 0];

    pub fn write(&self) -> Writer {
        let words = match *self {
            Self::LinkEnded(link) => [VERSION, 0, link.0],
            Self::Workers(workers) => [VERSION, 1, workers.into()],
            Self::Credits(count) => [VERSION, 2, count],
            Self::Lost(xid) => [VERSION, 3, xid.0],
            Self::OtherVersion(version) => [version, 0, 0],
        };
        let mut notice = Writer::default();
        notice.words(Self::START).words(words);
        notice
    }

    #[inline]
    pub fn read(record: &[u8]) -> Option<Self> {
        let rest = record.strip_prefix(Self::START.map(u32::to_be_bytes).as_flattened())?;
        let from = &mut Reader::new(rest);
        match from.u32().ok()? {
            VERSION => match [from.u32().ok()?, from.u32().ok()?] {
                [0, link] => Some(Self::LinkEnded(LinkId(link))),
                [1, workers] => Some(Self::Workers(workers != 0)),
                [2, count] => Some(Self::Credits(count)),
                [3, xid] => Some(Self::Lost(Xid(xid))),
                _ => None,
            },
            other => Some(Self::OtherVersion(other)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_round_trip() {
        let (link, number) = (LinkId(3), CallNumber(1 << 40));
        let [resend, unread] =
            [false, true].map(|is_unread| ControlCall::Resend { link, number, is_unread });
        assert_eq!(resend.write(Xid(9)).bytes().len(), ControlCall::RESEND_LEN);
        let (credits, callbacks) = (ControlCall::Credits(5), ControlCall::Callbacks(LinkId(6)));
        let plain = [ControlCall::KeepAlive, ControlCall::Overlap, ControlCall::Fence];
        for request in [
            resend,
            unread,
            ControlCall::Duplicate { link, number },
            credits,
            callbacks,
            ControlCall::OtherVersion(3),
        ]
        .into_iter()
        .chain(plain)
        {
            let written = request.write(Xid(9));
            assert_eq!(
                ControlCall::read(written.bytes()),
                Some((Xid(9), request, written.bytes().len()))
            );
        }
    }

    #[test]
    fn notices_round_trip() {
        let (ended, lost) = (Notice::LinkEnded(LinkId(1)), Notice::Lost(Xid(2)));
        for notice in
            [ended, lost, Notice::Workers(true), Notice::Credits(9), Notice::OtherVersion(3)]
        {
            assert_eq!(Notice::read(notice.write().bytes()), Some(notice));
        }
        assert_eq!(
            Notice::read(rpc::accepted(Notice::XID, 0).words([VERSION, 1, 1]).bytes()),
            None
        );
    }
}

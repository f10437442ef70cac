//! The control program, by which two rdmarpc peers manage a fast link over their TCP connection.
//! Any other server answers it with `PROG_UNAVAIL`. docs/protocol.md is the specification.

use super::rpc::{self, CallHeader, Procedure, Xid};
use super::{Malformed, Reader, Writer};

/// From the range that RFC 5531 leaves to local definition.
pub const PROGRAM: u32 = 0x3f52_444d;
const VERSION: u32 = 1;
const UPGRADE: u32 = 1;
const RESEND: u32 = 2;
const RSOCKET: u32 = 3;

const WANTS_SHM: u32 = 1;
const WANTS_RDMA: u32 = 2;

/// The one-time secret that binds a fast link to a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub [u8; 16]);

/// Names one of the links that a connection has had.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkId(pub u32);

/// Counts the calls of one link, from zero, in the order sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct CallNumber(pub u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    /// Asks for a link on one of the fabrics named.
    Upgrade { shm: bool, rdma: bool },
    /// The rest of the record is a call that was sent on a link which has since failed. With no
    /// call, it only ends the link.
    Resend { link: LinkId, number: CallNumber },
    /// Asks for a second stream, over an rsocket.
    Rsocket,
}

impl Request {
    /// No request is longer than this, without the call that a `Resend` carries.
    pub const MAX_LEN: usize = 52;

    pub fn write(&self, xid: Xid) -> Writer {
        let number = match self {
            Self::Upgrade { .. } => UPGRADE,
            Self::Resend { .. } => RESEND,
            Self::Rsocket => RSOCKET,
        };
        let procedure = Procedure { program: PROGRAM, version: VERSION, number };
        let mut call = Writer::default();
        call.words(CallHeader { xid, procedure }.words()).words([0; 4]);
        match *self {
            Self::Upgrade { shm, rdma } => {
                call.words([(shm as u32 * WANTS_SHM) | (rdma as u32 * WANTS_RDMA)])
            }
            Self::Resend { link, number } => call.words([link.0]).u64(number.0),
            Self::Rsocket => &mut call,
        };
        call
    }

    /// Reads what follows `header`. `None` is a call to some other program or version.
    pub fn read(header: &CallHeader, from: &mut Reader) -> Option<Self> {
        let Procedure { program: PROGRAM, version: VERSION, number } = header.procedure else {
            return None;
        };
        let _no_credential_or_verifier = from.array().ok().filter(|words| *words == [0; 16])?;
        if number == RSOCKET {
            return Some(Self::Rsocket);
        }
        let word = from.u32().ok()?;
        match number {
            UPGRADE => {
                Some(Self::Upgrade { shm: word & WANTS_SHM != 0, rdma: word & WANTS_RDMA != 0 })
            }
            RESEND => {
                Some(Self::Resend { link: LinkId(word), number: CallNumber(from.u64().ok()?) })
            }
            _ => None,
        }
    }
}

/// The server's word that it has ended a link. A client whose Sends were all acknowledged before
/// the path died would otherwise never learn of it. It has the form of a reply to no call.
pub struct Ended(pub LinkId);

impl Ended {
    pub const XID: Xid = Xid(PROGRAM);
    pub const LEN: usize = 28;

    pub fn write(&self) -> Writer {
        let mut notice = Writer::default();
        // No real reply has this flavour of verifier.
        notice.words([Self::XID.0, rpc::REPLY, 0, PROGRAM, 0, 0, self.0.0]);
        notice
    }

    pub fn read(record: &[u8]) -> Option<Self> {
        let notice = Self(LinkId(u32::from_be_bytes(*record.last_chunk()?)));
        (notice.write().bytes() == record).then_some(notice)
    }
}

/// The answer to an `Upgrade`.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub link: LinkId,
    pub token: Token,
    /// The longest chunk that the server will pull in one go.
    pub largest_chunk: u32,
    /// The credits that the link starts with.
    pub credits: u32,
    /// The abstract name of a local socket, or why shared memory is not offered.
    pub shm: Result<String, String>,
    /// An RDMA port at the address of the TCP connection, or why RDMA is not offered.
    pub rdma: Result<u16, String>,
}

impl Offer {
    pub fn write(&self, xid: Xid) -> Writer {
        let mut reply = rpc::accepted(xid, 0);
        reply.words([self.link.0]).raw(&self.token.0).words([self.largest_chunk, self.credits]);
        let (Ok(text) | Err(text)) = &self.shm;
        reply.words([self.shm.is_ok().into()]).opaque(text.as_bytes());
        match &self.rdma {
            Ok(port) => reply.words([1, u32::from(*port)]),
            Err(reason) => reply.words([0]).opaque(reason.as_bytes()),
        };
        reply
    }

    /// `None` is the refusal of a server that does not know the control program.
    pub fn read(reply: &[u8]) -> Result<Option<Self>, Malformed> {
        let from = &mut Reader::new(reply);
        if !rpc::succeeded(from)? {
            return Ok(None);
        }
        let text = |from: &mut Reader| Ok(String::from_utf8_lossy(from.opaque()?).into_owned());
        let port = |word| u16::try_from(word).map_err(|_| Malformed("a port is out of range"));
        Ok(Some(Self {
            link: LinkId(from.u32()?),
            token: Token(from.array()?),
            largest_chunk: from.u32()?,
            credits: from.u32()?,
            shm: if from.bool()? { Ok(text(from)?) } else { Err(text(from)?) },
            rdma: if from.bool()? { Ok(port(from.u32()?)?) } else { Err(text(from)?) },
        }))
    }
}

/// The answer to an `Rsocket`: a port at the address of the TCP connection, and what the rsocket's
/// first bytes must be. Or why there is none.
#[derive(Debug, PartialEq)]
pub struct RsocketOffer(pub Result<(u16, Token), String>);

impl RsocketOffer {
    pub fn write(&self, xid: Xid) -> Writer {
        let mut reply = rpc::accepted(xid, 0);
        match &self.0 {
            Ok((port, token)) => reply.words([1, u32::from(*port)]).raw(&token.0),
            Err(reason) => reply.words([0]).opaque(reason.as_bytes()),
        };
        reply
    }

    /// `None` is the refusal of a server that does not know the procedure.
    pub fn read(reply: &[u8]) -> Result<Option<Self>, Malformed> {
        let from = &mut Reader::new(reply);
        if !rpc::succeeded(from)? {
            return Ok(None);
        }
        Ok(Some(Self(match from.bool()? {
            true => {
                let port =
                    from.u32()?.try_into().map_err(|_| Malformed("a port is out of range"))?;
                Ok((port, Token(from.array()?)))
            }
            false => Err(String::from_utf8_lossy(from.opaque()?).into_owned()),
        })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_round_trip() {
        let resend = Request::Resend { link: LinkId(3), number: CallNumber(1 << 40) };
        for request in [Request::Upgrade { shm: false, rdma: true }, resend, Request::Rsocket] {
            let written = request.write(Xid(9));
            assert!(written.bytes().len() <= Request::MAX_LEN);
            let from = &mut Reader::new(written.bytes());
            let header = CallHeader::read(from).unwrap();
            assert_eq!(Request::read(&header, from), Some(request));
            assert!(from.rest().is_empty());
        }
    }

    #[test]
    fn an_offer_round_trips_and_a_stock_refusal_is_none() {
        let offer = Offer {
            link: LinkId(1),
            token: Token([5; 16]),
            largest_chunk: 1 << 20,
            credits: 4,
            shm: Err("another host".into()),
            rdma: Ok(4000),
        };
        assert_eq!(Offer::read(offer.write(Xid(1)).bytes()), Ok(Some(offer)));
        assert_eq!(Offer::read(rpc::accepted(Xid(1), 1).bytes()), Ok(None));
    }
}

//! The arguments and the results of the control program's `UPGRADE`.

use super::control::{LinkId, Token};
use super::rpc::{self, Xid};
use super::{Malformed, Reader, Writer, starttls};
use crate::config::{Transport, Waiver};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

const FABRICS: [Transport; 3] = [Transport::Shm, Transport::Rdma, Transport::Rsocket];
const WAIVERS: [Waiver; 3] = [Waiver::Nothing, Waiver::Nat, Waiver::Any];
const REFUSED: u32 = 0;

/// What a client asks for, and what it sees of the connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    pub fabric: Transport,
    /// The client's address and the server's, with no scope. A local socket has none.
    pub addresses: Option<[SocketAddr; 2]>,
    pub waiver: Waiver,
    /// Why the connection does not look direct from the client's host.
    pub doubt: Option<String>,
    /// Fresh random bytes for the keys of the link, if the client has asked for TLS.
    pub nonce: Option<Token>,
    /// A link's reply is gathered whole, and the client's limits leave no room for a longer one.
    pub longest_reply: u32,
}

impl Question {
    const LONGEST_DOUBT: usize = 200;
    pub const MAX_LEN: usize = 80 + Self::LONGEST_DOUBT;

    /// That of a client with no doubt, no TLS and no limits.
    #[cfg(test)]
    pub fn plain(fabric: Transport, addresses: Option<[SocketAddr; 2]>, waiver: Waiver) -> Self {
        Self { fabric, addresses, waiver, doubt: None, nonce: None, longest_reply: u32::MAX }
    }

    pub(super) fn write(&self, to: &mut Writer) {
        to.words([fabric_number(self.fabric), self.addresses.is_some().into()]);
        self.addresses.iter().flatten().for_each(|address| write_address(to, address));
        let doubt = self.doubt.as_deref().unwrap_or_default().as_bytes();
        to.words([self.waiver as u32]).opaque(&doubt[..doubt.len().min(Self::LONGEST_DOUBT)]);
        to.words([self.nonce.is_some().into()])
            .raw(self.nonce.as_ref().map_or(&[], |nonce| &nonce.0))
            .words([self.longest_reply]);
    }

    pub(super) fn read(from: &mut Reader) -> Result<Self, Malformed> {
        let unknown = Malformed("an upgrade has an unknown fabric");
        Ok(Self {
            fabric: fabric_of(from.u32()?).ok_or(unknown)?,
            addresses: match from.bool()? {
                true => Some([read_address(from)?, read_address(from)?]),
                false => None,
            },
            waiver: read_waiver(from)?,
            doubt: Some(read_text(from)?).filter(|doubt| !doubt.is_empty()),
            nonce: from.bool()?.then(|| from.array().map(Token)).transpose()?,
            longest_reply: from.u32()?,
        })
    }
}

/// Where a client takes an offer up.
#[derive(Clone, Debug, PartialEq)]
pub enum Listener {
    /// The abstract name of a local socket, and what the server shows there.
    Shm(String, Token),
    Rdma {
        /// What the server shows when it accepts the link. Seen from the client, one of its
        /// addresses may be another host's.
        proof: Token,
        /// The one at the address of the TCP connection.
        port: Option<u16>,
        /// The one to try first is at the front.
        addresses: Vec<SocketAddr>,
    },
    /// A port at the address of the TCP connection.
    Rsocket(u16),
}

impl Listener {
    pub const MAX_ADDRESSES: usize = 32;

    pub fn fabric(&self) -> Transport {
        match self {
            Self::Shm(..) => Transport::Shm,
            Self::Rdma { .. } => Transport::Rdma,
            Self::Rsocket(_) => Transport::Rsocket,
        }
    }

    fn write(&self, to: &mut Writer) {
        match self {
            Self::Shm(name, proof) => _ = to.opaque(name.as_bytes()).raw(&proof.0),
            Self::Rdma { proof, port, addresses } => {
                to.raw(&proof.0).words([port.unwrap_or(0).into(), addresses.len() as u32]);
                addresses.iter().for_each(|address| write_address(to, address));
            }
            Self::Rsocket(port) => _ = to.words([(*port).into()]),
        }
    }

    fn read(fabric: u32, from: &mut Reader) -> Result<Self, Malformed> {
        match fabric_of(fabric) {
            Some(Transport::Shm) => Ok(Self::Shm(read_text(from)?, Token(from.array()?))),
            Some(Transport::Rsocket) => read_port(from).map(Self::Rsocket),
            Some(_) => {
                let (proof, port) = (Token(from.array()?), read_port(from)?);
                let (port, count) = ((port != 0).then_some(port), from.u32()? as usize);
                if count > Self::MAX_ADDRESSES || count == 0 && port.is_none() {
                    return Err(Malformed("an offer has too few or too many addresses"));
                }
                let addresses = (0..count).map(|_| read_address(from)).collect::<Result<_, _>>()?;
                Ok(Self::Rdma { proof, port, addresses })
            }
            None => Err(Malformed("an offer is of an unknown fabric")),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub link: LinkId,
    pub token: Token,
    /// The longest chunk that the server will pull in one go.
    pub largest_chunk: u32,
    /// The most credits that the link starts with.
    pub credits: u32,
    /// The server's own.
    pub waiver: Waiver,
    pub listener: Listener,
}

impl Offer {
    /// The TLS exporter's context for its link, which was asked for with `nonce`. Link numbers alone
    /// repeat after a fork.
    pub fn exporter_context(&self, nonce: Token) -> Vec<u8> {
        [&self.link.0.to_be_bytes()[..], &nonce.0, &self.token.0].concat()
    }
}

/// What an rdmarpc server of this version says.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// Whether it runs calls side by side.
    pub workers: bool,
    /// Whether the program has an event loop of its own, in place of `svc_run`.
    pub has_own_loop: bool,
    /// Or why there is none.
    pub offer: Result<Offer, String>,
}

/// Why a server cannot answer the question.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unable {
    OtherLibrary,
    OtherVersion(u32),
    /// The server has answered `AUTH_TOOWEAK`.
    NeedsTls,
}

impl Answer {
    pub fn write(&self, xid: Xid) -> Writer {
        let mut reply = rpc::accepted(xid, rpc::SUCCESS);
        reply.words([self.workers.into(), self.has_own_loop.into()]);
        match &self.offer {
            Ok(Offer { link, token, largest_chunk, credits, waiver, listener }) => {
                reply.words([fabric_number(listener.fabric()), link.0]).raw(&token.0);
                listener.write(reply.words([*largest_chunk, *credits, *waiver as u32]));
            }
            Err(reason) => _ = reply.words([REFUSED]).opaque(reason.as_bytes()),
        }
        reply
    }

    pub fn read(reply: &[u8]) -> Result<Self, Unable> {
        let from = &mut Reader::new(reply);
        match rpc::accept_status(from) {
            Ok(Some(rpc::SUCCESS)) => Self::read_results(from).map_err(|_| Unable::OtherLibrary),
            Ok(Some(rpc::PROG_MISMATCH)) => {
                Err(from.u32().map_or(Unable::OtherLibrary, Unable::OtherVersion))
            }
            _ if starttls::is_too_weak(reply) => Err(Unable::NeedsTls),
            _ => Err(Unable::OtherLibrary),
        }
    }

    fn read_results(from: &mut Reader) -> Result<Self, Malformed> {
        let (workers, has_own_loop) = (from.bool()?, from.bool()?);
        let offer = match from.u32()? {
            REFUSED => Err(read_text(from)?),
            fabric => Ok(Offer {
                link: LinkId(from.u32()?),
                token: Token(from.array()?),
                largest_chunk: from.u32()?,
                credits: from.u32()?,
                waiver: read_waiver(from)?,
                listener: Listener::read(fabric, from)?,
            }),
        };
        Ok(Self { workers, has_own_loop, offer })
    }
}

fn fabric_number(fabric: Transport) -> u32 {
    1 + FABRICS.iter().position(|&known| known == fabric).expect("TCP is no fabric") as u32
}

fn fabric_of(number: u32) -> Option<Transport> {
    FABRICS.get(number.checked_sub(1)? as usize).copied()
}

fn write_address(to: &mut Writer, address: &SocketAddr) {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    to.raw(&ip.octets()).words([address.port().into()]);
}

fn read_address(from: &mut Reader) -> Result<SocketAddr, Malformed> {
    Ok(SocketAddr::new(Ipv6Addr::from(from.array::<16>()?).to_canonical(), read_port(from)?))
}

fn read_port(from: &mut Reader) -> Result<u16, Malformed> {
    from.u32()?.try_into().map_err(|_| Malformed("a port is out of range"))
}

fn read_waiver(from: &mut Reader) -> Result<Waiver, Malformed> {
    WAIVERS.get(from.u32()? as usize).copied().ok_or(Malformed("a waiver is unknown"))
}

fn read_text(from: &mut Reader) -> Result<String, Malformed> {
    Ok(String::from_utf8_lossy(from.opaque()?).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::control::{self, ControlCall};

    fn addresses() -> [SocketAddr; 2] {
        ["192.0.2.1:5", "[2001:db8::1]:6"].map(|at| at.parse().unwrap())
    }

    #[test]
    fn a_question_round_trips_and_its_doubt_is_cut_to_fit() {
        let question = |len| Question {
            fabric: Transport::Rsocket,
            addresses: Some(addresses()),
            waiver: Waiver::Nat,
            doubt: Some("x".repeat(len)),
            nonce: Some(Token([3; 16])),
            longest_reply: 5 << 20,
        };
        let written = ControlCall::Upgrade(question(999).into()).write(Xid(1));
        let cut = ControlCall::Upgrade(question(Question::LONGEST_DOUBT).into());
        assert_eq!(ControlCall::read(written.bytes()), Some((Xid(1), cut, ControlCall::MAX_LEN)));
    }

    #[test]
    fn answers_round_trip() {
        let rdma = |port, addresses| Listener::Rdma { proof: Token([6; 16]), port, addresses };
        let listeners = [
            Listener::Shm("name".into(), Token([4; 16])),
            rdma(Some(4000), Vec::new()),
            rdma(None, addresses().into()),
            Listener::Rsocket(7),
        ];
        let (link, token, largest_chunk, credits) = (LinkId(1), Token([5; 16]), 1 << 20, 4);
        let offers = listeners.map(|listener| Offer {
            link,
            token,
            largest_chunk,
            credits,
            waiver: Waiver::Any,
            listener,
        });
        for offer in offers.map(Ok).into_iter().chain([Err("no device".into())]) {
            let answer = Answer { workers: true, has_own_loop: false, offer };
            assert_eq!(Answer::read(answer.write(Xid(1)).bytes()), Ok(answer));
        }
    }

    #[test]
    fn another_library_and_another_version_are_told_apart() {
        assert_eq!(Answer::read(rpc::accepted(Xid(1), 1).bytes()), Err(Unable::OtherLibrary));
        let mismatch = control::version_mismatch(Xid(1));
        assert_eq!(Answer::read(mismatch.bytes()), Err(Unable::OtherVersion(control::VERSION)));
    }
}

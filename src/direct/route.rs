//! Which interface packets leave by, as `ip route get` tells it. See rtnetlink(7).

use super::netlink::{self, Netlink, Question};
use crate::sys::socket::{bound_interface, octets};
use socket2::Socket;
use std::io;
use std::net::SocketAddr;

/// The size of `struct rtmsg`, and the offsets of `rtm_src_len`, `rtm_tos` and `rtm_type`.
const RTMSG: usize = 12;
const SOURCE_LEN: usize = 2;
const TOS: usize = 3;
const TYPE: usize = 7;

const RTA_ENCAP: u16 = 22;
const RTA_UID: u16 = 25;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;

fn question_for(peer: SocketAddr) -> Question {
    let family = if peer.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let (mut question, address) = (Question(vec![0; RTMSG]), octets(peer.ip()));
    question.0[..2].copy_from_slice(&[family as u8, 8 * address.len() as u8]);
    question.attribute(libc::RTA_DST, &address);
    question
}

fn ask(netlink: &Netlink, question: &Question) -> io::Result<Option<u32>> {
    let route = netlink.ask(libc::RTM_GETROUTE, question)?;
    let attributes = route.get(RTMSG..).ok_or_else(netlink::malformed)?;
    if route[TYPE] == libc::RTN_LOCAL {
        Ok(None)
    } else if netlink::attribute(attributes, RTA_ENCAP).is_some() {
        Err(io::Error::other("its route puts packets into a tunnel"))
    } else {
        netlink::number(attributes, libc::RTA_OIF).map(Some).ok_or_else(netlink::malformed)
    }
}

/// The interface's index; `None` if `peer` is this host.
pub fn to(netlink: &Netlink, peer: SocketAddr) -> io::Result<Option<u32>> {
    ask(netlink, &question_for(peer))
}

/// The same for a TCP connection, with all that a rule of policy routing can select it by.
pub fn of_connection(
    netlink: &Netlink,
    socket: &Socket,
    local: SocketAddr,
    peer: SocketAddr,
) -> io::Result<Option<u32>> {
    let (mut question, source) = (question_for(peer), octets(local.ip()));
    let tos = if peer.is_ipv4() { socket.tos_v4()? } else { socket.tclass_v6()? };
    // The two low bits are ECN's.
    (question.0[SOURCE_LEN], question.0[TOS]) = (8 * source.len() as u8, tos as u8 & !3);
    question
        .attribute(libc::RTA_SRC, &source)
        .attribute(libc::RTA_OIF, &bound_interface(socket).to_ne_bytes())
        .attribute(libc::RTA_MARK, &socket.mark()?.to_ne_bytes())
        .attribute(RTA_UID, &rustix::fs::fstat(socket)?.st_uid.to_ne_bytes())
        .attribute(RTA_IP_PROTO, &[libc::IPPROTO_TCP as u8])
        .attribute(RTA_SPORT, &local.port().to_be_bytes())
        .attribute(RTA_DPORT, &peer.port().to_be_bytes());
    ask(netlink, &question)
}

//! The start of each message, written to a ring in the page while `rdmarpc trace` reads it.

use super::layout::{self, header, record};
use super::page;
use crate::sys::View;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, fence};
use std::time::{SystemTime, UNIX_EPOCH};

/// How much of a message is kept.
pub const HEAD: usize = (record::BYTES.end - record::BYTES.start) * size_of::<u64>();

/// As far as a call's procedure, or a reply's status.
const RPC_HEADER: usize = 24;

static WITHHOLDS: AtomicBool = AtomicBool::new(false);

/// The process has an encrypted connection. From now on, only headers are traced.
pub fn withhold_payloads() {
    WITHHOLDS.store(true, Relaxed);
}

pub fn is_on() -> bool {
    page::get().is_some_and(|page| page[header::TRACE_UNTIL].load(Relaxed) != 0)
}

/// The start of a message that is in these slices.
pub fn head<'a>(slices: impl Iterator<Item = View<'a>>) -> Vec<u8> {
    let (mut head, mut len) = (vec![0; HEAD], 0);
    for slice in slices {
        let wanted = slice.slice(0..slice.len().min(HEAD - len));
        wanted.copy_to(&mut head[len..]);
        len += wanted.len();
    }
    head.truncate(len);
    head
}

/// Notes a message of `len` bytes from the first of `ends` to the second.
pub fn note(ends: [Option<SocketAddr>; 2], head: &[u8], len: usize) {
    let (Some(page), Ok(now)) = (page::get(), SystemTime::now().duration_since(UNIX_EPOCH)) else {
        return;
    };
    // The reader may have been killed.
    let until = page[header::TRACE_UNTIL].load(Relaxed);
    if until < now.as_secs() {
        let _ = page[header::TRACE_UNTIL].compare_exchange(until, 0, Relaxed, Relaxed);
        return;
    }
    let head = if WITHHOLDS.load(Relaxed) { &head[..head.len().min(RPC_HEADER)] } else { head };
    let [from, to] = ends.map(|end| end.unwrap_or((Ipv4Addr::UNSPECIFIED, 1).into()));
    let octets = |end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let number = page[header::TRACED].fetch_add(1, Relaxed).wrapping_add(1);
    let words = &page[layout::record_start(number)..][..record::LEN];
    words[record::NUMBER].store(0, Relaxed);
    fence(Release);
    words[record::TIME].store(now.as_nanos() as u64, Relaxed);
    words[record::LENGTHS].store((len as u64) << 32 | head.len() as u64, Relaxed);
    words[record::PORTS].store(u64::from(from.port()) << 32 | u64::from(to.port()), Relaxed);
    page::write_bytes(&words[record::ADDRESSES], [octets(from), octets(to)].as_flattened());
    page::write_bytes(&words[record::BYTES], head);
    words[record::NUMBER].store(number, Release);
}

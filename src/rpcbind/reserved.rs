//! Binding ports below 1024. Takes no lock: see [`super::register`].

use smallvec::SmallVec;
use socket2::Socket;
use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

const BLACKLIST: &str = "/etc/bindresvport.blacklist";
const LIMIT: u16 = 1024;
const PREFERRED: Range<u16> = 600..LIMIT;
const LAST_RESORT: Range<u16> = 512..PREFERRED.start;

/// Binds to `address` if it has a port and that is free, else to a reserved port of that host.
pub fn bind(socket: &Socket, mut address: SocketAddr) -> io::Result<SocketAddr> {
    // Each search starts where the last one ended, past the ports that are still in TIME_WAIT.
    static TRIED: AtomicUsize = AtomicUsize::new(0);
    let start = TRIED.load(Ordering::Relaxed).wrapping_add(std::process::id() as usize);
    let preferred = PREFERRED.cycle().skip(start % PREFERRED.len()).take(PREFERRED.len());
    let search = preferred.chain(LAST_RESORT).filter(|&port| {
        TRIED.fetch_add(1, Ordering::Relaxed);
        !is_blacklisted(port)
    });
    for port in Some(address.port()).filter(|&port| port != 0).into_iter().chain(search) {
        address.set_port(port);
        match socket.bind(&address.into()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return outcome.map(|()| address),
        }
    }
    Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
}

/// Gives a client a reserved port if it may have one. Servers take that as a sign of root.
pub fn bind_if_allowed(socket: &Socket, family: libc::c_int) {
    if let Some(address) = super::socket::wildcard(family) {
        // Otherwise the kernel picks an ordinary port.
        let _ = bind(socket, address);
    }
}

fn is_blacklisted(port: u16) -> bool {
    static LISTED: [AtomicBool; LIMIT as usize] = [const { AtomicBool::new(false) }; _];
    static LOADED: AtomicBool = AtomicBool::new(false);
    // Threads that race here store the same values.
    if !LOADED.load(Ordering::Acquire) {
        for port in listed(&read_blacklist()) {
            LISTED[usize::from(port)].store(true, Ordering::Relaxed);
        }
        LOADED.store(true, Ordering::Release);
    }
    LISTED[usize::from(port)].load(Ordering::Relaxed)
}

fn read_blacklist() -> SmallVec<[u8; 2048]> {
    let (mut text, mut piece) = (SmallVec::new(), [0; 512]);
    if let Ok(mut file) = File::open(BLACKLIST) {
        while let Ok(len @ 1..) = file.read(&mut piece) {
            text.extend_from_slice(&piece[..len]);
        }
    }
    text
}

/// The reserved ports that begin lines.
fn listed(text: &[u8]) -> impl Iterator<Item = u16> {
    text.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut words = line.trim_ascii().split(|byte| byte.is_ascii_whitespace() || *byte == b'#');
        str::from_utf8(words.next()?).ok()?.parse().ok().filter(|&port| port < LIMIT)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_blacklist_is_read_as_people_write_it() {
        let text = b"# 600\n631\t# cups\n\n  636#ldaps\r\n70000\n2049\n-1\n77x\n\xff\n993";
        assert_eq!(super::listed(text).collect::<Vec<_>>(), [631, 636, 993]);
    }
}

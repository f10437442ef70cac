//! `rdmarpc trace`: each message of a process as a UDP packet, in a pcap file.

use crate::Outcome;
use crate::stats_page::{self, words};
use clap::{Arg, ArgMatches, Command, value_parser};
use etherparse::{IpNumber, Ipv4Header, Ipv6Header, UdpHeader};
use rdmarpc::tool::layout::{self, header, record};
use rustix::fs::{FallocateFlags, fallocate};
use std::fs::{File, Permissions};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::net::Ipv6Addr;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const PAUSE: Duration = Duration::from_millis(1);
/// The process stops tracing this long after it has last heard from us.
const LEASE: Duration = Duration::from_secs(3);
/// A record that is still not whole after this many pauses is left out.
const PATIENCE: u32 = 100;
/// The lengths in the UDP and IP headers cannot tell of a longer message.
const LONGEST_DATAGRAM: usize = u16::MAX as usize - Ipv4Header::MIN_LEN - UdpHeader::LEN;
/// For a packet that is cut short, whose checksum nobody can verify. Only UDP over IPv4 may have none.
const ANY_CHECKSUM: u16 = u16::MAX;

/// pcap 2.4 with times in nanoseconds, and the link type of bare IP packets.
const FILE_HEADER: [u32; 6] = [0xa1b2_3c4d, 4 << 16 | 2, 0, 0, 1 << 16, 101];

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn command() -> Command {
    let option = |name, short, value, help| {
        Arg::new(name).short(short).long(name).value_name(value).help(help)
    };
    Command::new("trace")
        .about("Record the calls and replies of a running process, for Wireshark")
        .after_help("Example: rdmarpc trace 1234 | tshark -r -")
        .arg(Arg::new("PID").help("The process").required(true).value_parser(value_parser!(u32)))
        .arg(
            option("write", 'w', "FILE", "Write there [default: standard output]")
                .value_parser(value_parser!(PathBuf)),
        )
        .arg(
            option("count", 'c', "N", "Stop after this many messages")
                .value_parser(value_parser!(u64).range(1..)),
        )
}

/// The IP and UDP headers of a message of `len` bytes, in a form from which Wireshark takes that length.
///
/// Over IPv6 a long one is a jumbogram (RFC 2675). IPv4 has none, so there the IP header leaves the
/// length to the capture, as with segmentation offload, and UDP-Lite (RFC 3828) leaves it to IP.
fn headers(ends: [[u8; 16]; 2], ports: [u16; 2], head: &[u8], len: usize) -> Outcome<Vec<u8>> {
    let ([source, destination], [source_port, destination_port]) = (ends, ports);
    let is_long = len > LONGEST_DATAGRAM;
    let length = if is_long { 0 } else { (UdpHeader::LEN + len) as u16 };
    let mut udp = UdpHeader { source_port, destination_port, length, checksum: 0 };
    let mut bytes = Vec::new();
    if let [Some(from), Some(to)] = ends.map(|end| Ipv6Addr::from(end).to_ipv4_mapped()) {
        let mut ip = Ipv4Header::new(length, 64, IpNumber::UDP, from.octets(), to.octets())?;
        if is_long {
            (ip.total_len, ip.protocol) = (0, IpNumber::UDP_LITE);
            (udp.length, udp.checksum) = (UdpHeader::LEN as u16, ANY_CHECKSUM);
        }
        ip.write(&mut bytes)?;
    } else {
        let next_header = if is_long { IpNumber::IPV6_HEADER_HOP_BY_HOP } else { IpNumber::UDP };
        let ip = Ipv6Header {
            payload_length: length,
            next_header,
            hop_limit: 64,
            source,
            destination,
            ..Default::default()
        };
        ip.write(&mut bytes)?;
        if is_long {
            const JUMBO_PAYLOAD: [u8; 4] = [IpNumber::UDP.0, 0, 0xc2, 4];
            let payload = (JUMBO_PAYLOAD.len() + 4 + UdpHeader::LEN + len) as u32;
            bytes.extend([JUMBO_PAYLOAD, payload.to_be_bytes()].as_flattened());
        }
        udp.checksum =
            if head.len() == len { udp.calc_checksum_ipv6(&ip, head)? } else { ANY_CHECKSUM };
    }
    udp.write(&mut bytes)?;
    Ok(bytes)
}

/// With its record header.
fn packet(words: &[u64; record::LEN]) -> Outcome<Vec<u8>> {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let halves = |word: usize| ((words[word] >> 32) as usize, words[word] as u32 as usize);
    let ((len, kept), (source_port, destination_port)) =
        (halves(record::LENGTHS), halves(record::PORTS));
    let head = &bytes[record::BYTES.start * 8..];
    let head = &head[..kept.min(len).min(head.len())];
    let addresses = bytes[record::ADDRESSES.start * 8..].as_chunks::<16>().0;
    let ports = [source_port as u16, destination_port as u16];
    let mut data = headers([addresses[0], addresses[1]], ports, head, len)?;
    let whole = (data.len() + len).try_into().unwrap_or(u32::MAX);
    data.extend(head);
    let time = Duration::from_nanos(words[record::TIME]);
    let header = [time.as_secs() as u32, time.subsec_nanos(), data.len() as u32, whole];
    Ok([header.map(u32::to_le_bytes).as_flattened(), &data].concat())
}

/// The trace is on while this lives and is renewed.
struct Ring {
    page: File,
    /// The last record that has been read or given up, and how long the next has been awaited.
    read: u64,
    waits: u32,
    lost: u64,
}

impl Ring {
    fn set_until(&self, second: u64) -> io::Result<()> {
        self.page.write_all_at(&second.to_ne_bytes(), header::TRACE_UNTIL as u64 * 8)
    }

    fn renew(&self) -> Outcome {
        Ok(self.set_until((SystemTime::now().duration_since(UNIX_EPOCH)? + LEASE).as_secs())?)
    }

    fn begun(&self) -> io::Result<u64> {
        words::<1>(&self.page, header::TRACED).map(|[begun]| begun)
    }

    /// The next records that are whole.
    fn take(&mut self) -> io::Result<Vec<[u64; record::LEN]>> {
        let begun = self.begun()?;
        let overwritten = begun.saturating_sub(self.read).saturating_sub(layout::RECORDS as u64);
        (self.read, self.lost) = (self.read + overwritten, self.lost + overwritten);
        let mut records = Vec::new();
        while self.read < begun {
            let (number, page) = (self.read + 1, &self.page);
            let start = layout::record_start(number);
            let ([before], record, [after]) =
                (words::<1>(page, start)?, words(page, start)?, words::<1>(page, start)?);
            if [before, after] == [number; 2] {
                records.push(record);
            } else if before < number && self.waits < PATIENCE {
                self.waits += 1;
                break;
            } else {
                self.lost += 1;
            }
            (self.read, self.waits) = (number, 0);
        }
        Ok(records)
    }
}

impl Drop for Ring {
    /// The messages do not stay in the process's memory.
    fn drop(&mut self) {
        let (start, end) = (layout::record_start(0) as u64 * 8, layout::WORDS as u64 * 8);
        let _ = self.set_until(0);
        let _ = fallocate(
            &self.page,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            start,
            end - start,
        );
    }
}

fn open_ring(pid: u32) -> Outcome<Ring> {
    if stats_page::is_yet_to_come(pid) {
        eprintln!("Waiting for the first connection of process {pid}");
        while stats_page::is_yet_to_come(pid) && !INTERRUPTED.load(Relaxed) {
            std::thread::sleep(PAUSE);
        }
        // The page is mapped just before it is filled in.
        for _ in (0..PATIENCE).take_while(|_| matches!(stats_page::read(pid), Ok(None))) {
            std::thread::sleep(PAUSE);
        }
    }
    let process = stats_page::require(pid)?;
    if process.has_stats_off {
        return Err(format!("process {pid} cannot be traced: it has RDMARPC_STATS=off").into());
    }
    let page = stats_page::open_for_writing(&process.link);
    let page = page
        .ok()
        .filter(|page| page.metadata().is_ok_and(|it| it.len() >= layout::WORDS as u64 * 8));
    let page = page.ok_or_else(|| format!("process {pid} runs a version that has no trace"))?;
    page.try_lock().map_err(|_| format!("process {pid} is being traced already"))?;
    let mut ring = Ring { page, read: 0, waits: 0, lost: 0 };
    ring.read = ring.begun()?;
    Ok(ring)
}

fn output(path: Option<&PathBuf>) -> Outcome<Box<dyn Write>> {
    let Some(path) = path else {
        return match io::stdout().is_terminal() {
            true => Err("a trace is not text: give --write FILE, or pipe it to tshark -r -".into()),
            false => Ok(Box::new(io::stdout())),
        };
    };
    let open = || {
        let file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
        // It may have been there already, for all to read.
        if file.metadata()?.is_file() {
            file.set_permissions(Permissions::from_mode(0o600))?;
        }
        io::Result::Ok(file)
    };
    Ok(Box::new(open().map_err(|error| format!("cannot write {}: {error}", path.display()))?))
}

pub fn main(arguments: &ArgMatches) -> Outcome {
    extern "C" fn interrupt(_: libc::c_int) {
        INTERRUPTED.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only sets a flag.
        unsafe { libc::signal(signal, interrupt as *const () as libc::sighandler_t) };
    }
    let pid = *arguments.get_one::<u32>("PID").expect("it is required");
    let (mut ring, most) =
        (open_ring(pid)?, arguments.get_one("count").copied().unwrap_or(u64::MAX));
    let mut out = BufWriter::new(output(arguments.get_one("write"))?);
    out.write_all(FILE_HEADER.map(u32::to_le_bytes).as_flattened())?;
    let mut written = 0;
    ring.renew()?;
    eprintln!("Tracing process {pid}");
    loop {
        let is_last = INTERRUPTED.load(Relaxed) || !Path::new(&format!("/proc/{pid}")).exists();
        let records = ring.take()?;
        for record in records.iter().take((most - written) as usize) {
            out.write_all(&packet(record)?)?;
            written += 1;
        }
        out.flush()?;
        if is_last || written == most {
            eprintln!("{written} messages written, {} lost", ring.lost);
            return Ok(());
        }
        ring.renew()?;
        if records.len() < layout::RECORDS / 8 {
            std::thread::sleep(PAUSE);
        }
    }
}

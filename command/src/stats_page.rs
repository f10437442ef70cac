//! Reads what another process has published. That process may write anything there, so the page
//! is read and never mapped, each count is bounded, and all text is made printable.

use crate::Outcome;
use crate::procedures::{self, Procedure};
use rdmarpc::tool::layout::{self, header, slot};
use rdmarpc::tool::printable;
use rustix::fs::{Mode, OFlags};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Instant;

/// A slot that changes during this many readings is left out.
const TRIES: usize = 16;

pub struct Connection {
    pub id: u64,
    pub calls: u64,
    /// In nanoseconds.
    pub latency: Option<u64>,
    pub role: String,
    pub peer: String,
    pub transport: String,
    pub reason: String,
}

pub struct Snapshot {
    pub pid: u32,
    pub command: String,
    pub taken: Instant,
    pub counters: Vec<(String, u64)>,
    pub connections: Vec<Connection>,
    pub procedures: Vec<Procedure>,
    pub has_stats_off: bool,
    /// To the page, in /proc.
    pub link: PathBuf,
}

pub fn words<const N: usize>(file: &File, first: usize) -> io::Result<[u64; N]> {
    let mut bytes = [[0; size_of::<u64>()]; N];
    file.read_exact_at(bytes.as_flattened_mut(), (first * size_of::<u64>()) as u64)?;
    Ok(bytes.map(u64::from_ne_bytes))
}

fn texts(words: &[u64]) -> Vec<String> {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    bytes.split(|&byte| byte == 0).map(|text| printable(&String::from_utf8_lossy(text))).collect()
}

fn connection(file: &File, index: usize) -> io::Result<Option<Connection>> {
    let start = layout::slot_start(index);
    for _ in 0..TRIES {
        let version = || words::<1>(file, start + slot::VERSION);
        let ([before], slot, [after]) =
            (version()?, words::<{ slot::LEN }>(file, start)?, version()?);
        if before == after && before % 2 == 0 {
            let mut texts = texts(&slot[slot::TEXT]).into_iter();
            let [role, peer, transport, reason] =
                [(); 4].map(|()| texts.next().unwrap_or_default());
            let (id, calls) = (slot[slot::ID], slot[slot::CALLS]);
            let latency = Some(slot[slot::LATENCY]).filter(|&latency| latency > 0);
            let connection = Connection { id, calls, latency, role, peer, transport, reason };
            return Ok((id != 0).then_some(connection));
        }
        std::thread::yield_now();
    }
    Ok(None)
}

/// The links in a directory of /proc that lead to a page.
fn pages_in(directory: String) -> io::Result<Vec<PathBuf>> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(directory)?.flatten() {
        match is_page(&entry.path()) {
            Ok(true) => pages.push(entry.path()),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        }
    }
    Ok(pages)
}

fn is_page(link: &std::path::Path) -> io::Result<bool> {
    Ok(*fs::read_link(link)?.as_os_str() == *format!("/memfd:{} (deleted)", layout::NAME))
}

/// The process may have put a device or a pipe in the link's place, so look before opening.
fn open(link: &PathBuf) -> io::Result<File> {
    let held = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let link = PathBuf::from(format!("/proc/self/fd/{}", held.as_raw_fd()));
    if is_page(&link)? { File::open(link) } else { Err(ErrorKind::NotFound.into()) }
}

pub fn open_for_writing(link: &PathBuf) -> io::Result<File> {
    let page = open(link)?;
    File::options().read(true).write(true).open(format!("/proc/self/fd/{}", page.as_raw_fd()))
}

/// The number that a process has in its own namespace.
fn own_pid(pid: u32) -> io::Result<u64> {
    let status = fs::read(format!("/proc/{pid}/status"))?;
    let status = String::from_utf8_lossy(&status);
    let numbers = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    let last = numbers.and_then(|numbers| numbers.split_whitespace().last()?.parse().ok());
    Ok(last.unwrap_or(pid.into()))
}

fn read_file(pid: u32, link: PathBuf) -> io::Result<Option<Snapshot>> {
    let file = &open(&link)?;
    let header = words::<{ header::LEN }>(file, 0)?;
    // A child that was made without fork handlers still has its parent's page.
    let known = [layout::MAGIC, layout::MAGIC_WITHOUT_SHARDS].contains(&header[header::MAGIC]);
    if !known || header[header::PID] != own_pid(pid)? {
        return Ok(None);
    }
    let mut counters = header[header::COUNTERS].to_vec();
    if header[header::MAGIC] == layout::MAGIC {
        let shards = words::<{ layout::SHARDS * layout::SHARD_LEN }>(file, layout::shard_start(0))?;
        for shard in shards.chunks(layout::SHARD_LEN) {
            counters.iter_mut().zip(shard).for_each(|(sum, share)| *sum = sum.wrapping_add(*share));
        }
    }
    let names = texts(&header[header::NAMES]).into_iter().take_while(|name| !name.is_empty());
    let slots = 0..header[header::SLOTS_USED].min(layout::SLOTS as u64) as usize;
    let connections = slots.filter_map(|index| connection(file, index).transpose());
    let command = fs::read(format!("/proc/{pid}/comm"))?;
    Ok(Some(Snapshot {
        pid,
        command: printable(String::from_utf8_lossy(&command).trim_end()),
        counters: names.zip(counters).collect(),
        connections: connections.collect::<io::Result<_>>()?,
        procedures: procedures::read(file, header[header::PROCEDURES_USED])?,
        has_stats_off: header[header::STATS_OFF] != 0,
        taken: Instant::now(),
        link,
    }))
}

/// Root can reach a page through its mapping, after the program has closed the descriptor.
pub fn read(pid: u32) -> io::Result<Option<Snapshot>> {
    let first =
        |links: Vec<PathBuf>| links.into_iter().find_map(|link| read_file(pid, link).ok()?);
    let mapped = || first(pages_in(format!("/proc/{pid}/map_files")).ok()?);
    Ok(first(pages_in(format!("/proc/{pid}/fd"))?).or_else(mapped))
}

fn maps(pid: u32, name: &str) -> bool {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).contains(name)
}

fn maps_a_page(pid: u32) -> bool {
    maps(pid, &format!("/memfd:{}", layout::NAME))
}

fn is_page_over_file_size_limit(pid: u32) -> bool {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
    let limits = limits.lines().find_map(|line| line.strip_prefix("Max file size"));
    let soft = limits.and_then(|limits| limits.split_whitespace().next()?.parse::<usize>().ok());
    soft.is_some_and(|bytes| bytes < layout::WORDS * size_of::<u64>())
}

/// Whether the process has the library, and will make its page with a connection.
pub fn is_yet_to_come(pid: u32) -> bool {
    maps(pid, "/librdmarpc.so") && !maps_a_page(pid) && !is_page_over_file_size_limit(pid)
}

/// Like [`read`], but says why there is nothing.
pub fn require(pid: u32) -> Outcome<Snapshot> {
    let cause = match read(pid) {
        Ok(Some(snapshot)) => return Ok(snapshot),
        Ok(None) if maps_a_page(pid) => "has closed the library's descriptor, or runs another \
                                         version: ask as root, with its own version's command"
            .into(),
        Ok(None) if !maps(pid, "/librdmarpc.so") => {
            "shows no sign of the library: start it with `rdmarpc run`".into()
        }
        Ok(None) if is_page_over_file_size_limit(pid) => format!(
            "cannot publish statistics: its file size limit (ulimit -f) is under {} MiB",
            (layout::WORDS * size_of::<u64>()).div_ceil(1 << 20)
        ),
        Ok(None) => {
            "has the library, but has served no connection and made no third call on one".into()
        }
        Err(error) => match error.kind() {
            ErrorKind::NotFound => "does not exist".into(),
            ErrorKind::PermissionDenied => "is not yours to look into: ask as root".into(),
            _ => format!("cannot be read: {error}"),
        },
    };
    Err(format!("process {pid} {cause}").into())
}

/// Every process that has a page, and that the user may look into.
pub fn read_all() -> io::Result<Vec<Snapshot>> {
    let entries = fs::read_dir("/proc")?.flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(pids.filter_map(|pid| read(pid).ok()?).collect())
}

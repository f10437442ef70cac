//! `rdmarpc ping`: null calls through the library's C interface, as any program would make them.

use crate::library::{
    clnt_spcreateerror, clnt_sperror, owned, rdmarpc_clnt_reason, rdmarpc_clnt_transport,
    rdmarpc_submit, rdmarpc_wait,
};
use crate::{Outcome, run, text};
use clap::{Arg, ArgMatches, Command, value_parser};
use libc::{c_char, c_int, c_void, timeval};
use rdmarpc::tool;
use std::ffi::CString;
use std::io::{self, Write};
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

const TIMEOUT: timeval = timeval { tv_sec: 10, tv_usec: 0 };
/// Longer than the library tries to connect a fabric.
const UPGRADE_PATIENCE: Duration = Duration::from_secs(25);
/// A slow server gets fewer calls than were asked for by default.
const DEFAULT_SPAN: Duration = Duration::from_secs(1);
const DEFAULT_COUNT: u32 = 1000;

/// The start of `struct rpcent`.
#[repr(C)]
struct RpcEntry {
    name: *const c_char,
    aliases: *const *const c_char,
    number: c_int,
}

unsafe extern "C-unwind" {
    fn getrpcbyname(name: *const c_char) -> *const RpcEntry;
    fn clnt_create(host: *const c_char, prog: u32, vers: u32, net: *const c_char) -> *mut c_void;
}

fn program_number(word: &str) -> Result<u32, &'static str> {
    let lower = word.trim().to_ascii_lowercase();
    let number = lower.strip_prefix("0x").map_or(lower.parse(), |hex| u32::from_str_radix(hex, 16));
    let named = || {
        let name = CString::new(word.trim()).ok()?;
        // SAFETY: the name is a C string, and the result is null or an entry.
        unsafe { getrpcbyname(name.as_ptr()).as_ref() }.map(|entry| entry.number as u32)
    };
    number.ok().or_else(named).ok_or("give a number, or a name from /etc/rpc")
}

pub fn command() -> Command {
    let operand = |name, help| Arg::new(name).help(help).required(true);
    Command::new("ping")
        .about("Call a service's procedure 0; show the transport chosen, why, and the latency")
        .after_help("Example: rdmarpc ping fileserver mountd 3")
        .arg(operand("HOST", "The server's name or address"))
        .arg(
            operand("PROG", "A program number, or a name from /etc/rpc")
                .value_parser(program_number),
        )
        .arg(operand("VERS", "The program's version").value_parser(value_parser!(u32)))
        .arg(
            Arg::new("count")
                .short('c')
                .long("count")
                .value_name("N")
                .help("How many calls to time [default: 1000, or those of one second]")
                .value_parser(value_parser!(u32).range(1..=100_000_000)),
        )
        .arg(
            Arg::new("nettype")
                .short('n')
                .long("nettype")
                .value_name("TYPE")
                .help("As for clnt_create: tcp, udp, or rdma for standard RPC-over-RDMA")
                .default_value("tcp"),
        )
        .args(run::setting_options(|option| {
            matches!(
                option,
                "transport" | "log" | "poll" | "tos" | "device" | "interfaces" | "indirect"
            )
        }))
}

/// A handle that lasts until the command ends.
struct Client {
    handle: *mut c_void,
    host: CString,
}

impl Client {
    fn new(host: &str, program: u32, version: u32, nettype: &str) -> Outcome<Self> {
        let (host, nettype) = (CString::new(host)?, CString::new(nettype)?);
        // SAFETY: the names are C strings.
        unsafe {
            let handle = clnt_create(host.as_ptr(), program, version, nettype.as_ptr());
            match handle.is_null() {
                true => Err(owned(clnt_spcreateerror(host.as_ptr())).into()),
                false => Ok(Self { handle, host }),
            }
        }
    }

    /// The nanoseconds that one call takes.
    fn call(&self) -> Outcome<u64> {
        let start = Instant::now();
        // SAFETY: the handle is live, and null routines stand for `xdr_void`.
        unsafe {
            let call =
                rdmarpc_submit(self.handle, 0, null(), null_mut(), null(), null_mut(), TIMEOUT);
            if call.is_null() || rdmarpc_wait(call) != 0 {
                return Err(owned(clnt_sperror(self.handle, self.host.as_ptr())).into());
            }
        }
        Ok(start.elapsed().as_nanos() as u64)
    }

    /// The transport, and why.
    fn status(&self) -> [String; 2] {
        // SAFETY: the handle is live, and is the library's own.
        unsafe { [rdmarpc_clnt_transport, rdmarpc_clnt_reason].map(|ask| owned(ask(self.handle))) }
    }

    fn await_upgrade(&self) -> Outcome {
        let deadline = Instant::now() + UPGRADE_PATIENCE;
        self.call()?;
        while tool::UNDECIDED.contains(&self.status()[1].as_str()) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
            self.call()?;
        }
        Ok(())
    }
}

pub fn main(arguments: &ArgMatches) -> Outcome {
    run::apply_settings(arguments)?;
    let word = |name| arguments.get_one::<String>(name).expect("it has a value");
    let number = |name| arguments.get_one::<u32>(name).copied();
    let (program, version) = number("PROG").zip(number("VERS")).expect("they are required");
    let client = Client::new(word("HOST"), program, version, word("nettype"))?;
    if program != tool::RPCBIND {
        client.await_upgrade()?;
    }

    let (count, start, mut times) = (number("count"), Instant::now(), vec![client.call()?]);
    while times.len() < count.unwrap_or(DEFAULT_COUNT) as usize
        && (count.is_some() || start.elapsed() < DEFAULT_SPAN)
    {
        times.push(client.call()?);
    }
    times.sort_unstable();
    let [least, median, tail, most] =
        [0, 50, 99, 100].map(|percent| text::duration(times[(times.len() - 1) * percent / 100]));
    let [transport, mut reason] = client.status();
    if program == tool::RPCBIND && transport == "tcp" {
        reason = "calls to rpcbind are never upgraded".into();
    }
    let (calls, out) = (times.len(), &mut io::stdout().lock());
    writeln!(out, "Transport: {transport} ({})", tool::printable(&reason))?;
    writeln!(out, "Latency: median {median}, min {least}, 99% {tail}, max {most} ({calls} calls)")?;
    Ok(())
}

//! `rdmarpc check`: each mechanism of the library, tried on the user's own devices.

mod advice;
mod bare;
mod channel;
mod client;
mod host;
mod measure;
mod mechanisms;
mod program;
mod queue_pair;
mod remote;
mod report;
mod serve;
mod service;
mod steps;
mod worker;

use crate::{Outcome, run};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use host::Host;
use rdmarpc::tool::{Config, printable};
use remote::Remote;
use report::Report;
use serde_json::{Value, json};
use serve::Server;
use socket2::{Domain, Socket, Type};
use std::fs::File;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use steps::Steps;
use worker::Worker;

/// The version of what the two sides say to each other.
const PROTOCOL: u64 = 1;
/// For the steps. The rest of the minute is for a server side that stops answering in the last.
const TIME_LIMIT: Duration = Duration::from_secs(50);
const LOOKUP_LIMIT: Duration = Duration::from_secs(8);

pub fn command() -> Command {
    let option = |name, value, help| Arg::new(name).long(name).value_name(value).help(help);
    Command::new("check")
        .about("Try each RDMA mechanism on this host or towards another, and write a report")
        .after_help("Example: rdmarpc check --serve on fileserver, then rdmarpc check fileserver")
        .arg(Arg::new("SERVER").help("A host that runs rdmarpc check --serve [default: this one]"))
        .arg(
            Arg::new("serve")
                .long("serve")
                .help("Be the server side for one client")
                .action(ArgAction::SetTrue)
                .conflicts_with_all(["SERVER", "report"]),
        )
        .arg(
            option("port", "PORT", "The server side's TCP port")
                .default_value("20149")
                .value_parser(value_parser!(u16).range(1..)),
        )
        .arg(
            option("wait", "SECONDS", "How long the server side waits for its client")
                .default_value("300")
                .conflicts_with("SERVER")
                .value_parser(value_parser!(u64).range(1..=86_400)),
        )
        .arg(
            option("report", "FILE", "Where to write the report")
                .default_value("rdmarpc-check.txt")
                .value_parser(value_parser!(PathBuf)),
        )
        .args(run::setting_options(|option| {
            matches!(
                option,
                "log" | "poll" | "tos" | "device" | "interfaces" | "indirect" | "device-limits"
            )
        }))
}

/// On every address, of both families if the host has IPv6.
fn listen(port: u16) -> io::Result<TcpListener> {
    let Ok(socket) = Socket::new(Domain::IPV6, Type::STREAM, None) else {
        return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
    };
    socket.set_only_v6(false)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    socket.listen(8)?;
    Ok(socket.into())
}

fn serve(port: u16, wait: Duration, config: &Config) -> Outcome {
    let host = Host::survey(config)?;
    let listener = listen(port)
        .map_err(|error| format!("cannot listen on TCP port {port}: {error}; try --port"))?;
    // It serves even without a device, so that the client's report has both ends.
    steps::prerequisites(&mut Report::default(), "", &host);
    writeln!(io::stdout(), "Waiting {} s for a client on TCP port {port}", wait.as_secs())?;
    let server = Server::await_client(&listener, &host, None, Instant::now() + wait)?;
    _ = writeln!(io::stdout(), "Serving {}", server.client);
    match server.serve()? {
        0 => Ok(writeln!(io::stdout(), "The client has finished, and has the report")?),
        failed => Err(format!(
            "the client has finished and {failed} of its steps did not pass: see its report"
        )
        .into()),
    }
}

/// A server side that takes only this host's connections, and its address.
fn serve_here(host: &Host) -> Outcome<(Worker, SocketAddr)> {
    let address = host.addresses.first().copied().unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST));
    let listener = TcpListener::bind((address, 0))?;
    let worker = Worker::start(2 * TIME_LIMIT, |_| {
        let deadline = Instant::now() + TIME_LIMIT;
        Server::await_client(&listener, host, Some(address), deadline)?.serve().map(Value::from)
    })?;
    Ok((worker, listener.local_addr()?))
}

/// In a worker, because the resolver has no time limit to set.
fn look_up(name: &str, port: u16) -> Outcome<Vec<SocketAddr>> {
    let found = Worker::run(LOOKUP_LIMIT, || {
        Ok(json!((name, port).to_socket_addrs()?.collect::<Vec<_>>()))
    });
    let found = found.map_err(|error| format!("cannot look up {name}: {error}"))?;
    Ok(channel::strings(&found).filter_map(|address| address.parse().ok()).collect())
}

fn check(server: Option<&String>, port: u16, config: &Config) -> Outcome<Report> {
    let (deadline, here, mut report) =
        (Instant::now() + TIME_LIMIT, Host::survey(config)?, Report::default());
    report.describe(if server.is_some() { "Client" } else { "This host, as both ends" }, &here);
    let mut obstacle = steps::prerequisites(&mut report, "", &here);

    let mut own_side = None;
    let addresses = match server {
        Some(name) => look_up(name, port),
        None => serve_here(&here).map(|side| vec![own_side.insert(side).1]),
    };
    let mut greeted = None;
    let greeting = addresses.and_then(|addresses| Remote::greet(&addresses));
    let place = greeting.map(|found| format!("at {}", greeted.insert(found).0.address));
    report.record("server side", place, advice::SERVER);
    match &greeted {
        Some((_, there)) if server.is_some() => {
            report.describe("Server", there);
            obstacle = obstacle.or(steps::prerequisites(&mut report, " (server)", there));
        }
        Some(_) => {}
        None => obstacle = obstacle.or(Some("needs the server side")),
    }

    let server = greeted.as_mut().map(|(remote, there)| (remote, &*there));
    Steps { report: &mut report, config, here: &here, server, obstacle, deadline }.run();
    if let Some((remote, _)) = greeted {
        remote.leave(report.shortfall());
    }
    Ok(report)
}

pub fn main(arguments: &ArgMatches) -> Outcome {
    let config = run::apply_settings(arguments)?;
    let port = *arguments.get_one("port").expect("it has a default");
    if arguments.get_flag("serve") {
        let wait = *arguments.get_one("wait").expect("it has a default");
        return serve(port, Duration::from_secs(wait), &config);
    }
    let path: &PathBuf = arguments.get_one("report").expect("it has a default");
    let unwritable =
        |e| format!("cannot write {}: {e}; name another with --report", path.display());
    // First, so that the server side's one client is not spent for nothing.
    let mut file = File::create(path).map_err(unwritable)?;
    let mut report = check(arguments.get_one("SERVER"), port, &config)?;
    file.write_all(report.conclude()?.as_bytes()).map_err(unwritable)?;
    let place = format!("report is in {}", path.display());
    if report.shortfall() > 0 {
        return Err(format!("the check has failed; its {place}").into());
    }
    Ok(writeln!(io::stdout(), "The {}", printable(&place))?)
}

//! `rdmarpc info`

use crate::devices::{self, Port};
use crate::{Outcome, run, text};
use clap::{Arg, ArgMatches, Command};
use rdmarpc::tool::{self, Config, Transport};
use std::io::{self, Write};
use std::net::{IpAddr, ToSocketAddrs};

/// Linux's default, which is enough for a few connections.
const AMPLE_MEMLOCK: usize = 8 << 20;

pub fn command() -> Command {
    Command::new("info")
        .about("List RDMA devices and limits, and say which transport a connection would get")
        .arg(Arg::new("host").value_name("HOST").help("Check the route to it; nothing is sent"))
        .args(run::setting_options(|option| {
            matches!(option, "transport" | "device" | "interfaces" | "indirect")
        }))
}

/// The addresses that a connection to `host` would have: ours, and its own.
fn route(host: &str) -> io::Result<(IpAddr, IpAddr)> {
    let mut failure = io::ErrorKind::NotFound.into();
    // Nothing is sent, so any port serves.
    for peer in (host, 9).to_socket_addrs()? {
        match tool::routed_source(peer) {
            Ok(local) => return Ok((local, peer.ip())),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// A port that RDMA could leave by, and the one of `local` if it can; or what to change.
fn rdma_port<'a>(config: &Config, ports: &'a [Port], local: Option<IpAddr>) -> Outcome<&'a Port> {
    if ports.is_empty() {
        return Err("no RDMA device: load the adapter's driver, or make a software one with \
                    `rdma link add rxe0 type rxe netdev INTERFACE`"
            .into());
    }
    tool::check_host()?;
    let mut usable: Vec<_> = ports.iter().collect();
    let mut require = |test: &dyn Fn(&Port) -> bool, advice: String| {
        usable.retain(|port| test(port));
        usable.first().copied().ok_or(advice)
    };
    if let Some(name) = &config.device {
        let advice = format!("there is no device {name}: set RDMARPC_DEVICE to one listed above");
        require(&|port| port.device == *name, advice)?;
    }
    let advice = "no port is active: check the cable, the interface and any subnet manager";
    require(&|port| port.state == "ACTIVE", advice.into())?;
    let advice = "no active port has an IP address: give its interface one (IPoIB on InfiniBand)";
    let first = require(&|port| !port.addresses.is_empty(), advice.into())?;
    let is_allowed =
        |port: &Port| port.interfaces.iter().any(|name| config.interfaces.contains(name));
    let advice = "no active port is on RDMARPC_INTERFACES: name an interface listed above";
    let first =
        if config.interfaces.is_empty() { first } else { require(&is_allowed, advice.into())? };
    // Otherwise it depends on the addresses that the server lists.
    let routed = |port: &&Port| local.is_some_and(|local| port.addresses.contains(&local));
    Ok(usable.into_iter().find(routed).unwrap_or(first))
}

fn verdict(config: &Config, same_host: bool, port: Outcome<&Port>) -> String {
    match (config.transport, port) {
        (Some(Transport::Tcp), _) => "tcp (RDMARPC_TRANSPORT=tcp: unset it)".into(),
        (None | Some(Transport::Shm), _) if same_host => "shm".into(),
        (Some(Transport::Shm), _) => "an error (RDMARPC_TRANSPORT=shm: unset it)".into(),
        (named, Ok(port)) => format!(
            "{} through {}, if the server has rdmarpc and RDMA too",
            named.unwrap_or(Transport::Rdma),
            port.device
        ),
        (None, Err(advice)) => format!("tcp ({advice})"),
        (Some(named), Err(advice)) => format!("an error (RDMARPC_TRANSPORT={named}, but {advice})"),
    }
}

fn row(port: &Port) -> [String; 7] {
    let addresses: Vec<_> = port.addresses.iter().map(IpAddr::to_string).collect();
    let (interfaces, addresses) = (port.interfaces.join(","), addresses.join(","));
    [&port.device, &port.number, &port.state, &port.link, &port.rate, &interfaces, &addresses]
        .map(|cell| if cell.is_empty() { "-".into() } else { tool::printable(cell) })
}

pub fn main(arguments: &ArgMatches) -> Outcome {
    run::apply_settings(arguments)?;
    let (config, ports, out) = (tool::config(), devices::ports()?, &mut io::stdout().lock());
    if ports.is_empty() {
        writeln!(out, "RDMA devices: none")?;
    } else {
        let titles = ["DEVICE", "PORT", "STATE", "LINK", "RATE", "INTERFACES", "ADDRESSES"];
        text::table(out, titles, &ports.iter().map(row).collect::<Vec<_>>())?;
        writeln!(out)?;
    }
    let limit = match tool::lockable_memory() {
        usize::MAX => "unlimited".into(),
        ample @ AMPLE_MEMLOCK.. => text::bytes(ample as u64),
        low => format!(
            "{}, which is low for RDMA: raise it to 8 MiB or more with ulimit -l or LimitMEMLOCK",
            text::bytes(low as u64)
        ),
    };
    writeln!(out, "Locked memory: {limit}")?;
    for (library, purpose, packages) in [
        (&tool::rdmacm::IBVERBS, "RDMA", "libibverbs1 or libibverbs"),
        (&tool::rdmacm::RDMACM, "rsockets and `rdmarpc check`", "librdmacm1 or librdmacm"),
        (&tool::GSSAPI, "Kerberos", "libgssapi-krb5-2 or krb5-libs"),
    ] {
        if let Err(error) = library.load() {
            let error = tool::printable(&error.to_string());
            writeln!(out, "Missing for {purpose}: the package {packages} ({error})")?;
        }
    }

    let mut say = |whither: &str, same_host, local| {
        let verdict = verdict(config, same_host, rdma_port(config, &ports, local));
        writeln!(out, "{}", tool::printable(&format!("To {whither}: {verdict}")))
    };
    if let Some(host) = arguments.get_one::<String>("host") {
        let (local, peer) = route(host).map_err(|error| format!("no route to {host}: {error}"))?;
        say(host, local == peer || peer.is_loopback(), Some(local))?;
    } else {
        say("this host", true, None)?;
        say("another host", false, None)?;
    }
    Ok(())
}

//! What one end has: its software, settings, limits and devices.

use super::channel::strings;
use super::worker::Worker;
use crate::devices::{self, Port};
use crate::{Outcome, text};
use rdmarpc::tool::rdmacm::*;
use rdmarpc::tool::{self, Config};
use serde_json::{Value, json};
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;
use std::{env, fs};

const SURVEY_LIMIT: Duration = Duration::from_secs(6);
/// The most of a peer's addresses that are tried.
const MOST_ADDRESSES: usize = 16;

pub struct Host {
    /// Lines for the report.
    pub facts: Vec<String>,
    /// The devices that can be used, or why none can.
    pub devices: Result<String, String>,
    /// Those of their active ports.
    pub addresses: Vec<IpAddr>,
    /// The addresses of Soft-RoCE and Soft-iWARP devices.
    pub software: Vec<IpAddr>,
    pub lockable: usize,
    /// Longer messages travel in pieces.
    pub largest_chunk: usize,
}

fn read(path: impl AsRef<std::path::Path>) -> String {
    let text = fs::read_to_string(path).unwrap_or_default();
    if text.trim().is_empty() { "-".into() } else { text.trim().into() }
}

fn attribute(device: &str, name: &str) -> String {
    read(format!("/sys/class/infiniband/{device}/{name}"))
}

fn software_driver(device: &str) -> Option<&'static str> {
    match attribute(device, "node_desc").as_str() {
        "rxe" => Some("rdma_rxe"),
        "Software iWARP stack" => Some("siw"),
        _ => None,
    }
}

fn driver(device: &str) -> String {
    if let Some(name) = software_driver(device) {
        return format!("{name} (software)");
    }
    let link = fs::read_link(format!("/sys/class/infiniband/{device}/device/driver"));
    let name = link.ok().and_then(|link| Some(link.file_name()?.to_string_lossy().into_owned()));
    let name = name.unwrap_or("-".into());
    format!("{name}, version {}", read(format!("/sys/module/{name}/version")))
}

pub fn limit(lockable: usize) -> String {
    if lockable == usize::MAX { "unlimited".into() } else { text::bytes(lockable as u64) }
}

/// The names of rdma-core's files hold their versions.
fn libraries() -> String {
    let maps = read("/proc/self/maps");
    let files = maps.lines().filter_map(|line| line.rsplit('/').next());
    let mut names: Vec<_> = files
        .filter(|name| ["libibverbs", "librdmacm"].iter().any(|stem| name.starts_with(stem)))
        .collect();
    names.sort_unstable();
    names.dedup();
    names.join(", ")
}

fn system_facts() -> Vec<String> {
    let release = read("/etc/os-release");
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let settings = env::vars_os()
        .map(|(name, value)| match tool::is_pem_text(&value.to_string_lossy()) {
            true => format!("{}=(PEM text)", name.display()),
            false => format!("{}={}", name.display(), value.display()),
        })
        .filter(|setting| setting.starts_with("RDMARPC_") || setting.starts_with("RDMAV_"));
    let settings = settings.reduce(|all, next| format!("{all} {next}"));
    vec![
        format!("Version: rdmarpc {}, with {}", env!("CARGO_PKG_VERSION"), libraries()),
        format!("System: {}", system.unwrap_or("-").trim_matches('"')),
        format!("Kernel: {} on {}", read("/proc/sys/kernel/osrelease"), env::consts::ARCH),
        format!("Processors: {}", std::thread::available_parallelism().map_or(0, usize::from)),
        format!("User: {}", rustix::process::geteuid().as_raw()),
        format!("Locked memory: {}", limit(tool::lockable_memory())),
        format!("Settings: {}", settings.unwrap_or("none".into())),
    ]
}

fn port_facts(port: &Port) -> String {
    let Port { device, number, state, link, rate, .. } = port;
    let with_mtu = |name| format!("{name} (MTU {})", read(format!("/sys/class/net/{name}/mtu")));
    let interfaces: Vec<_> = port.interfaces.iter().map(with_mtu).collect();
    format!(
        "Port {device}/{number}: {state}, {link}, {rate}, driver {}, firmware {}, board {}, \
         interfaces [{}], addresses {:?}",
        driver(device),
        attribute(device, "fw_ver"),
        attribute(device, "board_id"),
        interfaces.join(", "),
        port.addresses
    )
}

/// Opens the device, which stays open until the worker ends, and describes its limits.
fn open(name: &str) -> Outcome<String> {
    let failure = || format!("cannot open {name}: {}", io::Error::last_os_error());
    // SAFETY: the list ends with null and is never freed, names are C strings, and the attributes
    // are plain data.
    let has = unsafe {
        let list = ibv_get_device_list(std::ptr::null_mut());
        let device = (0..)
            .map_while(|index| (!list.is_null()).then(|| (*list.add(index)).as_mut())?)
            .find(|device| CStr::from_ptr(device.name.as_ptr()).to_bytes() == name.as_bytes())
            .ok_or(format!("libibverbs has no provider or no device file for {name}"))?;
        let (context, mut has) = (ibv_open_device(device), std::mem::zeroed());
        if context.is_null() || ibv_query_device(context, &mut has) != 0 {
            return Err(failure().into());
        }
        has
    };
    Ok(format!(
        "vendor {:#x}, part {}, flags {:#x}, max_qp_wr {}, max_cqe {}, max_sge {}, max_mr {}, \
         max_mw {}, max_qp_rd_atom {}, max_qp_init_rd_atom {}",
        has.vendor_id,
        has.vendor_part_id,
        has.device_cap_flags,
        has.max_qp_wr,
        has.max_cqe,
        has.max_sge,
        has.max_mr,
        has.max_mw,
        has.max_qp_rd_atom,
        has.max_qp_init_rd_atom
    ))
}

/// For a worker: the ports that can be used, by index, and the limits of their devices.
fn probe(ports: &[Port]) -> Outcome<Value> {
    // Locked memory has a step of its own.
    tool::check_host()
        .or_else(|e| if e.kind() == ErrorKind::OutOfMemory { Ok(()) } else { Err(e) })?;
    IBVERBS.load().and_then(|()| RDMACM.load())?;
    let cm = fs::File::options().write(true).open("/dev/infiniband/rdma_cm");
    cm.map_err(|error| format!("cannot open /dev/infiniband/rdma_cm: {error}"))?;
    let wanted = &tool::config().device;
    let (mut usable, mut facts, mut faults) = (Vec::new(), Vec::new(), Vec::new());
    for (index, port @ Port { device, number, state, .. }) in ports.iter().enumerate() {
        if wanted.as_ref().is_some_and(|wanted| wanted != device) {
            faults.push(format!("RDMARPC_DEVICE rules out {device}"));
            continue;
        }
        let opened = open(device).map(|limits| facts.push(format!("Limits of {device}: {limits}")));
        match opened {
            Err(error) => faults.push(error.to_string()),
            _ if state != "ACTIVE" => faults.push(format!("port {device}/{number} is not active")),
            _ if port.addresses.is_empty() && !tool::config().interfaces.is_empty() => {
                faults.push(format!("RDMARPC_INTERFACES leaves port {device}/{number} no address"));
            }
            _ if port.addresses.is_empty() => {
                faults.push(format!("port {device}/{number} has no IP address"));
            }
            _ => usable.push(index),
        }
    }
    facts.dedup();
    facts.extend(faults.iter().map(|fault| format!("Not used: {fault}")));
    Ok(json!({"usable": usable, "facts": facts, "faults": faults.join("; ")}))
}

impl Host {
    pub fn survey(config: &Config) -> Outcome<Self> {
        let (mut ports, mut facts) = (devices::ports()?, system_facts());
        facts.extend(ports.iter().map(port_facts));
        if !config.interfaces.is_empty() {
            let mut allowed = devices::assigned_addresses()?;
            allowed.retain(|(interface, _)| config.interfaces.contains(interface));
            for port in &mut ports {
                port.addresses.retain(|&own| allowed.iter().any(|&(_, address)| address == own));
            }
        }
        let probed = Worker::run(SURVEY_LIMIT, || probe(&ports));
        let probed = probed.unwrap_or_else(|error| json!({"faults": error.to_string()}));
        let indices = probed["usable"].as_array().into_iter().flatten().filter_map(Value::as_u64);
        let usable: Vec<_> = indices.map(|index| &ports[index as usize]).collect();
        let names: Vec<_> = usable.iter().map(|p| format!("{}/{}", p.device, p.number)).collect();
        let addresses = |wanted: fn(&Port) -> bool| {
            let ports = usable.iter().filter(|port| wanted(port));
            ports.flat_map(|port| port.addresses.clone()).collect()
        };
        facts.extend(strings(&probed["facts"]).map(String::from));
        Ok(Self {
            facts,
            devices: match usable.is_empty() {
                true => Err(probed["faults"].as_str().unwrap_or_default().into()),
                false => Ok(names.join(", ")),
            },
            addresses: addresses(|_| true),
            software: addresses(|port| software_driver(&port.device).is_some()),
            lockable: tool::lockable_memory(),
            largest_chunk: tool::largest_chunk(),
        })
    }

    /// The address to connect from, if the settings confine RDMA to some of them.
    pub fn source(&self, config: &Config, peer: IpAddr) -> Option<IpAddr> {
        let confined = config.device.is_some() || !config.interfaces.is_empty();
        self.addresses.iter().copied().find(|own| confined && own.is_ipv4() == peer.is_ipv4())
    }

    pub fn to_message(&self) -> Value {
        json!({
            "facts": self.facts,
            "devices": self.devices.as_ref().ok(),
            "faults": self.devices.as_ref().err(),
            "addresses": self.addresses,
            "software": self.software,
            "lockable": self.lockable,
            "largest_chunk": self.largest_chunk,
        })
    }

    pub fn from_message(message: &Value) -> Option<Self> {
        let word = |name| message[name].as_str().map(String::from);
        let number = |name| message[name].as_u64().map(|n| n.try_into().unwrap_or(usize::MAX));
        let addresses = |name| {
            let all = strings(&message[name]).filter_map(|address| address.parse().ok());
            all.take(MOST_ADDRESSES).collect()
        };
        Some(Self {
            facts: strings(&message["facts"]).map(String::from).collect(),
            devices: word("devices").map(Ok).or(word("faults").map(Err))?,
            addresses: addresses("addresses"),
            software: addresses("software"),
            lockable: number("lockable")?,
            largest_chunk: number("largest_chunk").filter(|&len| len > 0)?,
        })
    }
}

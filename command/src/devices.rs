//! The ports of this host's RDMA devices, from sysfs.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

pub struct Port {
    pub device: String,
    pub number: String,
    /// Such as `ACTIVE` or `DOWN`.
    pub state: String,
    pub link: String,
    pub rate: String,
    pub interfaces: Vec<String>,
    pub addresses: Vec<IpAddr>,
}

fn entries(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Empty if there is no such attribute.
fn attribute(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// A bond has the addresses of the interfaces beneath it.
fn add_with_uppers(interface: &Path, names: &mut Vec<String>) {
    let own = name(interface);
    names.push(own.strip_prefix("upper_").unwrap_or(&own).into());
    for upper in entries(interface).iter().filter(|entry| name(entry).starts_with("upper_")) {
        add_with_uppers(upper, names);
    }
}

/// RoCE and iWARP name their interfaces in the GID table. IPoIB's are children of the adapter.
fn interfaces(device: &Path, port: &Path) -> Vec<String> {
    let gids = entries(port.join("gid_attrs/ndevs")).into_iter().map(attribute);
    let mut names: Vec<_> = gids.filter(|name| !name.is_empty()).collect();
    if names.is_empty() {
        let on_port = |interface: &PathBuf| {
            let from_zero = attribute(interface.join("dev_port")).parse::<u32>();
            from_zero.is_ok_and(|index| name(port).parse() == Ok(index + 1))
        };
        let children = entries(device.join("device/net")).into_iter().filter(on_port);
        children.for_each(|interface| add_with_uppers(&interface, &mut names));
    }
    names.sort();
    names.dedup();
    names
}

/// With their interfaces. Link-local IPv6 addresses are left out, since a peer would need a scope.
pub fn assigned_addresses() -> std::io::Result<Vec<(String, IpAddr)>> {
    let all = rdmarpc::tool::interface_addresses()?.map(|own| (own.label, own.address.ip()));
    Ok(all.filter(|(_, ip)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())).collect())
}

pub fn ports() -> std::io::Result<Vec<Port>> {
    let (assigned, mut ports) = (assigned_addresses()?, Vec::new());
    for device in entries("/sys/class/infiniband") {
        for port in entries(device.join("ports")) {
            let interfaces = interfaces(&device, &port);
            let ours = assigned.iter().filter(|(interface, _)| interfaces.contains(interface));
            let (state, rate) = (attribute(port.join("state")), attribute(port.join("rate")));
            ports.push(Port {
                device: name(&device),
                number: name(&port),
                // These read "4: ACTIVE" and "100 Gb/sec (4X EDR)".
                state: state.rsplit(' ').next().unwrap_or_default().into(),
                rate: rate.split(" (").next().unwrap_or_default().into(),
                link: attribute(port.join("link_layer")),
                addresses: ours.map(|&(_, address)| address).collect(),
                interfaces,
            });
        }
    }
    Ok(ports)
}

//! Whether a network interface, with every device beneath it, passes packets on as they are.

use super::Egress;
use super::netlink::{self, Netlink, Question};
use std::io;
use std::path::Path;

/// The size of `struct ifinfomsg`, and the offsets of `ifi_type` and `ifi_index`.
const IFINFOMSG: usize = 16;
const TYPE: usize = 2;
const INDEX: usize = 4;
/// The kernel's `MAX_NEST_DEV`.
const DEEPEST: usize = 8;

pub enum Which<'a> {
    Index(u32),
    Name(&'a str),
}

pub struct Interface {
    pub name: String,
    pub mtu: u32,
    index: u32,
    /// An `ARPHRD_` number.
    hardware: u16,
    /// As `ip -details link` shows it. A physical device has none.
    kind: Option<String>,
    /// The device that it is stacked on, and whether that is in another namespace.
    lower: Option<u32>,
    is_lower_elsewhere: bool,
    master: Option<u32>,
}

impl Interface {
    pub fn find(netlink: &Netlink, which: Which) -> io::Result<Self> {
        let mut question = Question(vec![0; IFINFOMSG]);
        match which {
            Which::Index(index) => question.0[INDEX..][..4].copy_from_slice(&index.to_ne_bytes()),
            Which::Name(name) => {
                question.attribute(libc::IFLA_IFNAME, &[name.as_bytes(), &[0]].concat());
            }
        }
        Self::read(&netlink.ask(libc::RTM_GETLINK, &question)?)
    }

    fn read(answer: &[u8]) -> io::Result<Self> {
        let list = answer.get(IFINFOMSG..).ok_or_else(netlink::malformed)?;
        let name = netlink::attribute(list, libc::IFLA_IFNAME).ok_or_else(netlink::malformed)?;
        let kind = netlink::attribute(list, libc::IFLA_LINKINFO)
            .and_then(|info| netlink::attribute(info, libc::IFLA_INFO_KIND));
        Ok(Self {
            name: netlink::text(name),
            mtu: netlink::number(list, libc::IFLA_MTU).ok_or_else(netlink::malformed)?,
            index: u32::from_ne_bytes(netlink::field(answer, INDEX)?),
            hardware: u16::from_ne_bytes(netlink::field(answer, TYPE)?),
            kind: kind.map(netlink::text),
            lower: netlink::number(list, libc::IFLA_LINK),
            is_lower_elsewhere: netlink::attribute(list, libc::IFLA_LINK_NETNSID).is_some(),
            master: netlink::number(list, libc::IFLA_MASTER),
        })
    }

    /// Those of a bond or a bridge.
    fn ports(&self, netlink: &Netlink) -> io::Result<Vec<Self>> {
        let mut question = Question(vec![0; IFINFOMSG]);
        question.attribute(libc::IFLA_MASTER, &self.index.to_ne_bytes());
        let answers = netlink.dump(libc::RTM_GETLINK, &question)?;
        let mut ports = answers.iter().map(|it| Self::read(it)).collect::<io::Result<Vec<_>>>()?;
        ports.retain(|port| port.master == Some(self.index));
        Ok(ports)
    }

    /// The cause of an [`Egress::Indirect`] names the interface, and then the device at fault.
    pub fn egress(&self, netlink: &Netlink) -> io::Result<Egress> {
        self.egress_within(netlink, DEEPEST)
    }

    fn egress_within(&self, netlink: &Netlink, depth: usize) -> io::Result<Egress> {
        let name = &self.name;
        let not_plain = |what| Ok(Egress::Indirect(format!("{name}, which is {what}")));
        let beneath = match (self.kind.as_deref(), self.hardware) {
            _ if depth == 0 => return not_plain("stacked too deep".into()),
            (None, _) if Path::new("/sys/class/net").join(name).join("phy80211").exists() => {
                return not_plain("wireless".into());
            }
            (None, libc::ARPHRD_ETHER | libc::ARPHRD_INFINIBAND | libc::ARPHRD_LOOPBACK)
            | (Some("dummy"), _) => Vec::new(),
            (None, hardware) => return not_plain(format!("of hardware type {hardware}")),
            (Some("veth" | "netkit"), _) => return Ok(Egress::OtherNamespace(name.clone())),
            (Some("vlan" | "macvlan" | "macvtap" | "ipvlan" | "ipoib" | "dsa"), _) => {
                match self.lower {
                    _ if self.is_lower_elsewhere => {
                        return Ok(Egress::OtherNamespace(name.clone()));
                    }
                    Some(lower) if lower != self.index => {
                        vec![Self::find(netlink, Which::Index(lower))?]
                    }
                    _ => Vec::new(),
                }
            }
            (Some("bond" | "team" | "bridge"), _) => self.ports(netlink)?,
            (Some(kind), _) => return not_plain(format!("of kind {kind}")),
        };
        let mut egress = Egress::Plain;
        for lower in beneath {
            match lower.egress_within(netlink, depth - 1)? {
                Egress::Plain => {}
                Egress::OtherNamespace(_) => egress = Egress::OtherNamespace(name.clone()),
                Egress::Indirect(cause) => {
                    return Ok(Egress::Indirect(format!("{name} over {cause}")));
                }
            }
        }
        Ok(egress)
    }
}

/// The lab has no InfiniBand. ctest/pair/direct-networks.sh tries the other kinds.
#[test]
#[cfg_attr(miri, ignore)]
fn ipoib_is_plain_and_an_unknown_device_is_not() {
    let netlink = Netlink::open(None).unwrap();
    let egress = |kind: Option<&str>, hardware, lower| {
        let (name, kind) = ("ib0".into(), kind.map(String::from));
        let (mtu, index, is_lower_elsewhere, master) = (65520, u32::MAX, false, None);
        Interface { name, mtu, index, hardware, kind, lower, is_lower_elsewhere, master }
            .egress(&netlink)
            .unwrap()
    };
    let loopback = Interface::find(&netlink, Which::Name("lo")).unwrap().index;
    for (kind, lower) in
        [(None, None), (Some("ipoib"), Some(u32::MAX)), (Some("ipoib"), Some(loopback))]
    {
        assert_eq!(egress(kind, libc::ARPHRD_INFINIBAND, lower), Egress::Plain);
    }
    assert!(egress(None, libc::ARPHRD_NONE, None).doubt().is_some());
    assert!(egress(Some("new"), libc::ARPHRD_ETHER, None).doubt().is_some());
}

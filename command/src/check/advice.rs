//! What to change after a failure.

pub const DEVICE: &str = "Let this user read and write /dev/infiniband/*. In a container, pass \
    those files in.";
pub const MEMORY: &str = "Raise the locked-memory limit to 8 MiB or more: ulimit -l in a shell, \
    memlock in /etc/security/limits.conf, or LimitMEMLOCK for a service.";
pub const SERVER: &str = "Start `rdmarpc check --serve` on the server, with the same version and \
    --port, and let that TCP port through its firewall.";
pub const ROUTE: &str = "Give the RDMA interfaces of both hosts addresses in one subnet, or a \
    route between them (IPoIB on InfiniBand). `ip route get ADDRESS` must name an RDMA interface.";
pub const PATH: &str = "Let RDMA through firewalls and switches, both ways and without NAT: RoCE \
    is UDP port 4791, and iWARP is TCP on any port. Both ends must be of one kind. Try rping.";
pub const TRANSFER: &str = "Give both interfaces and the switches the same MTU. On RoCE, set \
    RDMARPC_TOS to the lossless class. Try ib_write_bw.";
pub const LIBRARY: &str = "If bare verbs passed, the fault is likely the library's or the \
    driver's: send this report to the bug tracker. RDMARPC_TRANSPORT=tcp avoids it.";
pub const SENDS: &str = "Try RDMARPC_DEVICE_LIMITS=inline=0, and send this report to the bug \
    tracker.";
pub const CHUNKS: &str = "If bare RDMA Writes failed too, mend that first. Otherwise try \
    RDMARPC_DEVICE_LIMITS=windows=0,reads=1,transfer=65536, and send this report to the bug tracker.";
pub const QUEUES: &str = "On RoCE, set RDMARPC_TOS to the lossless class. Try \
    RDMARPC_DEVICE_LIMITS=queue=16,reads=1, and send this report to the bug tracker.";
pub const OPTIONAL: &str = "The adapter differs from what its driver's source says: send this report \
    to the bug tracker. RDMARPC_DEVICE_LIMITS=windows=0 does without memory windows.";
pub const SLEEPING: &str = "Completion events do not arrive: check the adapter's interrupts in \
    /proc/interrupts and the kernel's log. RDMARPC_POLL=always needs fewer of them.";

/// Words of an error that show its cause, whichever step it came from. The first match counts.
const CAUSES: &[(&[&str], &str)] = &[
    (&["the server side:", "no TCP connection"], SERVER),
    (&["rdma_ucm"], "Run `modprobe rdma_ucm`. In a container, pass /dev/infiniband in."),
    (
        &["no RDMA device:"],
        "Load the adapter's driver, or make a software device with \
         `rdma link add rxe0 type rxe netdev INTERFACE`.",
    ),
    (&["no provider"], "Install ibverbs-providers, and run `modprobe ib_uverbs`."),
    (&["has no IP address"], "Give the port's interface an address (IPoIB on InfiniBand)."),
    (&["is not active"], "Check the cable, the interface and any subnet manager."),
    (
        &["RDMARPC_DEVICE "],
        "Set RDMARPC_DEVICE to a device that `rdmarpc info` lists, or unset it.",
    ),
    (
        &["RDMARPC_INTERFACES "],
        "Set RDMARPC_INTERFACES to ones that `rdmarpc info` lists, or unset it.",
    ),
    (&["locked-memory", "Cannot allocate memory"], MEMORY),
    (&["lets fork corrupt"], "Use Linux 5.13 or later."),
    (&["no RDMA route"], ROUTE),
    (&["PR_SET_KEEPCAPS"], "Run the check outside the sandbox that forbids it."),
    (
        &["wrong bytes"],
        "Data was damaged: keep to RDMARPC_TRANSPORT=tcp, and send this report to the bug tracker.",
    ),
    (&["not used:"], LIBRARY),
];

pub fn after(error: &str, otherwise: &'static str) -> &'static str {
    let cause = CAUSES.iter().find(|(signs, _)| signs.iter().any(|sign| error.contains(sign)));
    cause.map_or(otherwise, |&(_, advice)| advice)
}

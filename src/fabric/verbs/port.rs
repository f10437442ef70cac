//! How good an interface's port is for a link: how fast, and how near the calling thread.

use std::fs;
use std::path::Path;

const SYSFS: &str = "/sys/class/net";

#[derive(Clone, Copy, Default)]
pub struct Port {
    /// In Mb/s, and zero if it is not known.
    pub speed: u32,
    numa_node: Option<u32>,
}

/// The kernel gives -1 for what it does not know.
fn number(path: &Path) -> Option<u32> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// A VLAN or a bond has the node that all the interfaces beneath it have.
fn numa_node(interface: &Path) -> Option<u32> {
    number(&interface.join("device/numa_node")).or_else(|| {
        let entries = fs::read_dir(interface).ok()?.flatten();
        let lower = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"lower_"));
        let mut nodes = lower.map(|lower| numa_node(&lower.path()));
        let first = nodes.next()?;
        first.filter(|_| nodes.all(|node| node == first))
    })
}

fn current_numa_node() -> Option<u32> {
    let (mut cpu, mut node) = (0u32, 0u32);
    // SAFETY: both are valid to write, and the third argument is unused.
    let result = unsafe { libc::syscall(libc::SYS_getcpu, &mut cpu, &mut node, 0usize) };
    (result == 0).then_some(node)
}

impl Port {
    /// Some drivers ask their firmware for the speed, which is slow.
    pub fn of(interface: &str) -> Self {
        let interface = Path::new(SYSFS).join(interface);
        let speed = number(&interface.join("speed")).unwrap_or(0);
        Self { speed, numa_node: numa_node(&interface) }
    }

    /// Puts the fastest first, and of those the ones on this thread's NUMA node. The best, which are
    /// alike in both, begin at the one whose `turn` it is.
    pub fn order<T>(items: &mut [(Self, T)], turn: usize) {
        let here = current_numa_node();
        let rank = |(port, _): &(Self, T)| {
            let is_far = port.numa_node.zip(here).is_some_and(|(there, here)| there != here);
            (std::cmp::Reverse(port.speed), is_far)
        };
        items.sort_by_key(rank);
        if let Some(best) = items.chunk_by_mut(|one, next| rank(one) == rank(next)).next() {
            best.rotate_left(turn % best.len());
        }
    }
}
